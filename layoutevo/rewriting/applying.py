"""Every kind of rewrite: what they offer for a call, and kernels with some of them applied."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from layoutevo.handover.edit import NoEdit
from layoutevo.handover.functions import Sources
from layoutevo.program.callables import Looped
from layoutevo.program.obstacle import Obstacle, ObstacleKind
from layoutevo.program.rewrite import RewriteKind, Rewrites, kinds_of
from layoutevo.rewriting.casts import Casts
from layoutevo.rewriting.interface import Prepare, Rewriter, Survey
from layoutevo.rewriting.loading import edited_kernels
from layoutevo.rewriting.loops.rewriter import LoopRewriter
from layoutevo.rewriting.placement.rewriter import PlacementRewriter
from layoutevo.rewriting.signatures.rewriter import SignatureRewriter

REWRITERS: dict[RewriteKind, Rewriter] = {
    RewriteKind.LOOPS: LoopRewriter(),
    RewriteKind.CAST: Casts(),
    RewriteKind.PLACEMENT: PlacementRewriter(),
    RewriteKind.SIGNATURE: SignatureRewriter(),
}


@dataclass(frozen=True)
class Rewritten:
    """`files` has the new content of those that change. With an `obstacle`, they lack some rewrite."""

    kernels: Sequence[Any]
    files: Mapping[Path, bytes] = field(default_factory=dict)
    obstacle: NoEdit | None = None
    has_new_loops: bool = False

    def sources(self) -> Sources:
        """For further edits of the rewritten kernels."""
        if self.obstacle:
            raise self.obstacle
        return Sources(self.files)


def survey(
    kernel: Any,
    values: Mapping[str, Any],
    typed: Any,
    kinds: Collection[RewriteKind],
    prepare: Prepare | None = None,
) -> Survey:
    found = []
    for kind in (kind for kind in REWRITERS if kind in kinds):
        try:
            found.append(REWRITERS[kind].survey(kernel, values, typed))
            found += [REWRITERS[kind].watch(kernel, typed, prepare)] if prepare else []
        except NoEdit as error:
            found.append(Survey(obstacles=(Obstacle(error.reason, error.line, kind=ObstacleKind.SOURCE),)))
    return Survey(sum((one.alleles for one in found), ()), sum((one.obstacles for one in found), ()))


def rewritten(kernels: Sequence[Any], rewrites: Rewrites) -> Rewritten:
    """Each kind works on what the kinds before it wrote. Nothing is compiled yet. Raises `NoEdit`."""
    done = Rewritten([one for one in kernels if not isinstance(one, Looped)])
    for kind in RewriteKind:
        if some := tuple(one for one in rewrites if one.kind == kind):
            done = _with(done, REWRITERS[kind], some)
    new = iter(done.kernels)
    kernels = [one if isinstance(one, Looped) else next(new) for one in kernels]
    return replace(done, kernels=kernels, has_new_loops=RewriteKind.LOOPS in kinds_of(rewrites))


def _with(done: Rewritten, rewriter: Rewriter, rewrites: Rewrites) -> Rewritten:
    try:
        sources = Sources(done.files)
        rewriter.edit(done.kernels, rewrites, sources)
        files = sources.edited()
        return Rewritten(edited_kernels(done.kernels, sources, files), files, done.obstacle)
    except NoEdit as error:
        kernels = [rewriter.build(kernel, rewrites) for kernel in done.kernels]
        if not all(kernels):
            raise
        return Rewritten(kernels, done.files, done.obstacle or error)
