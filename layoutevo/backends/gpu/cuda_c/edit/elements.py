"""Checking that an element is used for itself alone, and never as the way to its neighbours."""

import re

import numpy as np
from tree_sitter import Node

from layoutevo.backends.gpu.cuda_c.edit.syntax import (
    Function,
    Syntax,
    ancestors,
    declared_kinds,
    declared_name,
    operator,
    parent,
    part,
    role,
    with_parentheses,
    without_parentheses,
)

_TAKES_ONE_ELEMENT = re.compile(
    r"atomic(Add|Sub|Exch|Min|Max|Inc|Dec|CAS|And|Or|Xor)(_block|_system)?"
    r"|__(ldg|ldca|ldcg|ldcs|ldcv|ldlu|stwb|stcg|stcs|stwt)|(__)?sincos(pi)?f?|modff?|frexpf?"
)
_STILL_THE_ELEMENT = {
    ("parenthesized_expression", ""),
    ("field_expression", "argument"),
    ("conditional_expression", "consequence"),
    ("conditional_expression", "alternative"),
    ("comma_expression", "right"),
    ("assignment_expression", "left"),
    ("update_expression", "argument"),
}
_TAKES_THE_VALUE = {
    *("assignment_expression", "binary_expression", "unary_expression", "conditional_expression"),
    *("comma_expression", "subscript_argument_list", "initializer_list", "sizeof_expression"),
    *("condition_clause", "for_statement", "do_statement", "gnu_asm_input_operand", "gnu_asm_output_operand"),
}


def callee_name(syntax: Syntax, argument: Node) -> str:
    """Of the call that this is an argument of: `f` in `a::f<int>(x)` and in `a.f(x)`."""
    callee = syntax.text(parent(parent(argument)).child_by_field_name("function"))
    return ["", *re.findall(r"\w+", callee.partition("<")[0])][-1]


def position_of(argument: Node) -> int:
    return parent(argument).named_children.index(argument)


def goes_to_an_intrinsic(syntax: Syntax, pointer: Node) -> bool:
    """Whether a pointer is the argument of a function of CUDA's that reaches only the element there."""
    pointer = with_parentheses(pointer)
    name = callee_name(syntax, pointer) if parent(pointer).type == "argument_list" else ""
    return bool(_TAKES_ONE_ELEMENT.fullmatch(name)) and not syntax.named(name)


def invocations(syntax: Syntax, function: Function) -> list[Node]:
    """Each call, or the bare name where there is none."""
    names = map(syntax.node_at, syntax.references_to(function))
    return [*map(_with_its_call, names)]


def _with_its_call(name: Node) -> Node:
    while parent(name).type in ("template_function", "qualified_identifier"):
        name = parent(name)
    return parent(name) if role(name) == ("call_expression", "function") else name


def is_macro_value(syntax: Syntax, statement: Node) -> bool:
    """Whether a statement is only how the body of a macro ends."""
    function = syntax.function_around(statement.start_byte)
    return bool(function and function.is_macro and statement.end_byte > function.body[1])


