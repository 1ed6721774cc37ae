"""The first run of a script. It is made in this process, so that its kernels can be tuned afterwards."""

import atexit
import errno
import gc
import io
import os
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, chdir, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from textwrap import shorten
from typing import Any, NoReturn
from unittest.mock import patch

from layoutevo.backends.numpy.tape import Tape
from layoutevo.backends.numpy.watching import watch_numpy
from layoutevo.capturing.calls import Captured
from layoutevo.capturing.launches import cuda_dispatcher_class
from layoutevo.capturing.watching import Stopped, watch
from layoutevo.errors import InputError
from layoutevo.script.launch import is_own, run_as_main
from layoutevo.script.notebooks import SUFFIX, line_in
from layoutevo.script.sandbox import Sandbox
from layoutevo.script.starts import Script

_MESSAGE_WIDTH = 300
_REFUSALS_OF_A_SANDBOX = (errno.EROFS, errno.EOVERFLOW, errno.EXDEV, errno.EBUSY)


class _ReadsInput(BaseException):
    """It passes through the script's own handlers."""


class _NoInput(io.StringIO):
    def read(self, *_: Any) -> NoReturn:
        raise _ReadsInput

    readline = readlines = __next__ = read
    buffer = property(lambda self: self)  # type: ignore[assignment]


@dataclass(eq=False, repr=False)
class FirstRun(Captured):
    """Beside a script's numba calls, the `tape` has what its NumPy lines did."""

    tape: Tape = field(default_factory=Tape)


def captured_run(script: Script, sandbox: Sandbox, calls: int | None, seconds: float | None) -> FirstRun:
    if script.is_pytest and (calls or seconds):
        raise InputError("pytest would take a stop for a failed test. Choose fewer tests, as with -k.")
    sandbox.enter()
    threads, captured = set(threading.enumerate()), FirstRun()
    with (
        _as_its_own_process(script),
        watch(captured, calls, seconds, stops=True),
        _taping(script, captured),
    ):
        try:
            run_as_main(*script.start)
            for thread in set(threading.enumerate()) - threads:
                if not thread.daemon and thread is not threading.current_thread():
                    thread.join(0 if _is_idle_worker(thread) else None)
        except Stopped:
            pass
        except SystemExit as leaving:
            if leaving.code not in (None, 0):
                how = (
                    f"status {leaving.code}"
                    if isinstance(leaving.code, int)
                    else f"the message: {leaving.code}"
                )
                raise InputError(
                    f"{script.name} ended with {how}. Make it run by itself first. "
                    "If it needs arguments, put them after --."
                ) from None
        except _ReadsInput as error:
            raise InputError(
                f"{script.name} reads its standard input{_where(error, script)}, which several runs "
                "cannot share. Give it arguments, or a file to read."
            ) from None
        except Exception as error:
            sandbox.require_room()
            remedy = "Make it run by itself first."
            if isinstance(error, OSError) and sandbox.view:
                if error.errno == errno.ENOSPC:
                    raise
                if error.errno in _REFUSALS_OF_A_SANDBOX:
                    remedy = (
                        "The sandbox cannot imitate that change. Give it your own copy of the file on a "
                        "local disk, or pass --in-place to let it write your real files."
                    )
            raise InputError(
                f"{script.name} raised {type(error).__name__}{_where(error, script)}: "
                f"{shorten(str(error), _MESSAGE_WIDTH).rstrip('.')}. {remedy}"
            ) from None
    return captured


def _taping(script: Script, captured: FirstRun) -> AbstractContextManager[None]:
    def spent(seconds: float) -> None:
        captured.copying += seconds

    ours = os.path.dirname(os.path.dirname(__file__)) + os.sep  # it may lie in the script's folder
    return watch_numpy(
        captured.tape, lambda file: is_own(file, script.folder) and not file.startswith(ours), spent
    )


def _is_idle_worker(thread: threading.Thread) -> bool:
    """A pool that was never shut down waits for the end of the process."""
    return thread.name.startswith("ThreadPoolExecutor") or type(thread).__name__ == "_ExecutorManagerThread"


@contextmanager
def _as_its_own_process(script: Script) -> Iterator[None]:
    """It has no input, its output goes to our stderr, and it leaves its files flushed and our state alone."""
    process, leave = os.getpid(), os._exit
    with ExitStack() as stack:
        stack.enter_context(chdir(os.getcwd()))
        stack.callback(os.makedirs, os.getcwd(), exist_ok=True)  # the script may remove or rename it
        stack.enter_context(
            patch.multiple(
                sys, stdin=_NoInput(), stdout=sys.stderr, stderr=sys.stderr, argv=[], dont_write_bytecode=True
            )
        )
        stack.enter_context(
            patch.object(os, "_exit", lambda status: (sys.exit if os.getpid() == process else leave)(status))
        )
        stack.callback(_restore_environment, dict(os.environ))
        os.environ.setdefault("MPLBACKEND", "Agg")
        for descriptor, other in ((0, stack.enter_context(open(os.devnull)).fileno()), (1, 2)):
            saved = os.dup(descriptor)
            stack.callback(os.close, saved)
            stack.callback(os.dup2, saved, descriptor)
            os.dup2(other, descriptor)
        stack.callback(_flush_files)
        if cuda_dispatcher_class():  # the kernels and their copied arguments must outlive the script
            stack.enter_context(patch("numba.cuda.close"))
        at_exit, register = stack.enter_context(ExitStack()), atexit.register

        def registered(handler: Any, /, *args: Any, **kwargs: Any) -> Any:
            is_the_scripts = is_own(sys._getframe(1).f_code.co_filename, script.folder)
            return (at_exit.callback if is_the_scripts else register)(handler, *args, **kwargs)

        stack.enter_context(patch.object(atexit, "register", registered))
        yield


def _restore_environment(old: dict[str, str]) -> None:
    """But for numba's settings, which cannot change once it has compiled with them."""
    kept = {name: value for name, value in os.environ.items() if name.startswith("NUMBA_")}
    os.environ.clear()
    os.environ.update(old | kept)


def _flush_files() -> None:
    for file in gc.get_objects():
        if type(file) in (io.TextIOWrapper, io.BufferedWriter):
            with suppress(OSError, ValueError):
                file.flush()


def _where(error: BaseException, script: Script) -> str:
    frames = [one for one in traceback.extract_tb(error.__traceback__) if is_own(one.filename, script.folder)]
    if not frames:
        return ""
    file, line = Path(frames[-1].filename), frames[-1].lineno or 1
    return f" in {line_in(file, line)}" if file.suffix == SUFFIX else f" on line {line} of {file.name}"
