"""The index that an edit of the source gives an array in shared memory."""

from collections.abc import Sequence

from layoutevo.layout import Layout
from layoutevo.layout.twists import Swizzle


def rewritten_subscripts(indices: Sequence[str], layout: Layout, division: str) -> str:
    """The new text of the last index, or nothing if it stays. One index counts the elements in C order."""
    is_flat, columns = len(indices) < len(layout.shape), layout.shape[-1]
    row = f"{indices[0]} {division} {columns}" if is_flat else indices[-2]
    if isinstance(layout.twist, Swizzle):
        return f"{indices[-1]} ^ ({row} & {(1 << layout.twist.width) - 1})"
    return f"{indices[0]} + {row} * {layout.pad[-1]}".removesuffix(" * 1") if is_flat else ""
