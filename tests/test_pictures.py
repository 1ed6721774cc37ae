"""Pictures of layouts show what the oracles say is in memory."""

import random
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from rich.console import Console

import layoutevo as le
from layoutevo.layout.picture import picture_of
from layoutevo.program import Buffer
from layoutevo.report.terminal import layout_view
from tests.support import all_addresses, all_offsets, layouts, made_up_result, random_layout, random_record


def in_terminal(text, shape=None):
    console = Console(record=True, width=120)
    console.print(layout_view(le.Layout.parse(text, shape), 4))
    return [" ".join(line.replace("|", " ").split()) for line in console.export_text().splitlines()]


@given(layouts() | layouts(twisted=True))
def test_the_corner_has_each_elements_line_and_place(layout):
    corner = picture_of(layout.geometry, 8, 64, 32).corner
    ends = dict(zip(corner.axes[::-1], corner.lines.shape[::-1]))
    offsets = all_offsets(layout)[
        tuple(slice(ends.get(axis, 1)) for axis in range(len(layout.shape)))
    ].ravel()
    np.testing.assert_array_equal(corner.places.ravel(), offsets % 8)
    np.testing.assert_array_equal(corner.lines.ravel(), np.unique(offsets // 8, return_inverse=True)[1])


@given(st.integers(0, 2**32).map(random.Random), st.sampled_from([32, 64, 128]))
def test_the_strip_gives_each_byte_to_its_field(rng, width):
    record = random_record(rng)
    grouped = random_layout(rng, (rng.randint(1, 70),), fields=record.names)
    layout = replace(le.Layout.parse("C", grouped.shape), groups=grouped.groups)
    addresses, size = all_addresses(layout, record)
    owners = [None] * (size + width)
    for name, firsts in addresses.items():
        for element, first in enumerate(firsts):
            owners[first : first + record[name].itemsize] = [(name, element)] * record[name].itemsize
    strip = picture_of(layout.geometry, 4, width, 32, record).strip
    starts = {line.group: addresses[line.pieces[0].name][0] for line in strip.lines if line.number == 0}
    for line in strip.lines:
        held = owners[starts[line.group] + line.number * width :][:width]
        for piece in line.pieces:
            assert (held[piece.start], held[piece.end - 1]) == (
                (piece.name, piece.first),
                (piece.name, piece.last),
            )
            assert {one[0] for one in held[piece.start : piece.end] if one} == {piece.name}
        assert all(any(p.start <= n < p.end for p in line.pieces) for n, one in enumerate(held) if one)
    assert {piece.name for line in strip.lines for piece in line.pieces} == {*record.names}


def test_the_terminal_shows_each_form():
    assert "2 3 0 1" in in_terminal("xor=1,0,4,2/C")
    assert "3 0 1 2" in in_terminal("skew=1-0/C", (4, 4))
    rows = in_terminal("C@x,y*8|[red],b")
    assert rows[rows.index("Group 0") + 1 :][:2] == ["0 x y", "0-7 0-7"]
    assert rows[rows.index("Group 1") + 1].startswith("0 [red] b [red] b")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("text", "titles"),
    [
        ("skew=1+0/F", ["Where the skew moves each index", "Joined: cache lines of 16 elements"]),
        ("xor=1,0,4,2/C", ["Where the swizzle moves each run of 16", "Outlined"]),
        ("C@$a^{$,<b>", ["Cache lines of 64 bytes"]),
        ("1,0/C@x|y", ["Cache lines of 64 bytes", "Outlined: cache lines that hold x"]),
    ],
)
def test_an_image_has_a_panel_for_each_part_and_shows_in_a_notebook(text, titles):
    layout = le.Layout.parse(text, (64, 64) if "@" not in text else None)
    panels = le.plots.layout(layout).axes
    assert len(panels) == len(titles) and all(map(str.startswith, (p.get_title() for p in panels), titles))
    assert "data:image/svg+xml" in (html := layout._repr_html_()) and "<b>" not in html


def test_the_report_draws_merged_arrays_once_and_fields_at_their_own_sizes(monkeypatch):
    merged, records = le.Layout.parse("C@A,B", (50,)), np.zeros(50, [("x", "f8"), ("spin", "i2", 3)])
    result = made_up_result({"B": merged, "A": merged, "P": le.Layout.parse("C@x", (50,))})
    arrays = result.arrays | {"A": Buffer.of(np.zeros(50, "u1")), "P": Buffer.of(records)}
    drawn, draw = [], le.plots.layout
    monkeypatch.setattr(le.plots, "layout", lambda *given: drawn.append(given[3]) or draw(*given))
    assert "<h3>B, A</h3>" in le.html_report(replace(result, arrays=arrays))
    assert drawn == [None, np.dtype([("B", "f4"), ("A", "u1")]), records.dtype, records.dtype]
