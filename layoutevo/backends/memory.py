"""Refusing a run that would not fit in memory, before it allocates anything."""

from layoutevo.errors import InputError
from layoutevo.program import Program

COPIES_TO_TIME = 4.5
"""The inputs, the original's outputs, a candidate's padded copy, and a copy of that to check or restore."""
COPIES_TO_TRACE = 2.0


def require_memory(program: Program, copies: float, free: int, where: str) -> None:
    needed = copies * program.nbytes
    if needed > free:
        raise InputError(
            f"This run needs about {needed / 2**30:.1f} GiB of {where} memory, "
            f"and {free / 2**30:.1f} GiB is free. Use a smaller shape."
        )
