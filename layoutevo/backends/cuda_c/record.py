"""Recording a CUDA kernel's own requests, by warp, for a sample of its launches and blocks."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from layoutevo.backends.cuda_c.compiled import Compiler
from layoutevo.backends.cuda_c.runtime import elapsed
from layoutevo.backends.cuda_c.source import used_fields
from layoutevo.device.library import cupy
from layoutevo.errors import InputError, out_of_range
from layoutevo.program import Launch, Step
from layoutevo.trace.model import Blocks, GpuTrace
from layoutevo.trace.words import ARRAYS, FIELD_MARK

_REQUESTS = 1 << 15
_DEEPEST = 128
_LAUNCHES_OF_A_KERNEL = 3
_MOST_BLOCKS = 2048
_FAULTS = 5  # the first field of `le_recorder` that the kernel writes


def record(
    step: Step, compiler: Compiler, fresh_arguments: Callable[[], dict[str, Any]], limit: float
) -> GpuTrace:
    """Run once to count each warp's requests, and again to record as many as there is room for."""
    launches = step.kernel.launches
    standing_for = _sampled(launches)
    counted = _run(
        step,
        compiler,
        fresh_arguments(),
        limit,
        {n: (min(_blocks(launches[n]), _MOST_BLOCKS), 0) for n in standing_for},
    )
    sizes = {}
    for n, (_, requests) in counted.items():
        depth = min(int(requests.max()), _DEEPEST)
        if depth:
            room = _REQUESTS // len(counted) // (depth * requests.shape[1])
            sizes[n] = (min(max(room, 1), len(requests)), depth)
    samples = []
    for n, (words, _) in _run(step, compiler, fresh_arguments(), limit, sizes).items():
        if recorded := int((words >= 0).any(axis=3).sum()):
            requests = counted[n][1].sum(axis=1).mean() * standing_for[n]
            samples.append(Blocks(words, float(requests / recorded), _blocks(launches[n])))
    names = (FIELD_MARK.join(filter(None, (step.arrays[place], field))) for place, field in _traced(step))
    return GpuTrace(tuple(names), tuple(samples))


def _traced(step: Step) -> list[tuple[str, str]]:
    """Each place, with each field that the source names if it has records."""
    traced = []
    for place in step.arrays:
        array = step.outline()[place]
        fields = used_fields(step.kernel, place, array) or (array.dtype.names or ("",))[:1]
        traced += [(place, field) for field in fields]
    if len(traced) > ARRAYS:
        raise InputError(
            f"{step.name} uses {len(traced)} arrays and fields. The limit is {ARRAYS}: split it."
        )
    return traced


def _blocks(launch: Launch) -> int:
    return math.prod(launch.grid)


def _sampled(launches: tuple[Launch, ...]) -> dict[int, int]:
    """A few launches of each kernel, each with the number of blocks that it stands for."""
    chosen = {}
    for name in dict.fromkeys(launch.name for launch in launches):
        numbers = [n for n, launch in enumerate(launches) if launch.name == name]
        for part in np.array_split(numbers, min(len(numbers), _LAUNCHES_OF_A_KERNEL)):
            chosen[int(part[len(part) // 2])] = sum(_blocks(launches[n]) for n in part)
    return chosen


def _run(
    step: Step, compiler: Compiler, arguments: dict[str, Any], limit: float, sizes: dict[int, tuple[int, int]]
) -> dict[int, tuple[Any, Any]]:
    """The words and request counts of the middle blocks of some launches, given as (blocks, depth)."""
    cp = cupy()
    compiled = compiler.recording(arguments, _traced(step))
    compiled.take_state()
    state = cp.ndarray(_FAULTS + 4, np.int64, compiled.module.get_global("le_state"))
    state.fill(0)
    buffers = {}

    def work() -> None:
        for n, launch in enumerate(step.kernel.launches):
            if n in sizes:
                (blocks, depth), warps = sizes[n], -(-math.prod(launch.block) // 32)
                words, requests = (
                    cp.full((blocks, warps, depth, 32), -1, np.int64),
                    cp.zeros((blocks, warps), np.int32),
                )
                first = (_blocks(launch) - blocks) // 2
                state[:_FAULTS] = cp.array([words.data.ptr, requests.data.ptr, first, blocks, depth])
                buffers[n] = words, requests
            compiled.bound(launch, arguments, {})()
            if n in sizes:
                state[:_FAULTS] = 0

    elapsed(work, limit)
    faults, array, axis, index = state[_FAULTS:].tolist()
    if faults:
        name, _ = _traced(step)[array]
        raise out_of_range(step.name, name, arguments[name].shape, axis, index)
    return {n: (words.get(), requests.get()) for n, (words, requests) in buffers.items()}
