"""The block shapes that are worth a trial."""

from collections.abc import Sequence

from layoutevo.cuda.grids import Extents
from layoutevo.program import Launch

_TALL: list[Extents] = [(8, 8, 4), (8, 4, 8), (4, 8, 8), (4, 4, 16), (2, 4, 32), (1, 8, 32), (1, 32, 8)]
_BY_RANK: dict[int, list[Extents]] = {
    1: [(32,), (64,), (128,), (256,), (512,), (1024,)],
    2: [
        *((1 << n, 256 >> n) for n in range(9)),
        *((1 << n, 128 >> n) for n in range(2, 8)),
        (32, 16),
        (16, 32),
    ],
    3: [(128, 2, 1), (64, 4, 1), (64, 2, 2), (32, 8, 1), (32, 4, 2), (32, 2, 2), (16, 4, 4), *_TALL],
}
_MOST_ROWS_OF_BLOCKS = 65535


def other_blocks(launches: Sequence[Launch]) -> list[Extents]:
    """Those that would change a launch whose grid is a function of its block."""
    free = [one for one in launches if one.grid_for]
    ranks = sorted({len(one.block) for one in free})
    return [
        block
        for rank in ranks
        for block in _BY_RANK[rank]
        for own in [[one for one in free if len(one.block) == rank]]
        if any(one.with_block(block).block != one.block for one in own)
        and all(max(one.with_block(block).grid[1:], default=1) <= _MOST_ROWS_OF_BLOCKS for one in own)
    ]
