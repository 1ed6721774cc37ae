"""What the kernels of both kinds have in common."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from layoutevo.device.library import cupy
from layoutevo.device.plain import uploaded

NAMES = ("x", "y", "z", "vx", "vy", "vz", "mass", "charge", "radius", "age", "heat", "drag")
PARTICLE = np.dtype([(name, np.float32) for name in NAMES], align=True)
Launcher = Callable[[], Any]


@dataclass(frozen=True)
class Case:
    """`by_hand` gives a launch of each fix that one might try. `twin` is the kernel with `A(i, j)`."""

    kernel: Any
    grid: tuple[int, ...]
    block: tuple[int, ...]
    args: tuple[Any, ...]
    by_hand: Callable[[], Iterable[tuple[str, Launcher]]]
    twin: Any = None

    def launcher(self, kernel: Any, args: tuple[Any, ...]) -> Launcher:
        if hasattr(kernel, "forall"):
            configured = kernel[self.grid, self.block]
            return lambda: configured(*args)
        return lambda: kernel(self.grid, self.block, args)


def covering(extents: tuple[int, ...], block: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(-(-extent // width) for extent, width in zip(extents, block))


def noise(*shape: int) -> Any:
    return cupy().random.default_rng(0).random(shape, np.float32)


def blank(*shape: int) -> Any:
    return cupy().zeros(shape, np.float32)


def particles(count: int) -> Any:
    values = np.random.default_rng(0).random((count, len(NAMES)), np.float32)
    return uploaded(values.view(PARTICLE)[:, 0])
