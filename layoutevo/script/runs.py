"""Running a script in a process of its own, as it is or with a patch, and keeping what it did."""

import json
import os
import re
import secrets
import shutil
import sys
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path

from layoutevo.capturing.calls import Captured
from layoutevo.handover.edit import Edit
from layoutevo.handover.source import Span
from layoutevo.records import decode
from layoutevo.script import launch
from layoutevo.script.changes import Change, keep
from layoutevo.script.first_run import FirstRun
from layoutevo.script.keeper import SLOWDOWN, STORE, Job
from layoutevo.script.observer import Summary
from layoutevo.script.sandbox import Sandbox
from layoutevo.script.starts import Script

_PATIENCE, _LEAST_PATIENCE = 20, 300.0  # times the run that was captured, and seconds
_LEAST_SECONDS_A_CALL = 2e-4  # to count the calls of a timed run then adds under 1%
_CACHE_VARIABLES = ("NUMBA_CACHE_DIR", "CUPY_CACHE_DIR", "CUDA_CACHE_PATH")
_FUNCTION, _SECOND_ENTRY = re.compile(r"\bdef +(\w+)"), re.compile(r".+_(packed|swapped)(_\d+)?")


@dataclass(frozen=True)
class Outcome:
    """One run. `failure` is empty if it ended well. `output` and `log` are its stdout and its stderr.

    Of its `seconds`, so many were `repeated`: see `Clock`.
    Only an observed run has the `summaries`, `counts` and `callers` of its calls, and the `modules` that
    it loaded from files that are not installed.
    """

    summaries: tuple[Summary, ...] = ()
    counts: dict[str, int] = field(default_factory=dict)
    callers: dict[str, tuple[Span, ...]] = field(default_factory=dict)
    modules: tuple[str, ...] = ()
    seconds: float = 0.0
    repeated: float = 0.0
    output: tuple[str, ...] = ()
    log: tuple[str, ...] = ()
    failure: str = ""
    files: dict[Path, Change] = field(default_factory=dict)


