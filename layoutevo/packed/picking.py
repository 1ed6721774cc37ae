"""Faster ways for a key such as that of `A[rows]` than finding the place of each element."""

import math
from typing import Any

import numpy as np

from layoutevo.packed.copies.pieces import Picked, copy_pieces
from layoutevo.packed.copies.terms import element_terms_of
from layoutevo.packed.indexing import assignable_values, picked_view
from layoutevo.packed.ndarray_interface import Indirect
from layoutevo.packed.stand_ins import is_real_array
from layoutevo.packed.view import View

_FEWEST_TO_PICK = 4096
"""In a smaller array, NumPy finds the places for an index array in less time than a copy takes to plan."""
_SHARE_WORTH_UNPACKING = 8
"""Picking one element out of a cache line takes about this many times as long as unpacking it."""


class Picking(Indirect):
    """Each method here gives exactly what that of `GeometryArray` would."""

    window: View
    _pieces: Any

    def _picking(self, key: tuple[Any, ...]) -> tuple[View, Picked] | None:
        """How `copy_pieces` can serve a key such as that of `A[rows]`, where that is worth its while."""
        found = picked_view(self.window, key) if self.size >= _FEWEST_TO_PICK else None
        if found is None or self.geometry.scheme.twist:
            return None
        view, axis, indices = found
        along, start, step, shape = view.along[axis], [*view.start], [*view.step], [*view.shape]
        if not step[axis] or along >= len(start) - len(self.geometry.scheme.lane.inner):
            return None
        picked = Picked(along, start[along] + step[axis] * indices)
        start[along], step[axis], shape[axis] = 0, 1, len(indices)
        return View(tuple(start), view.along, tuple(step), tuple(shape)), picked

    def _copy_picked(self, view: View, picked: Picked, plain: np.ndarray, *, packing: bool) -> None:
        terms = element_terms_of(self.geometry)
        copy_pieces(self.storage, terms, view, self._pieces, plain, packing=packing, picked=picked)

    def _is_read_whole_by(self, key: tuple[Any, ...]) -> bool:
        """Whether an index array picks so many scattered rows that unpacking all of them is faster."""
        if self.ndim < 2 or self.size < _FEWEST_TO_PICK or (found := picked_view(self.window, key)) is None:
            return False
        view, axis, indices = found
        if math.prod(view.shape) // view.shape[axis] * len(indices) * _SHARE_WORTH_UNPACKING < self.size:
            return False
        return bool(self.geometry.scheme.twist) or view.along[axis] == self._fastest_axis

    @property
    def _fastest_axis(self) -> int:
        scheme = self.geometry.scheme
        return scheme.tile[0] if scheme.tile else scheme.order[-1]

    def _gather(self, key: tuple[Any, ...]) -> Any:
        if self._is_read_whole_by(key):
            return self._twin()[key]
        if (picking := self._picking(key)) is None:
            return super()._gather(key)  # type: ignore[misc]
        self._copy_picked(*picking, plain := self._blank(picking[0].shape), packing=False)
        return plain

    def _scatter(self, key: tuple[Any, ...], values: Any) -> None:
        if (picking := self._picking(key)) is None or (
            is_real_array(values) and np.may_share_memory(values, self.storage)
        ):
            return super()._scatter(key, values)  # type: ignore[misc]
        self._copy_picked(*picking, assignable_values(values, picking[0].shape, self.dtype), packing=True)
