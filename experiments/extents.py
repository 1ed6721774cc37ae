"""What it costs that a kernel learns its extents at run time, and what padded rows and tiles do to vectors.

python -m experiments.extents constants    the built-ins that switch, against constant extents
python -m experiments.extents vectors      stencils in several layouts, against plain rows
"""

import argparse
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numba import njit

import layoutevo as le
from experiments.harness import in_turns, seconds, table
from layoutevo.applications import NAMES, builtin
from layoutevo.layout.expression import INDEX, leaves
from layoutevo.packed.argument import kernel_words
from layoutevo.packed.jit.machine_code import I64
from layoutevo.packed.jit.packed_type import Addressing, PackedType

MACHINE = "epyc"
ROUNDS = 11
STENCIL_LAYOUTS = ("C+16", "1,1,1,0,0,0/C", "1,1,1,1,0,0/C", "1,1,1,1,1,1,0,0/C")


@dataclass(frozen=True)
class Constant(Addressing):
    """An offset with its numbers written in. It tells the compiler the extents, too."""

    shape: tuple[int, ...] = ()

    def check(self, array: Any, axis: int, index: Any) -> None:
        array.builder.assume(array.builder.icmp_signed("==", array.shape[axis], I64(self.shape[axis])))
        array.shape[axis] = I64(self.shape[axis])


class WithConstants:
    """A packed array as a kernel would get it if each shape had code of its own."""

    def __init__(self, packed: Any) -> None:
        offset = packed.geometry.offset(leaves(INDEX, packed.ndim))
        addressing = Constant(offset, packed.ndim, 0, packed._numba_type_.addressing.skewed, packed.shape)
        self._numba_type_ = PackedType.whole(addressing, packed._numba_type_.plain)
        self._kernel_words = kernel_words(packed.storage.ctypes.data, [], packed.window)


def _timed(kernel: Any, inputs: dict[str, np.ndarray], plan: dict[str, le.Layout], constant: bool) -> float:
    packed = {
        name: plan[name].pack(array) if name in plan else array.copy() for name, array in inputs.items()
    }
    args = [WithConstants(array) if constant and name in plan else array for name, array in packed.items()]
    return seconds(lambda: kernel(*args))


def constants() -> None:
    rows = []
    for name in NAMES:
        result = le.load(f"{name}/{MACHINE}") if f"{name}/{MACHINE}" in le.catalogue() else None
        if (
            result
            and result.verdict == "switch"
            and not result.rewrites
            and result.origin
            and result.origin.shape
        ):
            app, plan = builtin(name), result.candidates[result.chosen].plan
            if any(one.groups or result.arrays[key].site for key, one in plan.items()):
                continue  # these are not packed one argument at a time
            timer = partial(_timed, app.kernel, app.inputs(result.origin.shape), plan)
            times = in_turns({"run time": partial(timer, False), "constant": partial(timer, True)}, ROUNDS)
            layouts = "; ".join(f"{key}: `{layout}`" for key, layout in plan.items())
            rows.append([name, layouts, times["run time"] / times["constant"]])
    print(table(["application", "layouts", "time, over that with constant extents"], rows))


@njit
def by_element(A: np.ndarray, B: np.ndarray) -> None:
    for i in range(1, A.shape[0] - 1):
        for j in range(1, A.shape[1] - 1):
            B[i, j] = np.float32(0.25) * (A[i - 1, j] + A[i + 1, j] + A[i, j - 1] + A[i, j + 1])


@njit
def by_slice(A: np.ndarray, B: np.ndarray) -> None:
    for i in range(1, A.shape[0] - 1):
        B[i, 1:-1] = np.float32(0.25) * (A[i - 1, 1:-1] + A[i + 1, 1:-1] + A[i, :-2] + A[i, 2:])


def vectors() -> None:
    rows = []
    for extent in (1024, 4096):
        A = np.random.default_rng(0).random((extent, extent), np.float32)
        for kernel in (by_element, by_slice):
            args = {text: [le.Layout.parse(text, A.shape).pack(A) for _ in "AB"] for text in STENCIL_LAYOUTS}
            args["plain"] = [le.Layout.parse("C", A.shape).pack(A).storage.reshape(A.shape) for _ in "AB"]
            times = in_turns(
                {text: partial(seconds, partial(kernel, *pair)) for text, pair in args.items()}, ROUNDS
            )
            rows.append(
                [kernel.__name__, extent, *(times["plain"] / times[text] for text in STENCIL_LAYOUTS)]
            )
    print(table(["stencil", "extent", *(f"`{text}`" for text in STENCIL_LAYOUTS)], rows))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("part", choices=["constants", "vectors"])
    {"constants": constants, "vectors": vectors}[parser.parse_args().part]()
