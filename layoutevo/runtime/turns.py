"""Calls in several threads take turns, where one will write a copy back over memory that another uses."""

import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple


class Claim(NamedTuple):
    """The addresses of one array of a running call."""

    low: int
    high: int
    is_written_back: bool


_CLAIMS_CHANGED = threading.Condition()
_CLAIMS: list[tuple[int, list[Claim]]] = []  # of each running call, after its thread


def _must_wait(claims: list[Claim]) -> bool:
    others = [claim for thread, held in _CLAIMS if thread != threading.get_ident() for claim in held]
    return any(
        ours.low < theirs.high and theirs.low < ours.high and (ours.is_written_back or theirs.is_written_back)
        for theirs in others
        for ours in claims
    )


@contextmanager
def in_turn(claims: Iterable[Claim]) -> Iterator[None]:
    entry = threading.get_ident(), [*claims]
    with _CLAIMS_CHANGED:
        _CLAIMS_CHANGED.wait_for(lambda: not _must_wait(entry[1]))
        _CLAIMS.append(entry)
    try:
        yield
    finally:
        with _CLAIMS_CHANGED:
            _CLAIMS.remove(entry)
            _CLAIMS_CHANGED.notify_all()
