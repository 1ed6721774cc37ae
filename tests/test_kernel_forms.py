"""Kernels as people write them: traced, run on interleaved arrays, and compared with a plain run."""

import copy

import numba
import numpy as np
import pytest
from numba import njit, prange

import layoutevo as le
from layoutevo.backends.registry import open_runner
from layoutevo.layout.sharing import shared_plan
from layoutevo.machine import find_machine
from layoutevo.measure.bench import Bench
from layoutevo.pipeline.sources import program_of
from layoutevo.simulate.simulators import simulators_for
from tests.support import import_file, made_up_result, run_python

TILES = "1,0,1,0/C+8"


def grid(dtype=float, shape=(37, 45)):
    return (np.random.default_rng(0).random(shape) * 20).astype(dtype)


@njit
def chase(A, start):
    i, steps = start, 0
    while True:
        if steps > 200 or A[i, i] == 0:
            return i, steps
        i, steps = A[i, steps % 45], steps + 1


@njit
def innermost(A, i, j):
    return A[i, j]


@njit
def middle(A, i, j):
    return innermost(A, i, j) + innermost(A, j % 37, i)


@njit
def outermost(A, i):
    return middle(A, i, i + 1)


@njit
def three_levels(A):
    return sum([outermost(A, i) for i in range(37)])


def make_closure(scale, helper):
    @njit
    def closure(A):
        def inner(i):
            return helper(A, i, 3) * scale

        return inner(4) + inner(30)

    return closure


@njit
def many_arguments(A, scale, corner, mask=None, offset=1.5, repeats=1):
    for _ in range(repeats):
        A[corner] = A[corner] * scale + offset
        if mask is not None:
            A[0, 0] = mask[0]
    return A


@njit
def attributes(A):
    for i in range(len(A)):
        row = A[i]
        for j in range(A.shape[1]):
            A[i][j] += A.dtype.type(A.ndim + A.size + len(row))
            row[j] *= 2


@njit
def odd_indices(A):
    total = A[-1, -1] + A[-37, -45] + A[-2][-3]
    for n in range(30):
        total += A[np.int16(-n), np.int32(n)] + A[np.uint8(n), np.uint64(n)] + A[np.uint32(n), np.int8(-n)]
    return total


@njit(parallel=True)
def threaded(A, B):
    total = 0.0
    for i in prange(A.shape[0]):
        for j in range(A.shape[1]):
            B[i][j] = 2 * A[i, j]
            total += int(A[i, j])
    return total


@njit(fastmath=True)
def fast(A):
    for i in range(A.shape[0]):
        for j in range(A.shape[1]):
            A[i, j] = A[i, j] * 2


@njit("float32(float64[:, ::1], int64)")
def declared_helper(A, i):
    return A[i, i]


@njit("float64(float64[:, ::1], float32)")
def declared(A, scale):
    A[3, 4] = scale
    return declared_helper(A, 5) * scale


