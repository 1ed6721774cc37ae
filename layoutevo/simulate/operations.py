"""The instructions in each axis's share of an offset, counted off the expression that kernels run."""

from dataclasses import replace
from functools import cache, lru_cache
from typing import Any, NamedTuple

from layoutevo.layout import Layout
from layoutevo.layout.expression import (
    DEPOSIT,
    EXTENT,
    INDEX,
    OPERATORS,
    deposit_by_shifts,
    evaluate,
    in_order,
    leaves,
)
from layoutevo.layout.groups import Group, Lane
from layoutevo.layout.scheme import Padding, Scheme
from layoutevo.layout.twists import SLACK_UNIT

_CACHED = 4096  # a search meets each layout in many plans


class Term(NamedTuple):
    """The operations that depend on one index alone. A linear term is at most a multiple of the index."""

    operations: tuple[str, ...]

    @property
    def is_linear(self) -> bool:
        return set(self.operations) <= {"*", "<<"}


def _terms(offset: Any, rank: int) -> tuple[Term, ...]:
    axes: dict[Any, frozenset[int]] = {}
    for part in in_order([offset]):
        own = [part.operands] if part.operation == INDEX else [axes.get(one, ()) for one in part.operands]
        axes[part] = frozenset().union(*own)
    return tuple(
        Term(tuple(part.operation for part, used in axes.items() if used == {axis} and not part.is_leaf))
        for axis in range(rank)
    )


def _indexed(expression: Any) -> tuple[str, ...]:
    return tuple(part.operation for part in in_order([expression]) if part.indexed and not part.is_leaf)


def element_order(layout: Layout) -> Layout:
    """The part of a layout that is a sum of one term for each axis."""
    return replace(layout, twist=None, groups=()) if layout.twist or layout.groups else layout


@lru_cache(maxsize=_CACHED)
def twist_operations(layout: Layout) -> tuple[str, ...]:
    """Those that give the twisted index."""
    rank = len(layout.shape)
    return _indexed(layout.twist.changed(leaves(INDEX, rank), leaves(EXTENT, rank))) if layout.twist else ()


@lru_cache(maxsize=_CACHED)
def block_operations(groups: tuple[Group, ...]) -> tuple[str, ...]:
    """Those that lead from an element's number to its place, for each group that has blocks."""
    lanes = [Lane(len(names), block) for names, block in groups if block and len(names) > 1]
    return tuple(operation for lane in lanes for operation in _indexed(lane.place(leaves(INDEX, 1)[0])))


@lru_cache(maxsize=_CACHED)
def run_time_terms(layout: Layout) -> tuple[Term, ...]:
    """With bit deposit, and extents that are known only when the kernel is called. After any twist."""
    simple = element_order(layout).simplified().as_strides()
    return _run_time_terms(tuple(sorted({*simple.tile})), simple.order, simple.cell)


@cache
def _run_time_terms(tiled: tuple[int, ...], order: tuple[int, ...], cell: bool) -> tuple[Term, ...]:
    """Masks and padding are numbers at run time, so one bit of each tiled axis stands for any tile."""
    scheme = Scheme(tiled, order, (Padding(),) * len(order), cell, slack=(SLACK_UNIT,) * len(order))
    return _terms(scheme.formula(True).offset, scheme.rank)


@lru_cache(maxsize=_CACHED)
def constant_terms(layout: Layout) -> tuple[Term, ...]:
    """With masks and shifts, and extents that the compiler knows. After any twist."""
    indices = leaves(INDEX, len(layout.shape))
    offset = element_order(layout).simplified().geometry.offset(indices)
    (expanded,) = evaluate([offset], {INDEX: indices}, OPERATORS | {DEPOSIT: deposit_by_shifts})
    return _terms(expanded, len(layout.shape))
