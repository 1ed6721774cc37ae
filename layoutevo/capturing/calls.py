"""What was seen of a program's calls."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

from layoutevo.capturing.kernels import is_raw_kernel
from layoutevo.capturing.memory import Roles
from layoutevo.layout import format_shape
from layoutevo.packed.clones import as_passed
from layoutevo.program import Call
from layoutevo.program.identity import View

HOT_SHARE = 0.02  # of the time in kernels
_MOST_HOT = 6
_START_UP_SECONDS = 2.0  # which a program may spend on its imports and inputs, however short its run
HEADERS = ("kernel", "calls", "time", "share", "arrays")


@dataclass(eq=False)
class Sample:
    """A copy of one call's arguments, which stands for `count` calls that took `seconds`.

    `views` has the original arrays at each place. Their addresses tell memory apart, and are not real ones.
    `launch` has what goes between the brackets of a numba.cuda kernel.
    """

    values: dict[str, Any]
    views: dict[str, tuple[View, ...]]
    count: int = 0
    seconds: float = 0.0
    launch: tuple[Any, ...] = ()


@dataclass(eq=False)
class Series:
    """The calls of one kernel with like arrays.

    `samples` has one for each setting of its integers and switches, or one for all if they have many.
    `arrays` describes the array at each place. `obstacle` says why there is no sample. The count
    `is_cut_short` for a brief function of no arrays, which is watched only at first. The call
    `next_followed` is the next to show which array goes where. Of its `second` and `last` calls, it has
    their numbers among all calls, and their starts on a clock that leaves out compiling and copying.
    """

    kernel: Any
    arrays: dict[str, str]
    count: int = 0
    seconds: float = 0.0
    samples: dict[Hashable, Sample] = field(default_factory=dict)
    has_many_settings: bool = False
    is_cut_short: bool = False
    next_followed: int = 0
    obstacle: str = ""
    second: tuple[int, float] = (0, 0.0)
    last: tuple[int, float] = (0, 0.0)

    @property
    def name(self) -> str:
        return self.kernel.__name__

    @property
    def source(self) -> str:
        code = self.kernel.py_func.__code__
        return f"{code.co_filename}:{code.co_firstlineno}"


def _call(kernel: Any, sample: Sample) -> Call:
    if is_raw_kernel(kernel):
        grid, block, _, shared_mem = sample.launch
        return Call(kernel, (grid, block, tuple(sample.values.values()), shared_mem), weight=sample.count)
    launched = kernel[sample.launch] if sample.launch else kernel
    return Call(launched, *as_passed(kernel, sample.values), sample.count)


def described(array: Any) -> str:
    return f"{format_shape(array.shape)} {'records' if array.dtype.names else array.dtype}"


@dataclass(eq=False)
class Captured:
    """The numba calls of a stretch of a program. Pass it to `evolve`, or print it to see where the time goes.

    Of the `seconds` in all, some went into `compiling`, and some into `copying` the samples.
    `was_stopped` says that a limit ended the watch, after `count` calls.
    """

    series: list[Series] = field(default_factory=list)
    roles: Roles = field(default_factory=Roles)
    seconds: float = 0.0
    compiling: float = 0.0
    copying: float = 0.0
    count: int = 0
    was_stopped: bool = False

    @property
    def kernel_seconds(self) -> float:
        return sum(series.seconds for series in self.series)

    @property
    def is_on_gpu(self) -> bool:
        return any(sample.launch for _, sample in self.hot())

    @property
    def repeating(self) -> Series | None:
        """The hottest series, if it marks out a repeated part. Its first call may only warm it up."""
        hottest = max(self.series, key=lambda one: one.seconds, default=None)
        return hottest if hottest and 0 < hottest.second[0] < hottest.last[0] else None

    @property
    def hot_share(self) -> float:
        """How much of a longer run the watched calls could take. It errs on the high side."""
        if series := self.repeating:
            whole = (series.last[1] - series.second[1]) * series.count / max(series.count - 2, 1)
        else:
            whole = self.seconds - self.copying - self.compiling - _START_UP_SECONDS
        return self.kernel_seconds / max(whole, self.kernel_seconds, 1e-9)

    def hot(self) -> list[tuple[Series, Sample]]:
        """The samples that take the time, in the order of their first calls, on the busier device."""
        every = [
            (series, sample) for series in self.series for sample in series.samples.values() if sample.count
        ]
        on_gpu = sum(one.seconds * (1 if one.launch else -1) for _, one in every) > 0
        every = [pair for pair in every if bool(pair[1].launch) == on_gpu]
        ranked = sorted(every, key=lambda pair: -pair[1].seconds)[:_MOST_HOT]
        least = HOT_SHARE * self.kernel_seconds
        return [pair for pair in every if pair in ranked and (pair[1].seconds >= least or pair == ranked[0])]

    @property
    def calls(self) -> list[Call]:
        """The hot calls on copies of their arguments, each weighted by how often it was made."""
        return [_call(series.kernel, sample) for series, sample in self.hot()]

    def rows(self) -> list[tuple[str, str, str, str, str]]:
        """Where the time goes: a name, a count, seconds, a share, and the arrays."""
        whole = max(self.seconds - self.copying, 1e-9)

        def row(name: str, count: str, seconds: float, arrays: str = "") -> tuple[str, str, str, str, str]:
            return name, count, f"{seconds:.3g} s", f"{seconds / whole:.0%}", arrays

        return [
            *(
                row(
                    one.name,
                    f"{one.count:,}" + "+" * one.is_cut_short,
                    one.seconds,
                    ", ".join(map(" ".join, one.arrays.items())),
                )
                for one in sorted(self.series, key=lambda one: -one.seconds)
            ),
            row("(compiling)", "", self.compiling),
            row("(Python and NumPy)", "", max(whole - self.kernel_seconds - self.compiling, 0)),
        ]

    def __repr__(self) -> str:
        rows = [HEADERS, *self.rows()]
        widths = [max(map(len, column)) for column in zip(*rows)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
