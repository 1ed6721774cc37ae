"""Sharing out another loop among the threads, so that each has all the lanes and a part of memory to itself.

Threads that share out the lanes write side by side in every row, and fetch each other's cache lines.
"""

import ast
from itertools import islice, product

from layoutevo.rewriting.loops.nest import read_first
from layoutevo.rewriting.loops.preparing import written_arrays
from layoutevo.rewriting.loops.proof import Access, Proof
from layoutevo.rewriting.loops.syntax import (
    Allocate,
    Node,
    Swap,
    found,
    integer_of,
    is_store,
    jumps_in,
    names_in,
    stored_arrays,
)
from layoutevo.rewriting.loops.variables import Variables

_MOST_CHOICES = 256  # of an axis for each array


def share_out(variables: Variables, proof: Proof) -> list[Node]:
    """Mark the loops of which a thread takes only its own stretch. Gives the extents that those must cover.

    A thread owns the elements whose index on one axis lies in its stretch, and touches no others.
    Each thread repeats what is outside those loops. Raises `NoEdit`.
    """
    body = variables.body
    accesses = {
        array: [one for one in proof.accesses.values() if one.array == array]
        for array in sorted(stored_arrays(body.loop))
    }
    owners = {
        array: {
            axis: {*counting}
            for axis in range(body.arrays[array].ndim)
            if all(counting := [_counting_loop(proof, one, axis) for one in own])
        }
        for array, own in accesses.items()
    }
    choices = [[*[None] * (array in body.local), *axes] for array, axes in owners.items()]
    for chosen in islice(product(*choices), _MOST_CHOICES):
        axes = {array: axis for array, axis in zip(owners, chosen) if axis is not None}
        loops = {loop for array, axis in axes.items() for loop in owners[array][axis]}
        if (
            loops
            and not found(body.loop, Swap)
            and all(_stands_alone(variables, one, loops, axes) for one in loops)
        ):
            for loop in loops:
                loop.is_shared_out = True
            proof.excluded += [proof.negative(one, axes[array]) for array in axes for one in accesses[array]]
            return [body.extent(array, axes[array]) for array in sorted(written_arrays(body))]
    raise body.refusal("no other loop can be shared out among the threads", body.loop)


def _counting_loop(proof: Proof, access: Access, axis: int) -> Node:
    """The inner loop whose counter is the index on this axis, if there is one."""
    loops = [loop for loop, counter in access.point.loops[1:] if counter == access.indices[axis]]
    is_counted = loops and isinstance(loops[0], ast.For) and integer_of(loops[0].iter.elts[2]) == 1  # type: ignore[attr-defined]
    return loops[0] if is_counted and proof.is_rare(proof.negative(access, axis)) else None


def _stands_alone(variables: Variables, loop: Node, loops: set[Node], axes: dict[str, int]) -> bool:
    """Whether its turns hand nothing on, to each other or to what follows, but through owned elements."""
    inside = {*found(loop, ast.Name)}
    assigned = {one.id for one in found(loop.body, ast.Name) if is_store(one)}
    outside = names_in([one for one in found(variables.body.loop, ast.Name) if one not in inside])
    return not (
        loops.intersection(found(loop.body, ast.For))
        or jumps_in(loop.body, ast.Break)
        or assigned & (read_first(loop.body) | (outside - variables.counters))
        or stored_arrays(loop) - axes.keys() - {one.array for one in found(loop, Allocate)}
    )
