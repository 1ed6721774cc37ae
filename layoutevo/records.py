"""Dataclasses to and from JSON values. msgspec checks every field against its annotation."""

import dataclasses
from collections.abc import Iterable
from typing import Any, TypeVar

import msgspec

from layoutevo.errors import InputError, brief

T = TypeVar("T")
_LARGEST = 1e30  # far beyond any count or time, yet sums and products of a few stay finite


def encode(value: Any) -> Any:
    """The JSON value of a record. Fields that the constructor does not take are left out."""
    if dataclasses.is_dataclass(value):
        return {name: encode(getattr(value, name)) for name in _fields_of(value)}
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
        if (place := _absurd_number(value)) is not None:
            raise InputError(f"`${place}` must be a number below {_LARGEST:g} in size")
        record = msgspec.convert(value, kind)
    except (msgspec.ValidationError, UnicodeError, RecursionError) as error:
        if isinstance(error.__cause__, InputError):  # a record's own check, which names its field
            raise error.__cause__ from None
        raise InputError(str(error)) from None
    if found := _unknown_key(value, record):
        raise InputError(f"`${found[0]}` has the unknown key {found[1]}")
    return record


def _absurd_number(value: Any) -> str | None:
    """The place of the first, as msgspec would write it."""
    if isinstance(value, int | float):
        return None if abs(value) < _LARGEST else ""
    for key, item in _items(value):
        if (place := _absurd_number(item)) is not None:
            return _step(key) + place
    return None


def _unknown_key(given: Any, kept: Any) -> tuple[str, str] | None:
    """msgspec drops the keys that a dataclass lacks, which would hide a misspelt one.

    This gives the place of the first record that has one, and the key beside those that are known.
    """
    is_record = dataclasses.is_dataclass(kept)
    known = _fields_of(kept) if is_record else []
    for key, item in _items(given) if given is not kept else ():
        if is_record and key not in known:
            return "", f"{brief(key)} (known: {', '.join(known)})"
        if isinstance(item, dict | list) and (
            found := _unknown_key(item, getattr(kept, key) if is_record else kept[key])
        ):
            return _step(key) + found[0], found[1]
    return None


def _fields_of(record: Any) -> list[str]:
    return [field.name for field in dataclasses.fields(record) if field.init]


def _items(value: Any) -> Iterable[tuple[Any, Any]]:
    return value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()


def _step(key: Any) -> str:
    return f"[{key}]" if isinstance(key, int) else f".{key}"
