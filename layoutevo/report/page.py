"""The HTML report: one page, with its pictures inside it."""

import base64
import io
import keyword
import warnings
from collections.abc import Callable
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from matplotlib.figure import Figure

from layoutevo.errors import InputError
from layoutevo.report import plots, wording
from layoutevo.result.model import Result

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


def html_report(result: Result) -> str:
    """A page that needs no network, and says what was found and why it helps."""

    def picture(plot: Callable[[Result], Figure]) -> str | None:
        try:
            return embedded(plot(result))
        except InputError:
            return None  # the result has nothing of that kind

    line = 128 if result.machine.gpu else result.machine.caches[0].line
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
        rows=wording.rows(result),
        details=wording.details(result),
        layouts=layouts,
        pictures={plot.__name__: picture(plot) for plot in drawn},
        code=_code(result),
    )


def _code(result: Result) -> str:
    """Python that applies the layouts. Names that are not identifiers are replaced."""
    plan, call = result.plan(result.candidates[result.chosen]), result.calls[0]
    if not plan:
        return ""

    def variable(name: str, fallback: str) -> str:
        return name if name.isidentifier() and not keyword.iskeyword(name) else fallback

    names = [variable(name, f"argument{n}") for n, name in enumerate(call.parameters)]
    lines = ["import layoutevo as le", ""]
    lines += [
        f"{name} = le.{plan[call.arrays[parameter]]!r}.pack({name})"
        for name, parameter in zip(names, call.parameters)
        if call.arrays.get(parameter) in plan
    ]
    kernel, arguments = variable(call.name, "kernel"), ", ".join(names)
    if result.machine.gpu:
        return "\n".join([*lines, f"{kernel}(grid, block, ({arguments}, ...))  # an le.CudaKernel"])
    return "\n".join([*lines, f"{kernel}({arguments})  # np.asarray gives a packed array's values back"])
