"""Whole timed runs on a scripted clock: what is tried, what wins, and what the result then says."""

import gc
import math
import weakref
from pathlib import Path

import numpy as np
import pytest
from numba import float64, njit
from numba.experimental import jitclass

import layoutevo as le
from layoutevo.backends.interface import Unusable
from layoutevo.measure.bench import Bench
from layoutevo.pipeline.budget import Budget, RaceBudget
from layoutevo.pipeline.journal import Journal
from layoutevo.program.obstacle import ObstacleKind
from layoutevo.report import wording
from layoutevo.report.steps import next_steps
from layoutevo.report.summary import summary_of
from layoutevo.result.conflicts import conflict_evidence
from tests.scripted_clock import likes_padded_rows, likes_tiles, simulate

QUICK = {"generations": 1, "budget": 3000, "machine": "zen3", "measure": True}


@njit
def mix(P, Q, out):
    for i in range(out.shape[0]):
        for j in range(out.shape[1]):
            out[i, j] = P[i, j] - 2 * Q[i, j]


def arrays(rows=40, columns=48):
    rng = np.random.default_rng(0)
    return rng.random((rows, columns)), rng.random((rows, columns)), np.zeros((rows, columns))


def kinds(step, plan):
    """For each array: C if it is as given; else F, padded, tiled, or copied where its tile does not fit."""

    def kind(layout):
        rows, columns = layout.shape
        if layout.groups and not layout.tile:
            return "merged"
        return {(columns, 1): "copied", (1, rows): "F", None: "tiled"}.get(layout.strides, "padded")

    layouts = step.layouts(plan)
    return {place: kind(layouts[place]) if place in layouts else "C" for place in step.arrays}


@pytest.fixture
def hardware(monkeypatch):
    """Say how long a call takes. With `real`, the kernel is also compiled, run and checked."""
    run_really, timed = Bench._sample, []

    def script(seconds, real=False, cost=lambda plan: 1.0):
        def sample(bench, step, plan):
            if real:
                run_really(bench, step, plan)
            timed.append(plan)
            return seconds(kinds(step, plan), step.buffers[next(iter(step.buffers))].shape)

        monkeypatch.setattr(Bench, "_sample", sample)
        simulate(monkeypatch.setattr, cost, 3 if real else 40)  # each new plan costs a compilation
        if not real:
            monkeypatch.setattr(Bench, "packing_seconds", lambda bench, plan: (1.0, 1.0))
        return timed

    return script


@pytest.mark.slow
def test_a_real_run_reaches_switch_and_its_wrapped_kernel_is_right(hardware, monkeypatch):
    hardware(lambda kind, shape: 0.25 if kind["out"] == "tiled" else 1, real=True, cost=likes_tiles)
    benches, start = [], Bench.__init__
    monkeypatch.setattr(
        Bench, "__init__", lambda b, *args, **how: benches.append(weakref.ref(b)) or start(b, *args, **how)
    )
    given = arrays()
    gc.disable()
    try:
        result = le.evolve(mix, given, arrays="out", **QUICK)
        assert benches[0]() is None, "a reference cycle holds the bench's copies"
    finally:
        gc.enable()
    assert result.verdict == "switch" and result.speedup == pytest.approx(4) and not given[2].any()
    assert result.layouts["out"].strides is None and result.proof.check == "bit for bit"
    assert "at 40×48" in result.sentence
    for P, Q, out in (arrays(), arrays(23, 70)):
        result.wrap(mix)(P, Q, out)
        np.testing.assert_array_equal(out, P - 2 * Q)


def test_equal_timings_keep_the_layout(hardware):
    hardware(lambda kind, shape: 1)
    result = le.evolve(mix, arrays(), **QUICK)
    assert (result.verdict, result.speedup, result.untried, result.best_strided) == ("keep", 1, (), None)


def test_orders_that_gain_only_together_are_found_and_an_idle_change_is_left_out(hardware):
    hardware(lambda kind, shape: 0.125 if kind["P"] == kind["Q"] == "F" else 1)
    result = le.evolve(mix, arrays(), family="strided", **QUICK)
    assert result.recommended.layouts == {"P": "F", "Q": "F"} and result.speedup == pytest.approx(8)
    assert all(row.is_strided for row in result.candidates + result.ranking)
    numpy = summary_of(result, Path())["numpy"]
    assert numpy["speedup"]["value"] == pytest.approx(8)
    assert numpy["code"] == ["P = np.asfortranarray(P)", "Q = np.asfortranarray(Q)"]


