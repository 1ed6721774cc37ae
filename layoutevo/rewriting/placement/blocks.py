"""The memory that a call needs when some of its arrays share blocks that are kept between calls."""

from collections.abc import Collection, Sequence
from itertools import count

from layoutevo.rewriting.placement.tracing import Allocation, Origin


def kept_blocks(allocations: Sequence[Allocation], reused: Collection[Origin]) -> list[int]:
    """The bytes that are used of each. An array takes the first free block, as it does in the patch."""
    block_of: dict[int, int] = {}
    used: dict[int, int] = {}
    for n, one in enumerate(allocations):
        if one.origin in reused:
            taken = {block_of.get(other) for other in one.beside}
            block_of[n] = block = next(block for block in count() if block not in taken)
            used[block] = max(used.get(block, 0), one.size)
    return [*used.values()]


def peak_bytes(allocations: Sequence[Allocation], reused: Collection[Origin]) -> int:
    fresh = [0 if one.origin in reused else one.size for one in allocations]
    at_once = (fresh[n] + sum(fresh[other] for other in one.beside) for n, one in enumerate(allocations))
    return sum(kept_blocks(allocations, reused)) + max(at_once, default=0)
