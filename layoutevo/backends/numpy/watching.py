"""Following Python code from statement to statement, into the libraries to which it hands its arrays."""

import ast
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from time import perf_counter
from types import FrameType
from typing import Any

from numba.core import event

from layoutevo.backends.numpy.arrays import wait_for_the_gpu
from layoutevo.backends.numpy.source import definition_of, positions_in, real_path, start_of, statements_in
from layoutevo.backends.numpy.statements import Statement
from layoutevo.backends.numpy.tape import Tally, Tape

_UNFOLLOWED = {"numpy", "cupy", "cupyx", "numba", "llvmlite", "layoutevo", *sys.stdlib_module_names}
_FINALIZERS = ("weakref", Tape.__module__)  # they run as a call frees its arguments, and are not its callee
_RECORDED_RUNS, _BRIEF_SECONDS = (
    4,
    0.002,
)  # a brief statement is recorded so often, since its turns may differ
# Where so many statements run in so short a time, following them would slow the program, and so it rests.
_DENSE_STATEMENTS, _DENSE_SECONDS, _REST_SECONDS = 2000, 0.02, 0.1


@contextmanager
def watch_numpy(
    tape: Tape, is_own: Callable[[str], bool], spent: Callable[[float], None] | None = None
) -> Iterator[None]:
    """Fill a tape with what this thread does. `is_own` says of a file whether it is the user's.

    `spent` hears of the seconds that go into that.
    """
    watcher = _Watcher(tape, is_own, spent)
    with ExitStack() as stack:
        stack.enter_context(event.install_listener("numba:compiler_lock", watcher))
        if watcher.has_timer:
            stack.callback(signal.signal, signal.SIGVTALRM, signal.signal(signal.SIGVTALRM, watcher.wake))
            stack.callback(signal.setitimer, signal.ITIMER_VIRTUAL, 0)
        stack.callback(sys.settrace, sys.gettrace())
        start = perf_counter()
        sys.settrace(watcher.called)
        try:
            yield
        finally:
            tape.seconds += perf_counter() - start - watcher.seconds


class _Watcher(event.Listener):
    """`seconds` is what its own work has taken."""

    def __init__(self, tape: Tape, is_own: Callable[[str], bool], spent: Any) -> None:
        self._spent = spent or (lambda seconds: None)
        self.tape, self.is_own, self.statements_in = tape, cache(is_own), cache(statements_in)
        self.has_timer, self._thread = (
            threading.current_thread() is threading.main_thread(),
            threading.get_ident(),
        )
        self.seconds, self._running, self._since = 0.0, tape.root, perf_counter()
        self._recent: list[Tally] = []
        self._recent_since, self._compilers = perf_counter(), list[Any]()

    def on_start(self, _: Any) -> None:
        """numba would compile at half its speed."""
        if threading.get_ident() == self._thread:
            self._compilers.append(sys.gettrace())
            sys.settrace(None)

    def on_end(self, _: Any) -> None:
        if threading.get_ident() == self._thread and self._compilers:
            sys.settrace(self._compilers.pop())

    def called(self, frame: FrameType, *_: Any) -> "_Frame | None":
        caller = frame.f_back and frame.f_back.f_trace
        if not isinstance(caller, _Frame):
            return _Frame(self, frame, None) if self.is_own(frame.f_code.co_filename) else None
        if frame.f_globals.get("__name__") in _FINALIZERS:
            return None
        is_wanted = caller.statement or caller.tally.has_arrays or self.is_own(frame.f_code.co_filename)
        return _Frame(self, frame, caller) if is_wanted else None

    def switch(self, tally: Tally) -> None:
        """The time from now on is this statement's."""
        self._wait()
        now = perf_counter()
        self._running.seconds += now - self._since
        self._running, self._since = tally, now

    def _wait(self) -> None:
        """A GPU's work belongs to the statement that queued it."""
        if self.tape.has_gpu_arrays and self._running.has_arrays:
            wait_for_the_gpu()

    def count(self, tally: Tally) -> None:
        """The statements that ran just before a rest are taken to go on during it."""
        tally.count += 1
        self._recent.append(tally)
        if len(self._recent) >= _DENSE_STATEMENTS:
            if (taken := perf_counter() - self._recent_since) < _DENSE_SECONDS:
                for one in self._recent:
                    one.seconds += one.seconds / one.count * _REST_SECONDS / taken
                    one.count += _REST_SECONDS / taken
                self.switch(self.tape.root)
                sys.settrace(None)
                if self.has_timer:
                    signal.setitimer(signal.ITIMER_VIRTUAL, _REST_SECONDS)
            self._recent, self._recent_since = [], perf_counter()

    def wake(self, _: int, frame: FrameType | None) -> None:
        while frame:
            if isinstance(frame.f_trace, _Frame):
                frame.f_trace.statement = None
            elif not frame.f_trace and self.is_own(frame.f_code.co_filename):
                frame.f_trace = _Frame(self, frame, None)
            frame = frame.f_back
        self._recent_since = perf_counter()
        if self._compilers:
            self._compilers[0] = self.called
        else:
            sys.settrace(self.called)

    def aside(self, work: Callable[..., None], *args: Any) -> None:
        """Our own work counts for no statement, and no fault of it may reach the program."""
        self._wait()
        start = perf_counter()
        with suppress(Exception):
            work(*args)
        self._wait()
        taken = perf_counter() - start
        self.seconds, self._since = self.seconds + taken, self._since + taken
        self._spent(taken)


