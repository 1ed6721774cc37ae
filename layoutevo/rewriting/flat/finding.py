"""Choosing the axes of a kernel's flat buffers, and tying their extents to its arguments."""

import ast
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from layoutevo.errors import InputError
from layoutevo.handover.edit import NoEdit
from layoutevo.handover.functions import Function, Sources, scope_of
from layoutevo.program.axes import Axes, Stated, number
from layoutevo.rewriting.flat.integers import Integers
from layoutevo.rewriting.flat.polynomials import Polynomial, given
from layoutevo.rewriting.flat.reading import Findings, Reading, flat_grids, read
from layoutevo.rewriting.flat.splitting import Extents, merit, possible_extents, split


def find_axes(
    kernel: Any, calls: Sequence[Mapping[str, Any]], roots: Mapping[str, bool], stated: Stated
) -> tuple[Axes, dict[str, NoEdit]]:
    """Axes that hold in all the `calls`, and what kept other buffers flat. `roots` are as in `Findings`."""
    function, obstacles, integers = Function(kernel, Sources()), dict[str, NoEdit](), set[str]()
    scopes = [scope_of(kernel.py_func, with_defaults=True) | {**values} for values in calls]

    def is_integer(text: str) -> bool:
        if found := all(number(text, names) is not None for names in scopes):
            integers.add(text)
        return found

    def holds(text: str) -> bool:
        return all(number(text, names) for names in scopes)

    while roots:
        found = Findings({**roots}, is_integer, lambda one: holds(condition_text(one)), Sources())
        reading = read(function, found)
        returns = returned_buffer(reading)
        for a, b in sorted(found.equal):
            for root in [] if holds(f"{a} == {b}") else [one for one in roots if a == f"{one}.size"]:
                found.obstacles.setdefault(root, function.obstacle(function.node, f"{a} is not {b}"))
        obstacles |= found.obstacles
        extents = {root: _Choice(reading, root, scopes).best(stated) for root in roots}
        if all(extents.values()):
            axes = _axes(reading, extents, integers, returns)
            outer = [one for one in axes.integers if one in scopes[0] and one not in calls[0]]
            return replace(axes, constants={one: int(scopes[0][one]) for one in outer}), obstacles
        roots = {root: is_flat for root, is_flat in roots.items() if extents[root]}
    return Axes(), obstacles


class _Choice:
    """For one buffer, with those that it is exchanged with."""

    def __init__(self, reading: Reading, root: str, scopes: Sequence[Mapping[str, Any]]) -> None:
        self._reading, self._found, self._root, self._scopes = reading, reading.found, root, scopes
        self._tied = {root}
        for _ in self._found.ties:
            self._tied |= {name for tie in self._found.ties if self._tied & {*tie} for name in tie}
        self._accesses = [one for one in reading.accesses() if one.root in self._tied]

    def best(self, stated: Stated) -> Extents:
        found, root = self._found, self._root
        if self._tied & found.obstacles.keys() or not (found.roots[root] or root in found.raveled):
            return ()
        if demanded := {found.reshaped[name] for name in self._tied if name in found.reshaped}:
            return demanded.pop() if len(demanded) == 1 and self._fits(*demanded) else ()
        options = [*filter(self._fits, possible_extents(self._accesses, self._number))]
        if not found.roots[root]:
            axes = range(1, self._scopes[0][root].ndim)
            own = [f"{root}.shape[{axis}]" for axis in axes]
            options += filter(self._fits, [tuple(map(given, filter(found.is_integer, own)))])
        elif texts := next((stated[name] for name in sorted(self._tied) if name in stated), ()):
            return self._stated(texts, options)
        scores = [merit(self._accesses, one, found.may_assume) for one in options]
        best = max(zip(scores, options), key=lambda pair: (pair[0], len(pair[1])), default=(-1, ()))
        return best[1] if best[0] >= 0 or not found.roots[root] else ()

    def _number(self, value: Polynomial) -> int:
        return number(str(value), self._scopes[0]) or 0

    def _fits(self, extents: Extents) -> bool:
        raveled = tuple(name for name in self._tied if not self._found.roots[name])
        axes = Axes(dict.fromkeys(self._tied, tuple(map(str, extents))), raveled)
        return all(map(axes.shapes, self._scopes))

    def _stated(self, texts: Sequence[str], options: Sequence[Extents]) -> Extents:
        """A number is tied to the stride, or else to the argument, that has its value."""
        variables = {**self._reading.variables, **self._reading.arguments}
        known = {name: one for name, one in variables.items() if isinstance(one, Polynomial) and not one.age}
        extents = tuple(parsed(self._reading.kernel, self._found.is_integer, one, known) for one in texts[1:])
        if any(one.age for one in extents) or not self._fits(extents):
            raise InputError(
                f"The axes {', '.join(texts)} do not suit {self._root}, which has "
                f"{self._scopes[0][self._root].size} elements. Give extents that divide that number, as "
                f"integers or by the integers that {self._reading.kernel.name} takes."
            )
        arguments = {self._number(one): one for one in reversed(known.values())}
        tied = tuple(arguments.get(one.number or 0, one) for one in extents)
        alike = [one for one in options if [*map(self._number, one)] == [*map(self._number, extents)]]
        return next(filter(self._fits, [*alike * all(one.number for one in extents), tied, extents]))


