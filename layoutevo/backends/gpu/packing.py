"""Packing the arguments of a launch."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from layoutevo.backends.gpu.accessors import as_dense
from layoutevo.backends.gpu.flat import shapes_for
from layoutevo.backends.interface import Layouts
from layoutevo.backends.wrapping import Packer
from layoutevo.errors import InputError
from layoutevo.layout.scheme import Scheme
from layoutevo.layout.strides import address_of, reach_of
from layoutevo.packed.containers import leaves_of
from layoutevo.packed.gpu.methods import OnDevice
from layoutevo.packed.gpu.packed import DeviceFlat, DevicePacked
from layoutevo.packed.gpu.packing import is_on_device, merged_on_device, packed_on_device
from layoutevo.packed.gpu.plain import as_cupy, copy_alike, is_whole_allocation, marked_as_packed
from layoutevo.packed.packing import packed_copy, packed_together
from layoutevo.program import Buffer, Place
from layoutevo.program.axes import Axes
from layoutevo.program.spans import Span

T = TypeVar("T")


def by_memory(by_place: Mapping[str, T]) -> tuple[dict[str, T], dict[str, T]]:
    """The entries of the arguments, and those of the arrays in shared memory."""
    shared = {place: one for place, one in by_place.items() if Place.of(place).is_site}
    return {place: one for place, one in by_place.items() if place not in shared}, shared


def came_from_packing(value: Any) -> bool:
    return hasattr(value, "storage") and hasattr(value, "layout") and hasattr(value, "unpack")


def views_with_axes(axes: Axes, values: Mapping[str, Any], places: Collection[str]) -> dict[str, Any]:
    """Of the plain, flat and contiguous arrays at these places."""
    plain = {at: values[at] for at in places if PACKER.is_plain(values.get(at))}
    arrays = {at: one if isinstance(one, np.ndarray) else as_cupy(one) for at, one in plain.items()}
    shapes = shapes_for(axes, {**values} | arrays)
    return {
        at: one.reshape(shapes[at]) for at, one in arrays.items() if at in shapes and one.flags.c_contiguous
    }


class GpuPacker(Packer):
    """Unless it `uploads`, it packs a NumPy array on the host, which needs no GPU."""

    def __init__(self, uploads: bool) -> None:
        self._uploads = uploads

    def is_plain(self, value: Any) -> bool:
        return (isinstance(value, np.ndarray) or is_on_device(value)) and not came_from_packing(value)

    def is_writable(self, array: Any) -> bool:
        return not isinstance(array, np.ndarray) or array.flags.writeable

    def spans(self, value: Any) -> Sequence[Span]:
        array = value.storage if isinstance(value, OnDevice) else value
        if not (isinstance(array, np.ndarray) or is_on_device(array)) or not array.size:
            return []
        first = address_of(array) if isinstance(array, np.ndarray) else as_cupy(array).data.ptr
        before, after = reach_of(array.shape, array.strides)
        return [Span(first - before, first + after + array.dtype.itemsize)]

    def needs_packing(self, array: Any, scheme: Scheme) -> bool:
        """A kernel may reach past a view, as for ghost cells, where a copy of it would have nothing."""
        array = as_cupy(array)
        return array.ndim == scheme.rank and not lies_so(array, scheme) and is_whole_allocation(array)

    def packed(self, scheme: Scheme | None, array: Any) -> Any:
        if not array.size:
            return array
        if self._stays_on_host(array):
            return packed_copy(scheme or Buffer.of(array).layout.scheme, array)
        array = as_cupy(array)
        if scheme is None and as_dense(array):
            return marked_as_packed(copy_alike(array))
        return packed_on_device(scheme or Buffer.of(array).layout.scheme, array)

    def merged(self, scheme: Scheme, arrays: Sequence[Any]) -> Sequence[Any]:
        on_host = all(map(self._stays_on_host, arrays))
        return packed_together(scheme, arrays) if on_host else merged_on_device(scheme, arrays)

    def pack_in(
        self, layouts: Layouts, values: Mapping[str, Any], axes: Axes | None = None
    ) -> dict[str, Any]:
        """`pack`, with each copy told its layout. A flat buffer stays flat to its user."""
        if axes:
            views = views_with_axes(axes, values, [*filter(layouts.get, axes.extents)])
            unshaped = {at for at in axes.extents if at not in views and getattr(values[at], "ndim", 1) == 1}
            packed = self.pack_in(
                {at: None if at in unshaped else one for at, one in layouts.items()}, {**values} | views
            )
            return packed | {
                at: values[at] if packed[at] is views[at] else flattened(packed[at]) for at in views
            }
        layouts, given = by_memory(layouts)[0], dict(leaves_of(values))
        for place in layouts:
            if not (self.is_plain(given[place]) or came_from_packing(given[place])):
                raise InputError(f"The argument {place} is {type(given[place]).__name__}. Pass a CuPy array.")
        packed = self.pack({place: one.scheme if one else None for place, one in layouts.items()}, values)
        for place, copy in leaves_of(packed):
            if copy is not given[place] and came_from_packing(copy):
                plain = given[place] if isinstance(given[place], np.ndarray) else as_cupy(given[place])
                layout = layouts[place] or Buffer.of(plain).layout
                vars(copy)["layout"] = layout.carried(copy.shape)
        return packed

    def _stays_on_host(self, array: Any) -> bool:
        return isinstance(array, np.ndarray) and not self._uploads


PACKER = GpuPacker(uploads=True)


def flattened(array: Any) -> Any:
    return DeviceFlat(array) if isinstance(array, DevicePacked) else array.reshape(-1)


def lies_so(array: Any, scheme: Scheme) -> bool:
    if not scheme.is_strided or scheme.groups or array.ndim != scheme.rank:
        return False
    geometry = scheme.bind(array.shape)
    return array.strides == tuple(geometry.term(axis, 1) * array.itemsize for axis in range(array.ndim))
