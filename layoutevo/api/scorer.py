"""The scoring function that the search sees: cached, spread over workers, and written down as it goes."""

import time
from collections.abc import Callable, Hashable, Iterable, Sequence

from layoutevo.fitness.estimate import Estimate
from layoutevo.fitness.workers import Workers
from layoutevo.layout import Plan
from layoutevo.program import Program, parse_plan
from layoutevo.result.parts import Ranked
from layoutevo.timing.bench import plan_key


def texts(plan: Plan) -> dict[str, str]:
    return {name: str(layout) for name, layout in plan.items()}


def shares(application: Program, accesses: Sequence[float]) -> list[float]:
    """Each call's share of the program's accesses, by its weight."""
    weighted = [step.weight * max(count, 1) for step, count in zip(application.steps, accesses)]
    return [part / sum(weighted) for part in weighted]


def combine(plan: Plan, fidelity: int, estimates: Sequence[Estimate], parts: Sequence[float]) -> Ranked:
    """Fitness is accesses for each unit of cost, over all calls."""
    cost = sum(share * estimate.cost for share, estimate in zip(parts, estimates))
    error = sum(share * estimate.cost * estimate.error for share, estimate in zip(parts, estimates)) / cost
    return Ranked(
        texts(plan),
        fidelity,
        float(1 / cost),
        float(error),
        tuple(float(estimate.cost) for estimate in estimates),
    )


class Scorer:
    """`saved` are the scores of an earlier attempt at this run. `scored` hears of each new one."""

    def __init__(
        self,
        application: Program,
        accesses: Sequence[float],
        workers: Workers,
        saved: Iterable[Ranked],
        scored: Callable[[Ranked], None],
    ) -> None:
        self._application, self._workers, self._scored = application, workers, scored
        self._shares = shares(application, accesses)
        self._saved = {
            self._key(parse_plan(score.layouts, application.buffers), score.fidelity): score
            for score in saved
        }
        self._scores: dict[tuple[Hashable, int], Ranked] = {}
        self._effort: dict[int, list[float]] = {}

    def __call__(self, plans: Sequence[Plan], fidelity: int) -> list[tuple[float, ...]]:
        return [
            tuple(s * c for s, c in zip(self._shares, score.costs)) for score in self.scores(plans, fidelity)
        ]

    def scores(self, plans: Sequence[Plan], fidelity: int) -> list[Ranked]:
        keys = [self._key(plan, fidelity) for plan in plans]
        self._scores |= {key: self._saved[key] for key in keys if key in self._saved}
        new = [*{key: plan for key, plan in zip(keys, plans) if key not in self._scores}.items()]
        start, changes = time.monotonic(), [self._application.changes(plan) for _, plan in new]
        for n, estimates in self._workers.estimates(changes, fidelity):
            score = self._scores[new[n][0]] = combine(new[n][1], fidelity, estimates, self._shares)
            self._scored(score)
        self._effort.setdefault(fidelity, []).extend(
            [(time.monotonic() - start) / max(len(new), 1)] * len(new)
        )
        return [self._scores[key] for key in keys]

    def seconds_each(self, fidelity: int) -> float | None:
        effort = self._effort.get(fidelity)
        return sum(effort) / len(effort) if effort else None

    @property
    def caught_up(self) -> bool:
        """Whether the search has gone past the scores that were saved."""
        return bool(self._scores.keys() - self._saved.keys())

    @property
    def evaluations(self) -> int:
        """The number of distinct plans scored, at any fidelity."""
        return len({key[0] for key in self._scores})

    def ranking(self) -> list[Ranked]:
        """Highest fidelity first, and best first within each."""
        return sorted(
            self._scores.values(), key=lambda s: (-s.fidelity, -s.fitness, sorted(s.layouts.items()))
        )

    def _key(self, plan: Plan, fidelity: int) -> tuple[Hashable, int]:
        return plan_key(self._application.changes(plan)), fidelity
