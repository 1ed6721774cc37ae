"""The back end for CUDA C kernels that reach their arrays as `A(i, j)`."""

import re
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np

from layoutevo.arrays.packing import is_packable
from layoutevo.backends.arguments import by_parameter, refuse_packed
from layoutevo.backends.cuda_c import runtime
from layoutevo.backends.cuda_c.calibrate import calibrate_gpu
from layoutevo.backends.cuda_c.kernel import Compiled, CudaKernel, elapsed, single_launch
from layoutevo.backends.cuda_c.record import record
from layoutevo.backends.cuda_c.source import is_array, with_layouts
from layoutevo.backends.interface import (
    TRACE_FILE,
    Analysis,
    Backend,
    Binding,
    CacheSizes,
    Obstacle,
    Runner,
    Trial,
)
from layoutevo.backends.memory import COPIES_TO_TIME, COPIES_TO_TRACE, require_memory
from layoutevo.digests import digest
from layoutevo.errors import InputError
from layoutevo.layout import Layout, Plan, Shape, format_shape
from layoutevo.layout.shapes import MAX_RANK
from layoutevo.layout.sharing import parse_for_cells
from layoutevo.machine import Machine, memory
from layoutevo.program import Buffer, Builtin, Call, Program, Signature, Step
from layoutevo.trace.model import GpuTrace, load_gpu_traces, save_gpu_traces

_TILES = {"8×4 tiles": (3, 2), "4×8 tiles": (2, 3)}


class CudaTrial(Trial):
    def __init__(self, compiled: Compiled, step: Step, arguments: dict[str, Any], limit: float) -> None:
        self.arguments, self._limit = arguments, limit
        self._launches = [compiled.bound(launch, arguments) for launch in step.kernel.launches]

    def call(self) -> float:
        return elapsed(lambda: [launch() for launch in self._launches], self._limit)


class CudaRunner(Runner):
    """With `saved_trace`, from an earlier run, no GPU is needed unless layouts are timed."""

    def __init__(self, backend: Backend, program: Program, limit: float, saved_trace: Path | None) -> None:
        super().__init__(backend, program, limit)
        self._inputs: dict[str, dict[str, Any]] = {}
        self._saved: list[GpuTrace] | None = None
        if saved_trace is not None:
            path = saved_trace / TRACE_FILE if saved_trace.is_dir() else saved_trace
            self._saved = load_gpu_traces(path, self._identity())

    def analyse(self) -> Analysis:
        fixed = {
            name: Obstacle(problem)
            for step in self.program.steps
            for place, name in step.arrays.items()
            if (problem := step.kernel.accessor_problem(place))
        }
        return Analysis(self.program, fixed)

    def digests(self) -> dict[str, str]:
        return {
            s.name: digest([s.kernel.code.split(), [(n.grid, n.block) for n in s.kernel.launches]])
            for s in self.program.steps
        }

    def traces(self, cache_sizes: CacheSizes, seconds: float, folder: Path | None = None) -> list[GpuTrace]:
        traces = self._saved or [
            record(step, lambda step=step: self.arguments(step, {}), self.limit)  # type: ignore[misc]
            for step in self.program.steps
        ]
        if folder:
            save_gpu_traces(folder / TRACE_FILE, traces, self._identity())
        return traces

    def inputs(self, step: Step) -> dict[str, Any]:
        if step.name not in self._inputs:
            cp = runtime.cupy()
            self._inputs[step.name] = _each_array_once(step.values(), lambda a: cp.asarray(a, order="K"))
        return self._inputs[step.name]

    def arguments(self, step: Step, plan: Plan) -> dict[str, Any]:
        given, layouts = self.inputs(step), step.layouts(plan)
        others = {name: value for name, value in given.items() if name not in layouts}
        copies = _each_array_once(others, lambda array: array.copy(order="K"))
        return copies | {name: layout.pack(given[name]) for name, layout in layouts.items()}

    def prepare(self, step: Step, plan: Plan) -> Trial:
        arguments, start = self.arguments(step, plan), time.monotonic()
        compiled = Compiled(step.kernel, with_layouts(step.kernel, arguments))
        self.compiling += time.monotonic() - start
        return CudaTrial(compiled, step, arguments, self.limit)

    def reordering(self, step: Step) -> str:
        if any("fast" in option for option in step.kernel.options):
            return "fast math"
        return "atomics" if re.search(r"\batomic[A-Z]", step.kernel.code) else ""

    def free_bytes(self) -> int:
        return runtime.free_bytes()

    def wait(self) -> None:
        runtime.cupy().cuda.get_current_stream().synchronize()

    def _identity(self) -> str:
        arrays = ", ".join(f"{n} {format_shape(b.shape)} {b.dtype}" for n, b in self.program.buffers.items())
        return f"{self.program.name} ({arrays}; code {digest(self.digests().values())[:8]})"


def _each_array_once(values: dict[str, Any], convert: Callable[[np.ndarray], Any]) -> dict[str, Any]:
    """An array that is passed twice stays one array."""
    distinct = {id(value): value for value in values.values() if is_array(value)}
    converted = {key: convert(value) for key, value in distinct.items()}
    return {name: converted.get(id(value), value) for name, value in values.items()}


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
        program, values = single_launch(call.kernel, *args, **call.kwargs)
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
        runner = CudaRunner(self, program, limit, saved_trace)
        if timed or saved_trace is None:
            require_memory(program, COPIES_TO_TIME if timed else COPIES_TO_TRACE, runtime.free_bytes(), "GPU")
            require_memory(program, 1, memory.free_bytes(), "main")
        return runner

    def pack(
        self, kernel: Any, signature: Signature, layouts: Plan, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Any, ...]:
        given = by_parameter(signature, args, kwargs, {})
        # Separate copies of an array that is passed twice would change the answer.
        return tuple(
            layouts[name].pack(value)
            if name in layouts and sum(value is other for other in given.values()) == 1
            else value
            for name, value in given.items()
        )

    def wrap(self, kernel: Any, signature: Signature, layouts: Plan) -> Callable[..., Any]:
        launcher = CudaKernel(kernel.code, kernel.name, kernel.options)

        def wrapped(grid: Any, block: Any, args: Sequence[Any], shared_mem: int = 0) -> None:
            given = dict(zip(signature.parameters, args))
            plain = {name: one for name, one in layouts.items() if not hasattr(given.get(name), "layout")}
            packed = self.pack(kernel, signature, plain, tuple(args), {})
            launcher(grid, block, packed, shared_mem)
            for old, new in zip(args, packed):
                if new is not old:
                    old[...] = new.unpack()

        return wrapped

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
