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
from layoutevo.runtime.scheme import Geometry

_COLUMNS = 32
# In inches. A panel's margin holds its title and the labels of its axis.
_WIDTH, _PLOT_WIDTH, _MARGIN, _HEADING, _LINE_HEIGHT, _MOVE_HEIGHT = 6.4, 5.6, 0.8, 0.3, 0.42, 0.2
_LETTERS_ACROSS, _LETTERS_UP = 108, 6  # of a small label: along a whole cache line, and turned within one
_HEADING_LETTERS = 85


def draw(
    geometry: Geometry, title: str, itemsize: int = 4, line: int = 64, fields: np.dtype | None = None
) -> Figure:
    strip, moves, corner = picture_of(geometry, itemsize, line, _COLUMNS, fields)
    panels: list[tuple[Any, Any, float]] = []
    if strip:
        panels.append((_draw_strip, strip, _LINE_HEIGHT * len(strip.lines)))
    if moves:
        panels.append((_draw_moves, moves, _MOVE_HEIGHT * len(moves.targets)))
    if corner:
        rows, columns = corner.lines.shape
        panels.append((_draw_corner, corner, _PLOT_WIDTH * min(rows / columns, 0.6)))
    heights = [height for _, _, height in panels]
    heading = _HEADING * (1 + len(title) // _HEADING_LETTERS / 2)
    figure = NotebookFigure((_WIDTH, heading + sum(heights) + _MARGIN * len(panels)), layout="constrained")
    grid = figure.subplots(len(panels), squeeze=False, height_ratios=heights)
    for (draw_panel, data, _), axes in zip(panels, grid.flat):
        draw_panel(axes, data)
    figure.suptitle(literal(title), fontsize=10, wrap=True)
    return figure


def notebook_html(geometry: Geometry, code: str, words: str) -> str:
    image = embedded(draw(geometry, words))
    return f'<div><code>{escape(code)}</code><br><img src="{image}" alt="{escape(words)}"></div>'


def _draw_corner(axes: Any, corner: Corner) -> None:
    """Cache lines as outlined patches, and the memory order as a path."""
    lines = corner.lines
    axes.imshow(colormaps["Pastel1"](lines % 7))
    edges = [[(j + 0.5, i - 0.5), (j + 0.5, i + 0.5)] for i, j in np.argwhere(np.diff(lines, axis=1))]
    edges += [[(j - 0.5, i + 0.5), (j + 0.5, i + 0.5)] for i, j in np.argwhere(np.diff(lines, axis=0))]
    # Cells of a diagonal line touch only at their corners. Outlines would hide them, and the path joins them.
    is_outlined = len(edges) < 1.5 * lines.size or lines.max() + 1 > lines.size / 2
    if is_outlined:
        axes.add_collection(LineCollection(edges, colors="black", linewidths=1.3))
    for number in range(lines.max() + 1):
        path = np.argwhere(lines == number)[np.argsort(corner.places[lines == number]), ::-1]
        axes.plot(*path.T, color="#555555", linewidth=0.6 if is_outlined else 1.3)
        backing = {"fc": "white", "ec": "none", "pad": 0.4}
        axes.text(*path[0], str(number), ha="center", va="center", fontsize=6.5, bbox=backing)
    down = f"index on axis {corner.axes[0]}" if len(corner.axes) > 1 else ""
    title = (
        f"{'Outlined' if is_outlined else 'Joined'}: cache lines {corner.contents}, numbered in memory order"
    )
    _label_grid(axes, f"index on axis {corner.axes[-1]}", down, title)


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
