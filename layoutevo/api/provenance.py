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

    def of(code: CodeType) -> Any:
        constants = [
            of(c) if isinstance(c, CodeType) else c
            for c in code.co_consts
            if not isinstance(c, str | frozenset)
        ]
        return code.co_code, code.co_names, constants

    function = dispatcher.py_func
    reached = [
        *map(function.__globals__.get, function.__code__.co_names),
        *(c.cell_contents for c in function.__closure__ or ()),
    ]
    numbers = [value for value in reached if isinstance(value, int | float | complex | np.number)]
    return (
        of(function.__code__),
        numbers,
        function.__defaults__,
        [bool(dispatcher.targetoptions.get(f)) for f in ("parallel", "fastmath")],
    )


def versions(device: str) -> dict[str, str]:
    names = ["numpy", "numba", "deap", "pycachesim"]
    names += (
        [d.name for d in metadata.distributions() if d.name.startswith("cupy")] if device == "gpu" else []
    )
    return {"layoutevo": VERSION, "python": platform.python_version()} | {
        name: metadata.version(name) for name in names
    }
