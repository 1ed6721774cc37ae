"""A script's NumPy or CuPy lines as a program to tune, and the patched versions for what that finds."""

import ast
import math
import time
from collections import Counter
from dataclasses import replace
from typing import Any

from layoutevo.backends.numpy.replay import Replay
from layoutevo.backends.numpy.tape import Tape
from layoutevo.candidate import Candidate
from layoutevo.handover.edit import NoEdit
from layoutevo.handover.source import Span
from layoutevo.layout import Layout
from layoutevo.layout.shapes import is_flat
from layoutevo.measure.statistics import LEAST_GAIN
from layoutevo.pipeline.binding import from_calls
from layoutevo.pipeline.journal import Progress
from layoutevo.pipeline.tuning import Request, tune
from layoutevo.program import Call, Origin, Program
from layoutevo.program.obstacle import Obstacle, ObstacleKind
from layoutevo.result.patch import Patch
from layoutevo.result.record import Record
from layoutevo.script import births
from layoutevo.script.first_run import FirstRun
from layoutevo.script.flow.analysis import analyse
from layoutevo.script.flow.facts import Facts
from layoutevo.script.flow.files import Files
from layoutevo.script.flow.values import arrays_among
from layoutevo.script.locations import Homes
from layoutevo.script.patching import obstacle_to, with_strides
from layoutevo.script.proving import Trial
from layoutevo.script.starts import Script
from layoutevo.trace.operations import Way
from layoutevo.trace.words import ARRAYS

# Beside kernels, NumPy's lines count from this share of the kernels' time, and from so many elements in all.
_LEAST_SHARE, _LEAST_ELEMENTS = 0.15, 5e6
_AS_GOOD = 1.05  # a patch without padding is easier to read, and wins within this factor


def lines_of(captured: FirstRun, script: Script) -> Program | None:
    """NumPy's or CuPy's: on the kernels' device, or else on the busier. None if they do too little."""
    replays = [Replay(script.name, captured.tape, on_gpu=one) for one in (False, True)]
    replay = replays[captured.is_on_gpu] if captured.hot() else max(replays, key=lambda one: _work_of(one)[0])
    seconds, elements = _work_of(replay)
    is_minor = seconds < _LEAST_SHARE * captured.kernel_seconds or elements < _LEAST_ELEMENTS
    if not (elements and replay.arguments) or (captured.hot() and is_minor):
        return None
    largest = sorted(replay.arguments, key=lambda name: -replay.arguments[name].nbytes)[:ARRAYS]
    call = Call(replay, (), {name: one for name, one in replay.arguments.items() if name in largest})
    return replace(from_calls([call], Origin((str(script.given),))), may_merge=False)


def _work_of(replay: Replay) -> tuple[float, float]:
    """Its seconds and its elements, apart from numba's kernels, which have a search of their own."""
    pairs = zip(replay.entries, replay.operations)
    hot = [(one, its) for one, its in pairs if its.way is not Way.UNSEEN or replay.on_gpu]
    elements = sum(its.count * math.prod(part.shape) for _, its in hot for part in its.operands)
    return sum(tally.seconds for tally in {one.tally for one, _ in hot}), elements


def homes_of_lines(program: Program, files: Files) -> Homes:
    """A birthplace that never ran stays as it is, and so does one that takes the order of its operands."""
    tape: Tape = program.steps[0].kernel.tape
    files.tape = tape
    facts, ran = analyse(files), {tally.line for tally in tape.tallies()}
    nodes: dict[Any, ast.expr] = {
        files.span_of(node): node for node in facts.values if isinstance(node, ast.expr)
    }
    found, obstacles = {}, {}
    for name, buffer in program.buffers.items():
        named = nodes.get(tape.sources[tape.buffers[name]].span)
        values = [
            one
            for one in arrays_among(facts.values.get(named, set()))
            if one.rank in (len(buffer.shape), None)
        ]
        places = {one.birthplace for one in values if one.birthplace}
        found[name] = {
            one for one in places if _line_of(files, one) in ran and files.span_of(one) not in tape.following
        }
        if not found[name]:
            obstacles[name] = files.line_of(named) if named else ""
    return Homes(facts, program.steps, (), found, set(), obstacles)


def _line_of(files: Files, node: ast.expr) -> str:
    """As the tape has it."""
    return f"{files.home_of(node).path}:{files.home_of(node).statement_of(node).lineno}"


def searched(
    program: Program, files: Files, request: Request, progress: Progress
) -> tuple[Record, list[Trial], list[Patch]]:
    """The search's record, a version for the best plan that can be written, and the plans that cannot."""
    homes, (step,) = homes_of_lines(program, files), program.steps
    exact, rounding = (_as_patched(program, homes, may_round) for may_round in (False, True))
    for name in exact.fixed.keys() - rounding.fixed.keys():
        exact.fixed[name] = replace(exact.fixed[name], kind=ObstacleKind.ROUNDING)
    if exact.fixed.keys() != rounding.fixed.keys() or exact.restoring != rounding.restoring:
        exact.rounding = rounding
    program = replace(program, steps=(replace(step, kernel=exact),)).with_ties(homes.ties)
    record = tune(program, replace(request, start=time.monotonic(), edits=False), progress)
    files.may_round, unwritten = request.settings.allow_rounding, list[Patch]()
    for n in _rows(record):
        try:
            edit = with_strides(homes, record.candidates[n].plan, record.arrays)
            return record, [Trial(replace(record, chosen=n), edit)], unwritten
        except NoEdit as error:
            obstacle = Obstacle(error.reason, error.line, kind=ObstacleKind.SOURCE)
            unwritten.append(Patch(n, obstacle=obstacle, of_script=True))
    return record, [], unwritten


def _rows(record: Record) -> list[int]:
    """The plans that gain, the best first."""
    rows = [
        row for row in record.candidates if row.eligible and row.speedup and row.speedup.value > LEAST_GAIN
    ]

    def merit(row: Candidate) -> float:
        assert row.speedup
        return (
            row.speedup.value
            / _AS_GOOD ** sum(any(one.pad) for one in row.plan.values())
            / LEAST_GAIN ** len(row.plan)
        )

    return (
        [*map(record.candidates.index, sorted(rows, key=merit, reverse=True))]
        if record.verdict == "switch"
        else []
    )


def _as_patched(program: Program, homes: Homes, may_round: bool) -> Replay:
    """The replay with what a patch cannot change, and with the copies that it would add."""
    facts, replay, restoring = homes.facts, program.steps[0].kernel, set[Span]()
    facts.files.may_round, fixed, copies = may_round, {}, {}
    runs: Counter[str] = Counter()
    for tally in replay.tape.tallies():
        runs[tally.line] += tally.count
    for name, buffer in program.buffers.items():
        layouts = dict.fromkeys(homes.births[name], Layout.parse("F", buffer.shape))
        if name in homes.obstacles:
            fixed[name] = Obstacle(
                "the place where it is made was not found", homes.obstacles[name], True, ObstacleKind.SOURCE
            )
        elif not is_flat(buffer.shape) and (error := obstacle_to(homes, layouts)):
            fixed[name] = Obstacle(error.reason, error.line, True, ObstacleKind.SOURCE)
        elif not is_flat(buffer.shape):
            restoring |= _restoring(births.checked(facts, layouts))
            copies[name] = sum(
                runs[_line_of(facts.files, one)] for one in layouts if not births.is_allocation(facts, one)
            )
    return replace(replay, fixed=fixed, copies=copies, restoring=restoring)


def _restoring(facts: Facts) -> set[Span]:
    return {facts.files.span_of(user) for user in facts.to_restore.values()}
