"""The axes that a kernel's subscripts give its flat buffers, as expressions over its arguments."""

import ast
import math
import operator
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from types import ModuleType
from typing import Any

import numpy as np

from layoutevo.layout import Shape

Stated = Mapping[str, Sequence[str]]
"""By buffer, the extents that the user gave, each a number or code. The first is only there to count."""
_OPERATORS: dict[Any, Any] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.LtE: operator.le,
    ast.Eq: operator.eq,
    "min": min,
    "max": max,
}


@dataclass(frozen=True)
class Axes:
    """For one call. They say nothing of a device or a language, and hold at any size that `shapes` accepts.

    `extents` has those of each buffer's axes but the first, which takes what is left. A `raveled` array has
    its axes already, and the kernel flattens it. `integers` are the expressions that the subscripts depend
    on, such as `len(image)`, and under the `conditions`, such as `width <= pitch`, they stay in their rows.
    If the kernel `returns` a buffer in its flat form, this names it. `constants` are the globals and
    defaults among the integers, as they were tuned, for packing where the kernel is not at hand.

    >>> axes = Axes({"A": ("pitch",)}, integers=("pitch", "width"), conditions=("width <= pitch",))
    >>> axes.shapes({"A": np.ones(40), "pitch": 8, "width": 7})
    {'A': (5, 8)}
    >>> axes.shapes({"A": np.ones(40), "pitch": 5, "width": 7})
    {}
    """

    extents: dict[str, tuple[str, ...]] = field(default_factory=dict)
    raveled: tuple[str, ...] = ()
    integers: tuple[str, ...] = ()
    conditions: tuple[str, ...] = ()
    returns: str = ""
    constants: dict[str, int] = field(default_factory=dict)

    @property
    def names(self) -> set[str]:
        """Every word of its expressions, and so each argument that they depend on."""
        texts = [*self.integers, *self.conditions, *(text for one in self.extents.values() for text in one)]
        return set(re.findall(r"\w+", " ".join(texts)))

    def shapes(self, names: Mapping[str, Any]) -> dict[str, Shape]:
        """Empty if the axes do not hold for these arguments. `names` has the kernel's globals too."""
        if None in [number(one, names) for one in self.integers]:
            return {}
        if not all(number(one, names) for one in self.conditions):
            return {}
        shapes = {}
        for name, texts in self.extents.items():
            array, inner = names.get(name), [number(text, names) or 0 for text in texts]
            size = getattr(array, "size", 0)
            if min(size, *inner) < 1 or size % math.prod(inner):
                return {}
            shapes[name] = (size // math.prod(inner), *inner)
            if getattr(array, "shape", ()) != (shapes[name] if name in self.raveled else (size,)):
                return {}
        return shapes

    def view(self, name: str) -> str:
        """The Python for a buffer with its axes."""
        is_flat = name in self.extents and name not in self.raveled
        return f"{name}.reshape(-1, {', '.join(self.extents[name])})" if is_flat else name


def number(text: str, names: Mapping[str, Any]) -> int | None:
    """An expression's value, if that is a signed integer which cannot change during a call. It runs no code.

    >>> number("dims[1] + len(A)", {"dims": (2, 3), "A": np.ones(4)}), number("A[0]", {"A": np.arange(4)})
    (7, None)
    """
    try:
        return _integer(_parsed(text), names)
    except (LookupError, AttributeError, ArithmeticError, SyntaxError, ValueError, TypeError):
        return None


@lru_cache(maxsize=1024)
def _parsed(text: str) -> ast.expr:
    return ast.parse(text.strip(), mode="eval").body


def _integer(node: ast.expr, names: Mapping[str, Any]) -> int:
    match node:
        case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
            return int(_OPERATORS[type(op)](_integer(left, names), _integer(right, names)))
        case ast.UnaryOp(ast.USub(), operand):
            return -_integer(operand, names)
        case ast.Call(ast.Name("min" | "max" as name), operands, []):
            return _OPERATORS[name]([_integer(one, names) for one in operands])
    if type(value := _part(node, names)) is int or isinstance(value, np.signedinteger):
        return int(value)
    raise TypeError(node)


def _part(node: ast.expr, names: Mapping[str, Any]) -> Any:
    match node:
        case ast.Name(name):
            return names[name]
        case ast.Constant(value):
            return value
        case ast.Subscript(owner, index) if isinstance(items := _part(owner, names), tuple):
            return items[_integer(index, names)]
        case ast.Call(ast.Name("len"), [owner], []):
            return len(items) if isinstance(items := _part(owner, names), tuple) else _array(items).shape[0]
        case ast.Attribute(owner, name):
            if isinstance(whole := _part(owner, names), ModuleType):
                return vars(whole)[name]
            if isinstance(whole, tuple):
                return whole._asdict()[name]  # type: ignore[attr-defined]
            return {"shape": _array(whole).shape, "size": whole.size}[name]
    raise TypeError(node)


def _array(value: Any) -> Any:
    """A jitclass may have a `shape` too, which its methods can change."""
    if hasattr(type(value), "itemsize"):
        return value
    raise TypeError(type(value))
