"""`Result`: a record, with what a program can do with it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any

from layoutevo.backends.registry import backend_named
from layoutevo.errors import InputError, brief
from layoutevo.files import PathLike
from layoutevo.layout import Layout
from layoutevo.report.causes import Cause
from layoutevo.report.reasons import reasons
from layoutevo.report.remarks import notes, untried
from layoutevo.report.verdict import verdict_sentence
from layoutevo.result.document import write_record
from layoutevo.result.loading import read_record
from layoutevo.result.record import Record

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True, repr=False)
class Result(Record):
    """What `evolve` found.

    >>> result = load("crout/zen3")
    >>> result.verdict, sorted(result.layouts)
    ('simulated', ['A', 'L', 'U'])
    """

    kernels: list[Any] = field(default_factory=list, init=False, compare=False)
    """The kernel of each call, in the process that tuned them."""

    @classmethod
    def of(cls, record: Record, kernels: Sequence[Any] = ()) -> "Result":
        result = cls(**{field.name: getattr(record, field.name) for field in fields(Record)})
        result.kernels.extend(kernels)
        return result

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"kernels": []}

    def wrap(self, kernel: Any) -> Callable[..., Any]:
        """A function that is called like `kernel`, at any size, and returns what it returns.

        It packs plain arrays, runs, and writes the results back into them. Arrays from `pack` pass
        through with no copy. Arrays that the kernel allocates get their layouts too, and the kernel
        runs with its `rewrites`.
        """
        if not backend_named(self.backend).accepts(kernel):
            raise InputError(f"wrap takes the kernel itself, not {brief(kernel)}. Write result.wrap(kernel).")
        n = self._position(kernel)
        backend = backend_named(self.backend).rewritten(self.rewrites)
        return backend.wrap(kernel, self.calls[n], self._layouts_by_place(n))

    def pack(self, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """The kernel's arguments, with a packed copy of each tuned array, whatever the verdict."""
        return self.pack_for(0, *args, **kwargs)

    def pack_for(self, call: Any, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """`pack` for one of several calls, given by its kernel, its name or its position."""
        n = self._position(call)
        kernel = call if callable(call) else self.kernels[n] if self.kernels else None
        backend = backend_named(self.backend).rewritten(self.rewrites)
        return backend.pack(kernel, self.calls[n], self._layouts_by_place(n), args, kwargs)

    def save(self, path: PathLike) -> None:
        write_record(self, path)

    @property
    def patch(self) -> str | None:
        """The edit of the source that was proved to gain, for `patch -p1`, or None if there is none.

        To write it, encode it as UTF-8 with `errors="surrogateescape"`, and keep its line ends.
        """
        return self.offered_edit.text if self.offered_edit else None

    @property
    def sentence(self) -> str:
        """The verdict in words."""
        return verdict_sentence(self)

    @property
    def untried(self) -> tuple[str, ...]:
        """What was never tried, and why."""
        return untried(self)

    @property
    def notes(self) -> tuple[str, ...]:
        return notes(self)

    @property
    def causes(self) -> list[Cause]:
        """Why the run ended as it did, each with its `kind`, `line` and `sentence`."""
        return reasons(self)

    def timings_frame(self) -> "pd.DataFrame":
        """One row for each candidate."""
        from layoutevo.report.frames import timings_frame

        return timings_frame(self)

    def ranking_frame(self) -> "pd.DataFrame":
        """One row for each of the best plans that the search scored."""
        from layoutevo.report.frames import ranking_frame

        return ranking_frame(self)

    def __repr__(self) -> str:
        layouts = ", ".join(f"{name}: {layout}" for name, layout in self.layouts.items())
        why = "".join(f"{cause.sentence} " for cause in self.causes[:1])
        return f"<Result of {self.name}. {self.sentence} {why}{layouts}>"

    def _repr_html_(self) -> str:
        from layoutevo.report.page import summary_html

        return summary_html(self)

    def _layouts_by_place(self, n: int) -> dict[str, Layout | None]:
        plan = self.recommended.plan
        return {
            place: plan.get(name)
            for place, name in self.calls[n].arrays.items()
            if name in {*self.tuned, *plan}
        }

    def _position(self, call: Any) -> int:
        """A kernel is found by its identity, then by its name, then as the built-in that it belongs to."""
        backend = backend_named(self.backend)
        name = backend.name_of(call) if backend.accepts(call) else getattr(call, "__name__", call)
        found = [n for n, kernel in enumerate(self.kernels) if kernel is call]
        found = found or [n for n, one in enumerate(self.calls) if name in (n, one.name)]
        if not found and callable(call) and self.origin:
            found = [n for n, one in enumerate(self.calls) if _builtin_kernel(one.name) is call]
        if not found:
            names = ", ".join(one.name for one in self.calls)
            raise InputError(f"The result has no call {brief(name)}. It has: {names}.")
        return found[0]


def _builtin_kernel(name: str) -> Any:
    from layoutevo.applications import NAMES, builtin

    return builtin(name).kernel if name in NAMES else None


def load(source: PathLike) -> Result:
    """Read a result file, a run folder or a name in the catalogue. That runs no code."""
    return Result.of(read_record(source))
