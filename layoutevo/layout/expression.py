"""Integer expressions over indices and extents.

Arithmetic that is written for whole numbers also runs on NumPy arrays and on `Expression`s. So an offset is
defined once, and its LLVM, C, CUDA and Python forms, and its cost, are all read off the same expression.
"""

import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar
from weakref import WeakValueDictionary

INDEX, EXTENT, NUMBER = "index", "extent", "number"
"""The leaves. A number is a value that `split_off_numbers` took out because it depends on no index."""
DEPOSIT = "deposit"
OPERATORS: dict[str, Callable[[Any, Any], Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "<<": operator.lshift,
    ">>": operator.rshift,
    "&": operator.and_,
    "^": operator.xor,
    "%": operator.mod,  # never of a negative number
    "<": lambda left, right: (left < right) * 1,
}


def _binary(symbol: str, reflected: bool = False) -> Callable[["Expression", Any], Any]:
    return lambda self, other: _folded(symbol, *((other, self) if reflected else (self, other)))


class Expression:
    """An operation on whole numbers and other expressions. Equal expressions are the same object."""

    _existing: ClassVar["WeakValueDictionary[tuple[Any, ...], Expression]"] = WeakValueDictionary()
    operation: str
    operands: tuple[Any, ...]
    indexed: bool  # whether its value depends on an index

    def __new__(cls, operation: str, *operands: Any) -> "Expression":
        if (found := cls._existing.get((operation, *operands))) is None:
            found = super().__new__(cls)
            found.operation, found.operands = operation, operands
            found.indexed = operation == INDEX or any(getattr(one, "indexed", False) for one in operands)
            found = cls._existing.setdefault((operation, *operands), found)
        return found

    def __reduce__(self) -> tuple[Any, ...]:
        return Expression, (self.operation, *self.operands)

    def __repr__(self) -> str:
        if self.operation in OPERATORS:
            return f"({self.operands[0]} {self.operation} {self.operands[1]})"
        return f"{self.operation}({', '.join(map(str, self.operands))})"

    @property
    def is_leaf(self) -> bool:
        return self.operation in (INDEX, EXTENT, NUMBER)

    __add__, __radd__ = _binary("+"), _binary("+", reflected=True)
    __sub__, __rsub__ = _binary("-"), _binary("-", reflected=True)
    __mul__, __rmul__ = _binary("*"), _binary("*")
    __lshift__, __rlshift__ = _binary("<<"), _binary("<<", reflected=True)
    __rshift__, __rrshift__ = _binary(">>"), _binary(">>", reflected=True)
    __and__, __rand__ = _binary("&"), _binary("&")
    __xor__, __rxor__ = _binary("^"), _binary("^")
    __mod__, __rmod__ = _binary("%"), _binary("%", reflected=True)
    __lt__, __gt__ = _binary("<"), _binary("<", reflected=True)


def _folded(symbol: str, left: Any, right: Any) -> Any:
    if right == {"*": 1, "&": -1, "<": None, "%": None}.get(symbol, 0):
        return left
    if symbol in ("*", "&") and right == 0:
        return 0
    if left == 0 and symbol in ("+", "<<", ">>", "%"):
        return right if symbol == "+" else 0
    return Expression(symbol, left, right)


def leaves(kind: str, count: int) -> tuple[Expression, ...]:
    return tuple(Expression(kind, n) for n in range(count))


def deposit(value: Any, mask: Any) -> Any:
    """The low bits of `value`, moved to the places of the set bits of `mask`. x86 calls this `pdep`."""
    if isinstance(mask, Expression) or (isinstance(value, Expression) and len(_bit_runs(mask)) > 1):
        return Expression(DEPOSIT, value, mask)
    return deposit_by_shifts(value, mask)


def deposit_by_shifts(value: Any, mask: int) -> Any:
    """`deposit` with a mask and a shift for each run of set bits. A negative mask's last run never ends."""
    total, used = value * 0, 0
    for place, width in _bit_runs(mask):
        part = value & ((1 << width) - 1 << used) if width else value >> used << used
        total, used = total + (part << place - used), used + width
    return total


def _bit_runs(mask: int) -> list[tuple[int, int]]:
    """The place and width of each run of set bits. One that never ends has width 0."""
    runs = []
    while mask:
        lowest = mask & -mask
        carried = mask + lowest
        place = lowest.bit_length() - 1
        runs.append((place, (carried & -carried).bit_length() - 1 - place if carried else 0))
        mask &= carried
    return runs


def in_order(expressions: Iterable[Any]) -> Iterator[Expression]:
    """Each distinct part of some expressions, after its operands."""
    seen: set[Expression] = set()

    def visit(part: Any) -> Iterator[Expression]:
        if isinstance(part, Expression) and part not in seen:
            seen.add(part)
            for operand in part.operands:
                yield from visit(operand)
            yield part

    for expression in expressions:
        yield from visit(expression)


def evaluate(
    expressions: Sequence[Any],
    given: Mapping[str, Sequence[Any]],
    operations: Mapping[str, Callable[[Any, Any], Any]] = OPERATORS | {DEPOSIT: deposit},
) -> list[Any]:
    """The values of expressions, `given` those of each kind of leaf. An emitter passes its `operations`."""
    values: dict[Any, Any] = {}
    for part in in_order(expressions):
        if part.is_leaf:
            values[part] = given[part.operation][part.operands[0]]
        else:
            values[part] = operations[part.operation](*(values.get(one, one) for one in part.operands))
    return [values.get(expression, expression) for expression in expressions]


def split_off_numbers(expression: Any) -> tuple[Any, tuple[Expression, ...]]:
    """The expression over indices and numbers, and each number as an expression over the extents."""
    numbers: dict[Expression, Expression] = {}

    def split(part: Any) -> Any:
        if not isinstance(part, Expression) or part.operation == INDEX:
            return part
        if part.indexed:
            return Expression(part.operation, *map(split, part.operands))
        return numbers.setdefault(part, Expression(NUMBER, len(numbers)))

    return split(expression), tuple(numbers)
