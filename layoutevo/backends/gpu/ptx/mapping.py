"""Making a kernel find its arrays' elements in other layouts, with no change to its source.

The kernel is given a made-up address for such an array, and works out pointers into it as it always did. Just
before each access, the pointer is turned into indices, and those into the element's real address.
"""

import re
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

from layoutevo.backends.gpu.ptx.arithmetic import Lines, SeenArray, at_indices, divided, exact_quotient
from layoutevo.backends.gpu.ptx.assembly import Access, Assembly, packed_in_vain
from layoutevo.backends.gpu.ptx.text import ATOMIC, Edit, Instruction, edited, names_in, written_out
from layoutevo.layout.expression import INDEX, Expression, in_order

TAG_SHIFT = 56
"""A made-up address has its array's number from this bit up, where no real address has any."""
_SHARED_START = 1 << 24  # such addresses have 32 bits, and a pointer may pass below its array
_LINEAR = (INDEX, "+", "-", "*", "<<")
_SIGN_BIT = 1 << 31
_STORAGE_ALIGNMENT = 256  # what CUDA gives every allocation; knowing it, the compiler joins loads of fields

Address = tuple[str, int]
Relocation = Callable[[Lines, Access, Address], Address]
"""Writes the code for one part of an access, and gives the address that it is to use."""


class Move(NamedTuple):
    """An array that is `seen` one way, and lies another, in a storage of `nbytes`.

    `offsets` are over its indices. There is one, in elements, or one for each field of a record, in bytes.
    """

    seen: SeenArray
    offsets: tuple[Any, ...]
    nbytes: int
    is_wide: bool = False  # whether its arithmetic passes 31 bits, although its size does not

    def bits(self, constant: int) -> int:
        """For an access that adds a constant to its pointer, which may lie that far outside the array."""
        farthest = max(self.seen.span + abs(constant), self.nbytes)
        return 64 if self.is_wide or farthest >= _SIGN_BIT else 32


def moved(assembly: Assembly, moves: Mapping[str, Move], constants: Mapping[int, int]) -> str:
    """The module's text, for arrays that lie as `moves` say, and with `constants` for some parameters."""
    for name in moves.keys() & assembly.obstacles.keys():
        raise packed_in_vain(name, assembly.obstacles[name])

    def relocation(lines: Lines, access: Access, address: Address) -> Address:
        if len(access.arrays) == 1 and access.is_sure:
            return _located(lines, assembly, access.arrays[0], moves[access.arrays[0]], access, address)
        chosen = lines.new(64, "add.s64", *address)
        for name in moves.keys() & access.arrays:
            real = lines.new(64, "add.s64", *_located(lines, assembly, name, moves[name], access, address))
            chosen = lines.new(64, "selp.b64", real, chosen, leads_into(lines, assembly, name, address))
        return chosen, 0

    edits = [*redirected(assembly, moves, relocation), *_constant_parameters(assembly, constants)]
    text = edited(assembly.text, edits)
    for name in moves.keys() & assembly.shared.keys():
        declaration = rf"(\.shared\b[^;\n]* {re.escape(assembly.shared[name].symbol)})\[\d+\];"
        text = re.sub(declaration, rf"\1[{moves[name].nbytes}];", text)
    return text


def redirected(assembly: Assembly, names: Collection[str], relocation: Relocation) -> Iterator[Edit]:
    """The edits that give these arrays made-up addresses, and relocate each access to them."""
    made_up = {assembly.sources[name]: made_up_start(assembly, name) for name in names}
    shared = assembly.shared.keys() & names
    for one in assembly.kernel.instructions:
        source = one.address[0] if one.address and one.space == "param" else "".join(one.operands[1:2])
        if source in made_up and (one.space == "param" or not one.address):
            yield _copy(one, made_up[source])
        elif one.kind == "cvta" and shared.intersection(assembly.pointers.arrays_at(source)):
            yield _copy(one, source)
    for access in assembly.accesses:
        one = access.instruction
        if any(name in names for name in access.arrays):
            yield *one.span, _relocated(assembly, access, relocation)
        elif access.is_sure and not one.space and not assembly.shared.keys() & access.arrays:
            yield *one.span, written_out(one.guard, _in_space(one, "global"), one.operands)


def made_up_start(assembly: Assembly, name: str) -> int:
    return _SHARED_START if name in assembly.shared else [*assembly.parameters].index(name) + 1 << TAG_SHIFT


def leads_into(lines: Lines, assembly: Assembly, name: str, address: Address) -> str:
    """A predicate: whether a pointer is one of those made up for this array."""
    half_way = 1 << TAG_SHIFT - 1
    distance = lines.new(64, "add.s64", address[0], half_way - made_up_start(assembly, name))
    return lines.new("pred", "setp.lt.u64", distance, 2 * half_way)


def distance_into(lines: Lines, assembly: Assembly, name: str, base: str, bits: int) -> str:
    """A register with a made-up pointer's distance from the start of its array."""
    if base == assembly.sources[name]:
        return lines.new(bits, f"mov.b{bits}", 0)
    if name in assembly.shared:
        distance = lines.new(32, "sub.s32", lines.new(32, "cvt.u32.u32", base), _SHARED_START)
        return lines.new(bits, f"cvt.s{bits}.s32", distance)
    if bits == 32:
        return lines.new(32, "cvt.u32.u64", base)
    return lines.new(64, "sub.s64", base, made_up_start(assembly, name))