def _axes(reading: Reading, extents: Mapping[str, Extents], integers: set[str], returns: str) -> Axes:
    """An integer argument that no index depends on may be of another type in another call."""
    found, texts = reading.found, {root: tuple(map(str, one)) for root, one in extents.items()}
    conditions = conditions_of(reading, extents)
    used = [str(one) for access in reading.accesses() for one in (access.index, *access.facts)]
    words = set(re.findall(r"\w+", " ".join([*used, *conditions, *sum(texts.values(), ())])))
    return Axes(
        texts,
        tuple(root for root, is_flat in found.roots.items() if not is_flat),
        tuple(sorted(one for one in integers if one in words or not one.isidentifier())),
        conditions,
        returns,
    )


def conditions_of(reading: Reading, extents: Mapping[str, Extents]) -> tuple[str, ...]:
    found = reading.found
    needed = found.counts.difference(*extents.values()).union(
        *(split(one, extents[one.root], found.may_assume).conditions for one in reading.accesses())
    )
    return tuple(sorted({*map(condition_text, needed), *(f"{a} == {b}" for a, b in found.equal if a != b)}))


def condition_text(value: Polynomial) -> str:
    """That it is not negative."""
    positive = Polynomial.of(term for term in value.terms if term[1] > 0)
    return f"{positive - value} <= {positive}"


def returned_buffer(reading: Reading) -> str:
    """The flat buffer that a kernel always returns, if any. One that it returns otherwise stays flat."""
    grids = {grid for value in reading.returns.values() for grid in flat_grids(value)}
    root, is_certain = min((one.root for one in grids), default=""), len({*reading.returns.values()}) == 1
    is_certain &= reading.returns.get(reading.function.node.body[-1]) in grids  # type: ignore[call-overload]
    if is_certain and not any(root in tie for tie in reading.found.ties):
        return root
    for node, value in reading.returns.items():
        reading.refuse(value, "hands it out", node)
    return ""


def parsed(
    kernel: Function, is_integer: Callable[[str], bool], text: str, known: Mapping[str, Any] | None = None
) -> Polynomial:
    """Code for an integer on entry. For any other code, the polynomial has an `age`."""
    entry = Integers(kernel, kernel, is_integer, {})
    entry.variables = {**(known or {})} | {name: entry.given(name) for name in kernel.parameters}
    try:
        return entry.number(ast.parse(text.strip(), mode="eval").body)
    except (SyntaxError, ValueError):
        return entry.number(ast.Constant(None))
