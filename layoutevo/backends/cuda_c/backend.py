"""The back end for CUDA C kernels that reach their arrays as `A(i, j)`."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np

from layoutevo.backends.arguments import by_parameter, refuse_packed
from layoutevo.backends.cuda_c import runtime
from layoutevo.backends.cuda_c.calibrate import calibrate_gpu
from layoutevo.backends.cuda_c.kernel import CudaKernel, by_name, launch_of, program_of
from layoutevo.backends.cuda_c.runner import CudaRunner
from layoutevo.backends.cuda_c.wrapping import Layouts, Wrapped, carried_layouts, packed_arrays
from layoutevo.backends.interface import Backend, Binding, Runner
from layoutevo.backends.memory import COPIES_TO_TIME, COPIES_TO_TRACE, require_memory
from layoutevo.errors import InputError
from layoutevo.layout import Layout, Plan, Shape
from layoutevo.layout.shapes import MAX_RANK
from layoutevo.layout.sharing import parse_for_cells
from layoutevo.machine import Machine, memory
from layoutevo.program import Buffer, Builtin, Call, Program, Signature
from layoutevo.runtime.storage import is_packable

_TILES = {"8×4 tiles": (3, 2), "4×8 tiles": (2, 3)}


class CudaBackend(Backend):
    name, device, kind = "cuda_c", "gpu", "CUDA C"
    export, fresh_start = ("cuda", "layouts.cuh"), 0

    def accepts(self, kernel: Any) -> bool:
        """A `CudaKernel` or a `RawKernel`."""
        return isinstance(getattr(kernel, "code", None), str)

    def kernel_from(self, value: Any, name: str) -> Any:
        """CUDA source in a string will do too."""
        if not isinstance(value, str):
            return super().kernel_from(value, name)
        found = re.findall(r"__global__[^;{]*?(\w+)\s*\([^{;()]*\)\s*\{", value)
        if len(found) != 1 and name not in found:
            raise InputError(f"The string {name} must hold one __global__ function, and holds {len(found)}.")
        return CudaKernel(value, name if name in found else found[0])

    def builtin(self, app: Builtin, shape: Shape, dtype: str) -> Any:
        return app.program(shape, dtype)

    def bind(self, call: Call) -> Binding:
        args = call.args
        if not isinstance(args, tuple | list) or len(args) != 3 or call.kwargs.keys() - {"shared_mem"}:
            raise InputError("The arguments of a CUDA kernel are (grid, block, args), as for RawKernel.")
        program = program_of(call.kernel, launch_of(call.kernel, *args, **call.kwargs))
        values = by_name(call.kernel.name, program.parameters(call.kernel.name), args[2])
        refuse_packed(values)
        arrays = {name: found[0] for name, found in self.arrays(values).items()}
        for name, a in arrays.items():
            if any(a is not b and type(a) is type(b) and np.may_share_memory(a, b) for b in arrays.values()):
                raise InputError(
                    f"{name} overlaps another argument. On a GPU, pass separate arrays or the same one."
                )
        return Binding(call.kernel.name, program, tuple(values), values)

    def arrays(self, values: Mapping[str, Any]) -> dict[str, list[Any]]:
        return {
            name: [value]
            for name, value in values.items()
            if isinstance(value, np.ndarray) or hasattr(value, "__cuda_array_interface__")
        }

    def describe(self, array: Any) -> Buffer | None:
        if not (1 <= array.ndim <= MAX_RANK and array.size > 0 and is_packable(array.dtype)):
            return None
        if not (buffer := Buffer.of(array)).dense:
            raise InputError("A CUDA kernel cannot take a view with gaps. Pass cupy.ascontiguousarray(view).")
        return buffer

    def open(self, program: Program, timed: bool, limit: float, saved_trace: Path | None) -> Runner:
        runner = CudaRunner(self, program, limit, saved_trace, timed)
        if timed or saved_trace is None:
            require_memory(program, COPIES_TO_TIME if timed else COPIES_TO_TRACE, runtime.free_bytes(), "GPU")
            require_memory(program, 1, memory.free_bytes(), "main")
        return runner

    def pack(
        self,
        kernel: Any,
        signature: Signature,
        layouts: Layouts,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> tuple[Any, ...]:
        given = by_parameter(signature, args, kwargs, {})
        return tuple((given | packed_arrays(carried_layouts(layouts, given), given)).values())

    def wrap(self, kernel: Any, signature: Signature, layouts: Layouts) -> Callable[..., Any]:
        return Wrapped(kernel, layouts)

    def call_text(self, function: str, arguments: Sequence[str]) -> str:
        return f"{function}(grid, block, ({', '.join(arguments)}{',' * (len(arguments) == 1)}))"

    def baselines(self, shapes: Mapping[str, Shape]) -> dict[str, Plan]:
        plans = {"F order": {name: parse_for_cells("F", shape) for name, shape in shapes.items()}}
        for label, bits in _TILES.items():
            plans[label] = {name: _tiled(shape, *bits) for name, shape in shapes.items()}
        return plans

    def detect_machine(self) -> Machine:
        return runtime.detect_gpu()

    def calibrate(self, detected: Machine) -> Machine:
        return calibrate_gpu(detected)

    def libraries(self) -> list[str]:
        return [d.name for d in metadata.distributions() if d.name.startswith("cupy")]


def _tiled(shape: Shape, rows: int, columns: int) -> Layout:
    """A tile on the last two axes, as large as the shape allows."""
    morton = parse_for_cells("morton", shape)
    last = len(morton.order) - 1
    across, down = min(columns, morton.tile.count(last)), min(rows, morton.tile.count(last - 1))
    return replace(morton, tile=(last,) * across + (last - 1,) * down)


BACKEND = CudaBackend()
