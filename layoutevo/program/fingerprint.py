"""All that a numba kernel does, on a CPU or a GPU: its code, its options, and every value it can reach."""

import dis
import operator
import sys
import sysconfig
import zlib
from collections.abc import Iterator
from contextlib import suppress
from enum import EnumMeta
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

from layoutevo.digests import digest

_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_LIBRARIES = ("numpy", "numba")
_TEMPLATE_MODULES = ("numba.core.typing.templates", "numba.cuda.typing.templates")
_LARGEST_COPIED_BYTES = 10**6  # numba puts a copy of a smaller global array into the code


def fingerprint(kernel: Any) -> str:
    """Changes with a kernel and with all that it reaches, but not with where they stand in their files."""
    reach = Reach(kernel)
    return digest([reach.parts, *map(_contents, reach.live_arrays)])


class Reach:
    """What a jitted function, or the type of a jitclass, reaches as things stand now.

    `functions` and `dispatchers` are the user's own, and `templates` those of their overloads and intrinsics.
    Compiled code reads the `live_arrays` where they lie, and has a copy of all other values.
    `is_closed` says that the function names nothing but libraries, and so compiles alike at any time.
    `calls_python` says that it has an object-mode block, and `calls_c` that it calls a function pointer.
    """

    def __init__(self, root: Any) -> None:
        self.functions: list[FunctionType] = []
        self.dispatchers: list[Any] = []
        self.templates: list[Any] = []
        self.live_arrays: list[np.ndarray] = []
        self.is_closed = True
        self.calls_python = self.calls_c = self.calls_itself = False
        self._seen: dict[int, int] = {}
        self._unread = [*_users_templates()]
        self.parts = self._read(root, ())

    def _read(self, value: Any, names: tuple[str, ...]) -> Any:
        """`names` are those that the code at hand mentions, and so may look up in a module."""
        if hasattr(type(value), "stencil_call"):  # a ufunc or a stencil as a kernel
            definition = value.definition  # one without signatures gains types as it is called
            kinds = definition.types if getattr(definition, "_frozen", False) else ()
            loops = getattr(definition, "signature", ""), kinds, value.is_parallel
            return self._read(definition, names), str(loops)
        if isinstance(value, np.ndarray) and (value.nbytes > _LARGEST_COPIED_BYTES or not value.flags.forc):
            self.live_arrays.append(value)
            return value.shape, value.strides
        if isinstance(value, np.ndarray | np.generic):
            return _contents(value)
        if isinstance(value, tuple):
            return [self._read(item, names) for item in value]
        if isinstance(value, set | frozenset):
            return sorted(map(repr, value))
        if isinstance(value, ModuleType):
            return self._module(value, names)
        if isinstance(value, EnumMeta):
            return repr([*value.__members__.values()])  # type: ignore[var-annotated]
        if hasattr(value, "kernel_ir"):  # a stencil
            return self._function(value.kernel_ir.func_id.func), repr(value.options)
        if jitclass := getattr(value, "class_type", None):
            accessors = [one for kinds in jitclass.jit_props.values() for one in kinds.values()]
            methods = (*jitclass.jit_methods.values(), *jitclass.jit_static_methods.values(), *accessors)
            return [*map(self._function, methods)]
        overloads = self._overloads(lambda template: template.key is value)
        if isinstance(value, FunctionType) or hasattr(value, "py_func") or hasattr(value, "_dispatcher"):
            return self._function(value), overloads
        text = repr(value)
        self.calls_python |= value is getattr(sys.modules["numba"], "objmode", NotImplemented)
        self.calls_c |= callable(value) and not hasattr(value, "__qualname__") and not _is_of_a_library(value)
        return type(value).__name__ if "0x" in text and not isinstance(value, str) else text, overloads

    def _module(self, module: ModuleType, names: tuple[str, ...]) -> Any:
        members = vars(module)
        named = sorted({*names} & {*members})
        if _is_settled(module):
            self.calls_python |= "objmode" in named
            used = [id(members[name]) for name in named]
            return module.__name__, self._overloads(lambda template: id(template.key) in used)
        # A name is followed once on any path, so modules that import each other end.
        return [self._read(members[name], tuple(set(names) - {name})) for name in named]

    def _overloads(self, is_wanted: Any) -> list[Any]:
        found = [*filter(is_wanted, self._unread)]
        self._unread = [template for template in self._unread if template not in found]
        self.templates += found
        self.is_closed &= not found
        return [self._function(_source_of(template)) for template in found]

    def _function(self, value: Any) -> Any:
        jitted = getattr(value, "_dispatcher", value)  # that of a `vectorize`, or the original of `tuned`
        function = getattr(jitted, "py_func", jitted)
        if id(jitted) in self._seen:
            self.calls_itself |= self._seen[id(jitted)] == 0
            return self._seen[id(jitted)]
        if _is_of_a_library(function):
            return function.__qualname__
        self._seen[id(jitted)] = len(self._seen)
        self.functions.append(function)
        self.dispatchers += [jitted] if hasattr(jitted, "typingctx") else []
        options = sorted(getattr(jitted, "targetoptions", {}).items())
        declared = declared_signatures(jitted)
        names, named = tuple(global_names(function.__code__)), values_named_by(function)
        self.is_closed &= all(_is_an_import(name, one) for name, one in named.items())
        defaults = (function.__defaults__, *(function.__kwdefaults__ or {}).values())
        return (
            self._code(function.__code__, function.__doc__),
            [(name, self._read(option, ())) for name, option in options],
            str(declared),
            str(getattr(jitted, "locals", "")),
            [self._read(one, names) for one in (*named.values(), defaults)],
            self._overloads(lambda one: getattr(one, "_attr", None) in names or _is_an_operator(one.key)),
        )

    def _code(self, code: CodeType, docstring: str | None = None) -> Any:
        constants = [
            self._code(one) if isinstance(one, CodeType) else self._read(one, ())
            for one in code.co_consts
            if one is not docstring
        ]
        return code.co_code, code.co_names, code.co_varnames, constants


