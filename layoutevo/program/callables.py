"""The kernels behind numba's other callables: ufuncs, stencils, and the methods of a jitclass."""

import ast
import inspect
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cached_property, lru_cache, partial
from types import FunctionType, MethodType
from typing import Any

import numpy as np
from numba import njit, types
from numba.core.registry import cpu_target
from numba.np.ufunc.dufunc import DUFunc
from numba.np.ufunc.gufunc import GUFunc
from numba.stencils.stencil import StencilFunc

from layoutevo.program.parallel_ufuncs import is_parallel_ufunc, serial_form

AXIS, AXES = "axis", "axes"
_NUMBERS = (int, float, complex, np.number, np.bool_)


class Looped:
    """A ufunc or a stencil: a *core* function, around which NumPy or numba puts the loops.

    Like a dispatcher, it has a `py_func` with its parameters and its place in a file. Those are its `inputs`,
    its `outputs` and its `options`. `ranks` has the number of axes that the core sees of each operand.
    The `original` is what is called, and the `definition` is numba's object that describes it.
    """

    declared = ()
    overloads: Mapping[Any, Any] = {}

    def __init__(self, original: Any) -> None:
        self.original, self.is_stencil = original, isinstance(original, StencilFunc)
        self.is_parallel = is_parallel_ufunc(original)
        self.definition = definition = serial_form(original) if self.is_parallel else original
        function = definition.kernel_ir.func_id.func if self.is_stencil else definition._dispatcher.py_func
        names = [*inspect.signature(function).parameters]
        builder = getattr(definition, "gufunc_builder", None)
        self.inputs = names[: len(builder.sin)] if builder else names
        self.outputs = names[len(self.inputs) :] if builder else ["out" + "_" * ("out" in names)]
        self.options = [one for one in (AXIS, AXES) if builder and one not in names]
        self.ranks = dict(zip(names, map(len, builder.sin + builder.sout))) if builder else {}
        options = {} if self.is_stencil else definition._dispatcher.targetoptions
        fastmath, self.runs_python = options.get("fastmath", False), options.get("forceobj", False)
        self.core = njit(function, error_model="numpy", fastmath=fastmath)
        self.targetoptions = {"nopython": True, "nogil": True}
        self.py_func = self.function(self.parameters_text, ["pass"], function.__globals__, function.__name__)
        self._signature = inspect.signature(self.py_func)
        for name in ("__name__", "__qualname__", "__module__", "__doc__"):
            setattr(self.py_func, name, getattr(function, name))
            setattr(self, name, getattr(function, name))

    @property
    def parameters_text(self) -> str:
        return ", ".join([*self.inputs, *(f"{one}=None" for one in self.outputs + self.options)])

    @property
    def stencil_call(self) -> str:
        """The body of a function that calls it as `{stencil}`. From Python, each call would compile anew."""
        call, (out,) = f"{{stencil}}({', '.join(self.inputs)}", self.outputs
        return f"if {out} is None:\n    return {call})\nreturn {call}, out={out})"

    def function(self, parameters: str, lines: list[str], scope: dict[str, Any], name: str) -> Any:
        """A new function with these globals, all of whose code counts as the first line of the core."""
        code, made = self.core.py_func.__code__, dict[str, Any]()
        tree = ast.parse(f"def made({parameters}):\n" + "".join(f"    {line}\n" for line in lines))
        for node in ast.walk(tree):
            vars(node).update(lineno=code.co_firstlineno, end_lineno=code.co_firstlineno, col_offset=0)
        exec(compile(tree, code.co_filename, "exec"), made)
        return FunctionType(
            made["made"].__code__.replace(co_name=name), scope, name, made["made"].__defaults__
        )

    @cached_property
    def compiled(self) -> Any:
        """A stencil as a kernel."""
        lines = self.stencil_call.format(stencil="__stencil").split("\n")
        return njit(self.function(self.parameters_text, lines, {"__stencil": self.original}, "<stencil>"))

    def bound(self, args: Any, kwargs: Mapping[str, Any]) -> dict[str, Any] | None:
        """The arguments by parameter. None for a call with other keywords, or with other kinds of operand."""
        kwargs = dict(kwargs)
        if "out" in kwargs and not ("out" in self.inputs and not args):
            given = kwargs.pop("out")
            given = given if isinstance(given, tuple) else (given,)
            if len(given) != len(self.outputs):
                return None
            kwargs |= zip(self.outputs, given)
        with suppress(TypeError):
            values = self._signature.bind(*args, **kwargs).arguments
            values = {name: one for name, one in values.items() if one is not None or name in self.inputs}
            operands = [one for name, one in values.items() if name not in self.options]
            if all(isinstance(one, _NUMBERS) or _is_array(one) for one in operands):
                return values
        return None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if (values := self.bound(args, kwargs)) is None:
            return self.original(*args, **kwargs)
        if self.is_stencil:
            return self.compiled(**values)
        args, kwargs = self.as_passed(values)
        return self.original(*args, **kwargs)

    def as_passed(self, values: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
        """A ufunc takes its outputs by position, and its options by keyword."""
        operands = self.inputs + self.outputs * bool(values.keys() & self.outputs)
        return [*map(values.get, operands)], {name: values[name] for name in self.options if name in values}

    @property
    def _numba_type_(self) -> Any:
        return cpu_target.typing_context.resolve_value_type(self.original)

    def __getattr__(self, name: str) -> Any:
        """Such as a ufunc's `reduce`."""
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.original, name)

    def __reduce__(self) -> Any:
        return kernel_of, (self.original,)


def _is_array(value: Any) -> bool:
    return type(value) in (np.ndarray, np.memmap) or hasattr(value, "plain_strides")


_looped = lru_cache(maxsize=256)(Looped)


def kernel_of(value: Any) -> Any:
    """The kernel that a callable stands for, or the value itself. A method's takes its instance first."""
    if isinstance(value, GUFunc | DUFunc | StencilFunc) or is_parallel_ufunc(value):
        return _looped(value)
    function = value.__func__ if owners_of(value) else value
    if not isinstance(function, FunctionType) or "." not in function.__qualname__:
        return value
    function = getattr(function, "__wrapped__", function)
    known = [owner._numba_type_.class_type for owner in owners_of(value)]
    known += [one for one in cpu_target.typing_context._globals.values() if isinstance(one, types.ClassType)]
    return next(
        (one for kind in known for one in kind.jit_methods.values() if one.py_func is function), value
    )


def owners_of(value: Any) -> tuple[Any, ...]:
    """The instance of a jitclass to which a method is bound, if it is one."""
    owner = value.__self__ if isinstance(value, MethodType) else None
    return (owner,) if isinstance(getattr(owner, "_numba_type_", None), types.ClassInstanceType) else ()


def arguments_of(kernel: Any, args: Any, kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """By parameter. Raises `TypeError` if they do not suit it."""
    if not isinstance(kernel, Looped):
        return inspect.signature(kernel.py_func).bind(*args, **kwargs).arguments
    if (values := kernel.bound(args, kwargs)) is None:
        raise TypeError("it takes NumPy arrays and numbers, and no other keywords")
    return values


def bound_like(value: Any, function: Callable[..., Any]) -> Callable[..., Any]:
    """A function that is called like the kernel of `value`, as one that is called like `value` itself."""
    return partial(function, *owners_of(value)) if owners_of(value) else function


def takes_any_strides(instance: Any, path: str) -> bool:
    """Whether a jitclass declares the field at a path such as `.grid` with no order."""
    fields = getattr(getattr(instance, "_numba_type_", None), "struct", {})
    return getattr(fields.get(path[1:]), "layout", "") == "A"
