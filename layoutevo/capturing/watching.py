"""Watching every call of a numba function from Python, whoever makes it.

All such functions have one class, so giving that class a `__call__` of ours sees those in libraries too.
"""

import inspect
import math
import os
import sys
import threading
import traceback
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from time import perf_counter
from typing import Any, NoReturn
from unittest.mock import patch

import numpy as np
from numba.core import event
from numba.core.registry import CPUDispatcher

from layoutevo.backends.copies import copy_arguments
from layoutevo.backends.gpu.cuda_c.program import by_value
from layoutevo.capturing.calls import Captured, Sample, Series, described
from layoutevo.capturing.kernels import (
    LOOPED_CLASSES,
    is_the_programs,
    kernel_called,
    looped_call,
    outside_numba,
)
from layoutevo.capturing.launches import (
    arrays_of,
    copied_for_a_launch,
    cuda_dispatcher_class,
    installed_cupy,
    is_cuda_kernel,
)
from layoutevo.capturing.memory import variables_of
from layoutevo.capturing.raw_kernels import listen
from layoutevo.cuda.library import cupy, is_capturing
from layoutevo.errors import InputError, brief
from layoutevo.packed.containers import arrays_in, holds_packed, is_container, memory_in
from layoutevo.packed.objects import sealed
from layoutevo.program.identity import View
from layoutevo.program.spans import Span

_CALL = CPUDispatcher.__call__
_SETTINGS = frozenset((bool, int, str, np.bool_, np.int32, np.int64))
# Together these bound the copies, however long the program runs.
_MOST_SETTINGS, _MOST_SERIES_OF_A_KERNEL, _MOST_SAMPLES = 3, 4, 48
_FOLLOWED_CALLS, _SPACING = 32, 7  # of a series; after them, ever fewer show which array goes where
_BRIEF_SECONDS, _BRIEF_CALLS = 1e-4, 500  # of such calls, after so many, only some are looked at
_ONE_IN = 61  # a prime, so that a cycle of calls is seen whole
_MOST_DISPATCHERS = 512
_ADDRESS_BITS = 64
_watching = threading.Lock()


class Stopped(BaseException):
    """Ends a program whose calls have been watched for long enough."""


@contextmanager
def capture(calls: int | None = None, seconds: float | None = None) -> Iterator[Captured]:
    """Watch the numba calls that a `with` block makes, and keep a copy of each kernel's arguments.

    Pass what it yields to `evolve`. The watch ends after so many `calls` or `seconds`; the block goes on.
    """
    with watch(captured := Captured(), calls, seconds, stops=False):
        yield captured


@contextmanager
def watch(captured: Captured, calls: int | None, seconds: float | None, stops: bool) -> Iterator[None]:
    """If it `stops` the program, the first call past a limit raises `Stopped`."""
    for limit in (calls, seconds):
        if limit is not None and not (isinstance(limit, int | float | np.number) and limit > 0):
            raise InputError(f"The limit {brief(limit)} is not a positive number. Give one, or leave it out.")
    cuda_class = cuda_dispatcher_class()
    if not _watching.acquire(blocking=False):
        raise InputError("Calls are being captured already. Use one capture at a time.")
    watcher = _Watcher(captured, calls or math.inf, seconds or math.inf, stops)
    launch = cuda_class and cuda_class.call
    try:
        with event.install_listener("numba:compiler_lock", watcher.compiler), ExitStack() as stack:
            for kind in (getattr(import_module(module), name) for module, name in LOOPED_CLASSES.items()):
                stack.enter_context(patch.object(kind, "__call__", watcher.looping(kind.__call__)))
            if library := installed_cupy():
                stack.callback(listen(library, watcher.raw_launch))
            CPUDispatcher.__call__ = watcher.method()  # type: ignore[method-assign]
            if cuda_class:
                cuda_class.call = watcher.launching(launch)
            yield
    finally:
        del CPUDispatcher.__call__
        if cuda_class:
            cuda_class.call = launch
        watcher.close()
        _watching.release()


class _Unwatched(CPUDispatcher):
    """What a brief function of no arrays becomes, since any watch would take longer than it does."""

    __call__ = _CALL


