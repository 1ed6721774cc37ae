"""Which jitted functions are a program's own kernels. A timed run uses this, so it imports little."""

import sys
from importlib import import_module
from typing import Any

_OTHER_MODULES = ("numba.", "numba_cuda.", "layoutevo.packed.", "layoutevo.backends.", "layoutevo.simulate.")
LOOPED_CLASSES = {
    "numba.np.ufunc.gufunc": "GUFunc",
    "numba.np.ufunc.dufunc": "DUFunc",
    "numba.stencils.stencil": "StencilFunc",
}
"""By module, the classes of ufuncs and stencils. A parallel ufunc is of NumPy's, and is not seen."""


def is_the_programs(dispatcher: Any) -> bool:
    """Not so numba's containers, its ways to the fields of a jitclass, and our own loops."""
    function = dispatcher.py_func
    is_accessor = "__numba_self_" in function.__code__.co_varnames and not _method_name(dispatcher)
    return not (f"{function.__module__}.".startswith(_OTHER_MODULES) or is_accessor)


def is_raw_kernel(kernel: Any) -> bool:
    return type(kernel).__name__ == "RawKernel"


def _method_name(dispatcher: Any) -> str:
    """Python calls a jitclass's method through a dispatcher that numba writes."""
    code = dispatcher.py_func.__code__
    return code.co_names[0] if code.co_varnames == ("__numba_self_", "args") else ""


def kernel_called(dispatcher: Any, args: tuple[Any, ...]) -> tuple[Any, tuple[Any, ...]]:
    """The user's own function that a call runs, and its arguments."""
    if not (name := _method_name(dispatcher)):
        return dispatcher, args
    kind = args[0]._numba_type_
    return (
        (kind.jit_methods[name], args)
        if name in kind.jit_methods
        else (kind.jit_static_methods[name], args[1:])
    )


def looped_call(callee: Any, args: Any, kwargs: Any) -> tuple[Any, dict[str, Any]] | None:
    """The kernel of a ufunc or a stencil, and its arguments by parameter, if they include a plain array."""
    if not any(type(one) is sys.modules["numpy"].ndarray for one in args):
        return None
    kernel = import_module("layoutevo.program.callables").kernel_of(callee)
    return (kernel, values) if (values := kernel.bound(args, kwargs)) else None


def outside_numba(frame: Any) -> Any:
    """The frame of the code that called a method, a ufunc or a stencil."""
    while frame.f_globals.get("__name__", "").startswith(("numba.experimental.", "layoutevo.capturing.")):
        frame = frame.f_back
    return frame
