"""From the analysis, the traces and the user's settings to the space that is searched."""

from collections.abc import Sequence

import numpy as np

from layoutevo.backends.interface import Analysis
from layoutevo.layout import DEFAULT_OVERHEAD, Plan
from layoutevo.layout.groups import Member
from layoutevo.layout.shapes import is_flat
from layoutevo.machine import Machine
from layoutevo.pipeline.access_patterns import Habits
from layoutevo.program import Place, PlaceKind, Program
from layoutevo.result.settings import Settings
from layoutevo.search.forms import Forms
from layoutevo.search.paper import PaperSpace
from layoutevo.search.space import Slot, Space
from layoutevo.simulate.estimate import line_bytes

SMALLEST_TUNED_BYTES = 4096  # a smaller array stays in the first cache in any layout


def wanted_buffers(program: Program, settings: Settings) -> list[str]:
    """Those that the user would have tuned: with two axes or more, or of records in the full family."""
    return [
        name
        for name, buffer in program.buffers.items()
        if (settings.family == "full" if buffer.fields else not is_flat(buffer.shape))
        and not buffer.shared
        and _is_chosen(program, name, settings)
    ]


def _is_chosen(program: Program, name: str, settings: Settings) -> bool:
    return (
        name in settings.arrays if settings.arrays else program.buffers[name].nbytes >= SMALLEST_TUNED_BYTES
    )


def tie_of(program: Program, name: str) -> tuple[str, ...]:
    return next((tie for tie in program.ties if name in tie), (name,))


def mergeable_with(program: Program, name: str) -> list[str]:
    """The single arguments of scalars that come in the same calls at the same extents, each with its tie.

    That includes this buffer, unless it cannot be merged at all.
    """

    def extents(other: str) -> list[object]:
        return [step.buffers[other].shape if other in step.buffers else None for step in program.steps]

    listed = {
        other
        for step in program.steps
        for place, other in step.arrays.items()
        if Place.of(place).kind is PlaceKind.ITEMS
    }
    like = [
        other
        for other, buffer in program.buffers.items()
        if not (buffer.fields or buffer.site or other in listed) and extents(other) == extents(name)
    ]
    whole = [other for other in like if set(tie_of(program, other)) <= set(like)]
    return whole if name in whole else []


def build_space(
    analysis: Analysis, machine: Machine, settings: Settings, habits: Habits, cures: Sequence[Plan] = ()
) -> Space:
    """`cures` are for bank conflicts in a GPU's shared memory."""
    program = analysis.program
    kin = _kin(analysis, settings, habits) if settings.family == "full" and program.may_merge else {}
    groups = dict.fromkeys(tie_of(program, name) for name in [*wanted_buffers(program, settings), *kin])
    slots = [
        _slot(names, analysis, machine, settings, habits, kin.get(names[0], ()))
        for names in groups
        if not analysis.fixed.keys() & names
    ]
    # An array with one axis has no choice but its groups.
    useful = [slot for slot in slots if not is_flat(slot.shape) or slot.forms.used or slot.forms.kin]
    for name in dict.fromkeys(name for plan in cures for name in plan if settings.family != "paper"):
        own = tuple(plan[name] for plan in cures if name in plan)
        useful.append(Slot((name,), program.buffers[name].layout, 1, forms=Forms(twists=True), cures=own))
    space = Space(tuple(useful), settings.max_overhead or DEFAULT_OVERHEAD)
    return PaperSpace.within(space, settings.max_overhead) if settings.family == "paper" and useful else space


def _kin(analysis: Analysis, settings: Settings, habits: Habits) -> dict[str, tuple[str, ...]]:
    """For each buffer that may be merged, those with which it may: they are often accessed at one index.

    Callers expect an array with one axis to pass through `pack` and be filled, so it must only be read.
    """
    program = analysis.program
    limited = {*analysis.fixed, *analysis.strided, *analysis.untraced, *settings.reserve}
    limited |= {name for name in habits.written if is_flat(program.buffers[name].shape)}
    free = [
        name
        for name in program.buffers
        if not limited.intersection(tie_of(program, name)) and _is_chosen(program, name, settings)
    ]
    kin: dict[str, tuple[str, ...]] = {}
    for like in dict.fromkeys(tuple(o for o in mergeable_with(program, name) if o in free) for name in free):
        ties = {tie_of(program, name)[0]: tie_of(program, name) for name in like}
        *_, loose = habits.clusters({first: [(name, "") for name in tie] for first, tie in ties.items()})
        for firsts in loose:
            names = tuple(name for first in firsts for name in ties[first])
            kin |= dict.fromkeys(names if len(names) > 1 else (), names)
    return kin


def _slot(
    names: tuple[str, ...],
    analysis: Analysis,
    machine: Machine,
    settings: Settings,
    habits: Habits,
    kin: Sequence[str],
) -> Slot:
    buffers = analysis.program.buffers
    first = buffers[names[0]]
    reserved = [settings.reserve[name] for name in names if name in settings.reserve]
    strided_only = settings.family == "strided" or bool(analysis.strided.keys() & names)
    is_free = settings.family == "full" and not strided_only
    return Slot(
        names,
        first.layout,
        line=max(line_bytes(machine) // first.access_bytes, 1),
        strided_only=strided_only,
        reserve=(reserved[0][0] % len(first.shape), reserved[0][1]) if reserved else (),
        untraced=bool(analysis.untraced.keys() & names),
        shapes={name: buffers[name].shape for name in names if buffers[name].shape != first.shape},
        forms=_forms(names, analysis.program, habits, kin, not reserved) if is_free else Forms(),
    )


def _forms(
    names: tuple[str, ...], program: Program, habits: Habits, kin: Sequence[str], twists: bool
) -> Forms:
    first = program.buffers[names[0]]
    twists = twists and not is_flat(first.shape)
    fields = {field.name: [(name, field.name) for name in names] for field in first.fields}
    used = {field: parts for field, parts in fields.items() if habits.used.intersection(parts)}
    return Forms(
        twists,
        habits.skews(names) if twists else (),
        tuple(field.member for field in first.fields),
        first.itemsize,
        tuple(used),
        tuple(Member(name, np.dtype(program.buffers[name].dtype)) for name in kin),
        (*habits.clusters({**used} or {name: [(name, "")] for name in kin}), *[(tuple(kin),)] * bool(kin)),
    )
