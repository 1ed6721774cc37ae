"""Setting a run up: its machine, its back end and its folder."""

import math
import time
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from layoutevo.backends.interface import TRACE_FILE, Runner
from layoutevo.backends.registry import backend_named, open_runner
from layoutevo.errors import InputError
from layoutevo.files import PathLike
from layoutevo.machine import Machine
from layoutevo.pipeline.budget import Budget
from layoutevo.pipeline.journal import Journal, Progress
from layoutevo.pipeline.machines import is_host, machine_for
from layoutevo.pipeline.resuming import finished_record
from layoutevo.pipeline.rounding import with_rounding
from layoutevo.pipeline.settings import check_settings
from layoutevo.pipeline.stages import Run, complete
from layoutevo.program import Program
from layoutevo.result.folder import Header, RunFolder, read_header, save_result
from layoutevo.result.record import Record
from layoutevo.result.settings import Settings
from layoutevo.version import VERSION


@dataclass(frozen=True)
class Request:
    """How a program is to be tuned. `start` is when the budget began, on the scale of `time.monotonic`.

    `measure` times here although `machine` is not `host`. `trace` is an earlier run whose trace serves.
    Without `edits`, no patch is written or timed. Unless it `finds_axes`, flat buffers stay flat.
    """

    settings: Settings
    machine: PathLike | Machine
    start: float
    measure: bool = False
    out: PathLike | None = None
    resume: bool = False
    trace: PathLike | None = None
    executor: Any = None
    workers: int | None = None
    edits: bool = True
    finds_axes: bool = True


def tune(program: Program, request: Request, progress: Progress) -> Record:
    """The run behind `evolve` and the command line."""
    if backend_named(program.backend).only_strides:
        check_settings(request.settings, program.device, request.workers)
        request = replace(request, settings=replace(request.settings, family="strided"))
    record, runner = _tuned(program, request, progress)
    rounding = Request(
        replace(request.settings, allow_rounding=True),
        request.machine,
        time.monotonic(),
        request.measure,
        edits=False,
    )
    noted = with_rounding(record, runner, lambda: _tuned(program, rounding, progress))
    if noted is not record and request.out is not None:
        save_result(noted, Path(request.out))
    return noted


def _tuned(program: Program, request: Request, progress: Progress) -> tuple[Record, Runner]:
    program = replace(program, may_round=request.settings.allow_rounding)
    settings, out = request.settings, request.out
    check_settings(settings, program.device, request.workers)
    if request.resume and out is None:
        raise InputError("To resume, pass the run's folder as out.")
    earlier = read_header(out) if request.resume and out is not None else None
    timed, budget = (
        request.measure or is_host(request.machine),
        Budget.for_evolve(settings, request.start),
    )
    machine = machine_for(request.machine, program.device)
    deadline = budget.compiling_ends if timed else math.inf
    axes = settings.axes if request.finds_axes else None
    runner = open_runner(
        program, timed, budget.call_patience(), _saved_trace(request), deadline=deadline, axes=axes
    )

    def run_in(folder: RunFolder | None) -> Record:
        journal = Journal(progress, budget, settings.generations, folder)
        return complete(
            Run(
                runner,
                machine,
                settings,
                timed,
                budget,
                journal,
                request.executor,
                request.workers,
                request.edits,
            )
        )

    if out is None:
        return run_in(None), runner
    given = "host" if is_host(request.machine) else machine.name
    header = Header(
        program.origin, settings, given, timed, machine, program.buffers, runner.digests(), VERSION
    )
    if earlier and (record := finished_record(out, earlier, header)):
        return record, runner
    with closing(RunFolder(out, header, resume=request.resume)) as folder:
        try:
            return run_in(folder), runner
        except InputError:
            if not request.resume:
                folder.discard_if_unused()
            raise


def _saved_trace(request: Request) -> Path | None:
    if request.resume and request.out is not None and (Path(request.out) / TRACE_FILE).exists():
        return Path(request.out)
    return None if request.trace is None else Path(request.trace)
