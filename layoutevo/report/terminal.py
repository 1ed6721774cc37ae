"""Results and layouts as rich renderables. Users' text is always wrapped in `Text`, so it is never markup."""

from string import ascii_lowercase

from rich import box
from rich.console import Group
from rich.table import Table
from rich.text import Text

from layoutevo.layout import Layout, format_shape
from layoutevo.report import wording
from layoutevo.report.picture import corner
from layoutevo.result.record import Record

_COLOURS = (153, 223, 151, 218, 189, 229, 116)


def plain_table(*headers: str) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for header in headers:
        table.add_column(header, overflow="fold")
    return table


def result_view(result: Record) -> Group:
    table = plain_table("", "layout", *wording.headers(result))
    for row in wording.rows(result):
        chosen, layouts = wording.is_chosen(result, row), "\n".join(wording.layout_lines(result, row))
        cells = [row.label + " *" * chosen, layouts, *wording.cells(result, row)]
        table.add_row(*map(Text, cells), style="bold" if chosen else "")
    layouts = "; ".join(f"{name}: {layout}" for name, layout in result.layouts.items())
    lines = [f"* {layouts}"] * bool(layouts) + wording.details(result)
    return Group(
        Text(wording.title(result), "bold"), table, "", Text(result.sentence, "bold"), *map(Text, lines)
    )


def numpy_text(result: Record) -> list[str]:
    """Plain lines, which a terminal does not break, so that the code can be copied."""
    advice = wording.numpy_advice(result)
    return [line for sentence, code in advice for line in (sentence, *(f"    {one}" for one in code))]


def layout_view(layout: Layout, itemsize: int) -> Group:
    view = corner(layout, itemsize)
    labels = [
        [f"{_letters(line)}{offset % view.per_line}" for line, offset in zip(*row)]
        for row in zip(view.lines, view.offsets)
    ]
    width = max(len(label) for row in labels for label in row) + 1
    grid = [
        Text.assemble(
            *(
                (label.ljust(width), f"black on color({_COLOURS[n % len(_COLOURS)]})")
                for label, n in zip(*row)
            ),
            no_wrap=True,
        )
        for row in zip(labels, view.lines)
    ]
    directions = ", ".join(f"axis {axis} {way}" for axis, way in zip(view.axes[::-1], ("across", "down")))
    return Group(
        Text(f"{layout} for {format_shape(layout.shape)}: {layout.describe()}", "bold"),
        Text(
            f"The first elements, {directions}. A letter is a cache line of {view.per_line} elements, "
            "in memory order; a number is the place in it."
        ),
        *grid,
    )


def _letters(number: int) -> str:
    return (_letters(number // 26 - 1) if number >= 26 else "") + ascii_lowercase[number % 26]
