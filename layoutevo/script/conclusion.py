"""From a script's trials to its verdict, and to what else its user should know."""

from dataclasses import replace

from layoutevo.capturing.calls import HOT_SHARE, Captured
from layoutevo.handover.source import unified_diff
from layoutevo.layout import format_shape
from layoutevo.measure.statistics import clears
from layoutevo.result.record import Record, Verdict
from layoutevo.result.script import ScriptFinding
from layoutevo.script.locations import Homes
from layoutevo.script.proving import Finding
from layoutevo.script.runs import Script

_UNSTEADY = "The script's results differ from run to run, so no patch can be checked. Make them repeatable."


def advice_for_maintainers(record: Record, homes: Homes, captured: Captured) -> list[str]:
    """Sentences on the arrays that the best plan changes and no patch can reach."""
    plan, lines = record.recommended.plan, []
    for name in (name for name in plan if name in homes.obstacles):
        call = next(call for call in record.calls if name in call.arrays.values())
        series = next(one for one in captured.series if one.name == call.name.partition("#")[0])
        lines.append(
            f"{name} ({format_shape(record.arrays[name].shape)}, in {series.name} at {series.source}) "
            f"cannot be patched: {homes.obstacles[name]}."
        )
    if lines and record.interval:
        share = min(sum(one.seconds for _, one in captured.hot()) / (captured.seconds - captured.copying), 1)
        layouts = ", ".join(f"{name} in {layout}" for name, layout in plan.items())
        lines.append(
            f"Whoever maintains that code could have {layouts}. "
            f"The kernels are then {record.interval} as fast, and this program would be about "
            f"{1 / (1 - share + share / record.interval.value):.2f}× as fast."
        )
    return lines


def concluded(
    record: Record, script: Script, captured: Captured, runs: int, finding: Finding
) -> tuple[Record, bytes]:
    """The record of the kernels with the whole program's verdict, and the patch if that is `switch`."""
    trial, speedup, of_kernels = finding.trial, finding.speedup, record.interval
    calls = captured.count if captured.was_stopped else None
    found = ScriptFinding(str(script.path), script.args, runs, tuple(captured.rows()), calls)
    found = replace(found, original=finding.original, patched=finding.patched, speedup=speedup)
    untried = [*record.untried] + [
        f"{one.name} was not tuned: {one.obstacle}."
        for one in captured.series
        if one.obstacle and one.seconds > HOT_SHARE * captured.kernel_seconds
    ]
    notes = (*finding.remarks, *record.notes) if trial else record.notes
    if trial and speedup and clears(speedup):
        files = trial.version.files
        edits = unified_diff({path: files[path] for path in files if path.exists()}, script.folder)
        found = replace(found, check=trial.closeness, edits=edits.decode(errors="replace"))
        record = replace(
            record, chosen=trial.record.chosen, script=found, untried=tuple(untried), notes=notes
        )
        return record, unified_diff(files, script.folder)
    if trial:
        reason = f"the kernels are {of_kernels} as fast, but {found.extent} ran at {speedup} its speed"
        found = replace(found, reason=f"{reason}, which does not clear the noise and 3%")
    elif of_kernels and (finding.remarks or not finding.is_steady):
        untried += [f"The kernels alone can be {of_kernels} as fast."]
        untried += finding.remarks if finding.is_steady else [_UNSTEADY]
    elif of_kernels:
        found = replace(found, reason="the arrays that would gain are beyond the reach of a patch")
    verdict: Verdict = "undecided" if untried else "keep"
    return replace(record, verdict=verdict, chosen=0, script=found, untried=tuple(untried), notes=notes), b""
