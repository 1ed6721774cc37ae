"""Changes of a loop's statements that keep each turn's meaning, and let the turns run in step."""

import ast
from copy import deepcopy
from itertools import product

from numba import types

from layoutevo.rewriting.loops.body import Body, is_signed
from layoutevo.rewriting.loops.syntax import (
    Block,
    Check,
    Like,
    Node,
    Require,
    added,
    assign,
    compare,
    expressions_of,
    found,
    integer_of,
    is_store,
    name,
    names_in,
    number,
    replace_parts,
    replace_statements,
    stored_arrays,
)
from layoutevo.rewriting.loops.variables import Variables

_WIDEST_WINDOW = 4096  # lanes take every turn of a window that the edge of an array would cut short


def settle_types(variables: Variables) -> None:
    """Write out the casts, and drop the tests of divisors that do not raise."""
    body = variables.body

    def cast(node: Node) -> Node:
        replace_parts(node, cast)
        return body.cast(variables.kinds[node], node.value) if isinstance(node, Like) else node

    def settled(statement: Node) -> Block:
        if isinstance(statement, Check) and statement.division:
            statement.is_urgent = variables.kinds.get(statement.division) in types.complex_domain
            if statement.division not in variables.kinds:  # its value was copied, or never used
                statement.is_urgent = any(kind in types.complex_domain for kind in variables.kinds.values())
            if not (statement.is_urgent or statement.raises_for_reals):
                return []
            # A made-up quotient of integers could become an index, or keep a loop from ending.
            is_whole = not isinstance(statement.division.op, ast.Div)
            statement.is_urgent |= is_whole and variables.kinds[statement.test.left] not in types.real_domain
            return [statement]
        return [replace_parts(statement, cast)]

    replace_statements(body.statements, settled)


def refuse_unsigned_counter(variables: Variables) -> None:
    """A `prange` may count without a sign. The lanes count with one, which must make no difference."""
    body = variables.body
    if (counter := getattr(getattr(body.nest.threaded, "target", None), "id", None)) is None:
        return
    for statement in found(body.statements, ast.stmt):
        for parent in [statement, *found(expressions_of(statement), ast.expr)]:
            parts = [one for one in ast.iter_child_nodes(parent) if isinstance(one, ast.expr)]
            others = [one for one in parts if getattr(one, "id", "") != counter or is_store(one)]
            kinds = [variables.kinds.get(one) for one in others]
            is_index = isinstance(parent, ast.Tuple) and parent is not getattr(statement, "iter", None)
            is_mixed = isinstance(parent, ast.BinOp) and not isinstance(
                parent.op, ast.LShift | ast.RShift | ast.Pow
            )
            is_mixed &= any(is_signed(k) or k in types.real_domain for k in kinds)
            is_cast = isinstance(parent, ast.Call) and (
                kinds[:1] == [] or isinstance(kinds[0], types.NumberClass)
            )
            if others != parts and not (is_index or is_mixed or is_cast or isinstance(parent, ast.Compare)):
                raise body.refusal(f"it matters that {counter} is unsigned", statement)


def align_windows(variables: Variables) -> None:
    """Make a loop whose range moves with the lane count the offset from its start, the same for all lanes."""
    body, lane = variables.body, variables.body.lane

    def ends(bound: Node, clip: object) -> list[Node]:
        while getattr(bound, "id", "") in variables.definitions and lane in variables.roots(bound):
            bound = variables.definitions[bound.id]
        return bound.args if body.callee_of(bound) is clip else [bound]

    def aligned(loop: Node) -> Block:
        if not isinstance(loop, ast.For) or integer_of(loop.iter.elts[2]) != 1:  # type: ignore[attr-defined]
            return [loop]
        start, stop, _ = loop.iter.elts  # type: ignore[attr-defined]
        if names_in(loop.iter) & {one.id for one in found(loop, ast.Name) if is_store(one)}:
            return [loop]
        lows, highs = ends(start, max), ends(stop, min)
        for low, high in product(lows, highs):
            length = variables.sum_of(high).plus(variables.sum_of(low), -1).node
            is_usable = (
                variables.is_whole_number(low)
                and variables.is_whole_number(high)
                and not found(loop.iter, ast.Subscript)
            )
            if is_usable and variables.sum_of(low).factor(lane) and lane not in variables.roots(length):
                break
        else:
            return [loop]
        counter, offset = loop.target.id, body.fresh(f"{loop.target.id}_offset")  # type: ignore[attr-defined]
        clips = [compare(start, ast.LtE, name(counter))] * (len(lows) > 1)
        clips += [compare(name(counter), ast.Lt, stop)] * (len(highs) > 1)
        inner = loop.body
        if clips:
            inner = [ast.If(ast.BoolOp(ast.And(), clips) if clips[1:] else clips[0], loop.body, [])]
            inner[0].is_clip = True  # type: ignore[attr-defined]
        loop.target.id, loop.iter.elts[:2] = offset, [number(0), length]  # type: ignore[attr-defined]
        loop.body = [assign(counter, added(low, name(offset))), *inner]
        limit = Require(compare(length, ast.LtE, number(_WIDEST_WINDOW)))
        return [*[limit] * bool(clips), loop]

    replace_statements(body.loop.body, aligned)


