"""The `layoutevo` program.

Commands that run a user's kernel do so in a child process. The parent can then report a crash, and
the child can leave at once on Ctrl-C, whatever its threads are doing.
"""

import mmap
import os
import signal
import sys
import threading
import time
from contextlib import suppress
from typing import Any, NoReturn

from layoutevo.cli import stage
from layoutevo.cli.app import app

_RUNS_KERNELS = ("evolve", "score", "validate")
_REPEAT_SECONDS, _REPEATS = 0.6, 3


def main() -> None:
    if sys.argv[1:2] and sys.argv[1] in _RUNS_KERNELS:
        stage.board = mmap.mmap(-1, 256)
        alive, held = os.pipe()
        if child := os.fork():
            os.close(alive)
            sys.exit(_supervise(child))
        os.close(held)
        _work(alive)
    app(prog_name="layoutevo")


def _work(alive: int) -> NoReturn:
    def end_with_parent() -> None:
        os.read(alive, 1)
        os._exit(1)

    last = [0.0]

    def interrupt(*_: Any) -> None:
        # A terminal signals both processes, and the parent passes its signal on. Once is enough.
        if time.monotonic() - last[0] > 0.8 * _REPEAT_SECONDS:
            last[0] = time.monotonic()
            raise KeyboardInterrupt

    threading.Thread(target=end_with_parent, daemon=True).start()
    signal.signal(signal.SIGINT, interrupt)
    status = 1
    try:
        app(prog_name="layoutevo")
    except SystemExit as leaving:
        status = leaving.code if isinstance(leaving.code, int) else 0
    except Exception:
        sys.excepthook(*sys.exc_info())
    finally:
        with suppress(OSError):
            sys.stdout.flush()
            sys.stderr.flush()
        os._exit(status)


def _supervise(child: int) -> int:
    # Python drops a KeyboardInterrupt that lands in a finaliser, so the signal is repeated.
    signals = [signal.SIGINT] * _REPEATS + [signal.SIGKILL]

    def pass_on(*_: Any) -> None:
        if signals:
            with suppress(ProcessLookupError):
                os.kill(child, signals.pop(0))
            signal.setitimer(signal.ITIMER_REAL, _REPEAT_SECONDS)

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGALRM):
        signal.signal(number, pass_on)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    signal.setitimer(signal.ITIMER_REAL, 0)
    if status >= 0:
        return status
    name, doing = signal.Signals(-status).name, stage.current().lower() or "loading"
    if not signals:
        message = "Interrupted."
    elif name == "SIGKILL":
        message = (
            f"Error: The run was killed while {doing}, most likely for lack of memory. Use smaller inputs."
        )
    else:
        message = (
            f"Error: The kernel crashed ({name}) while {doing}. Check that it runs on these inputs by itself."
        )
    print(message, file=sys.stderr)
    return 1 if name == "SIGKILL" else 2
