"""Each limit is stated for a live kernel, and not for its cure. Code and counts are real, times scripted."""

import ctypes
import json
import math
import resource
import threading
from pathlib import Path

import numpy as np
import pytest
from numba import float64, njit, prange, typed
from numba.experimental import jitclass
from typer.testing import CliRunner

import layoutevo as le
from layoutevo.backends.numba_cpu.probing import advice, inspector, probe
from layoutevo.backends.numba_cpu.runner import NumbaRunner
from layoutevo.candidate import Speedup
from layoutevo.cli.app import app
from layoutevo.diagnosis import Change, Hindrance, Pace
from layoutevo.machine import find_machine
from layoutevo.measure.comparison import Comparison
from layoutevo.pipeline import diagnosing, explaining
from layoutevo.report.steps import next_steps
from tests.support import import_file
from tests.test_verdicts import QUICK, hardware  # noqa: F401

pytestmark = pytest.mark.slow
CYCLE, FAULT, BANDWIDTH, LIBRARY_CALL = 1e-9, 1e-6, 32e9, 50
N = 4096


@pytest.fixture
def clock(monkeypatch):
    """Say how many cycles a call takes. Most go to the code that really ran most often."""

    def script(cycles, gain=3.0):
        def measured(self, probed, seconds):
            trial = self._trial(probed.call)
            trial.call()
            before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
            probed.read(lambda: trial.call() and 1)
            faults = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before
            costs = {
                (site, site): site.block.count**2 * (LIBRARY_CALL if site.callee else 1)
                for site in probed.sites
                if site.line and site.block.count
            }
            shares = {spot: cost / sum(costs.values()) for spot, cost in costs.items()}
            faults *= faults > 1000  # fewer are Python's own
            return cycles * CYCLE, probe.Readings(shares, {spot: faults * n for spot, n in shares.items()})

        monkeypatch.setattr(inspector.NumbaInspector, "_measured", measured)
        monkeypatch.setattr(
            inspector, "pace_of", lambda _, levels: Pace(CYCLE, FAULT, dict.fromkeys(levels, BANDWIDTH))
        )
        monkeypatch.setattr(diagnosing, "compare", lambda *_, **__: Comparison(Speedup(gain, gain, gain)))
        monkeypatch.setattr(explaining, "machine_for", lambda *_: find_machine("zen3"))
        monkeypatch.setattr(explaining, "FOR_EXPLAIN", diagnosing.Allowance(0, math.inf))

    return script


def explain(function, *args, **options):
    return le.explain(njit(**options)(function), args)


def kinds(profile):
    return [cause.kind for cause in profile.causes]


def text_at(profile, line):
    return profile.source[line].strip()


def divide(x, y):
    for i in range(len(x)):
        x[i] = 1 / y[i]


def test_a_test_for_a_zero_divisor_and_its_advice(clock):
    clock(8 * N)
    x, y = np.ones(N), np.full(N, 2.0)
    profile = explain(divide, x, y)
    (cause,), (advice,) = profile.causes, profile.advice
    assert (cause.kind, text_at(profile, cause.line)) == ("scalar code", "x[i] = 1 / y[i]")
    assert (advice.change, advice.speedup.value, advice.is_exact) == (Change.ERROR_MODEL, 3, True)
    assert text_at(profile, advice.line) == "def divide(x, y):" and (x == 1).all()
    for shown in (repr(profile), profile._repr_html_()):
        assert all(words in shown for words in ("divisor for zero", "3.00×", "inf or NaN", "of the time"))
    assert 0.5 < profile.frame()["share of time"].max() <= 1
    cured = explain(divide, x, y, error_model="numpy")
    assert kinds(cured) == ["arithmetic"] and not cured.advice


def total(x):
    found = 0.0
    for i in range(len(x)):
        found += x[i]
    return found


