"""Under `parallel=True`, numba reads a slice while it writes an overlapping one. That is refused."""

import numpy as np
import pytest
from numba import TypingError, njit, prange

import layoutevo as le

pytestmark = pytest.mark.slow


def kernel_of(body):
    exec(f"def kernel(A, B):\n    {body}", names := {"np": np, "prange": prange})
    return names["kernel"]


def grid():
    return np.arange(64.0).reshape(8, 8)


def packed(text="1,0/C"):
    return le.Layout.parse(text, (8, 8)).pack(grid())


@pytest.mark.parametrize(
    "body",
    [
        "A[1:, :] = A[:-1, :]",
        "A[1:, :] += 2 * A[:-1, :]",
        "A[:, :] = A.T + 1",
        "for i in prange(len(A)): A[i, 1:] = A[i, :-1]",
        "row = A[0]; row[1:] = A[0, :-1]",
    ],
)
def test_a_shift_in_the_source_does_not_compile(body):
    with pytest.raises(TypingError, match="shifted"):
        njit(parallel=True)(kernel_of(body))(packed("C+3"), packed("C+3"))


@pytest.mark.parametrize(
    ("body", "text"),
    [
        ("A[1:, :] = np.sqrt(B[:-1, :]) * 2", "C+3"),
        ("for i in prange(len(A)): A[i, 1:] = B[i, :-1]", "1,0/C"),
    ],
)
def test_a_shift_between_two_arguments_raises_only_if_they_are_one_array(body, text):
    kernel, A, expected = njit(parallel=True)(kernel_of(body)), packed(text), grid()
    kernel(A, packed(text))
    kernel_of(body)(expected, grid())
    assert np.array_equal(A, expected)
    with pytest.raises(ValueError, match="shifted slice"):
        kernel(A, A)


def test_writes_that_read_no_other_element_of_their_target_run():
    body = "A[0, :] = A[-1, :]; A[1:, :] += B[1:, :]; A[1:-1, :] = A[:-2, :] + A[2:, :]; A *= A"
    A, expected = packed("C+3"), grid()
    njit(parallel=True)(kernel_of(body))(A, A)
    kernel_of(body)(expected, expected)
    assert np.array_equal(A, expected)


def test_a_parallel_kernel_may_exchange_a_packed_array_with_a_plain_one():
    @njit(parallel=True)
    def sweep(old, new):
        for _ in range(3):
            for i in prange(8):
                new[i, 0] = old[i, 0] + 1
            old, new = new, old

    tiled, plain = packed(), grid()
    sweep(tiled, plain)
    assert (tiled[:, 0] == grid()[:, 0] + 2).all() and (plain[:, 0] == grid()[:, 0] + 3).all()
