"""The HTML report: one page, with its pictures inside it."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
from jinja2 import Environment, FileSystemLoader, StrictUndefined
from matplotlib.figure import Figure

from layoutevo.backends.registry import backend_named
from layoutevo.errors import InputError
from layoutevo.figures import embedded
from layoutevo.fitness.estimate import line_bytes
from layoutevo.layout import Layout
from layoutevo.program.buffer import members_of
from layoutevo.report import plots, wording
from layoutevo.report.usage import usage_lines
from layoutevo.result.record import Record

TEMPLATES = Environment(
    loader=FileSystemLoader(Path(__file__).parent), autoescape=True, undefined=StrictUndefined
)


def summary_html(result: Record) -> str:
    """The verdict and the table, as Jupyter shows a result."""
    return TEMPLATES.get_template("summary.j2").render(result=result, wording=wording)


def html_report(result: Record) -> str:
    """A page that needs no network, and says what was found and why it helps."""

    def picture(plot: Callable[[Record], Figure]) -> str | None:
        try:
            return embedded(plot(result))
        except InputError:
            return None  # the result has nothing of that kind

    drawn = (
        plots.timings,
        plots.misses,
        plots.coalescing,
        plots.generations,
        plots.fitness_against_time,
        plots.front,
    )
    return TEMPLATES.get_template("page.j2").render(
        result=result,
        title=wording.title(result),
        wording=wording,
        layouts=_layout_pictures(result),
        pictures={plot.__name__: picture(plot) for plot in drawn},
        code="\n".join(usage_lines(result, "RESULT")),
        language=backend_named(result.backend).export[0],
    )


def _layout_pictures(result: Record) -> list[tuple[str, Layout, str]]:
    """The names, layout and image of each tuned buffer. Merged arrays share one."""
    line, pictures = line_bytes(result.machine), {}
    for name, layout in result.layouts.items():
        buffer, members = result.arrays[name], members_of(name, layout, result.arrays)
        label = name if buffer.fields else ", ".join(member.name for member in members)
        if label not in pictures:
            figure = plots.layout(layout, buffer.itemsize, line, np.dtype([*map(tuple, members)]))
            pictures[label] = label, layout, embedded(figure)
    return [*pictures.values()]
