"""A packed array on the host, as Python sees it. NumPy does the work, on stand-ins."""

import copy
import math
import operator
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from layoutevo.layout.groups import is_scalar
from layoutevo.layout.scheme import Geometry
from layoutevo.layout.strides import Ints, has_gaps
from layoutevo.packed.argument import KernelArgument
from layoutevo.packed.base import LIKE_FUNCTIONS, NoPlainMemory, PackedArray
from layoutevo.packed.stand_ins import Part, call_on_stand_ins
from layoutevo.packed.store import Addressable, Store
from layoutevo.packed.view import View, is_integer

_METHODS = """
    all any argmax argmin argpartition argsort astype byteswap choose clip compress conj conjugate cumprod
    cumsum dot dump dumps fill flatten item max mean min nonzero partition prod put repeat round searchsorted
    sort std sum take tobytes tofile tolist trace var __format__
"""
_CONVERSIONS = bool, bytes, complex, float, int, repr, str
_READ_NO_ELEMENT = {np.shape, np.ndim, np.size, np.result_type, np.shares_memory, np.may_share_memory}
_NO_PLAIN_MEMORY = (
    "A packed array has no plain memory to share, and a copy in its place would miss later writes. "
    "Make the copy yourself, with np.array(packed), and store what you change with packed[...] = values."
)


class _Probe:
    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(sys.getrefcount(self))


_REFERENCES_TO_A_TEMPORARY = int(np.asarray(_Probe()))


