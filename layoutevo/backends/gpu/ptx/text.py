"""The functions and instructions of a PTX module."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

_HEAD = re.compile(r"\.(entry|func)\s+(?:\([^)]*\)\s*)?([\w$]+)\s*(?:\(([^)]*)\))?[^{;]*([{;])")
_PIECE = re.compile(
    r"\s*(?:(?P<skipped>//[^\n]*|/\*.*?\*/)|\.loc\s(?P<place>[^\n]*)|(?P<brace>[{}])|(?P<label>[\w$%]+:(?!:))"
    r"|(?P<statement>[^;]*;)(?=[ \t]*(?://[ \t]*(?P<comment>[^\n]*))?))",
    re.DOTALL,
)
_STATEMENT = re.compile(r"(@!?[%\w$]+)?\s*([^\s;]*)\s*(.*?)\s*;", re.DOTALL)
_OPERAND = re.compile(r"\[[^\]]*\]|\{[^}]*\}|\([^)]*\)|[^,\s][^,]*")
_ADDRESS = re.compile(r"\[\s*([%\w$]+)\s*(?:\+\s*(-?\w+)\s*)?\]")
_NAME = re.compile(r"(?<![\w.])[%A-Za-z_$][\w$]*")
_TYPE = re.compile(r"(?:[bsuf]|bf)(\d+)(?:x(\d))?")
_FILE = re.compile(r'\.file\s+(\d+)\s+"([^"]*)"')
_PLACE = re.compile(r"(?:^|inlined_at)\s*(\d+) (\d+)")
_SPACES = ("global", "shared", "local", "const", "param")
READING, WRITING, ATOMIC = ("ld", "ldu"), ("st",), ("atom", "red")

Edit = tuple[int, int, str]
"""A stretch of a text, and what takes its place."""


@dataclass(frozen=True, eq=False)
class Instruction:
    """`words` are the parts of its name, as in `ld.global.f32`. `line` is a `file:line` of the user's.

    A branch may lead to one that `is_labelled`.
    """

    span: tuple[int, int]
    guard: str
    words: tuple[str, ...]
    operands: tuple[str, ...]
    line: str
    comment: str
    is_labelled: bool

    @property
    def kind(self) -> str:
        return self.words[0]

    @property
    def space(self) -> str:
        """The kind of memory that it names, or nothing."""
        return next((space for word in self.words if (space := word.partition("::")[0]) in _SPACES), "")

    @cached_property
    def address(self) -> tuple[str, int] | None:
        """The register or symbol of a load, a store or an atomic, and the bytes that are added to it."""
        if self.kind in READING + WRITING + ATOMIC:
            for found in filter(None, map(_ADDRESS.fullmatch, self.operands)):
                return found[1], int(found[2] or "0", 0)
        return None

    @property
    def has_brackets(self) -> bool:
        """Whether it names memory in any way."""
        return any(operand.startswith("[") for operand in self.operands)

    @property
    def lanes(self) -> int:
        """The scalars that it moves at once."""
        return next((int(word[1:]) for word in self.words if re.fullmatch(r"v\d+", word)), 1)

    @property
    def scalar_bytes(self) -> int:
        types = [found for word in self.words if (found := _TYPE.fullmatch(word))]
        return int(types[-1][1]) // 8 * int(types[-1][2] or 1) if types else 0

    @property
    def width(self) -> int:
        return self.lanes * self.scalar_bytes

    @cached_property
    def targets(self) -> list[str]:
        """The registers that it sets."""
        first = self.operands[0] if self.operands else ""
        sets_none = first.startswith("[") or self.kind in ("bra", "bar", "barrier", "nanosleep")
        return [] if sets_none or (self.kind == "call" and not first.startswith("(")) else names_in(first)

    @cached_property
    def values(self) -> list[str]:
        """The registers and symbols that it reads, apart from its `address`."""
        read = self.operands[bool(self.targets) :]
        return [name for one in read if not (self.address and one.startswith("[")) for name in names_in(one)]


@dataclass(frozen=True, eq=False)
class Function:
    """`start` is the place in the text that follows its opening brace."""

    name: str
    is_kernel: bool
    parameters: tuple[str, ...]
    instructions: tuple[Instruction, ...]
    start: int


def names_in(operand: str) -> list[str]:
    return _NAME.findall(operand)


def number_in(operand: str) -> int | None:
    return int(operand.rstrip("U"), 0) if re.fullmatch(r"-?(0x[\da-fA-F]+|0|[1-9]\d*)U?", operand) else None


def written_out(guard: str, words: Iterable[str], operands: Iterable[object]) -> str:
    return f"{guard} {'.'.join(words)} {', '.join(map(str, operands))};".strip()


def edited(text: str, edits: Iterable[Edit]) -> str:
    pieces, done = [], 0
    for start, end, new in sorted(edits, key=lambda edit: edit[:2]):
        pieces += [text[done:start], new]
        done = end
    return "".join([*pieces, text[done:]])


def functions_in(text: str, users_file: Callable[[str], str]) -> Iterator[Function]:
    """Those that have a body. `users_file` gives the name for a path, or nothing if it is not the user's.

    An instruction from any other file gets the user's line that led to it.
    """
    files = {number: name for number, path in _FILE.findall(text) if (name := users_file(path))}
    for head in _HEAD.finditer(text):
        if head[4] == "{":
            parameters = [names_in(one)[-1] for one in (head[3] or "").split(",") if one.strip()]
            body = _instructions(text, head.end(), files)
            yield Function(head[2], head[1] == "entry", tuple(parameters), tuple(body), head.end())


def _instructions(text: str, at: int, files: dict[str, str]) -> Iterator[Instruction]:
    depth, line, is_labelled = 1, "", False
    while depth and (piece := _PIECE.match(text, at)):
        at = piece.end()
        depth += {"{": 1, "}": -1}.get(piece["brace"], 0)
        is_labelled |= bool(piece["label"])
        places = _PLACE.findall(piece["place"] or "")
        line = next((f"{files[file]}:{n}" for file, n in places if file in files and int(n)), line)
        parts = _STATEMENT.fullmatch(piece["statement"] or "")
        if parts and not parts[2].startswith("."):
            words, operands = parts[2].split("."), map(str.strip, _OPERAND.findall(parts[3]))
            span, comment = piece.span("statement"), piece["comment"] or ""
            yield Instruction(span, parts[1] or "", tuple(words), tuple(operands), line, comment, is_labelled)
            is_labelled = False
