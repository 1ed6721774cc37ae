"""The block shapes that are worth a trial."""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import permutations

from layoutevo.cuda.grids import MOST_ROWS_OF_BLOCKS, Extents
from layoutevo.program import Launch

_TALL: list[Extents] = [(8, 8, 4), (8, 4, 8), (4, 8, 8), (4, 4, 16), (2, 4, 32), (1, 8, 32), (1, 32, 8)]
_BY_RANK: dict[int, list[Extents]] = {
    1: [(32,), (64,), (128,), (256,), (512,), (1024,)],
    2: [*((1 << n, 256 >> n) for n in range(9)), (32, 1), (8, 4), (1, 32), (32, 2), (32, 32)],
    3: [(128, 2, 1), (64, 2, 2), (32, 8, 1), (32, 2, 2), (32, 1, 1), (16, 4, 4), *_TALL],
}
_WARP, _MOST_THREADS, _MOST_ALONG_Z = 32, 1024, 64


def first_blocks(launches: Sequence[Launch]) -> list[Extents]:
    """A coarse choice, from which a search goes on by `blocks_beside`."""
    ranks = sorted({len(one.block) for one in launches if one.may_change_block})
    return changing(launches, (block for rank in ranks for block in _BY_RANK[rank]))


def blocks_beside(block: Extents) -> Iterator[Extents]:
    """With one axis doubled or halved, or both."""
    for grown, shrunk in permutations([*range(len(block)), None], 2):
        other = tuple(
            n * 2 if axis == grown else n // 2 if axis == shrunk else n for axis, n in enumerate(block)
        )
        if _WARP <= math.prod(other) <= _MOST_THREADS and max(other[2:], default=1) <= _MOST_ALONG_Z:
            yield other


def changing(launches: Sequence[Launch], blocks: Iterable[Extents]) -> list[Extents]:
    """Those that would change a launch, and with which all can be made."""
    return [
        block
        for block in blocks
        for changed in [[one.with_block(block) for one in launches]]
        if changed != [*launches]
        and all(max(one.grid[1:], default=1) <= MOST_ROWS_OF_BLOCKS for one in changed)
    ]
