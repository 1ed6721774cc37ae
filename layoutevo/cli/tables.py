"""CSV files of layouts, as ALEX, this program or a spreadsheet saves them."""

import csv
import re
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice

from layoutevo.errors import InputError
from layoutevo.files import PathLike, read_text

_LAYOUT_HEADERS = ("layout", "individual", "chromosome")
_PER_ARRAY = "layout "
MAX_ROWS = 100_000
_MOST_TITLE_ROWS = 1000  # above the header
_SPREADSHEET_DIGITS = 15  # of a number, a spreadsheet keeps this many, and turns the rest into zeros
_AS_TEXT = "Write the layouts with commas, as in 0,0,1,1, or import their column as text."


@dataclass(frozen=True)
class LayoutRow:
    layout: str
    pattern: str = ""


def is_csv(argument: str) -> bool:
    return argument.lower().endswith((".csv", ".tsv"))


def read_layouts(path: PathLike) -> list[LayoutRow]:
    """The rows below the first that names a layout column. Title rows and blank rows are passed over."""
    lines = dict(islice(_filled_lines(read_text(path)), MAX_ROWS + _MOST_TITLE_ROWS + 1))
    if len(lines) > MAX_ROWS + _MOST_TITLE_ROWS:
        raise InputError(f"{path} has more than {MAX_ROWS} rows. Give from 1 to {MAX_ROWS} layouts.")
    try:
        for delimiter in ";\t,":
            top = [cells for _, cells in islice(_records(lines, delimiter), _MOST_TITLE_ROWS)]
            for n, header in enumerate(top):
                if _is_header(header, top[n + 1 : n + 20]):
                    return _rows(path, header, islice(_records(lines, delimiter), n + 1, None), delimiter)
    except csv.Error as error:
        raise InputError(f"{path} is not valid CSV ({error}). Save it again as CSV.") from None
    raise InputError(f"{path} has no header row with a column named layout or individual. Add one.")


def _is_header(cells: list[str], following: list[list[str]]) -> bool:
    def names(row: list[str]) -> bool:
        return any(cell.lower() in _LAYOUT_HEADERS for cell in row)

    # A title such as "Layout study" looks like the column of one array, but has no fitness beside it.
    per_array = any(cell.lower().startswith(_PER_ARRAY) for cell in cells) and "fitness" in map(
        str.lower, cells
    )
    return (names(cells) or per_array) and not any(map(names, following))


def _filled_lines(text: str) -> Iterator[tuple[int, str]]:
    """Each after its number. A spreadsheet can save a million lines that hold only delimiters."""
    number = 1
    for blanks, line in map(re.Match.groups, re.finditer(r"((?>[\s,;]*\n)?)(.*\n?)", text)):
        number += blanks.count("\n")
        yield number, line
        number += 1


def _records(lines: dict[int, str], delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """The cells of each row, after the number of its last line."""
    numbers, reader = [*lines], csv.reader(lines.values(), delimiter=delimiter)
    return ((numbers[reader.line_num - 1], [*map(str.strip, record)]) for record in reader)


def _rows(
    path: PathLike, header: list[str], records: Iterable[tuple[int, list[str]]], delimiter: str
) -> list[LayoutRow]:
    keys, rows = [cell.lower() for cell in header], {}
    single = next((key for key in _LAYOUT_HEADERS if key in keys), None)
    for line, record in records:
        if not any(record):
            continue
        if len(keys) == 1:
            record = [delimiter.join(record)]
        if any(record[len(keys) :]):
            raise InputError(
                f"Row {line} of {path} has more cells than the header. Put each layout in quotes."
            )
        cells = dict(zip(keys, record))
        arrays = [
            f"{name[len(_PER_ARRAY) :]}: {cell}"
            for name, cell in zip(header, record)
            if name.lower().startswith(_PER_ARRAY)
        ]
        if not (layout := cells.get(single, "") if single else "; ".join(arrays)):
            raise InputError(f"Row {line} of {path} has no layout. Fill it in or remove the row.")
        rows[line] = LayoutRow(layout, cells.get("pattern", ""))
    if not 0 < len(rows) <= MAX_ROWS:
        raise InputError(f"{path} has {len(rows)} layouts. Give from 1 to {MAX_ROWS}.")
    _check_for_lost_digits(path, rows)
    return [*rows.values()]


def _check_for_lost_digits(path: PathLike, rows: dict[int, LayoutRow]) -> None:
    """A spreadsheet takes 001101 for the number 1101, which is a chromosome too, but of another shape."""
    for line, row in rows.items():
        if re.fullmatch(r"[0-9][.,]?[0-9]*e\+?[0-9]+", row.layout.lower()):
            raise InputError(f"Row {line} of {path} has the number {row.layout} for a layout. {_AS_TEXT}")
    bare = {line: row for line, row in rows.items() if re.fullmatch("[0-9]+", row.layout)}
    if not bare or any(re.match("0.", row.layout) for row in bare.values()):
        return  # one leading zero shows that the column was kept as text
    sizes = Counter((row.pattern, *sorted(row.layout)) for row in bare.values())
    patterns = Counter(row.pattern for row in bare.values())
    for line, row in bare.items():
        bits = [row.layout.count(str(axis)) for axis in range(max(int(max(row.layout)), 1) + 1)]
        # Lost digits leave axes with unequal bits, and would hardly do so alike in every row.
        agreed = 1 < sizes[row.pattern, *sorted(row.layout)] == patterns[row.pattern]
        rounded = set(row.layout[_SPREADSHEET_DIGITS:]) == {"0"} and bits[0] > min(bits)
        if (bits[0] < max(bits) or rounded or not min(bits)) and not agreed:
            raise InputError(
                f"Row {line} of {path} has the layout {row.layout}, which seems to have lost digits, such as "
                f"its leading zeros, in a spreadsheet. {_AS_TEXT}"
            )
    warnings.warn(
        f"No layout in {path} starts with 0. If a spreadsheet dropped leading zeros, they now stand for "
        f"smaller arrays. {_AS_TEXT}",
        stacklevel=1,
    )
