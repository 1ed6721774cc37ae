"""One run on a script: capture, observe, tune, patch and prove."""

import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

from layoutevo.capturing.calls import Captured
from layoutevo.capturing.launches import is_cuda_kernel
from layoutevo.errors import InputError
from layoutevo.files import FolderLock
from layoutevo.packed.clones import Clones
from layoutevo.pipeline.binding import from_captured
from layoutevo.pipeline.budget import EVOLVE_SECONDS
from layoutevo.pipeline.diagnosing import compiling_of
from layoutevo.pipeline.journal import Progress
from layoutevo.pipeline.machines import is_host
from layoutevo.pipeline.settings import check_settings
from layoutevo.pipeline.tuning import Request, tune
from layoutevo.program import Origin
from layoutevo.result.folder import TRIED_FOLDER, save_result
from layoutevo.result.loading import RESULT_FILE, RUN_FILE
from layoutevo.result.patch import PATCH_FILE
from layoutevo.result.record import Record
from layoutevo.script import conclusion
from layoutevo.script.delivery import copy_name, deliverable, save_copy
from layoutevo.script.first_run import captured_run
from layoutevo.script.locations import Homes, homes_of
from layoutevo.script.proving import LEAST_RUNS, Prover
from layoutevo.script.runs import Launcher
from layoutevo.script.sandbox import Sandbox
from layoutevo.script.starts import Script
from layoutevo.script.versions import trials_of

MOST_RUNS = 24
_KERNELS, _PATCHABLE = "kernels", "patchable"  # the folders of the runs on the kernels alone


@dataclass(frozen=True)
class Limits:
    """The most `runs` of the script, and the `calls` or `seconds` after which each is stopped."""

    runs: int = MOST_RUNS
    calls: int | None = None
    seconds: float | None = None


def tune_script(
    script: Script,
    limits: Limits,
    request: Request,
    folder: Path,
    sandbox: Sandbox,
    progress: Progress,
    say: Callable[[str], None],
) -> Record:
    """The request's budget is for tuning the kernels. The script's own runs come on top of it."""
    _check(script, limits, request, folder)
    folder = sandbox.outside(folder)
    with closing(FolderLock(folder)) as lock:
        try:
            say(_announcement(script, limits, sandbox))
            progress("Running the script", 0)
            captured = captured_run(script, sandbox, limits.calls, limits.seconds)
            if captured.series:
                say(repr(captured))
            launcher = Launcher(script, captured, sandbox)
            record = _stages(script, captured, launcher, limits.runs, replace(request, out=folder), progress)
        except (InputError, OSError):
            lock.discard()
            raise
        save_result(record, folder)
    return record


def _announcement(script: Script, limits: Limits, sandbox: Sandbox) -> str:
    files = (
        "Your files stay as they are." if sandbox.view else "Any files that it writes are written each time."
    )
    if not sandbox.view and (limits.calls or limits.seconds):
        files += " They will be cut short at the stop, so keep a copy of any that you need."
    return (
        f"{script.name} will run up to {limits.runs} times. {files} "
        "Effects beyond files, such as network calls, are repeated."
    )


def _check(script: Script, limits: Limits, request: Request, folder: Path) -> None:
    """All that can be refused before the script has run."""
    if not (is_host(request.machine) or request.measure):
        raise InputError("A script is proved on this machine. Leave out --machine, or add --measure.")
    if limits.runs < LEAST_RUNS:
        raise InputError(f"A proof takes {LEAST_RUNS} runs of the script. Raise --runs to that at least.")
    check_settings(request.settings, "cpu", request.workers)
    ours = (RESULT_FILE, RUN_FILE, PATCH_FILE, TRIED_FOLDER, _KERNELS, _PATCHABLE, copy_name(script))
    if taken := [name for name in ours if (folder / name).exists()]:
        raise InputError(
            f"{folder} already holds {taken[0]}, which is never overwritten. Choose another --out."
        )


def _stages(
    script: Script,
    captured: Captured,
    launcher: Launcher,
    most_runs: int,
    request: Request,
    progress: Progress,
) -> Record:
    program = replace(from_captured(captured), may_merge=False, origin=Origin((str(script.given),)))
    progress("Noting its kernels' results", 0)
    if (located := launcher.run(observed=True)).failure:
        raise InputError(
            f"{script.name} {located.failure} in its second run. It must be able to run again and "
            "again. If it cannot, capture its calls with layoutevo.capture."
        )
    program = program.with_ties(homes_of(program, located, script).ties)
    request, folder = replace(request, start=time.monotonic(), finds_axes=False), Path(request.out or "")
    record = tune(program, replace(request, out=folder / _KERNELS), progress)
    homes = homes_of(program, located, script, record)
    advice = conclusion.advice_for_maintainers(record, homes, captured, _KERNELS)
    if advice and (free := _patchable(record, homes)):
        # It has what the first left of the budget, or half of it.
        start = max(request.start, time.monotonic() - (request.settings.budget or EVOLVE_SECONDS) / 2)
        settings = replace(request.settings, arrays=free)
        record = tune(
            program, replace(request, settings=settings, start=start, out=folder / _PATCHABLE), progress
        )
    kernels = [series.kernel for series in captured.series]
    trials, unwritten = deliverable(script, *trials_of(record, homes))
    on_cpu = [getattr(kernel, "core", kernel) for kernel in kernels if not is_cuda_kernel(kernel)]
    may_round = any(Clones(kernel).uses(flag) for kernel in on_cpu for flag in ("fastmath", "parallel"))
    may_round |= bool(program.device == "gpu" and record.proof and not record.proof.is_exact)
    found = Prover(launcher, located, may_round, most_runs, progress).prove(trials)
    before = record.before and replace(record.before, compiling=compiling_of(captured, program))
    record = replace(record, remarks=(*advice, *record.remarks), before=before)
    record = conclusion.concluded(record, script, captured, launcher.runs, found, unwritten)
    save_copy(script, trials, record, folder)
    return record


def _patchable(record: Record, homes: Homes) -> tuple[str, ...]:
    """The tuned arrays that a patch can reach, if the best plan changes any of them."""
    tied = {name for tie in record.ties if homes.obstacles.keys() & tie for name in tie}
    free = tuple(name for name in record.tuned if name not in homes.obstacles and name not in tied)
    return free if record.recommended.plan.keys() & free else ()
