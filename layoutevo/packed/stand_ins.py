"""Running NumPy's own code for a packed array, on a twin.

A twin is a plain copy whose strides NumPy treats as it would those of the array that was packed. So results
have the same rounding and the same memory order. A twin is read-only unless it is going to be written back,
and a view of it never reaches the caller, for whom it would go stale.
"""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from layoutevo.layout.strides import Ints, compact_strides, empty_with_strides, order_of


class StandIn:
    """An array that stands in for a plain one, whose strides would be `plain_strides`."""

    shape: Any
    dtype: Any
    plain_strides: Any
    xp: Any = np
    """The module of the plain arrays."""
    _in_place: Any = None
    """The elements where they lie, as an `ndarray`, if strides can describe them."""
    layout: Any = None
    """What `Layout.pack` made this array with."""

    def unpack_into(self, plain: Any) -> None:
        """Write the values into an array of this shape."""
        raise NotImplementedError

    def _store(self, plain: Any) -> None:
        """Take the values of an array of this shape and dtype, which lies elsewhere."""
        raise NotImplementedError

    def _is_writable(self) -> bool:
        raise NotImplementedError

    def _footprint(self) -> tuple[Hashable, Sequence[Any]]:
        """What tells the first element from all others, and the same for the course of each axis."""
        return id(self), range(len(self.shape))

    def _plain_offset(self) -> int | None:
        """The bytes from the first element of the whole plain array to that of this view, if known."""
        return None

    def _misalignment(self) -> int:
        """How far the first plain element is past a multiple of its alignment. NumPy sums such in pieces."""
        return 0

    def _live_view(self, twin: np.ndarray, view: np.ndarray) -> Any:
        """The view of this array that answers to a view of its twin."""
        raise NotImplementedError

    def _as_is(self) -> np.ndarray | None:
        """The storage as a plain array, if that can serve as the twin."""
        return None

    @property
    def plain_order(self) -> str:
        """What numba would say of the plain array: "C", "F" or "A"."""
        return order_of(self.shape, self.plain_strides, self.dtype.itemsize)

    def unpack(self) -> Any:
        """The values, as a new array in C order."""
        plain = self._blank(self.shape)
        self.unpack_into(plain)
        return plain

    def _blank(self, shape: Sequence[int]) -> Any:
        """A new plain array for elements like ours."""
        return self.xp.empty(shape, self.dtype)

    def _twin_strides(self) -> Ints:
        return compact_strides(self.shape, self.plain_strides, self.dtype.itemsize)

    def _blank_twin(self) -> Any:
        return empty_with_strides(self.shape, self._twin_strides(), self.dtype, shift=self._misalignment())

    def _twin(self) -> Any:
        twin = self._blank_twin()
        self.unpack_into(twin)
        return twin


def is_real_array(value: Any) -> bool:
    """A strided packed array passes `isinstance` too."""
    return issubclass(type(value), np.ndarray)


def frozen_twin(twin: np.ndarray) -> np.ndarray:
    """Make a twin read-only, in a way that `setflags` does not undo."""
    twin.flags.writeable = twin.base.flags.writeable = False  # type: ignore[union-attr]
    return twin


def plain_values(value: Any) -> Any:
    """The present values of a packed array, for reading. Anything else stays as it is."""
    if not isinstance(value, StandIn):
        return value
    return value._twin() if (plain := value._as_is()) is None else plain


def plain_within(value: Any) -> Any:
    """`plain_values`, also of what is in lists and tuples. A packed record becomes one of NumPy's."""
    if not isinstance(value, StandIn):
        return _for_each_item(plain_within, value)
    return plain_values(value) if hasattr(value, "storage") else value.copy()  # type: ignore[attr-defined]


def check_unpack_target(array: StandIn, plain: Any) -> None:
    if plain.shape != array.shape:
        raise ValueError(f"Cannot unpack an array of shape {array.shape} into one of shape {plain.shape}.")
    if not plain.flags.writeable:
        raise ValueError("assignment destination is read-only")


