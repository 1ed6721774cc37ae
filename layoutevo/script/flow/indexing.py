"""Subscripts, attributes and elementwise operations of arrays."""

import ast
from collections.abc import Sequence
from dataclasses import replace
from enum import Enum, auto
from itertools import zip_longest
from typing import Any

from layoutevo.program import known, overlaps
from layoutevo.script.flow.facts import Facts
from layoutevo.script.flow.values import (
    NONE,
    NUMBER,
    TEXT,
    Argument,
    Array,
    Constant,
    Container,
    Elements,
    Kind,
    Order,
    Shape,
    Values,
    arrays_among,
    is_number,
    is_scalar,
)

_MOST_AXES = 8  # so that a loop which adds an axis in each turn comes to an end
_WIDE = {Elements.FLOATS, Elements.WIDE}


class _Index(Enum):
    INTEGER = auto()
    SLICE = auto()
    WHOLE = auto()
    NEW_AXIS = auto()
    ELLIPSIS = auto()
    FIELD = auto()
    MASK = auto()
    OTHER = auto()


def shape_of_rank(rank: int | None) -> tuple[None, ...] | None:
    return None if rank is None or not 0 <= rank <= _MOST_AXES else (None,) * rank


def common(options: set[Any], otherwise: Any = None) -> Any:
    return next(iter(options)) if len(options) == 1 else otherwise


def new_array(node: Any, shape: Any, models: Sequence[Array] = (), **properties: Any) -> Values:
    """One that takes its order from its `models`, unless it has too few axes to have one."""
    if shape == ():
        return {NUMBER}
    ordered = [one for one in models if one.rank not in (0, 1)] if shape is None or len(shape) > 1 else []
    inherited = {
        "elements": Elements.NUMBERS,
        "order": Order.ANY if any(one.order is Order.ANY for one in ordered) else Order.C,
        "is_reordered": any(one.is_reordered for one in ordered),
        "library": next((one.library for one in models if one.library != "numpy"), "numpy"),
    }
    return {Array(node, shape, is_temporary=True, **inherited | properties)}  # type: ignore[arg-type]


def holds_only_numbers(facts: Facts, values: Values) -> bool:
    """Whether NumPy makes an array of numbers of these, and runs no other code for that."""
    return all(
        isinstance(one, Array)
        or is_scalar(one)
        or (isinstance(one, Container) and one.kind not in (Kind.OBJECT, Kind.DICT))
        for one in facts.within(values)
    )


def elementwise(
    facts: Facts, node: Any, operands: Sequence[Values], keeps_floats: bool = True, **properties: Any
) -> Values:
    """An extent is known if an operand has it on every branch, since the others must then fit it."""
    shapes = [_shape_in(values) for values in operands]
    shape: Any = None
    if None not in shapes:
        columns = zip_longest(*(one[::-1] for one in shapes))
        shape = tuple(common({n for n in column if n and n > 1}) for column in columns)[::-1]
    literals = [
        one for one in ast.iter_child_nodes(node) if type(getattr(one, "value", None)) in (int, float)
    ]
    others = [values for values in operands if arrays_among(values)]
    kinds = [{getattr(one, "elements", None) for one in values} for values in others]
    if properties.get("elements") is not Elements.BOOLEANS and any(one <= _WIDE for one in kinds):
        is_real = all(one <= {Elements.FLOATS, Elements.INTEGERS, Elements.BOOLEANS} for one in kinds)
        is_real &= len(others) + len(literals) == len(operands)
        properties |= {"elements": Elements.FLOATS if is_real else Elements.WIDE} if keeps_floats else {}
    return new_array(node, shape, arrays_among(facts.within(set().union(*operands))), **properties)


def _shape_in(values: Values) -> Any:
    """With the extents on which they all agree."""
    if (rank := common({_rank(one) for one in values})) is None:
        return None
    return tuple(common({one.shape[axis] for one in values}) for axis in range(rank))


def check_power(facts: Facts, node: Any, operands: Sequence[Values]) -> None:
    """NumPy has other routines for an exponent that stays the same along the innermost axis in memory."""
    if not (facts.files.may_round or all(is_scalar(one) for values in operands[1:] for one in values)):
        facts.depends_on_order(node, set().union(*operands), "an array of exponents rounds by the order")


