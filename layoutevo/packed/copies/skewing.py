"""Copying to and from a skewed array at nearly the speed of one that is not.

A narrow band across the skew passes through a buffer. With one set of strides the buffer shows the band as
the plain array has it, and with another as the layout without its skew has it.
"""

import itertools
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from layoutevo.layout.scheme import Geometry
from layoutevo.layout.twists import Skew
from layoutevo.packed.copies.boxes import LINE_BYTES
from layoutevo.packed.copies.copying import copy_elements
from layoutevo.packed.copies.slabs import is_large, plain_axes, slab_keys
from layoutevo.packed.copies.terms import terms_of
from layoutevo.packed.view import View

_BAND_BYTES = 4 * LINE_BYTES
"""The width of a band. Its diagonals then stay in the first cache."""
_SMALLEST_SHARE = 8
"""Less than this part of a slab is not worth the Python code for each band."""


def copy_skewed(storage: np.ndarray, geometry: Geometry, view: View, plain: Any, *, packing: bool) -> bool:
    """Like `copy_elements`. False, with nothing done, for a layout or a view that this does not suit."""
    skew = geometry.scheme.twist
    if not isinstance(skew, Skew) or geometry.scheme.lane.block or not is_large(plain, share=_SMALLEST_SHARE):
        return False
    forward = {along: axis for axis, (along, step) in enumerate(zip(view.along, view.step)) if step == 1}
    if skew.axis not in forward or skew.by not in forward:
        return False
    own, other, wrap = forward[skew.axis], forward[skew.by], geometry.shape[skew.axis]
    length, width = view.shape[own], min(_BAND_BYTES // plain.itemsize, view.shape[other])
    if min(length, view.shape[other]) * plain.itemsize < _BAND_BYTES or (packing and length < wrap):
        return False
    terms, axes = terms_of(replace(geometry.scheme, twist=None).bind(geometry.shape)), plain_axes(plain)
    rest = [axis for axis in range(plain.ndim) if axis not in (own, other)]
    rest_shape, rest_axes = [view.shape[axis] for axis in rest], [rest.index(n) for n in axes if n in rest]
    rest_keys = slab_keys(tuple(rest_shape), rest_axes, length * width * plain.itemsize)
    buffer = np.empty(0)
    for cuts, first in itertools.product(rest_keys, range(0, view.shape[other], width)):
        key = dict(zip(rest, cuts)) | {own: slice(0, length), other: slice(first, first + width)}
        band, start = plain[tuple(key[axis] for axis in range(plain.ndim))], list(view.start)
        for axis, cut in key.items():
            start[view.along[axis]] += cut.start * view.step[axis]
        spare = band.shape[other] - 1
        shape = [extent + 2 * spare * (axis == own) for axis, extent in enumerate(band.shape)]
        if list(buffer.shape) != shape:
            buffer = _uncrowded(shape, axes, plain.dtype)
        # `sheared` begins `spare` rows before the band, and in this row of the buffer.
        row, strides = spare * (skew.sign < 0), list(buffer.strides)
        strides[other] += skew.sign * strides[own]
        shape[own] = length + spare
        sheared = as_strided(_rows(buffer, own, row, None), shape, strides)
        # The row of the storage that goes with the buffer's row `spare`.
        lowest = skew.changed(start, geometry.shape) - row
        if packing:
            _copy_in_order(band, _rows(sheared, own, spare, None), axes)
            _rows(sheared, own, 0, spare)[...] = _rows(band, own, length - spare, None)
        done, count = 0, length if packing else length + spare
        while done < count:
            start[skew.axis] = (lowest + done) % wrap
            rows = min(count - done, wrap - start[skew.axis])
            part = _rows(buffer, own, spare + done, spare + done + rows)
            copy_elements(storage, terms, View(tuple(start), *view[1:3], part.shape), part, packing=packing)
            done += rows
        if not packing:
            _copy_in_order(_rows(sheared, own, spare, None), band, axes)
    return True


def _copy_in_order(source: np.ndarray, target: np.ndarray, axes: list[int]) -> None:
    """An assignment would go along the sheared array's shortest stride, and so across the plain rows."""
    if source.strides[axes[-1]] == target.strides[axes[-1]]:
        target[...] = source
    else:
        bits = source.dtype if source.dtype.kind == "c" else f"u{source.itemsize}"
        np.positive(source.view(bits).transpose(axes), out=target.view(bits).transpose(axes), order="C")


def _rows(array: np.ndarray, axis: int, first: int, end: int | None) -> np.ndarray:
    return array[(slice(None),) * axis + (slice(first, end),)]


def _uncrowded(shape: list[int], axes: list[int], dtype: np.dtype) -> np.ndarray:
    """A buffer whose long rows take an odd number of lines, so that they do not crowd into one cache set."""
    *slower, length = (shape[axis] for axis in axes)
    lines = -(-length * dtype.itemsize // LINE_BYTES)
    padded = (lines | 1) * LINE_BYTES // dtype.itemsize if lines > 1 else length
    return np.empty((*slower, padded), dtype)[..., :length].transpose(np.argsort(axes))
