"""Calls in several threads take turns, where one will write a copy back over memory that another uses."""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import byte_bounds

from layoutevo.packed.containers import memory_in

_POLL_SECONDS = 0.001  # a call that packs nothing does not announce its end


class Claim(NamedTuple):
    """The addresses of one array of a running call."""

    low: int
    high: int
    is_written_back: bool


_CLAIMS_CHANGED = threading.Condition()
_CLAIMS: list[tuple[int, list[Claim]]] = []  # of each running call, after its thread
_UNCLAIMED: dict[object, tuple[int, tuple[Any, ...]]] = {}  # the thread and arguments of the other calls


def claims_on(value: Any, place: str = "", is_packed: Callable[[str], Any] = bool) -> Iterator[Claim]:
    """One for each plain array in a value. Those at the places that are packed will be written back."""
    for at, array in memory_in(value, place):
        if isinstance(array, np.ndarray) and not hasattr(array, "plain_order"):
            yield Claim(*byte_bounds(array), bool(place and is_packed(at)) and array.flags.writeable)


def _clash(claims: list[Claim], running: Iterable[tuple[int, Iterable[Claim]]]) -> bool:
    others = [claim for thread, held in running if thread != threading.get_ident() for claim in held]
    return any(
        ours.low < theirs.high and theirs.low < ours.high and (ours.is_written_back or theirs.is_written_back)
        for theirs in others
        for ours in claims
    )


@contextmanager
def in_turn(claims: Iterable[Claim]) -> Iterator[None]:
    entry = threading.get_ident(), [*claims]
    try:
        with _CLAIMS_CHANGED:
            _CLAIMS_CHANGED.wait_for(lambda: not _clash(entry[1], _CLAIMS))
            _CLAIMS.append(entry)
            while _clash(
                entry[1], [(thread, claims_on(args)) for thread, args in _UNCLAIMED.copy().values()]
            ):
                _CLAIMS_CHANGED.wait(_POLL_SECONDS)
        yield
    finally:
        with _CLAIMS_CHANGED:
            _CLAIMS[:] = [other for other in _CLAIMS if other is not entry]
            _CLAIMS_CHANGED.notify_all()


def call_in_place(kernel: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A call that packs nothing. Its addresses are worked out only if another call needs to know them."""
    token, values = object(), (*args, *kwargs.values()) if kwargs else args
    try:
        # In this order: a call that claims its arrays from now on will see this one.
        _UNCLAIMED[token] = threading.get_ident(), values
        if not _CLAIMS:
            return kernel(*args, **kwargs)
    finally:
        _UNCLAIMED.pop(token, None)
    with in_turn(claims_on(values)):
        return kernel(*args, **kwargs)
