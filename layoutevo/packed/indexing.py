"""NumPy's rules for what stands between square brackets."""

from typing import Any

import numpy as np

from layoutevo.layout.strides import Ints, empty_with_strides, fastest_first
from layoutevo.packed.stand_ins import StandIn, plain_values
from layoutevo.packed.view import View


def plain_key(key: Any) -> Any:
    """A key whose packed masks and index arrays are replaced by their values."""
    return tuple(map(plain_values, key)) if isinstance(key, tuple) else plain_values(key)


def is_whole_number(part: Any) -> bool:
    return type(part) is int or (
        not isinstance(part, bool | np.bool_ | np.ndarray | StandIn) and hasattr(part, "__index__")
    )


def sliced_view(view: View, key: tuple[Any, ...]) -> View | None:
    """The view that integers, slices, None and an Ellipsis select. None for any other key."""
    used = ellipses = 0
    for part in key:
        if part is Ellipsis:
            ellipses += 1
        elif type(part) is slice or is_whole_number(part):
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


def picked_view(view: View, key: tuple[Any, ...]) -> tuple[View, int, np.ndarray] | None:
    """For slices and one flat array of valid indices: what the slices select, its axis, and the indices.

    None for any other key.
    """
    others = [n for n, part in enumerate(key) if type(part) is not slice and part is not Ellipsis]
    if len(others) != 1 or type(key[place := others[0]]) not in (np.ndarray, list):
        return None
    indices = np.asarray(key[place])
    if indices.ndim != 1 or indices.dtype.kind != "i" or not indices.size:
        return None
    sliced: Any = sliced_view(view, (*key[:place], slice(None), *key[place + 1 :]))
    axis = place - len(key) + len(view.shape) if Ellipsis in key[:place] else place
    if not -(extent := view.shape[axis]) <= indices.min() <= indices.max() < extent:
        return None
    return sliced, axis, indices.astype(np.int64) % extent


def in_plain_order(values: np.ndarray, shape: Ints, plain_strides: Ints, key: Any) -> np.ndarray:
    """What index arrays picked, in the memory order that NumPy gives when it picks from the plain array."""
    if values.ndim < 2 or not values.size:
        return values
    # Only the order of the strides counts, so a few bytes can play the whole array.
    shape, plain_strides, key = _after_slices(shape, plain_strides, key)
    axes = fastest_first(shape, plain_strides)
    strides = tuple(axes.index(axis) + 1 if axis in axes else 0 for axis in range(len(shape)))
    model = empty_with_strides(shape, strides, np.uint8)[key]
    if fastest_first(model.shape, model.strides) == fastest_first(values.shape, values.strides):
        return values
    ordered = np.empty_like(model, values.dtype, shape=values.shape).view(type(values))
    ordered[...] = values
    return ordered


def _after_slices(shape: Ints, strides: Ints, key: tuple[Any, ...]) -> tuple[Ints, Ints, tuple[Any, ...]]:
    """What is left once the slices of a key are taken, with at most two indices of each."""
    key = key if any(part is Ellipsis for part in key) else (*key, Ellipsis)
    used = [_axes_taken_by(part) for part in key]
    extents, distances, axis = [*shape], [*strides], 0
    for part, count in zip(key, used):
        count = len(shape) - sum(used) if part is Ellipsis else count
        for n in range(axis, axis + count) if part is Ellipsis or type(part) is slice else ():
            chosen = range(shape[n])[slice(None) if part is Ellipsis else part]
            extents[n], distances[n] = min(len(chosen), 2), strides[n] * chosen.step
        axis += count
    return tuple(extents), tuple(distances), tuple(slice(None) if type(p) is slice else p for p in key)


def _axes_taken_by(part: Any) -> int:
    if part is None or part is Ellipsis:
        return 0
    return np.ndim(part) if np.asarray(part).dtype == bool else 1


def assignable_values(value: Any, shape: Ints, dtype: np.dtype) -> np.ndarray:
    """What `array[...] = value` would store in an array of this shape and dtype."""
    if type(value) is not np.ndarray or value.dtype != dtype:
        # For records, a tuple is one element.
        model = np.asarray(value, dtype) if dtype.names and isinstance(value, list | tuple) else value
        converted = np.empty_like(model, dtype, subok=False)
        converted[...] = value
        value = converted
    if value.shape == shape:
        return value
    given = value.shape
    while value.ndim > len(shape) and len(value) == 1:
        value = value[0, ...]
    if not value.ndim:
        return np.ndarray(shape, dtype, value, 0, (0,) * len(shape))
    try:
        return np.broadcast_to(value, shape)
    except ValueError:
        raise ValueError(f"could not broadcast input array from shape {given} into shape {shape}") from None
