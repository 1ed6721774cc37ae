"""A script's patch for a plan that needs edited kernels: their second entries, called on packed copies."""

import ast
from collections.abc import Callable, Mapping
from typing import Any

from layoutevo.handover.conversion import Conversion
from layoutevo.handover.edit import Edit, NoEdit
from layoutevo.handover.forms import Form, layouts_in_words
from layoutevo.handover.functions import Function
from layoutevo.handover.kernels import Entry, KernelCall, KernelEditor
from layoutevo.handover.values import Array
from layoutevo.layout import Plan
from layoutevo.program import Buffer, Place
from layoutevo.program.rewrite import Rewrites
from layoutevo.rewriting.applying import rewritten
from layoutevo.script.conversions import names_of_copies, packing_lines, write_region
from layoutevo.script.editing import Editor, Naming
from layoutevo.script.flow.reach import Reach
from layoutevo.script.flow.values import arrays_among
from layoutevo.script.launches import edit_launches
from layoutevo.script.locations import Homes, Use
from layoutevo.script.loops import Region, regions_for, swapped
from layoutevo.script.observer import without_launch


def with_edited_kernels(
    homes: Homes,
    plan: Plan,
    buffers: Mapping[str, Buffer],
    form: Form,
    rewrites: Rewrites = (),
    host: Any = None,
) -> Edit:
    """The kernels stay as they are for all other callers, but for their `rewrites`. Raises `NoEdit`.

    The rewrites of GPU kernels come with their runner, the `host`, in place of that.
    """
    reach, editor = Reach(homes.facts), Editor(homes.facts.files)
    written = rewritten([without_launch(step.kernel) for step in homes.steps], rewrites)
    sources = written.sources() if rewrites else editor.sources
    kernel_of = {step.name: kernel for step, kernel in zip(homes.steps, written.kernels)}
    uses = [use for use in homes.uses if use.buffer in plan]
    steps = [step for step in homes.steps if plan.keys() & step.arrays.values()]
    calls = [
        KernelCall(kernel_of[step.name], step.arrays, [Place.of(one).variable for one in step.arrays])
        for step in steps
    ]
    kernels = form.editor(sources, calls, plan, buffers)
    writer = _Writer(
        editor, reach, kernels, {step.name: entry for step, entry in zip(steps, kernels.entries)}
    )
    for region in regions_for(reach, uses, are_views=False):
        writer.convert(region)
    names = [*dict.fromkeys(step.kernel_name for step in steps)]
    heading = (
        f"{' and '.join(names)} {'runs' if len(names) == 1 else 'run'} faster with another layout in memory."
    )
    edited = {name: one for name, one in plan.items() if any(name in step.arrays.values() for step in steps)}
    kernels.write([heading, *(f"    {line}" for line in layouts_in_words(edited, form.padded))])
    if host:
        edit_launches(editor, homes, host, are_packed=True)
    return editor.with_own_files(sources.edited(), editor.finished()) if rewrites else editor.finished()


def with_rewrites(homes: Homes, rewrites: Rewrites, other: Callable[[], Edit] = lambda: Edit({})) -> Edit:
    """The rewritten kernels, together with an `other` edit that leaves them alone. Raises `NoEdit`."""
    files = rewritten([step.kernel for step in homes.steps], rewrites).sources().edited()
    return Editor(homes.facts.files).with_own_files(files, other())


