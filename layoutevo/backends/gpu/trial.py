"""One call of a GPU program, with arguments of its own."""

import math
import time
from collections.abc import Callable, Collection, Sequence
from statistics import median
from typing import Any

from layoutevo.backends.gpu import runtime
from layoutevo.backends.gpu.code import Launchable, is_array
from layoutevo.backends.interface import BRIEF_SECONDS, Trial
from layoutevo.backends.outputs import Outputs, leaves
from layoutevo.packed.gpu.methods import OnDevice
from layoutevo.packed.gpu.packing import is_on_device
from layoutevo.packed.gpu.plain import downloaded, spanned_bytes
from layoutevo.program import Launch

_ROUNDS = 3  # their median is not moved by one pause of the host
_MOST_CALLS = 50  # in a round
_SECTOR_BYTES = 32


class GpuTrial(Trial):
    """If it `repeats`, a call does the same work whatever the calls before it have written.

    `host_seconds` is the least time that Python has taken to launch a call. No call counts as quicker than
    `least_seconds`.
    """

    host_seconds, least_seconds = math.inf, 0.0

    def __init__(
        self,
        loaded: Launchable,
        launches: Sequence[Launch],
        arguments: dict[str, Any],
        limit: float,
        repeats: bool = False,
    ) -> None:
        self.arguments, self._loaded, self._launches, self._limit = arguments, loaded, launches, limit
        self._repeats = repeats
        self._block: tuple[int, ...] = ()
        self._bound = [*map(loaded.bound, launches)]
        self._saved: list[tuple[Any, Any]] = []

    def use_block(self, block: tuple[int, ...]) -> None:
        if block != self._block:
            self._block = block
            self._bound = [self._loaded.bound(one.with_block(block)) for one in self._launches]

    def call(self) -> float:
        self._loaded.take_state()
        return max(runtime.elapsed(self._launch, self._limit), self.least_seconds)

    def back_to_back(self, written: Collection[str], seconds: float = BRIEF_SECONDS) -> float:
        """Nothing comes between the calls if they repeat, so each finds in L2 what the one before left."""
        timed = self._in_a_row if self._repeats else self._restoring(written)
        if (first := timed(1)) >= seconds:
            return first
        count = min(int(seconds / _ROUNDS / first) + 1, _MOST_CALLS)
        return median(timed(count) for _ in range(_ROUNDS))

    def outputs(self) -> Outputs:
        return Outputs({name: checkable(value) for name, value in leaves(self.arguments).items()})

    def storages(self, outputs: Collection[str]) -> list[Any]:
        arrays = [self.arguments[name] for name in outputs]
        return [spanned_bytes(one.storage if isinstance(one, OnDevice) else one) for one in arrays]

    def _launch(self, count: int = 1) -> None:
        start = time.perf_counter()
        for launch in self._bound * count:
            launch()
        self.host_seconds = min(self.host_seconds, (time.perf_counter() - start) / count)

    def _in_a_row(self, count: int) -> float:
        self._loaded.take_state()
        return max(runtime.elapsed(lambda: self._launch(count), self._limit) / count, self.least_seconds)

    def _restoring(self, written: Collection[str]) -> Callable[[int], float]:
        """Putting the outputs back pushes the other arrays out of L2, so all are read before each call."""
        self._saved = self._saved or [(storage, storage.copy()) for storage in self.storages(written)]
        everything = self.storages([name for name, one in self.arguments.items() if is_array(one)])

        def once() -> float:
            for storage, values in self._saved:
                storage[...] = values
            for storage in everything:
                storage[::_SECTOR_BYTES].copy()
            return self.call()

        return lambda count: median(once() for _ in range(count))


def checkable(value: Any) -> Any:
    """Records go to the host, where they can be compared."""
    if not is_on_device(value) or not value.dtype.names:
        return value
    return value.get() if isinstance(value, OnDevice) else downloaded(value)
