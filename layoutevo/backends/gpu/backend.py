"""What is the same for every kind of GPU kernel."""

from abc import abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import replace
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np

from layoutevo.backends.arguments import refuse_packed
from layoutevo.backends.gpu import runtime
from layoutevo.backends.gpu.calibrate import calibrate_gpu
from layoutevo.backends.gpu.code import Code
from layoutevo.backends.gpu.flat import Subscripts, with_axes
from layoutevo.backends.gpu.handover import Host
from layoutevo.backends.gpu.runner import GpuRunner
from layoutevo.backends.interface import TRACE_FILE, Backend, Handover, Runner, Terms
from layoutevo.backends.memory import COPIES_TO_TIME, COPIES_TO_TRACE, require_memory
from layoutevo.errors import InputError, brief
from layoutevo.layout import Layout, Plan, Shape
from layoutevo.layout.shapes import MAX_RANK
from layoutevo.layout.sharing import parse_for_cells
from layoutevo.machine import Machine, memory
from layoutevo.packed.gpu.plain import as_cupy
from layoutevo.packed.storage import is_packable
from layoutevo.program import Buffer, Call, Launch, Program, Step
from layoutevo.program.identity import View
from layoutevo.program.rewrite import Rewrites
from layoutevo.trace.model import saved_axes

_TILES = {"8×4 tiles": (3, 2), "4×8 tiles": (2, 3)}
_LAUNCH_WORDS = ("grid", "block", "args", "shared_mem")


def launch_and_arguments(name: str, call: Call) -> tuple[Launch, Any]:
    """From a call whose arguments are `(grid, block, args)` and perhaps `shared_mem`, in order or by name."""
    given = dict(zip(_LAUNCH_WORDS, call.args)) if isinstance(call.args, tuple | list) else {}
    is_twice = len(given) < len(call.args) or given.keys() & call.kwargs.keys()
    given |= call.kwargs
    if is_twice or not {*_LAUNCH_WORDS[:3]} <= given.keys() <= {*_LAUNCH_WORDS}:
        raise InputError(
            f"The arguments of {name} are (grid, block, args), as for RawKernel, and perhaps shared_mem."
        )
    if not isinstance(given["args"], tuple | list):
        raise InputError(f"Give grid, block and args as three tuples, not {brief(given['args'])} for args.")
    return Launch.of(name, given["grid"], given["block"], given.get("shared_mem", 0)), given["args"]


class GpuBackend(Backend):
    device, fresh_start = "gpu", 0
    array_library, array_module = "CuPy", "cp"
    digest_since = 1
    """The first format of traces that has the present digest of a kernel's code."""

    def __init__(self, rewrites: Rewrites = ()) -> None:
        self.rewrites = rewrites

    def rewritten(self, rewrites: Rewrites) -> "GpuBackend":
        return type(self)(rewrites)

    @abstractmethod
    def subscripts(self, step: Step, place: str) -> Subscripts:
        """Of a flat buffer."""

    @abstractmethod
    def code_of(self, step: Step, values: dict[str, Any]) -> Code:
        """For arguments that are like `values` in all but what their arrays hold."""

    @abstractmethod
    def digests(self, step: Step) -> tuple[str, str]:
        """Of a call's code and launches, and of how it is compiled, unless that is as usual."""

    @abstractmethod
    def handovers(self, host: Host, plan: Plan) -> Iterable[Handover]:
        """As `Runner.handovers`."""

    def call_from(self, kernel: Any, given: Any) -> Call:
        return Call(kernel, (), given) if isinstance(given, dict) else super().call_from(kernel, given)

    def checked(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """The arguments by place, with each array on the device as a CuPy array."""
        refuse_packed(values)
        arrays = {name: found[0] for name, found in self.arrays(values).items()}
        alike = {id(one): one if isinstance(one, np.ndarray) else as_cupy(one) for one in arrays.values()}
        arrays = {name: alike[id(one)] for name, one in arrays.items()}
        for name, a in arrays.items():
            if any(a is not b and _overlap(a, b) for b in arrays.values()):
                raise InputError(
                    f"{name} overlaps another argument. On a GPU, pass separate arrays or the same one."
                )
        return {**values, **arrays}

    def arrays(self, values: Mapping[str, Any]) -> dict[str, list[Any]]:
        return {
            name: [value]
            for name, value in values.items()
            if isinstance(value, np.ndarray) or hasattr(value, "__cuda_array_interface__")
        }

    def describe(self, array: Any) -> Buffer | None:
        has_layouts = 1 <= array.ndim <= MAX_RANK and array.size > 0 and is_packable(array.dtype)
        return Buffer.of(array) if has_layouts else None

    def open(self, program: Program, timed: bool, terms: Terms, saved_trace: Path | None) -> Runner:
        if saved_trace is not None:  # which is for the axes that its run found
            saved_trace = saved_trace / TRACE_FILE if saved_trace.is_dir() else saved_trace
            runner = GpuRunner(
                self, with_axes(program, saved_axes(saved_trace), None), terms, saved_trace, timed
            )
        elif (stated := terms.axes) is not None:
            runner = GpuRunner(self, with_axes(program, stated, self.subscripts), terms, None, timed)
            runner.with_axes = lambda more: self.open(
                program, timed, replace(terms, axes={**stated, **more}), None
            )
        else:
            runner = GpuRunner(self, program, terms, None, timed)
        if timed or saved_trace is None:
            require_memory(program, COPIES_TO_TIME if timed else COPIES_TO_TRACE, runtime.free_bytes(), "GPU")
            require_memory(program, 1, memory.free_bytes(), "main")
        return runner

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


def _overlap(a: Any, b: Any) -> bool:
    (low, high), (start, end) = View.of(a).bounds, View.of(b).bounds
    return bool(a.size and b.size) and start < high and low < end


def _tiled(shape: Shape, rows: int, columns: int) -> Layout:
    """A tile on the last two axes, as large as the shape allows."""
    morton = parse_for_cells("morton", shape)
    last = len(morton.order) - 1
    across, down = min(columns, morton.tile.count(last)), min(rows, morton.tile.count(last - 1))
    return replace(morton, tile=(last,) * across + (last - 1,) * down)
