"""The process that stays outside the sandbox. It makes a script's later runs, and clears up.

It is no child of the command and has its own session, so it outlives even a `kill -9` of that. When its
connection closes, it ends every process of the script and removes the scratch folder.
"""

import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from pathlib import Path
from threading import Thread
from typing import IO

import psutil

from layoutevo.script import linux
from layoutevo.script.changes import Change, changes_between, snapshot
from layoutevo.script.overlay import View

STORE = "kept"  # the scratch's folder for the content of the files that runs leave
SLOWDOWN = 3  # enough to carry any rounded timing that a patch changes to another value
_TURN_SECONDS = 0.005  # for which a slowed run goes on between its pauses
_GRACE_SECONDS = 2.0  # for the processes that a script leaves behind, which may be writing its output


@dataclass(frozen=True)
class Job:
    """One run. Its `folder` is let through the view, and gets its stdout and its stderr.

    With no `view`, the run is made in place, and its changes are looked for in the `watched` folders.
    """

    command: list[str]
    environment: Mapping[str, str]
    folder: Path
    patience: float
    is_slowed: bool
    view: View | None
    covers: Mapping[Path, Path]
    watched: tuple[Path, ...]


@dataclass(frozen=True)
class Ending:
    """The `status` is None if the run was still going when patience ran out."""

    status: int | None
    seconds: float
    changes: dict[Path, Change]


def remove_tree(folder: Path) -> None:
    _open_up(folder)
    shutil.rmtree(folder, ignore_errors=True)


def _open_up(top: Path) -> None:
    """Overlays and scripts leave folders that not even their owner may enter."""
    for parent, folders, _ in os.walk(top):
        for path in (Path(parent, name) for name in folders):
            with suppress(OSError):
                if not path.is_symlink():
                    path.chmod(0o700)


def _run(job: Job, scratch: Path, connection: Connection) -> Ending:
    layers = scratch / "run"

    def enter() -> None:
        if job.view:
            try:
                linux.take_private_mounts(job.view.is_privileged)
                job.view.enter(layers, [job.folder], job.covers)
            except OSError as error:
                os.write(2, f"OSError: its sandbox could not be made: {error}\n".encode())
                os._exit(1)
        linux.die_with_parent()

    if job.view:
        job.view.prepare(layers)
    folders = job.view.uppers(layers) if job.view else {folder: folder for folder in job.watched}
    before = snapshot(folders)
    with ExitStack() as stack:
        process = subprocess.Popen(
            job.command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env=job.environment,
            preexec_fn=enter,
            start_new_session=True,
        )
        start = time.perf_counter()
        # Through pipes, since a script that opened /dev/stdout would empty a file.
        for name, pipe in (("stdout", process.stdout), ("stderr", process.stderr)):
            (saver := Thread(target=_save, args=(pipe, job.folder / name), daemon=True)).start()
            stack.callback(saver.join, _GRACE_SECONDS)
        with suppress(OSError):  # taking the mounts down flushes the disk, which must not count as its time
            stack.enter_context(open(f"/proc/{process.pid}/ns/mnt"))
        status = _wait_for(process, job, connection)
        seconds = time.perf_counter() - start
        psutil.wait_procs(psutil.Process().children(recursive=True), 0 if status else _GRACE_SECONDS)
        _end_processes(None)
    after = snapshot(folders)
    _open_up(layers)
    changes = changes_between(before, after, scratch / STORE, may_move=bool(job.view))
    remove_tree(layers)
    return Ending(status, seconds, changes)


def _save(pipe: IO[bytes], path: Path) -> None:
    with pipe, suppress(OSError), open(path, "wb") as file:  # the command notices a full disk by itself
        shutil.copyfileobj(pipe, file)


def _wait_for(process: subprocess.Popen[bytes], job: Job, connection: Connection) -> int | None:
    """Raises `EOFError` if the command ends first."""
    ended, ending = os.pipe()

    def watch() -> None:
        process.wait()
        os.close(ending)

    waiter = Thread(target=watch)
    waiter.start()
    deadline, turn = time.monotonic() + job.patience, _TURN_SECONDS if job.is_slowed else job.patience
    while not (ready := wait([ended, connection], turn)) and time.monotonic() < deadline:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGSTOP)
            time.sleep((SLOWDOWN - 1) * _TURN_SECONDS)
            os.killpg(process.pid, signal.SIGCONT)
    process.kill()
    waiter.join()
    os.close(ended)
    if connection in ready:
        raise EOFError
    return process.returncode if ready else None


def _end_processes(namespace: int | None) -> None:
    """Those that descend from this one, and those in the mount namespace of which this is a descriptor."""

    def is_inside(process: psutil.Process) -> bool:
        with suppress(OSError):
            return os.path.samestat(os.stat(f"/proc/{process.pid}/ns/mnt"), os.fstat(namespace or 0))
        return False

    deadline = time.monotonic() + _GRACE_SECONDS
    while time.monotonic() < deadline:
        left = psutil.Process().children(recursive=True)
        left += filter(is_inside, psutil.process_iter()) if namespace else []
        if not left:
            break
        for process in left:
            with suppress(psutil.Error):
                process.kill()
        psutil.wait_procs(left, _TURN_SECONDS)


def _serve(connection: Connection, scratch: Path) -> None:
    """A request is a job, or the id of the command's process once that has mounts of its own."""
    namespace = None
    linux.adopt_orphans()
    for number in (
        signal.SIGINT,
        signal.SIGTERM,
        signal.SIGHUP,
    ):  # the command gets these too, and saves first
        signal.signal(number, lambda *_: None)
    try:
        while True:
            request = connection.recv()
            try:
                if isinstance(request, int):
                    namespace = os.open(f"/proc/{request}/ns/mnt", os.O_RDONLY)
                connection.send(None if isinstance(request, int) else _run(request, scratch, connection))
            except OSError as error:
                connection.send(error)
    except (EOFError, ConnectionError):
        pass
    finally:
        _end_processes(namespace)
        remove_tree(scratch)


def main() -> None:
    if not os.fork():
        _serve(Connection(int(sys.argv[1])), Path(sys.argv[2]))
