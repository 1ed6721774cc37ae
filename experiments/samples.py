"""Random plans with their measured times: the data on which fitness models are judged."""

import time
from typing import Any

import numpy as np
from scipy.stats import trim_mean

from layoutevo.backends.interface import Runner
from layoutevo.candidate import plan_key
from layoutevo.layout import Plan
from layoutevo.machine import Machine
from layoutevo.result.settings import Settings
from layoutevo.run.habits import Habits
from layoutevo.run.space import build_space
from layoutevo.search.operators import random_chromosome
from layoutevo.search.randomness import Randomness
from layoutevo.timing.bench import Bench

_NEIGHBOURS = (1, 0.7, 0.4, 0.3, 0.2)  # what the nearest timings say about the disturbance of one
_LEAST_ROUNDS, _ENOUGH_SECONDS = 6, 120


def random_plans(
    target: Runner, machine: Machine, count: int, seed: int, settings: Settings | None = None
) -> list[Plan]:
    """Distinct plans, drawn as the search draws its first strangers. Only index bits and padding vary."""
    space = build_space(target.analysis, machine, settings or Settings(), Habits())
    plans: dict[Any, Plan] = {}
    rng = Randomness(seed)
    while len(plans) < count:
        plan = target.program.changes(space.plan(random_chromosome(rng, space)))
        plans[plan_key(plan)] = plan
    return [*plans.values()]


def steady(seconds: np.ndarray, turns: np.ndarray) -> np.ndarray:
    """Each row's typical time, once the disturbance that its neighbours in time show is taken out."""
    logs, places = np.log(seconds), turns.ravel().argsort().argsort().reshape(turns.shape)
    neighbours = np.array([*_NEIGHBOURS[::-1], 0, *_NEIGHBOURS])
    typical, excess = np.median(logs, axis=1), np.empty(logs.size)
    for _ in range(4):
        excess[places] = logs - typical[:, None]
        shared, count = (np.convolve(values, neighbours, "same") for values in (excess, np.ones(logs.size)))
        typical = trim_mean(logs - (shared / count)[places], 0.3, axis=1)
    return np.exp(typical)


def timed_plans(target: Runner, machine: Machine, count: int, seed: int, rounds: int) -> list[dict[str, Any]]:
    """Each round takes the plans in a new order; slow kernels get fewer. `turns` orders all timings."""
    plans, rng = random_plans(target, machine, count, seed), np.random.default_rng(seed)
    rows: list[dict[str, Any]] = [
        {"layouts": {name: str(layout) for name, layout in plan.items()}, "seconds": [], "turns": []}
        for plan in plans
    ]
    bench = Bench(target)
    bench.sample({})
    end = time.monotonic() + _ENOUGH_SECONDS
    for number in range(rounds):
        if number >= _LEAST_ROUNDS and time.monotonic() > end:
            break
        for turn, n in enumerate(rng.permutation(count), number * count):
            rows[n]["seconds"].append(bench.sample(plans[n])[0])
            rows[n]["turns"].append(turn)
    return rows
