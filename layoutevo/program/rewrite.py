"""A change of a kernel's code that a plan holds beside its layouts. It never changes an answer."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import StrEnum


class RewriteKind(StrEnum):
    """In the order in which they are applied."""

    LOOPS = "loops"
    CAST = "cast"
    PLACEMENT = "placement"
    SIGNATURE = "signature"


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


Rewrites = tuple[Rewrite, ...]
"""Sorted, and with one for each gene at most."""


def combined(rewrites: Iterable[Rewrite]) -> Rewrites:
    """Of two for one gene, the later one counts."""
    return tuple(sorted({one.gene: one for one in rewrites}.values()))


def kinds_of(rewrites: Rewrites) -> list[RewriteKind]:
    return [kind for kind in RewriteKind if any(one.kind == kind for one in rewrites)]
