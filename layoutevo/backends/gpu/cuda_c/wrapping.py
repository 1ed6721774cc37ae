"""Calling a CUDA C kernel through its layouts."""

from collections.abc import Hashable, Sequence
from functools import cached_property
from typing import Any

from layoutevo.backends.gpu.code import Code, is_array
from layoutevo.backends.gpu.cuda_c.compiler import Compiler
from layoutevo.backends.gpu.cuda_c.program import by_name, program_of
from layoutevo.backends.gpu.cuda_c.state import runs_alone
from layoutevo.backends.gpu.wrapping import GpuWrapper
from layoutevo.backends.interface import Layouts
from layoutevo.cuda.grids import Extents, grid_and_block
from layoutevo.errors import InputError
from layoutevo.packed.gpu.packing import is_on_device


class CudaWrapper(GpuWrapper):
    """Called like a `RawKernel`. A launch takes about 4 µs, so this must add little."""

    def __init__(self, kernel: Any, layouts: Layouts, block: Extents) -> None:
        self._program = program_of(kernel)
        (self._name,) = self._program.kernel_names
        super().__init__(kernel, self._program.parameters(self._name), layouts, block)

    def __call__(
        self, grid: Any, block: Any, args: Sequence[Any], shared_mem: int = 0, stream: Any = None
    ) -> None:
        if type(grid) is not tuple or type(block) is not tuple:
            grid, block = grid_and_block(grid, block, self.block)
        if type(args) is not tuple or len(args) != len(self.parameters):
            args = tuple(self.by_place(args).values())
        if self._passes_on:
            try:
                return self.kernel(grid, block, args, shared_mem=shared_mem, stream=stream)
            except TypeError:  # CuPy refuses a packed array, before it launches anything
                pass
        if stream is None:
            self.launch(grid, block, args, shared_mem)
        else:
            with stream:
                self.launch(grid, block, args, shared_mem)

    @property
    def as_given(self) -> Any:
        return self.kernel if runs_alone(self.kernel) else self

    def by_place(self, args: Sequence[Any]) -> dict[str, Any]:
        return by_name(self._name, self.parameters, args)

    def kind_of(self, value: Any) -> Hashable:
        kind: Any = "array" if is_on_device(value) else type(value)
        return kind, getattr(value, "dtype", None), getattr(value, "ndim", None)

    def new_code(self, args: Sequence[Any]) -> Code:
        values = self.by_place(args)
        for name, value in values.items():
            if is_array(value) and not is_on_device(value):
                raise InputError(f"The argument {name} is on the host. Move it with cupy.asarray first.")
        return Compiler(self._program, values, shares_variables=True)

    @cached_property
    def _passes_on(self) -> bool:
        return not self.has_layouts and runs_alone(self.kernel)
