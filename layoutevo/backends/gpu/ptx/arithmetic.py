"""Index arithmetic as PTX: from a byte of a plain array to its indices, and an expression's instructions."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from layoutevo.backends.gpu.ptx.text import written_out
from layoutevo.layout.expression import DEPOSIT, INDEX, OPERATORS, Expression, deposit_by_shifts, evaluate

_HIGH_HALF = "high half"  # of an unsigned product
_INSTRUCTIONS = {
    "+": "add.s",
    "-": "sub.s",
    "*": "mul.lo.s",
    "<<": "shl.b",
    ">>": "shr.s",
    "&": "and.b",
    "^": "xor.b",
    _HIGH_HALF: "mul.hi.u",
}


class Lines:
    """Straight-line code with registers of its own."""

    def __init__(self) -> None:
        self._declarations: list[str] = []
        self._lines: list[str] = []

    def add(self, operation: str, *operands: object, guard: str = "") -> None:
        self.add_text(written_out(guard, [operation], operands))

    def add_text(self, text: str) -> None:
        self._lines.append(text)

    def new(self, kind: int | str, operation: str, *operands: object) -> str:
        """A register of so many bits, or a `pred`, which the operation sets."""
        register = f"%le{len(self._declarations)}"
        self._declarations.append(f".reg .{kind if kind == 'pred' else f'b{kind}'} {register};")
        self.add(operation, register, *operands)
        return register

    def computed(self, expressions: Sequence[Any], leaf: str, bits: int) -> list[str]:
        """A register for each expression over one index, which is in the register `leaf`."""

        def operation(name: str, left: Any, right: Any) -> str:
            return self.new(bits, f"{name}{bits}", left, _wrapped(right, bits))

        operations: Any = {symbol: partial(operation, name) for symbol, name in _INSTRUCTIONS.items()}
        values = evaluate(expressions, {INDEX: [leaf]}, operations)
        return [self.new(bits, f"mov.b{bits}", one) if isinstance(one, int) else one for one in values]

    def __str__(self) -> str:
        return "\n\t".join(["{", *self._declarations, *self._lines, "}"])


def _wrapped(operand: Any, bits: int) -> Any:
    half = 1 << bits - 1
    return (operand + half) % (2 * half) - half if isinstance(operand, int) else operand


class SeenArray(NamedTuple):
    """An array as a kernel believes it to be. Each stride, in bytes, spans all the smaller ones."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    itemsize: int

    @property
    def axes(self) -> list[int]:
        """Those that have several elements, slowest first."""
        return sorted((a for a, n in enumerate(self.shape) if n > 1), key=lambda a: -self.strides[a])

    @property
    def span(self) -> int:
        return max([self.itemsize, *(self.shape[axis] * self.strides[axis] for axis in self.axes)])

    def indices(self, byte: Any, bits: int, first: int = 0) -> tuple[list[Any], Any]:
        """Those of the element that holds a byte, and the byte's place in it. Leaves the `first` axes 0."""
        index: list[Any] = [0] * len(self.shape)
        for axis in self.axes[first:]:
            index[axis], byte = divided(byte, self.strides[axis], bits)
        return index, byte


def divided(value: Any, divisor: int, bits: int) -> tuple[Any, Any]:
    """The quotient and the remainder. The value may be negative only if the divisor is a power of two."""
    if isinstance(value, int):
        return divmod(value, divisor)
    places = (divisor - 1).bit_length()
    if divisor == 1 << places:
        return value >> places, value & divisor - 1
    # Granlund and Montgomery's rounded-up reciprocal, which is exact for a value without its sign bit.
    reciprocal = -(-(1 << bits - 1 + places) // divisor)
    quotient = Expression(_HIGH_HALF, value, reciprocal) >> places - 1
    return quotient, value - quotient * divisor


def exact_quotient(value: Any, divisor: int, bits: int) -> Any:
    """Of a multiple of the divisor, with either sign. An odd number has an inverse modulo 2**bits."""
    twos = (divisor & -divisor).bit_length() - 1
    return (value >> twos) * pow(divisor >> twos, -1, 1 << bits)


def at_indices(offset: Any, index: Sequence[Any], bits: int) -> Any:
    """An offset's expression with these in place of its indices, in operations that a GPU has."""
    operations = OPERATORS | {DEPOSIT: deposit_by_shifts, "%": lambda a, b: divided(a, b, bits)[1]}
    return evaluate([offset], {INDEX: index}, operations)[0]
