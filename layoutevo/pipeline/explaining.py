"""Counting by line of the source: for the result of a run, or by itself with no search."""

import ast
import time
from collections import defaultdict
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from layoutevo.backends.interface import Analysis, Runner
from layoutevo.backends.registry import open_runner
from layoutevo.capturing.calls import Captured
from layoutevo.compiling import few_collections
from layoutevo.files import PathLike
from layoutevo.layout import Layout, Plan
from layoutevo.machine import Machine
from layoutevo.pipeline.budget import SCORE_PATIENCE
from layoutevo.pipeline.diagnosing import FOR_EXPLAIN, Allowance, compiling_of, diagnose, renumberings
from layoutevo.pipeline.flat import stated_axes
from layoutevo.pipeline.journal import Progress
from layoutevo.pipeline.machines import is_host, machine_for
from layoutevo.pipeline.scoring import plans_for
from layoutevo.program import Place, Program, Step
from layoutevo.program.obstacle import Obstacle
from layoutevo.result.profile import Profile
from layoutevo.result.remark import Remark, Topic
from layoutevo.simulate.cpu.lines import Repeats
from layoutevo.simulate.cpu.simulator import DefaultSimulator
from layoutevo.simulate.explanation import Explanation, LineCounts
from layoutevo.simulate.simulators import simulators_for

_LINES_AROUND = 6  # of a counted line, where no function can be found around it
_LONGEST_LINE = 400


@few_collections()
def profile_of(
    program: Program,
    layout: str | Layout | None,
    machine: PathLike | Machine,
    trace: PathLike | None,
    progress: Progress,
    axes: Any = None,
    captured: Captured | None = None,
) -> Profile:
    """Only the arrays as given, on this machine, are measured. `captured` is the run that made the calls."""
    is_measured = is_host(machine) and not layout
    compiling = compiling_of(captured, program) if captured and is_measured else None
    spec = machine_for(machine, program.device)
    saved_trace = None if trace is None else Path(trace)
    runner = open_runner(
        program, False, SCORE_PATIENCE, saved_trace, only_counts=True, axes=stated_axes(axes)
    )
    progress("Compiling", 0)
    analysis = runner.analysis
    plan = (
        analysis.program.changes(plans_for(analysis.program, [layout], analysis.fixed)[0]) if layout else {}
    )
    progress("Tracing", 0.4)
    simulators = simulators_for(runner, spec, "default", SCORE_PATIENCE)
    progress("Explaining", 0.8)
    (explanation,), source = explanations(runner, simulators, [plan], FOR_EXPLAIN if is_measured else None)
    explanation = replace(explanation, compiling=compiling)
    missing = _missing_accesses(analysis)
    remarks = missing + [
        Remark(Topic.COUNTED_APART, (name, *others))
        for name, others in analysis.program.aliases.items()
        if name > min(others)
    ]
    layouts = {name: str(one) for name, one in plan.items()}
    buffers = analysis.program.buffers
    return Profile(program.name, spec, buffers, explanation, source, layouts, tuple(remarks), not missing)


def _missing_accesses(analysis: Analysis) -> list[Remark]:
    """One for each obstacle."""
    unseen = {name: why for name, why in analysis.fixed.items() if not why.traced}
    unseen |= {name: why for name, (why, _) in analysis.unreached.items()}
    names: dict[tuple[Topic, Obstacle], list[str]] = defaultdict(list)
    for topic, obstacles in ((Topic.NOT_COUNTED, unseen), (Topic.PARTLY_COUNTED, analysis.untraced)):
        for name, why in obstacles.items():
            names[topic, why].append(name)
    return [Remark(topic, tuple(arrays), why) for (topic, why), arrays in names.items()]


