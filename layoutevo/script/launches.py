"""A script's patch for GPU kernels: other blocks and swapped threads, and the second entries of CUDA C."""

import ast
from collections.abc import Callable, Iterator
from typing import Any

from layoutevo.backends.gpu.flat import in_rows
from layoutevo.backends.gpu.handover import Helpers, TunedBlock
from layoutevo.backends.gpu.numba_cuda.launching import add_launch
from layoutevo.backends.gpu.packing import by_memory
from layoutevo.handover.edit import Edit, NoEdit
from layoutevo.handover.functions import Function
from layoutevo.layout import Plan
from layoutevo.program import Step
from layoutevo.script.conversions import names_of_copies, packing_lines, write_region
from layoutevo.script.editing import Editor, Naming
from layoutevo.script.flow.files import names_bound_by
from layoutevo.script.flow.fixed import is_fixed
from layoutevo.script.flow.reach import Reach
from layoutevo.script.flow.values import Array, Order, is_number
from layoutevo.script.locations import Homes, Use
from layoutevo.script.loops import Region, regions_for

_OTHER_STREAMS = {"Stream", "ExternalStream", "begin_capture"}


def with_launches(homes: Homes, host: Any, other: Callable[[], Edit] = lambda: Edit({})) -> Edit:
    """For numba.cuda, together with an `other` edit that leaves the launches alone. Raises `NoEdit`."""
    editor = Editor(homes.facts.files)
    edit_launches(editor, homes, host)
    return editor.with_own_files(editor.finished().files, other())


def edit_launches(editor: Editor, homes: Homes, host: Any, are_packed: bool = False) -> None:
    """`host` is the runner of the rewritten kernels."""
    naming, helpers = Naming(editor, Reach(homes.facts)), dict[Any, Helpers]()
    for name, steps in _by_kernel(host.program.steps):
        function, variant = Function(steps[0].kernel.dispatcher, editor.sources), host.variant(steps[0])
        if variant.swaps and are_packed:
            raise function.obstacle(
                function.node, "a patch can have new layouts or swapped threads, but not both"
            )
        own = helpers.setdefault(function.source, Helpers(function.source.words))
        swapped, block = add_launch(function, [one.kernel.launch for one in steps], host.block, variant, own)
        for call in _calls_of(homes, name) if swapped or block else ():
            launch: Any = call.func
            if not isinstance(launch, ast.Subscript) or len(getattr(launch.slice, "elts", ())) < 2:
                raise NoEdit(
                    "the launch does not give its grid and block here", homes.facts.files.line_of(call)
                )
            grid, width, *others = launch.slice.elts  # type: ignore[attr-defined]
            source = editor.source_of(call)

            def reached(added: str, kernel: ast.expr = launch.value, function: Function = function) -> str:
                return naming.beside(function, kernel, added)

            if block:
                _regroup(editor, grid, width, block, reached, is_starred=bool(others or swapped))
            if swapped:
                start, end = source.range_of(launch.slice)
                source.replace_range(source.range_of(launch)[0], start, f"{reached(swapped.launcher)}(")
                source.replace_range(end, source.range_of(launch)[1], ")")
            elif others:
                source.surround(launch.slice, "(", ")")


def _by_kernel(steps: tuple[Step, ...]) -> Iterator[tuple[str, list[Step]]]:
    for name in dict.fromkeys(step.kernel_name for step in steps):
        yield name, [step for step in steps if step.kernel_name == name]


def _calls_of(homes: Homes, kernel: str) -> list[ast.Call]:
    calls = [*dict.fromkeys(use.call for use in homes.uses if use.step.kernel_name == kernel)]
    if not calls:
        raise NoEdit(f"{kernel} is launched where a patch cannot reach")
    for call in (one for one in calls if len(homes.facts.values[one.func]) > 1):
        raise NoEdit(f"`{ast.unparse(call.func)}` may be several kernels", homes.facts.files.line_of(call))
    return calls


