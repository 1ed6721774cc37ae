"""The HTML report: one page, with its pictures inside it."""

import base64
import io
import warnings
from collections.abc import Callable
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from matplotlib.figure import Figure

from layoutevo.backends.registry import backend_named
from layoutevo.errors import InputError
from layoutevo.fitness.estimate import line_bytes
from layoutevo.report import plots, wording
from layoutevo.report.usage import usage_lines
from layoutevo.result.record import Record

TEMPLATES = Environment(
    loader=FileSystemLoader(Path(__file__).parent), autoescape=True, undefined=StrictUndefined
)


def embedded(figure: Figure) -> str:
    """A figure as the source of an `img`."""
    buffer = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # names in scripts that the font lacks
        figure.savefig(buffer, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Type", "Format")))
    return f"data:image/svg+xml;base64,{base64.b64encode(buffer.getvalue()).decode()}"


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

    line = line_bytes(result.machine)
    layouts = [
        (name, layout, embedded(plots.layout(layout, result.arrays[name].itemsize, line)))
        for name, layout in result.layouts.items()
    ]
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
        layouts=layouts,
        pictures={plot.__name__: picture(plot) for plot in drawn},
        code="\n".join(usage_lines(result, "RESULT")),
        language=backend_named(result.backend).export[0],
    )
