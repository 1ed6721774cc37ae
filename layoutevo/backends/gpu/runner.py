"""A GPU program on this machine: what it does with its arrays, its trace, and its trials."""

import copy
import math
import operator
import time
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from layoutevo.backends.gpu import runtime
from layoutevo.backends.gpu.blocks import blocks_beside, changing, first_blocks
from layoutevo.backends.gpu.code import Code, is_array
from layoutevo.backends.gpu.packing import PACKER, by_memory
from layoutevo.backends.gpu.ptx.assembly import SharedArray
from layoutevo.backends.gpu.record import Recorder
from layoutevo.backends.gpu.trial import GpuTrial, checkable
from layoutevo.backends.gpu.variants import Variant, are_apart, restricted_pointers, swapped_threads
from layoutevo.backends.interface import (
    BRIEF_SECONDS,
    TRACE_FILE,
    Analysis,
    CacheSizes,
    Handover,
    Runner,
    Terms,
    Trial,
    Unusable,
)
from layoutevo.candidate import plan_key
from layoutevo.cuda.grids import Extents
from layoutevo.cuda.library import cupy
from layoutevo.digests import digest
from layoutevo.errors import InputError, KernelError
from layoutevo.handover.edit import Edit, NoEdit
from layoutevo.layout import Plan, format_shape
from layoutevo.packed.gpu.methods import OnDevice
from layoutevo.packed.gpu.plain import as_cupy, copy_alike, is_whole_allocation, marked_as_packed
from layoutevo.program import Buffer, Launch, Place, Program, Step
from layoutevo.program.model import axes_by_buffer
from layoutevo.program.obstacle import Obstacle
from layoutevo.program.rewrite import RewriteKind, Rewrites, block_in, in_blocks_of, without_kind
from layoutevo.records import decode, encode
from layoutevo.rewriting.interface import Allele, Survey
from layoutevo.trace.model import GpuRecording, GpuTrace

_STATIC_SHARED_BYTES = 48 << 10  # what any GPU lets a block declare
_SHARED_DTYPES = {1: "uint8", 2: "uint16", 4: "uint32", 8: "uint64", 16: "complex128"}
_LAUNCH_ROUNDS = 5  # the quickest launch counts, since a busy host can hold up any one for milliseconds
_LEAST_HOPE = 1.05  # enough to keep a rewrite among the genes
_SECONDS_FOR_A_GUESS = 2e-3  # for timings that enter no proof, as of which blocks are worth a race


