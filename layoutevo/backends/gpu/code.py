"""What the runner needs of a call's kernels, whichever language they are in."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from layoutevo.backends.gpu.ptx.arithmetic import SeenArray
from layoutevo.backends.gpu.ptx.assembly import Assembly, Hindrance, SharedArray
from layoutevo.backends.interface import ChangedLine
from layoutevo.layout import Plan
from layoutevo.layout.scheme import Scheme
from layoutevo.program import Launch

POISONED, POISON_AXIS_SHIFT = 1 << 40, 36
"""An accessor that sees an index out of range gives this offset, plus the shifted axis, plus the index."""
Rewrite = Callable[[Assembly], str]


def is_array(value: Any) -> bool:
    return hasattr(value, "shape") and not isinstance(value, np.generic)


class SourceEdit(NamedTuple):
    """A file's text before and after. No line is added or removed."""

    file: str
    old: str
    new: str

    @property
    def lines(self) -> list[ChangedLine]:
        pairs = enumerate(zip(self.old.splitlines(), self.new.splitlines()), 1)
        return [ChangedLine(self.file, number, old, new) for number, (old, new) in pairs if old != new]


class Loaded(Protocol):
    """Kernels on the device, with their arguments."""

    @property
    def module(self) -> Any: ...

    def take_state(self) -> None:
        """Give the module the present values of the kernels' own variables."""

    def bound(self, launch: Launch) -> Callable[[], None]: ...


class Code(ABC):
    """`assemblies` has the PTX of each kernel on the arrays as given. Arrays go by their places."""

    launches: tuple[Launch, ...]
    assemblies: list[Assembly]
    shared: dict[str, SharedArray]

    @property
    @abstractmethod
    def may_round(self) -> bool:
        """Whether it is compiled with fast math."""

    @abstractmethod
    def hindrance(self, place: str, array: Any) -> Hindrance | None:
        """Why an array must stay as it is. `array` is None for one in shared memory."""

    @abstractmethod
    def watchable(self, place: str, array: Any) -> SeenArray | None:
        """How a rewritten kernel sees a plain array, unless its accesses cannot be followed."""

    @abstractmethod
    def laid_out(self, values: Mapping[str, Any], shared: Mapping[str, Scheme], constant: bool) -> Loaded:
        """For arguments of which some may be packed. With `constant`, they have the tuned shapes."""

    @abstractmethod
    def as_written(self, values: Mapping[str, Any], shared: Plan) -> Loaded:
        """The user's own kernel with the `edit`, on plain arrays of any strides. May raise `Unusable`."""

    @abstractmethod
    def edit(self, shared: Plan) -> SourceEdit:
        """What gives arrays in shared memory these layouts. May raise `Unusable`."""

    @abstractmethod
    def rewritten(self, rewrite: Rewrite, helper: str, options: Sequence[str]) -> Callable[..., Loaded]:
        """The kernels in other PTX, linked with a `helper`. It takes arguments, and how some are seen."""

    def is_written(self, name: str) -> bool:
        return any(name in assembly.written for assembly in self.assemblies)

    def usable(self, shared: Mapping[str, Scheme]) -> dict[str, Scheme]:
        """Those of some layouts for shared memory that these kernels can take."""
        return {p: one for p, one in shared.items() if p in self.shared and not self.hindrance(p, None)}