def call_on_twins(
    function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], written: Sequence[Any] = ()
) -> Any:
    """Call a function with twins for packed arrays, and write back those of the `written` ones."""
    twins = _Twins(written)
    result = function(*twins.put_in(args), **{name: twins.put_in(value) for name, value in kwargs.items()})
    twins.write_back()
    return twins.take_out(result)


def view_through_twin(array: StandIn, function: Callable[[np.ndarray], Any]) -> Any:
    """`call_on_twins` for a function that reads no value where it gives a view, such as `reshape`."""
    if (plain := array._as_is()) is not None:
        result = function(plain)
        return array if result is plain else result
    twin = array._blank_twin()
    twin.flags.writeable = array._is_writable()
    with np.errstate(all="ignore"):
        result = function(twin)
    parts = result if isinstance(result, tuple | list) else [result]
    if not all(_is_view_of(twin, part) or math.prod(np.shape(part)) == 0 for part in parts):
        return call_on_twins(function, [array], {})
    views = [_restored(array, twin, part) for part in parts]
    return type(result)(views) if parts is result else views[0]


def _is_view_of(twin: np.ndarray, value: Any) -> bool:
    return value is twin or (is_real_array(value) and np.may_share_memory(value, twin))


def _restored(array: StandIn, twin: np.ndarray, view: np.ndarray) -> Any:
    if view is twin:
        return array
    if type(view) is not np.ndarray and not (type(view) is np.recarray and twin.dtype.names):
        raise TypeError(
            f"A {type(view).__name__} cannot share a packed array's memory. Give it array.unpack()."
        )
    return array._live_view(twin, view) if view.size else view


class _Twins:
    """The twins of one call."""

    def __init__(self, written: Sequence[Any]) -> None:
        self.written = {id(array) for array in written}
        self.pairs: dict[int, tuple[StandIn, np.ndarray]] = {}
        self.uncopied: set[int] = set()
        self.by_footprint: dict[Hashable, np.ndarray] = {}

    def put_in(self, value: Any) -> Any:
        if isinstance(value, StandIn):
            if id(value) not in self.pairs:
                self.pairs[id(value)] = value, self._twin_of(value)
            return self.pairs[id(value)][1]
        return _for_each_item(self.put_in, value)

    def _twin_of(self, array: StandIn) -> np.ndarray:
        if (plain := array._as_is()) is not None:
            self.uncopied.add(id(array))
            return plain
        if id(array) in self.written and array._is_writable():
            return array._twin()
        # Transposes share a twin, since `A @ A.T` is rounded differently where NumPy sees one array.
        first, courses = array._footprint()
        axes = sorted(range(len(courses)), key=courses.__getitem__)
        key = first, array.dtype, tuple(courses[axis] for axis in axes)
        if key in self.by_footprint:
            return self.by_footprint[key].transpose([axes.index(axis) for axis in range(len(axes))])
        twin = frozen_twin(array._twin())
        self.by_footprint[key] = twin.transpose(axes)
        return twin

    def write_back(self) -> None:
        for key in self.written & self.pairs.keys() - self.uncopied:
            array, twin = self.pairs[key]
            if not array._is_writable():
                raise ValueError("assignment destination is read-only")
            array._store(twin)

    def take_out(self, value: Any) -> Any:
        if not is_real_array(value):
            return _for_each_item(self.take_out, value)
        for array, twin in self.pairs.values():
            if value is twin:
                return array
        for key, (array, twin) in self.pairs.items():
            if key not in self.uncopied and _is_view_of(twin, value):
                return _restored(array, twin, value)
        return value


def _for_each_item(change: Callable[[Any], Any], value: Any) -> Any:
    """A list or tuple with `change` applied to the arrays, lists and tuples in it."""
    if not isinstance(value, list | tuple):
        return value
    kinds = StandIn, np.ndarray, list, tuple
    items = [change(item) if isinstance(item, kinds) else item for item in value]
    if all(new is old for new, old in zip(items, value)):
        return value
    return items if isinstance(value, list) else getattr(value, "_make", tuple)(items)
