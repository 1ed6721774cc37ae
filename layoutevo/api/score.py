"""`score`: the simulated fitness of given layouts."""

import math
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np

from layoutevo.api.choices import check_model
from layoutevo.api.evolve import application_of
from layoutevo.api.machines import device_for, machine_for
from layoutevo.api.scorer import combine, shares
from layoutevo.api.targets import CpuTarget, target_for
from layoutevo.backends.numba_cpu.recording import Consumer
from layoutevo.backends.numba_cpu.tracer import Tracer
from layoutevo.errors import InputError, brief
from layoutevo.files import PathLike
from layoutevo.fitness.cpu import CpuSimulator
from layoutevo.fitness.estimate import FIDELITIES, Estimate
from layoutevo.fitness.workers import Workers, cores
from layoutevo.layout import Layout, Plan, Shape
from layoutevo.layout.shapes import ShapeLike
from layoutevo.layout.sharing import shared_plan
from layoutevo.machine import Machine
from layoutevo.program import Application
from layoutevo.program.model import Device

_PATIENCE = 3600.0
_EXACT_AT_ONCE = 16


@dataclass(frozen=True)
class Score:
    """`error` is the fitness's relative sampling error at about 95%, and 0 for an exact replay."""

    layout: str
    fitness: float
    error: float


def score(
    kernel: Any,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    layouts: str | Layout | Sequence[str | Layout],
    machine: PathLike | Machine = "host",
    model: str = "default",
    exact: bool = False,
    shape: ShapeLike | None = None,
    dtype: str | None = None,
    device: Device | None = None,
) -> list[Score]:
    """The fitness of each layout, applied to all arrays. The other arguments are those of `evolve`."""
    application = application_of(kernel, args, kwargs, shape, dtype, device_for(device, machine))
    return score_layouts(
        application, [layouts] if isinstance(layouts, str | Layout) else layouts, machine, model, exact
    )


def plans_for(application: Application, layouts: Sequence[str | Layout]) -> list[Plan]:
    shapes = {
        name: array.shape for name, array in application.arrays.items() if name not in application.fixed
    }
    if not shapes:
        raise InputError(f"{application.name} has no array whose layout can change. Pass separate arrays.")
    return [
        _plan_by_name(str(one), shapes) if ":" in str(one) else shared_plan(one, shapes) for one in layouts
    ]


def _plan_by_name(text: str, shapes: Mapping[str, Shape]) -> Plan:
    """Read `A: C+16; B: F`."""
    plan = {}
    for part in text.split(";"):
        name, _, layout = (piece.strip() for piece in part.partition(":"))
        if name not in shapes:
            raise InputError(
                f"There is no array {brief(name)} to lay out. The arrays are: {', '.join(shapes)}."
            )
        plan[name] = Layout.parse(layout, shapes[name])
    return plan


def score_layouts(
    application: Application,
    layouts: Sequence[str | Layout],
    machine: PathLike | Machine,
    model: str,
    exact: bool,
    trace: PathLike | None = None,
) -> list[Score]:
    check_model(model, application)
    plans = [application.changes(plan) for plan in plans_for(application, layouts)]
    if exact and application.device == "gpu":
        raise InputError("A GPU trace is a sample of blocks, so it has no exact replay. Leave out --exact.")
    spec = machine_for(machine, application.device)
    target = target_for(application, False, _PATIENCE, trace)
    simulators: Sequence[Any] = target.simulators(spec, model, _PATIENCE)
    if not any(simulator.accesses for simulator in simulators):
        raise InputError(
            f"{application.name} indexes no single elements, so there is nothing to replay. "
            "Use evolve to time it."
        )
    if exact:
        assert isinstance(target, CpuTarget)
        by_call = [
            replay_exactly(tracer, simulator, plans) for tracer, simulator in zip(target.tracers, simulators)
        ]
        estimates = dict(enumerate(map(list, zip(*by_call))))
    else:
        with Workers(simulators) as workers:
            estimates = dict(workers.estimates(plans, FIDELITIES - 1))
    parts = shares(application, [simulator.accesses for simulator in simulators])
    scores = [combine(plan, FIDELITIES - 1, estimates[n], parts) for n, plan in enumerate(plans)]
    return [Score(str(text), score.fitness, score.error) for text, score in zip(layouts, scores)]


def replay_exactly(tracer: Tracer, simulator: CpuSimulator, plans: Sequence[Plan]) -> list[Estimate]:
    """Stream every access through caches for each plan. Memory does not depend on the run's length."""
    batches = math.ceil(len(plans) / _EXACT_AT_ONCE)
    if batches > 1:
        return [
            e
            for n in range(batches)
            for e in replay_exactly(tracer, simulator, plans[n * _EXACT_AT_ONCE :][:_EXACT_AT_ONCE])
        ]
    replays = [simulator.start(plan) for plan in plans]
    with ThreadPoolExecutor(cores()) as pool:
        jobs: list[Future[None]] = []

        def take(position: int, words: np.ndarray) -> None:
            """The kernel records the next chunk while this one is replayed."""
            chunk = words.copy()
            for job in jobs:
                job.result()
            jobs[:] = [pool.submit(replay.feed, chunk) for replay in replays]

        accesses = tracer.stream(Consumer(lambda position: position, take))
        for job in jobs:
            job.result()
    return [simulator.finish(plan, replay, accesses) for plan, replay in zip(plans, replays)]
