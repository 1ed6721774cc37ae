"""A strided plan as NumPy code: an expression for each argument, and an edit for each allocation."""

import ast

from layoutevo.handover.storage import Storage, as_tuple, grouped, transposition
from layoutevo.layout import Layout

_ALLOCATORS = ("empty", "zeros", "ones", "full")


def rearranged(array: str, layout: Layout, module: str = "np") -> str:
    """An expression for a copy of `array`, of any extents, with the layout's order and padding."""
    storage = Storage.of(layout)
    if storage.is_c_order or storage.is_f_order:
        return f"{module}.{'asfortranarray' if storage.is_f_order else 'ascontiguousarray'}({array})"
    code = f"{module}.ascontiguousarray({array}{transposition(storage.order)})"
    if not storage.is_dense:
        code = f"{module}.pad({code}, {[(0, storage.spare[axis]) for axis in storage.order]})"
    return storage.view(code)


def edited_allocation(statement: str, layout: Layout) -> str | None:
    """An assignment such as `t = np.zeros((m, n))` in this layout, in a form that numba compiles."""
    try:
        (assignment,) = ast.parse(statement).body
    except (SyntaxError, ValueError):
        return None
    match assignment:
        case ast.Assign(targets=[target], value=ast.Call(func=ast.Attribute() as function) as call) if (
            function.attr.removesuffix("_like") in _ALLOCATORS and call.args
        ):
            return f"{ast.unparse(target)} = {_allocation(call, function, layout)}"
    return None


def _allocation(call: ast.Call, function: ast.Attribute, layout: Layout) -> str:
    storage, rank, module = Storage.of(layout), len(layout.shape), ast.unparse(function.value)
    first, name = call.args[0], function.attr.removesuffix("_like")
    rest = [*map(ast.unparse, [*call.args[1:], *call.keywords])]
    shape = grouped(ast.unparse(first))
    if name != function.attr:
        rest += [f"dtype={shape}.dtype"] * (len(rest) == (name == "full"))
        shape += ".shape"
    extents = [f"{shape}[{axis}]" for axis in range(rank)]
    if isinstance(first, ast.Tuple) and len(first.elts) == rank and name == function.attr:
        extents = [*map(ast.unparse, first.elts)]

    stored = as_tuple(storage.extents(extents))
    return storage.view(f"{module}.{name}({', '.join([stored, *rest])})")
