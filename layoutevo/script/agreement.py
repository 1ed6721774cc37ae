"""Whether a patched script did what the original does."""

import re
from collections import defaultdict
from collections.abc import Sequence
from itertools import zip_longest

import numpy as np

from layoutevo.measure.check import BIT_FOR_BIT
from layoutevo.script.observer import Summary
from layoutevo.script.runs import Outcome

TO_ROUNDING = "to within rounding"
_NUMBER = re.compile(r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?")
# What stands just after a timing, and just before one.
_UNIT = re.compile(
    r"\s*([mµun]?s|secs?|seconds?|min|minutes?|fps|[mgt]?(fl|l)[ou]ps|[\w ]{0,16}/ ?s)\b|:\d\d", re.I
)
_LABEL = re.compile(
    r"((elapsed|took|time|duration|speed)(?: taken| elapsed| per \w+)? ?(\(\w+\))?\W{0,3}|\d:)$", re.I
)
_ROUNDING = 1e-3  # between printed numbers; two timings are seldom this close


class Disagreement(Exception):
    """The message is a clause, such as "it printed 3 in place of 4"."""


def compare_calls(original: Outcome, patched: Outcome, may_round: bool) -> str:
    """How closely the kernels' results agree. They `may_round` otherwise under fastmath or in parallel."""
    if original.counts != patched.counts:
        raise Disagreement("it made other calls")
    closeness = BIT_FOR_BIT
    for old, new in zip_longest(
        *(sorted(one.summaries, key=lambda s: s.call) for one in (original, patched))
    ):
        if not (old and new) or (old.call, old.place, old.dtype) != (new.call, new.place, new.dtype):
            raise Disagreement(f"{(old or new).call} had other arguments")
        if old.digest != new.digest:
            if not (may_round and _is_close(old, new)):
                raise Disagreement(f"{old.place} had other values after {old.call}")
            closeness = TO_ROUNDING
    return closeness


def _is_close(old: Summary, new: Summary) -> bool:
    before, after = (np.array(one.values.split(), float) for one in (old, new))
    if not len(before) or before.shape != after.shape:
        return False
    scale = np.repeat(before[1::2], 2)  # each mean is followed by that of the magnitudes
    tolerance = np.sqrt(np.finfo(old.dtype).eps) * np.nan_to_num(scale, posinf=0)
    return bool(np.isclose(after, before, rtol=0, atol=tolerance, equal_nan=True).all())


def compare_outputs(originals: Sequence[Outcome], patched: Outcome, closeness: str) -> None:
    """What it printed and wrote, except for what differs among the original's own runs, and for timings."""
    printed = [one.output.splitlines() for one in originals]
    if len({(*map(_words, lines),) for lines in printed}) == 1:
        for old, new in zip_longest(printed[0], patched.output.splitlines(), fillvalue=""):
            if _words(old) != _words(new):
                raise Disagreement(f"it printed {new[:80]!r} in place of {old[:80]!r}")
    # A log also has warnings and progress bars, which come and go. So its lines are matched by their words.
    *before, after = (_by_words(f"{one.output}\n{one.log}") for one in (*originals, patched))
    for words, lines in after.items():
        if all(len(one.get(words, ())) == len(lines) for one in before):
            for *old_lines, new in zip(*(one[words] for one in before), lines):
                if not _has_the_same_numbers(old_lines, new, closeness):
                    raise Disagreement(f"it printed {new[:80]!r} in place of {old_lines[0][:80]!r}")
    for name, digest in originals[0].files.items():
        is_steady = all(one.files.get(name) == digest for one in originals)
        if is_steady and patched.files.get(name) != digest and closeness == BIT_FOR_BIT:
            raise Disagreement(f"it wrote other bytes to {name}")


def _words(line: str) -> str:
    return "".join(_NUMBER.sub("#", line).split())


def _by_words(text: str) -> dict[str, list[str]]:
    lines = defaultdict(list)
    for line in text.splitlines():
        lines[_words(line)].append(line)
    return lines


def _has_the_same_numbers(old: Sequence[str], new: str, closeness: str) -> bool:
    for *before, after in zip(*map(_NUMBER.findall, old), _NUMBER.finditer(new)):
        if after[0] not in before and len({*before}) == 1:
            is_rounding = bool(np.isclose(float(after[0]), float(before[0]), rtol=_ROUNDING, atol=0))
            is_timing = _UNIT.match(new, after.end()) or _LABEL.search(new[: after.start()])
            if not (closeness == TO_ROUNDING if is_rounding else is_timing):
                return False
    return True
