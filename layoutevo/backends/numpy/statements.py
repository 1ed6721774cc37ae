"""Putting a statement's whole-array operations on the tape, by working them out just before it runs.

Only what is known to have no effect is done, and on read-only views. The program itself runs unchanged.
"""

import ast
import math
import operator
import re
import warnings
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property
from inspect import getattr_static
from itertools import zip_longest
from types import FrameType, MemberDescriptorType, ModuleType
from typing import Any

import numpy as np
from numba.core.registry import CPUDispatcher

from layoutevo.backends.numpy.arrays import (
    is_array,
    is_elementwise_kernel,
    is_jit_kernel,
    is_on_gpu,
    library_of,
    name_of,
)
from layoutevo.backends.numpy.source import positions_in
from layoutevo.backends.numpy.tape import Entry, Outline, Tally, Tape, changed, is_large, leaves
from layoutevo.handover.source import Span
from layoutevo.program import known
from layoutevo.trace.operations import Operation, Part, Stored, Way

_UNKNOWN: Any = object()
_OPERATORS = {"Mult": "mul", "Div": "truediv", "MatMult": "matmul", "USub": "neg", "UAdd": "pos"}
_OPERATORS |= {"BitOr": "or", "BitXor": "xor", "BitAnd": "and", "NotEq": "ne", "LtE": "le", "GtE": "ge"}
"""Those that `operator` names otherwise than `ast` does."""
_REDUCING = known.SELECTING | known.ADDING | {"linalg.norm"}
_BY_MEMORY = _REDUCING | {*known.ELEMENTWISE, *known.ALLOCATING_ALIKE, "array", "copy", "astype", "roll"}
_ROUNDING = known.ADDING | {*known.READING}
_PURE = _BY_MEMORY | _ROUNDING | known.VIEWING | known.RESHAPING | known.SCALAR_TYPES
_PURE |= {*known.JOINING, *known.OF_FIXED_RANK}
_KEEPING_ORDER_ON_A_GPU = {*known.ALLOCATING_ALIKE, "copy", "astype"}  # CuPy's other results are in C order
_SAMPLED = 61  # elements, a number that few extents share a factor with
_BUILTINS = {abs: "absolute", len: "", int: "", float: "", slice: "", range: ""}
_PLAIN = (np.generic, np.dtype, int, float, complex, str, slice, type, type(None), type(...))


def _is_plain(value: Any) -> bool:
    """Whether NumPy can take it without running any other code."""
    return all(
        isinstance(one, _PLAIN) or (is_array(one) and not one.dtype.hasobject) for one in leaves(value)
    )


