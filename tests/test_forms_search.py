"""Searching groups of fields, merged arrays and twists: the operators, the seeds, and whole runs."""

from collections import Counter

import numpy as np
import pytest
from numba import njit

import layoutevo as le
from layoutevo.backends.registry import open_runner
from layoutevo.layout.groups import Member, fields_of
from layoutevo.layout.twists import Skew, Swizzle
from layoutevo.machine import find_machine
from layoutevo.measure.bench import Bench
from layoutevo.pipeline.access_patterns import habits_of
from layoutevo.pipeline.binding import from_calls
from layoutevo.search import operators
from layoutevo.search.forms import Forms
from layoutevo.search.randomness import Randomness
from layoutevo.search.space import Slot, Space
from layoutevo.simulate.simulators import simulators_for
from tests.scripted_clock import simulate, steady_pace
from tests.support import all_addresses

RECORD = np.dtype([("k", "u1"), ("x", "f8"), ("y", "f4"), ("v", "f4", (3,)), ("n", "i2"), ("cold", "f8")])
SIMULATED = {"generations": 2, "machine": "zen3", "progress": False}
TIMED = SIMULATED | {"measure": True, "budget": 3000}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("seed", "shape", "cap"), [(0, (999,), 1.25), (1, (40, 70), 1.25), (2, (64, 32), 1), (3, (9, 12, 3), 1.1)]
)
def test_every_child_is_valid_and_within_the_cap(seed, shape, cap):
    given, dtype, rng = le.Layout.parse("C", shape), RECORD, Randomness(seed)
    dtypes = {name: np.dtype(kind) for name, kind in zip("abcd", ("f4", "f4", "f8", "u1"))}
    twists = {"twists": True, "skews": (Skew(1, 0, 1),)} if shape[1:] else {}
    fields = Forms(**twists, fields=fields_of(dtype), record_bytes=dtype.itemsize, used=dtype.names[:-1])
    kin = Forms(
        **twists, kin=tuple(map(Member, dtypes, dtypes.values())), clusters=(((*"abc",),), ((*dtypes,),))
    )
    slots = [
        Slot((*names,), given, 16, forms=fields if names == "P" else kin) for names in ["P", "ab", "c", "d"]
    ]
    space = Space(tuple(slots), cap)
    pool = [operators.random_chromosome(rng, space) for _ in range(10)]
    for _ in range(400):
        pool.append(operators.mutate(rng, space, operators.crossover(rng, space, *rng.sample(pool, 2))))
    for chromosome in pool:
        plan = space.plan(chromosome)
        assert space.allows(plan) and plan["a"] == plan["b"]
        assert all(le.Layout.parse(str(one), shape).key == one.key for one in plan.values())
        for name in dtypes:
            for group in plan[name].groups:
                assert name in group.names and {plan[other] for other in group.names} == {plan[name]}
                members = {other: dtypes[other] for other in group.names}
                own = np.prod(shape) * sum(kind.itemsize for kind in members.values())
                assert all_addresses(plan[name], members)[1] <= cap * own
    assert len({one[0].groups for one in pool}) > 1 and len({one[1].groups for one in pool}) > 1
    assert not twists or {type(layout.twist) for one in pool for layout in one} >= {Skew, Swizzle}


@njit
def pairs(P, index):
    for i in index:
        P[i].a += P[i].e
    for i in index:
        P[i].b += P[i].f * P[i].g


@pytest.mark.slow
def test_fields_that_are_gathered_together_stay_together():
    P = np.zeros(100_000, [(name, "f8") for name in "abcdefghijklmnop"])
    result = le.evolve(pairs, (P, np.random.default_rng(0).permutation(len(P))), **SIMULATED)
    assert result.tuned == ("P",) and str(result.layouts["P"]) == "C@a,e|b,f,g"
    apart = next(row for row in result.candidates if row.label == "fields apart")
    assert apart.layouts == {"P": "C@a|b|e|f|g"} and {row.array for row in result.after.misses} == {
        "P",
        "index",
    }


