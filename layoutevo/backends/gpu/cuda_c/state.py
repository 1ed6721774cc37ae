"""What belongs to a user's kernel and not to its source: its variables' values, and its launch attributes.

Each layout has a module of its own, whose `__constant__` and `__device__` variables start afresh. So one
module is their home, and they are copied from there before a launch. A wrapper's kernels use the home's
`__device__` variables where they lie, since other streams may be changing them. Trials have their own.
"""

import re
from collections.abc import Callable, Sequence
from typing import Any

from layoutevo.backends.gpu.cuda_c.marks import Variable
from layoutevo.backends.gpu.cuda_c.source import with_stubs
from layoutevo.backends.gpu.ptx.text import edited, functions_in
from layoutevo.cuda.library import compile_module, cupy
from layoutevo.errors import InputError
from layoutevo.program import CudaProgram

ATTRIBUTES = {"max_dynamic_shared_size_bytes": 8, "preferred_shared_memory_carveout": 9}
"""By CuPy's names, with the driver's numbers."""


def runs_alone(kernel: Any) -> bool:
    """Whether this is a `RawKernel` that compiles as it is, which one with our accessors does not."""
    cp = cupy()
    if not isinstance(kernel, cp.RawKernel):
        return False
    try:
        kernel.compile()
    except cp.cuda.compiler.CompileException:
        return False
    return True


def stub_module(program: CudaProgram) -> Any:
    """The home for a kernel that does not run alone."""
    return compile_module(with_stubs(program), (), program.build)


class State:
    def __init__(self, program: CudaProgram, variables: Sequence[Variable], is_shared: bool) -> None:
        self._program, self._original = program, runs_alone(program.kernel)
        self._has_attributes = self._original or not isinstance(program.kernel, cupy().RawKernel)
        self._homes: dict[Variable, int] = {}
        for variable in variables:
            home = program.kernel.kernel.module if self._original else stub_module(program).module
            address = None if variable.has_addresses else _address(home, variable)
            if address is not None:
                self._homes[variable] = address
            elif self._original:
                raise InputError(
                    f"The variable {variable.name} of {program.kernel.name} holds addresses or is hidden, so "
                    "it cannot be carried into a recompiled kernel. Pass its data as an argument."
                )
        self.writable = {one: home for one, home in self._homes.items() if not one.constant}
        self.shared = self.writable if is_shared else {}

    def attributes(self) -> dict[int, int]:
        given = {
            name: getattr(self._program.kernel, name, None) for name in ATTRIBUTES if self._has_attributes
        }
        return {ATTRIBUTES[name]: value for name, value in given.items() if value is not None}

    def places(self, module: Any) -> list[tuple[Variable, int, int]]:
        """Each variable of which a loaded module uses a copy, with its address at home and there."""
        found = [
            (one, home, _address(module, one)) for one, home in self._homes.items() if one not in self.shared
        ]
        return [(variable, home, there) for variable, home, there in found if there is not None]

    def pointing_home(self, ptx: str) -> str:
        """In each function, a register with its home's address takes the place of a `shared` variable."""
        for one in self.shared:
            declaration = rf"^(?:\.\w+ )?\.global .* {re.escape(one.name)}(?:\[\d+\])*(?: = .*)?;"
            ptx = re.sub(declaration, "", ptx, flags=re.MULTILINE)
        registers = "".join(
            f"\n\t.reg .b64 {one.name}; mov.b64 {one.name}, {home};" for one, home in self.shared.items()
        )
        return edited(ptx, [(one.start, one.start, registers) for one in functions_in(ptx, str)])

    def saved(self) -> Callable[[], None]:
        """What gives the home's variables their present values again."""
        copies = [(cupy().cuda.alloc(one.size), home, one.size) for one, home in self.writable.items()]
        for copy, home, size in copies:
            copy_bytes(copy.ptr, home, size)

        def restore() -> None:
            for copy, home, size in copies:
                copy_bytes(home, copy.ptr, size)

        return restore


def copy_bytes(target: int, source: int, count: int) -> None:
    cuda = cupy().cuda
    cuda.runtime.memcpyAsync(target, source, count, cuda.runtime.memcpyDefault, cuda.get_current_stream().ptr)


def _address(module: Any, variable: Variable) -> int | None:
    try:
        return module.get_global_var(variable.name)
    except cupy().cuda.driver.CUDADriverError:
        return None
