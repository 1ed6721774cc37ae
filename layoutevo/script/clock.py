"""Timing the repeated part of a run, from within it. A timed run uses this, so it imports next to nothing."""

import sys
from collections.abc import Sequence
from contextlib import suppress
from time import perf_counter
from typing import Any


class Clock:
    """The repeated part lies between the starts of two calls, which the `window` numbers.

    With no window, it is the whole run. Importing libraries and compiling never count, and nor does what
    is `set_aside`. Work that is queued `on_gpu` is waited for at each end.
    """

    def __init__(self, window: Sequence[int], on_gpu: bool = False) -> None:
        self._on_gpu = on_gpu
        self.set_aside, self._window, self._depth, self._since = 0.0, window, 0, 0.0
        self._marks = [] if window else [self._now()]

    def _now(self) -> float:
        cupy, cuda = sys.modules.get("cupy"), sys.modules.get("numba.cuda")
        if self._on_gpu and (cupy or cuda):
            with suppress(Exception):  # the program may have closed its context
                cupy.cuda.runtime.deviceSynchronize() if cupy else cuda and cuda.synchronize()
        return perf_counter() - self.set_aside

    def calling(self, number: int) -> None:
        if number in self._window:
            self._marks.append(self._now())

    @property
    def is_paused(self) -> bool:
        return self._depth > 0

    def listen(self, events: Any) -> None:
        events.Listener.register(Clock)
        events.register("numba:compiler_lock", self)

    def notify(self, event: Any) -> None:
        """numba calls this as it takes its compiler's lock, and as it gives that back."""
        self.pause(event.is_start)

    def pause(self, begins: bool) -> None:
        """Pauses may lie within each other."""
        if begins and not self._depth:
            self._since = perf_counter()
        self._depth += 1 if begins else -1
        self.set_aside += 0 if self._depth else perf_counter() - self._since

    def repeated(self) -> float:
        """Its seconds, or 0 if the run did not pass through it."""
        marks = self._marks if self._window else [*self._marks, self._now()]
        return max(marks[1] - marks[0], 0) if len(marks) == 2 else 0.0
