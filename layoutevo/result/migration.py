"""Result files of earlier versions, as this one would have written them.

A document is checked only as far as it is read here. Decoding it finds any other damage. Those versions held
sentences where this one has values, so here alone the kind of something is told from its words.
"""

import os
import re
from typing import Any

import numpy as np

from layoutevo.candidate import EVOLVED, Speedup
from layoutevo.errors import InputError
from layoutevo.measure.comparison import KernelTimes
from layoutevo.measure.statistics import LEAST_GAIN
from layoutevo.program import Buffer
from layoutevo.program.obstacle import ObstacleKind
from layoutevo.program.rewrite import in_blocks_of
from layoutevo.records import decode, encode
from layoutevo.result.remark import Topic

Document = dict[str, Any]
_NOT_ELIGIBLE, _NOT_TIMED, _REJECTED, _OUT_OF_TIME = "not eligible", "not timed", "rejected", "budget ran out"
_KINDS = {
    _OUT_OF_TIME: ObstacleKind.BUDGET,
    _REJECTED: ObstacleKind.WRONG_OUTPUT,
    "more memory": ObstacleKind.MEMORY,
    "shares memory": ObstacleKind.ALIAS,
    "only the full family": ObstacleKind.FAMILY,
    "cannot be laid out": ObstacleKind.TYPE,
    "differ from run to run": ObstacleKind.UNSTEADY,
    "raise --runs": ObstacleKind.RUNS,
    _NOT_TIMED: ObstacleKind.COMPILER,
    "was not written": ObstacleKind.SOURCE,
    "stays as it is": ObstacleKind.USE,
    "strided layouts only": ObstacleKind.USE,
    "Only timing can judge": ObstacleKind.USE,
}
_EXPORT = re.compile(r"^\+.*\bimport (layouts|tuned_layouts\w*)\b", re.MULTILINE)
_CANDIDATE_LISTS = ("candidates", "ranking", "front")


def from_version_1(document: Document) -> Document:
    """To version 2."""
    on_gpu = decode(Document, document.get("machine")).get("gpu")
    return document | {
        "backend": "cuda_c" if on_gpu else "numba_cpu",
        "candidates": [*map(_with_eligibility, rows_of(document, "candidates"))],
        "ranking": [*map(_scored, rows_of(document, "ranking"))],
        "front": [*map(_scored, rows_of(document, "front"))],
        "proof": document.get("proof")
        and _with_sizes(decode(Document, document["proof"]), document.get("arrays")),
    }


def from_version_2(document: Document, saved_patch: str | None = None) -> Document:
    """To version 3. `saved_patch` is the file beside a script's result, which held only a part of it."""
    new = {key: document[key] for key in document if key not in ("untried", "notes", "plain", "shared_edit")}
    new |= {key: [*map(candidate_of_version_2, rows_of(document, key))] for key in _CANDIDATE_LISTS}
    for key, old in (("omissions", "untried"), ("remarks", "notes")):
        new[key] = [*map(_remark, decode(list[str], document.get(old, [])))]
    if document.get("proof"):
        proof = decode(Document, document["proof"])
        new["proved"], new["proof"] = proof.pop("challenger", None), proof | _pairs(proof.get("kernels"))
    script, chosen = decode(Document, document.get("script") or {}), document.get("chosen")
    is_advised = document.get("verdict") == "switch" and not script
    new["patches"] = [_strided_patch(trial, is_advised) for trial in rows_of(document, "plain")][::-1]
    if edit := decode(Document, document.get("shared_edit") or {}):
        new["patches"].insert(0, _shared_patch(edit, chosen, is_advised))
    if script:
        new["script"] = {
            key: script[key] for key in script if key in ("path", "args", "runs", "profile", "calls")
        }
        if script.get("speedup"):
            new["patches"].append(_script_patch(script, chosen or new.get("proved", 0), saved_patch))
        if not saved_patch and (module := _EXPORT.search(decode(str, script.get("edits", "")))):
            lacks = f"The patch lacks the module {module[1]}.py that it imports. Its run folder has it."
            new["remarks"].append(_remark(lacks))
    return new


def candidate_of_version_2(row: Document) -> Document:
    """Its remark began with its status, and its block was no rewrite."""
    remark, block = decode(str, row.get("remark", "")), decode(tuple[int, ...], row.get("block", []))
    others = {"obstacle": _obstacle(remark), "rewrites": [encode(in_blocks_of(block))] * bool(block)}
    return {key: row[key] for key in row if key not in ("remark", "block")} | others


