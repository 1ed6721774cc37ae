"""The run folder. Scores and timings are appended as they arrive, so that a broken run can go on."""

import csv
import io
import itertools
import json
import re
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import astuple, dataclass, fields
from pathlib import Path
from typing import Any

from layoutevo.backends.interface import TRACE_FILE
from layoutevo.candidate import Candidate
from layoutevo.errors import InputError
from layoutevo.files import FolderLock, PathLike, read_text, write_atomically, writing
from layoutevo.machine import Machine
from layoutevo.program import Buffer, Origin
from layoutevo.records import decode, encode
from layoutevo.result.document import FORMAT_VERSION, decode_candidate, encode_candidate, write_record
from layoutevo.result.loading import RESULT_FILE, RUN_FILE
from layoutevo.result.patch import PATCH_FILE
from layoutevo.result.record import Generation, Record
from layoutevo.result.settings import Settings

_SCORES, _TIMINGS = "scores.jsonl", "timings.jsonl"
TRIED_FOLDER = "tried"


@dataclass(frozen=True)
class Header:
    """What a run was started with. `kernels` holds a digest of each call's code.

    `machine_given` is `host` or the name of another machine. `version` is layoutevo's.
    """

    origin: Origin | None
    settings: Settings
    machine_given: str
    measured: bool
    machine: Machine
    arrays: dict[str, Buffer]
    kernels: dict[str, str]
    version: str
    format: int = FORMAT_VERSION


def read_header(folder: PathLike) -> Header:
    path = Path(folder) / RUN_FILE
    if not path.exists():
        raise InputError(f"{folder} holds no run to resume. Pass a folder that evolve made, or start again.")
    text = read_text(path)
    try:
        document = {"format": 1} | decode(dict[str, Any], json.loads(text))  # format 1 did not say so
        if decode(int, document["format"]) <= FORMAT_VERSION:
            return decode(Header, document)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is damaged ({error}). Start a new run.") from None
    raise InputError(f"{path} has format {document['format']}, newer than this release's. Upgrade layoutevo.")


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


def save_result(record: Record, folder: Path) -> None:
    """With the patch that it offers, and all that it tried. They come first, so no result lacks them."""
    for number, patch in enumerate([one for one in record.patches if one.text], 1):
        write_atomically(folder / TRIED_FOLDER / f"{number}.patch", patch.content)
    if record.offered_edit:
        write_atomically(folder / PATCH_FILE, record.offered_edit.content)
    write_record(record, folder / RESULT_FILE)


class RunFolder:
    """Holds a lock on the folder until `close`. The lock dies with the process."""

    def __init__(self, path: PathLike, header: Header, *, resume: bool) -> None:
        self.path = Path(path)
        self._lock = FolderLock(self.path)
        try:
            self._claim(header, resume)
        except BaseException:
            self.close()
            raise

    def _claim(self, header: Header, resume: bool) -> None:
        ours = (
            RUN_FILE,
            RESULT_FILE,
            _SCORES,
            _TIMINGS,
            TRACE_FILE,
            PATCH_FILE,
            TRIED_FOLDER,
            "log.csv",
            "ranking.csv",
        )
        if not resume and (taken := [name for name in ours if (self.path / name).exists()]):
            raise InputError(
                f"{self.path} already holds {taken[0]}, which is never overwritten. Choose another folder "
                "with --out, or carry on an unfinished run with --resume."
            )
        write_atomically(self.path / RUN_FILE, json.dumps(encode(header), indent=1))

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
            with suppress(OSError):  # it holds other files, or is a mount point
                self.path.rmdir()

    def saved_scores(self, trace: str, buffers: Mapping[str, Buffer]) -> list[Candidate]:
        """The scores so far for the trace with this digest.

        A line that a crash cut short is left out, and will be scored again.
        """
        path, scores = self.path / _SCORES, []
        for line in path.read_bytes().splitlines() if path.exists() else ():
            try:
                digest, score = json.loads(line)
                scores += (
                    [decode_candidate(decode(dict[str, Any], score), buffers)] if digest == trace else []
                )
            except (ValueError, TypeError):
                continue
        if path.exists():
            self._append(_SCORES, None)
        return [score for score in scores if score.fitness and score.costs]

    def add_score(self, trace: str, score: Candidate) -> None:
        self._append(_SCORES, [trace, encode_candidate(score)])

    def add_timing(self, candidate: Candidate, seconds: Sequence[float]) -> None:
        others = {"block": candidate.block, "rewrites": encode(candidate.rewrites)}
        others = {key: value for key, value in others.items() if value}
        self._append(_TIMINGS, {"layouts": candidate.layouts, **others, "seconds": [*seconds]})

    def save(self, record: Record, ranking: Sequence[Candidate]) -> None:
        save_result(record, self.path)
        self._write_csv("log.csv", [f.name for f in fields(Generation)], map(astuple, record.log))
        rows = (
            (
                *(row.plan.get(name, record.arrays[name].layout) for name in record.tuned),
                row.fidelity,
                row.fitness,
                row.fitness_error,
            )
            for row in ranking
        )
        self._write_csv(
            "ranking.csv",
            [*(f"layout {name}" for name in record.tuned), "fidelity", "fitness", "error"],
            rows,
        )

    def _append(self, name: str, entry: Any) -> None:
        with writing(self.path / name), (self.path / name).open("a", encoding="utf-8") as file:
            file.write(("" if entry is None else json.dumps(entry)) + "\n")

    def _write_csv(self, name: str, header: list[str], rows: Iterable[Sequence[Any]]) -> None:
        text = io.StringIO()
        csv.writer(text, lineterminator="\n").writerows([header, *rows])
        write_atomically(self.path / name, text.getvalue())
