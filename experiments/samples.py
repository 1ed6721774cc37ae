"""Random plans with their measured times: the data on which fitness models are judged."""

import time
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from layoutevo.backends.interface import Runner
from layoutevo.candidate import plan_key
from layoutevo.layout import Plan
from layoutevo.machine import Machine
from layoutevo.measure.bench import Bench
from layoutevo.measure.drift import paces
from layoutevo.pipeline.access_patterns import habits_of
from layoutevo.pipeline.space import build_space
from layoutevo.program import Program
from layoutevo.result.settings import Settings
from layoutevo.search import form_operators
from layoutevo.search.operators import random_chromosome
from layoutevo.search.randomness import Randomness
from layoutevo.search.space import Space, padded
from layoutevo.simulate.cpu.simulator import cache_elements

_LEAST_ROUNDS, _ENOUGH_SECONDS = 6, 12
_STRIDED, _TWISTED = 0.25, 0.15  # the shares of plans with no tiles, and of those with a skew or a swizzle


def random_plans(space: Space, program: Program, count: int, seed: int) -> list[Plan]:
    """Distinct plans of the whole family: orders of axes and of bits, padding, groups and twists."""
    plans: dict[Any, Plan] = {}
    rng = Randomness(seed)
    for _ in range(100 * count):
        layouts, kind = [*random_chromosome(rng, space)], rng.random()
        for n, (slot, layout) in enumerate(zip(space.slots, layouts)):
            if kind < _STRIDED:
                layout = replace(layout, tile=())
                layouts[n] = padded(layout, slot.line) if any(layout.pad) else layout
            elif kind < _STRIDED + _TWISTED and slot.forms.twists:
                layouts[n] = form_operators.MUTATIONS["twist"](rng, slot, layout)
        plan = program.changes(space.plan(space.chromosome(layouts)))
        plans[plan_key(plan)] = plan
        if len(plans) == count:
            break
    return [*plans.values()]


def steady(seconds: np.ndarray, turns: np.ndarray) -> np.ndarray:
    """Each row's typical time, once the disturbance that its neighbours in time show is taken out."""
    order = turns.ravel().argsort()
    return paces(order // seconds.shape[1], seconds.ravel()[order])


def timed_plans(target: Runner, machine: Machine, count: int, seed: int, rounds: int) -> list[dict[str, Any]]:
    """Each round takes the plans in a new order; slow kernels get fewer. `turns` orders all timings."""
    traces = target.traces(partial(cache_elements, machine), 600)
    space = build_space(target.analysis, machine, Settings(), habits_of(target.program, traces))
    plans, rng = random_plans(space, target.program, count, seed), np.random.default_rng(seed)
    rows: list[dict[str, Any]] = [
        {"layouts": {name: str(layout) for name, layout in plan.items()}, "seconds": [], "turns": []}
        for plan in plans
    ]
    bench = Bench(target)
    bench.sample({})
    end = time.monotonic() + _ENOUGH_SECONDS - target.compiling
    for number in range(rounds):
        if number >= _LEAST_ROUNDS and time.monotonic() - target.compiling > end:
            break
        for turn, n in enumerate(rng.permutation(len(plans)), number * len(plans)):
            rows[n]["seconds"].append(bench.sample(plans[n])[0])
            rows[n]["turns"].append(turn)
    return rows
