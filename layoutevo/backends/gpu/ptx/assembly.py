"""A kernel in PTX with its arrays named: its accesses, and which arrays could lie otherwise."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import cached_property
from typing import NamedTuple

import numpy as np

from layoutevo.backends.gpu.ptx.arithmetic import SeenArray
from layoutevo.backends.gpu.ptx.pointers import Pointers
from layoutevo.backends.gpu.ptx.reach import ONE_THREAD_ALONE, Reach
from layoutevo.backends.gpu.ptx.remainders import Remainders
from layoutevo.backends.gpu.ptx.steering import steers
from layoutevo.backends.gpu.ptx.text import ATOMIC, READING, WRITING, Instruction, functions_in
from layoutevo.errors import InputError
from layoutevo.layout.strides import dense_strides
from layoutevo.machine.spec import BANK_BYTES, BANKS
from layoutevo.program.obstacle import Obstacle

_WIDEST_TYPE = 16
_ORDERING = {"fence", "membar", "volatile", "acquire", "release", "acq_rel", "mmio", "cv"}
"""The words of instructions by which a kernel exchanges data with others while it runs."""
_OF_THE_HARDWARE = ("%lane", "%warpid", "%smid", "%cluster", "%ncluster")


class Access(NamedTuple):
    """An instruction that may reach any of some `arrays`. If it `is_sure`, it reaches nothing else."""

    instruction: Instruction
    arrays: tuple[str, ...]
    is_sure: bool


def packed_in_vain(name: str, obstacle: Obstacle) -> InputError:
    return InputError(
        f"The argument {name} is packed, but {obstacle}. Pass {name}.unpack(), or {name}.storage "
        "to a kernel that works out the layout's offsets itself."
    )


class Parameter(NamedTuple):
    """The positions of an array's pointer, and of its strides if the kernel is told them."""

    dtype: np.dtype
    position: int
    strides: tuple[int, ...] = ()


class SharedArray(NamedTuple):
    """An array of a fixed shape in shared memory. `line` is the `file:line` that declares it."""

    symbol: str
    shape: tuple[int, ...]
    itemsize: int
    line: str

    @property
    def seen(self) -> SeenArray:
        strides = dense_strides(self.shape, self.itemsize, range(len(self.shape)))
        return SeenArray(self.shape, strides, self.itemsize)


