"""Making a kernel check and report its accesses. The functions that it calls are in record.cu."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from layoutevo.backends.gpu.ptx.arithmetic import Lines, SeenArray
from layoutevo.backends.gpu.ptx.assembly import Access, Assembly
from layoutevo.backends.gpu.ptx.mapping import Address, distance_into, leads_into, real_start, redirected
from layoutevo.backends.gpu.ptx.text import ATOMIC, READING, Instruction, edited
from layoutevo.layout.expression import INDEX, Expression
from layoutevo.trace.gpu_sites import Site

_DECLARATIONS = """
.extern .func (.param .b32 result) le_is_sampled();
.extern .func le_record(.param .b64 word, .param .b32 site, .param .b32 is_shared);
.extern .func le_fault(.param .b64 byte, .param .b32 array);
"""
_OPENING = """
\t.reg .pred %le_sampled, %le_stores;
\t{ .reg .b32 %le; .param .b32 le_result; call (le_result), le_is_sampled, ();
\tld.param.b32 %le, [le_result]; setp.eq.b32 %le_sampled, %le, 2; setp.ne.b32 %le_stores, %le, 0; }
"""
_ENDS_A_BATCH = ("bra", "bar", "barrier", "call", "st", *ATOMIC)


class Watched(NamedTuple):
    """An array that is `seen` one way and has the real `strides`.

    Its word has each index at one of `shifts`. `numbers` are those of its fields in the trace, or its own.
    """

    seen: SeenArray
    strides: tuple[int, ...]
    shifts: Sequence[int]
    numbers: tuple[int, ...]


class WordForm(NamedTuple):
    """Where a word has an access's site and array, how many sites it can tell apart, and a store's flag."""

    site_shift: int
    sites: int
    array_shift: int
    store: int


def recording(assembly: Assembly, arrays: Mapping[str, Watched], form: WordForm, sites: list[Site]) -> str:
    """The module's text. An access out of range goes to the array's start. `sites` gains the kernel's."""
    described = _described(assembly)

    def relocation(lines: Lines, access: Access, address: Address) -> Address:
        one, chosen = access.instruction, ""
        sites.append(
            described[one]._replace(width=one.width if _is_whole(assembly, access) else one.scalar_bytes)
        )
        described[one] = described[one]._replace(waits=False, work=0)
        is_alone = len(access.arrays) == 1 and access.is_sure
        for name in arrays.keys() & access.arrays:
            active = _guard(lines, one)
            if not is_alone:
                mine = leads_into(lines, assembly, name, address)
                active = lines.new("pred", "and.pred", active, mine)
            site = _site_number(sites, form.sites)
            real = _watched(lines, assembly, name, arrays[name], one, address, active, form, site)
            if not is_alone:
                real = lines.new(64, "selp.b64", real, chosen or lines.new(64, "add.s64", *address), mine)
            chosen = real
        return chosen, 0

    start = assembly.text.index("\n", assembly.text.index(".address_size"))
    added = [(start, start, _DECLARATIONS)] * (_DECLARATIONS not in assembly.text)
    added.append((assembly.kernel.start, assembly.kernel.start, _OPENING))
    return edited(assembly.text, [*added, *redirected(assembly, arrays, relocation)])


def _is_whole(assembly: Assembly, access: Access) -> bool:
    return not any(name in assembly.shared or assembly.has_records(name) for name in access.arrays)


def _site_number(sites: Sequence[Site], most: int) -> int:
    """Of the newest site. Past the limit, an earlier one on its line stands for it."""
    if len(sites) <= most:
        return len(sites) - 1
    return next((n for n in range(most) if sites[n].line == sites[-1].line), most - 1)


def _described(assembly: Assembly) -> dict[Instruction, Site]:
    accesses = {access.instruction: access for access in assembly.accesses}
    sites, work = {}, 0
    pending: set[str] | None = None  # the registers that wait for the loads of a batch
    for one in assembly.kernel.instructions:
        work += 1
        pending = None if one.is_labelled else pending
        if one in accesses and one.address:
            is_far_load = one.kind in READING and accesses[one].arrays[0] not in assembly.shared
            waits = is_far_load and (pending is None or one.address[0] in pending)
            sites[one], work = Site(one.line, one.width, one.kind in ATOMIC, waits, work), 0
            if is_far_load:
                pending = {*one.targets} if waits or pending is None else pending | {*one.targets}
        if one.kind in _ENDS_A_BATCH:
            pending = None
        elif pending and pending.intersection(one.values):
            pending |= {*one.targets}
    return sites


def _guard(lines: Lines, one: Instruction) -> str:
    """A predicate: whether the instruction takes effect."""
    if not one.guard:
        return lines.new("pred", "setp.eq.b32", 0, 0)
    return lines.new("pred", "not.pred" if "!" in one.guard else "mov.pred", one.guard.lstrip("@!"))


def _watched(
    lines: Lines,
    assembly: Assembly,
    name: str,
    array: Watched,
    one: Instruction,
    address: Address,
    active: str,
    form: WordForm,
    site: int,
) -> str:
    """Check one access, report it, and give a register with its real address."""
    seen, is_shared = array.seen, name in assembly.shared
    field = assembly.field_at(name, address, one.scalar_bytes) if assembly.has_records(name) else None
    number = array.numbers[field[0] if field else 0]
    byte = lines.new(64, "add.s64", distance_into(lines, assembly, name, address[0], 64), address[1])
    index, within = seen.indices(Expression(INDEX, 0), 64)
    flags = site << form.site_shift | number << form.array_shift | form.store * (one.kind not in READING)
    word = sum(i << shift for i, shift in zip(index, array.shifts)) + flags
    place = sum(i * stride for i, stride in zip(index, array.strides)) + within
    word, place, within, *index = lines.computed([word, place, within, *index], byte, 64)
    inside = lines.new("pred", "setp.lt.u64", byte, seen.span)
    for i, extent in (*zip(index, seen.shape), (within, seen.itemsize)):
        inside = lines.new("pred", "setp.lt.and.u64", i, extent, inside)
    outside = lines.new("pred", "and.pred", active, lines.new("pred", "not.pred", inside))
    _call(lines, outside, "le_fault", byte, number)
    is_wanted = "%le_sampled" if one.kind in READING else "%le_stores"
    reported = lines.new("pred", "and.pred", lines.new("pred", "and.pred", active, inside), is_wanted)
    _call(lines, reported, "le_record", word, site, int(is_shared))
    start = real_start(lines, assembly, name)
    if is_shared:  # which may be overrun with no harm to anything else
        return lines.new(32, "add.s32", start, lines.new(32, "cvt.u32.u64", byte))
    return lines.new(64, "add.s64", start, lines.new(64, "selp.b64", place, 0, inside))


def _call(lines: Lines, predicate: str, function: str, wide: str, *narrow: int) -> None:
    """The function takes one parameter of 64 bits, and then some of 32."""
    values = [(64, wide), *((32, number) for number in narrow)]
    names = [f"le_parameter{n}" for n in range(len(values))]
    stores = [f".param .b{b} {n}; st.param.b{b} [{n}], {value};" for n, (b, value) in zip(names, values)]
    call = f"call {function}, ({', '.join(names)});"
    lines.add_text(f"{{ @!{predicate} bra le_done; {{ {' '.join(stores)} {call} }} le_done: }}")
