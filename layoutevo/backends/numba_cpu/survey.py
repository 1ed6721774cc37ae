"""Which of a kernel's arrays can be packed, and which must share a layout. The compiler decides both."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from layoutevo.program.obstacle import Obstacle, ObstacleKind

_UNKNOWN = "numba cannot compile the kernel with it packed"


@dataclass(frozen=True)
class Selection:
    """The places to record: all but those in `fixed`. Those in one of the `groups` get one type."""

    fixed: dict[str, Obstacle] = field(default_factory=dict)
    groups: tuple[frozenset[str], ...] = ()

    def group_of(self, place: str) -> frozenset[str]:
        return next((group for group in self.groups if place in group), frozenset([place]))

    def without(self, places: Any, obstacle: Obstacle) -> "Selection":
        return replace(self, fixed=self.fixed | dict.fromkeys(places, obstacle))


@dataclass(frozen=True)
class Failure:
    """`places` are the arrays of an operation that was refused. Without them, the cause is unknown."""

    obstacle: Obstacle
    places: frozenset[str] = frozenset()


def failure_of(error: Exception, refusals: list[tuple[frozenset[str], str]], files: set[str]) -> Failure:
    """Read an error of numba's. Its first line in the user's `files` is the innermost."""
    text = plain_text(error)
    lines = re.findall(r' at (.+?) \((\d+)\)|File "(.+?)", line (\d+)', text)
    found = [(a or c, b or d) for a, b, c, d in lines if (a or c) in files]
    line = ":".join(found[0]) if found else ""
    for places, operation in refusals:
        if f"{operation} is not supported" in text:
            return Failure(
                Obstacle(f"the kernel uses {operation} on it, which needs a plain array", line), places
            )
    return Failure(Obstacle(_UNKNOWN, line, kind=ObstacleKind.COMPILER))


def plain_text(error: Exception) -> str:
    return re.sub(r"\x1b\[[0-9;]*m", "", str(error)).strip()


def survey(
    attempt: Callable[[Selection], Failure | None], kinds: Callable[[], Mapping[str, Any]]
) -> Selection:
    """The most that compiles. `kinds` gives the plain type at each place met so far, most important first."""
    selection, failure = _past_refusals(attempt, Selection())
    if not failure:
        return selection
    # Arrays that are picked from a tuple, or kept in one container, need one type.
    alike: dict[Any, set[str]] = {}
    for place, kind in kinds().items():
        alike.setdefault(kind, set()).add(place)
    groups = tuple(frozenset(group - selection.fixed.keys()) for group in alike.values())
    grouped, still = _past_refusals(attempt, replace(selection, groups=groups))
    if not still:
        return _loosened(attempt, grouped)
    selection = selection.without([p for p in kinds() if p not in selection.fixed], failure.obstacle)
    for places in [*([place] for place in kinds()), *(group for group in groups if len(group) > 1)]:
        if all(
            selection.fixed.get(place, failure.obstacle).kind is ObstacleKind.COMPILER for place in places
        ):
            fixed = {place: why for place, why in selection.fixed.items() if place not in places}
            trial = Selection(
                fixed, (*selection.groups, frozenset(places)) if len(places) > 1 else selection.groups
            )
            if len(fixed) < len(selection.fixed):
                failed = attempt(trial)
                selection = (
                    selection.without(selection.fixed.keys() - fixed.keys(), failed.obstacle)
                    if failed
                    else trial
                )
    return selection


def _past_refusals(attempt: Any, selection: Selection) -> tuple[Selection, Failure | None]:
    while (failure := attempt(selection)) and failure.places - selection.fixed.keys():
        selection = selection.without(failure.places, failure.obstacle)
    return selection, failure


def _loosened(attempt: Any, selection: Selection) -> Selection:
    """Take out of its group each place that can do without."""
    for place in sorted(place for group in selection.groups if len(group) > 1 for place in group):
        trial = replace(selection, groups=tuple(group - {place} for group in selection.groups))
        if len(selection.group_of(place)) > 1 and not attempt(trial):
            selection = trial
    return selection
