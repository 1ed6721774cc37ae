"""Calls of a kernel over flat buffers: they go to its shaped copy wherever the axes hold."""

import inspect
import warnings
from collections import ChainMap
from collections.abc import Hashable
from functools import cached_property, update_wrapper
from typing import Any

import numpy as np
from numba.core.errors import NumbaError

from layoutevo.backends.frozen import ChangedGlobals, ChangedSource, FrozenGlobals
from layoutevo.backends.numba_cpu.concurrency import call_in_place
from layoutevo.backends.numba_cpu.looped_calls import WrappedLoops
from layoutevo.backends.numba_cpu.packer import PACKER
from layoutevo.backends.numba_cpu.wrapping import Wrapped, as_frozen, run_on_stand_ins
from layoutevo.backends.wrapping import Schemes, Values
from layoutevo.handover.edit import NoEdit
from layoutevo.handover.functions import scope_of
from layoutevo.layout import Shape
from layoutevo.packed.array import Packed
from layoutevo.packed.clones import Clone, Clones, full_arguments
from layoutevo.packed.containers import holds_packed
from layoutevo.program.axes import Axes
from layoutevo.program.callables import Looped
from layoutevo.program.rewrite import Rewrites
from layoutevo.rewriting.flat.loading import shaped_copies

_ARRAYS = np.ndarray, np.memmap, np.recarray
_MOST_OUTLINES = 64  # of calls that are remembered


def wrapped(kernel: Any, schemes: Schemes, rewrites: Rewrites, axes: Axes | None) -> Any:
    if isinstance(kernel, Looped):
        return WrappedLoops(kernel, schemes)
    if axes and (rewrites or any(schemes.values())):
        return Shaped(kernel, schemes, rewrites, axes)
    return Wrapped(kernel, schemes, rewrites)


def shapes_in(axes: Axes, values: Values, scope: dict[str, Any]) -> dict[str, Shape]:
    """Those of the buffers, or none if the axes do not hold. `scope` has the kernel's globals."""
    shapes = axes.shapes(ChainMap({**values}, scope))
    return shapes if all(_has_a_view(values.get(name), shape) for name, shape in shapes.items()) else {}


def _has_a_view(array: Any, shape: Shape) -> bool:
    """`ravel` gives a copy of an array that is not contiguous, and `reshape` refuses it."""
    if isinstance(array, Packed):
        return array.unraveled.shape == shape and array.unraveled.plain_order == "C"
    return type(array) in _ARRAYS and array.flags.c_contiguous


def _viewed(array: Any, shape: Shape) -> Any:
    if isinstance(array, Packed):
        return array.unraveled
    return array if array.shape == shape else array.reshape(shape)


def _kinds(values: Values) -> Hashable:
    return *values, *[
        (type(one), getattr(one, "dtype", 0), getattr(one, "ndim", 0)) for one in values.values()
    ]


def _outline(value: Any, is_named: bool) -> object:
    """All that decides whether the axes hold. An integer counts only if it `is_named` in them."""
    if isinstance(value, Packed):
        return value.dtype, value.shape, value.unraveled.shape, value.unraveled.plain_strides
    if isinstance(value, np.ndarray):
        return type(value), value.dtype, value.shape, value.strides
    if isinstance(value, tuple):
        return type(value), *[_outline(one, is_named) for one in value]
    return (type(value), value) if is_named and isinstance(value, int | np.integer) else type(value)


def flattened(axes: Axes, values: Values) -> dict[str, Any]:
    """Arguments with axes, as the user's own kernel has them."""
    return {**values} | {name: values[name].reshape(-1) for name in axes.extents if name not in axes.raveled}


def packed_flat(axes: Axes, schemes: Schemes, values: Values, scope: dict[str, Any]) -> dict[str, Any]:
    """A packed buffer looks flat. One that keeps its layout, or that the axes do not suit, passes through."""
    views = {name: _viewed(values[name], shape) for name, shape in shapes_in(axes, values, scope).items()}
    views = {name: view for name, view in views.items() if schemes.get(name) or name in axes.raveled}
    schemes = {place: one for place, one in schemes.items() if place in views or place not in axes.extents}
    packed = PACKER.pack(schemes, {**values} | views)
    return packed | {
        name: values[name] if packed[name] is view else packed[name].reshape(values[name].shape)
        for name, view in views.items()
    }


