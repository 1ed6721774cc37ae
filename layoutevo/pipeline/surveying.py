"""From what the rewriters offer for each call to the alleles of a whole program."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace
from pathlib import Path

from layoutevo.backends.interface import Runner
from layoutevo.candidate import LEAST_GAIN, plan_key
from layoutevo.layout import DEFAULT_OVERHEAD
from layoutevo.program.model import carried, with_ties
from layoutevo.program.rewrite import RewriteKind
from layoutevo.result.settings import Settings
from layoutevo.rewriting.interface import Allele, Survey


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
    saved: dict[Hashable, float] = defaultdict(float)
    for step, survey, spent in zip(program.steps, surveys, seconds):
        for one in survey.alleles:
            named = {step.arrays[place]: to for place, to in one.follows.items() if place in step.arrays}
            follows = with_ties(carried(named, program.buffers), program.ties, program.buffers)
            key = one.rewrite, plan_key(follows)
            # A result names files as its counts by line do, without their folders.
            rewrite = replace(one.rewrite, line=Path(one.rewrite.line).name)
            alleles.setdefault(key, Allele(rewrite, one.hope, follows))
            saved[key] += spent / sum(seconds) * (1 - 1 / one.hope)
    hoped = [replace(one, hope=1 / (1 - saved[key])) for key, one in alleles.items() if saved[key] < 1]
    return [one for one in hoped if one.hope > LEAST_GAIN]
