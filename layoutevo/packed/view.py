"""Which elements of an array a view stands for: by indices in a `View`, and by addresses in a `Frame`."""

from typing import Any, NamedTuple

import numpy as np

from layoutevo.layout.strides import Ints, fastest_first, reach_of


class View(NamedTuple):
    """Element 0 of the view is the array's element `start`.

    Axis `n` of the view has `shape[n]` elements, which lie `step[n]` apart on the array's axis `along[n]`.
    A new axis has step 0.
    """

    start: Ints
    along: Ints
    step: Ints
    shape: Ints

    @classmethod
    def whole(cls, shape: Ints) -> "View":
        return cls((0,) * len(shape), tuple(range(len(shape))), (1,) * len(shape), tuple(shape))

    @property
    def is_sliced(self) -> bool:
        """Whether slices and a transpose give it: no two axes follow the same one, and none is broadcast."""
        moving = [along for along, step in zip(self.along, self.step) if step]
        repeats = any(extent > 1 and not step for extent, step in zip(self.shape, self.step))
        return len(set(moving)) == len(moving) and not (repeats and 0 not in self.shape)

    def index_of(self, index: Ints) -> list[int]:
        """An index into the view, as one into the array."""
        whole = [*self.start]
        for i, along, step in zip(index, self.along, self.step):
            whole[along] += i * step
        return whole

    def ranges(self) -> list[range]:
        """On each axis of the array, the indices from the lowest that the view has to the highest."""
        ranges = []
        for axis, start in enumerate(self.start):
            steps = tuple(step * (along == axis) for along, step in zip(self.along, self.step))
            before, after = reach_of(self.shape, steps)
            ranges.append(range(start - before, start + after + 1))
        return ranges


class Frame(NamedTuple):
    """Where the elements of a plain array lie. The first is at the byte `first`."""

    first: int
    shape: Ints
    strides: Ints

    def extended(self, shape: Ints, strides: Ints, skipped: int = 0) -> "Frame":
        """With more axes, which lead through each element from its byte `skipped` on."""
        return Frame(self.first + skipped, (*self.shape, *shape), (*self.strides, *strides))

    def address(self, index: Any) -> int:
        return self.first + sum(i * stride for i, stride in zip(index, self.strides))

    def index_at(self, address: int) -> list[int]:
        """The index of the element that holds this byte."""
        rest = address - self.first + reach_of(self.shape, self.strides)[0]
        index = [0] * len(self.shape)
        for axis in reversed(fastest_first(self.shape, self.strides)):
            count, rest = divmod(rest, abs(self.strides[axis]))
            index[axis] = count if self.strides[axis] > 0 else self.shape[axis] - 1 - count
        return index

    def viewed(self, view: View) -> "Frame":
        strides = tuple(self.strides[along] * step for along, step in zip(view.along, view.step))
        return Frame(self.address(view.start), view.shape, strides)

    def locate(self, part: "Frame") -> View | None:
        """The reverse of `viewed`, for a frame whose elements do not overlap.

        None if an axis of the part follows no single one of ours, as that of `ravel` or `diagonal`.
        """
        axes, is_empty = fastest_first(self.shape, self.strides), 0 in part.shape
        courses = {}
        for n in fastest_first(part.shape, part.strides):
            fitting = [axis for axis in axes if abs(self.strides[axis]) <= abs(part.strides[n])]
            if fitting and part.strides[n] % self.strides[fitting[-1]] == 0:
                courses[n] = fitting[-1], part.strides[n] // self.strides[fitting[-1]]
            elif not is_empty:
                return None
        # An axis that leads nowhere keeps its course if it can, so `A[:1]` has the numba type of `A[:2]`.
        for n in sorted(set(range(len(part.shape))) - courses.keys()):
            free = set(range(len(self.shape))) - {along for along, step in courses.values() if step}
            alike = [a for a in free if self.strides[a] == part.strides[n] and self.shape[a] >= part.shape[n]]
            courses[n] = (min(alike), 1) if alike else (0, 0)
        along, step = (tuple(courses[n][side] for n in sorted(courses)) for side in (0, 1))
        if is_empty:
            return View((0,) * len(self.shape), along, step, part.shape)
        view = View(tuple(self.index_at(part.first)), along, step, part.shape)
        fits = all(0 <= one.start < one.stop <= extent for one, extent in zip(view.ranges(), self.shape))
        return view if fits and self.address(view.start) == part.first else None


def is_integer(part: Any) -> bool:
    """Whether this part of a key picks one index. A bool is a mask."""
    return isinstance(part, int | np.integer) and not isinstance(part, bool)


def sliced_view(view: View, key: tuple[Any, ...]) -> View | None:
    """The view that integers, slices, None and an Ellipsis select. None for any other key."""
    used = ellipses = 0
    for part in key:
        if part is Ellipsis:
            ellipses += 1
        elif type(part) is slice or is_integer(part):
            used += 1
        elif part is not None:
            return None
    rank = len(view.shape)
    if ellipses > 1:
        raise IndexError("an index can only have a single ellipsis ('...')")
    if used > rank:
        raise IndexError(f"too many indices for array: array is {rank}-dimensional, but {used} were indexed")
    start, axis = list(view.start), 0
    axes: list[tuple[int, int, int]] = []
    for part in key if ellipses or used == rank else (*key, Ellipsis):
        if part is None:
            axes.append((0, 0, 1))
        elif part is Ellipsis:
            end = axis + rank - used
            axes += zip(view.along[axis:end], view.step[axis:end], view.shape[axis:end])
            axis = end
        else:
            along, step, extent = view.along[axis], view.step[axis], view.shape[axis]
            if type(part) is slice:
                chosen = range(extent)[part]
                first, count = chosen.start, len(chosen)
                jump = chosen.step if count > 1 else chosen.step // abs(chosen.step)  # it could overflow
                axes.append((along, step * jump, count))
                start[along] += first * step if count else 0
            elif -extent <= (i := part.__index__()) < extent:
                start[along] += i % extent * step
            else:
                raise IndexError(f"index {i} is out of bounds for axis {axis} with size {extent}")
            axis += 1
    return View(tuple(start), *zip(*axes)) if axes else View(tuple(start), (), (), ())
