"""The export for numba."""

import inspect

from layoutevo.arrays import mapped
from layoutevo.export.contents import TEMPLATES, exported_arrays, header_lines
from layoutevo.export.text import identifier
from layoutevo.layout.source import PYTHON
from layoutevo.result.record import Record
from layoutevo.runtime.expression import INDEX, leaves


def python_module(result: Record) -> str:
    arrays, call = exported_arrays(result), result.calls[0]
    changed = {array.name: array.id for array in arrays if array.changed}
    runtime = inspect.getsource(mapped).split('"""', 2)[2].strip()
    imports, _, array_type = runtime.partition("\n\nI64")
    return TEMPLATES.get_template("python.j2").render(
        header=header_lines(result),
        first=identifier(call.name),
        arrays=arrays,
        offsets={
            a.id: PYTHON.body(a.layout.geometry.offset(leaves(INDEX, len(a.indices))), {INDEX: a.indices})
            for a in arrays
        },
        packers={
            n: changed[call.arrays[p]] for n, p in enumerate(call.parameters) if call.arrays.get(p) in changed
        },
        imports=imports.replace("import from_dtype,", "import from_dtype, int64, njit,"),
        array_type=f"I64{array_type}",
    )
