"""`layoutevo explain`."""

from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from layoutevo.cli import console, options
from layoutevo.cli.script import protect_files, script_named, words_of
from layoutevo.errors import InputError
from layoutevo.script.starts import is_script

if TYPE_CHECKING:
    from layoutevo.capturing.calls import Captured
    from layoutevo.program import Program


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
        captured, programs = _captured(apps, stop_after_calls) if is_script(apps[0]) else (None, [])
        profiles, refusals, stated = [], [], options.axes_of(axes)
        # A layout may name an array that only one of them has.
        for program in programs or [load_program(origin, where)]:
            try:
                profiles.append(
                    profile_of(program, layout, machine or "host", trace, progress, stated, captured)
                )
            except InputError as error:
                refusals.append(error)
        if not profiles:
            raise refusals[0]
        for refusal in refusals:
            console.say(f"Note: a part of the script is left out. {refusal}")
    if not json:
        return console.show(*map(profile_view, profiles))
    return console.show_json(
        {
            "causes": [cause._asdict() for one in profiles for cause in main_causes(one)],
            "sentences": [sentence for one in profiles for sentence in sentences(one)],
            "advice": encode([advice for one in profiles for advice in one.explanation.advice]),
            "diagnosis": encode(profiles[0].explanation.diagnosis),
            "lines": encode([line for one in profiles for line in one.lines]),
            "source": {line: text for one in profiles for line, text in one.source.items()},
        }
    )


def _captured(words: list[str], calls: int | None) -> "tuple[Captured, list[Program]]":
    """The programs are of its kernels, and of its NumPy lines."""
    from layoutevo.script.first_run import captured_run
    from layoutevo.script.stages import programs_of

    script, sandbox = script_named(words)
    captured = captured_run(script, sandbox, calls, None)
    return captured, [*filter(None, programs_of(captured, script))]
