"""The statements of the lanes, as lines of Python."""

import ast
from collections import Counter
from copy import copy, deepcopy

from layoutevo.rewriting.loops.body import dtype_name
from layoutevo.rewriting.loops.lanes import Lanes, Way
from layoutevo.rewriting.loops.syntax import (
    Allocate,
    Block,
    Check,
    Node,
    Segment,
    Swap,
    assign,
    blocks_of,
    element,
    found,
    is_store,
    name,
    names_in,
)

INDENT = "    "
_SIGNS = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/"}


def indented(lines: list[str]) -> list[str]:
    return [INDENT * bool(line) + line for line in lines or ["pass"]]


class Printer:
    """`stored` are the variables that need an element for each lane, since they outlive a segment."""

    def __init__(self, lanes: Lanes, has_blocks: bool = True) -> None:
        self._has_blocks = has_blocks
        self._lanes, self._body, self._words = lanes, lanes.body, lanes.body.words
        variables, lockstep, lane = lanes.variables, lanes.lockstep, lanes.body.lane
        # The compiler must see that these move with the lane, so each segment computes them again.
        self._repeated = {
            variable: value
            for variable, value in variables.definitions.items()
            if variables.roots(value) & lockstep.varying == {lane} and variables.is_whole_number(value)
        }
        live = [self._live(segment.body) for segment in lockstep.segments]
        mentions = Counter(variable for block in live for variable in names_in(block))
        apart = lockstep.varying - {lane, *variables.shared, *self._repeated}
        self.stored = sorted(variable for variable in apart if mentions[variable] > 1)
        self.copies = {array: self._body.fresh(f"{array}_lanes") for array in sorted(lockstep.private)}
        self._tables = {one.array: one for one in found(lockstep.block, Allocate)}
        self._is_lane_unsigned = False
        self.has_state = bool(self.stored or self.copies or self._tables or lanes.may_fail)

    def _live(self, block: Block) -> Block:
        """Without the assignments that are repeated, and the branches that are then empty."""
        left = []
        for statement in map(copy, block):
            if isinstance(statement, ast.If | ast.For | ast.While):
                statement.body, statement.orelse = map(self._live, (statement.body, statement.orelse))
            is_repeated = (
                isinstance(statement, ast.Assign) and names_in(statement.targets) <= self._repeated.keys()
            )
            left += [statement] * (
                not is_repeated and (not isinstance(statement, ast.If) or any(blocks_of(statement)))
            )
        return left

    def allocations(self) -> list[str]:
        """What is made once for all blocks of lanes."""
        lines, storage = [], self._lanes.variables.storage
        for variable in self.stored:
            lines.append(self._empty(variable, [], storage.get(variable)))
        lines += [self._table(one) for one in self._tables.values() if self._body.is_fixed(one)]
        for array, own in self.copies.items():
            shape = [self._body.extent(array, axis) for axis in range(self._body.arrays[array].ndim)]
            lines += [
                self._empty(own, shape, self._body.arrays[array].dtype),
                *self._each(array, "{1}[{2}, :] = {0}[{2}]"),
            ]
        return lines

    def last_lane(self) -> list[str]:
        """The arrays that each lane has a copy of are left as the last turn leaves them."""
        statement = f"{{0}}[{{2}}] = {{1}}[{{2}}, {self._words['count']} - 1]"
        return [line for array in self.copies for line in self._each(array, statement)]

    def _each(self, array: str, statement: str) -> list[str]:
        counters = [self._body.fresh("at") for _ in range(self._body.arrays[array].ndim)]
        lines = [statement.format(array, self.copies[array], ", ".join(counters))]
        for axis in reversed(range(len(counters))):
            lines = [f"for {counters[axis]} in range({array}.shape[{axis}]):", *indented(lines)]
        return lines

    def _empty(self, array: str, shape: list[Node], dtype: object) -> str:
        extents = ", ".join([*map(ast.unparse, shape), self._words["width"]])
        np, kind = self._body.np, dtype_name(dtype) if dtype else "bool_"
        return f"{array} = {np}.empty({f'({extents})' if shape else extents}, {np}.{kind})"

    def _table(self, table: Allocate) -> str:
        return self._empty(table.array, table.shape, self._body.arrays[table.array].dtype)

    def restoring(self) -> list[str]:
        def in_segments(block: Block) -> Block:
            loops = [one for one in block if isinstance(one, ast.For)]
            for loop in loops:
                loop.body = in_segments(loop.body)
            return loops + [Segment([one]) for one in block if one not in loops]

        return self.lines(in_segments(deepcopy(self._lanes.restoring)))

    def lines(self, block: Block) -> list[str]:
        lines, stop = list[str](), [f"if {self._words['failed']}:", f"{INDENT}break"]
        for statement in block:
            inner = [self.lines(one) for one in blocks_of(statement) if not isinstance(statement, Segment)]
            match statement:
                case Segment():
                    lines += self._segment(statement) + stop * statement.may_stop
                case ast.Assign(targets=[target], value=value):
                    lines.append(self._assignment(target, value))
                case ast.If(test=test):
                    lines += [f"if {self.text(test)}:", *indented(inner[0])]
                    if [type(one) for one in statement.orelse] == [ast.If] and inner[1]:
                        lines += ["el" + inner[1][0], *inner[1][1:]]
                    elif inner[1]:
                        lines += ["else:", *indented(inner[1])]
                case ast.For(target=target):
                    lines += [
                        f"for {ast.unparse(target)} in range({self._bounds(statement)}):",
                        *indented(inner[0]),
                    ]
                case ast.While(test=test):
                    lines += [f"while {self.text(test)}:", *indented(inner[0])]
                case ast.Break():
                    lines.append("break")
                case Check(test=test):
                    is_boolean = isinstance(test, ast.Compare | ast.Constant) or isinstance(
                        getattr(test, "op", 0), ast.Not
                    )
                    lines.append(
                        f"{self._words['failed']} |= "
                        + ("{}" if is_boolean else "bool({})").format(self.text(test))
                    )
                case Allocate() if not self._body.is_fixed(statement):
                    lines.append(self._table(statement))
                case Swap(arrays=(first, second)):
                    lines.append(f"{first}, {second} = {second}, {first}")
            if isinstance(statement, ast.For | ast.While) and any(
                one.may_stop for one in found(statement, Segment)
            ):
                lines += stop
        return lines

    def _bounds(self, loop: Node) -> str:
        start, stop, step = map(self.text, loop.iter.elts)
        if getattr(loop, "is_shared_out", False):
            low, high = self._words["since"], self._words["until"]
            return f"{low if start == '0' else f'max({start}, {low})'}, min({stop}, {high})"
        return f"{start}, {stop}, {step}" if step != "1" else stop if start == "0" else f"{start}, {stop}"

    def _assignment(self, target: Node, value: Node) -> str:
        place = self.text(target)
        if isinstance(value, ast.BinOp) and type(value.op) in _SIGNS and self.text(value.left) == place:
            return f"{place} {_SIGNS[type(value.op)]}= {self.text(value.right)}"
        return f"{place} = {self.text(value)}"

    def _segment(self, segment: Segment) -> list[str]:
        if not (block := self._live(segment.body)):
            return []
        words, lane = self._words, self._body.lane
        needed = names_in(block)
        for variable, value in reversed(self._repeated.items()):
            needed |= names_in(value) if variable in needed else set()
        block = [
            assign(variable, value) for variable, value in self._repeated.items() if variable in needed
        ] + block
        uses = [one for one in found(block, ast.Name) if one.id == lane]
        self._is_lane_unsigned = self._lanes.unsigned.issuperset(uses)
        position = f"{words['first']} + {words['lane']}" if self._has_blocks else words["lane"]
        if self._lanes.way == Way.IN_TILES:  # the same number, in a way that shows the compiler its tile
            position = f"{words['first']} | ({words['lane']} & ({words['width']} - 1))"
        turns = words["count"] if self._has_blocks else f"{words['start']}, {words['stop']}"
        counter = [
            f"{lane} = {self._body.np}.uintp({position})"
            if self._is_lane_unsigned
            else f"{lane} = {position}"
        ]
        return [
            f"for {words['lane']} in range({turns}):",
            *indented(counter * bool(uses) + self.lines(block)),
        ]

    def text(self, node: Node) -> str:
        return ast.unparse(self._converted(node))

    def _converted(self, node: Node) -> Node:
        lane, variables = name(self._words["lane"]), self._lanes.variables
        if isinstance(node, ast.Name) and node.id in self.stored:
            new = element(node.id, [lane])
            is_read = not is_store(node) and node.id not in self._lanes.lockstep.masks
            new.slice = lane
            if is_read and (kind := variables.read_as(node)) != variables.storage[node.id]:
                new = self._body.cast(kind, new)
        else:
            new = copy(node)
            for field, part in ast.iter_fields(node):
                if isinstance(part, ast.expr | list) and field != "ops":
                    setattr(
                        new,
                        field,
                        [*map(self._converted, part)] if isinstance(part, list) else self._converted(part),
                    )
            if isinstance(new, ast.Subscript):
                array, indices = node.value.id, new.slice.elts  # type: ignore[attr-defined]
                indices += [lane] * (array in {*self._body.local, *self.copies})
                new.value = name(self.copies.get(array, array))
        if node in self._lanes.unsigned and not (
            self._is_lane_unsigned and getattr(node, "id", "") == self._body.lane
        ):
            new = self._body.numpy("uintp", new)
        if isinstance(new, ast.Subscript) and isinstance(new.slice, ast.Tuple) and len(new.slice.elts) == 1:
            new.slice = new.slice.elts[0]
        return new
