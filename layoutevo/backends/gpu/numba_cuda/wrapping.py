"""Calling a numba.cuda kernel through its layouts."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from layoutevo.backends.gpu.arguments import (
    by_memory,
    copies_for_a_launch,
    fingerprint,
    lies_so,
    packable,
    packed_copies,
)
from layoutevo.backends.gpu.numba_cuda.argument_types import by_place, put_together, type_of
from layoutevo.backends.gpu.numba_cuda.assembly import parameters_of
from layoutevo.backends.gpu.numba_cuda.compiled import NumbaCode, Ready
from layoutevo.cuda.grids import grid_and_block
from layoutevo.cuda.library import cupy
from layoutevo.errors import InputError
from layoutevo.layout.scheme import Scheme
from layoutevo.packed.frozen import FrozenGlobals
from layoutevo.packed.gpu.methods import OnDevice
from layoutevo.packed.gpu.packing import is_on_device
from layoutevo.packed.gpu.plain import as_cupy, downloaded

_FORALL_THREADS = 256
_RECIPES_KEPT = 64


def forall_grid_and_block(tasks: int, threads: int) -> tuple[Any, int]:
    """Where `forall` is free to choose the block, the grid is a function of it."""
    return (
        (-(-tasks // threads), threads) if threads else (lambda block: -(-tasks // block[0]), _FORALL_THREADS)
    )


def on_the_device(value: Any) -> Any:
    """A plain array of any kind as a CuPy array, and anything else as it is."""
    is_plain = isinstance(value, np.ndarray) or (not isinstance(value, OnDevice) and is_on_device(value))
    return as_cupy(value) if is_plain else value


def device_values(given: Mapping[str, Any]) -> dict[str, Any]:
    """An array from the host that is passed twice is copied twice, as numba does it."""
    return {place: on_the_device(value) for place, value in given.items()}


def packed_launch_arguments(
    schemes: Mapping[str, Scheme], names: Sequence[str], args: Sequence[Any]
) -> tuple[Any, ...]:
    """The arguments, with a packed copy on the device of each array that has a scheme."""
    given = by_place(names, args)
    places = packable(by_memory(schemes)[0], given)
    values = device_values({place: value for place, value in given.items() if place in places})
    return put_together(
        names, args, given | packed_copies({place: schemes[place] for place in places}, values)
    )


class _Recipe(NamedTuple):
    """How to launch on arguments of some shapes and layouts. `schemes` are for those that come plain.

    Arrays that overlap are not packed, so there is a `ready` kernel for each set that was.
    """

    code: NumbaCode
    schemes: dict[str, Scheme]
    shared: dict[str, Scheme]
    arrays: list[str]
    written: list[str]
    ready: dict[tuple[str, ...], Ready]


class NumbaWrapped:
    """Called like its kernel, as `fast[grid, block](*args)`.

    It packs the arrays that have a scheme, launches, and writes back those that may change. If the grid is a
    function of the block, the tuned `block` takes the place of the given one.
    """

    def __init__(self, kernel: Any, schemes: Mapping[str, Scheme], block: tuple[int, ...] = ()) -> None:
        self.kernel, self._block, self._names = kernel, block, parameters_of(kernel)
        self._schemes, self._shared = by_memory(schemes)
        self._codes: dict[Any, NumbaCode] = {}
        self._recipes: dict[Any, _Recipe | None] = {}
        self._usual: dict[str, tuple[int, ...]] = {}  # the first shapes, whose strides become constants

    def __getitem__(self, settings: tuple[Any, ...]) -> Callable[..., None]:
        if not isinstance(settings, tuple) or not 2 <= len(settings) <= 4:
            raise InputError(
                "Write kernel[grid, block], with a stream and the shared memory if you need them."
            )
        grid, block, stream, shared_mem = (*settings, 0, 0)[:4]
        return partial(self._launch, *grid_and_block(grid, block, self._block), stream, shared_mem)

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

    def _launch(self, grid: Any, block: Any, stream: Any, shared_mem: int, *args: Any) -> None:
        if len(args) != len(self._names):
            return self.kernel[grid, block, stream, shared_mem](*args)  # which says so
        with cupy().cuda.Stream.from_external(stream) if _is_another(stream) else nullcontext():
            if (key := (cupy().cuda.runtime.getDevice(), *map(fingerprint, args))) not in self._recipes:
                self._recipes = dict([*self._recipes.items()][-_RECIPES_KEPT:]) | {key: self._recipe(args)}
            if not (recipe := self._recipes[key]):
                return self.kernel[grid, block, stream, shared_mem](*args)
            return self.run_laid_out(args, recipe, (grid, block, shared_mem))

    def run_laid_out(self, args: Sequence[Any], recipe: _Recipe, settings: tuple[Any, ...]) -> None:
        given = by_place(self._names, args)
        values = device_values(given)
        packed = copies_for_a_launch(recipe.schemes, values) if recipe.schemes else {}
        if (key := tuple(packed)) not in recipe.ready:
            usual = all(
                values[name].shape == self._usual.setdefault(name, values[name].shape)
                for name in recipe.arrays
            )
            recipe.ready[key] = recipe.code.laid_out(values | packed, recipe.shared, usual)
        ready = recipe.ready[key]
        ready.launch(ready.parameters(values | packed), *settings)
        for name in recipe.written:
            if name in packed:
                packed[name].unpack_into(values[name])
            if isinstance(given[name], np.ndarray) and given[name].flags.writeable:
                given[name][...] = downloaded(values[name])

    def _recipe(self, args: Sequence[Any]) -> _Recipe | None:
        """None if numba's own kernel will do."""
        given = by_place(self._names, args)
        has_packed = any(isinstance(one, OnDevice) for one in given.values())
        if not (self._schemes or self._shared or has_packed):
            return None
        if not has_packed and FrozenGlobals(self.kernel).forbid_layouts(()):
            return None
        values = device_values(given)
        code = self._code_for(put_together(self._names, args, values))
        plain = [name for name in self._schemes if not isinstance(values[name], OnDevice)]
        schemes = {name: self._schemes[name] for name in plain if not code.hindrance(name, values[name])}
        usable = code.assembly.shared.keys() - code.assembly.hindrances.keys()
        shared = {place: scheme for place, scheme in self._shared.items() if place in usable}
        if not (shared or has_packed or not all(lies_so(values[name], one) for name, one in schemes.items())):
            return None
        written = [name for name in given if name in code.assembly.written]
        if singles := [name for name in written if isinstance(given[name], np.void)]:
            raise InputError(f"The kernel writes to the single record {singles[0]}. Pass an array of one.")
        arrays = [name for name, one in code.assembly.parameters.items() if one.strides]
        return _Recipe(code, schemes, shared, arrays, written, {})

    def _code_for(self, args: Sequence[Any]) -> NumbaCode:
        key = cupy().cuda.runtime.getDevice(), *map(type_of, args)
        if key not in self._codes:
            self._codes[key] = NumbaCode(self.kernel, key[1:])
        return self._codes[key]


def _is_another(stream: Any) -> bool:
    """Whether it is not the default stream, for which numba has several words."""
    return bool(stream) and stream.__cuda_stream__()[1] not in (0, 1)
