"""Calling a numba.cuda kernel through its layouts."""

import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from layoutevo.backends.frozen import ChangedGlobals
from layoutevo.backends.gpu.code import Code, Launcher
from layoutevo.backends.gpu.numba_cuda.argument_types import by_place, put_together, type_of
from layoutevo.backends.gpu.numba_cuda.assembly import parameters_of
from layoutevo.backends.gpu.numba_cuda.code import NumbaCudaCode, NumbaLaunch
from layoutevo.backends.gpu.numba_cuda.frozen import CudaFrozenGlobals
from layoutevo.backends.gpu.numba_cuda.reading import sees_only_global_indices
from layoutevo.backends.gpu.packing import came_from_packing
from layoutevo.backends.gpu.wrapping import GpuWrapper, Tuned
from layoutevo.cuda.grids import Extents, grid_and_block
from layoutevo.cuda.library import cupy
from layoutevo.errors import InputError
from layoutevo.packed.gpu.methods import OnDevice
from layoutevo.packed.gpu.packing import is_on_device
from layoutevo.packed.gpu.plain import as_cupy, downloaded
from layoutevo.packed.gpu.stand_ins import run_on_stand_ins
from layoutevo.program import Launch

_FORALL_THREADS = 256
_DEFAULT_STREAMS = (0, 1)  # the driver has two handles for it


def forall_grid_and_block(tasks: int, threads: int) -> tuple[Any, int]:
    """Where `forall` is free to choose the block, the grid is a function of it."""
    return (
        (-(-tasks // threads), threads) if threads else (lambda block: -(-tasks // block[0]), _FORALL_THREADS)
    )


class NumbaWrapper(GpuWrapper):
    """Called like its kernel, as `fast[grid, block](*args)`."""

    def __init__(self, kernel: Any, tuned: Tuned) -> None:
        super().__init__(kernel, parameters_of(kernel), tuned, sees_only_global_indices(kernel))
        self._globals = CudaFrozenGlobals(kernel)
        self._is_stale = False

    def __getitem__(self, settings: tuple[Any, ...]) -> Callable[..., None]:
        if not isinstance(settings, tuple) or not 2 <= len(settings) <= 4:
            raise InputError(
                "Write kernel[grid, block], with a stream and the shared memory if you need them."
            )
        grid, block, stream, shared_mem = (*settings, 0, 0)[:4]
        return partial(self._call, *grid_and_block(grid, block, self.block), stream, shared_mem)

    def __call__(self, *args: Any) -> None:
        raise InputError(f"Give {self.kernel.__name__} its grid and block first: fast[grid, block](*args).")

    def forall(self, ntasks: int, tpb: int = 0, stream: Any = 0, sharedmem: int = 0) -> Callable[..., None]:
        if not ntasks:
            return lambda *args: None
        return self[(*forall_grid_and_block(ntasks, tpb), stream, sharedmem)]

    def configured_like(self, other: Any) -> Callable[..., None]:
        """With the settings of a `kernel[...]` or a `kernel.forall(...)`."""
        if hasattr(other, "ntasks"):
            return self.forall(other.ntasks, other.thread_per_block, other.stream, other.sharedmem)
        return self[other.griddim, other.blockdim, other.stream, other.sharedmem]

    def by_place(self, args: Sequence[Any]) -> dict[str, Any]:
        return by_place(self.parameters, args)

    def kind_of(self, value: Any) -> Hashable:
        return type_of(value)

    def new_code(self, args: Sequence[Any]) -> Code:
        values, outline = self.by_place(args), put_together(self.parameters, args, {})
        code = NumbaCudaCode(NumbaLaunch(self.kernel, Launch("", (1,), (1,)), outline), values, self.flat)
        with self._as_frozen(code):
            written = code.assembly.written
        if singles := [at for at, one in values.items() if at in written and isinstance(one, np.void)]:
            raise InputError(f"The kernel writes to the single record {singles[0]}. Pass an array of one.")
        return code

    def new_launcher(self, code: Code, values: dict[str, Any]) -> Launcher:
        with self._as_frozen(code):
            return super().new_launcher(code, values)

    def _call(self, grid: Extents, block: Extents, stream: Any, shared_mem: int, *args: Any) -> None:
        leaves = self.by_place(args)
        if len(args) != len(self.parameters) or not (
            self.changes_anything or any(map(came_from_packing, leaves.values()))
        ):
            return self.kernel[grid, block, stream, shared_mem](*args)
        for place in (place for place in self.flat if not _is_flat(leaves[place])):
            raise InputError(f"{place} was tuned as a flat buffer. Pass it with one axis, or tune again.")
        with _on_stream(stream, leaves.values()):
            foreign = {place: as_cupy(value) for place, value in leaves.items() if _is_foreign(value)}
            values = put_together(self.parameters, args, leaves | foreign) if foreign else args
            try:
                written = self.launch(grid, block, values, shared_mem).written
            except ChangedGlobals as change:
                warnings.warn(f"{self.kernel.__name__} runs untuned: {change}.", stacklevel=2)
                packed = [value for value in leaves.values() if isinstance(value, OnDevice)]
                return run_on_stand_ins(self.kernel[grid, block, stream, shared_mem], args, {}, packed)
            for place in written if foreign else ():
                if isinstance(leaves[place], np.ndarray) and leaves[place].flags.writeable:
                    leaves[place][...] = downloaded(foreign[place])

    @contextmanager
    def _as_frozen(self, code: Any) -> Iterator[None]:
        """Once a change has been found, nothing more is compiled. What was compiled before it stays right."""
        if self._is_stale:
            raise ChangedGlobals(self.kernel)
        try:
            with code.compile_errors(), self._globals.unchanged(code.kinds):
                yield
        except ChangedGlobals:
            self._is_stale = True
            raise


def _is_flat(value: Any) -> bool:
    """A trial passes the packed array behind a flat buffer."""
    return isinstance(value, OnDevice) or getattr(value, "ndim", 1) == 1


def _is_foreign(value: Any) -> bool:
    """Whether it is an array, but neither CuPy's nor a packed one."""
    if isinstance(value, np.generic | int | float | OnDevice | cupy().ndarray):
        return False
    return isinstance(value, np.ndarray) or is_on_device(value)


@contextmanager
def _on_stream(stream: Any, values: Any) -> Iterator[None]:
    """Makes numba's stream CuPy's current one. As in numba, CuPy's arrays first wait for their own."""
    cuda = cupy().cuda
    handle, current = stream.__cuda_stream__()[1] if stream else 0, cuda.get_current_stream()
    if (0 if handle in _DEFAULT_STREAMS else handle) == current.ptr:
        yield
        return
    target = cuda.Stream.null if handle in _DEFAULT_STREAMS else cuda.Stream.from_external(stream)
    may_be_busy = current.ptr or any(type(value) is cupy().ndarray for value in values)
    if may_be_busy and not (target.ptr and target.is_capturing()):
        current.synchronize()
    with target:
        yield
