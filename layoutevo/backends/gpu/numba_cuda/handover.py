"""A plan as an edit of numba.cuda kernels, and trials that run that edit's own text."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from layoutevo.backends.gpu.code import is_array
from layoutevo.backends.gpu.handover import EditedTrial, Helpers, Host, Packed, TunedBlock
from layoutevo.backends.gpu.numba_cuda.argument_types import as_numba
from layoutevo.backends.gpu.numba_cuda.assembly import parameters_of
from layoutevo.backends.gpu.numba_cuda.launching import SwappedKernel, add_launch
from layoutevo.backends.gpu.numba_cuda.statements import GpuStatements
from layoutevo.backends.gpu.packing import flattened
from layoutevo.backends.interface import Handover, Trial
from layoutevo.backends.outputs import leaves
from layoutevo.errors import KernelError
from layoutevo.handover.edit import Edit, NoEdit
from layoutevo.handover.forms import Form, KernelPatch, distinct, forms_for
from layoutevo.handover.kernels import KernelCall
from layoutevo.handover.loading import loaded
from layoutevo.layout import Plan
from layoutevo.packed.gpu.plain import as_cupy
from layoutevo.program import Buffer, Launch, Step


def handovers(host: Host, plan: Plan) -> Iterator[Handover]:
    _refuse_unaligned(plan, host.program.buffers)
    for step in host.program.steps:
        if flat := [at for at in step.layouts(plan) if step.axes and at in step.axes.extents]:
            raise NoEdit(
                f"{flat[0]} is flat. For a patch, give it its axes in the kernel", host.code(step).line
            )
        if step.layouts(plan) and host.variant(step).swaps:
            raise NoEdit(
                "a patch can have new layouts or swapped threads, but not both", host.code(step).line
            )
    forms = (replace(form, walker=GpuStatements) for form in forms_for(plan, on_gpu=True))
    return distinct(partial(_NumbaCudaHandover, host, plan), forms)


class _NumbaCudaHandover(Handover):
    def __init__(self, host: Host, plan: Plan, form: Form) -> None:
        self._host, self._plan, self._block, steps = host, plan, host.block, host.program.steps
        values = [_by_parameter(step, step.outline()) for step in steps]
        calls = [
            KernelCall(step.kernel.dispatcher, step.arrays, [name for name in own if is_array(own[name])])
            for step, own in zip(steps, values)
        ]
        self._patch = KernelPatch(form, calls, values, plan, host.program.buffers)
        editor, lines = self._patch.editor, []
        self.only_strides = (
            bool(plan)
            and not any(map(any, map(host.variant, steps)))
            and not any(one.is_edited or one.groups or one.buffer.shared for one in editor.arrays.values())
        )
        self.launches: dict[str, tuple[SwappedKernel | None, TunedBlock | None]] = {}
        helpers = {entry.function.source: Helpers(entry.function.source.words) for entry in editor.entries}
        for step, entry, usage in zip(steps, editor.entries, self._patch.usages):
            function = entry.function
            if step.kernel_name not in self.launches:
                own = [one.kernel.launch for one in steps if one.kernel_name == step.kernel_name]
                self.launches[step.kernel_name] = add_launch(
                    function, own, host.block, host.variant(step), helpers[function.source]
                )
            swapped, block = self.launches[step.kernel_name]
            launch = block.launch("grid", "block") if block else "grid, block"
            if swapped:
                callee = f"{swapped.launcher}({'*' * bool(block and block.regrouping)}{launch})"
            else:
                callee = f"{usage.callee}[{launch}]"
            lines += [*usage.packing, f"{callee}({usage.arguments})", *usage.unpacking]
        self.edit, self.usage = Edit(self._patch.editor.sources.edited()), tuple(dict.fromkeys(lines))

    @cached_property
    def _scopes(self) -> dict[Any, dict[str, Any]]:
        return loaded(self._patch.editor)

    def trial(self, step: Step) -> Trial:
        if swapped := self.launches[step.kernel_name][0]:
            return self._swapped_trial(step, swapped)
        if not step.layouts(self._plan):
            return self._host.with_block_alone(step)
        n = [one.name for one in self._host.program.steps].index(step.name)
        function, usage = self._patch.editor.entries[n].function, self._patch.usages[n]
        arguments = self._host.arguments(step, {})
        try:
            scope = self._scopes[function.source]
            variables = scope | _by_parameter(
                step, {place: as_numba(one) for place, one in arguments.items()}
            )
            exec("\n".join(usage.packing), variables)
            args = eval(f"({usage.arguments},)", variables)

            def bind(launch: Launch, values: Mapping[str, Any]) -> Callable[[], None]:
                return lambda: scope[usage.name][launch.grid, launch.block, 0, launch.shared_mem](*args)

            for place, name in usage.packed.items():
                storages = [*map(as_cupy, leaves({name: variables[name]}).values())]
                unpack = partial(_unpack, usage.unpacking, name, variables)
                arguments[str(place)] = Packed(variables[name], storages, arguments[str(place)], unpack)
            return EditedTrial(bind, self._host.code(step), arguments, self._block, self._host.limit)
        except (KernelError, MemoryError):
            raise
        except Exception as error:
            reason = f"the edited {function.name} does not compile for these arguments"
            raise function.obstacle(function.node, reason) from error

    def _swapped_trial(self, step: Step, swapped: SwappedKernel) -> Trial:
        arguments, code = self._host.arguments(step, {}), self._host.code(step)
        flat = {place: flattened(arguments[place]) for place in (step.axes.extents if step.axes else ())}
        args = step.kernel.arguments({place: as_numba(one) for place, one in (arguments | flat).items()})

        def bind(launch: Launch, values: Mapping[str, Any]) -> Callable[[], None]:
            return lambda: swapped.loaded(launch.grid, launch.block, 0, launch.shared_mem)(*args)

        return EditedTrial(bind, code, arguments, self._block, self._host.limit)


def _refuse_unaligned(plan: Plan, buffers: Mapping[str, Buffer]) -> None:
    """CuPy cannot copy such a field."""
    for name in plan:
        for field in buffers[name].fields:
            if math.gcd(field.offset, buffers[name].itemsize) % field.member.dtype.itemsize:
                raise NoEdit(
                    f"the field {field.name} of {name} is not aligned; make its dtype with align=True"
                )


def _by_parameter(step: Step, by_place: Mapping[str, Any]) -> dict[str, Any]:
    return dict(zip(parameters_of(step.kernel.dispatcher), step.kernel.arguments(by_place)))


def _unpack(lines: tuple[str, ...], packed: str, variables: dict[str, Any], plain: Any) -> None:
    exec("\n".join(line for line in lines if packed in line), variables)
