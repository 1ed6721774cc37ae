"""Huge pages and reuse for what a kernel allocates: what is offered, and that no answer changes."""

import mmap

import numpy as np
import pytest
from numba import njit

import layoutevo as le
from layoutevo.backends.registry import open_runner
from layoutevo.handover.edit import NoEdit
from layoutevo.handover.functions import Function, Sources
from layoutevo.pipeline.binding import from_calls
from layoutevo.program.rewrite import Rewrite, RewriteKind
from layoutevo.rewriting import applying
from layoutevo.rewriting.placement import rewriter
from layoutevo.rewriting.placement.allocator import HUGE_PAGE
from layoutevo.rewriting.placement.editing import HUGE, SPARE
from layoutevo.rewriting.placement.rewriter import Placement
from layoutevo.rewriting.placement.sites import sites_in
from layoutevo.rewriting.placement.writes import is_written_first
from tests.support import import_file

LARGE_SHAPE, FRESH_SHAPE = (1100, 500), (2100, 2100)  # of float64: past 4 MiB, and past 32 MiB


def kernel_with(tmp_path, *lines):
    text = "import numpy as np\nfrom numba import njit\n\n\n@njit\ndef kernel(a, c):\n    n, m = a.shape\n"
    (path := tmp_path / "placed.py").write_text(text + "".join(f"    {line}\n" for line in lines))
    return import_file(path).kernel


def everywhere(kernel, placement):
    """The kernel with every allocation placed so."""
    placer, sites = SPARE if placement == Placement.REUSED else HUGE, sites_in(Function(kernel, Sources()))
    facts = (*(f"{placer} {one.name}" for one in sites), f"keep 2 {16 << 20}")
    return applying.rewritten([kernel], (Rewrite(RewriteKind.PLACEMENT, "kernel", placement, facts),))


@pytest.mark.parametrize(
    ("lines", "is_written"),
    [
        (["w[:] = 0"], True),
        (["w.fill(1)"], True),
        (["k = w.shape[0]", "w[...] = a"], True),
        (["for i in range(n):", "    for j in range(a.shape[1]):", "        w[i, j] = a[i, j]"], True),
        (["for i in range(len(w)):", "    w[i] = 0"], True),
        (["w[:] += 1"], False),
        (["w[1:] = 0"], False),
        (["if c:", "    w[:] = 0"], False),
        (["for i in range(m):", "    w[i] = 0"], False),
        (["for i in range(1, n):", "    w[i] = 0"], False),
        (["for i in range(n):", "    w[i] = w[i - 1]"], False),
        (["for i in range(n):", "    w[i, i] = 0"], False),
        (["for i in range(n):", "    if a[i, 0]:", "        continue", "    w[i] = 0"], False),
        (["for i in range(c):", "    w[:] = 0"], False),
        (["n = c", "for i in range(n):", "    w[i] = 0"], False),
    ],
)
def test_an_empty_array_counts_as_written_only_if_all_of_it_surely_is(tmp_path, lines, is_written):
    kernel = kernel_with(tmp_path, "w = np.empty((n, m))", *lines, "return w[0, 0]")
    assert is_written_first(next(sites_in(Function(kernel, Sources())))) == is_written


@pytest.mark.slow
def test_allocations_keep_their_values_types_and_orders_and_results_stay_apart(tmp_path):
    kernel = kernel_with(
        tmp_path,
        "w = np.zeros((n, m))",
        "w[0] += a[0]",
        "return w, a * np.float32(0.1) - 1 / c",
    )
    (placed,), rng = everywhere(kernel, Placement.REUSED).kernels, np.random.default_rng(0)
    calls = [(np.asfortranarray(rng.random(shape)), 3) for shape in [LARGE_SHAPE] * 3 + [(3, 4)]]
    for _ in range(2):  # the second time, the blocks hold old values
        for ours, call in zip([placed(*call) for call in calls], calls):
            for found, wanted in zip(ours, kernel(*call), strict=True):
                assert found.strides == wanted.strides
                np.testing.assert_array_equal(found, wanted, strict=True)
        del ours, found
    with pytest.raises(ZeroDivisionError):
        placed(calls[0][0], 0)


