"""Measuring a GPU's costs with short microbenchmarks."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from layoutevo.backends.gpu.runtime import elapsed, free_bytes
from layoutevo.cuda.library import compile_module, cupy
from layoutevo.machine import Machine

PROBES = Path(__file__).with_name("probe.cu").read_text()
_STEPS, _LINE = 256, 128


def calibrate_gpu(machine: Machine) -> Machine:
    assert machine.gpu is not None
    cp, module = cupy(), compile_module(PROBES, ("gather", "compute"))
    blocks = 32 * machine.gpu.multiprocessors
    data, out = cp.zeros(min(2 << 30, free_bytes() // 4) // 4, np.float32), cp.zeros(blocks * 256, np.float32)

    def picoseconds(kernel: str, *args: Any) -> float:
        """For one step of one warp."""
        function, values = module.get_function(kernel), (*args, np.int32(_STEPS))
        return (
            min(elapsed(lambda: function((blocks,), (256,), values)) for _ in range(5))
            * 1e12
            / (blocks * 8 * _STEPS)
        )

    def gather(size: int, sectors: int, past_l1: bool) -> float:
        return picoseconds(
            "gather", data, out, np.uint32(size // _LINE), np.int32(sectors), np.int32(past_l1)
        )

    def line_and_sector(size: int) -> tuple[float, float]:
        """32 sectors lie in 32 far-apart lines or in 8: two equations for the two costs."""
        apart, together = gather(size, 1, True), gather(size, 4, True)
        line = min(max(apart - together, 0) / 24, together / 8)
        return round(line, 2), round((together - 8 * line) / 32, 2)

    l2_span, l2_sector = line_and_sector(machine.caches[1].size // 8)
    memory_page, memory_sector = line_and_sector(data.nbytes)
    gpu = replace(
        machine.gpu,
        instruction=round(picoseconds("compute", out, np.uint32(3)) / 4, 2),
        l1_pass=round(gather(16 << 10, 1, False) / 32, 2),
        l2_span=l2_span,
        l2_sector=l2_sector,
        memory_page=memory_page,
        memory_sector=memory_sector,
    )
    return replace(machine, gpu=gpu, calibrated=True)
