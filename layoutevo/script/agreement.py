"""Whether a patched script did what the original does.

There is one excuse for a difference: the same word, number or byte also varies among the original's runs.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import suppress
from decimal import Decimal
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from layoutevo.measure.check import BIT_FOR_BIT
from layoutevo.measure.tolerance import agrees, relative_rounding
from layoutevo.script.contents import Part, parts_of
from layoutevo.script.observer import Summary
from layoutevo.script.runs import Outcome

T = TypeVar("T")

TO_ROUNDING = "to within rounding"
_TOKEN = re.compile(r"[-+]?\w+(?:\.\w+)*(?:(?<=\d[eE])[-+]\d+)?|\S")  # a word, a number or a mark
_LINE_NUMBER = re.compile(r'(?<=\.py)(:|", line )\d+')  # a patch moves the lines that a log names
_WORD_OF_A_PATH = re.compile(r"[^\W_]+")
_SHOWN_CHARACTERS = 80


class Disagreement(Exception):
    """The message is a clause, such as "it printed 3 in place of 4"."""


def compare_calls(original: Outcome, patched: Outcome, may_round: bool) -> str:
    """How closely the kernels' results agree. They `may_round` otherwise under fastmath or in parallel.

    A patch may call a second entry of a kernel, on packed arrays. Only the outputs can vouch for such calls.
    """
    if patched.counts.keys() <= original.counts.keys() and patched.counts != original.counts:
        raise Disagreement("it made other calls")
    replaced = tuple(
        f" of {key.rpartition('.')[2]}" for key, n in original.counts.items() if patched.counts.get(key) != n
    )
    before, after = (
        _grouped(run.summaries, lambda one: (one.call, one.place, one.dtype, one.digest.rpartition(" ")[0]))
        for run in (original, patched)
    )
    closeness = BIT_FOR_BIT
    for old, new in (pair for key in before for pair in zip(before[key], after.get(key, ()))):
        if old.digest != new.digest and not old.call.endswith(replaced):
            if not (may_round and _is_close(old, new)):
                raise Disagreement(f"{old.place} had other values after {old.call}")
            closeness = TO_ROUNDING
    return closeness


def _is_close(old: Summary, new: Summary) -> bool:
    if not old.values:
        return False
    before, after = (np.array(one.values.split(), np.finfo(old.dtype).dtype) for one in (old, new))
    return agrees(before, after, None, rounding=True)


def compare_outputs(originals: Sequence[Outcome], patched: Outcome, may_round: bool = False) -> None:
    """All that it printed, and every file that it created, changed or deleted."""
    _compare_lines([one.output for one in originals], patched.output, "it printed", may_round)
    _compare_lines([one.log for one in originals], patched.log, "it logged", may_round)
    for names, name in _matched_files([[*one.files] for one in originals], [*patched.files]):
        olds = [one.files[old] for one, old in zip(originals, names)]
        state, content = patched.files[name]
        _compare_lines([[one.state] for one in olds], [state], f"it left {name} as")
        if content and content not in (contents := {one.content for one in olds}):
            _compare_contents(tuple(sorted(filter(None, contents))), content, name, may_round)


def _matched_files(olds: list[list[Path]], new: list[Path]) -> Iterator[tuple[list[Path], Path]]:
    """Files whose names vary, as with a date in them, are matched by the words that stay."""
    steady = set.intersection(*map(set, olds))
    words = set.intersection(
        *({word for name in one if name not in steady for word in _words_of(name)} for one in olds)
    )

    def key(name: Path) -> Hashable:
        return name if name in steady else tuple(word for word in _words_of(name) if word in words)

    return _matched(olds, new, key, "it also changed {}", "it did not write {}")


def _words_of(name: Path) -> list[str]:
    return _WORD_OF_A_PATH.findall(str(name))


@cache  # a content's path is its digest, and most runs leave the same
def _compare_contents(olds: tuple[Path, ...], new: Path, name: Path, may_round: bool) -> None:
    *before, after = (parts_of(one.read_bytes()) for one in (*olds, new))
    other_values = f"it wrote other values to {name}"
    for keys, key in _matched([[*one] for one in before], [*after], str, other_values, other_values):
        parts: list[Any] = [one[old] for one, old in zip(before, keys)]
        if len({_kind_of(part) for part in parts}) > 1:
            continue
        if _kind_of(parts[0]) != _kind_of(part := after[key]):
            raise Disagreement(other_values)
        if isinstance(part, list):
            _compare_lines(parts, part, f"it wrote to {name}", may_round)
        elif not (
            _has_what_is_shared(parts, part)
            or (may_round and _is_rounded(parts[0], part, after.get(f"{key} type")))
        ):
            raise Disagreement(other_values)


def _kind_of(part: Part) -> str:
    return "lines" if isinstance(part, list) else part.dtype.str


def _compare_lines(
    olds: Sequence[Sequence[str]], new: Sequence[str], doing: str, may_round: bool = False
) -> None:
    if new in olds:
        return
    if olds.count(olds[0]) < len(olds) and len({(*sorted(one),) for one in olds}) == 1:
        olds, new = [sorted(olds[0])], sorted(new)  # workers print in any order
    if len({*map(len, olds)}) == 1:
        words = set[str]()
    else:  # progress is shown by the clock, so lines are matched by their words and not by their positions
        words = set.intersection(*({word for line in one for word in _tokens(line)} for one in olds))

    def key(line: str) -> Hashable:
        return tuple(word for word in _tokens(line) if word in words and word.isalpha()) if words else ()

    for lines, line in _matched(olds, new, key, f"{doing} the extra line {{}}", f"{doing} no line {{}}"):
        if line not in lines:
            *before, after = (np.array(_tokens(one), object) for one in (*lines, line))
            for n, (old, word) in enumerate(zip(before[0], after) if may_round else ()):
                after[n] = old if _is_rounded_text(old, word) else word
            if not _has_what_is_shared(before, after):
                shown, expected = (one[:_SHOWN_CHARACTERS] for one in (line, lines[0]))
                raise Disagreement(f"{doing} {shown!r} in place of {expected!r}")


def _is_rounded(old: np.ndarray, new: np.ndarray, description: Any) -> bool:
    dtype = str(description[0]).partition(" ")[0] if description else ""
    is_floats = dtype.startswith(("float", "complex")) and old.shape == new.shape
    return is_floats and agrees(old.view(dtype), new.view(dtype), None, rounding=True)


def _is_rounded_text(old: str, new: str) -> bool:
    """Text does not show a number's type, so it may be single precision. Its last digit may flip too."""
    with suppress(ArithmeticError, ValueError):
        a, b = Decimal(old), Decimal(new)
        last_digit = Decimal(1).scaleb(min(int(one.as_tuple().exponent) for one in (a, b)))
        return "." in old + new and abs(a - b) <= max(
            last_digit, abs(a) * Decimal(relative_rounding(np.dtype("f4")))
        )
    return False


