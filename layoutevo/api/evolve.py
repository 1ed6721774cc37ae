"""`evolve`: find the fastest layouts for a kernel, and prove them."""

import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from layoutevo.api.choices import check_settings
from layoutevo.api.clock import Clock
from layoutevo.api.tuning import Progress, Tuning
from layoutevo.backends.interface import TRACE_FILE
from layoutevo.backends.registry import open_runner
from layoutevo.errors import InputError
from layoutevo.files import PathLike
from layoutevo.layout import format_shape, parse_shape
from layoutevo.layout.shapes import ShapeLike
from layoutevo.machine import Machine
from layoutevo.program import Call, Origin, Program
from layoutevo.program.model import Device
from layoutevo.report.progress import showing
from layoutevo.result.folder import Run, RunFolder, read_run
from layoutevo.result.loading import RESULT_FILE, load
from layoutevo.result.model import Result
from layoutevo.result.parts import Settings
from layoutevo.run.binding import from_calls
from layoutevo.run.machines import device_for, is_host, machine_for
from layoutevo.run.sources import load_program
from layoutevo.version import VERSION


def evolve(
    kernel: Any,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    budget: float | None = None,
    seed: int = 0,
    generations: int | None = None,
    machine: PathLike | Machine = "host",
    model: str = "default",
    family: str = "full",
    arrays: Sequence[str] = (),
    reserve: Mapping[str, Sequence[int]] | None = None,
    max_overhead: float | None = None,
    shape: ShapeLike | None = None,
    dtype: str | None = None,
    device: Device | None = None,
    out: PathLike | None = None,
    resume: bool = False,
    executor: Any = None,
    workers: int | None = None,
    progress: bool | Progress | None = None,
) -> Result:
    """Find the layout of each array that makes `kernel(*args, **kwargs)` fastest.

    `kernel` is a numba function, a `CudaKernel`, a list of `Call`s that share arrays, or the name of
    a built-in application, which takes `shape`, `dtype` and `device`. The arguments are never modified.

    `budget` bounds the wall time, 60 s unless `generations` is given. `arrays` names those to tune, and
    `reserve={"A": (axis, bits)}` keeps an axis's lowest bits lowest. Only the `host` machine is timed.
    With `out`, the run is written to that folder as it goes, and `resume=True` carries it on.
    """
    start = time.monotonic()
    names = (arrays,) if isinstance(arrays, str) else tuple(arrays)
    reserved = {name: tuple(np.ravel(value).tolist()) for name, value in (reserve or {}).items()}
    numbers = {"seed": seed, "budget": budget, "generations": generations, "max_overhead": max_overhead}
    plain: dict[str, Any] = {key: n.item() if isinstance(n, np.generic) else n for key, n in numbers.items()}
    settings = Settings(model, family, arrays=names, reserve=reserved, **plain)
    if resume and out is None:
        raise InputError("To resume, pass the run's folder as out.")
    application = program_of(kernel, args, kwargs, shape, dtype, device_for(device, machine))
    with showing(progress) as report:
        result = tune(
            application,
            settings,
            machine,
            start,
            report,
            out=out,
            resume=resume,
            executor=executor,
            workers=workers,
        )
    result.kernels.extend(call.kernel for call in _calls(kernel, args, kwargs) if not isinstance(kernel, str))
    return result


def _calls(kernel: Any, args: Sequence[Any], kwargs: Mapping[str, Any] | None) -> list[Call]:
    if isinstance(kernel, list | tuple):
        return [
            Call(call[0], call[1], weight=call[2] if call[2:] else 1)
            if isinstance(call, tuple) and call[1:]
            else call
            for call in kernel
        ]
    return [kernel if isinstance(kernel, Call) else Call(kernel, args, kwargs or {})]


def program_of(
    kernel: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None,
    shape: ShapeLike | None = None,
    dtype: str | None = None,
    device: Device | None = None,
) -> Program:
    if isinstance(kernel, str):
        origin = Origin((kernel,), shape=None if shape is None else parse_shape(shape), dtype=dtype)
        return load_program(origin, device)
    if shape or dtype:
        raise InputError(
            "shape and dtype are for built-in applications. Your kernel's come from its arguments."
        )
    application = from_calls(_calls(kernel, args, kwargs))
    if device not in (None, application.device):
        raise InputError(
            f"The kernel runs on the {application.device}, not the {device}. Pass a kernel for that device."
        )
    return application


def tune(
    application: Program,
    settings: Settings,
    machine: PathLike | Machine,
    start: float,
    progress: Progress,
    *,
    out: PathLike | None = None,
    resume: bool = False,
    measure: bool = False,
    trace: PathLike | None = None,
    executor: Any = None,
    workers: int | None = None,
) -> Result:
    """The run behind `evolve` and the command line. `measure` times here although `machine` is not `host`."""
    check_settings(settings, application)
    if workers is not None and workers < 1:
        raise InputError(f"The number of workers is {workers}. Give at least 1.")
    timed, clock = measure or is_host(machine), Clock.of(settings, start)
    spec = machine_for(machine, application.device)
    if resume and out and (Path(out) / TRACE_FILE).exists():
        read_run(out)
        trace = out
    target = open_runner(application, timed, clock.patience(0.25), None if trace is None else Path(trace))
    named = (
        ""
        if isinstance(machine, Machine)
        else str(Path(machine).resolve() if Path(machine).is_file() else machine)
    )
    run = Run(
        application.origin, settings, named, timed, spec, application.buffers, target.digests(), VERSION
    )
    with ExitStack() as stack:
        folder = None
        if out is not None:
            if resume:
                _refuse_changes(read_run(out), run, out)
                if (Path(out) / RESULT_FILE).exists() and (saved := load(out)).finished:
                    return saved
            folder = RunFolder(out, run, resume=resume)
            stack.callback(folder.close)
        try:
            return Tuning(target, spec, settings, clock, folder, progress).run(timed, executor, workers)
        except InputError:
            if folder and not resume:
                folder.discard_if_unused()
            raise


def _refuse_changes(old: Run, new: Run, folder: PathLike) -> None:
    def arrays(run: Run) -> dict[str, str]:
        return {name: f"{format_shape(array.shape)} {array.dtype}" for name, array in run.arrays.items()}

    changes = []
    if old.kernels != new.kernels:
        names = [name for name in old.kernels | new.kernels if old.kernels.get(name) != new.kernels.get(name)]
        changes.append(f"the kernel changed ({', '.join(names)})")
    for name, before in arrays(old).items():
        if (after := arrays(new).get(name, before)) != before:
            changes.append(f"the shape or dtype of {name} changed from {before} to {after}")
    if old.machine != new.machine:
        fields = [key for key, value in vars(old.machine).items() if value != getattr(new.machine, key)]
        changes.append(
            f"the machine changed ({old.machine.name} then, {new.machine.name} now; "
            f"it differs in {', '.join(fields)})"
        )
    for key, value in vars(old.settings).items():
        if key != "budget" and value != getattr(new.settings, key):
            changes.append(f"{key} changed from {value} to {getattr(new.settings, key)}")
    if old.version != new.version:
        changes.append(f"layoutevo changed from {old.version} to {new.version}")
    if changes:
        raise InputError(f"Cannot resume {folder}: {'; '.join(changes)}. Undo that, or start a new run.")