class Packed(KernelArgument, PackedArray):
    """An array in any layout, or a view of one. It gives the answers of the plain array, or raises."""

    _part: Part

    def __init__(self, part: Part) -> None:
        vars(self).update(
            _part=part, shape=part.frame.shape, dtype=part.dtype, plain_strides=part.frame.strides
        )

    @staticmethod
    def _of(part: Part) -> "Packed":
        if issubclass(part.kind, np.void):
            return PackedRecord(part)
        return (PackedRecArray if part.kind is np.recarray else Packed)(part)

    @staticmethod
    def whole(store: Store, kind: type = np.ndarray) -> "Packed":
        """All of a store's elements, in the place of an `np.ndarray` or an `np.recarray`."""
        return Packed._of(Part(store, store.frame, store.dtype, kind, store.storage.flags.writeable))

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("flat", "real", "imag"):
            call_on_stand_ins(setattr, (self, name, value), {})
        elif name.startswith("_"):
            super().__setattr__(name, value)
        else:
            raise AttributeError(f"The attribute {name!r} of a packed array cannot be set.")

    # Where the elements lie

    @cached_property
    def _sliced(self) -> tuple[Addressable, View] | None:
        return self._part.store.sliced(self._part.frame, self.dtype)

    def _addressed(self) -> tuple[Addressable, View]:
        if self._sliced is None:
            raise TypeError(
                "A kernel can take a packed array, its fields of numbers, and their slices and transposes. "
                "Pass one of those, or a copy of this view."
            )
        return self._sliced

    @property
    def geometry(self) -> Geometry:  # type: ignore[override]
        return (self._sliced[0] if self._sliced else self._part.store).geometry

    @property
    def storage(self) -> np.ndarray:  # type: ignore[override]
        """The flat array that holds the elements. For records it is bytes."""
        return (self._sliced[0] if self._sliced else self._part.store).storage

    @property
    def window(self) -> View:
        """Which view of the geometry's array this is."""
        return self._addressed()[1]

    def strided(self) -> np.ndarray | None:
        """The same elements as a plain view of the storage, if strides can express where they lie."""
        if self._sliced is None or self.dtype.names or not self.geometry.scheme.is_strided:
            return None
        geometry, view = self.geometry, self.window
        strides = [geometry.term(axis, step) * self.itemsize for axis, step in zip(view.along, view.step)]
        first = self.storage[geometry.offset(view.start) :]
        return np.lib.stride_tricks.as_strided(first, self.shape, strides, writeable=self._is_writable())

    def _viewed(self, view: View, field: str | None = None) -> "Packed":
        """Another view of the geometry's array, or of one of its fields."""
        addressable = self._part.store.addressables[field] if field else self._addressed()[0]
        kind = np.ndarray if field else self._part.kind
        return self._of(
            self._part._replace(frame=addressable.frame.viewed(view), dtype=addressable.dtype, kind=kind)
        )

    def _is_whole(self) -> bool:
        store = self._part.store
        return self._part.frame == store.frame and self.dtype == store.dtype

    @property
    def unraveled(self) -> "Packed":
        """The whole array, if this is its `ravel()`, and otherwise this."""
        if "_unraveled" not in vars(self):
            store = self._part.store
            flat = store.frame.first, (math.prod(store.frame.shape),), (store.dtype.itemsize,)
            is_flat = self._part.frame == flat and self.dtype == store.dtype and not self._is_whole()
            self._unraveled = self._of(self._part._replace(frame=store.frame)) if is_flat else None
        return self if self._unraveled is None else self._unraveled

    def _is_writable(self) -> bool:
        return self._part.writable

    def _refuse_to_share(self) -> None:
        raise AttributeError(_NO_PLAIN_MEMORY)

    strides = ctypes = data = base = property(_refuse_to_share)

    # Copies

    def _blank(self, shape: Sequence[int]) -> np.ndarray:
        blank = (np.zeros if has_gaps(self.dtype) else np.empty)(shape, self.dtype)
        return blank.view(np.recarray) if self._part.kind is np.recarray else blank

    def unpack_into(self, plain: np.ndarray) -> None:
        if self._can_copy_into(plain):
            self._part.store.copy(plain, packing=False)
        else:
            plain[...] = self._part.values()

    def snapshot(self) -> np.ndarray:
        """The present contents of a whole array, for `unpack_changes`."""
        return self._part.store.storage.copy()

    def unpack_changes(self, plain: np.ndarray, before: np.ndarray) -> None:
        """Store in `plain` just the scalars whose bits have changed since the snapshot `before` was taken."""
        store = self._part.store
        if not self._can_copy_into(plain) or (before.shape, before.dtype) != (
            store.storage.shape,
            store.storage.dtype,
        ):
            raise ValueError(
                "Changes go from a whole packed array and its snapshot to a plain one of its dtype."
            )
        store.copy(plain, packing=False, before=np.ascontiguousarray(before))

    def _can_copy_into(self, plain: Any) -> bool:
        if plain.shape != self.shape:
            raise ValueError(f"Cannot unpack an array of shape {self.shape} into one of shape {plain.shape}.")
        if not plain.flags.writeable:
            raise ValueError("assignment destination is read-only")
        is_alike = type(plain) in (np.ndarray, np.recarray, np.memmap) and plain.dtype == self.dtype
        return is_alike and self._is_whole() and not np.may_share_memory(plain, self._part.store.storage)

    def _in_our_layout(self, plain: Any) -> Any:
        """A new array that NumPy made from a whole packed one, packed alike if its shape and dtype allow."""
        fits = plain.dtype == self.dtype or (is_scalar(plain.dtype) and is_scalar(self.dtype))
        if not (fits and self._is_whole() and plain.shape == self.shape):
            return plain
        return _packed_again(self._part.store.geometry, plain, vars(self).get("layout"))

    def copy(self, order: str | None = "C") -> Any:
        """A copy in the same layout. That of a view is plain."""
        return self._in_our_layout(self._part.values().copy(order))

    def __copy__(self) -> Any:
        return self._in_our_layout(copy.copy(self._part.values()))

    def __reduce_ex__(self, protocol: Any) -> Any:
        values = self._part.values()
        if not self._is_whole():
            return values.__reduce_ex__(protocol)
        return _packed_again, (self._part.store.geometry, values, vars(self).get("layout"))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        """Give a copy where NumPy would make one too, and otherwise refuse.

        The exception is a temporary, as in `np.asarray(layout.pack(values))`: nothing writes to it later.
        """
        if copy or (copy is None and dtype is not None and dtype != self.dtype):
            return self._plain_copy("K")
        is_temporary = (
            sys.getrefcount(self) <= _REFERENCES_TO_A_TEMPORARY
            and "layout" in vars(self)
            and sys.getrefcount(self._part.store) == 2  # ours, and that of this call: it has no views
            and id(self) not in map(id, sys._getframe(1).f_locals.values())  # Python 3.14 counts no locals
        )
        if copy is False or not is_temporary:
            raise NoPlainMemory(_NO_PLAIN_MEMORY)
        # Should something reach the array after all, a write to either side raises.
        self._part = self._part._replace(writable=False)
        vars(self).pop("_numba_type_", None)
        values = self._plain_copy("K")
        values.flags.writeable = False
        return values

    # Indexing

    def __getitem__(self, key: Any) -> Any:
        index = key if isinstance(key, tuple) else (key,)
        if place := self._place_of(index):
            return place[0][place[1]]
        if not self._is_basic(index):
            return call_on_stand_ins(operator.getitem, (self, key), {}, reads=not isinstance(key, str))
        if self._is_element(index) and not self.dtype.names:
            return self[*index, ...]._part.values()[()]
        view = call_on_stand_ins(operator.getitem, (self, key), {}, reads=False)
        if is_integer(key):
            self._rows[key] = view
        return view

    def __setitem__(self, key: Any, value: Any) -> None:
        index = key if isinstance(key, tuple) else (key,)
        if self._part.writable and np.isscalar(value) and (place := self._place_of(index)):
            place[0][place[1]] = value
            return
        if is_integer(key) and isinstance(value, Packed):
            self._refuse_swap(key, value)
        if self._is_element(index):
            call_on_stand_ins(operator.setitem, (self[*index, ...], (), value), {})
        elif self._is_basic(index):
            call_on_stand_ins(operator.setitem, (self[index], ..., value), {})
        else:
            call_on_stand_ins(operator.setitem, (self, key, value), {})

    @staticmethod
    def _is_basic(index: tuple[Any, ...]) -> bool:
        return all(part is None or part is ... or type(part) is slice or is_integer(part) for part in index)

    def _is_element(self, index: tuple[Any, ...]) -> bool:
        return len(index) == len(self.shape) and all(map(is_integer, index))

    def _place_of(self, index: tuple[Any, ...]) -> tuple[np.ndarray, int] | None:
        """The storage and the place of a single number, which is too little to make a stand-in for."""
        if self.dtype.names or not self._is_element(index) or self._sliced is None:
            return None
        if not all(-extent <= int(i) < extent for i, extent in zip(index, self.shape)):
            return None
        addressable, view = self._sliced
        whole = view.index_of(tuple(int(i) % extent for i, extent in zip(index, self.shape)))
        return addressable.storage, addressable.geometry.offset(whole)

    @cached_property
    def _rows(self) -> "WeakValueDictionary[int, Packed]":
        """The rows, or records, that were taken from this array and are still in use."""
        return WeakValueDictionary()

    def _refuse_swap(self, i: int, value: "Packed") -> None:
        """NumPy's `shuffle` does `A[i], A[j] = A[j], A[i]` to others' arrays, which loses a row."""
        held = self._rows.get(i)
        if held is not None and held is not value and any(row is value for row in self._rows.values()):
            raise NoPlainMemory(
                "Swapping two rows or records of a packed array, as shuffle does, would duplicate one. "
                "Write A[...] = A[rng.permutation(len(A))], or assign A[j].copy()."
            )

    @property
    def flat(self) -> "Flat":
        return Flat(self)

    # NumPy's methods and functions. The end of this file adds the rest.

    _call = staticmethod(call_on_stand_ins)  # type: ignore[assignment]

    def _view_or_copy(self, function: Callable[[Any], Any]) -> Any:
        result = call_on_stand_ins(function, (self,), {}, reads=False)
        return result if isinstance(result, Packed) else call_on_stand_ins(function, (self,), {})

    def view(self, *args: Any, **kwargs: Any) -> Any:
        view = self._view_or_copy(operator.methodcaller("view", *args, **kwargs))
        if view.dtype != self.dtype and self.dtype.names and has_gaps(self._part.store.dtype):
            raise TypeError(
                f"These packed records cannot be viewed as {view.dtype}, since the bytes between their "
                "fields are not stored. Index a field, or view np.array(packed)."
            )
        return view

    def __index__(self) -> int:
        if self.ndim == 1 and self.dtype.kind in "iu" and self.itemsize > 1:
            # After a TypeError, `bytearray` would take the values in the place of their bytes.
            raise ValueError("A packed array is no single index, nor a buffer. Use np.array(packed).")
        return call_on_stand_ins(operator.index, (self,), {}, reads=not self.shape)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        if method == "at" and isinstance(inputs[0], Packed) and not inputs[0]._part.writable:
            raise ValueError("assignment destination is read-only")  # which NumPy does not check here
        return call_on_stand_ins(getattr(ufunc, method), inputs, kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        # Without the dispatcher, which would come back here for an array in a container that stays closed.
        is_overridden = any(not issubclass(kind, Packed | np.ndarray) for kind in types)
        plain_function = function if is_overridden else getattr(function, "_implementation", function)
        result = call_on_stand_ins(plain_function, args, kwargs, reads=function not in _READ_NO_ELEMENT)
        keeps_layout = function is np.copy or (function in LIKE_FUNCTIONS and kwargs.get("subok", True))
        return self._in_our_layout(result) if keeps_layout and args and args[0] is self else result


class PackedRecArray(Packed):
    """Packed records whose fields are attributes. A field comes before every attribute that NumPy lacks."""

    def _is_field(self, name: str) -> bool:
        kind, fields = self._part.kind, self._part.dtype.fields or ()
        return kind in (np.recarray, np.record) and name in fields and not hasattr(kind, name)

    def __getattribute__(self, name: str) -> Any:
        return (
            self[name]
            if not name.startswith("_") and self._is_field(name)
            else super().__getattribute__(name)
        )

    def __setattr__(self, name: str, value: Any) -> None:
        if self._is_field(name):
            self[name] = value
        else:
            super().__setattr__(name, value)


class PackedRecord(PackedRecArray):
    """One record. Like NumPy's own, it sees later writes to its array, and its own reach the array."""

    def __getitem__(self, key: Any) -> Any:
        return call_on_stand_ins(operator.getitem, (self, key), {})

    def __setitem__(self, key: Any, value: Any) -> None:
        call_on_stand_ins(operator.setitem, (self, key, value), {})

    def _refuse(self) -> Any:
        """NumPy would put the whole record into each field of another, and pandas would drop the names."""
        raise NoPlainMemory(
            "A packed record is neither a number nor a sequence. Use record.copy(), "
            "or np.array(packed) for all the records."
        )

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return super().__array__(dtype, copy) if dtype is None or np.dtype(dtype).names else self._refuse()

    __bool__ = __float__ = __int__ = __complex__ = __iter__ = __len__ = _refuse


class Flat:
    """`array.flat`: the elements in C order, read when they are reached."""

    def __init__(self, base: Packed) -> None:
        self.base, self.index = base, 0

    def __len__(self) -> int:
        return self.base.size

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        if self.index >= len(self):
            raise StopIteration
        self.index += 1
        return self.base[self._index_of(self.index - 1)]

    def _index_of(self, position: int) -> Ints:
        return np.unravel_index(range(len(self))[position], self.base.shape)  # type: ignore[return-value]

    def __getitem__(self, key: Any) -> Any:
        self.index = 0
        if is_integer(key):
            return self.base[self._index_of(key)]
        return call_on_stand_ins(lambda array, key: array.flat[key], (self.base, key), {})

    def __setitem__(self, key: Any, value: Any) -> None:
        self.index = 0
        if is_integer(key):
            self.base[self._index_of(key)] = value
        else:
            call_on_stand_ins(lambda array, *item: array.flat.__setitem__(*item), (self.base, key, value), {})

    def copy(self) -> np.ndarray:
        return self.base.flatten()  # type: ignore[attr-defined]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if not copy:
            raise NoPlainMemory(_NO_PLAIN_MEMORY)
        return self.copy()

    def __eq__(self, other: object) -> Any:
        return self.copy() == other

    def __ne__(self, other: object) -> Any:
        return self.copy() != other


def _packed_again(geometry: Geometry, plain: np.ndarray, layout: Any) -> Packed:
    packed = Packed.whole(Store.holding(geometry, plain), type(plain))
    vars(packed)["layout"] = layout
    return packed


def _method(name: str) -> Callable[..., Any]:
    def on_stand_in(array: Any, *args: Any, **kwargs: Any) -> Any:
        return getattr(array, name)(*args, **kwargs)

    return lambda *args, **kwargs: call_on_stand_ins(on_stand_in, args, kwargs)


def _conversion(kind: Callable[[Any], Any]) -> Callable[[Packed], Any]:
    return lambda self: call_on_stand_ins(kind, (self,), {})


for _name in _METHODS.split():
    setattr(Packed, _name, _method(_name))
for _kind in _CONVERSIONS:
    setattr(Packed, f"__{_kind.__name__}__", _conversion(_kind))
