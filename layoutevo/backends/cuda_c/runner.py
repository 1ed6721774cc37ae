"""A CUDA C program on this machine: what it does with its arrays, its trace, and its trials."""

import re
import time
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import numpy as np

from layoutevo.backends.cuda_c import runtime
from layoutevo.backends.cuda_c.compiled import Compiler
from layoutevo.backends.cuda_c.record import record
from layoutevo.backends.cuda_c.source import is_array
from layoutevo.backends.cuda_c.wrapping import packed_arrays
from layoutevo.backends.interface import (
    TRACE_FILE,
    Analysis,
    Backend,
    CacheSizes,
    Obstacle,
    Runner,
    Trial,
    Unusable,
)
from layoutevo.backends.outputs import Outputs, leaves
from layoutevo.device.library import Build, cupy
from layoutevo.device.methods import OnDevice
from layoutevo.device.packing import is_on_device
from layoutevo.device.records import dense_bytes, downloaded, uploaded
from layoutevo.digests import digest
from layoutevo.layout import Plan, format_shape
from layoutevo.program import Program, Step
from layoutevo.trace.model import GpuRecording, GpuTrace


class CudaTrial(Trial):
    """Extents are constants for every plan, the arrays as given too, so that no layout gains by that."""

    def __init__(self, compiler: Compiler, arguments: dict[str, Any], limit: float, constant: bool) -> None:
        self.arguments, self._limit = arguments, limit
        self._compiled, numbers = compiler.for_arguments(arguments, constant=constant)
        self._launches = [self._compiled.bound(one, arguments, numbers) for one in compiler.program.launches]

    def call(self) -> float:
        self._compiled.take_state()
        return runtime.elapsed(lambda: [launch() for launch in self._launches], self._limit)

    def outputs(self) -> Outputs:
        return Outputs({name: _checkable(value) for name, value in leaves(self.arguments).items()})

    def storages(self, outputs: Collection[str]) -> list[Any]:
        arrays = [self.arguments[name] for name in outputs]
        return [array.storage if isinstance(array, OnDevice) else dense_bytes(array) for array in arrays]


