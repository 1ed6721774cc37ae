"""Expressions as source text, for C, C++, CUDA and Python."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from layoutevo.layout.expression import (
    DEPOSIT,
    OPERATORS,
    Expression,
    deposit_by_shifts,
    evaluate,
    in_order,
    leaves,
)

INDEX_NAMES = tuple("ijklmn")
EXTENT_NAMES = tuple(f"n{index}" for index in INDEX_NAMES)
Names = Mapping[str, Sequence[str]]
"""For each kind of leaf, the text that stands for each of its leaves."""

_ASSOCIATIVE = ("+", "*", "&", "^")
_LONGEST_SUM = 90  # characters; a longer one gets a line for each term
_WORD = (1 << 64) - 1


class Code(NamedTuple):
    """`statements` define the temporaries `t0`, `t1`, ... that `values` use."""

    statements: list[str]
    values: list[str]


@dataclass(frozen=True)
class Language:
    """Python, or with `integer` one of the C family, where every leaf must have that type.

    `deposit` names a function that deposits bits. Without one, masks must be constant, and become shifts.

    >>> from layoutevo.layout.expression import INDEX
    >>> i, j = leaves(INDEX, 2)
    >>> Language("int").body((i + j) * (i + j >> 2), {INDEX: INDEX_NAMES})
    ['const int t0 = i + j;', 'return t0 * (t0 >> 2);']
    """

    integer: str | None = None
    deposit: str | None = None

    def code(self, expressions: Sequence[Any], names: Names) -> Code:
        """The text of each expression. A part that is used twice is computed once."""
        if not self.deposit:
            expressions = _without_deposits(expressions, names)
        parts = [*in_order(expressions)]
        uses = Counter([*expressions, *(operand for part in parts for operand in part.operands)])
        written: dict[Expression, _Text] = {}
        statements: list[str] = []
        for part in parts:
            if part.is_leaf:
                written[part] = _Text(names[part.operation][part.operands[0]])
                continue
            written[part] = self._operation(part, written)
            if uses[part] > 1:
                name = f"t{len(statements)}"
                assignment = f"{name} = {written[part].text}"
                statements.append(f"const {self.integer} {assignment};" if self.integer else assignment)
                written[part] = _Text(name)
        return Code(statements, [self._operand(one, written).text for one in expressions])

    def body(self, expression: Any, names: Names) -> list[str]:
        """The lines of a function that returns the expression's value, with no indentation."""
        statements, (value,) = self.code([expression], names)
        first, *rest = _terms(value) if len(value) > _LONGEST_SUM else [value]
        rest = [f"    + {term}" for term in rest]
        if not self.integer:
            return statements + (["return (", f"    {first}", *rest, ")"] if rest else [f"return {first}"])
        *lines, last = f"return {first}", *rest
        return [*statements, *lines, f"{last};"]

    def _operation(self, part: Expression, written: Mapping[Expression, "_Text"]) -> "_Text":
        symbol, (first, second) = part.operation, part.operands
        left, right = self._operand(first, written), self._operand(second, written)
        if isinstance(second, int) and (symbol == DEPOSIT or (symbol == "&" and second > 9)):
            right = _Text(hex(second & _WORD if self.integer else second))
        if symbol == DEPOSIT:
            call = f"{self.deposit}({left.text}, {right.text})"
            return _Text(f"({self.integer}){call}" if self.integer else call)
        if self.integer and symbol in ("<<", ">>") and isinstance(first, int):
            # A shift has the type of its left side, and C does not define a left shift of a negative number.
            if first < 0 and symbol == "<<":
                return _Text(f"0 - (({self.integer}){-first} << {right.within(symbol)})", "-")
            left = _Text(f"({self.integer}){first}")
        text = f"{left.within(symbol, on_the_left=True)} {symbol} {right.within(symbol)}"
        if symbol == "<":
            return _Text(f"({self.integer})({text})" if self.integer else f"int({text})")
        return _Text(text, symbol)

    def _operand(self, operand: Any, written: Mapping[Expression, "_Text"]) -> "_Text":
        if isinstance(operand, Expression):
            return written[operand]
        return _Text(f"({self.integer}){operand}" if self.integer and operand < 0 else str(operand))


PYTHON = Language()


class _Text(NamedTuple):
    """`symbol` is the outermost operator, if there is one."""

    text: str
    symbol: str = ""

    def within(self, outer: str, on_the_left: bool = False) -> str:
        """As an operand. Only school precedence is relied on: C and Python differ in the rest."""
        is_bare = (
            not self.symbol
            or (self.symbol == outer and outer in _ASSOCIATIVE)
            or (outer in ("+", "-") and (self.symbol == "*" or (on_the_left and self.symbol in ("+", "-"))))
        )
        return self.text if is_bare else f"({self.text})"


def _without_deposits(expressions: Sequence[Any], names: Names) -> list[Any]:
    """A deposit's constant factor joins its shifts, which then cost a GPU one multiply-add for each run."""
    deposits: set[Any] = set()

    def expanded(value: Any, mask: int) -> Any:
        deposits.add(shifts := deposit_by_shifts(value, mask))
        return shifts

    def times(left: Any, right: Any) -> Any:
        return _scaled(left, right) if left in deposits and isinstance(right, int) else left * right

    same = {kind: leaves(kind, len(texts)) for kind, texts in names.items()}
    return evaluate(expressions, same, OPERATORS | {DEPOSIT: expanded, "*": times})


def _scaled(part: Any, factor: int) -> Any:
    match part:
        case Expression(operation="+", operands=(left, right)):
            return _scaled(left, factor) + _scaled(right, factor)
        case Expression(operation="<<", operands=(value, int(shift))):
            return _scaled(value, factor << shift)
    return part * factor


def _terms(text: str) -> list[str]:
    """The text, cut at each plus sign outside brackets."""
    terms: list[str] = []
    for piece in text.split(" + "):
        if terms and terms[-1].count("(") > terms[-1].count(")"):
            terms[-1] += f" + {piece}"
        else:
            terms.append(piece)
    return terms
