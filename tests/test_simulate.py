"""The compiled replay against pycachesim's Python API, and sampling against exact replay."""

import random
from dataclasses import replace

import cachesim
import numpy as np
import pytest
from numba import njit

import layoutevo as le
from layoutevo.backends.registry import open_runner
from layoutevo.machine import Cache, Machine, find_machine
from layoutevo.pipeline.sources import load_program, program_of
from layoutevo.program import Buffer, Origin
from layoutevo.simulate import replay
from layoutevo.simulate.cpu import sweeps
from layoutevo.simulate.cpu.arithmetic import Arithmetic
from layoutevo.simulate.cpu.last_level import SetSampler
from layoutevo.simulate.cpu.models import DefaultReplay, delays, misses_at
from layoutevo.simulate.cpu.paper import PaperReplay
from layoutevo.simulate.gpu.simulator import GpuSimulator
from layoutevo.simulate.placement import place
from layoutevo.simulate.simulators import replay_exactly, simulators_for
from layoutevo.trace import words
from layoutevo.trace.model import Blocks, GpuRecording, GpuTrace, History
from tests.support import all_offsets, random_layout

SHAPE = (40, 50)
ARRAYS = dict.fromkeys("AB", Buffer(SHAPE, "float32", (0, 1)))
CHAINS = {
    "plain": (Cache("L1", 4, 2, 64, 4), Cache("L2", 8, 4, 64, 12), Cache("L3", 25, 3, 64, 40)),
    "odd sets, FIFO": (Cache("L1", 6, 3, 32, 4, "FIFO"), Cache("L2", 7, 5, 64, 12)),
    "write-through": (Cache("L1", 4, 2, 64, 4, "LRU", False, False), Cache("L2", 8, 4, 64, 12)),
    "no allocation": (Cache("L1", 2, 2, 64, 4, "LRU", True, False), Cache("L2", 8, 4, 64, 12)),
}


def word(array, i, j, store=False, shape=SHAPE):
    return array << words.ARRAY_SHIFT | store * words.STORE | i << words.shifts(shape)[0] | j


def accesses(seed):
    """A walk that often stays within a line, so that the replay's short cut is taken."""
    rng, found, i, j = random.Random(seed), [], 0, 0
    for _ in range(4000):
        i, j = (i + rng.choice([0, 0, 0, 1, 7])) % 40, (j + rng.choice([0, 1, 1, -1, 11])) % 50
        found.append((rng.randrange(2), i, j, rng.random() < 0.35))
    return found


def oracle(chain):
    levels = []
    for c in reversed(chain):
        below = levels[0] if levels else None
        levels.insert(
            0,
            cachesim.Cache(
                c.name,
                c.sets,
                c.ways,
                c.line,
                c.replacement,
                c.write_back,
                c.write_allocate,
                load_from=below,
                store_to=below,
            ),
        )
    memory = cachesim.MainMemory()
    memory.load_to(levels[-1])
    memory.store_from(levels[-1])
    return cachesim.CacheSimulator(levels[0], memory)


@pytest.mark.parametrize("chain", CHAINS)
@pytest.mark.parametrize("seed", range(4))
def test_counters_equal_those_of_the_python_api(chain, seed):
    caches, stream, layout = CHAINS[chain], accesses(seed), random_layout(random.Random(seed), SHAPE)
    offsets, theirs = all_offsets(layout), oracle(caches)
    addresses = [(array * (2**32 - 1) + 4 * int(offsets[i, j]), store) for array, i, j, store in stream]
    theirs.loadstore([(None, [a]) if store else ([a], None) for a, store in addresses], length=4)
    theirs.force_write_back()
    ours = PaperReplay(caches, place("AB", ARRAYS, {"A": layout, "B": layout}, None))
    for part in np.array_split(np.array([word(*access) for access in stream]), 3):
        ours.feed(part)
    ours.hierarchy.write_back()
    stats = [*theirs.stats()]
    assert ours.skipped.sum() > 0
    assert [*ours.counts()] == [
        stats[0]["LOAD_count"] + stats[0]["STORE_count"],
        *(s["HIT_count"] for s in stats),
    ]
    for name in ("MISS", "EVICT"):
        assert [*ours.hierarchy.counter(name)] == [level[f"{name}_count"] for level in stats[:-1]]


