"""The fitness of twists, records and merged arrays, against their definitions and pycachesim's Python API."""

import random

import numpy as np
import pytest
from numba import njit

import layoutevo as le
from layoutevo.machine import Cache, find_machine
from layoutevo.program import Buffer
from layoutevo.simulate.cpu.arithmetic import Arithmetic
from layoutevo.simulate.cpu.last_level import SetSampler
from layoutevo.simulate.cpu.paper import PaperReplay
from layoutevo.simulate.gpu.simulator import GpuSimulator
from layoutevo.simulate.placement import place
from layoutevo.trace import words
from layoutevo.trace.model import Blocks, GpuTrace, History
from tests.support import all_addresses, random_layout, random_merger, random_record
from tests.test_simulate import CHAINS, oracle, word


def random_case(seed, shape):
    """Buffers, a plan, and the byte address of every element of each array of the trace."""
    rng = random.Random(seed)
    if seed % 2:
        dtype = random_record(rng)
        plan = {"P": random_layout(rng, shape, twisted=True, fields=dtype.names)}
        found = all_addresses(plan["P"], dtype, plan["P"].size)[0]
        return {"P": Buffer.of(np.zeros(shape, dtype))}, plan, {f"P/{n}": found[n] for n in dtype.names}
    dtypes = {name: np.dtype(rng.choice(["u1", "f4", "f8"])) for name in "abc"}
    plan = random_merger(rng, shape, [*dtypes], twisted=True)
    buffers = {name: Buffer.of(np.zeros(shape, dtype)) for name, dtype in dtypes.items()}
    return buffers, plan, all_addresses(plan["a"], dtypes)[0]


def every_word(array, shape):
    return array << words.ARRAY_SHIFT | sum(i << at for i, at in zip(np.indices(shape), words.shifts(shape)))


@pytest.mark.parametrize("shape", [(77,), (21, 50), (50, 3), (5, 18, 11)])
def test_addresses_are_those_of_the_layouts_definition(shape):
    for seed in range(40):
        buffers, plan, expected = random_case(seed, shape)
        placement = place([*expected], buffers, plan, 4096)
        for n, addresses in enumerate(expected.values()):
            found = placement.addresses(every_word(n, shape).ravel())
            np.testing.assert_array_equal(found, addresses.ravel(), str(plan))


def test_fields_as_given_lie_where_numpy_has_them():
    P = np.zeros((7, 9), np.dtype([("k", "u1"), ("name", "U3"), ("v", "f8", (3,))], align=True), order="F")
    placement = place(["P/v", "P/k"], {"P": Buffer.of(P)}, {}, 4096)
    for n, field in enumerate("vk"):
        expected = [P[field][i:, j:].ctypes.data - P.ctypes.data for i, j in np.ndindex(P.shape)]
        assert placement.addresses(every_word(n, P.shape).ravel()).tolist() == expected
    assert placement.sizes.tolist() == [24, 1] and placement.footprints.sum() == P.nbytes


@pytest.mark.parametrize("seed", range(8))
def test_hits_are_those_of_the_python_api(seed):
    rng, shape = random.Random(seed), (21, 50)
    buffers, plan, expected = random_case(seed, shape)
    placement, theirs, stream = place([*expected], buffers, plan, None), oracle(CHAINS["plain"]), []
    for step in range(2000):
        n, i, j, store = rng.randrange(len(expected)), step // 100, rng.randrange(50), rng.random() < 0.3
        stream.append(word(n, i, j, store, shape))
        address = int([*expected.values()][n][i, j])
        (theirs.store if store else theirs.load)(address, length=int(placement.sizes[n]))
    ours = PaperReplay(CHAINS["plain"], placement)
    ours.feed(np.array(stream))
    assert [*ours.counts()[1:]] == [level["HIT_count"] for level in theirs.stats()]


def test_a_history_along_diagonals_misses_under_a_skew_as_rows_do_without():
    shape, cache = (1024, 1024), Cache("L3", 64, 4, 64, 40)
    buffers = {"A": Buffer(shape, "float32", (0, 1))}
    rows = [(word(0, d, 0, shape=shape), 1, d + 1, 1) for d in range(1024)]
    diagonals = [(word(0, 0, d, shape=shape), 1023, d + 1, 1) for d in range(1024)]
    plain, skewed, unskewed = (
        SetSampler(History(np.array(runs), 200, 10**6), cache).misses(
            place("A", buffers, {"A": le.Layout.parse(text, shape)}, 4096), 0
        )
        for runs, text in ((rows, "C"), (diagonals, "skew=1+0/F"), (diagonals, "C"))
    )
    assert skewed == pytest.approx(plain, rel=0.1) and unskewed > 4 * plain


def test_a_remainder_is_paid_for_only_where_the_skewed_sum_changes():
    shape = (300, 300)
    diagonals = [word(0, i, d - i, shape=shape) for d in range(280, 300) for i in range(d)]
    rows = [word(0, i, j, shape=shape) for i in range(20) for j in range(300)]
    plan, buffers = {"A": le.Layout.parse("skew=1+0/F", shape)}, {"A": Buffer(shape, "float32", (0, 1))}
    along, across = (Arithmetic("A", buffers, [np.array(stream)]) for stream in (diagonals, rows))
    assert along.operations(plan).divisions < 0.01 and across.operations(plan).divisions == pytest.approx(1)


def test_a_warp_needs_fewer_sectors_with_fields_apart_and_with_a_skew():
    lanes, shape = np.arange(32), (64, 64)
    P = Buffer.of(np.zeros(shape, [(name, "f4") for name in "xyzabcde"]))
    buffers = {"P": P, "A": Buffer(shape, "float32", (0, 1))}
    requests = [lanes, 1 << words.ARRAY_SHIFT | lanes, 2 << words.ARRAY_SHIFT | lanes << 6 | 40 - lanes]
    trace = GpuTrace(("P/x", "P/y", "A"), (Blocks(np.array([[[*requests, lanes * 0 - 1]]]), 1, 1),))
    simulator = GpuSimulator(trace, buffers, find_machine("h100"))
    plan = {"P": le.Layout.parse("C@x|y", shape), "A": le.Layout.parse("skew=1+0/F", shape)}
    before, after = (
        {row.array: row.sectors_per_request for row in simulator.explain(one).coalescing}
        for one in ({}, plan)
    )
    assert (before, after) == ({"P": 32, "A": 32}, {"P": 4, "A": 4})
    assert simulator.estimate(plan, 0).cost < simulator.estimate({}, 0).cost
    assert simulator.shares() == pytest.approx({"P": 2 / 3, "A": 1 / 3})


@njit
def gather(P, a, b, index):
    total = 0.0
    for i in index:
        total += P[i].x * P[i].z + a[i] * b[i]
    return total


@pytest.mark.slow
def test_score_takes_groups_and_refuses_names_that_it_does_not_know():
    count = 200_000
    P, index = np.zeros(count, [(name, "f4") for name in "xyz"]), np.random.default_rng(0).permutation(count)
    args = P, np.zeros(count), np.zeros(count), index[:50_000]

    def fitness(text):
        return le.score(gather, args, layouts=text, machine="zen3")[0].fitness

    assert fitness("C@a,b") == fitness("a: C@a,b") > fitness("C")
    assert fitness("C@x,z") == fitness("P: C@x,z") > fitness("C")
    for text, message in (("C@x|w", "'w' is no field of P"), ("C@a,index", "cannot be merged with")):
        with pytest.raises(le.InputError, match=message):
            fitness(text)
