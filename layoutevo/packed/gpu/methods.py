"""What a CuPy array offers in Python, for packed arrays on a GPU."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from layoutevo.cuda.library import cupy
from layoutevo.layout.strides import Ints
from layoutevo.packed.gpu.plain import as_cupy
from layoutevo.packed.gpu.stand_ins import run_on_twins, strided_empty, view_by_twin
from layoutevo.packed.methods import LIKE_FUNCTIONS, WRITING_FUNCTIONS
from layoutevo.packed.ndarray_interface import Indirect

_READING_IN_CUPY = """
    all any argmax argmin argpartition argsort astype choose clip compress conj conjugate cumprod cumsum dot
    dump dumps flatten item max mean min nonzero prod ptp repeat round searchsorted std sum take tobytes
    tofile tolist trace var __bool__ __complex__ __float__ __format__ __int__ __repr__ __str__
"""
_WRITING_IN_CUPY = "byteswap partition put set sort"
_VIEWING_IN_CUPY = "diagonal ravel reshape squeeze swapaxes transpose view"
_ARITHMETIC = "add sub mul truediv floordiv mod pow matmul lshift rshift and or xor"
_OTHER_OPERATORS = "lt le eq ne gt ge neg pos abs invert contains"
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


class OnDevice(Indirect):
    """Mixed into a kind of packed array, this makes it stand in for a CuPy array."""

    @property
    def xp(self) -> Any:  # type: ignore[override]
        return cupy()

    @property
    def device(self) -> Any:
        return self.storage.device

    @property
    def mT(self) -> Any:
        return view_by_twin(self, operator.attrgetter("mT"))

    @property
    def real(self) -> Any:
        return view_by_twin(self, operator.attrgetter("real"))

    @real.setter
    def real(self, value: Any) -> None:
        run_on_twins(setattr, (self, "real", value), {}, [self])

    @property
    def imag(self) -> Any:
        return view_by_twin(self, operator.attrgetter("imag"))

    @imag.setter
    def imag(self, value: Any) -> None:
        run_on_twins(setattr, (self, "imag", value), {}, [self])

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
        element = self.xp.empty((), self.dtype)
        run_on_twins(element.fill, (value,), {})
        self._store(self.xp.broadcast_to(element, self.shape))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise ValueError("An array on the GPU cannot be viewed from the host. Copy it with array.get().")
        return np.asarray(self.get(), dtype)

    @_OnTheClassOnly
    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        written = inputs[:1] if method == "at" else kwargs.get("out", ())
        return run_on_twins(getattr(ufunc, method), inputs, kwargs, written)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if function in (np.shares_memory, np.may_share_memory):
            return _overlap_on_device(*args[:2])
        if args and args[0] is self:
            if function is np.copy:
                return self.copy(args[1] if args[1:] else kwargs.get("order", "K"))
            if function in LIKE_FUNCTIONS:
                return self._like(function, *args[1:], **kwargs)
        written = [kwargs.get("out")]
        if function in WRITING_FUNCTIONS:
            written.append(args[0] if args else kwargs[WRITING_FUNCTIONS[function]])
        return run_on_twins(function, args, kwargs, written)

    def __cupy_override_elementwise_kernel__(self, kernel: Any, *args: Any, **kwargs: Any) -> Any:
        """CuPy calls this for `cupy.sqrt(array)` and for an `ElementwiseKernel`."""
        if any(parameter.raw for parameter in getattr(kernel, "params", ())):
            raise TypeError(_NO_PLAIN_MEMORY)
        return run_on_twins(kernel, args, kwargs, [*args[kernel.nin :], kwargs.get("out")])

    def __cupy_get_ndarray__(self) -> Any:
        """CuPy calls this to share an object's memory. A copy would lose what is written to it."""
        raise TypeError(_NO_PLAIN_MEMORY)

    def _like(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        plain = run_on_twins(function, (self._blank_twin(), *args), kwargs)
        if not self._is_whole() or plain.shape != self.shape:
            return plain
        sibling = self._around(self._new_storage(self.storage.size, plain.dtype, zeroed=True), plain.strides)
        sibling.layout = self.layout
        if function not in (np.empty_like, np.zeros_like):
            sibling._store(plain)
        return sibling

    @staticmethod
    def _new_storage(size: int, dtype: Any, *, zeroed: bool) -> Any:
        return (cupy().zeros if zeroed else cupy().empty)(size, dtype)

    def _twin_strides(self) -> Ints:
        """The field of a record may have strides that are not whole elements, which a GPU cannot follow."""
        if any(stride % self.itemsize for stride in self.plain_strides):
            return self._copy_strides("K", self.itemsize)
        return super()._twin_strides()

    def _blank_twin(self) -> Any:
        return strided_empty(self.shape, self._twin_strides(), self.dtype)

    def _is_writable(self) -> bool:
        return True

    def _assign(self, value: Any) -> None:
        """CuPy converts and broadcasts, into a twin, so the value may overlap this array."""
        twin = self._blank_twin()
        run_on_twins(twin.__setitem__, (..., value), {})
        self._store(twin)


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
        return run_on_twins(lambda twin: twin.flat[key], [self.base], {})

    def __setitem__(self, key: Any, value: Any) -> None:
        run_on_twins(
            lambda twin, value: twin.flat.__setitem__(key, value), (self.base, value), {}, [self.base]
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


def _on_twin(name: str, writes: bool = False) -> Callable[..., Any]:
    def method(self: OnDevice, *args: Any, **kwargs: Any) -> Any:
        written = [kwargs.get("out"), self if writes else None]
        return run_on_twins(getattr(cupy().ndarray, name), (self, *args), kwargs, written)

    return method


def _for_view(name: str) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: view_by_twin(self, operator.methodcaller(name, *args, **kwargs))


def _operator(function: Callable[..., Any], reflected: bool = False) -> Callable[..., Any]:
    """An in-place operator returns its twin, which is therefore written back."""
    return lambda self, *other: run_on_twins(function, (*other, self) if reflected else (self, *other), {})


def _add_methods() -> None:
    methods = {name: _on_twin(name) for name in _READING_IN_CUPY.split()}
    methods |= {name: _on_twin(name, writes=True) for name in _WRITING_IN_CUPY.split()}
    methods |= {name: _for_view(name) for name in _VIEWING_IN_CUPY.split()}
    for name in _ARITHMETIC.split():
        methods[f"__{name}__"] = _operator(getattr(operator, f"__{name}__"))
        methods[f"__r{name}__"] = _operator(getattr(operator, f"__{name}__"), reflected=True)
        methods[f"__i{name}__"] = _operator(getattr(operator, f"__i{name}__"))
    methods |= {
        f"__{name}__": _operator(getattr(operator, f"__{name}__")) for name in _OTHER_OPERATORS.split()
    }
    methods |= {"__divmod__": _operator(divmod), "__rdivmod__": _operator(divmod, reflected=True)}
    for name, method in methods.items():
        setattr(OnDevice, name, method)


_add_methods()
