"""What the fitness expects of the compiler, against what LLVM really makes of each kernel."""

import re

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


@njit(fastmath=True)
def spread(P):
    found = np.float32(0)
    for j in range(len(P)):
        found += P[j].x * P[j].y
    return found


@pytest.mark.parametrize(("text", "is_scalar"), [("C@x|y|z", False), ("C@x,y*8|z", True)])
def test_fields_apart_get_vectors_and_fields_in_blocks_get_no_vector_loads(text, is_scalar):
    P = np.ones(5000, [(name, "f4") for name in "xyz"])
    runner = open_runner(program_of(spread, (P,), None), False, 60)
    (step,), plan = runner.program.steps, parse_plan({"P": text}, runner.program.buffers)
    runner.prepare(step, plan)
    code = runner._libraries[runner.code_key(step, plan)].get_llvm_str()
    assert bool(re.search(r"load <\d+ x float>", code)) != is_scalar
    assert round(terms_of(spread, P, text)[0]["scalar access"]) == is_scalar