class _CompilerClock(event.Listener):
    def __init__(self) -> None:
        self.seconds, self._since, self._depth = 0.0, 0.0, 0

    def on_start(self, _: Any) -> None:
        self._since, self._depth = self._since if self._depth else perf_counter(), self._depth + 1

    def on_end(self, _: Any) -> None:
        self._depth = max(self._depth - 1, 0)
        self.seconds += 0 if self._depth else perf_counter() - self._since


@dataclass(slots=True)
class _Kernel:
    """`skips` counts down the calls that pass unseen, and each that is seen stands for `weight`."""

    is_the_programs: bool
    series: dict[Hashable, Series]
    skips: int = 0
    weight: int = 1


class _Watcher:
    def __init__(self, captured: Captured, calls: float, seconds: float, stops: bool) -> None:
        self.captured, self.compiler, self._start = captured, _CompilerClock(), perf_counter()
        self._most, self._end, self._stops = calls, self._start + seconds, stops
        self._by_code: dict[Any, _Kernel] = {}
        self._by_dispatcher: dict[Any, _Kernel] = {}
        self._unwatched: list[Any] = []
        self._blocks: dict[Hashable, int] = {}
        self._locks, self._samples = defaultdict[int, Any](threading.RLock), 0
        self._has_raised = False

    def method(self) -> Any:
        known, captured, most = self._by_dispatcher, self.captured, self._most

        def call(dispatcher: Any, /, *args: Any, **kwargs: Any) -> Any:
            kernel = known.get(dispatcher) or self._kernel_of(dispatcher)
            if kernel.skips and captured.count < most:
                kernel.skips -= 1
                captured.count += 1
            elif kernel.is_the_programs and not self._is_over():
                run = partial(_CALL, dispatcher, *args, **kwargs)
                return self._seen(kernel, *kernel_called(dispatcher, args), kwargs, run)
            return _CALL(dispatcher, *args, **kwargs) if kwargs else _CALL(dispatcher, *args)

        return call

    def looping(self, usual: Any) -> Any:
        """The same for ufuncs and stencils."""

        def call(callee: Any, /, *args: Any, **kwargs: Any) -> Any:
            run = partial(usual, callee, *args, **kwargs)
            if found := looped_call(callee, args, kwargs):
                kernel = self._kernel_of(found[0])
                if kernel.is_the_programs and not self._is_over():
                    kernel.weight = 1
                    return self._seen(kernel, found[0], (), found[1], run)
            return run()

        return call

    def launching(self, launch: Any) -> Any:
        """The same for numba.cuda."""

        def call(dispatcher: Any, args: tuple[Any, ...], settings: Any) -> Any:
            compiled = len(dispatcher.overloads)
            given = settings.griddim, settings.blockdim, settings.sharedmem
            run = partial(launch, dispatcher, args, settings)
            self._launched(dispatcher, run, args, given, lambda: len(dispatcher.overloads) > compiled)

        return call

    def raw_launch(self, kernel: Any, run: Callable[[], None], args: tuple[Any, ...], settings: Any) -> None:
        is_new = kernel.py_func.__code__ not in self._by_code
        self._launched(kernel, run, tuple(map(by_value, args)), settings, lambda: is_new)

    def _launched(
        self,
        dispatcher: Any,
        run: Callable[[], Any],
        args: Any,
        settings: Any,
        has_compiled: Callable[[], bool],
    ) -> None:
        """Each launch is waited for, so that its time is known. That would break the recording of a graph."""
        kernel, (grid, block, shared_mem) = self._kernel_of(dispatcher), settings
        if not kernel.is_the_programs or self._is_over() or is_capturing():
            return run()
        wait = cupy().cuda.runtime.deviceSynchronize
        wait()
        series, sample = self._noted(kernel, dispatcher, args, {}, (tuple(block), shared_mem))
        if sample and not sample.launch:
            sample.launch = grid, block, 0, shared_mem
        start = perf_counter()
        run()
        queued = perf_counter() if has_compiled() else start
        wait()
        self.compiler.seconds += queued - start
        return _count(series, sample, 1, perf_counter() - queued)

    def _kernel_of(self, dispatcher: Any) -> _Kernel:
        """Closures of one function count as one kernel, since a program may make any number of them."""
        kernel = self._by_code.setdefault(
            dispatcher.py_func.__code__, _Kernel(is_the_programs(dispatcher), {})
        )
        if len(self._by_dispatcher) < _MOST_DISPATCHERS:
            self._by_dispatcher[dispatcher] = kernel
        return kernel

    def close(self) -> None:
        for dispatcher in self._unwatched:
            dispatcher.__class__ = CPUDispatcher
        if not self.captured.was_stopped:
            self._note_times()

    def _note_times(self) -> None:
        self.captured.seconds, self.captured.compiling = perf_counter() - self._start, self.compiler.seconds

    def _is_over(self) -> bool:
        captured = self.captured
        is_past = captured.count >= self._most or (captured.count and perf_counter() > self._end)
        if is_past and not captured.was_stopped:
            captured.was_stopped = True
            self._note_times()
        if is_past and self._stops:
            self._stop()
        return captured.was_stopped

    def _stop(self) -> NoReturn:
        """A program that has caught the first `Stopped` gets the next in its handler as well."""

        def at_next_line(frame: Any, what: str, _: Any) -> Any:
            if what == "line":
                raise Stopped
            return at_next_line

        if self._has_raised:
            for frame, _ in traceback.walk_stack(sys._getframe(2)):
                if not frame.f_globals.get("__name__", "").startswith("layoutevo."):
                    frame.f_trace = at_next_line
                elif frame.f_globals is not globals():
                    break
            sys.settrace(lambda *_: None)
        self._has_raised = True
        raise Stopped

    def _seen(
        self,
        kernel: _Kernel,
        dispatcher: Any,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        run: Callable[[], Any],
    ) -> Any:
        (series, sample), weight = self._noted(kernel, dispatcher, args, kwargs), kernel.weight
        compiling, start = self.compiler.seconds, perf_counter()
        returned = run()
        _count(series, sample, weight, max(perf_counter() - start - (self.compiler.seconds - compiling), 0))
        if series.count >= _BRIEF_CALLS:
            self._ease_off(kernel, dispatcher, series)
        return returned

    def _noted(
        self,
        kernel: _Kernel,
        dispatcher: Any,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        launch: Any = (),
    ) -> tuple[Series, Sample | None]:
        """The series of a call that is about to be made, and the sample that stands for it."""
        values = (*args, *kwargs.values()) if kwargs else args
        with self._locks[os.getpid()]:  # a forked child must not wait for its parent's threads
            self.captured.count += 1
            series = self._series(kernel, dispatcher, (dispatcher, launch, *map(_size_class, values)))
            setting: Hashable = (
                () if series.has_many_settings else tuple([v for v in values if type(v) in _SETTINGS])
            )
            is_followed = series.count >= series.next_followed
            if is_followed or (setting not in series.samples and not series.obstacle):
                setting = self._follow(series, setting, args, kwargs)
                series.next_followed = series.count + series.count // _FOLLOWED_CALLS * _SPACING
            series.last = self.captured.count, perf_counter() - self.compiler.seconds - self.captured.copying
            if series.count and not series.second[0]:
                series.second = series.last
            return series, series.samples.get(setting)

    def _series(self, kernel: _Kernel, dispatcher: Any, key: Hashable) -> Series:
        """Past the limit, the calls of further sizes are counted together, with no sample."""
        if key not in kernel.series and len(kernel.series) >= _MOST_SERIES_OF_A_KERNEL:
            key = None
        if key not in kernel.series:
            obstacle = "" if key else f"it has more than {_MOST_SERIES_OF_A_KERNEL} kinds of call"
            kernel.series[key] = Series(dispatcher, {}, obstacle=obstacle)
            self.captured.series.append(kernel.series[key])
        return kernel.series[key]

    def _ease_off(self, kernel: _Kernel, dispatcher: Any, series: Series) -> None:
        is_brief = all(one.seconds < _BRIEF_SECONDS * one.count for one in kernel.series.values())
        kernel.skips, kernel.weight = (_ONE_IN - 1, _ONE_IN) if is_brief else (0, 1)
        has_arrays = any(one.arrays for one in kernel.series.values())
        is_counted = self._most < math.inf or self._end < math.inf
        if is_brief and not has_arrays and not is_counted and type(dispatcher) is CPUDispatcher:
            dispatcher.__class__, series.is_cut_short = _Unwatched, True
            self._unwatched.append(dispatcher)

    def _follow(self, series: Series, setting: Hashable, args: Any, kwargs: Any) -> Hashable:
        """Note which array goes where, and copy the arguments if they are the first of their setting."""
        try:
            values = inspect.signature(series.kernel.py_func).bind(*args, **kwargs).arguments
        except TypeError:  # the call will say so
            return setting
        values = {name: sealed(value) for name, value in values.items()}
        arrays = arrays_of(series.kernel, values)
        if any(hasattr(array, "plain_strides") for _, array in arrays) or holds_packed((*values.values(),)):
            series.obstacle = "its arrays are packed already"
            return setting
        series.arrays = series.arrays or {place: described(array) for place, array in arrays}
        caller = sys._getframe(4 + 2 * is_cuda_kernel(series.kernel))  # a launch has frames of its own
        for place, array in arrays:
            self.captured.roles.add(array, [(series, place), *variables_of(array, outside_numba(caller))])
        if setting in series.samples or series.obstacle:
            return setting
        if len(series.samples) == _MOST_SETTINGS:  # one of them counts steps
            latest = [*series.samples.values()][-1]
            latest.count, latest.seconds = series.count, series.seconds
            series.samples, series.has_many_settings = {(): latest}, True
            self._samples -= _MOST_SETTINGS - 1
            return ()
        self._sample(series, setting, values)
        return setting

    def _sample(self, series: Series, setting: Hashable, values: dict[str, Any]) -> None:
        start, copies = perf_counter(), copy_arguments
        memory = [pair for name, value in values.items() for pair in memory_in(value, name)]
        if is_cuda_kernel(series.kernel):
            copies, memory = copied_for_a_launch, arrays_of(series.kernel, values)  # type: ignore[assignment]
        try:
            if self._samples >= _MOST_SAMPLES:
                raise InputError(f"only the first {_MOST_SAMPLES} kinds of call are copied")
            series.samples[setting] = Sample(copies(values), self._views(memory))
            self._samples += 1
        except (InputError, MemoryError) as error:
            series.obstacle = str(error).rstrip(".") or "there was no memory for a copy of its arguments"
        self.captured.copying += perf_counter() - start

    def _views(self, memory: list[tuple[str, Any]]) -> dict[str, tuple[View, ...]]:
        """Parts of one block of memory count as overlapping only within a call, since each packs its own."""
        blocks: dict[int, list[tuple[str, View]]] = defaultdict(list)
        for place, array in memory:
            blocks[self.captured.roles.number(array)].append((place, View.of(array)))
        views: dict[str, tuple[View, ...]] = {}
        for number, parts in blocks.items():
            start = self._blocks.setdefault((number, frozenset(view for _, view in parts)), len(self._blocks))
            for place, view in parts:
                views[place] = (*views.get(place, ()), _moved(view, start << _ADDRESS_BITS))
        return views


def _moved(view: View, by: int) -> View:
    """Real addresses are used again once an array is freed. Places in a file are not."""
    spans = (one if one.file else Span(one.low + by, one.high + by) for one in view.spans)
    return view._replace(address=view.address + by, spans=tuple(spans))


def _count(series: Series, sample: Sample | None, weight: int, seconds: float) -> None:
    for tally in (series, sample) if sample else (series,):
        tally.count += weight
        tally.seconds += weight * seconds


def _size_class(value: Any) -> Hashable:
    if isinstance(value, np.ndarray) or hasattr(type(value), "__cuda_array_interface__"):
        return value.ndim, value.dtype, int(value.size).bit_length()
    if is_container(value):
        return frozenset((place, _size_class(array)) for place, array in arrays_in(sealed(value)))
    return value if isinstance(value, CPUDispatcher) else None
