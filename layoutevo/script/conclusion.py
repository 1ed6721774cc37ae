"""From a script's trials to its verdict, and to what else its user should know."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime

from layoutevo.capturing.calls import HOT_SHARE, Captured
from layoutevo.layout import format_shape
from layoutevo.pipeline.machines import machine_for
from layoutevo.pipeline.stages import blank_record
from layoutevo.pipeline.tuning import Request
from layoutevo.program import Program
from layoutevo.program.obstacle import Obstacle, ObstacleKind
from layoutevo.result.patch import PATCH_FILE, Patch
from layoutevo.result.record import Record, Verdict
from layoutevo.result.remark import Remark, Topic
from layoutevo.result.script import ScriptRuns
from layoutevo.script.delivery import patch_of
from layoutevo.script.locations import Homes
from layoutevo.script.proving import Proof, Trial
from layoutevo.script.starts import Script


def advice_for_maintainers(record: Record, homes: Homes, captured: Captured, folder: str) -> list[Remark]:
    """On the arrays that the best plan changes and no patch can reach. `folder` has the kernels' own run."""
    plan, remarks = record.recommended.plan, []
    for name in (name for name in plan if name in homes.obstacles):
        call = next(call for call in record.calls if name in call.arrays.values())
        series = next(one for one in captured.series if one.name == call.name.partition("#")[0])
        subjects = name, format_shape(record.arrays[name].shape), series.name, series.source
        remarks.append(Remark(Topic.UNPATCHABLE, subjects, Obstacle(str(homes.obstacles[name]))))
    patch = record.offered_edit
    if remarks and (gain := patch.speedup if patch else record.interval):
        share = min(sum(one.seconds for _, one in captured.hot()) / (captured.seconds - captured.copying), 1)
        gains = str(gain), f"{1 / (1 - share + share / gain.value):.2f}"
        layouts = ", ".join(f"{name} in {layout}" for name, layout in plan.items())
        remarks.append(
            Remark(Topic.MAINTAINERS_PATCH, (f"{folder}/{PATCH_FILE}", *gains))
            if patch
            else Remark(Topic.MAINTAINERS_LAYOUTS, (layouts, *gains))
        )
    return remarks


def not_worth_tuning(program: Program, request: Request, script: Script, captured: Captured) -> Record:
    """The result of a script that was run once, and spends its time elsewhere."""
    record = blank_record(program, machine_for(request.machine, program.device), request.settings)
    runs = ScriptRuns(str(script.given), script.args, 1, tuple(captured.rows()), hot_share=captured.hot_share)
    created = datetime.now(UTC).isoformat(timespec="seconds")
    return replace(record, verdict="keep", finished=True, script=runs, created=created)


def concluded(
    record: Record,
    script: Script,
    captured: Captured,
    runs: int,
    found: Mapping[Trial, Proof | Obstacle],
    unwritten: Sequence[Patch],
) -> Record:
    """The record of the kernels, with the whole program's patches and verdict."""
    calls = captured.count if captured.was_stopped else None
    patches = [*unwritten, *(_patch(trial, finding, script) for trial, finding in found.items())]
    omissions = [*record.omissions] + [
        Remark(Topic.KERNEL, (one.name,), Obstacle(one.obstacle, kind=ObstacleKind.OTHER))
        for one in captured.series
        if one.obstacle and one.seconds > HOT_SHARE * captured.kernel_seconds
    ]
    if record.interval and patches and not any(patch.proof for patch in patches):
        omissions.append(Remark(Topic.NO_PATCH))
    gaining = [patch for patch in patches if patch.gains_in_a_script]
    offered = max(gaining, key=lambda patch: patch.merit_in_a_script, default=None)
    verdict: Verdict = "switch" if offered else "undecided" if omissions else "keep"
    return replace(
        record,
        verdict=verdict,
        chosen=offered.row if offered else 0,
        script=ScriptRuns(str(script.given), script.args, runs, tuple(captured.rows()), calls),
        patches=tuple(replace(patch, is_offered=patch is offered) for patch in patches),
        omissions=tuple(omissions),
    )


def best_of(records: Sequence[Record]) -> Record:
    """Of the kernels' record and that of the NumPy lines. It says what the other left untried, too."""
    best = max(records, key=lambda one: one.script_patch.merit_in_a_script if one.script_patch else ())
    others = [one for one in records if one is not best]
    omissions = (
        *best.omissions,
        *(remark for one in others for remark in one.omissions if remark.topic == Topic.FIXED),
    )
    offers = [remark for one in others for remark in one.remarks if remark.topic == Topic.ROUNDING]
    verdict = "undecided" if best.verdict == "keep" and omissions else best.verdict
    return replace(best, verdict=verdict, omissions=omissions, remarks=(*best.remarks, *offers))


def _patch(trial: Trial, finding: Proof | Obstacle, script: Script) -> Patch:
    patch = patch_of(script, trial)
    if isinstance(finding, Obstacle):
        return replace(patch, obstacle=finding)
    return replace(patch, proof=finding.whole, repeated=finding.repeated)
