"""numba freezes a kernel's globals as it compiles. A layout, compiled later, would see newer ones."""

import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from layoutevo.runtime.containers import holds_packed
from layoutevo.runtime.jit.packed_type import packed_in

_DATA = (int, float, complex, str, bytes, tuple, np.generic, np.ndarray)


class _Frozen(NamedTuple):
    """The `value` that a function had under a `name`, as a global or in its closure."""

    function: Any
    name: str
    value: Any

    def has_changed(self) -> bool:
        code = self.function.__code__
        if self.name in code.co_freevars:
            now = self.function.__closure__[code.co_freevars.index(self.name)].cell_contents
        else:
            now = self.function.__globals__.get(self.name, self.value)
        return not _is_same(now, self.value)


class FrozenGlobals:
    """Those of the code that a kernel and its helpers have for plain arrays, on a CPU or a GPU."""

    def __init__(self, kernel: Any) -> None:
        self._kernel, self._overloads = kernel, 0
        self._frozen: list[_Frozen] = []

    def forbid_layouts(self, args: tuple[Any, ...]) -> bool:
        """Whether one has changed, with a warning. Packed `args` are a new type to the kernel itself too."""
        if self._overloads != len(self._kernel.overloads):
            self._overloads, self._frozen = len(self._kernel.overloads), [*_frozen_in(self._kernel, set())]
        changed = [one.name for one in self._frozen if one.has_changed()]
        if not changed or holds_packed(args):
            return False
        warnings.warn(
            f"{self._kernel.__name__} runs untuned: {changed[0]} has changed since numba compiled it, so a "
            f"layout could give another answer. Define the kernel again, or pass {changed[0]} to it.",
            stacklevel=1,
        )
        return True


def _frozen_in(dispatcher: Any, visited: set[Any]) -> Iterator[_Frozen]:
    visited.add(dispatcher)
    function = dispatcher.py_func
    names = (*function.__code__.co_names, *function.__code__.co_freevars)
    for kinds, compiled in [*dispatcher.overloads.items()]:
        for node in () if any(map(packed_in, kinds)) else _global_nodes(compiled):
            is_helper = hasattr(node.value, "py_func") and hasattr(node.value, "overloads")
            is_own = node.name in names and node.loc.filename == function.__code__.co_filename
            if is_own and (is_helper or isinstance(node.value, _DATA)):
                yield _Frozen(function, node.name, node.value)
            if is_helper and node.value not in visited:
                yield from _frozen_in(node.value, visited)


def _global_nodes(compiled: Any) -> list[Any]:
    """numba.cuda has IR classes of its own, so they go by name. Code from the disk cache has no IR."""
    annotation = getattr(compiled, "type_annotation", None) or getattr(compiled, "_type_annotation", None)
    blocks = getattr(annotation, "blocks", {})
    values = [getattr(one, "value", None) for block in blocks.values() for one in block.body]
    return [value for value in values if type(value).__name__ in ("Global", "FreeVar")]


def _is_same(now: Any, before: Any) -> bool:
    if now is before or type(now) is not type(before):
        return now is before
    if isinstance(now, tuple):
        return len(now) == len(before) and all(map(_is_same, now, before))
    if not isinstance(now, _DATA):
        return False
    new, old = np.asarray(now), np.asarray(before)
    return (new.dtype, new.shape, new.tobytes()) == (old.dtype, old.shape, old.tobytes())
