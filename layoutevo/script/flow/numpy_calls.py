"""The functions of NumPy and CuPy that are on the lists, and the methods of their arrays."""

import ast
from collections.abc import Sequence
from dataclasses import replace
from itertools import combinations
from typing import Any

import numpy as np

from layoutevo.program import known
from layoutevo.script.flow.facts import Facts
from layoutevo.script.flow.indexing import (
    check_interleaving,
    check_power,
    common,
    elementwise,
    holds_only_numbers,
    new_array,
    shape_of_rank,
    view,
)
from layoutevo.script.flow.values import (
    NONE,
    NUMBER,
    TEXT,
    UNKNOWN,
    Argument,
    Array,
    Call,
    Constant,
    Container,
    Elements,
    Kind,
    Library,
    Order,
    Values,
    are_arrays,
    arrays_among,
    constant_of,
    is_number,
    is_of,
)

_EXACT_SUMS = {(Elements.BOOLEANS, "sum"), (Elements.BOOLEANS, "mean"), (Elements.INTEGERS, "sum")}
_WORST_DTYPES = {Elements.FLOATS: float, Elements.INTEGERS: float, Elements.WIDE: complex}
_KEEPING_FLOATS = known.ADDING_IN_TURN | {"min", "max", "amin", "amax", "ptp"}
_COMPARING = ("is", "logical_", "equal", "not_equal", "less", "greater", "signbit")
OBJECT_TYPES = {Library("builtins.object"), Library("numpy.object_"), Constant("O"), Constant("object")}
_VIEWING = (
    known.RESHAPING | known.PERMUTING | {"asarray", "array", "astype"}
)  # may hide that it is a file's map


