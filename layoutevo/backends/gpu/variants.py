"""The rewrites of a GPU kernel that change its compiled code, and the launches for which each holds."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from layoutevo.cuda.grids import MOST_ROWS_OF_BLOCKS, Extents, exchanged
from layoutevo.cuda.library import cupy
from layoutevo.packed.gpu.methods import OnDevice
from layoutevo.program.rewrite import Rewrite, RewriteKind, Rewrites


class Variant(NamedTuple):
    """If it `swaps`, x and y trade places in the kernel and in its launch, so a warp runs along the other.

    Each thread still sees the indices that it saw. If it `restricts`, the pointers are `__restrict__`.
    """

    swaps: bool = False
    restricts: bool = False

    @classmethod
    def of(cls, rewrites: Rewrites, kernel: str) -> "Variant":
        kinds = {one.kind for one in rewrites if one.site == kernel.partition("#")[0]}
        return cls(RewriteKind.THREADS in kinds, RewriteKind.RESTRICT in kinds)

    def for_launch(self, grid: Extents, args: Sequence[Any], written: Collection[int]) -> "Variant":
        """`written` has the positions of the arrays that the kernel may change."""
        return Variant(
            self.swaps and grid[0] <= MOST_ROWS_OF_BLOCKS, self.restricts and are_apart(args, written)
        )


AS_WRITTEN = Variant()


class Swapped:
    """The driver's function of a variant that `swaps`. It takes the grid and the block as they were."""

    def __init__(self, function: Any) -> None:
        self._function = function

    @property
    def ptr(self) -> int:
        return self._function.ptr

    def __call__(self, grid: Extents, block: Extents, *others: Any) -> None:
        self._function(exchanged(grid), exchanged(block), *others)


def swapped_threads(kernel: str, line: str) -> Rewrite:
    words = "the threads of a warp run along y in place of x"
    return Rewrite(RewriteKind.THREADS, kernel, "y", words=words, line=line)


def restricted_pointers(kernel: str, line: str) -> Rewrite:
    words = "the pointers are __restrict__ in each launch whose arrays do not overlap"
    return Rewrite(RewriteKind.RESTRICT, kernel, "all", words=words, line=line)


def are_apart(args: Sequence[Any], written: Collection[int]) -> bool:
    """Whether each array that is written has an allocation to itself, since a kernel may reach past a view.

    Memory that is not from CuPy's pool could be a part of anything.
    """
    arrays = [one.storage if isinstance(one, OnDevice) else one for one in args]
    owners = [one.data.mem if isinstance(one, cupy().ndarray) else None for one in arrays]
    if not all(isinstance(one, cupy().cuda.memory.PooledMemory | None) for one in owners):
        return False
    return all(owners.count(owners[n]) == 1 for n in written)
