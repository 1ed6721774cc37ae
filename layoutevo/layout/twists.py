"""One-to-one changes of an index, which come before tiles and axis order."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

SLACK_UNIT = 256
"""How far an extent may be rounded up is counted in these parts of it."""


def rounds_within(extent: Any, bits: int, slack: int) -> Any:
    """1 if rounding an extent up to a multiple of 2**bits stays under `slack`, and otherwise 0."""
    return ((extent + ((1 << bits) - 1) & -1 << bits) * SLACK_UNIT < extent * slack) * 1


@dataclass(frozen=True)
class Twist:
    """Changes the index on `axis`, by that on the axis `by`."""

    axis: int
    by: int

    def span(self, extents: Sequence[Any]) -> Any:
        """The extent of `axis` after the change."""
        return extents[self.axis]

    def changed(self, index: Sequence[Any], extents: Sequence[Any]) -> Any:
        """The new index on `axis`."""
        raise NotImplementedError


@dataclass(frozen=True)
class Skew(Twist):
    """The index on `axis` gains `sign` times that on `by`, and wraps at its extent.

    With a sign of 1, each anti-diagonal then has one index on `axis`; with -1, each diagonal has.
    """

    sign: int

    def changed(self, index: Sequence[Any], extents: Sequence[Any]) -> Any:
        """The dividend stays positive even if that index counts from the end."""
        extent, own, other = extents[self.axis], index[self.axis], index[self.by]
        if self.sign > 0:
            return (own + other + extent) % extent
        return (own - other + extent * (extents[self.by] + 1)) % extent


@dataclass(frozen=True)
class Swizzle(Twist):
    """The lowest `width` bits of the index on `by` flip those of the index on `axis`, from bit `shift` up.

    That rounds the extent of `axis` up. Where it would reach `slack`, nothing is flipped; 0 sets no limit.
    """

    shift: int
    width: int
    slack: int = 0

    def is_used(self, extents: Sequence[Any]) -> Any:
        return rounds_within(extents[self.axis], self.shift + self.width, self.slack) if self.slack else 1

    def span(self, extents: Sequence[Any]) -> Any:
        spare = self.is_used(extents) * ((1 << self.shift + self.width) - 1)
        return extents[self.axis] + spare & -1 - spare

    def changed(self, index: Sequence[Any], extents: Sequence[Any]) -> Any:
        return (
            index[self.axis]
            ^ (index[self.by] & self.is_used(extents) * ((1 << self.width) - 1)) << self.shift
        )
