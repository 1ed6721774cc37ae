"""What a CuPy array offers in Python, for packed arrays on a GPU."""

import operator
from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from layoutevo.cuda.library import cupy
from layoutevo.layout.strides import Ints, axes_of_copy, compact_strides, dense_strides
from layoutevo.packed.base import LIKE_FUNCTIONS, PackedArray
from layoutevo.packed.gpu.changes import store_changes
from layoutevo.packed.gpu.plain import as_cupy
from layoutevo.packed.gpu.stand_ins import run_on_stand_ins, strided_empty, view_by_stand_in

_READING_IN_CUPY = """
    all any argmax argmin argpartition argsort astype choose clip compress conj conjugate cumprod cumsum dot
    dump dumps flatten item max mean min nonzero prod ptp repeat round searchsorted std sum take tobytes
    tofile tolist trace var __bool__ __complex__ __float__ __format__ __int__ __repr__ __str__
"""
_WRITING_IN_CUPY = "byteswap partition put set sort"
_WRITING_FUNCTIONS: dict[Any, str] = {
    np.copyto: "dst",
    np.fill_diagonal: "a",
    np.place: "arr",
    np.put: "a",
    np.put_along_axis: "arr",
    np.putmask: "a",
}
"""Functions that write into their first argument, and its name."""
_NO_PLAIN_MEMORY = (
    "A packed array cannot be read as plain device memory. Pass it to a layoutevo.CudaKernel or to "
    "result.wrap(kernel), or use array.unpack() for a plain copy."
)


class _OnTheClassOnly:
    """A method that an instance shows as None.

    CuPy's operators give way to an operand whose `__array_ufunc__` is None, and to no other. They ask the
    instance, and NumPy asks the class.
    """

    def __init__(self, method: Callable[..., Any]) -> None:
        self._method = method

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self._method if instance is None else None


