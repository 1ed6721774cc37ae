"""Optimised LLVM code as functions, blocks and instructions, each with its line in the user's source."""

import re
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, cached_property

_NAME = r'(?:[-\w.$]+|"[^"]*")'
_LABEL = re.compile(rf"({_NAME}):")
_INSTRUCTION = re.compile(rf"  (?:(%{_NAME}) = )?(?:(?:no|must)?tail )?([a-z]\w*)")
_VALUE, _FUNCTION = re.compile(f"%{_NAME}"), re.compile(rf"@({_NAME})\(")
_TARGET, _INCOMING = re.compile(f"label %({_NAME})"), re.compile(rf", %({_NAME}) \]")
_LOCATION = re.compile(r"!dbg !(\d+)")
_INLINE = re.compile(r"llvm\.(?!(exp|exp2|log|log2|log10|pow|a?sin|a?cos|a?tan2?|sincos|[a-z]+h|mem\w+)\.)")


@dataclass(eq=False)
class Instruction:
    """`row` is its place in the module's text. `line` is a `file:number`, or empty in numba's own code."""

    row: int
    text: str
    name: str
    opcode: str
    line: str

    @cached_property
    def operands(self) -> list[str]:
        return _VALUE.findall(_INCOMING.sub("", self.text))[bool(self.name) :]

    @cached_property
    def callee(self) -> str:
        """Empty unless the machine really makes a call."""
        found = _FUNCTION.search(self.text) if self.opcode == "call" else None
        name = found[1].strip('"') if found else "a function" * (self.opcode == "call")
        return "" if _INLINE.match(name) else name


@dataclass(eq=False)
class Block:
    """`count` is how often it ran, once that is known."""

    function: "Function"
    label: str
    instructions: list[Instruction] = field(default_factory=list)
    count: float = 0.0

    @cached_property
    def successors(self) -> list["Block"]:
        return [self.function.blocks[label] for label in _TARGET.findall(self.instructions[-1].text)]


@dataclass(eq=False)
class Function:
    name: str
    blocks: dict[str, Block] = field(default_factory=dict)

    @cached_property
    def values(self) -> dict[str, Instruction]:
        return {one.name: one for block in self.blocks.values() for one in block.instructions if one.name}


def functions_in(rows: list[str]) -> list[Function]:
    notes = dict(row[1:].split(" = ", 1) for row in rows if row.startswith("!"))

    def part(note: str, name: str) -> str:
        found = re.search(rf'\b{name}: [!"]?(\w+)', notes.get(note, ""))
        return found[1] if found else ""

    @cache
    def line_of(note: str) -> str:
        """An instruction that LLVM merged from several lines has none, or that of the call around it."""
        if not note or (number := part(note, "line")) in ("", "0"):
            return note and line_of(part(note, "inlinedAt"))
        with suppress(ValueError):  # a table that is not ours
            file = bytes.fromhex(part(part(part(note, "scope"), "file"), "filename"))
            return f"{file.decode(errors='surrogateescape')}:{number}" if file else ""
        return ""

    functions: list[Function] = []
    block = None
    for row, text in enumerate(rows):
        if text.startswith("define ") and (name := _FUNCTION.search(text)):
            functions.append(Function(name[1].strip('"')))
            block = Block(functions[-1], "")
        elif text == "}":
            block = None
        elif block and (label := _LABEL.match(text)):
            block = Block(block.function, label[1])
        elif block and (found := _INSTRUCTION.match(text)):
            note = _LOCATION.search(text)
            line = line_of(note[1] if note else "")
            block.instructions.append(Instruction(row, text, found[1] or "", found[2], line))
            block.function.blocks[block.label] = block
        elif block and block.instructions:  # the cases of a switch
            block.instructions[-1].text += text
    return functions
