"""Where NumPy's answer goes by the order of memory because its input and its output share an array.

It copies one row to another without a temporary, so a row that crosses its source reads an element that it
has written already, or does not. And it leaves out its vector routines, which round otherwise, for
operands that interleave.
"""

import ast

CROSSING = "a row may cross the row that it is assigned from"
INTERLEAVING = "an operation rounds by the order where its output lies among its inputs"
EXACT_FOR_REALS = frozenset(
    {"add", "subtract", "multiply", "divide", "negative", "sqrt", "minimum", "maximum"}
)


def sliced_axes(node: ast.expr) -> str:
    """Two views of like arrays run along the same axes if this is the same for both.

    >>> [sliced_axes(ast.parse(text, mode="eval").body) for text in ("u[0, 1:]", "u[i]", "u[:, 2]", "u")]
    ['i', 'i', ':i', '']
    """
    parts = getattr(node.slice, "elts", [node.slice]) if isinstance(node, ast.Subscript) else []
    marks = (
        ":" if isinstance(one, ast.Slice) else "." if ast.unparse(one) == "..." else "i" for one in parts
    )
    return "".join(marks).rstrip(":.")


def base_of(node: ast.expr) -> ast.expr:
    return node.value if isinstance(node, ast.Subscript) else node


def are_parallel(target: ast.expr, value: ast.expr) -> bool:
    """Whether they are views of one variable, along the same axes."""
    is_one_array = ast.unparse(base_of(target)) == ast.unparse(base_of(value))
    return is_one_array and sliced_axes(target) == sliced_axes(value)