class OnDevice(PackedArray):
    """A packed array in the place of a CuPy array. Subclasses do the indexing and the copying."""

    # An in-place operator returns its stand-in, which is therefore written back.
    _call, _view_or_copy = staticmethod(run_on_stand_ins), view_by_stand_in  # type: ignore[assignment]

    def __setitem__(self, key: Any, value: Any) -> None:
        raise NotImplementedError

    def _store(self, plain: Any) -> None:
        """Take the values of a CuPy array of this shape and dtype."""
        raise NotImplementedError

    def _places(self) -> tuple[Any, Any]:
        """Flat memory, and the place in it of each element."""
        raise NotImplementedError

    @property
    def dtype(self) -> np.dtype:  # type: ignore[override]
        return self.storage.dtype

    @property
    def device(self) -> Any:
        return self.storage.device

    @cached_property
    def likeness(self) -> object:
        """The same object only for arrays that a compiled kernel treats alike. It is quick to compare."""
        placing = getattr(self, "geometry", None), getattr(self, "window", None), self.plain_strides
        return _token(*placing, self.dtype, self.dtype.isalignedstruct)

    def snapshot(self) -> Any:
        return self._stand_in()

    def unpack_changes(self, plain: Any, before: Any) -> None:
        """Store into a plain array only the scalars that have changed since a `snapshot`."""
        store_changes(as_cupy(plain), before, self._stand_in())

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("real", "imag"):
            run_on_stand_ins(setattr, (self, name, value), {}, [self])
        else:
            super().__setattr__(name, value)

    def view(self, *args: Any, **kwargs: Any) -> Any:
        return self._view_or_copy(operator.methodcaller("view", *args, **kwargs))

    @property
    def flat(self) -> Any:
        return _Flat(self)

    @flat.setter
    def flat(self, values: Any) -> None:
        self.flat[:] = values

    def get(self, *args: Any, **kwargs: Any) -> np.ndarray:
        """The values on the host."""
        return self._plain_copy("K").get(*args, **kwargs)

    def copy_to_host(self, ary: np.ndarray | None = None, stream: Any = 0) -> np.ndarray:
        """As numba's device arrays have it, but it always waits for the device."""
        cupy().cuda.runtime.deviceSynchronize()
        if ary is None:
            return self.get() if self.dtype.names else self.get(order="A")
        ary[...] = self.get()
        return ary

    def copy_to_device(self, ary: Any, stream: Any = 0) -> None:
        """As numba's device arrays have it, but it always waits for the device."""
        if (ary.shape, ary.dtype) != (self.shape, self.dtype):
            raise ValueError(f"Cannot copy {ary.shape} {ary.dtype} into {self.shape} {self.dtype}.")
        cupy().cuda.runtime.deviceSynchronize()
        self._store(ary.unpack() if isinstance(ary, OnDevice) else as_cupy(ary))
        cupy().cuda.runtime.deviceSynchronize()

    def fill(self, value: Any) -> None:
        element = cupy().empty((), self.dtype)
        run_on_stand_ins(element.fill, (value,), {})
        self._store(cupy().broadcast_to(element, self.shape))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if not copy:
            raise TypeError("An array on the GPU cannot be viewed from the host. Copy it with array.get().")
        return np.asarray(self.get(), dtype)

    @_OnTheClassOnly
    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        written = inputs[:1] if method == "at" else kwargs.get("out", ())
        return run_on_stand_ins(getattr(ufunc, method), inputs, kwargs, written)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if function in (np.shares_memory, np.may_share_memory):
            return _overlap_on_device(*args[:2])
        if args and args[0] is self:
            if function is np.copy:
                return self.copy(args[1] if args[1:] else kwargs.get("order", "K"))
            if function in LIKE_FUNCTIONS:
                return self._like(function, *args[1:], **kwargs)
        written = [kwargs.get("out")]
        if function in _WRITING_FUNCTIONS:
            written.append(args[0] if args else kwargs[_WRITING_FUNCTIONS[function]])
        return run_on_stand_ins(function, args, kwargs, written)

    def __cupy_override_elementwise_kernel__(self, kernel: Any, *args: Any, **kwargs: Any) -> Any:
        """CuPy calls this for `cupy.sqrt(array)` and for an `ElementwiseKernel`."""
        if any(parameter.raw for parameter in getattr(kernel, "params", ())):
            raise TypeError(_NO_PLAIN_MEMORY)
        return run_on_stand_ins(kernel, args, kwargs, [*args[kernel.nin :], kwargs.get("out")])

    def __cupy_get_ndarray__(self) -> Any:
        """CuPy calls this to share an object's memory. A copy would lose what is written to it."""
        raise TypeError(_NO_PLAIN_MEMORY)

    def _like(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        return self._in_our_layout(run_on_stand_ins(function, (self._blank_stand_in(), *args), kwargs))

    def _in_our_layout(self, plain: Any) -> Any:
        """A new array that was made from this one. A whole array has it packed alike."""
        return plain

    def copy(self, order: str | None = "C") -> Any:
        """A copy in the same layout. That of a view is a plain array."""
        return self._in_our_layout(self._plain_copy(order or "C"))

    def __copy__(self) -> Any:
        return self.copy("K")

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._plain_copy("A").__reduce_ex__(protocol)

    def _blank(self, shape: Sequence[int]) -> Any:
        return cupy().empty(shape, self.dtype)

    def _copy_strides(self, order: str | None) -> Ints:
        axes = axes_of_copy(self.shape, self.plain_strides, self.itemsize, order)
        return dense_strides(self.shape, self.itemsize, axes)

    def _stand_in_strides(self) -> Ints:
        """The field of a record may have strides that are not whole elements, which a GPU cannot follow."""
        if any(stride % self.itemsize for stride in self.plain_strides):
            return self._copy_strides("K")
        return compact_strides(self.shape, self.plain_strides, self.itemsize)

    def _blank_stand_in(self) -> Any:
        return strided_empty(self.shape, self._stand_in_strides(), self.dtype)

    def _stand_in(self) -> Any:
        stand_in = self._blank_stand_in()
        self.unpack_into(stand_in)
        return stand_in

    def _assign(self, value: Any) -> None:
        """CuPy converts and broadcasts, into a stand-in, so the value may overlap this array."""
        stand_in = self._blank_stand_in()
        run_on_stand_ins(stand_in.__setitem__, (..., value), {})
        self._store(stand_in)


@lru_cache(maxsize=1024)
def _token(*facts: Any) -> object:
    return object()


class _Flat:
    """`array.flat`, which CuPy indexes with an integer or a slice."""

    def __init__(self, base: OnDevice) -> None:
        self.base = base

    def __len__(self) -> int:
        return self.base.size

    def __iter__(self) -> Any:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, int):
            return self.base[np.unravel_index(range(len(self))[key], self.base.shape)].copy()
        return run_on_stand_ins(lambda stand_in: stand_in.flat[key], [self.base], {})

    def __setitem__(self, key: Any, value: Any) -> None:
        run_on_stand_ins(
            lambda stand_in, value: stand_in.flat.__setitem__(key, value), (self.base, value), {}, [self.base]
        )

    def copy(self) -> Any:
        return self.base.unpack().ravel()


def _overlap_on_device(first: Any, second: Any) -> bool:
    cp = cupy()
    if not all(isinstance(one, OnDevice) for one in (first, second)):
        return bool(cp.shares_memory(*(getattr(one, "storage", one) for one in (first, second))))
    if first.storage.data.mem is not second.storage.data.mem:
        return False
    if (
        first.dtype.kind == "c"
        or second.dtype.kind == "c"
        or first.storage.data.ptr == second.storage.data.ptr
    ):
        return bool(cp.isin(first._places()[1], second._places()[1]).any())
    return False  # real and imaginary parts, or two members of a group


def _on_stand_in(name: str, writes: bool) -> Callable[..., Any]:
    def method(self: OnDevice, *args: Any, **kwargs: Any) -> Any:
        written = [kwargs.get("out"), self if writes else None]
        return run_on_stand_ins(getattr(cupy().ndarray, name), (self, *args), kwargs, written)

    return method


for _name in f"{_READING_IN_CUPY} {_WRITING_IN_CUPY}".split():
    setattr(OnDevice, _name, _on_stand_in(_name, writes=_name in _WRITING_IN_CUPY.split()))