def real_start(lines: Lines, assembly: Assembly, name: str) -> str:
    if name in assembly.shared:
        return lines.new(32, "mov.u32", assembly.sources[name])
    return lines.new(64, "ld.param.u64", f"[{assembly.sources[name]}]")


def _relocated(assembly: Assembly, access: Access, relocation: Relocation) -> str:
    """The scalars of a vector may part in shared memory and in records, so each gets an access of its own."""
    one, lines = access.instruction, Lines()
    assert one.address
    (base, offset), is_shared = one.address, access.arrays[0] in assembly.shared
    is_split = one.kind not in ATOMIC and (is_shared or any(map(assembly.has_records, access.arrays)))
    count = one.lanes if is_split else 1
    words = _in_space(one, "shared" if is_shared else "global") if access.is_sure else one.words
    words = [word for word in words if count == 1 or word != f"v{count}"]
    addresses = [relocation(lines, access, (base, offset + n * one.scalar_bytes)) for n in range(count)]
    for n, (register, added) in enumerate(addresses):
        operands = [
            f"[{register}+{added}]" if operand[0] == "[" else _scalar(operand, n) if count > 1 else operand
            for operand in one.operands
        ]
        if operands[0] != "_":
            lines.add(".".join(words), *operands, guard=one.guard)
    return str(lines)


def _scalar(operand: str, number: int) -> str:
    return operand.strip("{}").split(",")[number].strip() if operand[0] == "{" else operand


def _in_space(one: Instruction, space: str) -> list[str]:
    """An access that names its kind of memory is quicker than one that finds it out."""
    return [*one.words] if one.space else [one.kind, space, *one.words[1:]]


def _located(
    lines: Lines, assembly: Assembly, name: str, move: Move, access: Access, address: Address
) -> Address:
    """The accesses of an unrolled loop differ only in their constant, and share as much work as they can."""
    bits, seen, one = move.bits(address[1]), move.seen, access.instruction
    offset, unit, field = move.offsets[0], seen.itemsize, None
    if assembly.has_records(name):
        field = assembly.field_at(name, address, one.scalar_bytes)
        assert field
        offset, unit = move.offsets[field[0]], 1
    index, within, rows = _indices(assembly, name, move, address)
    within = field[1] if field else 0 if one.scalar_bytes == unit else within
    # With one register and different constants, the compiler sees that two fields never overlap.
    varying, constant = _split_off_constant(offset)
    offset, first = (varying, constant * unit) if abs(constant * unit) < _SIGN_BIT // 4 else (offset, 0)
    added = 0
    if rows:
        further = [rows * (axis == seen.axes[0]) for axis in range(len(index))]
        added = (at_indices(offset, further, bits) - at_indices(offset, [0] * len(index), bits)) * unit
        overflows = abs(added) >= _SIGN_BIT // 2 or (bits == 32 and move.nbytes + abs(added) >= _SIGN_BIT)
        if overflows or not is_linear(offset):
            index, added = [i + more for i, more in zip(index, further)], 0
    place, added = at_indices(offset, index, bits), added + first
    if isinstance(within, int):
        added += within
    else:
        place, unit = place * unit + within, 1
    (register,) = lines.computed([place], distance_into(lines, assembly, name, address[0], bits), bits)
    start = real_start(lines, assembly, name)
    if name in assembly.shared:
        return lines.new(32, "mad.lo.s32", register, unit, start), added
    if field:
        start = lines.new(64, "and.b64", start, -_STORAGE_ALIGNMENT)
    return lines.new(64, "mad.wide.s32" if bits == 32 else "mad.lo.s64", register, unit, start), added


def _split_off_constant(value: Any) -> tuple[Any, int]:
    """Two values that add up to this one, the second a whole number."""
    if isinstance(value, int):
        return 0, value
    if value.operation != "+":
        return value, 0
    (left, first), (right, second) = map(_split_off_constant, value.operands)
    return left + right, first + second


def _indices(assembly: Assembly, name: str, move: Move, address: Address) -> tuple[list[Any], Any, int]:
    """The indices, the byte within the element, and a constant that is still to be added to the slowest."""
    (base, constant), seen, bits, byte = address, move.seen, move.bits(address[1]), Expression(INDEX, 0)
    if not seen.axes:
        return *seen.indices(byte + constant, bits), 0
    row = seen.strides[seen.axes[0]]
    is_short = name in assembly.shared or row == seen.itemsize
    if is_short and (known := assembly.remainder((base, 0), row)) is not None:
        rows, rest = divmod(known + constant, row)
        first = exact_quotient(byte - known, row, bits)
    else:
        rows, constant = divmod(constant, row) if row.bit_count() == 1 else (0, constant)
        first, rest = divided(byte + constant, row, bits)
    index, within = seen.indices(rest, bits, first=1)
    index[seen.axes[0]] = first
    return index, within, rows


def is_linear(offset: Any) -> bool:
    return all(part.operation in _LINEAR for part in in_order([offset]))


def _constant_parameters(assembly: Assembly, constants: Mapping[int, int]) -> Iterator[Edit]:
    values = {assembly.kernel.parameters[position]: value for position, value in constants.items()}
    for one in assembly.kernel.instructions:
        if one.space == "param" and one.address and one.address[0] in values and one.width == 8:
            yield _copy(one, values[one.address[0]])


def _copy(one: Instruction, value: object) -> Edit:
    """In place of an instruction, one that sets its target."""
    (target,) = names_in(one.operands[0])
    return *one.span, written_out(one.guard, ["mov", f"b{8 * one.scalar_bytes}"], [target, value])
