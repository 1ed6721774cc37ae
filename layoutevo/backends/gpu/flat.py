"""Axes for the flat buffers of GPU kernels.

A kernel works out a flat offset, which is then turned into indices. So any axes give the right answer, and
the subscripts may be read as loosely as we like.
"""

import ast
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from layoutevo.errors import InputError, brief
from layoutevo.layout import Shape
from layoutevo.layout.shapes import MAX_RANK
from layoutevo.program import Program, Step
from layoutevo.program.axes import Axes, Stated, number

_SMALLEST_BYTES = 4096  # a smaller buffer stays in the first cache in any layout
_DEEPEST, _MOST_TERMS = 8, 256  # these bound the reading of a subscript
_GHOST_CELLS = (0, 1, 2, 4, 6, 8, -1, -2)  # by which an extent may differ from the argument that gives it
_LEAST_CONSTANT_AXIS = 3  # a factor of 2 is more often a step of the loop


class Subscripts(NamedTuple):
    """Those of one buffer, as Python. `definitions` has what the variables and constants were set to."""

    expressions: Sequence[ast.expr]
    definitions: Mapping[str, ast.expr]


class _Term(NamedTuple):
    """A `constant` times some `arguments` times some `indices`."""

    constant: int
    arguments: tuple[str, ...] = ()
    indices: tuple[str, ...] = ()


def whole_numbers(values: Mapping[str, Any]) -> dict[str, int]:
    return {name: int(one) for name, one in values.items() if isinstance(one, int | np.integer)}


def shapes_for(axes: Axes, values: Mapping[str, Any]) -> dict[str, Shape]:
    """Of each flat array among the arguments that its extents divide."""
    names = {**values} | whole_numbers(values)
    each = (Axes({place: extents}).shapes(names) for place, extents in axes.extents.items())
    return {place: shape for found in each for place, shape in found.items()}


def in_rows(flat: Any, *extents: int) -> Any:
    """A view of a flat buffer with these inner axes. Any others give the same answer, only more slowly."""
    inner = 1
    for one in extents:
        inner *= max(int(one), 0)
    fits = inner and not flat.size % inner
    return flat.reshape(-1, *(int(one) if fits else 1 for one in extents))


def with_axes(program: Program, stated: Stated, read: Callable[[Step, str], Subscripts] | None) -> Program:
    """The `stated` axes, and those that the subscripts show, if there is a way to `read` them."""
    flat = {name: one for name, one in program.buffers.items() if len(one.shape) == 1}
    for name in stated.keys() - flat.keys():
        raise InputError(f"{brief(name)} is no flat buffer. {program.name} has {', '.join(flat) or 'none'}.")
    extents: dict[str, dict[str, tuple[str, ...]]] = defaultdict(dict)  # by step and place
    for tie in dict.fromkeys(next((t for t in program.ties if name in t), (name,)) for name in flat):
        uses = [(step, at) for step in program.steps for at, name in step.arrays.items() if name in tie]
        given = next((tuple(stated[name][1:]) for name in tie if name in stated), ())
        is_free = all(
            flat[name].dense and not flat[name].fields and name not in program.aliases for name in tie
        )
        is_wanted = read and flat[tie[0]].nbytes >= _SMALLEST_BYTES
        own = [given or (_found(step, at, read(step, at)) if read and is_wanted else ()) for step, at in uses]
        agreed = _agreed(uses, own) if is_free else []
        if given and not agreed:
            why = "they do not divide its length" if is_free else "it must hold numbers, and share no memory"
            raise InputError(f"{tie[0]} cannot be given the axes {', '.join(given)}: {why}.")
        for (step, place), texts in zip(uses, agreed):
            extents[step.name][place] = texts
    steps = (
        _shaped(step, Axes(extents[step.name])) if extents[step.name] else step for step in program.steps
    )
    return replace(program, steps=tuple(steps))


def _agreed(uses: Sequence[tuple[Step, str]], own: Sequence[tuple[str, ...]]) -> list[tuple[str, ...]]:
    """The extents for each use. One whose own have too few axes takes the numbers of another's."""

    def shape(n: int, texts: tuple[str, ...]) -> Shape:
        step, place = uses[n]
        return shapes_for(Axes({place: texts}), step.outline()).get(place, ()) if texts else ()

    most = max(map(shape, range(len(uses)), own), key=len, default=())
    agreed = [
        texts if len(shape(n, texts)) == len(most) else (*map(str, most[1:]),) for n, texts in enumerate(own)
    ]
    if not all(map(shape, range(len(uses)), agreed)):
        return []
    return [
        tuple(
            _named(int(text), whole_numbers(step.outline()), (0,)) if text.isdecimal() else text
            for text in one
        )
        for (step, _), one in zip(uses, agreed)
    ]


