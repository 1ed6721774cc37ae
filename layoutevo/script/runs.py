"""Running a script in a process of its own, as it is or with a patch, and keeping what it did."""

import hashlib
import json
import os
import secrets
import subprocess
import sys
import time
import zlib
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from layoutevo.capturing.calls import Captured
from layoutevo.handover.source import Span
from layoutevo.records import decode
from layoutevo.script import launch
from layoutevo.script.observer import Source, Summary

_PATIENCE, _LEAST_PATIENCE = 20, 300.0  # times the run that was captured, and seconds
_CACHES = (".nbi", ".nbc", ".pyc")


@dataclass(frozen=True)
class Script:
    path: Path
    args: tuple[str, ...] = ()

    @property
    def folder(self) -> Path:
        return self.path.parent


@dataclass(frozen=True)
class Outcome:
    """One run. `failure` is empty if it ended well. `files` has a digest of each file that it wrote.

    Only an observed run has the `summaries` and `counts` of its calls. One that locates also has the
    `sources` of their arrays, their `callers`, and the user's `modules` that it loaded. `log` is its stderr.
    """

    written: tuple[str, ...] = ()
    summaries: tuple[Summary, ...] = ()
    counts: dict[str, int] = field(default_factory=dict)
    sources: dict[str, Source] = field(default_factory=dict)
    callers: dict[str, tuple[Span, ...]] = field(default_factory=dict)
    modules: tuple[str, ...] = ()
    seconds: float = 0.0
    output: str = ""
    log: str = ""
    failure: str = ""
    files: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Version:
    """The files that a patch changes or adds, by their real paths. `module` names an export among them."""

    files: Mapping[Path, bytes]
    module: str = ""


class Launcher:
    """Every run has the same random numbers. `scratch` is a folder for the patched files and the reports."""

    def __init__(self, script: Script, captured: Captured, jitted: Collection[str], scratch: Path) -> None:
        self._script, self._scratch, self.runs = script, scratch, 1  # the capture was the first
        self._patience = max(_PATIENCE * captured.seconds, _LEAST_PATIENCE)
        self._folders: dict[int, Path] = {}
        self._spec = {
            "script": str(script.path),
            "args": script.args,
            "seed": secrets.randbits(31),
            "calls": captured.count,
            "stops": captured.was_stopped,
            "jitted": sorted(jitted),
        }

    def run(self, version: Version | None = None, *, observed: bool = False) -> Outcome:
        """The original is run unless there is a `version`. An observed run of the original also locates."""
        self.runs += 1
        report, spec = self._scratch / f"report-{self.runs}.json", self._scratch / "spec.json"
        folder = self._folder_of(version) if version else self._scratch
        patched = (
            {str(path): str(folder / path.relative_to(self._script.folder)) for path in version.files}
            if version
            else {}
        )
        export = [str(folder / "export")] if version and version.module else []
        own = {"patched": patched, "report": str(report), "observed": observed, "locates": not version}
        own |= {"search_path": export, "export": version.module if version else ""}
        spec.write_text(json.dumps(self._spec | own))
        environment = {"MPLBACKEND": "Agg", "PYTHONHASHSEED": "0"} | os.environ
        if observed:  # so that what `np.empty` leaves unwritten is the same each time
            environment["MALLOC_PERTURB_"] = "255"
        if export:  # the user's own cache must hold nothing that needs the export
            environment["NUMBA_CACHE_DIR"] = str(folder / "cache")
        start = time.perf_counter()
        try:
            done = subprocess.run(
                [sys.executable, "-P", launch.__file__, spec],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                errors="replace",
                env=environment,
                timeout=self._patience,
            )
        except subprocess.TimeoutExpired:
            return Outcome(failure=f"was still running after {self._patience:.0f} s")
        seconds = time.perf_counter() - start
        if done.returncode or not report.exists():
            return Outcome(failure=f"ended with status {done.returncode}{_last_error(done.stderr)}")
        outcome = decode(Outcome, json.loads(report.read_text()))
        files = {name: _digest(Path(name)) for name in outcome.written if self._is_output(Path(name))}
        return replace(outcome, seconds=seconds, output=done.stdout, log=done.stderr, files=files)

    def _folder_of(self, version: Version) -> Path:
        if id(version) not in self._folders:
            folder = self._folders[id(version)] = self._scratch / f"version-{len(self._folders)}"
            for path, content in version.files.items():
                is_export = not path.exists()
                copy = folder / ("export" if is_export else "") / path.relative_to(self._script.folder)
                copy.parent.mkdir(parents=True, exist_ok=True)
                copy.write_bytes(content)
        return self._folders[id(version)]

    def _is_output(self, path: Path) -> bool:
        return path.is_file() and path.suffix not in _CACHES and not path.is_relative_to(self._scratch)


def _last_error(errors: str) -> str:
    lines = [line.strip() for line in errors.splitlines() if line.strip()]
    named = [
        line for line in lines if "Error" in line.partition(":")[0] and " " not in line.partition(":")[0]
    ]
    return f" ({(named or lines)[-1][:200]})" if lines else ""


def _digest(path: Path) -> str:
    """NumPy's files say what order their arrays had, so they count by their values."""
    with suppress(Exception):
        if path.suffix in (".npy", ".npz"):
            loaded = np.load(path)
            arrays = {"": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
            return str([(name, a.shape, a.dtype, zlib.crc32(a.tobytes())) for name, a in arrays.items()])
    with suppress(OSError), path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
    return ""
