"""The text of a kernel's shaped copy, and of the helpers that it passes its buffers to."""

import ast
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from layoutevo.handover.copies import copy_text
from layoutevo.handover.functions import Function, Sources, free_name
from layoutevo.handover.source import PythonSource
from layoutevo.handover.support import Style, Support
from layoutevo.program.axes import Axes
from layoutevo.rewriting.flat.finding import condition_text, conditions_of, parsed, returned_buffer
from layoutevo.rewriting.flat.polynomials import Atom, Polynomial, alone, operation_text, tight
from layoutevo.rewriting.flat.reading import Access, Findings, Reading, flat_grids, read
from layoutevo.rewriting.flat.splitting import split

_UNNAMED = "__the_copy__"
_ARITHMETIC = ast.BinOp | ast.Add | ast.Sub | ast.Mult | ast.Name | ast.Constant | ast.expr_context


@dataclass(frozen=True)
class Copy:
    """`statements` are those of the `function` that it kept, as `ast.walk` has them. It may add a `test`."""

    function: Function
    name: str
    statements: tuple[ast.stmt, ...]
    test: int | None


class _WithAxes(Function):
    """Its explicit signatures take the buffers with so many axes."""

    ranks: dict[str, int]

    @property
    def declared(self) -> list[Any]:
        def shaped(name: str, kind: Any) -> Any:
            return kind.copy(ndim=self.ranks[name]) if name in self.ranks else kind

        return [one.replace(args=tuple(map(shaped, self.parameters, one.args))) for one in super().declared]


class Writer:
    """It adds `copies` to the `sources`, each proved for the source as it now stands. Raises `NoEdit`."""

    def __init__(self) -> None:
        self.sources, self.copies = Sources(), dict[str, Copy]()  # by their text

    def kernel(self, kernel: Any, axes: Axes) -> Copy:
        function = Function(kernel, self.sources)
        lengths = {text for texts in axes.extents.values() for text in texts}
        roots = {name: name not in axes.raveled for name in axes.extents}
        self._found = found = Findings(
            roots,
            axes.integers.__contains__,
            lambda one: condition_text(one) in axes.conditions or str(one) in lengths,
            self.sources,
        )
        self._extents = extents = {
            root: tuple(parsed(function, found.is_integer, one) for one in texts)
            for root, texts in axes.extents.items()
        }
        reading = read(function, found)
        returns = returned_buffer(reading)
        for obstacle in found.obstacles.values():
            raise obstacle
        if (
            returns != axes.returns
            or not roots.keys() <= function.parameters.keys()
            or any(one.age or not one.terms for each in extents.values() for one in each)
            or any(extents[root] != one for root, one in found.reshaped.items())
            or any(extents[a] != extents[b] for a, b in found.ties)
            or not {*conditions_of(reading, extents)} <= {*axes.conditions}
        ):
            raise function.obstacle(function.node, f"{function.name} no longer has the axes that were tuned")
        return self._copy(reading, self._test(axes))

    def _test(self, axes: Axes) -> list[str]:
        """Arrays may be packed once, and then meet other arguments."""
        tests = [
            f"{root}.shape[{axis}] != {text}"
            for root, texts in axes.extents.items()
            for axis, text in enumerate(texts, 1)
            if text != f"{root}.shape[{axis}]"
        ]
        tests += [one.replace(" <= ", " > ").replace(" == ", " != ") for one in axes.conditions]
        test = self._with_sizes(" or ".join(tests))
        message = f"The axes of {' and '.join(axes.extents)} do not suit the other arguments."
        return [f"if {test}:", f'\traise ValueError("{message}")'] * bool(test)

    def _with_sizes(self, code: str) -> str:
        """Code for the flat buffers, as it reads for those with axes."""
        return re.sub(
            r"\blen\((\w+)\)", lambda m: f"{m[1]}.size" if self._found.roots.get(m[1]) else m[0], code
        )

    def _copy(self, reading: Reading, opening: list[str]) -> Copy:
        function = _WithAxes(reading.function.dispatcher, self.sources)
        function.ranks = {
            name: 1 + len(self._extents[grid.root])
            for name, value in reading.arguments.items()
            for grid in flat_grids(value)
        }
        source, draft, body = function.source, function.source.draft(), reading.function.node.body
        for node, edit in reading.edits.items():
            if isinstance(edit, Access):
                draft.replace(node.slice, self._subscript(reading, node, edit, draft))
            elif isinstance(edit, tuple):
                draft.replace(node, edit[0].format(draft.edited_text_of(edit[1])))
            elif _is_changed(edit):
                draft.replace(node.func, self._helper(reading.function, node, edit))
        for node in [one for one, value in reading.returns.items() if flat_grids(value)]:
            draft.replace(node, "return")
        first = body[bool(ast.get_docstring(function.node)) and len(body) > 1]
        if source.text[source.lines_of(first)[0] : source.range_of(first)[0]].strip():
            raise function.obstacle(first, f"the first statement of {function.name} does not start a line")
        margin = source.indentation_of(first)
        unit, above = (
            margin.removeprefix(source.indentation_of(function.node)),
            source.start_with_comments(first),
        )
        opening = [f"\n{margin}" + line.replace("\t", unit) for line in opening]
        draft.insert(len(source.text[:above].removesuffix("\n").removesuffix("\r")), "".join(opening))
        dropped = _drop_idle_statements(function, draft)
        support = Support(source, Style())
        text = copy_text(function, draft, _UNNAMED, {}, support)
        if text not in self.copies:
            name = free_name(
                f"{function.public_name}_shaped", {*source.words, *(c.name for c in self.copies.values())}
            )
            kept = [
                one for one in ast.walk(function.node) if isinstance(one, ast.stmt) and one not in dropped
            ]
            self.copies[text] = Copy(function, name, tuple(kept), body.index(first) if opening else None)
            # A kernel with signatures compiles at once, and may come to call its copy.
            function.add_beside(text.replace(_UNNAMED, name), comes_first=bool(function.declared))
            for statement in support.imports:
                source.add_import(statement)
        return self.copies[text]

    def _helper(self, caller: Function, call: ast.Call, reading: Reading) -> str:
        helper = reading.function
        is_near = helper.source is caller.source and caller.node in ast.walk(
            helper.source.parents[helper.node]
        )
        if not (is_near and isinstance(call.func, ast.Name) and caller.is_fixed(call.func.id)):
            raise caller.obstacle(call, f"a copy of {helper.name} could not be reached from here")
        return self._copy(reading, []).name

    def _subscript(self, reading: Reading, node: ast.Subscript, access: Access, draft: PythonSource) -> str:
        """An index whose parts are no longer at hand is divided out of the flat one."""
        extents, array = self._extents[access.root], draft.edited_text_of(node.value)
        codes = {one: f"{array}.shape[{n}]" for n, one in enumerate(extents, 1) if one.atoms}
        for value, code in access.codes.items():
            codes |= (
                {value: code if isinstance(code, str) else draft.edited_text_of(code)} if value.atoms else {}
            )
        indices = []
        for axis, index in enumerate(split(access, extents, self._found.may_assume).indices):
            try:
                indices.append(_as_integer(self._code(reading, index, codes), index))
            except LookupError:
                flat = tight(_as_integer(draft.edited_text_of(node.slice), access.index))
                lengths = [tight(codes.get(one, str(one))) for one in extents]
                indices.append(" // ".join([flat, *lengths[axis:]]) + f" % {lengths[axis - 1]}" * bool(axis))
        return ", ".join(indices)

    def _code(self, reading: Reading, value: Polynomial, codes: Mapping[Polynomial, str]) -> str:
        """The author's own words where there are any. Raises `LookupError` for what no variable holds."""

        def of_atom(atom: Atom) -> str:
            if alone(atom) in codes:
                return tight(codes[alone(atom)])
            if atom.operands:
                return operation_text(atom, lambda one: self._code(reading, one, codes))
            is_reassigned = {*re.findall(r"\w+", atom.text)} & reading.function.assigned
            if atom.age or is_reassigned or reading.function is not reading.kernel:
                raise LookupError(atom)
            return self._with_sizes(atom.text)

        if value in codes:
            return codes[value]
        try:
            return value.text(of_atom)
        except LookupError:
            for other, code in codes.items():
                if offset := (value - other).number:
                    return f"{tight(code)} {'+' if offset > 0 else '-'} {abs(offset)}"
            raise


