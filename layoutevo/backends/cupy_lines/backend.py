"""The back end for the replay of a script's CuPy lines. They take plain arrays of any strides."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from layoutevo.backends.gpu import runtime
from layoutevo.backends.gpu.calibrate import calibrate_gpu
from layoutevo.backends.interface import Runner, Terms
from layoutevo.backends.memory import COPIES_TO_TIME, require_memory
from layoutevo.backends.numpy.arrays import wait_for_the_gpu
from layoutevo.backends.numpy.backend import NumpyBackend
from layoutevo.backends.numpy.replay import Replay
from layoutevo.backends.numpy.runner import ReplayRunner
from layoutevo.layout.shapes import MAX_RANK
from layoutevo.machine import Machine
from layoutevo.program import Buffer, Program


class CupyRunner(ReplayRunner):
    def free_bytes(self) -> int:
        return runtime.free_bytes()

    def wait(self) -> None:
        wait_for_the_gpu()


class CupyBackend(NumpyBackend):
    name, device, kind, fresh_start = "cupy", "gpu", "CuPy code", 0
    array_library, array_module = "CuPy", "cp"

    def accepts(self, kernel: Any) -> bool:
        return isinstance(kernel, Replay) and kernel.on_gpu

    def arrays(self, values: Mapping[str, Any]) -> dict[str, list[Any]]:
        return {name: [array] for name, array in values.items()}

    def describe(self, array: Any) -> Buffer | None:
        return Buffer.of(array) if 1 <= array.ndim <= MAX_RANK else None

    def open(self, program: Program, timed: bool, terms: Terms, saved_trace: Path | None) -> Runner:
        require_memory(program, COPIES_TO_TIME, runtime.free_bytes(), "GPU")
        return CupyRunner(self, program, terms)

    def detect_machine(self) -> Machine:
        return runtime.detect_gpu()

    def calibrate(self, detected: Machine) -> Machine:
        return calibrate_gpu(detected)


BACKEND = CupyBackend()
