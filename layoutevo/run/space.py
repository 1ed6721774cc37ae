"""From the analysis and the user's settings to the space that is searched."""

from layoutevo.backends.interface import Analysis
from layoutevo.fitness.estimate import line_bytes
from layoutevo.layout import DEFAULT_OVERHEAD
from layoutevo.machine import Machine
from layoutevo.program import Program
from layoutevo.result.settings import Settings
from layoutevo.search.paper import PaperSpace
from layoutevo.search.space import Slot, Space

SMALLEST_TUNED_BYTES = 4096  # a smaller array stays in the first cache in any layout


def wanted_buffers(program: Program, settings: Settings) -> list[str]:
    """Those that the user would have tuned: with two axes or more, and either named or not tiny."""
    return [
        name
        for name, buffer in program.buffers.items()
        if sum(extent > 1 for extent in buffer.shape) > 1
        and (name in settings.arrays if settings.arrays else buffer.nbytes >= SMALLEST_TUNED_BYTES)
    ]


def tie_of(program: Program, name: str) -> tuple[str, ...]:
    return next((tie for tie in program.ties if name in tie), (name,))


def build_space(analysis: Analysis, machine: Machine, settings: Settings) -> Space:
    program = analysis.program
    groups = dict.fromkeys(tie_of(program, name) for name in wanted_buffers(program, settings))
    slots = [
        _slot(names, analysis, machine, settings) for names in groups if not analysis.fixed.keys() & names
    ]
    space = Space(tuple(slots), settings.max_overhead or DEFAULT_OVERHEAD)
    return PaperSpace.within(space, settings.max_overhead) if settings.family == "paper" and slots else space


def _slot(names: tuple[str, ...], analysis: Analysis, machine: Machine, settings: Settings) -> Slot:
    buffers = analysis.program.buffers
    first = buffers[names[0]]
    reserved = [settings.reserve[name] for name in names if name in settings.reserve]
    return Slot(
        names,
        first.layout,
        line=max(line_bytes(machine) // first.itemsize, 1),
        strided_only=settings.family == "strided" or bool(analysis.strided.keys() & names),
        reserve=(reserved[0][0] % len(first.shape), reserved[0][1]) if reserved else (),
        untraced=bool(analysis.untraced.keys() & names),
        shapes={name: buffers[name].shape for name in names if buffers[name].shape != first.shape},
    )