class _Frame:
    """The trace function of one frame. `statement` is the running one, if that is being recorded."""

    def __init__(self, watcher: _Watcher, frame: FrameType, caller: "_Frame | None") -> None:
        code, package = frame.f_code, str(frame.f_globals.get("__name__")).partition(".")[0]
        self._watcher, self._caller, self._is_own = watcher, caller, watcher.is_own(code.co_filename)
        self.tally: Tally
        self.tally = self._above = caller.tally if caller else watcher.tape.root
        self.statement: Statement | None = None
        self._node: Any = None
        self._positions: dict[int, Any] = {}
        is_followed = self._is_own or (self._above.has_arrays and package not in _UNFOLLOWED)
        frame.f_trace_lines = is_followed and (
            code.co_name in ("<module>", "<lambda>") or code.co_name.isidentifier()
        )
        if frame.f_trace_lines and caller and caller.statement:
            watcher.aside(caller.statement.link, [*frame.f_locals.values()])

    def __call__(self, frame: FrameType, what: str, value: Any) -> "_Frame":
        watcher, caller = self._watcher, self._caller
        if what in ("line", "opcode"):
            if (node := self._running_node(frame)) and node is not self._node:
                self._begin(frame, node)
        elif what == "return":
            if self.statement:
                watcher.aside(self.statement.link, [value])
            self._finish(frame)
            if caller and caller.statement:
                watcher.aside(caller.statement.returned, frame.f_back, value, not self._is_own)
            watcher.switch(self._above)
        return self

    def _running_node(self, frame: FrameType) -> ast.stmt | None:
        """Python reports a line once, so one of several statements is followed instruction by instruction."""
        code = frame.f_code
        if code.co_name == "<lambda>":
            return (found := definition_of(code, code.co_filename)) and found.body[0]
        nodes = self._watcher.statements_in(code.co_filename).get(frame.f_lineno, ())
        if len(nodes) < 2:
            frame.f_trace_opcodes = False
            return nodes[0] if nodes else None
        self._positions = self._positions or positions_in(code)
        if not frame.f_trace_opcodes:
            frame.f_trace_opcodes = True
            sys.settrace(sys.gettrace())  # Python 3.12 notices that only now
        line, _, column, _ = self._positions[frame.f_lasti]
        started = [one for one in nodes if column is not None and start_of(one) <= (line, column)]
        return started[-1] if started else None

    def _finish(self, frame: FrameType) -> None:
        if self.statement:
            self._watcher.aside(self.statement.finish, frame)
            self.statement = None

    def _begin(self, frame: FrameType, node: Any) -> None:
        watcher, file, before = self._watcher, real_path(frame.f_code.co_filename), self._node
        self._finish(frame)
        self._node = node
        end = node.end_lineno, node.end_col_offset
        if isinstance(node, ast.For) and before and start_of(node) < start_of(before) < end:
            return  # only the next turn
        if not (tally := self._above.below.get(node)):
            tally = self._above.below[node] = Tally(f"{file}:{node.lineno}")
        self.tally, runs = tally, int(tally.count)
        watcher.switch(tally)
        is_due = runs < _RECORDED_RUNS and tally.seconds < _BRIEF_SECONDS * runs
        if is_due or (not tally.recorded and runs.bit_count() <= 1):  # its first arrays may have been small
            self.statement = Statement(watcher.tape, node, file, tally, self._is_own)
            watcher.aside(self.statement.work_out, frame)
        watcher.count(tally)
