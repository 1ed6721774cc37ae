"""The CUDA text around a user's kernel: accessors for a layout, argument checks, and recording."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from layoutevo.arrays.mapped import Runs
from layoutevo.errors import InputError
from layoutevo.layout import index_bits
from layoutevo.layout.expressions import cuda_index_type, index_names, terms
from layoutevo.program import CudaProgram
from layoutevo.trace import words

_KINDS = {"b": 1, "i": 2, "u": 2, "f": 3, "c": 4}


def read_source(name: str) -> str:
    return (Path(__file__).parent / f"{name}.cu").read_text()


def is_array(value: Any) -> bool:
    return hasattr(value, "shape") and not isinstance(value, np.generic)


def with_layouts(program: CudaProgram, values: Mapping[str, Any]) -> str:
    """The program with `A(i, j)` defined for the layout that each array in `values` has."""
    accessed = _accessed(program, values)
    macros = [f"#define {name}(...) {name}[le_offset_{name}(__VA_ARGS__)]" for name in accessed]
    return _assemble(
        program, values, [*(_offset(name, values[name]) for name in accessed), *macros], program.source
    )


def with_recording(program: CudaProgram, values: Mapping[str, Any], traced: Sequence[str]) -> str:
    """The program with each accessor of the `traced` arrays also checking and recording its indices."""
    code, accessed = program.code, _accessed(program, values)
    prelude = [read_source("record"), *(_offset(name, values[name]) for name in accessed)]
    prelude += [f"#define {name}(...) {name}[le_offset_{name}(__VA_ARGS__)]" for name in accessed]
    names = [name for name in traced if name in accessed]
    for name in names:
        shape, number = values[name].shape, traced.index(name)
        indices = index_names(len(shape))
        checks = " && ".join(f"le_inside({number}, {n}, {i}, {shape[n]})" for n, i in enumerate(indices))
        word = " | ".join(f"{i} << {shift}" for i, shift in zip(indices, words.shifts(shape)))
        prelude += [
            f"__device__ long long le_note_{name}(long long site, int uses, "
            f"{', '.join(f'long long {i}' for i in indices)}) {{\n"
            f"    if (!({checks})) return 0;\n"
            f"    long long word = site << {words.SITE_SHIFT} | {number}LL << {words.ARRAY_SHIFT} | {word};\n"
            f"    if (uses & 1) le_record(word, site);\n"
            f"    if (uses & 2) le_record(word | {words.STORE}LL, site);\n"
            f"    return le_offset_{name}({', '.join(indices)});\n}}",
            f"#define le_at_{name}(...) {name}[le_note_{name}(__VA_ARGS__)]",
        ]
    sites = iter(range(len(code)))

    def recorded(use: re.Match[str]) -> str:
        return f"le_at_{use[1]}({next(sites) % words.SITES}, {_uses(code, use.start(), use.end())}, "

    body = re.sub(rf"(?<![\w.])({'|'.join(names)})\s*\(", recorded, code) if names else code
    return _assemble(program, values, prelude, body)


def _uses(code: str, start: int, end: int) -> int:
    """1 for a load, 2 for a store or an atomic, 3 for both."""
    depth = 1
    while depth and end < len(code):
        depth += {"(": 1, ")": -1}.get(code[end], 0)
        end += 1
    after, before = code[end : end + 80].lstrip(), code[:start].rstrip()
    if re.match(r"=(?!=)", after) or re.search(r"atomic\w*\s*\(\s*&$", before[-80:]):
        return 2
    return 3 if re.match(r"([-+*/%&|^]|<<|>>)=|\+\+|--", after) or before.endswith(("++", "--")) else 1


def _accessed(program: CudaProgram, values: Mapping[str, Any]) -> list[str]:
    return [
        name
        for name, value in values.items()
        if is_array(value) and value.ndim and program.has_accessor(name)
    ]


def _offset(name: str, array: Any) -> str:
    runs: Sequence[Runs]
    if hasattr(array, "layout"):
        runs, size = array.layout.runs, array.layout.size
    else:
        steps = [stride // array.itemsize for stride in array.strides]
        runs = [((0, index_bits(extent), step),) for extent, step in zip(array.shape, steps)]
        size = (
            1 + sum((extent - 1) * step for extent, step in zip(array.shape, steps))
            if min(steps) >= 0
            else 1 << 40
        )
    kind = cuda_index_type(size)
    parameters = ", ".join(f"{kind} {i}" for i in index_names(len(runs)))
    return (
        f"__device__ __forceinline__ {kind} le_offset_{name}({parameters}) "
        f"{{ return {' + '.join(terms(runs))}; }}"
    )


def _assemble(program: CudaProgram, values: Mapping[str, Any], prelude: list[str], body: str) -> str:
    checks = []
    for launch in {launch.name: launch for launch in program.launches}.values():
        for n, name in enumerate(program.parameters(launch.name)):
            checks.append(_check(launch.name, n, name, launch.values.get(name, values.get(name))))
    return "\n".join(
        [*prelude, '#line 1 "kernel"', body, '#line 1 "arguments"', read_source("check"), *checks]
    )


def _check(kernel: str, position: int, name: str, value: Any) -> str:
    """The compiler knows the parameter's real type, typedefs and all, so it does the comparing."""
    if isinstance(value, bool | int | float | complex) and not isinstance(value, np.generic):
        dtype = np.dtype(type(value))
        given = (
            f"a Python {type(value).__name__}, which CuPy passes as {dtype}; wrap it, "
            "as in np.int32(n) or np.float32(x)"
        )
    elif hasattr(value, "dtype"):
        dtype = value.dtype
        given = (
            f"{'an array of' if is_array(value) else 'a scalar'} {dtype}; "
            "pass the type that the kernel declares"
        )
    else:
        raise InputError(f"The argument {name} is {type(value).__name__}. Pass an array or a NumPy scalar.")
    facts = f"{int(is_array(value))}, {_KINDS.get(dtype.kind, 0)}, {dtype.itemsize}"
    return (
        f"static_assert(le_takes<decltype({kernel}), {position}, {facts}>::value, "
        f'"argument {name} of {kernel} is {given}");'
    )