def test_the_order_of_a_sum_and_advice_that_does_not_help(clock):
    clock(3 * N, gain=1.0)
    profile = explain(total, x := np.random.default_rng(0).random(N))
    (advice,) = profile.advice
    assert kinds(profile) == ["chain"] and "order that is written" in profile.causes[0].sentence
    assert (advice.change, advice.is_exact) == (Change.FASTMATH, False)
    assert "no cure" in repr(profile) and "Use fastmath" not in repr(profile)
    assert kinds(explain(total, x, fastmath=True)) == ["arithmetic"]


def filter_along(y):
    for channel in range(y.shape[0]):
        for t in range(1, y.shape[1]):
            y[channel, t] += 0.9 * y[channel, t - 1]


def filter_across(y):
    for t in range(1, y.shape[0]):
        now, before = y[t], y[t - 1]
        for channel in range(len(now)):
            now[channel] += 0.9 * before[channel]


def tally(counts, values):
    for i in range(len(values)):
        counts[values[i]] += 1.5


def test_chains_through_registers_and_through_memory(clock):
    clock(8 * N)
    assert kinds(explain(filter_along, np.ones((8, N // 8)))) == ["chain"]
    assert kinds(explain(filter_across, np.ones((8, N // 8)))) == ["arithmetic"]
    kernel = njit(tally)
    assert kinds(le.explain(kernel, (np.ones(64), np.zeros(N, int)))) == ["chain"]
    assert kinds(le.explain(kernel, (np.ones(64), np.arange(N) % 64))) == ["scalar code"]


def scale(x, out):
    for i in range(len(x)):
        out[i] = 3 * x[i] * x[i]


def shifted(x, out, k):
    for i in range(k, len(x)):
        out[i] = 3 * x[i - 2 * k]


def by_rows(x, out):
    for i in range(x.shape[0]):
        for d in range(x.shape[1]):
            out[i, d] = 3 * x[i, d]


def until(x, out):
    for i in range(len(x)):
        if x[i] < 0:
            break
        out[i] = 3 * x[i]


def by_flat_index(x, where):
    for i in range(len(where)):
        x.flat[where[i]] += 1


def overlapping():
    x = np.zeros(N + 2)
    return x[:-2], x[2:]


@pytest.mark.parametrize(
    ("function", "arguments", "hindrance", "words"),
    [
        (scale, lambda: (np.ones(2 * N)[::2], np.ones(N)), Hindrance.UNKNOWN_STRIDES, "know the strides"),
        (scale, overlapping, Hindrance.OVERLAP, "may overlap"),
        (shifted, lambda: (np.ones(N), np.ones(N), 3), Hindrance.NEGATIVE_INDEX, "being negative"),
        (by_rows, lambda: np.ones((2, N // 3, 3)), Hindrance.SHORT, "too few turns"),
        (by_flat_index, lambda: (np.ones((60, 140))[:, ::2], np.arange(N)), Hindrance.FLAT_INDEX, "divides"),
        (until, lambda: np.ones((2, N)), Hindrance.EARLY_EXIT, "end early"),
    ],
)
def test_why_a_loop_is_scalar(clock, function, arguments, hindrance, words):
    clock(30 * N)
    profile = explain(function, *arguments())
    assert profile.causes[0].kind == "scalar code" and words in profile.causes[0].sentence
    assert profile.explanation.diagnosis.hotspots[0].loop.hindrances[0] == hindrance


def test_a_flat_index_into_a_contiguous_array_needs_no_division(clock):
    clock(30 * N)
    assert "divides" not in str(explain(by_flat_index, np.ones((60, 70)), np.arange(N)))


def the_large_ones(x, out):
    n = 0
    for value in x:
        if value > 0.5:
            out[n] = value
            n += 1
    return n


@pytest.mark.parametrize(("cycles", "is_the_limit"), [(19, True), (2, False)])
def test_branches_are_the_limit_only_if_the_loop_is_as_slow_as_wrong_guesses_make_it(
    clock, cycles, is_the_limit
):
    """The second time is that of sorted data."""
    clock(cycles * N)
    profile = explain(the_large_ones, np.random.default_rng(0).random(N), np.zeros(N))
    assert (kinds(profile)[0] == "branches") == is_the_limit


def test_a_sort_gets_no_advice_on_loops():
    """The real sampler runs, since all the time lies outside the kernel's own lines."""

    def in_order(x):
        return np.sort(x)

    profile = explain(in_order, np.random.default_rng(0).random(20 * N))
    assert kinds(profile)[0] == "library calls" and "innermost" not in profile.causes[0].sentence


def test_bandwidth_is_the_limit_only_near_it(clock):
    """Each of the two arrays has 2 MiB, which L2 must fetch."""
    x, out = np.ones((2, 1 << 18))
    clock(2 * x.nbytes / BANDWIDTH / CYCLE / 0.8)
    fast = explain(scale, x, out)
    assert kinds(fast) == ["bandwidth"] and "80% of the bandwidth" in fast.causes[0].sentence
    clock(2 * x.nbytes / BANDWIDTH / CYCLE / 0.1)
    assert kinds(explain(scale, x, out)) == ["arithmetic"]


def with_temporaries(points, origin):
    nearest = np.inf
    for point in points:
        nearest = min(nearest, np.abs(point - origin).max())
    return nearest


def without_temporaries(points, origin):
    nearest = np.inf
    for i in range(len(points)):
        nearest = min(nearest, max(abs(points[i, 0] - origin[0]), abs(points[i, 1] - origin[1])))
    return nearest


def test_allocation_in_a_loop(clock):
    clock(100 * N)
    profile = explain(with_temporaries, *(args := (np.ones((N, 2)), np.zeros(2))))
    assert kinds(profile) == ["allocation"] and "np.abs" in text_at(profile, profile.causes[0].line)
    assert profile.explanation.diagnosis.hotspots[0].allocations == N
    assert "allocation" not in kinds(explain(without_temporaries, *args))


def fresh(n):
    out = np.empty(n)
    for i in range(0, n, 512):
        out[i] = i
    return out


def reused(out):
    for i in range(0, len(out), 512):
        out[i] = i


def test_page_faults(clock):
    """glibc maps a block of over 32 MiB afresh each time."""
    setting = Path("/sys/kernel/mm/transparent_hugepage/enabled")
    if setting.exists() and "[always]" in setting.read_text():
        pytest.skip("every large block gets huge pages here")
    clock((pages := 9000) * FAULT / CYCLE)
    profile = explain(fresh, 512 * pages)
    assert kinds(profile)[0] == "page faults"
    assert sum(one.faults for one in profile.explanation.diagnosis.hotspots) == pytest.approx(pages, rel=0.15)
    assert "page faults" not in kinds(explain(reused, np.ones(512 * pages)))


def sines(x):
    for i in prange(len(x)):
        x[i] = math.erf(x[i])


def test_a_call_in_a_parallel_loop(clock):
    clock(60 * N)
    profile = explain(sines, np.ones(N), parallel=True)
    assert kinds(profile) == ["library calls"] and "erf" in text_at(profile, profile.causes[0].line)
    assert "above all of erf" in repr(profile) and "on one thread" in repr(profile)


@jitclass([("x", float64), ("v", float64)])
class Particle:
    def __init__(self, x):
        self.x, self.v = x, 1.0


def drift(particles):
    for one in particles:
        one.x += one.v


def test_a_long_list_of_objects_is_not_walked_and_gets_records(clock, monkeypatch):
    clock(30 * N)
    particles = njit(lambda: typed.List([Particle(float(n)) for n in range(N)]))()
    items, item = [], typed.List.__getitem__
    monkeypatch.setattr(typed.List, "__getitem__", lambda *args: items.append(0) or item(*args))
    profile = explain(drift, particles)
    assert kinds(profile) == ["objects"] and len(items) < 100 and particles[7].x == 7
    assert [(one.change, one.text, one.gains) for one in profile.advice] == [("records", "particles", True)]
    cured = explain(drift, np.zeros(N, [("x", "f8"), ("v", "f8")]))
    assert "objects" not in kinds(cured) and not cured.advice


SCRIPT = """
import numpy as np
from numba import njit


@njit(cache={})
def double(x):
    x *= 2
"""


@pytest.mark.parametrize("is_cached", [False, True])
def test_compiling(clock, tmp_path, is_cached, monkeypatch):
    clock(N)
    monkeypatch.setattr(advice, "compiling_seconds", lambda compiled: 600)
    (path := tmp_path / f"compiles_{is_cached}.py").write_text(SCRIPT.format(is_cached))
    with le.capture() as captured:
        import_file(path).double(np.ones(N))
    captured.seconds, captured.compiling, captured.copying, captured.series[0].seconds = 4, 3, 0, 0.5
    profile = le.explain(captured)
    assert (kinds(profile)[0] == "compiling") == ("75% of the program" in repr(profile)) == (not is_cached)
    assert [(one.change, one.line) for one in profile.advice] == [("cache", f"{path.name}:6")] * (
        not is_cached
    )
    assert (tmp_path / "__pycache__").exists() >= is_cached >= any(tmp_path.rglob("*.nbi"))


def test_keep_names_the_cure_that_no_patch_may_hold(clock, hardware, monkeypatch, tmp_path):  # noqa: F811
    hardware(lambda kind, shape: 1e-5)
    clock(8 * N)
    monkeypatch.setattr("layoutevo.pipeline.stages.AFTER_KEEP", diagnosing.Allowance(0, math.inf))
    le.evolve(njit(divide), (np.ones(N), np.ones(N)), **QUICK).save(tmp_path / "result.json")
    result = le.load(tmp_path / "result.json")
    assert result.verdict == "keep" and kinds(result) == ["scalar code"] and not result.patches
    assert 'error_model="numpy"' in next_steps(result)[-1].sentence
    assert "divisor for zero" in le.html_report(result)


def test_the_command_and_another_machine(clock, monkeypatch):
    clock(10 * 40**3)
    found = json.loads(CliRunner().invoke(app, ["explain", "mm-ijk", "--shape", "40", "--json"]).stdout)
    assert found["causes"][0]["line"] == found["diagnosis"]["hotspots"][0]["lines"][0]
    monkeypatch.setattr(NumbaRunner, "inspector", None)
    profile = le.explain(njit(divide), (np.ones(N), np.ones(N)), machine="zen3")
    assert not profile.explanation.diagnosis and "counts cannot tell" in profile.causes[0].sentence


def test_the_watcher_sees_the_line_that_a_kernel_waits_on(monkeypatch):
    arrived, released, watch = threading.Event(), threading.Event(), probe._watch

    @ctypes.CFUNCTYPE(None)
    def wait():
        arrived.set()
        released.wait()

    def some_samples(where, usage, samples):
        if not len(samples):
            return 0
        arrived.wait()
        taken = watch(where, usage, samples[:5])
        released.set()
        return taken

    @njit
    def kernel(x):
        x[0] = 1
        wait()
        x[1] = 2

    def once(self, probed, seconds):
        arrived.clear(), released.clear()
        return 1.0, probed.read(lambda: self._trial(probed.call).call() and 1)

    released.set()
    monkeypatch.setattr(probe, "_watch", some_samples)
    monkeypatch.setattr(inspector.NumbaInspector, "_measured", once)
    profile = le.explain(kernel, (np.zeros(2),))
    seconds = profile.explanation.diagnosis.seconds
    assert {text_at(profile, line): time for line, time in seconds.items()} == {"wait()": 1.0}
