"""From calls, as the user gave them, to an application whose arrays have names."""

import inspect
import math
from collections.abc import Callable, Sequence
from functools import cache, partial
from numbers import Real
from typing import Any

import numpy as np

from layoutevo.arrays.packing import is_packable
from layoutevo.backends.cuda_c.kernel import single_launch
from layoutevo.backends.numba_cpu.copies import overlapping
from layoutevo.errors import InputError, brief
from layoutevo.layout import Shape, parse_shape
from layoutevo.layout.shapes import MAX_RANK
from layoutevo.program import Application, ArrayInfo, Builtin, Call, CudaProgram, Origin, Step
from layoutevo.program.model import Device
from layoutevo.trace.words import ARRAYS


def is_cuda(kernel: Any) -> bool:
    """Whether this is a `CudaKernel` or a `RawKernel`."""
    return isinstance(getattr(kernel, "code", None), str)


def from_calls(calls: Sequence[Call], origin: Origin | None = None) -> Application:
    if not calls or not all(isinstance(call, Call) for call in calls):
        raise InputError("To tune several kernels, pass a list of layoutevo.Call(kernel, args, weight=...).")
    if len({is_cuda(call.kernel) for call in calls}) > 1:
        raise InputError("numba and CUDA kernels cannot be tuned together. Tune each device on its own.")
    builder = _Builder("gpu" if is_cuda(calls[0].kernel) else "cpu")
    for call in calls:
        if not isinstance(call.weight, Real) or not 0 < float(call.weight) < math.inf:
            raise InputError(
                f"The weight {brief(call.weight)} is not a positive number. Say how often the call is made."
            )
        name, kernel, values = _bind_cuda(call) if is_cuda(call.kernel) else _bind_numba(call)
        builder.add(name, kernel, values, values.copy, call.weight, call.value_independent)
    return builder.application(origin)


def from_builtins(
    apps: Sequence[tuple[str, Builtin, Shape, float]], device: Device, origin: Origin
) -> Application:
    """Nothing is allocated until a kernel needs its data."""
    builder, dtype = _Builder(device), origin.dtype or "float32"
    for name, app, shape, weight in apps:
        outline = {
            key: np.broadcast_to(np.zeros((), dtype), parse_shape(s)) for key, s in app.arrays(shape).items()
        }
        kernel = app.kernel if device == "cpu" else app.program(shape, dtype)
        builder.add(
            name,
            kernel,
            outline,
            cache(partial(app.inputs, shape, dtype)),
            weight,
            app.value_independent,
            True,
        )
    return builder.application(origin)


def _bind_numba(call: Call) -> tuple[str, Any, dict[str, Any]]:
    if not hasattr(call.kernel, "py_func") or not getattr(call.kernel, "targetoptions", {}).get(
        "nopython", False
    ):
        raise InputError(
            f"{brief(call.kernel)} is not a numba kernel. Decorate the function with @numba.njit."
        )
    name, signature = call.kernel.__name__, inspect.signature(call.kernel.py_func)
    if any(p.kind is p.VAR_POSITIONAL for p in signature.parameters.values()):
        raise InputError(f"{name} takes *args, so its arrays have no names. Give each a parameter.")
    if not isinstance(call.args, tuple | list):
        raise InputError(f"The arguments of {name} must be a tuple. For a single one, write (A,).")
    try:
        return name, call.kernel, dict(signature.bind(*call.args, **call.kwargs).arguments)
    except TypeError as error:
        raise InputError(f"The arguments do not suit {name}{signature}: {error}.") from None


def _bind_cuda(call: Call) -> tuple[str, CudaProgram, dict[str, Any]]:
    if not isinstance(call.args, tuple | list) or len(call.args) != 3 or call.kwargs.keys() - {"shared_mem"}:
        raise InputError("The arguments of a CUDA kernel are (grid, block, args), as for RawKernel.")
    return call.kernel.name, *single_launch(call.kernel, *call.args, **call.kwargs)


