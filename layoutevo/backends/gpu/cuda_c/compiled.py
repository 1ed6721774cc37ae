"""A loaded module of a CUDA C program, and its launches."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from layoutevo.backends.gpu.code import Launcher
from layoutevo.backends.gpu.cuda_c.state import State, copy_bytes
from layoutevo.backends.gpu.variants import Swapped
from layoutevo.cuda.library import cupy
from layoutevo.packed.gpu.methods import OnDevice
from layoutevo.program import CudaProgram, Launch


class Compiled:
    """Call `take_state` before its launches.

    `functions` has the driver's function for each of the program's kernels. For `swaps`, see `Variant`.
    """

    def __init__(
        self, program: CudaProgram, module: Any, functions: Sequence[Any], state: State, swaps: bool
    ) -> None:
        self.program, self.module = program, module
        functions = [Swapped(one) for one in functions] if swaps else functions
        self.kernels = {
            name: (function, program.parameters(name))
            for name, function in zip(program.kernel_names, functions)
        }
        self._state, self._places = state, state.places(module)

    def take_state(self) -> None:
        for attribute, value in self._state.attributes().items():
            for function, _ in self.kernels.values():
                cupy().cuda.driver.funcSetAttribute(function.ptr, attribute, value)
        for variable, home, here in self._places:
            copy_bytes(here, home, variable.size)

    def launcher(self, packed: Sequence[int], numbers: Sequence[Any]) -> Launcher:
        """For a program of one kernel, with the arguments at the positions `packed` being so."""
        ((function, _),) = self.kernels.values()
        is_cooperative, has_copies = self.program.build.enable_cooperative_groups, bool(self._places)
        self.take_state()

        def launch(grid: Any, block: Any, args: Sequence[Any], shared_mem: int) -> None:
            if has_copies or shared_mem:  # without dynamic shared memory, a later attribute changes no answer
                self.take_state()
            parameters = [*args, *numbers]
            for position in packed:
                parameters[position] = args[position].storage
            function(grid, block, parameters, shared_mem, None, is_cooperative)

        return launch


class WithArguments(NamedTuple):
    """`numbers` are what the accessor of each array takes at run time."""

    compiled: Compiled
    values: Mapping[str, Any]
    numbers: Mapping[str, Sequence[Any]]

    @property
    def module(self) -> Any:
        return self.compiled.module

    def take_state(self) -> None:
        self.compiled.take_state()

    def bound(self, launch: Launch) -> Callable[[], None]:
        function, parameters = self.compiled.kernels[launch.name]
        given = {**self.values, **launch.values}
        args = [
            given[name].storage if isinstance(given[name], OnDevice) else given[name] for name in parameters
        ]
        args += [number for name in parameters for number in self.numbers.get(name, ())]
        is_cooperative = self.compiled.program.build.enable_cooperative_groups
        return lambda: function(
            launch.grid, launch.block, tuple(args), launch.shared_mem, None, is_cooperative
        )
