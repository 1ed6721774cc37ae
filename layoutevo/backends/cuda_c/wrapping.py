"""Packing the arguments of a CUDA kernel, and calling it on plain arrays through their layouts."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from functools import cached_property
from typing import Any

import numpy as np

from layoutevo.backends.cuda_c.kernel import Launcher, by_name, launch_of
from layoutevo.backends.cuda_c.state import runs_alone
from layoutevo.device.library import cupy
from layoutevo.device.methods import OnDevice
from layoutevo.device.packing import is_on_device, pack_together
from layoutevo.errors import InputError
from layoutevo.layout import Layout, Plan
from layoutevo.program import Buffer
from layoutevo.program.identity import View
from layoutevo.runtime.standin import StandIn
from layoutevo.runtime.strides import overlaps_itself

Layouts = Mapping[str, Layout | None]
"""For each tuned parameter, its layout at the tuned shape, or None if it is to stay as given."""


def carried_layouts(layouts: Layouts, values: Mapping[str, Any]) -> Plan:
    """The layouts of the arguments that can be packed, at their extents.

    An array that is packed already keeps its layout. One that shares memory with another argument, or among
    its own elements, stays as it is: a copy would change the answer.
    """
    arrays = {name: array for name, value in values.items() if (array := _plain_memory(value)) is not None}
    spans = {name: View.of(array).bounds for name, array in arrays.items() if array.size}
    chosen = {}
    for name, layout in layouts.items():
        if name not in arrays:
            raise InputError(f"The argument {name} is {type(values[name]).__name__}. Pass a CuPy array.")
        array = arrays[name]
        if isinstance(values[name], StandIn) or not array.size:
            continue
        low, high = spans[name]
        shared = any(start < high and low < end for other, (start, end) in spans.items() if other != name)
        if not shared and not overlaps_itself(array.shape, array.strides, array.itemsize):
            chosen[name] = layout.carried(array.shape) if layout else Buffer.of(array).layout
    return chosen


def packed_arrays(layouts: Plan, values: Mapping[str, Any]) -> dict[str, Any]:
    """Copies in layouts that are at their extents. Merged arrays take their seats in the arguments' order."""
    packed, merged = {}, defaultdict(list)
    for name, value in values.items():
        if name not in layouts:
            continue
        if layouts[name].groups and is_on_device(value) and not value.dtype.names:
            merged[layouts[name].scheme].append(name)
        else:
            packed[name] = layouts[name].pack(value)
    for scheme, names in merged.items():
        for name, array in zip(names, pack_together(scheme, [values[name] for name in names])):
            packed[name], array.layout = array, layouts[name]
    return packed


def _plain_memory(value: Any) -> Any:
    """The NumPy or CuPy array in which a value lies, or None if it is no array."""
    if isinstance(value, StandIn):
        return value.storage  # type: ignore[attr-defined]
    if is_on_device(value):
        return cupy().asarray(value)
    return value if isinstance(value, np.ndarray) else None


class Wrapped:
    """Called like its kernel. It packs the arrays, launches, and writes back those that may change."""

    def __init__(self, kernel: Any, layouts: Layouts) -> None:
        self.kernel, self._layouts = kernel, {name: layout for name, layout in layouts.items() if layout}
        self.launcher = Launcher(kernel, {name: layout.shape for name, layout in self._layouts.items()})

    def __call__(
        self,
        grid: Sequence[int],
        block: Sequence[int],
        args: Sequence[Any],
        shared_mem: int = 0,
        stream: Any = None,
    ) -> None:
        launch = launch_of(self.kernel, grid, block, args, shared_mem)
        values = by_name(self.kernel.name, self.launcher.parameters, args)
        with stream or nullcontext():
            if self._runs_alone and not any(isinstance(value, OnDevice) for value in args):
                self.kernel(grid, block, tuple(args), shared_mem=shared_mem)
                return
            uses = self.launcher.compiler(values).uses
            layouts = {name: layout for name, layout in self._layouts.items() if name in uses.objects}
            carried = carried_layouts(layouts, values).items()
            needed = {name: layout for name, layout in carried if not _has_layout(values[name], layout)}
            packed = packed_arrays(needed, values)
            self.launcher.run(launch, values | packed)
            for name in packed.keys() & uses.written:
                packed[name].unpack_into(values[name])

    @cached_property
    def _runs_alone(self) -> bool:
        """Such a kernel has no accessors, and so no tuned array."""
        return runs_alone(self.kernel)


def _has_layout(array: Any, layout: Layout) -> bool:
    strides = None if layout.scheme.tile else layout.strides
    return strides is not None and array.strides == tuple(step * array.itemsize for step in strides)
