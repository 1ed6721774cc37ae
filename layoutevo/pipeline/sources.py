"""The program that the user names: calls from Python, built-ins, or `FILE.py:KERNEL`."""

import importlib.util
import sys
import traceback
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from inspect import isfunction
from pathlib import Path
from types import ModuleType
from typing import Any

from layoutevo.applications import builtin, canonical_name
from layoutevo.backends.registry import backend_for, backend_named, backend_on, backends
from layoutevo.capturing.calls import Captured
from layoutevo.errors import InputError, brief
from layoutevo.layout import Shape, parse_shape
from layoutevo.layout.shapes import ShapeLike
from layoutevo.pipeline.binding import from_builtins, from_calls, from_captured
from layoutevo.pipeline.origins import is_file
from layoutevo.program import Call, Origin, Program
from layoutevo.program.cuda import SUFFIX as CUDA_SUFFIX
from layoutevo.program.model import Device

Shapes = ShapeLike | Sequence[ShapeLike]
DTYPES = ("float32", "float64")


def parse_shapes(given: Shapes | None) -> list[Shape]:
    """One shape, or several. A sequence of numbers is one shape, so each of several is text or a sequence."""
    if given is None:
        return []
    several = isinstance(given, list | tuple) and any(isinstance(part, str | list | tuple) for part in given)
    shapes: Any = given if several else [given]
    return [parse_shape(shape) for shape in shapes]


def calls_of(kernel: Any, args: Sequence[Any], kwargs: Mapping[str, Any] | None) -> list[Call]:
    """A list may have tuples of a kernel, its arguments and perhaps a weight, in place of `Call`s."""
    if isinstance(kernel, Captured):
        return kernel.calls
    if not isinstance(kernel, list | tuple):
        return [kernel if isinstance(kernel, Call) else Call(kernel, args, kwargs or {})]
    return [
        Call(call[0], call[1], weight=call[2] if call[2:] else 1)
        if isinstance(call, tuple) and call[1:]
        else call
        for call in kernel
    ]


def program_of(
    kernel: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None,
    shape: Shapes | None = None,
    dtype: str | None = None,
    device: Device | None = None,
) -> Program:
    """From the arguments of `evolve`, `score` or `validate`."""
    if isinstance(kernel, str):
        return load_program(Origin((kernel,), dtype=dtype).at(parse_shapes(shape)), device)
    if shape or dtype:
        raise InputError(
            "shape and dtype are for built-in applications. Your kernel's come from its arguments."
        )
    program = (
        from_captured(kernel) if isinstance(kernel, Captured) else from_calls(calls_of(kernel, args, kwargs))
    )
    if device not in (None, program.device):
        raise InputError(
            f"The kernel runs on the {program.device}, not the {device}. Pass a kernel for that device."
        )
    return program


def load_program(origin: Origin, device: Device | None) -> Program:
    """With no device, built-ins take the CPU and a user's kernel takes the one that it is written for."""
    for option, values in (("--weight", origin.weights), ("--inputs", origin.inputs)):
        if len(values) not in (0, 1, len(origin.apps)) and len(origin.apps) > 1:
            raise InputError(f"Give {option} once for each of the {len(origin.apps)} kernels, or not at all.")
    count = max(len(origin.apps), len(origin.inputs))
    if len(origin.weights) not in (0, count) or not all(0 < weight < 1e30 for weight in origin.weights):
        raise InputError(f"Give one positive --weight for each of the {count} calls, or none.")
    weights = origin.weights or (1.0,) * count
    if not any(map(is_file, origin.apps)):
        return _builtins(origin, weights, device or "cpu")
    if origin.shape or origin.dtype or not all(map(is_file, origin.apps)):
        raise InputError(
            "A kernel from a file gets its shapes and dtypes from inputs(). Leave out --shape, "
            "--dtype and built-ins."
        )
    program = _files(origin, weights)
    if device not in (None, program.device):
        kind = backend_named(program.backend).kind
        raise InputError(
            f"{program.name} is {kind}, which runs on the {program.device}. Use --device {program.device}."
        )
    return program


