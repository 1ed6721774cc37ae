"""Finding and reading result files. Reading one never runs code."""

import os
from contextlib import suppress
from pathlib import Path

from layoutevo.errors import InputError, brief
from layoutevo.files import MAX_FILE_BYTES, PathLike, read_text
from layoutevo.result.document import parse_record
from layoutevo.result.patch import PATCH_FILE, patch_text
from layoutevo.result.record import Record

RESULT_FILE, RUN_FILE = "result.json", "run.json"


def catalogue() -> dict[str, Path]:
    """The results that ship with the package, by names such as `crout/h100`."""
    from layoutevo import chromosomes

    paths = sorted(Path(chromosomes.__file__).parent.glob("*.json"))
    return {path.stem.replace(".", "/"): path for path in paths}


def read_record(source: PathLike) -> Record:
    """Read a result file, a run folder or a name in the catalogue."""
    if not (path := locate(source)):
        raise InputError(
            f"{brief(str(source))} is not a file, a run folder or a catalogue name. "
            "`layoutevo catalogue` lists the names."
        )
    if path.is_dir():
        if not (path / RESULT_FILE).exists():
            raise InputError(f"The run in {path} has no result yet. Finish it with evolve --resume.")
        path /= RESULT_FILE
    text = read_text(path)
    try:
        return parse_record(text, lambda: _patch_beside(path))
    except InputError as error:
        raise InputError(f"Cannot load {path}: {error}") from None


def _patch_beside(path: Path) -> str | None:
    if path.name == RESULT_FILE and os.path.isfile(saved := path.with_name(PATCH_FILE)):
        with suppress(OSError), open(saved, "rb") as file:
            return patch_text(file.read(MAX_FILE_BYTES))
    return None


def locate(source: PathLike) -> Path | None:
    """The file or run folder that a `RESULT` names, if there is one."""
    path = Path(source)
    if os.path.isfile(path) or any(os.path.isfile(path / name) for name in (RESULT_FILE, RUN_FILE)):
        return path
    plain = str(source).lower().replace("-", "").replace("_", "")
    return next((entry for name, entry in catalogue().items() if name.replace("-", "") == plain), None)
