"""Writing more signatures into a call of `njit`, in the way that its author wrote the others."""

import ast
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numba
from numba import types
from numba.core.sigutils import normalize_signature

from layoutevo.handover.copies import type_text
from layoutevo.handover.functions import Function, is_jitted
from layoutevo.handover.source import PythonSource
from layoutevo.handover.support import LINE_WIDTH

AS_DECLARED = "-"
_COMMENT = "# Contiguous arrays run faster with a signature of their own, which lets numba use vectors."
_ERRORS = (NameError, SyntaxError, TypeError, AttributeError, LookupError, ValueError)


def with_orders(signature: Any, orders: str) -> Any:
    kinds = [
        kind.copy(layout=order) if isinstance(kind, types.Array) and order != AS_DECLARED else kind
        for kind, order in zip(signature.args, orders)
    ]
    return signature.replace(args=tuple(kinds))


def add_signatures(function: Function, added: Mapping[Any, Any]) -> None:
    """`added` has the declared signature for each new one. The new ones go last. Raises `NoEdit`."""
    _refuse_use_as_a_value(function)
    source, given = function.source, _argument(function)
    written = _definition(function, given)
    items = written.elts if isinstance(written, ast.List) else [written]
    is_list = isinstance(written, ast.List | ast.ListComp)
    models = dict(zip(function.declared, items)) if len(items) == len(function.declared) else {}
    texts = [_text(function, new, old, models.get(old), written) for new, old in added.items()]
    statement = source.statement_of(given)
    margin = source.indentation_of(statement)
    if isinstance(given, ast.List):
        last = given.elts[-1]
        gap = f"\n{' ' * last.col_offset}" if _is_long(source, last, texts) else " "
        source.insert(source.range_of(last)[1], "".join(f",{gap}{text}" for text in texts))
    else:
        texts.insert(0, "*" * is_list + source.text_of(given))
        lines = "".join(f"\n{margin}    {text}," for text in texts) + f"\n{margin}"
        one_line = ", ".join(texts)
        source.replace_argument(given, f"[{lines if _is_long(source, given, texts[1:]) else one_line}]")
    if source.has_its_own_lines(statement):
        source.add_before(statement, _COMMENT)


def _is_long(source: PythonSource, node: ast.expr, texts: list[str]) -> bool:
    start, end = source.line_range(node.lineno, node.lineno)
    is_first = not source.text[start : source.range_of(node)[0]].strip()
    return is_first or end - start + sum(len(text) + 4 for text in texts) > LINE_WIDTH


def _argument(function: Function) -> ast.expr:
    """What `@njit(HERE)` or `njit(HERE)(function)` is given. It must be the only one for this function."""
    node, parents = function.node, function.source.parents
    calls = node.decorator_list[-1:] or [
        one.func
        for one in ast.walk(parents[node])
        if isinstance(one, ast.Call) and [*map(ast.unparse, one.args)] == [node.name]
    ]
    found = [
        given
        for call in calls
        if isinstance(call, ast.Call) and _value(function, call.func) in (numba.njit, numba.jit)
        for given in call.args[:1] or [k.value for k in call.keywords if k.arg == "signature_or_function"]
    ]
    if len(found) != 1 or isinstance(found[0], ast.Starred):
        raise function.obstacle(node, f"the signatures of {function.name} are not written beside it")
    return found[0]


def _value(function: Function, node: ast.expr) -> Any:
    """A decorator does not see the function's own variables."""
    if isinstance(node, ast.Attribute):
        return getattr(_value(function, node.value), node.attr, None)
    return function.scope.get(getattr(node, "id", ""))


def _definition(function: Function, given: ast.expr) -> ast.expr:
    """The expression that a name stands for, if the file assigns it once."""
    source = function.source
    if not isinstance(given, ast.Name):
        return given
    bindings = [
        source.parents[one]
        for one in ast.walk(source.tree)
        if given.id in (getattr(one, "id", ""), getattr(one, "arg", ""))
        if not isinstance(getattr(one, "ctx", None), ast.Load)
    ]
    match bindings:
        case [ast.Assign(targets=[ast.Name()], value=ast.List() | ast.ListComp() | ast.Call() as value)]:
            return value
        case [
            ast.Assign(targets=[ast.Name()], value=ast.Constant() | ast.JoinedStr() | ast.Tuple() as value)
        ]:
            return value
    raise function.obstacle(given, f"{given.id} may stand for other signatures in another run")


