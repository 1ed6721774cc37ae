"""Styles of kernel that no single generated operation shows, on packed arrays and on plain ones."""

import numpy as np
import pytest
from numba import njit, vectorize

import layoutevo as le

pytestmark = pytest.mark.slow

SHAPE = (6, 9)
TILES = le.Layout.parse("1,0,1,0/C", SHAPE)


def grid():
    return np.arange(54.0).reshape(SHAPE)


def optional_target(A):
    maybe = None
    if A[0, 0] == 0:
        maybe = A
    maybe[1] = 2
    return np.transpose(maybe)[0, 1]


def index_without_axes(A):
    one = np.array(1)
    A[one] = A[one, one]
    return A[one][3]


@njit
def doubled_rows(A):
    for i in range(len(A)):
        A[i] *= 2
        yield A[i].sum()


def generator_with_slices(A):
    total = 0.0
    for row_sum in doubled_rows(A):
        total += row_sum
    return total


@vectorize
def twice_plus(a, b):
    return 2 * a + b


def own_ufunc_with_overlapping_output(A):
    return twice_plus(A[:-1], 1.0, A[1:])[-1, 0]


@pytest.mark.parametrize(
    "function",
    [optional_target, index_without_axes, generator_with_slices, own_ufunc_with_overlapping_output],
)
def test_a_kernel_gives_what_it_gives_on_the_plain_array(function):
    kernel, plain, packed = njit(function), grid(), TILES.pack(grid())
    assert kernel(packed) == kernel(plain)
    assert (packed.unpack() == plain).all() and (plain != grid()).any()


def test_a_variable_that_starts_plain_and_then_holds_a_packed_array():
    @njit
    def alternate(A):
        old, new, total = np.ones(SHAPE), A, 0.0
        for _ in range(2):
            total += old.sum() + old.flat[11]
            for row in old:
                total += row[1]
            for (i, _), value in np.ndenumerate(old):
                total += i * value
            old, new = new, old
        return total

    assert alternate(TILES.pack(grid())) == alternate.py_func(grid())


def test_a_list_of_one_is_not_broadcast():
    @njit
    def assign(A):
        A[0, :] = [1.0]

    for array in (grid(), TILES.pack(grid())):
        with pytest.raises(ValueError, match="cannot assign slice"):
            assign(array)
