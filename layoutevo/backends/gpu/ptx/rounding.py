"""Which products a kernel's code fuses with sums, or leaves for the assembler to fuse.

A compiler that knows more about aliases can share a product, move it out of a loop, or hand a stored one
straight to a later sum. Each can change which product is fused, and so the last bit.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from itertools import accumulate

from layoutevo.backends.gpu.ptx.assembly import Assembly
from layoutevo.backends.gpu.ptx.text import READING, Instruction

_REAL_TYPES = {"f16", "f16x2", "bf16", "bf16x2", "f32", "f64"}
_PASSING_ON = ("mov", "neg", "abs", "selp")
_FUSED = ("fma", "mad")


def round_alike(first: Assembly, second: Assembly) -> bool:
    """For two compilations of one source. It is false where their code does not show it."""
    ours, theirs = _Fusing(first).signature(), _Fusing(second).signature()
    return ours is not None and ours == theirs


class _Fusing:
    def __init__(self, assembly: Assembly) -> None:
        self._written, self._arrays = assembly.written, {one: on for one, on, _ in assembly.accesses}
        self._code = code = [*assembly.reach.instructions]
        self._block = dict(zip(code, accumulate(one.is_labelled or one.kind == "bra" for one in code)))
        self._products: dict[str, set[Instruction]] = defaultdict(set)  # by register
        self._factors: dict[str, set[str]] = defaultdict(set)
        for one in [*filter(_is_real, code)] * 2:  # a loop may carry a value back to its start
            is_product = one.kind == "mul" and "rn" not in one.words
            passed = _union(self._products, one.values) if one.kind in _PASSING_ON else set()
            for target in one.targets:
                self._products[target] |= {one} if is_product else passed
                self._factors[target] |= self._factors_of(one)

    def signature(self) -> set[Hashable] | None:
        """What is fused on each line. Unrolling a loop does not change it."""
        users: dict[Instruction, list[Instruction]] = defaultdict(list)
        for one in (one for one in self._code if one.kind not in _PASSING_ON or not _is_real(one)):
            for product in _union(self._products, one.values):
                users[product].append(one)
        if not all(self._is_settled(product, own) for product, own in users.items()):
            return None
        fused = [one for one in self._code if one.kind in _FUSED and _is_real(one)]
        # Of two products in one sum, either could be the fused one. Their factors must tell them apart.
        pairs = {
            (self._labels(one.operands[1:3]), self._labels(one.operands[3:]))
            for one in fused
            if self._products[one.operands[3]]
        }
        if any(pair[::-1] in pairs for pair in pairs):
            return None
        sums = [one for own in users.values() for one in own if one.kind in ("add", "sub")]
        return {(one.kind, one.line) for one in fused + sums} | pairs

    def _is_settled(self, product: Instruction, users: list[Instruction]) -> bool:
        """The assembler fuses a product whose only use is a sum beside it. Others may go either way."""
        if any(one.kind in ("add", "sub") for one in users):
            return len(users) == 1 and self._block[users[0]] == self._block[product]
        stored_in = {name for one in users for name in self._arrays.get(one, ())}
        return not any(one.kind in READING and stored_in & {*on} for one, on in self._arrays.items())

    def _factors_of(self, one: Instruction) -> frozenset[str]:
        """The constants, parameters and unchanging arrays of which its result is a product."""
        if one.kind in READING and one.space == "param":
            return frozenset(one.operands[1:])
        if one.kind in READING:
            return frozenset(self._arrays.get(one, ())) - self._written
        return self._labels(one.operands[1:] if one.kind in ("mul", *_PASSING_ON) else ())

    def _labels(self, operands: Iterable[str]) -> frozenset[str]:
        return frozenset().union(*(self._factors[one] if one[0] == "%" else {one} for one in operands))


def _is_real(one: Instruction) -> bool:
    return bool(_REAL_TYPES & {*one.words})


def _union(products: Mapping[str, set[Instruction]], registers: Iterable[str]) -> set[Instruction]:
    return {one for name in registers for one in products.get(name, ())}
