"""What the kernels of both kinds have in common."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from layoutevo.cuda.library import cupy
from layoutevo.packed.gpu.plain import uploaded

NAMES = ("x", "y", "z", "vx", "vy", "vz", "mass", "charge", "radius", "age", "heat", "drag")
PARTICLE = np.dtype([(name, np.float32) for name in NAMES], align=True)
_THREAD_INDICES = """#define X (blockIdx.x * blockDim.x + threadIdx.x)
#define Y (blockIdx.y * blockDim.y + threadIdx.y)"""
Launcher = Callable[[], Any]


@dataclass(frozen=True)
class Case:
    """`by_hand` gives a launch of each likely fix. `with_accessors` is the kernel with `A(i, j)`."""

    kernel: Any
    grid: tuple[int, ...]
    block: tuple[int, ...]
    args: tuple[Any, ...]
    by_hand: Callable[[], Iterable[tuple[str, Launcher]]]
    with_accessors: Any = None

    def launcher(self, kernel: Any, args: tuple[Any, ...]) -> Launcher:
        if hasattr(kernel, "forall"):
            configured = kernel[self.grid, self.block]
            return lambda: configured(*args)
        return lambda: kernel(self.grid, self.block, args)


class Problem(NamedTuple):
    """For a kernel that takes `(A, B, n)`: the threads that it needs, and the shapes of `A` and `B`."""

    n: int
    threads: tuple[int, ...]
    source: tuple[int, ...]
    target: tuple[int, ...]


def in_both_kinds(
    kernels: Iterable[Any], in_c: str, problem: Callable[[str, int], Problem]
) -> dict[str, Callable[[int], Case]]:
    """For each numba.cuda kernel, and its namesake in the source `in_c`, what makes a case from a length."""

    def case(kernel: Any, is_c: bool, length: int) -> Case:
        n, threads, source, target = problem(kernel.__name__, length)
        block = (128,) if len(threads) == 1 else (32, 8) if is_c else (16, 16)
        kernel = cupy().RawKernel(_THREAD_INDICES + in_c, kernel.__name__) if is_c else kernel
        return Case(
            kernel, covering(threads, block), block, (noise(*source), blank(*target), np.int32(n)), tuple
        )

    return {
        f"{kernel.__name__}_in_{kind}": partial(case, kernel, kind == "c")
        for kernel in kernels
        for kind in ("c", "numba")
    }


def covering(extents: tuple[int, ...], block: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(-(-extent // width) for extent, width in zip(extents, block))


def noise(*shape: int) -> Any:
    return cupy().random.default_rng(0).random(shape, np.float32)


def blank(*shape: int) -> Any:
    return cupy().zeros(shape, np.float32)


def particles(count: int) -> Any:
    values = np.random.default_rng(0).random((count, len(NAMES)), np.float32)
    return uploaded(values.view(PARTICLE)[:, 0])
