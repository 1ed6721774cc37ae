"""The Python that puts a result to use."""

from layoutevo.backends.registry import backend_named
from layoutevo.report.numpy_code import variable
from layoutevo.result.record import Record


def usage_lines(record: Record, source: str) -> list[str]:
    """`source` is where the result can be loaded from. Names that are not identifiers are replaced."""
    if not record.recommended.plan:
        return []
    call, backend = record.calls[0], backend_named(record.backend)
    arguments = [variable(name, f"argument{n}") for n, name in enumerate(call.parameters)]
    block = [f"block = {record.block}  # with the grid that goes with it"] * bool(record.block)
    return [
        *block,
        f"result = layoutevo.load({source!r})",
        f"fast = result.wrap({variable(call.name, 'kernel')})",
        f"{backend.call_text('fast', arguments)}  # packs, runs, and writes the results back",
        f"{', '.join(arguments)}{',' * (len(arguments) == 1)} = result.pack({', '.join(arguments)})"
        "  # or pack once, and call fast many times with no copy",
    ]
