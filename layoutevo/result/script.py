"""How a whole script was run. What its patches gained is in the record's `patches`."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ScriptRuns:
    """The script ran `runs` times. If each was stopped early, `calls` says after how many.

    `profile` has the rows of the table of where its time went. Only a script that was not tuned has a
    `hot_share`, which is the small part of its time that a layout could touch.
    """

    path: str
    args: tuple[str, ...]
    runs: int
    profile: tuple[tuple[str, ...], ...]
    calls: int | None = None
    hot_share: float | None = None