def shared_array(symbol: str, shape: tuple[int, ...], itemsize: int, line: str) -> SharedArray:
    """One with a single axis counts as having rows as wide as the banks, where those fill it."""
    columns = max(BANKS * BANK_BYTES // itemsize, 1)
    has_rows = len(shape) == 1 and shape[0] > columns and shape[0] % columns == 0
    return SharedArray(symbol, (shape[0] // columns, columns) if has_rows else shape, itemsize, line)


class Assembly:
    """The kernel `name` of a module's `text`."""

    def __init__(
        self,
        text: str,
        name: str,
        parameters: Mapping[str, Parameter],
        shared: Mapping[str, SharedArray],
        users_file: Callable[[str], str],
    ) -> None:
        self.text, self.parameters, self._functions = text, parameters, [*functions_in(text, users_file)]
        self.kernel = next(one for one in self._functions if one.name == name)
        self.shared = {name: one for name, one in shared.items() if self._mentions(one.symbol, True)}
        self.sources = {name: self.kernel.parameters[one.position] for name, one in parameters.items()}
        self.sources |= {name: one.symbol for name, one in self.shared.items()}
        """The parameter or the symbol that has each array's address."""
        self.pointers = Pointers(self.kernel, {source: name for name, source in self.sources.items()})
        self.reach = Reach(self.kernel, self.pointers, self._functions)
        self._remainders: dict[int, Remainders] = {}

    @cached_property
    def accesses(self) -> list[Access]:
        return [
            Access(one, tuple(arrays), len(arrays) == len(self.pointers.origins(base)))
            for one, base in self._memory_instructions()
            if (arrays := self.pointers.arrays_at(base))
        ]

    @cached_property
    def written(self) -> frozenset[str]:
        """The arrays that the kernel may change."""
        stores = [access.arrays for access in self.accesses if access.instruction.kind not in READING]
        return frozenset(self.pointers.escapes).union(*stores)

    def is_steered_by(self, names: Collection[str]) -> bool:
        """Whether the values in these arrays may decide which elements it uses, or which way it branches."""
        if not self.pointers.escapes.keys().isdisjoint(names):
            return True
        loads = {one for one, on, _ in self.accesses if one.kind not in WRITING and {*on} & {*names}}
        return steers(self.kernel, loads, {access.instruction for access in self.accesses})

    @cached_property
    def contended(self) -> frozenset[str]:
        """The arrays that a kernel on another stream may rightly use at the same scalars and time."""
        if any(_ORDERING & {*one.words} and one.space != "shared" for one in self.reach.instructions):
            return frozenset(self.parameters)
        return frozenset(
            name
            for one, arrays, _ in self.accesses
            for name in self.parameters.keys() & arrays
            if one.kind in ATOMIC or "relaxed" in one.words or self._stores_part_of_a_number(one, name)
        )

    @cached_property
    def exposed(self) -> dict[str, Obstacle]:
        """The arrays that must stay as they are however the kernel indexes them, for what else it does."""
        for name in self.reach.externals:
            reason = "reshapes an array" if "reshape" in name else f"calls the external function {name}"
            return dict.fromkeys(self.sources, Obstacle(f"the kernel {reason}"))
        for one in self.reach.unknown:
            reason = f"the effect of the instruction {'.'.join(one.words)} is not known"
            return dict.fromkeys(self.sources, Obstacle(reason, one.line, traced=True))
        return {
            name: Obstacle(
                "a pointer that is no argument could lead into it", stray.instruction.line, traced=True
            )
            for stray in reversed(self.reach.strays)
            for name in self.parameters
            if stray.writes or name in self.written
        }

    @cached_property
    def obstacles(self) -> dict[str, Obstacle]:
        """Why arrays cannot be laid out. The accesses of one that is not `traced` cannot be followed."""
        found = {name: one for name, one in self.exposed.items() if not one.traced}
        for name, obstacle in (*self._all_obstacles(), *self.exposed.items()):
            found.setdefault(name, obstacle)
        return found

    @property
    def shared_bytes(self) -> int:
        """Of all that the kernel declares in shared memory, each rounded up as for the widest type."""
        declared = re.findall(r"\.shared\b[^;\n]*\.[bsuf](\d+) ([\w$]+)(?:\[(\d+)\])?;", self.text)
        sizes = [int(bits) // 8 * int(n or 1) for bits, name, n in declared if self._mentions(name, True)]
        return sum(-(-size // _WIDEST_TYPE) * _WIDEST_TYPE for size in sizes)

    @property
    def has_atomics(self) -> bool:
        return any(one.kind in ATOMIC for one in self.reach.instructions)

    @property
    def threads_cooperate(self) -> bool:
        """Whether they share memory, wait for each other or exchange values, so that the block matters."""
        return any(
            one.kind not in ONE_THREAD_ALONE or one.space == "shared" for one in self.reach.instructions
        )

    @cached_property
    def thread_obstacle(self) -> Obstacle | None:
        """Why it matters which threads form a warp or a block, beyond the indices that they see."""
        if self.threads_cooperate:
            return Obstacle("its threads work together")
        for one in self.reach.instructions:
            if one in self.reach.unknown or any(name.startswith(_OF_THE_HARDWARE) for name in one.values):
                return Obstacle("a thread may depend on its place in the hardware", one.line)
        return None

    def remainder(self, address: tuple[str, int], modulus: int) -> int | None:
        """Of an address's distance from the start of its array, if that is always the same."""
        if modulus not in self._remainders:
            strides = [
                self.kernel.parameters[position]
                for one in self.parameters.values()
                if one.dtype.itemsize % modulus == 0
                for position in one.strides
            ]
            self._remainders[modulus] = Remainders(self.kernel, modulus, {*self.sources.values(), *strides})
        return self._remainders[modulus].remainder(*address)

    def field_at(self, name: str, address: tuple[str, int], width: int) -> tuple[int, int] | None:
        """The number of the field that holds all the bytes of an access, and where in it they start."""
        dtype = self.parameters[name].dtype
        if (byte := self.remainder(address, dtype.itemsize)) is not None:
            for number, field in enumerate(dtype.names or ()):
                kind, start = dtype.fields[field][:2]  # type: ignore[index]
                is_aligned = kind.base.itemsize % width == 0 or width == 1
                if is_aligned and start <= byte <= start + kind.itemsize - width:
                    return number, byte - start
        return None

    def fields_used(self, name: str) -> set[int]:
        """The numbers of the fields of an array of records that the kernel is known to touch."""
        own = [one for one, arrays, _ in self.accesses if name in arrays] if self.has_records(name) else []
        found = (
            self.field_at(name, (one.address[0], one.address[1] + lane * one.scalar_bytes), one.scalar_bytes)
            for one in own
            if one.address
            for lane in range(one.lanes)
        )
        return {field[0] for field in found if field}

    def has_records(self, name: str) -> bool:
        return name in self.parameters and bool(self.parameters[name].dtype.names)

    def _stores_part_of_a_number(self, one: Instruction, name: str) -> bool:
        dtype = self.parameters[name].dtype
        return one.kind in WRITING and not dtype.names and one.scalar_bytes < dtype.alignment

    def _memory_instructions(self) -> Iterator[tuple[Instruction, str]]:
        return (
            (one, one.address[0]) for one in self.kernel.instructions if one.address and one.space != "param"
        )

    def _mentions(self, symbol: str, in_the_kernel: bool) -> bool:
        functions = [self.kernel] if in_the_kernel else [f for f in self._functions if not f.is_kernel]
        pattern = re.compile(rf"(?<![\w$]){re.escape(symbol)}(?![\w$])")
        return any(pattern.search(" ".join(one.operands)) for f in functions for one in f.instructions)

    def _all_obstacles(self) -> Iterator[tuple[str, Obstacle]]:
        for name, one in self.pointers.escapes.items():
            yield name, Obstacle(_escape_in_words(one), one.line)
        for name, array in self.shared.items():
            if self._mentions(array.symbol, False):
                yield name, Obstacle("a function that is not inlined uses it", array.line)
        for access in self.accesses:
            if len(access.arrays) > 1 or not access.is_sure:
                mixed = Obstacle("one pointer leads to it or to other memory", access.instruction.line)
                yield from ((name, mixed) for name in access.arrays if self.shared.keys() & access.arrays)
        for access in self.accesses:
            for name in access.arrays:
                if reason := self._misfit(name, access.instruction):
                    yield name, Obstacle(reason, access.instruction.line, traced=True)

    def _misfit(self, name: str, one: Instruction) -> str:
        """Why an access does not stay within one element or field, if it does not."""
        assert one.address
        (base, offset), is_split = one.address, one.kind not in ATOMIC
        if self.has_records(name):
            width = one.scalar_bytes if is_split else one.width
            starts = range(offset, offset + one.width, width)
            fits = all(self.field_at(name, (base, start), width) for start in starts)
            return "" if fits else "an access to it is not to one field that the compiler knows"
        itemsize = self.shared[name].itemsize if name in self.shared else self.parameters[name].dtype.itemsize
        width = one.scalar_bytes if is_split and name in self.shared else one.width
        too_wide = f"it is cast to a wider type of {width} bytes"
        return too_wide if not 0 < width <= itemsize else ""


def _escape_in_words(one: Instruction) -> str:
    if one.kind == "st":
        is_call = one.space == "param"
        return "it is passed to a function that is not inlined" if is_call else "a pointer into it is stored"
    if one.has_brackets and not one.address:
        return f"the instruction {one.kind} works on its memory"
    return "its address is used as a number"
