"""`validate`: time layouts again, here and now."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from layoutevo.api.clock import Clock
from layoutevo.api.evolve import program_of
from layoutevo.api.scorer import texts
from layoutevo.api.tuning import Progress
from layoutevo.backends.registry import open_runner
from layoutevo.errors import InputError, KernelError, LayoutevoError
from layoutevo.files import PathLike
from layoutevo.layout import Plan, parse_shape
from layoutevo.layout.shapes import ShapeLike
from layoutevo.program import Origin, Program
from layoutevo.program.model import Device
from layoutevo.report.progress import showing
from layoutevo.result.loading import load
from layoutevo.result.model import Result
from layoutevo.result.parts import Proof, Speedup, Verdict
from layoutevo.run.sources import load_program
from layoutevo.timing import statistics
from layoutevo.timing.bench import Bench
from layoutevo.timing.race import Race

DEFAULT_BUDGET = 20.0
_PATIENCE = 600.0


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


def validate(
    result: Result | PathLike,
    kernel: Any = None,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    shape: ShapeLike | None = None,
    device: Device | None = None,
    budget: float = DEFAULT_BUDGET,
    progress: bool | Progress | None = None,
) -> Validation:
    """Check and time a result's layouts on this machine, carried to the shapes that the arrays have now.

    With no `kernel`, the result's own built-in application or file is loaded, which runs that file.
    """
    start = time.monotonic()
    result = result if isinstance(result, Result) else load(result)
    if kernel is None:
        application = application_for(result, result.origin, shape, device)
    else:
        application = program_of(kernel, args, kwargs, shape, None, device)
    with showing(progress) as report:
        return time_plans(application, [carried(result, application)], Clock(start, budget), report)[0]


def application_for(
    result: Result, origin: Origin | None, shape: ShapeLike | None, device: Device | None
) -> Program:
    if origin is None:
        raise InputError(
            "This result was made from Python, so it does not say where its kernel is. "
            "Pass --app FILE.py:KERNEL, or call layoutevo.validate(result, kernel, args)."
        )
    return load_program(
        replace(origin, shape=parse_shape(shape)) if shape else origin, device or result.machine.device
    )


def carried(result: Result, application: Program) -> Plan:
    """The recommended layouts, for this application's shapes."""
    plan = result.plan(result.candidates[result.chosen])
    if missing := [name for name in plan if name not in application.buffers]:
        raise InputError(
            f"The result has a layout for {missing[0]}, which {application.name} lacks. "
            "Pass the kernel that was tuned."
        )
    return {
        name: layout.resized(application.buffers[name].shape)
        for name, layout in plan.items()
        if name not in application.aliases
    }


def time_plans(
    application: Program, plans: Sequence[Plan], clock: Clock, progress: Progress
) -> list[Validation]:
    """Each plan gets at least three pairs of timings, and more while the budget lasts."""
    if not 0 < clock.budget < 1e20:
        raise InputError(f"The budget is {clock.budget}. Give a positive number of seconds.")
    target = open_runner(application, True, _PATIENCE)
    progress("Compiling", 0)
    race = Race(Bench(target), lambda *_: progress("Timing", min(clock.elapsed / clock.budget, 1)))
    if not race.given.seconds:
        raise KernelError(f"The kernel {application.name} was {race.given.remark}.")
    validations = []
    for n, plan in enumerate(plans):
        entry, proof = race.enter("", plan), None
        if entry is not race.given:
            if not race.time(entry):
                raise LayoutevoError(
                    f"The layouts {texts(plan)} were {entry.remark}. Do not use them with this kernel."
                )
            proof = race.confirm(entry, n, time.monotonic() + clock.left / (len(plans) - n))
        verdict: Verdict = "switch" if proof and statistics.clears(proof.speedup) else "keep"
        validations.append(Validation(texts(plan), verdict, proof, race.given.time, entry.time))
    return validations
