"""The simulated fitness of layouts that the user gives."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from layoutevo.backends.registry import open_runner
from layoutevo.candidate import Candidate
from layoutevo.errors import InputError, brief
from layoutevo.files import PathLike
from layoutevo.layout import Layout, Plan, Shape, notation
from layoutevo.layout.grouping import merged_with
from layoutevo.layout.groups import Group
from layoutevo.layout.sharing import shared_plan
from layoutevo.machine import Machine
from layoutevo.pipeline.budget import SCORE_PATIENCE
from layoutevo.pipeline.machines import machine_for
from layoutevo.pipeline.scorer import call_shares, scored
from layoutevo.pipeline.space import mergeable_with, tie_of
from layoutevo.program import Buffer, Program
from layoutevo.program.obstacle import Obstacle
from layoutevo.simulate.estimate import FIDELITIES
from layoutevo.simulate.simulators import check_model, replay_exactly, simulators_for
from layoutevo.simulate.workers import Workers


def plans_for(
    program: Program, layouts: Sequence[str | Layout], fixed: Mapping[str, Obstacle] | None = None
) -> list[Plan]:
    """Each of `layouts` is one layout for all arrays, or a text such as `A: C+16; B: F`."""
    fixed = fixed or {}
    shapes = {name: buffer.shape for name, buffer in program.buffers.items() if name not in fixed}
    if not shapes:
        raise InputError(
            f"{program.name} has no array whose layout can change. Pass separate arrays that are not empty."
        )
    plans = [
        _plan_by_name(str(one), shapes, fixed) if ":" in str(one) else _for_all(one, shapes, program.buffers)
        for one in layouts
    ]
    return [_with_whole_groups(plan, program, shapes) for plan in plans]


def _for_all(given: str | Layout, shapes: Mapping[str, Shape], buffers: Mapping[str, Buffer]) -> Plan:
    """A layout with groups is only for the arrays that it names, or whose fields it names."""
    named = {name for group in notation.groups_in(str(given)) for name in group.names}
    concerned = {
        name: shape
        for name, shape in shapes.items()
        if named & ({field.name for field in buffers[name].fields} or {name})
    }
    return shared_plan(given, concerned or shapes)


def _with_whole_groups(plan: Plan, program: Program, free: Collection[str]) -> Plan:
    """Check the names in groups, and give each merged array the layout that has its group."""
    merged: Plan = {}
    for name, layout in plan.items():
        buffer = program.buffers[name]
        partners = [other for other in mergeable_with(program, name) if other in free]
        known = [field.name for field in buffer.fields] or partners or [name]
        if unknown := [member for group in layout.groups for member in group.names if member not in known]:
            problem = "is no field of" if buffer.fields else "cannot be merged with"
            raise InputError(f"{brief(unknown[0])} {problem} {name}. Choose from: {', '.join(known)}.")
        if layout.groups and not buffer.fields:
            own = next((group for group in layout.groups if name in group.names), Group((name,)))
            whole = [other for other in known if set(tie_of(program, other)) & set(own.names)]
            shared = merged_with(layout, whole, own.block)
            for other in whole or [name]:
                theirs = replace(plan.get(other, layout), groups=layout.groups)
                if merged.setdefault(other, shared) != shared or theirs.key != layout.key:
                    raise InputError(f"{name} and {other} are merged, so give them the same layout.")
    return plan | merged


def _plan_by_name(text: str, shapes: Mapping[str, Shape], fixed: Mapping[str, Obstacle]) -> Plan:
    plan: Plan = {}
    for part in text.split(";"):
        name, _, layout = (piece.strip() for piece in part.rpartition(":"))
        if name in fixed:
            raise InputError(f"{name} must stay as it is: {fixed[name]}. Leave it out of the layout.")
        if name in plan:
            raise InputError(f"{brief(text)} has two layouts for {name}. Give it one.")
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
    runner = open_runner(program, False, SCORE_PATIENCE, None if trace is None else Path(trace), axes={})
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
