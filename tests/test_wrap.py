"""`wrap` and `pack`: whatever the layouts, the caller sees what the plain call would have left."""

import gc
import threading
import weakref
from collections import namedtuple
from dataclasses import replace

import numpy as np
import pytest
from numba import float64, int64, literally, njit, typed
from numba.experimental import jitclass

import layoutevo as le
from layoutevo.backends.numba_cpu.concurrency import call_in_place, in_turn
from tests.support import made_up_result

SHAPE = (20, 28)
LAYOUTS = ["1,0,1,0/C", "F+3"]


def grid(shape=SHAPE, seed=0):
    return np.random.default_rng(seed).random(shape)


def result_for(kernel, places, text, shape=SHAPE):
    code = kernel.py_func.__code__
    plan = dict.fromkeys(places, le.Layout.parse(text, shape))
    return made_up_result(plan, kernel.__name__, "float64", code.co_varnames[: code.co_argcount])


def kept(result):
    return replace(result, chosen=0, verdict="keep")


@njit
def mirror(A, out, scale=1.0):
    for i in range(A.shape[0]):
        out[i, :] = scale * A[i, ::-1]
    return out, out[1:, 2], A[0, 0]


@pytest.mark.parametrize("text", [*LAYOUTS, "keep"])
@pytest.mark.slow
def test_wrap_fills_and_returns_the_callers_arrays_and_pack_never_does(text):
    result = result_for(mirror, ["A", "out"], "F" if text == "keep" else text)
    result = kept(result) if text == "keep" else result
    A, out, fast = grid(), np.zeros(SHAPE), result.wrap(mirror)
    whole, column, corner = fast(A, out, scale=2.0)
    assert whole is out and corner == A[0, 0] and (out == 2 * A[:, ::-1]).all()
    column[0] = 7
    assert type(column) is np.ndarray and out[1, 2] == 7

    out = np.zeros(SHAPE)
    packed = result.pack(A, out)
    fast(*packed)
    assert not out.any() and (np.array(packed[1]) == A[:, ::-1]).all()
    assert all(again is first for again, first in zip(result.pack(*packed), packed))


@pytest.mark.parametrize("text", ["morton", "F", "C+16"])
def test_one_compilation_serves_every_shape(text):
    kernel = njit(mirror.py_func)
    result = result_for(kernel, ["A", "out"], text, (64, 64))
    for shape in [(64, 64), (65, 64), (2, 3), (300, 3), (3, 500), (129, 257)]:
        A, out = grid(shape), np.zeros(shape)
        result.wrap(kernel)(A, out)
        packed = result.pack(A, out * 0)
        kernel(*packed)
        assert (out == A[:, ::-1]).all() and (np.array(packed[1]) == out).all()
    assert len(kernel.signatures) == 1


def test_another_rank_is_refused_by_pack_and_runs_plain_in_wrap():
    total = njit(lambda A: A.sum())
    result = result_for(total, ["A"], LAYOUTS[0])
    with pytest.raises(le.InputError, match="3 axes"):
        result.pack(np.ones((2, 2, 2)))
    assert result.wrap(total)(np.ones((2, 2, 2))) == 8


def test_what_a_kernel_wrote_before_it_raised_is_written_back():
    @njit
    def fails(A):
        A[1, 1] = -1
        raise ValueError("stop")

    A = grid()
    with pytest.raises(ValueError, match="stop"):
        result_for(fails, ["A"], LAYOUTS[0]).wrap(fails)(A)
    assert A[1, 1] == -1


def test_arguments_that_reach_unsupported_code_run_plain():
    @njit
    def sometimes(A, value=None):
        if value is not None:
            A.ravel()[5] = value

    A = grid()
    result_for(sometimes, ["A"], "F").wrap(sometimes)(A, 9.0)
    assert A[0, 5] == 9


def test_arrays_that_share_memory_are_not_split():
    @njit
    def bump(A, others):
        A[1, 1] += 1
        others[0][0, 1] += 2
        return A[1, 1]

    result = result_for(bump, ["A"], LAYOUTS[0])
    for holder in (tuple, typed.List):
        A = np.zeros(SHAPE)
        assert result.wrap(bump)(A, holder([A[1:]])) == 3 == A[1, 1]
        assert bump(*result.pack(A, holder([A[1:]]))) == 6 == A[1, 1]


@pytest.mark.slow
def test_explicit_signatures_still_fix_the_scalars_and_the_return_type():
    @njit("float64[:, :](float64[:, :], float32)")
    def scaled(A, factor):
        A[0, 0] = factor
        return A

    @njit("Tuple((float64[:, :], float32))(float64[:, ::1], float64)")
    def outer(A, factor):
        return scaled(A, factor), factor / 3

    for text in LAYOUTS:
        A, result = grid(), result_for(outer, ["A"], text)
        same, third = result.wrap(outer)(A, 0.1)
        assert same is A and A[0, 0] == np.float32(0.1) and third == outer(grid(), 0.1)[1]
        assert outer(*result.pack_for(outer, A, 0.2))[0][0, 0] == np.float32(0.2)


