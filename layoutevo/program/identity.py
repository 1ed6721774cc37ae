"""Which arrays of a program's calls are one buffer, and which buffers share memory."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from layoutevo.layout.strides import reach_of
from layoutevo.program.buffer import Buffer
from layoutevo.program.model import Step
from layoutevo.program.spans import Span, overlapping, spans_of


class View(NamedTuple):
    """The elements that an array stands for. Host and device memory have one address space."""

    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: Any
    spans: tuple[Span, ...] = ()

    @classmethod
    def of(cls, array: Any) -> "View":
        interface = getattr(array, "__array_interface__", None) or array.__cuda_array_interface__
        view = cls(interface["data"][0], array.shape, array.strides, array.dtype)
        if isinstance(array, np.ndarray):
            return view._replace(spans=tuple(spans_of(array)))
        return view._replace(spans=(Span(*view.bounds),)) if all(view.shape) else view

    @property
    def bounds(self) -> tuple[int, int]:
        """The address of its first byte, and that after its last."""
        before, after = reach_of(self.shape, self.strides)
        return self.address - before, self.address + after + self.dtype.itemsize


@dataclass(frozen=True)
class Use:
    """The arrays at one place of one call. `buffer` is None where they cannot have a layout."""

    step: int
    place: str
    views: tuple[View, ...]
    buffer: Buffer | None


@dataclass
class _Naming:
    """The buffers so far. `calls` has the calls that use each, and `places` where, by kernel."""

    by_name: bool
    buffers: dict[str, Buffer] = field(default_factory=dict)
    calls: dict[str, set[int]] = field(default_factory=lambda: defaultdict(set))
    places: dict[str, list[tuple[Any, str]]] = field(default_factory=lambda: defaultdict(list))

    def name(self, group: Sequence[Use], steps: Sequence[Step]) -> str:
        first, calls = group[0], {use.step for use in group}
        step, buffer = steps[first.step], first.buffer
        assert buffer is not None
        like = [
            name
            for name, other in self.buffers.items()
            if other.differs_only_in_size(buffer)
            and not self.calls[name] & calls
            and (
                (step.kernel_name, first.place) in self.places[name]
                or (self.by_name and name == first.place and other.shape == buffer.shape)
            )
        ]
        name = (
            like[0] if like else f"{step.name}.{first.place}" if first.place in self.buffers else first.place
        )
        self.buffers.setdefault(name, buffer)
        self.calls[name] |= calls
        self.places[name] += [(steps[use.step].kernel_name, use.place) for use in group]
        return name


def identify(
    steps: Sequence[Step], uses: Sequence[Use], by_name: bool = True
) -> tuple[tuple[Step, ...], dict[str, tuple[str, ...]]]:
    """The steps with their arrays named, and the aliases of each buffer that has some.

    The same memory is one buffer, whatever the calls name it. Separate arrays share one too if no
    call has both and they stand in for each other: like arrays under one name, or the arrays at one
    place of one kernel, at any size. A name counts only `by_name`, where nothing better is known.
    """
    groups: dict[Hashable, list[Use]] = defaultdict(list)
    for use in uses:
        if use.buffer:
            twice = any(other.step == use.step for other in groups[use.views])
            groups[use if twice else use.views].append(use)
    naming = _Naming(by_name)
    names = {use: name for group in groups.values() for name in [naming.name(group, steps)] for use in group}
    named = []
    for n, step in enumerate(steps):
        own = [(use.place, names[use], use.buffer) for use in uses if use.step == n and use.buffer]
        arrays, buffers = {place: name for place, name, _ in own}, {name: buffer for _, name, buffer in own}
        named.append(replace(step, arrays=arrays, buffers=buffers))
    return tuple(named), _aliases(uses, names)


def _aliases(uses: Sequence[Use], names: dict[Use, str]) -> dict[str, tuple[str, ...]]:
    spans = [(span, n) for n, use in enumerate(uses) for view in use.views for span in view.spans]
    labels = [names.get(use, use.place) for use in uses]
    found: dict[int, set[str]] = defaultdict(set)
    for m, n in overlapping(spans):
        passed_on = uses[m].step != uses[n].step and uses[m].views == uses[n].views
        if not passed_on:
            found[n].add(labels[m])
            found[m].add(labels[n])
    aliases: dict[str, set[str]] = defaultdict(set)
    for n, others in found.items():
        if uses[n].buffer:
            aliases[labels[n]] |= others
    return {name: tuple(sorted(others)) for name, others in aliases.items()}
