"""What the runner needs of a call's kernels, whichever language they are in."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, Protocol

import numpy as np

from layoutevo.backends.gpu.ptx.arithmetic import SeenArray
from layoutevo.backends.gpu.ptx.assembly import Assembly, SharedArray
from layoutevo.backends.gpu.variants import AS_WRITTEN, Variant
from layoutevo.cuda.grids import Extents
from layoutevo.layout.scheme import Scheme
from layoutevo.program import Launch
from layoutevo.program.obstacle import Obstacle

POISONED, POISON_AXIS_SHIFT = 1 << 40, 36
"""An accessor that sees an index out of range gives this offset, plus the shifted axis, plus the index."""
Rewrite = Callable[[Assembly], str]
Launcher = Callable[[Extents, Extents, Sequence[Any], int], None]
"""Takes a grid, a block, the arguments and the bytes of dynamic shared memory. It holds no array."""


def is_array(value: Any) -> bool:
    return hasattr(value, "shape") and not isinstance(value, np.generic)


class Launchable(Protocol):
    """Kernels with their arguments."""

    def take_state(self) -> None:
        """Give them the present values of their own variables."""

    def bound(self, launch: Launch) -> Callable[[], None]: ...


class Loaded(Launchable, Protocol):
    @property
    def module(self) -> Any: ...


class Code(ABC):
    """`assemblies` has the PTX of each kernel on the arrays as given. Arrays go by their places.

    `kernel` is the user's own object, which a built-in application lacks.
    """

    kernel: Any
    launches: tuple[Launch, ...]
    assemblies: list[Assembly]
    shared: dict[str, SharedArray]
    variant = AS_WRITTEN
    may_restrict = False
    """Whether `__restrict__` is safe for launches whose arrays lie apart, and changes the code."""

    @property
    @abstractmethod
    def line(self) -> str:
        """The `file:line` at which the first kernel begins."""

    @abstractmethod
    def new_variant(self, variant: Variant) -> "Code": ...

    @property
    @abstractmethod
    def may_round(self) -> bool:
        """Whether it is compiled with fast math."""

    @property
    @abstractmethod
    def with_extents(self) -> Iterable[str]:
        """The arrays whose extents `laid_out` can make constants of, or else take at run time."""

    @abstractmethod
    def obstacle(self, place: str, array: Any) -> Obstacle | None:
        """Why an array must stay as it is. `array` is None for one in shared memory."""

    @abstractmethod
    def watchable(self, place: str, array: Any) -> SeenArray | None:
        """How a rewritten kernel sees a plain array, unless its accesses cannot be followed."""

    @abstractmethod
    def laid_out(self, values: Mapping[str, Any], shared: Mapping[str, Scheme], constant: bool) -> Loaded:
        """For arguments of which some may be packed. With `constant`, they have the tuned shapes."""

    @abstractmethod
    def launcher(self, values: Mapping[str, Any], shared: Mapping[str, Scheme], constant: bool) -> Launcher:
        """`laid_out`, for all arguments that are like these."""

    @abstractmethod
    def called(self, function: Any, launch: Launch, values: Mapping[str, Any]) -> Callable[[], None]:
        """A launch as the user writes it, of the `kernel` or of a wrapper. It leaves variables alone."""

    @abstractmethod
    def as_written(self, values: Mapping[str, Any]) -> Loaded:
        """The user's own kernel, on plain arrays of any strides. May raise `Unusable`."""

    @abstractmethod
    def rewritten(self, rewrite: Rewrite, helper: str, options: Sequence[str]) -> Callable[..., Loaded]:
        """The kernels in other PTX, linked with a `helper`. It takes arguments, and how some are seen."""

    @cached_property
    def _variants(self) -> dict[Variant, "Code"]:
        return {}

    def as_variant(self, variant: Variant) -> "Code":
        """For one that is `allowed`."""
        if variant != self.variant and variant not in self._variants:
            self._variants[variant] = self.new_variant(variant)
        return self._variants.get(variant, self)

    def allowed(self, variant: Variant) -> Variant:
        """The part of a variant that is safe for the kernel as it now stands."""
        return Variant(variant.swaps and not self.thread_obstacle, variant.restricts and self.may_restrict)

    @property
    def thread_obstacle(self) -> Obstacle | None:
        return next(filter(None, (one.thread_obstacle for one in self.assemblies)), None)

    def is_written(self, name: str) -> bool:
        return any(name in assembly.written for assembly in self.assemblies)

    def is_contended(self, name: str) -> bool:
        """Whether a kernel on another stream may use the same elements, whose work a copy would lose."""
        return any(name in assembly.contended for assembly in self.assemblies)

    def compiled_in(self, values: Mapping[str, Any]) -> set[int]:
        """The numbers that a `launcher` for these arrays relies on, if a scalar argument has one of them."""
        return set()

    @cached_property
    def is_repeatable(self) -> bool:
        """Whether a call does the same work, at the same addresses, whatever earlier calls have written."""
        written = {name for assembly in self.assemblies for name in assembly.written}
        return not any(assembly.is_steered_by(written) for assembly in self.assemblies)

    def usable(self, shared: Mapping[str, Scheme]) -> dict[str, Scheme]:
        """Those of some layouts for shared memory that these kernels can take."""
        return {p: one for p, one in shared.items() if p in self.shared and not self.obstacle(p, None)}
