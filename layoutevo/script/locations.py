"""Where in the user's files each of a program's buffers can be given its layout."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from layoutevo.handover.source import Span
from layoutevo.program import Program
from layoutevo.result.record import Record
from layoutevo.script.births import IN_A_LIBRARY
from layoutevo.script.launch import is_own
from layoutevo.script.observer import kernel_key, place_key
from layoutevo.script.runs import Outcome, Script

_UNUSED = "the second run of the script did not use it"


@dataclass(frozen=True)
class Homes:
    """`births` has the expressions that make each argument, and `obstacles` why a buffer cannot be patched.

    `callers` has the calls of each kernel, if they are all in the user's files, which are the `modules`.
    `libraries` says whose array each argument is: `numpy`, `cupy` or `numba`.
    """

    births: Mapping[str, frozenset[Span]]
    obstacles: Mapping[str, str]
    callers: Mapping[str, tuple[Span, ...]]
    modules: tuple[str, ...]
    libraries: Mapping[str, str]

    @property
    def ties(self) -> list[list[str]]:
        """One expression gives one layout."""
        together = defaultdict(list)
        for name, spans in self.births.items():
            for span in spans:
                together[span].append(name)
        return [*together.values()]


def homes_of(program: Program, located: Outcome, script: Script, record: Record | None = None) -> Homes:
    """Only the `record` of a run knows the buffers that the kernels allocate."""
    births: dict[str, set[Span]] = defaultdict(set)
    obstacles: dict[str, str] = {}
    libraries: dict[str, str] = {}
    callers = {
        key: spans
        for key, spans in located.callers.items()
        if all(is_own(s.file, script.folder) for s in spans)
    }
    for step in program.steps:
        for place, name in step.arrays.items():
            source = located.sources.get(place_key(step.kernel, place, len(step.buffers[name].shape)))
            births[name] |= {*source.births} if source else set()
            libraries[name] = source.library if source else ""
            obstacles[name] = [*source.obstacles, IN_A_LIBRARY][0] if source else _UNUSED
    for step, call in zip(program.steps, record.calls) if record else ():
        for name in call.arrays.values():
            site = record.arrays[name].site if record else ""
            if site and not (
                is_own(site.rpartition(":")[0], script.folder) or kernel_key(step.kernel) in callers
            ):
                obstacles[name] = f"{IN_A_LIBRARY}, at {site}"
    found = {name: frozenset(spans) for name, spans in births.items() if spans}
    return Homes(
        found,
        {name: why for name, why in obstacles.items() if name not in found},
        callers,
        located.modules,
        libraries,
    )
