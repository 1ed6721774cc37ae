"""`layoutevo evolve`."""

import re
import time
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option

from layoutevo.cli import console, options
from layoutevo.errors import InputError, brief

if TYPE_CHECKING:
    from layoutevo.result.model import Result


def evolve(
    apps: Annotated[
        list[str] | None,
        Argument(metavar="APP...", help="A built-in or FILE.py:KERNEL. Several share their arrays."),
    ] = None,
    shape: options.Shape = None,
    dtype: options.Dtype = None,
    inputs: options.Inputs = None,
    weight: Annotated[list[float] | None, Option(help="How often each call is made, in their order.")] = None,
    machine: options.Machine = None,
    device: options.Device = None,
    model: options.Model = None,
    family: Annotated[
        str | None, Option(help="full (default), or paper: one pure chromosome for all arrays.")
    ] = None,
    seed: Annotated[int | None, Option(help="The search's seed; 0 by default.")] = None,
    budget: Annotated[
        float | None, Option(help="Seconds for the whole command; 60 unless --generations is given.")
    ] = None,
    generations: Annotated[
        int | None, Option(help="Search this many generations, which makes the search repeatable.")
    ] = None,
    arrays: Annotated[list[str] | None, Option(help="Tune only these arrays: A,B.")] = None,
    reserve: Annotated[
        list[str] | None, Option(help="ARRAY:AXIS:BITS keeps an axis's lowest bits lowest, for SIMD.")
    ] = None,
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
    json: options.Json = False,
) -> None:
    """Find the fastest layout of each array, and prove it.

    Example: layoutevo evolve crout --shape 1024x1024

    Example: layoutevo evolve kernels.py:blur --budget 120
    """
    start = time.monotonic()
    from layoutevo.api.evolve import tune
    from layoutevo.fitness.workers import connect
    from layoutevo.layout import parse_shape
    from layoutevo.program import Origin
    from layoutevo.result.folder import fresh_folder, read_run
    from layoutevo.result.loading import RUN_FILE
    from layoutevo.result.parts import Settings
    from layoutevo.run.machines import device_for
    from layoutevo.run.sources import load_program

    origin, settings = Origin(()), Settings()
    if resume:
        run = read_run(resume)
        if out and out.resolve() != resume.resolve():
            raise InputError("A resumed run stays in its folder. Leave out --out.")
        origin, settings, out = run.origin or origin, run.settings, resume
        machine, device, measure = (
            machine or run.machine_given,
            device or run.machine.device,
            measure or run.measured,
        )
    origin = _updated(
        origin,
        apps=apps,
        inputs=inputs,
        weights=weight,
        shape=None if shape is None else parse_shape(shape),
        dtype=dtype,
    )
    if not origin.apps:
        raise InputError("Name an application or FILE.py:KERNEL. `layoutevo apps` lists the built-ins.")
    names = [name.strip() for group in arrays or () for name in group.split(",")]
    settings = _updated(
        settings,
        model=model,
        family=family,
        seed=seed,
        budget=budget,
        generations=generations,
        max_overhead=max_overhead,
    )
    settings = _updated(
        settings, arrays=names or None, reserve=dict(map(_reservation, reserve or ())) or None
    )
    machine = machine or "host"
    with ExitStack() as stack:
        progress = stack.enter_context(console.working())
        application = load_program(origin, device_for(device, machine))
        client = stack.enter_context(connect(scheduler)) if scheduler else None
        folder = out or fresh_folder(Path("runs"), application.name)
        try:
            result = tune(
                application,
                settings,
                machine,
                start,
                progress,
                out=folder,
                resume=bool(resume),
                measure=measure,
                trace=trace,
                executor=client,
                workers=workers,
            )
        except KeyboardInterrupt:
            saved = f" The best so far is saved. Carry on with: {console.typed('evolve', '--resume', folder)}"
            console.say("Interrupted." + saved * (folder / RUN_FILE).exists())
            raise Exit(1) from None
        finally:
            if not out:
                with suppress(OSError):
                    folder.rmdir()  # only if the run left nothing in it
    _print(result, folder, json)


def _updated(record: Any, **given: Any) -> Any:
    return replace(
        record, **{k: tuple(v) if isinstance(v, list) else v for k, v in given.items() if v is not None}
    )


def _reservation(text: str) -> tuple[str, tuple[int, int]]:
    if not (parts := re.fullmatch(r"(.+):(-?[0-9]):([0-9]{1,2})", text.strip())):
        raise InputError(f"Cannot read --reserve {brief(text)}. Write ARRAY:AXIS:BITS, as in A:1:3.")
    return parts[1], (int(parts[2]), int(parts[3]))


def _print(result: "Result", folder: Path, json: bool) -> None:
    from layoutevo.records import encode
    from layoutevo.report.terminal import result_view

    if json:
        for note in result.notes:
            console.say(f"Note: {note}")
        switch = result.proof if result.verdict == "switch" else None
        console.show_json(
            {
                "layouts": {name: str(layout) for name, layout in result.layouts.items()},
                "fitness": result.fitness,
                "fitness_error": result.candidates[result.chosen].fitness_error,
                "evaluations": result.evaluations,
                "verdict": result.verdict,
                "speedup": result.speedup,
                "interval": switch and [switch.speedup.low, switch.speedup.high],
                "break_even": switch and switch.break_even,
                "kernels": {k.name: encode(k.speedup) for k in switch.kernels} if switch else {},
                "check": result.proof and result.proof.check,
                "notes": result.notes,
                "folder": str(folder),
            }
        )
        return
    language, file = ("cuda", "layouts.cuh") if result.machine.gpu else ("python", "layouts.py")
    following = {
        "switch": console.typed("export", folder, "--to", language, "--out", file),
        "keep": console.typed("report", folder, "--out", "report.html"),
        "simulated": console.typed("validate", folder) + "  (on that machine)",
    }
    console.show(result_view(result), f"Saved in {folder}. Next: {following[result.verdict]}")