@njit
def mirror(A):
    for i in range(A.shape[0]):
        for j in range(A.shape[1] // 2):
            A[i, j], A[i, -1 - j] = A[i, -1 - j], A[i, j]


@njit
def components(A):
    for i, j, k in np.ndindex(A.shape[:3]):
        A[i, j, k, 0] = A[i, j, k][1] * A[i, j, k, 2]


@njit
def trace_of(A):
    return sum([A[i, i] for i in range(min(A.shape))])


@njit
def ping_pong(A, B):
    for _ in range(3):
        for i in range(1, A.shape[0]):
            B[i, i] = A[i - 1, i] + A[i, i]
        A, B = B, A


@njit
def draws(A):
    for _ in range(100):
        A[np.random.randint(37), np.random.randint(45)] += 1


def read_only():
    array = grid()
    array.flags.writeable = False
    return array


FORMS = {
    "data-dependent indices, while, early return": (chase, lambda: (grid(int), 3), {}),
    "three levels of helpers": (three_levels, lambda: (grid(),), {}),
    "closures": (make_closure(2.5, innermost), lambda: (grid(),), {}),
    "scalar, tuple, default and keyword": (many_arguments, lambda: (grid(), 2, (3, 4)), {"repeats": 2}),
    "None": (many_arguments, lambda: (grid(), 2, (3, 4), None, 0.5), {}),
    "attributes, rows and +=": (attributes, lambda: (grid(np.float32),), {}),
    "negative, narrow and unsigned indices": (odd_indices, lambda: (grid(),), {}),
    "prange": (threaded, lambda: (grid(), grid()), {}),
    "fastmath": (fast, lambda: (grid(),), {}),
    "explicit signatures": (declared, lambda: (grid(), 0.1), {}),
    **{dtype: (mirror, lambda d=dtype: (grid(d),), {}) for dtype in ("int16", "bool", "complex64")},
    "component axis": (components, lambda: (grid(shape=(9, 10, 11, 3)),), {}),
    "read-only": (trace_of, lambda: (read_only(),), {}),
    "F order": (mirror, lambda: (np.asfortranarray(grid()),), {}),
    "non-contiguous": (mirror, lambda: (grid(shape=(80, 140))[::2, ::-3],), {}),
    "swapped arrays": (ping_pong, lambda: (grid(), grid() + 1), {}),
}


def target_of(kernel, args, kwargs=None):
    return open_runner(program_of(kernel, args, kwargs), True, 60)


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMS)
def test_form_is_traced_and_gives_the_plain_kernels_values(form):
    kernel, make, kwargs = FORMS[form]
    args, plain = make(), make()
    expected = kernel(*plain, **kwargs)
    target = target_of(kernel, args, kwargs)
    (simulator,) = simulators_for(target, find_machine("zen3"), "default", 60)
    assert simulator.accesses > 0 and not target.analysis.fixed
    plan = shared_plan(TILES, {name: array.shape for name, array in target.program.buffers.items()})
    bench = Bench(target)
    assert bench.sample({}) and bench.sample(plan) and bench.check == "bit for bit"
    result = made_up_result(
        plan,
        kernel.__name__,
        parameters=kernel.py_func.__code__.co_varnames[: kernel.py_func.__code__.co_argcount],
    )
    packed = result.pack_for(kernel, *args, **kwargs)
    assert not isinstance(packed[0], np.ndarray)
    np.testing.assert_array_equal(np.array(kernel(*packed)), expected)
    for mapped, after, untouched, original in zip(packed, plain, args, make()):
        np.testing.assert_array_equal(np.array(mapped), after)
        np.testing.assert_array_equal(untouched, original)


def tuned(kernel, args, **options):
    return le.evolve(kernel, args, **{"generations": 1, "machine": "zen3"} | options)


@pytest.mark.parametrize("views", [lambda a: (a, a), lambda a: (a[:40], a[3:43])])
def test_arrays_that_share_memory_stay_as_they_are(views, equal_timings):
    base = grid(shape=(50, 50))
    args = views(base)
    result = tuned(ping_pong, args, machine="host")
    assert result.verdict == "undecided" and any("shares memory" in reason for reason in result.untried)
    separate = made_up_result({name: le.Layout.parse(TILES, args[0].shape) for name in "AB"})
    assert all(mine is theirs for mine, theirs in zip(separate.pack(*args), args))
    copies = target_of(ping_pong, args).prepare(program_of(ping_pong, args, None).steps[0], {}).arguments
    assert np.shares_memory(copies["A"], copies["B"]) and not np.shares_memory(copies["A"], base)


def test_swapped_arrays_share_a_layout():
    result = tuned(ping_pong, (grid(), grid()))
    assert all(row.layouts.get("A") == row.layouts.get("B") for row in result.candidates)


@pytest.mark.parametrize(
    ("index", "message"), [((5, 45), "index 45 on axis 1"), ((-38, 0), "index -38 on axis 0")]
)
def test_an_index_out_of_range_is_named(index, message):
    with pytest.raises(le.KernelError, match=f"indexes A out of range: {message}"):
        tuned(innermost, (grid(), *index))


def test_random_numbers_repeat_between_runs():
    bench = Bench(target_of(draws, (grid(),)))
    assert bench.sample({}) and bench.sample({"A": le.Layout.parse(TILES, (37, 45))})
    assert bench.check == "bit for bit"


@pytest.mark.slow
def test_arrays_inside_containers_are_not_modified():
    @njit
    def nested(A, pair, items):
        pair[0][0] += A[0, 0]
        items[0][0] += 1

    args = (grid(), (np.zeros(3), 1), numba.typed.List([np.zeros(3)]))
    bench = Bench(target_of(nested, args))
    assert bench.sample({}) and bench.sample({"A": le.Layout.parse("F", (37, 45))})
    assert not args[1][0].any() and not args[2][0].any()


