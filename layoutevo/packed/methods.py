"""NumPy's methods, functions and ufuncs, for every kind of packed array."""

import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from layoutevo.layout.groups import is_scalar
from layoutevo.layout.strides import Ints, address_of, axes_of_copy, dense_strides
from layoutevo.packed.stand_ins import StandIn, call_on_twins, plain_values, view_through_twin
from layoutevo.packed.storage import aligned_empty, aligned_zeros

_READING_METHODS = """
    all any argmax argmin argpartition argsort choose clip compress conj conjugate cumprod cumsum dot dump
    dumps flatten max mean min nonzero prod repeat round searchsorted std sum take tobytes tofile trace var
"""
_WRITING_METHODS = "partition put setfield sort"
_VIEWING_METHODS = "getfield ravel reshape"

WRITING_FUNCTIONS: dict[Any, str] = {
    np.copyto: "dst",
    np.fill_diagonal: "a",
    np.place: "arr",
    np.put: "a",
    np.put_along_axis: "arr",
    np.putmask: "a",
}
"""Functions that write into their first argument, and its name."""
_VIEWING_FUNCTIONS = {
    *(np.ravel, np.reshape, np.squeeze, np.expand_dims, np.atleast_1d, np.atleast_2d, np.atleast_3d),
    *(np.transpose, np.matrix_transpose, np.swapaxes, np.moveaxis, np.rollaxis, np.diagonal),
    *(np.flip, np.fliplr, np.flipud, np.rot90, np.real, np.imag, np.broadcast_to, np.unstack),
    *(np.split, np.array_split, np.hsplit, np.vsplit, np.dsplit, np.lib.stride_tricks.sliding_window_view),
}
_DESCRIBING_FUNCTIONS = {np.shape, np.ndim, np.size, np.result_type, np.iscomplexobj, np.isrealobj}
"""Functions that read no value."""
LIKE_FUNCTIONS = {np.empty_like, np.zeros_like, np.ones_like, np.full_like}


