"""The current GPU: its free memory, its geometry, and its clock."""

import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from layoutevo.cuda.library import cupy
from layoutevo.errors import KernelError
from layoutevo.machine import Machine, find_machine

_LARGEST_L1_BEYOND_SHARED = 28 << 10


def free_bytes() -> int:
    cp = cupy()
    return cp.cuda.Device().mem_info[0] + cp.get_default_memory_pool().free_bytes()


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


def detect_gpu() -> Machine:
    """The current device's geometry, with the H100's costs scaled to its number of multiprocessors."""
    cp = cupy()
    device, model = cp.cuda.runtime.getDeviceProperties(cp.cuda.Device().id), find_machine("h100")
    assert model.gpu is not None
    sizes = (device["sharedMemPerMultiprocessor"] + _LARGEST_L1_BEYOND_SHARED, device["l2CacheSize"])
    count = device["multiProcessorCount"]
    costs = {
        k: round(v * model.gpu.multiprocessors / count, 2)
        for k, v in vars(model.gpu).items()
        if isinstance(v, float)
    }
    return replace(
        model,
        name=device["name"].decode(),
        caches=tuple(replace(c, sets=size // (c.ways * c.line)) for c, size in zip(model.caches, sizes)),
        gpu=replace(
            model.gpu,
            multiprocessors=count,
            resident_warps=device["maxThreadsPerMultiProcessor"] // 32,
            **costs,
        ),
        calibrated=False,
    )
