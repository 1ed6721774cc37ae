"""What a back end does for its kind of kernel.

A `Backend` knows the kind of kernel, and has no state. A `Runner` is one program on this machine.
A `Trial` is one call of it, compiled for a plan and with arguments of its own.
"""

import linecache
import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from threading import Thread
from typing import Any, NamedTuple, TypeVar

import numpy as np

from layoutevo.backends.outputs import Outputs, is_within, leaves
from layoutevo.candidate import plan_key
from layoutevo.diagnosis import Advice, Hindrance, Hotspot, Pace
from layoutevo.errors import InputError
from layoutevo.handover.edit import Edit
from layoutevo.layout import Layout, Plan, Shape
from layoutevo.machine import Machine
from layoutevo.program import Buffer, Builtin, Call, Device, Program, Signature, Step
from layoutevo.program.axes import Stated
from layoutevo.program.obstacle import Obstacle, ObstacleKind
from layoutevo.program.rewrite import RewriteKind, Rewrites
from layoutevo.rewriting.interface import Allele, Survey
from layoutevo.trace.model import CpuTrace, GpuTrace

T = TypeVar("T")
TRACE_FILE = "trace.npz"
RETURNED = "the return value"
# A call that is briefer than this is repeated, until so much time has gone or so many calls are made.
BRIEF_SECONDS, _MOST_CALLS = 0.03, 100
_LINE_BYTES = 64
Layouts = Mapping[str, Layout | None]
"""For each tuned place of a call, its layout at the tuned shape, or None if it stays as given."""
CacheSizes = Callable[[Sequence[Buffer]], tuple[int, int]]
"""For a call's buffers: the elements that a window and a history of its trace must warm up."""


class Unusable(Exception):
    """A plan cannot be timed, or must not be recommended. `reason` is a clause."""

    def __init__(self, reason: str, kind: ObstacleKind = ObstacleKind.COMPILER) -> None:
        super().__init__(reason)
        self.obstacle = Obstacle(reason, kind=kind)


@dataclass(frozen=True)
class Terms:
    """What a runner is opened for. `limit` is how long one call may take.

    Compiling for a trace or a plan is given up at the `deadline`, where it can be: see `OutOfTime`.
    With `only_counts`, no plan will be scored or timed, which saves compiling the kernel as given.
    """

    limit: float
    deadline: float = math.inf
    only_counts: bool = False
    axes: Stated | None = None


class Binding(NamedTuple):
    """A call with its arguments by parameter. `parameters` also has those left at their defaults."""

    name: str
    kernel: Any
    parameters: tuple[str, ...]
    values: dict[str, Any]


@dataclass(frozen=True)
class Analysis:
    """What the kernels do with their arrays. `program` also has the buffers that they allocate.

    By buffer, `fixed` has those that must stay as they are, and `strided` those that can take only
    strided layouts. The buffers of each of `ties` must share a layout. `untraced` has the buffers with
    accesses that the trace cannot judge, as in a call into BLAS: timing decides among their strided layouts.
    `unreached` has the arrays that are no buffers at all, by a name for the user, with their bytes if known.
    On a GPU, a block has `shared_room` more bytes of shared memory. `fixed_block` keeps its shape as it is.
    """

    program: Program
    fixed: dict[str, Obstacle] = field(default_factory=dict)
    strided: dict[str, Obstacle] = field(default_factory=dict)
    ties: tuple[frozenset[str], ...] = ()
    untraced: dict[str, Obstacle] = field(default_factory=dict)
    unreached: dict[str, tuple[Obstacle, int]] = field(default_factory=dict)
    shared_room: int = 0
    fixed_block: Obstacle | None = None


class Trial(ABC):
    """`arguments` are fresh copies by parameter. Hold them in no reference cycle: they are large."""

    arguments: dict[str, Any]
    returned: Any = None

    @abstractmethod
    def call(self) -> float:
        """Call the kernel once, keep what it returns in `returned`, and give the seconds that it took."""

    def back_to_back(self, written: Collection[str]) -> float:
        """The seconds of one brief call among many in a row. Calls change the outputs that are `written`.

        Those are put back after each call, since a kernel may take its indices or its work from them. That
        pushes other arrays out of the caches, so all are then read, as the call before would have done.
        """
        storages = self.storages(written)
        if storages is None:
            return self.call()
        saved = [storage.copy(order="K") for storage in storages]
        arrays = [getattr(one, "storage", one) for one in leaves(self.arguments).values()] if saved else []
        lines = [_one_byte_a_line(one) for one in arrays if isinstance(one, np.ndarray) and one.nbytes]
        start, times = time.perf_counter(), [self.call()]  # the first only warms the caches up
        while len(times) < 2 or (len(times) < _MOST_CALLS and time.perf_counter() - start < BRIEF_SECONDS):
            for storage, values in zip(storages, saved):
                storage[...] = values
            for one in lines:
                one.max()
            times.append(self.call())
        return float(np.median(times[1:]))

    def supervised(self, work: Callable[[], T]) -> T:
        """Return `work()`, which makes one or several calls, from where the kernel has to run."""
        return work()

    def outputs(self) -> Outputs:
        """Every array and number that the caller can see after a call."""
        return Outputs(leaves(self.arguments | {RETURNED: self.returned}))

    def storages(self, outputs: Collection[str]) -> list[Any] | None:
        """The arrays that hold these outputs, or None if putting their values back would not undo a call."""
        found = leaves(self.arguments)
        storages: list[Any] = [getattr(found.get(name), "storage", found.get(name)) for name in outputs]
        restorable = all(getattr(s, "ndim", 0) and getattr(s.flags, "writeable", True) for s in storages)
        return storages if restorable else None