class Launcher:
    """Every run has the same random numbers, and sees the same environment.

    Each version has a folder of its own, with its edited files and the caches of what it compiles. So none
    meets another's machine code, and each is warm after its first run.
    """

    def __init__(self, script: Script, captured: FirstRun, sandbox: Sandbox) -> None:
        self._script, self._sandbox, self.runs = script, sandbox, 1  # the capture was the first
        self.is_in_place = not sandbox.view
        self._patience = max(_PATIENCE * captured.seconds, _LEAST_PATIENCE)
        self._folder = sandbox.scratch / "running"  # a version's folder has this name during its runs
        self._store = sandbox.outside(sandbox.scratch / STORE)
        self._versions: list[Edit] = []
        self._unpatched: dict[Path | None, Path] = {}
        self._spec = {
            "start": script.start,
            "folder": str(script.folder),
            "seed": secrets.randbits(31),
            "calls": captured.count,
            "stops": captured.was_stopped,
            "window": _window_of(captured),
            "on_gpu": captured.is_on_gpu or captured.tape.has_gpu_arrays,
            "in_place": self.is_in_place,
            "numba_cache": str(self._folder / _CACHE_VARIABLES[0]),
        }

    def run(self, edit: Edit | None = None, *, observed: bool = False, slowed: bool = False) -> Outcome:
        """The original is run unless there is an `edit`. A `slowed` run is paused again and again."""
        self.runs += 1
        edit = edit or Edit({})
        resting, running = self._folder_of(edit), self._sandbox.outside(self._folder)
        copies = {path: self._folder / f"edited-{n}" for n, path in enumerate(edit.files)}
        edited = {path: path for version in self._versions for path in version.files}
        spec = self._spec | {
            "observed": observed,
            "uncounted": _helpers_of(edit),
            "slowdown": SLOWDOWN if slowed else 1,
            "edited": {str(k): str(v) for k, v in (edited | copies if self.is_in_place else edited).items()},
        }
        (resting / launch.SPEC_FILE).write_text(json.dumps(spec))
        for name in ("stdout", "stderr", launch.REPORT_FILE):
            (resting / name).write_bytes(b"")
        job = Job(
            [sys.executable, "-P", str(self._folder / f"{launch.MODULE}.py")],
            self._environment(observed),
            self._folder,
            self._patience,
            slowed,
            self._sandbox.view,
            covers=copies,
            watched=(self._script.folder, Path.cwd()),
        )
        resting.rename(running)
        ending = self._sandbox.ask_keeper(job)
        running.rename(resting)
        self._sandbox.require_room()
        output, log = (_lines_of(resting / name) for name in ("stdout", "stderr"))
        if ending.status is None:
            return Outcome(failure=f"was still running after {self._patience:.0f} s")
        if ending.status or not (text := (resting / launch.REPORT_FILE).read_text()):
            return Outcome(failure=f"ended with status {ending.status}{_last_error(log)}")
        report = json.loads(text)
        files = self._outputs(ending.changes, map(Path, report.pop("written")))
        return replace(decode(Outcome, report), seconds=ending.seconds, output=output, log=log, files=files)

    def _folder_of(self, edit: Edit) -> Path:
        if is_new := edit not in self._versions:
            self._versions.append(edit)
        folder = self._sandbox.outside(self._sandbox.scratch / f"version-{self._versions.index(edit)}")
        if is_new:
            folder.mkdir()
            shutil.copyfile(launch.__file__, folder / f"{launch.MODULE}.py")
            for n, (path, content) in enumerate(edit.files.items()):
                (copy := folder / f"edited-{n}").write_bytes(content)
                shutil.copymode(path, copy)
                self._unpatched[keep(copy, self._store)] = keep(path, self._store)
        return folder

    def _environment(self, observed: bool) -> dict[str, str]:
        environment = {"MPLBACKEND": "Agg", "PYTHONHASHSEED": "0"} | os.environ
        environment |= {name: str(self._folder / name) for name in _CACHE_VARIABLES}
        environment["PYTHONPATH"] = os.pathsep.join(
            filter(None, (str(self._folder), os.getenv("PYTHONPATH")))
        )
        if self.is_in_place:
            environment["PYTHONDONTWRITEBYTECODE"] = "1"
        if observed:  # so that what `np.empty` leaves unwritten is the same each time
            environment["MALLOC_PERTURB_"] = "255"
        return environment

    def _outputs(self, changes: dict[Path, Change], written: Iterable[Path]) -> dict[Path, Change]:
        """In place, the keeper sees only two folders, and the script reports what Python has `written`."""
        elsewhere = [path for path in written if path not in changes and path.is_file()]
        changes |= {path: Change("written", keep(path, self._store)) for path in elsewhere}
        outputs, caches = {}, [self._sandbox.scratch, *map(Path, filter(None, [sys.pycache_prefix]))]
        for path, (state, kept) in changes.items():
            if "__pycache__" not in path.parts and not any(map(path.is_relative_to, caches)):
                content = kept and self._store / kept.name
                # A script may file a copy of its own source with its results.
                outputs[path] = Change(state, self._unpatched.get(content, content))
        return outputs


def _window_of(captured: Captured) -> list[int]:
    if not (series := captured.repeating):
        return []
    calls, seconds = (end - start for start, end in zip(series.second, series.last))
    is_counted = not any(one.is_cut_short for one in captured.series)
    return (
        [series.second[0], series.last[0]] if is_counted and seconds > _LEAST_SECONDS_A_CALL * calls else []
    )


def _helpers_of(edit: Edit) -> list[str]:
    """The functions that an edit adds to pack and unpack. Their calls bring a run no nearer to its stop."""
    before, after = (
        {name for content in contents for name in _FUNCTION.findall(content.decode(errors="replace"))}
        for contents in (map(Path.read_bytes, edit.files), edit.files.values())
    )
    return [name for name in after - before if not _SECOND_ENTRY.fullmatch(name)]


def _lines_of(stream: Path) -> tuple[str, ...]:
    """As a terminal leaves them, where a progress bar draws over itself."""
    lines = stream.read_bytes().decode(errors="surrogateescape").removesuffix("\n").split("\n")
    return tuple(line.rstrip("\r").rpartition("\r")[2] for line in lines) if lines != [""] else ()


def _last_error(log: Iterable[str]) -> str:
    lines = [line.strip() for line in log if line.strip()]
    named = [
        line for line in lines if "Error" in line.partition(":")[0] and " " not in line.partition(":")[0]
    ]
    return f" ({(named or lines)[-1][:200]})" if lines else ""