def cancel_the_lane(variables: Variables) -> None:
    """Rewrite an integer such as `jj - j` without the lane's counter, where that drops out."""
    lane = variables.body.lane

    def simpler(node: Node) -> Node:
        is_moving = isinstance(node, ast.BinOp) and lane in variables.roots(node)
        if is_moving and variables.is_whole_number(node) and not found(node, ast.Subscript):
            total = variables.sum_of(node).node
            if lane not in variables.roots(total) and variables.kinds[node] == types.intp:
                is_narrow = (
                    isinstance(total, ast.Name)
                    and variables.body.fixed.get(total.id, types.intp) != types.intp
                )
                return (
                    node
                    if is_narrow or variables.storage.get(getattr(total, "id", ""), types.intp) != types.intp
                    else total
                )
        return replace_parts(node, simpler)

    for statement in found(variables.body.loop.body, ast.stmt):
        replace_parts(statement, simpler)


def check_gathers(variables: Variables) -> None:
    """In a loop that may raise, no lane may follow an index that its turn would not have lived to use."""
    body = variables.body
    steady = {*body.fixed, *variables.counters}

    def checked(statement: Node) -> Block:
        checks = []
        for node in reversed(found(expressions_of(statement), ast.Subscript)):
            for axis, index in enumerate(node.slice.elts):
                if not variables.roots(index) <= steady and is_data(index):
                    if node.value.id in body.local or found(statement, ast.While)[:1] == [statement]:
                        raise body.refusal(
                            "an index is computed from data in a loop that may raise", statement
                        )
                    extent = body.extent(node.value.id, axis)
                    within = ast.Compare(
                        added(number(0), extent, -1), [ast.LtE(), ast.Lt()], [deepcopy(index), extent]
                    )
                    checks.append(Check(ast.UnaryOp(ast.Not(), within), is_urgent=True))
        if checks and found(expressions_of(statement), ast.IfExp | ast.BoolOp):
            raise body.refusal("an index is computed from data in a loop that may raise", statement)
        return [*checks, statement]

    def is_data(node: Node) -> bool:
        """Whether a float or an element may sway it."""
        names, seen = names_in(node), set[str]()
        while names - seen:
            seen |= names
            for statement in found(body.loop.body, ast.Assign | ast.If | ast.While):
                if seen & {one.id for one in found(statement, ast.Name) if is_store(one)}:
                    names |= names_in(
                        statement.value if isinstance(statement, ast.Assign) else statement.test
                    )
        kinds = [variables.storage.get(one) for one in seen]
        return bool(seen & body.arrays.keys()) or any(
            one and not isinstance(one, types.Integer) for one in kinds
        )

    replace_statements(body.loop.body, checked)
    # Nor may it count on in a loop whose end depends on what went wrong.
    if any(
        is_data(one.test if isinstance(one, ast.While) else one.iter)
        for one in found(body.loop.body, ast.While | ast.For)
    ):
        for check in found(body.loop.body, Check):
            check.is_urgent = True


def written_arrays(body: Body) -> set[str]:
    return stored_arrays(body.statements) - body.local
