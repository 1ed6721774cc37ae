"""The HTML report: one page, with its pictures inside it."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import Environment, FileSystemLoader, StrictUndefined
from matplotlib.figure import Figure

from layoutevo.backends.registry import backend_named
from layoutevo.errors import InputError
from layoutevo.figures import embedded
from layoutevo.layout import Layout
from layoutevo.layout.picture import shown_axes
from layoutevo.program.buffer import Buffer, members_of
from layoutevo.report import listing, plots, wording
from layoutevo.report.causes import NOTHING
from layoutevo.report.limits import main_causes
from layoutevo.report.reasons import reasons
from layoutevo.report.steps import next_steps
from layoutevo.report.verdict import verdict_sentence
from layoutevo.result.profile import Profile
from layoutevo.result.record import Record
from layoutevo.simulate.estimate import line_bytes

_MOST_PICTURED = 12  # kinds of change; each takes two pictures, and the table names them all
TEMPLATES = Environment(
    loader=FileSystemLoader(Path(__file__).parent), autoescape=True, undefined=StrictUndefined
)
TEMPLATES.globals["verdict_sentence"] = verdict_sentence


def summary_html(result: Record) -> str:
    """The verdict, its causes, what to do and the table, as Jupyter shows a result."""
    return TEMPLATES.get_template("summary.j2").render(
        result=result, wording=wording, steps=next_steps(result)
    )


def profile_html(profile: Profile) -> str:
    marked = [cause.line for cause in main_causes(profile) if cause.kind != NOTHING]
    return TEMPLATES.get_template("profile.j2").render(profile=profile, listing=listing, marked=marked)


def html_report(result: Record) -> str:
    """A page that needs no network, and says what was found, why, and what to do."""

    def picture(plot: Callable[[Record], Figure]) -> str | None:
        try:
            return embedded(plot(result))
        except InputError:
            return None  # the result has nothing of that kind

    before, is_changed = result.profile(result.before), bool(result.recommended.plan)
    drawn = [plots.timings, plots.costs, plots.generations, plots.fitness_against_time, plots.front]
    drawn += [] if before and before.lines else [plots.misses, plots.coalescing]
    return TEMPLATES.get_template("page.j2").render(
        result=result,
        title=wording.title(result),
        wording=wording,
        listing=listing,
        steps=next_steps(result),
        before=before,
        after=result.profile(result.after) if is_changed and result.after != result.before else None,
        marked=[cause.line for cause in reasons(result) if cause.kind != NOTHING],
        layouts=[*_layout_pictures(result)],
        pictures={plot.__name__: picture(plot) for plot in drawn},
        language=backend_named(result.backend).export[0],
    )


def _layout_pictures(result: Record) -> Iterator[tuple[str, list[tuple[str, Layout, str]]]]:
    """The names of the arrays that change, with their pictures before and after. Like changes share them."""
    groups: dict[Hashable, list[str]] = defaultdict(list)
    for name, layout in result.recommended.plan.items():
        if layout.key != (buffer := result.arrays[name]).layout.key or not buffer.dense:
            merged = layout.groups and not buffer.fields
            groups[layout if merged else (layout, buffer.order, buffer.itemsize, buffer.fields)].append(name)
    for names in [*groups.values()][:_MOST_PICTURED]:
        buffer, layout = result.arrays[names[0]], result.recommended.plan[names[0]]
        members = np.dtype([*map(tuple, members_of(names[0], layout, result.arrays))])
        sides = [
            ("as given", buffer.layout, _record_of(buffer)),
            ("new", layout, members if layout.groups else _record_of(buffer)),
        ]
        line, axes = line_bytes(result.machine), shown_axes(layout.geometry)
        figures = [
            (when, one, plots.layout(one, buffer.itemsize, line, fields, axes)) for when, one, fields in sides
        ]
        yield ", ".join(names), [(when, one, embedded(figure)) for when, one, figure in figures]


def _record_of(buffer: Buffer) -> np.dtype | None:
    places = {one.name: (np.dtype((one.dtype, one.shape)), one.offset) for one in buffer.fields}
    formats, offsets = [kind for kind, _ in places.values()], [offset for _, offset in places.values()]
    whole: Any = {"names": [*places], "formats": formats, "offsets": offsets, "itemsize": buffer.itemsize}
    return np.dtype(whole) if places else None
