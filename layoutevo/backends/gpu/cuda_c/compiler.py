"""Compiling a CUDA C program for the layouts of its arrays.

An array gets its layout in the first of three ways that fits. The source has an accessor for it; or its flat
subscripts show the indices, and it becomes an object too; or its pointers are mapped in the PTX.
"""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

from layoutevo.backends.gpu.accessors import (
    Accessor,
    addressing,
    as_dense,
    move_of,
    plain_addressing,
    shared_move,
)
from layoutevo.backends.gpu.code import Code, Launcher, Loaded, Rewrite, is_array
from layoutevo.backends.gpu.cuda_c.compiled import Compiled, WithArguments
from layoutevo.backends.gpu.cuda_c.rewrites import (
    has_hidden_code,
    places_to_restrict,
    restrictable,
    with_restrict_at,
    with_swapped_axes,
)
from layoutevo.backends.gpu.cuda_c.shared import shared_arrays
from layoutevo.backends.gpu.cuda_c.source import (
    accessed,
    users_file,
    with_accessors,
    with_checked_indices,
)
from layoutevo.backends.gpu.cuda_c.state import State
from layoutevo.backends.gpu.cuda_c.structs import Struct, put_together
from layoutevo.backends.gpu.cuda_c.subscripts import extent_scalars, stride_factors, subscript_edits
from layoutevo.backends.gpu.cuda_c.uses import find_uses
from layoutevo.backends.gpu.ptx.arithmetic import SeenArray
from layoutevo.backends.gpu.ptx.assembly import Assembly, Parameter, SharedArray, packed_in_vain
from layoutevo.backends.gpu.ptx.mapping import Move, moved
from layoutevo.backends.gpu.ptx.rounding import round_alike
from layoutevo.backends.gpu.variants import AS_WRITTEN, Variant
from layoutevo.backends.interface import Unusable
from layoutevo.cuda.library import CompileError, compile_module, cupy, loaded_module, ptx_of
from layoutevo.layout.scheme import Scheme
from layoutevo.packed.gpu.methods import OnDevice
from layoutevo.program import CudaProgram, Launch
from layoutevo.program.cuda import SOURCE_NAME
from layoutevo.program.obstacle import Obstacle

_GAPS = Obstacle("it is a view with gaps, which a pointer does not show")


