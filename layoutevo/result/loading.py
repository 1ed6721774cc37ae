"""Finding and reading result files. Reading one never runs code."""

import json
import os
from pathlib import Path

from layoutevo.errors import InputError, brief
from layoutevo.files import PathLike, read_text
from layoutevo.records import decode
from layoutevo.result.model import FORMAT, FORMAT_VERSION, Result

RESULT_FILE, RUN_FILE = "result.json", "run.json"


def catalogue() -> dict[str, Path]:
    """The results that ship with the package, by names such as `crout/h100`."""
    from layoutevo import chromosomes

    paths = sorted(Path(chromosomes.__file__).parent.glob("*.json"))
    return {path.stem.replace(".", "/"): path for path in paths}


def load(source: PathLike) -> Result:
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
        return parse_result(text)
    except InputError as error:
        raise InputError(f"Cannot load {path}: {error}") from None


def parse_result(text: str) -> Result:
    try:
        document = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"it is damaged or not JSON ({error}). Restore it or run evolve again.") from None
    if not isinstance(document, dict) or document.pop("format", None) != FORMAT:
        raise InputError("it is not a layoutevo result. Pass a run folder or its result.json.")
    version = document.pop("version", None)
    if type(version) is int and version > FORMAT_VERSION:
        raise InputError(
            f"it has format version {version}, newer than this release's {FORMAT_VERSION}. Upgrade layoutevo."
        )
    try:
        if version != FORMAT_VERSION:
            raise InputError(f"its version is {brief(version)}")
        return decode(Result, document)
    except InputError as error:
        raise InputError(
            f"it is damaged ({str(error).rstrip('.')}). Restore it or run evolve again."
        ) from None


def locate(source: PathLike) -> Path | None:
    """The file or run folder that a `RESULT` names, if there is one."""
    path = Path(source)
    if os.path.isfile(path) or any(os.path.isfile(path / name) for name in (RESULT_FILE, RUN_FILE)):
        return path
    plain = str(source).lower().replace("-", "").replace("_", "")
    return next((entry for name, entry in catalogue().items() if name.replace("-", "") == plain), None)
