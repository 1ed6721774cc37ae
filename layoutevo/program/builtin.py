"""The form of a built-in application."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from layoutevo.errors import InputError
from layoutevo.layout import Shape, format_shape, parse_shape
from layoutevo.program.cuda import CudaProgram, Launch

Arrays = dict[str, np.ndarray]


@dataclass(frozen=True)
class Builtin:
    """A kernel whose arguments are the arrays that `arrays(shape)` names, in that order.

    `fill` writes the inputs into zeroed arrays. `reference` takes the inputs and returns what the
    kernel should leave in the arrays that it writes. In `cuda`, the element type is called `real`.
    `dtypes(real)` names the arrays that have another type, such as a record.
    """

    summary: str
    kernel: Any
    shape: Shape
    arrays: Callable[[Shape], dict[str, Shape]]
    fill: Callable[..., None]
    reference: Callable[..., Arrays]
    cuda: str
    launches: Callable[[Shape], list[Launch]]
    gpu_shape: Shape
    value_independent: bool = True
    square: bool = False
    ranks: tuple[int, ...] = ()
    dtypes: Callable[[np.dtype], dict[str, np.dtype]] = lambda real: {}

    def fitted(self, shape: Shape) -> Shape:
        """Check a shape that the user gave. One number stands for every spatial axis."""
        ranks = self.ranks or (len(self.shape),)
        shape = shape * ranks[0] if len(shape) == 1 else shape
        if len(shape) not in ranks or min(shape) < 3 or (self.square and len(set(shape)) > 1):
            kind = "equal extents" if self.square else "extent" if ranks == (1,) else "extents"
            raise InputError(
                f"The shape {format_shape(shape)} does not suit this application. Give "
                f"{' or '.join(map(str, ranks))} {kind} of at least 3, as in {format_shape(self.shape)}."
            )
        return shape

    def outline(self, shape: Shape, dtype: str = "float32") -> Arrays:
        """Arrays with the inputs' shapes and dtypes, which take no memory."""
        others = self.dtypes(np.dtype(dtype))
        return {
            name: np.broadcast_to(np.zeros((), others.get(name, dtype)), parse_shape(extents))
            for name, extents in self.arrays(shape).items()
        }

    def inputs(self, shape: Shape, dtype: str = "float32") -> Arrays:
        arrays = {name: np.zeros(like.shape, like.dtype) for name, like in self.outline(shape, dtype).items()}
        self.fill(np.random.default_rng(0), *arrays.values())
        return arrays

    def program(self, shape: Shape, dtype: str = "float32") -> CudaProgram:
        real = "float" if dtype == "float32" else "double"
        return CudaProgram(f"typedef {real} real;\n{self.cuda}", tuple(self.launches(shape)))


def randomise(rng: np.random.Generator, *arrays: np.ndarray) -> None:
    """Fill arrays with uniform values from 0 to 1, in place."""
    for array in arrays:
        rng.random(out=array, dtype=array.dtype)
