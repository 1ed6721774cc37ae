"""The sentences on the changes of a kernel's code."""

from collections.abc import Iterator
from dataclasses import replace

from layoutevo.candidate import Candidate, plan_key
from layoutevo.program.obstacle import GIVEN_UP, LOST
from layoutevo.program.rewrite import Rewrite, RewriteKind, kinds_of
from layoutevo.report.causes import BLOCK, Cause, line_in_words
from layoutevo.result.record import Record

REWRITE_NAMES = {
    RewriteKind.LOOPS: "loop order",
    RewriteKind.CAST: "order of casting",
    RewriteKind.PLACEMENT: "placement",
    RewriteKind.SIGNATURE: "signature",
    RewriteKind.THREADS: "thread order",
    RewriteKind.RESTRICT: "__restrict__",
    RewriteKind.BLOCK: BLOCK,
}
_CAVEATS = {RewriteKind.PLACEMENT: " That gain depends on the system, and on what a page fault costs there."}


def best_block_alone(record: Record) -> Candidate | None:
    rows = [one for one in record.candidates if one.block and one.keeps_the_code and not one.plan]
    gains = {n: one.speedup.value for n, one in enumerate(rows) if one.speedup and one.eligible}
    return rows[max(gains, key=gains.__getitem__)] if gains else None


def rewrite_causes(record: Record, row: Candidate) -> Iterator[Cause]:
    """One for each kind. The first also says what each part of the plan gains alone."""
    if row.block and row.keeps_the_code:
        yield Cause(BLOCK, "", _of_a_block(record, row))
        return
    for n, kind in enumerate(kinds_of(row.rewrites)):
        own = [one for one in row.rewrites if one.kind == kind]
        sentences = [*map(_in_words, own)]
        sentences += [_gains_alone(record, row)] * (n == 0)
        yield Cause(
            REWRITE_NAMES[kind], own[0].line, " ".join(filter(None, sentences)) + _CAVEATS.get(kind, "")
        )


def _of_a_block(record: Record, row: Candidate) -> str:
    sentence, block = f"{row.rewrites[0].words.capitalize()} suit ", best_block_alone(record)
    if not (row.plan and row.speedup):
        return f"{sentence}the arrays as they lie. No layout adds enough to that."
    layouts = [one.speedup for one in record.candidates if one.key == plan_key(row.plan)]
    parts = [f"the best block alone gives {block.speedup.value if block and block.speedup else 1:.2f}×"]
    parts += [f"the layout alone {one.value:.2f}×" for one in layouts if one]
    return f"{sentence}it best: {', '.join(parts)}, and both {row.speedup.value:.2f}×."


def _in_words(rewrite: Rewrite) -> str:
    if rewrite.kind == RewriteKind.BLOCK:
        return f"It runs best in {rewrite.words}."
    return f"{line_in_words(rewrite.line)}: {rewrite.words}."


def _gains_alone(record: Record, row: Candidate) -> str:
    """Alone, another block may do better than the one that suits the whole plan."""
    parts = {"layout": replace(row, rewrites=())} if row.plan else {}
    for kind in kinds_of(row.rewrites):
        own = tuple(one for one in row.rewrites if one.kind == kind)
        parts[REWRITE_NAMES[kind]] = replace(row, plan={}, rewrites=own)
    if row.block and (best := best_block_alone(record)):
        parts[BLOCK] = best
    gains = {one.key: f"{one.speedup.value:.2f}" for one in record.candidates if one.speedup}
    gains |= {one.key: f"under {1 / LOST:.2f}" for one in record.candidates if one.obstacle == GIVEN_UP}
    alone = [f"the {name} gives {gains[one.key]}×" for name, one in parts.items() if one.key in gains]
    if len(parts) < 2 or not (alone and row.speedup):
        return ""
    return f"Alone, {' and '.join(alone)}. Together they give {row.speedup.value:.2f}×."