def test_default_model_attributes_the_misses_that_the_python_api_counts():
    caches, stream = CHAINS["plain"], accesses(0)
    theirs = oracle(caches)
    theirs.loadstore(
        [([array * (2**32 - 1) + 4 * (50 * i + j)], None) for array, i, j, _ in stream], length=1
    )
    ours = DefaultReplay(Machine("test", caches, 200), caches, place("AB", ARRAYS, {}, None), 0)
    ours.feed(np.array([word(*access) for access in stream]))
    assert [misses_at(ours.counts(), n).sum() for n in range(3)] == [s["MISS_count"] for s in theirs.stats()][
        :3
    ]


@pytest.mark.slow
def test_a_published_fitness():
    """From the data of Swatman et al., doi:10.5281/zenodo.10567243."""
    chromosome = "0,0,0,1,1,1,1,0,1,1,1,0,0,0,1,0,1,0"
    (exact,) = le.score("MMijk", layouts=[chromosome], shape=512, machine="zen3", model="paper", exact=True)
    assert exact.fitness == pytest.approx(0.15656145700552415, rel=1e-12) and exact.error == 0


@pytest.mark.slow
@pytest.mark.parametrize("model", ["paper", "default"])
@pytest.mark.parametrize(("name", "shape"), [("mm-ijk", 220), ("jacobi2d", 2048)])
def test_sampling_is_close_to_exact_replay(name, shape, model):
    machine = Machine(
        "small", (Cache("L1", 64, 8, 64, 4), Cache("L2", 256, 8, 64, 12), Cache("L3", 8192, 16, 64, 40)), 200
    )
    target = open_runner(program_of(name, (), None, shape), False, 60)
    (simulator,) = simulators_for(target, machine, model, 60)
    assert simulator.trace.whole is None and bool(simulator.trace.histories) == (name == "jacobi2d")
    plans = [
        {key: le.Layout.parse(text, (shape, shape)) for key in target.program.buffers}
        for text in ("F", "morton")
    ]
    for plan, exact in zip(plans, replay_exactly(target, target.program.steps[0], simulator, plans)):
        assert simulator.estimate(plan, 2).cost == pytest.approx(exact.cost, rel=0.05)


@pytest.mark.slow
def test_a_repeated_sweep_that_thrashes_the_last_cache_is_counted_each_time():
    @njit
    def columns(A):
        total = 0.0
        for j in range(0, A.shape[1], 16):
            for _ in range(80):
                for i in range(A.shape[0]):
                    total += A[i, j]
        return total

    caches = (Cache("L1", 64, 8, 64, 4), Cache("L2", 256, 8, 64, 12), Cache("L3", 8192, 16, 64, 40))
    call = le.Call(columns, (np.zeros((512, 8192), np.float32),), value_independent=True)
    target = open_runner(program_of(call, (), None), False, 60)
    (simulator,) = simulators_for(target, Machine("small", caches, 200), "paper", 60)
    (exact,) = replay_exactly(target, target.program.steps[0], simulator, [{}])
    assert simulator.trace.whole is None and exact.cost > 190
    assert simulator.estimate({}, 2).cost == pytest.approx(exact.cost, rel=0.1)


