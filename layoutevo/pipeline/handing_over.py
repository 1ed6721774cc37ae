"""Checking and timing the ways in which a user can have a gain: edits of the source, and `wrap`."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from layoutevo.backends.interface import Handover, Unusable
from layoutevo.errors import KernelError
from layoutevo.handover.diff import unified_diff
from layoutevo.handover.edit import NoEdit
from layoutevo.measure.comparison import Comparison
from layoutevo.measure.confirmation import against_given
from layoutevo.measure.race import Race
from layoutevo.measure.statistics import LEAST_GAIN
from layoutevo.pipeline.budget import RaceBudget
from layoutevo.program.obstacle import OUT_OF_TIME, Obstacle, ObstacleKind
from layoutevo.result.patch import Patch, patch_text
from layoutevo.result.record import Record

_AS_GOOD = 1.05  # an edit within this factor of its plan's gain has reached it, as far as timings can tell
_MOST_OTHER_PLANS = 3  # each costs a compilation


def tried_patches(record: Record, race: Race, budget: RaceBudget) -> tuple[Patch, ...]:
    """Of those that gain, the simplest of the fastest is offered. One is timed whatever the budget."""
    patches: list[Patch] = []
    handovers: list[Handover | None] = []
    for row in (record.chosen, *_other_rows(record)):
        speedup = record.candidates[row].speedup
        assert speedup is not None
        forms = _forms(record, row, race, budget, patches) if _may_beat(speedup.value, patches) else ()
        for patch, handover in forms:
            patches.append(patch)
            handovers.append(handover)
            if not _may_beat(speedup.value, patches):
                break
    best = max(map(_gain, patches), default=0)
    for n, patch in enumerate(patches):
        if best and _gain(patch) * LEAST_GAIN >= best:
            patches[n] = replace(
                _packing_by_itself(patch, handovers[n], record, race, budget), is_offered=True
            )
            break
    return tuple(patches)


def packing_each_call(record: Record, race: Race, budget: RaceBudget) -> Comparison | None:
    """`wrap` on plain arrays. It is timed only if one call could repay its copies."""
    if _may_pay_in_one_call(record) and budget.has_room_for_an_edit():
        with suppress(Unusable):
            bench = race.bench.packing_each_call()
            return against_given(race, bench, record.recommended, budget.comparison_deadline)
    return None


def _may_pay_in_one_call(record: Record) -> bool:
    return bool(record.proof and record.proof.break_even == 1)


def _packing_by_itself(
    patch: Patch, handover: Handover | None, record: Record, race: Race, budget: RaceBudget
) -> Patch:
    """The form that needs no change of its callers, if that gains too. Otherwise the patch as it is."""
    if not (handover and _may_pay_in_one_call(record) and budget.has_room_for_an_edit()):
        return patch
    with suppress(NoEdit):
        if by_name := handover.packing_each_call():
            other = _timed(_written(by_name, patch.row, record), by_name, record, race, budget)
            return replace(other, proof=patch.proof, with_packing=other.proof) if _gain(other) else patch
    return patch


def _other_rows(record: Record) -> list[int]:
    """The plans to fall back on, fastest first. The best strided ones are among them, as the likeliest."""
    gains = {
        n: row.speedup.value
        for n, row in enumerate(record.candidates)
        if n != record.chosen and row.eligible and row.speedup and row.speedup.value > LEAST_GAIN
    }
    ranked = sorted(gains, key=lambda n: -gains[n])
    kept = [n for n in ranked if record.candidates[n] in record.for_numpy]
    kept += [n for n in ranked if n not in kept][: _MOST_OTHER_PLANS - len(kept)]
    return [n for n in ranked if n in kept]


def _gain(patch: Patch) -> float:
    """Zero unless it is proved."""
    return patch.proof.speedup.value if patch.proof and patch.proof.shows_gain else 0


def _may_beat(gain: float, patches: Sequence[Patch]) -> bool:
    return gain > _AS_GOOD * max(map(_gain, patches), default=0)


def _forms(
    record: Record, row: int, race: Race, budget: RaceBudget, earlier: Sequence[Patch]
) -> Iterator[tuple[Patch, Handover | None]]:
    """Each form of one plan in turn, simplest first."""
    candidate = record.candidates[row]
    try:
        for handover in race.bench.runner.handovers(candidate.plan, candidate.block):
            patch = _written(handover, row, record)
            if any(one.proof for one in earlier) and not budget.has_room_for_an_edit():
                yield replace(patch, obstacle=OUT_OF_TIME), handover
                return
            yield _timed(patch, handover, record, race, budget), handover
    except NoEdit as error:
        yield Patch(row, obstacle=_obstacle(error)), None


def _timed(patch: Patch, handover: Handover, record: Record, race: Race, budget: RaceBudget) -> Patch:
    bench, candidate = race.bench.edited(handover), record.candidates[patch.row]
    try:
        return replace(patch, proof=against_given(race, bench, candidate, budget.comparison_deadline))
    except (NoEdit, Unusable, KernelError) as error:
        return replace(patch, obstacle=_obstacle(error))


def _written(handover: Handover, row: int, record: Record) -> Patch:
    patch = Patch(row, usage=handover.usage, only_strides=handover.only_strides)
    if not (files := handover.edit.files):
        return patch
    named = [Path(app.rpartition(":")[0]) for app in (record.origin.apps if record.origin else ())]
    kernel_files = [path.resolve() for path in named if path.is_file()]
    folder = Path(os.path.commonpath([path.parent for path in (*files, *kernel_files)]))
    return replace(patch, text=patch_text(unified_diff(files, folder)), folder=str(folder))


def _obstacle(error: NoEdit | Unusable | KernelError) -> Obstacle:
    if isinstance(error, NoEdit):
        return Obstacle(error.reason, error.line, kind=ObstacleKind.SOURCE)
    if isinstance(error, Unusable):
        return error.obstacle
    return Obstacle(str(error).splitlines()[0].rstrip("."), kind=ObstacleKind.OTHER)
