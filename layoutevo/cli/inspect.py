"""`layoutevo apps`, `catalogue` and `machine`: the commands that list what there is."""

from typing import Annotated

from typer import Argument, Option

from layoutevo.cli import console, options
from layoutevo.errors import InputError


def apps(json: options.Json = False) -> None:
    """List the built-in applications.

    Example: layoutevo apps
    """
    from layoutevo.applications import NAMES, builtin
    from layoutevo.layout import format_shape
    from layoutevo.report.terminal import plain_table

    found = {name: builtin(name) for name in NAMES}
    if json:
        return console.show_json(
            [
                {"name": n, "shape": a.shape, "gpu_shape": a.gpu_shape, "summary": a.summary}
                for n, a in found.items()
            ]
        )
    table = plain_table("name", "shape", "on a GPU", "kernel")
    for name, app in found.items():
        table.add_row(name, format_shape(app.shape), format_shape(app.gpu_shape), app.summary)
    console.show(table)


def catalogue(json: options.Json = False) -> None:
    """List the results that ship with layoutevo. Any command takes their names as RESULT.

    Example: layoutevo catalogue
    """
    from layoutevo.report.terminal import plain_table
    from layoutevo.result import loading

    found = {name: loading.read_record(path) for name, path in loading.catalogue().items()}
    if json:
        return console.show_json(
            [
                {"name": n, "verdict": r.verdict, "speedup": r.speedup, "command": r.command}
                for n, r in found.items()
            ]
        )
    table = plain_table("name", "verdict", "speed-up", "made by")
    for name, result in found.items():
        table.add_row(
            name, result.verdict, f"{result.speedup:.2f}×" if result.speedup else "", result.command
        )
    console.show(table)


def machine(
    name: Annotated[
        str | None, Argument(metavar="[MACHINE]", help="host (default), a preset or FILE.yaml.")
    ] = None,
    given: Annotated[str | None, Option("--machine", hidden=True)] = None,
    device: options.Device = None,
    calibrate: Annotated[
        bool, Option("--calibrate", help="Measure this machine's costs, and store them for later runs.")
    ] = False,
    yaml: Annotated[bool, Option("--yaml", help="Print it as a machine file.")] = False,
    json: options.Json = False,
) -> None:
    """Show a machine's caches and costs.

    Example: layoutevo machine --calibrate
    """
    from layoutevo.machine.yaml_file import format_machine
    from layoutevo.pipeline.machines import calibrate_host, device_for, is_host, machine_for
    from layoutevo.records import encode
    from layoutevo.report.terminal import plain_table

    name = name or given or "host"
    if calibrate and not is_host(name):
        raise InputError(f"Only this machine can be calibrated. Leave out {name}.")
    where = device_for(device, name) or "cpu"
    spec = calibrate_host(where) if calibrate else machine_for(name, where)
    if json:
        return console.show_json(encode(spec))
    if yaml:
        return print(format_machine(spec), end="")
    table = plain_table("level", "size", "sets", "ways", "line", "latency (cycles)")
    for cache in spec.caches:
        table.add_row(
            cache.name,
            f"{cache.size / 1024:,.0f} KiB",
            *map(str, (cache.sets, cache.ways, cache.line)),
            f"{cache.latency:g}",
        )
    table.add_row("memory", "", "", "", "", f"{spec.memory_latency:g}")
    more = f"Pages of {spec.page >> 10} KiB, {spec.tlb_entries} TLB entries."
    if spec.gpu:
        more = "Costs in ps: " + ", ".join(
            f"{key} {value:g}" for key, value in vars(spec.gpu).items() if isinstance(value, float)
        )
    state = (
        " (calibrated)" if spec.calibrated else " (typical costs: --calibrate measures them)" * is_host(name)
    )
    console.show(spec.name + state, table, more)
