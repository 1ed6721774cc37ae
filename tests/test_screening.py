"""Screening in batches, the phases of a run, and caches that stay warm between calls."""

import random

import numpy as np
import pytest
from numba import njit

import layoutevo as le
from layoutevo.backends.registry import open_runner
from layoutevo.layout import index_bits
from layoutevo.machine import Cache, Machine, find_machine
from layoutevo.pipeline.sources import program_of
from layoutevo.simulate import operations
from layoutevo.simulate.cpu.models import DefaultReplay
from layoutevo.simulate.cpu.screening import Screen
from layoutevo.simulate.placement import Placer
from layoutevo.simulate.simulators import replay_exactly, simulators_for
from layoutevo.simulate.workers import Workers
from layoutevo.trace import sampling
from layoutevo.trace.model import Window
from layoutevo.trace.phases import Sample
from tests.support import random_layout
from tests.test_simulate import ARRAYS, CHAINS, SHAPE, accesses, word


def simulated(call, machine, model="default"):
    runner = open_runner(program_of(call, (), None), False, 60)
    return runner, simulators_for(runner, machine, model, 60)[0]


@pytest.mark.parametrize("chain", CHAINS)
def test_a_batch_in_used_caches_counts_what_new_caches_do(chain):
    machine, rng = Machine("test", CHAINS[chain], 200), random.Random(0)
    plans = [{name: random_layout(rng, SHAPE) for name in "AB"} for _ in range(6)]
    plans += [{"A": le.Layout.parse("skew=1+0/F", SHAPE)}, {}, {}]
    windows = [Window(*np.split(np.array([word(*one) for one in accesses(n)]), [40 * n])) for n in range(2)]
    place, weights = Placer("AB", ARRAYS, 4096), np.array([0.25, 0.75])
    found = Screen(Sample(windows, weights), machine).events([*map(place.outline, plans)], [2] * len(plans))
    for plan, events in zip(plans, found):
        expected = 0
        for window, weight in zip(windows, weights):
            replay = DefaultReplay(machine, machine.caches, place(plan), 2)
            replay.warm_up(window.warm)
            replay.feed(window.measured)
            expected += weight * replay.counts() / len(window.measured)
        assert events.any()
        np.testing.assert_allclose(events, expected)


@pytest.mark.slow
def test_screening_gives_one_result_in_any_batch_and_for_any_number_of_threads():
    runner, simulator = simulated("transpose", find_machine("zen3"))
    rng, buffers = random.Random(0), runner.program.buffers
    plans = [{name: random_layout(rng, one.shape) for name, one in buffers.items()} for _ in range(40)]
    alone = {n: [simulator.estimate(plan, 0)] for n, plan in enumerate(plans)}
    assert len({one.cost for (one,) in alone.values()}) > 20
    for threads in (1, 3):
        with Workers([simulator], threads=threads) as workers:
            assert dict(workers.estimates(plans, 0)) == alone


@pytest.mark.slow
@pytest.mark.parametrize("rounds", [16, 32, 45])
def test_a_short_phase_that_keeps_coming_back_counts_in_its_true_proportion(rounds):
    @njit
    def rows_then_columns(A, B, rounds):
        for _ in range(rounds):
            for j in range(B.shape[1]):
                for i in range(B.shape[0]):
                    B[i, j] = 1
            for _ in range(15):
                for i in range(A.shape[0]):
                    for j in range(A.shape[1]):
                        A[i, j] = 1

    arrays = np.zeros((2, 256, 512))
    machine = Machine("small", (Cache("L1", 64, 8, 64, 4), Cache("L2", 256, 8, 64, 12)), 200)
    runner, simulator = simulated(le.Call(rows_then_columns, (*map(np.copy, arrays), rounds)), machine)
    assert simulator.trace.whole is None
    assert simulator.shares()["B"] == pytest.approx(1 / 16, rel=0.1)
    (exact,) = replay_exactly(runner, runner.program.steps[0], simulator, [{}])
    assert exact.parts["B"] > exact.cost / 4
    for fidelity in range(3):
        sampled = simulator.estimate({}, fidelity)
        assert sampled.cost == pytest.approx(exact.cost, rel=0.15)
        assert sampled.parts["B"] == pytest.approx(exact.parts["B"], rel=0.15)


@pytest.mark.parametrize("total", [1, 255, 70_000, 1_300_000])
@pytest.mark.parametrize("longest_whole", [1 << 20, 1 << 21])
def test_windows_and_probes_have_the_words_of_their_positions(total, longest_whole, monkeypatch):
    monkeypatch.setattr(sampling, "_LONGEST_WHOLE_RUN", longest_whole)
    sampler, position = sampling.Sampler(total, 1024, 0), 0
    while (wanted := sampler.wants(position)) and wanted[0] < total:
        assert wanted[0] >= position
        position = min(sum(wanted), total)
        sampler.take(wanted[0], np.arange(wanted[0], position))
    trace = sampler.trace(("A",), ())
    for window in (*trace.windows, *trace.spares):
        assert (np.diff(np.concatenate([window.warm, window.measured])) == 1).all()
    assert len(trace.probes) == min(total, 1 << 19) and (np.diff(trace.probes) > 0).all()
    assert trace.windows and trace.probes.mean() == pytest.approx((total - 1) / 2, rel=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("fidelity", range(3))
def test_only_the_papers_model_pays_for_first_touches_of_arrays_that_stay_cached(fidelity):
    @njit
    def sweeps(A, count):
        for _ in range(count):
            for i in range(A.shape[0]):
                for j in range(A.shape[1]):
                    A[i, j] += 1

    def once_over_often(model):
        calls = [le.Call(sweeps, (np.zeros((64, 64)), count)) for count in (1, 40)]
        once, often = (
            simulated(call, find_machine("zen3"), model)[1].estimate({}, fidelity) for call in calls
        )
        return once.cost / often.cost

    assert once_over_often("default") == pytest.approx(1, abs=0.05)
    assert fidelity < 2 or once_over_often("paper") > 2


@pytest.mark.slow
def test_a_long_run_without_data_is_counted_as_a_short_one_is():
    @njit
    def triangle(A, count):
        for _ in range(count):
            for i in range(A.shape[0]):
                for j in range(i):
                    A[i, j] += 1

    for count in (3, 10**6):
        runner = open_runner(
            program_of(le.Call(triangle, (np.zeros((99, 99)), count), value_independent=True), (), None),
            False,
            60,
        )
        (own,) = runner._tracers.values()
        assert own.count(60) == count * 99 * 98


@pytest.mark.parametrize("shape", [(77,), (40, 50), (64, 64), (5, 18, 11), (32, 32, 3), (1, 9, 4)])
def test_weights_and_operations_are_those_of_the_offsets_expression(shape):
    for seed in range(40):
        layout = random_layout(random.Random(seed), shape)
        for axis, extent in enumerate(shape):
            bits = range(index_bits(extent))
            assert [*layout.weights[axis]] == [layout.geometry.untwisted_term(axis, 1 << n) for n in bits]
        offset = operations.element_order(layout).scheme.formula(True).offset
        assert operations.run_time_terms(layout) == operations._terms(offset, len(shape))
