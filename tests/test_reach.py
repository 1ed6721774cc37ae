"""Which arrays of a kernel are in reach, and what the trace has of them."""

import inspect
from collections import Counter, namedtuple

import numpy as np
import pytest
from numba import njit, objmode, typed, types
from numba.extending import intrinsic, overload, register_jitable

import layoutevo as le
from layoutevo.trace import words
from tests.test_kernel_forms import grid, target_of


def line_of(kernel, text):
    lines, first = inspect.getsourcelines(kernel.py_func)
    return f"{__file__}:{first + next(n for n, line in enumerate(lines) if text in line)}"


def accesses(kernel, *args):
    """How many loads and stores each array has on each line."""
    runner = target_of(kernel, args)
    (trace,) = runner.traces(lambda buffers: (0, 0), 60)
    return Counter(
        (
            trace.arrays[word >> words.ARRAY_SHIFT & words.ARRAYS - 1],
            "store" if word & words.STORE else "load",
            trace.lines[word >> words.SITE_SHIFT],
        )
        for word in trace.whole.tolist()
    )


@pytest.mark.slow
def test_the_trace_has_every_access_with_its_line():
    @njit
    def kernel(A, B):
        A[0, :] = 1
        B[:, 1] += 2 * A[:, 3]
        total = A[::2].sum()
        table = np.empty((4, 5))
        for n, row in enumerate(table):
            row[0] = B.flat[n]
        return total

    assert accesses(kernel, grid(), grid()) == {
        ("A", "store", line_of(kernel, "A[0, :]")): 45,
        ("A", "load", line_of(kernel, "B[:, 1]")): 37,
        # The sum is made in place, and then assigned to the slice that it came from.
        ("B", "load", line_of(kernel, "B[:, 1]")): 2 * 37,
        ("B", "store", line_of(kernel, "B[:, 1]")): 2 * 37,
        ("A", "load", line_of(kernel, "sum")): 19 * 45,
        ("B", "load", line_of(kernel, "flat")): 4,
        ("table", "store", line_of(kernel, "flat")): 4,
    }


def test_a_view_is_traced_by_the_indices_of_its_array():
    runner = target_of(njit(lambda A: A.T[::-2, 3:][1, 2]), (grid(),))
    (trace,) = runner.traces(lambda buffers: (0, 0), 60)
    ((_, _, indices),) = words.indices_by_array(trace.whole, {"A": (37, 45)})
    assert [int(i[0]) for i in indices] == [5, 42]


@njit
def flattened(X):
    return X.ravel()


CONTIGUITY = ["X.reshape(-1)", "X.strides", "X.flags", "X.ctypes", "X.view(np.int64)", "np.nditer(X)"]


@pytest.mark.slow
@pytest.mark.parametrize("use", [*CONTIGUITY, "np.ascontiguousarray(X[:, 0])", "flattened(X[1:])"])
def test_code_that_depends_on_contiguity_is_found_although_no_data_reaches_it(use, tmp_path):
    source = f"def kernel(A, X):\n    if A[0, 0] < 0:\n        {use}\n    A[1, 1] = X[1, 1]\n"
    scope = {"np": np, "flattened": flattened}
    exec(compile(source, path := str(tmp_path / "kernel.py"), "exec"), scope)
    fixed = target_of(njit(scope["kernel"]), (grid(), grid())).analysis.fixed
    assert fixed.keys() == {"X"} and "needs a plain array" in fixed["X"].reason
    assert fixed["X"].line == (line_of(flattened, "ravel") if "flattened" in use else f"{path}:3")


@intrinsic
def address_of(context, array):
    def generate(context, builder, signature, args):
        data = context.make_array(array)(context, builder, args[0]).data
        return builder.ptrtoint(data, context.get_value_type(types.intp))

    return types.intp(array), generate


def corner(value): ...


@overload(corner)
def _corner(value):
    return (lambda value: value[1, 2]) if isinstance(value, types.Array) else (lambda value: -1.0)


@register_jitable
def doubled(X):
    X[0] *= 2


@pytest.mark.slow
def test_an_overload_sees_the_plain_type_and_an_intrinsic_gets_no_packed_array():
    @njit
    def kernel(A, B):
        doubled(A)
        return corner(A) + A[0, 1] + (address_of(B) == 0)

    assert target_of(kernel, (grid(), grid())).analysis.fixed.keys() == {"B"}
    packed = le.Layout.parse("1,0,1,0/C", (37, 45)).pack(grid())
    assert kernel(packed, grid()) == kernel(grid(), grid())


@njit
def corner_sum(X):
    return X[0, 0] + X[1, 1]


@pytest.mark.slow
def test_only_arrays_that_meet_in_one_variable_are_tied():
    @njit
    def kernel(A, B, C, D, E):
        spare = np.zeros_like(A)
        for _ in range(3):
            A, spare = spare, A
        return corner_sum(A) + corner_sum(B) + corner_sum((C, D)[int(B[0, 0]) % 2]) + (B is E)

    analysis = target_of(kernel, [grid() for _ in range(5)]).analysis
    assert {*analysis.ties} == {frozenset(["A", "spare"]), frozenset("CD")} and not analysis.fixed


@pytest.mark.slow
def test_allocations_are_buffers_under_their_variables_names():
    helper = njit(lambda n: np.ones((n, 3), np.float32))

    @njit
    def kernel(n):
        for rows in (n, 2 * n):
            table = np.zeros((rows, n), np.int32)
        if n < 0:
            never = np.zeros((n, n))
            return never.size
        return table.size + helper(n).size + np.zeros(n).size

    buffers = target_of(kernel, (30,)).analysis.program.buffers
    assert {name: (b.shape, b.dtype) for name, b in buffers.items()} == {
        "table": ((60, 30), "int32"),
        "ones": ((30, 3), "float32"),
    }
    assert buffers["table"].site == line_of(kernel, "table =")


@pytest.mark.slow
def test_arrays_in_containers_have_paths_for_names():
    Bodies = namedtuple("Bodies", "position mass")
    kernel = njit(lambda bodies, pair, frames: bodies.position[0, 0] + pair[1][0, 0] + frames[1][0, 0])
    args = (Bodies(grid(), 1.0), (0, grid()), typed.List([grid(), grid(shape=(50, 9))]))
    assert {name for name, _, _ in accesses(kernel, *args)} == {"bodies.position", "pair[1]", "frames[*]"}


def test_a_variable_may_hold_an_argument_and_later_an_expression():
    @njit
    def kernel(A):
        for _ in range(2):
            A = A + A[0, 0]
        return A

    assert sum(accesses(kernel, grid()).values()) == 37 * 45 + 1


@pytest.mark.slow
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
