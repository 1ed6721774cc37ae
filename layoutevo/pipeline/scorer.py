"""The scoring function that the search sees: cached, spread over workers, and written down as it goes."""

import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence

from layoutevo.candidate import EVOLVED, Candidate, plan_key
from layoutevo.layout import Plan
from layoutevo.program import Program
from layoutevo.simulate.estimate import Estimate, Simulator
from layoutevo.simulate.workers import Workers


def call_shares(program: Program, simulators: Sequence[Simulator]) -> list[float]:
    """Each call's share of the program's accesses, by its weight."""
    weighted = [step.weight * max(one.accesses, 1) for step, one in zip(program.steps, simulators)]
    return [part / sum(weighted) for part in weighted]


def buffer_shares(program: Program, simulators: Sequence[Simulator]) -> dict[str, float]:
    """Each buffer's share of the program's accesses."""
    totals: dict[str, float] = defaultdict(float)
    for of_call, simulator in zip(call_shares(program, simulators), simulators):
        for name, share in simulator.shares().items():
            totals[name] += of_call * share
    return dict(totals)


def scored(plan: Plan, fidelity: int, estimates: Sequence[Estimate], shares: Sequence[float]) -> Candidate:
    """Fitness is accesses for each unit of cost, over all calls."""
    cost = sum(share * one.cost for share, one in zip(shares, estimates))
    error = sum(share * one.cost * one.error for share, one in zip(shares, estimates)) / cost
    costs = tuple(float(one.cost) for one in estimates)
    parts: dict[str, float] = defaultdict(float)
    for share, one in zip(shares, estimates):
        for name, part in one.parts.items():
            parts[name] += share * part
    return Candidate(
        EVOLVED,
        plan,
        fitness=float(1 / cost),
        fitness_error=float(error),
        fidelity=fidelity,
        costs=costs,
        parts=dict(parts),
    )


class Scorer:
    """`saved` are the scores of an earlier attempt at this run. `heard` is told of each new one."""

    def __init__(
        self,
        program: Program,
        shares: Sequence[float],
        workers: Workers,
        saved: Iterable[Candidate] = (),
        heard: Callable[[Candidate], None] = lambda candidate: None,
    ) -> None:
        self._program, self._shares, self._workers, self._heard = program, shares, workers, heard
        self._saved = {(plan_key(program.changes(one.plan)), one.fidelity): one for one in saved}
        self._scores: dict[tuple[Hashable, int | None], Candidate] = {}
        self._effort: dict[int, list[float]] = defaultdict(list)

    def __call__(self, plans: Sequence[Plan], fidelity: int) -> list[Candidate]:
        changes = [*map(self._program.changes, plans)]
        keys = [(plan_key(change), fidelity) for change in changes]
        self._scores |= {key: self._saved[key] for key in keys if key in self._saved}
        new = [*{key: n for n, key in enumerate(keys) if key not in self._scores}.values()]
        start = time.monotonic()
        for n, estimates in self._workers.estimates([changes[n] for n in new], fidelity):
            self._scores[keys[new[n]]] = score = scored(plans[new[n]], fidelity, estimates, self._shares)
            self._heard(score)
        self._effort[fidelity] += [(time.monotonic() - start) / max(len(new), 1)] * len(new)
        return [self._scores[key] for key in keys]

    def seconds_each(self, fidelity: int) -> float | None:
        effort = self._effort[fidelity]
        return sum(effort) / len(effort) if effort else None

    @property
    def caught_up(self) -> bool:
        """Whether the search has gone past the scores that were saved."""
        return bool(self._scores.keys() - self._saved.keys())

    @property
    def evaluations(self) -> int:
        """The number of distinct plans scored, at any fidelity."""
        return len({plan for plan, _ in self._scores})

    def ranking(self) -> list[Candidate]:
        """Highest fidelity first, and best first within each."""
        return sorted(
            self._scores.values(),
            key=lambda one: (-(one.fidelity or 0), one.cost, sorted(one.layouts.items())),
        )