class Handover(ABC):
    """A plan as an `edit` of the user's source. `usage` has the lines of Python that put it to use.

    With `only_strides`, its trial runs the kernel's own code, on plain arrays with the plan's strides.
    The edit may then be empty.
    """

    edit: Edit
    usage: tuple[str, ...]
    only_strides = False

    @abstractmethod
    def trial(self, step: Step) -> Trial:
        """Runs the edited text itself, on arguments that its own functions packed. May raise `NoEdit`.

        It is compiled, so that its first call takes no longer than the others.
        """

    def packing_each_call(self) -> "Handover | None":
        """The same edit, in which the kernel under its own name packs, calls and writes back.

        Its trial calls the kernel by that name, on plain arrays.
        """
        return None


class Alternative(NamedTuple):
    """`trial` compiles a copy of the kernel that follows the advice, and raises if it cannot."""

    advice: Advice
    trial: Callable[[], Trial]


class Inspector(ABC):
    """Measures one call as it is `given`. Its trials can be called again and again.

    `compiling` has the seconds that the kernel took to compile.
    """

    given: Trial
    compiling: float
    is_parallel: bool

    @abstractmethod
    def hotspots(
        self, carried: Collection[tuple[str, str]], arrays: Mapping[str, Collection[str]], seconds: float
    ) -> tuple[dict[str, float], list[Hotspot]]:
        """Each line's seconds, and the hot loops, after watching for so many `seconds` or one call.

        `carried` is from `carried_lines`, and `arrays` has the lines that access each buffer.
        """

    @abstractmethod
    def pace(self, machine: Machine, levels: Collection[str]) -> Pace:
        """With the bandwidth into these caches."""

    @abstractmethod
    def alternatives(self, hindrances: Collection[Hindrance]) -> Iterable[Alternative]:
        """What might help a kernel whose hot loops have these."""


