"""What back ends share in handling a call's arguments."""

from collections.abc import Mapping
from typing import Any

from layoutevo.errors import InputError
from layoutevo.packed.base import PackedArray
from layoutevo.packed.containers import leaves_of
from layoutevo.program import Signature


def by_parameter(
    call: Signature, args: tuple[Any, ...], kwargs: dict[str, Any], defaults: Mapping[str, Any]
) -> dict[str, Any]:
    """The arguments in the parameters' order. Defaults fill the gaps that keywords leave."""
    given = dict(zip(call.parameters, args))
    known = len(args) <= len(call.parameters) and kwargs.keys() <= set(call.parameters) - given.keys()
    given |= kwargs
    count = max((call.parameters.index(name) + 1 for name in given), default=0) if known else 0
    needed, given = call.parameters[:count], {**defaults, **given}
    if not known or not given.keys() >= {*needed, *(call.arrays.keys() & call.parameters)}:
        raise InputError(
            f"pack takes the arguments of {call.name}({', '.join(call.parameters)}). Pass each once."
        )
    return {name: given[name] for name in needed}


def refuse_packed(values: Mapping[str, Any]) -> None:
    if any(isinstance(leaf, PackedArray) for _, leaf in leaves_of(values)):
        raise InputError("An argument is packed already. Pass the plain arrays.")
