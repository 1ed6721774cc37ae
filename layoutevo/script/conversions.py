"""Writing the conversions around a region: packing before it, and writing back after it, however it ends."""

import ast
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from layoutevo.handover.functions import free_name
from layoutevo.handover.source import PythonSource
from layoutevo.handover.strides import rearranged
from layoutevo.layout import Plan
from layoutevo.script.births import order_of
from layoutevo.script.editing import Editor
from layoutevo.script.flow.files import evaluated_in
from layoutevo.script.flow.reach import Reach
from layoutevo.script.locations import Use
from layoutevo.script.loops import NUMPY, Region


@dataclass(frozen=True)
class Lines:
    """The statements that `pack` all copies, that `write_back` those that change, and that `refresh` them."""

    pack: Sequence[str]
    write_back: Sequence[str]
    refresh: Sequence[str]


def names_of_copies(editor: Editor, region: Region) -> dict[str, str]:
    """`u_packed` for `self.u`."""
    names: dict[str, str] = {}
    for text in region.variables:
        taken = {*editor.source_of(region.statement).words, *names.values()}
        words = re.findall(r"[^\W\d]\w*", text)
        names[text] = free_name(f"{words[-1]}_packed", taken)
    return names


def packing_lines(
    region: Region,
    copies: Mapping[str, str],
    is_written: Callable[[Use], object],
    packing: Callable[[str, bool], tuple[str, str, str]],
) -> Lines:
    """`packing` gives a variable as a plain array, its function that packs, and the one that unpacks.

    It is told whether the variable is written, since only then is the last needed.
    """
    written = region.with_their_partners(
        {ast.unparse(one.node) for one in region.passed if is_written(one.use)}
    )
    packs, write_back = [], []
    for text, copy in copies.items():
        plain, pack, unpack = packing(text, text in written)
        packs.append(f"{copy} = {pack}({plain})")
        write_back += [f"{unpack}({copy}, {plain})"] * (text in written)
    return Lines(packs, write_back, packs)


def convert_strides(editor: Editor, reach: Reach, region: Region, plan: Plan) -> None:
    copies, np = names_of_copies(editor, region), editor.module(region.statement, "numpy")
    layouts = {text: plan[one.use.buffer] for text, one in region.variables.items()}
    conditions = [*region.conditions]
    for text, layout in layouts.items():
        ranks = {getattr(one, "rank", None) for one in reach.facts.values[region.variables[text].node]}
        if not order_of(layout) and ranks != {len(layout.shape)}:
            conditions.append(f"{text}.ndim == {len(layout.shape)}")
    indent = _indent(editor, region.statement)

    read = {text: reach.safely_read(one.node) for text, one in region.variables.items()}

    def copying(text: str, line: str) -> list[str]:
        return [f"if {copies[text]} is not {read[text]}:", indent + line] if conditions else [line]

    pack = [f"{copies[text]} = {rearranged(text, layout, np)}" for text, layout in layouts.items()]
    if conditions:
        test = " and ".join(dict.fromkeys(conditions)).replace(NUMPY, np)
        unconverted = f"{', '.join(copies.values())} = {', '.join(read.values())}"
        pack = [unconverted, f"if {test}:", *(indent + one for one in pack)]
    written = [text for text in copies if text in region.written]
    write_back = [line for text in written for line in copying(text, f"{text}[...] = {copies[text]}")]
    refresh = [line for text in copies for line in copying(text, f"{copies[text]}[...] = {text}")]
    for node in region.renamed:
        editor.replace(node, copies[ast.unparse(node)])
    write_region(editor, reach, region, copies, Lines(pack, write_back, refresh))


def write_region(
    editor: Editor, reach: Reach, region: Region, copies: Mapping[str, str], lines: Lines
) -> None:
    source, statement = editor.source_of(region.statement), region.statement
    indent, depths = _indent(editor, statement), Counter[int]()

    def around(inner: ast.stmt, before: Sequence[str], after: Sequence[str]) -> Callable[[], None]:
        """Writes what comes before. What it gives writes the rest, once all that lies within is written."""
        margin = indent * depths[inner.lineno] + source.indentation_of(inner)
        start, end = source.lines_of(inner)
        if after and inner not in region.swaps and (_jumps_out(inner) or reach.may_be_caught(inner)):
            before, after = [*before, "try:"], ["finally:", *(indent + one for one in after)]
            depths.update(_code_lines(source, inner))
        source.insert(start, "".join(f"{margin}{one}\n" for one in before))
        return lambda: source.insert(end, "".join(f"\n{margin}{one}" for one in after))

    editor.note(statement)
    finish = around(statement, lines.pack, lines.write_back)
    for inner, may_write in region.needs_plain.items():
        around(inner, lines.write_back, lines.refresh if may_write else ())()
    for swap in region.swaps:
        sides: list[Any] = [swap.targets[0], swap.value]
        targets, values = (", ".join(copies[ast.unparse(one)] for one in side.elts) for side in sides)
        if source.has_its_own_lines(swap):
            around(swap, (), [f"{targets} = {values}"])()
        else:
            source.add_after(swap, f"{targets} = {values}")
    finish()
    for line, depth in depths.items():
        source.insert(source.line_range(line, line)[0], indent * depth)


def _jumps_out(statement: ast.stmt) -> bool:
    """Whether a `return`, or a `break` or `continue` in a loop's `else`, can skip what follows it."""
    in_else = [one for part in getattr(statement, "orelse", ()) for one in ast.walk(part)]
    returns = any(isinstance(one, ast.Return) for one in evaluated_in(statement))
    return returns or any(isinstance(one, ast.Break | ast.Continue) for one in in_else)


def _indent(editor: Editor, statement: ast.stmt) -> str:
    """One level, as the file has it."""
    source = editor.source_of(statement)
    blocks = [one for one in ast.walk(source.tree) if isinstance(one, ast.stmt) and one.col_offset]
    return min(filter(None, map(source.indentation_of, blocks)), key=len, default="    ")


def _code_lines(source: PythonSource, statement: ast.stmt) -> list[int]:
    """The lines of a statement that may be indented: those that are not blank, and not inside a string."""
    strings = [one for one in ast.walk(statement) if isinstance(one, ast.Constant | ast.JoinedStr)]
    inside = {line for one in strings for line in range(one.lineno + 1, (one.end_lineno or 0) + 1)}
    lines = range(statement.lineno, (statement.end_lineno or 0) + 1)
    return [
        one for one in lines if one not in inside and source.text[slice(*source.line_range(one, one))].strip()
    ]
