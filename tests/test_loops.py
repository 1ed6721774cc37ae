"""Changed loops: what is offered with which layouts, what is refused, and that only the time changes."""

import subprocess
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pytest

import layoutevo as le
from layoutevo.backends.numba_cpu.runner import NumbaRunner
from layoutevo.backends.registry import open_runner
from layoutevo.handover.edit import NoEdit
from layoutevo.measure.bench import Bench
from layoutevo.pipeline.binding import from_calls
from layoutevo.program.rewrite import Rewrite, RewriteKind
from layoutevo.rewriting import applying
from layoutevo.rewriting.loops.proof import Proof
from tests.differential.loop_changes import WRONG, behaviour, check_nest, offered, survey, with_facts
from tests.scripted_clock import simulate
from tests.support import import_file, made_up_result

pytestmark = pytest.mark.slow
HEAD = "import numpy as np\nfrom numba import njit, prange\n\n\n"
FILTERS = """\
@njit
def kernel(x, y):
    for s in range(len(x)):
        state = 0.0
        for i in range(x.shape[1]):
            state = 0.25 * x[s, i] + 0.5 * state  # the recurrence
            y[s, i] = state
"""
SYSTEMS = """\
@njit
def kernel(b, x):
    n, scratch = b.shape[1], np.zeros(b.shape[1])
    for s in range(len(b)):
        for i in range(1, n):
            scratch[i] = 1 / b[s, i]
            x[s, i] = (1 - x[s, i - 1] * scratch[i - 1]) * scratch[i]
        for i in range(n - 2, 0, -1):
            x[s, i] -= scratch[i] * x[s, i + 1]
    return scratch.sum()
"""
WINDOWS = """\
@njit
def kernel(image, weights, out):
    for i in range(out.shape[0]):
        for j in range(out.shape[1]):
            total = 0.0
            for p in range(weights.shape[0]):
                for q in range(weights.shape[1]):
                    total += weights[p, q] * image[i + p, j + q]
            out[i, j] = total
"""
GATHERS = """\
@njit(parallel=True)
def kernel(views, places, out, step):
    for z in prange(out.shape[0] // step):
        for v in range(len(views)):
            for x in range(out.shape[1]):
                out[z, x] += views[v, z, places[v, x]] * 0.3
"""
NESTS = 5
NEST_WITH_A_DEPENDENCE = 8


def kernel_of(tmp_path, text):
    (path := tmp_path / "loops.py").write_text(HEAD + text)
    return import_file(path).kernel


def random(*shapes):
    return [np.random.default_rng(n).random(shape) + 1 for n, shape in enumerate(shapes)]


def followers(allele):
    return {place: str(layout) for place, layout in allele.follows.items()}


def assert_same_behaviour(kernel, rewrite, *makers):
    (changed,) = applying.rewritten([kernel], (rewrite,)).kernels
    for make in makers:
        assert behaviour(changed, make()) == behaviour(kernel, make())


def test_lanes_win_with_their_layouts_and_are_handed_over_every_way(tmp_path, monkeypatch):
    def sample(bench, step, plan, really=Bench._sample):
        is_together = bench.rewrites and {name: str(one) for name, one in plan.items()} == {
            "x": "F",
            "y": "F",
        }
        return really(bench, step, plan) * 0 + (0.25 if is_together else 1.0 + bool(bench.rewrites or plan))

    simulate(monkeypatch.setattr)
    monkeypatch.setattr(Bench, "_sample", sample)
    kernel = kernel_of(tmp_path, FILTERS)
    result = le.evolve(kernel, random(*[(64, 2000)] * 2), generations=0, budget=3000, progress=False)
    assert result.verdict == "switch" and "the loop over s runs innermost" in result.rewrites[0].words
    expected = behaviour(kernel, random(*[(70, 9)] * 2))
    assert behaviour(result.wrap(kernel), random(*[(70, 9)] * 2)) == expected

    subprocess.run(["patch", "-s", tmp_path / "loops.py"], input=result.patch, text=True, check=True)
    assert "# the recurrence" in (tmp_path / "loops.py").read_text() and "layoutevo" not in result.patch
    variables = vars(import_file(tmp_path / "loops.py")) | dict(zip("xy", random(*[(70, 9)] * 2)))
    exec("\n".join(result.offered_edit.usage), variables)
    assert behaviour(lambda *_: None, [variables["x"], variables["y"]]) == expected


