"""The whole-array operations that some code was seen to do, kept so that they can be done again."""

import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from layoutevo.backends.numpy.arrays import address, is_array, is_on_gpu
from layoutevo.handover.source import Span
from layoutevo.layout.strides import fastest_first
from layoutevo.machine import memory
from layoutevo.trace.operations import Ints, Operation, Part, Stored

SMALLEST_BYTES = 4096  # a smaller array stays in the first cache in any layout, and counts as a constant
_MEMORY_SHARE = 1 / 8  # of what is free, for the copies; timing them takes some times as much
_MOST_ENTRIES = 2000  # this bounds a program that takes ever new paths
_LONGEST_LIST = 64  # of arrays; a longer one is taken to hold numbers


@dataclass(eq=False)
class Tally:
    """A statement, as reached through one chain of calls. `seconds` leave out the statements `below` it.

    It was `recorded` in so many of its runs.
    """

    line: str = ""
    count: float = 0
    seconds: float = 0
    recorded: int = 0
    has_arrays: bool = False
    below: dict[Any, "Tally"] = field(default_factory=dict)


class Entry(NamedTuple):
    """A call of `function`, with a `Part` for each large array among its arguments.

    It `rounds` if its result may depend on the order of memory. A kernel has the `contents` of its operands.
    In a comprehension, it stands for so many `turns`.
    """

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    operation: Operation
    span: Span
    tally: Tally
    rounds: bool = False
    contents: tuple[np.ndarray, ...] = ()
    on_gpu: bool = False
    turns: int = 1


class Source(NamedTuple):
    """A copy of an array that no operation on the tape made. The user's code first named it at `span`."""

    values: np.ndarray
    span: Span | None


class Outline(NamedTuple):
    shape: Ints
    is_in_c_order: bool


class _Block(NamedTuple):
    slot: int
    address: int
    shape: Ints
    strides: Ints
    dtype: np.dtype


def _owner_of(array: np.ndarray) -> np.ndarray:
    while isinstance(array.base, np.ndarray | type(array)):
        array = array.base
    return array


def is_large(value: Any) -> bool:
    """Whether it is a plain array of numbers that has, or lies in, enough memory to be followed."""
    is_numeric = is_array(value) and value.dtype.kind in "biufc" and value.size > 1
    return is_numeric and _owner_of(value).nbytes >= SMALLEST_BYTES


def leaves(value: Any) -> Iterator[Any]:
    if type(value) in (tuple, list, dict) and len(value) <= _LONGEST_LIST:
        items = value.values() if type(value) is dict else value
        yield from (leaf for item in items if item is not value for leaf in leaves(item))
    else:
        yield value


def changed(value: Any, change: Callable[[Any], Any]) -> Any:
    """With each of its `leaves` changed."""
    if type(value) is dict:
        return {key: changed(item, change) for key, item in value.items()}
    if type(value) in (tuple, list) and len(value) <= _LONGEST_LIST:
        return type(value)(changed(item, change) for item in value)
    return change(value)


