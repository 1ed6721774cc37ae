"""A flat index as one index for each axis, which picks the same element whatever the extents are.

That holds if each index but the first lies within its axis. A negative first index then counts from the end,
as the flat one did. An index that cannot be proved to lie there is taken apart by division.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import combinations, pairwise
from math import gcd
from typing import NamedTuple

from layoutevo.layout.shapes import MAX_RANK
from layoutevo.rewriting.flat.polynomials import Polynomial, constant, operation
from layoutevo.rewriting.flat.reading import Access

Extents = tuple[Polynomial, ...]
"""Of all axes but the first."""
Conditions = frozenset[Polynomial]
"""Each must not be negative on entry."""
_MOST_STRIDES = 7  # each subset of them is tried


class Split(NamedTuple):
    """`proved` counts the indices that need no division, given the `conditions`."""

    indices: tuple[Polynomial, ...]
    proved: int
    conditions: Conditions


def split(access: Access, extents: Extents, may_assume: Callable[[Polynomial], bool]) -> Split:
    prover = Prover((*access.facts, *(one - 1 for one in extents)), access.index, may_assume)
    rest, indices, proved, conditions = access.index, list[Polynomial](), 0, Conditions()
    for extent in reversed(extents):
        rest, index = divmod(rest, extent)
        shifted = [(shift, index + extent * shift) for shift in (0, 1, -1)]
        proofs = [(shift, prover.needs(one, extent - 1 - one)) for shift, one in shifted]
        if found := [(len(needed), shift, needed) for shift, needed in proofs if needed is not None]:
            _, shift, needed = min(found, key=lambda one: one[0])
            rest, index, proved, conditions = (
                rest - shift,
                index + extent * shift,
                proved + 1,
                conditions | needed,
            )
        else:
            rest, index = rest + operation("//", index, extent), operation("%", index, extent)
        indices.insert(0, index)
    return Split((rest, *indices), proved, conditions)


class Prover:
    """The atoms of an `index` are integers, or the kernel would not compile."""

    def __init__(
        self, facts: Sequence[Polynomial], index: Polynomial, may_assume: Callable[[Polynomial], bool]
    ) -> None:
        integers = {*index.leaves()}
        self._facts = [
            fact for fact in facts if fact.atoms and all(a.is_integer or a in integers for a in fact.leaves())
        ]
        self._may_assume = may_assume

    def needs(self, *goals: Polynomial) -> Conditions | None:
        """The fewest conditions under which no goal is negative, or None if there are none."""
        conditions = Conditions()
        for goal in goals:
            found = [one for one in self._proofs(goal) if one is not None]
            if not found:
                return None
            conditions |= min(found, key=len)
        return conditions

    def _proofs(self, goal: Polynomial) -> Iterator[Conditions | None]:
        """Each but the first puts a bound in the place of the newest atom."""
        if goal.number is not None:
            yield Conditions() if goal.number >= 0 else None
            return
        # With no positive term it would hold only by chance, as `offset <= 0` does.
        if not goal.age and any(atoms and n > 0 for atoms, n in goal.terms) and self._may_assume(goal):
            yield Conditions([goal])
        atom = max(goal.atoms)
        if not (factor := goal.factor_of(atom).number):
            return
        for fact in self._facts:
            own = fact.factor_of(atom).number if max(fact.atoms) == atom else None
            if own and own * factor > 0 and not factor % own:
                yield self.needs(goal - fact * (factor // own))
        rest = goal - Polynomial.of([((atom,), factor)])
        bounds = [rest + one * factor for one in atom.operands]
        if atom.text == "%":
            yield self.needs(atom.operands[1] - 1, rest if factor > 0 else bounds[1] - factor)
        elif atom.text in ("min", "max") and atom.operands and (atom.text == "min") == (factor > 0):
            yield self.needs(*bounds)
        elif atom.text in ("min", "max") and atom.operands:
            yield from map(self.needs, bounds)
        elif atom.text.startswith("len(") and factor > 0:
            yield self.needs(rest)


def possible_extents(accesses: Sequence[Access], number: Callable[[Polynomial], int]) -> Iterator[Extents]:
    """Those whose strides are among the factors of what varies. `number` gives a value on entry."""
    strides: set[Polynomial] = set()
    for access in accesses:
        for atom in access.index.atoms:
            stride = access.index.factor_of(atom)
            if atom.age and not stride.age and (value := number(stride)):
                divisor = constant(gcd(*(factor for _, factor in stride.terms)))
                stride *= 1 if value > 0 else -1
                strides |= {stride, divmod(stride, divisor)[0]}
    ordered = sorted((one for one in strides if number(one) > 1), key=lambda one: (-number(one), one))
    for count in range(1, MAX_RANK):
        for chain in combinations(ordered[:_MOST_STRIDES], count):
            divisions = [divmod(a, b) for a, b in pairwise([*chain, constant(1)])]
            if all(not rest.terms and number(extent) > 1 for extent, rest in divisions):
                yield tuple(extent for extent, _ in divisions)


def merit(accesses: Sequence[Access], extents: Extents, may_assume: Callable[[Polynomial], bool]) -> int:
    """How many indices need no division. An axis of fixed length counts only if the kernel walks it."""
    splits = [split(one, extents, may_assume) for one in accesses]
    columns = [*zip(*(one.indices for one in splits))][1:]
    if any(n.number and len({*column}) == 1 and not column[0].age for n, column in zip(extents, columns)):
        return -1
    proved = sum(one.proved for one in splits)
    return -1 if not proved and all(one.number for one in extents) else proved
