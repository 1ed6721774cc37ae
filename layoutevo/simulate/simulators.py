"""From a program's traces to a simulator for each call."""

from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from layoutevo.backends.interface import Runner
from layoutevo.errors import InputError, brief
from layoutevo.layout import Plan
from layoutevo.machine import Machine
from layoutevo.program import Buffer, Device, Step
from layoutevo.simulate.cpu.paper import PaperSimulator
from layoutevo.simulate.cpu.simulator import CpuSimulator, DefaultSimulator, cache_elements
from layoutevo.simulate.estimate import Estimate
from layoutevo.simulate.gpu.simulator import GpuSimulator
from layoutevo.simulate.numpy import NumpySimulator
from layoutevo.simulate.workers import cores
from layoutevo.trace.model import CpuTrace, GpuTrace
from layoutevo.trace.operations import NumpyTrace

MODELS: dict[str, type[CpuSimulator]] = {"default": DefaultSimulator, "paper": PaperSimulator}
_EXACT_AT_ONCE = 16  # plans that share one call of the kernel; each has caches of its own


def check_model(model: str, device: Device) -> None:
    if model not in MODELS:
        raise InputError(f"Unknown model {brief(model)}. Use {' or '.join(MODELS)}.")
    if model != "default" and device == "gpu":
        raise InputError(f"The model {brief(model)} is for CPUs. Leave out --model on a GPU.")


def simulators_for(
    runner: Runner, machine: Machine, model: str, seconds: float, folder: Path | None = None
) -> list[Any]:
    """Trace every call, within about `seconds` in all."""
    program = runner.analysis.program
    traces = runner.traces(partial(cache_elements, machine), seconds, folder)
    return [_simulator(trace, step.buffers, machine, model) for step, trace in zip(program.steps, traces)]


def _simulator(
    trace: CpuTrace | GpuTrace, buffers: Mapping[str, Buffer], machine: Machine, model: str
) -> CpuSimulator | GpuSimulator | NumpySimulator:
    if isinstance(trace, NumpyTrace):
        return NumpySimulator(trace, buffers, machine)
    if isinstance(trace, GpuTrace):
        return GpuSimulator(trace, buffers, machine)
    return MODELS[model](trace, buffers, machine)


def replay_exactly(
    runner: Runner, step: Step, simulator: CpuSimulator, plans: Sequence[Plan]
) -> list[Estimate]:
    """Stream every access through caches for each plan. Memory does not depend on their number."""
    batches = [plans[start : start + _EXACT_AT_ONCE] for start in range(0, len(plans), _EXACT_AT_ONCE)]
    return [estimate for batch in batches for estimate in _replay_together(runner, step, simulator, batch)]


def _replay_together(
    runner: Runner, step: Step, simulator: CpuSimulator, plans: Sequence[Plan]
) -> list[Estimate]:
    replays = [simulator.start(plan) for plan in plans]
    with ThreadPoolExecutor(cores()) as pool:
        jobs: list[Future[None]] = []

        def take(words: np.ndarray) -> None:
            """The kernel records the next chunk while this one is replayed."""
            chunk = words.copy()
            for job in jobs:
                job.result()
            jobs[:] = [pool.submit(replay.feed, chunk) for replay in replays]

        accesses = runner.stream(step, take)
        for job in jobs:
            job.result()
    return [simulator.finish(plan, replay, accesses) for plan, replay in zip(plans, replays)]
