"""What the simulation counts on each line of a program, with the lines themselves."""

from dataclasses import dataclass

from layoutevo.fitness.explanation import Explanation, LineCounts
from layoutevo.machine import Machine
from layoutevo.program import Buffer


@dataclass(frozen=True, repr=False)
class Profile:
    """`source` has the text of each `file:number`. `layouts` has the arrays that do not lie as given.

    `notes` say which arrays the counts leave out.
    """

    name: str
    machine: Machine
    arrays: dict[str, Buffer]
    explanation: Explanation
    source: dict[str, str]
    layouts: dict[str, str]
    notes: tuple[str, ...] = ()

    @property
    def lines(self) -> tuple[LineCounts, ...]:
        return self.explanation.lines

    def weight(self, row: LineCounts) -> float:
        """How much a row's traffic is likely to cost, beside the others'."""
        if self.machine.gpu:
            return row.accesses * (row.sectors or row.passes or 0) + sum(row.misses.values())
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

    def loops_around(self, line: str) -> list[int]:
        """The numbers of the lines that open the loops around one of Python, innermost first."""
        file, _, number = line.rpartition(":")
        own = self.source.get(line, "")
        loops: list[int] = []
        depth = len(own) - len(own.lstrip())
        for above in range(int(number or 0) - 1, 0, -1):
            if (text := self.source.get(f"{file}:{above}")) is None:
                break
            if text.strip() and (indent := len(text) - len(text.lstrip())) < depth and text.strip()[0] != "#":
                loops, depth = loops + [above] * text.lstrip().startswith("for "), indent
        return loops
