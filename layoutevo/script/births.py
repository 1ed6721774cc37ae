"""Finding the expression in a script that makes each array, by running a copy that reports each result.

An expression is an array's birthplace only if nothing else refers to the array or its memory at that moment.
A copy in another layout can then take its place, and no alias is left behind.
"""

import ast
import builtins
import re
import sys
import weakref
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeGuard

import numpy as np

from layoutevo.capturing.memory import kind_of, owner_of
from layoutevo.handover.source import Span

_HOOK = "__layoutevo_born__"
_COMPILES = re.compile(r"jit|vectorize|stencil|overload|cfunc|intrinsic|cuda\.")
_ARRAYS = (np.ndarray, np.recarray)
_LONGEST_CHAIN = 8
IN_A_LIBRARY = "it is made inside a library"
_SHARED = "it shares memory with another array or a file"
_REARRANGED = "the kernel gets it reshaped, transposed or in part"
_MIXED = "the expression that makes it also makes other things"


@dataclass
class _Life:
    """`chain` has the expressions that an array came out of, innermost first, before any kernel had it."""

    reference: Any
    strides: tuple[int, ...] = ()
    kind: Any = None
    chain: list[int] = field(default_factory=list)
    is_used: bool = False


class Births:
    """`jitted` names the functions that numba compiles, which must stay as they are."""

    def __init__(self, jitted: Collection[str]) -> None:
        self._jitted, self.files = jitted, list[str]()
        self._spans: list[Span] = []
        self._kinds: dict[int, set[Any]] = defaultdict(set)
        self._following: dict[int, set[int]] = defaultdict(set)
        self._living: dict[int, _Life] = {}
        self._alone = self._probe(np.empty(1))
        setattr(builtins, _HOOK, self._born)

    def instrumented(self, source: bytes, file: str) -> ast.Module:
        self.files.append(file)
        tree = _Instrumenter(file, self._spans, self._jitted).visit(ast.parse(source, file))
        return ast.fix_missing_locations(tree)

    def chain_of(self, array: np.ndarray) -> tuple[int, ...] | str:
        """For an array that a kernel got: where it came from, or why that is no help."""
        if not (life := self._living.get(id(owner_of(array)))):
            return IN_A_LIBRARY
        life.is_used = True
        if not life.chain:
            return _SHARED
        is_alike = life.kind == kind_of(array) and _order(life.strides) == _order(array.strides)
        return tuple(life.chain) if is_alike else _REARRANGED

    def birthplace(self, chain: tuple[int, ...]) -> Span | str:
        """The innermost expression, unless a helper has it and makes arrays for several callers."""
        forks = [n + 1 for n, number in enumerate(chain[:-1]) if len(self._following[number]) > 1]
        pure = [number for number in chain[max(forks, default=0) :] if len(self._kinds[number]) == 1]
        return self._spans[pure[0]] if pure else _MIXED

    def _probe(self, value: Any) -> int:
        """What `_born` will count for an array that nothing else refers to."""
        return sys.getrefcount(value)

    def _born(self, number: int, value: Any, holders: int = 0) -> Any:
        """`holders` is 1 for a variable that has just been assigned."""
        if type(value) not in _ARRAYS and not hasattr(type(value), "__cuda_array_interface__"):
            self._kinds[number].add(None)
            return value
        is_alone = sys.getrefcount(value) <= self._alone + holders and _has_memory_to_itself(value)
        # To copy an array that others refer to would part it from them, so such an expression is no place.
        self._kinds[number].add(kind_of(value) if is_alone else None)
        life = self._life(owner_of(value))
        if is_alone and not life.is_used:
            if (life.strides, life.kind) != (value.strides, kind_of(value)):
                life.strides, life.kind, life.chain = value.strides, kind_of(value), []
            for inner in life.chain[-1:]:
                self._following[inner].add(number)
            life.chain = [*life.chain, number][:_LONGEST_CHAIN]
        return value

    def _life(self, owner: np.ndarray) -> _Life:
        key, living = id(owner), self._living
        if key not in living:
            living[key] = _Life(weakref.ref(owner, lambda _: living.pop(key, None)))
        return living[key]


