"""Running CuPy's own code for a packed array, on a stand-in: a plain copy with like strides."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from layoutevo.cuda.library import cupy, refuse_capture
from layoutevo.layout.strides import Ints, reach_of
from layoutevo.packed.base import PackedArray
from layoutevo.packed.gpu.changes import store_changes_at


def strided_empty(shape: Ints, strides: Ints, dtype: Any) -> Any:
    cp = cupy()
    if 0 in shape:
        return cp.empty(shape, dtype)
    before, after = reach_of(shape, strides)
    return cp.ndarray(shape, dtype, cp.cuda.alloc(before + after + dtype.itemsize) + before, strides)


def is_view_of(stand_in: Any, value: Any) -> bool:
    return isinstance(value, cupy().ndarray) and bool(value.size) and value.data.mem is stand_in.data.mem


def plain_values(value: Any) -> Any:
    """The present values of a packed array, or of those in a tuple. Anything else stays as it is."""
    if isinstance(value, tuple):
        return tuple(map(plain_values, value))
    return value._stand_in() if hasattr(value, "_stand_in") else value


def run_on_stand_ins(
    function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], written: Sequence[Any] = ()
) -> Any:
    """Call a function with stand-ins for packed arrays, and write back those that it changed.

    Those are the `written` ones, and any that the function returns, as it does with `out`.
    """
    refuse_capture()
    pairs: dict[int, tuple[Any, Any]] = {}
    changed = {id(array) for array in written}
    earlier: dict[int, Any] = {}  # a function may write a few elements, while other streams write the rest

    def put_in(value: Any) -> Any:
        if not isinstance(value, PackedArray):
            return _each_item(put_in, value)
        if not hasattr(value, "_stand_in"):
            raise TypeError("A packed array on the host cannot meet one on the GPU. Move one of them.")
        if id(value) not in pairs:
            pairs[id(value)] = value, value._stand_in()
            if id(value) in changed and not value.dtype.names:
                earlier[id(value)] = pairs[id(value)][1].copy()
        return pairs[id(value)][1]

    def take_out(value: Any) -> Any:
        for array, stand_in in pairs.values():
            if value is stand_in:
                changed.add(id(array))
                return array
            if is_view_of(stand_in, value):
                return array._live_view(stand_in, value)
        return _each_item(take_out, value)

    try:
        result = take_out(function(*map(put_in, args), **{name: put_in(one) for name, one in kwargs.items()}))
        for key, (array, stand_in) in pairs.items():
            if key in earlier:
                storage, places = array._places()
                store_changes_at(storage, places, earlier[key], stand_in)
            elif key in changed:
                array._store(stand_in)
        return result
    finally:
        earlier.clear()
        pairs.clear()  # the two functions above refer to themselves, and would keep the stand-ins alive


def view_by_stand_in(array: Any, function: Callable[[Any], Any]) -> Any:
    """`run_on_stand_ins` for a function that reads no value where it gives a view, such as `reshape`."""
    refuse_capture()
    stand_in = array._blank_stand_in()
    result = function(stand_in)
    if is_view_of(stand_in, result):
        return array._live_view(stand_in, result)
    return run_on_stand_ins(function, [array], {})


def _each_item(change: Callable[[Any], Any], value: Any) -> Any:
    if not isinstance(value, list | tuple):
        return value
    return getattr(value, "_make", type(value))(map(change, value))
