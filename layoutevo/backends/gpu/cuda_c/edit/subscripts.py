"""Putting a macro into each subscript of an array. For plain arrays, the macro changes nothing."""

import re
from collections.abc import Collection
from functools import cached_property

from tree_sitter import Node

from layoutevo.backends.gpu.cuda_c.edit.elements import callee_name
from layoutevo.backends.gpu.cuda_c.edit.owner import CudaSource
from layoutevo.backends.gpu.cuda_c.edit.pointers import Access, Pointer, Uses
from layoutevo.backends.gpu.cuda_c.edit.syntax import (
    Function,
    ancestors,
    declared_kinds,
    declared_name,
    has_no_effects,
    operator,
    parent,
    part,
    role,
    span,
    with_parentheses,
    without_parentheses,
)

_LOOPS = ("for_statement", "while_statement", "do_statement")
_ONLY_READS = ("binary_expression", "subscript_argument_list", "unary_expression", "initializer_list")
_TAKES_VALUES = ("min", "max", "int", "unsigned", "long", "size_t", "float", "double", "static_cast")
_BINDS_TIGHTLY = (
    *("identifier", "number_literal", "parenthesized_expression", "field_expression", "call_expression"),
    *("subscript_expression", "update_expression", "cast_expression", "unary_expression"),
)


