"""numba freezes a kernel's globals as it compiles. A layout, compiled later, would see newer ones."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from types import FunctionType
from typing import Any

import numpy as np

from layoutevo.packed.clones import global_names, values_named_by
from layoutevo.packed.containers import holds_packed
from layoutevo.packed.jit.packed_type import packed_in

_DATA = (int, float, complex, str, bytes, np.generic, np.ndarray)


@dataclass
class _Frozen:
    """The `value` that a function had under a `name`, as a global or in its closure."""

    function: FunctionType
    name: str
    value: Any

    def has_changed(self) -> bool:
        now, closure = self.value, self.function.__code__.co_freevars
        with suppress(KeyError, ValueError):  # a name that was deleted cannot be compiled anew
            if self.name in closure:
                now = (self.function.__closure__ or ())[closure.index(self.name)].cell_contents
            else:
                now = self.function.__globals__[self.name]
        if not _is_equal_value(now, self.value):
            return True
        self.value = now  # so that an equal array is compared only once
        return False


class FrozenGlobals:
    """Those of the code that a kernel and its helpers have for plain arrays, on a CPU or a GPU."""

    def __init__(self, kernel: Any) -> None:
        self._kernel, self._overloads = kernel, -1
        self._frozen: list[_Frozen] = []

    def forbid_layouts(self, args: tuple[Any, ...]) -> bool:
        """Whether one has changed, with a warning. Packed `args` are a new type to the kernel itself too."""
        if self._overloads == len(self._kernel.overloads) and not self._changed():
            return False
        if holds_packed(args):
            return False
        self._frozen, self._overloads = [*_frozen_in(self._kernel)], len(self._kernel.overloads)
        if not (changed := self._changed()):
            return False
        warnings.warn(
            f"{self._kernel.__name__} runs untuned: {changed[0]} has changed since numba compiled it, so a "
            f"layout could give another answer. Define the kernel again, or pass {changed[0]} to it.",
            stacklevel=1,
        )
        return True

    def _changed(self) -> list[str]:
        return [one.name for one in self._frozen if one.has_changed()]


def _frozen_in(kernel: Any) -> Iterator[_Frozen]:
    """A helper may be named now, have been named when it was frozen in, or be an argument."""
    dispatchers, nodes = [kernel], []
    for dispatcher in dispatchers:
        reached = values_named_by(dispatcher.py_func)
        for kinds, compiled in [*dispatcher.overloads.items()]:
            if not any(map(packed_in, kinds)):
                own = [*_global_nodes(_blocks_of(compiled))]
                nodes += own
                reached += [node.value for node in own] + [getattr(one, "dispatcher", None) for one in kinds]
        for one in reached:
            if _is_dispatcher(one) and one not in dispatchers:
                dispatchers.append(one)
    for function in (one.py_func for one in dispatchers):
        # The code of an inlined helper lies in its caller's IR, and is known by its lines.
        code, names = function.__code__, {*global_names(function.__code__), *function.__code__.co_freevars}
        lines = range(code.co_firstlineno, max(line or 0 for _, _, line in code.co_lines()) + 1)
        own = [node for node in nodes if node.loc.filename == code.co_filename and node.loc.line in lines]
        frozen = {(node.name, id(node.value)): node for node in own if node.name in names}
        yield from (_Frozen(function, node.name, node.value) for node in frozen.values())


def _is_dispatcher(value: Any) -> bool:
    return isinstance(getattr(value, "py_func", None), FunctionType) and hasattr(value, "overloads")


def _blocks_of(compiled: Any) -> Mapping[Any, Any]:
    """Code from the disk cache has none."""
    annotation = getattr(compiled, "type_annotation", None) or getattr(compiled, "_type_annotation", None)
    return getattr(annotation, "blocks", {})


def _global_nodes(blocks: Mapping[Any, Any]) -> Iterator[Any]:
    """numba.cuda has IR classes of its own, so they go by name."""
    for statement in (one for block in blocks.values() for one in block.body):
        kind = type(statement).__name__
        if kind == "Parfor":
            yield from _global_nodes({None: statement.init_block, **statement.loop_body})
        elif kind == "Assign" and type(statement.value).__name__ in ("Global", "FreeVar"):
            yield statement.value


def _is_equal_value(now: Any, before: Any) -> bool:
    if now is before or type(now) is not type(before):
        return now is before
    if isinstance(now, tuple):
        return len(now) == len(before) and all(map(_is_equal_value, now, before))
    if isinstance(now, np.dtype):
        return now == before
    if not isinstance(now, _DATA):
        return False
    new, old = np.asarray(now), np.asarray(before)
    return (new.dtype, new.shape, new.tobytes()) == (old.dtype, old.shape, old.tobytes())
