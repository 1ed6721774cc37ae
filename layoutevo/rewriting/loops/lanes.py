"""From a loop as written to its lanes, with the proof that they give the same answers."""

import ast
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

from numba import types
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target

from layoutevo.handover.functions import Sources
from layoutevo.rewriting.loops import preparing, staging
from layoutevo.rewriting.loops.body import Body, Kinds
from layoutevo.rewriting.loops.lockstep import Lockstep
from layoutevo.rewriting.loops.nest import Nest
from layoutevo.rewriting.loops.proof import Access, Proof
from layoutevo.rewriting.loops.reading import read
from layoutevo.rewriting.loops.syntax import (
    Block,
    Check,
    Node,
    Require,
    found,
    integer_of,
    names_in,
    replace_statements,
    walk,
)
from layoutevo.rewriting.loops.threads import share_out
from layoutevo.rewriting.loops.variables import Variables


class Way(StrEnum):
    LANES = "lanes"
    IN_TILES = "in tiles"  # lanes whose blocks are the lane tiles of their arrays
    SHARED_OUT = "shared out"  # lanes of a parallel loop, whose threads share out another loop
    IN_ORDER = "in order"  # one turn after another, with only its slices written out as loops


class Style(NamedTuple):
    """Each block of lanes works on copies of the `staged` arrays."""

    way: Way = Way.LANES
    staged: tuple[str, ...] = ()


@dataclass(frozen=True)
class Lanes:
    """If one of the `entry_tests` holds, the loops as written must run. The indices in `unsigned` are never
    negative otherwise. `restoring` undoes a turn, if one `may_fail`. `shared_out` has the extents that
    the threads divide, if they do not divide the lanes.
    """

    variables: Variables
    lockstep: Lockstep
    entry_tests: list[Node]
    unsigned: set[Node]
    may_fail: bool
    restoring: Block
    way: Way
    shared_out: list[Node]

    @property
    def body(self) -> Body:
        return self.variables.body


def lanes_of(nest: Nest, kinds: Kinds, sources: Sources, style: Style) -> Lanes:
    """Raises `NoEdit`, with the line that stands in the way."""
    with global_compiler_lock:
        cpu_target.target_context.refresh()
        return _Builder(read(nest, kinds, sources)).lanes(style)


