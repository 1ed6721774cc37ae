"""Which arrays matter, and which of those a run could not try in every layout."""

from collections.abc import Mapping
from dataclasses import dataclass

from layoutevo.backends.interface import Analysis, Obstacle
from layoutevo.candidate import NEEDS_FULL_FAMILY, ONLY_TIMING
from layoutevo.pipeline.space import SMALLEST_TUNED_BYTES, tie_of, wanted_buffers
from layoutevo.result.settings import Settings
from layoutevo.search.space import Space

HOT_SHARE = 0.01  # of the accesses; no layout of an array with fewer is likely to gain 3%


@dataclass(frozen=True)
class Reach:
    """Sentences on the hot arrays that are out of reach, and on the other limits."""

    untried: tuple[str, ...]
    notes: tuple[str, ...]


def reach(analysis: Analysis, space: Space, settings: Settings, shares: Mapping[str, float]) -> Reach:
    """`shares` has each buffer's share of the traced accesses."""
    program = analysis.program
    untried: list[str] = []
    notes: list[str] = []
    for name in wanted_buffers(program, settings):
        if limit := _limit(name, analysis, settings):
            share = shares.get(name, 0)
            is_seen = share > 0 or name not in analysis.fixed or analysis.fixed[name].traced
            is_cold = is_seen and share < HOT_SHARE and name not in analysis.untraced
            (notes if is_cold else untried).append(limit)
        elif name in analysis.untraced:
            notes.append(f"{ONLY_TIMING} the layouts of {name}: {analysis.untraced[name]}.")
    shared = [name for name, buffer in program.buffers.items() if buffer.shared and name in analysis.fixed]
    notes += [f"The shared array {name} stays as it is: {analysis.fixed[name]}." for name in shared]
    records = {
        name: (Obstacle(NEEDS_FULL_FAMILY), buffer.nbytes)
        for name, buffer in program.buffers.items()
        if buffer.fields and settings.family != "full"
    }
    for name, (obstacle, nbytes) in (analysis.unreached | records).items():
        matters = not 0 < nbytes < SMALLEST_TUNED_BYTES and not settings.arrays
        (untried if matters else notes).append(f"{name} stays as it is: {obstacle}.")
    for tie in program.ties:
        if tie[0] in space.names:
            notes.append(f"{' and '.join(tie)} share a layout, because they are exchanged.")
    if not (space.slots or untried or any(buffer.shared for buffer in program.buffers.values())):
        notes.append(
            "No array can be tuned. That takes two or more axes, or records, and, unless it is named, "
            f"{SMALLEST_TUNED_BYTES} bytes."
        )
    return Reach(tuple(untried), tuple(notes))


def _limit(name: str, analysis: Analysis, settings: Settings) -> str:
    kinds = [(analysis.fixed, "stays as it is")]
    kinds += [(analysis.strided, "competes with strided layouts only")] * (settings.family != "strided")
    for obstacles, outcome in kinds:
        if name in obstacles:
            return f"{name} {outcome}: {obstacles[name]}."
        for other in tie_of(analysis.program, name):
            if other in obstacles:
                return f"{name} {outcome}, like {other}, with which it is exchanged: {obstacles[other]}."
    return ""
