"""What a result gives as the cause of its verdict, what it says to do next, and what it leaves out."""

import platform
import re
import sys
from dataclasses import replace

import numpy as np
import pytest
from numba import njit

import layoutevo as le
from layoutevo.candidate import BLOCK_SHAPE, EVOLVED
from layoutevo.report import causes, wording
from layoutevo.report.causes import line_in_words
from layoutevo.report.steps import next_steps
from layoutevo.systems import require_a_supported_system
from tests.test_verdicts import QUICK, arrays, hardware, mix  # noqa: F401


@njit
def two_column_walks(P, Q, idle):
    for j in range(P.shape[1]):
        for i in range(P.shape[0]):
            P[i, j] += Q[i, j]
    idle[0, 0] = 1


@njit
def scale_first(points, factor):
    for _ in range(20):
        for i in range(len(points)):
            points[i, 0] *= factor


def walks():
    return np.ones((1500, 72)), np.ones((1500, 72)), np.ones((64, 64))


def kinds_of(result):
    return [cause.kind for cause in result.causes]


@pytest.mark.slow
def test_a_gain_has_its_cause_its_shares_and_pictures_of_what_changes(hardware):  # noqa: F811
    """P saves a factor of 4 and Q one of 2, so their shares are 2 to 1."""
    hardware(lambda kind, shape: (0.25 if kind["P"] == "F" else 1) * (0.5 if kind["Q"] == "F" else 1))
    result = le.evolve(two_column_walks, walks(), family="strided", **QUICK)
    cause = result.causes[0]
    assert cause.kind == causes.COLUMN_WALK and result.source[cause.line].strip() == "P[i, j] += Q[i, j]"
    assert result.shares.timed and result.shares.parts == pytest.approx({"P": 2 / 3, "Q": 1 / 3}, abs=0.01)
    page = le.html_report(result)
    assert page.index(result.sentence[:20]) < page.index("down the columns") < page.index("What to do")
    assert re.findall("<h3>(.*)</h3>", page) == ["P, Q"]
    first, *_, last = next_steps(result)
    assert "8.00×" in first.sentence and "patch -p1" in first.code[1]
    assert last.sentence.startswith("Swapping the loops")


def test_a_kernel_with_nothing_to_tune_still_has_its_counts():
    result = le.evolve(njit(lambda x: x[::4].sum()), (np.ones(1 << 16),), **QUICK)
    assert result.verdict == "keep" and kinds_of(result) == [causes.SKIPPING]
    assert "timed" not in result.causes[0].sentence


@pytest.mark.slow
def test_a_gain_from_vectors_says_so(hardware):  # noqa: F811
    """The array fits in L1, so no miss is saved."""
    hardware(
        lambda kind, shape: 0.4 if kind["points"] == "F" else 1,
        real=True,
        cost=lambda plan: 0.5 if str(plan.get("points")) == "F" else 1,
    )
    result = le.evolve(
        scale_first, (np.ones((2000, 3), np.float32), np.float32(1)), family="strided", **QUICK
    )
    assert result.causes[0].kind == causes.VECTORS and result.after.vector_loops > 0
    assert "The compiled kernel shows vector instructions" in result.causes[0].sentence


@pytest.mark.slow
def test_vectors_are_no_cause_where_fewer_misses_explain_the_whole_gain(hardware):  # noqa: F811
    hardware(lambda kind, shape: 0.9 if kind["P"] == kind["Q"] == "F" else 1, real=True)
    P, Q = np.ones((2, 4096, 128), np.float32)
    result = le.evolve(two_column_walks, (P, Q, np.ones((64, 64))), family="strided", **QUICK)
    assert result.verdict == "switch" and result.after.vector_loops
    assert kinds_of(result)[0] == causes.COLUMN_WALK and causes.VECTORS not in kinds_of(result)


def test_a_gain_that_the_simulation_does_not_see_is_said_to_be_unexplained(hardware):  # noqa: F811
    hardware(lambda kind, shape: 0.125 if kind["P"] == kind["Q"] == "F" else 1)
    result = le.evolve(mix, arrays(), family="strided", **QUICK)
    assert kinds_of(result) == [causes.UNEXPLAINED]
    assert "accounts for none of the measured 8.00×" in result.causes[0].sentence