def _regroup(
    editor: Editor,
    grid: ast.expr,
    width: ast.expr,
    block: TunedBlock,
    reached: Callable[[str], str],
    is_starred: bool,
) -> None:
    source = editor.source_of(grid)
    editor.note(grid)
    before, after = f"{'*' * is_starred}{reached(block.regrouping)}(", f", {reached(block.constant)})"
    (start, _), (_, end) = source.range_of(grid), source.range_of(width)
    if isinstance(grid, ast.Starred) or source.text[start:end].count("(") != source.text[start:end].count(
        ")"
    ):
        raise NoEdit("the grid and the block are not written out here", editor.files.line_of(grid))
    source.surround_range(start, end, before, after)


def with_cuda_entries(homes: Homes, host: Any, plan: Plan) -> Edit:
    """Raises `NoEdit`."""
    from layoutevo.backends.gpu.cuda_c.edit.handover import CudaHandover, Way  # its parser is in the extras

    editor, reach = Editor(homes.facts.files), Reach(homes.facts)
    handover = CudaHandover(host, plan, Way(), editor.sources)
    writer = _CudaWriter(editor, reach, host, handover.parts, plan)
    uses = [use for use in homes.uses if use.buffer in plan]
    for region in regions_for(reach, uses, are_views=False):
        writer.convert(region)
    for name, steps in _by_kernel(host.program.steps):
        packed = {step.arrays[place] for step in steps for place in by_memory(step.layouts(plan))[0]}
        if steps[0].kernel.source in handover.parts:
            for call in _calls_of(homes, name):
                if packed - {use.buffer for use in uses if use.call is call}:
                    raise NoEdit(f"{name} takes other arrays here", homes.facts.files.line_of(call))
                writer.edit_launch(steps[0], call)
    return editor.finished()


