"""Dataclasses to and from JSON values. msgspec checks every field against its annotation."""

import dataclasses
from typing import Any, TypeVar

import msgspec

from layoutevo.errors import InputError, brief

T = TypeVar("T")
_LARGEST = 1e30  # far beyond any count or time, yet sums and products of a few stay finite


def encode(value: Any) -> Any:
    """The JSON value of a record. Fields that the constructor does not take are left out."""
    if dataclasses.is_dataclass(value):
        return {f.name: encode(getattr(value, f.name)) for f in dataclasses.fields(value) if f.init}
    if isinstance(value, dict):
        return {key: encode(item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return [encode(item) for item in value]
    return value


def decode(kind: type[T], value: Any) -> T:
    """Build a `kind` from a JSON value, or say which field is wrong.

    A union may hold one kind of record, beside lists, text, numbers and None.
    """
    try:
        _refuse_absurd_numbers(value, "$")
        record = msgspec.convert(value, kind)
    except (msgspec.ValidationError, UnicodeError, RecursionError) as error:
        if isinstance(error.__cause__, InputError):  # a record's own check, which names its field
            raise error.__cause__ from None
        raise InputError(str(error)) from None
    _refuse_unknown_keys(value, encode(record), "$")
    return record


def _refuse_absurd_numbers(value: Any, place: str) -> None:
    if isinstance(value, int | float) and not abs(value) < _LARGEST:
        raise InputError(f"`{place}` must be a number below {_LARGEST:g} in size")
    for key, inner in _children(value, place):
        _refuse_absurd_numbers(value[key], inner)


def _refuse_unknown_keys(given: Any, kept: Any, place: str) -> None:
    """msgspec drops the keys that a dataclass lacks, which would hide a misspelt one."""
    if not isinstance(kept, dict | list):
        return
    for key, inner in _children(given, place):
        if isinstance(kept, dict) and key not in kept:
            raise InputError(f"`{place}` has the unknown key {brief(key)} (known: {', '.join(kept)})")
        _refuse_unknown_keys(given[key], kept[key], inner)


def _children(value: Any, place: str) -> list[tuple[Any, str]]:
    """The keys of a mapping or a list, each with its place as msgspec writes it."""
    if isinstance(value, dict):
        return [(key, f"{place}.{key}") for key in value]
    return [(n, f"{place}[{n}]") for n in range(len(value))] if isinstance(value, list) else []
