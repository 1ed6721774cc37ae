"""A version of a script as its user gets it. A notebook's text turns back into cells."""

from dataclasses import replace
from pathlib import Path

from layoutevo.files import write_atomically
from layoutevo.handover.diff import unified_diff
from layoutevo.handover.edit import NoEdit
from layoutevo.program.obstacle import Obstacle, ObstacleKind
from layoutevo.result.patch import Patch, patch_text
from layoutevo.result.record import Record
from layoutevo.script.notebooks import SUFFIX
from layoutevo.script.proving import Trial
from layoutevo.script.starts import Script


def copy_name(script: Script) -> str:
    """Of a notebook's patched copy. It is not the notebook's own, since the run folder may hold that."""
    return f"{script.path.stem}.patched{SUFFIX}"


def patch_of(script: Script, trial: Trial) -> Patch:
    """Raises `NoEdit`."""
    files, patch = {**trial.version.files}, Patch(trial.record.chosen, "", str(script.folder), of_script=True)
    if script.notebook and (python := files.pop(script.file, None)):
        others = patch_text(unified_diff(files, script.folder))
        cells = "".join(f"{line}\n" for line in script.notebook.changed_cells(python))
        patch = replace(patch, shown=cells + others, notebook="" if others else copy_name(script))
        files[script.notebook.path] = script.notebook.patched(python)
    return replace(patch, text=patch_text(unified_diff(files, script.folder)))


def deliverable(
    script: Script, trials: list[Trial], unwritten: list[Patch]
) -> tuple[list[Trial], list[Patch]]:
    """The trials whose edits fit into the notebook's cells. The others join the `unwritten`."""
    fitting, unwritten = [], [*unwritten]
    for trial in trials:
        try:
            patch_of(script, trial)
            fitting.append(trial)
        except NoEdit as error:
            obstacle = Obstacle(error.reason, error.line, kind=ObstacleKind.SOURCE)
            unwritten.append(Patch(trial.record.chosen, obstacle=obstacle, of_script=True))
    return fitting, unwritten


def save_copy(script: Script, trials: list[Trial], record: Record, folder: Path) -> None:
    for trial in trials if script.notebook and record.offered_edit else ():
        python, offered = trial.version.files.get(script.file), record.offered_edit
        if python and script.notebook and offered and patch_of(script, trial).text == offered.text:
            write_atomically(folder / copy_name(script), script.notebook.patched(python))