@pytest.mark.slow
def test_keep_has_a_cause_too(hardware):  # noqa: F811
    hardware(lambda kind, shape: 1)
    streaming = le.evolve(mix, arrays(200, 200), family="strided", **QUICK)
    assert kinds_of(streaming) == [causes.NOTHING] and "little for a layout" in streaming.causes[0].sentence
    assert "<h3>" not in le.html_report(streaming)
    (cause,) = le.evolve(two_column_walks, walks(), family="strided", **QUICK).causes
    assert cause.kind == causes.COLUMN_WALK and cause.sentence.endswith("by curing that.")


def test_the_remedy_fits_what_was_not_tried(hardware):  # noqa: F811
    hardware(lambda kind, shape: 1)
    P, _, idle = walks()
    twice = le.evolve(two_column_walks, (P, P, idle), family="strided", **QUICK)
    assert twice.verdict == "undecided"
    assert next_steps(twice)[0].sentence.startswith("Pass arrays that do not overlap")
    reshaped = le.evolve(njit(lambda P: P.reshape(-1).sum()), (P,), **QUICK)
    assert "only indexes that array" in next_steps(reshaped)[0].sentence


def test_closing_the_gaps_of_a_view_is_not_taken_for_a_cure_of_conflicts(hardware):  # noqa: F811
    hardware(lambda kind, shape: 1 if kind["P"] == "C" else 0.25)
    P, *others = arrays(200, 1600)
    result = le.evolve(mix, (P[:, ::8], *(one[:, :200].copy() for one in others)), family="strided", **QUICK)
    assert result.verdict == "switch" and result.causes[0].kind == causes.SKIPPING
    assert "conflicts" not in " ".join(wording.details(result))
    assert "P: row order, with gaps" in wording.layout_lines(result, result.candidates[0])


def test_fewer_misses_with_no_fault_on_the_line_are_put_down_to_reuse(hardware):  # noqa: F811
    hardware(lambda kind, shape: 0.25 if kind["P"] == "F" else 1)
    result = le.evolve(two_column_walks, walks(), arrays="P", family="strided", **QUICK)
    whole_lines = tuple(replace(row, used=1.0, conflicts={}) for row in result.before.lines)
    cause = replace(result, before=replace(result.before, lines=whole_lines)).causes[0]
    assert cause.kind == causes.REUSE and "lines of P again and again" in cause.sentence


def test_a_block_has_its_own_share_of_a_gain():
    both, alone = le.load("rotate/h100"), le.load("mm-ijk/h100")
    (cause,) = (one for one in both.causes if one.kind == causes.BLOCK)
    block = next(row for row in both.candidates if row.label == BLOCK_SHAPE)
    assert f"block alone gives {block.speedup.value:.2f}×" in cause.sentence
    assert f"both {both.speedup:.2f}×" in cause.sentence
    assert kinds_of(alone) == [causes.BLOCK]
    assert any("_BLOCK" in line for step in next_steps(alone) for line in step.code)


def test_rows_that_tie_are_folded(hardware):  # noqa: F811
    hardware(lambda kind, shape: 0.25 if kind["P"] == "tiled" else 1)
    result = le.evolve(two_column_walks, walks(), arrays="P", **QUICK)
    winner = replace(result.recommended, label=EVOLVED)
    twins = [
        replace(winner, plan=winner.plan | {"idle": le.Layout.parse(text, (64, 64))})
        for text in ("F", "C+8", "morton")
    ]
    rows = wording.rows(
        replace(result, candidates=(result.candidates[0], winner, *twins), chosen=1, proved=1, patches=())
    )
    assert [(row.label, row.ties) for row in rows[1:]] == [("evolved 1", 3)]


@pytest.mark.parametrize(
    ("system", "processor"), [("darwin", "arm64"), ("win32", "AMD64"), ("linux", "i686")]
)
def test_other_systems_are_refused(system, processor, monkeypatch):
    require_a_supported_system()
    with monkeypatch.context() as patched:
        patched.setattr(sys, "platform", system)
        patched.setattr(platform, "machine", lambda: processor)
        with pytest.raises(le.InputError, match=f"needs Linux .* on {processor}"):
            require_a_supported_system()


def test_a_line_of_a_notebook_names_its_cell_and_not_its_made_up_file():
    assert line_in_words("645724115.py:23") == "Line 23 of its cell"
    assert line_in_words("2048.py:23") == "Line 23 of 2048.py"