def declared_signatures(function: Any) -> list[Any]:
    """Those in its decorator. A clone, and a kernel that `prepare` has added to, note them as `declared`."""
    if hasattr(function, "declared"):
        return function.declared
    return [] if getattr(function, "_can_compile", True) else function.nopython_signatures


def global_names(code: CodeType) -> Iterator[str]:
    """The globals and attributes that some code mentions."""
    return (name for one in codes_in(code) for name in one.co_names)


def codes_in(code: CodeType) -> Iterator[CodeType]:
    """Itself, and that of its inner functions and comprehensions."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from codes_in(constant)


def values_named_by(function: FunctionType) -> dict[str, Any]:
    """Its globals and its closure. A name that has no value, as in an empty cell, has None."""
    instructions = (one for code in codes_in(function.__code__) for one in dis.get_instructions(code))
    names = [one.argval for one in instructions if one.opname == "LOAD_GLOBAL"]
    scope, builtins = function.__globals__, function.__builtins__  # type: ignore[attr-defined]
    values = {name: scope[name] if name in scope else builtins.get(name) for name in names}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
        values[name] = None
        with suppress(ValueError):
            values[name] = cell.cell_contents
    return values


def _users_templates() -> Iterator[Any]:
    """`register_jitable` makes an overload of numba's own for a function of the user's."""
    for module in filter(None, map(sys.modules.get, _TEMPLATE_MODULES)):
        for template in (*module.builtin_registry.functions, *module.builtin_registry.attributes):
            if source := _source_of(template):
                is_jitable = isinstance(template.key, FunctionType) and _is_of_a_library(source)
                owner = template.key if is_jitable else source
                # numba generates these for jitclasses, for the operators and for `len`, `abs` and `hash`.
                is_generated = isinstance(template.key, BuiltinFunctionType) and not source.__module__
                if not is_generated and _package_of(owner) not in (
                    *_LIBRARIES,
                    "layoutevo",
                    *sys.stdlib_module_names,
                ):
                    yield template


def _source_of(template: Any) -> Any:
    return getattr(template, "_overload_func", None) or getattr(template, "_definition_func", None)


def _contents(array: Any) -> Any:
    return array.shape, str(array.dtype), zlib.crc32(array.tobytes())


def _package_of(value: Any) -> str:
    return str(getattr(value, "__module__", type(value).__module__)).partition(".")[0]


def _is_of_a_library(value: Any) -> bool:
    return _package_of(value) in _LIBRARIES


def _is_an_operator(value: Any) -> bool:
    return _package_of(value) == _package_of(operator.add)


def _is_an_import(name: str, value: Any) -> bool:
    """Such as `np`, `range` or `sqrt`. Under another name, as in `WAVE = np.sin`, it may be a setting."""
    if isinstance(value, ModuleType):
        return _is_settled(value)
    is_known = _package_of(value) in (*_LIBRARIES, "builtins", "math", "cmath")
    return is_known and getattr(value, "__name__", None) == name and not hasattr(value, "py_func")


def _is_settled(module: ModuleType) -> bool:
    """Whether a version stands for its contents."""
    file = vars(module).get("__file__") or ""
    is_standard = file.startswith(_STANDARD_LIBRARY) and "-packages" not in file
    return is_standard or module.__name__.partition(".")[0] in (*_LIBRARIES, *sys.builtin_module_names)
