"""The `layoutevo` program.

Commands that run a user's kernel do so in a child process. The parent can then report a crash, and
the child can leave at once on Ctrl-C, whatever its threads are doing.
"""

import faulthandler
import io
import mmap
import os
import signal
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn

from layoutevo.cli import crash, stage
from layoutevo.cli.app import app
from layoutevo.cli.logs import Logs
from layoutevo.script.linux import die_with_parent

_RUNS_KERNELS = ("evolve", "explain", "score", "validate")
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_REPEAT_SECONDS = 0.6
_GRACE_SECONDS = 8.0  # to save the best so far; Docker kills 10 s after its SIGTERM
_IMPATIENT = 3  # pressing Ctrl-C this often ends the child at once
_PIPE_BYTES = 1 << 20


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # an ASCII locale has no "×"
    if sys.argv[1:2] and sys.argv[1] in _RUNS_KERNELS:
        stage.board = mmap.mmap(-1, 256)
        stacks_read, stacks_written = os.pipe()
        for end in (stacks_read, stacks_written):
            os.set_blocking(end, False)
        # Until each process has its handlers, a signal waits.
        signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
        parent, logs = os.getpid(), Logs()
        if child := os.fork():
            sys.exit(_supervise(child, stacks_read, logs))
        logs.divert()
        faulthandler.enable(stacks_written)
        _work(parent)
    app(prog_name="layoutevo")


def _handle(numbers: tuple[signal.Signals, ...], handler: Callable[[int, Any], None]) -> None:
    for number in numbers:
        if not (number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN):  # as under nohup
            signal.signal(number, handler)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, numbers)


def _is_stopping() -> bool:
    """Whether the code that is running is cleaning up after an interrupt."""
    error = sys.exception()
    while error and not isinstance(error, KeyboardInterrupt):
        error = error.__context__
    return error is not None


def _work(parent: int) -> NoReturn:
    def interrupt(*_: Any) -> None:
        # A terminal signals both processes, and the parent repeats itself. Saving must not be cut short.
        if not _is_stopping():
            raise KeyboardInterrupt

    def tell_parent(number: int, _: Any) -> None:
        if os.getppid() == parent:
            os.kill(parent, number)
        else:  # a process that the user's code forked, and now wants to end
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)

    die_with_parent()
    if os.getppid() != parent:  # it has died already
        os._exit(1)
    status = 1
    try:
        _handle((signal.SIGTERM, signal.SIGHUP), tell_parent)
        _handle((signal.SIGINT,), interrupt)
        app(prog_name="layoutevo")
    except SystemExit as leaving:
        status = leaving.code if isinstance(leaving.code, int) else 0
    except Exception:
        sys.excepthook(*sys.exc_info())
    finally:
        with suppress(OSError, KeyboardInterrupt):
            sys.stdout.flush()
            sys.stderr.flush()
        os._exit(status)


def _supervise(child: int, stacks: int, logs: Logs) -> int:
    received: list[int] = []
    deadline = float("inf")

    def stop_child(number: int, _: Any) -> None:
        nonlocal deadline
        if number != signal.SIGALRM:
            received.append(number)
        deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
        late = time.monotonic() > deadline or received.count(signal.SIGINT) >= _IMPATIENT
        with suppress(ProcessLookupError):
            os.kill(child, signal.SIGKILL if late else signal.SIGINT)
        # Python drops a KeyboardInterrupt that lands in a finaliser, so the signal is repeated.
        signal.setitimer(signal.ITIMER_REAL, _REPEAT_SECONDS)

    _handle((*_STOP_SIGNALS, signal.SIGALRM), stop_child)
    is_logged = logs.relay(child)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    signal.pthread_sigmask(signal.SIG_BLOCK, (*_STOP_SIGNALS, signal.SIGALRM))
    doing, message = stage.current().lower() or "loading", ""
    if received and status == -signal.SIGKILL:
        status, message = (
            1,
            f"Stopped by {crash.signal_name(received[0])} while {doing}, with no time to save.",
        )
    elif status < 0:
        status, message = crash.explain(-status, doing, _written_to(stacks))
    elif status and received and received[0] != signal.SIGINT:
        message = f"Stopped by {crash.signal_name(received[0])} while {doing}."
    elif not (status or is_logged):
        status, message = 1, "The output could not be written. See whether its disk is full."
    if message:
        with suppress(OSError):  # after a hang-up there is no terminal
            print(message, file=sys.stderr, flush=True)
    return status


def _written_to(pipe: int) -> str:
    try:
        return os.read(pipe, _PIPE_BYTES).decode()
    except BlockingIOError:
        return ""
