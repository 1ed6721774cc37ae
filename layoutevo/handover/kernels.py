"""Editing numba kernels for new layouts: a second entry for each, and copies of the helpers that need one."""

import ast
import re
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from importlib.util import resolve_name
from textwrap import indent
from typing import Any

from layoutevo.handover.copies import copy_text, refuse_declared_orders
from layoutevo.handover.edit import NoEdit
from layoutevo.handover.functions import Function, Sources, free_name, original_of
from layoutevo.handover.source import PythonSource
from layoutevo.handover.statements import Callee, Statements
from layoutevo.handover.storage import Storage
from layoutevo.handover.support import Style, Support
from layoutevo.handover.values import Array, Holder, Plain, Stored, Value
from layoutevo.layout import Plan
from layoutevo.program import Buffer, Place
from layoutevo.program.axes import Axes
from layoutevo.program.callables import Looped

_INDENT = "    "
_UNNAMED = "__the_copy__"  # a copy gets its name once it is known to differ from the earlier ones


@dataclass(frozen=True)
class KernelCall:
    """`places` has the name of the buffer at each place. `arrays` are the parameters that get any array.

    The kernel may be the shaped copy of a `flat_kernel`, whose buffers have the `axes`.
    """

    kernel: Any
    places: Mapping[str, str]
    arrays: Collection[str] = ()
    axes: Axes = field(default_factory=Axes)
    flat_kernel: Any = None


@dataclass(frozen=True)
class Entry:
    """How a kernel is called on packed arguments, which are the `arrays` at some places.

    If it only ever returns one of those, `returns` names that parameter.
    """

    function: Function
    name: str
    arrays: Mapping[Place, Array]
    returns: str = ""


@dataclass
class Rewrite:
    """A function's `text` after the patch, which may be as it was, and the `copies` that go beside it.

    With no text, its copies take its place. One that `is_kept` is called as it stands, on other strides.
    """

    function: Function
    text: str
    copies: dict[str, str] = field(default_factory=dict)
    copies_come_first: bool = False
    is_kept: bool = False


def arrays_for(
    plan: Plan, buffers: Mapping[str, Buffer], as_views: bool, padded: bool = True
) -> dict[str, Array]:
    """With `as_views`, an array with a strided layout reaches the kernel as a view, and needs no edit."""
    arrays = {}
    for name, layout in plan.items():
        storage, buffer = Storage.of(layout), buffers[name]
        storage = storage if padded else storage.unpadded
        groups = [group.names for group in layout.groups]
        named = {one for group in groups for one in group}
        if buffer.fields:  # only numbers of one type can lie side by side in a plain array
            groups.append(tuple(one.name for one in buffer.fields if one.name not in named))
        kinds = {one.name: (one.dtype, one.shape and one.name) for one in buffer.fields}
        kinds = kinds or {one: (buffers[one].dtype, ()) for one in named if one in buffers}
        alike = {
            tuple(b for b in group if kinds.get(b) == kinds[a]): 0
            for group in groups
            for a in group
            if a in kinds
        }
        is_view = not buffer.fields and (
            storage.is_c_order or (as_views and storage.is_strided and not groups)
        )
        arrays[name] = Array(name, buffer, storage, not is_view, tuple(one for one in alike if len(one) > 1))
    for array in arrays.values():
        alike_arrays = [one for one in arrays.values() if one.storage == array.storage]
        array.shares_functions, array.wrapping = len(alike_arrays) > 1, alike_arrays[0].wrapping
    return arrays


