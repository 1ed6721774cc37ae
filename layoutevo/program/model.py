"""A program as the rest of the package sees it: calls over named buffers."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

from layoutevo.layout import Plan, Shape
from layoutevo.program.axes import Axes
from layoutevo.program.buffer import Buffer
from layoutevo.program.places import Place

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
    more_shapes: tuple[Shape, ...] = ()
    shared_mem: int | None = None

    def at(self, shapes: Sequence[Shape]) -> "Origin":
        """With a built-in's sizes replaced, if any are given."""
        return replace(self, shape=shapes[0], more_shapes=tuple(shapes[1:])) if shapes else self


@dataclass(frozen=True)
class Signature:
    """What a result keeps of a call: its parameters in order, and the buffer at each place."""

    name: str
    parameters: tuple[str, ...]
    arrays: dict[str, str]
    weight: float = 1.0
    axes: Axes | None = None

    @property
    def kernel_name(self) -> str:
        """A kernel's second call is named `kernel#2`."""
        return self.name.partition("#")[0]


@dataclass(frozen=True)
class Step:
    """A call whose arrays have names.

    `arrays` maps places to the names of buffers, and `buffers` has those at the extents of this call.

    `values()` gives the arguments by parameter, and builds them on first use. `outline()` gives them
    too, but may stand a zero-stride array in for each array.

    With `axes`, the user's kernel is the `flat_kernel`. `kernel` is then its shaped copy, and the arguments
    and the buffers have those axes.
    """

    name: str
    kernel: Any
    parameters: tuple[str, ...]
    values: Callable[[], dict[str, Any]]
    outline: Callable[[], dict[str, Any]]
    weight: float = 1.0
    value_independent: bool = False
    arrays: dict[str, str] = field(default_factory=dict)
    buffers: dict[str, Buffer] = field(default_factory=dict)
    axes: Axes | None = None
    flat_kernel: Any = None

    @property
    def kernel_name(self) -> str:
        return self.signature.kernel_name

    @property
    def signature(self) -> Signature:
        return Signature(self.name, self.parameters, self.arrays, self.weight, self.axes)

    def layouts(self, plan: Plan) -> Plan:
        """The part of a plan that this call uses, by place and at this call's extents."""
        plan = carried(plan, self.buffers)
        return {place: plan[name] for place, name in self.arrays.items() if name in plan}


def axes_by_buffer(calls: Sequence[Signature]) -> dict[str, tuple[str, ...]]:
    """As a user would state them."""
    return {
        call.arrays[place]: ("-1", *extents)
        for call in reversed(calls)
        for place, extents in (call.axes.extents if call.axes else {}).items()
        if call.axes and place not in call.axes.raveled and place in call.arrays
    }


def carried(plan: Plan, buffers: Mapping[str, Buffer]) -> Plan:
    """A plan with the layouts of these buffers bound to their shapes."""
    return plan | {name: plan[name].carried(buffers[name].shape) for name in plan if name in buffers}


def with_ties(plan: Plan, ties: Iterable[Sequence[str]], buffers: Mapping[str, Buffer]) -> Plan:
    """Give all the buffers of a tie the scheme of the first of them that the plan names."""
    plan = dict(plan)
    for tie in ties:
        if layout := next((plan[name] for name in tie if name in plan), None):
            plan |= {name: layout.carried(buffers[name].shape) for name in tie}
    return plan


def largest(steps: Iterable[Step]) -> dict[str, Buffer]:
    """Each buffer at the largest of its sizes."""
    found: dict[str, Buffer] = {}
    for step in steps:
        for name, buffer in step.buffers.items():
            found[name] = max(found.get(name, buffer), buffer, key=lambda one: one.nbytes)
    return found


@dataclass(frozen=True)
class Program:
    """`backend` names the kind of its kernels.

    `aliases` lists what shares memory with each buffer that has some. The buffers of each of `ties` must
    have one scheme, and the largest comes first. Arrays that will be packed one by one may not merge.
    If it `may_round`, a layout may change the order of its sums.
    """

    steps: tuple[Step, ...]
    backend: str
    device: Device
    aliases: dict[str, tuple[str, ...]] = field(default_factory=dict)
    ties: tuple[tuple[str, ...], ...] = ()
    origin: Origin | None = None
    may_merge: bool = True
    may_round: bool = False

    @property
    def name(self) -> str:
        return "+".join(self.steps[n].name for n in self.sizes[0])

    @cached_property
    def buffers(self) -> dict[str, Buffer]:
        """Each at the largest of its sizes. A plan's layouts are for these shapes."""
        return largest(self.steps)

    @property
    def nbytes(self) -> int:
        """Of all buffers, at each of their sizes."""
        sized = {(name, b.shape): b.nbytes for step in self.steps for name, b in step.buffers.items()}
        return sum(sized.values())

    @cached_property
    def sizes(self) -> list[list[int]]:
        """The positions of the calls at each size. A kernel's nth set of extents belongs to size n."""
        extents: dict[str, list[Any]] = defaultdict(list)
        positions: dict[int, list[int]] = defaultdict(list)
        for n, step in enumerate(self.steps):
            seen, shapes = extents[step.kernel_name], sorted(b.shape for b in step.buffers.values())
            seen += [shapes] * (shapes not in seen)
            positions[seen.index(shapes)].append(n)
        return [*positions.values()]

    def largest_shape(self, positions: Iterable[int]) -> Shape:
        """What names a size: the shape of the largest buffer of its calls."""
        buffers = [buffer for n in positions for buffer in self.steps[n].buffers.values()]
        return max(buffers, key=lambda buffer: buffer.nbytes).shape

    def changes(self, plan: Plan) -> Plan:
        """A plan in its simplest words, without the buffers that it leaves as they are at every size."""
        changed = {
            name: layout.simplified().as_strides()
            for name, layout in plan.items()
            if any(
                not buffer.dense or layout.carried(buffer.shape).key != buffer.layout.key
                for step in self.steps
                if (buffer := step.buffers.get(name))
            )
        }
        return with_ties(changed, self.ties, self.buffers)

    def with_ties(self, groups: Iterable[Collection[str]]) -> "Program":
        """Groups that have a buffer in common become one tie."""
        merged = {name: {name} for name in self.buffers}
        for group in (*self.ties, *groups):
            union = set[str]().union(*(merged[name] for name in group))
            merged |= dict.fromkeys(union, union)
        by_size = sorted(self.buffers, key=lambda name: -self.buffers[name].nbytes)
        ties = dict.fromkeys(tuple(name for name in by_size if name in group) for group in merged.values())
        return replace(self, ties=tuple(tie for tie in ties if len(tie) > 1))

    def with_allocations(self, step_name: str, allocated: Mapping[str, Buffer]) -> "Program":
        """Add the buffers that one call allocates, given by place.

        Each is named after its variable, where that name is free.
        A site that several calls reach is one buffer.
        """
        step = next(step for step in self.steps if step.name == step_name)
        arrays, buffers = dict(step.arrays), dict(step.buffers)
        for place, buffer in allocated.items():
            earlier = [other.arrays[place] for other in self.steps if place in other.arrays]
            shared = [name for name in earlier if self.buffers[name].differs_only_in_size(buffer)]
            wanted = (Place.of(place).variable, place, f"{step.name}.{place}")
            arrays[place] = [*shared, *(name for name in wanted if name not in self.buffers | buffers)][0]
            buffers[arrays[place]] = buffer
        changed = replace(step, arrays=arrays, buffers=buffers)
        return replace(self, steps=tuple(changed if one is step else one for one in self.steps))
