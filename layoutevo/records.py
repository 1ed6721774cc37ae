"""Dataclasses to and from JSON values, with every field checked against its annotation."""

import dataclasses
import types
from functools import cache
from typing import Any, Literal, TypeVar, get_args, get_origin, get_type_hints

from layoutevo.errors import InputError, brief

T = TypeVar("T")
_hints = cache(get_type_hints)
_LARGEST = 1e30


def encode(value: Any) -> Any:
    """The JSON value of a record. Fields that the constructor does not take are left out."""
    if dataclasses.is_dataclass(value):
        return {f.name: encode(getattr(value, f.name)) for f in dataclasses.fields(value) if f.init}
    if isinstance(value, dict):
        return {key: encode(item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return [encode(item) for item in value]
    return value


def decode(kind: type[T], value: Any, where: str = "") -> T:
    """Build a `kind` from a JSON value, or say which field is wrong."""
    return _decode(kind, value, where)


def _decode(kind: Any, value: Any, where: str) -> Any:
    origin, parts = get_origin(kind), get_args(kind)
    if origin is types.UnionType:
        return None if value is None else _decode(parts[0], value, where)
    if dataclasses.is_dataclass(kind) and isinstance(value, dict):
        return _record(kind, value, where)
    if origin is tuple and isinstance(value, list):
        return tuple(_decode(parts[0], item, f"{where}[{n}]") for n, item in enumerate(value))
    if origin is dict and isinstance(value, dict):
        return {str(key): _decode(parts[1], item, f"{where}.{key}") for key, item in value.items()}
    if origin is Literal and value in parts:
        return value
    if kind in (int, float) and type(value) in (int, kind) and abs(value) < _LARGEST:
        return kind(value)
    if kind in (str, bool) and type(value) is kind:
        return value
    names = {int: "a whole number", float: "a number", str: "text", bool: "true or false", tuple: "a list"}
    wanted = " or ".join(parts) if origin is Literal else names.get(origin or kind, "a mapping")
    raise InputError(f"{where.lstrip('.') or 'the content'} must be {wanted}, not {brief(value)}")


def _record(kind: Any, value: dict[Any, Any], where: str) -> Any:
    fields = {f.name: f for f in dataclasses.fields(kind) if f.init}
    place = where.lstrip(".") or "the top level"
    for key in value:
        if key not in fields:
            raise InputError(f"{place} has the unknown key {brief(key)} (known: {', '.join(fields)})")
    for name, f in fields.items():
        if name not in value and f.default is f.default_factory is dataclasses.MISSING:
            raise InputError(f"{place} lacks the key '{name}'")
    return kind(**{key: _decode(_hints(kind)[key], item, f"{where}.{key}") for key, item in value.items()})
