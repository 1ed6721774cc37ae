"""Timing a plan: what is the same on the CPU and on a GPU."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import numpy as np

from layoutevo.layout import Plan
from layoutevo.program import Application, Step
from layoutevo.timing.check import BIT_FOR_BIT, Check, Outputs, WrongOutput, flatten, identical

RETURNED = "the return value"
_ENOUGH_SECONDS, _MOST_CALLS = 0.03, 100


class Unusable(Exception):
    """A plan cannot be timed, or must not be recommended. The message says why."""


def plan_key(plan: Plan) -> Hashable:
    return tuple(sorted((name, layout.runs) for name, layout in plan.items()))


class Bench(ABC):
    """Each timing starts from newly allocated copies of the inputs.

    That restores what the kernel overwrote, and lets the luck of physical placement show as noise.
    """

    def __init__(self, application: Application) -> None:
        self.application = application
        self.compiling = 0.0  # seconds so far; a plan pays them once, so they predict nothing
        self._checks: dict[str, Check] = {}
        self._written: dict[str, set[str]] = {}
        self._verified: set[Hashable] = set()

    @abstractmethod
    def inputs(self, step: Step) -> dict[str, Any]:
        """The untouched arguments, where the kernel runs."""

    @abstractmethod
    def arguments(self, step: Step, plan: Plan) -> dict[str, Any]:
        """Fresh copies of the arguments, laid out by a plan."""

    @abstractmethod
    def run(
        self, step: Step, arguments: dict[str, Any], timer: Callable[[Callable[[], tuple[float, Any]]], Any]
    ) -> Any:
        """Compile, then give `timer` a function that makes one call and returns (seconds, value)."""

    @abstractmethod
    def reordering(self, step: Step) -> str:
        """What permits the kernel's rounding to vary, or nothing."""

    @abstractmethod
    def free_bytes(self) -> int: ...

    def wait(self) -> None:  # noqa: B027
        """Wait for work that the device has queued."""

    def sample(self, plan: Plan) -> tuple[float, ...]:
        """The seconds that each call takes. A plan's first sample also checks its output."""
        arrays = self.application.arrays
        needed = sum((layout.overhead + 1) * arrays[name].nbytes for name, layout in plan.items())
        if needed > self.free_bytes():
            raise Unusable("not timed: it needs more memory than is free")
        times = tuple(self._sample(step, plan) for step in self.application.steps)
        self._verified.add(plan_key(plan))
        return times

    @property
    def check(self) -> str:
        """The weakest comparison that any output needed."""
        return next(
            (c.description for c in self._checks.values() if c.description != BIT_FOR_BIT), BIT_FOR_BIT
        )

    def packing_seconds(self, plan: Plan) -> tuple[float, float]:
        """The time to pack the plan's arrays, and to unpack those that a kernel writes."""
        totals = np.zeros(2)
        for name, layout in plan.items():
            uses = [(step, p) for step in self.application.steps for p, n in step.arrays.items() if n == name]
            written = any(parameter in self._written[step.name] for step, parameter in uses)
            source, times = self.inputs(uses[0][0])[uses[0][1]], []
            for _ in range(2):
                packing, packed = self._clocked(partial(layout.pack, source))
                unpack = getattr(packed, "unpack", None) or packed.copy
                times.append((packing, self._clocked(unpack)[0] if written else 0))
            totals += np.min(times, axis=0)
        return float(totals[0]), float(totals[1])

    def _clocked(self, work: Callable[[], Any]) -> tuple[float, Any]:
        self.wait()
        start = time.perf_counter()
        value = work()
        self.wait()
        return time.perf_counter() - start, value

    def _once(self, step: Step, plan: Plan) -> tuple[float, Outputs]:
        arguments = self.arguments(step, plan)
        seconds, returned = self.run(step, arguments, lambda call: call())
        return seconds, flatten(arguments | {RETURNED: returned})

    def _sample(self, step: Step, plan: Plan) -> float:
        if plan_key(plan) not in self._verified:
            seconds, outputs = self._once(step, plan)
            self._verify(step, plan, outputs)
            del outputs
            if seconds > _ENOUGH_SECONDS:
                return seconds
        arguments = self.arguments(step, plan)
        return self.run(
            step, arguments, partial(self._repeat, [arguments[name] for name in self._written[step.name]])
        )

    def _verify(self, step: Step, plan: Plan, outputs: Outputs) -> None:
        if step.name in self._checks:
            try:
                self._checks[step.name].verify(outputs)
            except WrongOutput as error:
                raise Unusable(f"rejected: {error}") from None
            return
        assert not plan, "the arrays as given are timed first"
        before = flatten(self.inputs(step))
        same = {
            name: value
            for name, value in before.items()
            if name in outputs and identical(value, outputs[name])
        }
        self._written[step.name] = {name.partition("[")[0] for name in outputs.keys() - same.keys()} - {
            RETURNED
        }
        self._checks[step.name] = Check(
            outputs | same, self.reordering(step), lambda: self._once(step, {})[1]
        )

    def _repeat(self, written: list[Any], call: Callable[[], tuple[float, Any]]) -> float:
        """Time one call or, if that is brief, the median of several more from restored inputs."""
        storages = [getattr(value, "storage", value) for value in written]
        if not all(getattr(s, "ndim", 0) and getattr(s.flags, "writeable", True) for s in storages):
            return call()[0]
        saved = [storage.copy(order="K") for storage in storages]
        start, times = time.perf_counter(), [call()[0]]
        while times[0] < _ENOUGH_SECONDS and len(times) < _MOST_CALLS:
            if len(times) > 1 and time.perf_counter() - start > _ENOUGH_SECONDS:
                break
            for storage, values in zip(storages, saved):
                storage[...] = values
            times.append(call()[0])
        return max(float(np.median(times[1:] or times)), 1e-9)
