"""Where a program's buffers are in the user's source: the calls that pass them, and where they are made."""

import ast
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from layoutevo.program import Place, Program, Step
from layoutevo.result.record import Record
from layoutevo.script.flow.analysis import analyse
from layoutevo.script.flow.facts import ANY_KEY, Facts
from layoutevo.script.flow.files import Files
from layoutevo.script.flow.reach import Reach
from layoutevo.script.flow.values import Argument, Array, Container, Values
from layoutevo.script.observer import kernel_key
from layoutevo.script.runs import Outcome, Script

_IN_A_LIBRARY = "its kernel is inside a library, or is called from there"


@dataclass(frozen=True)
class Use:
    """A hot `call` of the kernel of a `step` passes a `buffer`, as an `argument` or inside one."""

    buffer: str
    step: Step
    call: ast.Call
    place: Place
    argument: Argument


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


def homes_of(program: Program, located: Outcome, script: Script, record: Record | None = None) -> Homes:
    """Only the `record` of a run knows the buffers that the kernels allocate."""
    facts = analyse(Files(script.path, map(Path, located.modules)))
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


def _uses(facts: Facts, step: Step, located: Outcome) -> Iterator[Use]:
    code = getattr(step.kernel, "dispatcher", step.kernel).py_func.__code__
    for span in located.callers.get(kernel_key(step.kernel), ()):
        call = facts.files.call_at(span)
        for function in facts.calls.get(call, ()) if call else ():
            first = min(one.lineno for one in (function, *getattr(function, "decorator_list", ())))
            if (facts.files.home_of(function).path, first) == (
                Path(code.co_filename).resolve(),
                code.co_firstlineno,
            ):
                for text, name in step.arrays.items():
                    if not (place := Place.of(text)).is_site:
                        yield Use(name, step, call, place, facts.bindings[call, function][place.variable])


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
