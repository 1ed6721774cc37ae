"""Following the pointers into one array through a source, to every place where they reach an element.

Only the uses that are listed here are followed, and any other raises `NoEdit`. Pointer arithmetic stays as it
is, so a pointer's distance from the array's start goes on counting elements in the plain order.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from tree_sitter import Node

from layoutevo.backends.gpu.cuda_c.edit.elements import (
    Elements,
    callee_name,
    goes_to_an_intrinsic,
    invocations,
    is_macro_value,
    position_of,
)
from layoutevo.backends.gpu.cuda_c.edit.syntax import (
    Function,
    Range,
    Syntax,
    declared_kinds,
    declared_name,
    operator,
    parent,
    part,
    role,
    with_parentheses,
    without_parentheses,
)

_COMPARISONS = ("<", "<=", ">", ">=", "==", "!=", "&&", "||")
_NULL = ("0", "NULL", "nullptr")
_DROPS_OR_TESTS_IT = {
    *(("for_statement", place) for place in ("initializer", "condition", "update")),
    ("comma_expression", "left"),
    ("condition_clause", "value"),
    ("conditional_expression", "condition"),
    ("unary_expression", "argument"),
}


@dataclass(eq=False)
class Pointer:
    """A variable or a parameter of `function`. A helper's parameter has the `calls` that give it a value."""

    name: str
    function: Function
    scope: Range
    position: int | None = None
    calls: list[Node] = field(default_factory=list)
    is_moved: bool = False

    @property
    def arguments(self) -> list[Node]:
        return [part(call, "arguments").named_children[self.position or 0] for call in self.calls]


class Access(NamedTuple):
    """`node` reaches an element through `address`, an expression that starts from `pointer`.

    It is a subscript, `*address` or `address->x`. For the argument of an intrinsic, it is `address` itself.
    """

    node: Node
    address: Node
    pointer: Pointer


