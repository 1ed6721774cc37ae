"""Matplotlib figures that need no pyplot and no display."""

import base64
import io
import warnings

from matplotlib.figure import Figure


class NotebookFigure(Figure):
    """Shows in a notebook without pyplot, and leaves nothing in pyplot's list of figures."""

    def _repr_png_(self) -> bytes:
        buffer = io.BytesIO()
        self.savefig(buffer, format="png", dpi=100)
        return buffer.getvalue()


def literal(text: str) -> str:
    """Text that matplotlib will not read as mathematics."""
    return text.replace("$", r"\$")


def embedded(figure: Figure) -> str:
    """A figure as the source of an `img`."""
    buffer = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # names in scripts that the font lacks
        figure.savefig(buffer, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Type", "Format")))
    return f"data:image/svg+xml;base64,{base64.b64encode(buffer.getvalue()).decode()}"
