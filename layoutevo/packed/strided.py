"""An array in a layout without tiles, whose padded or permuted storage NumPy can view as it is."""

from functools import cached_property
from typing import Any

import numpy as np

from layoutevo.layout.scheme import Scheme
from layoutevo.layout.strides import Ints, compact_strides, fastest_first
from layoutevo.packed.argument import StridedLookalike
from layoutevo.packed.ndarray_interface import ArrayFlags
from layoutevo.packed.stand_ins import check_unpack_target
from layoutevo.packed.tiled import Packed

_LARGEST_CACHED_BYTES = 1 << 18
"""Up to this size, NumPy's own copy is as fast as ours even where it transposes."""


class Strided(Packed):
    """An array in a layout without tiles. It gives the answers of the plain array that was packed, or raises.

    `np.asarray` gives a writable view of the storage. That view, `strides`, `flags` and `ctypes` show how
    the elements really lie.
    """

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """So it passes for an `ndarray` in Python. A real one could not have a numba type of its own."""
        return StridedLookalike

    @cached_property
    def _in_place(self) -> np.ndarray:
        view, size = self.window, self.itemsize
        strides = [self.geometry.term(along, step) * size for along, step in zip(view.along, view.step)]
        first = self._terms.place(view.start) * size if self.size else 0
        return np.ndarray(view.shape, self.dtype, self.storage, first, strides)

    @property
    def strides(self) -> Ints:
        return self._in_place.strides

    @property
    def flags(self) -> ArrayFlags:
        flags = self._in_place.flags
        return ArrayFlags(flags.writeable, flags.c_contiguous, flags.f_contiguous)

    @property
    def base(self) -> Any:
        return self._in_place.base

    @property
    def ctypes(self) -> Any:
        return self._in_place.ctypes

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        """With an `__array_interface__`, NumPy would not ask, and would copy in the order of the storage."""
        if copy or (copy is None and dtype is not None and dtype != self.dtype):
            return super().__array__(dtype, copy)
        return np.array(self._in_place.view(), dtype, copy=copy)

    def _as_is(self) -> np.ndarray | None:
        ours = compact_strides(self.shape, self.strides, self.itemsize)
        return self._in_place.view() if ours == self._twin_strides() and not self._misalignment() else None

    def _suits_numpy(self, plain: np.ndarray) -> bool:
        """Whether NumPy copies fast between the two, which it does not where it has to transpose."""
        if plain.nbytes <= _LARGEST_CACHED_BYTES:
            return True
        return fastest_first(plain.shape, plain.strides)[:1] in (
            [],
            fastest_first(self.shape, self.strides)[:1],
        )

    def unpack_into(self, plain: np.ndarray) -> None:
        check_unpack_target(self, plain)
        if (
            type(plain) is np.ndarray
            and self._suits_numpy(plain)
            and not np.may_share_memory(plain, self.storage)
        ):
            plain[...] = self._in_place
        else:
            super().unpack_into(plain)

    def _store(self, plain: np.ndarray) -> None:
        if self._suits_numpy(plain):
            self._in_place[...] = plain
        else:
            super()._store(plain)

    def _picks_across(self, key: tuple[Any, ...]) -> bool:
        """Whether an index array picks from the fastest axis, where NumPy reads a line for an element."""
        picking = self._picking(key) if self.ndim > 1 and self.nbytes > _LARGEST_CACHED_BYTES else None
        return bool(picking and picking[1].axis == self._fastest_axis)

    def _gather(self, key: tuple[Any, ...]) -> Any:
        return super()._gather(key) if self._picks_across(key) else self._in_place[key]

    def _scatter(self, key: tuple[Any, ...], values: Any) -> None:
        if self._picks_across(key):
            super()._scatter(key, values)
        else:
            self._in_place[key] = values


def class_for(scheme: Scheme) -> type[Packed]:
    """That of an array of scalars."""
    return Strided if scheme.is_strided else Packed
