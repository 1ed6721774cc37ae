"""What Python does with values: attributes, items, operators, and calls of the user's own code."""

import ast
from collections.abc import Iterator
from typing import Any

import numpy as np

from layoutevo.script.flow import indexing, looped
from layoutevo.script.flow.cupy_kernels import launch_arguments
from layoutevo.script.flow.facts import ANY_KEY, KEYS, RESULT, Facts, held
from layoutevo.script.flow.files import is_generator, parameters_of
from layoutevo.script.flow.values import (
    NONE,
    NUMBER,
    TEXT,
    UNKNOWN,
    UNPICKLED,
    Argument,
    Array,
    Call,
    Class,
    Code,
    Container,
    Descriptor,
    Elements,
    Function,
    Kind,
    Library,
    Method,
    Module,
    Values,
    arrays_among,
    constant_of,
    is_number,
    is_scalar,
)

BASES, DEFAULTS, DATACLASS = "<bases>", "<default of>", "<dataclass>"
"""Slots of a class or a function."""
_PRINTING_METHODS = ("__repr__", "__str__")
_PLAIN_METHODS = {"__init__", "__post_init__", "__call__", "__slots__", *_PRINTING_METHODS}
_PLAIN_BASES = {Library(name) for name in ("builtins.object", "abc.ABC", "typing.NamedTuple")}
_SPECIAL_FIELDS = ("ClassVar", "InitVar", "KW_ONLY")


