"""All outside kernels by name. Each draw is tabulated apart, since only the first has shaped the product."""

from collections.abc import Collection

from experiments.outside import kernels, second_draw

DRAWS = {"first": kernels.KERNELS, "second": second_draw.KERNELS}
KERNELS = kernels.KERNELS | second_draw.KERNELS


def expanded(names: Collection[str]) -> list[str]:
    """The name of a draw stands for all its kernels."""
    return [one for name in names for one in DRAWS.get(name, [name])]


def by_draw(names: Collection[str]) -> dict[str, list[str]]:
    """Those of the names that are in each draw, under a heading. A draw with none is left out."""
    groups = {f"{draw} draw": [name for name in DRAWS[draw] if name in names] for draw in DRAWS}
    return {heading: group for heading, group in groups.items() if group}
