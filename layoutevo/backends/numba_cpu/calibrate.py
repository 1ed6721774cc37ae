"""Measuring this CPU's latencies, in cycles, by chasing pointers."""

import mmap
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np
from numba import uint64

from layoutevo.compiling import cached_jit
from layoutevo.diagnosis import Pace
from layoutevo.errors import LayoutevoError
from layoutevo.machine import Machine
from layoutevo.machine.host import huge_page
from layoutevo.machine.memory import free_bytes
from layoutevo.packed.storage import aligned_zeros

_STEPS = 1 << 20
_FAULTS = 512
_PAGE = mmap.PAGESIZE
_CYCLES_PER_MIX = 4  # a multiplication of three, and an exclusive or of one


@cached_jit()
def _chase(links: np.ndarray, steps: int) -> int:
    at = 0
    for _ in range(steps):
        at = links[uint64(at)]
    return at


@cached_jit()
def _mix(value: int, steps: int) -> int:
    for n in range(steps):
        value = value * value ^ n
    return value


@cached_jit()
def _sweep(values: np.ndarray, stride: int) -> int:
    total = 0
    for n in range(0, len(values), stride):
        total += values[n]
    return total


def _fastest(work: Callable[..., Any], *args: Any) -> float:
    times = []
    for _ in range(6):
        start = time.perf_counter()
        work(*args)
        times.append(time.perf_counter() - start)
    return min(times[1:])


def _ring(links: np.ndarray, places: np.ndarray) -> float:
    """Seconds for each step round these places in random order."""
    order = np.random.default_rng(0).permutation(places)
    links[order] = np.roll(order, -1)
    return _fastest(_chase, links, _STEPS) / _STEPS


def calibrate_cpu(machine: Machine) -> Machine:
    span = min(max(8 * machine.caches[-1].size, 256 << 20), 1 << 30)  # far beyond the last cache
    if free_bytes() < 2 * span:
        raise LayoutevoError(f"Calibrating needs {2 * span >> 20} MiB of free memory. Run it with more.")
    cycle = _fastest(_mix, 3, 8 * _STEPS) / (8 * _STEPS * _CYCLES_PER_MIX)
    line = machine.caches[0].line // 8
    links = aligned_zeros(span // 8, np.int64)
    links.fill(0)
    caches, below = [], 0
    for cache in machine.caches:
        # Well past the level before, and well within this one, which other cores may share.
        size = min(cache.size // 2, 6 * below or cache.size)
        caches.append(replace(cache, latency=round(_ring(links, np.arange(0, size // 8, line)) / cycle, 1)))
        below = cache.size
    memory = _ring(links, np.arange(0, len(links), line)) / cycle
    stream = _fastest(_sweep, links, line) / (len(links) // line) / cycle
    pages = min(4 * machine.tlb_entries, links.nbytes // _PAGE)
    small = _tlb_seconds(on_small_pages(pages), pages, line)
    return replace(
        machine,
        page=huge_page() if _tlb_seconds(links, pages, line) < small / 2 else _PAGE,
        caches=tuple(caches),
        memory_latency=round(memory, 1),
        stream_latency=round(stream, 1),
        tlb_latency=round(max(small / cycle, 1), 1),
        calibrated=True,
    )


def pace_of(machine: Machine, levels: frozenset[str]) -> Pace:
    """In a fraction of a second. `levels` are the caches whose supply matters."""
    caches, bandwidth = machine.caches, {}
    for near, far in zip(caches, [*caches[1:], None]):
        size = min(far.size // 2, 6 * near.size) if far else min(max(4 * near.size, 64 << 20), 512 << 20)
        if near.name in levels and 2 * size < free_bytes():
            bandwidth[near.name] = _bandwidth(size, near.line)
    faults = _fastest(lambda: on_small_pages(_FAULTS)[:: _PAGE // 8].fill(1))
    return Pace(_fastest(_mix, 3, _STEPS // 8) / (_STEPS // 8 * _CYCLES_PER_MIX), faults / _FAULTS, bandwidth)


@lru_cache
def _bandwidth(size: int, line: int) -> float:
    return size / _fastest(_sweep, np.ones(size // 8, np.int64), line // 8)


def on_small_pages(pages: int) -> np.ndarray:
    """Memory that opts out of huge pages. NumPy asks for them, and Linux can be set to give them unasked."""
    memory = mmap.mmap(-1, pages * _PAGE, mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):  # a system that has no huge pages
        memory.madvise(mmap.MADV_NOHUGEPAGE)
    return np.frombuffer(memory, np.int64)


def _tlb_seconds(links: np.ndarray, pages: int, line: int) -> float:
    """The same number of lines, each on a small page of its own, against side by side."""
    numbers = np.arange(pages)
    apart = _ring(links, numbers * (_PAGE // 8) + numbers * line % (_PAGE // 8))
    return apart - _ring(links, numbers * line)
