"""A record as the JSON object of a result file, and back. Reading one never runs code."""

import json
from collections.abc import Callable, Mapping
from dataclasses import fields, replace
from typing import Any

from layoutevo.candidate import Candidate
from layoutevo.errors import InputError, brief
from layoutevo.files import PathLike, write_atomically
from layoutevo.program import Buffer, parse_plan
from layoutevo.program.model import with_ties
from layoutevo.records import decode, encode
from layoutevo.result.migration import from_version_1, from_version_2
from layoutevo.result.record import Record

FORMAT, FORMAT_VERSION = "layoutevo-result", 3
_CANDIDATE_LISTS = ("candidates", "ranking", "front")


def encode_candidate(candidate: Candidate) -> dict[str, Any]:
    """Its plan is written as text, under `layouts`."""
    row = encode(replace(candidate, plan={}))
    del row["plan"]
    for key in ("parts", "block", "obstacle"):
        if not row[key]:
            del row[key]
    return {"label": candidate.label, "layouts": candidate.layouts} | row


def decode_candidate(row: Any, buffers: Mapping[str, Buffer]) -> Candidate:
    rest = decode(dict[str, Any], row)
    texts = decode(dict[str, str], rest.get("layouts"))
    if unknown := texts.keys() - buffers.keys():
        raise InputError(f"it names the array {brief(min(unknown))}, but does not describe it")
    candidate = decode(Candidate, {key: rest[key] for key in rest if key != "layouts"} | {"plan": {}})
    return replace(candidate, plan=parse_plan(texts, buffers))


def write_record(record: Record, path: PathLike) -> None:
    document: dict[str, Any] = {"format": FORMAT, "version": FORMAT_VERSION}
    for key in (field.name for field in fields(Record)):
        value = getattr(record, key)
        document[key] = [*map(encode_candidate, value)] if key in _CANDIDATE_LISTS else encode(value)
    lines = (f" {json.dumps(key)}: {json.dumps(value)}" for key, value in document.items())
    write_atomically(path, "{\n" + ",\n".join(lines) + "\n}\n")


def parse_record(text: str, saved_patch: Callable[[], str | None] = lambda: None) -> Record:
    """`saved_patch` reads the patch beside the file, which a script's result of version 2 needs."""
    try:
        document = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"it is damaged or not JSON ({error}). Restore it or run evolve again.") from None
    if not isinstance(document, dict) or document.pop("format", None) != FORMAT:
        raise InputError("it is not a layoutevo result. Pass a run folder or its result.json.")
    version = document.pop("version", None)
    if type(version) is int and version > FORMAT_VERSION:
        raise InputError(
            f"it has format version {version}, newer than this release's {FORMAT_VERSION}. Upgrade layoutevo."
        )
    try:
        if version not in (1, 2, FORMAT_VERSION):
            raise InputError(f"its version is {brief(version)}")
        if version == 1:
            document = from_version_1(document)
        if version < FORMAT_VERSION:
            document = from_version_2(document, saved_patch() if document.get("script") else None)
        return _decode_record(document)
    except InputError as error:
        raise InputError(
            f"it is damaged ({str(error).rstrip('.')}). Restore it or run evolve again."
        ) from None


def _decode_record(document: dict[str, Any]) -> Record:
    """A layout's text means something only with its array's shape, so the candidates are read last."""
    rows = {key: decode(list[Any], document.get(key, [])) for key in _CANDIDATE_LISTS}
    blanks = {key: [{"label": "", "plan": {}}] * len(rows[key]) for key in rows}
    record = decode(Record, document | blanks)

    def read(row: Any) -> Candidate:
        candidate = decode_candidate(row, record.arrays)
        return replace(candidate, plan=with_ties(candidate.plan, record.ties, record.arrays))

    lists: dict[str, Any] = {key: tuple(map(read, rows[key])) for key in rows}
    return replace(record, **lists)
