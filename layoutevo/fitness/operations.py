"""The instructions in each axis's share of an offset, counted off the expression that kernels run."""

from functools import lru_cache
from typing import Any, NamedTuple

from layoutevo.layout import Layout
from layoutevo.runtime.expression import (
    DEPOSIT,
    INDEX,
    OPERATORS,
    deposit_by_shifts,
    evaluate,
    in_order,
    leaves,
)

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


@lru_cache(maxsize=_CACHED)
def run_time_terms(layout: Layout) -> tuple[Term, ...]:
    """With bit deposit, and extents that are known only when the kernel is called."""
    return _terms(layout.scheme.formula(True).offset, len(layout.shape))


@lru_cache(maxsize=_CACHED)
def constant_terms(layout: Layout) -> tuple[Term, ...]:
    """With masks and shifts, and extents that the compiler knows."""
    indices = leaves(INDEX, len(layout.shape))
    offset = layout.simplified().geometry.offset(indices)
    (expanded,) = evaluate([offset], {INDEX: indices}, OPERATORS | {DEPOSIT: deposit_by_shifts})
    return _terms(expanded, len(layout.shape))
