"""Rendering a result in one of the export languages."""

from layoutevo.errors import InputError, brief
from layoutevo.export.headers import header_file
from layoutevo.export.python import python_module
from layoutevo.result.record import Record

LANGUAGES = ("python", "c", "cpp", "cuda")


def source_code(result: Record, language: str) -> str:
    """The text of a file that gives each tuned array's storage size, index function, pack and unpack."""
    if language.lower() not in LANGUAGES:
        raise InputError(f"Cannot export to {brief(language)}. Use one of: {', '.join(LANGUAGES)}.")
    if not result.layouts:
        raise InputError("This result tuned no array, so there is nothing to export. Its notes say why.")
    return python_module(result) if language.lower() == "python" else header_file(result, language.lower())
