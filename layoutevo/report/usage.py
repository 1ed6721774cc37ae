"""The Python that puts a result to use."""

from layoutevo.backends.registry import backend_named
from layoutevo.candidate import Candidate
from layoutevo.report.numpy_code import variable
from layoutevo.result.record import Record


def usage_lines(record: Record, source: str) -> list[str]:
    """`source` is where the result can be loaded from. Names that are not identifiers are replaced.

    A call on plain arrays pays for its copies each time, so it is shown only where it was seen to gain.
    """
    calls = {call.kernel_name: call for call in record.calls}
    # Otherwise the kernels make all the arrays that change.
    packs = not all(record.arrays[name].site for name in record.recommended.plan)
    lines = [f"result = layoutevo.load({source!r})"]
    for name, call in calls.items():
        kernel = variable(name, "kernel")
        fast, pack = (f"fast_{kernel}", f"pack_for({kernel}, ") if len(calls) > 1 else ("fast", "pack(")
        arguments = [variable(one, f"argument{n}") for n, one in enumerate(call.parameters)]
        listed, called = ", ".join(arguments), backend_named(record.backend).call_text(fast, arguments)
        lines.append(f"{fast} = result.wrap({kernel})")
        if packs:
            lines.append(
                f"{listed}{',' * (len(arguments) == 1)} = result.{pack}{listed})  # once; .unpack() undoes it"
            )
        lines.append(called + "  # as often as you like, with no copy" * packs)
    if packs and record.with_packing and record.with_packing.shows_gain:
        lines.append(
            f"# On plain arrays, fast packs and writes back each time: {record.with_packing.speedup}."
        )
    return lines


def block_lines(row: Candidate) -> list[str]:
    return [f"block = {row.block}  # with the grid that goes with it"] * bool(row.block)
