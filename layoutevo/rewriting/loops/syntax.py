"""The few kinds of statement that a loop is read into, and arithmetic on their indices.

They are Python's own nodes, so that they print as source. A `Name` may spell more than a variable, as in
`x.shape[1]` or `np.sqrt`, and every subscript is a tuple with one integer for each axis. Copying a node needs
all its fields to have defaults.
"""

import ast
from collections.abc import Callable, Iterable, Iterator, Mapping
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

Node = Any
Block = list[Node]


@dataclass(eq=False)
class Check(ast.stmt):
    """The turn raises if `test` holds. Unless it `is_urgent`, the lanes may notice that later.

    A test of a divisor names its `division`, and says whether real numbers raise there too.
    """

    test: Node = None
    is_urgent: bool = False
    division: Node = None
    raises_for_reals: bool = True
    _fields = ("test",)


@dataclass(eq=False)
class Require(ast.stmt):
    """The statements say what the source says only while `test` holds."""

    test: Node = None
    _fields = ("test",)


@dataclass(eq=False)
class Allocate(ast.stmt):
    """An array that belongs to one turn. Its elements are not set."""

    array: str = ""
    shape: Any = None
    _fields = ("shape",)


@dataclass(eq=False)
class Swap(ast.stmt):
    arrays: tuple[str, ...] = ()
    _fields = ()


@dataclass(eq=False)
class Segment(ast.stmt):
    """Statements that run for one lane after another. With `may_stop`, a failure is noticed just after."""

    body: Any = None
    may_stop: bool = False
    _fields = ("body",)


@dataclass(eq=False)
class Like(ast.expr):
    """A cast to the type that another expression turns out to have."""

    value: Node = None
    model: Node = None
    _fields = ("value",)


def name(text: str) -> Node:
    return ast.Name(text, ast.Load())


def number(value: Any) -> Node:
    return ast.UnaryOp(ast.USub(), ast.Constant(-value)) if value < 0 else ast.Constant(value)


def integer_of(node: Node) -> int | None:
    match node:
        case ast.Constant(value=value) if type(value) is int:
            return value
        case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=value)) if type(value) is int:
            return -value
    return None


def element(array: str, indices: Iterable[Node]) -> Node:
    return ast.Subscript(name(array), ast.Tuple([*map(deepcopy, indices)], ast.Load()), ast.Load())


def compare(left: Node, relation: type[ast.cmpop], right: Node) -> Node:
    return ast.Compare(deepcopy(left), [relation()], [deepcopy(right)])


def assign(target: Node, value: Node) -> Node:
    target = name(target) if isinstance(target, str) else target
    target.ctx = ast.Store()
    return ast.Assign([target], value, lineno=0)


def counting(counter: str, start: Node, stop: Node, step: Node, body: Block) -> Node:
    bounds = ast.Tuple([*map(deepcopy, (start, stop, step))], ast.Load())
    return ast.For(ast.Name(counter, ast.Store()), bounds, body, [], lineno=0)


def walk(nodes: Node) -> Iterator[Node]:
    """A node or a list of them, and all below, in the order of the text."""
    for node in nodes if isinstance(nodes, list) else [nodes]:
        yield node
        yield from walk([*ast.iter_child_nodes(node)])


def found(nodes: Node, kind: Any) -> list[Node]:
    return [one for one in walk(nodes) if isinstance(one, kind)]


def names_in(nodes: Node) -> set[str]:
    return {one.id for one in found(nodes, ast.Name)}


def is_store(node: Node) -> bool:
    return isinstance(node.ctx, ast.Store)


def stored_arrays(nodes: Node) -> set[str]:
    return {one.value.id for one in found(nodes, ast.Subscript) if is_store(one)}


def blocks_of(statement: Node) -> list[Block]:
    return [getattr(statement, part) for part in ("body", "orelse") if part in statement._fields]


def jumps_in(block: Block, kind: Any) -> list[Node]:
    """Those that are in no loop of the block."""
    inner = [part for one in block if isinstance(one, ast.If) for part in blocks_of(one)]
    return [one for one in block if isinstance(one, kind)] + [
        j for part in inner for j in jumps_in(part, kind)
    ]


def expressions_of(statement: Node) -> list[Node]:
    """Its own, without those of the statements within it."""
    return [one for one in ast.iter_child_nodes(statement) if isinstance(one, ast.expr)]


def replace_parts(node: Node, change: Callable[[Node], Node]) -> Node:
    """Put `change` of each child expression in its place."""
    for field, part in ast.iter_fields(node):
        if isinstance(part, ast.expr):
            setattr(node, field, change(part))
        elif isinstance(part, list):
            part[:] = [change(one) if isinstance(one, ast.expr) else one for one in part]
    return node


def replace_statements(block: Block, change: Callable[[Node], Block]) -> None:
    """From the outside in."""
    block[:] = [new for one in block for new in change(one)]
    for inner in (inner for one in block for inner in blocks_of(one)):
        replace_statements(inner, change)


@dataclass(frozen=True)
class Sum:
    """An integer as a constant and multiples of terms, which are known by their text.

    >>> ast.unparse(Sum.of(ast.parse("w + (j - w + d) - j + 1", mode="eval").body).node)
    'd + 1'
    """

    constant: int
    terms: Mapping[str, tuple[int, Node]]

    @classmethod
    def of(cls, node: Node, definitions: Mapping[str, Node] | None = None) -> "Sum":
        """The variables with `definitions` are replaced by those."""
        if (value := integer_of(node)) is not None:
            return cls(value, {})
        match node:
            case ast.Name(id=variable) if definitions and variable in definitions:
                return cls.of(definitions[variable], definitions)
            case ast.BinOp(left=left, op=ast.Add() | ast.Sub() as operator, right=right):
                sign = 1 if isinstance(operator, ast.Add) else -1
                return cls.of(left, definitions).plus(cls.of(right, definitions), sign)
            case ast.BinOp(left=left, op=ast.Mult(), right=right):
                for factor, other in ((integer_of(left), right), (integer_of(right), left)):
                    if factor is not None:
                        return cls(0, {}).plus(cls.of(other, definitions), factor)
        return cls(0, {ast.unparse(node): (1, node)})

    def plus(self, other: "Sum", times: int = 1) -> "Sum":
        terms = {**self.terms}
        for text, (factor, node) in other.terms.items():
            terms[text] = self.factor(text) + times * factor, node
        return Sum(self.constant + times * other.constant, {k: v for k, v in terms.items() if v[0]})

    def factor(self, text: str) -> int:
        return self.terms.get(text, (0, None))[0]

    @property
    def node(self) -> Node:
        parts = [(factor, deepcopy(node)) for factor, node in self.terms.values()]
        parts = [(f, n if abs(f) == 1 else ast.BinOp(number(abs(f)), ast.Mult(), n)) for f, n in parts]
        parts += [(self.constant, number(abs(self.constant)))] * bool(self.constant)
        parts.sort(key=lambda part: part[0] < 0)
        total = parts.pop(0)[1] if parts and parts[0][0] > 0 else None
        for factor, node in parts:
            operator = ast.Add() if factor > 0 else ast.Sub()
            total = ast.BinOp(total, operator, node) if total else ast.UnaryOp(ast.USub(), node)
        return total or number(0)


def added(left: Node, right: Node, times: int = 1) -> Node:
    return Sum.of(left).plus(Sum.of(right), times).node
