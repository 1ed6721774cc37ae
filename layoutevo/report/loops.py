"""What the source of a Python kernel says about one of its lines."""

import ast
from collections.abc import Mapping
from functools import lru_cache
from itertools import takewhile

_COPYING = ("copy", "ascontiguousarray", "asfortranarray", "flatten", "transpose")
_REACH = 1000  # lines on each side; a longer function is taken for one that cannot be read


def loops_around(source: Mapping[str, str], line: str) -> list[int]:
    """The numbers of the lines that open its loops, innermost first. `source` is by `file:number`."""
    return [loop.lineno for loop in _loops(source, line)]


def is_only_repeated(source: Mapping[str, str], line: str) -> bool:
    """Whether the second loop around a line has a counter that nothing in it uses."""
    loop = _loops(source, line)[1]
    return isinstance(loop, ast.For) and _names_in(loop.target).isdisjoint(_names_in(*loop.body))


def has_loops_of_its_own(source: Mapping[str, str], line: str, array: str, rank: int) -> bool:
    """Whether the line loops by itself: over a slice, a whole row of this array, or in a comprehension."""
    nodes = [node for node in _nodes_around(source, line) if isinstance(node, ast.expr)]
    subscripts = [node for node in nodes if isinstance(node, ast.Subscript)]
    indices = [index for one in subscripts for index in _indices(one)]
    if any(isinstance(one, ast.Slice) or getattr(one, "value", None) is ... for one in indices):
        return True
    if any(isinstance(node, ast.ListComp | ast.GeneratorExp) for node in nodes):
        return True
    depths = [_depth_in(one, array) for one in subscripts]
    return not subscripts or 0 < max(depths) < rank


def only_copies(source: Mapping[str, str], line: str) -> bool:
    """Whether a line stores or returns an element or an array as it is, with no arithmetic but in indices."""

    def is_copy(node: ast.expr | None) -> bool:
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
            return node.func.attr in _COPYING and all(map(is_copy, [node.func.value, *node.args[:1]]))
        if isinstance(node, ast.Subscript | ast.Attribute):
            return is_copy(node.value)
        return isinstance(node, ast.Name | ast.Constant | ast.Tuple)

    statements = [node for node in _nodes_around(source, line) if isinstance(node, ast.Assign | ast.Return)]
    return any(is_copy(one.value) and not isinstance(one.value, ast.Constant) for one in statements)


def _loops(source: Mapping[str, str], line: str) -> list[ast.For | ast.While]:
    """Within the innermost function."""
    nodes, number = _nodes_around(source, line), _number_of(line)
    start = max((node.lineno for node in nodes if isinstance(node, ast.FunctionDef)), default=0)
    loops = [node for node in nodes if isinstance(node, ast.For | ast.While) and node.lineno > start]
    return sorted((one for one in loops if number >= one.body[0].lineno), key=lambda one: -one.lineno)


def _names_in(*parts: ast.AST) -> set[str]:
    return {node.id for part in parts for node in ast.walk(part) if isinstance(node, ast.Name)}


def _indices(subscript: ast.Subscript) -> list[ast.expr]:
    return subscript.slice.elts if isinstance(subscript.slice, ast.Tuple) else [subscript.slice]


def _depth_in(node: ast.expr, array: str) -> float:
    """How many indices lead from the array to this expression: 2 for `A[i, j]` and for `A[i][j]`."""
    if isinstance(node, ast.Subscript):
        return _depth_in(node.value, array) + len(_indices(node))
    return 0 if isinstance(node, ast.Name) and node.id == array else float("-inf")


def _number_of(line: str) -> int:
    return int(line.rpartition(":")[2] or 0)


def _nodes_around(source: Mapping[str, str], line: str) -> list[ast.AST]:
    """The statements and expressions that reach onto a line. None if its function is not Python."""
    file, number = line.rpartition(":")[0], _number_of(line)

    def known(step: int) -> list[int]:
        return [*takewhile(lambda n: f"{file}:{n}" in source, range(number, number + step * _REACH, step))]

    if not (numbers := sorted({*known(-1), *known(1)})):
        return []
    if len(numbers) >= _REACH:
        return []
    nodes = _parsed("\n".join(source[f"{file}:{n}"] for n in numbers), numbers[0])
    return [node for node in nodes if node.lineno <= number <= (node.end_lineno or 0)]


@lru_cache(maxsize=32)
def _parsed(text: str, first: int) -> list[ast.stmt | ast.expr]:
    """A method is indented, and a comment or a string in it may not be. So it goes into a block."""
    is_indented = text[:1].isspace()
    try:
        tree = ast.parse("if True:\n" * is_indented + text)
    except (SyntaxError, ValueError):
        return []
    ast.increment_lineno(tree, first - 1 - is_indented)
    return [node for node in ast.walk(tree) if isinstance(node, ast.stmt | ast.expr)]
