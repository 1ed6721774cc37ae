"""Calling a CUDA C kernel on plain arrays through their layouts."""

from collections.abc import Sequence
from contextlib import nullcontext
from functools import cached_property
from typing import Any

from layoutevo.backends.gpu.arguments import by_memory, copies_for_a_launch
from layoutevo.backends.gpu.cuda_c.kernel import Launcher, by_name
from layoutevo.backends.gpu.cuda_c.state import runs_alone
from layoutevo.backends.interface import Layouts
from layoutevo.cuda.grids import Extents
from layoutevo.packed.gpu.methods import OnDevice
from layoutevo.program import Launch


class Wrapped:
    """Called like its kernel. It packs the arrays, launches, and writes back those that may change.

    If the grid is a function of the block, the tuned `block` takes the place of the given one.
    """

    def __init__(self, kernel: Any, layouts: Layouts, block: Extents) -> None:
        changed = {place: layout for place, layout in layouts.items() if layout}
        self.kernel, self._block = kernel, block
        self.launcher = Launcher(kernel, {name: layout.shape for name, layout in changed.items()})
        self._schemes, self._shared = by_memory({place: one.scheme for place, one in changed.items()})

    def __call__(
        self, grid: Any, block: Sequence[int], args: Sequence[Any], shared_mem: int = 0, stream: Any = None
    ) -> None:
        launch = Launch.of(self.launcher.name, grid, block, shared_mem, self._block)
        values = by_name(launch.name, self.launcher.parameters, args)
        is_changed = self._schemes or self._shared or any(isinstance(value, OnDevice) for value in args)
        with stream or nullcontext():
            if not is_changed and self._runs_alone:
                self.kernel(launch.grid, launch.block, tuple(args), shared_mem=shared_mem)
                return
            if not (plain := [name for name in self._schemes if not isinstance(values[name], OnDevice)]):
                self.launcher.run(launch, values, self._shared)
                return
            compiler = self.launcher.compiler(values)
            free = [
                name
                for name in plain
                if not compiler.hindrance(name, values[name])
                and (name in compiler.uses.objects or not _is_part_of_another(values[name]))
            ]
            packed = copies_for_a_launch({name: self._schemes[name] for name in free}, values)
            self.launcher.run(launch, values | packed, self._shared)
            for name in filter(compiler.is_written, packed):
                packed[name].unpack_into(values[name])

    @cached_property
    def _runs_alone(self) -> bool:
        return runs_alone(self.kernel)


def _is_part_of_another(array: Any) -> bool:
    """A pointer may rightly reach past such a view, as for ghost cells, so a copy of the view will not do."""
    return getattr(array, "base", None) is not None and array.base.nbytes > array.nbytes