def test_lanes_without_their_layouts_are_given_up_and_still_get_their_share(tmp_path, monkeypatch):
    def sample(bench, step, plan):
        assert plan or not bench.rewrites, "a plan that was given up is timed"
        return 0.25 if bench.rewrites and {*map(str, plan.values())} == {"F"} and len(plan) == 2 else 1.0

    simulate(monkeypatch.setattr)
    monkeypatch.setattr(Bench, "_sample", sample)
    monkeypatch.setattr(Bench, "packing_seconds", lambda bench, plan: (1.0, 1.0))
    monkeypatch.setattr(NumbaRunner, "outlasts", lambda runner, plan, seconds: not plan)
    kernel = kernel_of(tmp_path, FILTERS)
    result = le.evolve(kernel, random(*[(64, 2000)] * 2), generations=0, budget=3000, progress=False)
    assert result.verdict == "switch" and not result.untried
    assert "gives under 0.33×" in str(result) and result.shares.timed


def test_a_zero_divisor_leaves_what_the_original_leaves_and_overlap_takes_the_old_loops(tmp_path):
    def with_a_zero(row):
        b, x = random((11, 7), (11, 7))
        b[row, 4] = 0
        return b, x

    def overlapping():
        (both,) = random((12, 7))
        return both[:-1], both[1:]

    kernel = kernel_of(tmp_path, SYSTEMS)
    best = survey(kernel, random(*[(2000, 100)] * 2)).alleles[0]
    assert followers(best) == {"b": "F", "x": "F"}
    assert "ZeroDivisionError" in behaviour(kernel, with_a_zero(6))[0]
    makers = [lambda row=row: with_a_zero(row) for row in (0, 6, 10)]
    makers += [overlapping, lambda: random((11, 7), (11, 7)), lambda: random((0, 7), (0, 7))]
    assert_same_behaviour(kernel, with_facts(best.rewrite, width=4), *makers)


def test_many_long_streams_get_lane_tiles_which_hold_at_any_extents(tmp_path):
    def arguments(count, zero=None):
        arrays = random(*[(count, 7)] * 3)
        arrays[1][zero or 0, 3] = zero is None
        return arrays

    text = SYSTEMS.replace("(b, x)", "(a, b, x)").replace("1 / b[s, i]", "a[s, i] / b[s, i]")
    kernel = kernel_of(tmp_path, text)
    (tiled,) = [
        one
        for one in survey(kernel, random(*[(8000, 100)] * 3)).alleles
        if "width=32" in one.rewrite.facts and one.follows
    ]
    assert followers(tiled) == dict.fromkeys("abx", "0,0,0,0,0/C")
    result = made_up_result(tiled.follows, dtype="float64", parameters=("a", "b", "x"))
    result = replace(
        result, candidates=(result.candidates[0], replace(result.recommended, rewrites=(tiled.rewrite,)))
    )
    program = from_calls([le.Call(kernel, arguments(8000))])
    handover = next(open_runner(program, True, 600).rewritten((tiled.rewrite,)).handovers(tiled.follows))
    (text,) = handover.edit.files.values()
    assert b"< 0" not in text
    (tmp_path / "patched.py").write_bytes(text)
    patched, fast = vars(import_file(tmp_path / "patched.py")), result.wrap(kernel)
    for case in (96,), (127,), (33,), (127, 100):
        expected = behaviour(kernel, arguments(*case))
        assert behaviour(fast, arguments(*case)) == expected
        variables = patched | dict(zip("abx", arguments(*case)))
        for line in handover.usage:
            with suppress(ZeroDivisionError):
                exec(line, variables)
        assert behaviour(lambda *_: None, [variables["x"]])[-1] == expected[-1]