def rows_of(document: Document, key: str) -> list[Document]:
    if not isinstance(rows := document.get(key, []), list) or not all(isinstance(row, dict) for row in rows):
        raise InputError(f"`{key}` is not a list of objects")
    return rows


def _with_eligibility(row: Document) -> Document:
    """That was a remark."""
    remark = decode(str, row.get("remark", ""))
    unusable = remark.startswith((_REJECTED, _NOT_TIMED)) and not remark.endswith(_OUT_OF_TIME)
    eligible = remark != _NOT_ELIGIBLE and not unusable
    return row | {"eligible": eligible, "remark": "" if remark == _NOT_ELIGIBLE else remark}


def _scored(row: Document) -> Document:
    """Scores had a record of their own, with no label."""
    return {"fitness_error" if key == "error" else key: row[key] for key in row} | {"label": EVOLVED}


def _with_sizes(proof: Document, arrays: Any) -> Document:
    """There was one size."""
    largest = sorted(decode(dict[str, Buffer], arrays).values(), key=lambda buffer: -buffer.nbytes)[:1]
    return proof | {"sizes": [{"shape": [*one.shape], "speedup": proof.get("speedup")} for one in largest]}


def _kind(sentence: str) -> ObstacleKind | None:
    return next((kind for words, kind in _KINDS.items() if words in sentence), None)


def _obstacle(remark: str) -> Document | None:
    reason = remark.removeprefix(f"{_NOT_TIMED}: ").removeprefix(f"{_REJECTED}: ")
    return {"reason": reason, "kind": _kind(remark) or ObstacleKind.SOURCE} if remark else None


def _remark(sentence: str) -> Document:
    if sentence.startswith(start := "Only timing can judge the layouts of "):
        name, _, reason = sentence.removeprefix(start).removesuffix(".").partition(": ")
        return {"topic": Topic.UNTRACED, "subjects": [name], "obstacle": {"reason": reason}}
    kind = _kind(sentence)
    return {"topic": Topic.TEXT, "subjects": [sentence], "obstacle": kind and {"reason": "", "kind": kind}}


def _pairs(kernels: Any) -> Document:
    """The program's timings, of which only each call's own were kept."""
    calls = decode(list[KernelTimes], kernels)
    if len({len(times) for call in calls for times in (call.given, call.winner)}) != 1:
        return {}
    weights = np.array([call.weight for call in calls])
    return {
        "given": (weights @ [call.given for call in calls]).tolist(),
        "changed": (weights @ [call.winner for call in calls]).tolist(),
    }


def _outcome(trial: Document, is_advised: bool) -> Document:
    """Those versions kept no timings of a trial, and advised it by its figure alone."""
    speedup = decode(Speedup, trial["speedup"]) if trial.get("speedup") else None
    return {
        "proof": speedup and {"speedup": trial["speedup"], "check": ""},
        "obstacle": _obstacle(decode(str, trial.get("remark", ""))),
        "is_offered": bool(is_advised and speedup and speedup.value > LEAST_GAIN),
    }


def _strided_patch(trial: Document, is_advised: bool) -> Document:
    return {"row": trial.get("row"), "only_strides": True} | _outcome(trial, is_advised)


def _shared_patch(edit: Document, row: Any, is_advised: bool) -> Document:
    """Each changed line becomes a hunk."""
    lines, text, last = rows_of(edit, "lines"), "", None
    files = [decode(str, line.get("file")) for line in lines]
    for line, file in zip(lines, files):
        text += f"--- a/{os.path.basename(file)}\n+++ b/{os.path.basename(file)}\n" * (file != last)
        text += f"@@ -{line.get('number')} +{line.get('number')} @@\n-{line.get('old')}\n+{line.get('new')}\n"
        last = file
    return {"row": row, "text": text, "folder": os.path.dirname(last or "")} | _outcome(edit, is_advised)


def _script_patch(script: Document, row: Any, saved_patch: str | None) -> Document:
    """Only a patch that gained had its edits kept."""
    edits, check = script.get("edits", ""), script.get("check", "")
    timings = {"given": script.get("original", []), "changed": script.get("patched", [])}
    return {
        "row": row,
        "text": (edits and saved_patch) or edits,
        "folder": os.path.dirname(decode(str, script.get("path"))),
        "proof": {"speedup": script["speedup"], "check": check, **timings},
        "of_script": True,
        "is_offered": bool(edits),
    }
