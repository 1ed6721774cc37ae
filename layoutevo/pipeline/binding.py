"""From calls, as the user gave them, to a program whose arrays have names."""

import math
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from numbers import Real

from layoutevo.backends.interface import Backend
from layoutevo.backends.registry import backend_for, backend_named
from layoutevo.capturing.calls import Captured
from layoutevo.capturing.memory import kind_of
from layoutevo.errors import InputError, brief
from layoutevo.layout import Shape
from layoutevo.program import Buffer, Builtin, Call, Origin, Program, Step
from layoutevo.program.identity import Use, View, identify
from layoutevo.trace.words import ARRAYS


def from_captured(captured: Captured) -> Program:
    """The hot calls. Buffers share a layout if they have taken turns at one place, or in one variable."""
    if not (hot := captured.hot()):
        reasons = [f"{one.name} cannot be tuned: {one.obstacle}." for one in captured.series if one.obstacle]
        raise InputError(
            " ".join(reasons)
            or "No numba function was called from Python, nor any CUDA kernel, and neither NumPy nor CuPy "
            "worked on a script's arrays, so there is nothing to tune. Calls in other processes, "
            "and of ufuncs with target='parallel', are not seen. "
            "To name a kernel, write FILE.py:KERNEL."
        )
    program = from_calls(captured.calls, views=[sample.views for _, sample in hot])
    together: dict[Hashable, list[str]] = defaultdict(list)
    for step, (series, _) in zip(program.steps, hot):
        for place, name in step.arrays.items():
            kind = kind_of(backend_named(program.backend).arrays(step.values())[place][0])
            together[captured.roles.root(((series, place), kind))].append(name)
    return program.with_ties(together.values())


def from_calls(
    calls: Sequence[Call],
    origin: Origin | None = None,
    views: Sequence[Mapping[str, tuple[View, ...]]] | None = None,
) -> Program:
    """If the calls have copies of a program's arrays, `views` has the originals at each place."""
    if not calls or not all(isinstance(call, Call) for call in calls):
        raise InputError("To tune several kernels, pass a list of layoutevo.Call(kernel, args, weight=...).")
    backend, *others = dict.fromkeys(backend_for(call.kernel) for call in calls)
    if others:
        raise InputError(
            f"One kernel is {backend.kind} and another is {others[0].kind}, so they cannot be tuned "
            "together. Tune each kind on its own."
        )
    steps: list[Step] = []
    uses: list[Use] = []
    for n, call in enumerate(calls):
        if not isinstance(call.weight, Real) or not 0 < float(call.weight) < math.inf:
            raise InputError(
                f"The weight {brief(call.weight)} is not a positive number. Say how often the call is made."
            )
        name, kernel, parameters, values = backend.bind(call)
        steps.append(
            Step(
                name, kernel, parameters, values.copy, values.copy, float(call.weight), call.value_independent
            )
        )
        for place, arrays in backend.arrays(values).items():
            buffer = backend.describe(arrays[0])
            buffer = buffer and replace(buffer, count=len(arrays))
            uses.append(Use(n, place, views[n][place] if views else tuple(map(View.of, arrays)), buffer))
    return _program(backend, steps, uses, origin, by_name=not views)


def from_builtins(
    apps: Sequence[tuple[str, Builtin, Shape, float]], backend: Backend, origin: Origin
) -> Program:
    """Each of `apps` has its name, shape and weight. Nothing is allocated until a kernel needs its data."""
    dtype, steps, uses = origin.dtype or "float32", [], []
    for n, (name, app, shape, weight) in enumerate(apps):
        outline = app.outline(shape, dtype)
        kernel, values = backend.builtin(app, shape, dtype), cache(partial(app.inputs, shape, dtype))
        steps.append(Step(name, kernel, tuple(outline), values, outline.copy, weight, app.value_independent))
        for place, like in outline.items():
            buffer = replace(
                Buffer.of(like, backend.fresh_start), order=tuple(range(like.ndim)), dense=True, strides=()
            )
            uses.append(Use(n, place, (View.of(like),), buffer))
    return _program(backend, steps, uses, origin)


def _program(
    backend: Backend, steps: list[Step], uses: list[Use], origin: Origin | None, by_name: bool = True
) -> Program:
    names = [step.name for step in steps]
    distinct = [
        replace(s, name=f"{s.name}#{n + 1}") if s.name in names[:n] else s for n, s in enumerate(steps)
    ]
    named, aliases = identify(distinct, uses, by_name)
    for step in named:
        if len(step.arrays) > ARRAYS:
            raise InputError(
                f"{step.name} takes {len(step.arrays)} arrays, and the limit is {ARRAYS}. Split the kernel."
            )
    return Program(named, backend.name, backend.device, aliases, origin=origin)
