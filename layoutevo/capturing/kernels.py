"""Which jitted functions are a program's own kernels. A timed run uses this, so it imports nothing."""

from typing import Any

_OTHER_MODULES = ("numba.", "numba_cuda.", "layoutevo.packed.", "layoutevo.backends.", "layoutevo.simulate.")


def is_the_programs(dispatcher: Any) -> bool:
    """Not so numba's containers, its ways into a jitclass, and our own loops."""
    function = dispatcher.py_func
    return not (
        f"{function.__module__}.".startswith(_OTHER_MODULES)
        or "__numba_self_" in function.__code__.co_varnames
    )
