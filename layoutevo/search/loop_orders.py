"""Each order of the loops has an index stream of its own, and so a population of its own."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from layoutevo.candidate import AS_GIVEN, Candidate
from layoutevo.layout import Plan
from layoutevo.program.rewrite import Rewrites
from layoutevo.search.genes import Genes
from layoutevo.search.genetic import Evolution, Score
from layoutevo.search.strategy import seed


@dataclass
class Order:
    """`first` is the plan with which these loops took the lead. All that are bred here have its rewrites."""

    evolution: Evolution
    first: Candidate
    _handed_out: int = 0

    def new_plans(self) -> Iterator[Candidate]:
        """Those that were scored since the last call."""
        scored = [*self.evolution.screened.values()]
        new, self._handed_out = scored[self._handed_out :], len(scored)
        return (replace(one, rewrites=self.first.rewrites) if self.first.rewrites else one for one in new)

    def cost(self, plan: Plan) -> float:
        return self.evolution.evaluate([self.evolution.space.chromosome_of(plan)], 0)[0].cost


class LoopOrders:
    """`trace` gives the scoring of plans on the stream of some new loops, if those can be traced.

    A trace takes a compilation, so loops get theirs only once they lead. Until then they go by their hope.
    """

    def __init__(
        self, written: Evolution, genes: Genes, trace: Callable[[Rewrites], Score | None] = lambda loops: None
    ) -> None:
        self.written, self.genes, self._trace = written, genes, trace
        self._orders: dict[Rewrites, Order | None] = {(): Order(written, Candidate(AS_GIVEN, {}))}
        self._first_stand_ins: dict[Rewrites, tuple[Plan, float]] = {}

    def __iter__(self) -> Iterator[Order]:
        return filter(None, self._orders.values())

    def of(self, candidate: Candidate) -> Order | None:
        return self._orders.get(candidate.loops)

    def is_untraced(self, candidate: Candidate) -> bool:
        return bool(self.written.space.slots) and candidate.loops not in self._orders

    def open(self, leader: Candidate) -> None:
        """Trace the leader's loops, and start their population from it and from the usual guesses."""
        self._orders[leader.loops] = None
        if score := self._trace(leader.loops):
            space, written = self.written.space, self.written
            evolution = Evolution(space, score, written.rng.randrange(2**32), written.generation)
            evolution.evaluate([space.chromosome(space.chromosome_of(leader.plan))], 0)
            seed(evolution)
            self._orders[leader.loops] = Order(evolution, leader)

    def stand_in(self, candidate: Candidate) -> tuple[Plan, float]:
        """A plan for the loops as written, and how many times as fit as that the candidate is.

        The costs of two streams do not compare, since they leave out the chains of dependent operations.
        So a stream only ranks its plans beside the first, which keeps the fitness that its hope gave it.
        """
        genes, order = self.genes, self.of(candidate)
        if not candidate.rewrites:
            return candidate.plan, 1
        if not (order and candidate.loops):
            return genes.simulated_plan(candidate), genes.hope(candidate)
        if candidate.rewrites not in self._first_stand_ins:
            first = replace(order.first, rewrites=candidate.rewrites)
            level = genes.hope(first) * order.cost(first.plan)
            self._first_stand_ins[candidate.rewrites] = genes.simulated_plan(first), level
        plan, level = self._first_stand_ins[candidate.rewrites]
        return plan, level / order.cost(candidate.plan)
