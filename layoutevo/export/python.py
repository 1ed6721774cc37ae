"""The export for numba: the run-time modules, whole, and then the layouts."""

import ast
from importlib.util import find_spec
from pathlib import Path

from layoutevo.export.contents import TEMPLATES, exported_arrays, header_lines
from layoutevo.export.text import identifier
from layoutevo.layout.expression import EXTENT, INDEX, leaves
from layoutevo.layout.source import PYTHON
from layoutevo.result.record import Record

_PACKAGE = "layoutevo."
_TOP_MODULES = {
    False: "layoutevo.backends.numba_cpu.wrapping",
    True: "layoutevo.backends.gpu.numba_cuda.wrapping",
}
"""By whether the kernels are numba.cuda's."""


def runtime_modules(name: str = _TOP_MODULES[False], found: dict[str, str] | None = None) -> dict[str, str]:
    """The source of a run-time module and of all that it needs, in import order, without those imports."""
    found = {} if found is None else found
    lines = Path(find_spec(name).origin).read_text().splitlines(keepends=True)  # type: ignore[union-attr, arg-type]
    for statement in ast.parse("".join(lines)).body:
        if isinstance(statement, ast.ImportFrom) and (module := statement.module or "").startswith(_PACKAGE):
            if module not in found:
                runtime_modules(module, found)
            for n in range(statement.lineno - 1, statement.end_lineno or 0):
                lines[n] = ""
    found[name] = "".join(lines)
    return found


def python_module(result: Record) -> str:
    arrays = exported_arrays(result)
    ids = {array.name: array.id if array.changed else None for array in arrays}
    fixed, general = {}, {}
    for array in arrays:
        index, names = leaves(INDEX, len(array.indices)), {INDEX: array.indices, EXTENT: array.extents}
        geometry = array.layout.scheme.bind(leaves(EXTENT, len(index)))
        fixed[array.id] = PYTHON.body(array.layout.geometry.offset(index), names)
        general[array.id] = PYTHON.body(geometry.offset(index), names), PYTHON.body(geometry.size, names)
    calls = [
        (call.name, call.parameters, {place: ids[name] for place, name in call.arrays.items() if name in ids})
        for call in result.calls
    ]
    for_cuda = result.backend == "numba_cuda"
    modules = runtime_modules(_TOP_MODULES[for_cuda])
    return TEMPLATES.get_template("python.j2").render(
        header=header_lines(result),
        first=identifier(result.calls[0].name),
        arrays=arrays,
        fixed=fixed,
        general=general,
        calls=calls,
        literal=ascii,
        for_cuda=for_cuda,
        block=result.block or (),
        runtime={name.removeprefix(_PACKAGE): text for name, text in modules.items()},
    )