class GpuRunner(Runner):
    """With `saved_trace`, from an earlier run, no GPU is needed unless layouts are `timed`.

    The runners of rewritten kernels are copies, which share its inputs, its code and its recorders.
    """

    backend: Any

    def __init__(
        self, backend: Any, program: Program, terms: Terms, saved_trace: Path | None, timed: bool
    ) -> None:
        super().__init__(backend, program, terms)
        self._inputs: dict[str, dict[str, Any]] = {}
        self._codes: dict[str, Code] = {}
        self._recorders: dict[Hashable, Recorder] = {}
        self._original: GpuRunner | None = None
        self._is_safe: dict[Extents, bool] = {}
        self._good_blocks: list[Extents] = []
        self._callables: dict[Hashable, Any] = {}
        self._launching: dict[str, float] = {}
        self._timed, self._identity = timed, self._identity_as_given()
        self._saved: GpuRecording | None = None
        if saved_trace is not None:
            self._saved = GpuRecording.load(saved_trace, self._identity, self._builds(), backend.digest_since)

    def analyse(self) -> Analysis:
        if self._saved and not self._timed:
            return self._saved_analysis(self._saved)
        program, fixed, fixed_block = self.program, {}, None
        for step in self.program.steps:
            self._refuse_strays(step)
            shared = {place: _buffer_for(one) for place, one in self.code(step).shared.items()}
            program = program.with_allocations(step.name, {p: one for p, one in shared.items() if one})
        for step in program.steps:
            code, values = self.code(step), self._on_device(step)
            # Trials run on copies, and what lies past a copy may be any array of the caller's.
            if views := [at for at in step.arrays if at in values and not is_whole_allocation(values[at])]:
                self._recorder(step).refuse_overruns(views)
            for place, name in step.arrays.items():
                if found := code.obstacle(place, values.get(place)):
                    fixed[name] = found
            if self._is_cooperative(step) and first_blocks(code.launches):
                fixed_block = Obstacle(f"the threads of {step.name} work together")
        room = min(map(self._shared_room, program.steps))
        return Analysis(program, fixed, shared_room=room, fixed_block=fixed_block)

    def digests(self) -> dict[str, str]:
        """How a kernel is built has an entry of its own, which files of the first release lack."""
        both = {step.name: self.backend.digests(step) for step in self.program.steps}
        builds = {f"{name} options": build for name, (_, build) in both.items() if build}
        return {name: code for name, (code, _) in both.items()} | builds

    def traces(self, cache_sizes: CacheSizes, seconds: float, folder: Path | None = None) -> list[GpuTrace]:
        steps, fixed = self.analysis.program.steps, self.analysis.fixed
        traces = self._saved.traces if self._saved else [self._recorder(step).trace() for step in steps]
        for step in [] if self._saved else steps:
            overrun = Obstacle("the kernel reads or writes past its end", traced=True)
            fixed |= {step.arrays[place]: overrun for place in self._recorder(step).overrun}
        if folder:
            plain = {name: str(obstacle) for name, obstacle in fixed.items()}
            shared = [
                {p: encode(s.buffers[n]) for p, n in s.arrays.items() if Place.of(p).is_site} for s in steps
            ]
            axes = axes_by_buffer([step.signature for step in steps])
            GpuRecording(traces, self._identity, self._builds(), plain, shared, axes).save(
                folder / TRACE_FILE
            )
        return traces

    def inputs(self, step: Step) -> dict[str, Any]:
        return _each_array_once(self._on_device(step), checkable)

    def arguments(self, step: Step, plan: Plan) -> dict[str, Any]:
        given, (layouts, _) = self._on_device(step), by_memory(step.layouts(plan))
        others = {name: value for name, value in given.items() if name not in layouts}
        return given | _each_array_once(others, copy_alike) | _packed(layouts, given)

    def prepare(self, step: Step, plan: Plan) -> GpuTrial:
        # As in `result.wrap`, only the shapes that the plan is for are constants.
        tuned = all(buffer.shape == self.program.buffers[name].shape for name, buffer in step.buffers.items())
        shared = {place: layout.scheme for place, layout in by_memory(step.layouts(plan))[1].items()}
        arguments = self.arguments(step, plan)
        trial = self._trial(
            step,
            arguments,
            lambda: self._code_to_launch(step, arguments).laid_out(arguments, shared, tuned),
            plan,
        )
        trial.use_block(self.block)
        return trial

    def in_plain_arrays(self, step: Step, plan: Plan) -> Trial:
        """The kernel as it is, on CuPy arrays with a plan's strides. May raise `Unusable`."""
        arguments = {name: _as_strided(value) for name, value in self.arguments(step, plan).items()}
        trial = self._trial(step, arguments, lambda: self.code(step).as_written(arguments), plan)
        trial.least_seconds = self._seconds_to_launch(step)
        trial.use_block(self.block)
        return trial

    @property
    def has_wrapper(self) -> bool:  # type: ignore[override]
        return all(self.code(step).kernel is not None for step in self.program.steps)

    def as_called(self, step: Step, plan: Plan, packs: bool) -> GpuTrial:
        if self.code(step).kernel is None:  # nobody calls a built-in application
            return self.prepare(step, plan)
        least = self._seconds_to_launch(step)
        trial = self._called(step, plan, packs)
        trial.least_seconds = least
        return trial

    def with_block_alone(self, step: Step) -> Trial:
        """The user's own kernel, for a call that an edit leaves as it is but for its block."""
        trial = self.rewritten(()).as_called(step, {}, packs=False)
        trial.use_block(self.block)
        return trial

    @property
    def block(self) -> Extents:
        return block_in(self.backend.rewrites)

    def variant(self, step: Step) -> Variant:
        return self.code(step).allowed(Variant.of(self.backend.rewrites, step.name))

    def _code_to_launch(self, step: Step, arguments: Mapping[str, Any]) -> Code:
        """The variant that the wrapper would choose."""
        code = self.code(step)
        widest = max(one.with_block(self.block).grid for one in code.launches)
        written = [n for n, name in enumerate(arguments) if code.is_written(name)]
        return code.as_variant(self.variant(step).for_launch(widest, [*arguments.values()], written))

    def rewritten(self, rewrites: Rewrites) -> "GpuRunner":
        original = self._original or self
        if not rewrites:
            return original
        runner = copy.copy(original)
        runner.backend, runner._original, runner._saved = self.backend.rewritten(rewrites), original, None
        runner._compiled = set()
        return runner

    def applicable(self, rewrites: Rewrites) -> Rewrites:
        block = block_in(rewrites)
        return (
            rewrites
            if not block or self._stays_in_range(block)
            else without_kind(rewrites, RewriteKind.BLOCK)
        )

    def survey(self, step: Step, kinds: Collection[RewriteKind]) -> Survey:
        """A launch is brief, so each hope is a timing. With another block or layout it may gain more."""
        code, rewrites, obstacles = self.code(step), [], []
        threads = [[*map(operator.mul, (*one.grid, 1), (*one.block, 1))] for one in code.launches]
        if RewriteKind.THREADS in kinds and all(min(one[:2]) > 1 for one in threads):
            why = code.thread_obstacle
            obstacles += [replace(why, line=why.line or code.line)] if why else []
            rewrites += [] if why else [swapped_threads(step.kernel_name, code.line)]
        values = step.values()
        written = [n for n, name in enumerate(values) if code.is_written(name)]
        if RewriteKind.RESTRICT in kinds and are_apart([*values.values()], written) and code.may_restrict:
            rewrites.append(restricted_pointers(step.kernel_name, code.line))
        alleles, given = [], self._guessed_seconds(step, self.prepare(step, {})) if rewrites else 0
        for one in rewrites:
            with suppress(Unusable, KernelError):
                seconds = self._guessed_seconds(step, self.rewritten((one,)).prepare(step, {}))
                alleles.append(Allele(one, max(given / seconds, _LEAST_HOPE)))
        return Survey(tuple(alleles), tuple(obstacles))

    def _guessed_seconds(self, step: Step, trial: GpuTrial) -> float:
        return trial.back_to_back(self._written(step), _SECONDS_FOR_A_GUESS)

    def _seconds_to_launch(self, step: Step) -> float:
        """The user's own kernel, from Python. We launch sooner than numba does, which is no layout's gain."""
        if step.name not in self._launching and self.code(step).kernel is not None:
            trial = self.rewritten(())._called(step, {}, packs=False)
            rounds = (self._guessed_seconds(step, trial) for _ in range(_LAUNCH_ROUNDS))
            is_brief = all(seconds < BRIEF_SECONDS for seconds in rounds)
            self._launching[step.name] = trial.host_seconds if is_brief else 0.0
        return self._launching.get(step.name, 0.0)

    def _written(self, step: Step) -> list[str]:
        return [
            at
            for at, one in self._on_device(step).items()
            if is_array(one) and self.code(step).is_written(at)
        ]

    def _called(self, step: Step, plan: Plan, packs: bool) -> GpuTrial:
        layouts = {place: plan[name] for place, name in step.arrays.items() if name in plan}
        key = step.name, plan_key(layouts), (rewrites := self.backend.rewrites), packs

        def trial() -> GpuTrial:
            arguments = self.arguments(step, {} if packs else plan)
            if not layouts:  # as `pack` gives them under `keep`
                arguments = _each_array_once(arguments, marked_as_packed)
            called = _Called(self.code(step), self._callables[key], arguments, bool(self.block))
            return self._trial(step, arguments, lambda: called, plan)

        if key not in self._callables:
            start = time.monotonic()
            wrapper = self.backend.wrap(self.code(step).kernel, step.signature, layouts)
            self._callables[key] = wrapper if layouts or rewrites else wrapper.as_given
            trial().call()  # which compiles
            self.compiling += time.monotonic() - start
        return trial()

    def handovers(self, plan: Plan) -> Iterator[Handover]:
        """A kernel with no edit, as in a notebook, may still take plain arrays with the plan's strides."""
        try:
            yield from self.backend.handovers(self, plan)
        except NoEdit:
            is_strided = all(
                one.strides and not self.program.buffers[name].shared for name, one in plan.items()
            )
            if is_strided and not any(any(self.variant(step)) for step in self.program.steps):
                yield _PlainStrides(self, plan)
            raise

    @cached_property
    def _free_steps(self) -> list[Step]:
        """Those whose blocks may change. One block serves them all."""
        steps = [step for step in self.analysis.program.steps if first_blocks(self.code(step).launches)]
        return [] if any(map(self._is_cooperative, steps)) else steps

    @property
    def has_other_blocks(self) -> bool:  # type: ignore[override]
        return bool(self._free_steps)

    def quickest_blocks(self, plan: Plan) -> Iterator[Allele]:
        """It climbs from the best of a coarse choice. A slow kernel goes through that choice only once."""
        trials = [(step, self.prepare(step, plan)) for step in self.program.steps]
        launches = [one for step in self._free_steps for one in self.code(step).launches]

        def seconds_with(block: Extents) -> float:
            for _, trial in trials:
                trial.use_block(block)
            try:
                return sum(step.weight * self._guessed_seconds(step, trial) for step, trial in trials)
            except KernelError:  # the kernel has too many registers for this block
                return math.inf

        given, seconds = seconds_with(()), dict[Extents, float]()
        is_slow = given > _SECONDS_FOR_A_GUESS * sum(step.weight for step, _ in trials)
        blocks = [*self._good_blocks] if is_slow and self._good_blocks else first_blocks(launches)
        while blocks := [
            one for one in dict.fromkeys(blocks) if one not in seconds and self._stays_in_range(one)
        ]:
            seconds |= {block: seconds_with(block) for block in blocks}
            blocks = changing(launches, blocks_beside(min(seconds, key=seconds.__getitem__)))
        ranked = sorted(seconds, key=seconds.__getitem__)
        self._good_blocks += [*ranked[:1], *(one.block for one in launches)]
        return (
            Allele(in_blocks_of(block), given / seconds[block])
            for block in ranked
            if seconds[block] < given and self._makes_the_same_stores(block)
        )

    def _steps_to_check(self) -> list[Step]:
        """The very same threads, each of which sees only its own number, need no check."""
        return [step for step in self._free_steps if any(one.grid_for for one in self.code(step).launches)]

    def _stays_in_range(self, block: Extents) -> bool:
        if block not in self._is_safe:
            self._is_safe[block] = all(
                self.rewritten(())
                ._recorder(step)
                .stays_in_range([one.with_block(block) for one in self.code(step).launches])
                for step in self._steps_to_check()
            )
        return self._is_safe[block]

    def packing_seconds(self, step: Step, layouts: Plan, written: Collection[str]) -> tuple[float, float]:
        """All at once, since merged arrays share the making of their storage."""
        arrays, layouts, rounds = self._on_device(step), by_memory(layouts)[0], []
        for _ in range(2):  # the first may compile
            packing, packed = self._clocked(lambda: _packed(layouts, arrays))
            unpacking = sum(
                self._clocked(array.unpack)[0] for name, array in packed.items() if name in written
            )
            rounds.append((packing, unpacking))
            del packed
        return min(packing for packing, _ in rounds), min(unpacking for _, unpacking in rounds)

    def code(self, step: Step) -> Code:
        if step.name not in self._codes:
            self._codes[step.name] = self.backend.code_of(step, self._on_device(step))
        return self._codes[step.name]

    def source_lines(self, step: Step, file: str) -> list[str]:
        """CUDA C lies in no file."""
        source = getattr(step.kernel, "source", None)
        return source.splitlines() if source else super().source_lines(step, file)

    def reordering(self, step: Step) -> str:
        if self.code(step).may_round:
            return "fast math"
        return "atomics" if any(one.has_atomics for one in self.code(step).assemblies) else ""

    def free_bytes(self) -> int:
        return runtime.free_bytes()

    def wait(self) -> None:
        cupy().cuda.get_current_stream().synchronize()

    def _on_device(self, step: Step) -> dict[str, Any]:
        if step.name not in self._inputs:
            cupy().cuda.runtime.deviceSynchronize()  # the caller may have work on other streams
            self._inputs[step.name] = _each_array_once(step.values(), as_cupy)
        return self._inputs[step.name]

    def _trial(self, step: Step, arguments: dict[str, Any], load: Callable[[], Any], plan: Plan) -> GpuTrial:
        code, start = self.code(step), time.monotonic()
        try:
            return GpuTrial(load(), code.launches, arguments, self.limit, code.is_repeatable)
        except InputError as error:
            if not (plan or self.backend.rewrites):
                raise
            raise Unusable(str(error).splitlines()[0].rstrip(".:")) from None
        finally:
            self.compiling += time.monotonic() - start

    def _recorder(self, step: Step) -> Recorder:
        """`__restrict__` leaves the accesses much as they were, and so shares the trace."""
        variant = self.variant(step)._replace(restricts=False)
        if (step.name, variant) not in self._recorders:
            given, code = self._on_device(step), self.code(step).as_variant(variant)
            recorder = Recorder(step, code, lambda: _each_array_once(given, copy_alike), self.limit)
            self._recorders[step.name, variant] = recorder
        return self._recorders[step.name, variant]

    def _refuse_strays(self, step: Step) -> None:
        """Such a pointer may lead to the caller's own memory."""
        for assembly in self.code(step).assemblies:
            if stores := [stray.instruction for stray in assembly.reach.strays if stray.writes]:
                raise KernelError(
                    f"On line {stores[0].line.rpartition(':')[2]}, {step.name} writes through a pointer that "
                    "is no argument, so tuning could change your data. Write to the array as an argument."
                )

    def _makes_the_same_stores(self, block: Extents) -> bool:
        """The output check cannot tell that a store is missing if the array held its value already."""
        recorders = map(self.rewritten(())._recorder, self._steps_to_check())
        return all(one.checksum_of_stores(block) == one.checksum_of_stores(()) for one in recorders)

    def _is_cooperative(self, step: Step) -> bool:
        return any(assembly.thread_obstacle for assembly in self.code(step).assemblies)

    def _shared_room(self, step: Step) -> int:
        """Dynamic shared memory counts unless it passes the limit alone, which the user then has raised."""
        code = self.code(step)
        dynamic = max(one.shared_mem for one in code.launches)
        taken = max(assembly.shared_bytes for assembly in code.assemblies)
        return _STATIC_SHARED_BYTES - taken - dynamic * (taken + dynamic <= _STATIC_SHARED_BYTES)

    def _saved_analysis(self, saved: GpuRecording) -> Analysis:
        program = self.program
        for step, shared in zip(self.program.steps, saved.shared):
            program = program.with_allocations(step.name, decode(dict[str, Buffer], shared))
        return Analysis(program, {name: Obstacle(reason) for name, reason in saved.plain.items()})

    def _builds(self) -> str:
        return digest(self.backend.digests(step)[1] for step in self.program.steps)

    def _identity_as_given(self) -> str:
        arrays = ", ".join(f"{n} {format_shape(b.shape)} {b.dtype}" for n, b in self.program.buffers.items())
        codes = [self.backend.digests(step)[0] for step in self.program.steps]
        return f"{self.program.name} ({arrays}; code {digest(codes)[:8]})"


