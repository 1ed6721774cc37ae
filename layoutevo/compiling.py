"""Compiling our own numba functions."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from numba import njit
from numba.core.caching import FunctionCache


class _OptionalCache(FunctionCache):
    def save_overload(self, sig: Any, data: Any) -> None:
        with suppress(OSError):  # a full disk
            super().save_overload(sig, data)


def cached_jit(**options: Any) -> Callable[[Any], Any]:
    """`njit(cache=True)`, which still works where no cache folder can be written, or where it is full."""

    def decorate(function: Any) -> Any:
        dispatcher = njit(**options)(function)
        with suppress(RuntimeError):
            dispatcher._cache = _OptionalCache(function)
        return dispatcher

    return decorate
