"""Reading users' files, and writing ours so that a failure loses nothing."""

import errno
import fcntl
import os
import socket
import threading
import time
import uuid
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO
from weakref import WeakSet

import psutil

from layoutevo.errors import InputError, LayoutevoError

PathLike = str | os.PathLike[str]
MAX_FILE_BYTES = 16 << 20

_LOCK_FILE = ".lock"
_NO_FLOCK = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOTSUP)
HEARTBEAT_SECONDS = 1.0
SILENCE_SECONDS = 20.0  # a run elsewhere that misses this many heartbeats is dead, not just slow
_CLOCK_SLACK_SECONDS = 2  # a process's start time moves a little when the clock is adjusted
_LOCKED_FILES: WeakSet[IO[str]] = WeakSet()


def _close_locked_files() -> None:
    """A forked child would otherwise keep its parent's locks, also after the parent has ended."""
    for file in _LOCKED_FILES:
        file.close()


os.register_at_fork(after_in_child=_close_locked_files)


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
        misplaced = PermissionError | FileNotFoundError | FileExistsError | NotADirectoryError
        if isinstance(error, misplaced) or error.errno in (errno.EROFS, errno.ENAMETOOLONG):
            raise InputError(f"Cannot write {path}: {error.strerror}. Choose another place.") from None
        raise LayoutevoError(
            f"Cannot write {path}: {error.strerror}. Free some space or choose another place; "
            "what was saved before is whole."
        ) from None


def write_atomically(path: PathLike, content: str | bytes, *, overwrite: bool = True) -> None:
    """Write a whole file or leave the old one."""
    target = Path(path)
    if os.path.isdir(target):
        raise InputError(f"{target} is a folder. Give the name of a file.")
    if not overwrite and os.path.exists(target):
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


class FolderLock:
    """Keeps other runs out of a folder, which it makes, until `close` or the death of this process.

    Where the file system has no `flock`, each run first leaves a claim file and then looks for those of
    others. Of two that start together, at least one therefore sees the other.
    """

    def __init__(self, folder: PathLike) -> None:
        self._folder = Path(folder)
        self._claim: Path | None = None
        self._closed = threading.Event()
        with writing(self._folder):
            self._folder.mkdir(parents=True, exist_ok=True)
            self._file = (self._folder / _LOCK_FILE).open("a")
            _LOCKED_FILES.add(self._file)
            try:
                if not self._acquire():
                    raise InputError(f"Another run is using {folder}. Choose another folder with --out.")
            except BaseException:
                self.close()
                raise

    def close(self) -> None:
        self._closed.set()
        self._file.close()
        if self._claim:
            self._claim.unlink(missing_ok=True)

    def discard(self) -> None:
        """Close, and leave no file behind."""
        (self._folder / _LOCK_FILE).unlink(missing_ok=True)
        self.close()

    def _acquire(self) -> bool:
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        except OSError as error:
            if error.errno not in _NO_FLOCK:
                raise
            return self._acquire_by_claim()
        return True

    def _acquire_by_claim(self) -> bool:
        started = int(psutil.Process().create_time())
        self._claim = self._folder / f"{_LOCK_FILE}-{_pid_space()}-{os.getpid()}-{started}-{uuid.uuid4().hex}"
        self._claim.touch()
        threading.Thread(target=self._beat, args=(self._claim,), name="layoutevo-lock", daemon=True).start()
        for other in set(self._folder.glob(f"{_LOCK_FILE}-*-*-*-*")) - {self._claim}:
            if _is_live(other):
                return False
            other.unlink(missing_ok=True)
        return True

    def _beat(self, claim: Path) -> None:
        while not self._closed.wait(HEARTBEAT_SECONDS):
            with suppress(OSError):
                os.utime(claim)


def _pid_space() -> str:
    """Equal for processes that can see each other's ids: those of one host and one container."""
    namespace = os.path.realpath("/proc/self/ns/pid").rpartition("/")[2]
    return f"{zlib.crc32(f'{socket.gethostname()} {namespace}'.encode()):08x}"


def _is_live(claim: Path) -> bool:
    space, pid, started = claim.name.split("-")[1:4]
    try:
        if space == _pid_space():
            process = psutil.Process(int(pid))
            same = abs(process.create_time() - int(started)) <= _CLOCK_SLACK_SECONDS
            return same and process.status() != psutil.STATUS_ZOMBIE
        # Hosts' clocks differ, so the heartbeat is watched and not compared with the time here.
        first, deadline = _last_beat(claim), time.monotonic() + SILENCE_SECONDS
        while time.monotonic() < deadline:
            time.sleep(HEARTBEAT_SECONDS)
            if _last_beat(claim) != first:
                return True
    except (psutil.NoSuchProcess, FileNotFoundError):
        pass
    return False


def _last_beat(claim: Path) -> int:
    with claim.open() as file:  # opening makes a network file system refresh what it has cached
        return os.fstat(file.fileno()).st_mtime_ns
