"""The export for numba and numba.cuda: the layouts, their offsets, and the functions that apply them."""

from layoutevo.export.contents import TEMPLATES, exported_arrays, header_lines
from layoutevo.layout.expression import EXTENT, INDEX, leaves
from layoutevo.layout.source import PYTHON
from layoutevo.result.record import Record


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
        (
            call.name,
            call.parameters,
            {place: ids[name] for place, name in call.arrays.items() if name in ids},
            call.axes and vars(call.axes),
        )
        for call in result.calls
    ]
    on_gpu = result.backend == "numba_cuda"  # the layouts of CUDA C are exported for kernels on the CPU
    return TEMPLATES.get_template("python.j2").render(
        header=header_lines(result),
        arrays=arrays,
        fixed=fixed,
        general=general,
        calls=calls,
        literal=ascii,
        backend=result.backend if on_gpu else "numba_cpu",
        on_gpu=on_gpu,
        block=result.block or (),
        rewrites=[
            {"kind": str(one.kind), "site": one.site, "value": one.value, "facts": one.facts}
            for one in result.rewrites
        ],
    )
