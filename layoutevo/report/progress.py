"""Progress on stderr: a bar in a terminal or a notebook, and a line for each stage in a log."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from html import escape

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

Report = Callable[[str, float], None]


@contextmanager
def showing(wanted: bool | Report | None) -> Iterator[Report]:
    """None shows a bar where someone is watching, and nothing elsewhere. True also writes to a log."""
    console = Console(stderr=True)
    watched = console.is_terminal or console.is_jupyter
    if callable(wanted):
        yield wanted
    elif not (watched if wanted is None else wanted):
        yield lambda stage, done: None
    elif console.is_jupyter:
        yield from _in_notebook()
    elif watched:
        columns = BarColumn(20), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
        with Progress(
            *columns, console=console, transient=True, refresh_per_second=2, redirect_stdout=False
        ) as bar:
            task = bar.add_task("Starting", total=1.001)
            yield lambda stage, done: bar.update(task, description=stage, completed=done)
    else:
        last = [""]

        def log(stage: str, done: float) -> None:
            if stage != last[0]:
                last[0] = stage
                print(f"{stage} ({done:.0%})", file=sys.stderr, flush=True)

        yield log


def _in_notebook() -> Iterator[Report]:
    """A plain HTML bar, which needs no widget extension."""
    from IPython.display import HTML, display

    handle, last = display(HTML(""), display_id=True), [""]

    def update(stage: str, done: float) -> None:
        if (bar := f'<progress value="{done:.2f}"></progress> {escape(stage)}') != last[0]:
            last[0] = bar
            handle.update(HTML(bar))

    try:
        yield update
    finally:
        handle.update(HTML(""))
