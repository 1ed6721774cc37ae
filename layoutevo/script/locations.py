"""Where a program's buffers are in the user's source: the calls that pass them, and where they are made."""

import ast
import inspect
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from types import CodeType
from typing import Any

from layoutevo.handover.edit import NoEdit
from layoutevo.handover.forms import Form
from layoutevo.handover.functions import Sources
from layoutevo.handover.kernels import KernelCall
from layoutevo.layout import Layout
from layoutevo.program import CudaProgram, Place, Program, Step
from layoutevo.program.callables import Looped
from layoutevo.result.record import Record
from layoutevo.script.flow.analysis import analyse
from layoutevo.script.flow.cupy_kernels import RAW_KERNEL
from layoutevo.script.flow.facts import ANY_KEY, Facts
from layoutevo.script.flow.files import Files
from layoutevo.script.flow.indexing import common
from layoutevo.script.flow.reach import Reach
from layoutevo.script.flow.values import Argument, Array, Container, Library, LibraryKernel, Values
from layoutevo.script.observer import kernel_key, without_launch
from layoutevo.script.runs import Outcome
from layoutevo.script.starts import Script

_IN_A_LIBRARY = "it is passed to its kernel inside a library"


@dataclass(frozen=True)
class Use:
    """A hot `call` of the kernel of a `step` passes a `buffer`, as one of its `arguments` or inside one."""

    buffer: str
    step: Step
    call: ast.Call
    place: Place
    arguments: Mapping[str, Argument]

    @property
    def argument(self) -> Argument:
        return self.arguments[self.place.variable]


@dataclass(frozen=True)
class Homes:
    """`births` has the expressions that make each buffer. For those in `unborn`, some branch has none.

    `obstacles` says why no patch can reach a buffer.
    """

    facts: Facts
    steps: tuple[Step, ...]
    uses: tuple[Use, ...]
    births: Mapping[str, set[ast.expr]]
    unborn: set[str]
    obstacles: Mapping[str, str]

    @property
    def ties(self) -> list[list[str]]:
        """One expression gives one layout."""
        together = defaultdict(list)
        for name, nodes in self.births.items():
            for node in nodes:
                together[node].append(name)
        return [*together.values()]


def facts_of(steps: Sequence[Step], located: Outcome, script: Script) -> Facts:
    facts = analyse(Files(script, map(Path, located.modules)))
    observed = [facts.files.call_at(span) for spans in located.callers.values() for span in spans]
    facts.files.proved = Reach(facts).functions_run_by(filter(None, observed))
    if kernels := dict(pair for step in steps for pair in _library_kernels(facts, step, located)):
        facts.files.kernels = kernels
        facts = analyse(facts.files)
    return facts


def homes_of(program: Program, located: Outcome, script: Script, record: Record | None = None) -> Homes:
    """Only the `record` of a run knows the buffers that the kernels allocate."""
    facts = facts_of(program.steps, located, script)
    uses = [use for step in program.steps for use in _uses(facts, step, located)]
    births: dict[str, set[ast.expr]] = defaultdict(set)
    unborn = set()
    for use in uses:
        rank = len(use.step.buffers[use.buffer].shape)
        for value in _at(facts, use.argument.values, use.place.path):
            if not isinstance(value, Array) or value.rank in (rank, None):
                if birthplace := getattr(value, "birthplace", None):
                    births[use.buffer].add(birthplace)
                elif not _is_placeholder(value):
                    unborn.add(use.buffer)
    passed = {name for step in program.steps for name in step.arrays.values()}
    obstacles = dict.fromkeys(passed - {use.buffer for use in uses}, _IN_A_LIBRARY)
    for name, buffer in record.arrays.items() if record else ():
        if buffer.site and (allocations := _allocations(facts, buffer.site)):
            births[name] = allocations
            if cached := _cached_elsewhere(facts, allocations):
                obstacles[name] = f"the cache of the kernel at {cached} would keep its allocation as it is"
        elif buffer.site:
            obstacles[name] = f"it is made inside a library, at {buffer.site}"
    return Homes(facts, tuple(program.steps), tuple(uses), dict(births), unborn, obstacles)


