"""Compiling quickly: a cache for our own numba functions, and less collecting of garbage."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from numba import njit
from numba.core.caching import FunctionCache

_OBJECTS_TO_COLLECT = 50_000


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


@contextmanager
def few_collections() -> Iterator[None]:
    """Compiling and breeding make many objects, and each full collection of garbage takes up to 0.4 s."""
    young, *older = thresholds = gc.get_threshold()
    gc.set_threshold(young and max(young, _OBJECTS_TO_COLLECT), *older)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)
