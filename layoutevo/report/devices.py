"""The words, columns and units in which a CPU's counts differ from a GPU's."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from layoutevo.machine import Machine


@dataclass(frozen=True)
class DeviceWords:
    """`ratios` has the columns of a listing that follow the accesses, by the field of `LineCounts` for each.

    `whole_time` makes a call's time of its simulated costs, and `share` names a part of that. `swap` is the
    advice for a walk across the rows, where that does not depend on the loops. A device that `has_conflicts`
    counts conflict misses and misses of its TLB.
    """

    accesses: str
    ratios: dict[str, str]
    used: str
    stride: str
    misses: str
    legend: str
    fitness: str
    cost: str
    whole_time: Callable[[Iterable[float]], float]
    share: str
    swap: str
    has_conflicts: bool


_WORDS = {
    "cpu": DeviceWords(
        accesses="accesses",
        ratios={},
        used="line used",
        stride="inner stride",
        misses="misses",
        legend="Conflicts are misses that would go if a line could use any cache set, in the costliest "
        "level. The stride is in bytes, from one turn of the inner loop to the next.",
        fitness="fitness (accesses per cycle)",
        cost="cycles per access",
        whole_time=sum,
        share="% of the time as given",
        swap="",
        has_conflicts=True,
    ),
    "gpu": DeviceWords(
        accesses="requests",
        ratios={"sectors": "sectors each", "cache_lines": "lines each", "passes": "bank passes"},
        used="sector used",
        stride="thread stride",
        misses="sector misses",
        legend="A request is one access by a warp. Sectors have 32 bytes and lines 128. Misses count "
        "sectors. The stride is in bytes, from one thread to the next.",
        fitness="fitness (warp requests per ns)",
        cost="ns per warp request",
        whole_time=max,  # its units work side by side
        share="time of each unit, in % of the busiest as given",
        swap="Swapping the roles of x and y in the thread's index would let neighbouring threads touch "
        "neighbouring elements, with no change of layout. That was not tried: check the results.",
        has_conflicts=False,
    ),
}


def words_for(machine: Machine | str) -> DeviceWords:
    """For a machine, or for the name of a kind of device."""
    return _WORDS[machine if isinstance(machine, str) else machine.device]
