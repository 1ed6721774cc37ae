"""How far each element of an output may lie from the original's. Works on NumPy and CuPy arrays.

An element passes by its own size or by its own spread between two runs of the original. Other elements
matter only to a sum that cancels to nearly zero, whose error is that of its terms and not of its result.
"""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

_CHUNK_BYTES = 1 << 20  # the temporaries of a chunk stay within a few tens of MiB
_ROUNDING_STEPS = 1000  # adding a million terms in another order moves a sum by about this many
_LOOSEST_ROUNDING = 0.01  # in half precision, 1000 steps would pass anything
_DEVICE_CHUNK_BYTES = 64 << 20  # each piece costs a wait for the GPU
_SPREADS = 4  # a third run may lie further from the first than the second did

_RARE = 0.01  # the share of an array that cancellation may be taken to explain
_TYPICAL_OCTAVES = 7  # of sums centred on zero, the typical one is about 2⁶ times the smallest hundredth
_LEAST_WITNESSES = 8  # so that a few outliers cannot set the scale
_LOWEST_EXPONENT, _EXPONENTS = -1074, 2100  # those of float64


def chunks(*arrays: Any) -> Iterator[tuple[Any, ...]]:
    """Matching flat, contiguous pieces of arrays of one shape, in the first one's order in memory."""
    first = arrays[0]
    most = max(
        (_CHUNK_BYTES if isinstance(first, np.ndarray | np.generic) else _DEVICE_CHUNK_BYTES)
        // max(first.itemsize, 1),
        1,
    )
    if first.size <= most:
        yield tuple(array.ravel() for array in arrays)
        return
    axes = sorted(range(first.ndim), key=lambda axis: -abs(first.strides[axis]))
    views = [array.transpose(axes) for array in arrays]
    shape = views[0].shape
    cut = next(axis for axis in range(len(shape)) if math.prod(shape[axis + 1 :]) <= most)
    step = most // math.prod(shape[cut + 1 :])
    for outer in np.ndindex(shape[:cut]):
        for start in range(0, shape[cut], step):
            yield tuple(view[(*outer, slice(start, start + step))].ravel() for view in views)


def relative_rounding(dtype: np.dtype) -> float:
    return min(_ROUNDING_STEPS * float(np.finfo(dtype).eps), _LOOSEST_ROUNDING)


@np.errstate(all="ignore")
def shows_rounding(first: Any, second: Any) -> bool:
    """Whether some element differs by rounding alone, as after atomic additions in another order."""
    return first.dtype.kind in "fc" and any(bool(_rounded(a, b).any()) for a, b in chunks(first, second))


@np.errstate(all="ignore")
def agrees(expected: Any, found: Any, second: Any, *, rounding: bool) -> bool:
    """Whether each element is equal, within its spread to a `second` run, or differs by `rounding`."""
    kind = expected.dtype.kind
    if kind not in "biufc":
        return False
    rounding = rounding and kind in "fc"
    scales = None
    for a, b, *again in chunks(expected, found, *([] if second is None else [second])):
        passes = _equal(a, b)
        if again:
            passes |= _within_spread(a, b, again[0])
        if rounding:
            passes |= _rounded(a, b)
        if bool(passes.all()):
            continue
        if not rounding:
            return False
        scales = scales or _cancellation_scales(expected, found)
        error, relative = abs(a - b), relative_rounding(a.dtype)
        passes |= (a != 0) & (error < relative * scales[0]) | (error < relative * scales[1])
        if not bool(passes.all()):
            return False
    return True


def _equal(a: Any, b: Any) -> Any:
    if a.dtype.kind == "c":
        return _equal(a.real, b.real) & _equal(a.imag, b.imag)
    return (a == b) | (a != a) & (b != b)


def _rounded(a: Any, b: Any) -> Any:
    """Where `b` differs from `a`, but only by rounding relative to that element."""
    error = abs(a - b)
    # Below the smallest normal number, precision is lost, or values are flushed to zero.
    allowed = relative_rounding(a.dtype) * abs(a) + float(np.finfo(a.dtype).tiny)
    return (error > 0) & (error <= allowed) & np.isfinite(error)


def _within_spread(a: Any, b: Any, again: Any) -> Any:
    if a.dtype.kind == "b":
        return b == again
    if a.dtype.kind in "iu":  # divided, since the product could overflow
        return (_gap(a, b) - 1) // _SPREADS < _gap(a, again)
    spread = abs(a - again)
    return _equal(again, b) | np.isfinite(spread) & (abs(a - b) / _SPREADS <= spread)


def _gap(a: Any, b: Any) -> Any:
    """The exact distance between integers, which floats lose beyond 2⁵³."""
    return (np.maximum(a, b) - np.minimum(a, b)).view(f"u{a.itemsize}")


def _cancellation_scales(expected: Any, found: Any) -> tuple[float, float]:
    """The size of the terms behind an element that is nearly zero, and behind one that is exactly zero.

    It is the median size of the witnesses: elements that did come out rounded differently. A fill value is
    kept out in three ways. If it is copied, it is no witness. If it is computed, it repeats, and values
    that repeat are left out. If it varies too, it lies far above the smallest hundredth of the array.
    """
    everything, unrepeated, witnesses = np.zeros((3, _EXPONENTS), np.int64)
    zeros = 0
    for a, b in chunks(expected, found):
        sizes, rounded = _on_host(abs(a)), _on_host(_rounded(a, b))
        zeros += int((sizes == 0).sum())
        everything += _count_exponents(sizes)
        values, first, counts = np.unique(sizes, return_index=True, return_counts=True)
        unrepeated += _count_exponents(values[counts == 1])
        witnesses += _count_exponents(values[(counts == 1) & rounded[first]])
    smallest = min(_quantile(everything, _RARE), _quantile(unrepeated, _RARE))
    witnesses[smallest + _TYPICAL_OCTAVES + 1 :] = 0
    if witnesses.sum() < _LEAST_WITNESSES:
        return 0.0, 0.0
    scale = math.ldexp(0.5, _quantile(witnesses, 0.5) + _LOWEST_EXPONENT)
    # Where zeros are common, they are data and not sums that happened to cancel.
    return scale, scale if zeros <= _RARE * expected.size else 0.0


def _on_host(array: Any) -> np.ndarray:
    return array if isinstance(array, np.ndarray) else array.get()


def _count_exponents(sizes: np.ndarray) -> np.ndarray:
    exponents = np.frexp(sizes[np.isfinite(sizes) & (sizes > 0)])[1]
    return np.bincount(exponents - _LOWEST_EXPONENT, minlength=_EXPONENTS)


def _quantile(counts: np.ndarray, share: float) -> int:
    return int(np.searchsorted(np.cumsum(counts), share * counts.sum()))
