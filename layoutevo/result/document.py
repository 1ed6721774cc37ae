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
from layoutevo.result.migration import from_version_1, from_version_2, rows_of
from layoutevo.result.record import Record

FORMAT, FORMAT_VERSION = "layoutevo-result", 3
_MOST_ARRAYS = 1024  # sixteen kernels with as many as each may take
_CANDIDATE_LISTS = ("candidates", "ranking", "front")


def encode_candidate(candidate: Candidate) -> dict[str, Any]:
    """Its plan is written as text, under `layouts`."""
    row = encode(replace(candidate, plan={}))
    del row["plan"]
    for key in ("parts", "obstacle", "rewrites"):
        if not row[key]:
            del row[key]
    return {"label": candidate.label, "layouts": candidate.layouts} | row


def decode_candidate(row: dict[str, Any], buffers: Mapping[str, Buffer]) -> Candidate:
    texts = decode(dict[str, str], row.get("layouts"))
    if unknown := texts.keys() - buffers.keys():
        raise InputError(f"it names the array {brief(min(unknown))}, but does not describe it")
    candidate = decode(Candidate, {key: row[key] for key in row if key != "layouts"} | {"plan": {}})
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
    """A layout's text means something only with its array's shape, so the arrays are read first."""
    arrays = decode(dict[str, Buffer], document.get("arrays"))
    if len(arrays) > _MOST_ARRAYS:
        raise InputError(f"it has {len(arrays):,} arrays, and the limit is {_MOST_ARRAYS:,}")
    ties = decode(tuple[tuple[str, ...], ...], document.get("ties", []))
    if unknown := {name for tie in ties for name in tie} - arrays.keys():
        raise InputError(f"it names the array {brief(min(unknown))}, but does not describe it")

    def read(row: Any) -> Candidate:
        candidate = decode_candidate(row, arrays)
        return replace(candidate, plan=with_ties(candidate.plan, ties, arrays)) if ties else candidate

    rows = {key: tuple(map(read, rows_of(document, key))) for key in _CANDIDATE_LISTS}
    return decode(Record, document | rows | {"arrays": arrays})
