"""A profile as a listing: the source, and below each line what it does to each array."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from layoutevo.layout import format_shape
from layoutevo.report.causes import findings, swap_advice
from layoutevo.report.numpy_code import printable
from layoutevo.result.profile import Profile
from layoutevo.simulate.explanation import LineCounts, Walk

_SUFFIXES = ("", "k", "M", "G", "T", "P")
_MOST_STRIDES = 3
_NUMBER_WIDTH = 5
_SAMPLED = " The counts come from a sample. A phase with under 3% of the accesses is rough, or missing."


class ListedLine(NamedTuple):
    """`file` is named where it changes, or where lines were left out. Each of `rows` fits the `headers`."""

    file: str
    number: str
    text: str
    rows: list[list[str]]
    line: str


def title(profile: Profile) -> str:
    largest = max(profile.arrays.values(), key=lambda array: array.nbytes, default=None)
    elements = largest and ("records" if largest.fields else largest.dtype)
    size = f", {format_shape(largest.shape)} {elements}" if largest else ""
    layouts = "; ".join(f"{name}: {text}" for name, text in profile.layouts.items())
    return f"{profile.name}{size}, simulated for {profile.machine.name}" + f", with {layouts}" * bool(layouts)


def sentences(profile: Profile) -> list[str]:
    """What costs the most, and any change of the loops that would help."""
    if not (found := findings(profile)):
        fine = "The accesses that were traced are not at fault, but some are missing."
        return [
            fine if profile.lines else f"{profile.name} makes no access that can be traced.",
            *profile.notes,
        ]
    return [
        *(one.sentence for one in found),
        *filter(None, [swap_advice(profile, found[0])]),
        *profile.notes,
    ]


def headers(profile: Profile) -> list[str]:
    misses = [f"{cache.name} misses" for cache in profile.machine.caches]
    if profile.machine.gpu:
        each = ["sectors each", "lines each", "bank passes"]
        return ["array", "requests", *each, *misses, "sector used", "thread stride"]
    return ["array", "accesses", *misses, "conflicts", "page misses", "line used", "inner stride"]


def legend(profile: Profile) -> str:
    if profile.machine.gpu:
        return (
            "A request is one access by a warp. Sectors have 32 bytes and lines 128. Misses count sectors. "
            "The stride is in bytes, from one thread to the next."
        )
    return (
        "Conflicts are misses that would go if a line could use any cache set, in the costliest level. "
        "The stride is in bytes, from one turn of the inner loop to the next."
    ) + _SAMPLED * profile.explanation.is_sampled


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
        heading = "" if before == (file, number - 1) else file if file != before[0] else "…"
        yield ListedLine(heading, str(number or ""), profile.source.get(line, ""), rows, line)
        before = file, number


def as_text(profile: Profile) -> list[tuple[str, bool]]:
    """The lines of the listing, each with whether it is the user's own."""
    listed, heads = [*listed_lines(profile)], headers(profile)
    widths = [max(map(len, column)) for column in zip(heads, *(row for one in listed for row in one.rows))]

    def aligned(cells: list[str]) -> tuple[str, bool]:
        parts = [cells[0].ljust(widths[0]), *map(str.rjust, cells[1:], widths[1:])]
        return f"{'':{_NUMBER_WIDTH}}  | {'  '.join(parts)}", False

    text = [aligned(heads)]
    for one in listed:
        text += [(one.file, False)] * bool(one.file)
        text += [
            (f"{one.number:>{_NUMBER_WIDTH}}  {printable(one.text)}".rstrip(), True),
            *map(aligned, one.rows),
        ]
    return text


def count_in_words(count: float) -> str:
    """Whole below ten thousand, and otherwise to three figures."""
    power = min((len(f"{float(f'{count:.3g}'):.0f}") - 1) // 3, len(_SUFFIXES) - 1) if count >= 1e4 else 0
    return f"{count / 1000**power:.3g}{_SUFFIXES[power]}" if power else f"{count:.0f}"


def _cells(profile: Profile, row: LineCounts) -> list[str]:
    misses = [count_in_words(row.misses[c.name]) if row.misses else "" for c in profile.machine.caches]
    ending = [
        "" if row.used is None else f"{row.used:.0%}",
        ", ".join(map(_stride, row.walks[:_MOST_STRIDES])),
    ]
    if profile.machine.gpu:
        each = ["" if one is None else f"{one:.3g}" for one in (row.sectors, row.cache_lines, row.passes)]
        return [row.name, count_in_words(row.accesses), *each, *misses, *ending]
    level, share = profile.conflicts(row)
    conflicts = f"{share:.0%} in {level}" if round(share, 2) else "0%"
    return [
        row.name,
        count_in_words(row.accesses),
        *misses,
        conflicts,
        count_in_words(row.page_misses),
        *ending,
    ]


def _stride(walk: Walk) -> str:
    return "varies" if walk.stride is None else str(walk.stride)
