"""The simulated fitness of layouts that the user gives."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from layoutevo.backends.registry import open_runner
from layoutevo.candidate import Candidate
from layoutevo.errors import InputError, brief
from layoutevo.files import PathLike
from layoutevo.fitness.estimate import FIDELITIES
from layoutevo.fitness.simulators import check_model, replay_exactly, simulators_for
from layoutevo.fitness.workers import Workers
from layoutevo.layout import Layout, Plan, Shape
from layoutevo.layout.sharing import shared_plan
from layoutevo.machine import Machine
from layoutevo.program import Program
from layoutevo.run.budget import SCORE_PATIENCE
from layoutevo.run.machines import machine_for
from layoutevo.run.scorer import call_shares, scored


def plans_for(program: Program, layouts: Sequence[str | Layout], fixed: Collection[str] = ()) -> list[Plan]:
    """Each of `layouts` is one layout for all arrays, or a text such as `A: C+16; B: F`."""
    shapes = {name: buffer.shape for name, buffer in program.buffers.items() if name not in fixed}
    if not shapes:
        raise InputError(f"{program.name} has no array whose layout can change. Pass separate arrays.")
    return [
        _plan_by_name(str(one), shapes) if ":" in str(one) else shared_plan(one, shapes) for one in layouts
    ]


def _plan_by_name(text: str, shapes: Mapping[str, Shape]) -> Plan:
    plan = {}
    for part in text.split(";"):
        name, _, layout = (piece.strip() for piece in part.rpartition(":"))
        if name not in shapes:
            raise InputError(
                f"There is no array {brief(name)} to lay out. The arrays are: {', '.join(shapes)}."
            )
        plan[name] = Layout.parse(layout, shapes[name])
    return plan


def score_layouts(
    program: Program,
    layouts: Sequence[str | Layout],
    machine: PathLike | Machine,
    model: str,
    exact: bool,
    trace: PathLike | None = None,
) -> list[Candidate]:
    check_model(model, program.device)
    spec = machine_for(machine, program.device)
    if exact and spec.gpu:
        raise InputError("A GPU trace is a sample of blocks, so it has no exact replay. Leave out --exact.")
    runner = open_runner(program, False, SCORE_PATIENCE, None if trace is None else Path(trace))
    program, fidelity = runner.analysis.program, FIDELITIES - 1
    plans = [program.changes(plan) for plan in plans_for(program, layouts, runner.analysis.fixed)]
    simulators = simulators_for(runner, spec, model, SCORE_PATIENCE)
    if not any(simulator.accesses for simulator in simulators):
        raise InputError(
            f"{program.name} makes no access that can be traced, so there is nothing to replay. "
            "Use evolve to time it."
        )
    if exact:
        by_call = [replay_exactly(runner, step, one, plans) for step, one in zip(program.steps, simulators)]
        estimates = dict(enumerate(map(list, zip(*by_call))))
    else:
        with Workers(simulators) as workers:
            estimates = dict(workers.estimates(plans, fidelity))
    shares = call_shares(program, simulators)
    return [scored(plan, fidelity, estimates[n], shares) for n, plan in enumerate(plans)]
