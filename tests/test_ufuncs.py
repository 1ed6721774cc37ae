"""`@guvectorize`, `@vectorize`, `@stencil` and methods of a jitclass are captured, explained and tuned."""

import numpy as np
import pytest
from numba import float64, guvectorize, stencil, vectorize
from numba.experimental import jitclass

import layoutevo as le
from layoutevo.backends.numba_cpu.looping import fixed_operands
from layoutevo.measure.bench import Bench
from layoutevo.pipeline.binding import from_captured
from layoutevo.program.callables import kernel_of
from tests.scripted_clock import simulate
from tests.support import made_up_result

pytestmark = pytest.mark.slow
SHAPE = 96, 80


def total(series, out):
    out[0] = 0
    for value in series:
        out[0] += value


def random_total(series, out):
    out[0] = series[0] + np.random.random()


def used_up(series, out):
    out[0], series[0] = series[0], 0


@stencil
def smooth(a):
    return 0.5 * a[-1, 0] + a[0, 1]


@jitclass([("grid", float64[:, :])])
class Field:
    def __init__(self, grid):
        self.grid = grid

    def fall(self, share):
        for j in range(self.grid.shape[1]):
            for i in range(1, self.grid.shape[0]):
                self.grid[i, j] += share * self.grid[i - 1, j]


def gufunc(core, operand="f8[:]"):
    return guvectorize([f"void({operand}, f8[:])"], "(n)->()")(core)


@pytest.fixture(scope="module")
def totals():
    return gufunc(total)


@pytest.fixture
def grid():
    return np.random.default_rng(0).random(SHAPE)


def evolve_for(monkeypatch, wanted, kernel, args):
    """A run in which a layout with these letters is really run and checked, and said to be faster."""

    def sample(bench, step, plan, really=Bench._sample):
        return really(bench, step, plan) * 0 + (0.5 if wanted in map(str, plan.values()) else 1.0)

    simulate(monkeypatch.setattr)
    monkeypatch.setattr(Bench, "_sample", sample)
    return le.evolve(kernel, args, generations=0, budget=3000, family="strided", progress=False)


def test_a_gufunc_is_tuned_and_keeps_its_ways_of_being_called(totals, grid, monkeypatch):
    series = np.asfortranarray(grid)
    result = evolve_for(monkeypatch, "C", totals, (series,))
    assert (result.verdict, str(result.layouts["series"])) == ("switch", "C")
    fast, out = result.wrap(totals), np.zeros(SHAPE[0])
    assert fast(series, out=out) is out
    for found in (out, fast(series), fast(*result.pack(series)), fast(series.T, axis=0)):
        np.testing.assert_array_equal(found, np.cumsum(grid, axis=1)[:, -1], strict=True)
    np.testing.assert_equal(series, grid)


def test_explain_counts_the_walk_of_numpys_loops_on_the_line_of_the_core(totals, grid):
    profile = le.explain(totals, (np.asfortranarray(grid),), machine="zen3")
    (row,) = [one for one in profile.lines if one.array == "series"]
    assert (row.line, row.accesses) == (f"test_ufuncs.py:{total.__code__.co_firstlineno + 2}", grid.size)


def test_a_new_output_has_the_order_that_numpy_would_have_given_it(grid):
    halved = vectorize(["f8(f8)"])(lambda a: a / 2)
    result = made_up_result({"a": le.Layout.parse("F", SHAPE)}, "<lambda>", "float64", ("a", "out"))
    found = result.wrap(halved)(grid)
    assert found.flags.c_contiguous and (found == grid / 2).all()


@pytest.mark.filterwarnings("ignore:smooth is timed as wrap")
def test_a_stencil_is_tuned(grid, monkeypatch):
    result, expected = evolve_for(monkeypatch, "F", smooth, (grid,)), np.zeros(SHAPE)
    expected[1:, :-1] = 0.5 * grid[:-1, :-1] + grid[1:, 1:]
    assert result.verdict == "switch"
    np.testing.assert_array_equal(result.wrap(smooth)(grid), expected, strict=True)


def test_a_method_is_tuned_and_its_instance_is_left_alone(grid, monkeypatch):
    field, expected = Field(grid.copy()), Field(grid.copy())
    result = evolve_for(monkeypatch, "F", field.fall, (0.5,))
    assert result.verdict == "switch" and (field.grid == grid).all()
    result.wrap(field.fall)(0.5)
    expected.fall(0.5)
    np.testing.assert_array_equal(field.grid, expected.grid)


def test_capture_sees_each_kind(totals, grid):
    field = Field(grid.copy())
    with le.capture() as captured:
        totals(grid), smooth(grid), field.fall(0.5)
    for series in captured.series:
        for tally in (series, *series.samples.values()):
            tally.seconds = 1.0
    assert {step.kernel_name for step in from_captured(captured).steps} >= {"total", "smooth", "fall"}


@pytest.mark.parametrize(
    ("core", "operand", "reason"),
    [
        (random_total, "f8[:]", "random"),
        (used_up, "f8[:]", "write to an input"),
        (total, "f8[::1]", "contiguous"),
    ],
)
def test_operands_whose_order_could_show_in_the_answer_stay(core, operand, reason):
    assert reason in fixed_operands(kernel_of(gufunc(core, operand)))["series"].reason
