"""From what the rewriters offer for each call to the alleles of a whole program."""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from layoutevo.backends.interface import Runner
from layoutevo.candidate import LEAST_GAIN, plan_key
from layoutevo.layout import DEFAULT_OVERHEAD, Plan
from layoutevo.program.model import carried, with_ties
from layoutevo.program.rewrite import RewriteKind
from layoutevo.result.settings import Settings
from layoutevo.rewriting.interface import Allele, Outlook, Survey

_LEAST_LEFT = 0.01  # of the time, however often a call offers one allele


def surveys_of(runner: Runner, settings: Settings) -> list[Survey]:
    """One for each call. The narrower families ask for layouts alone."""
    of_loops = {RewriteKind.LOOPS, RewriteKind.CAST, RewriteKind.THREADS}
    kinds = {*RewriteKind} - of_loops if settings.keep_loops else {*RewriteKind}
    surveys = [
        runner.survey(step, kinds if settings.family == "full" else ()) for step in runner.program.steps
    ]
    cap = settings.max_overhead or DEFAULT_OVERHEAD
    return [replace(one, alleles=tuple(a for a in one.alleles if a.overhead <= cap)) for one in surveys]


def alleles_of(runner: Runner, surveys: Sequence[Survey], seconds: Sequence[float]) -> list[Allele]:
    """`seconds` is the time that the program spends in each call. Followers are named by buffer."""
    program, alleles = runner.program, dict[Hashable, Allele]()
    offers: dict[Hashable, list[_Offer]] = defaultdict(list)
    for step, survey, spent in zip(program.steps, surveys, seconds):
        for one in survey.alleles:
            named = {step.arrays[place]: to for place, to in one.follows.items() if place in step.arrays}
            follows = with_ties(carried(named, program.buffers), program.ties, program.buffers)
            key = one.rewrite, plan_key(follows)
            # A result names files as its counts by line do, without their folders.
            rewrite = replace(one.rewrite, line=Path(one.rewrite.line).name)
            alleles.setdefault(key, Allele(rewrite, one.hope, follows))
            offers[key].append(_Offer(one, step.arrays, spent / sum(seconds)))
    whole = [
        replace(one, hope=_hope(offers[key], None), outlook=_outlook(offers[key]))
        for key, one in alleles.items()
    ]
    return [one for one in whole if one.hope > LEAST_GAIN]


class _Offer(NamedTuple):
    """An allele of one call, with that call's buffers by place, and its share of the program's time."""

    allele: Allele
    buffers: Mapping[str, str]
    share: float

    def hope(self, plan: Plan | None) -> float:
        if plan is None or not self.allele.outlook:
            return self.allele.hope
        return self.allele.outlook.hope_with({at: plan[n] for at, n in self.buffers.items() if n in plan})


def _hope(offers: Sequence[_Offer], plan: Plan | None) -> float:
    """Without a plan, for the layouts that follow the allele."""
    return 1 / max(1 - sum(one.share * (1 - 1 / one.hope(plan)) for one in offers), _LEAST_LEFT)


def _outlook(offers: Sequence[_Offer]) -> Outlook | None:
    walked = [
        name
        for one in offers
        for place, name in one.buffers.items()
        if one.allele.outlook and place in one.allele.outlook.walked
    ]
    return Outlook(frozenset(walked), partial(_hope, offers)) if walked else None