class Compiler(Code):
    """A program on one device, for arguments with the types and ranks of `values`.

    If it `shares_variables`, its kernels change the user's own `__device__` variables, and not copies.
    """

    def __init__(
        self,
        program: CudaProgram,
        values: Mapping[str, Any],
        shares_variables: bool = False,
        variant: Variant = AS_WRITTEN,
    ) -> None:
        self.variant, self._shares_variables = variant, shares_variables
        self.program, self.launches, self.kernel = program, program.launches, program.kernel
        self._outline = {name: _Outline(one) if is_array(one) else one for name, one in values.items()}
        self._accessed = accessed(program, values)
        self.uses = find_uses(program, values, self._accessed)
        self._state = State(program, self.uses.variables, shares_variables)
        self.modules: dict[Hashable, Compiled] = {}

    @cached_property
    def shared(self) -> dict[str, SharedArray]:  # type: ignore[override]
        return shared_arrays(self.program, self._outline)

    @cached_property
    def assemblies(self) -> list[Assembly]:  # type: ignore[override]
        return self._assemblies_of(self.program)

    def _assemblies_of(self, program: CudaProgram) -> list[Assembly]:
        text, symbols = self._ptx(with_checked_indices(program, self._outline, self.uses.objects))
        return [self._assembly(text, *names) for names in zip(self.program.kernel_names, symbols)]

    @cached_property
    def obstacles(self) -> dict[str, Obstacle]:
        """What keeps the pointers of an array from being mapped."""
        return {name: one for assembly in self.assemblies for name, one in assembly.obstacles.items()}

    @property
    def line(self) -> str:
        return f"{SOURCE_NAME}:{self.program.first_line}"

    def new_variant(self, variant: Variant) -> Code:
        program = with_restrict_at(self.program, self.places_to_restrict if variant.restricts else ())
        program = with_swapped_axes(program) if variant.swaps else program
        changed = Compiler(program, self._outline, self._shares_variables, variant)
        changed.shared = self.shared  # which are found by their lines
        return changed

    @cached_property
    def places_to_restrict(self) -> list[int]:
        names = dict(zip(self.program.kernel_names, map(restrictable, self.assemblies)))
        return places_to_restrict(self.program, names)

    @cached_property
    def may_restrict(self) -> bool:  # type: ignore[override]
        if not self.places_to_restrict or not any(
            one.written and len(one.parameters) > 1 for one in self.assemblies
        ):
            return False
        try:
            new = self._assemblies_of(with_restrict_at(self.program, self.places_to_restrict))
        except CompileError:
            return False
        old = self.assemblies
        return old[0].text != new[0].text and (self.may_round or all(map(round_alike, old, new)))

    @cached_property
    def thread_obstacle(self) -> Obstacle | None:  # type: ignore[override]
        if has_hidden_code(self.program):
            return Obstacle("a header, an option or assembly could tell its threads apart")
        return super().thread_obstacle

    @property
    def may_round(self) -> bool:
        return any("fast" in option for option in self.program.build.options)

    @property
    def with_extents(self) -> Iterable[str]:
        return self.uses.objects

    @cached_property
    def is_repeatable(self) -> bool:
        return not self._state.writable and super().is_repeatable

    def compiled_in(self, values: Mapping[str, Any]) -> set[int]:
        return stride_factors(*(one.shape for one in values.values() if isinstance(one, OnDevice)))

    def obstacle(self, place: str, array: Any) -> Obstacle | None:
        if place in self.uses.objects:
            return next((one.exposed[place] for one in self.assemblies if place in one.exposed), None)
        return self.obstacles.get(place) or (_GAPS if array is not None and not as_dense(array) else None)

    def is_written(self, name: str) -> bool:
        return name in self.uses.written if name in self.uses.objects else super().is_written(name)

    def watchable(self, place: str, array: Any) -> SeenArray | None:
        return None if place in self.obstacles and not self.obstacles[place].traced else as_dense(array)

    def laid_out(
        self, values: Mapping[str, Any], shared: Mapping[str, Scheme], constant: bool
    ) -> WithArguments:
        """With `constant`, the module is for these extents alone. So it is if it maps any pointer."""
        pointers = [
            n for n, one in values.items() if isinstance(one, OnDevice) and n not in self.uses.objects
        ]
        for name, value in values.items():
            if isinstance(value, OnDevice) and (obstacle := self.obstacle(name, value)):
                raise packed_in_vain(name, obstacle)
        found = {
            name: addressing(values[name], constant=constant)
            if name in self.uses.objects
            else plain_addressing(values[name], constant=True)
            for name in self._accessed
        }
        moves = {name: move_of(values[name], as_dense(values[name])) for name in pointers}  # type: ignore[arg-type]
        moves |= {place: shared_move(self.shared[place], scheme) for place, scheme in shared.items()}
        accessors = {name: one.accessor for name, one in found.items()}
        scalars = extent_scalars(values, [values[name].shape for name in pointers])
        if (key := (*accessors.values(), *moves.items(), *scalars.items())) not in self.modules:
            self.modules[key] = self._with_any_subscripts(values, accessors, moves)
        return WithArguments(self.modules[key], values, {name: one.numbers for name, one in found.items()})

    def launcher(self, values: Mapping[str, Any], shared: Mapping[str, Scheme], constant: bool) -> Launcher:
        compiled, _, numbers = self.laid_out(values, shared, constant)
        packed = [position for position, one in enumerate(values.values()) if isinstance(one, OnDevice)]
        return compiled.launcher(packed, [number for name in values for number in numbers.get(name, ())])

    def called(self, function: Any, launch: Launch, values: Mapping[str, Any]) -> Callable[[], None]:
        grid, block, shared_mem = launch.grid, launch.block, launch.shared_mem
        args = tuple(
            one.as_record() if isinstance(one, Struct) and function is self.kernel else one
            for one in put_together(values, self.program.members).values()
        )
        if not self._state.writable:
            return lambda: function(grid, block, args, shared_mem=shared_mem)
        restore = self._state.saved()

        def call() -> None:
            try:
                function(grid, block, args, shared_mem=shared_mem)
            finally:
                restore()

        return call

    def as_written(self, values: Mapping[str, Any]) -> Loaded:
        """A `CudaKernel` reads any strides, and compiles for them just what it does for the packed array."""
        changed = [
            n for n, one in self._outline.items() if is_array(one) and one.strides != values[n].strides
        ]
        if pointers := [name for name in changed if name not in self.uses.objects]:
            raise Unusable(f"the kernel works out the offsets of {pointers[0]} itself")
        if self._accessed and isinstance(self.program.kernel, cupy().RawKernel):
            raise Unusable("a RawKernel with accessors runs only through result.wrap")
        accessors = {name: plain_addressing(values[name], constant=True).accessor for name in self._accessed}
        source = with_accessors(self.program, values, accessors, self.uses.objects)
        return WithArguments(self._from_source(source), values, {})

    def rewritten(self, rewrite: Rewrite, helper: str, options: Sequence[str]) -> Callable[..., Loaded]:
        source = with_checked_indices(self.program, self._outline, self.uses.objects)
        compiled = self._from_ptx(source, rewrite, [helper], options)
        return lambda values, seen: WithArguments(compiled, values, {})

    @cached_property
    def _flat_objects(self) -> tuple[str, ...]:
        """The arrays that are reached only by a subscript, in the kernel itself."""
        names = [
            name
            for name, one in self._outline.items()
            if is_array(one) and one.ndim > 1 and not one.dtype.names
            if name not in self._accessed and name not in self.obstacles
        ]
        return find_uses(self.program, self._outline, names).objects

    def _with_any_subscripts(
        self, values: Mapping[str, Any], accessors: Mapping[str, Accessor], moves: Mapping[str, Move]
    ) -> Compiled:
        flat = {}
        for name, (seen, *_) in moves.items():
            if name in values and len(seen.shape) > 1 and seen.axes == sorted(seen.axes):
                is_guessed = subscript_edits(
                    self.program, name, seen.shape, extent_scalars(values, [seen.shape])
                )[1]
                if is_guessed and name in self._flat_objects:
                    flat[name] = addressing(values[name], constant=True).accessor._replace(
                        flat_shape=seen.shape
                    )
        if flat:
            with suppress(CompileError):  # a guess may name a variable that is out of scope
                others = {name: move for name, move in moves.items() if name not in flat}
                return self._compiled(values, {**accessors, **flat}, others)
        return self._compiled(values, accessors, moves)

    def _compiled(
        self, values: Mapping[str, Any], accessors: Mapping[str, Accessor], moves: Mapping[str, Move]
    ) -> Compiled:
        objects = [name for name, one in accessors.items() if name in self.uses.objects or one.flat_shape]
        source = with_accessors(self.program, values, accessors, objects)
        if not moves and not self._state.shared:
            return self._from_source(source)

        def mapped(assembly: Assembly) -> str:
            return moved(assembly, {name: moves[name] for name in moves if name in assembly.sources}, {})

        limits = [f"-{one.lstrip('-')}" for one in self.program.build.options if "maxrregcount=" in one]
        return self._from_ptx(source, mapped, [], limits)

    def _from_source(self, source: str) -> Compiled:
        names = self.program.kernel_names
        module = compile_module(source, names, self.program.build)
        names = self._ptx(source)[1] if self.program.build.backend == "nvcc" else names
        functions = [module.get_function(name).kernel for name in names]
        return Compiled(self.program, module.module, functions, self._state, self.variant.swaps)

    def _from_ptx(
        self, source: str, rewrite: Rewrite, helpers: list[str], options: Sequence[str]
    ) -> Compiled:
        text, symbols = self._ptx(source)
        for names in zip(self.program.kernel_names, symbols):
            text = rewrite(self._assembly(text, *names))
        module = loaded_module([self._state.pointing_home(text), *helpers], symbols, options)
        return Compiled(
            self.program, module, [*map(module.get_function, symbols)], self._state, self.variant.swaps
        )

    def _ptx(self, source: str) -> tuple[str, tuple[str, ...]]:
        return ptx_of(source, self.program.build, self.program.kernel_names)

    def _assembly(self, text: str, kernel: str, symbol: str) -> Assembly:
        parameters = {
            name: Parameter(self._outline[name].dtype, position)
            for position, name in enumerate(self.program.parameters(kernel))
            if is_array(self._outline.get(name))
        }
        return Assembly(text, symbol, parameters, self.shared, users_file)


class _Outline:
    """What is kept of an array, so that a compiler does not keep its memory."""

    def __init__(self, array: Any) -> None:
        self.shape, self.dtype, self.ndim, self.itemsize = (
            array.shape,
            array.dtype,
            array.ndim,
            array.itemsize,
        )
        self.strides = array.plain_strides if isinstance(array, OnDevice) else array.strides
