"""Reading PTX, the compiler's assembly text: what becomes of the addresses of elements, and variables."""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

from layoutevo.backends.cuda_c.maps import ELEMENT_MARK
from layoutevo.backends.cuda_c.source import SOURCE_NAME

_MARK = re.compile(rf"mov\.u64 (%\w+), %\w+; // {ELEMENT_MARK} (\w+) (\d+)")
_PLACE = re.compile(r"(?:\.loc|inlined_at)\s+(\d+) (\d+)")
_INSTRUCTION = re.compile(r"[\s{}]*(?:[\w$]+:\s+)*(?:@!?%?\w+\s+)?([\w.:]+)\s+(.*)", re.DOTALL)
_ADDRESS = re.compile(r"\[\s*(%?\w+)\s*(?:\+\s*(-?\d+)\s*)?\]")
_NAME = re.compile(r"%?[\w$]+")
_TYPE = re.compile(r"\.(?:[bsuf]|bf)(\d+)(?:x(\d))?\b")
_VARIABLE = re.compile(
    r"^(?:\.visible |\.weak |\.common )?\.(const|global) (.*?) ([\w$]+)((?:\[\d+\])*)(?: = (.*))?;",
    re.MULTILINE,
)
_COPIES, _TESTS = ("mov", "cvta", "selp"), ("isspacep",)
_LOADS, _STORES = ("ld", "ldu", "prefetch", "prefetchu"), ("st", "atom", "red")


class Element(NamedTuple):
    """One use of an accessor, at a line of the user's source."""

    array: str
    size: int
    line: int


class Variable(NamedTuple):
    """A `__constant__` or `__device__` variable. It `has_addresses` if it starts with its module's."""

    name: str
    size: int
    constant: bool
    has_addresses: bool


def element_uses(ptx: str) -> tuple[set[str], dict[str, int]]:
    """The arrays that are written, and a line for each whose element's address serves for anything else.

    An address may be copied, and be the target of a load, a store or an atomic within its element. Whatever
    is not on that list counts: arithmetic, a wider access, and handing it to memory or to a real call.
    """
    written, escapes = set(), {}
    files = re.findall(rf'\.file\s+(\d+) "(?:[^"]*/)?{SOURCE_NAME}"', ptx)
    for function in re.split(r"\.(?:entry|func)\b", ptx):
        instructions = [*_instructions(function)]
        addresses = _followed(_marked(function, files), instructions)
        for operation, operands in instructions:
            kind = operation.partition(".")[0]
            if kind in _TESTS or _is_copy(kind, operands):
                continue
            values = operands if operands.startswith("[") else operands.partition(",")[2]
            if kind in _LOADS + _STORES and (place := _ADDRESS.search(operands)):
                start, values = int(place[2] or 0), values.replace(place[0], "")
                for element in addresses.get(place[1], ()):
                    written |= {element.array} if kind in _STORES else set()
                    if start < 0 or start + _width(operation) > element.size:
                        escapes[element.array] = element.line
            for name in _NAME.findall(values):
                escapes |= {element.array: element.line for element in addresses.get(name, ())}
    return written, escapes


def variables(ptx: str) -> list[Variable]:
    """Those that the code uses, without the compiler's own strings and tables."""
    return [
        Variable(
            name,
            _width(kind) * math.prod(map(int, re.findall(r"\d+", extents))),
            space == "const",
            bool(re.search(r"(?<![\w.])[A-Za-z_$]", initial)),
        )
        for space, kind, name, extents, initial in _VARIABLE.findall(ptx)
        if not name.startswith(("$", "__")) and len(re.findall(rf"(?<![\w$%.]){re.escape(name)}\b", ptx)) > 1
    ]


def _marked(function: str, files: list[str]) -> dict[str, set[Element]]:
    addresses: dict[str, set[Element]] = {}
    line = 0
    for text in function.splitlines():
        line = next((int(number) for file, number in _PLACE.findall(text) if file in files), line)
        if mark := _MARK.search(text):
            addresses.setdefault(mark[1], set()).add(Element(mark[2], int(mark[3]), line))
    return addresses


def _instructions(function: str) -> Iterator[tuple[str, str]]:
    for statement in re.sub(r"//.*|\.loc\s.*", "", function).split(";"):
        if found := _INSTRUCTION.match(statement):
            yield found[1], found[2]
        else:
            yield "unknown", f",{statement}"


def _is_copy(kind: str, operands: str) -> bool:
    """With braces, `mov` splits a register or joins two."""
    return kind in _COPIES and "{" not in operands


def _followed(
    addresses: dict[str, set[Element]], instructions: list[tuple[str, str]]
) -> dict[str, set[Element]]:
    """Add each register that may hold a copy of an address."""
    copies = [
        _NAME.findall(rest) for operation, rest in instructions if _is_copy(operation.split(".")[0], rest)
    ]
    growing = True
    while growing:
        growing = False
        for target, *sources in copies:
            held = {element for source in sources for element in addresses.get(source, ())}
            if not held <= addresses.get(target, set()):
                addresses[target], growing = held | addresses.get(target, set()), True
    return addresses


def _width(words: str) -> int:
    """The bytes that words such as `ld.global.v4.f32` speak of."""
    bits, packed = (_TYPE.findall(words) or [("0", "")])[-1]
    lanes = re.search(r"\.v(\d+)\b", words)
    return int(bits) // 8 * int(packed or 1) * (int(lanes[1]) if lanes else 1)