def explanations(
    runner: Runner, simulators: Sequence[Any], plans: Sequence[Plan], allowance: Allowance | None = None
) -> tuple[list[Explanation], dict[str, str]]:
    """One for each plan, and the text of the lines that they speak of. Files go by their names alone.

    With an `allowance`, the first plan must be the arrays as given, which a CPU then measures.
    """
    steps = runner.program.steps
    with ThreadPoolExecutor() as pool:
        by_plan = [
            *pool.map(lambda plan: [*map(partial(_counted, runner.program, plan), steps, simulators)], plans)
        ]
    is_as_given = isinstance(simulators[0], DefaultSimulator) and not plans[0]
    start = time.monotonic()
    gathers = [*renumberings(runner, simulators, by_plan[0])] if is_as_given else []
    diagnosis = (
        diagnose(runner, simulators, by_plan[0], allowance, start) if is_as_given and allowance else None
    )
    timed = [*diagnosis.seconds, *(one.line for one in diagnosis.advice)] if diagnosis else []
    names: dict[tuple[str, tuple[str, ...]], str] = {}  # by file and text, since CUDA C lies in no file
    by_step: dict[tuple[str, str], str] = {}
    source: dict[str, str] = {}
    for step, counted in zip(steps, by_plan[0]):
        places = [line.rpartition(":") for line in (*(row.line for row in counted.lines), *timed) if line]
        for file in dict.fromkeys(file for file, _, _ in places):
            text = tuple(runner.source_lines(step, file))
            short = _short_name(file, step.kernel_name, len(steps), names.values())
            name = by_step[step.name, file] = names.setdefault((file, text), short)
            numbers = _worth_showing(text, {int(number) for other, _, number in places if other == file})
            source |= {f"{name}:{n}": text[n - 1][:_LONGEST_LINE].expandtabs(4) for n in numbers}

    def short_line(line: str, step: Step = steps[0]) -> str:
        file, _, number = line.rpartition(":")
        return f"{by_step.get((step.name, file)) or short_files[file]}:{number}" if file else line

    def renamed(step: Step, row: LineCounts) -> LineCounts:
        places = [_name_in_code(Place.of(place)) for place, name in step.arrays.items() if name == row.array]
        parameter = "" if row.array in places else "".join(places[:1])
        return replace(row, line=short_line(row.line, step), parameter=parameter)

    def total(calls: Sequence[Explanation]) -> Explanation:
        return Explanation.total(
            (step.weight, replace(one, lines=tuple(renamed(step, row) for row in one.lines)))
            for step, one in zip(steps, calls)
        )

    short_files = {file: name for (file, _), name in names.items()}
    first, *others = [
        replace(total(own), vector_loops=runner.vector_loops(p)) for own, p in zip(by_plan, plans)
    ]
    first = replace(
        first,
        diagnosis=diagnosis and diagnosis.with_lines(short_line),
        renumberings=tuple(replace(one, line=short_line(one.line)) for one in gathers),
    )
    return [first, *others], source


def _counted(program: Program, plan: Plan, step: Step, simulator: Any) -> Explanation:
    """For the mean call. Other calls may come between two of its own."""
    if not isinstance(simulator, DefaultSimulator):
        return simulator.explain(plan)
    others = sum(one.nbytes for name, one in program.buffers.items() if name not in step.buffers)
    return simulator.explain(plan, Repeats(step.weight, others))


def _name_in_code(place: Place) -> str:
    return place.variable + place.path


def _short_name(file: str, kernel: str, calls: int, taken: Collection[str]) -> str:
    """A file's own name, unless that is taken or was made up by a notebook."""
    path = Path(file)
    if path.parent.name.startswith("ipykernel") or file.startswith("<ipython"):
        return f"the cell with {kernel}"
    name = path.name if path.suffix or calls == 1 else f"{kernel}.cu"
    return f"{path.parent.name}/{name}" if name in taken else name


def _worth_showing(text: Sequence[str], counted: set[int]) -> list[int]:
    """The whole of each Python function that has a counted line, and in other text the lines nearby."""
    functions: list[range] = []
    with suppress(SyntaxError, ValueError):
        nodes = ast.walk(ast.parse("\n".join(text)))
        functions = [
            range(n.lineno, (n.end_lineno or 0) + 1) for n in nodes if isinstance(n, ast.FunctionDef)
        ]
    shown: set[int] = set()
    for number in counted:
        nearby = range(number - _LINES_AROUND, number + _LINES_AROUND)
        innermost = min([span for span in functions if number in span] or [nearby], key=len)
        shown.update(innermost)
    return sorted(number for number in shown if 0 < number <= len(text))
