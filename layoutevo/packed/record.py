"""One element of a packed array of records."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from layoutevo.packed.stand_ins import StandIn, plain_within


class PackedRecord(StandIn):
    """Like NumPy's own record, it refers to the array: it sees later writes, and its own reach the array.

    NumPy takes it for no record of its own. So `plain[i] = record` raises, and needs `record.copy()`.
    """

    shape = plain_strides = ()
    __hash__ = None  # type: ignore[assignment]
    _array: Any
    _index: tuple[Any, ...]

    def __init__(self, array: Any, index: tuple[Any, ...]) -> None:
        self.__dict__.update(_array=array, _index=index)

    @property
    def dtype(self) -> Any:  # type: ignore[override]
        return self._array.dtype

    def _blank(self, shape: Any) -> Any:
        return self._array._blank(shape)

    def copy(self) -> Any:
        """The present values, as a record of NumPy's."""
        return self._array._elements[self._array._element_place(self._index)]

    def item(self) -> tuple[Any, ...]:
        """As in NumPy, a subarray comes as a view."""
        values = zip(self.dtype.names, self.copy().item())
        return tuple(self[name] if self.dtype[name].shape else value for name, value in values)

    tolist = item

    def unpack_into(self, plain: np.ndarray) -> None:
        plain[...] = self.copy()

    def _is_writable(self) -> bool:
        return False  # as a whole, by a function that is given it as `out`

    def _fields(self, key: Any) -> Any:
        return self._array[self.dtype.names[key] if isinstance(key, int | np.integer) else key]

    def __getitem__(self, key: Any) -> Any:
        if not isinstance(key, str | list | int | np.integer):
            raise IndexError(
                "Index a packed record with the name or the number of a field, or a list of names."
            )
        return self._fields(key)[self._index]

    def __setitem__(self, key: Any, value: Any) -> None:
        self._fields(key)[self._index] = value

    def __getattribute__(self, name: str) -> Any:
        """A field of a `recarray` comes before every attribute that NumPy's record lacks."""
        if not name.startswith("_") and not hasattr(np.record, name):
            dtype = self._array.dtype
            if dtype.type is np.record and name in dtype.fields:
                return self[name]
        return super().__getattribute__(name)

    def __getattr__(self, name: str) -> Any:
        if name in ("tobytes", "astype", "itemsize", "nbytes", "ndim", "size", "pprint"):
            return getattr(self.copy(), name)
        raise AttributeError(f"A packed record has no attribute {name!r}.")

    def __setattr__(self, name: str, value: Any) -> None:
        if self.dtype.type is not np.record or name not in self.dtype.fields:
            raise AttributeError(f"A packed record has no attribute {name!r} that can be set.")
        self[name] = value

    def __len__(self) -> int:
        return len(self.dtype.names)

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, self.dtype.names)

    def __eq__(self, other: object) -> Any:
        return self.copy() == plain_within(other)

    def __ne__(self, other: object) -> Any:
        return self.copy() != plain_within(other)

    def __bool__(self) -> bool:
        """NumPy would ask for this, or for the next, to put the whole record into each field of another."""
        raise TypeError(_NO_NUMBER)

    def __float__(self) -> float:
        raise TypeError(_NO_NUMBER)

    __int__ = __float__

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if copy is False or (dtype is not None and not np.dtype(dtype).names):
            raise TypeError(_NO_NUMBER)
        values = np.array(self.copy(), dtype).copy()
        values.flags.writeable = bool(copy)
        return values

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.copy().__reduce_ex__(protocol)

    def __repr__(self) -> str:
        return repr(self.copy())

    def __str__(self) -> str:
        return str(self.copy())


_NO_NUMBER = "NumPy cannot take a packed record here. Give it record.copy()."
