"""Saying what ended the child process, from the stacks that `faulthandler` wrote as it died."""

import re
import signal
from typing import NamedTuple

_FAULTS = (signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE, signal.SIGABRT)
_COMPILERS = ("/llvmlite/", "/numba/core/", "/cupy/cuda/compiler.py")
_SIMULATOR = ("/cachesim/", "/layoutevo/simulate/")
_TRACER = ("/layoutevo/trace/",)  # a kernel that is being traced calls back into it
_KERNEL_THREAD = "/layoutevo/backends/numba_cpu/running.py"
_KERNEL_JOB = "job"


class _Frame(NamedTuple):
    file: str
    line: str
    function: str


def signal_name(number: int) -> str:
    return next((known.name for known in signal.Signals if known == number), f"signal {number}")


def explain(number: int, doing: str, stacks: str) -> tuple[int, str]:
    """The exit status and the message for a death by this signal."""
    name = signal_name(number)
    if number == signal.SIGKILL:
        return 1, (
            f"Error: The run was killed (SIGKILL) while {doing}, by someone or for lack of memory. "
            "Carry on with --resume, or use smaller inputs."
        )
    if number not in _FAULTS:
        return 1, f"Stopped by {name} while {doing}."
    crashed, frames = f"crashed ({name}) while {doing}", _crashed_thread(stacks)
    if not frames:
        return 1, f"Error: The run {crashed}, and left no trace of where. Endless recursion does that."
    place = f"{frames[0].file}:{frames[0].line}"
    if _is_in(frames[:1], _COMPILERS):
        culprit = "The compiler"
    elif _is_in(frames, _SIMULATOR):
        culprit = "The cache simulator"
    elif _is_in(frames[:1], _TRACER):
        culprit = "The tracer"
    elif _runs_kernel(frames):
        return 2, f"Error: The kernel {crashed}. Check that it runs on these inputs by itself."
    else:
        return 1, f"Error: The code at {place} {crashed}. If that is not your code, please report it."
    return 1, f"Error: {culprit} {crashed}, at {place}. Please report it."


def _crashed_thread(stacks: str) -> list[_Frame]:
    """Its frames, innermost first. The threads of a parallel kernel have none, so their caller stands in."""
    threads = {
        text: [_Frame(*found) for found in re.findall(r'File "(.*)", line (\S+) in (.*)', text)]
        for text in stacks.split("\n\n")
    }
    own = [frames for text, frames in threads.items() if text.startswith("Current thread")]
    return next(filter(None, own or filter(_runs_kernel, threads.values())), [])


def _is_in(frames: list[_Frame], places: tuple[str, ...]) -> bool:
    return any(place in frame.file for frame in frames for place in places)


def _runs_kernel(frames: list[_Frame]) -> bool:
    return any(frame.file.endswith(_KERNEL_THREAD) and frame.function == _KERNEL_JOB for frame in frames)
