"""Plots of layouts and results. Each returns a matplotlib figure that reads without colour."""

from collections.abc import Sequence
from itertools import cycle
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from layoutevo.errors import InputError
from layoutevo.figures import NotebookFigure, literal
from layoutevo.layout import Layout
from layoutevo.layout.drawing import draw
from layoutevo.report import wording
from layoutevo.report.devices import words_for
from layoutevo.result.record import Record

__all__ = [
    "coalescing",
    "correlation",
    "costs",
    "fitness_against_time",
    "front",
    "generations",
    "layout",
    "misses",
    "timings",
]
_DARK, _LIGHT = "#1f4e79", "#c9d7e4"
_MOST_BARS, _MOST_PANELS = 64, 6  # a run has no more arrays or levels, but a file may claim any number


def _axes(width: float = 6.4, height: float = 3.6, **labels: str) -> tuple[Figure, Any]:
    figure = NotebookFigure((width, height), layout="constrained")
    axes = figure.subplots()
    axes.set(**{key: literal(text) for key, text in labels.items()})
    axes.spines[["top", "right"]].set_visible(False)
    return figure, axes


def _require(holds: object, what: str) -> None:
    if not holds:
        raise InputError(f"This result has no {what} to plot.")


def layout(
    layout: Layout,
    itemsize: int = 4,
    line: int = 64,
    fields: np.dtype | None = None,
    axes: tuple[int, ...] = (),
) -> Figure:
    """The first elements of an array with their cache lines, what a twist moves, and the bytes of groups.

    `fields` is the dtype of a record, or one with a field for each merged array. Without it, each name in
    the layout's groups takes `itemsize` bytes. Of more than three axes, `axes` picks those to show.
    """
    return draw(layout.geometry, layout.describe(), itemsize, line, fields, axes)


def timings(result: Record) -> Figure:
    """Each candidate's speed-up over the arrays as given, with its 95% interval."""
    shown = [one for one in wording.rows(result) if one.candidate.seconds]
    rows = [one.candidate for one in shown]
    _require(rows, "timings")
    figure, axes = _axes(
        height=1 + 0.32 * len(rows), xlabel="speed-up over the arrays as given (×), with 95% interval"
    )
    for n, row in enumerate(rows):
        value, low, high = (s.value, s.low, s.high) if (s := row.speedup) else (1, 1, 1)
        axes.barh(n, value, 0.65, color=_LIGHT, edgecolor=_DARK, hatch="///" * wording.is_chosen(result, row))
        axes.errorbar(
            value, n, xerr=[[max(value - low, 0)], [max(high - value, 0)]], color="black", capsize=3
        )
        axes.annotate(
            f"{value:.2f}×", (max(high, 1), n), (5, 0), textcoords="offset points", va="center", fontsize=9
        )
    axes.axvline(1, color="black", linestyle=":", linewidth=1)
    labels = [literal(one.label) + " (chosen)" * wording.is_chosen(result, one.candidate) for one in shown]
    axes.set_yticks(range(len(rows)), labels)
    axes.margins(x=0.12)
    axes.invert_yaxis()
    return figure


def costs(result: Record) -> Figure:
    """What the simulated time goes into, before and after. A GPU's units work side by side."""
    before, after = (
        dict([*side.costs.items()][:_MOST_BARS]) if side else {} for side in (result.before, result.after)
    )
    _require(any(before.values()) and after, "simulated costs")
    words = words_for(result.machine)
    whole = words.whole_time(before.values())
    figure, axes = _axes(height=1.3 + 0.45 * len(before), xlabel=f"simulated {words.share}")
    sides = [(before, -0.2, _LIGHT, "as given"), (after, 0.2, _DARK, "new layout")]
    is_simulated = result.recommended.plan and not result.recommended.has_new_loops
    for side, shift, colour, name in sides if is_simulated else [(before, 0.0, _LIGHT, "as given")]:
        widths = [100 * side.get(part, 0) / whole for part in before]
        bars = axes.barh(
            np.arange(len(before)) + shift, widths, 0.36, color=colour, edgecolor=_DARK, label=name
        )
        axes.bar_label(bars, fmt="%.0f", padding=3, fontsize=8)
    axes.set_yticks(range(len(before)), [*map(literal, before)])
    axes.margins(x=0.08)
    axes.invert_yaxis()
    figure.legend(loc="outside upper center", ncols=2, frameon=False)
    return figure


def misses(result: Record) -> Figure:
    """Simulated misses for each array and level, before and after, split into capacity and conflict."""
    before, after = (side.misses if side else () for side in (result.before, result.after))
    _require(before and after, "miss counts")
    levels = [*dict.fromkeys(row.level for row in before)][:_MOST_PANELS]
    names = [*dict.fromkeys(row.array for row in (*before, *after))][:_MOST_BARS]
    figure = NotebookFigure((8, 1.4 + 0.55 * len(names)), layout="constrained")
    panels = figure.subplots(1, len(levels), sharey=True, squeeze=False)[0]
    for axes, level in zip(panels, levels):
        for side, shift in ((before, 0), (after, 1)):
            rows = [*{row.array: row for row in side if row.level == level and row.array in names}.values()]
            places, capacity = (
                [2.6 * names.index(row.array) + shift for row in rows],
                [row.capacity for row in rows],
            )
            axes.barh(places, capacity, color=_LIGHT, edgecolor=_DARK, label="capacity and first touch")
            axes.barh(places, [row.conflict for row in rows], left=capacity, color=_DARK, label="conflict")
        axes.set_xlabel(literal(f"{level} {words_for(result.machine).misses} per call"))
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.xaxis.set_major_locator(MaxNLocator(3))
        most = max(row.capacity + row.conflict for row in (*before, *after) if row.level == level)
        axes.set_xlim(0, max(1.08 * most, 3))
        axes.spines[["top", "right"]].set_visible(False)
    ticks = [
        (2.6 * n + shift, f"{literal(name)} {when}")
        for n, name in enumerate(names)
        for shift, when in enumerate(("before", "after"))
    ]
    panels[0].set_yticks(*zip(*ticks))
    panels[0].invert_yaxis()
    figure.legend(
        *(part[:2] for part in panels[0].get_legend_handles_labels()),
        loc="outside upper center",
        ncols=2,
        frameon=False,
    )
    return figure