@pytest.mark.slow
def test_an_allocated_array_is_tuned_and_gets_a_patch(hardware):
    @njit
    def tabulate(n):
        table = np.zeros((n, n + 8))
        for j, i in np.ndindex(n + 8, n):
            table[i, j] = i
        return table[3, 4]

    hardware(lambda kind, shape: 0.5 if "F" in kind.values() else 1)
    result = le.evolve([le.Call(tabulate, (40,)), le.Call(tabulate, (64,))], **QUICK)
    assert "-        table = np.zeros((n, n + 8))" in result.patch.splitlines()
    assert len(result.proof.sizes) == 2 and result.wrap(tabulate)(9) == 3


def test_a_change_that_brings_nothing_is_pruned_from_tiles(hardware):
    hardware(lambda kind, shape: 0.5 if kind["Q"] == "tiled" else 1)
    assert le.evolve(mix, arrays(64, 64), **QUICK).recommended.plan.keys() == {"Q"}


@pytest.mark.parametrize(("tiled", "winner"), [(0.485, "F"), (0.46, "tiled")])
def test_tiles_must_beat_the_best_strided_plan_by_5_percent(hardware, tiled, winner):
    hardware(lambda kind, shape: {"F": 0.5, "tiled": tiled}.get(kind["P"], 1))
    result = le.evolve(mix, arrays(64, 64), arrays="P", **QUICK)
    assert result.verdict == "switch" and result.recommended.is_strided == (winner == "F")
    assert result.best_strided.layouts == {"P": "F"} and result.best_strided.speedup.value == pytest.approx(2)


def test_tiles_must_beat_the_arrays_as_given_by_5_percent_too(hardware):
    hardware(lambda kind, shape: {"C": 1, "tiled": 0.96}.get(kind["P"], 2), cost=likes_tiles)
    result = le.evolve(mix, arrays(64, 64), arrays="P", **QUICK)
    assert result.verdict == "keep" and "5% that new subscripts or loops must gain" in result.sentence


@pytest.mark.slow
def test_several_sizes_share_a_scheme_and_each_has_its_proof(hardware, tmp_path):
    def seconds(kind, shape):
        large = shape == (96, 64)
        return {"C": 1, "F": 0.5, "tiled": 0.1 if large else 1.5}.get(kind["P"], 1.5) * (100 if large else 1)

    hardware(seconds)
    calls = [le.Call(mix, arrays()), le.Call(mix, arrays(96, 64))]
    result = le.evolve(calls, arrays="P", **QUICK)
    assert result.arrays.keys() == {"P", "Q", "out"} and result.verdict == "switch"
    assert [size.shape for size in result.proof.sizes] == [(40, 48), (96, 64)]
    assert min(size.speedup.value for size in result.proof.sizes) == pytest.approx(2)
    assert "at 40×48 and 96×64" in result.sentence
    result.save(tmp_path / "r.json")
    assert le.load(tmp_path / "r.json") == result


@pytest.mark.slow
def test_a_gain_at_one_size_does_not_hide_a_loss_at_another(hardware):
    hardware(
        lambda kind, shape: (100 if kind["A"] == "C" else 10) if shape == (96, 96) else 1 + (kind["A"] != "C")
    )
    result = le.evolve("transpose", shape=["64", "96"], **QUICK)
    assert result.verdict == "keep" and result.proof.speedup.value > 8
    assert "0.50× (0.50 to 0.50) at 64×64" in result.sentence
    alone = le.evolve("transpose", shape=96, **QUICK)
    again = le.validate(alone, shape=[(96, 96), (64, 64)], budget=100)
    assert alone.verdict == "switch" and again.verdict == "keep"
    assert [size.is_loss for size in again.sizes] == [False, True]


@pytest.mark.slow
@pytest.mark.parametrize(("padded", "is_cure"), [(0.3, True), (1, False)])
def test_a_gain_that_padding_gives_is_called_a_cure_for_conflicts(hardware, padded, is_cure):
    hardware(lambda kind, shape: {"padded": padded, "F": 0.25}.get(kind["P"], 1), cost=likes_padded_rows)
    result = le.evolve(mix, arrays(), arrays="P", **QUICK)
    assert conflict_evidence(result).by_timing == is_cure
    assert any("may not carry" in line for line in wording.details(result)) == is_cure


