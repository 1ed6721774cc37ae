"""Launches, and a program in CUDA C."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from layoutevo.cuda.grids import Extents, grid_and_block, regrouped
from layoutevo.cuda.library import Build
from layoutevo.errors import InputError, brief

SUFFIX = ".cu"
SOURCE_NAME = "kernel"
"""What the compiler calls the user's source."""
_COMMENTS = re.compile(r'"(?:\\.|[^"\\\n])*"|(//[^\n]*|/\*.*?\*/)', re.DOTALL)
_MEMBER = re.compile(r"[ \t]*\.[ \t]*(\w+)")


@dataclass(frozen=True)
class Launch:
    """One launch. `values` holds, by parameter name, the arguments that only this launch has.

    The block may change if `grid_for` gives the grid for any block. It may also if the kernel `regroups`,
    which is to say that each thread sees only its number among all.
    """

    name: str
    grid: tuple[int, ...]
    block: tuple[int, ...]
    values: dict[str, Any] = field(default_factory=dict)
    shared_mem: int = 0
    grid_for: Callable[[Extents], Any] | None = field(default=None, compare=False, repr=False)
    regroups: bool = field(default=False, compare=False)

    @classmethod
    def of(cls, name: str, grid: Any, block: Any, shared_mem: Any = 0, preferred: Extents = ()) -> "Launch":
        """From a user's words, in which the grid may be a function of the block."""
        if not isinstance(shared_mem, int | np.integer) or shared_mem < 0:
            raise InputError(f"shared_mem is {brief(shared_mem)}. Give a whole number of bytes.")
        extents = grid_and_block(grid, block, preferred)
        return cls(name, *extents, {}, int(shared_mem), grid if callable(grid) else None)

    @classmethod
    def covering(cls, name: str, extents: Sequence[int], **values: int | float) -> "Launch":
        """A thread for each element, x along the last axis: blocks of 32×8, or of 256 for one axis."""

        def grid_for(block: Extents) -> Extents:
            return tuple(-(-extent // width) for extent, width in zip(reversed(extents), block))

        block = (256,) if len(extents) == 1 else (32, 8, 1)[: len(extents)]
        typed = {key: np.int32(v) if isinstance(v, int) else np.float32(v) for key, v in values.items()}
        return cls(name, grid_for(block), block, typed, grid_for=grid_for)

    @property
    def may_change_block(self) -> bool:
        return bool(self.grid_for) or self.regroups

    def with_block(self, wanted: Extents) -> "Launch":
        """Itself, unless its block may change and has as many axes."""
        grid, block = grid_and_block(self.grid_for or self.grid, self.block, wanted)
        if self.regroups and block != wanted and len(block) == len(wanted):
            grid, block = regrouped(grid, block, wanted)
        return replace(self, grid=grid, block=block)


class Access(NamedTuple):
    """`A(i).x` in the code. Its indices lie between `opened` and `closed`, and the `member` ends at `end`."""

    start: int
    opened: int
    closed: int
    end: int
    member: str | None


class Member(NamedTuple):
    """A pointer in an argument that is a `struct`, at an `offset` in bytes."""

    struct: str
    field: str
    offset: int

    @property
    def place(self) -> str:
        return f"{self.struct}_{self.field}"


@dataclass(frozen=True)
class CudaProgram:
    """`kernel` is the user's own object, if there is one. It holds the source's variables and settings.

    The source has a parameter for each of the `members`, after the user's own.
    """

    source: str
    launches: tuple[Launch, ...]
    build: Build = field(default_factory=Build)
    kernel: Any = field(default=None, compare=False, repr=False)
    members: tuple[Member, ...] = ()

    @property
    def first_line(self) -> int:
        """The number of the line on which its first kernel begins."""
        return self.code.count("\n", 0, self.definition(self.kernel_names[0]).start()) + 1

    @cached_property
    def code(self) -> str:
        """The source with its comments blanked and every character where it was."""
        return _COMMENTS.sub(lambda m: re.sub(r"[^\n]", " ", m[0]) if m[1] else m[0], self.source)

    @cached_property
    def kernel_names(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(launch.name for launch in self.launches))

    def definition(self, kernel: str) -> re.Match[str]:
        """A kernel's head in `code`, up to its opening brace. Group 1 is the list of its parameters."""
        pattern = rf"__global__[^;{{]*?\b{re.escape(function_name(kernel))}\s*\(([^{{;]*)\)\s*\{{"
        if not (found := re.search(pattern, self.code)):
            raise InputError(f"The CUDA source has no __global__ function {brief(kernel)}. Check the name.")
        return found

    def body(self, kernel: str) -> tuple[int, int]:
        """Where a kernel's statements start and end in `code`."""
        start = self.definition(kernel).end()
        return start, self.closing(start, "{}")

    def closing(self, inside: int, brackets: str) -> int:
        """The place of the bracket that closes the pair which a place is inside of."""
        depth = 1
        for found in re.compile(f"[{re.escape(brackets)}]").finditer(self.code, inside):
            if not (depth := depth + (1 if found[0] == brackets[0] else -1)):
                return found.start()
        return len(self.code)

    def parameters(self, kernel: str) -> list[str]:
        declarations = re.sub(r"<[^<>]*>|\[[^\]]*\]", "", self.definition(kernel)[1]).split(",")
        return [words[-1] for part in declarations if len(words := re.findall(r"\w+", part)) > 1]

    def accesses(self, array: str) -> list[Access]:
        found = []
        for call in re.finditer(rf"(?<![\w.]){re.escape(array)}\s*\(", self.code):
            closed = self.closing(call.end(), "()") + 1
            member = _MEMBER.match(self.code, closed)
            end = member.end() if member else closed
            found.append(Access(call.start(), call.end(), closed, end, member[1] if member else None))
        return found

    def has_accessor(self, array: str) -> bool:
        """Whether the source uses an `A(i, j)` that it leaves for us to define."""
        return bool(self.accesses(array)) and not re.search(rf"#\s*define\s+{re.escape(array)}\b", self.code)


def function_name(kernel: str) -> str:
    """`blur` for `filters::blur<float, 3>`."""
    return kernel.partition("<")[0].rpartition("::")[2].strip(" &")
