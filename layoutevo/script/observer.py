"""What an observed run keeps of a script's numba calls: their results, and where they are made."""

import inspect
import sys
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from types import FrameType
from typing import Any

import numpy as np

from layoutevo.cuda.library import cupy
from layoutevo.handover.source import Span
from layoutevo.packed.containers import leaves_in
from layoutevo.packed.gpu.plain import as_cupy, downloaded
from layoutevo.packed.objects import as_records, is_opaque
from layoutevo.program import CudaProgram
from layoutevo.records import encode

_LAST_CALLS = 4
_FOLLOWED_CALLS, _ONE_IN = 500, 61  # of a kernel; after those, only some show where they are made
_RARE_SHARE = (
    0.05  # of a kernel's calls; a line that makes fewer, such as one to warm it up, is left as it is
)
_SAMPLED_VALUES = 64


@dataclass(frozen=True)
class Summary:
    """An argument or a result, after a call. `values` are some of them, as text since JSON has no NaN."""

    call: str
    place: str
    digest: str
    dtype: str
    values: str


def without_launch(kernel: Any) -> Any:
    """The user's own object. A step has a GPU kernel together with its launch."""
    return kernel.kernel if isinstance(kernel, CudaProgram) else getattr(kernel, "dispatcher", kernel)


def kernel_key(kernel: Any) -> str:
    kernel = without_launch(kernel)
    return f"{kernel.__module__}.{kernel.__qualname__}"


class Observer:
    """Results are summed up after each kernel's first, second, fourth call and so on, and after the last few.

    A wrong value stays in a simulation's state, so later calls show it.
    """

    def __init__(self, calls: int) -> None:
        self._calls = calls
        self._counts: Counter[str] = Counter()
        self._summaries: list[Summary] = []
        self._callers: dict[str, Counter[Span]] = defaultdict(Counter)

    def called(
        self, number: int, kernel: Any, args: Any, kwargs: Any, returned: Any, caller: FrameType
    ) -> None:
        self._counts[key := kernel_key(kernel)] += 1
        count = self._counts[key]
        is_summed_up = count.bit_count() == 1 or 0 <= self._calls - number < _LAST_CALLS
        if not (is_summed_up or count < _FOLLOWED_CALLS or not count % _ONE_IN):
            return
        lines, ends, columns, end_columns = next(
            islice(caller.f_code.co_positions(), caller.f_lasti // 2, None)
        )
        span = Span(caller.f_code.co_filename, (lines or 0, columns or 0), (ends or 0, end_columns or 0))
        self._callers[key][span] += 1
        if is_summed_up:
            values = dict(zip(inspect.signature(kernel.py_func).parameters, args)) | kwargs
            for name, value in (values | {"its result": returned}).items():
                self._summaries += _summaries(f"call {count} of {kernel.__name__}", name, value)

    def report(self) -> dict[str, Any]:
        callers = {
            key: sorted(span for span, count in spans.items() if count >= _RARE_SHARE * spans.total())
            for key, spans in self._callers.items()
        }
        modules = [one for name, one in [*sys.modules.items()] if name.partition(".")[0] != "layoutevo"]
        files = [getattr(one, "__dict__", {}).get("__file__") for one in modules]
        installed = (sys.prefix, sys.base_prefix)
        own = [one for one in files if isinstance(one, str) and not one.startswith(installed)]
        return encode(
            {
                "summaries": self._summaries,
                "counts": dict(self._counts),
                "callers": callers,
                "modules": own,
            }
        )


def _summaries(call: str, name: str, value: Any) -> Iterator[Summary]:
    for place, leaf in leaves_in(value, name):
        leaf = as_records(leaf) if is_opaque(leaf) else leaf
        if hasattr(leaf, "shape") or isinstance(leaf, int | float | complex):
            plain = np.array(_on_the_host(leaf), order="C")
            for field in plain.dtype.names or [""]:
                values = np.ascontiguousarray(plain[field] if field else plain).reshape(-1)
                bits = 0 if values.dtype.hasobject else zlib.crc32(values.view(np.uint8).data)
                digest = f"{plain.shape} {bits}"
                yield Summary(call, f"{place} {field}".strip(), digest, values.dtype.name, _some_of(values))


def _on_the_host(value: Any) -> Any:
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
