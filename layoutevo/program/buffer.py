"""A buffer: the memory that gets one layout."""

import math
import statistics
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from layoutevo.errors import InputError, brief
from layoutevo.layout import Layout, Plan, Shape, parse_shape
from layoutevo.layout.groups import Member, fields_of

PAGE_BYTES = 4096
MALLOC_START = 16  # where in a page a large array from NumPy begins: after the allocator's header


@dataclass(frozen=True)
class Field:
    """A field of a record. `offset` is in bytes, and `shape` is that of a subarray."""

    name: str
    dtype: str
    offset: int
    shape: Shape = ()

    @property
    def member(self) -> Member:
        return Member(self.name, np.dtype(self.dtype), self.shape)


@dataclass(frozen=True)
class Buffer:
    """An array as it was given, or as a kernel allocates it.

    `order` lists its axes, slowest first, and `start` is its place in a page. `site` is the `file:line`
    that allocates it, and is empty for an argument. It stands for `count` like arrays of one list.
    A buffer of records has `fields`, and a `dtype` such as `void96` that gives only their size.
    One that is `shared` lies in a GPU's shared memory, and its `dtype` too gives only a size.
    A view that is not `dense` has `strides`, in bytes and without their signs, unless it was saved without.
    """

    shape: Shape
    dtype: str
    order: tuple[int, ...]
    dense: bool = True
    start: int = MALLOC_START
    site: str = ""
    count: int = 1
    fields: tuple[Field, ...] = ()
    shared: bool = False
    strides: tuple[int, ...] = field(default=(), compare=False)

    def __post_init__(self) -> None:
        Layout.ordered(parse_shape(self.shape), self.order)
        scalars = [one.dtype for one in self.fields] or [self.dtype]
        if unknown := [name for name in scalars if name not in np.sctypeDict]:
            raise InputError(f"{brief(unknown[0])} is not the name of a dtype")
        if self.fields and not self.dtype.removeprefix("void").isdecimal():
            raise InputError(f"{brief(self.dtype)} is not the size of a record, such as void96")
        if self.strides and (self.dense or len(self.strides) != len(self.shape) or min(self.strides) < 0):
            raise InputError(f"{brief(self.strides)} are not the strides of an array of shape {self.shape}")
        if self.count < 1:
            raise InputError(f"a buffer stands for at least one array, not for {self.count}")

    @classmethod
    def of(cls, array: Any, address: int = 0) -> "Buffer":
        """Describe a NumPy or CuPy array whose first element is at `address`."""
        order = tuple(range(array.ndim))
        if not array.flags.c_contiguous:
            order = tuple(sorted(order, key=lambda axis: -abs(array.strides[axis])))
        dense = bool(array.transpose(order).flags.c_contiguous)
        fields = tuple(
            Field(name, scalar.name, array.dtype.fields[name][1], shape)
            for name, scalar, shape in fields_of(array.dtype)
        )
        dtype = f"void{8 * array.dtype.itemsize}" if fields else array.dtype.name
        strides = () if dense else tuple(map(abs, array.strides))
        return cls(array.shape, dtype, order, dense, address % PAGE_BYTES, fields=fields, strides=strides)

    @property
    def itemsize(self) -> int:
        return int(self.dtype.removeprefix("void")) // 8 if self.fields else np.dtype(self.dtype).itemsize

    @property
    def is_typed_contiguous(self) -> bool:
        """numba knows a plain array's unit stride only in C or F order. A packed array's is in its type."""
        axes = tuple(range(len(self.shape)))
        return self.dense and self.order in (axes, axes[::-1])

    @property
    def access_bytes(self) -> int:
        """What an access typically reads: an element, or one field of a record."""
        return statistics.median_low([one.member.nbytes for one in self.fields] or [self.itemsize])

    @property
    def nbytes(self) -> int:
        """Of all the arrays that it stands for."""
        return self.count * math.prod(self.shape) * self.itemsize

    @property
    def spacing(self) -> int:
        """The bytes from an element to its nearest neighbour."""
        steps = [stride for stride, extent in zip(self.strides, self.shape) if stride and extent > 1]
        return max(min(steps, default=0), self.itemsize)

    @cached_property
    def layout(self) -> Layout:
        """Its layout; for a view with gaps, the dense one with the same axis order."""
        return Layout.ordered(self.shape, self.order)

    def differs_only_in_size(self, other: "Buffer") -> bool:
        """Whether one scheme can serve both, and leave both as they are."""
        ours, theirs = ((b.dtype, b.fields, b.order, b.dense, b.site) for b in (self, other))
        return ours == theirs


def members_of(name: str, layout: Layout, buffers: Mapping[str, Buffer]) -> list[Member]:
    """What lies in a buffer's storage: its fields, or itself and the buffers that it is merged with."""
    if fields := buffers[name].fields:
        return [one.member for one in fields]
    merged = {name}.union(*(group.names for group in layout.groups))
    return [Member(other, np.dtype(buffer.dtype)) for other, buffer in buffers.items() if other in merged]


def parse_plan(texts: Mapping[str, str], buffers: Mapping[str, Buffer]) -> Plan:
    return {name: Layout.parse(text, buffers[name].shape) for name, text in texts.items()}
