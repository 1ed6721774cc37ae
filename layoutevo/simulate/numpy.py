"""The fitness of a plan for NumPy code, which walks its operands in the order that their strides suggest.

Its walks are so regular that their misses can be counted without a replay.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from layoutevo.layout import Plan
from layoutevo.layout.strides import dense_strides
from layoutevo.machine import Machine
from layoutevo.program import Buffer
from layoutevo.program.model import carried
from layoutevo.simulate.estimate import Estimate
from layoutevo.simulate.explanation import ARITHMETIC, Explanation, LineCounts, Walk
from layoutevo.trace.operations import Ints, NumpyTrace, Operation, Part, Way

# Cycles, from timing single operations on arrays with short and long inner loops.
_BYTE, _ELEMENT, _SCALAR_ELEMENT = (
    0.25,
    0.3,
    1.2,
)  # a byte that is fetched; an element with vectors, and without
_INNER_LOOP, _REDUCING_LOOP, _CALL = 25, 80, 3000  # to start each
_LINE_BYTES = 64
_KEPT_LINES, _WAYS, _SET_SPAN = 256, 8, 4096  # what L1 keeps of one operand; such a stride has a single set
_WARP = 32
_ERROR = 0.25


class Operand(NamedTuple):
    shape: Ints
    strides: Ints
    itemsize: int

    def transposed(self, order: Sequence[int]) -> "Operand":
        shape, strides = (tuple(one[axis] for axis in order) for one in (self.shape, self.strides))
        return Operand(shape, strides, self.itemsize)


class Pass(NamedTuple):
    """One loop nest over some operands, whose axes are in `order`, slowest first.

    For each operand it has the `strides` of its inner loop, and the bytes `fetched` for an element.
    """

    order: Ints
    elements: int
    inner_loop: int
    strides: Ints
    fetched: Ints
    cycles: float


def _memory_order(strides: Sequence[Ints]) -> Ints:
    """As NumPy's iterator sorts the axes: where operands disagree, C order stands."""
    inner_first = [*reversed(range(len(strides[0])))]
    for n, axis in [*enumerate(inner_first)][1:]:
        place = n
        for m in reversed(range(n)):
            votes = [
                abs(one[axis]) < abs(one[inner_first[m]])
                for one in strides
                if one[axis] * one[inner_first[m]]
            ]
            if not all(votes):
                break
            place = m if votes else place
        inner_first.insert(place, inner_first.pop(n))
    return tuple(reversed(inner_first))


def _fetched(loops: Sequence[tuple[int, Ints]], n: int) -> int:
    """A line that stays in the cache until an outer loop comes back to it is fetched only once."""
    nearest, lines = _LINE_BYTES, 1
    for extent, strides in loops:
        stride, lines = abs(strides[n]), lines * extent
        nearest = min(nearest, stride or _LINE_BYTES)
        if lines > _KEPT_LINES or (stride and not stride % _SET_SPAN and extent > _WAYS):
            return nearest if stride or nearest < _LINE_BYTES else 0
    return nearest


@lru_cache(maxsize=1 << 14)
def _pass(operands: tuple[Operand, ...], by_memory: bool, reduced: Ints | None) -> Pass:
    """Unless `reduced` is None, a new array is written too. Neighbouring loops merge where all allow it."""
    shape = np.broadcast_shapes(*(one.shape for one in operands))
    strides = [
        (0,) * (len(shape) - len(one.shape)) + tuple(s * (n > 1) for n, s in zip(one.shape, one.strides))
        for one in operands
    ]
    order, sizes = (
        _memory_order(strides) if by_memory else (*range(len(shape)),),
        [one.itemsize for one in operands],
    )
    if reduced is not None:
        sizes.append(sizes[0])
        strides.append(dense_strides(shape, sizes[0], [axis for axis in order if axis not in reduced]))
    loops: list[tuple[int, Ints]] = []
    for axis in (axis for axis in reversed(order) if shape[axis] > 1):
        steps = tuple(one[axis] for one in strides)
        if loops and steps == tuple(loops[-1][0] * step for step in loops[-1][1]):
            loops[-1] = loops[-1][0] * shape[axis], loops[-1][1]
        else:
            loops.append((shape[axis], steps))
    elements, (inner_loop, steps) = math.prod(shape), loops[0] if loops else (1, (0,) * len(sizes))
    fetched = tuple(_fetched(loops, n) for n in range(len(sizes)))
    has_vectors = by_memory and all(step in (0, size) for step, size in zip(steps, sizes))
    each = _BYTE * sum(fetched) + (_ELEMENT if has_vectors else _SCALAR_ELEMENT)
    each += (_REDUCING_LOOP if reduced else _INNER_LOOP) / inner_loop * by_memory
    return Pass(order, elements, inner_loop, steps, fetched, _CALL + elements * each)


def _reducing_on_a_gpu(operand: Operand, reduced: Ints) -> Pass:
    """Neighbouring threads share one long reduction, or each has its own result, whichever is cheaper."""
    kept = [axis for axis in range(len(operand.shape)) if axis not in reduced]
    orders = [[*reduced, *kept]] + [[*kept, *reduced]] * (
        math.prod(operand.shape[n] for n in reduced) >= _WARP
    )
    walks = (_pass((operand.transposed(order),), False, ()) for order in orders)
    return min(walks, key=lambda walk: walk.cycles)


