"""The functions of NumPy and CuPy that are on the lists, and the methods of their arrays."""

import ast
from collections.abc import Sequence
from dataclasses import replace
from itertools import combinations
from typing import Any

from layoutevo.program import known
from layoutevo.script.flow.facts import Facts
from layoutevo.script.flow.indexing import (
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
        if name in known.SELECTING | known.ADDING:
            return self._reduced()
        return self._other()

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
            return self._ordered(made) | {*arrays_among(self._first)}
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
            return out
        operands = [one.values for one in self._call.positional]
        operands += [one.values for key, one in self._call.keywords.items() if key not in ("dtype", "axis")]
        is_test = self._name.startswith(("is", "logical_"))
        properties = {"elements": Elements.BOOLEANS} if is_test else {}
        made = self._ordered(elementwise(self._facts, self._node, operands, **properties))
        return made | {*filter(self._may_give_itself, arrays_among(self._first))}

    def _may_give_itself(self, array: Array) -> bool:
        """NumPy makes no copy of real numbers to conjugate, of integers to round, or for no differences."""
        if self._name in ("round", "around"):
            return array.elements is not Elements.FLOATS
        if self._name == "diff":
            return bool(count := self._call.given(1, "n")) and not constant_of(count)
        return self._is_method and self._name in ("conj", "conjugate")

    def _reduced(self) -> Values:
        axes, made = self._call.given(1, "axis") or {NONE}, set()
        is_restored = self._name in known.ADDING and not all(map(self._is_exact_sum, self._first))
        if is_restored:
            read_in_order(
                self._facts,
                self._call.positional[:1],
                self._node,
                f"`{self._name}` rounds by the order of memory",
            )
        for model, axis in ((model, axis) for model in self._first for axis in axes):
            is_known = isinstance(model, Array) and model.rank and is_number(axis)
            shape = () if axis == NONE else shape_of_rank(model.rank - 1) if is_known else None
            models = arrays_among(self._facts.within({model}))
            properties = {"is_reordered": False} if is_restored else {}
            made |= self._new(None if "keepdims" in self._call.keywords else shape, models, **properties)
        return made

    def _is_exact_sum(self, array: Any) -> bool:
        """A count of booleans does not round, and a short axis is added up in the same order either way."""
        if (
            not isinstance(array, Array)
            or self._name not in ("sum", "mean")
            or "dtype" in self._call.keywords
        ):
            return False
        if array.elements is Elements.BOOLEANS:
            return True
        axis = constant_of(self._call.given(1, "axis"))
        if not (isinstance(axis, int) and array.shape and -len(array.shape) <= axis < len(array.shape)):
            return False
        is_short = (array.shape[axis] or known.PAIRWISE_FROM) < known.PAIRWISE_FROM
        is_numpys = array.library == "numpy" and not self._facts.is_compiled(self._node)
        return is_short and is_numpys and array.elements is Elements.FLOATS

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
            shape = (None,) if name == "flatten" else None
            return self._new(shape, models, elements=Elements.ANY, order=Order.C if shape else Order.ANY)
        if name not in known.READING and name not in known.READING_TO_SEVERAL:
            return None
        read_in_order(facts, self._call.arguments, node, f"`{name}` may go by the order of memory")
        if name == "meshgrid":
            made = self._new(shape_of_rank(len(self._call.positional)))
        else:
            made = self._new(None, models, order=Order.ANY, is_reordered=False, is_certain=name != "gradient")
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
            shapes = shapes_given(self._facts, rest[0]) if len(rest) == 1 else {shape_of_rank(len(rest))}
        made = set()
        for one, shape in ((one, shape) for one in arrays for shape in shapes):
            if self._name.startswith("as"):
                order = Order.C if self._name == "ascontiguousarray" else Order.ANY
                made.add(replace(one, order=order, shape=one.shape or None, birthplace=None))
            else:
                is_c = one.order is Order.C and self._name != "view"
                elements = Elements.ANY if self._name == "view" else one.elements
                shape = shape_of_rank(len(shape)) if shape else None
                made.add(replace(view(one, shape, Order.C if is_c else Order.ANY), elements=elements))
        return made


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
        shapes = {shape_of_rank(len(call.positional))}
    elif name in known.RANDOM_SIZES and len(call.positional) <= known.RANDOM_SIZES[name] + 2:
        size = call.given(known.RANDOM_SIZES[name], "size")
        shapes = shapes_given(facts, size) if size else {() if all(map(is_number, call.values)) else None}
    else:
        return None
    is_whole = name in ("integers", "randint", "poisson", "binomial")
    elements = Elements.NUMBERS if is_whole else Elements.FLOATS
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