@pytest.mark.slow
def test_a_lucky_grouping_gives_way_to_fields_apart(monkeypatch):
    """Every split takes the same time, but the first timing of the fields apart is disturbed."""
    timings = Counter()

    def sample(bench, step, plan):
        timings[text := str(plan.get("P", ""))] += 1
        return 3.0 if "|" not in text else 1.4 if (text, timings[text]) == ("C@a|b|e|f|g", 1) else 1.0

    monkeypatch.setattr(Bench, "_sample", sample)
    monkeypatch.setattr(Bench, "packing_seconds", lambda bench, plan: (1.0, 1.0))
    simulate(monkeypatch.setattr, lambda plan: 0.5 if "|" in str(plan.get("P", "")) else 1.0)
    P = np.zeros(100_000, [(name, "f8") for name in "abcdefghijklmnop"])
    result = le.evolve(pairs, (P, np.random.default_rng(0).permutation(len(P))), **TIMED)
    assert result.verdict == "switch" and str(result.layouts["P"]) == "C@a|b|e|f|g"


@njit
def lookup(x, y, seen, index, out):
    for n in range(len(index)):
        out[n] = x[index[n]] * y[index[n]]
        seen[index[n]] += 1


def lookup_arguments(count=100_000):
    rng = np.random.default_rng(0)
    return (
        rng.random(count),
        rng.random(count),
        np.zeros(count),
        rng.permutation(count)[:20_000],
        np.zeros(20_000),
    )


def test_a_seed_keeps_what_each_kernel_gathers_together_and_parts_what_is_only_walked():
    @njit
    def walk(P):
        for p in P:
            p.a += p.b * p.c * p.d * p.e * p.f

    @njit
    def gather(P, at):
        for i in range(len(at)):
            P[i].e = P[at[i]].a * P[at[i]].c + P[at[-i]].b * P[at[-i]].f

    P = np.zeros(200_000, [(name, "f4") for name in "abcdef"])
    at = np.random.default_rng(0).integers(len(P), size=len(P))
    runner = open_runner(from_calls([le.Call(walk, (P,)), le.Call(gather, (P, at))]), False, 60)
    program = runner.analysis.program
    traces = [one.trace for one in simulators_for(runner, find_machine("zen3"), "default", 60)]
    gathered, *_ = habits_of(program, traces).clusters({name: [("P", name)] for name in "abcdef"})
    assert gathered == (("a", "c"), ("b", "f"), ("d",), ("e",))


def test_flat_arrays_are_merged_only_if_they_are_read_together_and_never_written(tmp_path):
    x, y, seen, index, out = args = lookup_arguments()
    le.evolve(lookup, args, **SIMULATED).save(tmp_path / "result.json")
    result = le.load(tmp_path / "result.json")
    assert result.recommended.layouts == {"x": "C@x,y", "y": "C@x,y"} and result.tuned == ("x", "y")
    lookup(*result.pack(*args))
    np.testing.assert_array_equal(out, x[index] * y[index])
    assert seen.sum() == len(index)


def test_flat_arrays_pass_through_pack_when_merging_does_not_win(monkeypatch):
    monkeypatch.setattr(Bench, "_sample", lambda bench, step, plan: 2.0 if plan else 1.0)
    monkeypatch.setattr(Bench, "packing_seconds", lambda bench, plan: (1.0, 1.0))
    steady_pace(monkeypatch.setattr)
    result = le.evolve(lookup, args := lookup_arguments(), **TIMED)
    assert result.verdict == "keep" and any(row.plan and row.seconds for row in result.candidates)
    assert all(packed is given for packed, given in zip(result.pack(*args), args))


@njit
def wave(D):
    for d in range(2, 2 * len(D) - 1):
        for i in range(max(1, d - len(D) + 1), min(d, len(D))):
            D[i, d - i] += min(D[i - 1, d - i], D[i, d - i - 1])


@pytest.mark.slow
@pytest.mark.parametrize("family", ["full", "strided", "paper"])
def test_a_walk_along_diagonals_has_its_skew_timed_in_the_full_family_only(family, monkeypatch):
    def sample(bench, step, plan):
        return 0.2 if plan and str(plan["D"]) == "skew=1+0/F" else 1.0

    monkeypatch.setattr(Bench, "_sample", sample)
    monkeypatch.setattr(Bench, "packing_seconds", lambda bench, plan: (1.0, 1.0))
    steady_pace(monkeypatch.setattr)
    result = le.evolve(wave, (np.zeros((64, 64)),), family=family, **TIMED)
    if family == "full":
        assert (result.verdict, result.recommended.label, result.best_strided) == ("switch", "skewed", None)
    else:
        assert not any(layout.twist for row in result.ranking for layout in row.plan.values())
