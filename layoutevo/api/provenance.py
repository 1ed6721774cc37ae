"""What a run was made from: versions, and digests that tell whether a kernel or a trace has changed."""

import hashlib
import platform
import zlib
from collections.abc import Iterable
from importlib import metadata
from types import CodeType
from typing import Any

import numpy as np

from layoutevo.trace.model import CpuTrace, GpuTrace
from layoutevo.version import VERSION


def digest(parts: Iterable[Any]) -> str:
    return hashlib.sha256(repr([*parts]).encode()).hexdigest()[:16]


def trace_digest(traces: Iterable[CpuTrace | GpuTrace]) -> str:
    parts = []
    for trace in traces:
        stretches = (
            [w.measured for w in trace.windows]
            if isinstance(trace, CpuTrace)
            else [s.words for s in trace.samples]
        )
        parts += [zlib.crc32(np.ascontiguousarray(words).data) for words in stretches]
    return digest(parts)


def essence(dispatcher: Any) -> Any:
    """What a jitted function does, wherever in its file it stands."""
    function = dispatcher.py_func

    def of(value: Any) -> Any:
        if isinstance(value, CodeType):
            constants = [of(constant) for constant in value.co_consts if constant is not function.__doc__]
            return (
                value.co_code,
                constants,
                [(name, of(function.__globals__.get(name))) for name in value.co_names],
            )
        if isinstance(value, tuple):
            return [*map(of, value)]
        if isinstance(value, np.ndarray):
            return value.shape, zlib.crc32(value.tobytes())
        return value if isinstance(value, int | float | complex | str | np.number) else None

    closure = tuple(cell.cell_contents for cell in function.__closure__ or ())
    flags = [bool(dispatcher.targetoptions.get(flag)) for flag in ("parallel", "fastmath")]
    return of((function.__code__, closure, function.__defaults__)), flags


def versions(device: str) -> dict[str, str]:
    names = ["numpy", "numba", "deap", "pycachesim"]
    names += (
        [d.name for d in metadata.distributions() if d.name.startswith("cupy")] if device == "gpu" else []
    )
    return {"layoutevo": VERSION, "python": platform.python_version()} | {
        name: metadata.version(name) for name in names
    }