class CudaRunner(Runner):
    """With `saved_trace`, from an earlier run, no GPU is needed unless layouts are `timed`."""

    def __init__(
        self, backend: Backend, program: Program, limit: float, saved_trace: Path | None, timed: bool
    ) -> None:
        super().__init__(backend, program, limit)
        self._inputs: dict[str, dict[str, Any]] = {}
        self._compilers: dict[str, Compiler] = {}
        self._timed = timed
        self._saved: GpuRecording | None = None
        if saved_trace is not None:
            path = saved_trace / TRACE_FILE if saved_trace.is_dir() else saved_trace
            self._saved = GpuRecording.load(path, self._identity(), self._builds())

    def analyse(self) -> Analysis:
        return Analysis(self.program, {name: Obstacle(reason) for name, reason in self._plain().items()})

    def digests(self) -> dict[str, str]:
        """How a kernel is built has an entry of its own, which files of the first release lack."""
        built = [step for step in self.program.steps if step.kernel.build != Build()]
        return self._codes() | {f"{step.name} options": digest([step.kernel.build]) for step in built}

    def traces(self, cache_sizes: CacheSizes, seconds: float, folder: Path | None = None) -> list[GpuTrace]:
        traces = self._saved.traces if self._saved else [*map(self._record, self.program.steps)]
        if folder:
            GpuRecording(traces, self._identity(), self._builds(), self._plain()).save(folder / TRACE_FILE)
        return traces

    def inputs(self, step: Step) -> dict[str, Any]:
        if step.name not in self._inputs:
            self._inputs[step.name] = _each_array_once(step.values(), _as_input)
        return self._inputs[step.name]

    def arguments(self, step: Step, plan: Plan) -> dict[str, Any]:
        given, layouts = self.inputs(step), step.layouts(plan)
        others = {name: value for name, value in given.items() if name not in layouts}
        copies = _each_array_once(others, _fresh_copy)
        return given | copies | packed_arrays(layouts, _on_device(given, layouts))

    def prepare(self, step: Step, plan: Plan) -> Trial:
        arguments, start = self.arguments(step, plan), time.monotonic()
        # As in `result.wrap`, only the shapes that the plan is for are constants.
        shapes = {name: buffer.shape for name, buffer in self.program.buffers.items()} | {**self.tuned_shapes}
        tuned = all(buffer.shape == shapes[name] for name, buffer in step.buffers.items())
        trial = CudaTrial(self.compiler(step), arguments, self.limit, constant=tuned)
        self.compiling += time.monotonic() - start
        return trial

    def packing_seconds(self, step: Step, layouts: Plan, written: Collection[str]) -> tuple[float, float]:
        """All at once, since merged arrays share the making of their storage."""
        arrays, rounds = _on_device(self.inputs(step), layouts), []
        for _ in range(2):  # the first may compile
            packing, packed = self._clocked(lambda: packed_arrays(layouts, arrays))
            unpacking = sum(
                self._clocked(array.unpack)[0] for name, array in packed.items() if name in written
            )
            rounds.append((packing, unpacking))
            del packed
        return min(packing for packing, _ in rounds), min(unpacking for _, unpacking in rounds)

    def prepare_plain(self, step: Step, plan: Plan) -> Trial:
        """A `CudaKernel` reads any strides, and compiles for them just what it does for the packed array."""
        if isinstance(step.kernel.kernel, cupy().RawKernel):
            raise Unusable("a RawKernel with accessors runs only through result.wrap")
        return self.prepare(step, plan)

    def compiler(self, step: Step) -> Compiler:
        if step.name not in self._compilers:
            self._compilers[step.name] = Compiler(step.kernel, step.outline())
        return self._compilers[step.name]

    def reordering(self, step: Step) -> str:
        if any("fast" in option for option in step.kernel.build.options):
            return "fast math"
        return "atomics" if re.search(r"\batomic[A-Z]", step.kernel.code) else ""

    def free_bytes(self) -> int:
        return runtime.free_bytes()

    def wait(self) -> None:
        cupy().cuda.get_current_stream().synchronize()

    def _record(self, step: Step) -> GpuTrace:
        return record(step, self.compiler(step), lambda: self.arguments(step, {}), self.limit)

    def _plain(self) -> dict[str, str]:
        """Why each buffer that must stay as it is must. With no GPU, the saved trace tells."""
        places = [(step, place, name) for step in self.program.steps for place, name in step.arrays.items()]
        if self._saved and not self._timed:
            missing = {name: why for s, place, name in places if (why := s.kernel.missing_accessor(place))}
            return missing | self._saved.plain
        return {name: why for s, place, name in places if (why := self.compiler(s).uses.plain.get(place))}

    def _codes(self) -> dict[str, str]:
        return {
            s.name: digest([s.kernel.code.split(), [(n.grid, n.block) for n in s.kernel.launches]])
            for s in self.program.steps
        }

    def _builds(self) -> str:
        return digest(step.kernel.build for step in self.program.steps)

    def _identity(self) -> str:
        arrays = ", ".join(f"{n} {format_shape(b.shape)} {b.dtype}" for n, b in self.program.buffers.items())
        return f"{self.program.name} ({arrays}; code {digest(self._codes().values())[:8]})"


def _as_input(array: Any) -> Any:
    """Records stay on the host, where they can be compared."""
    return _checkable(array) if array.dtype.names else cupy().asarray(array, order="K")


def _checkable(value: Any) -> Any:
    if not is_on_device(value) or not value.dtype.names:
        return value
    return value.get() if isinstance(value, OnDevice) else downloaded(value)


def _fresh_copy(array: Any) -> Any:
    return uploaded(array) if array.dtype.names else array.copy(order="K")


def _on_device(inputs: dict[str, Any], names: Collection[str]) -> dict[str, Any]:
    return {name: uploaded(a) if a.dtype.names else a for name, a in inputs.items() if name in names}


def _each_array_once(values: dict[str, Any], convert: Callable[[np.ndarray], Any]) -> dict[str, Any]:
    """An array that is passed twice stays one array."""
    distinct = {id(value): value for value in values.values() if is_array(value)}
    converted = {key: convert(value) for key, value in distinct.items()}
    return {name: converted.get(id(value), value) for name, value in values.items()}
