"""What the fitness expects of the compiler, against what LLVM really makes of each kernel."""

import numpy as np
import pytest
from numba import njit

import layoutevo as le
from layoutevo.backends.registry import open_runner
from layoutevo.machine import find_machine
from layoutevo.pipeline.sources import program_of
from layoutevo.program import parse_plan
from layoutevo.simulate.simulators import simulators_for


@njit
def scale_columns(A):
    for j in range(A.shape[1]):
        for i in range(A.shape[0]):
            A[i, j] *= 3


@njit
def running_sums(A):
    for j in range(A.shape[1]):
        for i in range(1, A.shape[0]):
            A[i, j] += A[i - 1, j]


def total(A):
    found = 0.0
    for j in range(A.shape[1]):
        for i in range(A.shape[0]):
            found += A[i, j]
    return found


@njit(fastmath=True, error_model="numpy")
def potential(P):
    found = 0.0
    for i in range(len(P)):
        x, y, z = P[i, 0], P[i, 1], P[i, 2]
        for j in range(len(P)):
            found += 1 / np.sqrt((P[j, 0] - x) ** 2 + (P[j, 1] - y) ** 2 + (P[j, 2] - z) ** 2 + 1)
    return found


def terms_of(kernel, array, *texts):
    runner = open_runner(program_of(kernel, (array,), None), False, 60)
    (simulator,) = simulators_for(runner, find_machine("zen3"), "default", 60)
    (name,) = buffers = runner.program.buffers
    return [simulator.terms(parse_plan({name: text}, buffers), 0) for text in texts]


@pytest.mark.parametrize(
    ("kernel", "gains"),
    [(scale_columns, True), (running_sums, False), (njit(total), False), (njit(total, fastmath=True), True)],
)
def test_f_order_gains_vectors_exactly_where_llvm_makes_them(kernel, gains):
    A = np.ones((300, 200))
    kernel(np.asfortranarray(A))
    assert ("x double>" in kernel.inspect_llvm(kernel.signatures[-1])) == gains
    rows, columns, padded, tiles = (
        t["scalar access"] for t in terms_of(kernel, A, "C", "F", "F+8", "morton")
    )
    assert rows == tiles == 1
    assert columns == padded == pytest.approx(0 if gains else 1, abs=0.01)


def test_an_n_body_kernel_that_fits_the_cache_is_much_fitter_in_f_order():
    P = np.random.default_rng(0).random((500, 3))
    rows, columns = le.score(potential, (P,), layouts=["C", "F"], machine="zen3")
    assert columns.fitness > 1.5 * rows.fitness