class Subscripts:
    """`flat` names the macro for an element's number, and `by_row` the one for `i * n + j`.

    The second is used in loops, where `n` is one of `row_lengths`. It notes those in `assumed`, by kernel.
    Whatever adds to a helper's parameters or variables is called `start`.
    """

    def __init__(
        self, uses: Uses, source: CudaSource, flat: str, by_row: str, start: str, row_lengths: Collection[str]
    ) -> None:
        self._uses, self._syntax, self._source = uses, uses.syntax, source
        self._flat, self._by_row, self._start, self._row_lengths = flat, by_row, start, row_lengths
        self._starts: dict[Function, str] = {}
        self.assumed: set[tuple[str, str]] = set()
        self.count_by_row = 0

    def edit(self) -> None:
        for node, pointer in self._uses.accessors.items():
            if not self._is_at_start(pointer):
                raise self._syntax.refusal(f"the accessor {pointer.name} belongs to a part of an array", node)
        for access in self._uses.accesses.values():
            self._edit(access)
        for declarator in self._uses.elements.references:
            self._source.replace_range(*span(part(parent(declarator), "type")), "auto")
            if "const" not in map(self._syntax.text, parent(declarator).children):
                self._source.insert(declarator.start_byte, "&")

    def _edit(self, access: Access) -> None:
        node, address, pointer = access
        source, start = self._source, self._start_for(access)
        is_record = bool(self._uses.dtype.names)
        opening, closing = (f"{self._flat}({start}, ", ")") if is_record else (f"{start}[{self._flat}(", ")]")
        is_start = self._syntax.text(without_parentheses(address)) == start
        if node == address:
            is_sum = address.type in _BINDS_TIGHTLY or operator(address) in ("+", "-")
            source.surround_range(
                *span(address), f"&{opening}{'(' * (not is_sum)}", f"{')' * (not is_sum)} - {start}{closing}"
            )
        elif node.type == "pointer_expression":
            source.replace_range(node.start_byte, address.start_byte, opening)
            source.surround_range(*span(node), "", f" - {start}{closing}")
        elif node.type == "field_expression":
            source.surround_range(*span(address), opening, f" - {start}{closing}")
            source.replace_range(*span(part(node, "operator")), ".")
        else:
            (index,), (left, right) = self._index(node), span(part(node, "indices"))
            if is_start and not is_record:
                return self._edit_index(index, pointer)
            is_tight = is_start or index.type in _BINDS_TIGHTLY or operator(index) in ("*", "/", "%")
            source.surround_range(*span(node), f"{self._flat}(" if is_start else opening, "")
            source.replace_range(left, left + 1, ", " if is_start else f" - {start} + {'(' * (not is_tight)}")
            source.replace_range(right - 1, right, ")" * (not is_tight) + closing)
        return None

    def _index(self, subscript: Node) -> list[Node]:
        if len(indices := part(subscript, "indices").named_children) != 1:
            raise self._syntax.refusal(f"a subscript of {self._uses.array} has a comma", subscript)
        return indices

    def _edit_index(self, index: Node, pointer: Pointer) -> None:
        if not (parts := self._row_and_column(index, pointer)):
            return self._source.surround_range(*span(index), f"{self._flat}(", ")")
        row, column, length = (self._source.quoted(*span(without_parentheses(one))) for one in parts)
        self.assumed.add((pointer.function.name, length))
        self.count_by_row += 1
        return self._source.replace_range(*span(index), f"{self._by_row}({row}, {column}, {length})")

    def _row_and_column(self, index: Node, pointer: Pointer) -> tuple[Node, Node, Node] | None:
        """The `i`, `j` and `n` of `i * n + j`, in any order. Only in a loop is it worth the longer text."""
        kernel = self._syntax.function_around(index.start_byte)
        is_in_a_loop = any(one.type in _LOOPS for one in ancestors(index))
        if kernel != pointer.function or not kernel.is_kernel or not is_in_a_loop:
            return None
        if operator(index) != "+" or not has_no_effects(index) or "[" in self._syntax.text(index):
            return None
        for product, column in _both_ways(index):
            for row, length in _both_ways(product) if operator(product) == "*" else ():
                name = self._syntax.text(length)
                if name in self._row_lengths and name in kernel.parameters and self._is_fixed(name, kernel):
                    return row, column, length
        return None

    def _is_fixed(self, parameter: str, kernel: Function) -> bool:
        return all(map(self._only_reads, self._syntax.mentions(parameter, kernel.body)))

    def _only_reads(self, mention: Node) -> bool:
        mention = with_parentheses(mention)
        if parent(mention).type == "argument_list":
            if not (callees := self._syntax.named(name := callee_name(self._syntax, mention))):
                return name in _TAKES_VALUES and "&" not in self._syntax.text(parent(parent(mention)))
            kinds = [kind for one in callees for each in one.declarations for kind in declared_kinds(each)]
            return "reference" not in kinds and not any(one.is_macro for one in callees)
        is_copied = role(mention) == ("init_declarator", "value") and not declared_kinds(parent(mention))
        is_cast = role(mention) == ("cast_expression", "value") and "&" not in self._syntax.text(
            parent(mention)
        )
        is_read = parent(mention).type in _ONLY_READS or role(mention) == ("assignment_expression", "right")
        return is_copied or is_cast or is_read

    def _start_for(self, access: Access) -> str:
        """A name, valid at the access, for the array's first element."""
        pointer, function = access.pointer, self._syntax.function_around(access.node.start_byte)
        if function == pointer.function:
            return pointer.name if self._is_at_start(pointer) else self._start_in(function)
        if all(self._is_at_start(one) for one in self._uses.pointers if one.name == pointer.name):
            return pointer.name
        raise self._syntax.refusal(
            f"a macro uses a pointer into the middle of {self._uses.array}", access.node
        )

    def _start_in(self, function: Function | None) -> str:
        if not function or function.is_macro:
            reason = f"a macro uses a pointer into the middle of {self._uses.array}"
            raise self._syntax.refusal(reason, function.at if function else 0)
        if function not in self._starts:
            parameters = [
                one for one in self._uses.pointers if one.function == function and one.position is not None
            ]
            whole = sorted(self._given_the_start & {*parameters}, key=lambda one: (one.is_moved, one.name))
            self._starts[function] = whole[0].name if whole and not whole[0].is_moved else self._start
            if not whole:
                self._add_parameter(function, parameters[0])
            elif whole[0].is_moved:
                space = re.compile(r"\s*").match(self._syntax.code, function.body[0])
                assert space
                indentation = space[0][max(space[0].rfind("\n"), 0) :]
                self._source.insert(space.end(), f"const auto {self._start} = {whole[0].name};{indentation}")
        return self._starts[function]

    def _add_parameter(self, helper: Function, like: Pointer) -> None:
        declaration = helper.declarations[like.position or 0]
        name = declared_name(declaration)
        assert name
        kind = re.sub(r"\s*__restrict(__)?", "", self._source.quoted(declaration.start_byte, name.start_byte))
        self._source.insert(
            helper.declarations[-1].end_byte,
            f", {kind}{self._start}{self._syntax.code[name.end_byte : declaration.end_byte]}",
        )
        for at in self._syntax.references_to(helper):
            if not self._uses.is_launched(at):
                raise self._syntax.refusal(
                    f"another kernel calls {helper.name}, which gets a part of an array", at
                )
        for call in like.calls:
            start = self._start_in(self._syntax.function_around(call.start_byte))
            self._source.insert(call.end_byte - 1, f", {start}")

    def _is_at_start(self, pointer: Pointer) -> bool:
        return pointer in self._given_the_start and not pointer.is_moved

    @cached_property
    def _given_the_start(self) -> set[Pointer]:
        """The parameters that point to the first element in every call."""
        found = {one for one in self._uses.pointers if one.position is not None}

        def is_the_start(argument: Node) -> bool:
            name = without_parentheses(argument)
            origins = self._uses.origins.get(name, ()) if name.type == "identifier" else ()
            return bool(origins) and all(one in found and not one.is_moved for one in origins)

        while others := {one for one in found if not all(map(is_the_start, one.arguments))}:
            found -= others
        return found


def _both_ways(operation: Node) -> list[tuple[Node, Node]]:
    left, right = part(operation, "left"), part(operation, "right")
    return [(without_parentheses(left), right), (without_parentheses(right), left)]
