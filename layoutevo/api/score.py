"""`score`: the simulated fitness of given layouts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from layoutevo.api.choices import check_model
from layoutevo.api.evolve import program_of
from layoutevo.api.scorer import combine, shares
from layoutevo.backends.registry import open_runner
from layoutevo.errors import InputError, brief
from layoutevo.files import PathLike
from layoutevo.fitness.estimate import FIDELITIES
from layoutevo.fitness.simulators import replay_exactly, simulators_for
from layoutevo.fitness.workers import Workers
from layoutevo.layout import Layout, Plan, Shape
from layoutevo.layout.shapes import ShapeLike
from layoutevo.layout.sharing import shared_plan
from layoutevo.machine import Machine
from layoutevo.program import Program
from layoutevo.program.model import Device
from layoutevo.run.machines import device_for, machine_for

_PATIENCE = 3600.0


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
    application = program_of(kernel, args, kwargs, shape, dtype, device_for(device, machine))
    return score_layouts(
        application, [layouts] if isinstance(layouts, str | Layout) else layouts, machine, model, exact
    )


def plans_for(application: Program, layouts: Sequence[str | Layout]) -> list[Plan]:
    shapes = {
        name: array.shape for name, array in application.buffers.items() if name not in application.aliases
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
    application: Program,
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
    target = open_runner(application, False, _PATIENCE, None if trace is None else Path(trace))
    simulators: Sequence[Any] = simulators_for(target, spec, model, _PATIENCE)
    if not any(simulator.accesses for simulator in simulators):
        raise InputError(
            f"{application.name} indexes no single elements, so there is nothing to replay. "
            "Use evolve to time it."
        )
    if exact:
        by_call = [
            replay_exactly(target, step, simulator, plans)
            for step, simulator in zip(target.program.steps, simulators)
        ]
        estimates = dict(enumerate(map(list, zip(*by_call))))
    else:
        with Workers(simulators) as workers:
            estimates = dict(workers.estimates(plans, FIDELITIES - 1))
    parts = shares(application, [simulator.accesses for simulator in simulators])
    scores = [combine(plan, FIDELITIES - 1, estimates[n], parts) for n, plan in enumerate(plans)]
    return [Score(str(text), score.fitness, score.error) for text, score in zip(layouts, scores)]
