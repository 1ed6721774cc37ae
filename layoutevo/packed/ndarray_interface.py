"""The attributes, operators and iterators of an `ndarray`, for packed arrays."""

import math
import operator
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from layoutevo.layout.strides import order_of
from layoutevo.packed.methods import ArrayMethods, method_for_view, method_on_twin
from layoutevo.packed.stand_ins import StandIn, call_on_twins, frozen_twin, plain_values, view_through_twin

_BINARY_OPERATORS = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "truediv": np.true_divide,
    "floordiv": np.floor_divide,
    "mod": np.remainder,
    "lshift": np.left_shift,
    "rshift": np.right_shift,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    # These are more than their ufuncs: `A ** 0.5` is a square root, and `@=` checks the shapes.
    "pow": None,
    "matmul": None,
}
_COMPARISONS = {
    "lt": np.less,
    "le": np.less_equal,
    "eq": np.equal,
    "ne": np.not_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}
_UNARY_OPERATORS = {"neg": np.negative, "pos": np.positive, "abs": np.absolute, "invert": np.invert}
_CONVERSIONS = "__bool__ __int__ __float__ __complex__ __index__ __contains__ __format__ tolist"


@dataclass(frozen=True)
class ArrayFlags:
    """The `flags` of a packed array. They cannot be set."""

    writeable: bool
    c_contiguous: bool = False
    f_contiguous: bool = False
    aligned: bool = True
    owndata: bool = False

    def __getitem__(self, name: str) -> bool:
        return getattr(self, name.lower())


class Indirect(ArrayMethods):
    """An array over flat `storage`. Subclasses do the indexing."""

    __hash__ = None  # type: ignore[assignment]

    def __getitem__(self, key: Any) -> Any:
        raise NotImplementedError

    def __setitem__(self, key: Any, value: Any) -> None:
        raise NotImplementedError

    def _is_writable(self) -> bool:
        return self.storage.flags.writeable

    @property
    def dtype(self) -> np.dtype:  # type: ignore[override]
        return self.storage.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return self.size * self.itemsize

    @property
    def flags(self) -> ArrayFlags:
        """Contiguity is that of the plain array, and `ravel` keeps its promise."""
        backwards = order_of(self.shape[::-1], self.plain_strides[::-1], self.itemsize)
        return ArrayFlags(self._is_writable(), self.plain_order == "C", backwards == "C")

    @property
    def T(self) -> Any:
        return self.transpose()  # type: ignore[attr-defined]

    @property
    def mT(self) -> Any:
        return view_through_twin(self, operator.attrgetter("mT"))

    @property
    def real(self) -> Any:
        return view_through_twin(self, np.real)

    @real.setter
    def real(self, value: Any) -> None:
        self.real[...] = value

    @property
    def imag(self) -> Any:
        return view_through_twin(self, np.imag)

    @imag.setter
    def imag(self, value: Any) -> None:
        self.imag[...] = value

    @property
    def flat(self) -> "FlatIterator":
        return FlatIterator(self)

    @flat.setter
    def flat(self, values: Any) -> None:
        self.flat[:] = values

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("len() of unsized object")
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        """Where NumPy would have shared the memory, the copy is read-only, so that no write gets lost."""
        if copy is False:
            raise ValueError("A tiled array cannot be viewed as an ndarray. Copy it with array.unpack().")
        if dtype is not None and dtype != self.dtype:
            return self.astype(dtype)
        return self._plain_copy("K") if copy else frozen_twin(self._twin())

    def item(self, *index: Any) -> Any:
        index = index[0] if len(index) == 1 and isinstance(index[0], tuple) else index
        if not index:
            return self.unpack().item()
        if len(index) not in (1, self.ndim):
            raise ValueError("incorrect number of indices for array")
        index = tuple(map(operator.index, index))
        return (self.flat[index[0]] if len(index) == 1 else self[index]).item()

    def fill(self, value: Any) -> None:
        element = np.empty((), self.dtype)
        element.fill(plain_values(value))
        self[...] = element


