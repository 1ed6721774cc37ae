"""What lanes are likely to gain: by vectors, by chains that overlap, and by work done once for all."""

import ast
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any

from numba import types

from layoutevo.layout import Layout, Plan
from layoutevo.layout.shapes import MAX_ELEMENTS, MAX_RANK
from layoutevo.rewriting.loops.expressions import ROUNDED
from layoutevo.rewriting.loops.lanes import Lanes
from layoutevo.rewriting.loops.sizes import USUAL_TURNS, Outline, Values, estimate, turns_of
from layoutevo.rewriting.loops.steps import STRIDED, step_cycles
from layoutevo.rewriting.loops.syntax import (
    Allocate,
    Block,
    Check,
    Node,
    Segment,
    blocks_of,
    expressions_of,
    found,
    is_store,
    names_in,
)

# In cycles of a recent core. Only their ratios matter, since the hardware decides.
_OPERATION, _DIVISION, _LIBRARY_CALL, _BRANCH = 0.4, 4, 25, 1
_STREAMED_BYTE = 0.12  # what memory delivers, however well the loops run
_LATENCY = 3.5  # of an operation on real numbers that waits for the one before
_WAIT_FOR_A_STORE = 4  # of a lane that reads what the lane before it wrote
_GATHER = 2  # an element whose index is data
_LOOP_START, _CALL = 12, 80
_SLICE, _ALLOCATION = 40, 100  # making a view and starting to walk it; a new array
_VECTOR_BYTES = 32
_SHORTEST_VECTOR_LOOP = 24
_CACHED_BYTES = 1 << 23
Walk = tuple[str, tuple[int, ...]]
"""An array, and the axes whose indices move in a loop."""


@dataclass
class Tally:
    """Cycles for one turn of the loop: `as_written`, and in lanes for `each` lane and once for `all`.

    numba's own `slices` and small arrays come on top of the first.
    `across` counts, by array and axis, the accesses whose index on that axis is the lane's.
    `each` holds if all `walks` of the lanes go from neighbour to neighbour. One that does not also takes
    the vectors from its loop, and `by_vectors` has what those save, by the walks of that loop.
    """

    as_written: float = 0
    each: float = 0
    all: float = 0
    slices: float = 0
    across: Counter[tuple[str, int]] = field(default_factory=Counter)
    walks: dict[Walk, float] = field(default_factory=lambda: defaultdict(float))
    by_vectors: dict[frozenset[Walk], float] = field(default_factory=lambda: defaultdict(float))

    def add(self, other: "Tally", times: float) -> None:
        self.as_written += times * other.as_written
        self.each += times * other.each
        self.all += times * other.all
        self.slices += times * other.slices
        self.across.update({key: int(times * count) for key, count in other.across.items()})
        for walk, count in other.walks.items():
            self.walks[walk] += times * count
        for walks, cycles in other.by_vectors.items():
            self.by_vectors[walks] += times * cycles


