"""What is particular to capturing the launches of GPU kernels."""

from collections.abc import Mapping
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from layoutevo.backends.gpu.cuda_c.structs import opened
from layoutevo.backends.gpu.numba_cuda.argument_types import by_place, put_together
from layoutevo.backends.registry import backend_named
from layoutevo.capturing.kernels import is_raw_kernel
from layoutevo.errors import InputError
from layoutevo.packed.containers import arrays_in
from layoutevo.packed.gpu.plain import as_cupy, copy_alike


def cuda_dispatcher_class() -> Any:
    """The class of all numba.cuda kernels, or None where numba-cuda is absent, broken or only simulated."""
    try:
        if find_spec("numba_cuda") and not import_module("numba.cuda").config.ENABLE_CUDASIM:
            return import_module("numba.cuda.dispatcher").CUDADispatcher
    except Exception:  # a program that needs it fails at its own import, and one for the CPU must go on
        return None
    return None


def installed_cupy() -> Any:
    """None where it is absent or broken."""
    try:
        return import_module("cupy") if find_spec("cupy") else None
    except Exception:
        return None


def is_cuda_kernel(kernel: Any) -> bool:
    return type(kernel).__name__ == "CUDADispatcher" or is_raw_kernel(kernel)


def arrays_of(kernel: Any, values: Mapping[str, Any]) -> list[tuple[str, Any]]:
    """Every array among the arguments of a numba kernel of either kind, with its place."""
    if not is_cuda_kernel(kernel):
        return [pair for name, value in values.items() for pair in arrays_in(value, name)]
    return [
        (place, one) for place, one in by_place(values, values.values()).items() if getattr(one, "shape", ())
    ]


def copied_for_a_launch(values: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments by parameter, with copies on the device. Raises `InputError` for arrays that overlap."""
    for name in (name for name, one in values.items() if (struct := opened(one)) and struct.arrays):
        raise InputError(f"{name} is a struct of pointers. Pass the launch itself to layoutevo.evolve")
    places = backend_named("numba_cuda").checked(by_place(values, values.values()))  # type: ignore[attr-defined]
    arrays = {id(one): one for one in places.values() if getattr(one, "shape", ())}
    copies = {key: copy_alike(as_cupy(one)) for key, one in arrays.items()}
    places = {place: copies.get(id(one), one) for place, one in places.items()}
    return dict(zip(values, put_together(values, values.values(), places)))
