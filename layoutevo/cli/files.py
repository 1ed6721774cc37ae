"""`layoutevo export`, `report` and `show`: turning a result or a layout into something to read."""

import io
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from layoutevo.cli import console, options
from layoutevo.errors import InputError, brief

_IMAGE_FORMATS = ("png", "svg", "pdf")


def export(
    source: options.Source,
    to: Annotated[str, Option(help="patch, python, c, cpp or cuda.")],
    out: Annotated[Path, Option(help="The file to write.")],
    force: options.Force = False,
) -> None:
    """Write a result's patch, or its layouts as code.

    Example: layoutevo export crout/zen3 --to c --out layouts.h
    """
    from layoutevo.export.languages import source_code
    from layoutevo.files import write_atomically
    from layoutevo.report.verdict import verdict_sentence
    from layoutevo.result.loading import read_record

    result = read_record(source)
    write_atomically(out, source_code(result, to).encode(errors="surrogateescape"), overwrite=force)
    console.show(f"Wrote {out}. {verdict_sentence(result)}")


def report(
    source: options.Source,
    out: Annotated[Path, Option(help="The page to write.")] = Path("report.html"),
    force: options.Force = False,
) -> None:
    """Write one HTML page that says what was found, and why it helps.

    Example: layoutevo report crout/h100 --out crout.html
    """
    from layoutevo.files import write_atomically
    from layoutevo.result.loading import read_record

    result = read_record(source)
    from layoutevo.report.page import html_report

    write_atomically(out, html_report(result), overwrite=force)
    console.show(f"Wrote {out}.")


def show(
    text: Annotated[str, Argument(metavar="LAYOUT", help="A layout, or a RESULT.")],
    shape: Annotated[
        str | None, Option(help="The array's shape; by default the smallest that shows the layout.")
    ] = None,
    dtype: Annotated[
        str, Option(help="The element type, which sets how many fill a cache line.")
    ] = "float32",
    out: Annotated[Path | None, Option(help="Draw to a PNG, SVG or PDF file.")] = None,
    force: options.Force = False,
) -> None:
    """Say what a layout is, and draw its memory order.

    Example: layoutevo show 1,1,0,0/C --shape 100x100
    """
    import numpy as np

    from layoutevo.files import write_atomically
    from layoutevo.layout import Layout, parse_shape
    from layoutevo.report.terminal import layout_view, result_view, steps_text
    from layoutevo.result.loading import locate, read_record

    if locate(text):
        if out:
            raise InputError("--out draws one layout. For a result's pictures, use `layoutevo report`.")
        result = read_record(text)
        return console.show(result_view(result), *steps_text(result, text))
    if dtype not in np.sctypeDict or np.dtype(dtype).kind not in "biufc":
        raise InputError(f"Unknown dtype {brief(dtype)}. Use a NumPy name such as float32 or int16.")
    extents = None if shape is None else parse_shape(shape)
    if extents and len(extents) == 1:
        extents *= len(Layout.parse(text).shape)
    layout, itemsize = Layout.parse(text, extents), np.dtype(dtype).itemsize
    if not out:
        return console.show(layout_view(layout, itemsize))
    if (kind := out.suffix[1:].lower()) not in _IMAGE_FORMATS:
        raise InputError(f"Cannot draw to {out}. End its name with one of: {', '.join(_IMAGE_FORMATS)}.")
    from layoutevo.report import plots

    image = io.BytesIO()
    plots.layout(layout, itemsize).savefig(image, format=kind, dpi=130)
    write_atomically(out, image.getvalue(), overwrite=force)
    console.show(f"{layout.describe()}. Wrote {out}.")
