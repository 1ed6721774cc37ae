"""What layouts would gain if sums could go in another order, and how far the results would then move."""

from collections.abc import Callable
from dataclasses import replace

from layoutevo.backends.interface import Runner
from layoutevo.candidate import LEAST_GAIN
from layoutevo.program.obstacle import ObstacleKind
from layoutevo.result.record import Record
from layoutevo.result.remark import Remark, Topic


def with_rounding(record: Record, runner: Runner, search: Callable[[], tuple[Record, Runner]]) -> Record:
    """`search` repeats the run with rounding allowed. If that gains nothing, no array is held back by it."""
    is_said = any(one.topic in (Topic.ROUNDING, Topic.ROUNDED) for one in record.remarks)  # before a resume
    if is_said or record.verdict == "simulated" or not record.finished or not runner.keeps_sums:
        return record
    if record.settings.allow_rounding:
        plan = record.recommended.plan
        remarks = [Remark(Topic.ROUNDED, (f"{runner.largest_difference(plan):.2g}",))] if plan else []
        return replace(record, remarks=(*record.remarks, *remarks))
    other, its_runner = search()
    if other.interval and other.interval.low > LEAST_GAIN * (record.speedup or 1):
        layouts = ", ".join(f"{name} in {text}" for name, text in other.recommended.layouts.items())
        subjects = (
            layouts,
            str(other.interval),
            f"{its_runner.largest_difference(other.recommended.plan):.2g}",
        )
        return replace(record, remarks=(*record.remarks, Remark(Topic.ROUNDING, subjects)))
    if other.verdict != "keep":
        return record
    left = tuple(
        one for one in record.omissions if not one.obstacle or one.obstacle.kind != ObstacleKind.ROUNDING
    )
    return replace(
        record,
        omissions=left,
        verdict="keep" if record.verdict == "undecided" and not left else record.verdict,
    )
