"""Two edits of the same files as one, where they change different lines."""

from difflib import SequenceMatcher
from pathlib import Path

from layoutevo.handover.edit import Edit, NoEdit


def merged(first: Edit, second: Edit) -> Edit:
    """What both insert at one place comes in that order, and once if it is the same. Raises `NoEdit`."""
    both = first.files.keys() & second.files.keys()
    together = {path: _merged(path, first.files[path], second.files[path]) for path in both}
    return Edit({**first.files, **second.files, **together})


def _merged(path: Path, *versions: bytes) -> bytes:
    old, changes = path.read_bytes().splitlines(keepends=True), []
    for version in versions:
        new = version.splitlines(keepends=True)
        for kind, start, end, first, last in SequenceMatcher(None, old, new, autojunk=False).get_opcodes():
            changes += [(start, end, b"".join(new[first:last]))] * (kind != "equal")
    done, parts = 0, []
    for start, end, text in sorted(dict.fromkeys(changes), key=lambda change: change[:2]):
        if start < done:
            raise NoEdit("two edits would change the same line", f"{path}:{start + 1}")
        parts += [*old[done:start], text]
        done = end
    return b"".join([*parts, *old[done:]])