class Uses:
    """Of the array that `kernels` have in these parameters. `launched` are all the kernels that will run."""

    def __init__(
        self,
        syntax: Syntax,
        array: str,
        dtype: np.dtype,
        parameters: Sequence[tuple[Function, str]],
        launched: Sequence[Function],
    ) -> None:
        self.syntax, self.array, self.dtype, self._launched = syntax, array, dtype, launched
        self.elements = Elements(syntax, array, dtype)
        self.accesses: dict[Node, Access] = {}
        self.accessors: dict[Node, Pointer] = {}
        """The `A` of each `A(i, j)`."""
        self.pointers = [
            Pointer(name, kernel, kernel.body, kernel.parameters.index(name)) for kernel, name in parameters
        ]
        self.origins: dict[Node, set[Pointer]] = {}
        """Each expression that points into the array, with the variables that it starts from."""
        self._must_point_here: list[Node] = []
        for pointer in self.pointers:  # the list grows
            for mention in syntax.mentions(pointer.name, pointer.scope):
                self._follow(mention, pointer)
                self._check_macro(mention, pointer)
        self._check_for_other_arrays()

    def is_launched(self, position: int) -> bool:
        """False only within a kernel that the program does not launch."""
        function = self.syntax.function_around(position)
        return not (function and function.is_kernel) or function in self._launched

    def _follow(self, node: Node, pointer: Pointer) -> None:
        """`node` points into the array."""
        if pointer in self.origins.setdefault(node, set()):
            return None
        self.origins[node].add(pointer)
        outer = parent(node)
        match *role(node), operator(outer):
            case ("parenthesized_expression", _, _) | ("binary_expression", _, "+"):
                return self._follow(outer, pointer)
            case "binary_expression", side, "-":
                is_distance = side == "right" or self._is_pointer(part(outer, "right"))
                return None if is_distance else self._follow(outer, pointer)
            case "binary_expression", _, symbol if symbol in _COMPARISONS:
                return None
            case ("subscript_expression", "argument", _) | ("pointer_expression", _, "*"):
                return self._element(outer, node, pointer)
            case "field_expression", "argument", "->" if self.dtype.names:
                self.accesses[outer] = Access(outer, node, pointer)
                return self.elements.field(outer)
            case "call_expression", "function", _ if node.type == "identifier":
                self.accessors[node] = pointer
                return self.elements.check(outer)
            case ("update_expression", _, _) | ("assignment_expression", "left", "+=" | "-=" | "="):
                pointer.is_moved = True
                self._must_point_here += [part(outer, "right")] if operator(outer) == "=" else []
                return self._follow(outer, pointer)
            case "assignment_expression", "right", "=" if declarator := self._declarator(part(outer, "left")):
                return self._add_variable(declarator, pointer)
            case "assignment_expression", "right", "=" if self._is_pointer(part(outer, "left")):
                return None
            case "init_declarator", "value", _ if self._is_a_pointer_variable(outer):
                return self._add_variable(outer, pointer)
            case "conditional_expression", "consequence" | "alternative", _:
                self._must_point_here += [part(outer, "consequence"), part(outer, "alternative")]
                return self._follow(outer, pointer)
            case "comma_expression", "right", _:
                return self._follow(outer, pointer)
            case "argument_list", _, _:
                return self._pass(node, pointer)
            case "expression_statement", _, _ if not is_macro_value(self.syntax, outer):
                return None
            case kind, place, _ if (kind, place) in _DROPS_OR_TESTS_IT:
                return None
        doing = {"cast_expression": "is cast", "return_statement": "is returned"}
        reason = doing.get(outer.type, "is used other than to reach its elements")
        raise self.syntax.refusal(f"a pointer into {self.array} {reason}", node)

    def _element(self, element: Node, address: Node, pointer: Pointer) -> None:
        outer = parent(with_parentheses(element))
        is_address = (outer.type, operator(outer)) == ("pointer_expression", "&")
        if is_address and not goes_to_an_intrinsic(self.syntax, outer):
            return self._follow(outer, pointer)
        self.accesses[element] = Access(element, address, pointer)
        return self.elements.check(element)

    def _pass(self, argument: Node, pointer: Pointer) -> None:
        if goes_to_an_intrinsic(self.syntax, argument) and not self.dtype.names:
            self.accesses[argument] = Access(argument, argument, pointer)
            return
        name, n = callee_name(self.syntax, argument), position_of(argument)
        match self.syntax.named(name):
            case [callee] if n < len(callee.parameters) and not callee.is_kernel:
                if callee.is_macro or declared_kinds(callee.declarations[n]) in (["pointer"], ["array"], []):
                    if not any((one.function, one.position) == (callee, n) for one in self.pointers):
                        self._add_parameter(callee, n)
                    return
        raise self.syntax.refusal(
            f"{self.array} is passed to {name or 'code'} that cannot be edited", argument
        )

    def _add_parameter(self, helper: Function, position: int) -> None:
        calls = [one for one in invocations(self.syntax, helper) if self.is_launched(one.start_byte)]
        for call in calls:
            if call.type != "call_expression" or position >= part(call, "arguments").named_child_count:
                raise self.syntax.refusal(f"{helper.name} is also used without {self.array}", call)
            self._must_point_here.append(part(call, "arguments").named_children[position])
        if helper.declarations:
            self._refuse_volatile(helper.declarations[position])
        if helper.parameters[position]:
            self.pointers.append(Pointer(helper.parameters[position], helper, helper.body, position, calls))

    def _add_variable(self, declarator: Node, source: Pointer) -> None:
        name = declared_name(declarator)
        function = self.syntax.function_around(declarator.start_byte)
        if not name or function != source.function or function.is_macro:
            raise self.syntax.refusal(f"a macro keeps a pointer into {self.array}", declarator)
        self._refuse_volatile(parent(declarator))
        if all(one.scope != self.syntax.scope_of(name) for one in self.pointers):
            self.pointers.append(Pointer(self.syntax.text(name), function, self.syntax.scope_of(name)))
            self._must_point_here += declarator.children_by_field_name("value")

    def _refuse_volatile(self, declaration: Node) -> None:
        """An edited access starts from the array's own pointer, and would lose that."""
        kind = declaration.child_by_field_name("type")
        is_alias = kind and kind.type == "type_identifier" and "volatile" in self.syntax.code
        if is_alias or "volatile" in self.syntax.text(declaration):
            raise self.syntax.refusal(f"a pointer into {self.array} may be volatile", declaration)

    def _declarator(self, variable: Node) -> Node | None:
        """Of the local pointer that an assignment sets."""
        function = self.syntax.function_around(variable.start_byte)
        if variable.type != "identifier" or not function:
            return None
        for at in reversed(self.syntax.positions(self.syntax.text(variable), function.body)):
            name = self.syntax.node_at(at)
            if role(name) == ("pointer_declarator", "declarator"):
                start, end = self.syntax.scope_of(name)
                declarator = parent(name)
                declarator = parent(declarator) if role(declarator)[0] == "init_declarator" else declarator
                if start <= variable.start_byte < end and self._is_local(declarator):
                    return declarator
        return None

    def _is_a_pointer_variable(self, declarator: Node) -> bool:
        kinds = declared_kinds(declarator)
        is_auto = self.syntax.text(parent(declarator).child_by_field_name("type")) == "auto"
        return self._is_local(declarator) and (kinds == ["pointer"] or (is_auto and not kinds))

    def _is_local(self, declarator: Node) -> bool:
        words = {*map(self.syntax.text, parent(declarator).children)}
        return parent(declarator).type == "declaration" and not words & {"static", "extern", "__shared__"}

    def _is_pointer(self, node: Node) -> bool:
        return self._variable_at(self.syntax.text(without_parentheses(node)), node.start_byte) is not None

    def _variable_at(self, name: str, position: int) -> Pointer | None:
        found = (one for one in self.pointers if one.name == name and one.scope[0] <= position < one.scope[1])
        return next(found, None)

    def _check_macro(self, mention: Node, pointer: Pointer) -> None:
        """A macro that names the variable is edited once, so it must mean this array wherever it is used."""
        macro = self.syntax.function_around(mention.start_byte)
        macros = [macro] if macro and macro != pointer.function else []
        for macro in macros:  # the list grows
            for at in filter(self.is_launched, self.syntax.references_to(macro)):
                user = self.syntax.function_around(at)
                if user and user.is_macro and pointer.name not in user.parameters:
                    macros += [user] * (user not in macros)
                elif not self._variable_at(pointer.name, at):
                    raise self.syntax.refusal(f"the macro {macro.name} is also used for another pointer", at)

    def _check_for_other_arrays(self) -> None:
        for node in self._must_point_here:
            if node not in self.origins and self.syntax.text(node) not in _NULL:
                raise self.syntax.refusal(f"one pointer serves for {self.array} and for other memory", node)
        for node in self.origins:
            if operator(node) == "-" and part(node, "right") in self.origins:
                raise self.syntax.refusal(f"a distance within {self.array} cannot be followed", node)
        for pointer in self.pointers:
            if pointer.is_moved and pointer.function.is_macro:
                raise self.syntax.refusal(f"a macro moves a pointer into {self.array}", pointer.function.at)
        for name in {pointer.name for pointer in self.accessors.values()}:
            followed = {node.start_byte for node in self.accessors}
            for access in self.syntax.program.accesses(name):
                if access.start not in followed and self.is_launched(access.start):
                    raise self.syntax.refusal(
                        f"the accessor {name} is also used for another array", access.start
                    )