@pytest.mark.slow
def test_a_complex_zero_divisor_in_an_array_still_raises(tmp_path):
    (placed,) = everywhere(kernel_with(tmp_path, "return a / c"), Placement.HUGE).kernels
    with pytest.raises(ZeroDivisionError):
        placed(np.ones((2, 2), complex), np.zeros((2, 2), complex))


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(mmap, "MADV_HUGEPAGE"), reason="needs a system with huge pages")
def test_wraps_allocator_serves_a_helper_too():
    ones = njit(lambda shape: np.ones(shape))
    kernel = njit(lambda shape: (ones(shape), np.zeros(shape)))
    everything = Rewrite(RewriteKind.PLACEMENT, kernel.py_func.__qualname__, Placement.ALIGNED)
    (placed,) = applying.rewritten([kernel], (everything,)).kernels
    arrays = placed(FRESH_SHAPE)
    assert [(one[-1, -1], one.ctypes.data % HUGE_PAGE) for one in arrays] == [(1, 0), (0, 0)]


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(mmap, "MADV_HUGEPAGE"), reason="needs a system with huge pages")
def test_code_that_is_compiled_after_a_placed_kernel_calls_its_own_callees():
    def turned(tiles, values, i, j):
        tiles[i:, j:, 0] = values[:-i, :-j]
        tiles[:i, j:, 0] = values[-i:, :-j]
        tiles[i:, :j, 0] = values[:-i, -j:]
        tiles[:i, :j, 0] = values[-i:, -j:]

    values = np.arange(64.0).reshape(8, 8)
    everything = Rewrite(RewriteKind.PLACEMENT, turned.__qualname__, Placement.ALIGNED)
    for kernel in (*applying.rewritten([njit(turned)], (everything,)).kernels, njit(turned)):
        tiles = le.Layout.parse("1,1,0,0/axes=2,0,1", (8, 8, 2)).pack(np.zeros((8, 8, 2)))
        kernel(tiles, values, 3, 2)
        np.testing.assert_equal(tiles.unpack()[..., 0], np.roll(values, (3, 2), (0, 1)))


def test_memory_that_may_be_read_first_is_not_reused_whatever_a_saved_result_says(tmp_path):
    kernel = kernel_with(tmp_path, "w = np.empty((n, m))", "w[0] = a[0]", "return w.sum()")
    (text,) = everywhere(kernel, Placement.REUSED).files.values()
    assert f"w = {HUGE}(np.empty((n, m)))" in text.decode() and SPARE not in text.decode()


def test_an_allocation_that_has_left_the_source_is_noticed(tmp_path):
    rewrite = Rewrite(RewriteKind.PLACEMENT, "kernel", Placement.HUGE, (f"{HUGE} kernel: w = np.ones(n)",))
    with pytest.raises(NoEdit, match="no longer has"):
        applying.rewritten([kernel_with(tmp_path, "return np.zeros(n)")], (rewrite,)).sources()


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(mmap, "MADV_HUGEPAGE"), reason="needs a system with huge pages")
def test_the_survey_reuses_only_temporaries_and_its_edit_aligns_the_result(tmp_path, monkeypatch):
    monkeypatch.setattr(rewriter, "_share_of_faults", lambda *_: 0.5)
    monkeypatch.setattr(rewriter, "huge_page", lambda: HUGE_PAGE)
    made = ["scratch = np.zeros((n, m))", "unread = np.empty((n, m))", "out = np.ones((n, m))"]
    kernel = kernel_with(
        tmp_path, *made, "unread[0, 0] = c", "out[0, 0] = scratch[c, c] + unread[0, 0]", "return out"
    )
    args = np.ones(FRESH_SHAPE), 2
    program = from_calls([le.Call(kernel, args)])
    (runner := open_runner(program, True, 600)).prepare(program.steps[0], {})
    survey = runner.survey(program.steps[0], [RewriteKind.PLACEMENT])
    offered = {one.rewrite.value: one.rewrite for one in survey.alleles}
    assert offered.keys() == {*Placement}
    reused = [one for one in offered[Placement.REUSED].facts if one.startswith(SPARE)]
    assert reused == [f"{SPARE} kernel: {made[0]}"]
    assert [one.line for one in survey.obstacles] == [f"{tmp_path / 'placed.py'}:9"]
    out = applying.rewritten([kernel], (offered[Placement.ALIGNED],)).kernels[0](*args)
    assert out.ctypes.data % HUGE_PAGE == 0
    np.testing.assert_array_equal(out, kernel(*args), strict=True)
