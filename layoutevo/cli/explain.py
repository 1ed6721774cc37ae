"""`layoutevo explain`."""

from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from layoutevo.cli import console, options
from layoutevo.cli.script import protect_files, script_named, words_of
from layoutevo.errors import InputError
from layoutevo.script.starts import is_script

if TYPE_CHECKING:
    from layoutevo.capturing.calls import Captured


def explain(
    apps: Annotated[
        list[str] | None,
        Argument(
            metavar="APP... [-- ARGS...]",
            help="Built-ins or FILE.py:KERNEL; or a script, notebook or console script, with its arguments.",
        ),
    ] = None,
    module: options.Module = None,
    layout: Annotated[
        str | None, Option(help="Count for this layout, or for several as in 'A: F; B: C+16'.")
    ] = None,
    axes: options.Axes = None,
    shape: options.Shapes = None,
    dtype: options.Dtype = None,
    inputs: options.Inputs = None,
    shared_mem: options.SharedMem = None,
    machine: options.Machine = None,
    device: options.Device = None,
    trace: options.Trace = None,
    stop_after_calls: options.StopAfterCalls = None,
    in_place: options.InPlace = False,
    json: options.Json = False,
) -> None:
    """Show what limits each hot line of a kernel, and what it does to the caches, with no search.

    Example: layoutevo explain crout

    Example: layoutevo explain kernels.py:blur --layout F
    """
    if not (apps := words_of(module, apps)):
        raise InputError("Name a script, a built-in or FILE.py:KERNEL. `layoutevo apps` lists the built-ins.")
    protect_files(apps, in_place)  # before any import starts a thread
    from layoutevo.pipeline.binding import from_captured
    from layoutevo.pipeline.explaining import profile_of
    from layoutevo.pipeline.machines import device_for
    from layoutevo.pipeline.sources import load_program, parse_shapes
    from layoutevo.program import Origin
    from layoutevo.records import encode
    from layoutevo.report.limits import main_causes
    from layoutevo.report.listing import sentences
    from layoutevo.report.terminal import profile_view

    where = device_for(device, machine or "host")
    if is_script(apps[0]) and (shape or dtype or inputs or shared_mem or trace):
        raise InputError("A script makes its own arrays. Leave out --shape, --dtype, --inputs and the like.")
    if stop_after_calls and not is_script(apps[0]):
        raise InputError("--stop-after-calls applies only to a script. Leave it out.")
    origin = Origin(tuple(apps), tuple(inputs or ()), dtype=dtype, shared_mem=shared_mem).at(
        parse_shapes(shape)
    )
    with console.working() as progress:
        captured = _captured(apps, stop_after_calls) if is_script(apps[0]) else None
        program = from_captured(captured) if captured else load_program(origin, where)
        stated = options.axes_of(axes)
        profile = profile_of(program, layout, machine or "host", trace, progress, stated, captured)
    if not json:
        return console.show(profile_view(profile))
    causes = [cause._asdict() for cause in main_causes(profile)]
    return console.show_json(
        {
            "causes": causes,
            "sentences": sentences(profile),
            "advice": encode(profile.explanation.advice),
            "diagnosis": encode(profile.explanation.diagnosis),
            "lines": encode(profile.lines),
            "source": profile.source,
        }
    )


def _captured(words: list[str], calls: int | None) -> "Captured":
    from layoutevo.script.first_run import captured_run

    return captured_run(*script_named(words), calls, None)