class _Called(NamedTuple):
    """The user's kernel or a wrapper, which look after the kernel's variables themselves."""

    code: Code
    function: Any
    arguments: Mapping[str, Any]
    chooses_block: bool  # which it can only if it is given the grid as a function

    def take_state(self) -> None:
        pass

    def bound(self, launch: Launch) -> Callable[[], None]:
        grid: Any = launch.grid_for if self.chooses_block and launch.grid_for else launch.grid
        return self.code.called(self.function, replace(launch, grid=grid), self.arguments)


def _packed(layouts: Plan, values: Mapping[str, Any]) -> dict[str, Any]:
    copies = PACKER.copies({place: layout.scheme for place, layout in layouts.items()}, values).arguments
    for place, layout in layouts.items():
        copies[place].layout = layout
    return {place: copies[place] for place in layouts}


class _PlainStrides(Handover):
    """A strided plan needs no edit where the caller can pass plain arrays with those strides."""

    only_strides = True

    def __init__(self, runner: GpuRunner, plan: Plan) -> None:
        self.edit, self.usage, self._runner, self._plan = Edit({}), (), runner, plan

    def trial(self, step: Step) -> Trial:
        return self._runner.in_plain_arrays(step, self._plan)


def _buffer_for(array: SharedArray) -> Buffer | None:
    dtype, axes = _SHARED_DTYPES.get(array.itemsize), tuple(range(len(array.shape)))
    return Buffer(array.shape, dtype, axes, start=0, site=array.line, shared=True) if dtype else None


def _as_strided(value: Any) -> Any:
    """A packed array of a strided layout as the CuPy array that it is."""
    if not isinstance(value, OnDevice):
        return value
    strides = [step * value.itemsize for step in value.layout.strides]
    return cupy().ndarray(value.shape, value.dtype, value.storage.data, strides)


def _each_array_once(values: dict[str, Any], convert: Callable[[Any], Any]) -> dict[str, Any]:
    """An array that is passed twice stays one array."""
    distinct = {id(value): value for value in values.values() if is_array(value)}
    converted = {key: convert(value) for key, value in distinct.items()}
    return {name: converted.get(id(value), value) for name, value in values.items()}
