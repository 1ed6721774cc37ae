"""What to do next. A step that claims a gain was timed as it is given."""

import shlex
from pathlib import Path
from typing import NamedTuple

from layoutevo.backends.registry import backend_named
from layoutevo.candidate import Candidate
from layoutevo.measure.statistics import LEAST_GAIN
from layoutevo.program.obstacle import ObstacleKind
from layoutevo.report.causes import swap_advice
from layoutevo.report.limits import advice_in_words
from layoutevo.report.numpy_code import numpy_lines, printable
from layoutevo.report.reasons import reasons
from layoutevo.report.remarks import failure_of
from layoutevo.report.rewrites import best_block_alone
from layoutevo.report.usage import block_lines, usage_lines
from layoutevo.report.verdict import tuned_parts, when_it_pays
from layoutevo.result.patch import PATCH_FILE, Patch
from layoutevo.result.record import Record

_MOST_OFFERED = 3  # a run offers one patch, and those of version 2 up to so many
_REMEDIES = {
    ObstacleKind.USE: "Change the kernel so that it only indexes that array, as in A[i, j].",
    ObstacleKind.ROUNDING: "Pass --allow-rounding, if the last digits of sums may change.",
    ObstacleKind.ALIAS: "Pass arrays that do not overlap, if the kernel allows that.",
    ObstacleKind.TYPE: "Pass that array with another type or fewer axes, or name the others with --arrays.",
    ObstacleKind.PLAIN: "Call that ufunc or stencil on other arrays, or write its loops as a kernel.",
    ObstacleKind.AXES: "State the buffer's axes, as in --axes A=ny,nx.",
    ObstacleKind.FLAT_SCRIPT: "Tune the kernel by itself, as FILE.py:KERNEL, which finds the buffer's axes.",
    ObstacleKind.FAMILY: "Leave out --family.",
    ObstacleKind.BUDGET: "Raise --budget, or use smaller inputs, so that everything is tried.",
    ObstacleKind.MEMORY: "Free some memory, or use smaller inputs.",
    ObstacleKind.COMPILER: "Name the arrays for which the kernel does compile with --arrays.",
    ObstacleKind.WRONG_OUTPUT: "Find what in the program depends on the order of that array in memory.",
    ObstacleKind.SOURCE: "Change the code that prevents the patch.",
    ObstacleKind.UNSTEADY: "Make the script's results repeatable, as by seeding its random numbers.",
    ObstacleKind.RUNS: "Raise --runs.",
    ObstacleKind.SLOW: "Leave that plan out.",
    ObstacleKind.OTHER: "Remove what is in the way.",
}


class Action(NamedTuple):
    sentence: str
    code: list[str]


def next_steps(record: Record, source: str = "RESULT") -> list[Action]:
    """`source` is where the result can be loaded from."""
    if record.verdict == "undecided" or not record.finished:
        steps = [Action(_remedy(record), [])]
    elif record.verdict == "keep":
        steps = [Action(_without_a_switch(record), [])]
    elif record.verdict == "simulated":
        steps = _unproved_steps(record, source)
    else:
        # A block alone has a step of its own.
        edits = [one for one in record.offered if one.text or record.candidates[one.row].plan]
        steps = [step for patch in edits[:_MOST_OFFERED] for step in _patch_steps(record, patch, source)]
        steps += [] if record.script else _other_ways(record, source, is_first=not steps)
    profile, causes = record.profile(record.before), [cause for cause in reasons(record) if cause.line]
    advice = swap_advice(profile, causes[0]) if profile and causes and not record.rewrites else ""
    return steps + [
        Action(one, []) for one in (advice, *(advice_in_words(profile) if profile else ())) if one
    ]


def _without_a_switch(record: Record) -> str:
    if record.script and record.script.hot_share is not None:
        return "Speed up the rest of the program first. To tune the kernels all the same, pass --thorough."
    if not (record.script and record.proof and record.proof.shows_gain):
        return "Leave the arrays as they are. Tune again for other sizes or another machine."
    gain = f"The {tuned_parts(record)} alone can be {record.proof.speedup} as fast."
    if record.script_patch:
        return f"{gain} Tune again on a run in which they take more of the time, or with larger arrays."
    return f"{gain} Make their arrays and call them in your own code, or tell whoever maintains them."


