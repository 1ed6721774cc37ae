"""`layoutevo evolve SCRIPT.py`."""

from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from layoutevo.cli import console

if TYPE_CHECKING:
    from layoutevo.pipeline.tuning import Request
    from layoutevo.result.record import Record
    from layoutevo.script.stages import Limits


def is_script(word: str) -> bool:
    return word.endswith(".py")


def protect_files(words: list[str], in_place: bool, out: Path | None = None) -> None:
    """Enter the sandbox if the command line names any of the user's code."""


def evolve_script(words: list[str], limits: "Limits", request: "Request") -> tuple["Record", Path]:
    """`words` are the script and its arguments. Returns the result and its folder."""
    from layoutevo.result.folder import fresh_folder
    from layoutevo.script.runs import Script
    from layoutevo.script.stages import tune_script

    script = Script(Path(words[0]).expanduser().resolve(), tuple(words[1:]))
    folder = Path(request.out or fresh_folder(Path("runs"), script.path.stem))
    is_new = not request.out or not folder.exists()
    try:
        with console.working() as progress:
            return tune_script(script, limits, request, folder, progress, console.say), folder
    finally:
        with suppress(OSError):
            if is_new:
                folder.rmdir()  # only if the run left nothing in it


def print_script(result: "Record", folder: Path) -> None:
    from layoutevo.report.terminal import result_view, steps_text

    saved = f"Saved in {folder}." + " There is no patch." * (not result.offered_edit)
    console.show(result_view(result), *steps_text(result, str(folder)), saved)
