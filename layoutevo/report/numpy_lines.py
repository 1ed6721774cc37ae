"""What holds whole-array NumPy lines back, in words."""

from collections.abc import Sequence
from typing import NamedTuple

from layoutevo.result.profile import Profile
from layoutevo.simulate.explanation import LineCounts

SHORT_LOOPS, STRIDED, CONTIGUOUS = "short inner loops", "strided operands", "contiguous operands"
_SHORT_LOOP = 32  # elements; starting such a loop takes as long as running it
_HOT_SHARE, _MOST_LINES = 0.05, 5


class HotLine(NamedTuple):
    """`clause` follows the name of the `line`."""

    kind: str
    line: str
    clause: str


def is_of_numpy(profile: Profile) -> bool:
    return any(row.inner_loop for row in profile.lines)


def hot_lines(profile: Profile) -> list[HotLine]:
    """The statements that took the most time, each with its worst operand. All their lines have one share."""
    statements: dict[tuple[str, float], list[LineCounts]] = {}
    for row in sorted(profile.lines, key=lambda row: -row.time_share):
        statements.setdefault((row.line.rpartition(":")[0], row.time_share), []).append(row)
    hot = [rows for n, rows in enumerate(statements.values()) if not n or rows[0].time_share >= _HOT_SHARE]
    library = "CuPy" if profile.machine.gpu else "NumPy"
    return [_fault(rows, library) for rows in hot[:_MOST_LINES]]


def _fault(rows: Sequence[LineCounts], library: str) -> HotLine:
    row = max(rows, key=lambda one: one.accesses / max(one.inner_loop, 1))
    takes = f"takes {row.time_share:.0%} of the time"
    if row.inner_loop < _SHORT_LOOP:
        loop = f"{library} starts its inner loop anew for every {row.inner_loop} elements of {row.array}"
        return HotLine(SHORT_LOOPS, row.line, f"{takes}. {loop}")
    row = max(rows, key=lambda one: one.accesses * (1 / (one.used or 1) - 1))
    if row.used and row.used < 1:
        stride = abs(row.walks[0].stride or 0)
        steps = f"{library} steps {stride:,} bytes from one element of {row.array} to the next"
        return HotLine(STRIDED, row.line, f"{takes}. {steps}, and uses {row.used:.0%} of what it fetches")
    return HotLine(
        CONTIGUOUS,
        row.line,
        f"{takes}, in long loops over memory without gaps. A layout has little to add there",
    )
