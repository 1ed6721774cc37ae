"""Faster ways than twins, for packed arrays in the host's memory."""

from collections.abc import Callable
from typing import Any

import numpy as np

from layoutevo.packed.copies.slabs import SlabBuffer, is_large, plain_axes, slab_keys
from layoutevo.packed.elementwise import call_elementwise
from layoutevo.packed.methods import ArrayMethods
from layoutevo.packed.reductions import QUICK_REDUCTIONS, reduce_quickly
from layoutevo.packed.stand_ins import StandIn

_REDUCING_FUNCTIONS = {getattr(np, name): name for name in QUICK_REDUCTIONS} | {
    np.amax: "max",
    np.amin: "min",
}


class Shortcuts(ArrayMethods):
    """Each method here gives exactly what that of `ArrayMethods` would."""

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        if method == "__call__" and kwargs.keys() <= {"out"}:
            result = call_elementwise(ufunc, inputs, kwargs.get("out", [None])[0])
            if result is not NotImplemented:
                return result
        return super().__array_ufunc__(ufunc, method, *inputs, **kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if function in _REDUCING_FUNCTIONS and args and args[0] is self:
            result = _reduced(self, _REDUCING_FUNCTIONS[function], args[1:], kwargs)
            if result is not NotImplemented:
                return result
        if function is np.copyto and len(args) == 2 and not kwargs:
            target, source = args
            is_array = isinstance(source, StandIn) or type(source) is np.ndarray
            if isinstance(target, StandIn) and is_array and source.dtype == target.dtype:
                target[...] = source  # type: ignore[index]
                return None
        return super().__array_function__(function, types, args, kwargs)

    def __pow__(self, exponent: Any) -> Any:
        is_square = type(exponent) is int and exponent == 2 and self.dtype.kind == "f"
        return np.square(self) if is_square else super().__pow__(exponent)  # type: ignore[misc, call-overload]

    def astype(
        self, dtype: Any, order: str = "K", casting: str = "unsafe", subok: bool = True, copy: bool = True
    ) -> Any:
        if not (
            is_large(self)
            and (order, casting, copy) == ("K", "unsafe", True)
            and np.dtype(dtype).kind in "biufc"
        ):
            return super().astype(dtype, order, casting, subok, copy)
        result, buffer = np.empty_like(self._blank_twin(), dtype), SlabBuffer(self)
        for key in slab_keys(self.shape, plain_axes(self), self.dtype.itemsize):
            result[key] = buffer.read(key)
        return result


def _reduced(array: Shortcuts, name: str, args: Any, kwargs: Any) -> Any:
    axes = [*args, *kwargs.values()]
    if len(axes) > 1 or kwargs.keys() - {"axis"}:
        return NotImplemented
    return reduce_quickly(name, array, axes[0] if axes else None)


def _reducing_method(name: str) -> Callable[..., Any]:
    def method(self: Shortcuts, *args: Any, **kwargs: Any) -> Any:
        result = _reduced(self, name, args, kwargs)
        return getattr(ArrayMethods, name)(self, *args, **kwargs) if result is NotImplemented else result

    method.__name__ = name
    return method


def _add_reductions() -> None:
    for name in QUICK_REDUCTIONS:
        setattr(Shortcuts, name, _reducing_method(name))


_add_reductions()
