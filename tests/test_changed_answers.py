"""Ordinary code that gives on packed arrays what it gives on plain ones, or is refused."""

import copy
import gc
import sys

import numpy as np
import pytest
from numba import njit, prange, typed
from numba.core.errors import TypingError

import layoutevo as le
from tests.support import run_python

LAYOUTS = ["1,1,0,0/C", "F", "C+16"]
each_layout = pytest.mark.parametrize("text", LAYOUTS)


def packed(text, array):
    return le.Layout.parse(text, array.shape).pack(array)


def grid(seed=0):
    return np.random.default_rng(seed).random((64, 64))


@njit(parallel=True)
def turn_then_clear(A, B, n):
    for i in prange(n):
        for j in range(n):
            B[i, j] = A[j, i]
    for i in prange(n):
        row = A[i]
        row[:] = 0


@pytest.mark.slow
@pytest.mark.parametrize("text", LAYOUTS[:2])
def test_parallel_loops_that_depend_on_each_other_are_not_fused(text):
    A, B = packed(text, grid()), packed(text, grid(1))
    turn_then_clear(A, B, 64)
    assert (np.array(B) == grid().T).all() and not np.array(A).any()


def test_an_array_that_a_parallel_loop_adds_to_loses_no_update():
    @njit(parallel=True)
    def count(A):
        for _ in prange(20_000):
            A += 1

    A = packed("F", np.zeros((4, 4)))
    count(A)
    assert (np.array(A) == 20_000).all()


@each_layout
def test_identity(text):
    same = njit(lambda A, B: (A is B, A is not B, A[0] is B[0], A[0] is B[1]))
    A = packed(text, grid())
    assert same(A, A) == (True, False, True, False)
    assert same(A, A.copy()) == same(A, grid()) == (False, True, False, False)


@pytest.mark.slow
@pytest.mark.parametrize("text", LAYOUTS[:2])
def test_containers_and_generators_keep_an_array_alive(text):
    @njit
    def diagonal(A):
        for i in range(3):
            yield A[i, i]

    frames = typed.List(packed(text, np.full((512, 512), float(k))) for k in range(4))
    values = diagonal(packed(text, np.full((512, 512), 7.0)))
    gc.collect()
    _others = [packed(text, np.full((512, 512), 9.0)) for _ in range(6)]
    assert njit(lambda frames: [f[1, 1] for f in frames])(frames) == [0, 1, 2, 3] and [*values] == [7, 7, 7]


def test_a_call_leaks_no_reference():
    A = packed(LAYOUTS[0], grid())
    rows = njit(lambda A: ([row[1:] for row in A], A, A.T + 1))
    rows(A)
    before = sys.getrefcount(A)
    rows(A)
    assert sys.getrefcount(A) == before


def test_layouts_that_look_alike_to_numpy_are_told_apart():
    """Both are neither in C nor in F order, which is all that numba notes of an `ndarray`."""
    pick, pair = njit(lambda A: A[1, 2]), njit(lambda pair: pair[0][1, 2])
    for array in (packed("F+3", grid()), packed("C+3", grid()), np.repeat(grid(), 2, axis=1)[:, ::2]):
        assert pick(array) == pair((array,)) == grid()[1, 2]


@each_layout
def test_a_write_through_ravel_in_a_helper_is_refused_before_it_runs(text):
    @njit
    def clear(row):
        row.ravel()[5] = 0

    @njit
    def kernel(A):
        A[0, 0] = -1
        clear(A[1:])

    A = packed(text, grid())
    with pytest.raises(TypingError, match=r"ravel\(\) is not supported on a packed array"):
        kernel(A)
    assert A[0, 0] == grid()[0, 0]


def test_tuning_keeps_such_a_write_on_a_branch_that_it_never_saw(equal_timings):
    @njit
    def kernel(A):
        for j in range(A.shape[1]):
            for i in range(1, A.shape[0]):
                A[i, j] = 0.5 * (A[i, j] + A[i - 1, j])
        if np.isnan(A[5, 5]):
            A.ravel()[:] = 0

    A = grid()
    result = le.evolve(kernel, (A,), generations=0)
    A[5, 5] = np.nan
    result.wrap(kernel)(A)
    assert not A.any()
    in_f_order = np.asfortranarray(grid())  # `ravel` copies this one, so the write is lost
    in_f_order[5, 5] = np.nan
    result.wrap(kernel)(in_f_order)
    assert in_f_order.any()


@pytest.mark.slow
@each_layout
def test_sums_and_overlapping_updates_keep_the_plain_order(text):
    @njit
    def kernel(A):
        totals = A.sum(), A.T.sum(), (A * 2).sum()
        A += A.T
        A[1:] += A[:-1]
        return totals

    A, plain = packed(text, grid()), grid()
    assert kernel(A) == kernel(plain) and (np.array(A) == plain).all()


@each_layout
def test_in_python(text):
    A = alias = packed(text, np.zeros((8, 8)))
    copy.copy(A)[1, 1] = 5
    A += np.ones((8, 8))
    assert alias[1, 1] == 1 and (A == 1).all() and not (A != 1).any()


def test_a_helper_may_return_a_matrix():
    scratch = njit(lambda n: np.zeros((n, n)))
    kernel = njit(lambda A: A[1, 1] + scratch(2)[0, 0])
    assert le.evolve(kernel, (grid(),), machine="zen3", generations=1).layouts.keys() == {"A"}


@pytest.mark.slow
def test_packing_and_indexing_with_bounds_checks_on(tmp_path):
    script = """
import numpy as np, numba, pytest, layoutevo as le
A = np.arange(3000.0).reshape(50, 60)[::-1]
pick = numba.njit(lambda A, j: A[3:][1, j])
packed = le.Layout.parse("1,0,1,0/F", A.shape).pack(A)
assert (np.array(packed) == A).all() and pick(packed, 59) == A[4, 59]
pytest.raises(IndexError, pick, packed, 60)
"""
    done = run_python("-c", script, env={"NUMBA_BOUNDSCHECK": "1", "NUMBA_CACHE_DIR": str(tmp_path)})
    assert done.returncode == 0, done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["bool", "int16", "float32", "complex128"])
def test_slices_of_tiles_a_vector_wide_at_every_alignment(dtype):
    @njit
    def shifted(A, B):
        for start in range(35):
            for stop in range(start, 70, 9):
                A[start : start + 2, start:stop] = B[start + 1 : start + 3, 70 - stop : 70 - start]
        return A[3:9, 5:].copy()

    A, B = (
        (np.random.default_rng(seed).random((40, 128)) * 99 - 20).clip(0).astype(dtype) for seed in (0, 1)
    )
    for text in ("1,1,1,1,1,0/C", "1,1,1,0,1/F+3", "1,0/C"):
        plain, tiled = A.copy(), packed(text, A)
        assert (shifted(tiled, packed(text, B)) == shifted(plain, B)).all() and (
            np.array(tiled) == plain
        ).all()


@pytest.mark.slow
def test_helpers_take_a_variable_that_is_packed_or_plain():
    @njit
    def rows(A):
        return [row for row in A]  # noqa: C416

    @njit
    def kernel(A, swaps):
        spare = np.ones_like(A)
        for _ in range(swaps):
            A, spare = spare, A
        for row in rows(A):
            row[0] += 5
        return sum([value for _, value in np.ndenumerate(A[1:])]), A

    for swaps in (0, 1):
        (total, ours), (expected, plain) = kernel(packed(LAYOUTS[0], grid()), swaps), kernel(grid(), swaps)
        assert total == expected and (np.array(ours) == plain).all()
