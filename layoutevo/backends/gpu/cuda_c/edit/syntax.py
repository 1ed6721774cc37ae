"""A CUDA C source as syntax trees: one for the code, and one for the body of each macro."""

import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

import tree_sitter_cuda
from tree_sitter import Language, Node, Parser

from layoutevo.handover.edit import NoEdit
from layoutevo.program import CudaProgram

Range = tuple[int, int]

_MACRO = re.compile(r"^[ \t]*#[ \t]*define[ \t]+(\w+)(?:\(([^)]*)\))?((?:\\\n|[^\n])*)", re.MULTILINE)
_AROUND_A_MACRO = "void f(){", ";}"
_WITHOUT_EFFECTS = (
    *("identifier", "number_literal", "parenthesized_expression", "binary_expression", "unary_expression"),
    *("conditional_expression", "field_expression", "field_identifier"),
    *("subscript_expression", "subscript_argument_list"),
    *("cast_expression", "type_descriptor", "primitive_type", "sized_type_specifier"),
)
_KEPT = {"__device__", "__constant__", "__managed__", "static"}
_SCOPES = ("compound_statement", "for_statement")


class Function(NamedTuple):
    """A function or a macro, whose name stands `at` a position. Its parameters have `declarations`."""

    name: str
    at: int
    parameters: tuple[str, ...]
    body: Range
    declarations: tuple[Node, ...] = ()
    is_macro: bool = False
    is_kernel: bool = False
    returns_reference: bool = False


class Syntax:
    """Positions count the characters of the source. `place` gives the `file:line` of one."""

    def __init__(self, program: CudaProgram, place: Callable[[int], str]) -> None:
        self.program, self._place = program, place
        self.code = program.code.encode("ascii", "replace").decode()
        self.code = re.sub(
            r'"(?:\\.|[^"\\\n])*"|^[ \t]*#[ \t]*pragma\b.*', _without_words, self.code, flags=re.M
        )
        parser, macros = Parser(Language(tree_sitter_cuda.language())), [*_MACRO.finditer(self.code)]
        self._root = parser.parse(_MACRO.sub(lambda found: _blank(found[0]), self.code).encode()).root_node
        self._macro_roots = {}
        for found in macros:
            opening, closing = _AROUND_A_MACRO
            text = opening.rjust(found.start(3)) + found[3].replace("\\\n", " \n") + closing
            self._macro_roots[found.span(3)] = parser.parse(text.encode()).root_node
        self.functions = [
            Function(
                found[1], found.start(1), (*re.findall(r"\w+", found[2] or ""),), found.span(3), is_macro=True
            )
            for found in macros
        ]
        self.functions += [*self._definitions(self._root)]

    def refusal(self, reason: str, where: Node | int) -> NoEdit:
        return NoEdit(reason, self._place(where if isinstance(where, int) else where.start_byte))

    def text(self, node: Node | None) -> str:
        return self.code[node.start_byte : node.end_byte] if node else ""

    def kernel(self, name: str) -> Function:
        body = self.program.body(name)
        if kernel := next((one for one in self.functions if one.body == body and one.is_kernel), None):
            return kernel
        raise self.refusal(f"the head of {name} cannot be read", self.program.definition(name).start())

    def named(self, name: str) -> list[Function]:
        return [one for one in self.functions if one.name == name]

    def function_around(self, position: int) -> Function | None:
        return next((one for one in self.functions if one.body[0] <= position < one.body[1]), None)

    def positions(self, name: str, scope: Range | None = None) -> list[int]:
        """Wherever a word stands, other than as a member."""
        words = re.compile(rf"(?<![\w.])(?<!->){re.escape(name)}\b").finditer(self.code, *scope or ())
        return [found.start() for found in words]

    def node_at(self, position: int) -> Node:
        """The word there."""
        roots = (root for (start, end), root in self._macro_roots.items() if start <= position < end)
        node = next(roots, self._root).descendant_for_byte_range(position, position + 1)
        assert node
        if any(one.is_error for one in ancestors(node)):
            raise self.refusal("the source cannot be read here", position)
        return node

    def mentions(self, name: str, scope: Range) -> list[Node]:
        """Those in a scope, and in the macros that it uses."""
        macros = [one for one in self._macros_in(scope) if name not in one.parameters]
        for macro in macros:
            if "##" in self.code[slice(*macro.body)]:
                raise self.refusal(f"the macro {macro.name} puts names together", macro.at)
        scopes = [scope, *(macro.body for macro in macros)]
        return [self.node_at(at) for at in sorted({at for one in scopes for at in self.positions(name, one)})]

    def references_to(self, function: Function) -> list[int]:
        """Wherever it is named inside another."""
        found = re.finditer(rf"\b{re.escape(function.name)}\b", self.code)
        return [one.start() for one in found if self.function_around(one.start())]

    def scope_of(self, declared: Node) -> Range:
        """From a local variable's name to the end of its block or loop."""
        block = next(one for one in ancestors(declared) if one.type in _SCOPES)
        return declared.end_byte, block.end_byte

    def variables(self) -> list[Node]:
        """The declarations of what a module keeps from one launch to the next, other than constants."""
        found = []
        for node in descendants(self._root):
            words = {*map(self.text, node.children)} if node.type == "declaration" else set()
            if words & _KEPT and "__shared__" not in words and "function" not in declared_kinds(node):
                is_constant = words & {"const", "constexpr"} and "pointer" not in declared_kinds(node)
                found += [node] * (not is_constant)
        return found

    def _macros_in(self, scope: Range) -> list[Function]:
        found: list[Function] = []
        for stretch in (stretches := [scope]):
            for macro in self.functions:
                if macro.is_macro and macro not in found and self.positions(macro.name, stretch):
                    found.append(macro)
                    stretches.append(macro.body)
        return found

    def _definitions(self, node: Node) -> Iterator[Function]:
        if node.type != "function_definition":
            for child in node.named_children:
                yield from self._definitions(child)
            return
        head = next((one for one in declarators(node) if one.type == "function_declarator"), None)
        if head and not head.has_error and (body := node.child_by_field_name("body")):
            name, inside = part(head, "declarator"), body.start_byte + 1
            declarations = tuple(part(head, "parameters").named_children)
            before = self.code[node.start_byte : head.start_byte]
            yield Function(
                self.text(name).rpartition("::")[2],
                name.start_byte,
                tuple(self.text(declared_name(one)) for one in declarations),
                (inside, self.program.closing(inside, "{}")),
                declarations,
                is_kernel="__global__" in before,
                returns_reference=bool(re.search(r"&|\bdecltype\b", before) or "->" in self.text(head)),
            )


