"""The forms in which a plan can be written into numba kernels, each with its comment and its usage."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from textwrap import wrap
from typing import Any

from layoutevo.handover.conversion import Conversion
from layoutevo.handover.edit import Edit, NoEdit
from layoutevo.handover.forwarding import flat_function, forward
from layoutevo.handover.functions import Function, Sources, free_name
from layoutevo.handover.kernels import Entry, KernelCall, KernelEditor, arrays_for
from layoutevo.handover.routing import route
from layoutevo.handover.statements import Statements
from layoutevo.handover.storage import Storage, as_tuple
from layoutevo.handover.support import Style
from layoutevo.handover.values import identifier
from layoutevo.layout import Plan
from layoutevo.program import Buffer, Place, PlaceKind
from layoutevo.program.callables import Looped, takes_any_strides

_COMMENT_WIDTH = 90
_ORDER_OF_A_RESULT = "NumPy gives a new result the order of the operands in memory. To fix it, pass out=."


@dataclass(frozen=True)
class Form:
    """Strided arrays reach a kernel `as_views`, or by edited subscripts, which keep their vectors."""

    as_views: bool
    padded: bool = True
    style: Style = Style()  # noqa: RUF009
    walker: type[Statements] = Statements
    for_new_loops: bool = False

    def editor(
        self, sources: Sources, calls: Sequence[KernelCall], plan: Plan, buffers: Mapping[str, Buffer]
    ) -> KernelEditor:
        arrays = arrays_for(plan, buffers, self.as_views, self.padded)
        editor = KernelEditor(sources, calls, arrays, self.style, self.walker)
        if self.for_new_loops:
            editor.keep_originals()
        return editor


def forms_for(plan: Plan, on_gpu: bool = False, for_new_loops: bool = False) -> Iterator[Form]:
    """Those that differ for a plan, the simplest first. Which is fastest depends on what LLVM makes of it."""
    storages, style = [*map(Storage.of, plan.values())], Style(on_gpu)
    strided = [one for one in storages if one.is_strided and not one.is_c_order]
    forms = [Form(as_views=True, style=style), *[Form(as_views=False, style=style)] * bool(strided)]
    if for_new_loops and strided:  # they need the vectors that a view loses, and may be slow on other arrays
        del forms[0]
    if not on_gpu and not all(one.is_strided for one in storages):
        # LLVM cannot tell that a skewed index is never negative, so the unsigned form mostly wins there.
        is_skewed = any(one.is_skewed for one in storages)
        unsigned = Form(as_views=not strided, style=replace(style, unsigned=True))
        forms.insert(0 if is_skewed else len(forms), unsigned)
    yield from (replace(form, for_new_loops=for_new_loops) for form in forms)
    if any(any(one.spare) and not one.unpadded.is_c_order for one in strided):
        yield Form(as_views=False, padded=False, style=style, for_new_loops=for_new_loops)


def distinct(written: Callable[[Any], Any], forms: Iterable[Any]) -> Iterator[Any]:
    """The hand-over for each form that gives a new edit. Raises the last obstacle if there is none."""
    obstacle, edits = None, []
    for form in forms:
        try:
            handover = written(form)
        except NoEdit as error:
            obstacle = error
            continue
        if handover.edit not in edits:
            edits.append(handover.edit)
            yield handover
    if obstacle and not edits:
        raise obstacle


@dataclass(frozen=True)
class Usage:
    """The Python for one call, whose arguments are in variables that are named like its parameters.

    `packed` has the variable that `packing` assigns for each place.
    If the call `returns` a parameter, this names it.
    """

    packing: tuple[str, ...]
    name: str
    arguments: str
    unpacking: tuple[str, ...] = ()
    packed: Mapping[Place, str] = field(default_factory=dict)
    returns: str = ""
    launch: str = ""
    attribute: str = ""

    @property
    def callee(self) -> str:
        """What a user writes to reach the function with that `name`."""
        return self.attribute or self.name

    @property
    def lines(self) -> tuple[str, ...]:
        callee, arguments = self.callee, self.arguments
        if "." in self.name:  # a method
            instance, _, arguments = arguments.partition(", ")
            callee = f"{instance}.{self.name.rpartition('.')[2]}"
        return (*self.packing, f"{callee}{self.launch}({arguments})", *self.unpacking)


class KernelPatch:
    """The whole edit of some kernels. `values` has each call's arguments by parameter.

    With `packs_itself`, a kernel that is called by its own name packs and writes back. The `sources` have
    the text of kernels that were rewritten. Raises `NoEdit`.
    """

    def __init__(
        self,
        form: Form,
        calls: Sequence[KernelCall],
        values: Sequence[Mapping[str, Any]],
        plan: Plan,
        buffers: Mapping[str, Buffer],
        packs_itself: bool = False,
        sources: Sources | None = None,
    ) -> None:
        form = replace(form, style=replace(form.style, jitted_packing=packs_itself, orders_as_tuned=True))
        self.editor = editor = form.editor(Sources() if sources is None else sources, calls, plan, buffers)
        self.usages = [_usage(editor, *each) for each in zip(editor.entries, values, calls)]
        own = [*map(flat_function, editor.entries, calls)]
        first = {entry.function: n for n, entry in reversed([*enumerate(editor.entries)])}
        example = [
            line for n in sorted(first.values()) for line in self.usages[n].lines if editor.entries[n].arrays
        ]
        if packs_itself:
            if any(one.is_kept for one in editor.rewrites.values()):
                raise NoEdit("a ufunc, a stencil or a method cannot pack for itself")
            for n in (n for n in first.values() if editor.entries[n].arrays):
                route(editor, editor.entries[n], values[n])
        for n, (entry, call) in enumerate(zip(editor.entries, calls)):
            if packs_itself or (call.flat_kernel and not entry.arrays):
                self.usages[n] = Usage((), own[n].public_name, _arguments(entry, {}, values[n]))
                if call.flat_kernel:
                    forward(editor, entry, call)
        kernels = " and ".join(own[n].public_name for n in reversed(first.values()))
        comment = [f"{kernels} {'runs' if len(first) == 1 else 'run'} faster with another layout in memory."]
        comment += [f"    {line}" for line in layouts_in_words(plan, form.padded)]
        comment += [_ORDER_OF_A_RESULT] * any(map(_makes_an_array, calls, values))
        comment += ["To pack once for many calls:"] * bool(example)
        editor.write([*comment, *(f"    {line}" for line in dict.fromkeys(example))])
        for entry, kernel in {(e.function, e.name): (e, one) for e, one in zip(editor.entries, own)}.values():
            if attribute := _attribute(entry, kernel):
                last = max(entry.function, kernel, key=lambda one: one.node.lineno)
                last.add_beside(f"{last.source.indentation_of(last.node)}{attribute} = {entry.name}")
        self.edit = Edit(editor.sources.edited())


def layouts_in_words(plan: Plan, padded: bool = True) -> list[str]:
    """Lines for a comment, in ASCII."""
    names: dict[str, list[str]] = {}
    for name, layout in plan.items():
        groups = tuple(group._replace(block=0) for group in layout.groups)  # an edit has no blocks
        storage = Storage.of(layout)
        counts = tuple(pad * (padded and not storage.tile) for pad in layout.pad)  # tiles are padded by tiles
        words = replace(layout, tile=storage.tile, groups=groups, pad=counts).words
        words += ", padded" * bool(padded and storage.tile and any(storage.spare))
        names.setdefault(words.replace("×", "x"), []).append(name)
    lines = [f"{', '.join(together)}: {words}" for words, together in names.items()]
    return [
        part for line in lines for part in wrap(ascii(line)[1:-1], _COMMENT_WIDTH, subsequent_indent="    ")
    ]


def _makes_an_array(call: KernelCall, values: Mapping[str, Any]) -> bool:
    """Whether a ufunc allocates an output over several loops, whose order goes by the operands' strides."""
    if (
        not isinstance(kernel := call.kernel, Looped)
        or kernel.is_stencil
        or values.keys() >= {*kernel.outputs}
    ):
        return False
    return any(getattr(values[name], "ndim", 0) > kernel.ranks.get(name, 0) + 1 for name in kernel.inputs)


