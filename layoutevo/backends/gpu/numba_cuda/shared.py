"""The edits that give a numba.cuda kernel's shared arrays other layouts, and the kernel with them."""

import ast
import linecache
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from layoutevo.backends.gpu.ptx.assembly import SharedArray
from layoutevo.backends.gpu.ptx.text import Edit, edited
from layoutevo.backends.gpu.shared import rewritten_subscripts
from layoutevo.backends.interface import Unusable
from layoutevo.layout import Layout, Plan


class SourceEdit(NamedTuple):
    file: str
    old: str
    new: str


def source_edit(function: FunctionType, arrays: dict[str, SharedArray], shared: Plan) -> SourceEdit:
    file = function.__code__.co_filename
    old = _Source("".join(linecache.getlines(file)))
    edits = [edit for place, layout in shared.items() for edit in old.edits(function, arrays[place], layout)]
    return SourceEdit(file, old.text, edited(old.text, edits))


def edited_kernel(dispatcher: Any, edit: SourceEdit) -> Any:
    """A new kernel with the old one's globals, closure and options."""
    old = dispatcher.py_func
    wanted = old.__code__.co_name, old.__code__.co_firstlineno
    codes = [compile(edit.new, edit.file, "exec")]
    for code in codes:
        codes += [one for one in code.co_consts if isinstance(one, CodeType)]
    code = next(one for one in codes if (one.co_name, one.co_firstlineno) == wanted)
    cells = dict(zip(old.__code__.co_freevars, old.__closure__ or ()))
    closure = tuple(cells[name] for name in code.co_freevars)
    new = FunctionType(code, old.__globals__, old.__name__, old.__defaults__, closure)
    return type(dispatcher)(new, dispatcher.targetoptions)


class _Source:
    def __init__(self, text: str) -> None:
        self.text, self._lines, self._tree = text, text.splitlines(keepends=True), ast.parse(text)

    def edits(self, function: FunctionType, array: SharedArray, layout: Layout) -> Iterator[Edit]:
        """Raises `Unusable` unless the kernel itself declares the array, and only ever indexes it."""
        line = int(array.line.rpartition(":")[2])
        scopes = [
            node
            for node in ast.walk(self._tree)
            if isinstance(node, ast.FunctionDef) and node.name == function.__name__
            if node.lineno <= line <= (node.end_lineno or 0)
        ]
        nodes = [*ast.walk(scopes[-1])] if scopes else []
        match [node for node in nodes if isinstance(node, ast.Assign) and node.lineno == line]:
            case [ast.Assign(targets=[ast.Name(id=name)], value=ast.Call(args=args, keywords=keywords))]:
                shape = [*args, *(one.value for one in keywords if one.arg == "shape")][0]
            case _:
                raise Unusable("not possible, since the kernel's own source does not declare the array")
        indices = [index for node in nodes if (index := _index_into(name, node))]
        mentions = sum(isinstance(node, ast.Name) and node.id == name for node in nodes)
        ranks = {len(index) for index in indices}
        if (
            mentions != len(indices) + 1
            or len(ranks) != 1
            or any(_is_odd(one) for index in indices for one in index)
        ):
            raise Unusable(f"not possible, since {name} is also used other than by its indices")
        if any(layout.pad):
            yield self._padded(shape, layout, is_flat=ranks.pop() < len(layout.shape))
        for index in indices:
            if last := rewritten_subscripts([*map(self._grouped, index)], layout, "//"):
                yield *self._span(index[-1]), last

    def _padded(self, shape: ast.expr, layout: Layout, is_flat: bool) -> Edit:
        """With plain numbers, since numba takes no sum for a constant."""
        last = shape.elts[-1] if isinstance(shape, ast.Tuple) else shape
        if is_flat:
            return *self._span(last), str(layout.size)
        if last is shape:
            return *self._span(shape), str((*layout.shape[:-1], layout.shape[-1] + layout.pad[-1]))
        return *self._span(last), str(layout.shape[-1] + layout.pad[-1])

    def _span(self, node: ast.expr) -> tuple[int, int]:
        def place(line: int, byte: int) -> int:
            return sum(map(len, self._lines[: line - 1])) + len(
                self._lines[line - 1].encode()[:byte].decode()
            )

        if node.lineno != node.end_lineno:
            raise Unusable("not possible, since an index of the array takes several lines")
        return place(node.lineno, node.col_offset), place(node.lineno, node.end_col_offset or 0)

    def _grouped(self, node: ast.expr) -> str:
        text = self.text[slice(*self._span(node))]
        return text if isinstance(node, ast.Name | ast.Attribute | ast.Constant) else f"({text})"


def _index_into(name: str, node: ast.AST) -> list[ast.expr]:
    """In `tile[i, j]`, or in `cuda.atomic.add(tile, (i, j), x)`."""
    match node:
        case (
            ast.Subscript(value=ast.Name(id=found), slice=index)
            | ast.Call(
                func=ast.Attribute(value=ast.Attribute(attr="atomic")), args=[ast.Name(id=found), index, *_]
            )
        ) if found == name:
            return index.elts if isinstance(index, ast.Tuple) else [index]
    return []


def _is_odd(index: ast.expr) -> bool:
    """A slice, an index from the end, or one that could have effects if it were repeated."""
    return isinstance(index, ast.Slice | ast.UnaryOp) or any(isinstance(n, ast.Call) for n in ast.walk(index))