def test_a_hot_array_out_of_reach_leaves_the_verdict_undecided(hardware):
    hardware(lambda kind, shape: 1)
    P, _, out = arrays()
    result = le.evolve(mix, (P, P[::-1], out), **QUICK)
    assert (result.verdict, result.speedup) == ("undecided", 1)
    assert "P stays as it is: it shares memory with Q" in result.sentence
    assert le.evolve(mix, (P, P[::-1], out), arrays="out", **QUICK).verdict == "keep"


def test_a_cold_or_tiny_array_out_of_reach_does_not(hardware):
    @njit
    def mostly_one(A, cold, same, tiny, again):
        for _ in range(20):
            for i, j in np.ndindex(A.shape):
                A[i, j] += tiny[0, 1] + again[1, 0]
        cold[0, 0] = same[1, 1]

    hardware(lambda kind, shape: 1)
    (A, cold, _), tiny = arrays(), np.ones((2, 2))
    result = le.evolve(mostly_one, (A, cold, cold, tiny, tiny), **QUICK)
    assert result.verdict == "keep" and result.notes[0].startswith("cold stays as it is")


def test_records_are_out_of_reach_of_the_strided_family(equal_timings):
    @njit
    def drift(P):
        for p in P:
            p.x += p.v

    result = le.evolve(drift, (np.zeros(1000, [("x", "f8"), ("v", "f8")]),), family="strided", **QUICK)
    assert result.verdict == "undecided" and "P stays as it is" in result.sentence


@pytest.mark.slow
def test_a_baseline_that_was_never_timed_leaves_the_verdict_undecided(hardware, monkeypatch):
    def seconds(kind, shape):
        if "tiled" in kind.values():
            raise Unusable("it needs more memory than is free", ObstacleKind.MEMORY)
        return 1

    hardware(seconds)
    result = le.evolve(mix, arrays(), **QUICK)
    assert result.verdict == "undecided" and "not timed: it needs more memory" in result.sentence
    hardware(lambda kind, shape: 1)
    monkeypatch.setattr(RaceBudget, "has_room", lambda *_: False)
    result = le.evolve(mix, arrays(), **QUICK)
    assert result.verdict == "undecided" and "the budget ran out" in result.sentence


def test_a_baseline_of_many_times_the_memory_is_replaced_by_the_nearest_allowed(hardware):
    timed = hardware(lambda kind, shape: 1)
    result = le.evolve("transpose", shape=1025, dtype="float64", **QUICK | {"generations": 0})
    assert max(layout.overhead for plan in timed for layout in plan.values()) <= 1.25
    (morton,) = [row for row in result.candidates if row.label == "Morton"]
    assert result.verdict == "keep" and not morton.is_strided


def test_a_plan_that_met_a_slow_spell_is_recalled(hardware):
    spell = iter([1.45])
    hardware(lambda kind, shape: 0.8 * next(spell, 1) if kind["P"] == "F" else 1)
    result = le.evolve(mix, arrays(), arrays="P", family="strided", **QUICK)
    assert result.recommended.layouts == {"P": "F"} and result.speedup == pytest.approx(1.25)


def test_the_hardware_picks_a_small_tile_that_the_simulation_cannot_tell_from_others(monkeypatch):
    @njit
    def sweep(A):
        for k, j, i in np.ndindex(A.shape):
            A[i, j, k] += A[k, i, j]

    def sample(bench, step, plan):
        tile = plan["A"].tile if plan else ()
        return 0.8 if len(tile) > 12 else 0.7 if len(tile) < 6 and len(set(tile)) == 3 else 1

    monkeypatch.setattr(Bench, "_sample", sample)
    monkeypatch.setattr(Bench, "packing_seconds", lambda bench, plan: (1.0, 1.0))
    simulate(monkeypatch.setattr, lambda plan: 0.8 if plan and len(set(plan["A"].tile)) == 3 else 1)
    result = le.evolve(sweep, (np.zeros((48, 48, 48), np.float32),), **QUICK)
    assert not next(row for row in result.candidates if row.label == "Morton").eligible
    assert result.verdict == "switch" and result.speedup == pytest.approx(1 / 0.7)


def test_padding_that_slows_one_array_is_pruned_from_the_winner(hardware):
    hardware(lambda kind, shape: (0.5 if kind["P"] == "padded" else 1) * (1.3 if kind["Q"] != "C" else 1))
    assert le.evolve(mix, arrays(64, 64), family="strided", **QUICK).recommended.plan.keys() == {"P"}


