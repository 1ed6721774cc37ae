"""Timing given layouts again, here and now."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import median
from types import MappingProxyType

from layoutevo.backends.interface import Analysis, Unusable
from layoutevo.backends.registry import open_runner
from layoutevo.candidate import Candidate, Speedup
from layoutevo.errors import InputError, LayoutevoError
from layoutevo.layout import Plan
from layoutevo.measure.bench import Bench
from layoutevo.measure.comparison import Comparison, SizeGain
from layoutevo.measure.confirmation import confirm, with_packing_costs
from layoutevo.measure.race import Race
from layoutevo.pipeline.budget import VALIDATE_PATIENCE, Budget
from layoutevo.pipeline.journal import Progress
from layoutevo.program import Program
from layoutevo.program.axes import Stated
from layoutevo.program.model import carried
from layoutevo.program.rewrite import Rewrites
from layoutevo.result.record import Record, Verdict


@dataclass(frozen=True)
class Validation:
    """A comparison, as `validate` shows it. If the layouts change nothing, both sides are one timing."""

    layouts: dict[str, str]
    proof: Comparison
    is_change: bool = True

    @property
    def verdict(self) -> Verdict:
        return "switch" if self.proof.shows_gain else "keep"

    @property
    def speedup(self) -> float:
        return self.interval.value

    @property
    def interval(self) -> Speedup:
        return self.proof.speedup

    @property
    def sizes(self) -> tuple[SizeGain, ...]:
        return self.proof.sizes

    @property
    def given_seconds(self) -> float:
        return median(self.proof.given)

    @property
    def seconds(self) -> float:
        return median(self.proof.changed)


def recommended_plan(record: Record, analysis: Analysis) -> Plan:
    """A result's layouts, for the arrays that can take them. Each call carries them to its extents."""
    plan, program = record.recommended.plan, analysis.program
    if missing := [name for name in plan if name not in program.buffers]:
        raise InputError(
            f"The result has a layout for {missing[0]}, which {program.name} lacks. "
            "Pass the kernel that was tuned."
        )
    return {name: layout for name, layout in plan.items() if name not in analysis.fixed}


def time_recommended(record: Record, program: Program, budget: Budget, progress: Progress) -> Validation:
    """A result's layouts on a program of any size."""
    others = (
        record.rewrites,
        record.axes if any(call.axes for call in record.calls) else None,
    )
    return time_plans(program, lambda seen: [recommended_plan(record, seen)], budget, progress, *others)[0]


def time_plans(
    program: Program,
    plans_of: Callable[[Analysis], Sequence[Plan]],
    budget: Budget,
    progress: Progress,
    rewrites: Rewrites = (),
    axes: Stated | None = MappingProxyType({}),
) -> list[Validation]:
    """Each plan gets at least three pairs of timings, and more while the budget lasts."""
    runner = open_runner(program, True, VALIDATE_PATIENCE, axes=axes)
    progress("Compiling", 0)
    plans = plans_of(runner.analysis)
    race, validations = Race(Bench(runner), lambda *_: progress("Timing", budget.spent)), []
    for n, plan in enumerate(plans):
        candidate = race.enter(Candidate("", plan, rewrites=runner.applicable(rewrites)))
        layouts = {name: str(layout) for name, layout in carried(plan, runner.program.buffers).items()}
        if not candidate.is_change:
            once = race.given.seconds
            validations.append(Validation(layouts, Comparison(Speedup(1.0, 1.0, 1.0), once, once), False))
            continue
        try:
            (proof,) = confirm(
                race,
                [(race.bench.as_called, candidate)],
                budget.deadline_for_one_of(len(plans) - n),
                thorough=True,
            )
        except Unusable as error:
            raise LayoutevoError(
                f"The layouts {layouts} failed: {error}. Do not use them with this kernel."
            ) from None
        validations.append(
            Validation(layouts, with_packing_costs(proof, *race.bench.packing_seconds(candidate.plan)))
        )
    return validations
