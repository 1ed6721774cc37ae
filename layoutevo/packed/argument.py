"""What lets a packed array be an argument of a numba kernel, and come back out of one."""

import struct
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
from numba import from_dtype, types
from numba.core import cgutils
from numba.extending import NativeValue, box, unbox

from layoutevo.layout.expression import EXTENT, evaluate
from layoutevo.layout.groups import fields_of, group_starts, seats_of
from layoutevo.layout.scheme import Geometry, Scheme
from layoutevo.layout.twists import Skew
from layoutevo.packed.jit.fields import InGroups
from layoutevo.packed.jit.machine_code import I64, deposit_is_fast
from layoutevo.packed.jit.packed_type import Addressing, Known, PackedType, run_time_fields
from layoutevo.packed.jit.packed_value import ZERO, PackedValue
from layoutevo.packed.jit.rewriting import hook_into_numba
from layoutevo.packed.view import View

hook_into_numba()
_WORD_LISTS = ("numbers", "start", "along", "step", "shape")
"""A kernel reads an argument from one string of words: the address of the storage, and then these."""


@lru_cache(maxsize=256)
def addressing_of(scheme: Scheme, dtype: np.dtype | None = None) -> Addressing:
    """`dtype` matters only for records."""
    offset, numbers, _ = scheme.formula(deposit_is_fast())
    skewed = scheme.twist.axis if isinstance(scheme.twist, Skew) else None
    if dtype is None or dtype.names is None:
        return Addressing(offset, scheme.rank, len(numbers), skewed)
    seats = tuple(seats_of(scheme.groups, fields_of(dtype)).values())
    groups = 1 + max(seat.group for seat in seats)
    return InGroups(offset, scheme.rank, len(numbers) + groups, skewed, seats, groups)


@lru_cache(maxsize=256)
def _numbers_of(scheme: Scheme, geometry: Geometry, dtype: np.dtype) -> list[int]:
    numbers = evaluate(scheme.formula(deposit_is_fast()).numbers, {EXTENT: geometry.shape})
    addressing = addressing_of(scheme, dtype)
    return numbers + (
        group_starts(addressing.seats, geometry.count)[:-1] if isinstance(addressing, InGroups) else []
    )


@lru_cache(maxsize=1024)
def _type_of(addressing: Addressing, dtype: np.dtype, order: str, writable: bool, *view: Any) -> PackedType:
    plain = types.Array(from_dtype(dtype), len(view[0]), order, readonly=not writable)
    return PackedType(Known(addressing, plain, *view))


def kernel_words(address: int, numbers: Any, view: View) -> bytes:
    words = (address, *numbers, *view.start, *view.along, *view.step, *view.shape)
    return struct.pack(f"{len(words)}q", *words)


class KernelArgument:
    """The part of `Packed` that numba uses. What it asks for in each call is worked out once.

    A packed array is no real `ndarray`, since numba caches the type of those by rank, flags and dtype alone.
    """

    _shares_code = False

    @property
    def _compiled_scheme(self: Any) -> Scheme:
        geometry = self._addressed()[0].geometry
        return geometry.scheme if self._shares_code else geometry.narrowest_scheme

    def _share_code(self: Any) -> None:
        """Take the type that its scheme has at all extents, as the items of a list must."""
        for name in ("_numba_type_", "_kernel_words"):
            vars(self).pop(name, None)
        self._shares_code = True

    @cached_property
    def _numba_type_(self: Any) -> PackedType:
        (geometry, _, dtype, _), view = self._addressed()
        known = view.along, tuple(step == 1 for step in view.step), view != View.whole(geometry.shape)
        addressing = addressing_of(self._compiled_scheme, dtype)
        return _type_of(addressing, dtype, self.plain_order, self._is_writable(), *known)

    @cached_property
    def _kernel_words(self: Any) -> bytes:
        (geometry, storage, dtype, _), view = self._addressed()
        return kernel_words(storage.ctypes.data, _numbers_of(self._compiled_scheme, geometry, dtype), view)

    def _from_kernel(self: Any, memory: Any, address: int, *fields: tuple[int, ...]) -> Any:
        """A view that a kernel returns. One of numbers has the `address` of its storage, and others have 0.

        Its `_kernel_source` is this array, its `View`, and the field that it is of, if any.
        """
        view, addressables = View(*fields), self._part.store.addressables if self.dtype.names else {}
        name = next((n for n, one in addressables.items() if n and one.storage.ctypes.data == address), None)
        if view == self._addressed()[1] and not name:
            return self
        returned = self._viewed(view, name)
        returned._kernel_source = self, view, name
        return returned


@unbox(PackedType)
def _unbox_packed(kind: PackedType, owner: Any, c: Any) -> Any:
    builder, array = c.builder, PackedValue(c.context, c.builder, kind)
    result = cgutils.alloca_once_value(builder, array.value())
    text = c.pyapi.object_getattr_string(owner, "_kernel_words")
    with cgutils.if_likely(builder, cgutils.is_not_null(builder, text)):
        words, position = builder.bitcast(c.pyapi.bytes_as_string(text), I64.as_pointer()), 1
        array.data, array.parent = builder.inttoptr(builder.load(words), array.data.type), owner
        for name in _WORD_LISTS:
            values = getattr(array, name)
            for n in run_time_fields(kind)[name]:
                values[n] = builder.load(builder.gep(words, [I64(position + n)]))
            position += len(values)
        c.pyapi.decref(text)
        array.meminfo = c.pyapi.nrt_meminfo_new_from_pyobject(
            builder.bitcast(array.data, cgutils.voidptr_t), owner
        )
        builder.store(array.value(), result)
    return NativeValue(builder.load(result), is_error=cgutils.is_null(builder, text))


@box(PackedType)
def _box_packed(kind: PackedType, value: Any, c: Any) -> Any:
    builder, array = c.builder, PackedValue(c.context, c.builder, kind, value)
    result = cgutils.alloca_once(builder, c.pyapi.pyobj)
    with builder.if_else(builder.icmp_signed("==", array.is_plain[0], ZERO)) as (packed, plain):
        with plain:
            held = array.plain_array(kind.plain, array.data, array.strides, array.parent)
            builder.store(c.box(kind.plain, held), result)
        with packed:
            # The Python object takes over our reference to the memory.
            address = ZERO if isinstance(kind.dtype, types.Record) else builder.ptrtoint(array.data, I64)
            fields = [c.pyapi.nrt_meminfo_as_pyobject(array.meminfo), c.box(types.intp, address)]
            for name in View._fields:
                numbers = getattr(array, name)
                fields.append(
                    c.box(types.UniTuple(types.intp, len(numbers)), cgutils.pack_array(builder, numbers))
                )
            builder.store(c.pyapi.call_method(array.parent, "_from_kernel", fields), result)
            for field in fields:
                c.pyapi.decref(field)
    return builder.load(result)