def coalescing(result: Record) -> Figure:
    """On a GPU, the 32-byte sectors that one warp request touches, for each array, before and after."""
    before, after = (side.coalescing[:_MOST_BARS] if side else () for side in (result.before, result.after))
    _require(before and after, "warp requests")
    figure, axes = _axes(height=1.3 + 0.55 * len(before), xlabel="32-byte sectors for each warp request")
    for rows, shift, colour, label in ((before, -0.2, _LIGHT, "before"), (after, 0.2, _DARK, "after")):
        widths = [row.sectors_per_request for row in rows]
        axes.barh(np.arange(len(rows)) + shift, widths, 0.36, color=colour, edgecolor=_DARK, label=label)
    axes.set_yticks(range(len(before)), [literal(row.array) for row in before])
    axes.invert_yaxis()
    figure.legend(loc="outside upper center", ncols=2, frameon=False)
    return figure


def generations(result: Record) -> Figure:
    """The population's fitness by generation. Lines break where the fidelity changes."""
    _require(result.log, "generations")
    figure, axes = _axes(xlabel="generation", ylabel=words_for(result.machine).fitness)
    for n, fidelity in enumerate([*dict.fromkeys(entry.fidelity for entry in result.log)][:_MOST_PANELS]):
        stage = [entry for entry in result.log if entry.fidelity == fidelity]
        x = [entry.generation for entry in stage]
        axes.plot(x, [e.best for e in stage], ".-", color=_DARK, markersize=3, label=None if n else "best")
        axes.plot(x, [e.mean for e in stage], "--", color="#777777", label=None if n else "mean")
        if n:
            label = "promoted to longer windows" if n == 1 else None
            axes.axvline(x[0] - 0.5, color="black", linestyle=":", linewidth=1, label=label)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    return figure


def correlation(
    fitness: Sequence[float],
    seconds: Sequence[float],
    title: str = "",
    gpu: bool = False,
    kinds: Sequence[str] = (),
) -> Figure:
    """Simulated fitness against measured time, with their rank correlation. `kinds` names each point's."""
    rho = pd.DataFrame({"fitness": fitness, "speed": np.negative(seconds)}).corr("spearman").iloc[0, 1]
    heading = f"{title}{': ' * bool(title)}rank correlation with speed {rho:.2f} over {len(fitness)} layouts"
    figure, axes = _axes(
        xlabel=words_for("gpu" if gpu else "cpu").fitness, ylabel="measured time (ms)", title=heading
    )
    points = np.array([fitness, np.multiply(seconds, 1e3)])
    if kinds:
        for kind, marker in zip(dict.fromkeys(kinds), cycle("osD^vP*X")):
            axes.scatter(*points[:, np.equal(kinds, kind)], label=kind, marker=marker, alpha=0.8)
        axes.legend(fontsize=8)
    else:
        axes.scatter(*points, facecolor=_LIGHT, edgecolor=_DARK)
    axes.title.set_fontsize(10)
    axes.set_ylim(0, max(seconds) * 1.08e3)
    return figure


def fitness_against_time(result: Record) -> Figure:
    """`correlation` for the candidates that a run timed."""
    rows = [
        (row.fitness, float(np.median(row.seconds)))
        for row in result.candidates
        if row.seconds and row.fitness
    ]
    _require(len(rows) > 2, "timings")
    return correlation([row[0] for row in rows], [row[1] for row in rows], gpu=bool(result.machine.gpu))


def front(result: Record) -> Figure:
    """The Pareto front of a run with several calls: the first call's cost against each other's."""
    rows = [row for row in result.front if len(row.costs) == len(result.calls) > 1]
    _require(rows, "Pareto front")
    unit = words_for(result.machine).cost
    others = result.calls[1].name if len(result.calls) == 2 else "other calls"
    figure, axes = _axes(xlabel=f"{result.calls[0].name} ({unit})", ylabel=f"{others} ({unit})")
    costs = np.array(sorted(row.costs for row in rows))
    best = max(rows, key=lambda row: row.fitness or 0).costs
    for n, call in enumerate(result.calls[1:_MOST_BARS], 1):
        axes.plot(
            costs[:, 0],
            costs[:, n],
            "os^vD"[(n - 1) % 5],
            markerfacecolor="none",
            label=literal(call.name) if len(best) > 2 else "on the front",
        )
    axes.plot([best[0]] * (len(best) - 1), best[1:], "k*", markersize=11, label="best weighted cost")
    figure.legend(loc="outside upper center", ncols=4, frameon=False)
    return figure