class _Builder:
    def __init__(self, body: Body) -> None:
        self._body, self._tests = body, list[Node]()

    def lanes(self, style: Style) -> Lanes:
        body, is_in_order = self._body, style.way == Way.IN_ORDER
        if style.way == Way.IN_TILES and (integer_of(body.loop.iter.elts[0]) != 0 or body.nest.is_parallel):
            raise body.refusal("the blocks of the loop would not start where tiles do", body.loop)
        variables = Variables(body)
        preparing.refuse_unsigned_counter(variables)
        for step in (preparing.settle_types, preparing.align_windows, preparing.cancel_the_lane):
            step(variables)
            variables = Variables(body)
        if style.staged:
            staging.stage(variables, style.staged)
            variables = Variables(body)
        proof = self._proof(variables)
        private, restoring = set() if is_in_order else self._private(proof), []
        if may_fail := bool(found(body.loop, Check)):
            if variables.shared or body.nest.is_parallel:
                raise body.refusal("a turn may raise, and could not be undone", found(body.loop, Check)[0])
            preparing.check_gathers(variables)
            restoring = staging.save_what_is_written(
                variables, proof, preparing.written_arrays(body) - private
            )
            earlier, variables = proof.entry_tests(), Variables(body)
            self._tests += earlier
            proof = self._proof(variables)
        if variables.shared and body.nest.function.is_parallel:
            raise body.refusal(
                f"{min(variables.shared)} passes from turn to turn in a parallel function", body.loop
            )
        if any(body.arrays[one].layout == "F" for one in body.ordered):
            raise body.refusal("a sum follows the order of an array in F order", body.loop)
        shared_out = share_out(variables, proof) if style.way == Way.SHARED_OUT else []
        indices = {node: [*node.slice.elts] for node, access in proof.accesses.items() if access.indices}
        lockstep = Lockstep(variables, proof, private, is_in_order)
        self._refuse_dependences(proof, lockstep)
        unsigned = _unsigned(indices, lockstep.varying, proof)
        tests = [*self._tests, *proof.entry_tests()]
        return Lanes(variables, lockstep, tests, unsigned, may_fail, restoring, style.way, shared_out)

    def _proof(self, variables: Variables) -> Proof:
        """It also removes the tests that are never needed, or can be made at entry."""
        body, proof = self._body, Proof(variables)

        def settled(statement: Node) -> Block:
            if isinstance(statement, Require):
                if not proof.is_avoidable(cases := proof.failures(statement, statement.test)):
                    raise body.refusal(
                        "a slice or an index cannot be shown to lie within its array", statement
                    )
                proof.excluded.append(cases)
                return []
            if isinstance(statement, Check):
                if (
                    body.is_fixed(statement.test)
                    and names_in(statement.test)
                    and not self._may_raise(variables, statement)
                ):
                    self._tests.append(statement.test)
                    return []
                return [statement] * (not proof.failures(statement, statement.test, holds=False).is_empty())
            if getattr(statement, "is_clip", False) and proof.failures(statement, statement.test).is_empty():
                return [new for one in statement.body for new in settled(one)]
            return [statement]

        replace_statements(body.statements, settled)
        proof.settle_signs()
        return proof

    def _may_raise(self, variables: Variables, check: Check) -> bool:
        return any(variables.kinds[one] in types.complex_domain for one in found(check.test, ast.BinOp))

    def _private(self, proof: Proof) -> set[str]:
        """The arrays that every turn fills anew at the same places, before it reads those."""
        private = set()
        for array in sorted(preparing.written_arrays(self._body)):
            accesses = [one for one in proof.accesses.values() if one.array == array]
            reads = [one for one in accesses if not one.is_write]
            if (
                reads
                and all(one.is_exact for one in accesses if one.is_write)
                and self._body.nest.is_ours_alone(array)
            ):
                leftovers = [proof.leftovers(one) for one in reads]
                if all(map(proof.is_rare, leftovers)):
                    private.add(array)
                    proof.excluded += leftovers
        return private

    def _refuse_dependences(self, proof: Proof, lockstep: Lockstep) -> None:
        places = {node: n for n, segment in enumerate(lockstep.segments) for node in walk(segment)}
        accesses = [
            one for one in proof.accesses.values() if one.node in places and one.array not in lockstep.private
        ]

        def is_declared(access: Access) -> bool:
            """`prange` vouches for an index that differs between turns in a way that cannot be followed."""
            indices = zip(access.indices, getattr(access.node, "slice", ast.Tuple([])).elts)
            return any("any" in formula and names_in(index) & lockstep.varying for formula, index in indices)

        for first in accesses:
            for second in (one for one in proof.rivals(first) if one.node in places):
                if not self._body.nest.is_parallel:
                    is_ahead = places[second.node] < places[first.node]
                    is_refused = proof.is_overtaken(first, second, lockstep.is_outer, is_ahead)
                else:
                    is_vouched_for = is_declared(first) or is_declared(second)
                    is_refused = not is_vouched_for and proof.is_overtaken(
                        first, second, lambda loop: False, True
                    )
                if is_refused:
                    write = first if first.is_write else second
                    reason = f"one turn of the loop may depend on another through {first.array}"
                    raise self._body.refusal(reason, write.statement)


def _unsigned(indices: dict[Node, list[Node]], varying: set[str], proof: Proof) -> set[Node]:
    """The test for a negative index would keep a loop over the lanes from using vectors."""
    unsigned = set()
    for node, own in indices.items():
        for axis, index in enumerate(own):
            if names_in(index) & varying and proof.is_rare(
                cases := proof.negative(proof.accesses[node], axis)
            ):
                proof.excluded.append(cases)
                unsigned.add(index)
    return unsigned