def test_the_first_largest_or_nan_is_found_under_a_signature_that_lanes_make_contiguous(tmp_path):
    def arguments():
        (x,) = random((9, 6))
        x[1, 2:4], x[2, 3:5], x[3, 0], x[4] = 7, np.nan, np.nan, 1
        return x, np.zeros(9)

    text = '@njit("void(f8[:, :], f8[:])")\ndef kernel(x, y):\n    for s in range(len(x)):\n'
    kernel = kernel_of(tmp_path, text + "        y[s] = np.argmax(x[s, 1:]) + 10 * x[s].argmin()\n")
    contiguous = Rewrite(RewriteKind.SIGNATURE, "kernel", "contiguous", ("kernel CC",))
    done = applying.rewritten([kernel], (with_facts(offered(kernel, arguments())[0], width=4), contiguous))
    assert not done.obstacle and b"f8[:, ::1]" in b"".join(done.files.values())
    assert behaviour(done.kernels[0], arguments()) == behaviour(kernel.py_func, arguments())


def test_a_temporary_that_broadcasts_to_more_axes_can_be_surveyed(tmp_path):
    text = """
@njit
def kernel(x, table, y):
    sums = x + table.T
    for j in range(len(y)):
        for i in range(len(x)):
            y[j] = 0.5 * y[j] + sums[j, i]
"""
    assert survey(kernel_of(tmp_path, text), random((600,), (600, 600), (600,))).alleles


def test_a_window_gets_its_row_innermost_with_no_array_moved_and_other_types_still_work(tmp_path):
    kernel = kernel_of(tmp_path, WINDOWS)
    alleles = survey(kernel, random((304, 304), (5, 5), (300, 300))).alleles
    best = next(one for one in alleles if not one.follows)
    assert "counter=j" in best.rewrite.facts
    shapes = (9, 14), (3, 2), (7, 13)
    narrow = [one.astype(np.float32) for one in random(*shapes)]
    makers = [lambda: random(*shapes), lambda: [one.copy() for one in narrow]]
    assert_same_behaviour(kernel, with_facts(best.rewrite, width=4), *makers)


def test_a_parallel_kernel_stays_parallel_and_a_negative_index_still_wraps(tmp_path):
    def arguments(views, slices, width, step=1):
        places = np.random.default_rng(0).integers(-width, width, (views, width))
        return random((views, slices, width))[0], places, np.ones((slices, width)), step

    kernel = kernel_of(tmp_path, GATHERS)
    best = survey(kernel, arguments(40, 64, 256)).alleles[0]
    assert best.follows.keys() == {"views", "out"} and "way=shared out" in best.rewrite.facts
    (text,) = applying.rewritten([kernel], (best.rewrite,)).files.values()
    assert text.count(b"in prange(") == 2
    sizes = (3, 5, 7), (2, 37, 1), (3, 5, 7, 0)
    assert_same_behaviour(kernel, best.rewrite, *(lambda size=size: arguments(*size) for size in sizes))


@pytest.mark.parametrize(
    ("statement", "reason"),
    [
        ("y[s, i] = x[s, i] + y[s - 1, i + 1] * y[s, i - 1]", "depend on another through y"),
        ("y[int(x[s, i]), i + 1] += y[s, i]", "depend on another through y"),
        ("total += x[s, i]", "depend on another through total"),
        ("y[s, i] = y[s, i - 1] + np.random.random()", "may have effects"),
        ("if x[s, i] > 5: return total", "may end the loop"),
    ],
)
def test_what_cannot_be_proved_stays_and_its_line_is_given(tmp_path, statement, reason):
    loops = "    total = 0.0\n    for s in range(1, len(x)):\n        for i in range(1, x.shape[1] - 1):\n"
    kernel = kernel_of(
        tmp_path, f"@njit\ndef kernel(x, y):\n{loops}            {statement}\n    return total\n"
    )
    found = survey(kernel, random(*[(500, 500)] * 2))
    assert not found.alleles
    assert [(one.line.rpartition(":")[2], reason in one.reason) for one in found.obstacles] == [("10", True)]


