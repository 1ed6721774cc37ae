"""`explain`: what limits each hot line of a kernel, with no search."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from layoutevo.capturing.calls import Captured
from layoutevo.diagnosis import Advice
from layoutevo.files import PathLike
from layoutevo.layout import Layout
from layoutevo.machine import Machine
from layoutevo.pipeline.explaining import profile_of
from layoutevo.pipeline.journal import Progress
from layoutevo.pipeline.machines import device_for
from layoutevo.pipeline.sources import Shapes, program_of
from layoutevo.program import Device
from layoutevo.report import listing
from layoutevo.report.causes import Cause
from layoutevo.report.limits import main_causes
from layoutevo.report.progress import showing
from layoutevo.result import profile

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True, repr=False)
class Profile(profile.Profile):
    """What `explain` counted. Print it, or leave it as the last value of a notebook's cell."""

    @property
    def causes(self) -> list[Cause]:
        """What costs the most, each with its `kind`, `line` and `sentence`."""
        return main_causes(self)

    @property
    def advice(self) -> list[Advice]:
        """The changes that could alter behaviour, each with its `change`, `line`, `text` and `speedup`."""
        return self.explanation.advice

    def frame(self) -> "pd.DataFrame":
        """One row for each line and array."""
        from layoutevo.report.frames import lines_frame

        return lines_frame(self)

    def __repr__(self) -> str:
        rows = [text for text, _ in listing.as_text(self)] if self.lines else []
        table = ["", *rows, "", listing.legend(self)] if rows else []
        return "\n".join([listing.title(self), *listing.sentences(self), *table])

    def _repr_html_(self) -> str:
        from layoutevo.report.page import profile_html

        return profile_html(self)


def explain(
    kernel: Any,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    layout: str | Layout | None = None,
    axes: Mapping[str, Sequence[int | str]] | None = None,
    machine: PathLike | Machine = "host",
    shape: Shapes | None = None,
    dtype: str | None = None,
    device: Device | None = None,
    progress: bool | Progress | None = None,
) -> Profile:
    """What limits each hot line, and for each line and array the accesses, the misses and the stride.

    Only for this machine, and with no `layout`, are the lines timed and is advice tried.

    >>> profile = explain("mm-ijk", shape=200, machine="zen3")
    >>> [(row.array, row.walks[0].stride) for row in profile.lines if row.accesses == 200**3]
    [('A', 4), ('B', 800)]

    On a GPU it also counts sectors for each request, and passes over the banks of shared memory. With a
    `layout`, as for `score`, it counts for that one. The other arguments are those of `evolve`.
    """
    program = program_of(kernel, args, kwargs, shape, dtype, device_for(device, machine))
    captured = kernel if isinstance(kernel, Captured) else None
    with showing(progress) as report:
        return Profile(**vars(profile_of(program, layout, machine, None, report, axes, captured)))
