"""Result files of version 1, as version 2 would have written them."""

from typing import Any

from layoutevo.candidate import EVOLVED, NOT_TIMED, REJECTED
from layoutevo.program import Buffer
from layoutevo.records import decode

Document = dict[str, Any]
_NOT_ELIGIBLE = "not eligible"


def from_version_1(document: Document) -> Document:
    """The document is checked only as far as it is read here. Decoding it finds any other damage."""

    def rows(key: str) -> list[Document]:
        return decode(list[Document], document.get(key, []))

    on_gpu = decode(Document, document.get("machine")).get("gpu")
    return document | {
        "backend": "cuda_c" if on_gpu else "numba_cpu",
        "candidates": [*map(_candidate, rows("candidates"))],
        "ranking": [*map(_scored, rows("ranking"))],
        "front": [*map(_scored, rows("front"))],
        "proof": document.get("proof")
        and _proof(decode(Document, document["proof"]), document.get("arrays")),
    }


def _candidate(row: Document) -> Document:
    """Eligibility was a remark."""
    remark = decode(str, row.get("remark", ""))
    unusable = remark.startswith((REJECTED, NOT_TIMED)) and not remark.endswith("the budget ran out")
    eligible = remark != _NOT_ELIGIBLE and not unusable
    return row | {"eligible": eligible, "remark": "" if remark == _NOT_ELIGIBLE else remark}


def _scored(row: Document) -> Document:
    """Scores had a record of their own, with no label."""
    return {"fitness_error" if key == "error" else key: row[key] for key in row} | {"label": EVOLVED}


def _proof(proof: Document, arrays: Any) -> Document:
    """There was one size."""
    largest = sorted(decode(dict[str, Buffer], arrays).values(), key=lambda buffer: -buffer.nbytes)[:1]
    return proof | {"sizes": [{"shape": [*one.shape], "speedup": proof.get("speedup")} for one in largest]}
