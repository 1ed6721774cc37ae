"""The text of an edited copy of a function: its name, its decorator and its explicit signatures."""

import ast
import re
from collections.abc import Mapping
from importlib import import_module
from typing import Any

from layoutevo.handover.functions import Function
from layoutevo.handover.source import PythonSource
from layoutevo.handover.support import LINE_WIDTH, Support
from layoutevo.handover.values import Plain, Stored, Value


def copy_text(
    function: Function, draft: PythonSource, name: str, changed: Mapping[str, Value], support: Support
) -> str:
    """`draft` has the edits of its parameters, which are `changed`, and of its body."""
    node, source = function.node, function.source
    if len(node.decorator_list) > 1 or isinstance(source.parents[node], ast.ClassDef):
        raise function.obstacle(node, f"{function.name} is a method, or has several decorators")
    start, end = source.line_range(node.lineno, node.end_lineno or 0)
    text = re.sub(r"def[\s\\]+[^\s\\(\[]+", f"def {name}", draft.edited_text(start, end), count=1)
    text = _with_a_short_first_line(text, source.indentation_of(node), source.indentation_of(node.body[0]))
    if node.decorator_list and not function.declared:
        return source.text[source.lines_of(node)[0] : start] + text
    return f"{source.indentation_of(node)}{_decorator(function, changed, support)}\n{text}"


def _with_a_short_first_line(text: str, outer: str, inner: str) -> str:
    header = re.match(r"(\s*def \w+\()([^#\n]*?)(\)( -> [^#\n]*)?:)(?=\r?\n)", text)
    if not header or header.end() <= LINE_WIDTH:
        return text
    return f"{header[1]}\n{inner}{header[2]}\n{outer}{header[3]}{text[header.end() :]}"


def _decorator(function: Function, changed: Mapping[str, Value], support: Support) -> str:
    dispatcher = function.dispatcher
    options = {k: v for k, v in dispatcher.targetoptions.items() if k != "nopython" and v is not None}
    if support.on_gpu:  # it keeps every option, given or not
        usual = import_module("numba.cuda").jit(dispatcher.py_func).targetoptions
        options = {key: value for key, value in options.items() if value != usual.get(key)}
    options |= {"cache": True} if dispatcher.stats.cache_path else {}
    if getattr(dispatcher, "locals", None) or not all(
        isinstance(one, int | str | set) for one in options.values()
    ):
        raise function.obstacle(function.node, f"the options of {function.name} cannot be written out")
    signatures = [*dict.fromkeys(f'"{_signature(function, one, changed)}"' for one in function.declared)]
    arguments = signatures if len(signatures) < 2 else [f"[{', '.join(signatures)}]"]
    arguments += [f"{key}={value!r}" for key, value in options.items()]
    decorator = f"{support.imported('numba', 'cuda')}.jit" if support.on_gpu else support.njit
    return f"@{decorator}" + f"({', '.join(arguments)})" * bool(arguments)


def _signature(function: Function, old: Any, changed: Mapping[str, Value]) -> str:
    kinds: list[str] = []
    for name, kind in zip(function.parameters, old.args):
        value = changed.get(name)
        kinds += _stored_types(value, kind) if isinstance(value, Stored) else [type_text(kind)]
    returned = "" if hasattr(old.return_type, "layout") else type_text(old.return_type)
    return f"{returned}({', '.join(kinds)}{',' * (len(kinds) == 1 and not returned)})"


def _stored_types(value: Stored, declared: Any) -> list[str]:
    array = value.array
    rank = len(array.storage.extents(["n"] * array.storage.rank))
    inner = {one.name: (one.member.dtype.name, len(one.shape)) for one in array.buffer.fields}
    kinds = []
    for name in array.fields:
        dtype, more = inner.get(name) or (declared.dtype, 0)
        is_apart = not any(len(group) > 1 and (name or array.name) in group for group in array.groups)
        kinds.append(_array_type(dtype, rank + more, "C" if is_apart else "A"))
    position = ["intp" if len(value.fixed) == 1 else f"UniTuple(intp, {len(value.fixed)})"] * bool(
        value.fixed
    )
    return [*kinds, *[f"UniTuple(intp, {array.storage.rank})"] * array.needs_shape, *position]


def type_text(kind: Any) -> str:
    if getattr(kind, "mutable", False) and getattr(kind, "ndim", 0):
        return _array_type(kind.dtype, kind.ndim, kind.layout)
    return {"none": "void", "bool": "boolean"}.get(str(kind), repr(kind))


def _array_type(dtype: Any, rank: int, order: str) -> str:
    axes = [":"] * rank
    if order != "A":
        axes[-1 if order == "C" else 0] = "::1"
    return f"{'boolean' if str(dtype) == 'bool' else dtype}[{', '.join(axes)}]"


def refuse_declared_orders(function: Function, changed: Mapping[str, Value]) -> None:
    """An array that is passed as it is must suit the function's explicit signatures in any order."""
    for signature in function.declared:
        for name, kind in zip(function.parameters, signature.args):
            loose = kind.copy(layout="A") if hasattr(kind, "layout") else None
            if isinstance(changed.get(name), Plain) and not any(
                loose in one.args for one in function.declared
            ):
                raise function.obstacle(
                    function.node, f"the signature of {function.name} fixes the order of {name}"
                )
