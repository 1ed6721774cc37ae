"""What to do next, the cheapest step first."""

from typing import NamedTuple

from layoutevo.candidate import BLOCK_SHAPE, NEEDS_FULL_FAMILY, NO_LAYOUTS, NOT_TIMED, SHARES_MEMORY
from layoutevo.layout import format_shape
from layoutevo.measure.statistics import LEAST_GAIN
from layoutevo.report.causes import swap_advice
from layoutevo.report.reasons import reasons
from layoutevo.report.usage import usage_lines
from layoutevo.report.wording import numpy_advice
from layoutevo.result.record import Record
from layoutevo.result.script import PATCH_FILE

_ONLY_INDEX = "Change the kernel so that it only indexes that array, as in A[i, j]."
_REMEDIES = {
    SHARES_MEMORY: "Pass arrays that do not overlap, if the kernel allows that.",
    NEEDS_FULL_FAMILY: "Leave out --family.",
    NO_LAYOUTS: "Pass that array with another type or fewer axes, or name the others with --arrays.",
    NOT_TIMED: "Remove what kept those layouts from being timed.",
}
"""By some words in the reason why something was not tried."""


class Action(NamedTuple):
    sentence: str
    code: list[str]


def next_steps(record: Record, source: str = "RESULT") -> list[Action]:
    """`source` is where the result can be loaded from."""
    if record.verdict == "undecided" or not record.finished:
        steps = [Action(_remedy(record), [])]
    elif record.verdict == "keep":
        steps = [Action("Leave the arrays as they are. Tune again for other sizes or another machine.", [])]
    elif record.script:
        sentence = f"Apply {PATCH_FILE} with patch -p1 in the script's folder. It makes these edits:"
        steps = [Action(sentence, record.script.edits.splitlines())]
    else:
        steps = _changes(record, source)
    profile, causes = record.profile(record.before), [cause for cause in reasons(record) if cause.line]
    advice = swap_advice(profile, causes[0]) if profile and causes else ""
    return steps + [Action(advice, [])] * bool(advice)


def _remedy(record: Record) -> str:
    if not record.finished:
        return "Carry the run on with --resume, and a larger --budget if it ran out."
    if record.ran_out_of_time:
        return "Run it again with a larger --budget, or on smaller inputs, so that everything is tried."
    remedies = [
        next((remedy for words, remedy in _REMEDIES.items() if words in sentence), _ONLY_INDEX)
        for sentence in record.untried
    ]
    return " ".join([*dict.fromkeys(remedies), "Then run it again."])


def _changes(record: Record, source: str) -> list[Action]:
    """Each of the cheap ones has the gain that it gives by itself."""
    row, edit, steps, gains = record.recommended, record.shared_edit, [], [1.0]
    for one in record.candidates:
        if one.label == BLOCK_SHAPE and one.speedup and one.speedup.value > LEAST_GAIN:
            steps.append(Action(f"Launch blocks of {format_shape(one.block)} threads: {one.speedup}.", []))
            gains.append(one.speedup.value)
    if edit and edit.speedup:
        lines = [
            f"{n.number} {sign} {text.strip()}"
            for n in edit.lines
            for sign, text in (("-", n.old), ("+", n.new))
        ]
        steps.append(Action(f"Edit the kernel's shared memory, which is {edit.speedup} as fast:", lines))
        gains.append(edit.speedup.value)
    for strided, (sentence, code) in reversed([*zip(record.for_numpy, numpy_advice(record))]):
        trial = record.plain_trial(strided)
        gain = trial.speedup.value if trial and trial.speedup else None
        if code and not (steps and gain and gain < LEAST_GAIN * max(gains)):
            steps.append(Action(sentence, code))
            gains.append(gain or 1)
    if not row.plan:
        return steps or [Action("Leave the arrays as they are: no other layout was fitter.", [])]
    more = (record.speedup or 1) / max(gains)
    if record.verdict == "simulated":
        sentence = "Validate the layouts on that machine, and then use them through the result:"
    elif not steps:
        sentence = f"Run the kernel in the new layout, which is {record.interval} as fast:"
    elif more > LEAST_GAIN:
        sentence = (
            f"Use the whole layout through the result. It adds {more:.2f}× to that, for {record.interval}:"
        )
    else:
        sentence = "Or let the result lay the arrays out. It gains no more, and needs no other change:"
    return [*steps, Action(sentence, usage_lines(record, source))]