class NumpyCall:
    """One call. A method has its array as the first argument. `library` is `numpy`, `cupy` or `numba`."""

    def __init__(self, facts: Facts, call: Call, name: str, library: str, is_method: bool = False) -> None:
        self._facts, self._call, self._name, self._is_method = facts, call, name, is_method
        self._node, self._library = call.node, library
        self._first = call.given(0) or set()

    def result(self) -> Values | None:
        """None if the function, or this way to call it, is not known."""
        call, name = self._call, self._name
        extra = {"out"} if name in known.ELEMENTWISE else {"copy"} if name in ("astype", "array") else set()
        if (
            call.spreads
            or len(call.positional) > known.POSITIONAL.get(name, len(call.positional))
            or not (call.positional or "shape" in call.keywords)
            or call.keywords.keys() - known.HARMLESS_KEYWORDS - extra
            or call.values & OBJECT_TYPES
            or (
                name in _VIEWING
                and any(one.memory in self._facts.shared for one in arrays_among(self._first))
            )
        ):
            return None
        if name not in known.BLIND_IN_KERNELS and self._facts.is_compiled(self._node):
            self._facts.depends_on_order(self._node, call.values, f"numba's `{name}` may depend on the order")
        if name in known.ALLOCATING:
            return self._allocated()
        if name in known.OF_FIXED_RANK:
            has_ends = name.endswith("space") and any(
                is_of(one, Kind.LIST, Kind.TUPLE) for one in call.values
            )
            rank = None if has_ends or arrays_among(call.values) else known.OF_FIXED_RANK[name]
            return self._ordered(self._new(shape_of_rank(rank), arrays_among(call.values)))
        if name in known.PARSING_ARRAYS:
            return self._new(None, elements=self._elements(1), order=Order.ANY)
        data = {one for one in call.values if not isinstance(one, Library) or not _is_type(one)}
        if not holds_only_numbers(self._facts, data):
            return None
        if name in known.ALLOCATING_ALIKE or name in known.COPYING or name == "asarray":
            return self._copied()
        if name in known.ELEMENTWISE:
            return self._elementwise()
        if name in known.SELECTING | known.ADDING or self._is_norm_along_an_axis:
            return self._reduced()
        return self._other()

    @property
    def _is_norm_along_an_axis(self) -> bool:
        return (
            self._name == "linalg.norm" and len(self._call.positional) == 1 and "axis" in self._call.keywords
        )

    def _new(self, shape: Any, models: Any = (), **properties: Any) -> Values:
        own = {"library": self._library} if self._library != "numpy" or not models else {}
        return new_array(self._node, shape, models, **own | properties)

    def _ordered(self, made: Values) -> Values:
        """An `order` that is given, or that is the default of the method `copy`, is not inherited."""
        order = self._call.given(None, "order")
        letter = constant_of(order) if order else "C" if self._is_method and self._name == "copy" else "K"
        changes: dict[str, Any] = {"order": Order.C if letter == "C" else Order.ANY}
        changes |= {"is_reordered": False} if letter in ("C", "F") else {}
        return {replace(one, **changes) if letter != "K" and isinstance(one, Array) else one for one in made}

    def _elements(self, position: int, otherwise: Elements = Elements.FLOATS) -> Elements:
        if not (dtypes := self._call.given(position, "dtype")):
            return otherwise
        names = {
            one.name.rpartition(".")[2] if isinstance(one, Library) else constant_of({one}) for one in dtypes
        }
        if names <= known.FLOAT_TYPES:
            return Elements.FLOATS
        if all(
            isinstance(one, str) and one in known.SCALAR_TYPES | {"int"} and "int" in one for one in names
        ):
            return Elements.INTEGERS
        return Elements.NUMBERS if names <= known.SCALAR_TYPES | known.FLOAT_TYPES | {"int"} else Elements.ANY

    def _allocated(self) -> Values | None:
        fill = self._call.given(1, "fill_value") if self._name == "full" else set()
        dtypes = self._call.given(known.ALLOCATING[self._name] - 1, "dtype") or set()
        is_numeric = all(is_number(one) or isinstance(one, Array) for one in fill or ())
        if not is_numeric or (OBJECT_TYPES | {UNKNOWN}) & self._facts.within(dtypes):  # it could hold arrays
            return None
        elements = self._elements(
            known.ALLOCATING[self._name] - 1, Elements.NUMBERS if fill else Elements.FLOATS
        )
        shapes = shapes_given(self._facts, self._call.given(0, "shape") or set())
        return self._ordered({one for shape in shapes for one in self._new(shape, elements=elements)})

    def _copied(self) -> Values | None:
        name, made, keywords = self._name, set(), self._call.keywords
        if NONE in self._facts.within(self._first):  # an array of objects
            return None
        position = known.ALLOCATING_ALIKE.get(name, 2) - 1 if name != "roll" else len(self._call.positional)
        for model in self._first:
            models = arrays_among(self._facts.within({model}))
            is_whole = isinstance(model, Array) and "shape" not in keywords
            elements = self._elements(position, model.elements if is_whole else Elements.ANY)
            library = {"library": "numpy"} if name in ("asnumpy", "get", "copy_to_host") else {}
            shape = model.shape if is_whole else None
            made |= self._new(shape or None, models, elements=elements, **library)
        if name == "asarray" or "copy" in keywords:
            if "order" in keywords:
                self._facts.depends_on_order(
                    self._node, self._first, "whether it is copied depends on its order"
                )
            is_upload = self._library == "cupy" and not self._is_method
            same = {one for one in arrays_among(self._first) if not (is_upload and one.library == "numpy")}
            return self._ordered(made) | same
        if name == "asnumpy":  # it makes no copy of what is on the host already
            made |= {one for one in arrays_among(self._first) if one.library == "numpy"}
        if name == "roll" and len(self._call.positional) < 3 and "axis" not in keywords:
            return {replace(one, order=Order.ANY) for one in made}
        return self._ordered(made)

    def _elementwise(self) -> Values | None:
        if self._name == "where" and len(self._call.positional) == 1:
            return {self._facts.container(self._node, Kind.TUPLE, self._new((None,)))}
        if self._name in ("power", "pow"):
            check_power(self._facts, self._node, [one.values for one in self._call.positional])
        if out := (self._call.given(None, "out") or set()) - {NONE}:
            if not are_arrays(out):
                return None
            self._facts.write(self._node, out)
            check_interleaving(
                self._facts, self._node, self._name, self._call.keywords["out"], self._call.positional
            )
            return out
        operands = [one.values for one in self._call.positional]
        operands += [one.values for key, one in self._call.keywords.items() if key not in ("dtype", "axis")]
        is_test = self._name.startswith(("is", "logical_"))
        properties = {"elements": Elements.BOOLEANS} if is_test else {}
        keeps_floats = not (self._name.startswith((*_COMPARING, "where")) or "dtype" in self._call.keywords)
        made = self._ordered(elementwise(self._facts, self._node, operands, keeps_floats, **properties))
        if self._name == "diff":  # it shortens an axis
            made = {
                replace(one, shape=shape_of_rank(one.rank)) if isinstance(one, Array) else one for one in made
            }
        return made | {*filter(self._may_give_itself, arrays_among(self._first))}

    def _may_give_itself(self, array: Array) -> bool:
        """NumPy makes no copy of real numbers to conjugate, of integers to round, or for no differences."""
        if self._name in ("round", "around"):
            return array.elements is not Elements.FLOATS
        if self._name == "diff":
            return bool(count := self._call.given(1, "n")) and not constant_of(count)
        return self._is_method and self._name in ("conj", "conjugate")

    def _reduced(self) -> Values:
        axes, made, restored = self._call.given(1, "axis") or {NONE}, set(), {}
        if self._name not in known.SELECTING and not all(map(self._is_exact_sum, self._first)):
            reason = f"`{self._name}` rounds by the order of memory"
            restored = add_in_order(self._facts, self._call.positional[:1], self._node, reason)
        keeps_axes = self._call.keywords.get("keepdims")
        for model, axis in ((model, axis) for model in self._first for axis in axes):
            shape: Any = () if axis == NONE and not keeps_axes else None
            if isinstance(model, Array) and model.shape and (listed := self._axes(axis)):
                shape = self._reduced_shape(model.shape, listed, keeps_axes)
            is_wide = (
                getattr(model, "elements", None) in (Elements.FLOATS, Elements.WIDE)
                and "dtype" not in self._call.keywords
            )
            elements = {"elements": model.elements} if is_wide and self._name in _KEEPING_FLOATS else {}
            made |= self._new(shape, arrays_among(self._facts.within({model})), **restored | elements)
        return made

    def _axes(self, axis: Any) -> tuple[int | None, ...] | None:
        """None for one that is not known, and in place of all if their number is not."""
        return (_extent({axis}),) if is_number(axis) else _shape(self._facts, axis)

    def _reduced_shape(self, shape: tuple[int | None, ...], axes: Any, keeps_axes: Argument | None) -> Any:
        if keeps_axes and getattr(keeps_axes.node, "value", None) is not True:
            return None
        if not all(axis is not None and -len(shape) <= axis < len(shape) for axis in axes):
            return shape_of_rank(len(shape) - len(axes) * (not keeps_axes))
        reduced = {axis % len(shape) for axis in axes}
        return tuple(
            None if n in reduced else one for n, one in enumerate(shape) if keeps_axes or n not in reduced
        )

    def _is_exact_sum(self, array: Any) -> bool:
        """Whole numbers do not round, and a short axis is added up in the same order either way."""
        if (
            not isinstance(array, Array)
            or self._name not in known.ADDING_IN_TURN
            or "dtype" in self._call.keywords
        ):
            return False
        if (array.elements, self._name) in _EXACT_SUMS:
            return True
        axis = constant_of(self._call.given(1, "axis"))
        if not (isinstance(axis, int) and array.shape and -len(array.shape) <= axis < len(array.shape)):
            return False
        dtype, length = _WORST_DTYPES.get(array.elements), array.shape[axis]
        is_numpys = array.library == "numpy" and not self._facts.is_compiled(self._node)
        return bool(is_numpys and dtype and length and known.adds_in_turn(np.dtype(dtype), length))

    def _joined_shape(self) -> Any:
        """For a list that is written out, of arrays that are alike."""
        items = getattr(self._call.positional[0].node, "elts", ())
        rank = common({getattr(one, "rank", None) for item in items for one in self._facts.values[item]})
        if not rank or any(isinstance(one, ast.Starred) for one in items):
            return None
        axis = constant_of(self._call.given(1, "axis") or {Constant(0)})
        axis = {("stack", rank): axis, ("column_stack", 1): 1, ("dstack", 2): 2}.get((self._name, rank))
        if isinstance(axis, int) and (shape := shape_of_rank(rank + 1)):
            return tuple(len(items) if n == axis % len(shape) else None for n in range(len(shape)))
        return (
            shape_of_rank(rank)
            if self._name in ("concatenate", "hstack", "vstack")
            and rank > 1
            and axis is None
            and NONE not in self._call.values
            else None
        )

    def _other(self) -> Values | None:
        facts, name, node = self._facts, self._name, self._node
        arrays, models = arrays_among(self._first), arrays_among(facts.within(self._call.values))
        if "order" in self._call.keywords:
            return None
        if name in known.PERMUTING and are_arrays(self._first):
            return {view(one, shape_of_rank(one.rank)) for one in arrays}
        if name in known.RESHAPING and are_arrays(self._first):
            return self._reshaped(arrays)
        if name == "fill" and self._is_method:
            facts.write(node, self._first)
            return {NONE}
        if name == "shape":
            return {facts.container(node, Kind.TUPLE, {NUMBER})}
        if name == "tolist":
            return {facts.container(node, Kind.DATA, set())}
        if name == "unravel_index" and not arrays:
            return {facts.container(node, Kind.TUPLE, {NUMBER})}
        if name in known.DESCRIBING and name != "unravel_index":
            return {TEXT if name in ("tobytes", "array2string") else NUMBER}
        if name in known.JOINING and "dtype" not in self._call.keywords:
            shape = (None,) if name == "flatten" else self._joined_shape()
            is_c = name == "flatten" or (shape and all(one.order is not Order.ANY for one in models))
            is_floats = shape and all(one.elements is Elements.FLOATS for one in models)
            elements = Elements.FLOATS if is_floats else Elements.ANY
            return self._new(shape, models, elements=elements, order=Order.C if is_c else Order.ANY)
        if name not in known.READING and name not in known.READING_TO_SEVERAL:
            return None
        restored = add_in_order(facts, self._call.arguments, node, f"`{name}` may go by the order of memory")
        if name == "meshgrid":
            made = self._new(shape_of_rank(len(self._call.positional)))
        else:
            made = self._new(None, models, order=Order.ANY, is_certain=name != "gradient", **restored)
        return (
            {facts.container(node, Kind.TUPLE, made)}
            if name in ("meshgrid", "histogram", "nonzero")
            else made
        )

    def _reshaped(self, arrays: list[Array]) -> Values:
        """The result counts as a view, since it may be one."""
        self._facts.depends_on_order(
            self._node, self._first, f"whether `{self._name}` gives a view or a copy depends on the order"
        )
        rest = [one.values for one in self._call.positional[1:]]
        shapes: set[Any] = {(None,)} if self._name == "ravel" else {None}
        if self._name == "reshape" and rest:
            shapes = shapes_given(self._facts, rest[0]) if len(rest) == 1 else {tuple(map(_extent, rest))}
        made = set()
        for one, shape in ((one, shape) for one in arrays for shape in shapes):
            if self._name.startswith("as"):
                order = Order.C if self._name == "ascontiguousarray" else Order.ANY
                made.add(replace(one, order=order, shape=one.shape or None, birthplace=None))
            else:
                is_c = one.order is Order.C and self._name != "view"
                elements = Elements.ANY if self._name == "view" else one.elements
                shape = tuple(n if n and n > 0 else None for n in shape) if shape else None
                reshaped = view(one, shape, Order.C if is_c else Order.ANY)
                made.add(replace(reshaped, elements=elements, is_whole=one.is_whole))
        return made


