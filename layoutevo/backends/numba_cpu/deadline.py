"""Giving a compilation up when the budget has run out."""

import threading
import time
from contextlib import AbstractContextManager
from typing import Any

from numba.core import event

from layoutevo.errors import OutOfTime


class _Watch(event.Listener):
    def __init__(self, deadline: float) -> None:
        self._deadline, self._thread = deadline, threading.current_thread()

    def on_start(self, _: Any) -> None:
        if time.monotonic() > self._deadline and threading.current_thread() is self._thread:
            raise OutOfTime

    def on_end(self, _: Any) -> None:
        pass


def compiling_until(deadline: float) -> AbstractContextManager[Any]:
    """Within it, a pass of numba's compiler that this thread starts too late raises `OutOfTime`."""
    return event.install_listener("numba:run_pass", _Watch(deadline))
