"""The commands, put together."""

from typing import Annotated

import typer

from layoutevo.cli import evolve, explain, files, inspect, layouts, tuned
from layoutevo.cli.console import command
from layoutevo.version import VERSION

app = typer.Typer(
    add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None
)


def _version(asked: bool) -> None:
    if asked:
        print(f"layoutevo {VERSION}")
        raise typer.Exit


@app.callback()
def main(
    version: Annotated[
        bool, typer.Option("--version", callback=_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Find the memory layout that makes an array kernel fastest, and prove it on the hardware.

    Example: layoutevo evolve crout
    """


for function in (
    evolve.evolve,
    explain.explain,
    layouts.validate,
    files.export,
    files.report,
    files.show,
    layouts.score,
    inspect.apps,
    inspect.catalogue,
    inspect.machine,
    tuned.tuned,
):
    app.command()(command(function))
