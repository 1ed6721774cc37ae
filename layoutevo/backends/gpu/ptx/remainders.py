"""What is known of each register modulo a number. For a pointer, that tells the field of a record."""

import math
from collections.abc import Collection
from functools import reduce
from typing import NamedTuple

from layoutevo.backends.gpu.ptx.text import Function, Instruction, number_in


class Residue(NamedTuple):
    """The value is `remainder` more than a multiple of `modulus`. A modulus of 0 makes it a constant."""

    modulus: int
    remainder: int


_ANY_NUMBER = Residue(1, 0)
_LEAST_WHOLE_BITS = 32  # a narrower integer wraps round in correct programs


class Remainders:
    """The parameters and symbols of `multiples` count as multiples of `modulus`: arrays' starts, strides."""

    def __init__(self, kernel: Function, modulus: int, multiples: Collection[str]) -> None:
        self._modulus, self._multiples = modulus, multiples
        self._set = {name for one in kernel.instructions for name in one.targets}
        self._residues: dict[str, Residue] = {}
        while sum(map(self._follow, kernel.instructions)):
            pass

    def remainder(self, operand: str, offset: int) -> int | None:
        """Of an address, if it is always the same."""
        residue = self._residue(operand) or _ANY_NUMBER
        return None if residue.modulus % self._modulus else (residue.remainder + offset) % self._modulus

    def _residue(self, operand: str) -> Residue | None:
        if operand in self._set:
            return self._residues.get(operand)
        if operand in self._multiples:
            return Residue(self._modulus, 0)
        return _ANY_NUMBER if (number := number_in(operand)) is None else Residue(0, number)

    def _follow(self, one: Instruction) -> bool:
        """Whether anything new was learnt."""
        if not (found := self._result(one) if len(one.targets) == 1 else _ANY_NUMBER):
            return False
        is_new = False
        for target in one.targets:
            old = self._residues.get(target)
            self._residues[target] = _either(old or found, found)
            is_new |= self._residues[target] != old
        return is_new

    def _result(self, one: Instruction) -> Residue | None:
        if one.address:
            is_multiple = one.space == "param" and one.address[0] in self._multiples and not one.address[1]
            return Residue(self._modulus, 0) if is_multiple else _ANY_NUMBER
        if not _keeps_remainders(one):
            return _ANY_NUMBER
        known = [self._residue(operand) for operand in one.operands[1:]]
        if one.kind in ("selp", "min", "max"):
            return reduce(_either, some) if (some := [*filter(None, known[:2])]) else None
        return None if None in known else _computed(one.kind, *filter(None, known))


def _keeps_remainders(one: Instruction) -> bool:
    types = [word for word in one.words[1:] if word[1:].isdecimal()]
    is_whole = all(word[0] in "bsu" and int(word[1:]) >= _LEAST_WHOLE_BITS for word in types)
    return bool(types) and is_whole and not {"hi", "sat"} & {*one.words}


def _computed(kind: str, *operands: Residue) -> Residue:
    match kind, operands:
        case ("mov" | "cvta" | "cvt", (only,)):
            return only
        case ("add", (left, right)):
            return _residue(math.gcd(left.modulus, right.modulus), left.remainder + right.remainder)
        case ("sub", (left, right)):
            return _computed("add", left, _computed("neg", right))
        case ("neg", (only,)):
            return _residue(only.modulus, -only.remainder)
        case ("mul", ((m, r), (n, s))):
            return _residue(math.gcd(m * n, m * s, n * r), r * s)
        case ("mad", (left, right, added)):
            return _computed("add", _computed("mul", left, right), added)
        case ("shl", (value, (0, bits))) if bits >= 0:
            return _computed("mul", value, Residue(0, 1 << bits))
        case ("and", (value, (0, mask))):
            return _residue(max(mask & -mask, 0 if value.remainder else _power_of_two_in(value)), 0)
        case ("or", (value, (0, bits))) if 0 <= bits < _power_of_two_in(value):
            return _computed("add", value, Residue(0, bits & ~value.remainder))
    return _ANY_NUMBER


def _power_of_two_in(value: Residue) -> int:
    return value.modulus & -value.modulus


def _either(left: Residue, right: Residue) -> Residue:
    return _residue(math.gcd(left.modulus, right.modulus, left.remainder - right.remainder), left.remainder)


def _residue(modulus: int, remainder: int) -> Residue:
    return Residue(modulus, remainder % modulus if modulus else remainder)