def _order(strides: tuple[int, ...]) -> list[int]:
    return sorted(range(len(strides)), key=lambda axis: -abs(strides[axis]))


def _has_memory_to_itself(array: Any) -> bool:
    if hasattr(array, "gpu_data"):  # numba's, which counts the views of an allocation
        return getattr(getattr(array.gpu_data, "_mem", None), "refct", 0) == 1
    if not isinstance(array, np.ndarray):
        is_owned = type(getattr(getattr(array, "data", None), "mem", None)).__name__ == "PooledMemory"
        return is_owned and (
            array.base is None or (sys.getrefcount(array.base) <= 2 and array.base.base is None)
        )
    while array.base is not None:
        if sys.getrefcount(array.base) > 2:  # the array's reference, and the argument
            return False
        if not isinstance(array.base, np.ndarray):
            return getattr(array.base, "refcount", 0) == 1  # memory that a kernel allocated
        array = array.base
    return bool(array.flags.owndata)


class _Instrumenter(ast.NodeTransformer):
    """Passes the value of each expression that could make an array through the hook."""

    def __init__(self, file: str, spans: list[Span], jitted: Collection[str]) -> None:
        self._file, self._spans, self._jitted = file, spans, jitted

    def visit(self, node: Any) -> Any:
        if self._is_left_alone(node):
            return node
        kept = {
            name: vars(node).pop(name)
            for name in ("decorator_list", "annotation", "returns")
            if name in vars(node)
        }
        self.generic_visit(node)
        vars(node).update(kept)
        if isinstance(node, ast.Call | ast.BinOp | ast.UnaryOp | ast.Compare):
            return self._hooked(node, node)
        if _is_part_of_a_result(node) and isinstance(node.value, ast.Call) and isinstance(node.ctx, ast.Load):
            return self._hooked(node, node)
        if isinstance(node, ast.Assign | ast.AnnAssign | ast.Return) and _is_part_of_a_result(node.value):
            node.value = self._hooked(node.value, node.value)
        match node:
            case ast.Assign(targets=[ast.Tuple(elts=targets) | ast.List(elts=targets)], value=value) if (
                not isinstance(value, ast.Tuple)
            ):
                names = [one for one in targets if isinstance(one, ast.Name | ast.Attribute)]
                read = [ast.parse(ast.unparse(one), mode="eval").body for one in names]
                return [
                    node,
                    *(ast.copy_location(ast.Expr(self._hooked(*pair, 1)), node) for pair in zip(names, read)),
                ]
        return node

    def _is_left_alone(self, node: ast.AST) -> bool:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            decorators = " ".join(ast.unparse(getattr(one, "func", one)) for one in node.decorator_list)
            return (
                bool(_COMPILES.search(decorators)) or f"{Path(self._file).stem}:{node.name}" in self._jitted
            )
        if isinstance(node, ast.Lambda):
            return f"{Path(self._file).stem}:<lambda>" in self._jitted
        return isinstance(node, ast.JoinedStr | ast.pattern)

    def _hooked(self, place: Any, value: Any, holders: int = 0) -> ast.Call:
        self._spans.append(Span.of(self._file, place))
        arguments = [ast.Constant(len(self._spans) - 1), value, ast.Constant(holders)]
        return ast.copy_location(ast.Call(ast.Name(_HOOK, ast.Load()), arguments, []), place)


def _is_part_of_a_result(node: Any) -> TypeGuard[ast.Subscript | ast.Attribute]:
    """Such as `load(file)["u"]`, `data[mask]` or `np.zeros(shape).T`."""
    return isinstance(node, ast.Subscript | ast.Attribute)
