"""The changes to a numba kernel that could alter its behaviour, and so are only tried and advised."""

import os
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from numba import types
from numba.core.caching import NullCache
from numba.core.codegen import JITCPUCodegen
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import CPUDispatcher

from layoutevo.diagnosis import Advice, Change, Hindrance
from layoutevo.packed.objects import object_type

# The rest of `fastmath=True` assumes that nothing is NaN or infinite. A kernel that tests for those before
# it makes an index of a number would then write anywhere.
_ROUNDING_FLAGS = ("reassoc", "contract", "arcp", "nsz")


def _first_line(kernel: Any) -> str:
    code = kernel.py_func.__code__
    return f"{code.co_filename}:{code.co_firstlineno}"


def options_for(kernel: Any, hindrances: Collection[Hindrance]) -> Iterator[tuple[Advice, dict[str, Any]]]:
    """A sum in a loop that also tests a divisor needs both cures, so the second includes the first."""
    options: dict[str, Any] = {}
    texts = []
    if Hindrance.ZERO_DIVISOR in hindrances:
        options, texts = {"error_model": "numpy"}, ['error_model="numpy"']
        yield Advice(Change.ERROR_MODEL, _first_line(kernel), texts[0]), options
    if Hindrance.SUM_ORDER in hindrances:
        texts.append("fastmath={" + ", ".join(f'"{flag}"' for flag in _ROUNDING_FLAGS) + "}")
        advice = Advice(Change.FASTMATH, _first_line(kernel), ", ".join(texts))
        yield advice, options | {"fastmath": {*_ROUNDING_FLAGS}}


def lists_of_objects(kernel: Any, values: Mapping[str, Any]) -> Iterator[tuple[Advice, str]]:
    """With the parameter of each."""
    for name, value in values.items():
        if object_type(value):
            yield Advice(Change.RECORDS, _first_line(kernel), name), name


def compiling_seconds(compiled: Any) -> float:
    """With its helpers, and without what numba does once in each process, which no cache saves."""
    passes = (compiled.metadata or {}).get("pipeline_times", {})
    return sum(sum(times) for pipeline in passes.values() for times in pipeline.values())


def caching(kernels: Sequence[Any]) -> Iterator[tuple[Advice, float]]:
    """For each kernel without a cache: the seconds that loading its code would save, if numba could."""
    for kernel in kernels:
        if isinstance(kernel, CPUDispatcher) and isinstance(kernel._cache, NullCache):
            results = kernel.overloads.values() if _could_be_cached(kernel) else ()
            saved = sum(compiling_seconds(one) - _loading_seconds(one) for one in results)
            yield Advice(Change.CACHE, _first_line(kernel), kernel.__name__), saved


def _could_be_cached(kernel: Any) -> bool:
    """A cache never finds code that was compiled for another jitted function, in a closure or passed in."""
    results, cells = kernel.overloads.values(), kernel.py_func.__closure__ or ()
    return (
        os.path.isfile(kernel.py_func.__code__.co_filename)
        and not any(one.library.has_dynamic_globals or one.lifted or one.objectmode for one in results)
        and not any(isinstance(cell.cell_contents, CPUDispatcher) for cell in cells)
        and not any(_differs_in_each_process(kind) for one in results for kind in one.signature.args)
    )


def _differs_in_each_process(kind: Any) -> bool:
    inner = [*kind] if isinstance(kind, types.BaseTuple) else [kind.dtype] if hasattr(kind, "dtype") else []
    is_made_anew = isinstance(kind, types.Dispatcher | types.ClassInstanceType)
    return is_made_anew or any(map(_differs_in_each_process, inner))


@global_compiler_lock
def _loading_seconds(compiled: Any) -> float:
    """A copy of the machine code is loaded as the cache would load it, apart from the code that is in use."""
    stored, engine = compiled.library.serialize_using_object_code(), JITCPUCodegen("cached")
    start = time.perf_counter()
    engine.unserialize_library(stored)
    return time.perf_counter() - start
