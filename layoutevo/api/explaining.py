"""Why a plan helps: misses and coalescing, over all of an application's calls."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from layoutevo.fitness.estimate import Simulator
from layoutevo.fitness.gpu import GpuSimulator
from layoutevo.layout import Plan
from layoutevo.program import Program
from layoutevo.result.parts import Explanation, Misses


def explain(application: Program, simulators: Sequence[Simulator], plan: Plan) -> Explanation:
    plan = application.changes(plan)
    totals: dict[tuple[str, str], np.ndarray] = defaultdict(lambda: np.zeros(2))
    for step, simulator in zip(application.steps, simulators):
        for row in simulator.explain(plan):
            totals[row.array, row.level] += step.weight * np.array([row.conflict, row.capacity])
    misses = tuple(Misses(*key, *counts.round(1).tolist()) for key, counts in totals.items())
    gpus = [simulator for simulator in simulators if isinstance(simulator, GpuSimulator)]
    return Explanation(misses, tuple(row for gpu in gpus for row in gpu.coalescing(plan)))
