"""The arrays that the kernels of one CUDA source take, each with its form after an edit."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from layoutevo.backends.gpu.cuda_c.edit.forms import Form
from layoutevo.backends.gpu.packing import by_memory
from layoutevo.handover.edit import NoEdit
from layoutevo.handover.storage import Storage
from layoutevo.layout import Plan
from layoutevo.program import Step


@dataclass(eq=False)
class Array:
    """`name` is the first of its `parameters`, which are by kernel. With `is_packed`, it has a new layout."""

    name: str
    dtype: np.dtype
    form: Form
    is_packed: bool
    parameters: dict[str, str] = field(default_factory=dict)


def arrays_of(steps: Sequence[Step], plan: Plan, as_tuned: bool) -> list[Array]:
    """A parameter that gets several buffers in turn is one array, so they must have one form."""
    by_buffer: dict[str, Array] = {}
    by_parameter: dict[tuple[str, str], Array] = {}
    for step in steps:
        layouts, _ = by_memory(step.layouts(plan))
        for kernel in step.kernel.kernel_names:
            for place in [name for name in step.kernel.parameters(kernel) if name in step.arrays]:
                new = Array(
                    place, step.outline()[place].dtype, _form(step, place, plan, as_tuned), place in layouts
                )
                array = by_parameter.get((kernel, place)) or by_buffer.setdefault(step.arrays[place], new)
                if (array.form, array.is_packed) != (new.form, new.is_packed):
                    raise NoEdit(f"{kernel} would have to take {place} in two layouts")
                by_parameter[kernel, place], array.parameters[kernel] = array, place
    return [*dict.fromkeys(by_parameter.values())]


def merged_places(step: Step, place: str, plan: Plan) -> list[str]:
    """The arguments of a call that share a storage with one of them, that one included."""
    layouts, own = by_memory(step.layouts(plan))[0], step.buffers[step.arrays[place]]
    if place not in layouts or own.fields or not layouts[place].groups:
        return [place]
    return [
        other
        for other in step.parameters
        if layouts.get(other) == layouts[place] and step.buffers[step.arrays[other]].dtype == own.dtype
        if step.buffers[step.arrays[other]].order == own.order
    ]


def _form(step: Step, place: str, plan: Plan, as_tuned: bool) -> Form:
    buffer, layout = step.buffers[step.arrays[place]], plan.get(step.arrays[place])
    if not layout:
        return Form(Storage(buffer.order, (0,) * len(buffer.order)), buffer.order)
    form = Form(Storage.of(layout), buffer.order)
    if as_tuned and form.storage.tile and not layout.twist:
        form = replace(form, scheme=replace(layout.simplified(), groups=()).geometry.scheme)
    if buffer.fields:
        return replace(form, records=step.outline()[place].dtype, groups=layout.groups)
    members = len(merged_places(step, place, plan))
    return replace(form, members=members, block=1 << layout.groups[0].block if members > 1 else 1)