def _rank(value: Any) -> int | None:
    return value.rank if isinstance(value, Array) else 0 if is_scalar(value) else None


def view(array: Array, shape: Any, order: Order = Order.ANY) -> Array:
    if shape == ():  # one record
        return replace(array, shape=(), order=order, birthplace=None, is_reordered=False, is_whole=False)
    return replace(array, shape=shape, order=order, birthplace=None, is_whole=False)


def attribute(facts: Facts, node: Any, array: Array, name: str) -> Values | None:
    """None for a method, or for what is not known."""
    if name in known.NUMBER_ATTRIBUTES:
        return {NUMBER}
    if name == "dtype":
        return {TEXT}
    if name == "shape" and array.shape is None:
        return {facts.container(node, Kind.TUPLE, {NUMBER})}
    if name == "shape":
        return {facts.tuple_of(node, [{NUMBER if n is None else Constant(n)} for n in array.shape or ()])}
    if name in ("T", "real", "imag"):
        return {view(array, shape_of_rank(array.rank))}
    if name == "flat" and isinstance(facts.files.parents[node], ast.Subscript | ast.For):
        return {view(array, (None,))}
    return None


def row(array: Array) -> Any:
    """What iteration gives."""
    return _sliced(array, [_Index.INTEGER])


def subscript(facts: Facts, node: ast.Subscript, array: Array) -> Values:
    kinds = _indices(facts, node)
    if kinds == [_Index.FIELD] and facts.files.tape and _is_an_archive(array):  # it reads the array anew
        return {Array(node, is_temporary=True)}
    if kinds == [_Index.FIELD]:
        return {view(array, None)}
    indices = arrays_among(facts.within(_index_values(facts, node)))
    copied = {"elements": array.elements, "order": Order.ANY}
    if kinds == [_Index.MASK]:
        rank = common({one.rank for one in indices})
        shape: Shape = shape_of_rank(array.rank - rank + 1) if array.rank and rank else None
        return new_array(
            node, shape, [array, *indices], **copied | {"order": Order.C} if shape == (None,) else copied
        )
    given = _index_values(facts, node)
    if len(kinds) == 1 and all(
        getattr(one, "elements", None) is Elements.INTEGERS and one.rank for one in given
    ):
        shape = array.shape and (first := _shape_in(given)) and (*first, *array.shape[1:])
        return new_array(
            node, shape if shape and len(shape) <= _MOST_AXES else None, [array, *indices], **copied
        )
    if {_Index.MASK, _Index.OTHER, _Index.FIELD} & {*kinds}:
        return {view(array, None)} | new_array(node, None, [array, *indices], **copied)
    return {_sliced(array, kinds)}


def _is_an_archive(array: Array) -> bool:
    match array.memory:
        case ast.Call(func=ast.Attribute(attr="load"), args=[ast.Constant(str(file))]):
            return not array.is_certain and file.endswith(".npz") and array.shape is None
    return False


def _sliced(array: Array, kinds: list[_Index]) -> Any:
    order = Order.ANY if array.order is Order.ANY else Order.GAPS
    change = kinds.count(_Index.NEW_AXIS) - kinds.count(_Index.INTEGER)
    shape: Shape = None if array.rank is None else shape_of_rank(array.rank + change)
    if shape and array.shape:
        shape = _extents(array.shape, kinds) or shape
    if shape == () and _Index.ELLIPSIS not in kinds and array.elements is not Elements.ANY:
        return NUMBER
    if {*kinds} <= {_Index.SLICE, _Index.WHOLE, _Index.ELLIPSIS}:
        return replace(array, shape=shape, order=order, is_whole=False)
    return view(array, shape, order)


def _extents(shape: tuple[int | None, ...], kinds: list[_Index]) -> tuple[int | None, ...]:
    """An axis that is taken whole keeps its extent. It is empty if there are too many indices."""
    spare = len(shape) - sum(kind not in (_Index.NEW_AXIS, _Index.ELLIPSIS) for kind in kinds)
    if spare < 0 or kinds.count(_Index.ELLIPSIS) > 1:
        return ()
    at = [*kinds, _Index.ELLIPSIS].index(_Index.ELLIPSIS)
    old = iter(shape)
    pairs = [
        (kind, None if kind is _Index.NEW_AXIS else next(old))
        for kind in (*kinds[:at], *[_Index.WHOLE] * spare, *kinds[at + 1 :])
    ]
    return tuple(
        extent if kind is _Index.WHOLE else None for kind, extent in pairs if kind is not _Index.INTEGER
    )


