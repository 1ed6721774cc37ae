"""Finding the back end for a kernel, a program or a device. None is imported before it is asked."""

import math
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from typing import Any

from layoutevo.backends.interface import Backend, Runner, Terms
from layoutevo.errors import InputError, brief
from layoutevo.program import Device, Program
from layoutevo.program.axes import Stated

PACKAGES = {
    "numba_cpu": "numba_cpu",
    "cuda_c": "gpu.cuda_c",
    "numba_cuda": "gpu.numba_cuda",
    "numpy": "numpy",
    "cupy": "cupy_lines",
}
"""By name, the package whose `backend.py` has a `BACKEND`. The first for a device runs the built-ins."""


def backend_named(name: str) -> Backend:
    if name not in PACKAGES:
        raise InputError(
            f"Unknown back end {brief(name)}. This release has {', '.join(PACKAGES)}. Upgrade it."
        )
    return import_module(f"layoutevo.backends.{PACKAGES[name]}.backend").BACKEND


def backends() -> Iterator[Backend]:
    return map(backend_named, PACKAGES)


def backend_for(kernel: Any) -> Backend:
    for backend in backends():
        if backend.accepts(kernel):
            return backend
    raise InputError(
        f"{brief(kernel)} is not a kernel. Pass a Python function, plain or with @numba.njit or @cuda.jit."
    )


def backend_on(device: Device) -> Backend:
    return next(backend for backend in backends() if backend.device == device)


def open_runner(
    program: Program,
    timed: bool,
    limit: float,
    saved_trace: Path | None = None,
    *,
    deadline: float = math.inf,
    only_counts: bool = False,
    axes: Stated | None = None,
) -> Runner:
    """See `Backend.open` and `Terms`."""
    if axes and backend_named(program.backend).only_strides:
        raise InputError("Axes can be stated only for a kernel. Reshape the buffer instead.")
    terms = Terms(limit, deadline, only_counts, axes)
    return backend_named(program.backend).open(program, timed, terms, saved_trace)
