"""Whatever they are fed, the parsers give a value or our own error."""

import contextlib
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import layoutevo as le
from layoutevo.cli.tables import LayoutRow, read_layouts
from layoutevo.layout import parse_shape
from layoutevo.machine import find_machine
from layoutevo.machine.yaml_file import format_machine, parse_machine
from layoutevo.report import wording
from layoutevo.result.document import parse_record
from tests.support import ROOT

MACHINE = format_machine(find_machine("h100"))
RESULT = (ROOT / "tests/fixtures/result-v1.json").read_text()
PIECES = st.sampled_from(
    [*"0123,/+x×-[]{}:&*!\n .", "C", "F", "cell/", "axes=", "morton", "9" * 30, "²", "٣", "1e999", "null"]
)
TEXT = st.text(max_size=12) | st.lists(PIECES, max_size=10).map("".join)
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXT, inner, max_size=2),
    max_leaves=4,
)


@settings(max_examples=600)
@given(TEXT, st.none() | st.lists(st.integers(1, 40), min_size=1, max_size=4))
def test_layouts_and_shapes(text, shape):
    with contextlib.suppress(le.InputError):
        assert min(parse_shape(text)) > 0
    with contextlib.suppress(le.InputError):
        layout = le.Layout.parse(text, shape)
        assert le.Layout.parse(str(layout), layout.shape) == layout


@pytest.mark.slow
@settings(max_examples=400)
@given(st.integers(0, len(MACHINE)), st.integers(0, 12), TEXT)
def test_machines(start, length, text):
    with contextlib.suppress(le.InputError):
        machine = parse_machine(MACHINE[:start] + text + MACHINE[start + length :], "m")
        assert all(cache.sets > 0 and cache.ways > 0 for cache in machine.caches)


@pytest.mark.slow
@settings(max_examples=400)
@given(st.randoms(use_true_random=False), JSON)
def test_results(rng, value):
    node = document = json.loads(RESULT)
    while True:
        key = rng.choice([*node] if isinstance(node, dict) else range(len(node)))
        if not (isinstance(node[key], dict | list) and node[key] and rng.random() < 0.8):
            break
        node = node[key]
    node[key] = value
    with contextlib.suppress(le.InputError):
        result = le.Result.of(parse_record(json.dumps(document)))
        assert wording.rows(result) and result.sentence and isinstance(wording.details(result), list)


@pytest.mark.parametrize(
    "text",
    [
        'pattern,layout\nMMijk,"1,0"\nMMijk,F\n',
        "\ufeffLayout study;\r\n;\r\nPattern;LAYOUT\r\nMMijk;1,0\r\n\r\nMMijk;F\r\n;\r\n",
        "sep=\t\n pattern \tlayout\tfitness\nMMijk\t1,0\t0,5\nMMijk\tF\t1\n",
    ],
)
def test_csv_as_spreadsheets_save_it(tmp_path, text):
    (tmp_path / "l.csv").write_bytes(text.encode())
    assert read_layouts(tmp_path / "l.csv") == [LayoutRow("1,0", "MMijk"), LayoutRow("F", "MMijk")]


@pytest.mark.parametrize("text", ['layout\n"1,0"\n', "layout\n1,0\n", 'individual,fitness\n"1,0",0.5\n'])
def test_csv_with_no_pattern(tmp_path, text):
    (tmp_path / "l.csv").write_text(text)
    assert read_layouts(tmp_path / "l.csv") == [LayoutRow("1,0")]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"a,b\n1,2", "no header row"),
        (b"layout,fitness\n1,0,1,0,0.5", "Row 2 .* quotes"),
        ("layout\nF".encode("utf-16"), "not UTF-8"),
        (b"layout\n", "0 layouts"),
    ],
)
def test_bad_csv_is_explained(tmp_path, content, message):
    (tmp_path / "l.csv").write_bytes(content)
    with pytest.raises(le.InputError, match=message):
        read_layouts(tmp_path / "l.csv")


@pytest.mark.parametrize("bare", ["110010", "001101", "0011/F+16", "210", "01" * 12])
def test_commas_between_axes_may_be_left_out(bare):
    axes, slash, grid = bare.partition("/")
    assert le.Layout.parse(bare) == le.Layout.parse(",".join(axes) + slash + grid)


def test_lost_leading_zeros_do_not_fit_the_shape():
    with pytest.raises(le.InputError, match="leading zeros"):
        le.Layout.parse("1101", (8, 8))


def layouts_in(tmp_path, cells):
    (tmp_path / "l.csv").write_text("\n".join(["layout", *cells]))
    return [row.layout for row in read_layouts(tmp_path / "l.csv")]


@pytest.mark.parametrize(
    "cells", [["1101"], ["110010", "1101"], ["1"], ["1.1001E+21"], ["10" * 7 + "1" + "0" * 7]]
)
def test_chromosomes_that_a_spreadsheet_took_for_numbers_are_refused(tmp_path, cells):
    with pytest.raises(le.InputError, match=f"Row {len(cells) + 1} .* with commas"):
        layouts_in(tmp_path, cells)


@pytest.mark.filterwarnings("error")
def test_chromosomes_without_commas_are_read_with_a_note_if_zeros_may_be_lost(tmp_path):
    assert layouts_in(tmp_path, ["1101", "0111"]) == ["1101", "0111"]
    for cells in (["110010"], ["1101", "1110"]):
        with pytest.warns(UserWarning, match="leading zeros"):
            assert layouts_in(tmp_path, cells) == cells
