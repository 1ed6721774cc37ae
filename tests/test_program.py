"""Which arrays of a program's calls are one buffer."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numba import njit
from numpy.lib.array_utils import byte_bounds

import layoutevo as le
from layoutevo.pipeline.binding import from_calls
from layoutevo.program import Buffer
from layoutevo.program.identity import View
from layoutevo.records import decode, encode


@njit
def one(A):
    pass


@njit
def other(A):
    pass


@njit
def two(B, C):
    pass


def program(*calls):
    return from_calls([le.Call(kernel, args) for kernel, *args in calls])


def names(found):
    return [[*step.arrays.values()] for step in found.steps]


def test_the_same_memory_is_one_buffer_under_any_name_or_object():
    X, Y = np.zeros((8, 8)), np.zeros((8, 8))
    found = program((one, X), (two, Y, X[...]))
    assert names(found) == [["A"], ["B", "A"]] and not found.aliases


def test_views_that_overlap_across_calls_are_aliases():
    X = np.zeros((8, 8))
    assert program((one, X), (other, X[1:])).aliases == {"A": ("other.A",), "other.A": ("A",)}
    assert program((one, X), (one, X[1:])).aliases.keys() == {"A"}
    assert program((two, X, X)).aliases == {"B": ("C",), "C": ("B",)}
    assert not program((two, X[:4], X[4:])).aliases


def test_like_arrays_of_one_name_share_a_buffer_unless_their_orders_differ():
    X = np.zeros((8, 8))
    assert names(program((one, X), (other, X.copy()))) == [["A"], ["A"]]
    assert names(program((one, X), (other, X.copy(order="F")))) == [["A"], ["other.A"]]
    assert names(program((one, X), (other, X[:4].copy()))) == [["A"], ["other.A"]]


def test_arrays_that_meet_in_one_call_are_never_merged():
    X, Y = np.zeros((8, 8)), np.zeros((8, 8))
    (x,), (y,), both = names(program((one, X), (one, Y), (two, X, Y)))
    assert x != y and both == [x, y]


def test_one_kernel_at_two_sizes_has_one_buffer_and_carries_its_layout():
    found = program((one, np.zeros((8, 200))), (one, np.zeros((8, 1024))))
    assert names(found) == [["A"], ["A"]] and found.sizes == [[0], [1]] and found.name == "one"
    plan = {"A": le.Layout.parse("C+16", found.buffers["A"].shape)}
    assert [step.layouts(plan)["A"].strides for step in found.steps] == [(208, 1), (1040, 1)]


def test_allocation_sites_are_named_after_their_variables():
    table = Buffer((4, 4), "float64", (0, 1), site="k.py:3")
    found = program((one, np.zeros((8, 8))), (other, np.zeros((8, 8))))
    found = found.with_allocations("one", {"helper:table": table, "one:A": table})
    found = found.with_allocations("other", {"helper:table": table, "other:table": table})
    assert names(found) == [["A", "table", "one:A"], ["A", "table", "other:table"]]


def test_tied_buffers_of_two_shapes_always_get_one_scheme():
    found = program((two, np.zeros((8, 20)), np.zeros((64, 1024)))).with_ties([{"B", "C"}])
    plan = found.changes({"C": le.Layout.parse("C+16", (64, 1024))})
    assert found.ties == (("C", "B"),) and plan["B"].shape == (8, 20) and plan["B"].scheme == plan["C"].scheme


@given(st.lists(st.slices(6), min_size=3, max_size=3), st.permutations(range(3)))
def test_bounds_are_numpys(slices, order):
    view = np.zeros((6, 6, 6), np.int16)[tuple(slices)].transpose(order)
    assert not view.size or View.of(view).bounds == byte_bounds(view)


def test_a_buffer_of_records_knows_its_fields():
    array = np.zeros(5, np.dtype([("tag", "u1"), ("x", "f4", 3)], align=True))
    buffer = Buffer.of(array)
    assert [(f.name, f.dtype, f.offset, f.shape) for f in buffer.fields] == [
        ("tag", "uint8", 0, ()),
        ("x", "float32", 4, (3,)),
    ]
    assert buffer.nbytes == array.nbytes and decode(Buffer, encode(buffer)) == buffer
    with pytest.raises(le.InputError, match="not the name of a dtype"):
        Buffer((5,), "void128", (0,))