def _attribute(entry: Entry, kernel: Function) -> str:
    """A kernel that a function makes has to carry its second entry along, as `kernel.packed`."""
    is_itself = entry.function.is_method or entry.name == entry.function.public_name
    if is_itself or not (entry.arrays and entry.function.is_nested):
        return ""
    return f"{kernel.name}.{entry.name.removeprefix(f'{entry.function.public_name}_')}"


def _usage(editor: KernelEditor, entry: Entry, values: Mapping[str, Any], call: KernelCall) -> Usage:
    support, function = editor.support(entry.function.source), entry.function
    listed = {place: array for place, array in entry.arrays.items() if place.kind is PlaceKind.ITEMS}
    single = {place: array for place, array in entry.arrays.items() if place not in listed}
    packed = {place: free_name(f"{identifier(str(place))}_packed", function.words) for place in entry.arrays}
    # A method finds its instance's arrays in their fields, so the copies go there for good.
    fields = {p for p in single if function.is_method and takes_any_strides(values[p.variable], p.path)}
    packed |= {place: str(place) for place in fields}
    conversion = Conversion(
        support,
        {array: call.axes.view(str(place)) for place, array in single.items()},
        {array: packed[p] for p, array in single.items()},
    )
    packing, unpacking = conversion.packing, conversion.unpacking
    passed = {name: call.axes.view(name) for name in call.axes.extents}
    passed |= {
        str(place): conversion.argument(array) for place, array in single.items() if place not in fields
    }
    for place, array in listed.items():
        items = values[place.variable]
        if place.path != "[*]" or isinstance(items, Mapping):
            raise function.obstacle(
                function.parameters[place.variable], f"{place} lies in a dict or a nested list"
            )
        copies = f"[{support.pack(array)}(one) for one in {place.variable}]"
        copies = copies if isinstance(items, list) else f"type({place.variable})({copies})"
        packing.append(f"{packed[place]} = {copies}")
        if array.written:
            unpacking.append(
                f"for pair in zip({packed[place]}, {place.variable}): {support.unpack(array)}(*pair)"
            )
        passed[place.variable] = packed[place]
    arguments = _arguments(entry, passed, values)
    launch = "[grid, block]" * editor.style.on_gpu
    return Usage(
        tuple(packing),
        entry.name,
        arguments,
        tuple(unpacking),
        {place: name for place, name in packed.items() if place not in fields},
        "" if isinstance(function.dispatcher, Looped) else entry.returns,
        launch,
        _attribute(entry, flat_function(entry, call)),
    )