def _text(function: Function, new: Any, old: Any, model: ast.expr | None, written: ast.expr) -> str:
    """The model with `::1` follows any setting that it names. Spelled-out types suit only fixed ones."""
    has_fixed_result = getattr(old.return_type, "layout", "") != "A" and not hasattr(old.return_type, "types")
    if model and (text := _like(function.source.text_of(model), model, new, old, has_fixed_result)):
        return text
    names = [one for one in ast.walk(written) if isinstance(one, ast.Name)]
    free = {one.id for one in names} - {one.id for one in names if isinstance(one.ctx, ast.Store)}
    text = f"{type_text(new.return_type)}({', '.join(map(type_text, new.args))})"
    with suppress(*_ERRORS):
        is_fixed = all(_is_numbas(name, function.scope[name]) for name in free)
        if is_fixed and normalize_signature(text) == (new.args, new.return_type):
            return f'"{text}"'
    raise function.obstacle(written, f"a contiguous signature of {function.name} cannot be written out")


def _is_numbas(name: str, value: Any) -> bool:
    return (
        value is numba or value is types or any(value is vars(one).get(name, ...) for one in (numba, types))
    )


def _like(text: str, model: ast.expr, new: Any, old: Any, has_fixed_result: bool, quote: str = '"') -> str:
    """Empty if the model does not spell out the arrays, or leaves a result open that could change."""
    if isinstance(model, ast.Constant) and isinstance(model.value, str):
        inner = model.value.strip()
        like = _like(inner, ast.parse(inner, mode="eval").body, new, old, has_fixed_result, "'")
        return like and f"{text[-1]}{' '.join(like.split())}{text[-1]}" * (text[-1] not in like)
    draft = PythonSource(Path(), f"({text})".encode())
    whole = getattr(draft.tree.body[0], "value", None)
    kinds = getattr(whole, "args", None) or getattr(whole, "elts", [])
    if len(kinds) != len(new.args) or not (has_fixed_result or isinstance(whole, ast.Call)):
        return ""
    for node, kind, was in zip(kinds, new.args, old.args):
        if kind == was:
            continue
        if len(axes := [*_axes(node)]) == kind.ndim:
            draft.replace(axes[-1 if kind.layout == "C" else 0], "::1")
        elif isinstance(node, ast.Name | ast.Attribute | ast.Call):
            writable = ", readonly=False" * (kind.mutable != was.mutable)
            draft.surround(node, "", f".copy(layout={quote}{kind.layout}{quote}{writable})")
        else:
            return ""
    return draft.edited_text()[1:-1]


def _axes(node: ast.expr) -> Iterator[ast.Slice]:
    if isinstance(node, ast.Subscript):
        parts = node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]
        yield from (one for one in parts if isinstance(one, ast.Slice))


def _refuse_use_as_a_value(function: Function) -> None:
    """numba lets functions share a variable or a container only while each has one signature."""
    for node in ast.walk(function.source.tree):
        if isinstance(node, ast.Name) and node.id == function.public_name and len(function.declared) == 1:
            parent = function.source.parents[node]
            others = [one for one in ast.iter_child_nodes(parent) if one is not node]
            is_among_functions = any(is_jitted(_value(function, one)) for one in others)  # type: ignore[arg-type]
            is_kept = isinstance(parent, ast.Call) and ast.unparse(parent.func).endswith(".append")
            is_copied = isinstance(parent, ast.Assign) and parent.value is node
            if is_kept or is_copied or (is_among_functions and not isinstance(parent, ast.Call)):
                raise function.obstacle(
                    node, f"{function.name} is used as a value, which needs one signature"
                )
