"""`layoutevo score` and `layoutevo validate`: the commands that judge given layouts."""

import re
import time
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from layoutevo.cli import console, options
from layoutevo.cli.tables import is_csv, read_layouts
from layoutevo.errors import InputError

if TYPE_CHECKING:
    from layoutevo.api.validate import Validation
    from layoutevo.program import Origin


def score(
    app: Annotated[str, Argument(metavar="APP", help="A built-in or FILE.py:KERNEL.")],
    layouts: Annotated[
        list[str],
        Argument(metavar="LAYOUT...", help="Layouts for all arrays, 'A: F; B: C+16', or CSV files."),
    ],
    shape: options.Shape = None,
    dtype: options.Dtype = None,
    inputs: options.Inputs = None,
    machine: options.Machine = None,
    device: options.Device = None,
    model: options.Model = None,
    exact: Annotated[bool, Option("--exact", help="Replay every access, not a sample.")] = False,
    trace: options.Trace = None,
    json: options.Json = False,
) -> None:
    """Simulate the fitness of layouts.

    Example: layoutevo score mm-ijk C F morton --shape 512 --machine zen3
    """
    from layoutevo.api.score import plans_for, score_layouts
    from layoutevo.report.terminal import plain_table
    from layoutevo.run.machines import device_for
    from layoutevo.run.sources import load_program

    origin = _origin(app, inputs, shape, dtype)
    jobs = [
        job for text in layouts for job in (_csv_jobs(text, origin) if is_csv(text) else [(origin, text)])
    ]
    scores: dict[Any, Any] = {}
    with console.working() as progress:
        groups = [
            (load_program(key, device_for(device, machine or "host")), key, texts)
            for key, texts in _grouped(jobs).items()
        ]
        for application, _, texts in groups:
            plans_for(application, texts)  # a bad layout is refused before any work
        for n, (application, key, texts) in enumerate(groups):
            progress("Scoring", n / len(groups))
            found = score_layouts(application, texts, machine or "host", model or "default", exact, trace)
            scores |= {(key, one.layout): one for one in found}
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
    app: Annotated[list[str] | None, Option(help="The application to time, if not the result's own.")] = None,
    shape: options.Shape = None,
    dtype: options.Dtype = None,
    inputs: options.Inputs = None,
    device: options.Device = None,
    budget: Annotated[float, Option(help="Seconds to spend, beyond three pairs of timings a layout.")] = 20,
    json: options.Json = False,
) -> None:
    """Check and time a result's layouts again, on this machine.

    Example: layoutevo validate crout/zen3 --shape 1000x1000
    """
    start = time.monotonic()
    from layoutevo.api.clock import Clock
    from layoutevo.api.score import plans_for
    from layoutevo.api.validate import application_for, carried, time_plans
    from layoutevo.result.loading import load
    from layoutevo.run.machines import device_for
    from layoutevo.run.sources import load_program

    where = device_for(device, "host")
    if not is_csv(source):
        result = load(source)
        origin = result.origin
        if app:
            weights = tuple(call.weight for call in result.calls) if len(app) == len(result.calls) else ()
            origin = replace(_origin(app[0], None, None, None), apps=tuple(app), weights=weights)
        origin = origin and replace(
            origin, inputs=tuple(inputs or origin.inputs), dtype=dtype or origin.dtype
        )
        with console.working() as progress:
            application = application_for(result, origin, shape, where)
            (found,) = time_plans(application, [carried(result, application)], Clock(start, budget), progress)
        return console.show_json(_document(found)) if json else console.show(*_lines(found))
    jobs = _csv_jobs(source, _origin(app[0] if app else "", inputs, shape, dtype))
    groups = _grouped(jobs)
    timed: dict[Any, Validation] = {}
    with console.working() as progress:
        for key, texts in groups.items():
            application, clock = load_program(key, where), Clock(time.monotonic(), budget / len(groups))
            timed |= {
                (key, text): one
                for text, one in zip(
                    texts, time_plans(application, plans_for(application, texts), clock, progress)
                )
            }
    if json:
        return console.show_json(
            [{"application": job[0].apps[0], "layout": job[1]} | _document(timed[job]) for job in jobs]
        )
    console.show(
        *(f"{job[0].apps[0]}  {job[1]}  {timed[job].interval}  {timed[job].verdict}" for job in jobs)
    )