def _is_integer_type(value: Any) -> bool:
    return isinstance(value, Library) and "int" in value.name.rpartition(".")[2]


def _is_type(value: Library) -> bool:
    return value.name.rpartition(".")[2] in known.SCALAR_TYPES | {"int", "float", "complex"}


def shapes_given(facts: Facts, values: Values) -> set[Any]:
    """The shapes that a `shape` or `size` argument may stand for."""
    return {_shape(facts, one) for one in values}


def _shape(facts: Facts, value: Any) -> Any:
    if isinstance(value, Container) and value.length:
        return tuple(_extent(facts.load(None, value, axis)) for axis in range(value.length))
    return (None,) if is_number(value) else None


def _extent(values: Values) -> int | None:
    return extent if isinstance(extent := constant_of(values), int) else None


def drawn_at_random(facts: Facts, call: Call, name: str, library: str) -> Values | None:
    if call.spreads or "out" in call.keywords or arrays_among(facts.within(call.values)):
        return None
    if name in ("rand", "randn"):
        shapes: set[Any] = {tuple(_extent(one.values) for one in call.positional)}
    elif name in known.RANDOM_SIZES and len(call.positional) <= known.RANDOM_SIZES[name] + 2:
        size = call.given(known.RANDOM_SIZES[name], "size")
        shapes = shapes_given(facts, size) if size else {() if all(map(is_number, call.values)) else None}
    else:
        return None
    may_be_boolean = not all(map(_is_integer_type, call.given(3, "dtype") or ()))
    is_whole = name in ("integers", "randint", "poisson", "binomial")
    elements = (
        Elements.INTEGERS
        if is_whole and not may_be_boolean
        else Elements.NUMBERS
        if is_whole
        else Elements.FLOATS
    )
    return {
        one for shape in shapes for one in new_array(call.node, shape, elements=elements, library=library)
    }


