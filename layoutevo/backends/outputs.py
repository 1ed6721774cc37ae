"""What a call leaves behind, by names that say where each value is."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np


def leaves(values: Mapping[str, Any]) -> dict[str, Any]:
    """Every array and number in some values, under names such as `pair[0]` and `bodies.position`."""
    found = {}
    for name, value in values.items():
        if isinstance(value, type | np.dtype):
            continue
        if hasattr(value, "dtype") or isinstance(value, int | float | complex | str | bytes | bytearray):
            found[name] = value
        elif isinstance(value, tuple) and hasattr(value, "_fields"):
            found |= leaves({f"{name}.{field}": item for field, item in zip(value._fields, value)})
        elif fields := getattr(getattr(value, "_numba_type_", None), "struct", None):
            found |= leaves({f"{name}.{field}": getattr(value, field) for field in fields})
        elif isinstance(value, Sequence) and (records := _as_records(value)) is not None:
            found[name] = records
        elif hasattr(value, "__len__") and hasattr(value, "__iter__"):
            items = value.items() if isinstance(value, Mapping) else enumerate(value)
            found |= leaves({f"{name}[{key}]": item for key, item in items})
    return found


def _as_records(value: Any) -> np.ndarray | None:
    """Of a long list of objects. It is a copy, and read-only so that nobody restores values through it."""
    from layoutevo.packed import objects  # it imports numba, which reading a result must not

    if not objects.is_opaque(value):
        return None
    records = objects.as_records(value)
    records.flags.writeable = False
    return records


def is_within(output: str, place: str) -> bool:
    """Whether an output such as `frames[3]` is at a place such as `frames[*]`."""
    return bool(re.fullmatch(re.escape(place).replace(r"\[\*\]", r"\[.*\]"), output))


class Outputs(Mapping[str, Any]):
    """Values as plain arrays. A packed one is unpacked each time it is read, so only one takes up memory."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self._values = values

    def __getitem__(self, name: str) -> Any:
        value = self._values[name]
        if hasattr(value, "unpack"):
            return value.unpack()
        return value if hasattr(value, "__cuda_array_interface__") else np.asarray(value)

    def __contains__(self, name: object) -> bool:
        return name in self._values

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)
