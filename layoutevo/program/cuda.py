"""A CUDA C program that reaches its arrays through accessors such as `A(i, j)`."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from layoutevo.errors import InputError, brief

_COMMENTS = re.compile(r'"(?:\\.|[^"\\\n])*"|(//[^\n]*|/\*.*?\*/)', re.DOTALL)


@dataclass(frozen=True)
class Launch:
    """One launch. `values` holds, by parameter name, the arguments that only this launch has."""

    name: str
    grid: tuple[int, ...]
    block: tuple[int, ...]
    values: dict[str, Any] = field(default_factory=dict)
    shared_mem: int = 0

    @classmethod
    def covering(cls, name: str, extents: Sequence[int], **values: int | float) -> "Launch":
        """A thread for each element, x along the last axis: blocks of 32×8, or of 256 for one axis."""
        block = (256,) if len(extents) == 1 else (32, 8, 1)[: len(extents)]
        grid = tuple(-(-extent // width) for extent, width in zip(reversed(extents), block))
        typed = {key: np.int32(v) if isinstance(v, int) else np.float32(v) for key, v in values.items()}
        return cls(name, grid, block, typed)


@dataclass(frozen=True)
class CudaProgram:
    source: str
    launches: tuple[Launch, ...]
    options: tuple[str, ...] = ()

    @property
    def code(self) -> str:
        """The source with its comments blanked and its lines where they were."""
        return _COMMENTS.sub(lambda m: re.sub(r"[^\n]", " ", m[0]) if m[1] else m[0], self.source)

    def parameters(self, kernel: str) -> list[str]:
        pattern = rf"__global__[^;{{]*?\b{re.escape(kernel)}\s*\(([^{{;]*)\)\s*\{{"
        if not (found := re.search(pattern, self.code)):
            raise InputError(f"The CUDA source has no __global__ function {brief(kernel)}. Check the name.")
        declarations = re.sub(r"<[^<>]*>|\[[^\]]*\]", "", found[1]).split(",")
        return [words[-1] for part in declarations if len(words := re.findall(r"\w+", part)) > 1]

    def accessor_problem(self, array: str) -> str | None:
        """Why the layout of an array cannot change, if it cannot."""
        code, name = self.code, rf"(?<![\w.]){re.escape(array)}"
        if direct := re.search(rf"{name}\s*(\[|\+|->)", code):
            return f"it is used as a plain pointer on line {code.count(chr(10), 0, direct.start()) + 1}"
        return None if self.has_accessor(array) else f"the source has no accessor such as {array}(i, j)"

    def has_accessor(self, array: str) -> bool:
        return bool(re.search(rf"(?<![\w.]){re.escape(array)}\s*\(", self.code))
