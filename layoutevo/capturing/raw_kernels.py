"""Seeing the launches of CuPy's `RawKernel`s. A timed run uses this, so it imports little.

CuPy's classes cannot be changed, so a program is given subclasses of them. Their kernels look like numba's
to those who watch: each has a `py_func` with its name and its parameters.
"""

import sys
from collections.abc import Callable
from functools import cached_property, partial
from types import FunctionType
from typing import Any

from layoutevo.digests import digest

Listener = Callable[[Any, Callable[[], None], tuple[Any, ...], tuple[Any, ...]], None]
"""Takes the kernel, what launches it, the arguments, and the grid, block and bytes of shared memory."""
_LIBRARIES = ("cupy", "cupyx", "layoutevo")


def listen(cupy: Any, listener: Listener) -> Callable[[], None]:
    """To the kernels that the program makes from now on. It gives what ends that."""
    usual_kernel, usual_module = cupy.RawKernel, cupy.RawModule

    class RawKernel(usual_kernel):  # type: ignore[misc, valid-type]
        py_func = cached_property(_outline_of)
        __name__ = property(lambda self: self.py_func.__name__ if self.py_func else self.name)

        def __call__(self, grid: Any, block: Any, args: Any, **options: Any) -> None:
            launch = partial(usual_kernel.__call__, self, grid, block, args, **options)
            is_the_programs = (
                sys._getframe(1).f_globals.get("__name__", "").partition(".")[0] not in _LIBRARIES
            )
            if not (is_the_programs and self.py_func):
                return launch()
            return listener(self, launch, tuple(args), (grid, block, options.get("shared_mem", 0)))

    class RawModule(usual_module):  # type: ignore[misc, valid-type]
        def get_function(self, name: str) -> Any:
            kernel = RawKernel.__new__(RawKernel)
            kernel.__setstate__(usual_module.get_function(self, name).__getstate__())
            return kernel

    def end() -> None:
        del RawKernel.__call__
        cupy.RawKernel, cupy.RawModule = usual_kernel, usual_module

    for kind in (RawKernel, RawModule):  # so that they can be pickled
        kind.__module__, kind.__qualname__ = "cupy", kind.__name__
    cupy.RawKernel, cupy.RawModule = RawKernel, RawModule
    return end


def _outline_of(kernel: Any) -> FunctionType | None:
    """None for a kernel whose source cannot be read, such as one from a compiled file."""
    from layoutevo.backends.gpu.cuda_c.program import program_of
    from layoutevo.errors import InputError
    from layoutevo.program.cuda import SOURCE_NAME, function_name

    try:
        program = program_of(kernel)
        (name,) = program.kernel_names
        parameters = tuple(program.parameters(name))
    except InputError:
        return None
    name = function_name(name)
    code = (lambda: None).__code__.replace(
        co_name=name,
        co_qualname=name,
        co_filename=SOURCE_NAME,
        co_firstlineno=program.first_line,
        co_argcount=len(parameters),
        co_nlocals=len(parameters),
        co_varnames=parameters,
        co_consts=(None, kernel.name, kernel.code, kernel.options),
    )
    kernel.__qualname__ = name
    kernel.__module__ = f"CUDA C {digest([kernel.name, kernel.code, kernel.options])}"
    return FunctionType(code, {"__name__": kernel.__module__})
