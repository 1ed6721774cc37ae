"""The few forms in which a loop's lanes are tried, each with the layouts that suit it and its likely gain."""

from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, field

from layoutevo.handover.edit import NoEdit
from layoutevo.layout import Layout, Plan
from layoutevo.rewriting.loops.costs import Costs
from layoutevo.rewriting.loops.lanes import Lanes
from layoutevo.rewriting.loops.printing import Printer
from layoutevo.rewriting.loops.sizes import Values

_NARROWEST, _WIDEST = 32, 1024  # fewer lanes do not pay for starting their loop, and more leave L1
_STATE_BYTES = 1 << 19  # what the lanes keep for themselves stays in L2


@dataclass(frozen=True)
class Form:
    """A `width` of 0 makes one block of all turns. Each block works on copies of the `staged` arrays."""

    width: int
    staged: tuple[str, ...] = ()
    gain: float = 1
    follows: Plan = field(default_factory=dict)


def forms_of(build: Callable[[Collection[str]], Lanes], values: Values) -> Iterator[Form]:
    """`build` gives the lanes with some arrays staged. Raises `NoEdit`."""
    lanes = build(())
    given = Costs(lanes, values, {})
    wanted = {array: axis for (array, axis), _ in reversed(given.tally.across.most_common())}
    apart = {
        array: axis
        for array, axis in wanted.items()
        if array in given.arrays and given.arrays[array].inner != axis
    }
    movable = {array: axis for array, axis in apart.items() if given.arrays[array].place}
    if apart.keys() & lanes.body.ordered:
        movable = {}

    def form(inner: dict[str, int], staged: Collection[str]) -> Form:
        own = build(staged) if staged else lanes
        costs = Costs(own, values, inner)
        width = _width(costs) if Printer(own).has_state else 0
        gain = given.tally.as_written / max(costs.in_lanes(width), given.streaming)
        follows = {
            given.arrays[one].place: _innermost(given.arrays[one].shape, axis) for one, axis in inner.items()
        }
        return Form(width, tuple(sorted(staged)), gain, follows)

    for inner in [movable, {}] if movable else [{}]:
        forms = [form(inner, ())]
        # A copy pays where the turn comes back to an element, or where its other work is worth the vectors.
        if staged := apart.keys() - inner.keys():
            with suppress(NoEdit):
                forms.append(form(inner, staged))
        yield max(forms, key=lambda one: one.gain)


def _width(costs: Costs) -> int:
    fitting = 1 << max(_STATE_BYTES // costs.state_bytes, 1).bit_length() - 1
    needed = 1 << max(costs.turns - 1, 1).bit_length()
    return max(min(fitting, needed, _WIDEST), _NARROWEST)


def _innermost(shape: tuple[int, ...], axis: int) -> Layout:
    return Layout.ordered(shape, [*(one for one in range(len(shape)) if one != axis), axis])
