"""Calling a CUDA C kernel through its layouts."""

from collections.abc import Collection, Hashable, Sequence
from functools import cache, cached_property, partial
from typing import Any

from layoutevo.backends.gpu.code import Code, is_array
from layoutevo.backends.gpu.cuda_c.compiler import Compiler
from layoutevo.backends.gpu.cuda_c.program import by_name, program_of
from layoutevo.backends.gpu.cuda_c.rewrites import sees_only_global_indices
from layoutevo.backends.gpu.cuda_c.state import runs_alone
from layoutevo.backends.gpu.cuda_c.structs import Struct, members_in, taken_apart, with_members
from layoutevo.backends.gpu.wrapping import GpuWrapper, Tuned
from layoutevo.cuda.grids import grid_and_block
from layoutevo.errors import InputError
from layoutevo.packed.gpu.packing import is_on_device
from layoutevo.program.cuda import Member


class CudaWrapper(GpuWrapper):
    """Called like a `RawKernel`. A launch takes about 4 µs, so this must add little."""

    def __init__(self, kernel: Any, tuned: Tuned, members: tuple[Member, ...] = ()) -> None:
        self._program = with_members(program_of(kernel), members)
        (self._name,) = self._program.kernel_names
        super().__init__(
            kernel, self._program.parameters(self._name), tuned, sees_only_global_indices(self._program)
        )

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
        return not (self.changes_anything or self._program.members) and runs_alone(self.kernel)


class StructWrapper:
    """The same for a kernel that has some arrays, at these `places`, as the members of structs."""

    def __init__(self, kernel: Any, tuned: Tuned, places: Collection[str]) -> None:
        self._places, self._plain = places, CudaWrapper(kernel, Tuned({}))
        self._wrapper_for = cache(partial(CudaWrapper, kernel, tuned))

    def __call__(
        self, grid: Any, block: Any, args: Sequence[Any], shared_mem: int = 0, stream: Any = None
    ) -> None:
        """If an address leads to no array that is known, the kernel runs as it is."""
        values = self._plain.by_place(args)
        members = members_in(values, self._places)
        if len(members) == len(self._places):
            args = (*taken_apart(values, members).values(),)
            return self._wrapper_for(members)(grid, block, args, shared_mem, stream)
        if any(isinstance(one, Struct) for one in values.values()):
            raise InputError("A packed struct lacks an array that was tuned. Pass the plain struct.")
        return self._plain(grid, block, args, shared_mem, stream)

    @property
    def as_given(self) -> Any:
        return self._plain.as_given