@pytest.mark.parametrize(
    ("above", "statement"),
    [
        ("", "row = np.full(2, 0.5 if n else 1.0)\n        y[:2, s] = row"),
        ("", "y[:, s] //= 0.1"),
        ("", "y[0, s] = np.copysign(1.0, x[0, s] * y[1, s])"),
        ("", "x[:, s] = y[:, s] = x[:, s] * 0.5"),
        ("", "y[0, s] = int(x[0, s]) * (1 << 63)"),
        ("", "y[0, s] = s << int(x[0, s])"),
        ("from numpy import all", "y[0, s] = 1"),
        ("S = 2.0\nscaled = njit('f8(f8)')(scaled)\nS = 3.0", "y[0, s] = scaled(x[0, s])"),
    ],
)
def test_what_numba_does_otherwise_than_the_lanes_would_gets_none(tmp_path, above, statement):
    def has_lanes(above, statement):
        helper = "def scaled(x):\n    return x * S\n\n\n"
        loops = "    for s in range(x.shape[1]):\n        for i in range(1, len(x)):\n"
        body = f"{loops}            y[i, s] = x[i, s] + y[i - 1, s]\n        {statement}\n"
        kernel = kernel_of(tmp_path, f"{helper}{above}\n@njit\ndef kernel(x, y, n):\n{body}")
        with suppress(NoEdit):
            rewrites = [
                one for one in offered(kernel, [*random((9, 9), (9, 9)), 1]) if "counter=s" in one.facts
            ]
            return bool(rewrites and applying.rewritten([kernel], (rewrites[0],)))
        return False

    assert not has_lanes(above, statement)
    assert "S" not in above or has_lanes(above.rpartition("\n")[0], statement)


def test_a_helpers_constants_are_not_folded_and_a_zero_divisor_ends_no_loop_late(tmp_path):
    text = """\
@njit
def signed(x, keep=True):
    min = x
    return min if ~keep else -min


@njit
def kernel(x, y, zero):
    for s in range(x.shape[1]):
        step, k = 100 // (s - zero), 0
        while k < 200:
            k += abs(step)
        for i in range(1, len(x)):
            y[i, s] = signed(x[i, s]) + y[i - 1, s] * k
"""
    kernel = kernel_of(tmp_path, text)
    rewrite = next(one for one in offered(kernel, [*random((9, 9), (9, 9)), -1]) if "counter=s" in one.facts)
    makers = [lambda zero=zero: [*random((5, 9), (5, 9)), zero] for zero in (-1, 6)]
    assert_same_behaviour(kernel, with_facts(rewrite, width=4), *makers)


def test_a_break_that_only_some_lanes_take_ends_only_theirs(tmp_path):
    loops = "    for s in range(len(x)):\n        for i in range(x.shape[1]):\n"
    body = "            if x[s, i] > 1.7:\n                break\n            y[s, i] = 0\n"
    kernel = kernel_of(tmp_path, f"@njit\ndef kernel(x, y):\n{loops}{body}")
    assert_same_behaviour(kernel, offered(kernel, random((9, 9), (9, 9)))[0], lambda: random((9, 9), (9, 9)))


def test_fastmath_keeps_its_loops(tmp_path):
    assert not offered(
        kernel_of(tmp_path, FILTERS.replace("njit", "njit(fastmath=True)")), random((9, 9), (9, 9))
    )


@pytest.mark.parametrize("seed", range(NESTS))
def test_generated_nests_keep_their_bits(seed, tmp_path):
    assert (outcome := check_nest(seed, tmp_path)).status != WRONG, outcome.details


def test_a_fault_in_the_proof_would_show(tmp_path, monkeypatch):
    monkeypatch.setattr(Proof, "is_overtaken", lambda *_: False)
    assert check_nest(NEST_WITH_A_DEPENDENCE, tmp_path).status == WRONG