@pytest.mark.slow
def test_a_kernel_that_wants_a_literal():
    @njit
    def pick(A, n):
        return A[1, literally(n)]

    A = grid()
    assert result_for(pick, ["A"], LAYOUTS[0]).wrap(pick)(A, 3) == A[1, 3]
    assert le.evolve(pick, (A, 3), machine="zen3", generations=1).layouts.keys() == {"A"}


Pair = namedtuple("Pair", "first second")


@pytest.mark.parametrize("text", LAYOUTS)
@pytest.mark.slow
def test_arrays_in_tuples_lists_and_dicts(text):
    @njit
    def step(pair, frames, named, loose):
        pair.second[0][:] = pair.first + frames[0] + named["u"] + loose[1]
        frames[0], frames[1] = frames[1], frames[0]
        frames[0][0, 0] = -1
        named["v"] = named["u"]
        return frames

    def arguments():
        named = typed.Dict()
        named["u"] = grid(seed=4)
        frames = typed.List([grid(seed=2), grid((5, 6), 3)])
        return Pair(grid(), (grid(seed=1), 5)), frames, named, [grid(seed=5), grid(seed=6)]

    places = ["pair.first", "pair.second[0]", "frames[*]", "named[*]", "loose[*]"]
    result, ours, plain = result_for(step, places, text), arguments(), arguments()
    packed = result.pack(*ours)
    assert all(hasattr(a, "storage") for a in (packed[0].first, packed[1][1], packed[2]["u"], packed[3][0]))
    second = ours[1][1]
    assert result.wrap(step)(*ours) is ours[1] and ours[1][0] is second and ours[2]["v"] is ours[2]["u"]
    step(*plain), step(*packed)
    for args in (ours, packed):
        assert (np.array(args[0].second[0]) == plain[0].second[0]).all()
        assert (np.array(args[1][0]) == plain[1][0]).all()


@jitclass([("u", float64[:, ::1]), ("v", float64[:, :]), ("steps", int64)])
class Plate:
    def __init__(self, u, v):
        self.u, self.v, self.steps = u, v, 0

    @property
    def rows(self):
        return len(self.u)

    def advance(self):
        for j in range(self.u.shape[1]):
            self.v[1 : self.rows, j] = self.u[:-1, j]
        self.steps += 1


@njit
def advance(plate):
    plate.advance()
    return plate


@pytest.mark.slow
def test_a_jitclass_is_tuned_and_written_back(equal_timings):
    plate = Plate(grid(), grid(seed=1))
    assert le.evolve(advance, (plate,), generations=0).layouts.keys() == {"plate.u", "plate.v"}
    assert plate.steps == 0 and (plate.v == grid(seed=1)).all()
    fast = result_for(advance, ["plate.u", "plate.v"], LAYOUTS[0]).wrap(advance)
    assert fast(plate) is plate and plate.steps == 1 and (plate.v[1:] == grid()[:-1]).all()


@njit
def scratch(shape):
    work = np.full(shape, 2.5, np.float32)
    return work


@njit
def allocating(A):
    table, ones, spare = np.zeros(A.shape), np.ones(shape=A.shape, dtype=np.int16), np.empty_like(A)
    twin, turned, small = A.copy(), np.zeros_like(A.T), np.zeros(3)
    spare[:] = scratch(A.shape) + small[0]
    table[1:] += ones[1:] + twin[:-1] + turned.T[1:] + spare[1:]
    return table, table[2], turned


@pytest.mark.parametrize("text", LAYOUTS)
@pytest.mark.slow
def test_arrays_that_a_kernel_allocates_get_their_layouts_and_come_back_plain(text, monkeypatch):
    names = ("table", "ones", "spare", "twin", "turned")
    places = [*(f"allocating:{name}" for name in names), "scratch:work"]
    fast = result_for(allocating, places, text).wrap(allocating)
    for shape in (SHAPE, (33, 5)):
        ours, plain = fast(grid(shape)), allocating(grid(shape))
        for mine, theirs in zip(ours, plain):
            assert type(mine) is np.ndarray and mine.strides == theirs.strides and (mine == theirs).all()
        assert np.shares_memory(ours[0], ours[1])
    (compiled,) = fast._clones.root.overloads.values()
    kinds = compiled.type_annotation.typemap
    assert all(str(kinds[name]).startswith("packed") for name in names)
    assert not str(kinds["small"]).startswith("packed")


