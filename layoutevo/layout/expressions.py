"""A layout's offset as source text. The same expression is valid in C, CUDA and Python."""

from collections.abc import Sequence

from layoutevo.layout.mapping import Run


def term(index: str, runs: Sequence[Run]) -> str:
    """One axis's share of the offset, with a mask and a shift for each run of bits."""
    parts = []
    for n, (shift, width, weight) in enumerate(runs, 1):
        if n == len(runs):
            part = f"({index} >> {shift})" if shift else index
        elif weight % (1 << shift) == 0:
            part, weight = f"({index} & {hex((1 << width) - 1 << shift)})", weight >> shift
        else:
            part = f"(({index} >> {shift}) & {hex((1 << width) - 1)})"
        parts.append(part if weight == 1 else f"{part} * {weight}")
    return " + ".join(parts) or f"{index} * 0"


def index_names(rank: int) -> str:
    return "ijklmn"[:rank]


def terms(runs: Sequence[Sequence[Run]]) -> list[str]:
    return [term(index, axis) for index, axis in zip(index_names(len(runs)), runs)]


def cuda_index_type(size: int) -> str:
    """The narrowest type that holds every offset. Signed lets the compiler fold more."""
    return "int" if size <= 1 << 31 else "unsigned" if size <= 1 << 32 else "long long"
