"""Repacking the arguments of a call as a result recommends."""

from __future__ import annotations

import inspect
from typing import TYPE_CHECKING, Any

from layoutevo.arrays.dispatch import prepare
from layoutevo.backends.numba_cpu.copies import overlapping
from layoutevo.errors import InputError
from layoutevo.result.parts import Signature

if TYPE_CHECKING:
    from layoutevo.result.model import Result


def pack_arguments(
    result: Result, call: Signature, kernel: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Any, ...]:
    jitted = hasattr(kernel, "py_func")
    given = _by_name(call, kernel.py_func if jitted else None, args, kwargs)
    plan = result.plan(result.candidates[result.chosen])
    # Separate copies of arrays that share memory would change the answer.
    shared = overlapping([*given.values()])
    packed = tuple(
        plan[call.arrays[name]].pack(value) if call.arrays.get(name) in plan and n not in shared else value
        for n, (name, value) in enumerate(given.items())
    )
    if jitted and plan:
        prepare(kernel, *packed)
    return packed


def _by_name(call: Signature, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments in the parameters' order. Defaults fill the gaps that keywords leave."""
    given = dict(zip(call.parameters, args))
    known = len(args) <= len(call.parameters) and kwargs.keys() <= set(call.parameters) - given.keys()
    given |= kwargs
    needed = (
        call.parameters[: max((call.parameters.index(name) + 1 for name in given), default=0)]
        if known
        else ()
    )
    if function:
        parameters = inspect.signature(function).parameters.values()
        given = {p.name: p.default for p in parameters if p.default is not p.empty} | given
    if not known or not given.keys() >= {*needed, *call.arrays}:
        raise InputError(
            f"pack takes the arguments of {call.name}({', '.join(call.parameters)}). Pass each once."
        )
    return {name: given[name] for name in needed}