@pytest.mark.parametrize("seed", range(12))
def test_skipping_along_runs_misses_nothing_that_walking_them_finds(seed, monkeypatch):
    rng, shape = random.Random(seed), (1500, 2500)
    arrays = dict.fromkeys("AB", Buffer(shape, rng.choice(["int8", "float32", "complex128"]), (0, 1)))
    placement = place("AB", arrays, {"A": random_layout(rng, shape)}, rng.choice([None, 4096]))
    runs = []
    for _ in range(1500):
        (di, dj), count = (
            rng.choice([(0, 1), (1, 0), (0, -1), (-1, 0), (0, 2), (1, 1)]),
            rng.randrange(1, 1200),
        )
        i, j = (rng.randrange(n - abs(d) * count) + count * (d < 0) for n, d in zip(shape, (di, dj)))
        runs.append((word(rng.randrange(2), i, j, shape=shape), di * 4096 + dj, count, 1))
    history, cache, found = (
        History(np.array(runs), 500, 10**6),
        Cache("L3", rng.choice([2, 512]), 4, 64, 40),
        [],
    )
    for fewest, skips in ((1, True), (10**9, False)):
        monkeypatch.setattr(sweeps, "_FEWEST_ELEMENTS", fewest)
        assert (sweeps.Sweeps(history.rows).of_row >= 0).any() == skips
        found.append([SetSampler(history, cache).misses(placement, n) for n in range(4)])
    assert np.all(found[0])
    np.testing.assert_array_equal(*found)


def delays_of(stream, shape, operations=0, names="A", caches=CHAINS["plain"]):
    """The default model's counts when each array in turn, in C order, has each access (i, j, store)."""
    arrays = dict.fromkeys(names, Buffer(shape, "float32", (0, 1), start=0))
    ours = DefaultReplay(Machine("test", caches, 200), caches, place(names, arrays, {}, 4096), operations)
    ours.feed(np.array([word(n, *access, shape=shape) for access in stream for n in range(len(names))]))
    return ours.counts()


@pytest.mark.parametrize("direction", [1, -1])
def test_a_sweep_along_rows_opens_each_page_once(direction):
    counts = delays_of([(i, j, False) for i, j in np.ndindex(16, 2048)][::direction], (16, 2048))
    jumps = int(direction < 0)  # to the end of the array
    assert [*misses_at(counts, 2)[0]] == [32 * 64 - jumps, jumps]
    assert [*counts[0, [replay.NEW_PAGES, replay.NEAR_TLB_WAITS, replay.TLB_MISSES]]] == [32] * 3


@pytest.mark.parametrize("width", [1024, 1500])
def test_a_constant_stride_is_foreseen_once_it_has_been_seen(width):
    counts = delays_of([(i, 0, False) for i in range(2, 502)], (502, width), 77)
    assert misses_at(counts, 2)[0, replay.LEADING] == 2 and counts[0, replay.NEW_PAGES] == 500


@pytest.mark.parametrize("line", [16, 64, 128])
def test_a_prefetcher_follows_several_arrays_at_once(line):
    caches = (Cache("L1", 4, 8, line, 4), Cache("L2", 8, 8, line, 12))
    counts = delays_of([(0, j, False) for j in range(4096)], (1, 4096), 77, "ABC", caches)
    assert [*counts[:, replay.NEW_PAGES]] == [4 * 4096 / line / 64] * 3


def test_a_few_pages_of_many_arrays_fit_the_first_tlb():
    rng = random.Random(0)
    counts = delays_of([(0, rng.randrange(4096), False) for _ in range(500)], (1, 4096), 77, "ABCDEFGH")
    assert counts[:, replay.NEAR_TLB_WAITS].sum() == 8 * 4


@pytest.mark.parametrize("levels", [1, 2, 3])
def test_a_leading_miss_to_memory_costs_the_same_through_any_number_of_levels(levels):
    caches = CHAINS["plain"][:levels]
    counts = delays_of([(i * i, 0, False) for i in range(2, 102)], (102**2, 1024), 77, caches=caches)
    assert delays(Machine("test", caches, 225), counts)["leading miss"] == pytest.approx(100 * 15)


@pytest.mark.parametrize(("operations", "in_flight"), [(1, 20), (5, 10)])
def test_index_arithmetic_lets_fewer_misses_overlap(operations, in_flight):
    rows = [i + half for i in range(1000) for half in (0, 1000)]
    counts = delays_of([(i, j, False) for j in range(4) for i in rows], (2000, 1024), operations)
    assert misses_at(counts, 2)[0, replay.LEADING] == counts[0, replay.NEAR_TLB_WAITS] == 8000 / in_flight
    assert misses_at(counts, 2).sum() == counts[0, replay.TLB_MISSES] == 8000


