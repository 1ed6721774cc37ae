"""What a hand-over gives: the edited files, or the obstacle that stands in the way."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Edit:
    """The new content of each file that changes."""

    files: Mapping[Path, bytes]


class NoEdit(Exception):
    """`reason` is a clause, such as "A is reshaped", and `line` is the `file:line` that prevents the edit."""

    def __init__(self, reason: str, line: str = "") -> None:
        super().__init__(f"{reason} ({line})" if line else reason)
        self.reason, self.line = reason, line