def _builtins(origin: Origin, weights: tuple[float, ...], device: Device) -> Program:
    names = tuple(map(canonical_name, origin.apps))
    if origin.inputs or origin.shared_mem:
        raise InputError(
            "--inputs and --shared-mem are for FILE.py. For a built-in, use --shape and --dtype."
        )
    dtype = (origin.dtype or DTYPES[0]).lower()
    if dtype not in DTYPES:
        raise InputError(f"The dtype {brief(origin.dtype)} is not available. Use {' or '.join(DTYPES)}.")
    first = builtin(names[0])
    given = [origin.shape or (first.shape if device == "cpu" else first.gpu_shape), *origin.more_shapes]
    shapes = {first.fitted(shape): shape for shape in given}
    apps = [
        (name, builtin(name), builtin(name).fitted(shape), weight)
        for shape in shapes.values()
        for name, weight in zip(names, weights)
    ]
    return from_builtins(apps, backend_on(device), replace(origin, apps=names, dtype=dtype).at([*shapes]))


def _files(origin: Origin, weights: tuple[float, ...]) -> Program:
    load, calls, apps = cache(_import), [], []
    offered: dict[str, Any] = {}

    @cache
    def arguments(path: Path, name: str) -> Any:
        function = getattr(load(path), name, None)
        if not callable(function):
            raise InputError(
                f"{path} has no function {name}(). Add one that returns the kernel's arguments, "
                "or pass --inputs NAME."
            )
        return _guarded(function, f"{name}() in {path}", path)

    for n, weight in enumerate(weights):
        file, _, name = origin.apps[n % len(origin.apps)].rpartition(":")
        if not file or not name:
            raise InputError(
                f"{brief(origin.apps[n % len(origin.apps)])} names no kernel. Write FILE.py:KERNEL. "
                "Only evolve and explain take a whole script."
            )
        path = Path(file).expanduser().resolve()
        # A CUDA file has its inputs in the Python file of the same name.
        python = path.with_suffix(".py") if path.suffix == CUDA_SUFFIX else path
        if python != path and path.is_file() and not python.is_file():
            raise InputError(
                f"{path.name} needs its inputs. Write {python}, with inputs() -> (grid, block, args)."
            )
        kernel = (
            _kernel(load(path), path, name)
            if python == path
            else backend_named("cuda_c").kernel_from(path, name)
        )
        given = arguments(python, origin.inputs[n % len(origin.inputs)] if origin.inputs else "inputs")
        call = backend_for(kernel).call_from(kernel, given)
        more = {} if origin.shared_mem is None else {"shared_mem": origin.shared_mem}
        if more and backend_for(kernel).device != "gpu":
            raise InputError(f"--shared-mem is for GPU kernels, and {name} is none. Leave it out.")
        calls.append(replace(call, kwargs={**call.kwargs, **more}, weight=weight))
        offered |= given if isinstance(given, dict) else {}
        apps.append(f"{path}:{name}")
    if strays := [key for key in offered if not any(key in call.kwargs for call in calls)]:
        warnings.warn(
            f"No kernel takes the input {', '.join(map(brief, strays))}, so it is unused.", stacklevel=1
        )
    return from_calls(calls, replace(origin, apps=tuple(apps[: len(origin.apps)])))


def _kernel(module: ModuleType, path: Path, name: str) -> Any:
    members, (owner, _, method) = {**vars(module)}, name.partition(".")
    if method and callable(getattr(members.get(owner), method, None)):  # of a jitclass
        members[name] = getattr(members[owner], method)
    if name not in members:
        own = {
            key: one
            for key, one in members.items()
            if not isfunction(one) or one.__module__ == module.__name__
        }
        kernels = [key for key, value in own.items() if any(b.accepts(value) for b in backends())]
        raise InputError(
            f"{path} has no kernel {brief(name)}. Its kernels are: {', '.join(kernels) or 'none'}."
        )
    found = (backend.kernel_from(members[name], name) for backend in backends())
    return next((kernel for kernel in found if kernel is not None), members[name])


def _import(path: Path) -> ModuleType:
    """Import a file under its own name where that is free, as numba's disk cache expects."""
    taken = getattr(sys.modules.get(path.stem), "__file__", str(path)) != str(path)
    name = f"{path.stem}_kernels" if taken else path.stem
    spec = importlib.util.spec_from_file_location(name, path)
    if not path.is_file() or not spec or not spec.loader:
        raise InputError(f"There is no Python file {path}. Check the path.")
    module, loader = importlib.util.module_from_spec(spec), spec.loader
    sys.modules[name] = module
    sys.path.insert(0, str(path.parent))
    _guarded(lambda: loader.exec_module(module), f"Importing {path}", path)
    return module


def _guarded(work: Callable[[], Any], what: str, path: Path) -> Any:
    try:
        return work()
    except (Exception, SystemExit) as error:
        lines = [
            frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)
        ]
        place = f" on line {lines[-1]}" if lines else ""
        raise InputError(f"{what} raised {type(error).__name__}{place}: {error}. Fix that first.") from error
