"""Random plans with their measured times: the data on which fitness models are judged."""

from typing import Any

from layoutevo.api.choices import build_space
from layoutevo.api.scorer import texts
from layoutevo.api.targets import Target
from layoutevo.layout import Plan
from layoutevo.machine import Machine
from layoutevo.measure.bench import plan_key
from layoutevo.result.parts import Settings
from layoutevo.search.dice import Dice
from layoutevo.search.operators import random_chromosome


def random_plans(
    target: Target, machine: Machine, count: int, seed: int, settings: Settings | None = None
) -> list[Plan]:
    """Distinct plans, drawn as the search draws its first strangers."""
    space, _ = build_space(target, machine, settings or Settings())
    plans: dict[Any, Plan] = {}
    dice = Dice(seed)
    while len(plans) < count:
        plan = target.application.changes(space.plan(random_chromosome(dice, space)))
        plans[plan_key(plan)] = plan
    return [*plans.values()]


def timed_plans(target: Target, machine: Machine, count: int, seed: int, rounds: int) -> list[dict[str, Any]]:
    plans = random_plans(target, machine, count, seed)
    target.bench.sample({})
    times = [[target.bench.sample(plan)[0] for plan in plans] for _ in range(rounds)]
    return [{"layouts": texts(plan), "seconds": [row[n] for row in times]} for n, plan in enumerate(plans)]
