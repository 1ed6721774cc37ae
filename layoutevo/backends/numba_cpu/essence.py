"""What a jitted function does, in a form that a digest can be made of."""

import zlib
from types import CodeType
from typing import Any

import numpy as np


def essence(dispatcher: Any) -> Any:
    """What a jitted function does, wherever in its file it stands."""
    function = dispatcher.py_func

    def of(value: Any) -> Any:
        if isinstance(value, CodeType):
            constants = [of(constant) for constant in value.co_consts if constant is not function.__doc__]
            return (
                value.co_code,
                constants,
                [(name, of(function.__globals__.get(name))) for name in value.co_names],
            )
        if isinstance(value, tuple):
            return [*map(of, value)]
        if isinstance(value, np.ndarray):
            return value.shape, zlib.crc32(value.tobytes())
        return value if isinstance(value, int | float | complex | str | np.number) else None

    closure = tuple(cell.cell_contents for cell in function.__closure__ or ())
    flags = [bool(dispatcher.targetoptions.get(flag)) for flag in ("parallel", "fastmath")]
    return of((function.__code__, closure, function.__defaults__)), flags
