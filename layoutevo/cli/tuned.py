"""`layoutevo tuned`."""

from typing import Annotated

from typer import Option

from layoutevo.cli import console, options


def tuned(
    clear: Annotated[bool, Option("--clear", help="Forget every answer.")] = False, json: options.Json = False
) -> None:
    """List what `layoutevo.tuned` remembers, or clear it.

    Example: layoutevo tuned
    """
    from rich.text import Text

    from layoutevo.autotune import store
    from layoutevo.records import encode
    from layoutevo.report.terminal import plain_table

    if clear:
        return console.show(f"Answers removed from {store.folder()}: {store.forget()}.")
    answers = store.answers()
    if json:
        return console.show_json(encode(answers))
    table = plain_table("kernel", "arguments", "machine", "layouts", "with packing")
    for one in answers:
        layouts = "\n".join(
            [*(f"{at}: {text}" for at, (text, _) in one.layouts.items()), *(r.words for r in one.rewrites)]
        )
        gain = f"{one.speedup:.2f}×" + ", so the original runs" * (not one.pays) if layouts else ""
        table.add_row(*map(Text, (one.kernel, one.arguments, one.machine, layouts or "as given", gain)))
    console.show(*[table] * bool(answers), f"Answers in {store.folder()}: {len(answers)}.")
