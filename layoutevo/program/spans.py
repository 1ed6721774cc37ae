"""The memory that arrays occupy, whichever addresses lead to it.

A file, or a block of shared memory, can be mapped twice. Arrays at distant addresses then overlap.
"""

from collections.abc import Hashable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.lib.array_utils import byte_bounds

Owner = TypeVar("Owner")
MAPPINGS = Path("/proc/self/maps")
_UNKNOWN_FILE = "unknown"
_NUMBAS_MEMORY = "_MemInfo"  # by name, so that reading a result does not import numba


class Span(NamedTuple):
    """The bytes from `low` up to `high`: of a `file`, or else of the addresses that only this process has."""

    low: int
    high: int
    file: str = ""


def spans_of(array: np.ndarray) -> list[Span]:
    """One for each mapping that an array lies in."""
    if not array.size:
        return []
    low, high = byte_bounds(array)
    if _is_allocated_here(array):
        return [Span(low, high)]
    try:
        return [*_mapped(low, high)]
    except OSError:  # without /proc, any such array may be any other
        return [Span(0, 1, _UNKNOWN_FILE)]


def _is_allocated_here(array: np.ndarray) -> bool:
    """By NumPy or by numba, which spares reading the mappings. Memory that numba only borrows has size 0."""
    owner: Any = array
    while getattr(owner, "base", None) is not None:
        owner = owner.base
    if isinstance(owner, np.ndarray):
        return owner.flags.owndata
    return type(owner).__name__ == _NUMBAS_MEMORY and memoryview(owner).nbytes > 0


def _mapped(low: int, high: int) -> Iterator[Span]:
    """Each line has: addresses, permissions, offset, device, inode. They are sorted by address."""
    with MAPPINGS.open(errors="replace") as lines:
        for line in lines:
            addresses, permissions, offset, device, inode = line.split(maxsplit=5)[:5]
            start, end = (int(address, 16) for address in addresses.split("-"))
            if end > low:
                file = f"{device} {inode}" if permissions.endswith("s") or int(inode) else ""
                shift = int(offset, 16) - start if file else 0
                yield Span(max(low, start) + shift, min(high, end) + shift, file)
            if end >= high:
                return


def overlapping(spans: Iterable[tuple[Span, Owner]]) -> Iterator[tuple[Owner, Owner]]:
    """The owners of each two spans that overlap. A list of many arrays costs no more than sorting it."""
    reaching: dict[Hashable, Span] = {}
    for span, owner in sorted(spans, key=lambda pair: (pair[0].file, pair[0].low)):
        reaching = {
            one: last for one, last in reaching.items() if last.file == span.file and last.high > span.low
        }
        yield from ((other, owner) for other in reaching)  # type: ignore[misc]
        reaching[owner] = max(span, reaching.get(owner, span), key=lambda one: one.high)
