"""Launching a user's kernel on arrays of any layout and any extents."""

from collections.abc import Hashable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import fields
from typing import Any

import numpy as np

from layoutevo.backends.gpu.arguments import fingerprint
from layoutevo.backends.gpu.code import is_array
from layoutevo.backends.gpu.cuda_c.compiled import Compiled, WithArguments
from layoutevo.backends.gpu.cuda_c.compiler import Compiler
from layoutevo.backends.gpu.cuda_c.state import stub_module
from layoutevo.backends.gpu.cuda_c.subscripts import extent_scalars
from layoutevo.cuda.library import Build, cupy, demangled
from layoutevo.errors import InputError, brief
from layoutevo.layout import Shape
from layoutevo.layout.scheme import Scheme
from layoutevo.packed.gpu.methods import OnDevice
from layoutevo.packed.gpu.packing import is_on_device
from layoutevo.program import CudaProgram, Launch

_LAUNCHES_KNOWN = 64


def source_name(kernel: Any) -> str:
    """How the source names a kernel. A function of a `RawModule` knows only its mangled name."""
    if not kernel.name.startswith("_Z"):
        return kernel.name
    expressions = {symbol: name for name, symbol in (kernel.kernel.module.mapping or {}).items()}
    return expressions.get(kernel.name) or demangled(kernel.name)


def program_of(kernel: Any, launch: Launch | None = None) -> CudaProgram:
    """A `CudaKernel` or a `RawKernel` as a program of one launch."""
    if kernel.code is None:
        raise InputError(
            f"{kernel.name} was loaded from a compiled file. Make its RawModule from the source."
        )
    # A RawKernel shows translate_cucomplex only in the state that it pickles.
    settings = kernel.__getstate__()
    build = Build(**{field.name: settings[field.name] for field in fields(Build) if field.name in settings})
    return CudaProgram(kernel.code, (launch or Launch(source_name(kernel), (1,), (1,)),), build, kernel)


def by_name(kernel: str, parameters: Sequence[str], args: Sequence[Any]) -> dict[str, Any]:
    if not isinstance(args, tuple | list):
        raise InputError(f"Give grid, block and args as three tuples, as for RawKernel, not {brief(args)}.")
    if len(parameters) != len(args):
        raise InputError(
            f"The kernel {kernel}({', '.join(parameters)}) takes {len(parameters)} arguments, "
            f"not {len(args)}. Pass one for each."
        )
    return dict(zip(parameters, map(_by_value, args)))


def _by_value(value: Any) -> Any:
    """CuPy passes a host array of one record as a struct."""
    is_struct = isinstance(value, np.ndarray) and value.size == 1 and value.dtype.names
    return value.ravel()[0] if is_struct else value


class Launcher:
    """Compiles twice for each set of layouts: for the `usual` shapes of the arrays, and for all others.

    Where `usual` lacks an array, it takes the shape from the first call.
    """

    def __init__(self, kernel: Any, usual: Mapping[str, Shape]) -> None:
        self._program, self._usual = program_of(kernel), dict(usual)
        (self.name,) = self._program.kernel_names
        self.parameters = self._program.parameters(self.name)
        self.compilers: dict[Hashable, Compiler] = {}
        self._known: dict[Hashable, tuple[Compiled, Any]] = {}

    def compiler(self, values: Mapping[str, Any]) -> Compiler:
        if (key := (cupy().cuda.runtime.getDevice(), *map(_kind, values.values()))) not in self.compilers:
            for name, value in values.items():
                if is_array(value) and not is_on_device(value):
                    raise InputError(f"The argument {name} is on the host. Move it with cupy.asarray first.")
            self.compilers[key] = Compiler(self._program, values)
        return self.compilers[key]

    def run(self, launch: Launch, values: Mapping[str, Any], shared: Mapping[str, Scheme]) -> None:
        """`shared` must be the same in every call. Whole numbers that could be strides may be compiled in."""
        scalars = extent_scalars(
            values, tuple(one.shape for one in values.values() if isinstance(one, OnDevice))
        )
        key = cupy().cuda.runtime.getDevice(), *map(fingerprint, values.values()), *scalars.items()
        if key not in self._known:
            compiler = self.compiler(values)
            shapes = [(name, values[name].shape) for name in compiler.uses.objects]
            usual = all([self._usual.setdefault(name, shape) == shape for name, shape in shapes])  # noqa: C419
            compiled, _, numbers = compiler.laid_out(values, compiler.usable(shared), constant=usual)
            self._known = dict([*self._known.items()][-_LAUNCHES_KNOWN:]) | {key: (compiled, numbers)}
        compiled, numbers = self._known[key]
        compiled.take_state()
        WithArguments(compiled, values, numbers).bound(launch)()
        compiled.return_state()


def _kind(value: Any) -> tuple[Any, ...]:
    """All that a `Compiler` depends on."""
    kind = cupy().ndarray if isinstance(value, OnDevice) else type(value)
    return kind, getattr(value, "dtype", None), getattr(value, "ndim", None)


class CudaKernel:
    """CUDA C, which may reach its arrays as `A(i, j)`. Make it and call it as you would a `RawKernel`.

    It takes CuPy arrays and packed ones alike, of any extents, and checks the arguments.
    """

    max_dynamic_shared_size_bytes: int | None = None
    preferred_shared_memory_carveout: int | None = None

    def __init__(
        self,
        code: str,
        name: str,
        options: Sequence[str] = (),
        backend: str = "nvrtc",
        translate_cucomplex: bool = False,
        *,
        enable_cooperative_groups: bool = False,
    ) -> None:
        self.code, self.name, self.options, self.backend = code, name, tuple(options), backend
        self.translate_cucomplex, self.enable_cooperative_groups = (
            translate_cucomplex,
            enable_cooperative_groups,
        )
        self.launcher = Launcher(self, {})

    def __call__(
        self,
        grid: Sequence[int],
        block: Sequence[int],
        args: Sequence[Any],
        shared_mem: int = 0,
        stream: Any = None,
    ) -> None:
        launch = Launch.of(self.name, grid, block, shared_mem)
        with stream or nullcontext():
            self.launcher.run(launch, by_name(self.name, self.launcher.parameters, args), {})

    def get_global(self, name: str) -> Any:
        """A pointer to a `__constant__` or `__device__` variable, as from `RawModule.get_global`."""
        return stub_module(program_of(self)).get_global(name)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "launcher"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.launcher = Launcher(self, {})