class KernelEditor:
    """Works out the `entries` of some calls, or raises `NoEdit`. Only `write` changes the sources."""

    def __init__(
        self,
        sources: Sources,
        calls: Sequence[KernelCall],
        arrays: Mapping[str, Array],
        style: Style,
        walker: type[Statements] = Statements,
    ) -> None:
        self.sources, self.arrays, self.style, self._walker = sources, arrays, style, walker
        self._functions: dict[Any, Function] = {}
        # Kernels may share a helper, which is edited once for all of them.
        self._sites = {p: one for call in calls for p, one in self._changed_in(call).items() if p.is_site}
        findings = None
        # What one pass finds, such as the fields in use, changes the code that the next one writes.
        while findings != (findings := [[{*one} for one in array.findings] for array in arrays.values()]):
            self.supports: dict[PythonSource, Support] = {}
            self.rewrites: dict[Any, Rewrite] = {}  # helpers before their callers
            self.links: list[tuple[PythonSource, ast.stmt, str]] = []  # imports of copies from other files
            self._callees: dict[Hashable, Callee] = {}
            self._allocated: set[Array] = set()
            self.entries = [self._entry(call) for call in calls]
        for place, array in self._sites.items():
            if array not in self._allocated:
                raise NoEdit(f"{place.variable} is not allocated by a plain assignment", array.buffer.site)

    def support(self, source: PythonSource) -> Support:
        return self.supports.setdefault(source, Support(source, self.style))

    def _function(self, dispatcher: Any) -> Function:
        if dispatcher not in self._functions:
            self._functions[dispatcher] = Function(dispatcher, self.sources)
        return self._functions[dispatcher]

    def _changed_in(self, call: KernelCall) -> dict[Place, Array]:
        return {Place.of(at): self.arrays[name] for at, name in call.places.items() if name in self.arrays}

    def _entry(self, call: KernelCall) -> Entry:
        function = self._function(call.kernel)
        self._folder = function.source.path.parent
        arguments = {place: array for place, array in self._changed_in(call).items() if not place.is_site}
        if function.is_method or isinstance(call.kernel, Looped):
            return self._kept_entry(function, call, arguments)
        changed = _parameters(function, arguments)
        walk = self._walked(function, changed, frozenset(call.arrays))
        returns = _returned_parameter(walk)
        name = self._rewritten(walk, changed, is_entry=bool(arguments))
        return Entry(function, name or function.public_name, arguments, returns)

    def _kept_entry(self, function: Function, call: KernelCall, arguments: dict[Place, Array]) -> Entry:
        """A ufunc, a stencil or a method. The types of a method's fields leave it blind to their strides."""
        kernel, support = call.kernel, self.support(function.source)
        changed = self._changed_in(call)
        if any(one.is_edited or one.groups or place.is_site for place, one in changed.items()):
            raise function.obstacle(
                function.node, f"an edit can change only the strides that {function.name} gets"
            )
        rewrite = self.rewrites.setdefault(kernel, Rewrite(function, function.text, is_kept=True))
        if function.is_method:
            passed = {
                at: one for at, one in arguments.items() if at.variable != next(iter(function.parameters))
            }
            walk = self._walked(function, _parameters(function, passed), frozenset(call.arrays))
            return Entry(function, kernel.__qualname__, arguments, _returned_parameter(walk))
        for place in (one for one in arguments if one.variable in kernel.outputs):
            arguments[place].written.add("")
        if not (kernel.is_stencil and arguments):
            return Entry(function, function.public_name, arguments, kernel.outputs[0])
        name = free_name(f"{function.public_name}_packed", function.source.words)
        body = (
            '"""From Python, numba would compile the stencil anew for each call."""\n' + kernel.stencil_call
        )
        text = f"@{support.njit}\ndef {name}({kernel.parameters_text}):\n{indent(body, _INDENT)}"
        text = _indented_like(function.node, function.source, text.format(stencil=function.public_name))
        rewrite.copies[name] = indent(text, function.source.indentation_of(function.node))
        return Entry(function, name, arguments, kernel.outputs[0])

    def _walked(self, function: Function, changed: dict[str, Value], arrays: frozenset[str]) -> Statements:
        """A variable may be used above the line that assigns it, so the passes go on until none is new."""
        refuse_declared_orders(function, changed)
        sites = {place.variable: one for place, one in self._sites.items() if place.function == function.name}
        variables: dict[str, Value] = {}
        known = None
        while known != (known := {**variables}):
            walk = self._walker(
                function, self.support(function.source), variables, arrays, sites, self._follow
            )
            walk.with_parameters(changed)
            for statement in function.node.body:
                walk.statement(statement)
        self._allocated |= walk.allocated
        if function.dispatcher.targetoptions.get("boundscheck") and any(
            isinstance(one, Stored) and one.array.needs_shape for one in variables.values()
        ):
            raise function.obstacle(function.node, f"{function.name} checks bounds, which padding would hide")
        return walk

    def _follow(
        self, caller: Function, call: ast.Call, helper: Any, changed: dict[str, Value], arrays: frozenset[str]
    ) -> Callee:
        if not changed and not self._sites:
            return Callee()
        try:
            function = self._function(helper)
        except NoEdit as error:
            if changed:
                raise caller.obstacle(call, error.reason) from None
            return Callee()
        key = helper, frozenset(changed.items()), arrays
        if key not in self._callees:
            self._callees[key] = Callee(is_being_followed=True)
            walk = self._walked(function, changed, arrays)
            returned = walk.returned()
            self._callees[key] = Callee(self._rewritten(walk, changed), returned)
            if (
                walk.draft.is_edited
                and function.source.path.is_file()
                and not function.source.path.is_relative_to(self._folder)
            ):
                raise caller.obstacle(
                    call, f"{function.name} would have to be edited, and lies in another package"
                )
        callee = self._callees[key]
        if callee.is_being_followed and changed:
            raise caller.obstacle(call, f"{function.name} passes a changed array to itself")
        return (
            replace(callee, name=self._as_seen(caller, call, function, callee.name))
            if callee.name
            else callee
        )

    def _rewritten(self, walk: Statements, changed: dict[str, Value], is_entry: bool = False) -> str:
        """The name of its copy, if its parameters change. Otherwise it is edited where it stands."""
        function, source = walk.function, walk.function.source
        lines = source.lines_of(function.node)
        above = "".join(f"{source.indentation_of(function.node)}{line}\n\n" for line in walk.preamble)
        rewrite = self.rewrites.setdefault(function.dispatcher, Rewrite(function, source.text[slice(*lines)]))
        if any(isinstance(one, Stored) for one in changed.values()) or (
            is_entry and not function.node.decorator_list
        ):
            text = above + copy_text(function, walk.draft, _UNNAMED, changed, walk.support)
        else:
            rewrite.text = above + walk.draft.edited_text(*lines)
            if not is_entry:
                return ""
            text = f"{source.indentation_of(function.node)}{_UNNAMED} = {function.name}"
        for name, earlier in rewrite.copies.items():
            if earlier == text.replace(_UNNAMED, name):
                return name
        taken = [name for one in self.rewrites.values() for name in one.copies]
        name = free_name(f"{function.public_name}_packed", {*source.words, *taken})
        rewrite.copies[name] = text.replace(_UNNAMED, name)
        return name

    def _as_seen(self, caller: Function, call: ast.Call, helper: Function, name: str) -> str:
        """The code by which the caller reaches a helper's copy."""
        module, home = helper.dispatcher.py_func.__module__, helper.source.parents[helper.node]
        if isinstance(call.func, ast.Name) and not caller.is_fixed(call.func.id):
            raise caller.obstacle(call, f"{call.func.id} may stand for another function than {helper.name}")
        if helper.source is caller.source and any(node is caller.node for node in ast.walk(home)):
            return name
        if isinstance(home, ast.Module) and isinstance(call.func, ast.Attribute):
            if caller.value_of(call.func.value).__name__ == module:
                return f"{caller.source.text_of(call.func.value)}.{name}"
        elif isinstance(home, ast.Module) and name not in caller.source.words:
            for one in caller.source.tree.body:
                if isinstance(one, ast.ImportFrom):
                    spelled = "." * one.level + (one.module or "")
                    if resolve_name(spelled, caller.scope.get("__package__")) == module:
                        link = caller.source, one, f"from {spelled} import {name}"
                        self.links += [link] * (link not in self.links)
                        return name
        raise caller.obstacle(call, f"a copy of {helper.name} could not be reached from here")

    def keep_originals(self) -> None:
        """New loops may be slow on plain arrays, so they stay only in the copies that take packed ones."""
        on_disk, added = Sources(), []
        for rewrite in (one for one in self.rewrites.values() if one.copies):
            try:
                original = Function(original_of(rewrite.function.dispatcher), on_disk)
            except NoEdit:
                added.append(rewrite)
                continue
            rewrite.text = original.text if rewrite.text == rewrite.function.text else rewrite.text
        for rewrite in reversed(added):
            others = [one for one in self.rewrites.values() if one is not rewrite]
            texts = [
                *rewrite.copies.values(),
                *(text for one in others for text in (one.text, *one.copies.values())),
            ]
            if not any(re.search(rf"\b{rewrite.function.name}\b", text) for text in texts):
                rewrite.text = ""

    def write(self, comment: Sequence[str]) -> None:
        """Put the edits into the sources, with the lines of a comment above the first."""
        heading = "".join(f"# {line}\n" for line in comment)
        home = self.entries[0].function.source
        for source, support in sorted(self.supports.items(), key=lambda pair: pair[0] is not home):
            rewrites = [one for one in self.rewrites.values() if one.function.source is source]
            edited = [one for one in rewrites if one.copies or one.text != one.function.text]
            edited = edited or [one for one in rewrites if one.is_kept and support.texts]
            if not edited:
                continue
            first = min((one.function.node for one in edited), key=lambda node: node.lineno)
            if support.texts:
                texts = _indented_like(first, source, "\n\n\n".join(support.texts))
                source.add_definition_before(source.outermost(first), heading + texts)
            elif heading:
                source.add_before(first, heading.rstrip())
            heading = ""
            for rewrite in edited:
                _write(rewrite)
            for statement in support.imports:
                source.add_import(statement)
        for source, earlier_import, link in self.links:
            source.add_after(earlier_import, link)


