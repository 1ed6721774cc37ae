"""The patched versions of a script that are worth a trial."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial

from layoutevo.backends.gpu.numba_cuda.statements import GpuStatements
from layoutevo.backends.interface import Runner
from layoutevo.backends.registry import open_runner
from layoutevo.candidate import Candidate
from layoutevo.handover.edit import Edit, NoEdit
from layoutevo.handover.forms import forms_for
from layoutevo.measure.statistics import clears
from layoutevo.pipeline.budget import SCORE_PATIENCE
from layoutevo.program import Program
from layoutevo.program.obstacle import Obstacle, ObstacleKind
from layoutevo.program.rewrite import Rewrites
from layoutevo.result.patch import Patch
from layoutevo.result.record import Record
from layoutevo.script.launches import with_cuda_entries, with_launches
from layoutevo.script.locations import Homes
from layoutevo.script.packing import with_edited_kernels, with_rewrites
from layoutevo.script.patching import with_strides
from layoutevo.script.proving import Trial

_MOST_VERSIONS = 4  # each costs two of the script's runs before one is proved


def trials_of(record: Record, homes: Homes, program: Program) -> tuple[list[Trial], list[Patch]]:
    """Simplest first, and the plans for which no patch could be written, each with its obstacle."""
    trials: list[Trial] = []
    unwritten: list[Patch] = []
    # Only the rewrites of GPU kernels, and all edits of CUDA C, need the compiled code.
    runner = cache(lambda: open_runner(program, True, SCORE_PATIENCE, axes=record.axes or None))

    def host(rewrites: Rewrites) -> Runner:
        assert runner().analysis  # which adds the arrays in shared memory to its program
        return runner().rewritten(rewrites)

    for row in _rows(record, homes):
        position, edits, errors = record.candidates.index(row), list[Edit](), []
        for write in _ways(record, homes, row, partial(host, row.rewrites)):
            try:
                if (edit := write()).files and edit not in edits:
                    edits.append(edit)
            except NoEdit as error:
                errors.append(error)
        trials += [Trial(replace(record, chosen=position), edit) for edit in edits]
        if errors and not edits:
            obstacle = Obstacle(errors[0].reason, errors[0].line, kind=ObstacleKind.SOURCE)
            unwritten.append(Patch(position, obstacle=obstacle, of_script=True))
    return trials[:_MOST_VERSIONS], unwritten


def _rows(record: Record, homes: Homes) -> list[Candidate]:
    """The best axis order is among them whatever the kernels said, since NumPy's own lines may gain by it."""
    rows = [
        row
        for row in record.candidates
        if (row.plan or row.rewrites) and not row.plan.keys() & homes.obstacles.keys()
    ]
    orders = [row for row in rows if row.eligible and _is_axis_order(record, row)]
    best = max(
        orders, key=lambda row: (row.speedup.value if row.speedup else 0, row.fitness or 0), default=None
    )
    # Rewrites alone need no conversion, which may cost a program more than the layouts bring.
    alone = [row for row in rows if row.eligible and not row.plan and row.speedup and clears(row.speedup)]
    fastest_alone = min(alone, key=lambda row: row.time, default=None)
    gaining = [fastest_alone, record.best_strided, record.recommended] if record.verdict == "switch" else []
    if record.backend == "cuda_c":  # its kernels take no plain array in another order
        return [*{row.key: row for row in gaining[::2] if row and row in rows}.values()]
    if record.rewrites:  # plain strides seldom match those, and must not use up the trials
        return [*{row.key: row for row in (*gaining[::2], best) if row and row in rows}.values()]
    return [*{row.key: row for row in (best, *gaining) if row and row in rows}.values()]


def _is_strided(record: Record, row: Candidate) -> bool:
    return row.is_strided and not any(record.arrays[name].shared for name in row.plan)


def _is_axis_order(record: Record, row: Candidate) -> bool:
    is_dense = not any(any(layout.pad) or layout.tile for layout in row.plan.values())
    return is_dense and _is_strided(record, row) and not row.rewrites


def _ways(
    record: Record, homes: Homes, row: Candidate, host: Callable[[], Runner]
) -> Iterator[Callable[[], Edit]]:
    """Strides need edited kernels too if only those gained, as when a view loses the loop's vectors."""
    if record.backend == "cuda_c":
        yield lambda: with_cuda_entries(homes, host(), row.plan)
        return
    on_gpu = bool(record.machine.gpu)

    def rewritten(other: Callable[[], Edit] = lambda: Edit({})) -> Edit:
        return with_launches(homes, host(), other) if on_gpu else with_rewrites(homes, row.rewrites, other)

    if not row.plan:
        yield rewritten
        return
    if _is_strided(record, row) and not row.has_new_loops:
        strides = partial(with_strides, homes, row.plan, record.arrays)
        yield partial(rewritten, strides) if row.rewrites else strides
    gaining = [one for one in record.patches if record.candidates[one.row] == row and one.is_offered]
    if not _is_strided(record, row) or row.has_new_loops or any(not one.only_strides for one in gaining):
        for form in forms_for(row.plan, on_gpu, row.has_new_loops):
            if row.has_new_loops or not (form.as_views and _is_strided(record, row)):
                edit = partial(with_edited_kernels, homes, row.plan, record.arrays)
                if on_gpu:
                    yield partial(edit, replace(form, walker=GpuStatements), host=row.rewrites and host())
                else:
                    yield partial(edit, form, row.rewrites)
