"""`evolve`: find the fastest layouts for a kernel, and prove them."""

import time
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from layoutevo.api.result import Result
from layoutevo.files import PathLike
from layoutevo.machine import Machine
from layoutevo.pipeline.flat import stated_axes
from layoutevo.pipeline.journal import Progress
from layoutevo.pipeline.machines import device_for
from layoutevo.pipeline.sources import Shapes, calls_of, program_of
from layoutevo.pipeline.tuning import Request, tune
from layoutevo.program import Device
from layoutevo.report.progress import showing
from layoutevo.result.settings import Settings


def evolve(
    kernel: Any,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    budget: float | None = None,
    thorough: bool = False,
    seed: int = 0,
    generations: int | None = None,
    machine: PathLike | Machine = "host",
    measure: bool = False,
    model: str = "default",
    family: str = "full",
    keep_loops: bool = False,
    allow_rounding: bool = False,
    arrays: Sequence[str] = (),
    reserve: Mapping[str, Sequence[int]] | None = None,
    axes: Mapping[str, Sequence[int | str]] | None = None,
    max_overhead: float | None = None,
    shape: Shapes | None = None,
    dtype: str | None = None,
    device: Device | None = None,
    out: PathLike | None = None,
    resume: bool = False,
    executor: Any = None,
    workers: int | None = None,
    progress: bool | Progress | None = None,
) -> Result:
    """Find the layout of each array that makes `kernel(*args, **kwargs)` fastest.

    >>> result = evolve("mm-ijk", shape=64, machine="zen3", generations=1)
    >>> result.verdict, sorted(result.layouts)
    ('simulated', ['A', 'B', 'C'])

    `kernel` is a function, plain or numba's, a `CudaKernel`, a list of `Call`s, what `capture` saw, or a
    built-in application, which takes `shape`, `dtype` and `device`. The arguments are never modified. To tune
    for several sizes, list a `Call` for each, or give a built-in several shapes: `shape=["1024", "1500"]`.

    `budget` bounds the wall time, 60 s unless `generations` is given. A run ends once more search is unlikely
    to change its verdict, unless it is `thorough`. `family="strided"` searches only what NumPy can express.
    Loop orders are searched with the layouts, unless you `keep_loops`. NumPy's sums keep their order,
    unless you `allow_rounding`.
    `arrays` names those to tune, and `reserve={"A": (axis, bits)}` keeps an axis's lowest bits lowest.
    `axes={"A": ("ny", "nx")}` states those of a flat buffer, where they are not found.
    Layouts are timed if `machine` is `host`, or with `measure`. With `out`, the run is written to that folder
    as it goes, and `resume=True` carries it on.
    """
    start = time.monotonic()
    names = (arrays,) if isinstance(arrays, str) else tuple(arrays)
    reserved = {name: tuple(np.ravel(value).tolist()) for name, value in (reserve or {}).items()}
    numbers = {"seed": seed, "budget": budget, "generations": generations, "max_overhead": max_overhead}
    plain: dict[str, Any] = {key: n.item() if isinstance(n, np.generic) else n for key, n in numbers.items()}
    plain |= {
        "thorough": bool(thorough),
        "keep_loops": bool(keep_loops),
        "allow_rounding": bool(allow_rounding),
    }
    settings = Settings(model, family, arrays=names, reserve=reserved, axes=stated_axes(axes), **plain)
    request = Request(settings, machine, start, measure, out, resume, executor=executor, workers=workers)
    program = program_of(kernel, args, kwargs, shape, dtype, device_for(device, machine))
    with showing(progress) as report:
        record = tune(program, request, report)
    calls = [] if isinstance(kernel, str) else calls_of(kernel, args, kwargs)
    return Result.of(record, [call.kernel for call in calls])
