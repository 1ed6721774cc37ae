"""A ufunc or a stencil with its layouts. The user's own is called, on plain views of strided storage."""

from typing import Any

import numpy as np

from layoutevo.backends.numba_cpu.looping import core_axes, loop_axes, loop_order
from layoutevo.backends.numba_cpu.wrapping import Wrapped, run_on_stand_ins
from layoutevo.backends.wrapping import Values
from layoutevo.packed.array import Packed
from layoutevo.program.callables import Looped


class WrappedLoops(Wrapped):
    """Its core is never compiled again, so its globals cannot differ."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        values = self._kernel.bound(args, kwargs)
        return self._kernel.original(*args, **kwargs) if values is None else self._call(**values)

    def __getattr__(self, name: str) -> Any:
        """Such as a ufunc's `reduce`, which gets no layouts."""
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._kernel.original, name)

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return on_views(self._kernel, self._signature.bind(*args, **kwargs).arguments)


def plain_views(values: Values) -> dict[str, Any] | None:
    """The arguments with a view for each packed array. None if strides cannot express one of them."""
    views = {name: one.strided() for name, one in values.items() if isinstance(one, Packed)}
    return None if any(view is None for view in views.values()) else {**values, **views}


def on_views(kernel: Looped, values: Values) -> Any:
    """Returns the outputs as they were given. A new one has the order that it would have had."""
    if (views := plain_views(values)) is None:
        return run_on_stand_ins(kernel, values)
    returned = kernel(**views)
    outputs = [
        values[name] if name in values else _in_plain_order(kernel, values, name, output)
        for name, output in zip(kernel.outputs, returned if len(kernel.outputs) > 1 else [returned])
    ]
    return tuple(outputs) if len(outputs) > 1 else outputs[0]


def _in_plain_order(kernel: Looped, values: Values, name: str, output: Any) -> Any:
    """NumPy gives a new output the order of its operands, and a later sum would round by that order."""
    if kernel.is_stencil or np.ndim(output) < 2:
        return output
    loops = loop_axes(kernel, values, name, output.ndim)
    order = [loops[n] for n in loop_order(kernel, values)] + core_axes(kernel, values, name, output.ndim)
    if output.transpose(order).flags.c_contiguous:
        return output
    return output.transpose(order).copy().transpose(np.argsort(order))
