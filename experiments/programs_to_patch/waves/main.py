"""Several modules: a wave on a membrane, with loops that were ported from Fortran."""

import sys
import time

import fields
import stencil


def main(size: int, steps: int) -> None:
    start = time.perf_counter()
    state = fields.at_rest(size)
    for _ in range(steps):
        stencil.advance(state.before, state.now, state.speed)
        state.before, state.now = state.now, state.before
    print(f"height {state.now.max():.9f}")
    print(f"elapsed: {time.perf_counter() - start:.1f} s")


main(*map(int, sys.argv[1:] or (1500, 200)))
