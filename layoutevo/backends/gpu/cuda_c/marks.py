"""Reading a program's PTX: what becomes of the addresses that accessors give, and its variables."""

import math
import re
from typing import NamedTuple

from layoutevo.backends.gpu.cuda_c.maps import ELEMENT_MARK
from layoutevo.backends.gpu.cuda_c.source import users_file
from layoutevo.backends.gpu.ptx.text import READING, Function, Instruction, functions_in

_MARK = re.compile(rf"{ELEMENT_MARK} (\w+) (\d+)")
_VARIABLE = re.compile(
    r"^(?:\.visible |\.weak |\.common )?\.(const|global) .*?"
    r"\.[bsuf](\d+) ([\w$]+)((?:\[\d+\])*)(?: = (.*))?;",
    re.MULTILINE,
)
_COPIES, _TESTS = ("mov", "cvta", "selp"), ("isspacep", "prefetch", "prefetchu")


class Element(NamedTuple):
    """One use of an accessor."""

    array: str
    size: int


class Variable(NamedTuple):
    """A `__constant__` or `__device__` variable. It `has_addresses` if it starts with its module's."""

    name: str
    size: int
    constant: bool
    has_addresses: bool


def element_uses(ptx: str) -> tuple[set[str], set[str]]:
    """The arrays that are written, and those of which an element's address serves for anything else.

    An address may be copied, and be the target of a load, a store or an atomic within its element. Whatever
    is not on that list counts: arithmetic, a wider access, and handing it to memory or to a real call.
    """
    written, escapes = set(), set()
    for function in functions_in(ptx, users_file):
        addresses = _addresses(function)
        for one in function.instructions:
            if one.kind in _TESTS or _is_copy(one):
                continue
            base, start = one.address or ("", 0)
            for element in addresses.get(base, ()):
                written |= set() if one.kind in READING else {element.array}
                escapes |= {element.array} if start < 0 or start + one.width > element.size else set()
            escapes |= {element.array for name in one.values for element in addresses.get(name, ())}
    return written, escapes


def variables(ptx: str) -> list[Variable]:
    """Those that the code uses, without the compiler's own strings and tables."""
    return [
        Variable(
            name,
            int(bits) // 8 * math.prod(map(int, re.findall(r"\d+", extents))),
            space == "const",
            bool(re.search(r"(?<![\w.])[A-Za-z_$]", initial)),
        )
        for space, bits, name, extents, initial in _VARIABLE.findall(ptx)
        if not name.startswith(("$", "__")) and len(re.findall(rf"(?<![\w$%.]){re.escape(name)}\b", ptx)) > 1
    ]


def _is_copy(one: Instruction) -> bool:
    """With braces, `mov` splits a register or joins two."""
    return one.kind in _COPIES and not any("{" in operand for operand in one.operands)


def _addresses(function: Function) -> dict[str, set[Element]]:
    """Each register that is marked, or may hold a copy of one that is."""
    addresses: dict[str, set[Element]] = {}
    for one in function.instructions:
        if mark := _MARK.match(one.comment):
            addresses.setdefault(one.targets[0], set()).add(Element(mark[1], int(mark[2])))
    growing = True
    while growing:
        growing = False
        for one in filter(_is_copy, function.instructions):
            held = {element for source in one.values for element in addresses.get(source, ())}
            if not held <= addresses.setdefault(one.targets[0], set()):
                addresses[one.targets[0]] |= held
                growing = True
    return addresses
