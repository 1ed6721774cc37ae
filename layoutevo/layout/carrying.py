"""From a layout at one shape to its scheme: rules that give it there, and its like at any other shape."""

from dataclasses import replace

from layoutevo.layout.scheme import Geometry, Padding, Scheme
from layoutevo.layout.shapes import index_bits
from layoutevo.layout.twists import SLACK_UNIT, Swizzle

DEFAULT_OVERHEAD = 1.25
_LINE_ELEMENTS = 32  # the longest cache line, in float32: a rule may pad to this unit however small the pad


def without_extents(geometry: Geometry) -> Scheme:
    fixed, twist = geometry.scheme, geometry.scheme.twist
    roundings = len(set(fixed.tile)) + isinstance(twist, Swizzle)
    usual = int(DEFAULT_OVERHEAD ** (1 / max(roundings, 1)) * SLACK_UNIT)

    def slack(extent: int, rounded: int) -> int:
        return max(rounded * SLACK_UNIT // extent + 1, usual)

    if isinstance(twist, Swizzle):
        twist = replace(twist, slack=slack(geometry.shape[twist.axis], geometry.spans[twist.axis]))
    axes = [*zip(geometry.spans, geometry.bits, geometry.grid, geometry.steps, geometry.pad)]
    return replace(
        fixed,
        padding=tuple(
            _padding_rule(step * tiles, pad) if pad else Padding() for _, _, tiles, step, pad in axes
        ),
        slack=tuple(slack(span, tiles << bits) for span, bits, tiles, _, _ in axes if fixed.tile),
        twist=twist,
    )


def _padding_rule(length: int, pad: int) -> Padding:
    """The padded length is an odd multiple of some power of two, such as a cache line. It stays one."""
    padded = length + pad
    modulus = 2 * min(padded & -padded, 1 << index_bits(max(pad, _LINE_ELEMENTS)))
    least = max(pad - modulus + 1, 0)
    slack = max(padded * SLACK_UNIT // length, int(DEFAULT_OVERHEAD * SLACK_UNIT)) + 1
    return Padding(least, modulus, padded % modulus, slack)
