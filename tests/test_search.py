import random
from dataclasses import replace
from itertools import permutations

import pytest

import layoutevo as le
from layoutevo.candidate import Candidate, plan_key
from layoutevo.layout import index_bits
from layoutevo.search import operators
from layoutevo.search.forecast import Forecast
from layoutevo.search.genetic import Evolution
from layoutevo.search.neighbours import in_strips
from layoutevo.search.operators import mutate
from layoutevo.search.paper import PaperSpace
from layoutevo.search.randomness import Randomness
from layoutevo.search.space import Slot, Space, padded
from layoutevo.search.strategy import search
from layoutevo.search.strategy import seed as seeded


def slot(name, shape, **options):
    return Slot((name,), le.Layout.parse("C", shape), 16, **options)


def paper_space(shape):
    return PaperSpace.within(Space((slot("A", shape),), 1.25), None)


SPACES = {
    "full": Space((slot("A", (100, 300)), slot("B", (100, 300)), slot("C", (21, 21, 31, 3))), 1.25),
    "limits": Space((slot("A", (64, 90), reserve=(1, 3)), slot("B", (50, 50), strided_only=True)), 1.25),
    "paper": paper_space((512, 64, 32)),
}


@pytest.mark.parametrize("name", SPACES)
def test_operators_keep_chromosomes_valid(name):
    space, rng = SPACES[name], Randomness(0)
    pool = [operators.random_chromosome(rng, space) for _ in range(10)]
    for _ in range(600):
        pool.append(operators.mutate(rng, space, operators.crossover(rng, space, *rng.sample(pool, 2))))
    assert len(set(pool)) > 100
    for plan in map(space.plan, pool):
        assert space.allows(plan) and all(
            le.Layout.parse(str(one), one.shape) == one for one in plan.values()
        )
        assert name != "limits" or plan["B"].strides
        assert name != "paper" or len(plan["A"].tile) == sum(map(index_bits, plan["A"].shape))


def run(space, cost, seed, generations=25):
    calls = []

    def score(plans, fidelity):
        calls.extend((plan_key(plan), fidelity) for plan in plans)
        return [Candidate("", plan, fitness=1 / cost(plan), costs=(cost(plan),)) for plan in plans]

    evolution = Evolution(space, score, seed)
    return (
        evolution,
        search(evolution, seeded(evolution), generations, lambda: 0, lambda: None),
        calls,
    )


def distance_to(goal):
    return lambda plan: (
        1
        + sum(
            abs(index_bits(a) - index_bits(b))
            for x, y in zip(plan["A"].weights, goal.weights)
            for a, b in zip(x, y)
        )
    )


@pytest.mark.parametrize("seed", range(3))
def test_finds_what_exhaustive_search_finds_and_scores_nothing_twice(seed):
    goal = le.Layout.parse(
        ",".join(random.Random(seed).choice(sorted(set(permutations("00001111"))))) + ",0,1,1,0"
    )
    evolution, finalists, calls = run(paper_space(goal.shape), distance_to(goal), seed)
    assert finalists[0].plan == {"A": goal} and len(calls) == len(set(calls))
    best = evolution.logbook.select("best")
    assert best == sorted(best) and len(best) == 26


def test_a_seed_repeats_and_the_callers_random_state_is_kept():
    random.seed(5)
    state, cost = random.getstate(), lambda plan: 1 + plan["A"].offset(50, 77) % 97
    first, second, other = (run(SPACES["full"], cost, seed, 3)[2] for seed in (1, 1, 2))
    assert first == second != other and random.getstate() == state


@pytest.mark.parametrize("shape", [(64, 1024), (64, 1000), (64, 1040), (32, 64, 64)])
def test_padding_makes_every_stride_an_odd_number_of_lines(shape):
    assert all(stride % 32 == 16 for stride in padded(le.Layout.parse("C", shape), 16).strides[:-1])


def test_a_mosaic_takes_each_array_from_the_parent_in_which_it_cost_least():
    rows, columns = (le.Layout.parse(text, (64, 64)) for text in "CF")
    space = Space(tuple(Slot((name,), rows, 16) for name in "ABC"), 1.25)
    parents = [(rows, rows, rows), (columns, columns, columns)]
    assert operators.mosaic(space, parents, [(1, 5, 2), (3, 4, 2.5)]) == (rows, columns, rows)


def test_a_forecast_learns_that_tiles_are_slower_than_simulated():
    def plan(text, seconds=()):
        return Candidate("", {"A": le.Layout.parse(text, (64, 64))}, fitness=1.0, seconds=seconds)

    forecast = Forecast(Space((Slot(("A",), le.Layout.parse("C", (64, 64)), 16),), 1.25), [1.0])
    timed = [plan("C", (1.0,)), plan("1,0/C", (2.0,)), plan("1,1,0/C", (2.0,))]
    (padded, tiles), spreads = forecast.times(timed, [1, 2, 2], 0.01, [plan("C+16"), plan("1,0,0/C")])
    assert abs(padded) < 0.15 and abs(tiles - 0.693) < 0.15 and (spreads > 0.01).all()


def test_strips_keep_the_given_order_and_the_new_orders_cache_lines():
    given, other = (le.Layout.parse(text, (256, 256)) for text in "CF")
    space = Space((Slot(("A",), given, 32), Slot(("B",), given, 32)), 1.25)
    strips, unchanged = in_strips(space, (other, given))
    assert [strips.offset(i, 0) for i in range(32)] == [*range(32)]
    assert (strips.offset(0, 1), strips.offset(32, 0), unchanged) == (32, 32 * 256, given)


def test_no_padding_grows_so_large_that_a_smaller_tile_could_not_hold_it():
    shape, rng = (512, 512, 512), Randomness(0)
    space = Space((Slot(("A",), le.Layout.parse("C", shape), 32),), 1.25)
    parent = space.chromosome([le.Layout.parse(",".join("012" * 8) + "/C+0,32,32", shape)])
    for _ in range(200):
        (child,) = mutate(rng, space, parent)
        assert replace(child, tile=(), order=(0, 1, 2)).size < 2**40
