"""Wrapped calls on memory that other threads, other processes or other addresses reach too."""

import ctypes
import multiprocessing
import os
import threading
from multiprocessing.shared_memory import SharedMemory

import numpy as np
import pytest
from numba import njit, objmode

from layoutevo.autotune import store
from layoutevo.backends.numba_cpu.concurrency import in_turn, may_wait
from layoutevo.backends.numba_cpu.packer import PACKER
from layoutevo.layout import Layout
from layoutevo.pipeline.sources import program_of
from layoutevo.program.fingerprint import Reach
from layoutevo.program.spans import Span, overlapping
from tests.test_wrap import LAYOUTS, SHAPE, grid, result_for

FORK = multiprocessing.get_context("fork")


@pytest.mark.parametrize("text", [*LAYOUTS, "F", "skew=1+0/C"])
def test_only_what_changed_in_the_copy_is_stored(text):
    A, expected = grid(), grid()
    A[3, 3] = expected[3, 3] = np.nan
    A[5, 5] = 0.0
    with PACKER.for_one_call({"A": Layout.parse(text, SHAPE).scheme}, {"A": A}) as copies:
        copies.arguments["A"][:, 0] = expected[:, 0] = -1
        copies.arguments["A"][5, 5] = expected[5, 5] = -0.0
        A[2:4, 1:] = expected[2:4, 1:] = 7
    assert A.tobytes() == expected.tobytes()


def test_another_field_of_the_same_record_keeps_what_others_wrote():
    P = np.zeros(9, [("x", "f4"), ("k", "u1")])
    with PACKER.for_one_call({"P": Layout.parse("C@x|k", (9,)).scheme}, {"P": P}) as copies:
        copies.arguments["P"]["x"][:] = 1
        P["k"] = 2
    assert P.tolist() == [(1, 2)] * 9


@njit
def bump(A, B):
    for _ in range(3):
        A[1, 1] = B[1, 1] + 1
    return B[1, 1]


@pytest.fixture(params=["file", "shared memory"])
def mapped_twice(request, tmp_path):
    if request.param == "file":
        yield [np.memmap(tmp_path / "grid", float, mode, shape=SHAPE) for mode in ("w+", "r")]
        return
    first = SharedMemory(create=True, size=grid().nbytes)
    blocks = first, SharedMemory(first.name)
    yield [np.ndarray(SHAPE, float, block.buf) for block in blocks]
    first.unlink()


def test_two_maps_of_the_same_memory_are_not_split(mapped_twice):
    for places in (["A", "B"], ["B"]):
        result = result_for(bump, places, LAYOUTS[0])
        mapped_twice[0][:] = 0
        assert result.wrap(bump)(*mapped_twice) == 3 and bump(*result.pack(*mapped_twice)) == 6


def test_tuning_leaves_two_maps_of_the_same_memory_as_they_are(mapped_twice):
    assert program_of(bump, mapped_twice, None).aliases == {"A": ("B",), "B": ("A",)}


def test_parts_of_a_file_that_lie_apart_are_packed(tmp_path):
    np.zeros(4096).tofile(tmp_path / "grids")
    maps = [np.memmap(tmp_path / "grids", float, "r+", offset, SHAPE) for offset in (0, 8192)]
    assert all(hasattr(one, "storage") for one in result_for(bump, ["A", "B"], "F").pack(*maps))


def test_overlapping_spans_against_all_pairs():
    rng = np.random.default_rng(0)
    for _ in range(50):
        spans = [Span(low, low + rng.integers(1, 9), rng.choice(["", "a"])) for low in rng.integers(0, 40, 8)]
        expected = {
            frozenset((m, n))
            for m, one in enumerate(spans)
            for n, other in enumerate(spans[:m])
            if one.file == other.file and one.low < other.high and other.low < one.high
        }
        assert {*map(frozenset, overlapping((span, n) for n, span in enumerate(spans)))} == expected


pause = ctypes.CDLL(None).usleep
pause.argtypes, pause.restype = [ctypes.c_uint], ctypes.c_int


@njit(nogil=True)
def handshake(A, me):
    A[0, me] = 1
    for _ in range(120_000):
        if A[0, 1 - me]:
            A[1, me] = 1
            break
        pause(1000)


@pytest.mark.parametrize("worker", [threading.Thread, FORK.Process])
def test_kernels_that_wait_for_each_other_see_each_others_writes(worker):
    fast = result_for(handshake, ["A"], LAYOUTS[0]).wrap(handshake)
    A = (
        np.zeros(SHAPE)
        if worker is threading.Thread
        else np.frombuffer(FORK.RawArray("d", 560)).reshape(SHAPE)
    )
    handshake(np.ones(SHAPE), 0)
    workers = [worker(target=fast, args=(A, me)) for me in (0, 1)]
    [one.start() for one in workers], [one.join() for one in workers]
    assert A[:2, :2].all()


def test_which_kernels_may_wait():
    def spins(A):
        while not A[0]:
            A[1] += 1

    def leaves_early(A):
        for _ in range(9):
            if A[0]:
                return

    def calls_python(A):
        with objmode():
            print(A)

    def counts(A):
        for i in range(9):
            for j in range(i):
                A[j] += np.sqrt(i) if A[0] else bump(A, A)

    spinning = njit(spins)
    waiting = spins, leaves_early, calls_python, lambda A: spinning(A), lambda A: pause(1)
    assert all(may_wait(Reach(njit(one))) for one in waiting) and not may_wait(Reach(njit(counts)))


def test_a_forked_child_holds_none_of_our_locks(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    A, holding, forked, (done, tell) = grid(), threading.Event(), threading.Event(), os.pipe()

    def hold():
        with store.alone(), in_turn({"A": A}, ["A"]):
            holding.set(), forked.wait(60)

    def take():
        with store.alone(), in_turn({"A": A}, ["A"]):
            os.write(tell, b"taken")

    holder, child = threading.Thread(target=hold), FORK.Process(target=take, daemon=True)
    holder.start(), holding.wait(60), child.start(), forked.set(), holder.join(), child.join(30)
    assert child.exitcode == 0 and os.read(done, 5) == b"taken"
