"""The picture of a layout as an image."""

from html import escape
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from matplotlib.ticker import MaxNLocator, MultipleLocator

from layoutevo.figures import NotebookFigure, embedded, literal
from layoutevo.layout.picture import Corner, Moves, Strip, picture_of
from layoutevo.layout.scheme import Geometry

_COLUMNS = 32
# In inches. A panel's margin holds its title and the labels of its axis.
_WIDTH, _PLOT_WIDTH, _MARGIN, _HEADING, _LINE_HEIGHT, _MOVE_HEIGHT = 6.4, 5.6, 0.8, 0.3, 0.42, 0.2
_LETTERS_ACROSS, _LETTERS_UP = 108, 6  # of a small label: along a whole cache line, and turned within one
_HEADING_LETTERS = 85


def draw(
    geometry: Geometry,
    title: str,
    itemsize: int = 4,
    line: int = 64,
    fields: np.dtype | None = None,
    axes: tuple[int, ...] = (),
) -> Figure:
    # With only one cache line across, a tile that is one line wide would look like row order.
    across = 2 * _COLUMNS if line // itemsize >= _COLUMNS else _COLUMNS
    strip, moves, corner = picture_of(geometry, itemsize, line, across, fields, axes)
    panels: list[tuple[Any, Any, float]] = []
    if strip:
        panels.append((_draw_strip, strip, _LINE_HEIGHT * len(strip.lines)))
    if moves:
        panels.append((_draw_moves, moves, _MOVE_HEIGHT * len(moves.targets)))
    if corner:
        rows, columns = _mosaic(corner.lines)[0].shape
        panels.append((_draw_corner, corner, _PLOT_WIDTH * min(rows / columns, 0.6) + _HEADING))
    heights = [height for _, _, height in panels]
    heading = _HEADING * (1 + len(title) // _HEADING_LETTERS / 2)
    figure = NotebookFigure((_WIDTH, heading + sum(heights) + _MARGIN * len(panels)), layout="constrained")
    grid = figure.subplots(len(panels), squeeze=False, height_ratios=heights)
    for (draw_panel, data, _), panel in zip(panels, grid.flat):
        draw_panel(panel, data)
    figure.suptitle(literal(title), fontsize=10, wrap=True)
    return figure


def notebook_html(geometry: Geometry, code: str, words: str) -> str:
    image = embedded(draw(geometry, words))
    return f'<div><code>{escape(code)}</code><br><img src="{image}" alt="{escape(words)}"></div>'


def _mosaic(planes: np.ndarray) -> tuple[np.ndarray, list[tuple[int, int]]]:
    """The planes side by side, with -1 between them, and the row and the column at which each starts."""
    count, rows, columns = planes.shape
    across = min(count, max(_COLUMNS // columns, 1))
    starts = [(n // across * (rows + 2), n % across * (columns + 1)) for n in range(count)]
    whole = np.full((starts[-1][0] + rows, across * (columns + 1) - 1), -1)
    for (top, left), plane in zip(starts, planes):
        whole[top : top + rows, left : left + columns] = plane
    return whole, starts


def _draw_corner(axes: Any, corner: Corner) -> None:
    """Cache lines as outlined patches, and the memory order as a path."""
    lines, starts = _mosaic(corner.lines)
    axes.imshow(np.where(lines[..., None] < 0, 1.0, colormaps["Pastel1"](lines % 7)))
    framed = np.pad(lines, 1, constant_values=-1)
    edges = [[(j - 0.5, i - 1.5), (j - 0.5, i - 0.5)] for i, j in np.argwhere(np.diff(framed, axis=1))]
    edges += [[(j - 1.5, i - 0.5), (j - 0.5, i - 0.5)] for i, j in np.argwhere(np.diff(framed, axis=0))]
    # Cells of a diagonal line touch only at their corners. Outlines would hide them, and the path joins them.
    first = corner.lines[0]
    is_outlined = len(edges) < 1.7 * corner.lines.size or len(np.unique(first)) > first.size / 2
    if is_outlined:
        axes.add_collection(
            LineCollection(edges, colors="black", linewidths=1.1 if len(starts) == 1 else 0.6)
        )
    for number, (top, left) in enumerate(starts):
        _draw_paths(axes, corner.lines[number], corner.places[number], (left, top), is_outlined)
        if len(corner.axes) > 2:
            axes.text(left - 0.5, top - 0.7, f"index {number} on axis {corner.axes[0]}", fontsize=7)
    down = f"index on axis {corner.axes[-2]}" if len(corner.axes) > 1 else ""
    title = (
        f"{'Outlined' if is_outlined else 'Joined'}: cache lines {corner.contents}, numbered in memory order"
    )
    _label_grid(axes, f"index on axis {corner.axes[-1]}\n{corner.distances}", down, title)
    axes.xaxis.label.set_fontsize(9)
    if len(corner.axes) > 2:
        axes.set(xticks=[], yticks=[], xlim=(-0.6, lines.shape[1] - 0.4), ylim=(len(lines) - 0.4, -1.8))
        axes.spines[:].set_visible(False)


def _draw_paths(
    axes: Any, lines: np.ndarray, places: np.ndarray, start: tuple[int, int], is_thin: bool
) -> None:
    for number in np.unique(lines):
        path = np.argwhere(lines == number)[np.argsort(places[lines == number]), ::-1] + start
        if len(path) > 1:
            axes.plot(*path.T, color="#555555", linewidth=0.6 if is_thin else 1.3)
        backing = {"fc": "white", "ec": "none", "pad": 0.4} if len(path) > 1 else None
        size = 6.5 if number < 100 else 5
        axes.text(*path[0], str(number), ha="center", va="center", fontsize=size, bbox=backing)


def _draw_moves(axes: Any, moves: Moves) -> None:
    """Without a twist, each column would have one number and one colour."""
    axes.imshow(colormaps["Pastel2"](moves.targets % 8), aspect="auto")
    for (row, column), target in np.ndenumerate(moves.targets):
        axes.text(column, row, str(target), ha="center", va="center", fontsize=7)
    across = f"{'run' if moves.run > 1 else 'index'} on axis {moves.twist.axis}"
    _label_grid(axes, across, f"index on axis {moves.twist.by}", moves.caption)


def _label_grid(axes: Any, across: str, down: str, title: str) -> None:
    axes.set(xlabel=across, ylabel=down)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(integer=True, steps=[1, 2, 4, 8], min_n_ticks=1))
    axes.set_title(literal(title), fontsize=9)


def _draw_strip(axes: Any, strip: Strip) -> None:
    """A line that follows the one above it in memory touches it. Unused bytes are white."""
    bottom, middles = 0.0, []
    for before, line in zip([None, *strip.lines], strip.lines):
        follows = not before or (before.group, before.number + 1) == (line.group, line.number)
        top = bottom + 0.25 * (not follows)
        bottom = top + 1
        middles.append(top + 0.5)
        for piece in line.pieces:
            size, colour = piece.end - piece.start, colormaps["Set3"](piece.member % 12)
            axes.add_patch(Rectangle((piece.start, top), size, 1, fc=colour, ec="#555555", linewidth=0.4))
            room = _LETTERS_ACROSS * size // strip.width
            is_narrow = room < max(min(len(piece.name), _LETTERS_UP), len(piece.elements))
            text = (
                _cut(piece.name, _LETTERS_UP) if is_narrow else f"{_cut(piece.name, room)}\n{piece.elements}"
            )
            style = {"fontsize": 5, "rotation": 90} if is_narrow else {"fontsize": 6.5}
            axes.text(piece.start + size / 2, top + 0.5, literal(text), ha="center", va="center", **style)
        axes.add_patch(
            Rectangle((0, top), strip.width, 1, fill=False, linewidth=1.3, clip_on=False, zorder=2)
        )
    several = len({line.group for line in strip.lines}) > 1
    names = [f"group {line.group}, " * several + f"line {line.number}" for line in strip.lines]
    axes.set_yticks(middles, names, fontsize=7)
    axes.set(xlim=(0, strip.width), ylim=(bottom, 0), xlabel="byte in the cache line")
    axes.xaxis.set_major_locator(MultipleLocator(max(strip.width // 8, 1)))
    axes.spines[:].set_visible(False)
    axes.set_title(strip.caption, fontsize=9)


def _cut(name: str, letters: int) -> str:
    return name if len(name) <= letters else f"{name[: letters - 1]}…"
