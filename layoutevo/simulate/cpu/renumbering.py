"""What a gather would miss if the mesh or the graph that it follows were numbered by Cuthill and McKee.

Reversing their order, as is usual, changes no distance. Each turn of the loop gathers a *group* of nodes.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from layoutevo.compiling import cached_jit
from layoutevo.diagnosis import Renumbering
from layoutevo.machine import Machine
from layoutevo.program import Buffer
from layoutevo.simulate.cpu.models import near_caches
from layoutevo.simulate.explanation import LineCounts
from layoutevo.simulate.pycachesim import Hierarchy
from layoutevo.simulate.replay import levels_missed

_REPLAYED = 1 << 19  # gathers, half of them to warm the caches
_OFTEN, _WORTH_IT = 0.2, 0.6  # the share of the gathers that miss as given, and of those misses to save
# Random indices gain from any sorting, but have no neighbourhoods: a search from one node soon has a fifth
# of them in one front. A mesh's front is a surface. With fewer uses of each node, random graphs fall apart.
_WIDEST_FRONT, _LEAST_USES = 0.15, 2.8


class _Groups(NamedTuple):
    """Group n has `members[starts[n] : starts[n + 1]]`."""

    name: str
    starts: np.ndarray
    members: np.ndarray


def renumbering_for(
    rows: Sequence[LineCounts],
    arrays: Mapping[str, np.ndarray],
    buffers: Mapping[str, Buffer],
    machine: Machine,
) -> Renumbering | None:
    """For the gather of one call that misses the most. `arrays` has the call's own, by their buffers."""
    level = near_caches(machine)[-1].name
    gathers = [row for row in rows if any(not walk.is_regular for walk in row.walks)]
    if not gathers or not (row := max(gathers, key=lambda one: one.misses[level])).misses[level]:
        return None
    read = {one.array for one in rows} - {row.array}
    numbers = {name: one for name, one in arrays.items() if name in read and one.dtype.kind in "iu"}
    for groups in _groupings(numbers):
        nodes = int(groups.members.max()) + 1
        if not (stride := _bytes_between_nodes(buffers[row.array], nodes)):
            continue
        given = _miss_rate(groups.members, stride, machine)
        if given > _OFTEN and (members := _renumbered(groups, nodes)) is not None:
            saved = 1 - _miss_rate(members, stride, machine) / given
            if saved > _WORTH_IT:
                return Renumbering(row.line, row.array, groups.name, level, round(saved, 3))
    return None


def _groupings(numbers: Mapping[str, np.ndarray]) -> Iterator[_Groups]:
    """A table with a group in each row or column, compressed rows, or the two ends of edges."""

    def of_table(name: str, table: np.ndarray) -> _Groups:
        members = table.astype(np.int64, order="C").ravel()
        return _Groups(name, np.arange(len(table) + 1) * table.shape[1], members)

    for name, one in numbers.items():
        if one.ndim == 2 and min(one.shape) > 1:
            yield of_table(name, one if len(one) >= one.shape[1] else one.T)
        for other, two in numbers.items() if one.ndim == 1 else ():
            if two.ndim != 1 or other == name:
                continue
            if two[0] == 0 and two[-1] == len(one) and (two[1:] >= two[:-1]).all():
                yield _Groups(name, two.astype(np.int64), one.astype(np.int64))
            elif len(two) == len(one) and name < other:
                yield of_table(f"{name} and {other}", np.column_stack([one, two]))


def _bytes_between_nodes(buffer: Buffer, nodes: int) -> int:
    """Along the axis that these numbers nearly fill, or in a flat array with some values for each. Else 0."""
    stride = buffer.itemsize
    for axis in reversed(buffer.order):
        if nodes <= buffer.shape[axis] < 2 * nodes:
            return stride
        stride *= buffer.shape[axis]
    return stride // nodes if nodes > 0 and len(buffer.shape) == 1 and not buffer.shape[0] % nodes else 0


def _miss_rate(members: np.ndarray, stride: int, machine: Machine) -> float:
    part = members[max(len(members) - _REPLAYED, 0) // 2 :][:_REPLAYED]
    addresses, caches = part[part >= 0] * stride, near_caches(machine)
    hierarchy, line_bits = Hierarchy(caches), caches[0].line.bit_length() - 1
    depths = levels_missed(
        addresses, np.zeros_like(addresses), hierarchy.addresses, line_bits, caches[0].sets
    )
    return float(np.mean(depths[len(depths) // 2 :] == len(caches))) if len(depths) else 0.0


def _renumbered(groups: _Groups, nodes: int) -> np.ndarray | None:
    """The new numbers in the new order of the turns, unless the indices have no neighbourhoods.

    As many groups as nodes are most likely the neighbours of each node. Others are edges or elements.
    """
    _, starts, members = groups
    for are_neighbours in (True, False)[len(starts) - 1 != nodes :]:
        own = np.arange(nodes + 1)
        of_node = (own, own) if are_neighbours else _groups_of_nodes(starts, members, nodes)
        renumbered, reached, widest = _breadth_first(starts, members, *of_node)
        if widest < _WIDEST_FRONT * reached and len(renumbered) >= _LEAST_USES * reached:
            return renumbered
    return None


@cached_jit(nogil=True)
def _groups_of_nodes(starts: np.ndarray, members: np.ndarray, nodes: int) -> tuple[np.ndarray, np.ndarray]:
    firsts, groups = np.zeros(nodes + 1, np.int64), np.empty_like(members)
    for node in members:
        firsts[max(node, 0)] += node >= 0
    for node in range(nodes):
        firsts[node + 1] += firsts[node]
    for group in range(len(starts) - 1):
        for node in members[starts[group] : starts[group + 1]]:
            if node >= 0:
                firsts[node] -= 1
                groups[firsts[node]] = group
    return firsts, groups


@cached_jit(nogil=True)
def _breadth_first(
    starts: np.ndarray, members: np.ndarray, firsts: np.ndarray, groups: np.ndarray
) -> tuple[np.ndarray, int, int]:
    """Also gives the number of nodes, and the most in one front. A negative member is padding."""
    nodes = len(firsts) - 1
    numbers, queue, stream = np.full(nodes, -1), np.empty(nodes, np.int64), np.empty_like(members)
    is_done = np.zeros(len(starts), np.bool_)
    head = tail = front_end = widest = length = 0
    for seed in range(nodes):
        if numbers[seed] < 0 and firsts[seed] < firsts[seed + 1]:
            numbers[seed], queue[tail] = tail, seed
            tail += 1
        while head < tail:
            if head == front_end:
                widest, front_end = max(widest, tail - head), tail
            for group in groups[firsts[queue[head]] : firsts[queue[head] + 1]]:
                for node in members[starts[group] : starts[group + (not is_done[group])]]:
                    if node >= 0:
                        if numbers[node] < 0:
                            numbers[node], queue[tail] = tail, node
                            tail += 1
                        stream[length] = numbers[node]
                        length += 1
                is_done[group] = True
            head += 1
    return stream[:length], tail, widest
