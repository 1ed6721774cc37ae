"""Which elements of a packed array a slice or a transpose stands for."""

from typing import NamedTuple


class View(NamedTuple):
    """Element 0 of the view is the array's element `start`.

    Axis `n` of the view has `shape[n]` elements, which lie `step[n]` apart on the array's axis `along[n]`.
    A new axis has step 0.
    """

    start: tuple[int, ...]
    along: tuple[int, ...]
    step: tuple[int, ...]
    shape: tuple[int, ...]

    @classmethod
    def whole(cls, shape: tuple[int, ...]) -> "View":
        return cls((0,) * len(shape), tuple(range(len(shape))), (1,) * len(shape), tuple(shape))