class Shaped:
    """It is called like the `kernel`. A `copy` that is given has its rewrites already."""

    def __init__(
        self, kernel: Any, schemes: Schemes, rewrites: Rewrites, axes: Axes, copy: Any = None
    ) -> None:
        self._kernel, self._schemes, self._rewrites, self._axes = kernel, schemes, rewrites, axes
        self._signature, self._given_copy = inspect.signature(kernel.py_func), copy
        self._frozen, self._is_usable = FrozenGlobals(kernel), dict[Hashable, bool]()
        self._parameters, self._named = (*self._signature.parameters,), axes.names
        self._shapes: dict[Hashable, dict[str, Shape]] = {}  # working them out takes longer than a brief call
        update_wrapper(self, kernel.py_func)

    def __reduce__(self) -> tuple[Any, ...]:
        return Shaped, (self._kernel, self._schemes, self._rewrites, self._axes)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        values = dict(zip(self._parameters, args), **kwargs)
        key = len(args), *kwargs, *[_outline(one, name in self._named) for name, one in values.items()]
        if (shapes := self._shapes.get(key)) is None:
            self._signature.bind(*args, **kwargs)
            shapes = self._shapes_for(values)
            self._shapes = (self._shapes if len(self._shapes) < _MOST_OUTLINES else {}) | {key: shapes}
        if shapes:
            passed = values | {name: _viewed(values[name], shape) for name, shape in shapes.items()}
            try:
                returned = self._copy[0](
                    *[passed.pop(name) for name in self._parameters[: len(args)]], **passed
                )
                return self._returned(returned, values)
            except NumbaError:  # other types, such as an array for an index. Nothing has run.
                self._is_usable[_kinds(values)], self._shapes[key] = False, {}
        if holds_packed((*values.values(),)):
            return run_on_stand_ins(self._kernel, values)
        return call_in_place(self._kernel, args, kwargs)

    def _shapes_for(self, values: Values) -> dict[str, Shape]:
        """Empty if the call cannot go to the copy."""
        if (kinds := _kinds(values)) not in self._is_usable:
            self._is_usable[kinds] = self._sees_the_same(values)
        return shapes_in(self._axes, values, self._copy[1]) if self._is_usable[kinds] else {}

    def _returned(self, value: Any, values: Values) -> Any:
        if name := self._axes.returns:
            return values[name].ravel() if name in self._axes.raveled else values[name]
        return value

    @cached_property
    def _copy(self) -> tuple[Wrapped, dict[str, Any]]:
        """With what its names stand for."""
        try:
            copy = self._given_copy or shaped_copies({self._kernel: self._axes})[self._kernel]
        except NoEdit as error:
            raise ChangedSource(str(error)) from None
        self._frozen.note_values()
        return Wrapped(copy, self._schemes, self._rewrites), scope_of(copy.py_func, with_defaults=True)

    def _sees_the_same(self, values: Values) -> bool:
        """Whether the copy, compiled for these types, would have the globals that the kernel has."""
        try:
            if self._copy and not isinstance(self._kernel, Clone):
                plain = {name: _plain_like(one) for name, one in values.items()}
                kinds = map(Clones(self._kernel).root.typeof_argument, full_arguments(self._kernel, plain))
                with as_frozen(self._frozen, tuple(kinds)):
                    pass
        except ChangedGlobals as change:
            warnings.warn(f"{self._kernel.__name__} runs untuned: {change}. {change.remedy}", stacklevel=4)
            return False
        return True


def _plain_like(value: Any) -> Any:
    """numba has no type for a packed array that looks flat."""
    is_flat = isinstance(value, Packed) and value.unraveled is not value
    return np.empty(2, value.dtype) if is_flat else value
