"""Giving an array its strides where it is made, which serves if all its uses are blind to them."""

import ast
from collections.abc import Mapping
from typing import Any

from layoutevo.handover.edit import NoEdit
from layoutevo.handover.storage import Storage
from layoutevo.handover.strides import edited_allocation, rearranged
from layoutevo.layout import Layout
from layoutevo.program import known
from layoutevo.script.editing import Editor
from layoutevo.script.flow.analysis import analyse
from layoutevo.script.flow.facts import Facts
from layoutevo.script.flow.indexing import common
from layoutevo.script.flow.reach import Reach
from layoutevo.script.flow.values import Array, Library, Method, arrays_among

_TAKING_ORDER = known.ALLOCATING | known.ALLOCATING_ALIKE | {"array": 2, "copy": 1, "device_array": 2}
_METHODS_TAKING_ORDER = {"copy": 0, "astype": 1}
_LINE_WIDTH = 100
_ARRAY = "\0"  # stands for the expression in the code around it


def order_of(layout: Layout) -> str:
    """`C` or `F`, which suit any number of axes, or else nothing."""
    storage = Storage.of(layout)
    return "C" if storage.is_c_order else "F" if storage.is_f_order else ""


def checked(facts: Facts, layouts: Mapping[ast.expr, Layout]) -> Facts:
    """The program's facts with these birthplaces edited. Raises `NoEdit` if that could change it."""
    files, after = facts.files, analyse(facts.files, layouts.keys())
    refuse_hazards(after)
    _refuse_stale_copies(after)
    for node, layout in layouts.items():
        values = facts.values[node]
        may_test = _may_test(facts, node)
        if not all(
            isinstance(one, Array) and one.is_temporary and (one.is_certain or may_test) for one in values
        ):
            raise NoEdit(
                f"`{ast.unparse(node)}` may give an array that is held elsewhere", files.line_of(node)
            )
        if not (order_of(layout) or may_test) and {one.rank for one in values} != {len(layout.shape)}:
            raise NoEdit(f"`{ast.unparse(node)}` may give another number of axes", files.line_of(node))
    return after


def _may_test(facts: Facts, node: ast.expr) -> bool:
    """Whether a line after it can test what it gave. A kernel's arrays are converted around loops instead."""
    match facts.files.parents[node]:
        case ast.Assign(targets=[ast.Name()]) as statement:
            return bool(facts.files.tape and facts.files.home_of(node).has_its_own_lines(statement))
    return False


def is_allocation(facts: Facts, node: ast.expr) -> bool:
    """Whether it gets other strides with no copy."""
    return _called(facts, node)[0] in known.ALLOCATING | known.ALLOCATING_ALIKE


def refuse_hazards(facts: Facts) -> None:
    if first := facts.first_hazard:
        raise NoEdit(first.reason, facts.files.line_of(first.node))


def _refuse_stale_copies(facts: Facts) -> None:
    """In `np.savez(file, u=u, error=relax(u))`, a copy of `u` would miss what `relax` writes."""
    reach = Reach(facts)
    for node, user in facts.to_restore.items():
        memory, end = reach.memory_of(facts.values[node]), (node.end_lineno, node.end_col_offset)
        later = [
            one for one in ast.walk(user) if isinstance(one, ast.expr) and (one.lineno, one.col_offset) >= end
        ]
        if any(reach.may_write(one, memory) for one in later):
            raise NoEdit(f"`{ast.unparse(node)}` may change before it is read", facts.files.line_of(node))


def edit_births(editor: Editor, facts: Facts, layouts: Mapping[ast.expr, Layout]) -> None:
    """`facts` are those that `checked` gave."""
    for node, layout in layouts.items():
        if not _inherits(facts, node, layouts):
            _rearrange(editor, facts, node, layout)
    for node in facts.to_restore:
        library = editor.module(node, _library(facts, node))
        editor.surround(node, f"{library}.ascontiguousarray(", ")")


def _library(facts: Facts, node: ast.expr) -> str:
    if not (library := common({one.library for one in facts.values[node]})):
        raise NoEdit(f"`{ast.unparse(node)}` may lie on the host or on a GPU", facts.files.line_of(node))
    return str(library)


def _called(facts: Facts, node: Any) -> tuple[str, bool]:
    """The name of the library's function or the method that a node calls, and whether it is a method."""
    callees = facts.values[node.func] if isinstance(node, ast.Call) else set()
    functions = {(one.name.rpartition(".")[2], False) for one in callees if isinstance(one, Library)}
    methods = {(str(one.function), True) for one in callees if isinstance(one, Method)}
    is_known = all(isinstance(one, Library | Method) for one in callees)
    return common(functions | methods if is_known else set(), ("", False))  # type: ignore[no-any-return]


