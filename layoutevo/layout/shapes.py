"""Array shapes: their text form and their limits."""

import math
import operator
import re
from collections.abc import Sequence
from typing import Any

from layoutevo.errors import InputError, brief

Shape = tuple[int, ...]
ShapeLike = str | int | Sequence[int]
MAX_RANK = 6
MAX_ELEMENTS = 1 << 36
_LONGEST_COMPONENT_AXIS = 9


def parse_shape(given: ShapeLike) -> Shape:
    """Read `2048x2048`, `2048,2048`, `2048×2048`, `2048` or a sequence of extents."""
    try:
        if isinstance(given, str):
            parts = re.split(r"\s*[xX×,*]\s*|\s+", given.strip().strip("()[]").strip().removesuffix(","))
            shape = tuple(int(part) for part in parts)
        else:
            extents: Any = given if isinstance(given, Sequence) else [given]
            shape = tuple(map(operator.index, extents))
    except (TypeError, ValueError):
        raise InputError(f"{brief(given)} is not a shape. Write whole numbers, as in 2048x2048.") from None
    if not 1 <= len(shape) <= MAX_RANK:
        raise InputError(f"The shape {brief(given)} has {len(shape)} axes. Use 1 to {MAX_RANK}.")
    if min(shape) < 1:
        raise InputError(f"The shape {brief(given)} has an extent below 1. Use positive extents.")
    if math.prod(shape) > MAX_ELEMENTS:
        raise InputError(f"The shape {brief(given)} is past the limit of 2^36 elements. Use a smaller one.")
    return shape


def format_shape(shape: Sequence[int]) -> str:
    return "×".join(map(str, shape))


def index_bits(extent: int) -> int:
    """The number of bits in the largest index of an axis."""
    return (extent - 1).bit_length()


def is_flat(shape: Shape) -> bool:
    """Whether the elements lie along one axis, and so have one order."""
    return sum(extent > 1 for extent in shape) <= 1


def has_components(shape: Shape) -> bool:
    """Whether the last axis looks like the few values of one cell, as in 201×201×301×3."""
    return len(shape) > 2 and 1 < shape[-1] <= _LONGEST_COMPONENT_AXIS and shape[-1] < min(shape[:-1])
