"""What a GPU's counts cost in time. Its units work side by side, so the busiest sets the pace."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from layoutevo.machine import Machine
from layoutevo.simulate import replay

# From `experiments.gpu fit`. Those of a delay are in nanoseconds, and the others multiply a machine's costs.
WEIGHTS = {
    "instruction": 0.58,
    "index instruction": 1.2,
    "pass": 0.79,
    "line": 0.29,
    "sent sector": 2.0,
    "loaded line": 2.1,
    "stored line": 3.0,
    "L2 sector": 0.85,
    "page": 0.95,
    "rewritten page": 3.7,
    "memory sector": 3.1,
    "L1 delay": 7.7,
    "L2 delay": 42.0,
    "memory delay": 360.0,
    "instruction delay": 1.8,
    "sector delay": 0.63,
    "line delay": 0.5,
}
UNITS = ("cores", "L1", "stores", "L2", "memory", "latency")
_OVERLAP = 3.0  # the units' times add up as a norm of this order
_PICOSECOND = 1e-3


class Load(NamedTuple):
    """One sample's `counts`, with the index `instructions` and the `shared` passes that go with them.

    Its launch keeps so many `processors` busy, with so many `warps` in all.
    """

    counts: Any
    instructions: Any
    shared: Any
    processors: Any
    warps: Any


def unit_times(load: Load, machine: Machine, weights: Mapping[str, float] = WEIGHTS) -> np.ndarray:
    """In nanoseconds, along a first axis of `UNITS`. The columns of the counts are their last axis."""
    gpu, w, count = machine.gpu, weights, np.moveaxis(load.counts, -1, 0)
    assert gpu
    idle, passes = gpu.multiprocessors / load.processors, count[replay.PASSES] + load.shared
    sectors = count[replay.L2_SECTORS] + count[replay.STORED_SECTORS]
    lines = w["loaded line"] * count[replay.L2_LINES] + w["stored line"] * count[replay.STORED_LINES]
    pages = w["page"] * count[replay.MEMORY_PAGES] + w["rewritten page"] * count[replay.REWRITTEN_PAGES]
    throughputs = (
        idle
        * gpu.instruction
        * (w["instruction"] * count[replay.WORK] + w["index instruction"] * load.instructions),
        idle * gpu.l1_pass * (w["pass"] * passes + w["line"] * count[replay.LINES]),
        idle * gpu.l1_pass * w["sent sector"] * count[replay.STORED_SECTORS],
        gpu.l2_span * lines + gpu.l2_sector * w["L2 sector"] * sectors,
        gpu.memory_page * pages + gpu.memory_sector * w["memory sector"] * count[replay.MEMORY_SECTORS],
    )
    # A warp's delays follow each other, and only other warps can fill them.
    delays = (
        w["L1 delay"] * count[replay.L1_WAITS]
        + w["L2 delay"] * count[replay.L2_WAITS]
        + w["memory delay"] * count[replay.MEMORY_WAITS]
        + w["instruction delay"] * (count[replay.WORK] + load.instructions)
        + w["sector delay"] * (sectors + passes)
        + w["line delay"] * count[replay.LINES]
    )
    return np.array([*(one * _PICOSECOND for one in throughputs), delays / load.warps])


def nanoseconds(load: Load, machine: Machine, weights: Mapping[str, float] = WEIGHTS) -> Any:
    return np.linalg.norm(unit_times(load, machine, weights), _OVERLAP, axis=0)
