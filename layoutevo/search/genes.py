"""The genes that rewrite a kernel. Each moves together with the layouts that follow it."""

import math
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import reduce

from layoutevo.candidate import EVOLVED, GUESS, Candidate
from layoutevo.layout import Layout, Plan
from layoutevo.program.rewrite import Rewrite, RewriteKind, combined
from layoutevo.rewriting.interface import Allele
from layoutevo.search.randomness import Randomness
from layoutevo.search.space import Space, padded

_CONFLICTING_LINES = 64  # rows of a multiple of so many cache lines all start in one set of L1
_LEAST_LEFT = 0.05  # of the time, since nests of several calls may each count the same work


class Genes:
    """The `alleles` name their followers by buffer, and their hopes are for the whole program."""

    def __init__(self, space: Space, alleles: Sequence[Allele]) -> None:
        self._space, self._lines = space, {name: slot.line for slot in space.slots for name in slot.names}
        self.alleles = sorted(map(self._without_conflicts, alleles), key=lambda one: -one.hope)
        self._own_hopes: dict[Hashable, float] = {}

    def guesses(self) -> list[Candidate]:
        """Each allele alone, and the most hopeful of all genes together.

        Two nests may want one array in two layouts, so those that move no array are put together too.
        """
        guesses = [self._with(Candidate(GUESS, {}), one) for one in self.alleles]
        for alleles in (self.alleles, [one for one in self.alleles if not one.follows]):
            best = {one.rewrite.gene: one for one in reversed(alleles)}
            by_hope = sorted(best.values(), key=lambda one: one.hope)  # the most hopeful has its layouts
            guesses += [reduce(self._with, by_hope, Candidate(GUESS, {}))] * (len(best) > 1)
        return guesses

    def with_new(self, parent: Candidate, allele: Allele) -> Candidate:
        """A child with an allele that was found for this parent, and whose hope holds for no other."""
        child = Candidate(EVOLVED, parent.plan, rewrites=combined([*parent.rewrites, allele.rewrite]))
        self._own_hopes[child.key] = allele.hope
        return child

    def mutants(self, parent: Candidate) -> Iterator[Candidate]:
        """With one other allele, without one rewrite, or with the followers padded or as they were given."""
        parent = Candidate(EVOLVED, parent.plan, rewrites=parent.rewrites)
        yield from (self._with(parent, one) for one in self.alleles)
        yield from self.simpler(parent)
        if followers := self._followers(parent):
            rows = {n: padded(parent.plan[n], self._lines[n]) for n in followers & parent.plan.keys()}
            yield replace(parent, plan=self._space.nearest(parent.plan | rows))

    def simpler(self, parent: Candidate) -> Iterator[Candidate]:
        for one in parent.rewrites:
            yield self._without(parent, one)
        if parent.rewrites:
            yield replace(parent, plan={})

    def crossed(self, rng: Randomness, mother: Candidate, father: Candidate) -> Candidate:
        """The mother, with about half of the father's rewrites and his layouts of their followers."""
        child = Candidate(EVOLVED, mother.plan, rewrites=mother.rewrites)
        for one in (one for one in father.rewrites if rng.random() < 0.5):
            names = self._followers(replace(father, rewrites=(one,)))
            child = self._with(child, Allele(one, 1, {n: father.plan[n] for n in names & {*father.plan}}))
        return child

    def hope(self, candidate: Candidate) -> float:
        """What its rewrites are expected to gain. Nests take turns, so the times that they save add up."""
        hopes = {one: self._hope_of(one, candidate.plan) for one in candidate.rewrites}
        of_nests = [hopes.pop(one) for one in candidate.rewrites if one.kind == RewriteKind.LOOPS]
        left = max(1 - sum(1 - 1 / one for one in of_nests), _LEAST_LEFT)
        return math.prod(hopes.values()) * self._own_hopes.get(candidate.key, 1) / left

    def is_followed(self, candidate: Candidate) -> bool:
        """Whether its layouts leave each of its loops most of their hope."""
        best = {one.rewrite: one.hope for one in reversed(self.alleles)}
        return all(self._hope_of(one, candidate.plan) ** 2 > best.get(one, 0) for one in candidate.loops)

    def simulated_plan(self, candidate: Candidate) -> Plan:
        """The layouts that the stream of the loops as written can judge."""
        own = [one.outlook for one in self.alleles if one.rewrite in candidate.rewrites and one.outlook]
        return self._space.without(candidate.plan, [*self._tied(name for one in own for name in one.walked)])

    def _without_conflicts(self, allele: Allele) -> Allele:
        """New loops have no trace yet that could show conflicts, so rows that invite them are padded."""
        rows = {
            name: padded(one, self._lines[name])
            for name, one in allele.follows.items()
            if name in self._lines
            and one.strides
            and not one.shape[one.order[-1]] % (_CONFLICTING_LINES * self._lines[name])
        }
        return replace(allele, follows=allele.follows | rows)

    def _hope_of(self, rewrite: Rewrite, plan: Plan) -> float:
        own = [one for one in self.alleles if one.rewrite == rewrite]
        return max((one.outlook.hope_with(plan) if one.outlook else one.hope for one in own), default=1)

    def _followers(self, candidate: Candidate) -> set[str]:
        """The arrays that move with the candidate's loops."""
        own = [one for one in self.alleles if one.rewrite in candidate.rewrites]
        return self._tied(name for one in own if one.rewrite.reorders for name in one.follows)

    def _tied(self, buffers: Iterable[str]) -> set[str]:
        names = {*buffers}
        return {name for slot in self._space.slots if names & {*slot.names} for name in slot.names}

    def _with(self, parent: Candidate, allele: Allele) -> Candidate:
        for old in (one for one in parent.rewrites if one.gene == allele.rewrite.gene):
            parent = self._without(parent, old)
        rewrites = combined([*parent.rewrites, allele.rewrite])
        # Layouts that suited the loops as written say nothing about the new ones.
        is_reordered = allele.rewrite.reorders and not parent.has_new_loops
        plan = ({} if is_reordered else parent.plan) | allele.follows
        plan |= {  # the parent's padding cures conflicts under any loops
            name: own
            for name, own in parent.plan.items()
            if name in allele.follows and any(own.pad) and _run(own) == _run(allele.follows[name])
        }
        return replace(parent, plan=self._space.nearest(plan), rewrites=rewrites)

    def _without(self, parent: Candidate, rewrite: Rewrite) -> Candidate:
        rest = replace(parent, rewrites=tuple(one for one in parent.rewrites if one != rewrite))
        freed = self._followers(parent) - self._followers(rest)
        return replace(rest, plan=self._space.without(parent.plan, [*freed]))


def _run(layout: Layout) -> tuple[tuple[int, ...], int]:
    """What decides which elements are neighbours in memory."""
    return layout.tile, layout.order[-1]
