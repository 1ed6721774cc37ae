"""The run folder. Scores and timings are appended as they arrive, so that a broken run can go on."""

import csv
import io
import itertools
import json
import re
import time
from collections.abc import Iterable, Sequence
from dataclasses import astuple, dataclass, fields
from pathlib import Path
from typing import Any

from layoutevo.backends.interface import TRACE_FILE
from layoutevo.errors import InputError
from layoutevo.files import FolderLock, PathLike, read_text, write_atomically, writing
from layoutevo.machine import Machine
from layoutevo.program import Buffer, Origin
from layoutevo.records import decode, encode
from layoutevo.result.loading import RESULT_FILE, RUN_FILE
from layoutevo.result.model import Result
from layoutevo.result.parts import Generation, Ranked, Settings

_SCORES, _TIMINGS = "scores.jsonl", "timings.jsonl"


@dataclass(frozen=True)
class Run:
    """What a run was started with. `kernels` holds a digest of each call's code."""

    origin: Origin | None
    settings: Settings
    machine_given: str
    measured: bool
    machine: Machine
    arrays: dict[str, Buffer]
    kernels: dict[str, str]
    version: str


def read_run(folder: PathLike) -> Run:
    path = Path(folder) / RUN_FILE
    if not path.exists():
        raise InputError(f"{folder} holds no run to resume. Pass a folder that evolve made, or start again.")
    text = read_text(path)
    try:
        return decode(Run, json.loads(text))
    except ValueError as error:
        raise InputError(f"{path} is damaged ({error}). Start a new run.") from None


def fresh_folder(parent: Path, name: str) -> Path:
    """Make a folder that no other run has, even one that starts at the same moment."""
    stem = re.sub(r"[^\w+-]", "_", name)[:60] + time.strftime("-%Y%m%d-%H%M%S")
    with writing(parent):
        parent.mkdir(parents=True, exist_ok=True)
        for n in itertools.count(1):
            folder = parent / (stem if n == 1 else f"{stem}-{n}")
            try:
                folder.mkdir()
            except FileExistsError:
                continue
            break
    return folder


class RunFolder:
    """Holds a lock on the folder until `close`. The lock dies with the process."""

    def __init__(self, path: PathLike, run: Run, *, resume: bool) -> None:
        self.path = Path(path)
        self._lock = FolderLock(self.path)
        try:
            self._claim(run, resume)
        except BaseException:
            self.close()
            raise

    def _claim(self, run: Run, resume: bool) -> None:
        if resume:
            return
        ours = (RUN_FILE, RESULT_FILE, _SCORES, _TIMINGS, TRACE_FILE, "log.csv", "ranking.csv")
        if taken := [name for name in ours if (self.path / name).exists()]:
            raise InputError(
                f"{self.path} already holds {taken[0]}, which is never overwritten. Choose another folder "
                "with --out, or carry on an unfinished run with --resume."
            )
        write_atomically(self.path / RUN_FILE, json.dumps(encode(run), indent=1))

    @property
    def has_result(self) -> bool:
        return (self.path / RESULT_FILE).exists()

    def close(self) -> None:
        self._lock.close()

    def discard_if_unused(self) -> None:
        """Free the folder of a run that failed before it scored anything, so that it can be tried again."""
        if not (self.path / _SCORES).exists() and not self.has_result:
            self._lock.discard()
            for name in (RUN_FILE, TRACE_FILE):
                (self.path / name).unlink(missing_ok=True)
            if not any(self.path.iterdir()):
                self.path.rmdir()

    def saved_scores(self, trace: str) -> list[Ranked]:
        """The scores so far for the trace with this digest.

        A line that a crash cut short is left out, and will be scored again.
        """
        path, scores = self.path / _SCORES, []
        for line in path.read_bytes().splitlines() if path.exists() else ():
            try:
                digest, score = json.loads(line)
                scores += [decode(Ranked, score)] if digest == trace else []
            except (ValueError, TypeError):
                continue
        if path.exists():
            self._append(_SCORES, None)
        return scores

    def add_score(self, trace: str, score: Ranked) -> None:
        self._append(_SCORES, [trace, encode(score)])

    def add_timing(self, layouts: dict[str, str], seconds: Sequence[float]) -> None:
        self._append(_TIMINGS, {"layouts": layouts, "seconds": [*seconds]})

    def save(self, result: Result, ranking: Sequence[Ranked]) -> None:
        result.save(self.path / RESULT_FILE)
        self._write_csv("log.csv", [f.name for f in fields(Generation)], map(astuple, result.log))
        rows = (
            (
                *(row.layouts.get(name, result.arrays[name].layout) for name in result.tuned),
                row.fidelity,
                row.fitness,
                row.error,
            )
            for row in ranking
        )
        self._write_csv(
            "ranking.csv",
            [*(f"layout {name}" for name in result.tuned), "fidelity", "fitness", "error"],
            rows,
        )

    def _append(self, name: str, entry: Any) -> None:
        with writing(self.path / name), (self.path / name).open("a", encoding="utf-8") as file:
            file.write(("" if entry is None else json.dumps(entry)) + "\n")

    def _write_csv(self, name: str, header: list[str], rows: Iterable[Sequence[Any]]) -> None:
        text = io.StringIO()
        csv.writer(text, lineterminator="\n").writerows([header, *rows])
        write_atomically(self.path / name, text.getvalue())
