"""The verdict's rules, on made-up timings, and the output check, on real kernels."""

import math
import threading
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
from numba import njit
from numpy.lib.array_utils import byte_bounds
from scipy import stats

import layoutevo as le
from layoutevo.backends.copies import copy_arguments
from layoutevo.backends.interface import Unusable
from layoutevo.backends.numba_cpu.running import KernelThread
from layoutevo.backends.registry import open_runner
from layoutevo.candidate import Candidate
from layoutevo.measure import statistics
from layoutevo.measure.bench import Bench
from layoutevo.measure.check import Check, WrongOutput
from layoutevo.measure.drift import paces
from layoutevo.measure.race import Race
from layoutevo.measure.reference import Reference
from layoutevo.measure.repeating import settle
from layoutevo.pipeline.budget import Budget
from layoutevo.pipeline.proving import decide
from layoutevo.pipeline.sources import program_of
from layoutevo.program.obstacle import ObstacleKind
from tests.scripted_clock import counted_clock


def test_kernels_share_a_thread_that_keeps_no_arrays_and_ends_with_its_owner():
    owner, arrays = KernelThread(), [np.ones(3)]
    thread, array = owner.run("k", threading.current_thread, 60), weakref.ref(arrays[0])
    assert owner.run("k", arrays.pop().sum, 60) == 3
    assert owner.run("k", threading.current_thread, 60) is thread is not threading.current_thread()
    assert array() is None
    del owner
    thread.join(60)
    assert not thread.is_alive()


@pytest.mark.slow
def test_timed_arrays_lie_far_enough_apart_for_a_stencil_to_stay_vectorised():
    program = program_of("jacobi2d", (), None, 512)
    runner, (step,) = open_runner(program, True, 60), program.steps
    for plan in ({}, dict.fromkeys("AB", le.Layout.parse("F", (512, 512)))):
        for array in runner.prepare(step, plan).arguments.values():
            owner = storage = getattr(array, "storage", array)
            while owner.base is not None:
                owner = owner.base
            (low, high), (start, end) = byte_bounds(storage), byte_bounds(owner)
            assert min(low - start, end - high) >= 16 * 512 * array.itemsize


def test_students_t_is_scipys():
    assert all(statistics.student(n) == pytest.approx(stats.t.ppf(0.975, n), rel=2e-3) for n in range(1, 40))


@pytest.mark.parametrize("pairs", [3, 6, 20])
def test_intervals_cover_the_truth_19_times_in_20(pairs):
    rng = np.random.default_rng(0)
    found = [
        statistics.paired(2 * rng.lognormal(0, 0.1, pairs), rng.lognormal(0, 0.1, pairs)) for _ in range(1000)
    ]
    assert 0.92 < np.mean([one.low < 2 < one.high for one in found]) < 0.98


@pytest.fixture(autouse=True)
def steady_clock(monkeypatch):
    """A comparison takes fewer pairs once it has been slow."""
    counted_clock(monkeypatch.setattr)


def race_of(seconds, noise, seed=0, load=lambda: 1):
    """A race whose hardware takes `seconds[text]` for each layout, with noise."""
    rng = np.random.default_rng(seed)
    bench = SimpleNamespace(
        program=program_of("transpose", (), None, 64),
        sample=lambda plan, rewrites: (seconds[str(plan.get("A", "C"))] * rng.lognormal(0, noise) * load(),),
        packing_seconds=lambda plan: (3.0, 2.0),
        check="",
        runner=SimpleNamespace(compiling=0, is_compiled=bool),
    )
    bench.as_called = bench
    race = Race(bench, lambda *_: None)
    race.wall_seconds = lambda *candidates: 0.01 * len(candidates)  # the real clock would sway the order
    for text in [*seconds][1:]:
        race.try_out(race.enter(Candidate(text, {"A": le.Layout.parse(text, (64, 64))})))
    settle(race, lambda option: option.promise > 0.005)
    found = decide(race, Budget(0, math.inf).for_race(race), None)
    race.winner = found.winner
    return race, found.proof


@pytest.mark.slow
def test_the_best_of_many_equals_is_not_called_a_gain():
    seconds = {"C": 1.0} | {f"C+{n}": 1.0 for n in range(1, 20)}
    proofs = [race_of(seconds, 0.1, seed)[1] for seed in range(60)]
    assert not any(statistics.clears(proof.speedup) for proof in proofs)
    assert np.mean([proof.speedup.value for proof in proofs]) == pytest.approx(1, abs=0.025)


def switching_load(seed, slowdown=1.8):
    """A neighbour that comes and goes, and stays for about five timings."""
    rng, state = np.random.default_rng(seed), [False]

    def load():
        state[0] ^= rng.random() < 0.2
        return slowdown if state[0] else 1

    return load


@pytest.mark.slow
def test_a_gain_is_found_under_a_load_that_comes_and_goes():
    seconds = {"C": 1.0} | {f"C+{n}": 1 / 1.3 if n == 7 else 1.0 for n in range(1, 15)}
    races = [race_of(seconds, 0.02, seed, switching_load(seed)) for seed in range(40)]
    found = [proof for race, proof in races if proof.shows_gain and race.winner.label == "C+7"]
    assert len(found) >= 38
    assert np.median([proof.speedup.value for proof in found]) == pytest.approx(1.3, abs=0.02)


