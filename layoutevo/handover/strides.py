"""A strided plan as NumPy code: an expression for each argument, and an edit for each allocation."""

import ast
from dataclasses import dataclass
from itertools import pairwise

from layoutevo.handover.storage import Storage, as_tuple, grouped, transposition
from layoutevo.layout import Layout

_ALLOCATORS = ("empty", "zeros", "ones", "full")


@dataclass(frozen=True)
class Strides:
    """A strided layout: its axes, slowest first, and the unused elements after a sweep of each of those."""

    order: tuple[int, ...]
    pad: tuple[int, ...]

    @classmethod
    def of(cls, layout: Layout) -> "Strides":
        layout = layout.simplified()
        if not layout.tile:
            return cls(layout.order, (0, *(layout.pad[axis] for axis in layout.order[1:])))
        # The tile only rounds extents up, which padding does too.
        shape, strides = layout.shape, layout.strides
        assert strides is not None
        order = sorted(range(len(shape)), key=lambda axis: (shape[axis] > 1, -strides[axis]))
        pad = [strides[a] - strides[b] * shape[b] if shape[a] > 1 else 0 for a, b in pairwise(order)]
        return cls(tuple(order), (0, *pad))

    @property
    def is_c_or_f(self) -> bool:
        axes = tuple(range(len(self.order)))
        return not any(self.pad) and self.order in (axes, axes[::-1])

    @property
    def to_storage(self) -> str:
        return transposition(self.order)

    @property
    def from_storage(self) -> str:
        return transposition([self.order.index(axis) for axis in range(len(self.order))])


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
