"""Copies of what a turn uses of an array: to work on with the lanes side by side, or to undo the turn."""

import ast
from collections import defaultdict
from collections.abc import Collection, Sequence
from copy import deepcopy

from layoutevo.rewriting.loops import slices
from layoutevo.rewriting.loops.proof import Access, Proof
from layoutevo.rewriting.loops.slices import Cut, View
from layoutevo.rewriting.loops.syntax import (
    Block,
    Check,
    Node,
    Require,
    Sum,
    assign,
    compare,
    counting,
    found,
    integer_of,
    is_store,
    name,
    names_in,
    number,
)
from layoutevo.rewriting.loops.variables import Variables


def stage(variables: Variables, arrays: Collection[str]) -> None:
    """Let each turn work on a copy of its part of these arrays, where it has a part of its own."""
    body, proof = variables.body, Proof(variables)
    for array in sorted(arrays):
        uses = [one for one in found(body.loop, ast.Subscript) if one.value.id == array]
        if not (uses := _separable(variables, proof, uses)):
            continue
        part = _part(variables, uses)
        with body.block() as before:
            slices.fill(body, own := _room_for(variables, part, array), part)
        with body.block() as after:
            if any(map(is_store, uses)):
                slices.fill(body, part, own)
        for use in uses:
            use.value, use.slice.elts = name(own.array), _on_cuts(use, part)
        body.loop.body[:] = [*before, *body.loop.body, *after]


def _separable(variables: Variables, proof: Proof, uses: list[Node]) -> list[Node]:
    """All uses of an array, or those of the one element that a turn writes, or none."""
    writes = [one for one in uses if is_store(one)]
    if uses and _is_own(variables, part := _part(variables, uses)):
        return uses if not writes or _may_write_back(variables, part) else []
    alike = defaultdict(list)
    for use in uses:
        alike[_part(variables, [use]).text].append(use)
    for group in alike.values():
        part, others = _part(variables, group), [one for one in uses if one not in group]
        if writes and {*writes} <= {*group} and not part.cuts and _is_own(variables, part):
            pairs = [(proof.accesses[a], proof.accesses[b]) for a in writes for b in others]
            if not any(proof.may_meet(*pair) or proof.often_wraps(pair[1]) for pair in pairs):
                return group if _may_write_back(variables, part) else []
    return []


def _may_write_back(variables: Variables, part: View) -> bool:
    """A copy may hold elements that the turn leaves alone, and that another thread writes meanwhile."""
    body = variables.body
    stores = [one for one in body.loop.body if isinstance(one, ast.Assign) and not part.cuts]
    is_overwritten = any(part.array in names_in(getattr(one.targets[0], "value", [])) for one in stores)
    return (
        is_overwritten
        or body.nest.is_ours_alone(part.array)
        or body.nest.is_split_along(part.array, part.axes)
    )


def save_what_is_written(variables: Variables, proof: Proof, arrays: Collection[str]) -> Block:
    """Let each turn keep a copy of the part of each array that it may write. Gives the way back."""
    body, restoring = variables.body, []
    with body.block() as saving:
        for array in sorted(arrays):
            writes = [one for one in proof.accesses.values() if one.array == array and one.is_write]
            if not _is_own(variables, part := _part(variables, [one.node for one in writes])):
                reason = f"what a turn writes to {array} could not be undone after an exception"
                raise body.refusal(reason, body.loop)
            saved = _room_for(variables, part, f"{array}_before")
            if _covers_all(variables, proof, writes, part):
                restoring.append(_saved_on_the_way(writes[0], part, saved))
                continue
            slices.fill(body, saved, part)
            with body.block() as back:
                slices.fill(body, part, saved)
            restoring += [one for one in back if not isinstance(one, Require)]
    body.loop.body[:0] = saving
    return restoring


def _covers_all(variables: Variables, proof: Proof, writes: Sequence[Access], part: View) -> bool:
    """Whether the first write reaches each element once, before any other does, and is never cut short."""
    first, *others = writes
    loops = [loop for loop, _ in first.point.loops[1:]]
    if not loops or first.point.conditions or not first.is_known:
        return False
    counters = [ast.unparse(one.target) for one in loops if variables.body.is_fixed(one.iter)]
    return (
        len(counters) == len(loops)
        and sorted(counters) == sorted(map(ast.unparse, _on_cuts(first.node, part)))
        and not any(one.is_urgent for one in found(variables.body.loop, Check))
        and not any(one.node in found(loops[0], ast.Subscript) for one in others)
        and all(proof.stays_within(one, first) for one in others)
    )


def _saved_on_the_way(write: Access, part: View, saved: View) -> Node:
    """A pass of its own would wait for memory with nothing else to do. Gives the loops that restore."""
    indices, loops = _on_cuts(write.node, part), [loop for loop, _ in write.point.loops[1:]]
    block = loops[-1].body
    block.insert(block.index(write.statement), assign(saved.at(indices), part.at(indices)))
    back = assign(part.at(indices), saved.at(indices))
    for loop in reversed(loops):
        start, stop, step = loop.iter.elts
        back = counting(loop.target.id, start, stop, step, [back])
    return back


def _on_cuts(use: Node, part: View) -> list[Node]:
    return [index for index, axis in zip(use.slice.elts, part.axes) if isinstance(axis, Cut)]


def _room_for(variables: Variables, part: View, wanted: str) -> View:
    body = variables.body
    for axis, index in enumerate(part.axes):
        if not isinstance(index, Cut):
            body.add(Require(compare(index, ast.GtE, number(0))))
            body.add(Require(compare(index, ast.Lt, body.extent(part.array, axis))))
    return slices.allocated(body, wanted, [cut.length for cut in part.cuts], body.arrays[part.array].dtype)


def _part(variables: Variables, uses: Sequence[Node]) -> View:
    """On each axis, the index that all uses have throughout a turn, or else the whole axis."""
    body, array, axes = variables.body, uses[0].value.id, []
    for axis, indices in enumerate(zip(*(one.slice.elts for one in uses))):
        sums = [variables.sum_of(one) for one in indices]
        is_one = len({ast.unparse(one.node) for one in sums}) == 1 and (integer_of(indices[0]) or 0) >= 0
        rest = sums[0].plus(Sum.of(name(body.lane)), -sums[0].factor(body.lane)).node
        is_known = body.is_fixed(rest) and all(map(variables.is_whole_number, indices))
        axes.append(
            deepcopy(sums[0].node) if is_one and is_known else Cut(number(0), body.extent(array, axis), True)
        )
    return View(array, tuple(axes))


def _is_own(variables: Variables, part: View) -> bool:
    return variables.body.lane in names_in([one for one in part.axes if not isinstance(one, Cut)])
