"""`layoutevo score` and `layoutevo validate`: the commands that judge given layouts."""

import re
import time
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from layoutevo.cli import console, options
from layoutevo.cli.script import protect_files
from layoutevo.cli.tables import LayoutRow, is_csv, read_layouts
from layoutevo.errors import InputError, brief
from layoutevo.files import read_text

if TYPE_CHECKING:
    from layoutevo.pipeline.validation import Validation
    from layoutevo.program import Origin
    from layoutevo.result.record import Record


def score(
    app: Annotated[str, Argument(metavar="APP", help="A built-in or FILE.py:KERNEL.")],
    layouts: Annotated[
        list[str],
        Argument(metavar="LAYOUT...", help="Layouts for all arrays, 'A: F; B: C+16', or CSV files."),
    ],
    shape: options.Shapes = None,
    dtype: options.Dtype = None,
    inputs: options.Inputs = None,
    machine: options.Machine = None,
    device: options.Device = None,
    model: options.Model = None,
    exact: Annotated[bool, Option("--exact", help="Replay every access, not a sample.")] = False,
    trace: options.Trace = None,
    in_place: options.InPlace = False,
    json: options.Json = False,
) -> None:
    """Simulate the fitness of layouts.

    Example: layoutevo score mm-ijk C F morton --shape 512 --machine zen3
    """
    protect_files([app], in_place)
    from layoutevo.api.score import Score
    from layoutevo.pipeline.machines import device_for
    from layoutevo.pipeline.scoring import plans_for, score_layouts
    from layoutevo.pipeline.sources import load_program
    from layoutevo.report.terminal import plain_table

    origin = _origin(app, inputs, shape, dtype)
    jobs = [
        job for text in layouts for job in (_csv_jobs(text, origin) if is_csv(text) else [(origin, text)])
    ]
    scores: dict[Any, Any] = {}
    with console.working() as progress:
        where, groups = device_for(device, machine or "host"), _grouped(jobs)
        programs = {key: load_program(key, where) for key in groups}
        for key, texts in groups.items():
            if len(groups) > 1:  # they are built-ins, and a bad layout is refused before any work
                plans_for(programs[key], [text for text in texts if ":" not in text])
        for n, (key, texts) in enumerate(groups.items()):
            progress("Scoring", n / len(groups))
            found = score_layouts(programs[key], texts, machine or "host", model or "default", exact, trace)
            scores |= {(key, text): Score.of(text, one) for text, one in zip(texts, found)}
    if json:
        return console.show_json([asdict(scores[job]) for job in jobs])
    table = plain_table("layout", "fitness", "error (95%)")
    for job in jobs:
        one = scores[job]
        table.add_row(one.layout, f"{one.fitness:.6g}", f"±{one.error:.1%}" if one.error else "exact")
    console.show(table)


def validate(
    source: Annotated[
        str,
        Argument(
            metavar="RESULT", help="A run folder, a result file, a catalogue name, or a CSV of layouts."
        ),
    ],
    app: Annotated[
        list[str] | None, Option(help="The kernel to time. A result's own built-in needs none.")
    ] = None,
    shape: options.Shapes = None,
    dtype: options.Dtype = None,
    inputs: options.Inputs = None,
    device: options.Device = None,
    budget: Annotated[float, Option(help="Seconds to spend, beyond three pairs of timings a layout.")] = 20,
    in_place: options.InPlace = False,
    json: options.Json = False,
) -> None:
    """Check and time a result's layouts again, on this machine.

    Example: layoutevo validate crout/zen3 --shape 1000x1000
    """
    start = time.monotonic()
    protect_files(app or [], in_place)
    from layoutevo.pipeline.budget import Budget
    from layoutevo.pipeline.machines import device_for
    from layoutevo.pipeline.scoring import plans_for
    from layoutevo.pipeline.sources import load_program
    from layoutevo.pipeline.validation import time_plans, time_recommended
    from layoutevo.result.loading import read_record

    where, allowed = device_for(device, "host"), Budget.for_validate(budget, start)
    named = _origin(app[0] if app else "", inputs, shape, dtype)
    if not is_csv(source):
        record = read_record(source)
        origin = _validated_origin(record, source, replace(named, apps=tuple(app or ())))
        with console.working() as progress:
            program = load_program(origin, where or record.machine.device)
            found = time_recommended(record, program, allowed, progress)
        return console.show_json(_document(found)) if json else console.show(*_lines(found))
    jobs = _csv_jobs(source, named)
    groups = _grouped(jobs)
    timed: dict[Any, Validation] = {}
    with console.working() as progress:
        for key, texts in groups.items():
            validations = time_plans(
                load_program(key, where),
                lambda seen, texts=texts: plans_for(seen.program, texts, seen.fixed),  # type: ignore[misc]
                Budget(time.monotonic(), budget / len(groups)),
                progress,
            )
            timed |= {(key, text): one for text, one in zip(texts, validations)}
    if json:
        return console.show_json(
            [{"application": job[0].apps[0], "layout": job[1]} | _document(timed[job]) for job in jobs]
        )
    console.show(
        *(f"{job[0].apps[0]}  {job[1]}  {timed[job].interval}  {timed[job].verdict}" for job in jobs)
    )


