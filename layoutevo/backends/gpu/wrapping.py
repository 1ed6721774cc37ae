"""Launching a kernel through its layouts, whichever language it is in."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from layoutevo.backends.gpu.code import Code, Launcher
from layoutevo.backends.gpu.packing import PACKER, by_memory, views_with_axes
from layoutevo.backends.gpu.variants import AS_WRITTEN, Variant
from layoutevo.backends.interface import Layouts
from layoutevo.cuda.grids import Extents, regrouped
from layoutevo.cuda.library import cupy, is_capturing
from layoutevo.layout.scheme import Scheme
from layoutevo.packed.gpu.methods import OnDevice
from layoutevo.packed.gpu.packed import DeviceFlat
from layoutevo.program import Signature
from layoutevo.program.axes import Axes
from layoutevo.program.rewrite import Rewrites, block_in

_RECIPES_KEPT = 256
_regrouped = lru_cache(_RECIPES_KEPT)(regrouped)
_WHOLE_NUMBERS = frozenset([int, np.int32, np.uint32, np.int64, np.uint64, np.int16, np.uint16])


@dataclass
class Recipe:
    """How to launch on arguments of some types, shapes and layouts.

    `schemes` are for the plain arrays that the kernel could take a copy of. The `launchers` are for the
    arguments as they are, and each is compiled when it is first needed. If it `regroups`, the tuned block
    may be used with any grid.
    """

    code: Code
    schemes: dict[str, Scheme]
    written: list[str]
    positions_written: list[int]
    variant: Variant
    regroups: bool
    launchers: dict[Variant, Launcher] = field(default_factory=dict)


class Tuned(NamedTuple):
    """What a result has for one call."""

    layouts: Layouts
    block: Extents = ()
    variant: Variant = AS_WRITTEN
    axes: Axes | None = None

    @classmethod
    def of(cls, signature: Signature, layouts: Layouts, rewrites: Rewrites) -> "Tuned":
        return cls(layouts, block_in(rewrites), Variant.of(rewrites, signature.name), signature.axes)


class GpuWrapper(ABC):
    """Packs the plain arrays that have a layout, launches, and stores what the kernel changed in them.

    The tuned `block` takes the place of the given one if the grid is a function of it, or the kernel
    `regroups`. Each launch decides which of the other rewrites hold for it.
    """

    def __init__(self, kernel: Any, parameters: Sequence[str], tuned: Tuned, regroups: bool) -> None:
        layouts, block, self._variant, self._axes = tuned
        self._regroups = regroups and bool(block)
        changed = {place: layout for place, layout in layouts.items() if layout}
        self.kernel, self.parameters, self.block = kernel, parameters, block
        self.changes_anything = bool(changed) or self._regroups or any(self._variant)
        self.flat = [place for place in changed if self._axes and place in self._axes.extents]
        self.codes: dict[Hashable, Code] = {}
        self._schemes, self._shared = by_memory({place: one.scheme for place, one in changed.items()})
        self._usual_shapes = {place: layout.shape for place, layout in changed.items()}
        self._recipes: dict[Hashable, Recipe] = {}
        self._strides: set[int] = set()  # whole numbers that some code has been compiled for

    @property
    def as_given(self) -> Any:
        """What the user launches without this wrapper."""
        return self.kernel

    @abstractmethod
    def by_place(self, args: Sequence[Any]) -> dict[str, Any]: ...

    @abstractmethod
    def kind_of(self, value: Any) -> Hashable:
        """All that the analysis of the kernel depends on in an argument."""

    @abstractmethod
    def new_code(self, args: Sequence[Any]) -> Code: ...

    def new_launcher(self, code: Code, values: dict[str, Any]) -> Launcher:
        """It has constant extents for the tuned shapes. Where there are none, the first call's count."""
        shapes = [(place, values[place].shape) for place in code.with_extents]
        usual = [self._usual_shapes.setdefault(place, shape) == shape for place, shape in shapes]
        return code.launcher(values, code.usable(self._shared), all(usual))

    def launch(self, grid: Extents, block: Extents, args: Sequence[Any], shared_mem: int) -> Recipe:
        """On the current stream. A CUDA graph would outlive the copies, so none are made for one."""
        args = self._with_axes(args) if self.flat else args
        recipe = self._recipe(args)
        if recipe.regroups and block != self.block and len(block) == len(self.block):
            grid, block = _regrouped(grid, block, self.block)
        if recipe.schemes and not is_capturing():
            values = dict(zip(self.parameters, args))
            with PACKER.for_one_call(recipe.schemes, values, recipe.written) as copies:
                args = tuple(copies.arguments.values())
                self._launcher(self._recipe(args), grid, args)(grid, block, args, shared_mem)
        else:
            self._launcher(recipe, grid, args)(grid, block, args, shared_mem)
        return recipe

    def _with_axes(self, args: Sequence[Any]) -> Sequence[Any]:
        assert self._axes
        args = [one.unraveled if type(one) is DeviceFlat else one for one in args]
        values = dict(zip(self.parameters, args))
        if all(isinstance(values.get(place), OnDevice) for place in self.flat):
            return args
        return [*(values | views_with_axes(self._axes, values, self.flat)).values()]

    def _launcher(self, recipe: Recipe, grid: Extents, args: Sequence[Any]) -> Launcher:
        if (variant := recipe.variant) is not AS_WRITTEN:
            variant = variant.for_launch(grid, args, recipe.positions_written)
        if variant not in recipe.launchers:
            recipe.launchers[variant] = self.new_launcher(
                recipe.code.as_variant(variant), self.by_place(args)
            )
        return recipe.launchers[variant]

    def _recipe(self, args: Sequence[Any]) -> Recipe:
        device = cupy().cuda.runtime.getDevice()
        if recipe := self._recipes.get((device, *self._likeness(args))):
            return recipe
        if (kinds := (device, *map(self.kind_of, args))) not in self.codes:
            self.codes[kinds] = self.new_code(args)
        code, values = self.codes[kinds], self.by_place(args)
        schemes = {
            place: scheme
            for place, scheme in self._schemes.items()
            if PACKER.is_plain(values.get(place))
            if not code.obstacle(place, values[place]) and not code.is_contended(place)
        }
        self._strides |= code.compiled_in(values)
        if len(self._recipes) >= _RECIPES_KEPT:
            self._recipes.clear()
        written = {n: place for n, place in enumerate(values) if code.is_written(place)}
        variant = code.allowed(self._variant) if any(self._variant) else AS_WRITTEN
        regroups = self._regroups and not any(one.thread_obstacle for one in code.assemblies)
        recipe = Recipe(code, schemes, [*written.values()], [*written], variant, regroups)
        self._recipes[device, *self._likeness(args)] = recipe
        return recipe

    def _likeness(self, values: Sequence[Any]) -> list[Any]:
        """Equal for arguments that compiled code treats alike. Every launch works it out, so it is terse."""
        found: list[Any] = []
        for value in values:
            kind = type(value)
            if kind in _WHOLE_NUMBERS:
                found.append((kind, value) if value in self._strides else kind)
            elif isinstance(value, OnDevice):
                found.append(value.likeness)
            elif isinstance(value, tuple):
                found.append((kind, *self._likeness(value)))
            elif getattr(value, "shape", None):
                found.append((value.shape, value.strides, value.dtype, value.dtype.isalignedstruct, kind))
            else:
                found.append((kind, getattr(value, "dtype", None)))
        return found
