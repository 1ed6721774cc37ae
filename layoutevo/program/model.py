"""A program as the rest of the package sees it: calls over named buffers.

A *place* says where a call has an array. Its back end chooses the text: a parameter (`A`), a path
into one (`bodies.position`, `pair[0]`, `frames[*]`), or an allocation site (`helper:table`).
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from layoutevo.layout import Plan, Shape
from layoutevo.program.buffer import Buffer

Device = Literal["cpu", "gpu"]


@dataclass(frozen=True)
class Call:
    """One call of a kernel, for tuning several together. `weight` is how often the program makes it.

    Set `value_independent` if no index or branch depends on what the arrays hold. The kernel is then
    traced without its data, which is many times faster.
    """

    kernel: Any
    args: Sequence[Any] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    weight: float = 1.0
    value_independent: bool = False


@dataclass(frozen=True)
class Origin:
    """How to load a program again: built-in names or `FILE.py:KERNEL`, and their options."""

    apps: tuple[str, ...]
    inputs: tuple[str, ...] = ()
    weights: tuple[float, ...] = ()
    shape: Shape | None = None
    dtype: str | None = None


@dataclass(frozen=True)
class Signature:
    """What a result keeps of a call: its parameters in order, and the buffer at each place."""

    name: str
    parameters: tuple[str, ...]
    arrays: dict[str, str]
    weight: float = 1.0


@dataclass(frozen=True)
class Step:
    """A call whose arrays have names.

    `arrays` maps places to the names of buffers. `resized` has those buffers, by name, that have other
    extents in this call than in the first that uses them.

    `values()` gives the arguments by parameter, and builds them on first use. `outline()` gives them
    too, but may stand a zero-stride array in for each array.
    """

    name: str
    kernel: Any
    parameters: tuple[str, ...]
    values: Callable[[], dict[str, Any]]
    outline: Callable[[], dict[str, Any]]
    weight: float = 1.0
    value_independent: bool = False
    arrays: dict[str, str] = field(default_factory=dict)
    resized: dict[str, Buffer] = field(default_factory=dict)

    @property
    def signature(self) -> Signature:
        return Signature(self.name, self.parameters, self.arrays, self.weight)

    def layouts(self, plan: Plan) -> Plan:
        """The part of a plan that this call uses, by place and at this call's extents."""
        plan = carried(plan, self.resized)
        return {place: plan[name] for place, name in self.arrays.items() if name in plan}


def carried(plan: Plan, buffers: Mapping[str, Buffer]) -> Plan:
    """A plan with the layouts of these buffers bound to their shapes."""
    return plan | {name: plan[name].carried(buffers[name].shape) for name in plan if name in buffers}


@dataclass(frozen=True)
class Program:
    """`backend` names the kind of its kernels. `aliases` lists what shares memory with each buffer."""

    steps: tuple[Step, ...]
    buffers: dict[str, Buffer]
    backend: str
    device: Device
    aliases: dict[str, tuple[str, ...]] = field(default_factory=dict)
    origin: Origin | None = None

    @property
    def name(self) -> str:
        return "+".join(step.name for step in self.steps)

    @property
    def nbytes(self) -> int:
        """Of all buffers, at each of their sizes."""
        resized = {item for step in self.steps for item in step.resized.items()}
        return sum(buffer.nbytes for _, buffer in [*self.buffers.items(), *resized])

    def buffers_of(self, step: Step) -> dict[str, Buffer]:
        """The buffers that a call uses, by name and at its extents."""
        return {name: step.resized.get(name, self.buffers[name]) for name in step.arrays.values()}

    def changes(self, plan: Plan) -> Plan:
        """A plan in its simplest words, without the buffers that it leaves as they are."""
        return {
            name: layout.simplified()
            for name, layout in plan.items()
            if not self.buffers[name].dense or layout.runs != self.buffers[name].layout.runs
        }

    def with_allocations(self, step_name: str, allocated: Mapping[str, Buffer]) -> "Program":
        """Add the buffers that one call allocates, given by place.

        Each is named after its variable, which follows the place's last colon, where that name is free.
        A site that several calls reach is one buffer.
        """
        buffers = dict(self.buffers)
        step = next(step for step in self.steps if step.name == step_name)
        arrays, resized = dict(step.arrays), dict(step.resized)
        for place, buffer in allocated.items():
            earlier = [other.arrays[place] for other in self.steps if place in other.arrays]
            shared = [name for name in earlier if buffers[name].differs_only_in_size(buffer)]
            free = [n for n in (place.rpartition(":")[2], place, f"{step.name}.{place}") if n not in buffers]
            arrays[place] = name = [*shared, *free][0]
            if buffers.setdefault(name, buffer).shape != buffer.shape:
                resized[name] = buffer
        changed = replace(step, arrays=arrays, resized=resized)
        return replace(self, steps=tuple(changed if s is step else s for s in self.steps), buffers=buffers)
