"""`score`: the simulated fitness of given layouts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from layoutevo.candidate import Candidate
from layoutevo.files import PathLike
from layoutevo.layout import Layout
from layoutevo.machine import Machine
from layoutevo.pipeline.machines import device_for
from layoutevo.pipeline.scoring import score_layouts
from layoutevo.pipeline.sources import Shapes, program_of
from layoutevo.program import Device


@dataclass(frozen=True)
class Score:
    """`error` is the fitness's relative sampling error at about 95%, and 0 for an exact replay."""

    layout: str
    fitness: float
    error: float

    @classmethod
    def of(cls, layout: str | Layout, candidate: Candidate) -> "Score":
        return cls(str(layout), candidate.fitness or 0.0, candidate.fitness_error or 0.0)


def score(
    kernel: Any,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    layouts: str | Layout | Sequence[str | Layout],
    machine: PathLike | Machine = "host",
    model: str = "default",
    exact: bool = False,
    shape: Shapes | None = None,
    dtype: str | None = None,
    device: Device | None = None,
) -> list[Score]:
    """The fitness of each layout, applied to all arrays. The other arguments are those of `evolve`.

    >>> rows, padded = score("transpose", layouts=["C", "C+16"], shape=1024, machine="zen3")
    >>> padded.fitness > rows.fitness
    True
    """
    program = program_of(kernel, args, kwargs, shape, dtype, device_for(device, machine))
    given = [layouts] if isinstance(layouts, str | Layout) else layouts
    return [*map(Score.of, given, score_layouts(program, given, machine, model, exact))]
