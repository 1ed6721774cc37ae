"""Guessing the indices behind a flat subscript, so that `A[i * n + j]` needs no division to find `i`.

The code corrects each guess as it runs, so this may read the source as loosely as it likes.
"""

import ast
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from layoutevo.backends.gpu.flat import Subscripts
from layoutevo.backends.gpu.ptx.text import Edit
from layoutevo.program import CudaProgram

_INTEGER = r"(?:(?:const|unsigned|signed|long|short|int|size_t|ptrdiff_t|u?int(?:32|64)?(?:_t)?|auto)\b\s*)+"
_DEFINITION = re.compile(r"^[ \t]*#[ \t]*define[ \t]+(\w+)(?:\(([^)]*)\))?((?:\\\n|[^\n])*)", re.MULTILINE)
_VALUE = r"((?:[^;,()\n]|\((?:[^;()]|\([^;()]*\))*\))+)"  # up to the end of its declaration or its brackets
_LOOP_HEAD = re.compile(r"\bfor\s*\([^;]*;")  # the first value of a counter is not its meaning
_OPERATORS = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/", ast.Mod: "%", ast.BitAnd: "&"}
_OPERATORS |= {ast.LShift: "<<", ast.RShift: ">>"}
_WHOLE_NUMBERS = (int, np.integer)
_DEEPEST, _MOST_TERMS = 8, 64


class _Unreadable(Exception):
    """The subscript has more than arithmetic in it, which might have effects if it were repeated."""


class _Term(NamedTuple):
    """A constant times some expressions."""

    constant: int
    factors: tuple[str, ...] = ()


def extent_scalars(values: Mapping[str, Any], shapes: Iterable[tuple[int, ...]]) -> dict[str, int]:
    """The whole-number arguments that could be the strides of arrays of these shapes, or their factors."""
    lengths = stride_factors(*shapes)
    return {name: int(n) for name, n in values.items() if isinstance(n, _WHOLE_NUMBERS) and n in lengths}


@lru_cache(maxsize=256)
def stride_factors(*shapes: tuple[int, ...]) -> set[int]:
    return {n for s in shapes for axis in range(1, len(s)) for n in (s[axis], math.prod(s[axis:]))} - {0, 1}