def _origin(app: str, inputs: list[str] | None, shapes: list[str] | None, dtype: str | None) -> "Origin":
    from layoutevo.pipeline.sources import parse_shapes
    from layoutevo.program import Origin

    return Origin((app,), tuple(inputs or ()), dtype=dtype).at(parse_shapes(shapes))


def _validated_origin(record: "Record", source: str, named: "Origin") -> "Origin":
    """What the command line names, completed from the result where that runs no code."""
    from layoutevo.pipeline.origins import names_files, naming_words, refuse_unnamed_code

    saved = record.origin
    if named.apps:
        calls = max(len(named.apps), len(named.inputs))
        weights = tuple(c.weight for c in record.calls) if calls == len(record.calls) else ()
        return replace(named, weights=weights, shared_mem=saved.shared_mem if saved else None)
    if saved is None:
        raise InputError(
            "This result was made from Python, so it does not say where its kernel is. "
            "Pass --app FILE.py:KERNEL, or call layoutevo.validate(result, kernel, args)."
        )
    if names_files(saved):
        words = naming_words(replace(saved, inputs=named.inputs or saved.inputs), ["--app"])
        raise refuse_unnamed_code(source, ["validate", source, *words])
    shapes = [named.shape, *named.more_shapes] if named.shape else []
    return replace(saved, inputs=named.inputs, dtype=named.dtype or saved.dtype).at(shapes)


def _csv_jobs(path: str, origin: "Origin") -> list[tuple["Origin", str]]:
    """The rows for this application, or all if none is named. A chromosome gives its own shape."""
    from layoutevo.applications import canonical_name
    from layoutevo.layout import Layout
    from layoutevo.pipeline.origins import is_file

    rows, jobs = read_layouts(path), []
    if is_file(origin.apps[0]):
        return [(origin, row.layout) for row in rows]
    origin = _with_saved_problem(path, origin)
    app = origin.apps[0] and canonical_name(origin.apps[0])
    for row in rows:
        name = _application_of(row, path, app)
        if app in ("", name):
            pure = not origin.shape and not re.search("[a-z]", row.layout.lower())
            shapes = [Layout.parse(row.layout).shape] if pure else []
            jobs.append((replace(origin, apps=(name,)).at(shapes), row.layout))
    if not jobs:
        patterns = ", ".join(dict.fromkeys(row.pattern for row in rows))
        raise InputError(f"{path} has no row for {app}. Its patterns are: {patterns}.")
    return jobs


def _with_saved_problem(path: str, origin: "Origin") -> "Origin":
    """A run's ranking is for that run's problem."""
    from layoutevo.pipeline.origins import names_files, naming_words, refuse_unnamed_code
    from layoutevo.result.folder import read_header
    from layoutevo.result.loading import RUN_FILE

    folder, (app,) = Path(path).parent, origin.apps
    if not (folder / RUN_FILE).exists() or not (saved := read_header(folder).origin) or not saved.apps:
        return origin
    if not app and names_files(saved):
        words = naming_words(replace(saved, apps=saved.apps[:1]), ["--app"])
        raise refuse_unnamed_code(f"The run in {folder}", ["validate", path, *words])
    origin = replace(origin, apps=(app or saved.apps[0],), dtype=origin.dtype or saved.dtype)
    return origin if origin.shape else replace(origin, shape=saved.shape, more_shapes=saved.more_shapes)


def _application_of(row: LayoutRow, path: str, app: str) -> str:
    from layoutevo.applications import NAMES, canonical_name

    try:
        # ALEX's rankings name their pattern at the start of the file's name.
        return canonical_name(row.pattern or app or Path(path).name.partition("-")[0])
    except InputError:
        if not row.pattern:
            raise InputError(f"{path} names no application. Pass --app.") from None
        text = read_text(path)
        cell = re.search(rf"(?<![\w-]){re.escape(row.pattern)}(?![\w-])", text)
        line = text.count("\n", 0, cell.start()) + 1 if cell else "?"
        raise InputError(
            f"Row {line} of {path} has the unknown pattern {brief(row.pattern)}. "
            f"Use one of: {', '.join(NAMES)}."
        ) from None


def _grouped(jobs: list[tuple["Origin", str]]) -> dict["Origin", list[str]]:
    groups: dict[Origin, list[str]] = {}
    for origin, text in dict.fromkeys(jobs):
        groups.setdefault(origin, []).append(text)
    return groups


def _document(found: "Validation") -> dict[str, Any]:
    from layoutevo.records import encode

    return {
        "layouts": found.layouts,
        "verdict": found.verdict,
        "speedup": found.speedup,
        "interval": [found.interval.low, found.interval.high],
        "sizes": encode(found.sizes),
        "seconds": found.seconds,
        "given_seconds": found.given_seconds,
        "check": found.proof.check if found.is_change else None,
        "break_even": found.proof.break_even,
    }


def _lines(found: "Validation") -> list[str]:
    from layoutevo.report.wording import validation_lines

    return validation_lines(found.layouts if found.is_change else None, found.proof)
