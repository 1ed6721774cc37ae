"""Long lists of jitclass objects. Python takes minutes to walk one, so compiled loops do that."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from numba import njit, typed, types
from numba.np.numpy_support import as_dtype

_LONG, _LONG_WITH_ARRAYS = 2000, 20_000  # objects; either takes a second or so to walk


class _SealedList(list):
    is_sealed = True


def object_type(value: Any) -> Any:
    """That of a long list's objects, if they hold only numbers and plain arrays."""
    if not isinstance(value, list | typed.List) or len(value) < _LONG:
        return None
    kind = getattr(value[0], "_numba_type_", None) if isinstance(value, list) else value._dtype
    is_plain = isinstance(kind, types.ClassInstanceType) and all(map(_is_plain, kind.struct.values()))
    return kind if is_plain else None


def _is_plain(field: Any) -> bool:
    is_array = isinstance(field, types.Array) and field.layout != "F" and field.ndim > 0
    return isinstance(field.dtype if is_array else field, types.Number | types.Boolean)


def is_opaque(value: Any) -> bool:
    """Whether a list need not be searched for arrays: its objects have none, or it was `sealed`."""
    kind = object_type(value)
    return bool(kind) and (is_sealed(value) or not _array_fields(kind))


def is_sealed(value: Any) -> bool:
    return getattr(value, "is_sealed", False) is True


def sealed(value: Any) -> Any:
    """A very long list, with its objects' arrays hidden. No layout may then change, since any might alias."""
    if not (kind := object_type(value)) or len(value) < _LONG_WITH_ARRAYS or not _array_fields(kind):
        return value
    if isinstance(value, list):
        return _SealedList(value)
    handle = typed.List(lsttype=value._list_type, meminfo=value._opaque)
    handle.is_sealed = True
    return handle


def copied(objects: Any, blank_maker: Callable[[Any], Any]) -> Any:
    """`blank_maker` gives the compiled function that makes an empty instance of a type."""
    kind = object_type(objects)
    copies = _copier(kind, blank_maker(kind))(objects)
    return sealed(copies) if is_sealed(objects) else copies


def as_records(objects: Any) -> np.ndarray:
    """A field that is an array becomes a subarray, which raises if the shapes differ."""
    kind, fields = object_type(objects), list[tuple[Any, ...]]()
    for name, field in kind.struct.items():
        shape = getattr(objects[0], name).shape if name in _array_fields(kind) else ()
        fields.append((name, as_dtype(field.dtype if shape else field), shape))
    records = np.zeros(len(objects), np.dtype(fields, align=True))
    _reader(kind)(objects, records)
    return records


def _array_fields(kind: Any) -> list[str]:
    return [name for name, field in kind.struct.items() if isinstance(field, types.Array)]


@cache
def _copier(kind: Any, blank: Any) -> Any:
    fields = [f"new.{name} = old.{name}" + ".copy()" * (name in _array_fields(kind)) for name in kind.struct]
    return _loop("objects", "objects.copy()", ["new = blank()", *fields, "out[n] = new"], blank=blank)


@cache
def _reader(kind: Any) -> Any:
    fields = [f"out[n]['{name}']{'[:]' * (name in _array_fields(kind))} = old.{name}" for name in kind.struct]
    return _loop("objects, records", "records", fields)


def _loop(parameters: str, out: str, body: list[str], **scope: Any) -> Any:
    """numba can reach a field only by a name in the source."""
    head = [f"def loop({parameters}):", f" out = {out}", " for n, old in enumerate(objects):"]
    exec("\n".join([*head, *(f"  {line}" for line in body), " return out"]), scope)
    return njit(scope["loop"])