class Runner(ABC):
    """`limit` is how long one call may take, and `compiling` counts the seconds spent on compiling."""

    has_wrapper = True
    """Whether a user could call the kernels through `wrap`. A GPU's built-ins are only ever launched here."""
    has_other_blocks = False
    """Whether a GPU's kernels could be launched in blocks of another shape."""
    with_axes: "Callable[[Stated], Runner] | None" = None
    """Opens the program again with the axes of more flat buffers stated, where they can take any."""

    def __init__(self, backend: "Backend", program: Program, terms: Terms) -> None:
        self.backend, self.program = backend, program
        self.limit, self.deadline, self.only_counts = terms.limit, terms.deadline, terms.only_counts
        self.compiling = 0.0
        self.flat: dict[str, Obstacle] = {}  # what kept buffers from getting axes
        self._compiled: set[Hashable] = set()

    def allow_calls_of(self, seconds: float) -> None:
        """Wait at least so long for each call from now on."""
        self.limit = max(self.limit, seconds)

    @cached_property
    def analysis(self) -> Analysis:
        """From its first use on, `program` has the buffers that the kernels allocate."""
        found = self.analyse()
        self.program = program = found.program.with_ties(found.ties)
        shared = {
            name: Obstacle(f"it shares memory with {' and '.join(others)}", "", True, ObstacleKind.ALIAS)
            for name, others in program.aliases.items()
        }
        unreached = self._without_layouts() | found.unreached
        return replace(found, program=program, fixed=shared | found.fixed, unreached=unreached)

    def _without_layouts(self) -> dict[str, tuple[Obstacle, int]]:
        """The arguments whose elements could lie otherwise, but which the back end cannot describe."""
        return {
            place: (Obstacle(f"{_kind_of(array)} cannot be laid out", kind=ObstacleKind.TYPE), array.nbytes)
            for step in self.program.steps
            for place, arrays in self.backend.arrays(step.outline()).items()
            for array in arrays[:1]
            if place not in step.arrays and array.size and array.ndim > (0 if array.dtype.names else 1)
        }

    @abstractmethod
    def analyse(self) -> Analysis:
        """Raises `KernelError` if a kernel does not compile as it is. Others read `analysis`."""

    @abstractmethod
    def digests(self) -> dict[str, str]:
        """For each call, a text that changes when what its kernel does changes."""

    @abstractmethod
    def traces(
        self, cache_sizes: CacheSizes, seconds: float, folder: Path | None = None
    ) -> Sequence[CpuTrace | GpuTrace]:
        """One for each call, after `analysis`. A trace that needs the device is also saved in `folder`."""

    def stream(self, step: Step, take: Callable[[np.ndarray], None]) -> int:
        """Hand `take` the words of every access, a chunk at a time, and return their number."""
        raise InputError("A GPU trace is a sample of blocks, so it has no exact replay. Leave out --exact.")

    @abstractmethod
    def inputs(self, step: Step) -> dict[str, Any]:
        """The untouched arguments by parameter, where the kernel runs."""

    @abstractmethod
    def prepare(self, step: Step, plan: Plan) -> Trial:
        """Compile for `step.layouts(plan)`, allocation sites included. May raise `Unusable`."""

    @abstractmethod
    def as_called(self, step: Step, plan: Plan, packs: bool) -> Trial:
        """A call from Python, as the user will make it: of `wrap(kernel)`, on what `pack` gave.

        If it `packs`, the wrapper gets plain arrays. With nothing changed, it is the user's own kernel.
        The plan's layouts are for the tuned shapes, which may not be this call's. May raise `Unusable`.
        """

    def survey(self, step: Step, kinds: Collection[RewriteKind]) -> Survey:
        """The rewrites of these kinds that are worth trying for a call."""
        return Survey()

    def rewritten(self, rewrites: Rewrites) -> "Runner":
        """The runner of the same calls with their kernels rewritten, for timing. May raise `Unusable`."""
        assert not rewrites
        return self

    def applicable(self, rewrites: Rewrites) -> Rewrites:
        """Without those that were found for other sizes, and that `wrap` would leave out at these."""
        return rewrites

    def outlasts(self, plan: Plan, seconds: float) -> bool:
        """Whether the weighted calls take longer, where they can be stopped. May raise `Unusable`."""
        return False

    def code_key(self, step: Step, plan: Plan) -> Hashable:
        """Equal for plans that share a call's compiled code."""
        return step.name, plan_key(step.layouts(plan))

    def note_compiled(self, step: Step, plan: Plan) -> None:
        self._compiled.add(self.code_key(step, plan))

    def is_compiled(self, plan: Plan) -> bool:
        return all(self.code_key(step, plan) in self._compiled for step in self.program.steps)

    def compile_ahead(self, plan: Plan) -> Thread | None:
        """The thread that compiles for a plan, if the back end has one. Nothing may be timed meanwhile."""
        return None

    @abstractmethod
    def handovers(self, plan: Plan) -> Iterable[Handover]:
        """The ways to write a plan into the source, simplest first. Raises `NoEdit` if there is none."""

    def quickest_blocks(self, plan: Plan) -> Iterable[Allele]:
        """The blocks that make the same stores as the given one and seem to beat it, best first."""
        return []

    def vector_loops(self, plan: Plan) -> int | None:
        """How many loops have vector instructions in the code for a plan, if that is at hand."""
        return None

    def inspector(self, step: Step) -> Inspector | None:
        return None

    def source_lines(self, step: Step, file: str) -> list[str]:
        """The text of a file that the trace names."""
        return [line.rstrip() for line in linecache.getlines(file)]

    @abstractmethod
    def reordering(self, step: Step) -> str:
        """What permits the kernel's rounding to vary, or nothing."""

    @property
    def keeps_sums(self) -> bool:
        """Whether keeping the order of the program's sums rules layouts out, or costs copies."""
        return False

    def largest_difference(self, plan: Plan) -> float:
        """By how much a plan moves the results of those sums, as a share of their largest value."""
        raise NotImplementedError

    @abstractmethod
    def free_bytes(self) -> int:
        """Of the memory that the kernels use."""

    def wait(self) -> None:  # noqa: B027
        """Wait for work that the device has queued."""

    def packing_seconds(self, step: Step, layouts: Plan, written: Collection[str]) -> tuple[float, float]:
        """The time to pack the arguments at these places, and to unpack those among the outputs `written`."""
        arrays, totals = self.backend.arrays(self.inputs(step)), np.zeros(2)
        for place, layout in layouts.items():
            unpacks = any(is_within(output, place) for output in written)
            for array in arrays.get(place, ()):  # an allocation site has nothing to pack
                # The first time may compile.
                totals += np.min([self._round_trip(partial(layout.pack, array), unpacks) for _ in (1, 2)], 0)
        return float(totals[0]), float(totals[1])

    def _round_trip(self, pack: Callable[[], Any], unpacks: bool) -> tuple[float, float]:
        packing, packed = self._clocked(pack)
        return packing, self._clocked(getattr(packed, "unpack", None) or packed.copy)[0] if unpacks else 0.0

    def _clocked(self, work: Callable[[], T]) -> tuple[float, T]:
        self.wait()
        start = time.perf_counter()
        value = work()
        self.wait()
        return time.perf_counter() - start, value


