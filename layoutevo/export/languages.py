"""Rendering a result in one of the export languages."""

from layoutevo.errors import InputError, brief
from layoutevo.export.headers import header_file
from layoutevo.export.python import python_module
from layoutevo.result.record import Record

LANGUAGES = ("patch", "python", "c", "cpp", "cuda")


def source_code(result: Record, language: str) -> str:
    """The text of a file that gives each tuned array's storage size, index function, pack and unpack.

    For `patch`, it is the result's patch.
    """
    if language.lower() not in LANGUAGES:
        raise InputError(f"Cannot export to {brief(language)}. Use one of: {', '.join(LANGUAGES)}.")
    if language.lower() == "patch":
        if not result.offered_edit:
            raise InputError("This result has no patch: none was proved to gain. `layoutevo show` says why.")
        return result.offered_edit.text
    if not result.layouts:
        raise InputError("This result tuned no array, so there is nothing to export. Its notes say why.")
    return python_module(result) if language.lower() == "python" else header_file(result, language.lower())