class _Builder:
    """Calls share an array when they are given the same object, or like arrays under the same name."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._steps: list[Step] = []
        self._arrays: dict[str, ArrayInfo] = {}
        self._fixed: dict[str, str] = {}
        self._names: dict[int, str] = {}

    def add(
        self,
        name: str,
        kernel: Any,
        outline: dict[str, Any],
        values: Callable[[], dict[str, Any]],
        weight: float,
        value_independent: bool,
        unallocated: bool = False,
    ) -> None:
        if any(step.name == name for step in self._steps):
            name = f"{name}#{len(self._steps) + 1}"
        arrays: dict[str, str] = {}
        tunable = {key: value for key, value in outline.items() if _is_tunable(value, self._device)}
        known = {key: self._names[id(value)] for key, value in tunable.items() if id(value) in self._names}
        for parameter, value in tunable.items():
            info, shared = _describe(value, unallocated, self._device), known.get(parameter, parameter)
            other = self._arrays.get(shared, info)
            taken = shared in arrays.values() or (parameter not in known and shared in known.values())
            if taken or (other.shape, other.dtype) != (info.shape, info.dtype):
                shared = parameter if parameter not in self._arrays else f"{name}.{parameter}"
            arrays[parameter] = self._names[id(value)] = shared
            self._arrays.setdefault(shared, info)
        if len(arrays) > ARRAYS:
            raise InputError(
                f"{name} takes {len(arrays)} arrays, and the limit is {ARRAYS}. Split the kernel."
            )
        for parameter in [] if unallocated else self._aliased(outline):
            if parameter in arrays:
                self._fixed[arrays[parameter]] = "it shares memory with another argument"
        for parameter, shared in arrays.items() if self._device == "gpu" else ():
            if problem := kernel.accessor_problem(parameter):
                self._fixed[shared] = problem
        self._steps.append(Step(name, kernel, arrays, values, outline.copy, float(weight), value_independent))

    def application(self, origin: Origin | None) -> Application:
        return Application(tuple(self._steps), self._arrays, self._device, self._fixed, origin)

    def _aliased(self, values: dict[str, Any]) -> list[str]:
        if self._device == "cpu":
            return [[*values][n] for n in overlapping([*values.values()])]
        arrays = {name: value for name, value in values.items() if _is_tunable(value, "gpu")}
        pairs = [
            (p, a, b) for p, a in arrays.items() for q, b in arrays.items() if p != q and type(a) is type(b)
        ]
        for name, a, b in pairs:
            if a is not b and np.may_share_memory(a, b):
                raise InputError(
                    f"{name} overlaps another argument. On a GPU, pass separate arrays or the same one."
                )
        return [name for name, a, b in pairs if a is b]


def _is_tunable(value: Any, device: Device) -> bool:
    if hasattr(value, "layout") and hasattr(value, "storage"):
        raise InputError("An argument is packed already. Pass the plain arrays.")
    is_array = isinstance(value, np.ndarray) or (
        device == "gpu" and hasattr(value, "__cuda_array_interface__")
    )
    return is_array and 1 <= value.ndim <= MAX_RANK and value.size > 0 and is_packable(value.dtype)


def _describe(array: Any, unallocated: bool, device: Device) -> ArrayInfo:
    axes = tuple(range(array.ndim))
    if unallocated:
        return ArrayInfo(array.shape, array.dtype.name, axes, start=16 if device == "cpu" else 0)
    order = (
        axes if array.flags.c_contiguous else tuple(sorted(axes, key=lambda axis: -abs(array.strides[axis])))
    )
    dense = bool(array.transpose(order).flags.c_contiguous)
    if device == "gpu" and not dense:
        raise InputError("A CUDA kernel cannot take a view with gaps. Pass cupy.ascontiguousarray(view).")
    return ArrayInfo(
        array.shape, array.dtype.name, order, dense, array.ctypes.data % 4096 if device == "cpu" else 0
    )
