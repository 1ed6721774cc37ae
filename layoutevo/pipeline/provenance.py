"""What a run was made from: the versions of libraries, and a digest of its traces."""

import platform
import zlib
from collections.abc import Iterable
from importlib import metadata

import numpy as np

from layoutevo.backends.interface import Backend
from layoutevo.digests import digest
from layoutevo.result.document import FORMAT_VERSION
from layoutevo.trace.model import CpuTrace, GpuTrace
from layoutevo.version import VERSION


def trace_digest(traces: Iterable[CpuTrace | GpuTrace]) -> str:
    """It covers the release too, since another one's model gives other scores for the same trace."""
    parts: list[object] = [VERSION, FORMAT_VERSION]
    for trace in traces:
        stretches = (
            [window.measured for window in trace.windows]
            if isinstance(trace, CpuTrace)
            else [sample.words for sample in trace.samples]
        )
        parts += [zlib.crc32(np.ascontiguousarray(words).data) for words in stretches]
    return digest(parts)


def versions(backend: Backend) -> dict[str, str]:
    names = ["numpy", "numba", "deap", "pycachesim", *backend.libraries()]
    ours = {"layoutevo": VERSION, "python": platform.python_version()}
    return ours | {name: metadata.version(name) for name in names}
