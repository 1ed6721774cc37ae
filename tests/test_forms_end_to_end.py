"""Records and merged arrays on their way through evolve, a result, and its exports."""

import numpy as np
import pytest
from numba import njit

import layoutevo as le
from layoutevo.backends.copies import copy_arguments
from layoutevo.export.languages import source_code
from layoutevo.layout.groups import Group
from layoutevo.pipeline.binding import from_calls
from layoutevo.pipeline.scoring import plans_for
from layoutevo.report.wording import title
from tests.support import made_up_result

BODY = np.dtype([("x", "f4"), ("y", "f8"), ("v", "f4", (3,))])


def bodies(count):
    array = np.zeros(count, BODY)
    array["x"] = np.arange(count)
    return array


@njit
def follow(P, leaders):
    for i in range(len(P)):
        P[i].x += leaders[0].x
    leaders[0].y = -1


def test_a_record_that_lies_in_an_argument_still_refers_to_it():
    result = made_up_result({"P": le.Layout.parse("C@x|y", (9,))}, "follow", parameters=("P", "leaders"))
    expected, wrapped, packed = bodies(9), bodies(9), bodies(9)
    follow(expected, (expected[2],))
    result.wrap(follow)(wrapped, (wrapped[2],))
    follow(*(arguments := result.pack(packed, (packed[2],))))
    assert (wrapped == expected).all() and (arguments[0] == expected).all()
    assert hasattr(result.pack(packed, (expected[2],))[0], "unpack")


def test_tuning_sees_that_a_record_lies_in_an_argument():
    P = bodies(1000)
    copies = copy_arguments({"P": P, "leaders": (P[2],)})
    copies["leaders"][0]["y"] = 7
    assert copies["P"]["y"][2] == 7
    result = le.evolve(follow, (P, (P[2],)), machine="zen3", generations=1)
    assert result.untried == ("P stays as it is: it shares memory with leaders[0].",)
    assert (bodies(1000) == P).all()


@pytest.mark.parametrize("language", ["python", "c"])
def test_a_name_with_a_line_break_stays_in_its_comment(language):
    def lines(name):
        layout = le.Layout((64,), (), (0,), (0,), groups=(Group(("a", name)),))
        return source_code(made_up_result({"a": layout, name: layout}), language).splitlines()

    assert len(lines("b\nraise\r\u2028c")) == len(lines("b raise c"))


def test_a_kernel_that_returns_a_record_is_tuned():
    @njit
    def furthest(P):
        best = P[0]
        for body in P:
            best = body if body.x > best.x else best
        return best

    P = bodies(1000)
    result = le.evolve(furthest, (P,), machine="zen3", generations=1)
    assert result.tuned == ("P",) and not result.untried
    assert result.wrap(furthest)(P) == furthest(P)
    assert title(result) == "furthest, 1000 records, on zen3"


def test_merged_arrays_cannot_be_given_different_twists():
    program = from_calls([le.Call(njit(lambda a, b: None), (np.ones((8, 8)), np.ones((8, 8))))])
    assert len(plans_for(program, ["a: skew=1+0/C@a,b; b: skew=1+0/C"])[0]) == 2
    with pytest.raises(le.InputError, match="give them the same layout"):
        plans_for(program, ["a: skew=1+0/C@a,b; b: C"])