@pytest.mark.parametrize(("width", "aliases"), [(1024, 512), (1024 + 64, 0)])
def test_a_load_a_whole_page_from_a_recent_store_is_an_alias(width, aliases):
    stream = [access for j in range(512) for access in ((0, j, True), (1, j, False), (0, j, False))]
    counts = delays_of(stream, (2, width))[0]
    assert (counts[replay.ALIASES], counts[replay.STORE_LINES]) == (aliases, 512 / 16 - 1)


def test_index_arithmetic_is_charged_where_a_compiler_leaves_it():
    def site(number, i, j):
        return number << words.SITE_SHIFT | word(0, i, j, shape=(64, 256))

    stream = [site(n, i, j + (n == 2)) for i in range(8) for j in range(255) for n in range(3)]
    arrays = {"A": Buffer((64, 256), "float32", (0, 1))}
    arithmetic = Arithmetic("A", arrays, [np.array(stream)])
    # The row's term is hoisted, and two of the three places share the column's.
    np.testing.assert_allclose(arithmetic.terms["A"], [[0, 0], [2 / 3, 0]], atol=0.01)
    texts = ("F", "1,0,1,0/C", "0,1,0,1/F")
    costs = [arithmetic.operations({"A": le.Layout.parse(text, (64, 256))}).plain for text in texts]
    # A deposit alone for the axis along which the tiles lie; for the other, a shift, a product and a sum too.
    assert costs == pytest.approx([0, 2 / 3, 4 * 2 / 3], abs=0.01)


@pytest.mark.parametrize(("text", "operations"), [("C", 1), ("F", 1), ("C+16", 1), ("1,0/C", 5)])
def test_a_gather_pays_for_each_operation_of_its_offset(text, operations):
    rng, shape = random.Random(0), (64, 256)
    stream = [word(0, rng.randrange(64), rng.randrange(256), shape=shape) for _ in range(500)]
    arithmetic = Arithmetic("A", {"A": Buffer(shape, "float32", (0, 1))}, [np.array(stream)])
    assert arithmetic.operations({"A": le.Layout.parse(text, shape)}).plain == pytest.approx(operations)


