"""What an answer is remembered by: the kernel's code, its arguments' types and sizes, and the machine."""

import dis
import math
import re
import sys
import sysconfig
import zlib
from collections.abc import Hashable, Mapping
from enum import EnumMeta
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

import numba
import numpy as np
from llvmlite import binding
from numba.core.typing.templates import builtin_registry

from layoutevo.digests import digest
from layoutevo.machine.facts import read_fact
from layoutevo.machine.host import CPU_INFO
from layoutevo.packed.clones import global_names
from layoutevo.packed.containers import arrays_in, is_instance, parts
from layoutevo.version import VERSION

_ROUND_EXTENT = 128  # multiples of it meet cache conflicts that other extents do not
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")


def code_digest(value: Any) -> str:
    """Changes with a kernel, with its options, and with any helper or constant that it reaches."""
    return digest([_Reader().read(value, ())])


class _Reader:
    def __init__(self) -> None:
        self._seen: dict[int, int] = {}

    def read(self, value: Any, names: tuple[str, ...]) -> Any:
        """`names` are those that the code at hand mentions, and so may look up in a module."""
        value = getattr(value, "_kernel", value) if hasattr(type(value), "_numba_type_") else value  # tuned
        if isinstance(value, np.ndarray):
            return value.shape, str(value.dtype), zlib.crc32(value.tobytes())
        if isinstance(value, tuple):
            return [self.read(item, names) for item in value]
        if isinstance(value, frozenset):
            return sorted(map(repr, value))
        if isinstance(value, ModuleType):
            return self._module(value, names)
        if isinstance(value, FunctionType) or hasattr(value, "py_func") or hasattr(value, "_dispatcher"):
            return self._function(value)
        if isinstance(value, EnumMeta):
            return repr([*value.__members__.values()])  # type: ignore[var-annotated]
        if hasattr(value, "kernel_ir"):  # a stencil
            return self._function(value.kernel_ir.func_id.func), repr(value.options)
        if jitclass := getattr(value, "class_type", None):
            accessors = [one for kinds in jitclass.jit_props.values() for one in kinds.values()]
            methods = (*jitclass.jit_methods.values(), *jitclass.jit_static_methods.values(), *accessors)
            return [*map(self._function, methods)]
        text = repr(value)
        return type(value).__name__ if " at 0x" in text else text

    def _module(self, module: ModuleType, names: tuple[str, ...]) -> Any:
        if _is_settled(module):
            return module.__name__
        # A name is followed once on any path, so modules that import each other end.
        members = vars(module)
        return [
            self.read(members[name], tuple(set(names) - {name})) for name in sorted({*names} & {*members})
        ]

    def _function(self, value: Any) -> Any:
        if id(value) in self._seen:
            return self._seen[id(value)]
        self._seen[id(value)] = len(self._seen)
        jitted = getattr(value, "_dispatcher", value)  # that of a `vectorize`
        function = getattr(jitted, "py_func", jitted)
        if str(function.__module__).partition(".")[0] in ("numpy", "numba"):
            return function.__qualname__
        options = [
            (name, self.read(frozenset(option) if isinstance(option, set) else option, ()))
            for name, option in sorted(getattr(jitted, "targetoptions", {}).items())
        ]
        declared = () if getattr(jitted, "_can_compile", True) else jitted.nopython_signatures
        names = tuple(global_names(function.__code__))
        reached = [function.__globals__.get(name) for name in _globals_read(function.__code__)]
        reached += [one._overload_func for one in builtin_registry.functions if _overloads(one, function)]
        reached += [cell.cell_contents for cell in function.__closure__ or () if _is_filled(cell)]
        reached += [function.__defaults__, *(function.__kwdefaults__ or {}).values()]
        fixed = options, str(declared), str(getattr(jitted, "locals", ""))
        return self._code(function.__code__), fixed, [self.read(one, names) for one in reached]

    def _code(self, code: CodeType) -> Any:
        constants = [self._code(c) if isinstance(c, CodeType) else self.read(c, ()) for c in code.co_consts]
        return code.co_code, code.co_names, code.co_varnames, constants


def _is_settled(module: ModuleType) -> bool:
    """Whether a version stands for its code."""
    file = vars(module).get("__file__") or ""
    is_standard = file.startswith(_STANDARD_LIBRARY) and "-packages" not in file
    return is_standard or module.__name__.partition(".")[0] in ("numpy", "numba", *sys.builtin_module_names)


def _globals_read(code: CodeType) -> list[str]:
    inner = [
        name
        for constant in code.co_consts
        if isinstance(constant, CodeType)
        for name in _globals_read(constant)
    ]
    return [one.argval for one in dis.get_instructions(code) if one.opname == "LOAD_GLOBAL"] + inner


def _overloads(template: Any, function: Any) -> bool:
    return getattr(template, "key", None) is function and hasattr(template, "_overload_func")


def _is_filled(cell: CellType) -> bool:
    return "empty>" not in repr(cell)


def arguments_text(values: Mapping[str, Any]) -> str:
    """The type of each argument, and the size class of each array. With no array, integers set the size."""
    arrays = {place: array for name, value in values.items() for place, array in arrays_in(value, name)}
    words = [f"{name}: {_type_text(value)}" for name, value in values.items()]
    words += [f"{place} {'×'.join(map(_size_class, array.shape))}" for place, array in arrays.items()]
    if not arrays:
        words += [f"{name} {_size_class(n)}" for name, n in values.items() if isinstance(n, int | np.integer)]
    return ", ".join(words)


def _type_text(value: Any) -> str:
    if hasattr(value, "py_func"):
        return f"function {code_digest(value)[:12]}"
    text = re.sub(r"#[0-9a-f]+", "", str(numba.typeof(value)))  # a jitclass's name has its address
    classes = [one._numba_type_ for one in (value, *(part for _, part in parts(value))) if is_instance(one)]
    return " ".join([text, *(code_digest(kind)[:12] for kind in classes)])


def _size_class(extent: Any) -> str:
    """The nearest power of two, and a star for a round extent."""
    nearest = 2 ** round(math.log2(extent)) if extent > 0 else 0
    return f"~{nearest}" + "*" * bool(extent and not extent % _ROUND_EXTENT)


def machine_text() -> str:
    """One cache folder may serve a cluster's many kinds of node."""
    facts = re.findall(r"^(?:model name|cache size)\s*:\s*(.+)", read_fact(CPU_INFO), re.MULTILINE)
    threads = numba.config.NUMBA_NUM_THREADS  # type: ignore[attr-defined]
    return ", ".join([*dict.fromkeys(facts), binding.get_host_cpu_name(), f"{threads} threads"])


def key_of(code: str, arguments: str, machine: str) -> str:
    facts: list[Hashable] = [VERSION, numba.__version__, np.__version__, code, arguments, machine]
    return digest(facts)[:32]
