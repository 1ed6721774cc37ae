"""The back end for kernels in CUDA C."""

import re
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from layoutevo.backends.arguments import by_parameter
from layoutevo.backends.gpu.backend import GpuBackend, launch_and_arguments
from layoutevo.backends.gpu.code import Code
from layoutevo.backends.gpu.cuda_c import structs
from layoutevo.backends.gpu.cuda_c.compiler import Compiler
from layoutevo.backends.gpu.cuda_c.kernel import CudaKernel, kernel_in_file
from layoutevo.backends.gpu.cuda_c.program import by_name, program_of, source_name
from layoutevo.backends.gpu.cuda_c.rewrites import sees_only_global_indices
from layoutevo.backends.gpu.cuda_c.subscripts import read_subscripts
from layoutevo.backends.gpu.cuda_c.wrapping import CudaWrapper, StructWrapper
from layoutevo.backends.gpu.flat import Subscripts
from layoutevo.backends.gpu.handover import Host
from layoutevo.backends.gpu.packing import GpuPacker, by_memory
from layoutevo.backends.gpu.wrapping import Tuned
from layoutevo.backends.interface import Binding, Handover, Layouts
from layoutevo.cuda.library import Build
from layoutevo.digests import digest
from layoutevo.errors import InputError
from layoutevo.layout import Layout, Plan, Shape
from layoutevo.packed.gpu.packing import is_on_device
from layoutevo.packed.gpu.plain import as_cupy, is_whole_allocation
from layoutevo.program import Buffer, Builtin, Call, Signature, Step
from layoutevo.program.cuda import SUFFIX, function_name

_PACKER = GpuPacker(uploads=False)  # as CuPy does, CUDA C moves no array of the user's to the device


class CudaBackend(GpuBackend):
    name, kind, export = "cuda_c", "CUDA C", ("cuda", "layouts.cuh")

    def accepts(self, kernel: Any) -> bool:
        """A `CudaKernel` or a `RawKernel`."""
        return all(hasattr(kernel, name) for name in ("code", "name", "options"))

    def name_of(self, kernel: Any) -> str:
        return function_name(source_name(kernel))

    def kernel_from(self, value: Any, name: str) -> Any:
        """CUDA source will do too, in a string or as the path of a whole file."""
        if isinstance(value, Path) and value.suffix == SUFFIX:
            return kernel_in_file(value, name)
        if not isinstance(value, str):
            return super().kernel_from(value, name)
        found = re.findall(r"__global__[^;{]*?(\w+)\s*\([^{;()]*\)\s*\{", value)
        if len(found) != 1 and name not in found:
            raise InputError(f"The string {name} must hold one __global__ function, and holds {len(found)}.")
        return CudaKernel(value, name if name in found else found[0])

    def builtin(self, app: Builtin, shape: Shape, dtype: str) -> Any:
        return app.program(shape, dtype)

    def bind(self, call: Call) -> Binding:
        launch, args = launch_and_arguments(source_name(call.kernel), call)
        regroups = sees_only_global_indices(program_of(call.kernel, launch))
        program = program_of(call.kernel, replace(launch, regroups=regroups))
        given = by_name(launch.name, program.parameters(launch.name), args)
        values = self.checked(structs.taken_apart(given, members := structs.members_in(given)))
        return Binding(
            self.name_of(call.kernel), structs.with_members(program, members), tuple(given), values
        )

    def describe(self, array: Any) -> Buffer | None:
        if (buffer := super().describe(array)) and not buffer.dense:
            raise InputError("A CUDA kernel cannot take a view with gaps. Pass cupy.ascontiguousarray(view).")
        return buffer

    def subscripts(self, step: Step, place: str) -> Subscripts:
        return read_subscripts(step.kernel, place)

    def code_of(self, step: Step, values: dict[str, Any]) -> Code:
        return Compiler(step.kernel, values)

    def handovers(self, host: Host, plan: Plan) -> Iterable[Handover]:
        from layoutevo.backends.gpu.cuda_c.edit.handover import handovers  # its parser comes with the extras

        return handovers(host, plan)

    def digests(self, step: Step) -> tuple[str, str]:
        program = step.kernel
        code = digest([program.code.split(), [(one.grid, one.block) for one in program.launches]])
        instances = [name for name in program.kernel_names if "<" in name]
        is_usual = program.build == Build() and not instances
        return code, "" if is_usual else digest([program.build, *instances])

    def pack(
        self,
        kernel: Any,
        signature: Signature,
        layouts: Layouts,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> tuple[Any, ...]:
        given = by_parameter(signature, args, kwargs, {})
        given = by_name(signature.name, [*given], [*given.values()])
        given = structs.taken_apart(given, members := structs.members_in(given, signature.arrays))
        views = [
            name
            for name, one in given.items()
            if name in layouts and _is_view(one, None if signature.axes else layouts[name])
        ]
        if views and kernel is not None:  # an accessor's indices stay within its array
            program, values = structs.with_members(program_of(kernel), members), given
            views = [name for name in views if name not in Compiler(program, values).uses.objects]
        for name in filter(layouts.get, views):
            warnings.warn(
                f"{name} is not packed: it is a view into larger memory, and a pointer may reach past it. "
                f"If the kernel stays inside, pack {name}.copy().",
                stacklevel=3,
            )
        wanted = {name: layout for name, layout in layouts.items() if name not in views and name in given}
        return tuple(structs.put_together(_PACKER.pack_in(wanted, given, signature.axes), members).values())

    def wrap(self, kernel: Any, signature: Signature, layouts: Layouts) -> Callable[..., Any]:
        tuned = Tuned.of(signature, layouts, self.rewrites)
        members = by_memory(signature.arrays)[0].keys() - signature.parameters
        return StructWrapper(kernel, tuned, members) if members else CudaWrapper(kernel, tuned)

    def call_text(self, function: str, arguments: Sequence[str]) -> str:
        return f"{function}(grid, block, ({', '.join(arguments)}{',' * (len(arguments) == 1)}))"


def _is_view(value: Any, layout: Layout | None) -> bool:
    """One of another rank does not count, so that packing reports it."""
    if not (_PACKER.is_plain(value) and is_on_device(value)) or (layout and len(layout.shape) != value.ndim):
        return False
    return not is_whole_allocation(as_cupy(value))


BACKEND = CudaBackend()
