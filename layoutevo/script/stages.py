"""One run on a script: capture, observe, tune, patch and prove."""

import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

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
from layoutevo.program import Origin, Program
from layoutevo.result.folder import TRIED_FOLDER, save_result
from layoutevo.result.loading import RESULT_FILE, RUN_FILE
from layoutevo.result.patch import PATCH_FILE, Patch
from layoutevo.result.record import Record
from layoutevo.result.remark import Topic
from layoutevo.script import conclusion
from layoutevo.script.delivery import copy_name, deliverable, save_copy
from layoutevo.script.first_run import FirstRun, captured_run
from layoutevo.script.locations import Homes, facts_of, homes_of
from layoutevo.script.numpy_lines import lines_of, searched
from layoutevo.script.proving import LEAST_RUNS, Prover, Trial
from layoutevo.script.runs import Launcher, Outcome
from layoutevo.script.sandbox import Sandbox
from layoutevo.script.starts import Script
from layoutevo.script.versions import trials_of

MOST_RUNS = 24
LEAST_HOT_SHARE = 1 / 8  # with less, even kernels that ran three times as fast would gain a program under 10%
_KERNELS, _PATCHABLE, _LINES = "kernels", "patchable", "numpy"  # the folders of the searches
_SEARCHING = 0.5  # of the progress that is shown; the proof has the rest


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
    ours = (RESULT_FILE, RUN_FILE, PATCH_FILE, TRIED_FOLDER, _KERNELS, _PATCHABLE, _LINES, copy_name(script))
    if taken := [name for name in ours if (folder / name).exists()]:
        raise InputError(
            f"{folder} already holds {taken[0]}, which is never overwritten. Choose another --out."
        )


def programs_of(captured: FirstRun, script: Script) -> tuple[Program | None, Program | None]:
    """Of its kernels, and of its NumPy lines. Raises `InputError` if it has neither."""
    if (lines := lines_of(captured, script)) and not captured.hot():
        return None, lines
    return replace(from_captured(captured), may_merge=False, origin=Origin((str(script.given),))), lines


def _stages(
    script: Script,
    captured: FirstRun,
    launcher: Launcher,
    most_runs: int,
    request: Request,
    progress: Progress,
) -> Record:
    program, lines = programs_of(captured, script)
    is_minor = captured.hot_share < LEAST_HOT_SHARE and not (lines or captured.is_on_gpu)
    if program and is_minor and not request.settings.thorough:
        return conclusion.not_worth_tuning(program, request, script, captured)
    progress("Noting its results", 0)
    if (located := launcher.run(observed=True)).failure:
        raise InputError(
            f"{script.name} {located.failure} in its second run. It must be able to run again and "
            "again. If it cannot, capture its calls with layoutevo.capture."
        )
    folder, searches = Path(request.out or ""), []
    searching, proving = _between(0, _SEARCHING, progress), _between(_SEARCHING, 1, progress)
    if program:
        searches.append(_kernels_searched(program, located, script, captured, request, searching))
    if lines:
        files = facts_of(program.steps if program else (), located, script).files
        searches.append(searched(lines, files, replace(request, out=folder / _LINES), searching))
    searches = [(one, *deliverable(script, some, unwritten)) for one, some, unwritten in searches]
    trials = [trial for _, some, _ in reversed(searches) for trial in some]
    record, kernels = searches[0][0], [series.kernel for series in captured.series]
    on_cpu = [getattr(kernel, "core", kernel) for kernel in kernels if not is_cuda_kernel(kernel)]
    may_round = any(Clones(kernel).uses(flag) for kernel in on_cpu for flag in ("fastmath", "parallel"))
    may_round |= bool(record.machine.gpu and record.proof and not record.proof.is_exact)
    rounds = any(one.topic == Topic.ROUNDED for one in searches[-1][0].remarks)
    found = Prover(launcher, located, may_round or rounds, most_runs, proving, rounds).prove(trials)
    record = conclusion.best_of(
        [
            conclusion.concluded(one, script, captured, launcher.runs, {t: found[t] for t in some}, unwritten)
            for one, some, unwritten in searches
        ]
    )
    save_copy(script, trials, record, folder)
    return record


def _between(start: float, end: float, progress: Progress) -> Progress:
    """It never goes back, although each search and each proof counts from 0."""
    most = 0.0

    def report(doing: str, done: float) -> None:
        nonlocal most
        most = max(most, done)
        progress(doing, start + (end - start) * most)

    return report


def _kernels_searched(
    program: Program,
    located: Outcome,
    script: Script,
    captured: FirstRun,
    request: Request,
    progress: Progress,
) -> tuple[Record, list[Trial], list[Patch]]:
    program = program.with_ties(homes_of(program, located, script).ties)
    request = replace(request, start=time.monotonic(), finds_axes=program.backend == "cuda_c")
    folder = Path(request.out or "")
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
    before = record.before and replace(record.before, compiling=compiling_of(captured, program))
    return replace(record, remarks=(*advice, *record.remarks), before=before), *trials_of(
        record, homes, program
    )


def _patchable(record: Record, homes: Homes) -> tuple[str, ...]:
    """The tuned arrays that a patch can reach, if the best plan changes any of them."""
    tied = {name for tie in record.ties if homes.obstacles.keys() & tie for name in tie}
    free = tuple(name for name in record.tuned if name not in homes.obstacles and name not in tied)
    return free if record.recommended.plan.keys() & free else ()
