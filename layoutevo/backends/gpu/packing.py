"""Packing a launch's arguments in the layouts of a result."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from layoutevo.backends.gpu.arguments import by_memory, packable, packed_copies
from layoutevo.backends.interface import Layouts
from layoutevo.layout import Plan
from layoutevo.packed.gpu.plain import as_cupy
from layoutevo.program import Buffer


def carried_layouts(layouts: Layouts, values: Mapping[str, Any]) -> Plan:
    """The layouts of the arguments that can be packed, at their extents."""
    chosen = {}
    for name in packable(by_memory(layouts)[0], values):
        array, layout = values[name], layouts[name]
        array = array if isinstance(array, np.ndarray) else as_cupy(array)
        chosen[name] = layout.carried(array.shape) if layout else Buffer.of(array).layout
    return chosen


def packed_arrays(layouts: Plan, values: Mapping[str, Any]) -> dict[str, Any]:
    """Copies in layouts that are at their extents. An array on the host is packed there."""
    on_host = {
        name: layouts[name].pack(values[name]) for name in layouts if isinstance(values[name], np.ndarray)
    }
    packed = packed_copies({name: one.scheme for name, one in layouts.items() if name not in on_host}, values)
    for name, array in packed.items():
        array.layout = layouts[name]
    return packed | on_host
