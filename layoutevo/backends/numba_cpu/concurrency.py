"""Wrapped calls beside other threads: which kernels may talk to those, and how the others take turns."""

import os
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from numba.core.analysis import compute_cfg_from_blocks
from numba.core.compiler import run_frontend
from numpy.lib.array_utils import byte_bounds

from layoutevo.packed.containers import memory_in
from layoutevo.program.fingerprint import Reach

OWN_THREADS = "layoutevo"
"""How the names of our threads begin. They work on private copies."""
_POLL_SECONDS = 0.001  # a call that packs nothing does not announce its end


class Claim(NamedTuple):
    """The addresses of one array of a running call."""

    low: int
    high: int
    is_written_back: bool


_CLAIMS_CHANGED = threading.Condition()
_CLAIMS: list[tuple[int, list[Claim]]] = []  # of each running call, after its thread
_UNCLAIMED: dict[object, tuple[int, tuple[Any, ...]]] = {}  # the thread and arguments of the other calls
os.register_at_fork(after_in_child=_CLAIMS_CHANGED._at_fork_reinit)  # type: ignore[attr-defined]
os.register_at_fork(after_in_child=_CLAIMS.clear)
os.register_at_fork(after_in_child=_UNCLAIMED.clear)


def runs_beside_threads(kernel: Any, reach: Reach) -> bool:
    """Whether another thread of the program can run while this kernel does."""
    if not (kernel.targetoptions.get("nogil") or reach.calls_python):
        return False
    users = [thread for thread in threading.enumerate() if not thread.name.startswith(OWN_THREADS)]
    return len(users) > 1 and threading.current_thread() in users


def may_wait(reach: Reach) -> bool:
    """Whether a kernel has any means of waiting for another thread or process.

    It has none if it calls only jitted functions, and each of their loops is a `for` that runs to its end.
    """
    if reach.calls_python or reach.calls_c or reach.templates:
        return True
    for function in reach.functions:
        blocks = run_frontend(function, inline_closures=True).blocks
        flow = compute_cfg_from_blocks(blocks)
        for loop in flow.loops().values():
            exits = {label for label in loop.body if {to for to, _ in flow.successors(label)} - loop.body}
            if exits != {loop.header} or not any(blocks[loop.header].find_exprs("iternext")):
                return True
    return False


def _claims_on(value: Any, place: str = "", packed: Collection[str] = ()) -> Iterator[Claim]:
    """One for each plain array in a value. Those at the places that are `packed` will be written back."""
    for at, array in memory_in(value, place):
        if isinstance(array, np.ndarray):
            yield Claim(*byte_bounds(array), at in packed and array.flags.writeable)


def _clash(claims: list[Claim], running: Iterable[tuple[int, Iterable[Claim]]]) -> bool:
    others = [claim for thread, held in running if thread != threading.get_ident() for claim in held]
    return any(
        ours.low < theirs.high and theirs.low < ours.high and (ours.is_written_back or theirs.is_written_back)
        for theirs in others
        for ours in claims
    )


@contextmanager
def in_turn(values: Mapping[str, Any], packed: Collection[str] = ()) -> Iterator[None]:
    """Calls take turns where one will write a copy back over memory that another uses."""
    entry = threading.get_ident(), [one for name in values for one in _claims_on(values[name], name, packed)]
    try:
        with _CLAIMS_CHANGED:
            _CLAIMS_CHANGED.wait_for(lambda: not _clash(entry[1], _CLAIMS))
            _CLAIMS.append(entry)
            while _clash(
                entry[1], [(thread, _claims_on(args)) for thread, args in _UNCLAIMED.copy().values()]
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
    with in_turn({"": values}):
        return kernel(*args, **kwargs)
