"""The output check passes rounding and nothing else."""

import gc
import tracemalloc
import weakref
from collections import Counter
from collections.abc import Mapping

import numpy as np
import pytest

from layoutevo.measure import tolerance
from layoutevo.measure.check import BIT_FOR_BIT, Check, WrongOutput, identical


@pytest.fixture(params=["numpy", "cupy"])
def passes(request):
    move = np.asarray if request.param == "numpy" else request.getfixturevalue("cp").asarray
    return lambda *arrays, **options: accepted(*map(move, arrays), **options)


def accepted(expected, found, second=None, flag="fastmath"):
    try:
        again = {"A": expected if second is None else second}
        Check({"A": expected}, flag, lambda: again).verify({"A": found})
    except WrongOutput:
        return False
    return True


def changed(array, index, value):
    copy = array.copy()
    copy[index] = value
    return copy


def sums_in_three_orders(dtype, seed=0, terms=300):
    """Sums centred on zero, so that some of them nearly cancel."""
    rng = np.random.default_rng(seed)
    values = rng.standard_normal((terms, 8000)).astype(dtype)
    return [values[rng.permutation(terms)].sum(axis=0) for _ in range(3)]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("fill", [1e20, -9999.0])
@pytest.mark.parametrize(
    ("style", "count"),
    [(style, count) for style in ("copied", "computed", "varied") for count in (1, 6000, 9800)]
    + [("copied", 9999), ("computed", 9999)],
)
def test_fill_values_widen_nothing(passes, dtype, fill, style, count):
    rng = np.random.default_rng(0)
    expected = (1 + rng.random(10_000)).astype(dtype)
    expected[:count] = fill * (expected[:count] if style == "varied" else 1)
    found = np.nextafter(expected, dtype(np.inf))
    if style == "copied":
        found[:count] = expected[:count]
    assert passes(expected, found)
    assert not passes(expected, changed(found, -1, found[-1] * (1 + 1500 * np.finfo(dtype).eps)))


def test_outliers_among_zeros_widen_nothing(passes):
    expected = np.zeros(1000)
    expected[:50] = np.linspace(1e20, 2e20, 50)
    found = expected * (1 + 1e-15)
    assert passes(expected, found) and not passes(expected, changed(found, -1, 1.0))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("fills", [0, 50_000])
@pytest.mark.parametrize("seed", range(3))
def test_sums_that_cancel_pass_with_a_reason(passes, dtype, fills, seed):
    sums = sums_in_three_orders(dtype, seed)
    first, second, third = (np.append(one, np.full(fills, 1e20, dtype)) for one in sums)
    assert not np.allclose(first, third, rtol=1000 * np.finfo(dtype).eps, atol=0)
    assert passes(first, third) and passes(first, third, second, flag="")
    assert not passes(first, third, flag="")
    nearest_zero = abs(first).argmin()
    assert not passes(first, changed(third, nearest_zero, 30_000 * np.finfo(dtype).eps), second)


@pytest.mark.parametrize("dtype", [np.float64, np.int64])
def test_a_noisy_element_excuses_only_itself(passes, dtype):
    expected = np.arange(1, 100).astype(dtype)
    second = changed(expected, 0, 1001)
    assert passes(expected, changed(expected, 0, 4001), second, flag="")
    assert not passes(expected, changed(expected, 0, 4002), second, flag="")
    least_change = np.nextafter(6.0, 7) if dtype == np.float64 else 7
    assert not passes(expected, changed(expected, 5, least_change), second, flag="")


def test_integers_and_bools_are_exact(passes):
    large = np.array([2**62, -(2**63), 0])
    assert not passes(large, changed(large, 0, 2**62 + 1))
    assert not passes(large, changed(large, 0, 2**62 + 5), changed(large, 0, 2**62 + 1))
    assert not passes(large, changed(large, 1, 2**63 - 1), changed(large, 1, -(2**63) + 1))
    flags = np.zeros(3, bool)
    assert not passes(flags, changed(flags, 0, True), changed(flags, 1, True))
    assert passes(flags, changed(flags, 1, True), changed(flags, 1, True))


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.complex128])
def test_infinity_and_nan_must_stay(passes, dtype):
    expected = np.array([1, np.inf, np.nan, 2], dtype)
    rounded = changed(expected, 0, 1 + np.finfo(dtype).eps)
    assert passes(expected, rounded)
    for index, value in [(1, 1), (1, -np.inf), (2, 1), (3, np.nan), (3, np.inf), (3, 2.5)]:
        assert not passes(expected, changed(rounded, index, value))
    assert not passes(expected, changed(expected, 3, 50), changed(expected, 3, np.inf))


def test_each_field_of_a_record_has_its_own_rule():
    expected = np.ones(4, [("id", "i8"), ("x", "f8", (3,))])
    found = expected.copy()
    found["x"] += 1e-15
    assert accepted(expected, found)
    found["id"][2] = 2
    assert not accepted(expected, found)


def test_every_element_is_compared_whatever_the_strides(monkeypatch):
    for chunk_bytes in (8, 24, 100, 300):
        monkeypatch.setattr(tolerance, "_CHUNK_BYTES", chunk_bytes)
        view = np.arange(1.0, 241).reshape(4, 6, 10)[::-1, ::2, 1:6].transpose(1, 2, 0)
        assert identical(view, view.copy()) and identical(view[:0], view[:0])
        for index in np.ndindex(view.shape):
            assert not identical(view, changed(view, index, 0)) and not accepted(
                view, changed(view, index, 0)
            )


@pytest.mark.slow
def test_comparing_needs_little_memory():
    expected = np.random.default_rng(0).standard_normal((2, 2500, 2500), np.float32).T
    found = np.add(expected, np.float32(2e-7), order="C")
    tracemalloc.start()
    try:
        assert accepted(expected, found) and identical(expected, expected)
        assert tracemalloc.get_traced_memory()[1] < 24 << 20 < expected.nbytes / 1.9
    finally:
        tracemalloc.stop()


class Lazy(Mapping):
    def __init__(self, **values):
        self._values, self.fetched = values, Counter()

    def __getitem__(self, name):
        self.fetched[name] += 1
        return self._values[name].copy()

    def __iter__(self):
        return iter(self._values)

    def __len__(self):
        return len(self._values)


def test_entries_are_fetched_once_and_freed_without_the_collector():
    runs = [Lazy(A=one, B=-one, C=np.array(1)) for one in sums_in_three_orders(np.float32)]
    gc.disable()
    try:
        check = Check(runs[0], "", lambda: runs[1])
        check.verify(runs[2])
        assert check.description != BIT_FOR_BIT
        assert [run.fetched for run in runs] == [{"A": 1, "B": 1, "C": 1}] * 3
        held = weakref.ref(check.expected["A"])
        del check
        assert held() is None
    finally:
        gc.enable()
