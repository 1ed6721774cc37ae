"""Which values differ between the lanes, and the order in which all lanes take the statements together."""

import ast
from dataclasses import dataclass

from numba import types

from layoutevo.rewriting.loops.proof import Proof
from layoutevo.rewriting.loops.syntax import (
    Allocate,
    Block,
    Check,
    Node,
    Segment,
    Swap,
    assign,
    blocks_of,
    expressions_of,
    found,
    is_store,
    name,
    names_in,
    number,
    replace_parts,
    walk,
)
from layoutevo.rewriting.loops.variables import Variables


@dataclass(frozen=True)
class _Context:
    """`branch` is the innermost block that only some lanes enter. In an `apart` loop each lane goes alone."""

    branch: Block | None = None
    is_apart: bool = False


class Lockstep:
    """`block` is a turn of the loop for all lanes: the lanes' own work is in `Segment`s, and the rest is done
    once for all. `varying` are the variables that differ between lanes, and `private` the arrays of which
    each lane gets a copy. If it `is_in_order`, one segment has the whole turn. Raises `NoEdit`.
    """

    def __init__(self, variables: Variables, proof: Proof, private: set[str], is_in_order: bool) -> None:
        self._variables, self._proof, self._body = variables, proof, variables.body
        self.private, self.varying = private, {self._body.lane, *variables.shared}
        self.masks: set[str] = set()
        self._apart: set[Node] = set()
        self._contexts: dict[Node, _Context] = {}
        self._disturbed = {
            node
            for node, access in proof.accesses.items()
            if access.array in {*private, *self._body.local}
            or (
                self._body.lane not in names_in(node)
                and any(proof.may_meet(access, one) for one in proof.rivals(access))
            )
        }
        self._is_safe: dict[Node, bool] = {}
        before = None
        # A loop learns of its breaks from the pass before, so there are always two.
        while before != (before := (len(self.varying), len(self._apart), len(self._contexts))):
            self._spread(self._body.loop.body, _Context(is_apart=is_in_order))
        self.block = self._whole_turn() if is_in_order else self._scheduled(self._body.loop.body, None)
        self.segments = found(self.block, Segment)

    def is_outer(self, loop: Node) -> bool:
        return loop not in self._apart

    def _whole_turn(self) -> Block:
        for one in walk(self._body.loop.body):
            if getattr(one, "is_urgent", False) or (
                isinstance(one, Allocate) and not self._body.is_fixed(one)
            ):
                raise self._body.refusal("a turn raises, or makes an array of a size of its own", one)
        return [Segment(self._body.loop.body)]

    def _varies(self, node: Node, is_masked: bool) -> bool:
        """Under a mask, no lane may need the value. It is then computed for all only if that is harmless."""
        loads = found(node, ast.Subscript)
        if names_in(node) & self.varying or self._disturbed.intersection(loads):
            return True
        divisions = [one for one in found(node, ast.BinOp) if isinstance(one.op, ast.Div)]
        may_raise = any(self._variables.kinds.get(one) in types.complex_domain for one in divisions)
        return is_masked and (may_raise or not all(map(self._can_stay_within, loads)))

    def _can_stay_within(self, load: Node) -> bool:
        if load not in self._is_safe:
            self._is_safe[load] = self._proof.is_avoidable(self._proof.outside(self._proof.accesses[load]))
        return self._is_safe[load]

    def _share(self, node: Node, is_masked: bool) -> None:
        """Note that an expression is computed once for all lanes."""
        for load in found(node, ast.Subscript) if is_masked else ():
            self._proof.excluded.append(self._proof.outside(self._proof.accesses[load]))

    def _spread(self, block: Block, context: _Context) -> None:
        is_masked = context.branch is not None
        for statement in block:
            self._contexts[statement] = context
            parts = [
                one for one in expressions_of(statement) if not (isinstance(one, ast.Name) and is_store(one))
            ]
            varies = context.is_apart or self._varies(parts, is_masked)
            match statement:
                case ast.Assign(targets=[ast.Name(id=variable)]):
                    if varies or (context.branch and not self._is_confined(variable, context.branch)):
                        self.varying.add(variable)
                case ast.If():
                    for branch in blocks_of(statement):
                        self._spread(branch, _Context(branch, context.is_apart) if varies else context)
                case ast.For() | ast.While():
                    breaks = [self._contexts.get(one, context) for one in found(statement, ast.Break)]
                    is_left_by_some = any(
                        one.branch is not context.branch for one in breaks if not one.is_apart
                    )
                    may_never_end = is_masked and isinstance(statement, ast.While)
                    if varies or is_left_by_some or may_never_end or statement in self._apart:
                        self._apart.add(statement)
                        self.varying |= (
                            names_in(statement.target) if isinstance(statement, ast.For) else set()
                        )
                    self._spread(statement.body, _Context(context.branch, statement in self._apart))

    def _is_confined(self, variable: str, block: Block) -> bool:
        def mentions(nodes: Block) -> int:
            return sum(one.id == variable for one in found(nodes, ast.Name))

        return mentions(block) == mentions(self._body.statements)

    def _is_uniform(self, statement: Node) -> bool:
        """For an assignment or a branch."""
        context = self._contexts[statement]
        if isinstance(statement, ast.If):
            return not context.is_apart and not self._varies(statement.test, context.branch is not None)
        target = getattr(statement, "targets", [None])[0]
        return isinstance(target, ast.Name) and target.id not in self.varying

    def _ends_a_segment(self, statement: Node) -> bool:
        if self._contexts[statement].is_apart:
            return False
        match statement:
            case ast.Assign(targets=[ast.Name(id=variable)]):
                return self._is_uniform(statement) and len(self._variables.targets[variable]) > 1
            case ast.If():
                inner = found([*statement.body, *statement.orelse], ast.stmt)
                has_uniform = any(isinstance(one, ast.Assign) and self._is_uniform(one) for one in inner)
                return any(map(self._ends_a_segment, inner)) or (self._is_uniform(statement) and has_uniform)
            case ast.For() | ast.While():
                return self.is_outer(statement)
        return isinstance(statement, Allocate | Swap | ast.Break) or getattr(statement, "is_urgent", False)

    def _scheduled(self, block: Block, mask: str | None) -> Block:
        done: Block = []
        self._schedule(block, mask, done)
        return done

    def _schedule(self, block: Block, mask: str | None, done: Block) -> None:
        for statement in block:
            if not self._ends_a_segment(statement) or isinstance(statement, Check):
                self._join(statement, mask, done)
            elif isinstance(statement, ast.If) and not self._is_uniform(statement):
                self._split(statement, mask, done)
            else:
                self._refuse_lanes_apart(statement)
                self._share(getattr(statement, "shape", None) or expressions_of(statement), mask is not None)
                for inner in blocks_of(statement):
                    inner[:] = self._scheduled(inner, mask)
                done.append(statement)

    def _refuse_lanes_apart(self, statement: Node) -> None:
        context = self._contexts[statement]
        if isinstance(statement, Allocate) and self._varies(statement.shape, context.branch is not None):
            raise self._body.refusal("the size of an array differs from turn to turn", statement)
        if isinstance(statement, Swap):
            made = [
                one for one in self._contexts if isinstance(one, Allocate) and one.array in statement.arrays
            ]
            if any(self._contexts[one].branch is not context.branch for one in made):
                raise self._body.refusal("only some turns swap two arrays", statement)

    def _split(self, branch: Node, mask: str | None, done: Block) -> None:
        """Each lane notes which way it goes, and both ways are then taken under those masks."""
        is_boolean = self._variables.kinds.get(branch.test, types.boolean) == types.boolean
        test = branch.test if is_boolean else ast.Compare(branch.test, [ast.NotEq()], [number(0)])
        holder = self._hoisted(ast.Expr(test), mask is not None, done)
        tests, masks = [holder.value], list[tuple[str, Block]]()
        for way in [branch.body, *[branch.orelse] * bool(branch.orelse)]:
            masks.append((self._body.fresh("other" if masks else "active"), way))
            value = tests.pop()
            self._open(done).body.append(
                assign(masks[-1][0], ast.BoolOp(ast.And(), [name(mask), value]) if mask else value)
            )
            tests.append(ast.UnaryOp(ast.Not(), name(masks[-1][0])))
        for variable, way in masks:
            self.masks.add(variable)
            self.varying.add(variable)
            self._schedule(way, variable, done)

    def _open(self, done: Block) -> Segment:
        if not (done and isinstance(done[-1], Segment) and not done[-1].may_stop):
            done.append(Segment([]))
        return done[-1]

    def _ahead(self, statement: Node, done: Block) -> None:
        """Before the segment that is being filled."""
        self._open(done)
        done.insert(len(done) - 1, statement)

    def _join(self, statement: Node, mask: str | None, done: Block) -> None:
        if left := self._without_uniform([statement], mask is not None, done):
            body = self._open(done).body
            if mask and not (body and getattr(body[-1], "mask", None) == mask):
                body.append(ast.If(name(mask), [], []))
                body[-1].mask = mask
            (body[-1].body if mask else body).extend(left)
            done[-1].may_stop = getattr(statement, "is_urgent", False)

    def _without_uniform(self, block: Block, is_masked: bool, done: Block) -> Block:
        """What is left of some statements once their work for all lanes has gone ahead of the segment."""
        left = []
        for statement in block:
            if isinstance(statement, ast.For | ast.While):
                for one in walk(statement):
                    if isinstance(one, Allocate | Swap) or getattr(one, "is_urgent", False):
                        raise self._body.refusal(
                            "a loop that differs from turn to turn allocates or raises", one
                        )
            elif isinstance(statement, ast.Assign) and self._is_uniform(statement):
                self._share(statement.value, is_masked)
                self._ahead(statement, done)
                continue
            else:
                self._hoisted(statement, is_masked, done)
                for inner in blocks_of(statement):
                    inner[:] = self._without_uniform(inner, True, done)
            left.append(statement)
        return left

    def _hoisted(self, statement: Node, is_masked: bool, done: Block) -> Node:
        """The compiler does not move a load past a store that might reach it, so each goes ahead here."""

        def hoisted(node: Node, is_masked: bool) -> Node:
            is_value = not isinstance(node, ast.Tuple) and not (
                isinstance(node, ast.Subscript) and is_store(node)
            )
            if is_value and found(node, ast.Subscript) and not self._varies(node, is_masked):
                self._share(node, is_masked)
                variable = self._body.fresh(f"{found(node, ast.Subscript)[0].value.id}_here")
                self._ahead(assign(variable, node), done)
                return name(variable)
            is_choice = isinstance(node, ast.IfExp | ast.BoolOp) or len(getattr(node, "ops", ())) > 1
            return replace_parts(node, lambda part: hoisted(part, is_masked or is_choice))

        return replace_parts(statement, lambda part: hoisted(part, is_masked))
