"""Running compiled kernels on a thread of their own, so that Ctrl-C and time limits still work."""

import random
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

import numba
import numpy as np

from layoutevo.errors import KernelError, LayoutevoError

T = TypeVar("T")


@numba.njit(cache=True)
def reseed() -> None:
    """Give each run the same random numbers. numba keeps one state for each thread."""
    np.random.seed(0)
    random.seed(0)


def run_kernel(name: str, work: Callable[[], T], limit: float, *, parallel: bool = False) -> T:
    """Return `work()`, which calls the kernel `name`, or say what the kernel did instead."""
    threads = numba.get_num_threads() if parallel else 0
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            if parallel:
                numba.set_num_threads(threads)
            reseed()
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    thread = threading.Thread(target=run, name="layoutevo-kernel", daemon=True)
    thread.start()
    thread.join(min(limit, threading.TIMEOUT_MAX))
    if not outcome.done():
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
