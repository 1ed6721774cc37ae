"""Running compiled kernels on a thread of their own, so that Ctrl-C and time limits still work."""

import os
import random
import signal
import threading
import warnings
import weakref
from collections.abc import Callable
from concurrent.futures import Future, wait
from queue import SimpleQueue
from typing import TypeVar

import numba
import numpy as np

from layoutevo.backends.numba_cpu.concurrency import OWN_THREADS
from layoutevo.compiling import cached_jit
from layoutevo.errors import KernelError, LayoutevoError

T = TypeVar("T")


@cached_jit()
def reseed() -> None:
    """Give each run the same random numbers. numba keeps one state for each thread."""
    np.random.seed(0)
    random.seed(0)


def outlasts(call: Callable[[], object], seconds: float) -> bool:
    """A compiled call cannot be stopped, but a process can. A parallel kernel does not survive a fork."""
    reseed()  # a child must not need the compiler's lock
    with warnings.catch_warnings(action="ignore"):  # of other threads, which the child does not need
        try:
            child = os.fork()
        except OSError:  # as for lack of memory
            return False
    if not child:
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.setitimer(signal.ITIMER_REAL, seconds)
            call()
        finally:
            os._exit(0)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGALRM


def _serve(jobs: SimpleQueue[Callable[[], None] | None]) -> None:
    while job := jobs.get():
        job()
        del job  # it holds the kernel's arrays


class KernelThread:
    """Runs one kernel after another. After a call that overran its limit, it is of no more use.

    A lasting thread stays on its core. New ones would take turns among cores, whose neighbours disturb
    them differently, and so the two timings of a pair could not be compared as closely.
    """

    def __init__(self) -> None:
        self._jobs: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        threading.Thread(target=_serve, args=(self._jobs,), name=f"{OWN_THREADS}-kernel", daemon=True).start()
        weakref.finalize(self, self._jobs.put, None)

    def run(self, name: str, work: Callable[[], T], limit: float, *, parallel: bool = False) -> T:
        """Return `work()`, which calls the kernel `name`, or say what the kernel did instead."""
        threads = numba.get_num_threads() if parallel else 0
        outcome: Future[T] = Future()

        def job() -> None:
            try:
                if parallel:
                    numba.set_num_threads(threads)
                reseed()
                outcome.set_result(work())
            except BaseException as error:
                outcome.set_exception(error)

        self._jobs.put(job)
        if not wait([outcome], min(limit, threading.TIMEOUT_MAX)).done:
            raise KernelError(
                f"The kernel {name} was still running after {limit:.0f} s: it never ends, or is too slow for "
                "the budget. Check its loops, use smaller inputs, or raise --budget."
            )
        error = outcome.exception()
        if isinstance(error, Exception) and not isinstance(error, LayoutevoError | MemoryError):
            raise KernelError(
                f"The kernel {name} raised {type(error).__name__}: {error}. It must run on these inputs."
            ) from error
        return outcome.result()