class Backend(ABC):
    name: str
    """Its package, and what a result file calls it."""
    device: Device
    kind: str
    """The kind of kernel in a message, as in "blur is a numba kernel"."""
    export: tuple[str, str]
    """The language that suits its kernels, and a name for the file."""
    array_library, array_module = "NumPy", "np"
    """What its kernels' arrays are made with, and how code calls that."""
    fresh_start: int
    """Where in a page a newly allocated array begins."""
    only_strides = False
    """Whether its kernels take nothing but plain arrays."""

    @abstractmethod
    def accepts(self, kernel: Any) -> bool: ...

    def name_of(self, kernel: Any) -> str:
        """What a result calls a kernel that it accepts."""
        return kernel.__name__

    def kernel_from(self, value: Any, name: str) -> Any:
        """The kernel that a file's global `name` stands for, or None if it is not of this kind."""
        return value if self.accepts(value) else None

    def call_from(self, kernel: Any, given: Any) -> Call:
        """The call for what a file's `inputs()` returned."""
        return Call(kernel, tuple(given) if isinstance(given, tuple | list) else (given,))

    @abstractmethod
    def builtin(self, app: Builtin, shape: Shape, dtype: str) -> Any:
        """A built-in application's kernel, in the form that `bind` gives."""

    @abstractmethod
    def bind(self, call: Call) -> Binding:
        """Raises `InputError` if the arguments do not suit the kernel."""

    @abstractmethod
    def arrays(self, values: Mapping[str, Any]) -> dict[str, list[Any]]:
        """Every array among the arguments, by place. Several at one place must be alike."""

    @abstractmethod
    def describe(self, array: Any) -> Buffer | None:
        """None for an array that cannot have a layout. It still counts as an alias of others."""

    @abstractmethod
    def open(self, program: Program, timed: bool, terms: Terms, saved_trace: Path | None) -> Runner:
        """Refuses a program that would not fit in memory. `saved_trace` is a run's folder or trace file."""

    @abstractmethod
    def pack(
        self,
        kernel: Any,
        signature: Signature,
        layouts: Layouts,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> tuple[Any, ...]:
        """A call's arguments with a copy of each tuned array, in its layout carried to the array's extents.

        `kernel` is None for a result that was loaded from a file.
        """

    @abstractmethod
    def wrap(self, kernel: Any, signature: Signature, layouts: Layouts) -> Callable[..., Any]:
        """A function that is called like the kernel, on plain arrays or on what `pack` gave."""

    def rewritten(self, rewrites: Rewrites) -> "Backend":
        """The back end whose `wrap` also makes these changes to a kernel's code."""
        return self

    def call_text(self, function: str, arguments: Sequence[str]) -> str:
        """How a call is written, for the advice in a report."""
        return f"{function}({', '.join(arguments)})"

    def array_text(self, argument: str) -> str:
        """How an argument is written where `array_library` is to take it."""
        return argument

    def baselines(self, shapes: Mapping[str, Shape]) -> dict[str, Plan]:
        """Well-known plans by label, besides axis orders, padding and Morton order."""
        return {}

    @abstractmethod
    def detect_machine(self) -> Machine:
        """This machine's device, with typical costs."""

    @abstractmethod
    def calibrate(self, detected: Machine) -> Machine:
        """The machine with measured costs."""

    def caching(self, kernels: Sequence[Any]) -> Iterable[tuple[Advice, float]]:
        """For those that compile in each run and need not: how to keep their code, and the seconds saved."""
        return ()

    def libraries(self) -> list[str]:
        """The installed distributions, besides NumPy and numba, whose versions a result records."""
        return []


def _one_byte_a_line(array: np.ndarray) -> np.ndarray:
    """A view with a byte from each of the array's cache lines."""
    first_bytes = np.atleast_1d(np.asarray(array).getfield(np.uint8))
    ordered = first_bytes.transpose(np.argsort(-np.abs(first_bytes.strides)))
    return ordered[..., :: max(_LINE_BYTES // max(abs(ordered.strides[-1]), 1), 1)]


def _kind_of(array: Any) -> str:
    strides = getattr(array, "strides", None) or ()
    is_unaligned = any(stride % max(array.dtype.itemsize, 1) for stride in strides)
    elements = "records" if array.dtype.names else array.dtype
    return f"{array.ndim}-axis arrays of {'unaligned ' * is_unaligned}{elements}"
