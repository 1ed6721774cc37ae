"""NumPy's arrays and CuPy's, alike. CuPy counts only once the program has imported it."""

import sys
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from layoutevo.layout.strides import address_of
from layoutevo.program import known


def is_array(value: Any) -> bool:
    """A plain one. While a CUDA graph is recorded, no work may be added to the program's own."""
    if type(value) is np.ndarray:
        return True
    return is_on_gpu(value) and not _is_capturing()


def is_on_gpu(value: Any) -> bool:
    return type(value) is getattr(sys.modules.get("cupy"), "ndarray", None)


def library_of(array: Any) -> Any:
    return sys.modules["cupy"] if is_on_gpu(array) else np


def address(array: Any) -> int:
    return array.data.ptr if is_on_gpu(array) else address_of(array)


def with_strides(array: Any, shape: tuple[int, ...], strides: tuple[int, ...]) -> Any:
    """A view from the array's first element on."""
    if is_on_gpu(array):
        return type(array)(shape, array.dtype, array.data, strides)
    return as_strided(array, shape, strides)


def wait_for_the_gpu() -> None:
    if not _is_capturing():
        with suppress(RuntimeError):  # a fault of the program's, which it will meet itself
            sys.modules["cupy"].cuda.runtime.deviceSynchronize()


def name_of(function: Any) -> str:
    """What the lists in `known` call a function of either library, or nothing."""
    cupy = sys.modules.get("cupy")
    is_loaded = hasattr(cupy, "show_config")
    return known.numpy_name(function) or (_names_in(cupy).get(id(function), "") if is_loaded else "")


def is_elementwise_kernel(function: Any) -> bool:
    return type(function) is getattr(sys.modules.get("cupy"), "ElementwiseKernel", None)


def is_jit_kernel(function: Any) -> bool:
    """One of `cupyx.jit.rawkernel`."""
    return type(function) is getattr(sys.modules.get("cupyx.jit._interface"), "_JitRawKernel", None)


@cache
def _names_in(cupy: Any) -> dict[int, str]:
    return known.names_in(cupy)


def _is_capturing() -> bool:
    """`cuda.library` launches a kernel when it is first used, which must not land in the program's graph."""
    stream = sys.modules["cupy"].cuda.get_current_stream()
    return bool(stream.ptr) and stream.is_capturing()
