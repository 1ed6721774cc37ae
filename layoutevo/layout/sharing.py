"""One layout text for all of a kernel's arrays, as the paper has one chromosome for all."""

import math
from collections.abc import Mapping

from layoutevo.errors import InputError
from layoutevo.layout.mapping import Layout, Plan
from layoutevo.layout.shapes import Shape, has_components


def cell_shape(shape: Shape) -> Shape:
    """The shape without its component axis, if it has one."""
    return shape[:-1] if has_components(shape) else shape


def parse_for_cells(text: str, shape: Shape) -> Layout:
    """Read a layout. Where it can, a tiling orders cells and leaves their components adjacent."""
    if has_components(shape):
        try:
            if (layout := Layout.parse(f"cell/{text}", shape)).tile:
                return layout
        except InputError:
            pass  # it names the component axis itself, or fits neither way
    return Layout.parse(text, shape)


def shared_plan(given: str | Layout, shapes: Mapping[str, Shape]) -> Plan:
    """The layout for every array that it fits, and resized for others of the same rank.

    It must fit one of the largest arrays. An array of another rank stays as it is.
    """
    plan, errors = {}, {}
    for name, shape in shapes.items():
        try:
            exact = isinstance(given, Layout) and given.shape == shape
            plan[name] = Layout.parse(str(given), shape) if exact else parse_for_cells(str(given), shape)
        except InputError as error:
            errors[name] = error
    rank = len(max(shapes.values(), key=math.prod))
    fitting = [layout for layout in plan.values() if len(layout.shape) == rank]
    if not fitting:
        raise errors[max(shapes, key=lambda name: math.prod(shapes[name]))]
    return plan | {name: fitting[0].resized(shapes[name]) for name in errors if len(shapes[name]) == rank}
