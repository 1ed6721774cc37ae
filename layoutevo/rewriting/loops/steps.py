"""What it costs to step through an array, beyond stepping from one neighbour in memory to the next."""

from functools import lru_cache

from layoutevo.layout import Layout

# In cycles of a recent core.
STRIDED = 0.3  # an element that is loaded by itself
_NEW_LINE = 1  # that lies in another cache line too, if the array is larger than L2
_TILE_OFFSET = 0.5  # the shifts and masks of a layout that has no strides
_CROWDED = 4  # what new lines cost if they share few cache sets, as a factor
_NEAR_ELEMENTS = 1 << 15
_LINE_BYTES, _SETS = 64, 64
_STEPS = 32  # enough to leave a small tile, and to overfill a cache set
_WAYS = 8


@lru_cache(maxsize=4096)
def step_cycles(layout: Layout, axes: tuple[int, ...], itemsize: int) -> float:
    """For one step of an index that stands on all these axes."""
    if not axes:
        return 0
    members = max((len(group.names) for group in layout.groups if not group.block), default=1)
    steps = range(min(_STEPS, *(layout.shape[axis] for axis in axes)))
    offsets = [layout.offset(*(n * (axis in axes) for axis in range(len(layout.shape)))) for n in steps]
    has_strides = bool(layout.strides) and not any(group.block for group in layout.groups)
    if has_strides and members == 1 and offsets == [*steps]:
        return 0
    lines = {offset * members * itemsize // _LINE_BYTES for offset in offsets}
    is_crowded = len(lines) > _WAYS * len({line % _SETS for line in lines})
    misses = len(lines) / len(steps) * (_CROWDED if is_crowded else layout.size > _NEAR_ELEMENTS)
    return STRIDED + _NEW_LINE * misses + _TILE_OFFSET * (not has_strides)