def test_a_plan_that_the_simulation_rules_out_counts_as_tried(hardware):
    timed = hardware(lambda kind, shape: 1, cost=lambda plan: 5 if likes_tiles(plan) < 1 else 1)
    result = le.evolve(mix, arrays(64, 64), arrays="P", **QUICK)
    (morton,) = [row for row in result.candidates if row.label == "Morton"]
    assert result.verdict == "keep" and not morton.seconds and morton.fitness
    assert len(timed) > 5 and not any(plan["P"].tile for plan in timed if plan)


@pytest.mark.slow
def test_only_a_bred_plan_is_called_evolved(hardware):
    def is_bred(layout):
        return len(layout.tile) == 3 and layout.tile[0] == 0

    hardware(lambda kind, shape: 0.5 if kind["P"] == "F" else 1)
    assert le.evolve(mix, arrays(64, 64), arrays="P", **QUICK).recommended.label == "axis order"
    hardware(
        lambda kind, shape: 0.5 if kind["P"] == "tiled" else 1,
        cost=lambda p: 1 / (1 + any(map(is_bred, p.values()))),
    )
    winner = le.evolve(mix, arrays(64, 64), arrays="P", **QUICK | {"generations": 30}).recommended
    assert (winner.label == "evolved") == (winner.generation is not None) and winner.plan["P"].tile


def test_breeding_goes_on_between_timings_and_the_best_so_far_is_shown_and_saved(hardware, tmp_path):
    hardware(lambda kind, shape: 0.5 if kind["P"] == "padded" else 1, cost=likes_padded_rows)
    stages = []

    def interrupt_the_search(stage, done):
        stages.append(stage)
        if stage.startswith("Searching: "):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        options = QUICK | {"generations": None}
        le.evolve(mix, arrays(64, 64), arrays="P", out=tmp_path, progress=interrupt_the_search, **options)
    assert stages[-1] == "Searching: best so far 2.00×, P C+8"
    saved = le.load(tmp_path)
    assert not saved.finished and saved.recommended.layouts == {"P": "C+8"}


def test_a_compilation_past_the_budget_is_given_up(hardware, monkeypatch):
    hardware(lambda kind, shape: 1, real=True)
    kernel, timing = njit(mix.py_func), Journal.timing
    with monkeypatch.context() as patch:
        patch.setattr(Budget, "compiling_ends", -math.inf)
        result = le.evolve(kernel, arrays(), **QUICK)
    assert result.verdict == "undecided" and "being compiled for its trace" in result.sentence
    P, Q, out = arrays()
    result.wrap(kernel)(P, Q, out)
    np.testing.assert_array_equal(out, P - 2 * Q)

    def run_out(journal, race, *heard):
        race.bench.runner.deadline = -math.inf
        timing(journal, race, *heard)

    monkeypatch.setattr(Journal, "timing", run_out)
    result = le.evolve(kernel, arrays(), **QUICK)
    assert result.verdict == "undecided" and "not timed: the budget ran out" in result.sentence


def test_an_axis_order_that_could_not_be_timed_leaves_the_verdict_undecided(hardware):
    def seconds(kind, shape):
        if kind["Q"] == "F":
            raise Unusable("it needs more memory than is free", ObstacleKind.MEMORY)
        return 1

    hardware(seconds)
    result = le.evolve(mix, arrays(), family="strided", **QUICK)
    assert result.verdict == "undecided" and "'axis order' was not timed: it needs more" in result.sentence


@pytest.mark.slow
def test_the_papers_family_keeps_a_layout_that_nothing_beats(hardware):
    hardware(lambda kind, shape: 1 if {*kind.values()} == {"C"} else 2)
    assert le.evolve(mix, arrays(64, 64), family="paper", **QUICK).verdict == "keep"


@pytest.mark.slow
def test_planned_generations_do_not_depend_on_the_timings(hardware):
    logs = []
    for gain in (0.5, 2):
        hardware(lambda kind, shape, gain=gain: gain if "F" in kind.values() else 1, cost=likes_tiles)
        logs.append(
            [(one.best, one.mean, one.evaluations) for one in le.evolve("crout", shape=96, **QUICK).log]
        )
    assert logs[0] == logs[1]


@pytest.mark.slow
def test_numpy_code_is_withheld_where_a_jitclass_declares_the_order(hardware):
    @jitclass([("P", float64[:, ::1])])
    class Holder:
        def __init__(self, P):
            self.P = P

    hardware(lambda kind, shape: 0.5 if kind["holder.P"] == "F" else 1, real=True)
    result = le.evolve(njit(lambda holder: holder.P[1, 2]), (Holder(arrays()[0]),), family="strided", **QUICK)
    assert result.verdict == "switch" and not result.patch and "wrap" in next_steps(result)[0].code[1]