class _Writer:
    """`entries` go by the names of their steps."""

    def __init__(
        self, editor: Editor, reach: Reach, kernels: KernelEditor, entries: Mapping[str, Entry]
    ) -> None:
        self._editor, self._reach, self._kernels, self._entries = editor, reach, kernels, entries
        self._facts, self._files = reach.facts, reach.facts.files
        self._naming = Naming(editor, reach)

    def convert(self, region: Region) -> None:
        copies, uses = names_of_copies(self._editor, region), [one.use for one in region.passed]
        arrays = {text: self._array_of(region, text) for text in region.variables}

        def packing(text: str, is_written: bool) -> tuple[str, str, str]:
            use = region.variables[text].use
            support = self._kernels.support(self._entries[use.step.name].function.source)
            plain, pack = self._as_plain(region, text), self._reached(use, support.pack(arrays[text]))
            return plain, pack, self._reached(use, support.unpack(arrays[text])) if is_written else ""

        lines = packing_lines(region, copies, lambda use: self._kernels.arrays[use.buffer].written, packing)
        for call in dict.fromkeys(use.call for use in uses):
            self._call_entry([use for use in uses if use.call is call], copies)
        write_region(self._editor, self._reach, region, copies, lines)

    def _refusal(self, node: Any, reason: str) -> NoEdit:
        return NoEdit(reason, self._files.line_of(node))

    def _array_of(self, region: Region, text: str) -> Array:
        """Packing is written for one number of axes, and for the fields that its kernels use."""
        variable = region.variables[text]
        array, values = (
            self._kernels.arrays[variable.use.buffer],
            arrays_among(self._facts.values[variable.node]),
        )
        others = {
            self._kernels.arrays[one.use.buffer] for one in region.passed if ast.unparse(one.node) == text
        }
        if any((one.storage, one.is_edited) != (array.storage, array.is_edited) for one in others):
            raise self._refusal(variable.node, f"{text} would need two layouts")
        is_swapped = any(text in map(ast.unparse, swapped(one)) for one in region.swaps)
        if array.buffer.fields and (len(others) > 1 or is_swapped or len({one.memory for one in values}) > 1):
            raise self._refusal(variable.node, f"{text} may hold records with other fields")
        if not array.storage.is_c_order and {one.rank for one in values} != {array.storage.rank}:
            raise self._refusal(variable.node, f"{text} may have another number of axes")
        return array

    def _as_plain(self, region: Region, text: str) -> str:
        """On a GPU, CuPy does the packing."""
        node = region.variables[text].node
        libraries = {one.library for one in arrays_among(self._facts.values[node])}
        if ("numpy" in libraries) == self._kernels.style.on_gpu or (
            len(libraries) > 1 and "numpy" in libraries
        ):
            raise self._refusal(node, f"{text} does not lie where its kernel runs")
        return f"{self._editor.module(node, 'cupy')}.asarray({text})" if "numba" in libraries else text

    def _call_entry(self, uses: list[Use], copies: Mapping[str, str]) -> None:
        call, entries = uses[0].call, [self._entries[use.step.name] for use in uses]
        if len({one.name for one in entries}) > 1 or len(self._facts.values[call.func]) > 1:
            raise self._refusal(call, f"`{ast.unparse(call.func)}` may be several kernels")
        if isinstance(call.func, ast.Subscript) and len(getattr(call.func.slice, "elts", ())) != 2:
            raise self._refusal(call, "the launch may be on another stream than the packing")
        if entries[0].returns and not isinstance(self._files.parents[call], ast.Expr):
            raise self._refusal(call, f"`{ast.unparse(call.func)}` returns its argument")
        self._editor.replace(_kernel_in(call), self._reached(uses[0], entries[0].name))
        for node, use in {use.argument.node: use for use in uses}.items():
            array, text = self._kernels.arrays[use.buffer], ast.unparse(node)
            support = self._kernels.support(entries[0].function.source)
            code = Conversion(support, {array: text}, {array: copies[text]}).argument(array)
            if node not in call.args and code != copies[text]:
                raise self._refusal(call, f"{text} is passed by keyword")
            self._editor.replace(node, code)

    def _reached(self, use: Use, name: str) -> str:
        """How the call of a kernel can name something that the patch puts beside that kernel."""
        return self._naming.beside(
            Function(without_launch(use.step.kernel), self._editor.sources), _kernel_in(use.call), name
        )


def _kernel_in(call: ast.Call) -> ast.expr:
    """Without the brackets of a launch."""
    return call.func.value if isinstance(call.func, ast.Subscript) else call.func
