"""Which files a run created, changed and deleted. Their content is kept, once for each that differs."""

import hashlib
import os
import shutil
import stat
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

_DELETED = "deleted"
_REPLACED_FOLDER = (".overlay.opaque", ".overlay.redirect")  # how an overlay marks one


class Change(NamedTuple):
    """`state` says what there is at a path now, and a regular file also has its `content`."""

    state: str
    content: Path | None = None


class _Entry(NamedTuple):
    """`version` changes with each write."""

    path: Path
    state: str
    version: tuple[int, ...] = ()


def snapshot(folders: Mapping[Path, Path]) -> dict[Path, _Entry]:
    """All that is in the folders, by the paths that they stand for."""
    found = {}
    for top, folder in folders.items():
        for parent, subfolders, files in os.walk(folder):
            for path in (Path(parent, name) for name in (*subfolders, *files)):
                with suppress(OSError):
                    found[top / path.relative_to(folder)] = _entry(path)
    return found


def _entry(path: Path) -> _Entry:
    status = path.lstat()
    mode = stat.filemode(status.st_mode)
    if stat.S_ISREG(status.st_mode):
        return _Entry(path, mode, (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))
    if stat.S_ISLNK(status.st_mode):
        return _Entry(path, f"a link to {path.readlink()}")
    if stat.S_ISCHR(status.st_mode) and not status.st_rdev:
        return _Entry(path, _DELETED)
    with suppress(OSError):
        if any(mark.endswith(_REPLACED_FOLDER) for mark in os.listxattr(path)):
            return _Entry(path, f"{mode} and new")
    return _Entry(path, mode)


def _is_only_on_the_way(entry: _Entry, name: Path) -> bool:
    """An overlay copies the folders above a file that changes."""
    with suppress(OSError):
        return entry.path != name and name.is_dir() and entry.state == stat.filemode(name.stat().st_mode)
    return False


def changes_between(
    before: Mapping[Path, _Entry], after: Mapping[Path, _Entry], store: Path, may_move: bool
) -> dict[Path, Change]:
    """The files come in the order in which they were last written."""
    changes = dict.fromkeys(sorted(before.keys() - after.keys()), Change(_DELETED))
    for name, entry in sorted(after.items(), key=lambda item: (item[1].version[2:3], item[0])):
        if entry != before.get(name) and not _is_only_on_the_way(entry, name):
            with suppress(FileNotFoundError, PermissionError):  # in place, it may be another program's
                changes[name] = Change(
                    entry.state, keep(entry.path, store, may_move) if entry.version else None
                )
    return changes


def keep(file: Path, store: Path, may_move: bool = False) -> Path:
    """Equal content gets an equal path in the store."""
    if may_move:
        file.chmod(0o600)
    with file.open("rb") as opened:
        kept = store / hashlib.file_digest(opened, "sha256").hexdigest()
    if not kept.exists():
        store.mkdir(exist_ok=True)
        (os.rename if may_move else shutil.copyfile)(file, kept)
    return kept
