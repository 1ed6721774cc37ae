"""The well-known plans that every result is compared with, and what a plan takes in memory."""

from collections.abc import Mapping

from layoutevo.backends.interface import Backend
from layoutevo.candidate import AXIS_ORDER, Candidate
from layoutevo.layout import DEFAULT_OVERHEAD, Plan
from layoutevo.layout.grouping import grouped_overhead
from layoutevo.layout.shapes import is_flat
from layoutevo.program import Buffer, Program
from layoutevo.program.buffer import members_of
from layoutevo.search.space import Chromosome, Space

_SPARE_BYTES = 16 << 20  # what a baseline may take beyond the cap, within the memory that a run promises


def baselines_for(program: Program, backend: Backend, space: Space, order: Chromosome) -> list[Candidate]:
    """`order` is the best axis order in simulation."""
    tiled = [
        slot
        for slot in space.slots
        if not (slot.strided_only or slot.forms.fields or slot.cures or is_flat(slot.shape))
    ]
    shapes = {name: program.buffers[name].shape for slot in tiled for name in slot.names}
    baselines = space.baselines() | backend.baselines(shapes)
    plans = [(AXIS_ORDER, space.plan(order))]
    for label, plan in baselines.items():
        plans.append((label, plan if _fits_in_memory(plan, program.buffers, space) else space.nearest(plan)))
    return [Candidate(label, plan, eligible=space.allows(plan)) for label, plan in plans]


def overhead(plan: Plan, buffers: Mapping[str, Buffer], tuned: tuple[str, ...]) -> float:
    """The storage of the tuned arrays, as a multiple of their own size."""
    stored = sum(buffers[name].nbytes * _overhead_of(name, plan, buffers) for name in tuned)
    return stored / sum(buffers[name].nbytes for name in tuned) if tuned else 1.0


def _overhead_of(name: str, plan: Plan, buffers: Mapping[str, Buffer]) -> float:
    buffer, layout = buffers[name], plan.get(name)
    if not layout or not layout.groups:
        return layout.overhead if layout else 1
    members = members_of(name, layout, buffers)
    return grouped_overhead(
        layout, members, buffer.itemsize if buffer.fields else sum(m.nbytes for m in members)
    )


def _fits_in_memory(plan: Plan, buffers: Mapping[str, Buffer], space: Space) -> bool:
    """Morton order takes eight times the memory at 257³, which no comparison is worth."""
    cap = max(space.max_overhead, DEFAULT_OVERHEAD)
    return (
        sum((layout.overhead - cap) * buffers[name].nbytes for name, layout in plan.items()) <= _SPARE_BYTES
    )
