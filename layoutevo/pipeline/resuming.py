"""Whether a run may carry on in the folder of an earlier one."""

from pathlib import Path

from layoutevo.errors import InputError
from layoutevo.files import PathLike
from layoutevo.layout import format_shape
from layoutevo.result.folder import Header
from layoutevo.result.loading import RESULT_FILE, read_record
from layoutevo.result.record import Record


def finished_record(folder: PathLike, old: Header, new: Header) -> Record | None:
    """The result, if the run has ended already. Refuses a run whose problem has changed."""
    saved = read_record(folder) if (Path(folder) / RESULT_FILE).exists() else None
    finished = saved if saved and saved.finished else None
    changes = _changed_problem(old, new)
    # Another release digests a kernel, and may detect a machine, otherwise. Its scores are not reused either.
    is_same_release = (old.format, old.version) == (new.format, new.version)
    changes += _changed_kernels(old, new) if is_same_release else []
    changes += _changed_machine(old, new) if is_same_release or finished else []
    if changes:
        raise InputError(f"Cannot resume {folder}: {'; '.join(changes)}. Undo that, or start a new run.")
    return finished


def _changed_kernels(old: Header, new: Header) -> list[str]:
    names = [name for name in old.kernels | new.kernels if old.kernels.get(name) != new.kernels.get(name)]
    return [f"the kernel changed ({', '.join(names)})"] if names else []


def _changed_machine(old: Header, new: Header) -> list[str]:
    fields = [key for key, value in vars(old.machine).items() if value != getattr(new.machine, key)]
    then_and_now = f"{old.machine.name} then, {new.machine.name} now"
    return [f"the machine changed ({then_and_now}; it differs in {', '.join(fields)})"] if fields else []


def _changed_problem(old: Header, new: Header) -> list[str]:
    def arrays(header: Header) -> dict[str, str]:
        return {name: f"{format_shape(array.shape)} {array.dtype}" for name, array in header.arrays.items()}

    changes = []
    if gone := [name for name in old.kernels if name not in new.kernels]:
        changes.append(f"the run had the call {gone[0]}, which this one lacks")
    for name, before in arrays(old).items():
        if (after := arrays(new).get(name, before)) != before:
            changes.append(f"the shape or dtype of {name} changed from {before} to {after}")
    for key, value in vars(old.settings).items():
        if key not in ("budget", "thorough") and value != getattr(new.settings, key):
            changes.append(f"{key} changed from {value} to {getattr(new.settings, key)}")
    return changes
