"""Timing given layouts again, here and now."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from layoutevo.backends.interface import Analysis
from layoutevo.backends.registry import open_runner
from layoutevo.candidate import Speedup
from layoutevo.errors import InputError, LayoutevoError
from layoutevo.layout import Plan, Shape
from layoutevo.measure.bench import Bench
from layoutevo.measure.confirmation import confirm
from layoutevo.measure.proof import Proof, SizeProof
from layoutevo.measure.race import Race
from layoutevo.pipeline.budget import VALIDATE_PATIENCE, Budget
from layoutevo.pipeline.journal import Progress
from layoutevo.program import Program
from layoutevo.program.model import carried
from layoutevo.result.record import Record, Verdict


@dataclass(frozen=True)
class Validation:
    """A plan against the arrays as given. `proof` is None when the two are the same."""

    layouts: dict[str, str]
    verdict: Verdict
    proof: Proof | None
    given_seconds: float
    seconds: float

    @property
    def speedup(self) -> float:
        return self.interval.value

    @property
    def interval(self) -> Speedup:
        return self.proof.speedup if self.proof else Speedup(1.0, 1.0, 1.0)

    @property
    def sizes(self) -> tuple[SizeProof, ...]:
        return self.proof.sizes if self.proof else ()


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
    """A result's layouts on a program of any size, compiled as `wrap` would compile them."""
    shapes = {name: buffer.shape for name, buffer in record.arrays.items()}
    return time_plans(
        program, lambda seen: [recommended_plan(record, seen)], budget, progress, shapes, record.block or ()
    )[0]


def time_plans(
    program: Program,
    plans_of: Callable[[Analysis], Sequence[Plan]],
    budget: Budget,
    progress: Progress,
    tuned_shapes: Mapping[str, Shape] | None = None,
    block: tuple[int, ...] = (),
) -> list[Validation]:
    """Each plan gets at least three pairs of timings, and more while the budget lasts."""
    runner = open_runner(program, True, VALIDATE_PATIENCE)
    runner.tuned_shapes = tuned_shapes or {}
    progress("Compiling", 0)
    plans = plans_of(runner.analysis)
    race, validations = Race(Bench(runner), lambda *_: progress("Timing", budget.spent)), []
    for n, plan in enumerate(plans):
        candidate, proof = race.enter("", plan, block=block if block and block in runner.blocks else ()), None
        layouts = {name: str(layout) for name, layout in carried(plan, runner.program.buffers).items()}
        if candidate.is_change:
            if remark := race.time(candidate).remark:
                raise LayoutevoError(
                    f"The layouts {layouts} were {remark}. Do not use them with this kernel."
                )
            proof = confirm(race, candidate, budget.deadline_for_one_of(len(plans) - n), thorough=True)
        verdict: Verdict = "switch" if proof and proof.shows_gain else "keep"
        validations.append(Validation(layouts, verdict, proof, race.given.time, race[candidate].time))
    return validations
