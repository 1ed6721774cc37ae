"""What a patch adds for launching a numba.cuda kernel: its block, and a copy with x and y swapped."""

import ast
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from layoutevo.backends.gpu.handover import Helpers, TunedBlock
from layoutevo.backends.gpu.numba_cuda.reading import names_in_reach
from layoutevo.backends.gpu.variants import Variant
from layoutevo.cuda.grids import BUILT_INS, MOST_ROWS_OF_BLOCKS, Extents, exchanged
from layoutevo.handover.functions import Function, free_name
from layoutevo.program import Launch

_LAUNCHER = '''def {launcher}(grid, block, *others):
    """Like {kernel}[grid, block], and faster, since the threads of a warp run along y."""
    if isinstance(grid, int) or isinstance(block, int) or grid[0] > {most}:  # y cannot be longer
        return {kernel}[(grid, block, *others)]
    return {copy}[({exchanged}(grid), {exchanged}(block), *others)]'''
_OTHER_AXIS = {"x": "y", "y": "x", "z": "z"}
_WHOLE_GRID = ("grid", "gridsize")


def add_launch(
    function: Function, launches: Sequence[Launch], block: Extents, variant: Variant, helpers: Helpers
) -> tuple["SwappedKernel | None", TunedBlock | None]:
    """Writes them after the kernel. Raises `NoEdit`."""
    source, kernel = function.source, function.public_name
    if not source.path.is_file():
        raise function.obstacle(function.node, f"the source of {function.name} is in no file")
    tuned = TunedBlock.of(
        free_name(f"{kernel.upper()}_BLOCK", source.words), kernel, launches, block, helpers
    )
    swapped = SwappedKernel(function, helpers.name_of(exchanged)) if variant.swaps else None
    for text in [
        *(swapped.texts if swapped else ()),
        *helpers.new_texts(),
        *([tuned.definition] if tuned else ()),
    ]:
        source.add_definition_after(source.outermost(function.node), text)
    return swapped, tuned


class SwappedKernel:
    """`texts` define the copy, and the `launcher` that takes a grid and a block as the original does."""

    def __init__(self, function: Function, exchange: str) -> None:
        node, source = function.node, function.source
        self._function, self._exchange = function, exchange
        if node.col_offset or not node.decorator_list:
            raise function.obstacle(node, f"{function.name} is no decorated function of its module")
        in_reach = names_in_reach(function.dispatcher)
        del in_reach[function.dispatcher.py_func]
        if any(names & {*BUILT_INS, *_WHOLE_GRID} for names in in_reach.values()):
            raise function.obstacle(node, "a device function reads the thread's indices")
        self.launcher, copy = (free_name(f"{node.name}_{word}", source.words) for word in ("fast", "swapped"))
        self._draft = source.draft()
        for one in ast.walk(node):
            if isinstance(one, ast.Name | ast.Attribute) and (name := self._built_in(one)):
                self._swap(one, name)
        text = self._draft.edited_text(*source.lines_of(node)).replace(f"def {node.name}", f"def {copy}", 1)
        names = {"launcher": self.launcher, "kernel": node.name, "copy": copy, "exchanged": exchange}
        self.texts = [text, _LAUNCHER.format(most=MOST_ROWS_OF_BLOCKS, **names)]

    @cached_property
    def loaded(self) -> Any:
        """The launcher. Its copy is not cached, since it lies in no file."""
        scope = self._function.scope | {self._exchange: exchanged}
        exec("\n".join(self.texts).replace("cache=True", "cache=False"), scope)
        return scope[self.launcher]

    def _built_in(self, node: ast.expr) -> str:
        value = self._function.value_of(node)
        is_numbas = str(getattr(value, "__module__", "")).startswith(("numba.cuda", "numba_cuda"))
        name = getattr(value, "__name__", "") if is_numbas else ""
        return name if name in (*BUILT_INS, *_WHOLE_GRID) else ""

    def _swap(self, node: ast.expr, name: str) -> None:
        source = self._function.source
        match outer := source.parents[node], source.parents.get(outer):
            case ast.Attribute(attr="x" | "y" | "z" as axis), _ if name in BUILT_INS:
                self._draft.replace(outer, f"{source.text_of(node)}.{_OTHER_AXIS[axis]}")
            case ast.Call(), ast.Assign([ast.Tuple([ast.Name() as x, ast.Name() as y, *_])]) if x.id != y.id:
                self._draft.replace(x, y.id)
                self._draft.replace(y, x.id)
            case _:
                raise self._function.obstacle(node, f"`{ast.unparse(outer)}` does not name both x and y")