def _shaped(step: Step, axes: Axes) -> Step:
    shapes = shapes_for(axes, step.outline())

    def viewed(values: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        return {name: one.reshape(shapes[name]) if name in shapes else one for name, one in values().items()}

    buffers = {
        step.arrays[at]: replace(step.buffers[step.arrays[at]], shape=shape, order=(*range(len(shape)),))
        for at, shape in shapes.items()
    }
    values, outline = partial(viewed, step.values), partial(viewed, step.outline)
    return replace(step, values=values, outline=outline, buffers=step.buffers | buffers, axes=axes)


def _found(step: Step, place: str, subscripts: Subscripts) -> tuple[str, ...]:
    """The extents of all axes but the first."""
    scalars, size = whole_numbers(step.outline()), step.buffers[step.arrays[place]].shape[0]
    chain: list[tuple[int, set[str]]] = [(size, set())]
    for stride, names in sorted(_strides(subscripts, scalars), key=lambda one: -one[0]):
        if 1 < stride < chain[-1][0] and not chain[-1][0] % stride and len(chain) < MAX_RANK:
            chain.append((stride, names))
    return tuple(
        _named(outer // inner, {name: scalars[name] for name in sorted(names - inner_names)}, _GHOST_CELLS)
        for (outer, names), (inner, inner_names) in zip(chain[1:], [*chain[2:], (1, set())])
    )


def _named(extent: int, scalars: Mapping[str, int], more: Iterable[int]) -> str:
    """By an argument if one gives it, so that the axes hold at other sizes. Later ones are inner."""
    texts = (f"{name} {n:+}".replace("+", "+ ") if n else name for n in more for name in [*scalars][::-1])
    return next((text for text in texts if number(text, scalars) == extent), str(extent))


def _strides(subscripts: Subscripts, scalars: Mapping[str, int]) -> list[tuple[int, set[str]]]:
    """Each with the arguments in it. Of `2 * n` and `n`, the first is only a longer step on the same axis."""
    least: dict[frozenset[str], tuple[int, int]] = {}
    constants = set()
    for expression in subscripts.expressions:
        by_indices: dict[tuple[str, ...], list[_Term]] = defaultdict(list)
        for term in _terms(expression, subscripts.definitions, scalars, 0):
            by_indices[term.indices].append(term)
        for indices, terms in by_indices.items():
            stride = abs(
                sum(one.constant * math.prod(scalars[name] for name in one.arguments) for one in terms)
            )
            names = frozenset(name for one in terms for name in one.arguments)
            if indices and names and stride:
                found = stride, math.gcd(*(one.constant for one in terms))
                least[names] = min(least.get(names, found), found)
            elif indices and stride >= _LEAST_CONSTANT_AXIS and not any("blockIdx" in one for one in indices):
                constants.add(stride)
    innermost = [one for one in constants if all(factor % one == 0 for _, factor in least.values())]
    return [(stride, {*names}) for names, (stride, _) in least.items()] + [(one, set()) for one in innermost]


def _terms(
    node: ast.expr, known: Mapping[str, ast.expr], scalars: Mapping[str, int], depth: int
) -> list[_Term]:
    """Multiplied out. A variable is read through unless it is an index, such as that of the thread."""
    terms = partial(_terms, known=known, scalars=scalars, depth=depth)
    match node:
        case ast.Constant(value=int(constant)):
            return [_Term(constant)]
        case ast.Name(id=name) if name in scalars:
            return [_Term(1, (name,))]
        case ast.Name(id=name) if name in known and depth < _DEEPEST:
            meaning = terms(known[name], depth=depth + 1)
            is_a_thread = any("Idx" in index for one in meaning for index in one.indices)
            if not is_a_thread or any(one.arguments and one.indices for one in meaning):
                return meaning
        case ast.BinOp(left, ast.Add() | ast.Sub() | ast.Mult() as operator, right):
            lefts, rights = terms(left)[:_MOST_TERMS], terms(right)[:_MOST_TERMS]
            if not isinstance(operator, ast.Mult):
                sign = -1 if isinstance(operator, ast.Sub) else 1
                return lefts + [one._replace(constant=sign * one.constant) for one in rights]
            return [
                _Term(a.constant * b.constant, a.arguments + b.arguments, (*sorted(a.indices + b.indices),))
                for a in lefts
                for b in rights
            ]
    return [_Term(1, (), (ast.unparse(node),))]