def loaded(facts: Facts, call: Call) -> Values:
    """`np.load`, which gives the order that the file has."""
    if call.spreads or (call.given(1, "mmap_mode") or {NONE}) != {NONE}:
        facts.shared.add(call.node)
    is_private = call.node not in facts.shared
    is_one_array = str(constant_of(call.given(0, "file"))).endswith(".npy")
    return {Array(call.node, is_temporary=is_private, is_certain=is_private and is_one_array)}


def add_in_order(facts: Facts, arguments: Sequence[Argument], user: Any, reason: str) -> dict[str, Any]:
    """For a use whose rounding goes by the order of memory. It gives the properties of the result."""
    if facts.files.may_round:
        return {}
    read_in_order(facts, arguments, user, reason)
    return {"is_reordered": False}


def read_in_order(facts: Facts, arguments: Sequence[Argument], user: Any, reason: str) -> None:
    """For a use that only reads. It can be given copies in C order, if that is what it had.

    Two copies of one array would not do: `a @ a.T` has a routine of its own, and a pickle keeps them as one.
    """
    found = [_parts_to_restore(facts, *one) for one in arguments]
    parts = [one for some in found for one in some or ()]
    pairs = combinations(({one.memory for one in facts.values[part]} for part in parts), 2)
    if None in found or facts.is_compiled(user) or any(first & second for first, second in pairs):
        facts.depends_on_order(user, set().union(*(one.values for one in arguments)), reason)
    else:
        facts.to_restore |= dict.fromkeys(parts, user)


def _parts_to_restore(facts: Facts, node: Any, values: Values) -> list[ast.expr] | None:
    if not facts.is_reordered(values):
        return []
    is_c = [isinstance(one, Array) and one.order is Order.C and one.rank for one in values]
    if node and all(is_c) and common({one.library for one in values}) in ("numpy", "cupy"):
        return [node]
    match node:
        case ast.Subscript(value=whole) | ast.Attribute(value=whole, attr="T" | "real" | "imag"):
            indices = ast.walk(node.slice) if isinstance(node, ast.Subscript) else ()
            if not are_arrays(facts.values[whole]) or any(
                facts.is_reordered(facts.values[one]) for one in indices
            ):
                return None
            inner = [whole]
        case ast.Tuple(elts=items) | ast.List(elts=items) | ast.Dict(values=items):
            inner = items
        case _:
            return None
    found = [_parts_to_restore(facts, one, facts.values[one]) for one in inner]
    return None if None in found else [one for parts in found for one in parts or ()]