def _arguments(entry: Entry, passed: Mapping[str, str], values: Mapping[str, Any]) -> str:
    """`passed` has the code for what is packed, by place. Tuples are built anew around it."""

    def code(place: str, value: Any) -> str:
        if place in passed or not any(one.startswith((f"{place}.", f"{place}[")) for one in passed):
            return passed.get(place, place)
        if not isinstance(value, tuple):
            raise NoEdit(
                f"the class of {place} declares the order of its arrays",
                entry.function.line_of(entry.function.node),
            )
        if fields := getattr(value, "_fields", ()):
            items = {name: code(f"{place}.{name}", item) for name, item in zip(fields, value)}
            return (
                f"{place}._replace({', '.join(f'{k}={v}' for k, v in items.items() if v != f'{place}.{k}')})"
            )
        return as_tuple([code(f"{place}[{n}]", item) for n, item in enumerate(value)])

    if isinstance(kernel := entry.function.dispatcher, Looped):
        args, kwargs = kernel.as_passed({name: code(name, value) for name, value in values.items()})
        return ", ".join([*map(str, args), *map("=".join, kwargs.items())])
    order = [*entry.function.parameters]
    return ", ".join(
        f"{name}=" * (order.index(name) != n) + code(name, values[name])
        for n, name in enumerate(one for one in order if one in values)
    )
