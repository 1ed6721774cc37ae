"""Launching CUDA kernels on arrays of any layout."""

import operator
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from layoutevo.backends.cuda_c.runtime import compile_module, cupy
from layoutevo.backends.cuda_c.source import is_array, with_layouts
from layoutevo.errors import InputError, KernelError, brief
from layoutevo.program import CudaProgram, Launch


def elapsed(work: Callable[[], Any], limit: float = float("inf")) -> float:
    """The seconds that the device spends on some launches, by CUDA events."""
    cp = cupy()
    start, end, deadline = cp.cuda.Event(), cp.cuda.Event(), time.monotonic() + limit
    try:
        start.record()
        work()
        end.record()
        while not end.done:  # polling lets Ctrl-C through
            if time.monotonic() > deadline:
                raise KernelError(
                    f"The CUDA kernel was still running after {limit:.0f} s: it never ends, or is too slow "
                    "for the budget. Check its loops, use smaller inputs, or raise --budget."
                )
            time.sleep(2e-5)
        return cp.cuda.get_elapsed_time(start, end) / 1000
    except (cp.cuda.driver.CUDADriverError, cp.cuda.runtime.CUDARuntimeError) as error:
        raise KernelError(f"The CUDA kernel failed: {error}. Check its grid, block and indices.") from None


class Compiled:
    """A program compiled from a generated source. Its launches can be bound to arguments by name."""

    def __init__(self, program: CudaProgram, source: str) -> None:
        names = tuple(dict.fromkeys(launch.name for launch in program.launches))
        self.module = compile_module(source, names, program.options)
        self._kernels = {name: (self.module.get_function(name), program.parameters(name)) for name in names}

    def bound(self, launch: Launch, values: Mapping[str, Any]) -> Callable[[], None]:
        function, parameters = self._kernels[launch.name]
        given = {**values, **launch.values}
        args = tuple(getattr(given[name], "storage", given[name]) for name in parameters)
        return lambda: function(launch.grid, launch.block, args, shared_mem=launch.shared_mem)


def single_launch(
    kernel: Any, grid: Any, block: Any, args: Any, shared_mem: int = 0
) -> tuple[CudaProgram, dict[str, Any]]:
    """The program and the named arguments of a call of a `CudaKernel` or a `RawKernel`."""
    try:
        extents = [tuple(map(operator.index, part)) for part in (grid, block)]
    except TypeError:
        extents = [()]
    if not all(1 <= len(part) <= 3 and min(part) > 0 for part in extents) or not isinstance(
        args, tuple | list
    ):
        raise InputError(
            f"Give grid, block and args as three tuples, as for RawKernel, not {brief((grid, block))}."
        )
    program = CudaProgram(
        kernel.code, (Launch(kernel.name, extents[0], extents[1], {}, shared_mem),), tuple(kernel.options)
    )
    parameters = program.parameters(kernel.name)
    if len(parameters) != len(args):
        raise InputError(
            f"The kernel {kernel.name}({', '.join(parameters)}) takes {len(parameters)} arguments, "
            f"not {len(args)}. Pass one for each."
        )
    return program, dict(zip(parameters, args))


class CudaKernel:
    """CUDA C that reaches its arrays as `A(i, j)`. Make it and call it as you would a `RawKernel`.

    It takes CuPy arrays and packed ones alike, compiles for their layouts, and checks the arguments.
    """

    def __init__(self, code: str, name: str, options: Sequence[str] = ()) -> None:
        self.code, self.name, self.options = code, name, tuple(options)
        self._compiled: dict[Any, Compiled] = {}
        self._parameters = CudaProgram(code, ()).parameters(name)

    def __call__(
        self, grid: Sequence[int], block: Sequence[int], args: Sequence[Any], shared_mem: int = 0
    ) -> None:
        key = tuple(map(_kind, args))
        if key not in self._compiled:
            program, values = single_launch(self, grid, block, args)
            for name, value in values.items():
                if is_array(value) and isinstance(getattr(value, "storage", value), np.ndarray):
                    raise InputError(
                        f"The argument {name} is on the host. Move it with cupy.asarray before packing."
                    )
            self._compiled[key] = Compiled(program, with_layouts(program, values))
        launch = Launch(self.name, tuple(grid), tuple(block), {}, shared_mem)
        self._compiled[key].bound(launch, dict(zip(self._parameters, args)))()


def _kind(value: Any) -> Any:
    """All that the generated source depends on."""
    return type(value), *(getattr(value, name, None) for name in ("dtype", "layout", "shape", "strides"))