def test_small_arrays_are_left_alone_unless_named():
    args = (grid(), grid(shape=(4, 4)))
    assert tuned(many_arguments, (args[0], 2, (1, 1))).layouts.keys() == {"A"}
    assert tuned(mirror, args[1:]).layouts == {}
    assert tuned(mirror, args[1:], arrays=["A"]).layouts.keys() == {"A"}


def test_reserved_bits_and_the_overhead_cap_hold():
    layout = tuned(
        "transpose", (), shape=300, reserve={"A": (0, 2)}, max_overhead=1.03, generations=4
    ).layouts["A"]
    assert [layout.offset(i, 0) for i in range(4)] == [0, 1, 2, 3] and layout.overhead <= 1.03


@pytest.mark.slow
def test_a_cached_kernel_never_meets_stale_code(tmp_path):
    (tmp_path / "cached.py").write_text(
        "from numba import njit\n@njit(cache=True)\ndef pick(A):\n    return A[5, 9]\n"
    )
    script = (
        "import sys, numpy as np, layoutevo as le, cached\nA = np.arange(1024.0).reshape(32, 32)\n"
        "assert cached.pick(le.Layout.parse(sys.argv[1], A.shape).pack(A)) == A[5, 9]"
    )
    for text in ("morton", "0,0,1,1/C", "morton"):
        done = run_python("-c", script, text, cwd=tmp_path)
        assert done.returncode == 0, done.stderr
    before = {path: path.read_bytes() for path in tmp_path.glob("__pycache__/*.nb*")}
    tuned(import_file(tmp_path / "cached.py").pick, (grid(),))
    assert before and before == {path: path.read_bytes() for path in tmp_path.glob("__pycache__/*.nb*")}


@pytest.mark.slow
def test_offsets_without_bit_deposit():
    script = """
import random, numpy as np, numba, layoutevo as le
read = numba.njit(lambda A: [A[i, j] for i in range(A.shape[0]) for j in range(A.shape[1])])
A = np.arange(600.0 * 40).reshape(600, 40)
for text in ("morton", "1,0,1,0/F+3", "0,0,1/C"):
    assert read(le.Layout.parse(text, A.shape).pack(A)) == A.ravel().tolist()
assert "pdep" not in read.inspect_llvm(read.signatures[0])
"""
    done = run_python("-c", script, env={"NUMBA_CPU_NAME": "generic"})
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    ("kernel", "args", "message"),
    [
        (mirror.py_func, (grid(),), "Decorate the function with @numba.njit"),
        (mirror, grid(), r"must be a tuple"),
        (mirror, (grid(), 1), "too many positional"),
        (mirror, ("text",), "numba cannot compile mirror"),
        (njit(lambda A: 1 // int(A[0, 0] > 99)), (grid(),), "raised ZeroDivisionError"),
    ],
)
def test_bad_kernels_are_explained(kernel, args, message):
    with pytest.raises(le.InputError, match=message):
        tuned(kernel, copy.copy(args))


def test_a_kernel_that_only_slices_is_tuned_by_timing(equal_timings):
    result = tuned(njit(lambda A: A[:, 0].sum()), (grid(),), machine="host")
    assert result.proof and result.layouts["A"].strides and len(result.candidates) > 2


@pytest.mark.parametrize("value_independent", [False, True])
def test_other_mutable_arguments_are_not_modified(value_independent):
    @njit
    def touch(A, pair, raw, record, kind):
        pair[0][0] += kind(A[0, 0] + 1)
        raw[0] += 1
        record.n += 1

    args = (grid(), (np.zeros(2),), bytearray(2), np.zeros(1, [("n", int)])[0], np.float32)
    target = open_runner(
        program_of(le.Call(touch, args, value_independent=value_independent), (), None), True, 60
    )
    simulators_for(target, find_machine("zen3"), "default", 60)
    bench = Bench(target)
    assert bench.sample({}) and bench.sample({"A": le.Layout.parse(TILES, (37, 45))})
    assert not args[1][0].any() and not any(args[2]) and args[3]["n"] == 0


def test_one_object_has_one_name_across_calls():
    X, Y, Z = grid(), grid(), grid()
    first, second = program_of([le.Call(ping_pong, (X, Y)), le.Call(ping_pong, (Z, X))], (), None).steps
    assert second.arrays["B"] == first.arrays["A"] != second.arrays["A"]