class NumpySimulator:
    """CuPy walks nearly all operands in C order, and what it fetches is counted in the same way."""

    def __init__(self, trace: NumpyTrace, buffers: Mapping[str, Buffer], machine: Machine) -> None:
        self.trace, self._buffers, self._machine = trace, buffers, machine
        self._accesses: dict[str, float] = defaultdict(float)
        for operation in trace.operations:
            for part in operation.operands:
                self._accesses[trace.stored[part.slot].buffer] += operation.count * math.prod(part.shape)
        self.accesses = max(sum(self._accesses.values()), 1)

    def shares(self) -> dict[str, float]:
        return {name: self._accesses[name] / self.accesses for name in self.trace.arrays}

    def estimates(self, plans: Sequence[Plan], fidelity: int) -> list[Estimate]:
        cycles = (sum(one.count * walk.cycles for one, _, walk in self._passes(plan)) for plan in plans)
        return [Estimate(max(total, 1) / self.accesses, _ERROR) for total in cycles]

    def _passes(self, plan: Plan) -> Iterator[tuple[Operation, Sequence[Part], Pass]]:
        """Each result takes the order in which its operands were walked, and so hands the plan on."""
        stored, plan = self.trace.stored, carried(plan, self._buffers)
        strides = [one.strides for one in stored]
        for name, slot in zip(self.trace.arrays, self.trace.slots):
            if name in plan and (steps := plan[name].strides):
                strides[slot] = tuple(stored[slot].itemsize * step for step in steps)
        for operation in self.trace.operations:
            parts, result = operation.operands, operation.result
            operands = [Operand(p.shape, p.strides(strides[p.slot]), stored[p.slot].itemsize) for p in parts]
            for n, part in enumerate(parts):
                is_copied = operation.restores and strides[part.slot] != stored[part.slot].strides
                if self._machine.gpu and operation.reduced and not is_copied:
                    yield operation, [part], _reducing_on_a_gpu(operands[n], operation.reduced)
                elif is_copied or operation.way is Way.BY_INDEX:
                    yield operation, [part], _pass((operands[n],), False, ())
                elif operation.way is Way.BY_COMPONENT:
                    last, *others = np.roll(range(len(part.shape)), 1).tolist()
                    yield operation, [part], _pass((operands[n].transposed([last, *others]),), False, ())
                if is_copied:
                    operands[n] = operands[n]._replace(strides=part.strides(stored[part.slot].strides))
            if operation.way is Way.BY_MEMORY:
                reduced = operation.reduced if operation.reduced or result is not None else None
                yield (
                    operation,
                    parts,
                    (
                        walk := _pass(
                            (*operands, *(Operand(*one[:3]) for one in operation.small)), True, reduced
                        )
                    ),
                )
                if result is not None:
                    shape, _, itemsize, _ = stored[result]
                    kept = [
                        axis
                        for axis in walk.order
                        if len(shape) == len(walk.order) or axis not in operation.reduced
                    ]
                    if len(kept) == len(shape):
                        strides[result] = dense_strides(shape, itemsize, [*map(sorted(kept).index, kept)])

    def explain(self, plan: Plan) -> Explanation:
        """A buffer's row has all that is computed from it too, and the worst walk of the costliest pass."""
        found: dict[tuple[str, str], list[tuple[Operation, Pass, int, int]]] = defaultdict(list)
        for operation, parts, walk in self._passes(plan):
            for n, part in enumerate(parts):
                if buffer := self.trace.stored[part.slot].buffer:
                    found[operation.line, buffer].append((operation, walk, n, part.slot))
        cycles = self.estimates([plan], 0)[0].cost * self.accesses
        return Explanation(
            lines=tuple(self._row(*key, uses) for key, uses in found.items()), costs={ARITHMETIC: cycles}
        )

    def _row(self, line: str, buffer: str, uses: list[tuple[Operation, Pass, int, int]]) -> LineCounts:
        operation, walk, n, slot = max(
            uses, key=lambda use: (use[0].count * use[1].cycles, use[1].fetched[use[2]])
        )
        shape, _, itemsize, _ = self.trace.stored[slot]
        lines = sum(one.count * its.elements * its.fetched[m] / _LINE_BYTES for one, its, m, _ in uses)
        is_beyond = {cache.name: math.prod(shape) * itemsize > cache.size for cache in self._machine.caches}
        return LineCounts(
            line,
            buffer,
            "",
            accesses=round(sum(one.count * its.elements for one, its, _, _ in uses)),
            misses={level: round(lines * misses) for level, misses in is_beyond.items()},
            used=min(itemsize / walk.fetched[n], 1) if walk.fetched[n] else None,
            walks=(Walk(None, walk.strides[n]),),
            inner_loop=walk.inner_loop if operation.way is Way.BY_MEMORY else walk.elements,
            time_share=operation.share,
        )