def _remedy(record: Record) -> str:
    if not record.finished:
        return "Carry the run on with --resume, and a larger --budget if it ran out."
    obstacles = [one.obstacle for one in record.omissions if one.obstacle]
    obstacles += [one.obstacle for one in record.patches if one.of_script and one.obstacle]
    remedies = [_REMEDIES[one.kind] for one in obstacles] or [_REMEDIES[ObstacleKind.OTHER]]
    return " ".join([*dict.fromkeys(remedies), "Then run it again."])


def _patch_steps(record: Record, patch: Patch, source: str) -> list[Action]:
    row = record.candidates[patch.row]
    if not patch.text:
        sentence = f"{_best_strided(record, row)} is {patch.speedup} as fast in plain arrays:"
        return [Action(sentence, [*map(printable, patch.usage)] or _strided_code(record, row))]
    if patch.pays_from:
        gain = when_it_pays(patch)
    elif patch.with_packing:
        gain = f"Each call is then {patch.with_packing.speedup} as fast, or {patch.speedup} if you pack once"
    else:
        gain = f"It is {patch.speedup} as fast" + " when used as in the next step" * bool(patch.usage)
    lines = [
        printable(line.removesuffix("\r").expandtabs()) for line in (patch.shown or patch.text).split("\n")
    ]
    if patch.notebook and (copy := Path(source) / patch.notebook).is_file():
        return [Action(f"Use the patched copy {printable(str(copy))}. {gain}:", lines[:-1])]
    apply = Action(f"Apply the patch. {gain}:", [*_commands(patch, source), "", *lines[:-1]])
    return [apply, Action("Use it like this:", [*map(printable, patch.usage)])][: 1 + bool(patch.usage)]


def _commands(patch: Patch, source: str) -> list[str]:
    """A run's folder has the file already."""
    saved = Path(source) / PATCH_FILE
    apply = f"patch -p1 -d {shlex.quote(patch.folder)}" if patch.folder else "patch -p1"
    if saved.is_file():
        return [printable(f"{apply} < {shlex.quote(str(saved))}")]
    export = shlex.join(["layoutevo", "export", source, "--to", "patch", "--out", PATCH_FILE])
    return [printable(export), printable(f"{apply} < {PATCH_FILE}")]


def _other_ways(record: Record, source: str, is_first: bool) -> list[Action]:
    """Through the result, and with another block alone."""
    row, steps = record.recommended, []
    if row.plan or not row.keeps_the_code:
        steps.append(Action(_through_the_result(record, is_first), usage_lines(record, source)))
    if (one := best_block_alone(record)) and one.speedup and one.speedup.value > LEAST_GAIN:
        launch = f"{one.rewrites[0].words}: {one.speedup}."
        steps.append(Action(f"Or only launch {launch}" if steps else f"Launch {launch}", []))
    return steps


def _through_the_result(record: Record, is_first: bool) -> str:
    own = [patch for patch in record.patches if patch.row == record.chosen]
    has_failed = own and not any(patch.proof and patch.proof.shows_gain for patch in own)
    why = f"{failure_of(record, own[-1])} " if has_failed else ""
    if is_first:
        return f"{why}Run the tuned kernel through the result, which is {record.interval} as fast:"
    more = (record.speedup or 1) / max(patch.speedup.value for patch in record.offered if patch.speedup)
    if more > LEAST_GAIN:
        return f"{why}Through the result, the whole plan gains {more:.2f}× more, for {record.interval}:"
    return f"Or leave the source as it is, and go through the result, which is {record.interval} as fast:"


def _unproved_steps(record: Record, source: str) -> list[Action]:
    if not record.recommended.plan:
        return [Action("Leave the arrays as they are: no other layout was fitter.", [])]
    sentence = "Validate the layouts on that machine, and then use them through the result:"
    return [
        Action(
            f"{_best_strided(record, row)}, in simulation. This code was not run:", _strided_code(record, row)
        )
        for row in record.for_numpy
    ] + [Action(sentence, usage_lines(record, source))]


def _best_strided(record: Record, row: Candidate) -> str:
    if row != record.best_strided:
        return "The best layout in plain C or F order" if row.is_contiguous else "Another strided layout"
    return f"The best layout that {backend_named(record.backend).array_library} can express"


def _strided_code(record: Record, row: Candidate) -> list[str]:
    return numpy_lines(record, row.plan) + block_lines(row)
