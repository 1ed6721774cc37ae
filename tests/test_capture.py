"""`with le.capture()`: what it counts, what it keeps, and which buffers it ties."""

import math
import sys
import threading
import tracemalloc

import numpy as np
import pytest
from numba import float64, njit
from numba.core.registry import CPUDispatcher
from numba.experimental import jitclass

import layoutevo as le
from layoutevo.capturing import watching
from layoutevo.pipeline.binding import from_captured
from tests.support import import_file


@njit
def add(source, target, step=0):
    for i, j in np.ndindex(source.shape):
        target[j, i] += source[i, j] + step


@njit
def subtract(source, target):
    for i, j in np.ndindex(source.shape):
        target[j, i] -= source[i, j]


@njit
def square(x):
    return x * x


def grids(count, n=40):
    return [np.full((n, n), float(k + 1)) for k in range(count)]


def with_equal_times(captured):
    for series in captured.series:
        for tally in (series, *series.samples.values()):
            tally.seconds = 1.0
    return captured


def test_calls_are_counted_and_their_first_inputs_kept_and_nothing_is_left_behind():
    u, v = grids(2)
    with le.capture() as captured:
        for _ in range(5):
            add(u, target=v)
        assert square(3) == 9
    add(u, v)
    assert [(series.name, series.count) for series in captured.series] == [("add", 5), ("square", 1)]
    (call,) = [call for call in with_equal_times(captured).calls if call.kernel is add]
    assert call.weight == 5 and (call.args[1] == 2).all() and (v == 8).all()
    assert "__call__" not in vars(CPUDispatcher) and "source 40×40 float64" in repr(captured)


def test_evolve_takes_a_capture_and_buffers_that_swap_share_a_layout():
    u, v = grids(2)
    with le.capture() as captured:
        for step in range(4):
            (add if step % 2 else subtract)(u, v)
            u, v = v, u
    result = le.evolve(with_equal_times(captured), machine="zen3", generations=1)
    assert result.ties == (("source", "target"),) and [call.weight for call in result.calls] == [2, 2]
    expected = v + u.T
    result.wrap(add)(u, v)
    assert (v == expected).all()


def test_separate_arrays_under_one_parameter_name_stay_separate():
    a, b, c, d = grids(4)
    with le.capture() as captured:
        add(a, b), subtract(c, d)
    program = from_captured(with_equal_times(captured))
    assert len(program.buffers) == 4 and not program.ties and not program.aliases


def test_parts_of_an_array_overlap_only_within_a_call():
    u, v, w = grids(3)
    with le.capture() as captured:
        add(u[1:-1, 1:-1], v[2:, 2:]), subtract(u, w), add(w[:9, :9], w[1:10, 1:10])
    program = from_captured(with_equal_times(captured))
    assert set(program.aliases) == set(program.steps[2].arrays.values())
    assert any({program.steps[n].arrays["source"] for n in (0, 1)} <= {*tie} for tie in program.ties)


def test_memory_does_not_grow_with_the_length_of_the_run():
    def kept(steps):
        tracemalloc.start()
        with le.capture() as captured:
            for step in range(steps):
                add(*grids(2, 30 + step % 50), step)
        size = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
        assert captured.count == steps
        return size

    add(*grids(2), 1)
    assert kept(3000) < 1.2 * kept(300)


def test_a_limit_ends_the_watch_and_not_the_block():
    u, v = grids(2)
    with le.capture(calls=3) as captured:
        for _ in range(10):
            add(u, v)
    assert (captured.count, captured.series[0].count, captured.was_stopped, v[0, 0]) == (3, 3, True, 12)


def test_many_brief_calls_on_several_threads_are_all_made(monkeypatch):
    monkeypatch.setattr(watching, "_BRIEF_SECONDS", math.inf)  # on a loaded machine too
    arrays = [grids(2, 3) for _ in range(3)]
    add(*grids(2, 3))
    with le.capture() as captured:
        threads = [threading.Thread(target=lambda p=pair: [add(*p) for _ in range(2000)]) for pair in arrays]
        [thread.start() for thread in threads], [thread.join() for thread in threads]
        assert sum(square(2) for _ in range(2000)) == 8000
    assert all((v == 2002).all() for _, v in arrays) and type(square) is CPUDispatcher
    assert captured.series[0].count == pytest.approx(6000, rel=0.05)


def test_an_empty_or_nested_capture_is_refused():
    with le.capture() as captured, pytest.raises(le.InputError, match="already"), le.capture():
        pass
    with pytest.raises(le.InputError, match="No numba function"):
        le.evolve(captured)


def test_a_jitclass_and_an_exports_arrays_pass_through(tmp_path):
    @jitclass([("u", float64[:, :])])
    class Holder:
        def __init__(self, u):
            self.u = u

    (tmp_path / "exported.py").write_text(le.source_code(le.load("transpose/zen3"), "python"))
    first, (u, v) = njit(lambda holder, /: holder.u[0, 0]), grids(2)
    packed, holder = import_file(tmp_path / "exported.py").pack_A(v), Holder(u)
    with le.capture() as captured:
        holder.u = v
        assert first(holder) == 2
        add(u, packed)
        assert (packed.unpack() == 3).all()
    assert [series.obstacle for series in captured.series] == ["", "its arrays are packed already"]
    assert [*from_captured(with_equal_times(captured)).buffers] == ["holder.u"]


def test_a_broken_numba_cuda_does_not_stop_a_capture_on_the_cpu(monkeypatch):
    monkeypatch.setitem(sys.modules, "numba.cuda", None)  # which makes its import raise
    with le.capture() as captured:
        njit(lambda a: a[0])(np.ones(3))
    assert captured.count == 1
