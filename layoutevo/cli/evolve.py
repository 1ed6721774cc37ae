"""`layoutevo evolve`."""

import re
import time
from contextlib import nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option

from layoutevo.cli import console, options
from layoutevo.cli.script import evolve_script, print_script, protect_files, words_of
from layoutevo.errors import InputError, brief
from layoutevo.script.starts import is_script

if TYPE_CHECKING:
    from layoutevo.pipeline.tuning import Request
    from layoutevo.program import Origin
    from layoutevo.result.record import Record


def evolve(
    apps: Annotated[
        list[str] | None,
        Argument(
            metavar="APP... [-- ARGS...]",
            help="SCRIPT.py, BOOK.ipynb or a console script, with its arguments; "
            "or built-ins or FILE.py:KERNEL, which share their arrays.",
        ),
    ] = None,
    module: options.Module = None,
    shape: options.Shapes = None,
    dtype: options.Dtype = None,
    inputs: options.Inputs = None,
    weight: Annotated[list[float] | None, Option(help="How often each call is made, in their order.")] = None,
    shared_mem: options.SharedMem = None,
    machine: options.Machine = None,
    device: options.Device = None,
    model: options.Model = None,
    family: Annotated[
        str | None,
        Option(help="full (default); strided: what NumPy can express; paper: one pure chromosome."),
    ] = None,
    seed: Annotated[int | None, Option(help="The search's seed; 0 by default.")] = None,
    budget: Annotated[
        float | None, Option(help="The most seconds to take; 60 unless --generations is given.")
    ] = None,
    allow_rounding: Annotated[
        bool, Option("--allow-rounding", help="Let a layout change the order in which NumPy adds up.")
    ] = False,
    keep_loops: Annotated[
        bool, Option("--keep-loops", help="Leave the order of the kernel's loops as it is written.")
    ] = False,
    thorough: Annotated[
        bool, Option("--thorough", help="Use the whole budget, even once the verdict looks settled.")
    ] = False,
    generations: Annotated[
        int | None, Option(help="Search this many generations, which makes the search repeatable.")
    ] = None,
    arrays: Annotated[list[str] | None, Option(help="Tune only these arrays: A,B.")] = None,
    reserve: Annotated[
        list[str] | None, Option(help="ARRAY:AXIS:BITS keeps an axis's lowest bits lowest, for SIMD.")
    ] = None,
    axes: options.Axes = None,
    max_overhead: Annotated[
        float | None, Option(help="The most storage an array may take; 1.25 by default.")
    ] = None,
    measure: Annotated[
        bool, Option("--measure", help="Time on this machine although --machine is not host.")
    ] = False,
    trace: options.Trace = None,
    workers: Annotated[int | None, Option(help="Simulation threads; one for each core by default.")] = None,
    scheduler: Annotated[str | None, Option(help="Simulate on the Dask cluster at this address.")] = None,
    out: Annotated[Path | None, Option(help="The run folder; a new one under runs/ by default.")] = None,
    resume: Annotated[Path | None, Option(help="Carry on the run in this folder.")] = None,
    runs: Annotated[int | None, Option(help="The most times to run a script; 24 by default.")] = None,
    stop_after_calls: options.StopAfterCalls = None,
    stop_after_seconds: Annotated[
        float | None, Option(help="End a script at its first numba call after so long.")
    ] = None,
    in_place: options.InPlace = False,
    json: options.Json = False,
) -> None:
    """Find the fastest layout of each array, and prove it.

    Example: layoutevo evolve simulation.py -- 2048

    Example: layoutevo evolve crout --shape 1024x1024

    Example: layoutevo evolve kernels.py:blur --budget 120 --thorough
    """
    start = time.monotonic()
    apps = words_of(module, apps)
    protect_files(apps or [], in_place, out or resume)  # before any import starts a thread
    from layoutevo.pipeline.flat import stated_axes
    from layoutevo.pipeline.machines import is_host
    from layoutevo.pipeline.sources import parse_shapes
    from layoutevo.pipeline.tuning import Request
    from layoutevo.program import Origin
    from layoutevo.result.folder import read_header
    from layoutevo.result.settings import Settings
    from layoutevo.simulate.workers import connect

    if script := bool(apps and is_script(apps[0])):
        others = {
            "shape": shape,
            "dtype": dtype,
            "inputs": inputs,
            "weight": weight,
            "resume": resume,
            "shared-mem": shared_mem,
        }
        _refuse(others | {"trace": trace, "axes": axes}, "does not apply to a script")
    else:
        stops = {"stop-after-calls": stop_after_calls, "stop-after-seconds": stop_after_seconds}
        _refuse({"runs": runs} | stops, "applies only to a script")
    origin, settings = Origin(()), Settings()
    target: Any = machine or "host"
    if resume:
        header = read_header(resume)
        if out and out.resolve() != resume.resolve():
            raise InputError("A resumed run stays in its folder. Leave out --out.")
        origin, settings, out = _resumed_origin(header.origin, apps, inputs, resume), header.settings, resume
        # The folder has the machine itself, so no file that it names is opened.
        target = machine or ("host" if is_host(header.machine_given) else header.machine)
        device, measure = device or header.machine.device, measure or header.measured
    origin = _updated(
        origin, apps=apps, inputs=inputs, weights=weight, dtype=dtype, shared_mem=shared_mem
    ).at(parse_shapes(shape))
    if not origin.apps:
        raise InputError("Name a script, a built-in or FILE.py:KERNEL. `layoutevo apps` lists the built-ins.")
    names = [name.strip() for group in arrays or () for name in group.split(",")]
    settings = _updated(
        settings,
        model=model,
        family=family,
        seed=seed,
        budget=budget,
        thorough=thorough or None,
        keep_loops=keep_loops or None,
        allow_rounding=allow_rounding or None,
        generations=generations,
        max_overhead=max_overhead,
        axes=stated_axes(options.axes_of(axes)) or None,
    )
    settings = _updated(
        settings, arrays=names or None, reserve=dict(map(_reservation, reserve or ())) or None
    )
    with connect(scheduler) if scheduler else nullcontext() as client:
        request = Request(settings, target, start, measure, out, bool(resume), trace, client, workers)
        if script:
            from layoutevo.script.stages import Limits

            limits = _updated(Limits(), runs=runs, calls=stop_after_calls, seconds=stop_after_seconds)
            result, folder = evolve_script([*origin.apps], limits, request)
        else:
            result, folder = _evolve_kernels(origin, device, request)
    if json:
        _print_json(result, folder)
    elif script:
        print_script(result, folder)
    else:
        _print(result, folder, origin)


