"""What each kind of rewrite provides. A rewritten kernel is a numba kernel again, and takes any layouts."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from layoutevo.handover.functions import Sources
from layoutevo.layout import Plan
from layoutevo.program.obstacle import Obstacle
from layoutevo.program.rewrite import Rewrite, Rewrites

Prepare = Callable[[Any], Callable[[], Any]]
"""Compiles some `Clones` for a call, and gives that call on fresh arguments. It returns all its outputs."""


@dataclass(frozen=True)
class Outlook:
    """New loops have no trace at first, so they judge the layouts of the arrays that they have `walked`."""

    walked: frozenset[str]
    hope_with: Callable[[Plan], float]


@dataclass(frozen=True)
class Allele:
    """A rewrite with the layouts that suit it, which it `follows` in the search. It may have none.

    A rewriter gives them by place, and the search has them by buffer. `hope` is the speed-up of the whole
    call that is expected of both together. One rewrite may come several times, with other layouts.
    """

    rewrite: Rewrite
    hope: float
    follows: Plan = field(default_factory=dict)
    overhead: float = 1  # the most by which the rewrite enlarges an array's storage
    outlook: Outlook | None = None  # without one, the hope holds for any layouts


@dataclass(frozen=True)
class Survey:
    """`obstacles` say what kept a hot site as it is written, each with its line."""

    alleles: tuple[Allele, ...] = ()
    obstacles: tuple[Obstacle, ...] = ()


class Rewriter(ABC):
    @abstractmethod
    def survey(self, kernel: Any, values: Mapping[str, Any], typed: Any) -> Survey:
        """What is worth trying for a call, whose arguments by parameter are `values`. It runs nothing.

        `typed` is the `Clones` of the kernel, already compiled for those arguments.
        """

    def watch(self, kernel: Any, typed: Any, prepare: Prepare) -> Survey:
        """What is worth trying, where only a run can tell."""
        return Survey()

    @abstractmethod
    def edit(self, kernels: Sequence[Any], rewrites: Rewrites, sources: Sources) -> None:
        """Write those rewrites whose sites these kernels reach. Raises `NoEdit`.

        The kernels keep their names and parameters, and their answers for every argument. A rewrite may
        come from a saved result, so its safety is proved again for the source as it now stands.
        An edit may change and add `def` statements, and add imports and assignments to the module.
        """

    def build(self, kernel: Any, rewrites: Rewrites) -> Any:
        """The rewritten kernel where `edit` raises, as for a lambda, or None. Only `wrap` can offer that."""
        return None