class ArrayMethods(StandIn):
    """`geometry` is that of the storage. Copies keep the layout where the array `_is_whole`."""

    geometry: Any
    storage: Any

    def _is_whole(self) -> bool:
        return False

    def _around(self, storage: Any, plain_strides: Ints) -> Any:
        """A whole array of this geometry."""
        raise NotImplementedError

    @staticmethod
    def _new_storage(size: int, dtype: Any, *, zeroed: bool) -> Any:
        return (aligned_zeros if zeroed else aligned_empty)(size, dtype)

    def _places(self) -> tuple[np.ndarray, np.ndarray]:
        """Flat memory, and the place in it of each element."""
        raise NotImplementedError

    def _copy_strides(self, order: str | None, itemsize: int) -> Ints:
        axes = axes_of_copy(self.shape, self.plain_strides, self.dtype.itemsize, order)
        return dense_strides(self.shape, itemsize, axes)

    def _plain_copy(self, order: str | None) -> Any:
        axes = axes_of_copy(self.shape, self.plain_strides, self.dtype.itemsize, order)
        plain = self._blank([self.shape[axis] for axis in axes])
        plain = plain if axes == sorted(axes) else plain.transpose(np.argsort(axes).tolist())
        self.unpack_into(plain)
        return plain

    def _sibling(self, storage: Any, order: str | None, dtype: np.dtype) -> Any:
        sibling = self._around(storage, self._copy_strides(order, dtype.itemsize))
        sibling.layout = self.layout
        return sibling

    def _zeroed_sibling(self, dtype: np.dtype, order: str | None) -> Any:
        return self._sibling(self._new_storage(self.storage.size, dtype, zeroed=True), order, dtype)

    def _can_hold(self, dtype: np.dtype) -> bool:
        """Whether this layout suits elements of another type."""
        return is_scalar(dtype)

    def _has_neighbours(self) -> bool:
        """Whether the elements of other arrays lie between ours in the storage."""
        return self.geometry.scheme.lane.spacing > math.prod(self.geometry.scheme.lane.inner)

    def _scalar_arrays(self) -> list[Any]:
        """This array, or the fields of its records."""
        return [self]

    def copy(self, order: str | None = "C") -> Any:
        """A copy in the same layout. That of a slice or a transpose is a plain array."""
        if not self._is_whole():
            return self._plain_copy(order or "C")
        if self._has_neighbours():
            sibling = self._zeroed_sibling(self.dtype, order or "C")
            sibling[...] = self
            return sibling
        storage = self._new_storage(self.storage.size, self.storage.dtype, zeroed=False)
        storage[...] = self.storage
        return self._sibling(storage, order or "C", self.dtype)

    def __copy__(self) -> Any:
        return self.copy("K")

    def __deepcopy__(self, memo: Any) -> Any:
        return self.copy("K")

    def __reduce_ex__(self, protocol: Any) -> Any:
        if not self._is_whole():
            return self._plain_copy("A").__reduce_ex__(protocol)
        storage = (self.copy() if self._has_neighbours() else self).storage
        parts = type(self), self.geometry, storage, self._copy_strides("A", self.dtype.itemsize)
        return _unpickled_array, (*parts, self.layout)

    def astype(
        self, dtype: Any, order: str = "K", casting: str = "unsafe", subok: bool = True, copy: bool = True
    ) -> Any:
        return call_on_twins(np.ndarray.astype, (self, dtype, order, casting, subok, copy), {})

    def view(self, *args: Any, **kwargs: Any) -> Any:
        return view_through_twin(self, lambda twin: twin.view(*args, **kwargs))

    def byteswap(self, inplace: bool = False) -> Any:
        return call_on_twins(np.ndarray.byteswap, (self, inplace), {}, [self] if inplace else [])

    def resize(self, *args: Any, **kwargs: Any) -> None:
        raise ValueError("A packed array cannot be resized in place. Pack np.resize(array, shape).")

    def __repr__(self) -> str:
        return repr(plain_values(self))

    def __str__(self) -> str:
        return str(plain_values(self))

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        written = inputs[:1] if method == "at" else kwargs.get("out", ())
        return call_on_twins(getattr(ufunc, method), inputs, kwargs, written)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if function in (np.shares_memory, np.may_share_memory):
            sides = (one._scalar_arrays() if isinstance(one, ArrayMethods) else [one] for one in args[:2])
            return any(_share_elements(*pair) for pair in itertools.product(*sides))
        if function in _DESCRIBING_FUNCTIONS and args:
            return function(
                *(one._blank_twin() if isinstance(one, StandIn) else one for one in args), **kwargs
            )
        if args and args[0] is self:
            if function is np.copy:
                return self.copy(args[1] if args[1:] else kwargs.get("order", "K"))
            if function in LIKE_FUNCTIONS:
                return self._like(function, *args[1:], **kwargs)
            if function in _VIEWING_FUNCTIONS and not any(isinstance(one, StandIn) for one in args[1:]):
                return view_through_twin(self, lambda twin: function(twin, *args[1:], **kwargs))
        written = [kwargs.get("out")]
        if function in WRITING_FUNCTIONS:
            written.append(args[0] if args else kwargs[WRITING_FUNCTIONS[function]])
        if function is np.nan_to_num and not kwargs.get("copy", True):
            written.append(self)
        # Without the dispatcher, which would come back here for an array in a container that stays closed.
        overridden = any(not issubclass(kind, StandIn | np.ndarray) for kind in types)
        plain_function = function if overridden else getattr(function, "_implementation", function)
        return call_on_twins(plain_function, args, kwargs, written)

    def _like(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        """`np.zeros_like` and its kin keep the layout, unless the shape or the dtype rules that out."""
        names = ("fill_value",) * (function is np.full_like) + ("dtype", "order", "subok", "shape")
        given = dict(zip(names, args)) | kwargs
        dtype = self.dtype if given.get("dtype") is None else np.dtype(given["dtype"])
        same_shape = given.get("shape") is None or np.array_equal(given["shape"], self.shape)
        if not (self._is_whole() and self._can_hold(dtype) and same_shape and given.get("subok", True)):
            return call_on_twins(function, (self._blank_twin(), *args), kwargs)
        sibling = self._zeroed_sibling(dtype, given.get("order"))
        if function is np.ones_like:
            sibling.fill(1)
        elif function is np.full_like:
            values = np.empty(np.shape(given["fill_value"]), dtype)
            np.copyto(values, given["fill_value"], casting="unsafe")
            sibling[...] = values
        return sibling


def _unpickled_array(kind: Any, geometry: Any, values: np.ndarray, plain_strides: Ints, layout: Any) -> Any:
    storage = kind._new_storage(values.size, values.dtype, zeroed=False)
    storage[...] = values
    array = kind.whole(geometry, storage, plain_strides)
    array.layout = layout
    return array


def _share_elements(first: Any, second: Any) -> bool:
    """Whether two arrays, of which at least one is packed, have memory in common."""
    if not isinstance(first, ArrayMethods):
        first, second = second, first
    if not isinstance(second, ArrayMethods):
        return np.shares_memory(first.storage if first._in_place is None else first._in_place, second)
    if not have_one_storage(first, second):
        return False
    if first._is_whole() or second._is_whole():
        return 0 not in (*first.shape, *second.shape)
    unit = min(first.dtype.itemsize, second.dtype.itemsize)
    return bool(np.isin(_addresses_in(first, unit), _addresses_in(second, unit)).any())


def have_one_storage(first: Any, second: Any) -> bool:
    """Arrays in different lanes of one group have no element in common, and their storages start apart."""
    return address_of(first.storage) == address_of(second.storage)


def _addresses_in(array: ArrayMethods, unit: int) -> np.ndarray:
    memory, places = array._places()
    return np.add.outer(address_of(memory) + places * memory.itemsize, np.arange(0, memory.itemsize, unit))


def method_on_twin(name: str, writes: bool = False) -> Callable[..., Any]:
    def method(self: StandIn, *args: Any, **kwargs: Any) -> Any:
        written = [kwargs.get("out"), self if writes else None]
        return call_on_twins(getattr(np.ndarray, name), (self, *args), kwargs, written)

    method.__name__ = name
    return method


def method_for_view(name: str) -> Callable[..., Any]:
    def method(self: StandIn, *args: Any, **kwargs: Any) -> Any:
        return view_through_twin(self, lambda twin: getattr(twin, name)(*args, **kwargs))

    method.__name__ = name
    return method


def _add_array_methods() -> None:
    for name in _READING_METHODS.split():
        setattr(ArrayMethods, name, method_on_twin(name))
    for name in _WRITING_METHODS.split():
        setattr(ArrayMethods, name, method_on_twin(name, writes=True))
    for name in _VIEWING_METHODS.split():
        setattr(ArrayMethods, name, method_for_view(name))


_add_array_methods()
