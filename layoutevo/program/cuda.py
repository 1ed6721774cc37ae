"""A CUDA C program that reaches its arrays through accessors such as `A(i, j)`."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from layoutevo.device.library import Build
from layoutevo.errors import InputError, brief

_COMMENTS = re.compile(r'"(?:\\.|[^"\\\n])*"|(//[^\n]*|/\*.*?\*/)', re.DOTALL)
_MEMBER = re.compile(r"[ \t]*\.[ \t]*(\w+)")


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


class Access(NamedTuple):
    """`A(i).x` in the code. Its indices lie between `opened` and `closed`, and the `member` ends at `end`."""

    start: int
    opened: int
    closed: int
    end: int
    member: str | None


@dataclass(frozen=True)
class CudaProgram:
    """`kernel` is the user's own object, if there is one. It holds the source's variables and settings."""

    source: str
    launches: tuple[Launch, ...]
    build: Build = field(default_factory=Build)
    kernel: Any = field(default=None, compare=False, repr=False)

    @cached_property
    def code(self) -> str:
        """The source with its comments blanked and every character where it was."""
        return _COMMENTS.sub(lambda m: re.sub(r"[^\n]", " ", m[0]) if m[1] else m[0], self.source)

    @cached_property
    def kernel_names(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(launch.name for launch in self.launches))

    def definition(self, kernel: str) -> re.Match[str]:
        """A kernel's head in `code`, up to its opening brace. Group 1 is the list of its parameters."""
        pattern = rf"__global__[^;{{]*?\b{re.escape(kernel)}\s*\(([^{{;]*)\)\s*\{{"
        if not (found := re.search(pattern, self.code)):
            raise InputError(f"The CUDA source has no __global__ function {brief(kernel)}. Check the name.")
        return found

    def parameters(self, kernel: str) -> list[str]:
        declarations = re.sub(r"<[^<>]*>|\[[^\]]*\]", "", self.definition(kernel)[1]).split(",")
        return [words[-1] for part in declarations if len(words := re.findall(r"\w+", part)) > 1]

    def accesses(self, array: str) -> list[Access]:
        found = []
        for call in re.finditer(rf"(?<![\w.]){re.escape(array)}\s*\(", self.code):
            depth, closed = 1, call.end()
            while depth and closed < len(self.code):
                depth += {"(": 1, ")": -1}.get(self.code[closed], 0)
                closed += 1
            member = _MEMBER.match(self.code, closed)
            end = member.end() if member else closed
            found.append(Access(call.start(), call.end(), closed, end, member[1] if member else None))
        return found

    def missing_accessor(self, array: str) -> str | None:
        """Why the source leaves no `A(i, j)` for us to define, if it leaves none."""
        name = re.escape(array)
        if re.search(rf"#\s*define\s+{name}\b", self.code):
            return f"the source defines {array}(...) itself; leave that to layoutevo.CudaKernel"
        if not self.accesses(array):
            return f"the source has no accessor such as {array}(i, j)"
        return None
