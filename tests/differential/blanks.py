"""Random text for the blanks in an operation, valid for one shape."""

import math
from random import Random

LOOP_INDICES = "ijkl"


def random_slice(rng: Random, extent: int) -> slice:
    """Bounds may be negative or beyond the end."""
    start, stop = (rng.choice([None, None, rng.randint(-extent - 1, extent + 1)]) for _ in range(2))
    return slice(start, stop, rng.choice([None, None, None, -1, 2, -2, 3]))


def length(part: slice, extent: int) -> int:
    return len(range(extent)[part])


def mostly_filled_slice(rng: Random, extent: int) -> slice:
    """An empty slice on one axis empties the whole view, so it must be rare."""
    while True:
        part = random_slice(rng, extent)
        if length(part, extent) or rng.random() < 0.05:
            return part


def slice_of_length(rng: Random, extent: int, wanted: int) -> slice:
    while True:
        part = random_slice(rng, extent)
        if length(part, extent) == wanted:
            return part


def written(parts: list[slice | int]) -> str:
    def one(part: slice | int) -> str:
        if isinstance(part, int):
            return str(part)
        bounds = (part.start, part.stop, part.step) if part.step else (part.start, part.stop)
        return ":".join("" if bound is None else str(bound) for bound in bounds)

    return ", ".join(map(one, parts))


def element(rng: Random, shape: tuple[int, ...]) -> list[slice | int]:
    return [rng.randrange(-extent, extent) for extent in shape]


def matching_subscripts(rng: Random, shape: tuple[int, ...]) -> tuple[str, str]:
    """Two subscripts that select views of one shape, of at least one axis. They often overlap."""
    first, second = element(rng, shape), element(rng, shape)
    surely_sliced = rng.randrange(len(shape))
    for axis, extent in enumerate(shape):
        if axis == surely_sliced or rng.random() < 0.7:
            part = first[axis] = mostly_filled_slice(rng, extent)
            second[axis] = slice_of_length(rng, extent, length(part, extent))
    if isinstance(first[-1], slice) and rng.random() < 0.15:
        return f"..., {written(first[-1:])}", f"..., {written(second[-1:])}"
    if len(shape) > 1 and rng.random() < 0.15:
        return written(first[:-1]), written(second[:-1])
    return written(first), written(second)


def loops(axes: list[int], outermost: str) -> str:
    """Loops over every element, up to the last colon."""
    return "\n".join(
        f"{'    ' * depth}for {LOOP_INDICES[axis]} in {'range' if depth else outermost}(n{axis}):"
        for depth, axis in enumerate(axes)
    )


def blanks(rng: Random, shape: tuple[int, ...], number: int) -> dict[str, object]:
    """`number` keeps this statement's variables apart from those of the others."""
    axes = list(range(len(shape)))
    at = element(rng, shape)
    return {
        # The three arrays in any order, the result, and two local variables.
        **dict(zip("XYZ", rng.sample("ABC", 3))),
        "r": f"r{number}",
        "t": f"t{number}",
        "u": f"u{number}",
        # Single elements.
        "at": written(at),
        "at2": written(element(rng, shape)),
        "reversed_at": written(at[::-1]),
        "chain": "".join(f"[{index}]" for index in at),
        "flat": rng.randrange(math.prod(shape)),
        # Views. P and Q select the same shape, K and K2 keep every axis, and S is any.
        **dict(zip("PQ", matching_subscripts(rng, shape))),
        "S": matching_subscripts(rng, shape)[0],
        "K": written([mostly_filled_slice(rng, extent) for extent in shape]),
        "K2": written([mostly_filled_slice(rng, 2) for _ in shape]),
        "line": written([*at[:-1], slice(None)]),
        "column": written([slice(None), *at[1:]]),
        "side": min(shape),
        # Loops over all elements, serial or with a parallel first or last axis, and indices for their bodies.
        "nest": loops(rng.sample(axes, len(axes)), "range"),
        "pnest": loops(axes, "prange"),
        "pnest_last": loops(axes[::-1], "prange"),
        "ijk": ", ".join(LOOP_INDICES[axis] for axis in axes),
        "mirror": ", ".join(f"n{axis} - 1 - {LOOP_INDICES[axis]}" for axis in axes),
        # Arithmetic.
        "axis": rng.choice(axes),
        "axes": tuple(rng.sample(axes, len(axes))),
        "c": rng.randint(2, 5),
        "op": rng.choice("+-*"),
        "unary": rng.choice(["abs", "negative", "square"]),
        "binary": rng.choice(["add", "subtract", "multiply"]),
        "reduction": rng.choice(["min", "max", "mean", "argmin", "argmax", "var", "std"]),
    }


def field_blanks(rng: Random, with_attributes: bool) -> dict[str, object]:
    """For arrays of records. NumPy gives fields as attributes only in a recarray."""

    def selected(*names: str) -> str:
        name = rng.choice(names)
        return f".{name}" if with_attributes and rng.random() < 0.5 else f"[{name!r}]"

    return {
        "f": selected("x", "y", "z"),
        "g": selected("x", "y", "z"),
        "whole": selected("id", "n", "k"),
        "vector": selected("pos"),
        "component": rng.randrange(-3, 3),
        "name": repr(rng.choice("xyz")),
    }