def _origin(app: str, inputs: list[str] | None, shape: str | None, dtype: str | None) -> "Origin":
    from layoutevo.layout import parse_shape
    from layoutevo.program import Origin

    return Origin((app,), tuple(inputs or ()), (), None if shape is None else parse_shape(shape), dtype)


def _csv_jobs(path: str, origin: "Origin") -> list[tuple["Origin", str]]:
    """The rows for this application, or all if none is named. A chromosome gives its own shape."""
    from layoutevo.applications import canonical_name
    from layoutevo.layout import Layout
    from layoutevo.result.folder import read_run
    from layoutevo.result.loading import RUN_FILE
    from layoutevo.run.sources import is_file

    app, rows, jobs = origin.apps[0], read_layouts(path), []
    if is_file(app):
        return [(origin, row.layout) for row in rows]
    if (Path(path).parent / RUN_FILE).exists() and (saved := read_run(Path(path).parent).origin):
        # A run's ranking is for that run's problem.
        origin = replace(origin, shape=origin.shape or saved.shape, dtype=origin.dtype or saved.dtype)
        app = app or saved.apps[0]
    for row in rows:
        try:
            # ALEX's rankings name their pattern at the start of the file's name.
            name = canonical_name(row.pattern or app or Path(path).name.partition("-")[0])
        except InputError as error:
            if app and row.pattern:
                continue
            raise (
                error if app or row.pattern else InputError(f"{path} names no application. Pass --app.")
            ) from None
        if not app or name == canonical_name(app):
            pure = not origin.shape and not re.search("[a-z]", row.layout.lower())
            jobs.append(
                (
                    replace(
                        origin, apps=(name,), shape=Layout.parse(row.layout).shape if pure else origin.shape
                    ),
                    row.layout,
                )
            )
    if not jobs:
        patterns = ", ".join(dict.fromkeys(row.pattern for row in rows))
        raise InputError(f"{path} has no row for {canonical_name(app)}. Its patterns are: {patterns}.")
    return jobs


def _grouped(jobs: list[tuple["Origin", str]]) -> dict["Origin", list[str]]:
    groups: dict[Origin, list[str]] = {}
    for origin, text in dict.fromkeys(jobs):
        groups.setdefault(origin, []).append(text)
    return groups


def _document(found: "Validation") -> dict[str, Any]:
    return {
        "layouts": found.layouts,
        "verdict": found.verdict,
        "speedup": found.speedup,
        "interval": [found.interval.low, found.interval.high],
        "seconds": found.seconds,
        "given_seconds": found.given_seconds,
        "check": found.proof and found.proof.check,
        "break_even": found.proof and found.proof.break_even,
    }


def _lines(found: "Validation") -> list[str]:
    from layoutevo.report.wording import duration, proof_lines
    from layoutevo.timing.statistics import LEAST_GAIN

    if not found.proof:
        return [f"Keep your layout: the result changes no array. One call takes {duration(found.seconds)}."]
    undecided = found.verdict == "keep" and found.speedup > LEAST_GAIN
    verdict = (
        "Switch: the gain is confirmed"
        if found.verdict == "switch"
        else "Keep your layout: the gain does not clear the noise and 3%"
    )
    return [
        "; ".join(f"{name}: {text}" for name, text in found.layouts.items()),
        f"{duration(found.seconds)} against {duration(found.given_seconds)} as given: "
        f"{found.interval}. {verdict}.",
        *["The interval is too wide to tell. A larger --budget narrows it."] * undecided,
        *proof_lines(found.proof),
    ]
