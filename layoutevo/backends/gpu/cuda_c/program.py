"""A user's `RawKernel` or `CudaKernel` as a program, and its arguments by name."""

from collections.abc import Sequence
from dataclasses import fields
from typing import Any

import numpy as np

from layoutevo.cuda.library import Build, demangled
from layoutevo.errors import InputError, brief
from layoutevo.program import CudaProgram, Launch


def source_name(kernel: Any) -> str:
    """How the source names a kernel. A function of a `RawModule` knows only its mangled name."""
    if not kernel.name.startswith("_Z"):
        return kernel.name
    expressions = {symbol: name for name, symbol in (kernel.kernel.module.mapping or {}).items()}
    return expressions.get(kernel.name) or demangled(kernel.name)


def program_of(kernel: Any, launch: Launch | None = None) -> CudaProgram:
    """A `CudaKernel` or a `RawKernel` as a program of one launch."""
    if kernel.code is None:
        raise InputError(
            f"{kernel.name} was loaded from a compiled file. Make its RawModule from the source."
        )
    # A RawKernel shows translate_cucomplex only in the state that it pickles.
    settings = kernel.__getstate__()
    build = Build(**{field.name: settings[field.name] for field in fields(Build) if field.name in settings})
    return CudaProgram(kernel.code, (launch or Launch(source_name(kernel), (1,), (1,)),), build, kernel)


def by_name(kernel: str, parameters: Sequence[str], args: Sequence[Any]) -> dict[str, Any]:
    if not isinstance(args, tuple | list):
        raise InputError(f"Give grid, block and args as three tuples, as for RawKernel, not {brief(args)}.")
    if len(parameters) != len(args):
        raise InputError(
            f"The kernel {kernel}({', '.join(parameters)}) takes {len(parameters)} arguments, "
            f"not {len(args)}. Pass one for each."
        )
    return dict(zip(parameters, map(by_value, args)))


def by_value(value: Any) -> Any:
    """CuPy passes a host array of one record as a struct."""
    is_struct = isinstance(value, np.ndarray) and value.size == 1 and value.dtype.names
    return value.ravel()[0] if is_struct else value