class Costs:
    """For lanes whose function has these `values`."""

    def __init__(self, lanes: Lanes, values: Values) -> None:
        self._lanes, self._body = lanes, lanes.body
        function = self._body.nest.function
        self._values = {
            name: estimate(ast.Name(one.text), values, function) for name, one in self._body.inputs.items()
        }
        self.arrays = {name: one for name, one in self._values.items() if isinstance(one, Outline)}
        self.turns = self._turns(self._body.loop)
        self.state_bytes = 8 * len(lanes.lockstep.varying)
        for array in lanes.lockstep.private & self.arrays.keys():
            self.state_bytes += self._bytes(array) * self.arrays[array].size
        sizes = [self._bytes(one.value.id) for one in found(lanes.lockstep.block, ast.Subscript)]
        self.vector = _VECTOR_BYTES // max(sizes, default=8)
        self._in_segment, self._own_arrays = False, {*self._body.local, *lanes.lockstep.private}
        self.tally = self._block(lanes.lockstep.block, self._body.loop)
        self.tally.as_written = max(self.tally.as_written, _OPERATION)  # a turn may only move variables
        if not found(self._body.loop.body, ast.For | ast.While):
            if self._has_vectors(self._body.loop):
                self.tally.as_written /= self.vector
            elif self._carried(self._body.loop):
                self.tally.each = self.tally.as_written
                self.tally.by_vectors.clear()

    @property
    def as_written(self) -> float:
        return self.tally.as_written + self.tally.slices

    def in_lanes(self, width: int, plan: Plan) -> float:
        """With these layouts, by place."""
        steps = {walk: self._step(walk, plan) for walk in self.tally.walks}
        each = self.tally.each + sum(count * steps[walk] for walk, count in self.tally.walks.items())
        each += sum(saved for walks, saved in self.tally.by_vectors.items() if any(map(steps.get, walks)))
        lanes = max(min(width or self.turns, self.turns), 1)
        idle = max(self.vector / lanes, 1)
        return each * idle + self.tally.all / lanes + _CALL / max(self.turns, 1)

    @property
    def is_streamed(self) -> bool:
        return sum(self._bytes(array) * one.size for array, one in self.arrays.items()) > _CACHED_BYTES

    @property
    def streaming(self) -> float:
        """The least that a turn can cost."""
        if not self.is_streamed:
            return 0
        moved = {array for array, _ in self.tally.across} & self.arrays.keys()
        touched = {
            array: sum(n for (one, _), n in self.tally.across.items() if one == array) for array in moved
        }
        shares = {array: min(touched[array], self.arrays[array].size / max(self.turns, 1)) for array in moved}
        return _STREAMED_BYTE * sum(self._bytes(array) * share for array, share in shares.items())

    def _bytes(self, array: str) -> int:
        return getattr(self._body.arrays[array].dtype, "bitwidth", 8) // 8

    def estimate(self, node: Node) -> Any:
        return estimate(node, self._values, self._body.nest.function)

    def _turns(self, loop: Node) -> int:
        if isinstance(loop, ast.While):
            return USUAL_TURNS
        turns, self._values[loop.target.id] = turns_of([*map(self.estimate, loop.iter.elts)])
        return turns

    def _block(self, block: Block, loop: Node) -> Tally:
        tally = Tally()
        for statement in block:
            if isinstance(statement, Segment):
                self._in_segment, tally.all = True, tally.all + _LOOP_START
                tally.add(self._segment(statement, loop), 1)
                self._in_segment = False
                continue
            tally.add(self._statement(statement, loop), 1)
            if isinstance(statement, ast.For | ast.While):
                tally.add(self._loop(statement), 1)
            for branch in blocks_of(statement) if isinstance(statement, ast.If) else ():
                tally.add(self._block(branch, loop), 0.5 if statement.orelse else 1)
        return tally

    def _segment(self, segment: Segment, loop: Node) -> Tally:
        tally = self._block(segment.body, loop)
        calls = {self._body.callee_of(one) for one in found(segment, ast.Call)}
        stores = [one for one in found(segment, ast.Subscript) if is_store(one)]
        shared = self._carried_arrays(segment.body, self._body.lane) - self._own_arrays
        is_a_chain = shared or names_in(segment) & self._lanes.variables.shared
        scalar = max(tally.each, sum(map(self._cycles, found(segment, ast.expr))))
        if found(segment, ast.For | ast.While):
            tally.each = tally.as_written
            tally.walks.clear()
        elif is_a_chain:
            tally.each = scalar + _WAIT_FOR_A_STORE
        elif calls & ROUNDED or any(map(self._is_gathered, stores)) or self._has_nested_masks(segment):
            tally.each = scalar
        else:
            tally.by_vectors[frozenset(tally.walks)] += scalar - tally.each
        return tally

    def _has_nested_masks(self, segment: Segment) -> bool:
        """Vectors then spend more on the masks than they save."""
        masks = [one for one in found(segment, ast.If) if names_in(one.test) & self._lanes.lockstep.varying]
        inner = {one for mask in masks for one in found([*mask.body, *mask.orelse], ast.If)}
        return any(found(one, ast.If)[1:] for one in inner.intersection(masks))

    def _is_gathered(self, access: Node) -> bool:
        by_data = self._roots(access.slice) & (self._lanes.lockstep.varying - {self._body.lane})
        return bool(by_data) or self._body.lane in names_in(found(access.slice, ast.Subscript))

    def _loop(self, loop: Node) -> Tally:
        turns, tally = self._turns(loop), Tally()
        turn = self._block(loop.body, loop)
        if not found(loop.body, ast.For | ast.While):
            has_vectors = turns >= _SHORTEST_VECTOR_LOOP and self._has_vectors(loop)
            turn.as_written = max(turn.as_written / (self.vector if has_vectors else 1), self._chain(loop))
        tally.add(turn, turns)
        tally.as_written += _LOOP_START / 4
        tally.slices += _SLICE * getattr(loop, "is_a_slice", False)
        return tally

    def _statement(self, statement: Node, loop: Node) -> Tally:
        tally, parts = Tally(), expressions_of(statement)
        if isinstance(statement, ast.Assign) and isinstance(target := statement.targets[0], ast.Name):
            self._values[target.id] = self.estimate(statement.value)
        elif isinstance(statement, Allocate):
            size = self._bytes(statement.array)
            for extent in map(self.estimate, statement.shape):
                size *= extent if isinstance(extent, int) else USUAL_TURNS
            self.state_bytes, tally.slices = self.state_bytes + size, _ALLOCATION
        cycles = sum(map(self._cycles, found(parts, ast.expr))) + _BRANCH * isinstance(
            statement, ast.If | Check
        )
        tally.as_written = cycles
        if not self._in_segment:
            tally.all = cycles
        else:
            tally.each = cycles / self.vector
        for access in found(parts, ast.Subscript):
            array, counter = access.value.id, getattr(getattr(loop, "target", None), "id", "")
            tally.as_written += self._step(self._walk(access, counter), {})
            if self._in_segment and array not in self._own_arrays:
                _, axes = walk = self._walk(access, self._body.lane)
                tally.across.update((array, axis) for axis in axes if len(axes) == 1)
                tally.walks[walk] += 1
                tally.each += _GATHER * self._is_gathered(access)
        return tally

    def _roots(self, node: Node) -> set[str]:
        return self._lanes.variables.roots(node)

    def _cycles(self, node: Node) -> float:
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Div | ast.FloorDiv | ast.Mod):
            return _DIVISION
        if self._body.callee_of(node) in ROUNDED:
            return _LIBRARY_CALL
        return _OPERATION * isinstance(node, ast.BinOp | ast.Compare | ast.Call | ast.Subscript | ast.IfExp)

    def _walk(self, access: Node, counter: str) -> Walk:
        axes = [axis for axis, one in enumerate(access.slice.elts) if counter in self._roots(one)]
        return access.value.id, tuple(axes)

    def _step(self, walk: Walk, plan: Plan) -> float:
        array, axes = walk
        outline, rank = self.arrays.get(array), getattr(self._body.arrays[array], "ndim", 1)
        # An outline is only a guess.
        if not (axes and outline and len(outline.shape) == rank <= MAX_RANK and outline.size < MAX_ELEMENTS):
            return STRIDED * any(axis < rank - 1 for axis in axes)
        layout: Layout | None = plan.get(outline.place)
        if layout is None or len(layout.shape) != len(outline.shape):
            layout = outline.layout
        return step_cycles(layout, axes, self._bytes(array))

    def _carried(self, loop: Node) -> set[str]:
        """The variables and arrays through which a turn of an innermost loop hands a value to the next."""
        counter, carried, done = getattr(getattr(loop, "target", None), "id", ""), set[str](), set[str]()
        assignments = found(loop.body, ast.Assign)
        for statement in assignments:
            carried |= names_in(statement.value) - done
            done |= {getattr(statement.targets[0], "id", "")}
        return carried & done | self._carried_arrays(loop.body, counter)

    def _carried_arrays(self, block: Block, counter: str) -> set[str]:
        accesses, carried = found(block, ast.Subscript), set[str]()
        for write in filter(is_store, accesses):
            for read in (one for one in accesses if one.value.id == write.value.id and not is_store(one)):
                moving = [
                    ast.unparse(ours) == ast.unparse(theirs)
                    for ours, theirs in zip(write.slice.elts, read.slice.elts)
                    if counter in self._roots(ours) & self._roots(theirs)
                ]
                carried |= {write.value.id} if not all(moving) or counter not in self._roots(write) else set()
        return carried

    def _chain(self, loop: Node) -> float:
        """The cycles for which a turn waits for the one before."""
        waits = dict.fromkeys(carried := self._carried(loop), 0.0)

        def wait(node: Node) -> float:
            if isinstance(node, ast.Name | ast.Subscript):
                return waits.get(getattr(node, "value", node).id, -1)  # type: ignore[union-attr]
            longest = max(map(wait, expressions_of(node)), default=-1)
            is_real = not isinstance(self._lanes.variables.kinds.get(node), types.Integer)
            return longest + is_real * (_LATENCY + 2 * self._cycles(node) // 1) if longest >= 0 else longest

        for statement in found(loop.body, ast.Assign):
            target = getattr(statement.targets[0], "value", statement.targets[0]).id
            waits[target] = max(wait(statement.value), waits.get(target, -1))
        return max((waits[one] for one in carried), default=0)

    def _has_vectors(self, loop: Node) -> bool:
        """Whether the compiler is likely to have found them in an innermost loop as it is written."""
        if isinstance(loop, ast.While) or self._carried(loop) or found(loop, Check | ast.Break):
            return False
        start = self.estimate(loop.iter.elts[0])
        if not (isinstance(start, int) and start >= 0 and not names_in(loop.iter.elts[0])):
            return False  # the test for a negative index stays
        computed = {one.id for one in found(loop.body, ast.Name) if is_store(one)}
        for access in found(loop, ast.Subscript):
            if self._roots(access.slice) & computed:
                return False
            if self._step(self._walk(access, loop.target.id), {}) or found(access.slice, ast.Subscript):
                return False
        return True
