"""Compiling a program for the layouts of its arguments, and binding its launches to them."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

from layoutevo.backends.cuda_c.accessors import addressing
from layoutevo.backends.cuda_c.source import accessed, with_accessors, with_recording
from layoutevo.backends.cuda_c.state import State, copy_bytes
from layoutevo.backends.cuda_c.uses import find_uses
from layoutevo.device.library import compile_module
from layoutevo.device.methods import OnDevice
from layoutevo.errors import InputError
from layoutevo.program import CudaProgram, Launch

Numbers = Mapping[str, Sequence[Any]]
"""What the accessor of each array takes at run time."""


class Compiled:
    """One module. Call `take_state` before its launches, and `return_state` if they are to leave a trace."""

    def __init__(self, program: CudaProgram, source: str, state: State) -> None:
        self.module = compile_module(source, program.kernel_names, program.build)
        self._kernels = {
            name: (self.module.get_function(name), program.parameters(name)) for name in program.kernel_names
        }
        self._state, self._places = state, state.places(self.module)

    def bound(self, launch: Launch, values: Mapping[str, Any], numbers: Numbers) -> Callable[[], None]:
        function, parameters = self._kernels[launch.name]
        given = {**values, **launch.values}
        args = [
            given[name].storage if isinstance(given[name], OnDevice) else given[name] for name in parameters
        ]
        args += [number for name in parameters for number in numbers.get(name, ())]
        return lambda: function(launch.grid, launch.block, tuple(args), shared_mem=launch.shared_mem)

    def take_state(self) -> None:
        for name, value in self._state.attributes().items():
            for function, _ in self._kernels.values():
                setattr(function, name, value)
        for variable, home, here in self._places:
            copy_bytes(here, home, variable.size)

    def return_state(self) -> None:
        for variable, home, here in self._places:
            if not variable.constant:
                copy_bytes(home, here, variable.size)


class Compiler:
    """A program on one device, for arguments with the types and ranks of `values`."""

    def __init__(self, program: CudaProgram, values: Mapping[str, Any]) -> None:
        self.program, self.uses = program, find_uses(program, values)
        self._accessed = accessed(program, values)
        self._state = State(program, self.uses.variables)
        self.modules: dict[Hashable, Compiled] = {}

    def for_arguments(self, values: Mapping[str, Any], *, constant: bool) -> tuple[Compiled, Numbers]:
        """With `constant`, the module is for these extents alone."""
        for name, reason in self.uses.plain.items():
            if isinstance(values[name], OnDevice):
                raise InputError(
                    f"The argument {name} is packed, but {reason}. Pass {name}.unpack(), or {name}.storage "
                    "to a kernel that works out the layout's offsets itself."
                )
        found = {
            name: addressing(values[name], constant=constant or name in self.uses.plain)
            for name in self._accessed
        }
        accessors = {name: one.accessor for name, one in found.items()}
        if (key := tuple(accessors.values())) not in self.modules:
            source = with_accessors(self.program, values, accessors, self.uses.objects)
            self.modules[key] = Compiled(self.program, source, self._state)
        return self.modules[key], {name: one.numbers for name, one in found.items()}

    def recording(self, values: Mapping[str, Any], traced: Sequence[tuple[str, str]]) -> Compiled:
        return Compiled(self.program, with_recording(self.program, values, traced), self._state)