@pytest.mark.slow
def test_no_gain_is_claimed_under_a_load_that_comes_and_goes():
    seconds = {"C": 1.0} | {f"C+{n}": 1.0 for n in range(1, 15)}
    assert not any(race_of(seconds, 0.02, seed, switching_load(seed))[1].shows_gain for seed in range(40))


def test_paces_see_through_a_machine_that_slows_down():
    true = np.array([1, 0.8, 1.2, 0.7, 1.1])
    owners = [0, 1, 0, 2, 0, 0, 3, 0, 4, 0]
    found = paces(owners, true[owners] * np.repeat([1, 2], 5))
    np.testing.assert_allclose(found / found[0], true, rtol=0.03)


def test_a_real_gain_under_3_percent_is_not_enough():
    assert not statistics.clears(race_of({"C": 1.0, "F": 0.98}, 0.001)[1].speedup)


def test_losers_drop_out_and_ties_go_to_the_simplest():
    race, proof = race_of({"C": 2.0, "1,0,1,0/C": 0.995, "F": 1.0, "C+16": 1.9}, 0.001)
    assert race.leader().label == "F" and statistics.clears(proof.speedup) and proof.break_even in (5, 6)
    assert len(race.candidates[3].seconds) == 1


def test_a_layout_that_changes_the_answer_is_rejected(monkeypatch):
    runner = open_runner(program_of("transpose", (), None, 40), True, 60)
    prepare, bench = runner.prepare, Bench(runner)
    bench.sample({})

    def spoiled(step, plan):
        trial = prepare(step, plan)
        trial.arguments["A"][3, 5] += bool(plan)
        return trial

    monkeypatch.setattr(runner, "prepare", spoiled)
    with pytest.raises(Unusable, match="A came out different") as caught:
        bench.sample({"A": le.Layout.parse("F", (40, 40))})
    assert caught.value.obstacle.kind == ObstacleKind.WRONG_OUTPUT


def test_the_reference_keeps_no_output_until_one_differs():
    given, reruns = {"A": np.zeros((3, 3)), "B": np.ones(2)}, []

    def run(**changes):
        return {"A": np.arange(9.0).reshape(3, 3), "B": np.ones(2), "n": np.asarray(4)} | changes

    def reference():
        return Reference(given, run(), "", lambda: reruns.append(1) or run())

    first = run()
    kept, fresh = weakref.ref(first["A"]), Reference(given, first, "", None)
    del first
    fresh.verify(run())
    assert kept() is None and fresh.changed == {"A", "n"}
    reference().verify(run(A=np.asfortranarray(run()["A"])))
    assert reruns == [1]
    for wrong in ({"A": run()["A"].T}, {"B": np.zeros(2)}, {"n": np.asarray(5)}, {"more": np.ones(1)}):
        with pytest.raises(WrongOutput):
            reference().verify(run(**wrong))


def test_rounding_is_tolerated_only_with_a_reason():
    exact = np.array([1.0, 0.0, np.nan])
    nudged = {"A": exact + np.array([1e-15, 0, 0])}
    for outputs in (nudged, {"A": np.array([1.0, -0.0, np.nan])}):
        with pytest.raises(WrongOutput):
            Check({"A": exact}, "", lambda: {"A": exact}).verify(outputs)
    for flag, again, reason in (("fastmath", {"A": exact}, "uses fastmath"), ("", nudged, "two runs")):
        check = Check({"A": exact}, flag, lambda again=again: again)
        check.verify(nudged)
        assert reason in check.description
        with pytest.raises(WrongOutput):
            check.verify({"A": exact + 1e-6})


def test_slow_pairs_go_on_while_a_real_gain_is_still_in_doubt():
    given, faster = [1.0, 1.08, 0.95], [0.87, 0.86, 0.88]
    assert not statistics.clears(statistics.paired(given, faster))
    assert not statistics.is_enough(given, faster, 60, thorough=False)
    assert statistics.is_enough(given * 6, faster * 6, 60, thorough=False)


@pytest.mark.parametrize(("in_the_system", "expected"), [(0.0, 0.4), (0.3, 0.1)])
def test_a_first_call_that_waited_for_the_system_is_no_timing(monkeypatch, in_the_system, expected):
    times, clock = iter([0.4, *[0.1] * 1000]), iter([0, in_the_system])
    runner = open_runner(program_of(njit(lambda A: A.sum()), (np.ones((40, 40)),), None), True, 60)
    monkeypatch.setattr(type(runner.prepare(runner.program.steps[0], {})), "call", lambda _: next(times))
    monkeypatch.setattr("layoutevo.measure.bench._system_seconds", lambda: next(clock))
    assert Bench(runner).sample({}) == (expected,)


@pytest.mark.parametrize("cut", [100, 512, 1000])
def test_copies_of_neighbours_in_one_page_keep_their_values_and_their_overlaps(cut):
    memory = np.arange(2000.0)
    given = {"reversed": memory[:cut][::-1], "last": memory[cut - 1 : cut], "rest": memory[cut:]}
    copies = copy_arguments(given)
    assert all((copies[name] == given[name]).all() for name in given)
    assert all((copies[name].ctypes.data - given[name].ctypes.data) % 4096 == 0 for name in given)
    assert np.shares_memory(copies["reversed"], copies["last"]) and not np.shares_memory(
        memory, copies["last"]
    )
