"""A script's patch for a plan that NumPy's strides can express. It changes nothing on any branch."""

import ast
from collections.abc import Collection, Mapping

from layoutevo.handover.edit import Edit, NoEdit
from layoutevo.handover.storage import Storage
from layoutevo.layout import Layout, Plan
from layoutevo.program import Buffer
from layoutevo.script import births
from layoutevo.script.conversions import convert_strides
from layoutevo.script.editing import Editor
from layoutevo.script.flow.reach import Reach
from layoutevo.script.locations import Homes
from layoutevo.script.loops import Region, regions_for


def with_strides(homes: Homes, plan: Plan, buffers: Mapping[str, Buffer]) -> Edit:
    """Raises `NoEdit`."""
    reach, editor = Reach(homes.facts), Editor(homes.facts.files)
    at_birth, regions = _divided(homes, reach, plan)
    layouts = _layouts_at_births(homes, plan, at_birth)
    facts = births.checked(homes.facts, layouts)
    # An array that is computed from a reordered one would take its order too, which was not what was timed.
    inheriting = {
        node: buffers[name].layout
        for name, nodes in homes.births.items()
        for node in nodes - layouts.keys()
        if name not in plan and buffers[name].dense and facts.is_reordered(facts.values[node])
    }
    if inheriting and not obstacle_to(homes, layouts | inheriting):
        facts = births.checked(homes.facts, layouts := layouts | inheriting)
    births.edit_births(editor, facts, layouts)
    for region in regions:
        convert_strides(editor, reach, region, plan)
    return editor.finished(_comment(homes, plan))


def _divided(homes: Homes, reach: Reach, plan: Plan) -> tuple[list[str], list[Region]]:
    """The buffers that get their strides where they are made, and the regions that convert the others."""
    obstacles = {name: obstacle_to(homes, _layouts_at_births(homes, plan, [name])) for name in plan}
    blind = [name for name in plan if name in homes.births and not obstacles[name]]
    rest = [name for name in plan if name not in blind or name in homes.unborn]
    uses = [use for use in homes.uses if use.buffer in rest]
    try:
        if unpassed := [name for name in rest if name not in {use.buffer for use in uses}]:
            raise NoEdit(f"{unpassed[0]} is not passed to a kernel in the script")
        return [name for name in plan if name not in rest], regions_for(reach, uses, are_views=True)
    except NoEdit as error:
        if len(blind) == len(plan):  # the branches that make them in other ways stay as they are
            return blind, []
        raise next(filter(None, obstacles.values()), error) from None


def _layouts_at_births(homes: Homes, plan: Plan, names: Collection[str]) -> dict[ast.expr, Layout]:
    return {node: plan[name] for name in names for node in homes.births.get(name, ())}


def obstacle_to(homes: Homes, layouts: Mapping[ast.expr, Layout]) -> NoEdit | None:
    try:
        births.edit_births(Editor(homes.facts.files), births.checked(homes.facts, layouts), layouts)
    except NoEdit as error:
        return error
    return None


def _comment(homes: Homes, plan: Plan) -> str:
    kernels = [*dict.fromkeys(use.step.kernel_name for use in homes.uses if use.buffer in plan)]
    by_words: dict[str, dict[str, None]] = {}
    for name, layout in plan.items():
        nodes = [use.argument.node for use in homes.uses if use.buffer == name]
        called = next(
            (
                ast.unparse(one)
                for one in nodes
                if isinstance(one, ast.Name | ast.Attribute)
                or isinstance(getattr(one, "slice", None), ast.Constant)
            ),
            name,
        )
        by_words.setdefault(_in_words(Storage.of(layout)), {})[called] = None
    arrays = _listed([f"{_listed([*names])} {words}" for words, names in by_words.items()])
    on_gpu = any(getattr(step.kernel, "on_gpu", False) for step in homes.steps)
    kernels = kernels or ["CuPy" if on_gpu else "NumPy" if homes.facts.files.tape else "The kernel"]
    return f"{_listed(kernels)} {'are' if len(kernels) > 1 else 'is'} faster with {arrays}."


def _in_words(storage: Storage) -> str:
    padded = " and padded" * any(storage.spare)
    if storage.unpadded.is_c_order:
        return "padded against conflicts in the cache" if padded else "stored row by row"
    if storage.rank > 2 and storage.order == (storage.rank - 1, *range(storage.rank - 1)):
        return f"stored with the last axis outermost{padded}"
    if storage.rank == 2:
        return f"stored column by column{padded}"
    return f"stored with the axes in the order {', '.join(map(str, storage.order))}{padded}"


def _listed(words: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(words[:-1]), words[-1]]))