def _takes_order(node: Any, name: str, is_method: bool) -> bool:
    """Whether `order=` can be added to a call of this name."""
    if not isinstance(node, ast.Call) or {None, "order"} & {one.arg for one in node.keywords}:
        return False
    if any(isinstance(one, ast.Starred | ast.GeneratorExp) for one in node.args):
        return False
    counts = _METHODS_TAKING_ORDER if is_method else _TAKING_ORDER
    return len(node.args) <= counts.get(name, -1) and node.lineno == node.end_lineno


def _inherits(facts: Facts, node: Any, layouts: Mapping[ast.expr, Layout]) -> bool:
    """Whether it is made like an array that is in this order already, as by `zeros_like`."""
    (name, _), layout = _called(facts, node), layouts[node]
    if name not in known.ALLOCATING_ALIKE or not node.args or not _takes_order(node, name, False):
        return False
    models: set[Any] = {getattr(one, "birthplace", None) for one in facts.values[node.args[0]]} - {node}
    keys = {layouts[one].key if one in layouts else None for one in models}
    return keys == {layout.key} and not any(layout.pad)


def _rearrange(editor: Editor, facts: Facts, node: Any, layout: Layout) -> None:
    order, library, (name, is_method) = order_of(layout), _library(facts, node), _called(facts, node)
    source, is_compiled = editor.source_of(node), facts.is_compiled(node)
    takes_order = _takes_order(node, name, is_method)
    is_sure = all(one.is_certain and (order or one.rank == len(layout.shape)) for one in facts.values[node])
    if not is_sure:
        _convert_after_a_test(editor, facts, node, layout)
    elif order and takes_order and not is_compiled:
        editor.note(node)
        source.add_argument(node, f'order="{order}"')
    elif takes_order and library != "numba" and (code := _allocation(facts, node, layout)):
        editor.replace(node, code)
    elif is_compiled:
        raise NoEdit(
            f"`{ast.unparse(node)}` cannot be given other strides in a kernel", facts.files.line_of(node)
        )
    elif library != "numba":
        _convert(editor, node, _rearranged(facts, node, layout, editor.module(node, library)))
    elif order and name == "to_device":
        _convert(editor, node.args[0], _rearranged(facts, node, layout, editor.module(node, "numpy")))
    else:
        raise NoEdit("numba's device arrays have only C and F order", facts.files.line_of(node))


def _allocation(facts: Facts, node: Any, layout: Layout) -> str:
    """The call itself with other extents. Its arguments may be repeated or swapped, so they must be plain."""
    name, is_method = _called(facts, node)
    if is_method or name not in known.ALLOCATING | known.ALLOCATING_ALIKE or not node.args:
        return ""
    arguments = [*node.args, *(one.value for one in node.keywords)]
    parts = [part for one in arguments for part in ast.walk(one)]
    has_effects = any(isinstance(one, ast.Call | ast.NamedExpr) or facts.calls.get(one) for one in parts)
    has_arrays = any(arrays_among(facts.values[one]) for one in arguments[1:])
    has_own_shape = name in known.ALLOCATING_ALIKE and node.keywords
    if (
        has_effects
        or has_arrays
        or has_own_shape
        or {one.rank for one in facts.values[node]} != {len(layout.shape)}
    ):
        return ""
    return (edited_allocation(f"_ = {ast.unparse(node)}", layout) or "").removeprefix("_ = ")


def _rearranged(facts: Facts, node: ast.expr, layout: Layout, module: str) -> str:
    """`asfortranarray` would add an axis to an array that has none."""
    if (order := order_of(layout)) and not all(one.rank for one in facts.values[node]):
        return f'{module}.asarray({_ARRAY}, order="{order}")'
    return rearranged(_ARRAY, layout, module)


def _convert_after_a_test(editor: Editor, facts: Facts, node: ast.expr, layout: Layout) -> None:
    statement = facts.files.parents[node]
    name, is_array = statement.targets[0].id, all(one.is_certain for one in facts.values[node])
    rank = f"{name}.ndim" if is_array else f'getattr({name}, "ndim", 0)'
    code = rearranged(name, layout, editor.module(node, _library(facts, node)))
    editor.note(node)
    editor.source_of(node).add_after(statement, f"if {rank} == {len(layout.shape)}:\n    {name} = {code}")


def _convert(editor: Editor, node: ast.expr, code: str) -> None:
    source = editor.source_of(node)
    is_long = ".pad(" in code or (
        ".transpose(" in code and (node.end_col_offset or 0) + len(code) > _LINE_WIDTH
    )
    match source.parents[node]:
        case ast.Assign(targets=[ast.Name(id=name)]) as statement if is_long:
            editor.note(node)
            return source.add_after(statement, f"{name} = {code.replace(_ARRAY, name)}")
    if f"{_ARRAY}." in code and not isinstance(node, ast.Call | ast.Subscript | ast.Attribute):
        code = code.replace(_ARRAY, f"({_ARRAY})")
    return editor.surround(node, *code.split(_ARRAY))
