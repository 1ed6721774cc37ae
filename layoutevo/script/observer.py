"""What an observed run keeps of a script's numba calls: their results, and their arrays' birthplaces."""

import inspect
import zlib
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import islice
from types import FrameType
from typing import Any

import numpy as np

from layoutevo.capturing.launches import arrays_of
from layoutevo.cuda.library import cupy
from layoutevo.handover.source import Span
from layoutevo.packed.containers import leaves_in
from layoutevo.packed.gpu.plain import as_cupy, downloaded
from layoutevo.records import encode
from layoutevo.script.births import Births

_LAST_CALLS = 4
_FOLLOWED_CALLS, _ONE_IN = 500, 61  # of a kernel; after those, only some show where their arrays came from
_SAMPLED_VALUES = 64


@dataclass(frozen=True)
class Summary:
    """An argument or a result, after a call. `values` are some of them, as text since JSON has no NaN."""

    call: str
    place: str
    digest: str
    dtype: str
    values: str


@dataclass(frozen=True)
class Source:
    """Where the arrays at one place of a kernel came from, why some have no birthplace, and their maker."""

    births: tuple[Span, ...]
    obstacles: tuple[str, ...]
    library: str


def kernel_key(kernel: Any) -> str:
    kernel = getattr(kernel, "dispatcher", kernel)
    return f"{kernel.__module__}.{kernel.__qualname__}"


def place_key(kernel: Any, place: str, rank: int) -> str:
    return f"{kernel_key(kernel)} {place} {rank}"


class Observer:
    """Results are summed up after each kernel's first, second, fourth call and so on, and after the last few.

    A wrong value stays in a simulation's state, so later calls show it.
    """

    def __init__(self, calls: int, jitted: Collection[str]) -> None:
        self.births, self._calls = Births(jitted), calls
        self._counts: Counter[str] = Counter()
        self._summaries: list[Summary] = []
        self._chains: dict[str, set[tuple[int, ...] | str]] = defaultdict(set)
        self._libraries: dict[str, str] = {}
        self._callers: dict[str, set[Span]] = defaultdict(set)

    def called(
        self, number: int, kernel: Any, args: Any, kwargs: Any, returned: Any, caller: FrameType
    ) -> None:
        self._counts[key := kernel_key(kernel)] += 1
        count = self._counts[key]
        is_summed_up = count.bit_count() == 1 or 0 <= self._calls - number < _LAST_CALLS
        if not (is_summed_up or count < _FOLLOWED_CALLS or not count % _ONE_IN):
            return
        parameters = inspect.signature(kernel.py_func).parameters
        values = dict(zip(parameters, args)) | kwargs
        for place, array in arrays_of(kernel, values):
            self._chains[place_key(kernel, place, array.ndim)].add(self.births.chain_of(array))
            self._libraries[place_key(kernel, place, array.ndim)] = type(array).__module__.partition(".")[0]
        lines, ends, columns, end_columns = next(
            islice(caller.f_code.co_positions(), caller.f_lasti // 2, None)
        )
        self._callers[key].add(
            Span(caller.f_code.co_filename, (lines or 0, columns or 0), (ends or 0, end_columns or 0))
        )
        if is_summed_up:
            for name, value in (values | {"its result": returned}).items():
                self._summaries += _summaries(f"call {count} of {kernel.__name__}", name, value)

    def report(self) -> dict[str, Any]:
        sources = {}
        for key, chains in self._chains.items():
            found = {one if isinstance(one, str) else self.births.birthplace(one) for one in chains}
            births = sorted(one for one in found if isinstance(one, Span))
            sources[key] = Source(
                tuple(births),
                tuple(sorted(one for one in found if isinstance(one, str))),
                self._libraries[key],
            )
        callers = {key: sorted(spans) for key, spans in self._callers.items()}
        return encode(
            {
                "summaries": self._summaries,
                "counts": dict(self._counts),
                "sources": sources,
                "callers": callers,
                "modules": self.births.files,
            }
        )


def _summaries(call: str, name: str, value: Any) -> Iterator[Summary]:
    for place, leaf in leaves_in(value, name):
        if hasattr(leaf, "shape") or isinstance(leaf, int | float | complex):  # an export has its own classes
            plain = np.array(_on_the_host(leaf), order="C")
            for field in plain.dtype.names or [""]:
                values = np.ascontiguousarray(plain[field] if field else plain).reshape(-1)
                bits = 0 if values.dtype.hasobject else zlib.crc32(values.view(np.uint8).data)
                digest = f"{plain.shape} {bits}"
                yield Summary(call, f"{place} {field}".strip(), digest, values.dtype.name, _some_of(values))


def _on_the_host(value: Any) -> Any:
    if hasattr(value, "copy_to_host") and hasattr(value, "plain_strides"):
        return value.copy_to_host()
    if not hasattr(value, "__cuda_array_interface__"):
        return value
    cupy().cuda.runtime.deviceSynchronize()
    return downloaded(as_cupy(value))


def _some_of(values: np.ndarray) -> str:
    """The means of some stretches, which together cover every value."""
    if values.dtype.kind not in "fc" or not values.size:
        return ""
    real = values.view(values.real.dtype)
    with np.errstate(all="ignore"):
        stretches = np.array_split(real, min(_SAMPLED_VALUES, real.size))
        return " ".join(
            repr(float(part.mean(dtype=np.float64))) for one in stretches for part in (one, abs(one))
        )
