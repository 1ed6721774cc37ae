"""A strided plan as NumPy code: an expression for each argument, and an edit for each allocation."""

import ast
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from layoutevo.layout import Layout

_ALLOCATORS = ("empty", "zeros", "ones", "full")


@dataclass(frozen=True)
class Strides:
    """A strided layout: its axes, slowest first, and the unused elements after a sweep of each of those."""

    order: tuple[int, ...]
    pad: tuple[int, ...]

    @classmethod
    def of(cls, layout: Layout) -> "Strides":
        layout = layout.simplified()
        if not layout.tile:
            return cls(layout.order, (0, *(layout.pad[axis] for axis in layout.order[1:])))
        # The tile only rounds extents up, which padding does too.
        shape, strides = layout.shape, layout.strides
        assert strides is not None
        order = sorted(range(len(shape)), key=lambda axis: (shape[axis] > 1, -strides[axis]))
        pad = [strides[a] - strides[b] * shape[b] if shape[a] > 1 else 0 for a, b in pairwise(order)]
        return cls(tuple(order), (0, *pad))

    @property
    def is_c_or_f(self) -> bool:
        axes = tuple(range(len(self.order)))
        return not any(self.pad) and self.order in (axes, axes[::-1])

    @property
    def to_storage(self) -> str:
        return _transposition(self.order)

    @property
    def from_storage(self) -> str:
        return _transposition([self.order.index(axis) for axis in range(len(self.order))])


def _transposition(order: Sequence[int]) -> str:
    axes = sorted(order)
    return "" if [*order] == axes else ".T" if [*order] == axes[::-1] else f".transpose({tuple(order)})"


def rearranged(array: str, layout: Layout, module: str = "np") -> str:
    """An expression for a copy of `array`, of any extents, with the layout's order and padding."""
    strides = Strides.of(layout)
    if strides.is_c_or_f:
        return f"{module}.{'asfortranarray' if strides.to_storage else 'ascontiguousarray'}({array})"
    code, rank = f"{module}.ascontiguousarray({array}{strides.to_storage})", len(strides.order)
    extents = [f"{array}.shape[{axis}]" for axis in strides.order]
    levels = [level for level in range(rank) if strides.pad[level]]
    # To pad a plane, its axes are merged into one. Splitting that again needs no copy.
    for level in reversed(levels):
        code += f".reshape({', '.join(extents[:level])}, -1)" * (level < rank - 1)
        code = f"{module}.pad({code}, {[(0, 0)] * level + [(0, strides.pad[level])]})"
    for level, following in pairwise([*levels, rank - 1]):
        code += f"[..., :-{strides.pad[level]}]"
        code += f".reshape({', '.join(extents[:following])}, -1)" * (level < rank - 1)
    return code + strides.from_storage


def edited_allocation(statement: str, layout: Layout) -> str | None:
    """An assignment such as `t = np.zeros((m, n))` in this layout, in a form that numba compiles."""
    try:
        (assignment,) = ast.parse(statement).body
    except (SyntaxError, ValueError):
        return None
    match assignment:
        case ast.Assign(targets=[target], value=ast.Call(func=ast.Attribute() as function) as call) if (
            function.attr.removesuffix("_like") in _ALLOCATORS and call.args
        ):
            return f"{ast.unparse(target)} = {_allocation(call, function, layout)}"
    return None


def _allocation(call: ast.Call, function: ast.Attribute, layout: Layout) -> str:
    strides, rank, module = Strides.of(layout), len(layout.shape), ast.unparse(function.value)
    first, name = call.args[0], function.attr.removesuffix("_like")
    rest = [*map(ast.unparse, [*call.args[1:], *call.keywords])]
    shape = _grouped(ast.unparse(first))
    if name != function.attr:
        rest += [f"dtype={shape}.dtype"] * (len(rest) == (name == "full"))
        shape += ".shape"
    extents = [f"{shape}[{axis}]" for axis in range(rank)]
    if isinstance(first, ast.Tuple) and len(first.elts) == rank and name == function.attr:
        extents = [*map(ast.unparse, first.elts)]

    def allocate(size: str) -> str:
        return f"{module}.{name}({', '.join([size, *rest])})"

    stored = [extents[axis] for axis in strides.order]
    if not any(strides.pad):
        return allocate(f"({', '.join(stored)})") + strides.from_storage
    if not any(strides.pad[:-1]):
        wider = ", ".join([*stored[:-1], f"{_grouped(stored[-1])} + {strides.pad[-1]}"])
        return f"{allocate(f'({wider})')}[{':, ' * (rank - 1)}:-{strides.pad[-1]}]{strides.from_storage}"
    # numba cannot reshape a view with gaps, so padded planes need explicit strides.
    steps, length = {}, "1"
    for axis, pad in zip(strides.order[::-1], strides.pad[::-1]):
        steps[axis] = length
        length = f"{_grouped(extents[axis])} * {_grouped(length)}".removesuffix(" * 1") + f" + {pad}" * bool(
            pad
        )
    in_bytes = ", ".join(f"{allocate('0')}.itemsize * {_grouped(steps[axis])}" for axis in range(rank))
    return f"{module}.lib.stride_tricks.as_strided({allocate(length)}, ({', '.join(extents)}), ({in_bytes}))"


def _grouped(expression: str) -> str:
    return expression if re.fullmatch(r"[\w.\[\]]+", expression) else f"({expression})"
