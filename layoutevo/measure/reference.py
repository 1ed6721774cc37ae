"""The original's outputs, kept in as little memory as will serve to check a layout."""

import hashlib
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np

from layoutevo.measure.check import BIT_FOR_BIT, Check, identical

_CHUNK_ELEMENTS = 1 << 16  # hashed at a time, so that a view with gaps is never copied whole


class Reference:
    """Most layouts give the same bits, which a hash can tell. The values are fetched again when it cannot.

    `rerun` runs the original. It is kept, so it must not refer to whatever holds this reference.
    """

    def __init__(
        self,
        inputs: Mapping[str, Any],
        outputs: Mapping[str, Any],
        reordering: str,
        rerun: Callable[[], Mapping[str, Any]],
    ) -> None:
        self._inputs, self._reordering, self._rerun = inputs, reordering, rerun
        self.changed = {
            name for name in outputs if not (name in inputs and identical(inputs[name], outputs[name]))
        }
        self._unchanged = set(outputs) - self.changed
        # Other rounding is to be expected with `reordering`, and a device's arrays are not hashed.
        hashable = not reordering and all(isinstance(outputs[name], np.ndarray) for name in self.changed)
        self._hashes = {name: _fingerprint(outputs[name]) for name in self.changed} if hashable else {}
        self._check = None if hashable else self._check_against(outputs)

    @property
    def description(self) -> str:
        """The weakest comparison that any output needed."""
        return self._check.description if self._check else BIT_FOR_BIT

    def verify(self, outputs: Mapping[str, Any]) -> None:
        """Raises `WrongOutput`."""
        if not self._check and not self._has_the_same_bits(outputs):
            self._check = self._check_against(self._rerun())
        if self._check:
            self._check.verify(outputs)

    def _has_the_same_bits(self, outputs: Mapping[str, Any]) -> bool:
        return (
            set(outputs) == self.changed | self._unchanged
            and all(identical(self._inputs[name], outputs[name]) for name in self._unchanged)
            and all(_fingerprint(outputs[name]) == hashed for name, hashed in self._hashes.items())
        )

    def _check_against(self, outputs: Mapping[str, Any]) -> Check:
        """Where the kernel left an input as it was, the input itself serves."""
        expected = {name: (self._inputs if name in self._unchanged else outputs)[name] for name in outputs}
        return Check(expected, self._reordering, self._rerun)


def _fingerprint(array: np.ndarray) -> Hashable:
    """Equal for arrays of the same bits in the same axis order."""
    order, hashed = tuple(np.argsort(np.negative(array.strides), kind="stable")), hashlib.sha256()
    flags: Any = ["external_loop", "buffered", "zerosize_ok"]
    chunks: Any = np.nditer(array.transpose(order), flags, order="C", buffersize=_CHUNK_ELEMENTS)
    for chunk in chunks:
        hashed.update(chunk.tobytes())
    return array.shape, array.dtype, order, hashed.digest()
