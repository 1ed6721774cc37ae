"""Code that wants plain memory gives the right answer on a packed array, or raises and changes nothing."""

import array
import io
import random
import warnings

import numpy as np
import pandas as pd
import pytest
import scipy.fft
import scipy.linalg
import scipy.ndimage
import scipy.sparse
from numpy.lib import recfunctions

import layoutevo as le
from layoutevo.packed.base import PackedArray
from tests.support import run_python

NUMBERS = """
V = np.asarray(A); A[0] = 1; r = V.copy()
V = np.asanyarray(A[1:]); A[1] = 1; r = V.copy()
np.asarray(A)[0] = 2
np.ascontiguousarray(A)[0] = 2
np.require(A, requirements="W")[0] = 2
np.array(A, copy=False)[0] = 2
np.asarray(A.flat)[0] = 2
np.add.at(np.asarray(A), 0, 1)
np.ma.array(A)[0] = 2
np.asmatrix(A)[0] = 2
A.view(np.matrix)[0] = 2
np.lib.stride_tricks.as_strided(A)[0] = 2
np.lib.stride_tricks.sliding_window_view(A, 2, 0, writeable=True)[0] = 2
np.frombuffer(A)[0] = 2
np.from_dlpack(A)[0] = 2
next(np.nditer(A, op_flags=["readwrite"]))[...] = 2
r = [float(one) for one in np.nditer(A)]
rows = []; np.apply_along_axis(rows.append, 1, A); A[0] = 1; r = rows[0].copy()
r = A.strides, A.T.strides
r = A[1].ctypes.data - A.ctypes.data
r = bytes(A), bytes(A[0])
r = bytearray(A.view("i4")[0, ::2])
r = array.array("d", A[0])
np.random.default_rng(0).shuffle(A)
np.random.default_rng(0).shuffle(A, axis=1)
np.random.default_rng(0).shuffle(A.T[1:])
np.random.default_rng(0).shuffle(A[2])
np.random.default_rng(0).shuffle(A.reshape(9, 4))
np.random.RandomState(0).shuffle(A)
random.Random(0).shuffle(A[1])
np.random.default_rng(0).permuted(A, axis=0, out=A)
np.random.default_rng(0).random(out=A)
r = np.random.default_rng(0).permutation(A), np.random.default_rng(0).choice(A, 2)
scipy.ndimage.uniform_filter(np.eye(6), output=A)
scipy.linalg.blas.dscal(2.0, A[0])
scipy.linalg.blas.daxpy(np.ones(6), A[0])
r = scipy.fft.fft(A), scipy.linalg.norm(A)
r = scipy.sparse.csr_array(A).toarray()
r = pd.DataFrame(A)
r = pd.DataFrame.from_records(A)
r = pd.Series(A[0])
r = pd.Series(np.ones(6)) + A[0]
pd.DataFrame(A, copy=False).iloc[0, 0] = 2
r = np.array([A[0], A[1]])
r = np.ma.masked_greater(A, 9).sum()
r = np.ones((6, 6)); r[...] = A
""".strip().splitlines()
RECORDS = """
r = pd.DataFrame.from_records(A)
r = pd.DataFrame.from_records(A[1:], index="id")
r = pd.DataFrame.from_records(list(A))
r = pd.DataFrame(A)
r = pd.DataFrame(list(A))
r = pd.DataFrame({name: A[name] for name in A.dtype.names})
r = pd.Series(A[0])
r = np.rec.array(A)
r = np.rec.fromrecords(A)
r = np.array(list(A))
r = np.array(list(A), A.dtype)
r = np.fromiter(A, A.dtype)
r = np.zeros(5, A.dtype); r[0] = A[1]
r = np.array(A) == A, np.array(A)[1] == A[1]
r = recfunctions.structured_to_unstructured(A), recfunctions.drop_fields(A, "id")
r = recfunctions.append_fields(A, "more", np.ones(5), usemask=False)
recfunctions.rename_fields(A, {"x": "y"})["y"][0] = 7
np.savetxt(text := io.StringIO(), A); r = text.getvalue()
np.asarray(A)["x"] = 7
np.random.default_rng(0).shuffle(A)
np.random.RandomState(0).shuffle(A)
""".strip().splitlines()