def _as_integer(code: str, value: Polynomial) -> str:
    """An array or a slice would pick other elements in its new place. `int` refuses them."""
    return code if all(atom.is_integer for atom in value.leaves()) else f"int({code})"


def _is_changed(helper: Reading) -> bool:
    """Whether it needs a copy."""
    edits = any(not isinstance(one, Reading) or _is_changed(one) for one in helper.edits.values())
    return edits or bool(helper.function.declared and flat_grids((*helper.arguments.values(),)))


def _drop_idle_statements(function: Function, draft: PythonSource) -> set[ast.stmt]:
    """Such as `A = A`, a last `return`, and the arithmetic for a flat index that nothing reads any more."""
    source, dropped = function.source, set[ast.stmt]()

    def is_idle(node: ast.stmt, read_now: set[str]) -> bool:
        match node:
            case ast.Return():
                return node is function.node.body[-1] and draft.edited_text_of(node) == "return"
            case ast.Assign([ast.Name(name)], value) | ast.AugAssign(ast.Name(name), _, value):
                is_plain = all(isinstance(one, _ARITHMETIC) for one in ast.walk(value))
                is_same = isinstance(node, ast.Assign) and draft.edited_text_of(value) == name
                return is_same or (is_plain and name in read_before - read_now and name in indices)
        return False

    def names_read(tree: ast.AST) -> set[str]:
        return {
            one.id for one in ast.walk(tree) if isinstance(one, ast.Name) and isinstance(one.ctx, ast.Load)
        }

    read_before, idle = names_read(function.node), [function.node]
    indices = read_before - function.parameters.keys()
    while idle:
        text = draft.edited_text(*source.lines_of(function.node))
        read_now = names_read(ast.parse("if True:\n" * text[:1].isspace() + text))
        blocks = [getattr(one, part, ()) for one in ast.walk(function.node) for part in ("body", "orelse")]
        left = [[one for one in block if one not in dropped] for block in blocks if isinstance(block, list)]
        idle = [one for block in left for one in block if len(block) > 1 and is_idle(one, read_now)]
        idle = [
            one for one in idle if source.text[slice(*source.lines_of(one))].strip() == source.text_of(one)
        ][:1]
        for node in idle:
            draft.replace_range(
                source.line_range(node.lineno - 1, node.lineno - 1)[1], source.lines_of(node)[1], ""
            )
            dropped.add(node)
    return dropped
