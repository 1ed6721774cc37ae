"""Generated code must give the same answers on plain and packed arrays."""

import re
from dataclasses import replace

import numpy as np
import pytest

from tests.differential import comparing
from tests.differential.cases import NUMPY_KINDS, SEEDS_PER_KERNEL, Inputs, Packing, draw_case
from tests.differential.comparing import (
    EQUAL,
    RAISED,
    REFUSED,
    ROUNDED,
    SKIPPED,
    WRONG,
    compare,
    run_case,
    script,
)
from tests.differential.operations import NUMPY
from tests.support import ROOT, run_python

KERNELS = 8
NUMPY_SEEDS = 240


def checked_status(case, packing):
    outcome = run_case(case, packing)
    assert not outcome.failed, script(case, packing, outcome)
    return outcome.status


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(0, KERNELS * SEEDS_PER_KERNEL, SEEDS_PER_KERNEL))
def test_kernels(seed):
    case = draw_case(seed)
    assert SKIPPED not in [checked_status(case, packing) for packing in case.packings]


@pytest.mark.slow
@pytest.mark.parametrize("kind", NUMPY_KINDS)
def test_lines_of_numpy(kind):
    cases = [case for case in map(draw_case, range(NUMPY_SEEDS)) if case.form == NUMPY]
    statuses = [checked_status(case, case.packings[NUMPY_KINDS.index(kind)]) for case in cases]
    assert statuses.count(EQUAL) >= 0.8 * len(cases)


def test_the_kernels_that_run_here_meet_every_form():
    packings = [draw_case(n * SEEDS_PER_KERNEL).packings[0] for n in range(KERNELS)]
    texts = " ".join(text for packing in packings for text in packing.layouts.values())
    assert all(re.search(form, texts) for form in ("skew=", "xor=", "@[ABC],", r"@\S*pos"))


def write_then_refuse(A, *others):
    A[0, 0] = 0
    raise TypeError


def refuse(*arrays):
    raise TypeError


@pytest.mark.parametrize(
    ("imitation", "refusable", "status"),
    [
        (lambda A, *others: A[1:], False, EQUAL),
        (lambda A, *others: A[1:].copy(), False, WRONG),
        (lambda A, *others: A[:-1], False, WRONG),
        (lambda A, *others: A[1:].view(np.int64), False, WRONG),
        (lambda A, *others: np.nextafter(A, np.inf, out=A)[1:], False, ROUNDED),
        (refuse, False, RAISED),
        (refuse, True, REFUSED),
        (write_then_refuse, True, WRONG),
    ],
)
def test_the_comparison_tells_faults_apart(monkeypatch, imitation, refusable, status):
    inputs = Inputs((3, 4), "float64", ("C",) * 4, False, 0)
    monkeypatch.setattr(comparing, "prepared", lambda *_: (imitation, inputs.make()))
    assert compare(lambda A, *others: A[1:], inputs, Packing("plain", {}), refusable).status == status


@pytest.mark.slow
def test_a_printed_case_runs_as_a_script():
    case = draw_case(1)
    text = script(
        replace(case, statements=case.statements[:1]), case.packings[1], comparing.Outcome(WRONG, "a\nb")
    )
    assert f"status='{EQUAL}'" in run_python("-c", text, cwd=ROOT).stdout
