"""One call of a GPU program, with arguments of its own."""

from collections.abc import Collection, Sequence
from typing import Any

from layoutevo.backends.gpu import runtime
from layoutevo.backends.gpu.code import Loaded
from layoutevo.backends.interface import Trial
from layoutevo.backends.outputs import Outputs, leaves
from layoutevo.packed.gpu.methods import OnDevice
from layoutevo.packed.gpu.packing import is_on_device
from layoutevo.packed.gpu.plain import downloaded, spanned_bytes
from layoutevo.program import Launch


class GpuTrial(Trial):
    def __init__(
        self, loaded: Loaded, launches: Sequence[Launch], arguments: dict[str, Any], limit: float
    ) -> None:
        self.arguments, self._loaded, self._launches, self._limit = arguments, loaded, launches, limit
        self._block: tuple[int, ...] = ()
        self._bound = [*map(loaded.bound, launches)]

    def use_block(self, block: tuple[int, ...]) -> None:
        if block != self._block:
            self._block, self._bound = (
                block,
                [self._loaded.bound(one.with_block(block)) for one in self._launches],
            )

    def call(self) -> float:
        self._loaded.take_state()
        return runtime.elapsed(lambda: [launch() for launch in self._bound], self._limit)

    def outputs(self) -> Outputs:
        return Outputs({name: checkable(value) for name, value in leaves(self.arguments).items()})

    def storages(self, outputs: Collection[str]) -> list[Any]:
        arrays = [self.arguments[name] for name in outputs]
        return [one.storage if isinstance(one, OnDevice) else spanned_bytes(one) for one in arrays]


def checkable(value: Any) -> Any:
    """Records go to the host, where they can be compared."""
    if not is_on_device(value) or not value.dtype.names:
        return value
    return value.get() if isinstance(value, OnDevice) else downloaded(value)
