"""A change of a kernel's code or launch that a plan holds beside its layouts. It never changes an answer."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from enum import StrEnum


class RewriteKind(StrEnum):
    """In the order in which they are applied."""

    LOOPS = "loops"
    CAST = "cast"
    PLACEMENT = "placement"
    SIGNATURE = "signature"
    THREADS = "threads"  # of a GPU kernel, as are those below
    RESTRICT = "restrict"
    BLOCK = "block"


@dataclass(frozen=True, order=True)
class Rewrite:
    """The form that one `site` takes, such as a nest of loops. A site is named without its line's number.

    `value` names the form, and `facts` has whatever else its rewriter needs in order to write it again.
    `words` says it to a user, as in "the loop over s runs innermost, in lanes of 32", at the `line`.
    """

    kind: RewriteKind
    site: str
    value: str
    facts: tuple[str, ...] = ()
    words: str = field(default="", compare=False)
    line: str = field(default="", compare=False)

    @property
    def gene(self) -> tuple[RewriteKind, str]:
        """A plan has at most one rewrite for each gene."""
        return self.kind, self.site

    @property
    def reorders(self) -> bool:
        """Whether the kernel then has another stream of accesses."""
        return self.kind in (RewriteKind.LOOPS, RewriteKind.THREADS)


Rewrites = tuple[Rewrite, ...]
"""Sorted, and with one for each gene at most."""


def combined(rewrites: Iterable[Rewrite]) -> Rewrites:
    """Of two for one gene, the later one counts."""
    return tuple(sorted({one.gene: one for one in rewrites}.values()))


def in_blocks_of(block: Sequence[int]) -> Rewrite:
    """It serves all of a program's launches whose blocks have as many axes, and may change."""
    words = f"blocks of {'×'.join(map(str, block))} threads"
    return Rewrite(RewriteKind.BLOCK, "", ",".join(map(str, block)), words=words)


def block_in(rewrites: Rewrites) -> tuple[int, ...]:
    """Empty where the given block stays."""
    values = [one.value for one in rewrites if one.kind == RewriteKind.BLOCK]
    return tuple(int(width) for value in values for width in re.findall(r"[1-9][0-9]{0,3}", value))


def without_kind(rewrites: Rewrites, kind: str) -> Rewrites:
    return tuple(one for one in rewrites if one.kind != kind)


def kinds_of(rewrites: Rewrites) -> list[RewriteKind]:
    return [kind for kind in RewriteKind if any(one.kind == kind for one in rewrites)]