def _calls(facts: Facts, step: Step, located: Outcome) -> list[ast.Call]:
    return [*filter(None, map(facts.files.call_at, located.callers.get(kernel_key(step.kernel), ())))]


def _library_kernels(facts: Facts, step: Step, located: Outcome) -> Iterator[tuple[str, LibraryKernel]]:
    """The step's kernel by its dotted name, if a library has it and the script itself calls it."""
    for call in _calls(facts, step, located):
        if isinstance(callee := common(facts.values[call.func]), Library) and not isinstance(
            step.kernel, Looped | CudaProgram
        ):
            ranks, written = [], set()
            for place, name in step.arrays.items():
                shape, given = step.buffers[name].shape, [KernelCall(step.kernel, step.arrays, step.arrays)]
                with suppress(NoEdit):
                    plan = {name: Layout.parse("F", shape)}
                    editor = Form(as_views=True).editor(Sources(), given, plan, step.buffers)
                    ranks += [] if editor.entries[0].returns else [(place, len(shape))]
                    written |= {place} if editor.arrays[name].written else set()
            parameters = (*inspect.signature(_function_of(step)).parameters,)
            yield callee.name, LibraryKernel(parameters, tuple(ranks), frozenset(written))


def _function_of(step: Step) -> Any:
    return without_launch(step.kernel).py_func


def _uses(facts: Facts, step: Step, located: Outcome) -> Iterator[Use]:
    calls, code = _calls(facts, step, located), _function_of(step).__code__
    for (call, callee), arguments in facts.bindings.items():
        if getattr(callee, "name", None) == RAW_KERNEL:
            arguments = dict(zip(step.parameters, arguments.values()))
        if call in calls and (isinstance(callee, Library) or _is_source_of(facts, callee, code)):
            for text, name in step.arrays.items():
                if not (place := Place.of(text)).is_site and place.variable in arguments:
                    yield Use(name, step, call, place, arguments)


def _is_source_of(facts: Facts, function: Any, code: CodeType) -> bool:
    first = min(one.lineno for one in (function, *getattr(function, "decorator_list", ())))
    return (
        first == code.co_firstlineno
        and facts.files.home_of(function).path == Path(code.co_filename).resolve()
    )


def _at(facts: Facts, values: Values, path: str) -> Values:
    """What a path such as `.position` or `[0]` leads to."""
    for part in re.findall(r"\w+|\*", path):
        values = set().union(
            *(
                facts.load(None, one, _key(one, part)) if isinstance(one, Container) else {one}
                for one in values
            )
        )
    return values


def _key(container: Container, part: str) -> Any:
    fields = container.of_class.fields if container.of_class else ()
    return fields.index(part) if part in fields else int(part) if part.isdecimal() else ANY_KEY


def _is_placeholder(value: Any) -> bool:
    """Such as the None that an attribute has before it gets its array."""
    return getattr(value, "value", ...) is None


def _cached_elsewhere(facts: Facts, nodes: set[ast.expr]) -> str:
    """The line of a kernel that runs them, and whose cache on disk would not notice an edit of their file."""
    files, reach = facts.files, Reach(facts)
    for kernel in sorted(facts.compiled, key=files.position_of):
        is_cached = "cache=True" in "".join(map(ast.unparse, getattr(kernel, "decorator_list", ())))
        run = reach.functions_run_by(ast.walk(kernel)) if is_cached else set()
        if any(
            files.function_of(one) in run and files.home_of(one) is not files.home_of(kernel) for one in nodes
        ):
            return files.line_of(kernel)
    return ""


def _allocations(facts: Facts, site: str) -> set[ast.expr]:
    path, _, line = site.rpartition(":")
    source = facts.files.sources.get(Path(path).resolve())
    statements = [one for one in ast.walk(source.tree) if isinstance(one, ast.Assign)] if source else []
    return {one.value for one in statements if one.lineno <= int(line) <= (one.end_lineno or 0)}