def subscript_edits(
    program: CudaProgram, array: str, shape: Sequence[int], scalars: Mapping[str, int]
) -> tuple[list[Edit], bool]:
    """Edits that pass each subscript through the array's `le_split`, and whether any has guesses."""
    edits: list[Edit] = []
    has_guesses, steps = False, [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    integer = f"le_map_{array}::le_integer"
    for start, end in _subscripts(program, array):
        try:
            reader = _Reader(program.code[:start], scalars, steps)
            subscript = reader.spelled_out(program.code[start:end])
            guesses = [_guess(reader.terms(subscript), steps, axis) for axis in range(len(steps) - 1)]
        except _Unreadable:
            guesses = ["0"]
        more = ""
        if set(guesses) != {"0"}:
            more = _with_constants(subscript, scalars, integer) + "".join(f", {one}" for one in guesses)
            has_guesses = True
        edits += [(start, start, f"le_map_{array}::le_split({integer}(("), (end, end, f")){more})")]
    return edits, has_guesses


def read_subscripts(program: CudaProgram, array: str) -> Subscripts:
    """Wherever that name is indexed or has something added, in device functions too."""
    code, reader = program.code, _MacroReader(program.code, {}, (1,))
    fields = [one.field for one in program.members if one.place == array]
    name = rf"(?:\.|->){fields[0]}" if fields else rf"(?<![\w.])(?<!->){re.escape(array)}"
    texts = [
        code[found.end() : program.closing(found.end(), "[]")] for found in re.finditer(rf"{name}\s*\[", code)
    ]
    texts += re.findall(rf"{name}\s*\+=?{_VALUE}", code)
    definitions = re.findall(rf"(?:\b{_INTEGER}|,\s*)(\w+)\s*={_VALUE}", _LOOP_HEAD.sub("", code))
    definitions += [(found[1], found[3]) for found in _DEFINITION.finditer(code) if found[2] is None]
    definitions += re.findall(r"(?:-D|--define-macro=)\s*(\w+)=(\S+)", " ".join(program.build.options))
    known = {name: node for name, text in definitions if (node := reader.with_macros(text))}
    return Subscripts([*filter(None, map(reader.with_macros, texts))], known)


def _with_constants(subscript: ast.expr, scalars: Mapping[str, int], integer: str) -> str:
    """Text that adds nothing: it takes the subscript away, and adds it with the values of the `scalars`.

    If it was read rightly, the compiler is left with the second, which it can match with the guesses.
    """

    def text(node: ast.expr, values: Mapping[str, object]) -> str:
        match node:
            case ast.BinOp(left=left, op=ast.Add() | ast.Sub() | ast.Mult() as operator, right=right):
                return f"({text(left, values)} {_OPERATORS[type(operator)]} {text(right, values)})"
            case ast.UnaryOp(operand=operand):
                return f"(-{text(operand, values)})"
        return f"{integer}({values.get(_as_c(node), _as_c(node))})"

    given, constant = (
        text(subscript, {name: f"le_given_{name}" for name in scalars}),
        text(subscript, scalars),
    )
    return f" - {given} + {constant}" * (given != constant)


def _subscripts(program: CudaProgram, array: str) -> Iterator[tuple[int, int]]:
    """Those in the kernels themselves, and in macros."""
    stretches = [
        *map(program.body, program.kernel_names),
        *(m.span(3) for m in _DEFINITION.finditer(program.code)),
    ]
    for found in re.finditer(rf"(?<![\w.])(?<!->){re.escape(array)}\s*\[", program.code):
        if any(start <= found.start() < end for start, end in stretches):
            yield found.end(), program.closing(found.end(), "[]")


def _axis_of(term: _Term, steps: Sequence[int]) -> int:
    return next(axis for axis, step in enumerate(steps) if term.constant % step == 0)


def _guess(terms: Sequence[_Term], steps: Sequence[int], axis: int) -> str:
    own = [term for term in terms if term.constant and _axis_of(term, steps) == axis]
    return " + ".join(" * ".join([str(t.constant // steps[axis]), *t.factors]) for t in own) or "0"


class _Reader:
    """Multiplies an expression out. `before` is the code that leads up to it."""

    def __init__(self, before: str, scalars: Mapping[str, int], steps: Sequence[int]) -> None:
        self._before, self._scalars, self._steps = before, scalars, steps
        self._macros = {found[1]: (found[2], found[3]) for found in _DEFINITION.finditer(before)}

    def spelled_out(self, text: str, depth: int = 0) -> ast.expr:
        """With the macros and variables of its sums and products replaced by what they stand for."""
        plain = re.sub(rf"\(\s*{_INTEGER}\)|\bstatic_cast<[^>]*>|(?<=\d)[uUlL]+\b|\\\n", " ", text)
        if depth > _DEEPEST or "++" in plain or "--" in plain:
            raise _Unreadable
        try:
            return self._spelled_out(ast.parse(f"({plain})", mode="eval").body, depth + 1)
        except (SyntaxError, ValueError):
            raise _Unreadable from None

    def terms(self, node: ast.expr) -> list[_Term]:
        match node:
            case ast.Constant(value=int(number)):
                terms = [_Term(number)]
            case ast.Name(id=name) if name in self._scalars:
                terms = [_Term(self._scalars[name])]
            case ast.BinOp(left=left, op=ast.Add(), right=right):
                terms = self.terms(left) + self.terms(right)
            case ast.BinOp(left=left, op=ast.Sub(), right=right):
                terms = self.terms(left) + _times([_Term(-1)], self.terms(right))
            case ast.UnaryOp(op=ast.USub(), operand=operand):
                terms = _times([_Term(-1)], self.terms(operand))
            case ast.BinOp(left=left, op=ast.Mult(), right=right):
                terms = _times(self.terms(left), self.terms(right))
            case _:
                terms = [_Term(1, (_as_c(node),))]
        if len(terms) > _MOST_TERMS:
            raise _Unreadable
        return terms

    def _spelled_out(self, node: ast.expr, depth: int) -> ast.expr:
        match node:
            case ast.BinOp(left=left, op=ast.Add() | ast.Sub() | ast.Mult() as operator, right=right):
                return ast.BinOp(self._spelled_out(left, depth), operator, self._spelled_out(right, depth))
            case ast.UnaryOp(op=ast.USub(), operand=operand):
                return ast.UnaryOp(ast.USub(), self._spelled_out(operand, depth))
            case ast.Call(func=ast.Name(id=name), args=args) if self._macros.get(name, [None])[0]:
                parameters, body = self._macros[name]
                given = dict(zip(re.findall(r"\w+", parameters), map(ast.unparse, args)))
                return self.spelled_out(re.sub(r"\w+", lambda word: given.get(word[0], word[0]), body), depth)
            case ast.Name(id=name) if name not in self._scalars:
                return self._meaning(name, depth) or node
        return node

    def _meaning(self, name: str, depth: int) -> ast.expr | None:
        """A variable is read through if it is a constant, or holds a whole flat index."""
        declared = re.findall(
            rf"(?:\b{_INTEGER}|,\s*){name}\s*=([^;,(]*(?:\([^;]*?\)[^;,(]*)*)[;,]", self._before
        )
        try:
            meaning = self.spelled_out(self._macros[name][1] if name in self._macros else declared[-1], depth)
            terms = self.terms(meaning)
        except (IndexError, _Unreadable):
            return None
        is_flat = any(term.factors and _axis_of(term, self._steps) < len(self._steps) - 1 for term in terms)
        is_constant = not any(term.factors for term in terms)
        is_changed = re.search(rf"(\+\+|--)\s*{name}\b|\b{name}\s*(\+\+|--|[-+*]=)", self._before)
        return meaning if (is_flat or is_constant) and not is_changed else None


class _MacroReader(_Reader):
    """Replaces only the macros that take arguments."""

    def with_macros(self, text: str) -> ast.expr | None:
        try:
            return self.spelled_out(text)
        except _Unreadable:
            return None

    def _meaning(self, name: str, depth: int) -> None:
        return None


def _times(lefts: Sequence[_Term], rights: Sequence[_Term]) -> list[_Term]:
    return [_Term(a.constant * b.constant, a.factors + b.factors) for a in lefts for b in rights]


def _as_c(node: ast.expr) -> str:
    match node:
        case ast.Name() | ast.Constant(value=int()) | ast.Attribute(value=ast.Name()):
            return ast.unparse(node)
        case ast.BinOp(left=left, op=operator, right=right) if type(operator) in _OPERATORS:
            return f"({_as_c(left)} {_OPERATORS[type(operator)]} {_as_c(right)})"
        case ast.Call(func=ast.Name(id="min" | "max" as name), args=args):
            return f"{name}({', '.join(map(_as_c, args))})"
    raise _Unreadable