def part(node: Node, field: str) -> Node:
    """A child that the grammar promises."""
    child = node.child_by_field_name(field)
    assert child
    return child


def parent(node: Node) -> Node:
    assert node.parent
    return node.parent


def role(node: Node) -> tuple[str, str]:
    """What its parent is, and what it is to its parent."""
    return parent(node).type, parent(node).field_name_for_child(parent(node).children.index(node)) or ""


def operator(node: Node) -> str:
    symbol = node.child_by_field_name("operator")
    return symbol.type if symbol else ""


def ancestors(node: Node) -> Iterator[Node]:
    while node.parent:
        yield (node := node.parent)


def descendants(node: Node) -> Iterator[Node]:
    yield node
    for child in node.named_children:
        yield from descendants(child)


def declarators(node: Node) -> list[Node]:
    """The layers of a declaration, from the outermost to its name."""
    inner = node.child_by_field_name("declarator")
    if not inner and node.type in ("reference_declarator", "parenthesized_declarator"):
        inner = node.named_children[-1]
    return [inner, *declarators(inner)] if inner else []


def declared_name(node: Node) -> Node | None:
    return next((one for one in declarators(node) if one.type == "identifier"), None)


def declared_kinds(node: Node) -> list[str]:
    """Such as `["pointer"]` for `const float* A`, and none for a plain value."""
    return [one.type.removesuffix("_declarator") for one in declarators(node)[:-1]]


def with_parentheses(node: Node) -> Node:
    while parent(node).type == "parenthesized_expression":
        node = parent(node)
    return node


def without_parentheses(node: Node) -> Node:
    while node.type == "parenthesized_expression":
        node = node.named_children[0]
    return node


def has_no_effects(expression: Node) -> bool:
    """Whether it may be worked out twice."""
    return all(one.type in _WITHOUT_EFFECTS for one in descendants(expression))


def span(node: Node) -> Range:
    return node.start_byte, node.end_byte


def _blank(text: str) -> str:
    return re.sub(r"[^\n]", " ", text)


def _without_words(found: re.Match[str]) -> str:
    """The parser takes a pragma for a statement, and a word in a string is no use of a variable."""
    return f'"{_blank(found[0][1:-1])}"' if found[0].startswith('"') else _blank(found[0])
