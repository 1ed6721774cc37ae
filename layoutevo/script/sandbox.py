"""Keeping the command's own process, which runs the user's code, away from the user's files.

The process enters a view of the files and never leaves it, so threads, finalisers and child processes that
the code leaves behind can do no harm either.
"""

import errno
import fcntl
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Collection
from contextlib import suppress
from multiprocessing import Pipe
from pathlib import Path
from typing import Any

from platformdirs import user_cache_path

from layoutevo.errors import InputError, LayoutevoError
from layoutevo.files import writing
from layoutevo.script import linux
from layoutevo.script.keeper import remove_tree
from layoutevo.script.launch import rename_across_mounts
from layoutevo.script.overlay import View
from layoutevo.script.starts import SOURCE_FOLDER

_SCRATCH_PREFIX, _LOCK_FILE = "layoutevo-scratch-", "in-use"
_HOLD_OVERLAYS = ("ext2", "ext3", "ext4", "xfs", "btrfs", "f2fs", "zfs", "tmpfs")
_LEAST_ROOM = 1 << 20
_PACKAGE = Path(__file__).resolve().parents[1]
_START_KEEPER = "import sys; sys.path[:] = sys.argv[3:]; from layoutevo.script.keeper import main; main()"

current: "Sandbox | None" = None
"""That of the command that is running, if it has one."""


class Sandbox:
    """A scratch folder, and the keeper that removes it when this process ends.

    Until `isolate` has given it a `view`, the user's code runs in place.
    """

    def __init__(self) -> None:
        self.view: View | None = None
        self._real_root = Path("/")
        self.scratch = Path(tempfile.mkdtemp(prefix=_SCRATCH_PREFIX, dir=_scratch_parent())).resolve()
        self._keeper, theirs = Pipe()
        os.register_at_fork(after_in_child=self.close)  # or a forked process would keep it waiting
        try:
            (self.scratch / SOURCE_FOLDER).mkdir()
            with theirs, open(self.scratch / _LOCK_FILE, "wb", buffering=0) as lock:
                with suppress(OSError):
                    fcntl.flock(lock, fcntl.LOCK_EX)
                    lock.write(b"locked")
                subprocess.run(
                    [sys.executable, "-Pc", _START_KEEPER, str(theirs.fileno()), self.scratch, *sys.path],
                    stdin=subprocess.DEVNULL,
                    pass_fds=(theirs.fileno(), lock.fileno()),
                    start_new_session=True,
                    check=True,
                )
        except BaseException:
            remove_tree(self.scratch)
            raise
        _remove_abandoned(self.scratch.parent)

    def ask_keeper(self, request: Any) -> Any:
        try:
            self._keeper.send(request)
            answer = self._keeper.recv()
        except (EOFError, ConnectionError):
            raise LayoutevoError("The process that runs the script was killed. Start again.") from None
        if isinstance(answer, OSError):
            raise answer
        return answer

    def close(self) -> None:
        self._keeper.close()

    def require_room(self) -> None:
        """A run that filled the disk may have failed or cut its files short, through no fault of its own."""
        if shutil.disk_usage(self.outside(self.scratch)).free < _LEAST_ROOM:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), self.scratch)

    def isolate(self, places: Collection[Path], run_folder: Path | None) -> None:
        """Get ready to `enter`, while this process has one thread. Raises `OSError` if the system refuses."""
        self.require_room()
        view = View(self.scratch, places, run_folder)
        _try_in_a_child(view)
        linux.take_private_mounts(view.is_privileged)
        self.ask_keeper(os.getpid())
        self.view, self._real_root = view, Path(f"/proc/{os.getpid()}/fd/{os.open('/', os.O_PATH)}")

    def enter(self) -> None:
        """From here on, nothing is really written but numba's cache of layoutevo's own functions."""
        if not self.view:
            return
        cache = _PACKAGE
        if not os.access(_PACKAGE, os.W_OK):
            with suppress(OSError, RuntimeError):  # the user may have no home
                cache = user_cache_path("numba", ensure_exists=True).resolve()
        _disconnect_inherited_files()
        self.view.prepare(self.scratch / "first")
        self.view.enter(self.scratch / "first", [cache], {})
        rename_across_mounts()

    def outside(self, path: Path) -> Path:
        """A path by which this process reaches the real file, even from within the view."""
        return self._real_root / path.resolve().relative_to("/") if self.view else path

    def as_the_user_knows(self, message: str) -> str:
        return message.replace(f"{self._real_root}/", "/") if self.view else message


def write_through(folder: Path) -> None:
    """From now on, what this process writes in the folder reaches the disk."""
    if current and current.view:
        with writing(folder):
            current.outside(folder).mkdir(parents=True, exist_ok=True)
            folder.mkdir(parents=True, exist_ok=True)
            linux.bind(current.outside(folder), folder.resolve())
        os.chdir(os.getcwd())  # which may have been covered


def _try_in_a_child(view: View) -> None:
    """A process cannot leave a namespace in which it turns out to have no rights."""
    answers, answer = Pipe(duplex=False)
    if not (child := os.fork()):
        try:
            linux.take_private_mounts(view.is_privileged)
            view.try_out()
        except OSError as error:
            answer.send(error)
        finally:
            os._exit(0)
    os.waitpid(child, 0)
    if answers.poll():
        raise answers.recv()


def _scratch_parent() -> Path:
    """The temporary folder, unless it cannot hold an overlay's changes, as on NFS or in a container."""
    try:
        folder, mounts = Path(tempfile.gettempdir()).resolve(), linux.mounts()
    except FileNotFoundError:
        raise InputError("No temporary folder can be written. Set TMPDIR to one that has room.") from None
    kinds = [mounts[one].file_system for one in (folder, *folder.parents) if one in mounts]
    is_fit = kinds and kinds[0] in _HOLD_OVERLAYS
    return folder if is_fit or not os.access("/dev/shm", os.W_OK) else Path("/dev/shm")


def _remove_abandoned(parent: Path) -> None:
    """The scratch folders whose keepers were killed too, or lost to a power cut."""
    for path in parent.glob(f"{_SCRATCH_PREFIX}*"):
        with suppress(OSError), open(path / _LOCK_FILE, "rb") as lock:
            if path.lstat().st_uid == os.geteuid() and not path.is_symlink() and lock.read():
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                remove_tree(path)


def _disconnect_inherited_files() -> None:
    """A descriptor from the shell, as after `3>>log`, would lead past the view."""
    with open(os.devnull, "r+b") as nothing:
        for descriptor in map(int, os.listdir("/proc/self/fd")):
            with suppress(OSError):
                if descriptor not in (1, 2) and os.get_inheritable(descriptor):
                    os.dup2(nothing.fileno(), descriptor)
