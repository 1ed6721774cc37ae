"""The few forms in which a loop is tried, each with the layouts that suit it and its likely gain."""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial

from layoutevo.handover.edit import NoEdit
from layoutevo.layout import Layout, Plan
from layoutevo.layout.scheme import LANE_BITS
from layoutevo.program.places import Place
from layoutevo.rewriting.loops.costs import Costs
from layoutevo.rewriting.loops.lanes import Lanes, Style, Way
from layoutevo.rewriting.loops.printing import Printer
from layoutevo.rewriting.loops.sizes import Values

_NARROWEST, _WIDEST = 32, 1024  # fewer lanes do not pay for starting their loop, and more leave L1
_STATE_BYTES = 1 << 19  # what the lanes keep for themselves stays in L2
_STATE_BESIDE_ROWS = 1 << 22  # or in L3, since a prefetcher needs long stretches of rows that lie far apart
_LEAST_TO_SHARE_OUT = 64  # turns, so that a machine with many cores has work for each
_UNPACKING = 0.9  # what is left of a gain if an array that the kernel makes may have to be converted
_STREAMS, _ONE_STREAM = 3, 1.2  # from so many arrays on, tiles gain this by being read from end to end
Build = Callable[[Style], Lanes]


@dataclass(frozen=True)
class Form:
    """A `width` of 0 makes one block of all turns. The arrays at the places in `walked` get a new order."""

    width: int
    style: Style
    gain_with: Callable[[Plan], float]
    follows: Plan = field(default_factory=dict)
    walked: frozenset[str] = frozenset()

    @property
    def gain(self) -> float:
        return self.gain_with(self.follows)


def forms_of(build: Build, values: Values) -> list[Form]:
    """Raises `NoEdit` with what stands in the way of lanes, if there is no other form either."""
    try:
        lanes = build(Style())
    except NoEdit:
        if forms := _in_order(build, values):
            return forms
        raise
    given = Costs(lanes, values)
    return [
        *_in_lanes(build, values, lanes, given),
        *(_in_order(build, values) if given.tally.slices else []),
    ]


def _in_order(build: Build, values: Values) -> list[Form]:
    with suppress(NoEdit):
        costs = Costs(lanes := build(Style(Way.IN_ORDER)), values)
        if costs.tally.slices:
            return [
                Form(
                    _NARROWEST * Printer(lanes).has_state,
                    Style(Way.IN_ORDER),
                    lambda plan: costs.as_written / costs.tally.as_written,
                )
            ]
    return []


def _in_lanes(build: Build, values: Values, lanes: Lanes, given: Costs) -> Iterator[Form]:
    arrays = given.arrays
    wanted = {array: axis for (array, axis), _ in reversed(given.tally.across.most_common())}
    apart = {one: axis for one, axis in wanted.items() if one in arrays and arrays[one].inner != axis}
    movable = (
        {} if apart.keys() & lanes.body.ordered else {one: apart[one] for one in apart if arrays[one].place}
    )
    passed = {one: axis for one, axis in movable.items() if not Place.of(arrays[one].place).is_site}
    walked = frozenset(one.place for one in arrays.values() if one.place)
    streaming = given.streaming

    def form(inner: dict[str, int], style: Style) -> Form:
        own = build(style) if style.staged else lanes
        costs = Costs(own, values) if style.staged else given
        width = (
            _width(costs, _STATE_BESIDE_ROWS if inner and given.is_streamed else _STATE_BYTES)
            if Printer(own).has_state
            else 0
        )
        kept = _UNPACKING if inner.keys() - passed.keys() else 1
        follows = {arrays[one].place: arrays[one].with_innermost(axis) for one, axis in inner.items()}

        def gain_with(plan: Plan) -> float:
            return kept * given.as_written / math.hypot(costs.in_lanes(width, plan), streaming)

        return Form(width, style, gain_with, follows, walked)

    for inner in {frozenset(one): one for one in (movable, passed, {})}.values():
        forms = [form(inner, Style())]
        # A copy pays where the turn comes back to an element, or where its other work is worth the vectors.
        if staged := apart.keys() - inner.keys():
            with suppress(NoEdit):
                forms.append(form(inner, Style(staged=tuple(sorted(staged)))))
        best = max(forms, key=lambda one: one.gain)
        yield (
            _shared_out(build, values, best)
            if lanes.body.nest.is_parallel and given.turns <= _WIDEST
            else best
        )
        if (
            inner == passed
            and best.width
            and not best.style.staged
            and len(inner) >= _STREAMS
            and given.is_streamed
        ):
            with suppress(NoEdit):
                build(style := Style(Way.IN_TILES))
                tiles = {
                    arrays[one].place: _lane_tiles(arrays[one].shape, axis) for one, axis in inner.items()
                }
                yield Form(1 << LANE_BITS, style, partial(_gain_in_tiles, best, tiles), tiles, walked)


def _gain_in_tiles(in_rows: Form, tiles: Plan, plan: Plan) -> float:
    """Such a tile is a short row. The next lies beside it, which helps once all the arrays are tiled."""
    rows = {at: in_rows.follows[at] for at, one in tiles.items() if at in plan and plan[at].tile == one.tile}
    return in_rows.gain_with(plan | rows) * (_ONE_STREAM if len(rows) == len(tiles) else 1)


def _shared_out(build: Build, values: Values, form: Form) -> Form:
    """With few lanes, each thread had better take them all, if another loop is long enough to share out."""
    with suppress(NoEdit):
        style = form.style._replace(way=Way.SHARED_OUT)
        costs = Costs(lanes := build(style), values)
        if all((costs.estimate(extent) or 0) >= _LEAST_TO_SHARE_OUT for extent in lanes.shared_out):
            return replace(form, style=style)
    return form


def _width(costs: Costs, room: int) -> int:
    fitting = 1 << max(room // costs.state_bytes, 1).bit_length() - 1
    needed = 1 << max(costs.turns - 1, 1).bit_length()
    return max(min(fitting, needed, _WIDEST), _NARROWEST)


def _lane_tiles(shape: tuple[int, ...], axis: int) -> Layout:
    order = axis, *(one for one in range(len(shape)) if one != axis)
    return replace(Layout.ordered(shape, order), tile=(axis,) * LANE_BITS)
