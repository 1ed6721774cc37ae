"""Launching a kernel through its layouts, whichever language it is in."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from layoutevo.backends.gpu.code import Code, Launcher
from layoutevo.backends.gpu.packing import PACKER, by_memory
from layoutevo.backends.interface import Layouts
from layoutevo.cuda.grids import Extents
from layoutevo.cuda.library import cupy, is_capturing
from layoutevo.layout.scheme import Scheme
from layoutevo.packed.gpu.methods import OnDevice

_RECIPES_KEPT = 256
_WHOLE_NUMBERS = frozenset([int, np.int32, np.uint32, np.int64, np.uint64, np.int16, np.uint16])


@dataclass
class Recipe:
    """How to launch on arguments of some types, shapes and layouts.

    `schemes` are for the plain arrays that the kernel could take a copy of. The `launcher` is for the
    arguments as they are, and is compiled when it is first needed.
    """

    code: Code
    schemes: dict[str, Scheme]
    written: list[str]
    launcher: Launcher | None = None


class GpuWrapper(ABC):
    """Packs the plain arrays that have a layout, launches, and stores what the kernel changed in them.

    If the grid is a function of the block, the tuned `block` takes the place of the given one.
    """

    def __init__(self, kernel: Any, parameters: Sequence[str], layouts: Layouts, block: Extents) -> None:
        changed = {place: layout for place, layout in layouts.items() if layout}
        self.kernel, self.parameters, self.block = kernel, parameters, block
        self.has_layouts = bool(changed)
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
        recipe = self._recipe(args)
        if recipe.schemes and not is_capturing():
            values = dict(zip(self.parameters, args))
            with PACKER.for_one_call(recipe.schemes, values, recipe.written) as copies:
                args = tuple(copies.arguments.values())
                self._launcher(self._recipe(args), args)(grid, block, args, shared_mem)
        else:
            (recipe.launcher or self._launcher(recipe, args))(grid, block, args, shared_mem)
        return recipe

    def _launcher(self, recipe: Recipe, args: Sequence[Any]) -> Launcher:
        recipe.launcher = recipe.launcher or self.new_launcher(recipe.code, self.by_place(args))
        return recipe.launcher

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
        recipe = Recipe(code, schemes, [*filter(code.is_written, values)])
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
