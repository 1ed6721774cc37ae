"""What the simulation counts on each line of a program, with the lines themselves."""

from dataclasses import dataclass, replace

from layoutevo.machine import Machine
from layoutevo.program import Buffer
from layoutevo.result.remark import Remark
from layoutevo.simulate.explanation import MISSES, PAGES, SCALAR_LOOPS, Explanation, LineCounts

# Roughly what a GPU's memory takes for a sector and for a page, beside what L2 takes for a sector.
_GPU_SECTOR, _GPU_PAGE = 2, 6


def completed(explanation: Explanation, machine: Machine) -> Explanation:
    """A count that a file leaves out is zero, and a row with no accesses says nothing."""
    levels = [cache.name for cache in machine.caches]
    lines = tuple(
        # Shared memory has no misses at all.
        row
        if machine.gpu and row.passes and not row.misses
        else replace(row, misses={level: row.misses.get(level, 0) for level in levels})
        for row in explanation.lines
        if row.accesses > 0
    )
    zeros = {} if machine.gpu else dict.fromkeys((MISSES, PAGES, SCALAR_LOOPS), 0.0)
    return replace(explanation, lines=lines, costs=zeros | explanation.costs)


@dataclass(frozen=True, repr=False)
class Profile:
    """`source` has the text of each `file:number`. `layouts` has the arrays that do not lie as given.

    `remarks` say where the counts fall short. Unless it `is_whole`, they lack some array's accesses.
    """

    name: str
    machine: Machine
    arrays: dict[str, Buffer]
    explanation: Explanation
    source: dict[str, str]
    layouts: dict[str, str]
    remarks: tuple[Remark, ...] = ()
    is_whole: bool = True

    @property
    def lines(self) -> tuple[LineCounts, ...]:
        return self.explanation.lines

    def weight(self, row: LineCounts) -> float:
        """How much a row's traffic is likely to cost, beside the others'."""
        if self.machine.gpu:
            in_l1 = row.accesses * ((row.sectors or row.passes or 0) + (row.cache_lines or 0)) / 2
            in_memory = _GPU_SECTOR * row.misses.get(self.machine.caches[-1].name, 0)
            return in_l1 + sum(row.misses.values()) + in_memory + _GPU_PAGE * row.page_misses
        return self.weighted(row.misses)

    def weighted(self, misses: dict[str, float]) -> float:
        """Each miss counts by the root of the wait for the next level, as in the fitness."""
        caches = self.machine.caches
        waits = [*(cache.latency for cache in caches[1:]), self.machine.memory_latency]
        return sum(misses.get(cache.name, 0) * wait**0.5 for cache, wait in zip(caches, waits))

    def conflicts(self, row: LineCounts) -> tuple[str, float]:
        """The level whose misses cost a row the most, and the share of those that are conflicts."""
        level = max(row.misses, key=lambda name: self.weighted({name: row.misses[name]}))
        return level, row.conflicts.get(level, 0) / max(row.misses[level], 1)