def _sample_of(array: np.ndarray) -> bytes:
    """Enough of its values to tell it from other arrays of its shape."""
    return array.flat[:: max(array.size // _SAMPLED, 1)].tobytes()


def _read_only(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        (value := value.view()).flags.writeable = False
    return value


def _fit_together(arrays: list[np.ndarray]) -> bool:
    return all(
        len({*extents} - {1}) < 2
        for extents in zip_longest(*(one.shape[::-1] for one in arrays), fillvalue=1)
    )


def _operator(node: Any, prefix: str = "") -> Any:
    name = type(node).__name__
    return getattr(operator, f"__{prefix}{_OPERATORS.get(name, name.lower())}__", _UNKNOWN)


class Statement:
    """One run of a statement. What a function of Python gives is known only once that has `returned`."""

    def __init__(self, tape: Tape, node: ast.stmt, file: str, tally: Tally, is_own: bool) -> None:
        self._tape, self._node, self._file, self._tally, self._is_own = tape, node, file, tally, is_own
        self._values: dict[Any, Any] = {}
        self._variables: tuple[Any, ...] = ()
        self._is_first, self._turns = not tally.recorded, 1

    def work_out(self, frame: FrameType) -> None:
        """As far as it can be by now."""
        self._variables = frame.f_locals, frame.f_globals, frame.f_builtins
        with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
            for field in ("test", "iter", "value"):
                self._value(getattr(self._node, field, None))
            for target in self._targets():
                self._value(target, self._store)
        self._variables = ()

    def returned(self, caller: FrameType, value: Any, by_a_library: bool) -> None:
        end = positions_in(caller.f_code)[caller.f_lasti][1::2]
        for node in ast.walk(self._node):
            if (
                isinstance(node, ast.Call | ast.ListComp | ast.Attribute | ast.Subscript)
                and (node.end_lineno, node.end_col_offset) == end
            ):
                is_assigned = isinstance(self._node, ast.Assign | ast.Return) and self._node.value is node
                self._values.setdefault(node, value if is_assigned else self._named(node, value))
                if by_a_library and self._is_own:
                    self._tape.results[Span.of(self._file, node)] = changed(value, _outline)
                return self.work_out(caller)
        return None

    def link(self, values: Iterable[Any]) -> None:
        """The program's own results stand for those that were worked out.

        One that the user's code makes in an order of its own choice is left unknown, and so becomes a source.
        """
        tape = self._tape
        twins = [one for value in self._values.values() for one in leaves(value) if is_large(one)]
        for real in (one for value in values for one in leaves(value) if is_large(one)):
            alike = [
                one
                for one in twins
                if (one.shape, one.strides, one.dtype) == (real.shape, real.strides, real.dtype)
            ]
            if not alike or tape.part_of(real):
                continue
            sample = _sample_of(real)
            twin = next((one for one in reversed(alike) if _sample_of(one) == sample), alike[-1])
            if (part := tape.part_of(twin)) and (
                part.slot in tape.follow or real.ndim < 2 or not (self._is_own and tape.is_replayed)
            ):
                tape.link(real, twin, part)

    def finish(self, frame: FrameType) -> None:
        """Its targets have their values now."""
        self._variables = frame.f_locals, frame.f_globals, frame.f_builtins
        targets = [one for target in self._targets() for one in getattr(target, "elts", [target])]
        self.link([*map(self._held_by, reversed(targets))])
        for node, value in self._values.items():
            part = self._tape.part_of(value) if isinstance(node, ast.expr) and is_large(value) else None
            if part and part.slot in self._tape.follow and part.slot not in self._tape.sources:
                self._tape.following.add(Span.of(self._file, node))

    def _targets(self) -> list[ast.expr]:
        if isinstance(self._node, ast.AugAssign | ast.AnnAssign):
            return [self._node.target]
        return self._node.targets if isinstance(self._node, ast.Assign) else []

    def _value(self, node: Any, evaluate: Any = None) -> Any:
        if node is not None and node not in self._values:
            with suppress(Exception):  # the program will meet the same error, or never get there
                if (value := (evaluate or self._evaluated)(node)) is not _UNKNOWN:
                    self._values[node] = value
        return None if node is None else self._values.get(node, _UNKNOWN)

    def _held_by(self, node: Any) -> Any:
        """A variable, an attribute that runs no code, or an item of a built-in container."""
        match node:
            case ast.Name(id=name):
                return next((scope[name] for scope in self._variables if name in scope), _UNKNOWN)
            case ast.Attribute(attr=name) if (owner := self._value(node.value)) is not _UNKNOWN:
                if is_array(owner) or (hasattr(type(owner), "_fields") and name in owner._fields):
                    return getattr(owner, name)
                is_module = isinstance(owner, ModuleType)
                found = (
                    vars(owner).get(name, _UNKNOWN) if is_module else getattr_static(owner, name, _UNKNOWN)
                )
                if isinstance(found, MemberDescriptorType):
                    return getattr(owner, name)
                return _UNKNOWN if isinstance(found, property | cached_property) else found
            case ast.Subscript() if type(owner := self._value(node.value)) in (tuple, list, dict):
                with suppress(LookupError, TypeError):
                    return owner[index] if _is_plain(index := self._value(node.slice)) else _UNKNOWN
        return _UNKNOWN

    def _evaluated(self, node: Any) -> Any:
        match node:
            case ast.Constant():
                return node.value
            case ast.Subscript() if is_array(array := self._value(node.value)):
                return self._do(node, operator.getitem, (array, self._value(node.slice)), {}, Way.BY_INDEX)
            case ast.Name() | ast.Attribute() | ast.Subscript():
                return self._named(node, self._held_by(node))
            case ast.Tuple() | ast.List() | ast.Slice():
                parts = (node.lower, node.upper, node.step) if isinstance(node, ast.Slice) else node.elts
                items = [*map(self._value, parts)]
                if any(one is _UNKNOWN for one in items) or (
                    isinstance(node, ast.Slice) and not _is_plain(items)
                ):
                    return _UNKNOWN
                return (
                    slice(*items)
                    if isinstance(node, ast.Slice)
                    else items
                    if isinstance(node, ast.List)
                    else (*items,)
                )
            case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
                name = "matmul" if isinstance(op, ast.MatMult) else "add"
                return self._do_by_name(
                    node, _operator(op), (self._value(left), self._value(right)), {}, name
                )
            case ast.UnaryOp(op, operand):
                return self._do(node, _operator(op), (self._value(operand),), {}, Way.BY_MEMORY)
            case ast.Call():
                return self._call(node)
            case ast.IfExp() if type(test := self._value(node.test)) in (bool, np.bool_):
                return self._value(node.body if test else node.orelse)
            case ast.Starred(value=part) | ast.FormattedValue(value=part) | ast.BoolOp(values=[part, *_]):
                self._value(part)
            case ast.JoinedStr(values=parts) | ast.Dict(values=parts):
                [*map(self._value, parts)]
            case ast.ListComp() | ast.GeneratorExp():
                self._first_turn(node)
        return _UNKNOWN

    def _first_turn(self, node: ast.ListComp | ast.GeneratorExp) -> None:
        """That of a comprehension stands for all its turns."""
        (loop, *inner), outer = node.generators, (self._variables, self._turns)
        items = self._value(loop.iter)
        is_sequence = type(items) in (range, list, tuple) or is_array(items)
        if inner or loop.ifs or not (is_sequence and len(items) and isinstance(loop.target, ast.Name)):
            return
        self._variables, self._turns = (
            ({loop.target.id: items[0]}, *self._variables),
            self._turns * len(items),
        )
        self._value(node.elt)
        self._variables, self._turns = outer

    def _named(self, node: ast.expr, value: Any) -> Any:
        self._tally.has_arrays |= any(map(is_large, leaves(value)))
        name = (
            re.sub(r"\W+", "_", ast.unparse(getattr(node, "func", node)).removeprefix("self.")).strip("_")
            if self._is_own and self._tape.is_replayed
            else ""
        )
        if is_large(value):
            self._tape.name(value, name, Span.of(self._file, node))
        return value

    def _call(self, node: ast.Call) -> Any:
        function, args = self._value(node.func), (*map(self._value, node.args),)
        kwargs = {one.arg or "": self._value(one.value) for one in node.keywords}
        if isinstance(node.func, ast.Subscript) and is_jit_kernel(kernel := self._value(node.func.value)):
            function, args = kernel, (*self._value(node.func.slice)[:2], args)
        is_kernel = isinstance(function, CPUDispatcher) or is_jit_kernel(function)
        if (is_kernel or is_elementwise_kernel(function)) and _is_plain((args, kwargs)):
            is_seen = not is_kernel and not any(
                one.raw for one in (*function.in_params, *function.out_params)
            )
            way = Way.BY_INDEX if is_seen else Way.UNSEEN
            return self._record(node, function, args, kwargs, way, _UNKNOWN, is_kernel=True)
        if is_array(array := getattr(function, "__self__", None)):
            name, function, args = function.__name__, getattr(type(array), function.__name__), (array, *args)
            kwargs |= {"order": "C"} if name == "copy" and len(args) + len(kwargs) == 1 else {}
        elif (name := _BUILTINS.get(function, name_of(function))) == "":
            return function(*args) if function in _BUILTINS and _is_plain(args) else _UNKNOWN
        if name not in _PURE:
            return _UNKNOWN
        if is_large(out := kwargs.get("out")) and name in known.ELEMENTWISE and _is_plain((args, kwargs)):
            self._record(node, function, args, kwargs, Way.BY_MEMORY, None)
            return out
        return self._do_by_name(node, function, args, kwargs, name)

    def _do_by_name(self, node: ast.expr, function: Any, args: Any, kwargs: Any, name: str) -> Any:
        way = Way.BY_MEMORY if name in _BY_MEMORY and kwargs.get("order", "K") == "K" else Way.BY_INDEX
        if name == "cross" and {*args[2:], *map(kwargs.get, ("axis", "axisa", "axisb"))} <= {None, -1}:
            way = Way.BY_COMPONENT
        if name not in _REDUCING or not is_large(array := args[0]):
            return self._do(node, function, args, kwargs, way, rounds=name in _ROUNDING)
        axis = [*args[1 + (name == "linalg.norm") :], kwargs.get("axis")][0]
        reduced = (*range(array.ndim),) if axis is None else (*(int(n) % array.ndim for n in np.ravel(axis)),)
        is_short = (
            name in known.ADDING_IN_TURN and len(reduced) == 1 and axis is not None and "dtype" not in kwargs
        )
        length = (
            array.shape[reduced[0]]
            if is_short and known.adds_in_turn(array.dtype, array.shape[reduced[0]])
            else math.inf
        )
        span, sums = Span.of(self._file, node), self._tape.short_sums
        sums[span] = length if sums.get(span, length) == length else math.inf
        return self._do(node, function, args, kwargs, way, reduced, name in _ROUNDING)

    def _do(
        self,
        node: ast.expr,
        function: Any,
        args: Any,
        kwargs: Any,
        way: Way,
        reduced: Any = (),
        rounds: bool = False,
    ) -> Any:
        if function is _UNKNOWN or not _is_plain((args, kwargs)):
            return _UNKNOWN
        if len({is_on_gpu(one) for one in leaves((args, kwargs)) if is_array(one) and one.ndim}) > 1:
            return _UNKNOWN
        result = function(*changed(args, _read_only), **changed(kwargs, _read_only))
        first = next(filter(is_large, leaves(args)), None)
        if first is not None and is_array(result) and is_on_gpu(result) != is_on_gpu(first):
            return _UNKNOWN  # what comes to a device is a source there
        is_a_view = (
            is_large(result) and first is not None and library_of(first).may_share_memory(result, first)
        )
        may_copy = getattr(function, "__name__", "") in known.RESHAPING
        if (is_a_view and not may_copy) or (function is operator.getitem and not getattr(result, "ndim", 0)):
            return result
        return self._record(node, function, args, kwargs, way, result, reduced, rounds)

    def _store(self, target: Any) -> Any:
        """An assignment to elements. It is recorded, and left to the program to make."""
        statement: Any = self._node
        value, is_update = self._value(statement.value), isinstance(statement, ast.AugAssign)
        function = _operator(statement.op, "i") if is_update else operator.setitem
        if isinstance(target, ast.Subscript) and is_large(array := self._value(target.value)):
            if not _is_plain((index := self._value(target.slice), value)):
                return _UNKNOWN
            if any(
                isinstance(one, np.ndarray | list) or is_array(one)
                for one in (index if type(index) is tuple else [index])
            ):
                return self._record(target, operator.setitem, (array, index, value), {}, Way.BY_INDEX, None)
            array = array[index]
        else:
            array = self._named(target, self._held_by(target)) if is_update else None
        if not (is_large(array) and _is_plain(value)):
            return _UNKNOWN
        args = (array, value) if is_update else (array, ..., value)
        return self._record(target, function, args, {}, Way.BY_MEMORY, None)

    def _record(
        self,
        node: ast.expr,
        function: Any,
        args: Any,
        kwargs: Any,
        way: Way,
        result: Any,
        reduced: Any = (),
        rounds: bool = False,
        is_kernel: bool = False,
    ) -> Any:
        """A statement's later runs add no source, since their arrays may come from runs left out."""
        tape, arrays = self._tape, [*filter(is_large, leaves((args, kwargs)))]
        if not arrays or tape.is_full:
            return result
        on_gpu, name = is_on_gpu(arrays[0]), getattr(function, "__name__", "")
        follows = way is Way.BY_MEMORY and (not on_gpu or name in _KEEPING_ORDER_ON_A_GPU)
        way = Way.BY_INDEX if on_gpu and way is Way.BY_MEMORY and not follows else way
        parts: dict[int, Part] = {}
        for array in arrays:
            if not (part := tape.part_of(array) or (tape.add_source(array) if self._is_first else None)):
                return _UNKNOWN
            parts[id(array)] = part
        operands, slot = tuple(parts[id(one)] for one in arrays), None
        # The user's own view with axes of a flat array is left to become a source, so that it has a name.
        is_shaped = self._is_own and arrays[0].ndim == 1 and name == "reshape"
        if is_large(result) and not tape.part_of(result) and not is_shaped:
            ordered = [one for one in operands if one.slot in tape.follow and sum(map(bool, one.step)) > 1]
            buffer = next(filter(None, (tape.stored[one.slot].buffer for one in (*ordered, *operands))), "")
            slot = tape.add(result, buffer, follows and bool(ordered))
        contents = tuple(map(tape.copy_of, arrays)) if is_kernel else ()

        def kept(value: Any) -> Any:
            return parts.get(id(value)) or (value.copy() if is_array(value) else value)

        small = [one for one in args if is_array(one) and not is_large(one)]
        way = way if way is not Way.BY_MEMORY or _fit_together([*arrays, *small]) else Way.BY_INDEX
        outlines = tuple(Stored(one.shape, one.strides, one.itemsize) for one in small)
        operation = Operation(way, operands, slot, f"{self._file}:{node.lineno}", reduced, outlines)
        span = Span.of(self._file, node)
        tape.entries.append(
            Entry(
                function,
                changed(args, kept),
                changed(kwargs, kept),
                operation,
                span,
                self._tally,
                rounds,
                contents,
                on_gpu,
                self._turns,
            )
        )
        self._tally.recorded += self._node not in self._values
        self._values[self._node] = None
        if is_kernel:  # it is recorded once, and its result is not known
            self._values[node] = object()
        return result


def _outline(value: Any) -> Any:
    """An array's shape, with whether it is in C order, or else the type of a value."""
    return Outline(value.shape, value.flags.c_contiguous) if type(value) is np.ndarray else type(value)
