"""What differs between tuning for a CPU and for a GPU: how to trace, simulate and time."""

from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

import psutil

from layoutevo.api.provenance import digest, essence
from layoutevo.arrays.dispatch import Twins
from layoutevo.backends.cuda_c import runtime
from layoutevo.backends.cuda_c.bench import GpuBench
from layoutevo.backends.cuda_c.record import record
from layoutevo.backends.numba_cpu.bench import CpuBench
from layoutevo.backends.numba_cpu.tracer import Tracer
from layoutevo.errors import InputError
from layoutevo.files import PathLike
from layoutevo.fitness.cpu import CpuSimulator, cache_elements
from layoutevo.fitness.gpu import GpuSimulator
from layoutevo.layout import format_shape
from layoutevo.machine import Machine
from layoutevo.program import Application, Step
from layoutevo.result.folder import TRACE_FILE
from layoutevo.trace.model import GpuTrace, load_gpu_traces, save_gpu_traces

# The inputs, the reference's outputs, a candidate's copy, and its outputs unpacked for the check.
_COPIES_TO_TIME, _COPIES_TO_TRACE = 4.5, 2.0


def _require_memory(application: Application, copies: float, free: int, where: str) -> None:
    needed = copies * sum(array.nbytes for array in application.arrays.values())
    if needed > free:
        raise InputError(
            f"This run needs about {needed / 2**30:.1f} GiB of {where} memory, "
            f"and {free / 2**30:.1f} GiB is free. "
            "Use a smaller shape."
        )


class CpuTarget:
    """`limit` is how long one call of a kernel may take, in seconds."""

    def __init__(self, application: Application, timed: bool, limit: float) -> None:
        hollow = all(step.value_independent for step in application.steps)
        copies = _COPIES_TO_TIME if timed else 0 if hollow else _COPIES_TO_TRACE
        _require_memory(application, copies, psutil.virtual_memory().available, "main")
        self.application = application
        self._twins = {step.name: Twins(step.kernel, nogil=True) for step in application.steps}
        self.bench = CpuBench(application, self._twins, limit)

    @cached_property
    def tracers(self) -> list[Tracer]:
        return [Tracer(step, self._twins[step.name]) for step in self.application.steps]

    def kernel_digests(self) -> dict[str, str]:
        return {name: digest(map(essence, twins.functions)) for name, twins in self._twins.items()}

    def simulators(
        self, machine: Machine, model: str, seconds: float, folder: Path | None = None
    ) -> list[CpuSimulator]:
        arrays, simulators = self.application.arrays, []
        for tracer in self.tracers:
            trace = tracer.record(
                *cache_elements(machine, [arrays[name] for name in tracer.arrays]),
                seconds / len(self.tracers),
            )
            simulators.append(CpuSimulator(trace, arrays, machine, model))
        return simulators

    def strided(self) -> dict[str, str]:
        """The arrays that a kernel needs as an `ndarray`, with the line that says so."""
        return {
            step.arrays[name]: place
            for step, tracer in self._traced()
            for name, place in tracer.strided.items()
        }

    def ties(self) -> list[set[str]]:
        return [
            {step.arrays[name] for name in group}
            for step, tracer in self._traced()
            for group in tracer.groups
        ]

    def notes(self) -> list[str]:
        return [
            f"An array is allocated inside the kernel at {place}, where its layout cannot change. "
            "If it is hot, allocate it outside and pass it in."
            for tracer in self.tracers
            for place in tracer.allocations
        ]

    def _traced(self) -> Iterator[tuple[Step, Tracer]]:
        return zip(self.application.steps, self.tracers)


class GpuTarget:
    """With `trace`, the folder of an earlier run, no GPU is needed unless layouts are timed."""

    def __init__(
        self, application: Application, timed: bool, limit: float, trace: PathLike | None = None
    ) -> None:
        self.application, self._limit = application, limit
        self._saved: list[GpuTrace] | None = None
        if trace is not None:
            path = Path(trace)
            self._saved = load_gpu_traces(path / TRACE_FILE if path.is_dir() else path, self._identity())
        if timed or trace is None:
            _require_memory(
                application, _COPIES_TO_TIME if timed else _COPIES_TO_TRACE, runtime.free_bytes(), "GPU"
            )
            _require_memory(application, 1, psutil.virtual_memory().available, "main")

    @cached_property
    def bench(self) -> GpuBench:
        return GpuBench(self.application, self._limit)

    def kernel_digests(self) -> dict[str, str]:
        return {
            s.name: digest([s.kernel.code.split(), [(n.grid, n.block) for n in s.kernel.launches]])
            for s in self.application.steps
        }

    def simulators(
        self, machine: Machine, model: str, seconds: float, folder: Path | None = None
    ) -> list[GpuSimulator]:
        traces = self._saved or [record(self.bench, step) for step in self.application.steps]
        if folder:
            save_gpu_traces(folder / TRACE_FILE, traces, self._identity())
        return [GpuSimulator(trace, self.application.arrays, machine) for trace in traces]

    def strided(self) -> dict[str, str]:
        return {}

    def ties(self) -> list[set[str]]:
        return []

    def notes(self) -> list[str]:
        return []

    def _identity(self) -> str:
        arrays = ", ".join(
            f"{name} {format_shape(a.shape)} {a.dtype}" for name, a in self.application.arrays.items()
        )
        return f"{self.application.name} ({arrays}; code {digest(self.kernel_digests().values())[:8]})"


Target = CpuTarget | GpuTarget


def target_for(application: Application, timed: bool, limit: float, trace: PathLike | None = None) -> Target:
    if application.device == "gpu":
        return GpuTarget(application, timed, limit, trace)
    if trace is not None:
        raise InputError("--trace repeats a GPU search. A CPU kernel is traced anew, so leave it out.")
    return CpuTarget(application, timed, limit)
