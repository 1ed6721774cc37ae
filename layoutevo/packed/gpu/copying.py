"""Copying between packed storage and a plain CuPy array. No kernel here depends on the extents."""

from collections.abc import Sequence
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from layoutevo.cuda.library import compile_module, cupy
from layoutevo.layout.scheme import Geometry
from layoutevo.packed.gpu.boxes import plan_boxes, weights_of

ITEMS = {1: "char", 2: "short", 4: "int", 8: "int2", 16: "double2"}
"""A type for each size of element."""
_THREADS = 256
_BOX_BITS = 11  # a box of 16-byte elements then fits the 48 KiB of shared memory that every block may have
_MOST_BLOCKS = 4096  # enough to fill a device; with fewer, each block reads the tables for more boxes
_TWISTED_PLACE = """
long long twisted = flips ? own ^ move : own + move - (own + move >= span) * span;
long long element = terms[twisted] + {shares};
long long place = (element >> block) * between + (element & (1 << block) - 1) * within + inner;
"""


class Twisted(NamedTuple):
    """What leads to an element's place in a layout with a twist or with blocks.

    `own` is its index on the twisted axis, and `move` what the twist adds to that, or `flips` in it.
    `terms` has that axis's share of the element's number, for each index below `span`. The rest are
    distances: `between` blocks of 2**`block` elements, `within` a block, and in an `inner` subarray.
    """

    own: Any
    move: Any
    inner: Any
    terms: Any
    flips: int
    span: int
    block: int
    between: int
    within: int


def copy_whole(geometry: Geometry, storage: Any, plain: Any, *, packing: bool) -> None:
    """From `plain` into `storage` if `packing`, or else the other way. They must not overlap."""
    function, blocks, rest = _launcher(geometry, plain.strides, plain.itemsize, packing, plain.device.id)
    function((blocks,), (_THREADS,), (*((plain, storage) if packing else (storage, plain)), *rest))


def copy_at(
    shares: Sequence[Any], storage: Any, plain: Any, *, packing: bool, twisted: Twisted | None = None
) -> None:
    """The same for the elements whose places are the sum of some arrays, which have the shape of `plain`.

    With `twisted`, that sum is what the other axes add to an element's number.
    """
    arrays = (plain, storage) if packing else (storage, plain)
    _elementwise(len(shares), packing, bool(twisted))(*shares, *(twisted or ()), *arrays)


def copy_source(itemsize: int, rank: int, wide: bool) -> str:
    macros = {
        "ITEM": ITEMS[itemsize],
        "INDEX": "long long" if wide else "int",
        "RANK": rank,
        "EACH": (1 << _BOX_BITS) // _THREADS,
    }
    definitions = "".join(f"#define {name} {value}\n" for name, value in macros.items())
    return definitions + Path(__file__).with_name("copy_boxes.cu").read_text()


@lru_cache(maxsize=64)
def _launcher(geometry: Geometry, strides: tuple[int, ...], itemsize: int, packing: bool, device: int) -> Any:
    shape = geometry.shape
    sides = weights_of(shape, lambda axis, i: strides[axis] // itemsize * i), weights_of(shape, geometry.term)
    boxes = plan_boxes(shape, sides[not packing], sides[packing], _BOX_BITS)
    source = copy_source(itemsize, len(shape), bool(abs(boxes.offsets).max() >> 31))
    count = int(boxes.counts.prod())
    tables = [cupy().asarray(table, np.int64, blocking=True) for table in boxes[:-1]]
    sizes = np.int32(boxes.guard), np.int32(len(boxes.slots)), np.int64(len(boxes.limits)), np.uint32(count)
    return (
        compile_module(source, ("copy_boxes",)).get_function("copy_boxes"),
        min(count, _MOST_BLOCKS),
        (*tables, *sizes),
    )


@cache
def _elementwise(count: int, packing: bool, is_twisted: bool) -> Any:
    names = [f"share{n}" for n in range(count)]
    others = [f"{'raw ' * (name == 'terms')}int64 {name}" for name in Twisted._fields] * is_twisted
    inputs = ", ".join([*(f"int64 {name}" for name in names), *others])
    code = (_TWISTED_PLACE if is_twisted else "long long place = {shares};").format(shares=" + ".join(names))
    kernel = cupy().ElementwiseKernel
    if packing:
        return kernel(f"{inputs}, T plain", "raw T storage", f"{code} storage[place] = plain", "le_store")
    return kernel(f"{inputs}, raw T storage", "T plain", f"{code} plain = storage[place]", "le_load")