def _indented_like(node: ast.FunctionDef, source: PythonSource, text: str) -> str:
    unit = source.indentation_of(node.body[0]).removeprefix(source.indentation_of(node)) or _INDENT
    return re.sub(f"(?m)^({_INDENT})+", lambda margin: margin[0].replace(_INDENT, unit), text)


def _write(rewrite: Rewrite) -> None:
    source, node = rewrite.function.source, rewrite.function.node
    if not rewrite.text:
        return source.replace_range(*source.lines_of(node), "\n\n\n".join(rewrite.copies.values()))
    if rewrite.text != rewrite.function.text:
        source.replace_range(*source.lines_of(node), rewrite.text)
    for text in rewrite.copies.values():
        rewrite.function.add_beside(text, rewrite.copies_come_first)


def _parameters(function: Function, arguments: Mapping[Place, Array]) -> dict[str, Value]:
    changed: dict[str, Value] = {}
    for place, array in arguments.items():
        plain = Plain(array.storage.rank, frozenset([(array, "")]))
        if not place.path:
            changed[place.variable] = Stored.whole(array, place.variable) if array.is_edited else plain
        elif array.is_edited:
            node = function.parameters[place.variable]
            raise function.obstacle(
                node, f"{place} lies in a container, where an edit can change only its strides"
            )
        else:
            items: frozenset[tuple[str, Plain]] = getattr(changed.get(place.variable), "items", frozenset())
            changed[place.variable] = Holder(items | {(place.path, plain)})
    return changed


def _returned_parameter(walk: Statements) -> str:
    """A kernel's caller could see the order of any other changed array that it returns."""
    tracked = [node for node, value in walk.returns if value is not None]
    names = {getattr(node.value, "id", "") for node, _ in walk.returns}
    if not tracked:
        return ""
    function, name = walk.function, names.pop()
    is_certain = not names and isinstance(function.node.body[-1], ast.Return)
    if not is_certain or name not in function.parameters or name in function.assigned:
        raise walk.refusal(tracked[0], "hands out an array whose order would show")
    for node, value in walk.returns:
        if isinstance(value, Stored):
            walk.draft.replace(node.value, walk.code.storage(value))
    return name