def store(facts: Facts, node: ast.Subscript, array: Array, values: Values) -> None:
    """Where indices repeat, the last value wins, and the order of memory decides which is the last."""
    facts.write(node, {array})
    indices = facts.within(_index_values(facts, node))
    is_listed = any(one.elements is not Elements.BOOLEANS and one.rank != 0 for one in arrays_among(indices))
    if is_listed:
        many = {one for one in arrays_among(facts.within(values | indices)) if one.rank != 1}
        facts.depends_on_order(node, many, "an assignment to a list of indices goes by the order of memory")
    shared = {one for one in arrays_among(values) if one.memory == array.memory and one.rank != 0}
    if shared and _may_cross(facts, node, array):
        facts.depends_on_order(node, {array, *shared}, overlaps.CROSSING)


def _may_cross(facts: Facts, target: ast.Subscript, array: Array) -> bool:
    kinds, statement = _indices(facts, target), facts.files.parents[target]
    is_row = (
        not {_Index.MASK, _Index.OTHER} & {*kinds}
        and kinds.count(_Index.SLICE) + kinds.count(_Index.WHOLE) < 2
    )
    if (
        not is_row
        or getattr(_sliced(array, kinds), "rank", 0) not in (None, 1)
        or isinstance(statement, ast.AugAssign)
    ):
        return False
    if isinstance(statement, ast.Tuple):  # as in `u[0], u[1] = u[1], u[0]`
        sources = getattr(getattr(facts.files.parents[statement], "value", None), "elts", [])
        source = sources[statement.elts.index(target)] if len(sources) == len(statement.elts) else None
    else:
        source = statement.value if isinstance(statement, ast.Assign) else None
    if source is None:
        return True
    bases = [array, *arrays_among(facts.values[overlaps.base_of(source)])]
    have_their_axes = bases[1:] and all(one.birthplace for one in bases)
    is_alike = have_their_axes and overlaps.sliced_axes(target) == overlaps.sliced_axes(source)
    return not (is_alike or overlaps.are_parallel(target, source))


def check_interleaving(
    facts: Facts, node: Any, name: str, output: Argument, inputs: Sequence[Argument]
) -> None:
    """For the ufunc with that name, which writes to a given array."""
    others = [
        one.values for one in inputs if not (one.node and ast.unparse(one.node) == ast.unparse(output.node))
    ]
    for ours in arrays_among(output.values) if not facts.files.may_round else ():
        is_exact = name in overlaps.EXACT_FOR_REALS and ours.elements in (Elements.FLOATS, Elements.INTEGERS)
        shared = [one for values in others for one in arrays_among(values) if one.memory == ours.memory]
        if shared and not is_exact and any(one.order is not Order.C for one in (ours, *shared)):
            facts.depends_on_order(node, {ours, *shared}, overlaps.INTERLEAVING)


def _parts(node: ast.Subscript) -> list[ast.expr]:
    return node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]


def _index_values(facts: Facts, node: ast.Subscript) -> Values:
    return set().union(*(facts.values[part] for part in _parts(node)))


def _indices(facts: Facts, node: ast.Subscript) -> list[_Index]:
    return [_index(part, facts.values[part], len(_parts(node)) > 1) for part in _parts(node)]


def _index(node: ast.expr, values: Values, is_one_of_several: bool) -> _Index:
    if isinstance(node, ast.Slice):
        return _Index.SLICE if node.lower or node.upper or node.step else _Index.WHOLE
    if isinstance(node, ast.Constant) and node.value is ...:
        return _Index.ELLIPSIS
    if isinstance(node, ast.Starred):
        return _Index.OTHER
    if values == {NONE}:
        return _Index.NEW_AXIS
    if all(
        is_number(one) or getattr(one, "shape", None) == () or (one is TEXT and is_one_of_several)
        for one in values
    ):
        return _Index.INTEGER
    if all(one is TEXT or isinstance(getattr(one, "value", None), str) for one in values):
        return _Index.FIELD
    is_mask = all(isinstance(one, Array) and one.elements is Elements.BOOLEANS for one in values)
    return _Index.MASK if is_mask else _Index.OTHER