class Operations:
    """Each operation takes the `node` that asks for it. What it does not know, it lets `escape`."""

    def __init__(self, facts: Facts) -> None:
        self.facts, self.reached = facts, set[Function]()
        self._escaped_in_this_pass: Values = set()

    def start_pass(self) -> None:
        self._escaped_in_this_pass.clear()

    def of_library(self, node: Any, library: Library, name: str) -> Values:
        raise NotImplementedError

    def of_module(self, node: Any, module: Module, name: str) -> Values:
        raise NotImplementedError

    def call_builtin(self, call: Call, function: Library | Method) -> Values | None:
        """For a library's function, or a method of an array, a container or a text. None if unknown."""
        raise NotImplementedError

    def escape(self, node: Any, values: Values, reason: str = "") -> Values:
        """Code that is not followed gets the values, and may keep, change and call all that they hold."""
        facts, seen = self.facts, self._escaped_in_this_pass
        facts.unknown_code.add(node)
        reason = reason or f"`{_brief(node)}` is not known to be blind to the order"
        facts.depends_on_order(node, {*arrays_among(values)}, reason)
        for value in held(values) - seen:
            facts.grow(facts.escaped, [value])
            if not isinstance(value, Array):
                seen.add(value)
                self.escape(node, self._opened(node, value), reason)
        return {UNKNOWN}

    def _opened(self, node: Any, value: Any) -> Values:
        """What the holder of a value can get out of it."""
        facts = self.facts
        match value:
            case Code(node=code) | Method(function=Code(node=code)):
                facts.callbacks.add(code)
                return self.call(Call(node, [], {}, {UNKNOWN}), {value}) | {getattr(value, "receiver", NONE)}
            case Method(receiver=inner) | Descriptor(function=inner):
                return {inner}
            case Container():
                if value.kind is not Kind.TUPLE:
                    facts.store(None, value, ANY_KEY, {UNKNOWN})
                    facts.store(None, value, KEYS, {UNKNOWN})
                return set().union(*facts.slots[value].values(), {value.of_class or NONE})
            case Class():
                return set().union(*facts.slots[value.node].values())
            case Module():
                slots = facts.slots[value]
                for name in [*slots]:
                    facts.store(None, value, name, {UNKNOWN})
                return set().union(*slots.values())
        return set()

    def attribute(self, node: Any, values: Values, name: str) -> Values:
        return set().union(*(self._attribute(node, one, name) for one in values))

    def _attribute(self, node: Any, value: Any, name: str) -> Values:
        facts, is_special = self.facts, name.startswith("__")
        match value:
            case Library():
                return self.of_library(node, value, name)
            case Module() if name != "__dict__":
                return self.of_module(node, value, name)
            case Array():
                if (found := indexing.attribute(facts, node, value, name)) is not None:
                    return found
                if _is_called(facts, node):
                    return {Method(value, name)}
                if _has_fields(facts, node, value) and not hasattr(np.ndarray, name):
                    return {indexing.view(value, None)}
            case Code() | Class() if name in ("__name__", "__doc__"):
                return {TEXT}
            case Class() if not is_special:
                return self.bound(node, self.in_class(value, name, node), value)
            case Container(of_class=Class() as of_class) if not is_special or name in _PLAIN_METHODS:
                if name in of_class.fields:
                    return facts.load(node, value, of_class.fields.index(name))
                found = self.bound(node, self.in_class(of_class, name, node), value)
                if not of_class.fields:
                    return found | facts.load(node, value, name)
                if found:
                    return found
            case Container(kind=Kind.OBJECT) if not is_special:
                return facts.load(node, value, name)
            case Container(kind=Kind.DATA) if not is_special and not _is_called(facts, node):
                return facts.load(node, value, name)
            case Container(of_class=None) if not is_special:
                return {Method(value, name)}
            case _ if is_scalar(value) and not is_special:
                return {Method(TEXT, name)} if _is_called(facts, node) else {NUMBER, TEXT}
        return self.escape(node, {value})

    def bound(self, node: Any, members: Values, receiver: Any) -> Values:
        """What the members of a class are, when taken from the class or from an instance."""
        found: Values = set()
        is_instance = isinstance(receiver, Container)
        for member in members:
            match member:
                case Code() if is_instance:
                    found.add(Method(receiver, member))
                case Descriptor("property", function) if is_instance:
                    found |= self.call(Call(node, [], {}), {Method(receiver, function)})
                case Descriptor("classmethod", function):
                    found.add(Method(receiver.of_class if is_instance else receiver, function))
                case Descriptor("staticmethod", function):
                    found.add(function)
                case _:
                    found.add(member)
        return found

    def lineage(self, of_class: Class) -> list[Class]:
        found = [of_class]
        for one in found:
            found += [
                base
                for base in self.facts.slots[one.node][BASES]
                if isinstance(base, Class) and base not in found
            ]
        return found

    def in_class(self, of_class: Class, name: str, node: Any = None) -> Values:
        """With what any of its bases has under the name, since any may come first."""
        return set().union(*(self.facts.load(node, one.node, name) for one in self.lineage(of_class)))

    def set_attribute(self, node: Any, owners: Values, name: str, values: Values) -> None:
        for owner in owners:
            match owner:
                case Container(kind=Kind.OBJECT | Kind.DATA) | Module() if not name.startswith("__"):
                    self.facts.store(node, owner, name, values)
                case Class():
                    self.facts.store(node, owner.node, name, values)
                case Array() if _has_fields(self.facts, node, owner) and not hasattr(np.ndarray, name):
                    self.facts.write(node, {owner})
                case _:
                    self.escape(node, {owner} | values)

    def items(self, node: Any, values: Values, position: int | None = None) -> Values:
        """What iteration gives, or unpacking at a `position`."""
        facts, found = self.facts, set()
        for value in values:
            if isinstance(value, Array):
                found.add(indexing.row(*held({value})))
            elif isinstance(value, Container) and value.kind is Kind.DICT:
                found |= facts.load(node, value, KEYS)
            elif isinstance(value, Container) and value.kind is not Kind.OBJECT:
                found |= self._contents(node, value, position if value.length else None)
            else:
                found |= {TEXT, NUMBER} if is_scalar(value) else self._part_of(node, value)
        return found

    def _part_of(self, node: Any, value: Any) -> Values:
        is_figure = isinstance(value, Library) and value.package == "matplotlib"
        return {value} if is_figure else self.escape(node, {value})

    def _contents(self, node: Any, container: Container, key: Any) -> Values:
        if isinstance(key, int) and container.length:
            key %= container.length
        elif not (isinstance(key, str) and container.kind in (Kind.DICT, Kind.DATA)):
            key = ANY_KEY
        found = self.facts.load(node, container, key)
        if key == ANY_KEY and self.facts.is_compiled(node):
            self.facts.depends_on_order(
                node, found, "numba needs the arrays in one container to have one order"
            )
        return found

    def subscript(self, node: ast.Subscript, values: Values, index: Values) -> Values:
        found = set()
        for value in values:
            if isinstance(value, Array):
                found |= indexing.subscript(self.facts, node, value)
            elif isinstance(value, Container) and value.kind is not Kind.OBJECT:
                if isinstance(node.slice, ast.Slice) or UNKNOWN in index:
                    kind = Kind.TUPLE if value.kind is Kind.TUPLE else Kind.LIST
                    found.add(self.facts.container(node, kind, self._contents(node, value, None)))
                if not isinstance(node.slice, ast.Slice):
                    found |= self._contents(node, value, constant_of(index))
            elif isinstance(value, Code):  # the launch of a numba.cuda kernel
                found.add(value)
            elif is_scalar(value):
                found |= {TEXT, NUMBER}
            else:
                self.escape(node, index)
                found |= self._part_of(node, value)
        return found

    def set_item(self, node: ast.Subscript, owners: Values, index: Values, values: Values) -> None:
        facts = self.facts
        for owner in owners:
            if isinstance(owner, Array):
                indexing.store(facts, node, owner, values)
                if not indexing.holds_only_numbers(facts, values):
                    self.escape(node, {one for one in values if not isinstance(one, Array)})
            elif isinstance(owner, Container) and owner.kind is not Kind.OBJECT:
                is_update = isinstance(facts.files.parents[node], ast.AugAssign)
                if owner.kind is Kind.DICT and owner.site[1] == UNPICKLED and not is_update:
                    facts.unknown_code.add(node)  # it might be an array of records after all
                is_slice = isinstance(node.slice, ast.Slice)
                self.put(node, owner, index, self.items(node, values) if is_slice else values)
            else:
                self.escape(node, {owner} | index | values)

    def put(self, node: Any, container: Container, keys: Values, values: Values) -> None:
        key = constant_of(keys)
        self.facts.store(node, container, key if isinstance(key, str) else ANY_KEY, values)
        self.facts.store(None, container, KEYS, keys)

    def operate(self, node: Any, operator: Any, operands: list[Values]) -> Values:
        """Any operator but `and`, `or`, `not`, `is` and `in`."""
        facts, every = self.facts, set().union(*operands)
        if not all(operands):
            return set()
        is_repeating = isinstance(operator, ast.Add | ast.Mult | ast.BitOr)
        containers = {one for one in every if isinstance(one, Container) and one.kind is not Kind.OBJECT}
        if others := {one for one in every - containers if not (is_scalar(one) or isinstance(one, Array))}:
            return self.escape(
                node, every if UNKNOWN in others or arrays_among(every) else others | containers
            )
        found: Values = set()
        if any(one is UNKNOWN or getattr(one, "of_class", None) for one in facts.within(containers)):
            facts.unknown_code.update([node] * (not is_repeating))  # it prints or compares what they hold
        if arrays_among(every):
            if not indexing.holds_only_numbers(facts, every):
                return self.escape(node, every)
            if isinstance(operator, ast.Pow):
                indexing.check_power(facts, node, operands)
            is_mask = isinstance(operator, ast.cmpop) or (
                isinstance(operator, ast.BitAnd | ast.BitOr | ast.BitXor | ast.Invert)
                and all(getattr(one, "elements", None) is Elements.BOOLEANS for one in every)
            )
            elements = Elements.BOOLEANS if is_mask else Elements.NUMBERS
            found |= indexing.elementwise(facts, node, operands, elements=elements)
        if all(len(arrays_among(values)) < len(values) for values in operands):
            is_arithmetic = all(map(is_number, every)) or isinstance(operator, ast.cmpop)
            found |= {NUMBER} if is_arithmetic else {NUMBER, TEXT}
            for one in containers if is_repeating else ():
                contents = set().union(*(facts.load(node, other, ANY_KEY) for other in containers))
                found.add(joined := facts.container(node, one.kind, contents))
                facts.store(None, joined, KEYS, facts.load(node, one, KEYS))
        return found

    def call(self, call: Call, functions: Values) -> Values:
        return set().union(*(self._call(call, one) for one in functions))

    def _call(self, call: Call, function: Any) -> Values:
        match function:
            case Code():
                return self._run(call, function)
            case Method(receiver, Code() as code):
                return self._run(call.on(Argument(None, {receiver})), code)
            case Class():
                return self._construct(call, function)
            case Container(of_class=Class()) if methods := self._attribute(call.node, function, "__call__"):
                return self.call(call, methods - {function})
            case Library() | Method():
                if not all(one.values for one in call.arguments if one.node):  # not yet, in this pass
                    return set()
                if (found := self.call_builtin(call, function)) is not None:
                    return found
        return self.escape(call.node, call.values | {function})

    def _run(self, call: Call, code: Code) -> Values:
        """The body is analysed once in each pass, for all its callers together."""
        facts, function = self.facts, code.node
        facts.grow(self.reached, [function])
        facts.calls[call.node].add(function)
        is_configured = isinstance(getattr(call.node, "func", None), ast.Subscript)
        if code.options.takes_a_launch and not (is_configured or facts.is_compiled(call.node)):
            if not (passed := launch_arguments(facts, call)):
                return (
                    self.escape(call.node, call.values)
                    if all(one.values for one in call.arguments)
                    else set()
                )
            call = passed
        if code.options.has_signature:
            facts.depends_on_order(
                call.node, call.values, f"the signature of `{_brief(call.node)}` fixes the order"
            )
        if code.options.has_fastmath and function not in facts.files.proved:
            facts.depends_on_order(call.node, call.values, f"`{_brief(call.node)}` may round by the order")
        if code.options.loops:
            return looped.result(facts, call, code) or self.escape(call.node, call.values)
        bound = facts.bindings[call.node, function] = dict(self._arguments(call, function))
        for name, argument in bound.items():
            facts.store(None, function, name, argument.values)
        results = facts.load(None, function, RESULT)
        is_mapped = any(one.memory in facts.shared for one in arrays_among(facts.within(results)))
        if isinstance(function, ast.AsyncFunctionDef) or (is_mapped and function in facts.compiled):
            return self.escape(call.node, results)
        return {facts.container(function, Kind.GENERATOR, results)} if is_generator(function) else results

    def _arguments(self, call: Call, function: Function) -> Iterator[tuple[str, Argument]]:
        facts, declared, spread = self.facts, function.args, call.spread or set()
        positional = [one.arg for one in (*declared.posonlyargs, *declared.args)]
        named = {one.arg for one in (*declared.args, *declared.kwonlyargs)}
        given = dict(zip(positional, call.positional)) | {
            k: v for k, v in call.keywords.items() if k in named
        }
        for parameter in parameters_of(function):
            if parameter is declared.vararg:
                rest = spread.union(*(one.values for one in call.positional[len(positional) :]))
                yield parameter.arg, Argument(None, {facts.container(parameter, Kind.TUPLE, rest)})
            elif parameter is declared.kwarg:
                rest = spread.union(*(one.values for key, one in call.keywords.items() if key not in named))
                facts.store(None, options := facts.container(parameter, Kind.DICT, rest), KEYS, {TEXT})
                yield parameter.arg, Argument(None, {options})
            else:
                default = facts.load(None, function, (DEFAULTS, parameter.arg))
                yield parameter.arg, given.get(parameter.arg, Argument(None, default | spread))

    def _construct(self, call: Call, of_class: Class) -> Values:
        facts, fields = self.facts, of_class.fields
        made = Container(call.node, Kind.TUPLE if fields else Kind.OBJECT, len(fields) or None, of_class)
        if not self.is_plain(of_class):
            self.escape(
                call.node, call.values | {made}, f"the class of `{_brief(call.node)}` is not followed"
            )
        names = list(fields or self._dataclass_fields(of_class))
        for position, name in enumerate(names):
            values = call.given(position, name) or self.in_class(of_class, name) | (call.spread or set())
            facts.store(call.node, made, position if fields else name, values)
        for one in self.lineage(of_class) if names else ():  # a field's factory runs now
            for field in _annotated(one.node):
                facts.calls[call.node] |= facts.calls.get(field.value, set())
        self.call(call, self.bound(call.node, self.in_class(of_class, "__init__"), made))
        for name in ("__post_init__", *_PRINTING_METHODS):
            methods = self.bound(call.node, self.in_class(of_class, name), made)
            self.call(Call(call.node, [], {}), methods)
            if name in _PRINTING_METHODS:
                facts.callbacks |= {one.function.node for one in methods if isinstance(one, Method)}  # type: ignore[union-attr]
        return {made}

    def _dataclass_fields(self, of_class: Class) -> dict[str, None]:
        classes = [
            one.node for one in reversed(self.lineage(of_class)) if self.facts.slots[one.node][DATACLASS]
        ]
        return dict.fromkeys(name for one in classes for name in annotated_names(one))

    def is_plain(self, of_class: Class) -> bool:
        """Whether Python runs its methods and sets its attributes only where the source says so."""
        return all(
            self._is_plain_itself(one.node, bool(self._dataclass_fields(of_class)))
            for one in self.lineage(of_class)
        )

    def _is_plain_itself(self, node: Any, is_dataclass: bool) -> bool:
        slots = {str(key): values for key, values in self.facts.slots[node].items() if values}
        bases, members = slots.get(BASES, set()), set().union(*slots.values())
        has_other_bases = any(not isinstance(base, Class) or base.fields for base in bases - _PLAIN_BASES)
        has_special_methods = any(key[:2] == key[-2:] == "__" for key in slots.keys() - _PLAIN_METHODS)
        has_descriptors = any(one is UNKNOWN or getattr(one, "of_class", None) for one in members)
        fields = _annotated(node)
        has_special_fields = any(
            word in ast.unparse(one.annotation) for word in _SPECIAL_FIELDS for one in fields
        )
        has_open_order = is_dataclass and (has_special_fields or len(bases) > 1)
        has_metaclass = isinstance(node, ast.ClassDef) and node.keywords
        return not (
            has_other_bases or has_special_methods or has_descriptors or has_open_order or has_metaclass
        )


def _annotated(of_class: Any) -> list[ast.AnnAssign]:
    return [one for one in getattr(of_class, "body", ()) if isinstance(one, ast.AnnAssign)]


def annotated_names(statement: ast.ClassDef) -> tuple[str, ...]:
    return tuple(ast.unparse(one.target) for one in _annotated(statement))


def _is_called(facts: Facts, node: Any) -> bool:
    return getattr(facts.files.parents.get(node), "func", None) is node


def _has_fields(facts: Facts, node: Any, array: Array) -> bool:
    """Only numba gives the fields of a plain array as attributes."""
    return array.elements is Elements.ANY and facts.is_compiled(node)


def _brief(node: Any) -> str:
    return ast.unparse(getattr(node, "func", node)).partition("\n")[0][:60]
