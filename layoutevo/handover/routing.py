"""Making a kernel pack for itself: under its own name it packs, calls its second entry and writes back."""

import ast
import inspect
from collections.abc import Mapping
from itertools import combinations
from numbers import Number
from typing import Any

import numpy as np

from layoutevo.handover.copies import copy_text
from layoutevo.handover.edit import NoEdit
from layoutevo.handover.effects import is_repeatable
from layoutevo.handover.functions import Function, Sources
from layoutevo.handover.kernels import Entry, KernelCall, KernelEditor
from layoutevo.handover.storage import Storage
from layoutevo.handover.subscripts import Subscripts
from layoutevo.handover.support import Style, quoted
from layoutevo.handover.values import Array
from layoutevo.program import Buffer

_AGAIN = "pass  # The original loops raise it again, and leave the arrays as they always did."


def route(editor: KernelEditor, entry: Entry, values: Mapping[str, Any]) -> None:
    """`values` are typical arguments. Raises `NoEdit` unless the kernel will do just what it did before.

    It keeps its original loops for arrays that overlap or lie in another order. It runs them after an
    exception too, so until the second entry has ended, that must write to nothing but copies.
    """
    function, rewrite = entry.function, editor.rewrites[entry.function.dispatcher]
    _require_plain_arguments(entry, values)
    lines = _Route(editor, entry, values).lines()
    source, body = function.source, function.node.body
    first = body[bool(ast.get_docstring(function.node)) and len(body) > 1]
    if source.text[source.lines_of(first)[0] : source.range_of(first)[0]].strip(" \t@"):
        raise function.obstacle(first, f"the first statement of {function.name} does not start a line")
    margin = source.indentation_of(first)
    unit = margin.removeprefix(source.indentation_of(function.node))
    block = "".join(margin + line.replace("\t", unit) + "\n" for line in lines)
    head = source.text[source.lines_of(function.node)[0] : source.start_with_comments(first)]
    if not rewrite.text.startswith(head):
        raise function.obstacle(function.node, f"the head of {function.name} is edited too")
    rest = rewrite.text.removeprefix(head)
    if rewrite.copies[entry.name].split() == [entry.name, "=", function.name]:
        draft = source.draft()
        draft.replace_range(
            len(head) + source.lines_of(function.node)[0], source.lines_of(function.node)[1], rest
        )
        rewrite.copies[entry.name] = copy_text(function, draft, entry.name, {}, editor.support(source))
        if not function.is_parallel:  # numba warns if no loop is left for that
            rest = f"{margin}return {entry.name}({', '.join(function.parameters)})"
    rewrite.text, rewrite.copies_come_first = head + block + rest, bool(function.declared)


def _require_plain_arguments(entry: Entry, values: Mapping[str, Any]) -> None:
    function, arguments = entry.function, entry.function.node.args
    arrays = {name for name, value in values.items() if isinstance(value, np.ndarray)}
    nodes = [*ast.walk(function.node)]
    optional = {
        getattr(one.left, "id", "") for one in nodes if isinstance(one, ast.Compare) and _tests_identity(one)
    }
    optional |= {*[*function.parameters][len(function.parameters) - len(arguments.defaults) :]}
    if (
        arguments.vararg
        or arguments.kwonlyargs
        or arrays & optional
        or any(place.path or array.groups for place, array in entry.arrays.items())
        or not all(name in arrays or _is_a_number(value) for name, value in values.items())
        or any(isinstance(one, ast.Yield) or getattr(one, "id", "") == function.public_name for one in nodes)
    ):
        raise function.obstacle(function.node, f"{function.name} cannot pack these arguments for itself")


def _tests_identity(node: ast.Compare) -> bool:
    return isinstance(node.ops[0], ast.Is | ast.IsNot)


def _is_a_number(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_a_number, value))
    return value is None or isinstance(value, int | float | complex | str | np.number | np.bool_)