def _refuse(given: dict[str, Any], why: str) -> None:
    for option in (option for option, value in given.items() if value):
        raise InputError(f"--{option} {why}. Leave it out.")


def _evolve_kernels(origin: "Origin", device: Any, request: "Request") -> tuple["Record", Path]:
    from layoutevo.pipeline.machines import device_for
    from layoutevo.pipeline.origins import naming_words
    from layoutevo.pipeline.sources import load_program
    from layoutevo.pipeline.tuning import tune
    from layoutevo.result.folder import fresh_folder
    from layoutevo.result.loading import RUN_FILE
    from layoutevo.script.sandbox import write_through

    with console.working() as progress:
        program = load_program(origin, device_for(device, request.machine))
        write_through(Path(request.out or "runs"))
        folder = Path(request.out or fresh_folder(Path("runs"), program.name))
        try:
            return tune(program, replace(request, out=folder), progress), folder
        except KeyboardInterrupt:
            again = console.typed("evolve", *naming_words(origin), "--resume", folder)
            saved = f" The best so far is saved. Carry on with: {again}"
            console.say("Interrupted." + saved * (folder / RUN_FILE).exists())
            raise Exit(1) from None
        finally:
            if not request.out:
                with suppress(OSError):
                    folder.rmdir()  # only if the run left nothing in it


def _resumed_origin(
    saved: "Origin | None", apps: list[str] | None, inputs: list[str] | None, folder: Path
) -> "Origin":
    """A saved file, or a function in one, is run only if this command names it too."""
    from layoutevo.pipeline.origins import names_files, naming_words, refuse_unnamed_code
    from layoutevo.program import Origin

    if saved and any(map(is_script, saved.apps)):
        raise InputError("A script's run cannot be resumed. Run `layoutevo evolve` on the script again.")
    if saved and names_files(saved) and (not apps or (saved.inputs and not inputs)):
        raise refuse_unnamed_code(
            f"The run in {folder}", ["evolve", *naming_words(saved), "--resume", str(folder)]
        )
    return replace(saved, inputs=()) if saved else Origin(())


def _updated(record: Any, **given: Any) -> Any:
    return replace(
        record, **{k: tuple(v) if isinstance(v, list) else v for k, v in given.items() if v is not None}
    )


def _reservation(text: str) -> tuple[str, tuple[int, int]]:
    if not (parts := re.fullmatch(r"(.+):(-?[0-9]):([0-9]{1,2})", text.strip())):
        raise InputError(f"Cannot read --reserve {brief(text)}. Write ARRAY:AXIS:BITS, as in A:1:3.")
    return parts[1], (int(parts[2]), int(parts[3]))


def _print_json(result: "Record", folder: Path) -> None:
    from layoutevo.report.summary import summary_of

    summary = summary_of(result, folder)
    for note in summary["notes"]:
        console.say(f"Note: {note}")
    console.show_json(summary)


def _print(result: "Record", folder: Path, origin: "Origin") -> None:
    from layoutevo.backends.registry import backend_named
    from layoutevo.pipeline.origins import naming_words
    from layoutevo.report.terminal import result_view, steps_text

    following = console.typed("report", folder, "--out", "report.html")
    if (
        result.verdict == "switch"
        and (result.recommended.plan or result.rewrites)
        and not result.offered_edit
    ):
        language, file = backend_named(result.backend).export
        following = console.typed("export", folder, "--to", language, "--out", file)
    elif result.verdict == "simulated":
        following = (
            console.typed("validate", folder, *naming_words(origin, ["--app"])) + "  (on that machine)"
        )
    console.show(
        result_view(result), *steps_text(result, str(folder)), f"Saved in {folder}. Next: {following}"
    )
