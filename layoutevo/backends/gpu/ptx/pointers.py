"""Which array each register of a kernel may point into, and which pointers get out of sight.

A pointer may be copied, moved by a number, compared with another into the same array, and be the address of
a load, a store or an atomic. Whatever is not on that list lets it escape.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from itertools import product

from layoutevo.backends.gpu.ptx.text import Function, Instruction, number_in

Origin = tuple[str, int]
"""An array, and how often its address is part of a value: 1 for a pointer, and -1 on the way to a length."""
NO_ARRAY: Origin = ("", 0)
OTHER_MEMORY: Origin = ("", 1)  # a variable that nobody asked about, such as the stack
_CHOICES = ("mov", "cvta", "selp", "min", "max")
_WHOLE_ADDRESS = {False: 8, True: 4}  # bytes, by whether it is in shared memory


class Pointers:
    """`arrays` has the name of the array behind each parameter or symbol. Symbols are in shared memory."""

    def __init__(self, kernel: Function, arrays: Mapping[str, str]) -> None:
        self._arrays = arrays
        self._shared = {name for source, name in arrays.items() if source not in kernel.parameters}
        self._set = {name for one in kernel.instructions for name in one.targets}
        self._origins: dict[str, set[Origin]] = defaultdict(set)
        self.escapes: dict[str, Instruction] = {}
        """The first instruction by which each array does."""
        # At first a register of no origin may yet turn out to be a pointer. In the end it is a number.
        for self._is_settled in (False, True):
            while sum(map(self._follow, kernel.instructions)):
                pass

    def origins(self, operand: str) -> set[Origin]:
        if operand in self._set:
            return self._origins[operand]
        if operand in self._arrays:
            return {(self._arrays[operand], 1)}
        return {OTHER_MEMORY if operand[:1].isalpha() or operand[:1] in "_$" else NO_ARRAY}

    def is_register(self, operand: str) -> bool:
        return operand in self._set

    def arrays_at(self, operand: str) -> list[str]:
        return sorted({name for name, _ in self.origins(operand) if name})

    def _follow(self, instruction: Instruction) -> bool:
        """Whether anything new was learnt."""
        found, is_new = self._result(instruction), False
        for target in instruction.targets:
            is_new |= not found <= self._origins[target]
            self._origins[target] |= found
        return is_new

    def _result(self, one: Instruction) -> set[Origin]:
        if one.address:
            return self._accessed(one, *one.address)
        sources = one.operands[1:]
        is_plain = not any("{" in operand or "[" in operand for operand in one.operands)
        if is_plain and (one.kind in _CHOICES or (one.kind == "cvt" and _has_only_integers(one))):
            return self._whole(one, self._chosen(one, sources[:2]))
        if is_plain and one.kind in ("add", "sub") and "cc" not in one.words:
            right = self.origins(sources[1])
            return self._sum(one, self.origins(sources[0]), _negated(right) if one.kind == "sub" else right)
        if is_plain and one.kind == "mad" and {"lo", "wide"} & {*one.words} and "cc" not in one.words:
            self._escape(one, sources[:2])
            return self.origins(sources[2])
        if one.kind in ("neg", "not"):
            return _negated(self.origins(sources[0]))
        if not self._is_harmless_test(one, sources):
            self._escape(one, one.values)
        # A pointer that was rounded is lost, but still leads into its own array and no other.
        rounded = {(name, 1) for name in self.arrays_at(sources[0])} if one.kind in ("and", "or") else None
        return rounded or {NO_ARRAY}

    def _accessed(self, one: Instruction, base: str, offset: int) -> set[Origin]:
        self._escape(one, one.values)
        if one.space == "param":
            is_pointer = base in self._arrays and one.kind == "ld"
            if is_pointer and not offset and one.width == _WHOLE_ADDRESS[False]:
                return self.origins(base)
            self._escape(one, [base])
        elif any(count < 0 for _, count in self.origins(base)):
            self._escape(one, [base])
        return {NO_ARRAY}

    def _chosen(self, one: Instruction, operands: Iterable[str]) -> set[Origin]:
        """A null pointer is never followed, so it is no alternative to a real one."""
        self._escape(one, [name for name in operands if self._is_parameter(name)])
        return set().union(*(self.origins(name) for name in operands if number_in(name) != 0))

    def _whole(self, one: Instruction, origins: set[Origin]) -> set[Origin]:
        sizes = [int(word[1:]) // 8 for word in one.words if word[1:].isdecimal()]
        for name, _ in origins:
            if name and min(sizes, default=0) < _WHOLE_ADDRESS[name in self._shared]:
                self.escapes.setdefault(name, one)
        return origins

    def _sum(self, one: Instruction, lefts: set[Origin], rights: set[Origin]) -> set[Origin]:
        sums = set()
        for left, right in product(lefts or {NO_ARRAY}, rights or {NO_ARRAY}):
            if NO_ARRAY in (left, right):
                sums.add(left if right == NO_ARRAY else right)
            elif left[0] == right[0] and left[1] == -right[1]:
                sums.add(NO_ARRAY)
            else:
                for name in filter(None, (left[0], right[0])):
                    self.escapes.setdefault(name, one)
        return sums if (lefts and rights) or self._is_settled else sums - {NO_ARRAY}

    def _is_harmless_test(self, one: Instruction, sources: tuple[str, ...]) -> bool:
        """Whether its answer is the same wherever the arrays lie, as long as they lie in global memory."""
        if one.kind == "isspacep":
            return self._shared.isdisjoint(self.arrays_at(sources[0]))
        return one.kind == "setp" and len(self._chosen(one, sources[:2])) == 1

    def _is_parameter(self, name: str) -> bool:
        return name in self._arrays and self._arrays[name] not in self._shared

    def _escape(self, one: Instruction, operands: Iterable[str]) -> None:
        for operand in operands:
            for name in self.arrays_at(operand):
                self.escapes.setdefault(name, one)


def _negated(origins: set[Origin]) -> set[Origin]:
    return {(name, -count) for name, count in origins}


def _has_only_integers(one: Instruction) -> bool:
    return all(word[0] in "us" and word[1:].isdecimal() for word in one.words[1:])
