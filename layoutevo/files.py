"""Reading users' files, and writing ours so that a failure loses nothing."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from layoutevo.errors import InputError, LayoutevoError

PathLike = str | os.PathLike[str]
MAX_FILE_BYTES = 16 << 20


def read_text(path: PathLike, limit: int = MAX_FILE_BYTES) -> str:
    """The text of a UTF-8 file, with or without a byte order mark."""
    try:
        with open(path, encoding="utf-8-sig") as file:
            text = file.read(limit + 1)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it again with UTF-8 encoding.") from None
    if len(text) > limit:
        raise InputError(f"{path} is larger than the limit of {limit >> 10} KiB. Pass a smaller file.")
    return text


@contextmanager
def writing(path: PathLike) -> Iterator[None]:
    """Report a failure to write `path`: a bad place is bad input, a full disk is not."""
    try:
        yield
    except OSError as error:
        misplaced = PermissionError | FileNotFoundError | FileExistsError
        kind = InputError if isinstance(error, misplaced | NotADirectoryError) else LayoutevoError
        raise kind(
            f"Cannot write {path}: {error.strerror}. Free some space or choose another place; "
            "what was saved before is whole."
        ) from None


def write_atomically(path: PathLike, content: str | bytes, *, overwrite: bool = True) -> None:
    """Write a whole file or leave the old one."""
    target = Path(path)
    if target.is_dir():
        raise InputError(f"{target} is a folder. Give the name of a file.")
    if not overwrite and target.exists():
        raise InputError(f"{target} exists. Choose another name, or pass --force to replace it.")
    draft = target.with_name(f".{uuid.uuid4().hex}.tmp")
    with writing(target):
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            with open(draft, "wb") as file:
                file.write(content.encode() if isinstance(content, str) else content)
                file.flush()
                os.fsync(file.fileno())
            os.replace(draft, target)
        finally:
            draft.unlink(missing_ok=True)
