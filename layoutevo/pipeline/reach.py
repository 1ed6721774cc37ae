"""Which arrays matter, and which of those a run could not try in every layout."""

from collections.abc import Mapping
from dataclasses import dataclass

from layoutevo.backends.interface import Analysis
from layoutevo.pipeline.space import SMALLEST_TUNED_BYTES, tie_of, wanted_buffers
from layoutevo.program.obstacle import Obstacle, ObstacleKind
from layoutevo.result.remark import Remark, Topic
from layoutevo.result.settings import Settings
from layoutevo.search.space import Space

HOT_SHARE = 0.01  # of the accesses; no layout of an array with fewer is likely to gain 3%
_NEEDS_FULL_FAMILY = Obstacle("only the full family lays out records", kind=ObstacleKind.FAMILY)


@dataclass(frozen=True)
class Reach:
    """The hot arrays that are out of reach, and the other limits."""

    omissions: tuple[Remark, ...]
    remarks: tuple[Remark, ...]


def reach(analysis: Analysis, space: Space, settings: Settings, shares: Mapping[str, float]) -> Reach:
    """`shares` has each buffer's share of the traced accesses."""
    program = analysis.program
    untried: list[Remark] = []
    notes: list[Remark] = []
    for name in wanted_buffers(program, settings):
        if limit := _limit(name, analysis, settings):
            share = shares.get(name, 0)
            is_seen = share > 0 or name not in analysis.fixed or analysis.fixed[name].traced
            is_cold = is_seen and share < HOT_SHARE and name not in analysis.untraced
            # Where nothing but strides can ever be passed, no more is left to try.
            is_all = (
                limit.topic == Topic.STRIDES_ONLY
                and analysis.strided[limit.subjects[-1]].kind == ObstacleKind.PLAIN
            )
            (notes if is_cold or is_all else untried).append(limit)
        elif name in analysis.untraced:
            notes.append(Remark(Topic.UNTRACED, (name,), analysis.untraced[name]))
    shared = [name for name, buffer in program.buffers.items() if buffer.shared and name in analysis.fixed]
    notes += [Remark(Topic.FIXED_SHARED, (name,), analysis.fixed[name]) for name in shared]
    records = {
        name: (_NEEDS_FULL_FAMILY, buffer.nbytes)
        for name, buffer in program.buffers.items()
        if buffer.fields and settings.family != "full"
    }
    for name, (obstacle, nbytes) in (analysis.unreached | records).items():
        matters = not 0 < nbytes < SMALLEST_TUNED_BYTES and not settings.arrays
        (untried if matters else notes).append(Remark(Topic.FIXED, (name,), obstacle))
    for tie in program.ties:
        if tie[0] in space.names:
            notes.append(Remark(Topic.TIED, tie))
    if not (space.slots or untried or any(buffer.shared for buffer in program.buffers.values())):
        notes.append(Remark(Topic.NOTHING_TO_TUNE, (str(SMALLEST_TUNED_BYTES),)))
    if analysis.fixed_block:
        notes.append(Remark(Topic.FIXED_BLOCK, (), analysis.fixed_block))
    return Reach(tuple(untried), tuple(notes))


def _limit(name: str, analysis: Analysis, settings: Settings) -> Remark | None:
    kinds = [(analysis.fixed, Topic.FIXED)]
    kinds += [(analysis.strided, Topic.STRIDES_ONLY)] * (settings.family != "strided")
    for obstacles, topic in kinds:
        for cause in (name, *tie_of(analysis.program, name)):
            if cause in obstacles:
                return Remark(topic, tuple(dict.fromkeys((name, cause))), obstacles[cause])
    return None
