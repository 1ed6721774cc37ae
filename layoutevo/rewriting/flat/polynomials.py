"""The integers of a kernel as polynomials, whose unknowns are called atoms."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import count

_ages = count(1)
_BINARY = ("//", "%")


@dataclass(frozen=True, order=True)
class Atom:
    """A value that never changes. One of `age` 0 is known on entry, and its `text` says how to get it.

    With `operands`, the text is an operation such as `%` or `min`. An atom sorts after its operands.
    """

    age: int
    depth: int
    text: str
    operands: tuple["Polynomial", ...] = ()
    is_integer: bool = field(default=True, compare=False)


Monomial = tuple[Atom, ...]


@dataclass(frozen=True, order=True)
class Polynomial:
    """Its `terms` are monomials with their factors, the highest first.

    >>> i, j, n = map(given, "ijn")
    >>> [str(one) for one in divmod((i + 1) * (n + 2) + j - 1, n + 2)]
    ['i + 1', 'j - 1']
    """

    terms: tuple[tuple[Monomial, int], ...] = ()

    @staticmethod
    def of(terms: Iterable[tuple[Iterable[Atom], int]]) -> "Polynomial":
        sums: Counter[Monomial] = Counter()
        for atoms, factor in terms:
            sums[tuple(sorted(atoms, reverse=True))] += factor
        kept = [term for term in sums.items() if term[1]]
        return Polynomial(tuple(sorted(kept, key=lambda term: (len(term[0]), term[0]), reverse=True)))

    def __add__(self, other: "Polynomial | int") -> "Polynomial":
        return Polynomial.of(self.terms + constant(other).terms)

    def __sub__(self, other: "Polynomial | int") -> "Polynomial":
        return self + constant(other) * -1

    def __mul__(self, other: "Polynomial | int") -> "Polynomial":
        return Polynomial.of((a + b, m * n) for a, m in self.terms for b, n in constant(other).terms)

    def __divmod__(self, divisor: "Polynomial") -> tuple["Polynomial", "Polynomial"]:
        """Long division. Nothing says that the remainder is smaller than the divisor."""
        lead, factor = divisor.terms[0]
        for atoms, times in self.terms:
            if Counter(lead) <= Counter(atoms) and times // factor and not (atoms and times % factor):
                part = Polynomial.of([((Counter(atoms) - Counter(lead)).elements(), times // factor)])
                quotient, remainder = divmod(self - part * divisor, divisor)
                return quotient + part, remainder
        return Polynomial(), self

    @property
    def atoms(self) -> set[Atom]:
        return {atom for atoms, _ in self.terms for atom in atoms}

    def leaves(self) -> Iterator[Atom]:
        """Its atoms, with the operands of each operation in its place."""
        for atom in self.atoms:
            yield from [leaf for one in atom.operands for leaf in one.leaves()] if atom.operands else [atom]

    @property
    def number(self) -> int | None:
        return None if self.atoms else sum(factor for _, factor in self.terms)

    @property
    def age(self) -> int:
        return max((atom.age for atom in self.atoms), default=0)

    def factor_of(self, atom: Atom) -> "Polynomial":
        return divmod(self, alone(atom))[0]

    def text(self, name: Callable[[Atom], str]) -> str:
        """`name` gives the code for an atom, which must bind as tightly as a variable."""
        code = ""
        for atoms, factor in sorted(self.terms, key=lambda term: term[1] < 0):
            factors = [str(abs(factor))] * (abs(factor) != 1 or not atoms) + [*map(name, atoms)]
            if len(atoms) == factor == 1 and atoms[0].text in _BINARY and factors[0].startswith("("):
                factors = [factors[0][1:-1]]
            code += f" {'-' if factor < 0 else '+'} {' * '.join(factors)}"
        return "-" * code.startswith(" -") + code[3:] or "0"

    def __str__(self) -> str:
        return self.text(lambda atom: operation_text(atom, str) if atom.operands else atom.text)


def operation_text(atom: Atom, text: Callable[[Polynomial], str]) -> str:
    if atom.text in _BINARY:
        return f"({f' {atom.text} '.join(tight(text(one)) for one in atom.operands)})"
    return f"{atom.text}({', '.join(map(text, atom.operands))})"


def tight(code: str) -> str:
    """In parentheses, unless it is a name with its calls, subscripts and attributes."""
    depth = 0
    for letter in code:
        depth += (letter in "([") - (letter in ")]")
        if not (depth or letter.isalnum() or letter in "_.)]"):
            return f"({code})"
    return code


def constant(value: Polynomial | int) -> Polynomial:
    return value if isinstance(value, Polynomial) else Polynomial.of([((), value)])


def alone(atom: Atom) -> Polynomial:
    return Polynomial.of([((atom,), 1)])


def given(text: str) -> Polynomial:
    return alone(Atom(0, 0, text))


def unknown(is_integer: bool = False) -> Polynomial:
    return alone(Atom(next(_ages), 0, "", is_integer=is_integer))


def operation(name: str, *operands: Polynomial) -> Polynomial:
    depth = 1 + max((atom.depth for one in operands for atom in one.atoms), default=0)
    is_integer = all(atom.is_integer for one in operands for atom in one.atoms)
    return alone(Atom(max(one.age for one in operands), depth, name, operands, is_integer))
