"""Compiling our own numba functions."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from numba import njit


def cached_jit(**options: Any) -> Callable[[Any], Any]:
    """`njit(cache=True)`, which still works where no cache folder can be written."""

    def decorate(function: Any) -> Any:
        dispatcher = njit(**options)(function)
        with suppress(RuntimeError):
            dispatcher.enable_caching()
        return dispatcher

    return decorate
