"""A plan as an edit of numba kernels, and trials that run that edit's own text."""

import time
from collections.abc import Callable, Collection, Iterator
from functools import cached_property, partial
from typing import Any, TypeVar

import numpy as np

from layoutevo.backends.copies import copy_arguments
from layoutevo.backends.interface import RETURNED, Handover, Trial
from layoutevo.backends.numba_cpu.flat_calls import flattened
from layoutevo.backends.numba_cpu.running import reseed
from layoutevo.backends.outputs import Outputs, leaves
from layoutevo.errors import OutOfTime
from layoutevo.handover.drafts import drafted_files
from layoutevo.handover.edit import Edit, NoEdit
from layoutevo.handover.forms import Form, KernelPatch, Usage, distinct, forms_for
from layoutevo.handover.kernels import KernelCall
from layoutevo.handover.loading import loaded
from layoutevo.layout import Plan
from layoutevo.packed.clones import full_arguments
from layoutevo.program import Place, Program, Step
from layoutevo.program.axes import Axes
from layoutevo.program.callables import arguments_of, kernel_of
from layoutevo.rewriting.applying import Rewritten

T = TypeVar("T")
Supervisor = Callable[[Step, Callable[[], Any]], Any]
"""Runs some work, which calls a step's kernel, from where kernels have to run."""


def handovers_of(
    program: Program, plan: Plan, supervise: Supervisor, written: Rewritten
) -> Iterator[Handover]:
    """The program's kernels are those that were `written`."""
    forms = forms_for(plan, for_new_loops=written.has_new_loops)
    return distinct(lambda form: _NumbaHandover(program, plan, form, supervise, written), forms)


class _NumbaHandover(Handover):
    def __init__(
        self,
        program: Program,
        plan: Plan,
        form: Form,
        supervise: Supervisor,
        written: Rewritten,
        packs_itself: bool = False,
    ) -> None:
        self._again = partial(_NumbaHandover, program, plan, form, supervise, written)
        self._steps, self._supervise, self._packs_itself = (
            [one.name for one in program.steps],
            supervise,
            packs_itself,
        )
        values = [step.values() for step in program.steps]
        calls = [
            KernelCall(
                step.kernel,
                step.arrays,
                [name for name in given if isinstance(given[name], np.ndarray)],
                step.axes or Axes(),
                step.flat_kernel,
            )
            for step, given in zip(program.steps, values)
        ]
        self._patch = KernelPatch(form, calls, values, plan, program.buffers, packs_itself, written.sources())
        names = [step.kernel.py_func.__code__.co_filename for step in program.steps]
        self.edit = Edit(drafted_files(names, self._patch.edit.files))
        self.usage = tuple(dict.fromkeys(line for usage in self._patch.usages for line in usage.lines))
        self.usage = self.usage if plan else ()
        is_edited = any(one.is_edited or one.groups for one in self._patch.editor.arrays.values())
        self.only_strides = not (is_edited or written.files or any(step.axes for step in program.steps))
        if not all(path.is_file() for path in self.edit.files):
            if not self.only_strides or packs_itself:
                function = self._patch.editor.entries[0].function
                raise NoEdit(f"the source of {function.name} is in no file")
            self.edit, self.usage = Edit({}), ()

    def packing_each_call(self) -> Handover | None:
        if self._packs_itself or not any(entry.arrays for entry in self._patch.editor.entries):
            return None
        try:
            return self._again(packs_itself=True)
        except NoEdit:
            return None

    @cached_property
    def _scopes(self) -> dict[Any, dict[str, Any]]:
        return loaded(self._patch.editor)

    def trial(self, step: Step) -> Trial:
        n = self._steps.index(step.name)
        entry, usage = self._patch.editor.entries[n], self._patch.usages[n]
        try:
            scope = self._scopes[entry.function.source]
            plain, supervise = copy_arguments(step.values()), partial(self._supervise, step)
            return _EditedTrial(usage, scope, plain, supervise, step.axes or Axes())
        except (OutOfTime, MemoryError):
            raise
        except Exception as error:
            reason = f"the edited {entry.function.name} does not compile for these arguments"
            raise entry.function.obstacle(entry.function.node, reason) from error


class _EditedTrial(Trial):
    """It runs the lines of a `usage`. Its `arguments` are what the kernel gets, packed or not."""

    def __init__(
        self,
        usage: Usage,
        scope: dict[str, Any],
        plain: dict[str, Any],
        supervise: Callable[[Any], Any],
        axes: Axes,
    ) -> None:
        self._usage, self._plain, self._supervise, self._axes = usage, plain, supervise, axes
        self._variables = scope | flattened(axes, plain)
        exec("\n".join(usage.packing), self._variables)
        args, kwargs = eval(f"(lambda *args, **kwargs: (args, kwargs))({usage.arguments})", self._variables)
        kernel = scope[usage.name]
        self.arguments = arguments_of(kernel_of(kernel), args, kwargs)
        self._call = partial(kernel, *args, **kwargs)
        if getattr(kernel, "_can_compile", False):
            kernel._compile_for_args(*full_arguments(kernel, self.arguments))

    def call(self) -> float:
        self.returned = None
        reseed()
        start = time.perf_counter()
        self.returned = self._call()
        return time.perf_counter() - start

    def supervised(self, work: Callable[[], T]) -> T:
        return self._supervise(work)

    def outputs(self) -> Outputs:
        exec("\n".join(self._usage.unpacking), self._variables)
        returned = self._plain[self._usage.returns] if self._usage.returns else self.returned
        returned = None if self._axes.returns else returned  # a shaped copy does not return that buffer
        return Outputs(leaves(self._plain | {RETURNED: returned}))

    def storages(self, outputs: Collection[str]) -> list[Any] | None:
        """A written array's packed form takes its place, with the other arrays of its parameter."""
        written = {Place.of(name).variable for name in outputs}
        packed = {name for place, name in self._usage.packed.items() if place.variable in written}
        found = leaves({name: self._variables[name] for name in packed}) | {
            name: value
            for name, value in leaves(self._plain).items()
            if name in outputs and Place.of(name) not in self._usage.packed
        }
        is_restorable = all(getattr(one, "ndim", 0) and one.flags.writeable for one in found.values())
        return [*found.values()] if is_restorable else None
