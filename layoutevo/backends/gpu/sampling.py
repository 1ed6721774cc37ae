"""Which of a call's requests go into its trace."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from layoutevo.program import Launch

_LAUNCHES_OF_A_KERNEL = 3
_WHOLE_WARP = 160  # requests; a warp that makes no more is recorded from its start to its end
_ENDS = 16  # the requests that are kept from the start of a longer one, and from its end
_STRETCHES, _STRETCH, _WARM = (
    2,
    128,
    32,
)  # from its middle: how many, how long, and the part that only warms up
_SHARE_OF_AN_END = 0.05


class Stretch(NamedTuple):
    """Of `blocks` blocks from the middle of a grid, each warp's `depth` requests from the one at `starts`.

    Those after the first `warm` stand for so many `requests` of an average block.
    """

    blocks: int
    depth: int
    starts: np.ndarray | int = 0
    warm: int = 0
    requests: float = 0.0


def block_count(launch: Launch) -> int:
    return math.prod(launch.grid)


def warp_count(launch: Launch) -> int:
    return -(-math.prod(launch.block) // 32)


def sampled_launches(launches: Sequence[Launch]) -> dict[int, list[Launch]]:
    """The numbers of a few launches of each kernel, each with the launches that it stands for."""
    chosen = {}
    for name in dict.fromkeys(launch.name for launch in launches):
        numbers = [n for n, launch in enumerate(launches) if launch.name == name]
        for part in np.array_split(numbers, min(len(numbers), _LAUNCHES_OF_A_KERNEL)):
            chosen[int(part[len(part) // 2])] = [launches[n] for n in part]
    return chosen


def stretches(counts: np.ndarray, room: int) -> list[Stretch]:
    """From the requests of each warp of the middle blocks, for a trace that has `room` for so many."""
    blocks, warps = counts.shape

    def fitting(depth: int, share: float) -> int:
        return min(max(int(room * share) // (depth * warps), 1), blocks)

    def standing_for(requests: np.ndarray) -> float:
        return float(requests.sum(axis=1).mean())

    if (longest := int(counts.max())) <= _WHOLE_WARP:
        return [Stretch(fitting(longest, 1), longest, requests=standing_for(counts))] if longest else []
    heads = np.minimum(counts, _ENDS)
    tails = np.minimum(counts - heads, _ENDS)
    middles, few = counts - heads - tails, fitting(_ENDS, _SHARE_OF_AN_END)
    ends = (counts - tails)[blocks // 2 - few // 2 :][:few]
    found = [
        Stretch(few, _ENDS, 0, 0, standing_for(heads)),
        Stretch(few, _ENDS, ends, 0, standing_for(tails)),
    ]
    # The warps that are still running at each moment say where the bulk of the requests lies.
    many = fitting(_STRETCH, (1 - 2 * _SHARE_OF_AN_END) / _STRETCHES)
    own = np.maximum(middles[blocks // 2 - many // 2 :][:many].ravel(), 1)
    made = np.cumsum(np.cumsum(np.bincount(own)[:0:-1])[::-1])
    for part in range(_STRETCHES):
        middle = _ENDS + int(np.searchsorted(made, made[-1] * (part + 0.5) / _STRETCHES))
        start = max(min(middle - _STRETCH // 2, _ENDS + len(made) - _STRETCH), 0)
        found.append(Stretch(many, _STRETCH, start, _WARM, standing_for(middles) / _STRETCHES))
    return found
