"""Results and layouts as rich renderables. Users' text is always wrapped in `Text`, so it is never markup."""

from collections.abc import Iterable
from string import ascii_lowercase
from typing import Any

from rich import box
from rich.cells import cell_len, set_cell_size
from rich.console import Group
from rich.table import Table
from rich.text import Text

from layoutevo.layout import Layout, format_shape
from layoutevo.layout.picture import Corner, Moves, Strip, picture_of
from layoutevo.report import listing, wording
from layoutevo.report.steps import next_steps
from layoutevo.report.verdict import verdict_sentence
from layoutevo.result.profile import Profile
from layoutevo.result.record import Record

_COLOURS = (153, 223, 151, 218, 189, 229, 116, 216)
_LINE_BYTES, _COLUMNS = 64, 16


def plain_table(*headers: str) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for header in headers:
        table.add_column(header, overflow="fold")
    return table


def result_view(result: Record) -> Group:
    table = plain_table("", "layout", *wording.headers(result))
    for shown in wording.rows(result):
        row = shown.candidate
        chosen, layouts = wording.is_chosen(result, row), "\n".join(wording.layout_lines(result, row))
        cells = [shown.label + " *" * chosen, layouts, *wording.cells(result, shown)]
        table.add_row(*map(Text, cells), style="bold" if chosen else "")
    layouts = "; ".join(f"{name}: {layout}" for name, layout in result.layouts.items())
    lines = [f"* {layouts}"] * bool(layouts) + wording.details(result)
    verdict = [Text(verdict_sentence(result), "bold"), *map(Text, wording.why(result))]
    tried: list[Any] = ["", table, ""] if len(result.candidates) > 1 else []
    return Group(Text(wording.title(result), "bold"), *verdict, *tried, *map(Text, lines))


def steps_text(result: Record, source: str) -> list[str]:
    """Plain lines, which a terminal does not break, so that the code can be copied."""
    lines = ["", "What to do:"]
    for number, (sentence, code) in enumerate(next_steps(result, source), 1):
        lines += [f"{number}. {sentence}", *(f"    {line}".rstrip() for line in code)]
    return lines


def profile_view(profile: Profile) -> Group:
    listed = [Text(text, "" if is_source else "cyan") for text, is_source in listing.as_text(profile)]
    words = [Text(listing.title(profile), "bold"), *map(Text, listing.sentences(profile))]
    return Group(*words, *(["", *listed, "", Text(listing.legend(profile), "dim")] if profile.lines else ()))


def layout_view(layout: Layout, itemsize: int) -> Group:
    strip, moves, corner = picture_of(layout.geometry, itemsize, _LINE_BYTES, _COLUMNS)
    return Group(
        Text(f"{layout} for {format_shape(layout.shape)}: {layout.describe()}", "bold"),
        *(_strip_rows(strip) if strip else ()),
        *(_moves_rows(moves) if moves else ()),
        *(_corner_rows(corner) if corner else ()),
    )


def _corner_rows(corner: Corner) -> list[Text]:
    directions = ", ".join(f"axis {axis} {way}" for axis, way in zip(corner.axes[::-1], ("across", "down")))
    caption = (
        f"The first elements, {directions}. Letters are cache lines {corner.contents}, "
        "in memory order; a number is the place in one."
    )
    rows = [Text(caption)]
    for number, (lines, places) in enumerate(zip(corner.lines, corner.places)):
        labels = [[f"{_letters(line)}{place}" for line, place in zip(*row)] for row in zip(lines, places)]
        rows += [Text(f"Index {number} on axis {corner.axes[0]}")] * (len(corner.axes) > 2)
        rows += _grid(labels, lines % 7)  # seven colours, so that rows of eight or sixteen lines differ
    return [*rows, Text(f"{corner.distances}.")]


def _moves_rows(moves: Moves) -> list[Text]:
    caption = f"{moves.caption} (across), for each index on axis {moves.twist.by} (down)."
    return [Text(caption), *_grid(moves.targets.astype(str).tolist(), moves.targets)]


def _strip_rows(strip: Strip) -> list[Text]:
    """Roughly to scale: a byte takes a column, and more where a label needs them."""
    several, rows = len({line.group for line in strip.lines}) > 1, [Text(f"{strip.caption}.")]
    for before, line in zip([None, *strip.lines], strip.lines):
        if several and (not before or before.group != line.group):
            rows.append(Text(f"Group {line.group}"))
        names, numbers = Text(f"{line.number:>4} |"), Text("     |")
        for piece in line.pieces:
            width = max(piece.end - piece.start, cell_len(piece.name) + 1, len(piece.elements) + 1)
            names.append(set_cell_size(piece.name, width), _style(piece.member))
            numbers.append(piece.elements.ljust(width), _style(piece.member))
        rows += [names + "|", numbers + "|"]
    return rows


def _grid(labels: list[list[str]], colours: Iterable[Iterable[int]]) -> list[Text]:
    width = max(len(label) for row in labels for label in row) + 1
    return [
        Text.assemble(*((label.ljust(width), _style(n)) for label, n in zip(*row)), no_wrap=True)
        for row in zip(labels, colours)
    ]


def _style(number: int) -> str:
    return f"black on color({_COLOURS[number % len(_COLOURS)]})"


def _letters(number: int) -> str:
    return (_letters(number // 26 - 1) if number >= 26 else "") + ascii_lowercase[number % 26]
