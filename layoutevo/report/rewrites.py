"""The sentences on the changes of a kernel's code."""

from collections.abc import Iterator
from dataclasses import replace

from layoutevo.candidate import Candidate
from layoutevo.program.rewrite import RewriteKind, kinds_of
from layoutevo.report.causes import Cause, line_in_words
from layoutevo.result.record import Record

REWRITE_NAMES = {
    RewriteKind.LOOPS: "loop order",
    RewriteKind.CAST: "order of casting",
    RewriteKind.PLACEMENT: "placement",
    RewriteKind.SIGNATURE: "signature",
}
_CAVEATS = {RewriteKind.PLACEMENT: " That gain depends on the system, and on what a page fault costs there."}


def rewrite_causes(record: Record, row: Candidate) -> Iterator[Cause]:
    """One for each kind. The first also says what each part of the plan gains alone."""
    for n, kind in enumerate(kinds_of(row.rewrites)):
        own = [one for one in row.rewrites if one.kind == kind]
        sentences = [f"{line_in_words(one.line)}: {one.words}." for one in own]
        sentences += [_gains_alone(record, row)] * (n == 0)
        yield Cause(
            REWRITE_NAMES[kind], own[0].line, " ".join(filter(None, sentences)) + _CAVEATS.get(kind, "")
        )


def _gains_alone(record: Record, row: Candidate) -> str:
    parts = {"layout": replace(row, rewrites=())} if row.plan else {}
    for kind in kinds_of(row.rewrites):
        own = tuple(one for one in row.rewrites if one.kind == kind)
        parts[REWRITE_NAMES[kind]] = replace(row, plan={}, rewrites=own)
    gains = {one.key: one.speedup.value for one in record.candidates if one.speedup}
    alone = [f"the {name} gives {gains[one.key]:.2f}×" for name, one in parts.items() if one.key in gains]
    if len(parts) < 2 or not (alone and row.speedup):
        return ""
    return f"Alone, {' and '.join(alone)}. Together they give {row.speedup.value:.2f}×."