def _part(view: np.ndarray, block: _Block) -> Part | None:
    """None unless slices, a transpose and broadcasting make the view of the block."""
    offset, rank = address(view) - block.address, len(block.shape)
    if view.dtype != block.dtype:
        return None
    if (offset, view.shape, view.strides) == (0, block.shape, block.strides):
        return Part(block.slot, (0,) * rank, (*range(rank),), (1,) * rank, view.shape)
    slowest_first, start, along, steps = fastest_first(block.shape, block.strides)[::-1], [0] * rank, [], []
    for axis in slowest_first:
        start[axis], offset = divmod(offset, block.strides[axis])
    last = [*start]
    for extent, stride in zip(view.shape, view.strides):
        axes = [axis for axis in slowest_first if not stride % block.strides[axis]]
        if not axes and extent > 1:
            return None
        along.append([*axes, 0][0])
        steps.append(stride // block.strides[along[-1]] if extent > 1 else 0)
        if steps[-1] and last[along[-1]] != start[along[-1]]:
            return None
        last[along[-1]] += (extent - 1) * steps[-1]
    is_inside = not offset and all(0 <= i < n for ends in (start, last) for i, n in zip(ends, block.shape))
    return Part(block.slot, (*start,), (*along,), (*steps,), view.shape) if is_inside else None


class Tape:
    """Arrays are known by their slots. Nothing here keeps one of the program's own alive.

    The slots that `follow` take their order from a buffer, as did the expressions `following`.
    `short_sums` has the length of the one short axis that each sum has added up, or else infinity.
    `results` outlines what each call of a library has given. `seconds` is the code's own time.
    Only one that `is_replayed` has copies of its sources, and takes for sources what the user's code makes.
    """

    def __init__(self, is_replayed: bool = True) -> None:
        self.is_replayed = is_replayed
        self.stored: list[Stored] = []
        self.sources: dict[int, Source] = {}
        self.entries: list[Entry] = []
        self.follow: set[int] = set()
        self.following: set[Span] = set()
        self.short_sums: dict[Span, float] = {}
        self.results: dict[Span, Any] = {}
        self.has_gpu_arrays = False
        self.root, self.seconds = Tally(), 0.0
        self._blocks: dict[int, list[_Block]] = {}
        self._named: dict[int, tuple[Any, str, Span | None]] = {}
        self._room = _MEMORY_SHARE * memory.free_bytes()

    @property
    def is_full(self) -> bool:
        return len(self.entries) >= _MOST_ENTRIES

    @property
    def buffers(self) -> dict[str, int]:
        """The slots of the sources that have names."""
        return {self.stored[slot].buffer: slot for slot in self.sources if self.stored[slot].buffer}

    def part_of(self, array: np.ndarray) -> Part | None:
        blocks = self._blocks.get(id(_owner_of(array)), ())
        return next(filter(None, (_part(array, block) for block in blocks)), None)

    def name(self, array: np.ndarray, name: str, span: Span | None) -> None:
        """Should a view of this array be used, the whole is the source. In a library it has no name."""
        if not self.part_of(array) and not self._whole_of(array):
            self._named[id(_owner_of(array))] = weakref.ref(array), name, span

    def _whole_of(self, view: np.ndarray) -> tuple[np.ndarray, str, Span | None] | None:
        reference, name, span = self._named.get(id(_owner_of(view)), (lambda: None, "", None))
        whole = reference()
        has_it = whole is not None and _part(
            view, _Block(0, address(whole), whole.shape, whole.strides, whole.dtype)
        )
        return (whole, name, span) if has_it else None

    def add_source(self, view: np.ndarray) -> Part | None:
        whole, name, span = self._whole_of(view) or (view, "", None)
        values, taken = self.copy_of(whole) if self.is_replayed else whole, self.buffers
        free = next(
            one for n in range(len(taken) + 1) if (one := f"{name}_{n + 1}" if n else name) not in taken
        )
        slot = self.add(whole, free, bool(name), values.strides)
        self.sources[slot] = Source(values, span)
        return self.part_of(view)

    def copy_of(self, array: np.ndarray) -> np.ndarray:
        if array.nbytes > self._room:
            raise MemoryError
        self._room -= array.nbytes
        return array.copy(order="K")

    def add(self, array: np.ndarray, buffer: str, follows: bool, strides: Ints = ()) -> int:
        slot = len(self.stored)
        self.has_gpu_arrays |= is_on_gpu(array)
        self.stored.append(Stored(array.shape, strides or array.strides, array.itemsize, buffer))
        self.follow.update([slot] * follows)
        self._know(array, _Block(slot, address(array), array.shape, array.strides, array.dtype))
        return slot

    def link(self, real: np.ndarray, twin: np.ndarray, part: Part) -> None:
        """The program's own array is what its `twin`, which was worked out for the tape, stands for."""
        block = next(one for one in self._blocks[id(_owner_of(twin))] if one.slot == part.slot)
        self._know(real, block._replace(address=block.address + address(real) - address(twin)))

    def _know(self, array: np.ndarray, block: _Block) -> None:
        owner = _owner_of(array)
        if id(owner) not in self._blocks:
            weakref.finalize(owner, self._blocks.pop, id(owner), None).atexit = False
        self._blocks.setdefault(id(owner), []).append(block)

    def tallies(self) -> Iterator[Tally]:
        waiting = [self.root]
        while waiting:
            yield (tally := waiting.pop())
            waiting += tally.below.values()
