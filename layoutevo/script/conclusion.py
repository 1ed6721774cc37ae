"""From a script's trials to its verdict, and to what else its user should know."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from layoutevo.capturing.calls import HOT_SHARE, Captured
from layoutevo.layout import format_shape
from layoutevo.measure.comparison import Comparison
from layoutevo.program.obstacle import Obstacle, ObstacleKind
from layoutevo.result.patch import PATCH_FILE, Patch
from layoutevo.result.record import Record, Verdict
from layoutevo.result.remark import Remark, Topic
from layoutevo.result.script import ScriptRuns
from layoutevo.script.delivery import patch_of
from layoutevo.script.locations import Homes
from layoutevo.script.proving import Trial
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


def concluded(
    record: Record,
    script: Script,
    captured: Captured,
    runs: int,
    found: Mapping[Trial, Comparison | Obstacle],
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
    offered = next((patch for patch in patches if patch.is_offered), None)
    verdict: Verdict = "switch" if offered else "undecided" if omissions else "keep"
    return replace(
        record,
        verdict=verdict,
        chosen=offered.row if offered else 0,
        script=ScriptRuns(str(script.given), script.args, runs, tuple(captured.rows()), calls),
        patches=tuple(patches),
        omissions=tuple(omissions),
    )


def _patch(trial: Trial, finding: Comparison | Obstacle, script: Script) -> Patch:
    patch = patch_of(script, trial)
    if isinstance(finding, Obstacle):
        return replace(patch, obstacle=finding)
    return replace(patch, proof=finding, is_offered=finding.shows_gain)
