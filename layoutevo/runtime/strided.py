"""An array in a layout without tiles, which is a real `ndarray` over padded or permuted storage."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from layoutevo.runtime.copying import Terms, copy_elements
from layoutevo.runtime.indexing import in_plain_order
from layoutevo.runtime.methods import ArrayMethods
from layoutevo.runtime.scattered import scattered_view
from layoutevo.runtime.scheme import Geometry
from layoutevo.runtime.standin import check_unpack_target
from layoutevo.runtime.strides import Frame, Ints, address_of, compact_strides, fastest_first
from layoutevo.runtime.view import View

_LARGEST_CACHED_BYTES = 1 << 18
"""Up to this size, NumPy's own copy is as fast as ours even where it transposes."""


class _WholeArray(NamedTuple):
    """What the views of a packed array know of it."""

    storage: np.ndarray
    frame: Frame
    plain_strides: Ints


class Strided(ArrayMethods, np.ndarray):  # type: ignore[misc]
    """An array that gives the answers of the plain array that was packed, or raises.

    Only `strides`, `flags` and the buffer tell how it really lies. A view has no `geometry`.
    """

    geometry: Geometry | None = None
    _whole: _WholeArray | None = None

    @classmethod
    def whole(cls, geometry: Geometry, storage: np.ndarray, plain_strides: Ints) -> "Strided":
        strides = [geometry.term(axis, 1) * storage.itemsize for axis in range(len(geometry.shape))]
        array = np.ndarray.__new__(cls, geometry.shape, storage.dtype, storage, 0, strides)
        array.geometry, array._whole = geometry, _WholeArray(storage, Frame.of(array), plain_strides)
        return array

    def __array_finalize__(self, source: Any) -> None:
        self.__dict__["_whole"] = getattr(source, "_whole", None)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("shape", "strides", "dtype") and self._whole_array() is not None:
            raise AttributeError(f"The {name} of a packed array cannot be set. Use reshape() or view().")
        super().__setattr__(name, value)

    def _plain(self) -> np.ndarray:
        return np.ndarray.view(self, np.ndarray)

    def _whole_array(self) -> _WholeArray | None:
        """None for a copy that NumPy made with this type, which is plain in all else."""
        whole = self._whole
        return whole if whole and np.may_share_memory(self._plain(), whole.storage) else None

    @property
    def storage(self) -> np.ndarray:  # type: ignore[override]
        return (
            whole.storage
            if (whole := self._whole_array() or (self._is_whole() and self._whole))
            else self._plain()
        )

    @property
    def plain_strides(self) -> Ints:  # type: ignore[override]
        if self._whole and self._is_whole():
            return self._whole.plain_strides
        if (strides := self.__dict__.get("_plain_strides")) is None:
            strides, whole = self.strides, self._whole_array()
            if whole and (found := whole.frame.locate(self)):
                strides = tuple(sum(n * s for n, s in zip(move, whole.plain_strides)) for move in found[1])
            self.__dict__["_plain_strides"] = strides
        return strides

    def viewed(self, view: View) -> "Strided":
        """A view whose indices refer to this array's."""
        moves = [
            tuple(step * (axis == along) for axis in range(self.ndim))
            for along, step in zip(view.along, view.step)
        ]
        return self._stepping(view.start, moves, view.shape, self.dtype, writable=True)

    def _stepping(
        self, first: Ints, moves: list[Ints], shape: Ints, dtype: Any, *, writable: bool
    ) -> "Strided":
        skipped, *strides = (sum(n * s for n, s in zip(move, self.strides)) for move in (first, *moves))
        storage = self.storage
        offset = address_of(self) + skipped - address_of(storage) if 0 not in shape else 0
        view = np.ndarray.__new__(Strided, shape, dtype, storage, offset, strides)
        view._whole = self._whole
        view.flags.writeable = writable and self.flags.writeable
        return view

    def _live_view(self, twin: np.ndarray, view: np.ndarray) -> Any:
        found = Frame.of(twin).locate(view) if view.itemsize == twin.itemsize else None
        if found is None:
            return scattered_view(self, twin, view)
        return self._stepping(*found, view.shape, view.dtype, writable=view.flags.writeable)

    def _is_writable(self) -> bool:
        return self.flags.writeable

    def _is_whole(self) -> bool:
        return self.geometry is not None

    def _around(self, storage: np.ndarray, plain_strides: Ints) -> "Strided":
        assert self.geometry is not None
        return Strided.whole(self.geometry, storage, plain_strides)

    def _as_is(self) -> np.ndarray | None:
        alike = not self.size or self._twin_strides() == compact_strides(
            self.shape, self.strides, self.itemsize
        )
        return self._plain() if alike else None

    def _footprint(self) -> tuple[Hashable, Sequence[Any]]:
        return address_of(self), list(zip(self.strides, self.shape))

    def _places(self) -> tuple[np.ndarray, np.ndarray]:
        memory = self.storage.view(self.dtype)
        memory.flags.writeable = memory.flags.writeable and self.flags.writeable
        first = (address_of(self) - address_of(memory)) // self.itemsize
        indices = np.indices(self.shape, sparse=True)
        return memory, sum((i * (s // self.itemsize) for i, s in zip(indices, self.strides)), np.array(first))

    def unpack_into(self, plain: np.ndarray) -> None:
        check_unpack_target(self, plain)
        self._copy_with(plain, packing=False)

    def _store(self, plain: np.ndarray) -> None:
        self._copy_with(plain, packing=True)

    def _copy_with(self, plain: np.ndarray, *, packing: bool) -> None:
        ours = self._plain()
        if (
            self.nbytes > _LARGEST_CACHED_BYTES
            and type(plain) is np.ndarray
            and plain.dtype == self.dtype
            and fastest_first(self.shape, self.strides)[:1] != fastest_first(plain.shape, plain.strides)[:1]
            and not np.may_share_memory(plain, ours)
        ):
            terms = Terms(self.shape, lambda axis, i: i * (self.strides[axis] // self.itemsize))
            copy_elements(ours, terms, View.whole(self.shape), plain, packing=packing)
        elif packing:
            ours[...] = plain
        else:
            plain[...] = ours

    def __getitem__(self, key: Any) -> Any:
        result = np.ndarray.__getitem__(self, key)
        if type(result) is not Strided or result._whole_array() or not result.size:
            return result
        return (
            in_plain_order(result._plain(), self.shape, self.plain_strides, key)
            if self._whole_array()
            else result
        )