def numbers():
    return np.arange(36.0).reshape(6, 6)


def records():
    return np.array([(n / 2, 9 - n) for n in range(5)], [("x", "f8"), ("id", "i8")])


def comparable(value):
    if isinstance(value, tuple | list):
        return [comparable(item) for item in value]
    if isinstance(value, pd.DataFrame | pd.Series):
        return repr(value), repr(value.dtypes)
    return repr(np.array(value) if isinstance(value, np.ndarray | PackedArray) else value)


def outcome(line, values):
    modules = {"array": array, "io": io, "random": random, "scipy": scipy, "recfunctions": recfunctions}
    names = modules | {"np": np, "pd": pd, "A": values, "r": None}
    try:
        with warnings.catch_warnings(action="ignore"):
            exec(line, names)
    except (TypeError, ValueError, AttributeError, NotImplementedError):
        return None
    return comparable([names["r"], values])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "text", "line"),
    [(numbers, text, line) for text in ("1,0/C", "F+3") for line in NUMBERS]
    + [(records, "C@x|id", line) for line in RECORDS],
)
def test_the_answer_is_the_plain_arrays_or_a_refusal(make, text, line):
    packed, expected = le.Layout.parse(text, make().shape).pack(make()), outcome(line, make())
    if (found := outcome(line, packed)) is not None:
        assert found == expected
    elif "A[0] = 1" not in line:
        assert np.array_equal(packed, make())


def test_the_lines_run_on_plain_arrays():
    failing = [line for line in NUMBERS if outcome(line, numbers()) is None]
    assert failing + [line for line in RECORDS if outcome(line, records()) is None] == []


@pytest.mark.parametrize("text", ["1,0/C", "C+16"])
def test_an_implicit_conversion_says_what_to_write(text):
    layout = le.Layout.parse(text, (6, 6))
    packed = layout.pack(numbers())
    with pytest.raises(TypeError, match=r"np\.array\(packed\)"):
        np.asarray(packed)
    np.array(packed)[0] = 7
    assert np.array_equal(np.array(packed), numbers()) and not isinstance(packed, np.ndarray)


def test_only_an_array_that_nothing_else_reaches_is_converted():
    layout, views = le.Layout.parse("1,0/C", (6, 6)), []
    values = np.asarray(layout.pack(numbers()))
    assert (values == numbers()).all() and not values.flags.writeable

    def viewed(packed):
        views.append(packed.T)
        return packed

    with pytest.raises(TypeError, match="no plain memory"):
        np.asarray(viewed(layout.pack(numbers())))
    held = (layout.pack(numbers()),)
    with pytest.raises((TypeError, ValueError)):
        np.asarray(*held)
        held[0][0] = 1


def test_add_at_broadcasts_its_operand():
    plain = np.zeros((4, 4))
    packed = le.Layout.parse("C+16", plain.shape).pack(plain)
    for values in plain, packed:
        np.add.at(values, [0, 2, 2], np.arange(4.0))
    assert np.array_equal(packed, plain) and plain[2, 3] == 6


def test_a_row_can_be_assigned_to_another():
    plain = numbers()
    packed = le.Layout.parse("1,0/C", plain.shape).pack(plain)
    for values in plain, packed:
        values[0] = values[-1]
        values[1] += values[2]
        values[3], values[4] = values[4].copy(), values[3].copy()
    assert np.array_equal(packed, plain)


@pytest.mark.slow
def test_packing_installs_no_warnings_filter():
    script = """
import warnings, numba, numpy as np, layoutevo as le
le.Layout.parse("1,0/C", (4, 4)).pack(np.ones((4, 4)))
print([rule for rule in warnings.filters if rule[0] == "error"])
"""
    assert run_python("-c", script).stdout.strip() == "[]"
