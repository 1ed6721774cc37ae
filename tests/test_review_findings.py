"""Styles of kernel and of calling that no single generated operation shows."""

import gc
import threading
import weakref

import numpy as np
import pytest
from numba import float64, njit, objmode, prange, typed, vectorize

import layoutevo as le
from tests.support import made_up_result

SHAPE = (6, 9)
TILES = le.Layout.parse("1,0,1,0/C", SHAPE)


def grid():
    return np.arange(54.0).reshape(SHAPE)


def wrapped(kernel, *places):
    code = kernel.py_func.__code__
    parameters = code.co_varnames[: code.co_argcount]
    return made_up_result(dict.fromkeys(places, TILES), kernel.__name__, "float64", parameters).wrap(kernel)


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


def test_a_parallel_kernel_may_exchange_a_packed_array_with_a_plain_one():
    @njit(parallel=True)
    def sweep(old, new):
        for _ in range(3):
            for i in prange(6):
                new[i, 0] = old[i, 0] + 1
            old, new = new, old

    packed, plain = TILES.pack(grid()), grid()
    sweep(packed, plain)
    assert (packed[:, 0] == grid()[:, 0] + 2).all() and (plain[:, 0] == grid()[:, 0] + 3).all()


@pytest.mark.filterwarnings("ignore::numba.NumbaWarning")
def test_tuning_takes_objmode_and_a_tuple_of_functions_with_signatures():
    first, second = (njit("float64(float64)")(step) for step in (lambda x: x + 1, lambda x: 2 * x))

    @njit
    def both_steps(B):
        for step in (first, second):
            B[0, 0] = step(B[0, 0])

    @njit
    def mixture(A, B):
        both_steps(B)
        with objmode(total="float64"):
            total = float(np.sum(A))
        return total

    result = le.evolve(mixture, (np.ones((32, 32)), np.ones((32, 32))), machine="zen3", generations=1)
    assert result.tuned == ("B",) and "objmode" in " ".join(result.untried)


def test_a_list_of_one_is_not_broadcast():
    @njit
    def assign(A):
        A[0, :] = [1.0]

    for array in (grid(), TILES.pack(grid())):
        with pytest.raises(ValueError, match="cannot assign slice"):
            assign(array)


def test_new_typed_containers_come_back_plain():
    @njit
    def collect(A):
        table = np.ones((2, 3))
        none = typed.List([table])
        none.clear()
        return {1: table}, typed.List([A[1]]), none

    A = grid()
    tables, rows, none = wrapped(collect, "A", "collect:table")(A)
    none.append(np.zeros((1, 1)))
    rows[0][0] = -1
    assert A[1, 0] == -1 and tables[1].tolist() == [[1] * 3] * 2


def test_an_empty_list_beside_lists_of_arrays():
    @njit
    def mark(lists):
        lists[1][0][0, 0] = -1

    A = grid()
    wrapped(mark, "lists[*][*]")(typed.List([typed.List.empty_list(float64[:, ::1]), typed.List([A])]))
    assert A[0, 0] == -1


def test_a_function_with_a_signature_as_an_argument():
    last = njit("float64(float64[:])")(lambda row: row[-1])
    assert wrapped(njit(lambda A, f: f(A[1])), "A")(grid(), last) == 17


def test_a_wrapped_generator_writes_to_the_callers_array():
    @njit
    def marks(A):
        A[1, 1] = -1
        yield 0

    A = grid()
    assert [*wrapped(marks, "A")(A)] == [0] and A[1, 1] == -1


def test_a_call_that_runs_plain_keeps_no_array_alive():
    fast, A = wrapped(njit(lambda A: A.ravel()[3]), "A"), grid()
    watched = weakref.ref(A)
    assert fast(A) == 3
    del A
    gc.collect()
    assert watched() is None


FIRST_IS_RUNNING, SECOND_HAS_ENDED = threading.Event(), threading.Event()


def let_the_second_call_overtake(row):
    if row == 0:
        FIRST_IS_RUNNING.set()
        SECOND_HAS_ENDED.wait(0.3)


def test_threads_that_fill_rows_of_one_array_lose_none():
    @njit
    def fill(out, row):
        out[row, 0] = 1
        with objmode():
            let_the_second_call_overtake(row)

    fast, out = wrapped(fill, "out"), np.zeros(SHAPE)
    fast(out, 2)
    first = threading.Thread(target=fast, args=(out, 0))
    first.start()
    FIRST_IS_RUNNING.wait()
    fast(out, 1)
    SECOND_HAS_ENDED.set()
    first.join()
    assert out[:, 0].tolist() == [1, 1, 1, 0, 0, 0]