def _tokens(line: str) -> list[str]:
    return _TOKEN.findall(_LINE_NUMBER.sub("", line))


def _matched(
    olds: Sequence[Sequence[T]], new: Sequence[T], key: Callable[[T], Hashable], more: str, fewer: str
) -> Iterator[tuple[list[T], T]]:
    """Each item of the patched run with its match in every original run, in order among those of one key.

    Where the originals differ in the number of items, the first ones and the last one are matched.
    The messages for `more` and `fewer` items have `{}` where the item goes.
    """
    *before, after = (_grouped(items, key) for items in (*olds, new))
    for one_key in {**before[0], **after}:
        groups, ours = [one.get(one_key, []) for one in before], after.get(one_key, [])
        counts = {*map(len, groups)}
        yield from ((matches, item) for *matches, item in zip(*groups, ours))
        if len(counts) == 1 and len(ours) > min(counts):
            raise Disagreement(_filled(more, ours[min(counts)]))
        if len(ours) < min(counts) and (len(counts) == 1 or not ours):
            raise Disagreement(_filled(fewer, groups[0][len(ours)]))
        if len(counts) > 1 and min(counts):
            yield [group[-1] for group in groups], ours[-1]


def _filled(message: str, item: Any) -> str:
    return message.replace("{}", repr(item[:_SHOWN_CHARACTERS]) if isinstance(item, str) else str(item))


def _grouped(items: Sequence[T], key: Callable[[T], Hashable]) -> Mapping[Hashable, list[T]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups


def _has_what_is_shared(olds: Sequence[np.ndarray], new: np.ndarray) -> bool:
    """Whether `new` has every element that the `olds` share. If their lengths vary, those at both ends."""

    def shared(rows: Sequence[np.ndarray]) -> np.ndarray:
        shortest = min(map(len, rows))
        return np.logical_and.reduce([row[:shortest] == rows[0][:shortest] for row in rows])

    if len({*map(len, olds)}) == 1:
        return len(new) == len(olds[0]) and not (shared(olds) & (new != olds[0])).any()
    for step in (1, -1):
        count = np.append(shared([one[::step] for one in olds]), False).argmin()
        if not np.array_equal(new[::step][:count], olds[0][::step][:count]):
            return False
    return True
