"""The loops that NumPy puts around the core of a ufunc, written out as a kernel that can be traced."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numba import njit, types
from numba.core.errors import NumbaError
from numpy.lib.stride_tricks import as_strided

from layoutevo.backends.copies import copy_arguments
from layoutevo.packed.clones import Clones
from layoutevo.program import Step
from layoutevo.program.callables import AXES, AXIS, Looped
from layoutevo.program.fingerprint import Reach, global_names
from layoutevo.program.obstacle import Obstacle

Values = Mapping[str, Any]


def core_axes(kernel: Looped, values: Values, name: str, rank: int) -> list[int]:
    """The axes that the core sees of an operand that has so many."""
    count, operands = kernel.ranks.get(name, 0), kernel.inputs + kernel.outputs
    options = {key: values[key] for key in kernel.options if key in values}
    axes: Any = range(-count, 0)
    if count and options:
        axes = options[AXES][operands.index(name)] if AXES in options else options[AXIS]
    return [int(axis) % rank for axis in np.atleast_1d(axes)]


def loop_axes(kernel: Looped, values: Values, name: str, rank: int) -> list[int]:
    return [axis for axis in range(rank) if axis not in core_axes(kernel, values, name, rank)]


def loop_order(kernel: Looped, values: Values) -> list[int]:
    """NumPy's order of the loops, outermost first, which its new outputs have too. Nothing is read."""
    outlines = []
    for name in kernel.inputs + kernel.outputs:
        if shape := getattr(array := values.get(name), "shape", ()):
            strides = getattr(array, "plain_strides", None) or getattr(array, "strides", ())
            axes = loop_axes(kernel, values, name, len(shape))
            outlines.append(
                as_strided(np.empty(1, bool), [shape[n] for n in axes], [strides[n] for n in axes])
            )
    flags: Any = [["readonly"]] * len(outlines) + [["writeonly", "allocate"]]
    operands: Any = [*outlines, None]
    made = np.nditer(operands, ["zerosize_ok"], flags, bool).operands[-1]
    return sorted(range(made.ndim), key=lambda axis: -made.strides[axis])


def traceable(step: Step, run: Callable[[Callable[[], Any]], Any]) -> Step:
    """The step with a numba kernel that makes the same accesses. One call shows what NumPy allocates."""
    kernel, given = step.kernel, step.values()
    if kernel.is_stencil:
        return replace(step, kernel=kernel.compiled)
    returned = run(lambda: kernel(**copy_arguments(given)))
    made = dict(zip(kernel.outputs, returned if isinstance(returned, tuple) else [returned]))
    arrays = {name: np.asarray((made | given)[name]) for name in kernel.inputs + kernel.outputs}
    last = arrays[kernel.outputs[0]]
    extents = [last.shape[axis] for axis in loop_axes(kernel, given, kernel.outputs[0], last.ndim)]
    operands = [_operand(kernel, given, name, array, len(extents)) for name, array in arrays.items()]
    call = f"__core({', '.join(operands)})"
    if not kernel.ranks:
        call = f"{operands[-1]} = __core({', '.join(operands[:-1])})"
    order = loop_order(kernel, given)
    lines = [f"{' ' * depth}for __i{n} in range({extents[n]}):" for depth, n in enumerate(order)]
    lines.append(" " * len(order) + call)
    function = kernel.function(", ".join(arrays), lines, {"__core": kernel.core}, "<loops>")
    values = {name: np.atleast_1d(array) for name, array in arrays.items()}
    return replace(step, kernel=njit(function), values=values.copy, outline=values.copy)


def _operand(kernel: Looped, values: Values, name: str, array: np.ndarray, loops: int) -> str:
    """The code for its part in one turn of the loops."""
    # With a step, a slice is typed as the core takes it: with any strides.
    axes, parts = loop_axes(kernel, values, name, array.ndim), ["::1"] * array.ndim or ["0"]
    for n, axis in enumerate(axes, loops - len(axes)):
        parts[axis] = f"__i{n}" if array.shape[axis] > 1 else "0"
    if kernel.ranks.get(name) == 0 and any(isinstance(one, types.Array) for one in _declared(kernel, name)):
        parts[-1] = f"{parts[-1]} : {parts[-1]} + 1 : 1"  # a number that the core takes as an array
    core = core_axes(kernel, values, name, array.ndim)
    turn = f".transpose{(*map(sorted(core).index, core),)}" if core != sorted(core) else ""
    return f"{name}[{', '.join(parts)}]{turn}"


def _declared(kernel: Looped, name: str) -> list[Any]:
    return [one.args[[*kernel.ranks].index(name)] for one in kernel.definition.gufunc_builder._sigs]


def fixed_operands(kernel: Looped) -> dict[str, Obstacle]:
    """Those whose strides could show in the answer, also through the order of the loops."""
    code, operands = kernel.core.py_func.__code__, kernel.inputs + kernel.outputs
    line = f"{code.co_filename}:{code.co_firstlineno}"
    if kernel.is_stencil:
        whole = kernel.definition.options.get("standard_indexing", ())
        return dict.fromkeys(whole, Obstacle("the stencil uses it whole", line, True))
    if reason := _why_order_shows(kernel):
        return dict.fromkeys(operands, Obstacle(reason, line, True))
    return {}


def _why_order_shows(kernel: Looped) -> str:
    """NumPy orders the loops by the strides of all operands, so each turn must stand alone."""
    reach = Reach(kernel.core)
    names = [name for one in reach.functions for name in _mentioned_by(one)]
    if any("random" in name for name in names):
        return "the order of the loops decides its random numbers"
    if "print" in names or reach.calls_python or reach.calls_c:
        return "the function prints, or calls Python or C, in the order of the loops"
    if any(
        kind.layout != "A" for name, rank in kernel.ranks.items() if rank for kind in _declared(kernel, name)
    ):
        return "a signature takes an operand to be contiguous, and numba does not check that"
    return "the function may write to an input" if kernel.ranks and _writes_an_input(kernel) else ""


def _mentioned_by(function: Any) -> list[str]:
    """Each name, and the module of what it stands for."""
    names = [*global_names(function.__code__)]
    owners = [getattr(one, "__self__", one) for one in map(function.__globals__.get, names)]
    return names + [str(getattr(one, "__module__", getattr(one, "__name__", ""))) for one in owners]


def _writes_an_input(kernel: Looped) -> bool:
    """Several turns of the loops may share one. The compiler can tell."""
    kinds = [
        kind.copy(readonly=True) if name in kernel.inputs and isinstance(kind, types.Array) else kind
        for name in kernel.ranks
        for kind in _declared(kernel, name)[:1]
    ]
    clones = Clones(kernel.core)
    for helper in Reach(clones.root).dispatchers:
        if hasattr(helper, "original"):
            helper.declared = ()  # these would refuse any read-only array
    try:
        clones.root.compile(tuple(kinds))
    except NumbaError:
        return True
    return False
