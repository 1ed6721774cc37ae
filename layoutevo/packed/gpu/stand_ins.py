"""Running CuPy's own code for a packed array, on a twin: a plain copy with strides like the original's."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from layoutevo.cuda.library import cupy
from layoutevo.layout.strides import Ints, reach_of
from layoutevo.packed.stand_ins import StandIn


def strided_empty(shape: Ints, strides: Ints, dtype: Any) -> Any:
    cp = cupy()
    if 0 in shape:
        return cp.empty(shape, dtype)
    before, after = reach_of(shape, strides)
    return cp.ndarray(shape, dtype, cp.cuda.alloc(before + after + dtype.itemsize) + before, strides)


def is_view_of(twin: Any, value: Any) -> bool:
    return isinstance(value, cupy().ndarray) and bool(value.size) and value.data.mem is twin.data.mem


def run_on_twins(
    function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], written: Sequence[Any] = ()
) -> Any:
    """Call a function with twins for packed arrays, and write back those that it changed.

    Those are the `written` ones, and any that the function returns, as it does with `out`.
    """
    pairs: dict[int, tuple[Any, Any]] = {}
    changed = {id(array) for array in written}

    def put_in(value: Any) -> Any:
        if not isinstance(value, StandIn):
            return _each_item(put_in, value)
        if value.xp is not cupy():
            raise TypeError("A packed array on the host cannot meet one on the GPU. Move one of them.")
        if id(value) not in pairs:
            pairs[id(value)] = value, value._twin()
        return pairs[id(value)][1]

    def take_out(value: Any) -> Any:
        for array, twin in pairs.values():
            if value is twin:
                changed.add(id(array))
                return array
            if is_view_of(twin, value):
                return array._live_view(twin, value)
        return _each_item(take_out, value)

    try:
        result = take_out(function(*map(put_in, args), **{name: put_in(one) for name, one in kwargs.items()}))
        for key, (array, twin) in pairs.items():
            if key in changed:
                array._store(twin)
        return result
    finally:
        pairs.clear()  # the two functions above refer to themselves, and would keep the twins alive


def view_by_twin(array: Any, function: Callable[[Any], Any]) -> Any:
    """`run_on_twins` for a function that reads no value where it gives a view, such as `reshape`."""
    twin = array._blank_twin()
    result = function(twin)
    if is_view_of(twin, result):
        return array._live_view(twin, result)
    return run_on_twins(function, [array], {})


def _each_item(change: Callable[[Any], Any], value: Any) -> Any:
    if not isinstance(value, list | tuple):
        return value
    return getattr(value, "_make", type(value))(map(change, value))
