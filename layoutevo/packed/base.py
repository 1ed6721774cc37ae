"""What packed arrays on the host and on a GPU have in common."""

import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from layoutevo.layout.strides import axes_of_copy, order_of

_BINARY_OPERATORS = "add sub mul truediv floordiv mod pow matmul lshift rshift and or xor"
_OTHER_OPERATORS = "lt le eq ne gt ge neg pos abs invert contains"
_VIEWING_METHODS = "diagonal ravel reshape squeeze swapaxes transpose"
LIKE_FUNCTIONS = {np.empty_like, np.zeros_like, np.ones_like, np.full_like}


class NoPlainMemory(TypeError):
    """Code that needs a real array was given a packed one, which cannot act exactly like it there."""


@dataclass(frozen=True)
class ArrayFlags:
    """The `flags` of a packed array. They cannot be set."""

    writeable: bool
    c_contiguous: bool
    f_contiguous: bool

    def __getitem__(self, name: str) -> bool:
        return getattr(self, name.lower())


class PackedArray:
    """An array in a layout. It gives the answers of a plain one with `plain_strides`, or raises."""

    shape: Any
    dtype: Any
    plain_strides: Any
    geometry: Any
    storage: Any
    layout: Any = None
    """What `Layout.pack` made this array with."""
    __hash__ = None  # type: ignore[assignment]

    def __getitem__(self, key: Any) -> Any:
        raise NotImplementedError

    def unpack_into(self, plain: Any) -> None:
        """Write the values into an array of this shape."""
        raise NotImplementedError

    def _blank(self, shape: Sequence[int]) -> Any:
        """A new plain array for elements like ours."""
        raise NotImplementedError

    def _call(self, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Call a function with stand-ins for packed arrays. An operand that it works on in place changes."""
        raise NotImplementedError

    def _view_or_copy(self, function: Callable[[Any], Any]) -> Any:
        """Call a function that reads no element where it gives a view, such as `reshape`."""
        raise NotImplementedError

    def _is_writable(self) -> bool:
        return True

    def unpack(self) -> Any:
        """The values, as a new array in C order."""
        return self._plain_copy("C")

    def _plain_copy(self, order: str | None) -> Any:
        axes = axes_of_copy(self.shape, self.plain_strides, self.itemsize, order)
        plain = self._blank([self.shape[axis] for axis in axes])
        plain = plain if axes == sorted(axes) else plain.transpose(np.argsort(axes).tolist())
        type(self).unpack_into(self, plain)  # a field of a recarray may have that name
        return plain

    @property
    def plain_order(self) -> str:
        """What numba would say of the plain array: "C", "F" or "A"."""
        return order_of(self.shape, self.plain_strides, self.itemsize)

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

    mT = property(lambda self: self._view_or_copy(operator.attrgetter("mT")))
    real = property(lambda self: self._view_or_copy(operator.attrgetter("real")))
    imag = property(lambda self: self._view_or_copy(operator.attrgetter("imag")))

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("len() of unsized object")
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        return (self[i,] for i in range(len(self)))

    def __deepcopy__(self, memo: Any) -> Any:
        return self.__copy__()  # type: ignore[attr-defined]

    def resize(self, *args: Any, **kwargs: Any) -> None:
        raise ValueError("A packed array cannot be resized in place. Pack np.resize(array, shape).")


def _viewing_method(name: str) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: self._view_or_copy(operator.methodcaller(name, *args, **kwargs))


def _operator(function: Callable[..., Any], reflected: bool = False) -> Callable[..., Any]:
    return lambda self, *others: self._call(function, (*others, self) if reflected else (self, *others), {})


def _add_methods() -> None:
    methods = {name: _viewing_method(name) for name in _VIEWING_METHODS.split()}
    methods |= {"__divmod__": _operator(divmod), "__rdivmod__": _operator(divmod, reflected=True)}
    for name in f"{_BINARY_OPERATORS} {_OTHER_OPERATORS}".split():
        methods[f"__{name}__"] = _operator(getattr(operator, f"__{name}__"))
    for name in _BINARY_OPERATORS.split():
        methods[f"__r{name}__"] = _operator(getattr(operator, f"__{name}__"), reflected=True)
        methods[f"__i{name}__"] = _operator(getattr(operator, f"__i{name}__"))
    for name, method in methods.items():
        setattr(PackedArray, name, method)


_add_methods()
