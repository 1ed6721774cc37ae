"""Edited files as a patch."""

import io
import os
from collections.abc import Iterator, Mapping
from difflib import SequenceMatcher
from pathlib import Path
from typing import Any


class _Matcher(SequenceMatcher[bytes]):
    """A copy of a function ends as the function does. It should still show as one whole new function."""

    def __init__(self, old: list[bytes], new: list[bytes]) -> None:
        super().__init__(None, old, new, autojunk=False)
        self._new = new

    def get_opcodes(self) -> Any:
        codes: list[list[Any]] = [[*one] for one in super().get_opcodes()]
        for before, added, after in zip(codes, codes[1:], codes[2:]):
            if added[0] == "insert":
                shift = self._shift_to_a_blank_line(
                    added[3], added[4], before[4] - before[3], after[4] - after[3]
                )
                before[2], before[4], after[1], after[3] = (
                    n + shift for n in (before[2], before[4], after[1], after[3])
                )
                added[1:] = [n + shift for n in added[1:]]
        return [tuple(one) for one in codes]

    def _shift_to_a_blank_line(self, start: int, end: int, room_above: int, room_below: int) -> int:
        """How far the added lines can slide among equal ones, so that they start or end with a blank line."""
        lines, up, down = self._new, 0, 0
        while down < room_below and lines[start + down] == lines[end + down]:
            down += 1
        while up < room_above and lines[start - up - 1] == lines[end - up - 1]:
            up += 1
        fitting = (
            n for n in range(-up, down + 1) if not (lines[start + n].strip() and lines[end + n - 1].strip())
        )
        return min(fitting, key=abs, default=0)


def unified_diff(files: Mapping[Path, bytes], folder: Path) -> bytes:
    """For `patch -p1` in the folder."""
    lines = []
    for path, content in sorted(files.items()):
        name = os.fsencode(path.relative_to(folder))
        ending = b"\t\n" if b" " in name else b"\n"
        hunks = [*_hunks(*(io.BytesIO(one).readlines() for one in (path.read_bytes(), content)))]
        lines += [b"--- a/" + name + ending, b"+++ b/" + name + ending, *hunks] if hunks else []
    return b"".join(
        one if one.endswith(b"\n") else one + b"\n\\ No newline at end of file\n" for one in lines
    )


def _hunks(old: list[bytes], new: list[bytes]) -> Iterator[bytes]:
    for group in _Matcher(old, new).get_grouped_opcodes():
        (_, old_start, _, new_start, _), (_, _, old_end, _, new_end) = group[0], group[-1]
        yield b"@@ -%d,%d +%d,%d @@\n" % (
            old_start + 1,
            old_end - old_start,
            new_start + 1,
            new_end - new_start,
        )
        for kind, first, last, new_first, new_last in group:
            yield from ((b" " if kind == "equal" else b"-") + line for line in old[first:last])
            yield from (b"+" + line for line in new[new_first:new_last] if kind != "equal")
