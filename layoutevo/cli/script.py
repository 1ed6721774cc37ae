"""`layoutevo evolve` on a whole program, and the sandbox of any command that runs the user's code."""

import errno
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from layoutevo.cli import console, stage
from layoutevo.errors import InputError
from layoutevo.script.starts import MODULE_OPTION, Script, is_script, script_from

if TYPE_CHECKING:
    from layoutevo.pipeline.tuning import Request
    from layoutevo.result.record import Record
    from layoutevo.script.sandbox import Sandbox
    from layoutevo.script.stages import Limits

_RUNS = Path("runs")
_QUOTED_PATH = re.compile(r"""["']((?:~|\.\.)?/\w[^"'{\n\0]*)""")  # one that leads out of the script's folder


def words_of(module: str | None, apps: list[str] | None) -> list[str] | None:
    return apps if module is None else [MODULE_OPTION, module, *(apps or ())]


def protect_files(words: list[str], in_place: bool, out: Path | None = None) -> None:
    """Set up the sandbox, if the `words` name a script or FILE.py:KERNEL. No thread may have been started.

    A kernel's file is only imported, and once. So a system without a sandbox does not stop that.
    """
    from layoutevo.script import sandbox

    if sandbox.current:
        sandbox.current.close()
        sandbox.current = None
    has_script, is_own_process = bool(words and is_script(words[0])), stage.board is not None
    files = [word.rpartition(":")[0] for word in words if ":" in word]
    if not has_script and (in_place or not files or not is_own_process):
        return
    sandbox.current = sandbox.Sandbox()
    if in_place:
        return
    if not is_own_process:
        raise InputError("A script's sandbox needs a process of its own. Run the layoutevo command.")
    if has_script:
        script = script_named(words)[0]
        files = [str(script.path), str(script.folder / script.path.name)]
    named = [*(word.rpartition("=")[2] for word in words[1:]), *_paths_in(files[0])]
    places = [*(_real(file).parent for file in files), _real("."), *map(_real, named)]
    try:
        sandbox.current.isolate(places, _real(out or _RUNS))
    except OSError as error:
        if error.filename == sandbox.current.scratch or error.errno == errno.EDQUOT:
            raise
        why = f"this system allows no overlay mount in a namespace ({error.strerror})"
        if has_script:
            raise InputError(
                f"{script.name} was not run. Your files cannot be kept safe from it, because {why}. "
                "Use Linux 5.13 or later with user namespaces allowed, which Docker's defaults forbid. "
                "Or work on a copy, and pass --in-place to let every run write the real files."
            ) from None
        console.say(f"Note: {files[0]} is imported with no sandbox, because {why}.")
    if not has_script:
        sandbox.current.enter()


def _real(path: str | Path) -> Path:
    return Path(os.path.realpath(os.path.expanduser(path)))


def _paths_in(file: str) -> list[str]:
    try:
        return _QUOTED_PATH.findall(_real(file).read_text(errors="replace")) if _real(file).is_file() else []
    except OSError:  # whoever runs it will say so
        return []


def script_named(words: list[str]) -> tuple[Script, "Sandbox"]:
    """`words` are the script and its arguments."""
    from layoutevo.script.sandbox import current

    assert current
    return script_from(words, current.scratch), current


def evolve_script(words: list[str], limits: "Limits", request: "Request") -> tuple["Record", Path]:
    """Returns the result and its folder."""
    from layoutevo.result.folder import fresh_folder
    from layoutevo.script.sandbox import write_through
    from layoutevo.script.stages import tune_script

    script, sandbox = script_named(words)
    top = Path(request.out or _RUNS)
    new = [one for one in (top, *top.parents) if not os.path.exists(one)]
    folder = top if request.out else fresh_folder(top, script.module or script.path.stem)
    made = [sandbox.outside(one) for one in (new if request.out else [folder, *new])]
    try:
        with console.working() as progress:
            record = tune_script(script, limits, request, folder, sandbox, progress, console.say)
        if made:  # it was hidden from the script, and the summary looks into it
            write_through(folder)
        return record, folder
    finally:
        for one in made:
            with suppress(OSError):
                one.rmdir()  # only if the run left nothing in it


def print_script(result: "Record", folder: Path) -> None:
    from layoutevo.report.terminal import result_view, steps_text

    saved = f"Saved in {folder}." + " There is no patch." * (not result.offered_edit)
    console.show(result_view(result), *steps_text(result, str(folder)), saved)