class _CudaWriter:
    """`parts` has each edited source, by its text."""

    def __init__(self, editor: Editor, reach: Reach, host: Any, parts: Any, plan: Plan) -> None:
        self._editor, self._reach, self._parts, self._plan = editor, reach, parts, plan
        self._facts, self._files, self._naming = reach.facts, reach.facts.files, Naming(editor, reach)
        self._host, self._steps = host, {step.name: step for step in host.program.steps}

    def convert(self, region: Region) -> None:
        if any(_OTHER_STREAMS & one.words for one in self._files.sources.values()):
            self._refuse_other_streams(region)

        def packing(text: str, _: bool) -> tuple[str, str, str]:
            variable = region.variables[text]
            use, step = variable.use, self._steps[variable.use.step.name]
            uses = [use, *(one.use for one in region.passed if ast.unparse(one.node) == text)]
            if len({(self._plan[one.buffer].key, self._part(one).source) for one in uses}) > 1:
                raise self._refusal(variable.node, f"{text} would need two layouts")
            packer = self._part(use).packer_of(step, str(use.place))
            plain = self._with_its_axes(region, text, step)
            return (
                plain,
                self._reached(step, use.call, packer.pack),
                self._reached(step, use.call, packer.unpack),
            )

        copies = names_of_copies(self._editor, region)
        lines = packing_lines(region, copies, self._is_written, packing)
        for node in {one.node for one in region.passed}:
            self._editor.replace(node, copies[ast.unparse(node)])
        write_region(self._editor, self._reach, region, copies, lines)

    def edit_launch(self, step: Step, call: ast.Call) -> None:
        part, (kernel,) = self._parts[step.kernel.source], step.kernel.kernel_names
        block = part.blocks.get(kernel)
        if part.entries or block:
            self._require_the_tuned_kernel(step, call)
        if part.entries:
            self._editor.replace(call.func, self._reached(step, call, part.entries.names[kernel]))
        if block:
            if len(call.args) < 2:
                raise self._refusal(call, "the grid and the block are passed by keyword")
            grid, width = call.args[:2]
            _regroup(self._editor, grid, width, block, lambda added: self._reached(step, call, added), True)

    def _part(self, use: Use) -> Any:
        return self._parts[use.step.kernel.source]

    def _is_written(self, use: Use) -> bool:
        return self._host.code(self._steps[use.step.name]).is_written(str(use.place))

    def _refusal(self, node: Any, reason: str) -> NoEdit:
        return NoEdit(reason, self._files.line_of(node))

    def _refuse_other_streams(self, region: Region) -> None:
        """The copies are made on the stream that is current where the region begins."""
        nodes = [*ast.walk(region.statement)]
        words = {getattr(one, "attr", None) or getattr(one, "arg", None) for one in nodes}
        if words & {"use", "stream", "begin_capture"} or any(isinstance(one, ast.With) for one in nodes):
            raise self._refusal(region.statement, "a launch may be on another stream than the packing")
        if any("begin_capture" in one.words for one in self._files.sources.values()):
            raise self._refusal(region.statement, "a CUDA graph would outlive the copies")

    def _with_its_axes(self, region: Region, text: str, step: Step) -> str:
        """A pointer may reach past a view, so the array must be a whole one, in C order, on every branch."""
        use, node = region.variables[text].use, region.variables[text].node
        extents = step.axes.extents.get(str(use.place), ()) if step.axes else ()
        buffer = step.buffers[use.buffer]
        wanted = "cupy", Order.C, 1 if extents else len(buffer.shape)
        is_whole = all(
            isinstance(one, Array)
            and (one.library, one.order, one.rank) == wanted
            and one.is_certain
            and one.is_whole
            for one in self._facts.values[node]
        )
        if not is_whole or buffer.fields or [*buffer.order] != sorted(buffer.order):
            raise self._refusal(node, f"{text} may be a view, or have another order or other axes")
        text = f'{text}.view("{buffer.dtype}")'  # the pointer's type decides what an element is
        if not extents:
            return text
        part = self._part(use)
        helper = part.file.helpers.name_of(in_rows)
        for definition in part.file.helpers.new_texts():
            part.owner.add_after_the_source(definition)
        lengths = (self._extent(region, use, one, n) for one, n in zip(extents, buffer.shape[1:]))
        return f"{self._reached(step, use.call, helper)}({text}, {', '.join(lengths)})"

    def _extent(self, region: Region, use: Use, text: str, tuned: int) -> str:
        """In the script's own variable, if the argument is just that, and has one value all along."""
        name, _, rest = text.partition(" ")
        node = use.arguments[name].node if name in use.arguments else None
        node = node.args[0] if isinstance(node, ast.Call) and len(node.args) == 1 else node
        is_steady = isinstance(node, ast.Name) and not self._reach.rebinding(region.statement, node)
        if (
            node
            and is_steady
            and self._reach.is_bound_before(node, region.statement)
            and all(map(is_number, self._facts.values[node]))
        ):
            return f"{ast.unparse(node)} {rest}".strip()
        return str(tuned)

    def _require_the_tuned_kernel(self, step: Step, call: ast.Call) -> None:
        """The entry compiles the source that a global holds, so the call must never launch another."""
        owner, (kernel,) = self._parts[step.kernel.source].owner, self._facts.values[call.func]
        tree = self._files.sources[owner.file.path].tree
        site, statement = kernel.site, self._files.home_of(kernel.site).statement_of(kernel.site)
        is_the_global = statement in tree.body and owner.name_of(step.kernel.kernel) in _targets(statement)
        is_of_the_global = [*map(ast.unparse, site.args)] == [owner.name, repr(step.kernel.kernel.name)]
        is_of_the_global &= not site.keywords and self._files.home_of(site).tree is tree
        stores = [name for one in ast.walk(tree) for name in names_bound_by(one) if name in owner.statements]
        if not (is_the_global or is_of_the_global) or len(stores) > len(owner.statements):
            raise self._refusal(call, f"`{ast.unparse(call.func)}` may be compiled from another source")
        if not all(is_fixed(one, tree) for one in (site, ast.Name(owner.name))):
            raise self._refusal(site, "the kernel's source, name or options may differ from run to run")

    def _reached(self, step: Step, call: ast.Call, name: str) -> str:
        return self._naming.in_module(self._parts[step.kernel.source].owner.file.path, call.func, name)


def _targets(statement: ast.stmt) -> list[str]:
    return [*map(ast.unparse, getattr(statement, "targets", ()))]