def test_the_trace_spans_the_run_and_does_not_grow_with_it():
    @njit
    def rows(A, repeats):
        for i in range(A.shape[0]):
            for _ in range(repeats):
                for j in range(A.shape[1]):
                    A[i, j] = 0

    sizes = []
    for repeats in (8, 80):
        target = open_runner(
            program_of(le.Call(rows, (np.zeros((2048, 2048)), repeats), value_independent=True), (), None),
            False,
            60,
        )
        trace = target.traces(lambda buffers: (1 << 16, 0), 60)[0]
        firsts = [int(window.measured[0]) >> 11 & 2047 for window in trace.windows]
        assert trace.accesses == repeats << 22 and [row // 64 for row in firsts] == [*range(32)]
        sizes.append(sum(len(w.warm) + len(w.measured) for w in trace.windows))
    assert sizes[0] == sizes[1]


def test_conflict_misses_are_told_from_capacity_misses():
    target = open_runner(program_of("mm-ijk", (), None, 256), False, 60)
    (simulator,) = simulators_for(target, find_machine("zen3"), "default", 60)
    plain, padded = (
        next(row for row in simulator.explain(plan).misses if (row.array, row.level) == ("B", "L1"))
        for plan in ({}, {"B": le.Layout.parse("C+16", (256, 256))})
    )
    assert plain.conflict > 5 * plain.capacity and padded.conflict < plain.conflict / 10


def warps(requests):
    """A GPU simulator for one of many blocks of one warp. Each request lists its lanes' (i, j), or None."""
    array = [
        [-1 if lane is None else word(0, *lane, shape=(64, 64)) for lane in request] for request in requests
    ]
    trace = GpuTrace(("A",), (Blocks(np.array([[array]]), 1.0, 1 << 14),))
    return GpuSimulator(trace, {"A": Buffer((64, 64), "float32", (0, 1), start=0)}, find_machine("h100"))


@pytest.mark.parametrize(
    ("lanes", "text", "sectors", "active"),
    [
        ([(0, j) for j in range(32)], "C", 4, 1),
        ([(0, j + 1) for j in range(32)], "C", 5, 1),
        ([(i, 0) for i in range(32)], "C", 32, 1),
        ([(i, 0) for i in range(32)], "F", 4, 1),
        ([(i, 0) for i in range(32)], "0,0,1/C", 8, 1),
        ([(3, 3)] * 32, "C", 1, 1),
        ([(i, 0) for i in range(8)] + [None] * 24, "C", 8, 0.25),
    ],
)
def test_gpu_coalescing(lanes, text, sectors, active):
    (found,) = warps([lanes]).explain({"A": le.Layout.parse(text, (64, 64))}).coalescing
    assert (found.sectors_per_request, found.active_lanes) == (sectors, active)


def test_gpu_l1_serves_reuse_and_arithmetic_costs():
    simulator = warps([[(i, j) for i in range(32)] for j in range(16)])
    counts = simulator.count(simulator.trace.samples[0], simulator.place({}))[0]
    assert [*counts[[replay.PASSES, replay.SECTORS, replay.L2_SECTORS]]] == [512, 512, 64]
    assert (
        simulator.estimate({"A": le.Layout.parse("F", (64, 64))}, 1).cost < simulator.estimate({}, 1).cost / 2
    )
    along_rows = warps([[(i, j) for j in range(32)] for i in range(16)])
    same_lines = {"A": le.Layout.parse("1,1,1,1,1,0,1/C", (64, 64))}
    assert along_rows.estimate(same_lines, 1).cost > along_rows.estimate({}, 1).cost


def large_array(requests, store=False, **settings):
    """One warp on an array that is far larger than L2. Gives its counts."""
    shape = (8192, 8192)
    array = [[word(0, *lane, store=store, shape=shape) for lane in request] for request in requests]
    trace = GpuTrace(("A",), (Blocks(np.array([[array]]), 1.0, 1, **settings),))
    simulator = GpuSimulator(trace, {"A": Buffer(shape, "float32", (0, 1), start=0)}, find_machine("h100"))
    return simulator.count(trace.samples[0], simulator.place({}))[0]


def test_gpu_pages_are_rewritten_only_by_stores_to_parts_of_sectors():
    row, column = [[(0, j) for j in range(32)]], [[(i, 0) for i in range(32)]]
    counts = [large_array(*one) for one in ((row, True), (column, True), (column, False))]
    assert [one[replay.MEMORY_PAGES] for one in counts] == [1, 32, 32]
    assert [one[replay.REWRITTEN_PAGES] for one in counts] == [0, 32, 0]


def test_small_gpu_launches_in_a_row_do_not_wait_for_memory():
    rows = [[(i, j) for j in range(32)] for i in range(4)]
    assert [large_array(rows, launches=count)[replay.MEMORY_WAITS] for count in (1, 100)] == [4, 0]


def test_gpu_traces_are_saved_whole(tmp_path):
    trace, path = warps([[(i, 0) for i in range(8)] + [None] * 24]).trace, tmp_path / "trace.npz"
    GpuRecording([trace], "k", "", {}, []).save(path)
    (loaded,) = GpuRecording.load(path, "k", "").traces
    np.testing.assert_array_equal(loaded.samples[0].words, trace.samples[0].words)
    with pytest.raises(le.InputError, match="recorded for k, not for other"):
        GpuRecording.load(path, "other", "")


def test_a_count_is_right_although_its_time_runs_out_at_once():
    """The first run after an install loses that time to compiling our own loops."""
    runner = open_runner(load_program(Origin(("transpose",), shape=(64, 64)), "cpu"), False, 60)
    (tracer,) = runner._tracers.values()
    build = tracer._build(tracer.selection, tracer._mode)
    tracer._build = lambda *key, real=tracer._build: (
        replace(real(*key), seconds=-1) if real(*key) is build else real(*key)
    )
    assert tracer.count(60) == 4 * 64 * 63 // 2
