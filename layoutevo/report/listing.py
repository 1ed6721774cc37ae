"""A profile as a listing: the source, and below each line what it does to each array."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from layoutevo.report.causes import swap_advice
from layoutevo.report.devices import words_for
from layoutevo.report.limits import advice_in_words, main_causes
from layoutevo.report.numbers import count_in_words, duration
from layoutevo.report.numpy_code import printable
from layoutevo.report.remarks import sentence_on
from layoutevo.report.wording import with_its_size
from layoutevo.result.profile import Profile
from layoutevo.simulate.explanation import LineCounts, Walk

_MOST_STRIDES = 3
_NUMBER_WIDTH = 5
_SAMPLED = " The counts come from a sample. A phase with under 3% of the accesses is rough, or missing."


class ListedLine(NamedTuple):
    """`file` is named where it changes, or where lines were left out. Each of `rows` fits the `headers`.

    `share` is the line's part of the measured time, if it has one.
    """

    file: str
    number: str
    text: str
    rows: list[list[str]]
    line: str
    share: str


def title(profile: Profile) -> str:
    layouts = "; ".join(f"{name}: {text}" for name, text in profile.layouts.items())
    subject = with_its_size(profile.name, profile.arrays)
    how = "on" if profile.explanation.diagnosis else "simulated for"
    return f"{subject}, {how} {profile.machine.name}" + f", with {layouts}" * bool(layouts)


def sentences(profile: Profile) -> list[str]:
    """What costs the most, and any change of the code that would help."""
    if not (found := main_causes(profile)):
        fine = "The accesses that were traced are not at fault, but some are missing."
        return [
            fine if profile.lines else f"{profile.name} makes no access that can be traced.",
            *map(sentence_on, profile.remarks),
        ]
    swaps = [*filter(None, (swap_advice(profile, one) for one in found))]
    return [
        *(one.sentence for one in found),
        *swaps[:1],
        *advice_in_words(profile),
        *map(sentence_on, profile.remarks),
    ]


def headers(profile: Profile) -> list[str]:
    words, misses = words_for(profile.machine), [f"{cache.name} misses" for cache in profile.machine.caches]
    misses += ["conflicts", "page misses"] * words.has_conflicts
    return ["array", words.accesses, *words.ratios.values(), *misses, words.used, words.stride]


def legend(profile: Profile) -> str:
    text = words_for(profile.machine).legend + _SAMPLED * profile.explanation.is_sampled
    if not (diagnosis := profile.explanation.diagnosis):
        return text
    time = duration(sum(diagnosis.seconds.values())) + " on one thread" * diagnosis.is_parallel
    return f"The margin has each line's share of the measured {time}. The counts are simulated. {text}"


def listed_lines(profile: Profile) -> Iterator[ListedLine]:
    """A line whose text is not known still has its counts."""
    lines = dict.fromkeys([*profile.source, *(row.line for row in profile.lines)])
    places = [(file, int(number or 0), line) for line in lines for file, _, number in [line.rpartition(":")]]
    files, before = {file: n for n, file in enumerate(dict.fromkeys(one[0] for one in places))}, ("", -1)
    by_line = defaultdict(list)
    for row in profile.lines:
        by_line[row.line].append(row)
    for file, number, line in sorted(places, key=lambda place: (files[place[0]], place[1])):
        rows = [_cells(profile, row) for row in by_line[line]]
        part = diagnosis.share(line) if (diagnosis := profile.explanation.diagnosis) else 0
        share = f"{part:.0%}" if round(part, 2) else ""
        heading = "" if before == (file, number - 1) else file if file != before[0] else "…"
        yield ListedLine(heading, str(number or ""), profile.source.get(line, ""), rows, line, share)
        before = file, number


def as_text(profile: Profile) -> list[tuple[str, bool]]:
    """The lines of the listing, each with whether it is the user's own."""
    listed, heads = [*listed_lines(profile)], headers(profile)
    margin = len("100%") * any(one.share for one in listed)
    widths = [max(map(len, column)) for column in zip(heads, *(row for one in listed for row in one.rows))]

    def aligned(cells: list[str]) -> tuple[str, bool]:
        parts = [cells[0].ljust(widths[0]), *map(str.rjust, cells[1:], widths[1:])]
        return f"{'':{margin + _NUMBER_WIDTH}}  | {'  '.join(parts)}", False

    text = [aligned(heads)]
    for one in listed:
        text += [(one.file, False)] * bool(one.file)
        text += [
            (f"{one.share:>{margin}}{one.number:>{_NUMBER_WIDTH}}  {printable(one.text)}".rstrip(), True),
            *map(aligned, one.rows),
        ]
    return text


def _cells(profile: Profile, row: LineCounts) -> list[str]:
    words = words_for(profile.machine)
    ratios = ["" if (ratio := getattr(row, name)) is None else f"{ratio:.3g}" for name in words.ratios]
    misses = [count_in_words(row.misses[c.name]) if row.misses else "" for c in profile.machine.caches]
    if words.has_conflicts:
        level, share = profile.conflicts(row)
        misses += [f"{share:.0%} in {level}" if round(share, 2) else "0%", count_in_words(row.page_misses)]
    used = "" if row.used is None else f"{row.used:.0%}"
    strides = ", ".join(map(_stride, row.walks[:_MOST_STRIDES]))
    return [row.name, count_in_words(row.accesses), *ratios, *misses, used, strides]


def _stride(walk: Walk) -> str:
    return "varies" if walk.stride is None else str(walk.stride)