class Elements:
    """The uses of the elements of `array`. For records, it finds which `fields` are used."""

    def __init__(self, syntax: Syntax, array: str, dtype: np.dtype) -> None:
        self._syntax, self._array, self._dtype = syntax, array, dtype
        self._seen: set[Node] = set()
        self.fields: set[str] = set()
        self.copies_records = False
        self.references: list[Node] = []
        """The declarations of references to records."""

    def check(self, element: Node) -> None:
        if self._dtype.names:
            self._record(with_parentheses(element))
        else:
            self._value(element)

    def field(self, member: Node) -> None:
        """`member` is `record.x` or `pointer->x`."""
        name = self._syntax.text(part(member, "field"))
        if name not in (self._dtype.names or ()):
            raise self._syntax.refusal(f"{name} is no field of the dtype of {self._array}", member)
        self.fields.add(name)
        for _ in self._dtype[name].shape:
            if role(member) not in (("subscript_expression", "argument"), ("field_expression", "argument")):
                raise self._syntax.refusal(f"the field {name} of {self._array} is used as a whole", member)
            member = parent(member)
        self._value(member)

    def _record(self, node: Node) -> None:
        syntax, outer = self._syntax, parent(node)
        match role(node):
            case "field_expression", "argument":
                return self.field(outer)
            case "init_declarator", "value" if declared_kinds(outer) == ["reference"]:
                if len(parent(outer).children_by_field_name("declarator")) == 1:
                    self.references.append(outer)
                    for mention in self._mentions_of(outer):
                        self._record(with_parentheses(mention))
                    return None
            case "init_declarator", "value":
                is_copy = not declared_kinds(outer) and part(parent(outer), "type").type == "type_identifier"
                if is_copy:
                    return self._copy()
            case "assignment_expression", _ if parent(outer).type == "expression_statement":
                if operator(outer) == "=" and not is_macro_value(syntax, parent(outer)):
                    return self._copy()
            case "argument_list", _:
                callees, n = syntax.named(callee_name(syntax, node)), position_of(node)
                if callees and all(self._takes_a_copy(one, n) for one in callees):
                    return self._copy()
        raise syntax.refusal(f"a record of {self._array} is used other than by its fields or as a copy", node)

    def _takes_a_copy(self, function: Function, position: int) -> bool:
        """A template would take whatever stands for the record, and not a copy."""
        if position >= len(function.declarations):
            return False
        declaration = function.declarations[position]
        is_template = any(one.type == "template_declaration" for one in ancestors(declaration))
        is_named = part(declaration, "type").type == "type_identifier"
        return is_named and not is_template and not declared_kinds(declaration)

    def _copy(self) -> None:
        self.copies_records = True
        self.fields |= set(self._dtype.names or ())

    def _value(self, node: Node) -> None:
        while role(node) in _STILL_THE_ELEMENT:
            node = parent(node)
        if node in self._seen:
            return
        self._seen.add(node)
        if (aliases := self._aliases(node)) is None:
            raise self._syntax.refusal(f"the address of an element of {self._array} is used", node)
        for alias in aliases:
            self._value(alias)

    def _aliases(self, node: Node) -> list[Node] | None:
        """The other expressions that stand for the element through this use, or None if it is not known."""
        syntax, outer = self._syntax, parent(node)
        function = syntax.function_around(node.start_byte)
        match outer.type:
            case "pointer_expression":
                return [] if operator(outer) == "&" and goes_to_an_intrinsic(syntax, outer) else None
            case "binary_expression" if operator(outer) == "&" and role(node)[1] == "right":
                left = part(outer, "left")  # `(pointer_type)&A[k]` reads like this
                is_name = left != without_parentheses(left) and without_parentheses(left).type == "identifier"
                return None if is_name else []
            case "cast_expression":
                return None if "&" in syntax.text(part(outer, "type")) else []
            case "call_expression":  # a method, as of a complex number
                return []
            case "init_declarator":
                return self._mentions_of(outer) if "reference" in declared_kinds(outer) else []
            case "argument_list":
                return self._parameters_for(node)
            case "return_statement" if function and not function.is_macro:
                return invocations(syntax, function) if function.returns_reference else []
            case "expression_statement" if function:
                return invocations(syntax, function) if is_macro_value(syntax, outer) else []
        return [] if outer.type in _TAKES_THE_VALUE else None

    def _parameters_for(self, argument: Node) -> list[Node] | None:
        syntax, call, n, mentions = self._syntax, parent(parent(argument)), position_of(argument), []
        if call.type != "call_expression":  # as in `float x(A[k])`
            return None if "reference" in declared_kinds(call) else []
        if "&" in syntax.text(part(call, "function")):  # a cast to a reference
            return None
        for one in syntax.named(callee_name(syntax, argument)):
            if n >= len(one.parameters):
                return None
            if one.is_macro or "reference" in declared_kinds(one.declarations[n]):
                mentions += syntax.mentions(one.parameters[n], one.body)
        return mentions

    def _mentions_of(self, declarator: Node) -> list[Node]:
        if not (name := declared_name(declarator)):
            raise self._syntax.refusal(f"an element of {self._array} is taken apart", declarator)
        return self._syntax.mentions(self._syntax.text(name), self._syntax.scope_of(name))
