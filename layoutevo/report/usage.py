"""The Python that puts a result to use."""

from layoutevo.backends.registry import backend_named
from layoutevo.candidate import Candidate
from layoutevo.report.numpy_code import variable
from layoutevo.result.record import Record


def usage_lines(record: Record, source: str) -> list[str]:
    """`source` is where the result can be loaded from. Names that are not identifiers are replaced.

    A call on plain arrays pays for its copies each time, so it is shown only where it was seen to gain.
    """
    row, call = record.recommended, record.calls[0]
    arguments = [variable(name, f"argument{n}") for n, name in enumerate(call.parameters)]
    listed, fast = ", ".join(arguments), backend_named(record.backend).call_text("fast", arguments)
    lines = [
        f"result = layoutevo.load({source!r})",
        f"fast = result.wrap({variable(call.name, 'kernel')})",
    ]
    if all(record.arrays[name].site for name in row.plan):  # the kernel makes them all itself
        return [*lines, fast]
    lines += [
        f"{listed}{',' * (len(arguments) == 1)} = result.pack({listed})  # once; .unpack() undoes it",
        f"{fast}  # as often as you like, with no copy",
    ]
    if record.with_packing and record.with_packing.shows_gain:
        lines.append(
            f"# On plain arrays, fast packs and writes back each time: {record.with_packing.speedup}."
        )
    return lines


def block_lines(row: Candidate) -> list[str]:
    return [f"block = {row.block}  # with the grid that goes with it"] * bool(row.block)