class _Route:
    def __init__(self, editor: KernelEditor, entry: Entry, values: Mapping[str, Any]) -> None:
        self._entry, self._function = entry, entry.function
        self._support = editor.support(entry.function.source)
        self._code = Subscripts(entry.function, self._support)
        self._values = {name: value for name, value in values.items() if isinstance(value, np.ndarray)}
        parameters = inspect.signature(entry.function.dispatcher.py_func).parameters
        self._given = {name: values.get(name, one.default) for name, one in parameters.items()}
        self._packed = {place.variable: array for place, array in entry.arrays.items()}
        self._is_undone = any(array.written for array in self._packed.values())
        uses = {
            name: _is_written(entry.function, name, self._values)
            for name in self._values.keys() - self._packed
        }
        if self._is_undone and (
            None in uses.values()
            or not is_repeatable(entry.function, entry.function.node.body, may_store=True)
        ):
            raise entry.function.obstacle(entry.function.node, "it could not be run again after an exception")
        uses |= {name: bool(array.written) for name, array in self._packed.items()}
        self._written = [name for name in self._values if uses[name] is not False]
        self._copied = [name for name in self._written if name not in self._packed and self._is_undone]

    def lines(self) -> list[str]:
        """Indented by tabs."""
        stand_ins = [*self._packed, *self._copied]
        pairs = [
            f"{self._support.are_apart()}({a}, {b})"
            for a, b in combinations({**dict.fromkeys(stand_ins), **self._values}, 2)
            if a in stand_ins and {a, b} & {*self._written}
        ]
        tests = [*self._are_no_arrays(), *map(self._is_as_tuned, stand_ins), *pairs]
        opening = [f"if {' and '.join(tests)}:"]
        if len(tests) > 2:
            opening = ["if (", f"\t{tests[0]}", *(f"\tand {one}" for one in tests[1:]), "):"]
        returns = any(isinstance(one, ast.Return) and one.value for one in ast.walk(self._function.node))
        given = self._returned_parameter()
        result = given or self._code.variable("result") * returns
        arguments = [one for name in self._function.parameters for one in self._arguments(name)]
        call = f"{result} = " * (returns and not given) + f"{self._entry.name}({', '.join(arguments)})"
        after = [
            *(line for name in stand_ins for line in self._writing_back(name)),
            f"return {result}".strip(),
        ]
        if self._is_undone:
            after = [
                "try:",
                f"\t{call}",
                "except Exception:",
                f"\t{_AGAIN}",
                "else:",
                *(f"\t{one}" for one in after),
            ]
        before = [line for name in stand_ins for line in self._packing(name)]
        return [*opening, *(f"\t{line}" for line in [*before, *[call] * (not self._is_undone), *after])]

    def _returned_parameter(self) -> str:
        """A stand-in can be returned only by a kernel that always returns that parameter."""
        returned = {
            ast.unparse(one.value)
            for one in ast.walk(self._function.node)
            if isinstance(one, ast.Return) and one.value
        }
        return next(iter(returned & {*self._packed, *self._copied}), "")

    def _are_no_arrays(self) -> list[str]:
        """Another call may pass a view of a packed array where tuning saw None or a number."""
        function = self._function
        tests = [f"{name} is None" for name, value in self._given.items() if value is None]
        if function.declared or not self._is_undone:
            return tests
        numbers = [name for name, value in self._given.items() if isinstance(value, Number)]
        unsure = [name for name in numbers if name not in _used_as_scalars(function)]
        return tests + [f"{self._support.np}.isscalar({name})" for name in unsure]

    def _is_as_tuned(self, name: str) -> str:
        """numba tests `ndim` while it compiles, so the block need not compile for another."""
        rank, flags = self._values[name].ndim, self._values[name].flags
        if not (flags.c_contiguous or (flags.f_contiguous and name in self._packed)):
            raise self._function.obstacle(self._function.parameters[name], f"{name} is a view with gaps")
        return f"{name}.ndim == {rank} and {name}.flags.{'c' if flags.c_contiguous else 'f'}_contiguous"

    def _stand_ins(self, name: str) -> list[str]:
        array = self._packed.get(name)
        if array and array.buffer.fields:
            return [self._code.variable(name, f".{field}") for field in array.fields]
        return [self._code.variable(name, "packed" if array else "new")]

    def _arguments(self, name: str) -> list[str]:
        if name not in (*self._packed, *self._copied):
            return [name]
        return self._stand_ins(name) + [f"{name}.shape"] * (
            name in self._packed and self._packed[name].needs_shape
        )

    def _packing(self, name: str) -> list[str]:
        old = self._code.variable(name, "old") if name in self._written else name
        array = self._packed.get(name)
        targets = ", ".join(self._stand_ins(name)) + "," * bool(
            array and array.buffer.fields and len(array.fields) == 1
        )
        packed = f"{self._support.pack(array)}({old})" if array else f"{old}.copy()"
        return [*[f"{old} = {name}.copy()"] * (old != name), f"{targets} = {packed}"]

    def _writing_back(self, name: str) -> list[str]:
        if name not in self._written:
            return []
        array, old, write_back = (
            self._packed.get(name),
            self._code.variable(name, "old"),
            self._support.write_back(),
        )
        if not array or not array.is_edited:
            return [f"{write_back}({self._stand_ins(name)[0]}, {old}, {name})"]
        if array.buffer.fields and not array.storage.is_strided:
            raise self._function.obstacle(self._function.parameters[name], f"{name} has records in tiles")
        lines = []
        for field, packed in zip(array.fields, self._stand_ins(name)):
            if array.storage.is_strided:
                new = array.storage.view(packed)
            else:
                new = f"{self._support.unpack(array)}({packed}, {self._support.np}.empty_like({old}))"
            picked = f"[{quoted(field)}]" * bool(field)
            lines += [f"{write_back}({new}, {old}{picked}, {name}{picked})"] * (field in array.written)
        return lines


def _used_as_scalars(function: Function) -> set[str]:
    """The variables that are the bound of a loop, for which no array would compile."""
    calls = [one for one in ast.walk(function.node) if isinstance(one, ast.Call)]
    bounds = [b for one in calls if function.standard_name(one.func) in ("range", "prange") for b in one.args]
    terms = [
        term for one in bounds for term in ([one.left, one.right] if isinstance(one, ast.BinOp) else [one])
    ]
    return {one.id for one in terms if isinstance(one, ast.Name)}


def _is_written(function: Function, name: str, values: Mapping[str, np.ndarray]) -> bool | None:
    """None if the array goes where it cannot be followed."""
    rank = values[name].ndim
    if values[name].dtype.names or not rank:
        return None
    array = Array(
        name, Buffer.of(np.empty((2,) * rank)), Storage(tuple(range(rank)), (0,) * rank), is_edited=False
    )
    try:
        KernelEditor(
            Sources(), [KernelCall(function.dispatcher, {name: name}, values)], {name: array}, Style()
        )
    except NoEdit:
        return None
    return bool(array.written)
