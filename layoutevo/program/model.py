"""An application as the rest of the package sees it."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

import numpy as np

from layoutevo.errors import InputError, brief
from layoutevo.layout import Layout, Plan, Shape, parse_shape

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
class ArrayInfo:
    """An array as it was given. `order` lists its axes, slowest first; `start` is its place in a page."""

    shape: Shape
    dtype: str
    order: tuple[int, ...]
    dense: bool = True
    start: int = 16

    def __post_init__(self) -> None:
        Layout.ordered(parse_shape(self.shape), self.order)
        if self.dtype not in np.sctypeDict:
            raise InputError(f"{brief(self.dtype)} is not the name of a dtype")

    @property
    def itemsize(self) -> int:
        return np.dtype(self.dtype).itemsize

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.itemsize

    @cached_property
    def layout(self) -> Layout:
        """Its layout; for a view with gaps, the dense one with the same axis order."""
        return Layout.ordered(self.shape, self.order)


def parse_plan(texts: Mapping[str, str], arrays: Mapping[str, ArrayInfo]) -> Plan:
    return {name: Layout.parse(text, arrays[name].shape) for name, text in texts.items()}


@dataclass(frozen=True)
class Origin:
    """How to load an application again: built-in names or `FILE.py:KERNEL`, and their options."""

    apps: tuple[str, ...]
    inputs: tuple[str, ...] = ()
    weights: tuple[float, ...] = ()
    shape: Shape | None = None
    dtype: str | None = None


@dataclass(frozen=True)
class Step:
    """A call whose arguments have names.

    `arrays` maps parameters to the application's array names. `values()` gives the arguments by
    parameter, and builds them on first use. `outline()` gives them too, but may stand a
    zero-stride array in for each array.
    """

    name: str
    kernel: Any
    arrays: dict[str, str]
    values: Callable[[], dict[str, Any]]
    outline: Callable[[], dict[str, Any]]
    weight: float = 1.0
    value_independent: bool = False

    @property
    def parameters(self) -> tuple[str, ...]:
        """All of the kernel's, those left at their defaults too."""
        jitted = hasattr(self.kernel, "py_func")
        return tuple(inspect.signature(self.kernel.py_func).parameters if jitted else self.outline())

    def layouts(self, plan: Plan) -> Plan:
        """The part of a plan that this call uses, by parameter."""
        return {parameter: plan[name] for parameter, name in self.arrays.items() if name in plan}


@dataclass(frozen=True)
class Application:
    """`fixed` gives the reason for each array that must stay as it is."""

    steps: tuple[Step, ...]
    arrays: dict[str, ArrayInfo]
    device: Device
    fixed: dict[str, str] = field(default_factory=dict)
    origin: Origin | None = None

    @property
    def name(self) -> str:
        return "+".join(step.name for step in self.steps)

    def changes(self, plan: Plan) -> Plan:
        """A plan in its simplest words, without the arrays that it leaves as they are."""
        return {
            name: layout.simplified()
            for name, layout in plan.items()
            if not self.arrays[name].dense or layout.runs != self.arrays[name].layout.runs
        }
