"""Edited text under a name of its own, so that every editor and numba read it as they would a file."""

import io
import linecache
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from layoutevo.digests import digest
from layoutevo.handover.source import PythonSource


@dataclass(frozen=True)
class _Draft:
    """`lines` has the line of the `source` for each of the draft's own. Code calls the file `name`."""

    source: PythonSource
    name: str
    lines: Mapping[int, int]


_DRAFTS: dict[str, _Draft] = {}


def register(source: PythonSource, name: str, lines: Mapping[int, int]) -> str:
    """The name under which Python keeps the source's edited text."""
    text = source.edited_text()
    alias = f"{source.path} (draft {digest([text])[:12]})"
    linecache.cache[alias] = len(text), None, io.StringIO(text, newline="").readlines(), alias
    _DRAFTS[alias] = _Draft(source, name, lines)
    return alias


def as_written(line: str) -> str:
    """The `file:line` of the user's that a line of a draft stands for. Any other stays as it is."""
    file, _, number = line.rpartition(":")
    draft = _DRAFTS.get(file)
    return f"{draft.name}:{draft.lines.get(int(number), 1)}" if draft else line


def drafted_files(names: list[str], edited: Mapping[Path, bytes]) -> dict[Path, bytes]:
    """The new content of the user's files, from those `edited` and from any drafts among the `names`."""
    files = {Path(name): "".join(linecache.getlines(name)).encode() for name in names if name in _DRAFTS}
    files |= edited
    for path in [path for path in files if str(path) in _DRAFTS]:
        source = _DRAFTS[str(path)].source
        files[source.path] = files.pop(path).decode().encode(source.encoding)
    return files
