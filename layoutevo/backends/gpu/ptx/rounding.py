"""Which products a kernel's code fuses with sums, or leaves for the assembler to fuse."""

from collections.abc import Hashable, Iterable

from layoutevo.backends.gpu.ptx.text import Instruction

_REAL_TYPES = {"f16", "f16x2", "bf16", "bf16x2", "f32", "f64"}
_PASSING_ON = ("mov", "neg", "abs", "selp")


def fusing_of(instructions: Iterable[Instruction]) -> set[Hashable]:
    """Equal for two compilations of one source if they round alike. Unrolling a loop does not change it.

    A compiler that knows more about aliases can hand a stored product straight to a later sum, or move a
    product out of a loop. Either changes the last bit, and shows here by its place in the source.
    """
    real = [one for one in instructions if _REAL_TYPES & {*one.words}]
    products: dict[str, set[str]] = {}
    found: set[Hashable] = {(one.kind, one.spot) for one in real if one.kind in ("fma", "mad")}
    for one in real * 2:  # a loop may carry a product back to its start
        operands = set[str]().union(*(products.get(name, ()) for name in one.values))
        if one.kind in ("add", "sub"):
            found |= {(product, one.spot) for product in operands}
        made = {one.spot} if one.kind == "mul" else operands if one.kind in _PASSING_ON else set()
        for target in one.targets:
            products.setdefault(target, set()).update(made)
    return found