class FlatIterator:
    """`array.flat`: the elements in C order, read when they are reached."""

    def __init__(self, base: Indirect) -> None:
        self.base, self.index = base, 0

    def __len__(self) -> int:
        return self.base.size

    def __iter__(self) -> "FlatIterator":
        return self

    def __next__(self) -> Any:
        if self.index >= len(self):
            raise StopIteration
        self.index += 1
        return self.base[self._index_of(self.index - 1)]

    @property
    def coords(self) -> tuple[int, ...]:
        return self._index_of(self.index)

    def copy(self) -> Any:
        return self.base.unpack().reshape(-1)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        values = self.copy()
        values.flags.writeable = bool(copy)
        return values

    def __getitem__(self, key: Any) -> Any:
        self.index = 0
        positions = self._positions(key)
        return self.base[self._index_of(positions)] if self.base.ndim else self.copy()[positions]

    def __setitem__(self, key: Any, value: Any) -> None:
        self.index = 0
        positions = self._positions(key)
        if not isinstance(positions, int):
            # Unlike an array, a flat iterator repeats the values as far as needed.
            values = np.empty(positions.shape, self.base.dtype)
            values.flat[:] = value = plain_values(value)
            if not np.size(value):
                return
            value = values
        self.base[self._index_of(positions)] = value

    def _positions(self, key: Any) -> Any:
        key, size = plain_values(key[0] if isinstance(key, tuple) and len(key) == 1 else key), len(self)
        if isinstance(key, int | np.integer) and not isinstance(key, bool):
            if not -size <= key < size:
                raise IndexError(f"index {key} is out of bounds for size {size}")
            return int(key) % size
        if key is Ellipsis or isinstance(key, slice):
            return np.arange(*(slice(None) if key is Ellipsis else key).indices(size))
        chosen = np.asarray(key)
        if chosen.dtype == bool and chosen.shape == (size,):
            return np.flatnonzero(chosen)
        if isinstance(key, tuple) or (chosen.size and chosen.dtype.kind not in "iu"):
            raise IndexError("Index a flat iterator with an integer, a slice, integers, or a flat mask.")
        chosen = chosen.astype(np.intp)
        if chosen.size and not -size <= chosen.min() <= chosen.max() < size:
            raise IndexError(f"an index is out of bounds for size {size}")
        return chosen % max(size, 1)

    def _index_of(self, position: Any) -> tuple[Any, ...]:
        index = []
        for extent in self.base.shape[:0:-1]:
            position, i = divmod(position, max(extent, 1))
            index.append(i)
        return (position, *reversed(index))[: self.base.ndim]


def is_ordinary_operand(value: Any) -> bool:
    """Whether an operator on an array and this value is just a ufunc. With an `np.matrix`, it is not."""
    if type(value) is np.ndarray or isinstance(value, StandIn | np.generic):
        return value.dtype.kind in "biufc"
    return type(value) in (bool, int, float, complex)


def _operator_method(function: Any, ufunc: Any, *, reflected: bool = False, in_place: bool = False) -> Any:
    def method(self: Indirect, other: Any) -> Any:
        operands = (other, self) if reflected else (self, other)
        if ufunc is None or not (is_ordinary_operand(other) and is_ordinary_operand(self)):
            return call_on_twins(function, operands, {}, [self] if in_place else [])
        return ufunc(*operands, out=(self,)) if in_place else ufunc(*operands)

    return method


def _flat_comparison(function: Callable[[Any, Any], Any]) -> Any:
    return lambda self, other: function(self.copy(), other)


def _add_operators() -> None:
    methods = {name: method_on_twin(name) for name in _CONVERSIONS.split()}
    methods |= {name: method_for_view(name) for name in ("diagonal", "squeeze", "swapaxes", "transpose")}
    for name, ufunc in _BINARY_OPERATORS.items():
        function = getattr(operator, f"__{name}__")
        methods[f"__{name}__"] = _operator_method(function, ufunc)
        methods[f"__r{name}__"] = _operator_method(function, ufunc, reflected=True)
        methods[f"__i{name}__"] = _operator_method(getattr(operator, f"__i{name}__"), ufunc, in_place=True)
    methods["__divmod__"] = _operator_method(divmod, np.divmod)
    methods["__rdivmod__"] = _operator_method(divmod, np.divmod, reflected=True)
    for name, comparison in _COMPARISONS.items():
        methods[f"__{name}__"] = _operator_method(getattr(operator, name), comparison)
        setattr(FlatIterator, f"__{name}__", _flat_comparison(getattr(operator, name)))
    for name, unary in _UNARY_OPERATORS.items():
        methods[f"__{name}__"] = (lambda function: lambda self: function(self))(unary)
    for name, method in methods.items():
        setattr(Indirect, name, method)


_add_operators()

# NumPy's `shuffle` swaps the rows of anything but a real `ndarray` as views, which duplicates them. It offers
# no hook, but it warns first, and so it can be stopped.
warnings.filterwarnings("error", "you are shuffling a '(Packed|Strided|Scattered)(Records)?' ", UserWarning)
