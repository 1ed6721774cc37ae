"""CuPy and the device, or a message that says what is missing."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

from layoutevo.errors import InputError, KernelError
from layoutevo.machine import Machine, find_machine

_LARGEST_L1_BEYOND_SHARED = 28 << 10


def cupy() -> Any:
    try:
        import cupy
    except ImportError:
        raise InputError(
            "A GPU run needs CuPy. Install layoutevo[cuda12] or layoutevo[cuda13], whichever matches "
            "your driver, or use --device cpu."
        ) from None
    try:
        cupy.cuda.runtime.getDeviceCount()
    except RuntimeError as error:
        raise InputError(
            f"CuPy finds no usable GPU ({error}). Check the driver with nvidia-smi, or use --device cpu."
        ) from None
    return cupy


def free_bytes() -> int:
    cp = cupy()
    return cp.cuda.Device().mem_info[0] + cp.get_default_memory_pool().free_bytes()


@lru_cache(maxsize=512)
def compile_module(source: str, kernels: Sequence[str], options: Sequence[str] = ()) -> Any:
    cp = cupy()
    module = cp.RawModule(code=source, options=tuple(options), name_expressions=kernels)
    try:
        module.compile()
    except cp.cuda.compiler.CompileException as error:
        lines = [line.strip() for line in str(error).splitlines() if "error" in line]
        raise KernelError(
            "The CUDA kernel does not compile for these arguments:\n" + "\n".join(lines[:8])
        ) from None
    return module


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
