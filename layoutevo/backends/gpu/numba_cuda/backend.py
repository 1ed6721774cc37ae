"""The back end for numba.cuda kernels. It imports numba.cuda only once it is given one."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

from layoutevo.backends.arguments import by_parameter
from layoutevo.backends.gpu.backend import GpuBackend, launch_and_arguments
from layoutevo.backends.gpu.code import Code
from layoutevo.backends.gpu.flat import Subscripts
from layoutevo.backends.gpu.handover import Host
from layoutevo.backends.gpu.numba_cuda.argument_types import by_place, numba_cuda, put_together
from layoutevo.backends.gpu.numba_cuda.assembly import parameters_of
from layoutevo.backends.gpu.numba_cuda.code import NumbaCudaCode, NumbaLaunch
from layoutevo.backends.gpu.numba_cuda.handover import handovers
from layoutevo.backends.gpu.numba_cuda.reading import read_subscripts, sees_only_global_indices
from layoutevo.backends.gpu.numba_cuda.wrapping import NumbaWrapper, forall_grid_and_block
from layoutevo.backends.gpu.packing import PACKER
from layoutevo.backends.gpu.wrapping import Tuned
from layoutevo.backends.interface import Binding, Handover, Layouts
from layoutevo.digests import digest
from layoutevo.errors import InputError
from layoutevo.layout import Plan, Shape
from layoutevo.program import Builtin, Call, Launch, Signature, Step
from layoutevo.program.fingerprint import fingerprint

_KERNELS = ("CUDADispatcher", "_LaunchConfiguration", "ForAll", "FakeCUDAKernel")
_SUCCESSOR = "numba_cuda_mlir"
_BUILD_OPTIONS = ("fastmath", "max_registers", "launch_bounds")


class NumbaCudaBackend(GpuBackend):
    name, kind, export = "numba_cuda", "numba.cuda", ("python", "layouts.py")
    digest_since = 3

    def accepts(self, kernel: Any) -> bool:
        """A kernel, with its grid and block or without."""
        kind = type(kernel)
        return kind.__module__.startswith(_SUCCESSOR) or (
            kind.__module__.startswith(("numba.cuda", "numba_cuda")) and kind.__name__ in _KERNELS
        )

    def name_of(self, kernel: Any) -> str:
        return _dispatcher_of(kernel).__name__

    def builtin(self, app: Builtin, shape: Shape, dtype: str) -> Any:
        raise InputError("On a GPU, the built-in applications are written in CUDA C.")

    def bind(self, call: Call) -> Binding:
        dispatcher = _dispatcher_of(call.kernel)
        name, parameters = dispatcher.__name__, parameters_of(dispatcher)
        if call.kernel is dispatcher:
            if len(call.args) > 2 and not isinstance(call.args[2], tuple | list) and not call.kwargs:
                raise InputError(
                    f"{name} needs its grid and block. Write {name}[grid, block], "
                    "or give the arguments as (grid, block, args)."
                )
            launch, args = launch_and_arguments(name, call)
        elif call.kwargs:
            raise InputError(f"{name}[grid, block] takes its arguments in order, and has its shared memory.")
        else:
            launch, args = Launch.of(name, *_settings_of(call.kernel)), call.args
        if len(args) != len(parameters):
            raise InputError(
                f"The kernel {name}({', '.join(parameters)}) takes {len(parameters)} arguments, "
                f"not {len(args)}. Pass one for each."
            )
        launch = replace(launch, regroups=sees_only_global_indices(dispatcher))
        values = self.checked(by_place(parameters, args))
        outline = put_together(parameters, args, {})
        return Binding(name, NumbaLaunch(dispatcher, launch, outline), parameters, values)

    def code_of(self, step: Step, values: dict[str, Any]) -> Code:
        return NumbaCudaCode(step.kernel, values, step.axes.extents if step.axes else ())

    def subscripts(self, step: Step, place: str) -> Subscripts:
        return read_subscripts(step.kernel.dispatcher, place)

    def handovers(self, host: Host, plan: Plan) -> Iterable[Handover]:
        return handovers(host, plan)

    def digests(self, step: Step) -> tuple[str, str]:
        dispatcher, launch = step.kernel.dispatcher, step.kernel.launch
        options = [dispatcher.targetoptions.get(name) for name in _BUILD_OPTIONS]
        return digest([launch.grid, launch.block, fingerprint(dispatcher)]), digest(options) if any(
            options
        ) else ""

    def pack(
        self,
        kernel: Any,
        signature: Signature,
        layouts: Layouts,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> tuple[Any, ...]:
        return tuple(
            PACKER.pack_in(layouts, by_parameter(signature, args, kwargs, {}), signature.axes).values()
        )

    def wrap(self, kernel: Any, signature: Signature, layouts: Layouts) -> Callable[..., Any]:
        wrapped = NumbaWrapper(_dispatcher_of(kernel), Tuned.of(signature, layouts, self.rewrites))
        return wrapped if kernel is wrapped.kernel else wrapped.configured_like(kernel)

    def call_text(self, function: str, arguments: Sequence[str]) -> str:
        return f"{function}[grid, block]({', '.join(arguments)})"

    def array_text(self, argument: str) -> str:
        return f"cp.asarray({argument})"

    def libraries(self) -> list[str]:
        return [*super().libraries(), "numba-cuda"]


def _dispatcher_of(kernel: Any) -> Any:
    if type(kernel).__module__.startswith(_SUCCESSOR):
        raise InputError(
            "numba-cuda-mlir is not supported. Install numba-cuda, and write `from numba import cuda`: "
            "the kernel itself can stay as it is."
        )
    if type(kernel).__name__ == "FakeCUDAKernel":
        raise InputError("numba's CUDA simulator cannot be timed. Unset NUMBA_ENABLE_CUDASIM, and use a GPU.")
    numba_cuda()
    dispatcher = getattr(kernel, "dispatcher", kernel)
    if dispatcher.targetoptions.get("device"):
        raise InputError(f"{dispatcher.__name__} is a device function. Pass the kernel that calls it.")
    return dispatcher


def _settings_of(kernel: Any) -> tuple[Any, Any, int]:
    """The grid, the block and the shared memory of `kernel[...]` or of `kernel.forall(...)`."""
    if hasattr(kernel, "griddim"):
        return kernel.griddim, kernel.blockdim, kernel.sharedmem
    return *forall_grid_and_block(kernel.ntasks, kernel.thread_per_block), kernel.sharedmem


BACKEND = NumbaCudaBackend()