def test_a_call_that_packs_waits_for_a_running_call_that_does_not():
    A, started, release, order = np.zeros((4, 4)), threading.Event(), threading.Event(), []

    def slow_kernel(array):
        started.set(), release.wait(60), order.append("in place")

    def pack():
        with in_turn({"A": A}, ["A"]):
            order.append("packed")

    first, second = (
        threading.Thread(target=call_in_place, args=(slow_kernel, (A[1:],), {})),
        threading.Thread(target=pack),
    )
    first.start(), started.wait(60), second.start(), second.join(0.2)
    release.set(), first.join(), second.join()
    assert order == ["in place", "packed"]


@njit
def shuffle_parts(A, rows):
    A[1:, 3] = A[:-1, 3]
    A[:, 2] = A[::-1, 2]
    A[2, :] = A[:, 1]
    A[4] = A.T[0]
    A[rows, 5] = A[:, 5]


@pytest.mark.slow
@pytest.mark.parametrize("text", ["F", *LAYOUTS, "C+3"])
def test_an_assignment_reads_an_overlapping_source_first(text):
    expected, rows = grid((6, 6)), np.array([5, 0, 1, 2, 3, 4])
    packed = le.Layout.parse(text, (6, 6)).pack(expected)
    shuffle_parts.py_func(expected, rows)
    shuffle_parts(packed, rows)
    np.testing.assert_array_equal(np.array(packed), expected)


@pytest.mark.slow
@pytest.mark.parametrize("text", ["F", "C+3", LAYOUTS[0]])
def test_pack_for_a_signature_with_any_strides(text):
    @njit(["float64(float64[:, :], int64)", "float32(float32[:, :], int64)"])
    def pick(A, j):
        return A[1, j]

    A = grid()
    for other in (text, "F+5"):
        result = result_for(pick, ["A"], other)
        assert pick(*result.pack_for(pick, A, np.int32(2))) == result.wrap(pick)(A, 2) == A[1, 2]
    view = result.pack(A, 0)[0][::2]
    le.prepare(pick, view, 2)
    assert pick(view, 2) == A[2, 2] and pick(*result.pack(A, 2)) == A[1, 2]
    assert pick(A, 3) == A[1, 3] and pick(A.T, 3) == A[3, 1]


def in_tiles(kernel, *places):
    return result_for(kernel, places, "1,0,1,0/C").wrap(kernel)


@pytest.mark.slow
def test_new_typed_containers_come_back_plain():
    @njit
    def collect(A):
        table = np.ones((2, 3))
        none = typed.List([table])
        none.clear()
        return {1: table}, typed.List([A[1]]), none

    A = grid()
    tables, rows, none = in_tiles(collect, "A", "collect:table")(A)
    none.append(np.zeros((1, 1)))
    rows[0][0] = -1
    assert A[1, 0] == -1 and tables[1].tolist() == [[1] * 3] * 2


@pytest.mark.slow
def test_an_empty_list_beside_lists_of_arrays():
    @njit
    def mark(lists):
        lists[1][0][0, 0] = -1

    A = grid()
    in_tiles(mark, "lists[*][*]")(typed.List([typed.List.empty_list(float64[:, ::1]), typed.List([A])]))
    assert A[0, 0] == -1


def test_a_function_with_a_signature_as_an_argument():
    last = njit("float64(float64[:])")(lambda row: row[-1])
    assert in_tiles(njit(lambda A, f: f(A[1])), "A")(grid(), last) == grid()[1, -1]


def test_a_wrapped_generator_writes_to_the_callers_array():
    @njit
    def marks(A):
        A[1, 1] = -1
        yield 0

    A = grid()
    assert [*in_tiles(marks, "A")(A)] == [0] and A[1, 1] == -1


@pytest.mark.slow
def test_a_call_that_runs_plain_keeps_no_array_alive():
    fast, A = in_tiles(njit(lambda A: A.ravel()[3]), "A"), grid()
    watched = weakref.ref(A)
    assert fast(A) == A[0, 3]
    del A
    gc.collect()
    assert watched() is None


@pytest.mark.slow
def test_a_list_in_lane_tiles_may_hold_arrays_that_are_too_short_for_one():
    @njit
    def totals(frames):
        return [frame[len(frame) - 1, 1] for frame in frames]

    frames = typed.List([np.arange(3.0 * rows).reshape(rows, 3) for rows in (64, 5, 40)])
    result = made_up_result(
        {"frames[*]": le.Layout.parse("0,0,0,0,0/C", (64, 3))}, "totals", "float64", ("frames",)
    )
    (packed,) = result.pack(frames)
    assert hasattr(packed[1], "unpack") and totals(packed) == [190, 13, 118]
