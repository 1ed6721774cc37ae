"""Rewrites as genes beside layouts, and trials that are given up."""

import time

import numpy as np
import pytest
from numba import njit

import layoutevo as le
from experiments.harness import application
from layoutevo.backends.numba_cpu.running import outlasts
from layoutevo.backends.registry import open_runner
from layoutevo.candidate import Candidate
from layoutevo.pipeline.selection import Selection
from layoutevo.pipeline.surveying import alleles_of, surveys_of
from layoutevo.program.rewrite import Rewrite, RewriteKind, in_blocks_of
from layoutevo.result.settings import Settings
from layoutevo.rewriting.interface import Allele, Outlook
from layoutevo.rewriting.loops.steps import step_cycles
from layoutevo.search.genes import Genes
from layoutevo.search.space import Slot, Space

SHAPE = (512, 512)
LANES = Rewrite(RewriteKind.LOOPS, "kernel:1", "lanes")


def layout(text):
    return le.Layout.parse(text, SHAPE)


def genes_that_follow(text):
    space = Space((Slot(("A",), layout("C"), 16),), 1.25)
    outlook = Outlook(frozenset("A"), lambda plan: 4 if plan.get("A", layout("C")).order == (1, 0) else 1)
    return Genes(space, [Allele(LANES, 4, {"A": layout(text)}, outlook=outlook)])


@pytest.mark.parametrize(("follower", "expected"), [("C", "C+16"), ("F", "F")])
def test_new_loops_keep_a_parents_padding_only_along_their_own_axis(follower, expected):
    child = next(genes_that_follow(follower).mutants(Candidate("", {"A": layout("C+16")})))
    assert child.rewrites == (LANES,) and child.layouts == {"A": expected}


@pytest.mark.parametrize(("rows", "expected"), [(1024, "F+16"), (1000, "F")])
def test_a_guess_pads_the_rows_that_would_share_their_cache_sets(rows, expected):
    given, moved = (le.Layout.parse(text, (rows, 100)) for text in "CF")
    genes = Genes(Space((Slot(("A",), given, 16),), 1.25), [Allele(LANES, 4, {"A": moved})])
    assert [one.layouts for one in genes.guesses()] == [{"A": expected}]


@pytest.mark.parametrize(("text", "is_followed"), [("F", True), ("F+16", True), ("C", False)])
def test_loops_on_layouts_that_do_not_follow_them_are_a_risk(text, is_followed):
    candidate = Candidate("", {"A": layout(text)}, rewrites=(LANES,))
    assert genes_that_follow("F").is_followed(candidate) == is_followed


def test_a_step_costs_more_the_less_its_elements_share():
    texts = "F", "0,0,0/C", "C+16", "C"  # neighbours, short runs, a line each, and lines of one cache set
    cycles = [step_cycles(layout(text), (0,), 4) for text in texts]
    assert 0 == cycles[0] < cycles[1] < cycles[2] < cycles[3]
    assert step_cycles(layout("F@A,B"), (0,), 4) > 0 == step_cycles(layout("C"), (), 4)


def test_lanes_promise_a_gain_only_on_layouts_that_suit_them():
    runner = open_runner(application("biquad"), True, 60)
    runner.prepare(runner.program.steps[0], {})
    genes = alleles_of(runner, surveys_of(runner, Settings()), [1])
    allele = next(one for one in genes if one.follows and one.follows["X"].strides)
    hope_with, rows = allele.outlook.hope_with, le.Layout.parse("C", allele.follows["X"].shape)
    assert hope_with(allele.follows) == pytest.approx(allele.hope) and allele.hope > 4
    assert hope_with({}) < hope_with(allele.follows | {"X": rows}) < allele.hope / 2


def test_the_times_that_two_nests_save_add_up():
    nests = [Allele(Rewrite(RewriteKind.LOOPS, f"kernel:{n}", "lanes"), 1 / 0.6) for n in (1, 2)]
    genes = Genes(Space((), 1.25), nests)
    assert genes.hope(genes.guesses()[-1]) == pytest.approx(5)


def test_the_hope_of_a_block_holds_only_for_the_plan_that_it_was_timed_with():
    genes, block = genes_that_follow("F"), Allele(in_blocks_of((32,)), 3)
    assert genes.hope(genes.with_new(Candidate("", {}), block)) == 3
    assert genes.hope(Candidate("", {"A": layout("F")}, rewrites=(block.rewrite,))) == 1


def test_a_call_that_outlasts_its_time_is_stopped_and_no_call_changes_this_process():
    seen = []
    assert outlasts(lambda: time.sleep(600), 0.05)
    assert not outlasts(lambda: seen.append(1), 600) and not outlasts(lambda: 1 / 0, 600) and not seen


def test_a_gpu_is_owed_the_tiles_that_fit_although_another_array_would_waste_too_much(monkeypatch):
    """The rule is the same on any device, so the CPU stands in."""

    @njit
    def mirror(A, points):
        for i in range(len(A)):
            for j in range(i):
                A[i, j], A[j, i] = A[j, i], A[i, j] + points[j, 0]

    def owed(selection, baselines, budget):
        baselines = [*map(selection.race.enter, baselines)]
        assert not any(one.eligible for one in baselines if not one.is_strided)
        selection._time_what_a_gpu_is_owed(baselines, budget)
        raise LookupError([one for one in selection.race.contenders if not one.is_strided])

    monkeypatch.setattr(Selection, "run", owed)
    with pytest.raises(LookupError) as ended:
        le.evolve(mirror, (np.ones((1024, 1024)), np.ones((1024, 3))), keep_loops=True, budget=3000)
    assert ended.value.args[0]
