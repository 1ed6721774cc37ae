"""numba kernels on packed records, merged arrays and twisted arrays. The oracle is the plain run."""

import functools

import numpy as np
import pytest
from numba import njit, prange

from layoutevo import Layout
from layoutevo.export.python import python_module
from layoutevo.packed.packing import packed_together
from tests.support import made_up_result, run_python
from tests.test_records_in_python import field_bytes, fill_randomly

PARTICLE = np.dtype([("x", "f4"), ("id", "i8"), ("pos", "f4", 3), ("k", "u1"), ("y", "f8"), ("tag", "S3")])
GROUPED = ["C@x,y*4|pos,id", "C@x|y|id|pos|k"]


def particles(*shape):
    return fill_randomly(np.random.default_rng(shape), np.zeros(shape, PARTICLE)).view(np.recarray)


def grid(shape=(13, 21), dtype="f8", seed=0):
    return (np.random.default_rng(seed).random(shape) * 50).astype(dtype)


def packed(text, array):
    return Layout.parse(text, array.shape).pack(array)


@njit
def drift(p):
    p.x += p.y
    return p


@functools.cache
def kernel_of(body):
    names = {"np": np, "prange": prange, "drift": drift}
    exec("def kernel(A):\n    " + body.replace("\n", "\n    "), names)
    return njit(parallel="prange" in body)(names["kernel"])


def assert_equal(ours, theirs):
    if isinstance(theirs, tuple):
        for pair in zip(ours, theirs, strict=True):
            assert_equal(*pair)
    elif theirs is not None:
        assert (np.shape(ours), np.array(ours).dtype) == (np.shape(theirs), np.array(theirs).dtype)
        assert field_bytes(ours) == field_bytes(theirs)


def check(body, text, plain):
    kernel, array = kernel_of(body), packed(text, plain)
    assert_equal(kernel(array), kernel(plain))
    assert_equal(array, plain)


RECORD_BODIES = {
    "iteration": 'for p in A:\n p.x += p.y * p["id"]; p["k"] = 3\nfor i, p in enumerate(A[::2]):\n p.id = i',
    "subarrays": 'A[3].pos[1] = 9; A[4].pos += A[5].pos; A[-2]["pos"] = A[7].pos * 2; return A[2].pos.sum()',
    "fields": 'A.x[:] = A["y"] * 2; A["pos"][:, 1] += 1; A.x[3] += 1; return A.pos.sum(), A[2:].id[0]',
    "whole records": "drift(A[3]).y = 1; A[1] = A[-2]; A[10:12] = A[11:13]; A[15:] = A[0]; return A[3]",
    "copies": "Q = A.copy(); Q[0] = A[4]; A[5] = Q[1]; return Q, A[np.array([1, 2])]",
    "references": "p = A[0]\nfor q in A[1:]:\n if q.x > p.x:\n  p = q\np.k = 77",
    "prange": "for i in prange(len(A)):\n A[i].x += A[i].pos[0]",
}


@pytest.mark.slow
@pytest.mark.parametrize("name", RECORD_BODIES)
def test_a_kernel_on_records(name):
    # Each layout takes a compilation, so they take turns.
    check(RECORD_BODIES[name], GROUPED[[*RECORD_BODIES].index(name) % 2], particles(21))


def test_a_kernel_on_a_skewed_grid_of_records():
    body = "for i in range(len(A)):\n for j in range(-3, 5):\n  A[i, j].x += A[i - 1][j].pos[-1]"
    check(
        f"{body}\nA[2, 3] = A.T[1, 4]; return A.y[1:, ::-2], A[3]",
        "skew=1-0/1,0/F@x,pos*2|y",
        particles(7, 9),
    )


@pytest.mark.parametrize("text", ["skew=1+0/C+2@x|y", "1,0/F@x,k*2"])
def test_a_variable_holds_records_of_views_of_different_ranks(text):
    body = "p = A[-1, -4]\nfor n, q in enumerate(A[-2, ::-2]):\n p.k = n\n p = q\np.pos[1] = 5; return p"
    check(body, text, particles(5, 7))


def test_returned_views_are_live():
    kernel, plain = kernel_of('return A.x, A["pos"][2:], A[3].pos, A[::2], A.k'), particles(21)
    array = packed(GROUPED[0], plain)
    wrapped = made_up_result({"A": array.layout}).wrap(kernel)
    for run, given in ((kernel, array), (wrapped, plain.copy())):
        expected = plain.copy()
        for views in (run(given), kernel(expected)):
            views[0][1], views[1][0, 1], views[2][2], views[3]["id"][1], views[4][-1] = range(1, 6)
        assert_equal(given, expected)


def test_a_kernel_takes_fields_and_slices_from_python():
    kernel, plain = kernel_of("A[1] += A[-1]"), particles(21)
    array = packed(GROUPED[0], plain)
    for records in (array, plain):
        kernel(records.x[::-2])
        kernel(records[4].pos)
    assert_equal(array, plain)


@pytest.mark.parametrize("text", ["skew=1+0/F", "skew=0-1/1,0/C+3", "xor=1,0,1,2/C"])
def test_negative_indices_and_views_under_a_twist(text):
    body = "for i in range(-13, 13):\n for j in range(-21, 21):\n  A[i, j] += A[j % 13, -1] / 64 + i"
    check(f"{body}\nA[::-2, 3][-1] = 5; return A[-2], A.T[1:, ::-1], A[-3][-4]", text, grid())


@njit
def gather(ex, ey, count, out):
    for i in range(-len(out), 0):
        out[i] = ex[i] * ey[i]
        count[i] += 1
    ex[1:] = ey[:-1]
    return ey[::2]


@pytest.mark.slow
@pytest.mark.parametrize("text", ["C@ex,ey,count", "C@ex,ey,count*4"])
def test_a_kernel_on_merged_arrays(text):
    def arguments(length=30):
        return grid(30, "f4"), grid(30, "f8", 1), grid(length, "i2", 2), np.zeros(30)

    plain, given, layout = arguments(), arguments(), Layout.parse(text, (30,))
    merged = *packed_together(layout.scheme, given[:3]), given[3]
    assert_equal(gather(*merged), gather(*plain))
    assert_equal(merged, plain)

    compiled = len(gather.signatures)
    plan = dict.fromkeys(["ex", "ey", "count"], layout)
    wrapped = made_up_result(plan, "gather", parameters=(*plan, "out")).wrap(gather)
    for length in (30, 41):
        plain, given = arguments(length), arguments(length)
        assert_equal(wrapped(*given), gather(*plain))
        assert_equal(given, plain)
    assert len(gather.signatures) == compiled


def test_wrap_writes_back_what_the_kernel_changed_and_keeps_the_rest():
    kernel = kernel_of(RECORD_BODIES["iteration"])
    wrapped = made_up_result({"A": Layout.parse(GROUPED[0], (21,))}).wrap(kernel)
    for count in (1, 50):
        given, expected = particles(count), particles(count)
        wrapped(given)
        kernel(expected)
        assert given.tobytes() == expected.tobytes()
    assert any("Packed" in type(types[0]).__name__ for types in kernel.signatures)


@pytest.mark.slow
def test_the_python_export_runs_at_other_extents(tmp_path):
    merged = Layout.parse("skew=1+0/F@U,V*2", (8, 8))
    plan = {"P": Layout.parse("C@x|pos,k*4", (21,)), "U": merged, "V": merged}
    (tmp_path / "exported.py").write_text(python_module(made_up_result(plan)))
    code = """if True:
        import sys
        import numpy as np
        from numba import njit
        import exported

        @njit
        def kernel(P, U, V):
            for i, p in enumerate(P):
                p.x += p.pos[1] * U[i % 5, -i % 11]
                V[i % 5, i % 11] += p.x

        def arguments():
            P = np.zeros(37, [("x", "f4"), ("tag", "S3"), ("pos", "f8", 3), ("k", "u1")])
            P["pos"], P["tag"] = np.arange(111).reshape(37, 3), np.arange(37)
            return P, np.arange(55.0).reshape(5, 11), np.ones((5, 11), "f4")

        plain, given, packed = arguments(), arguments(), exported.pack(*arguments())
        kernel(*plain), kernel(*packed), exported.wrap(kernel)(*given)
        for ours in (given, packed):
            assert all(map(np.array_equal, ours, plain))
        assert np.array_equal(exported.unpack_P(packed[0]), plain[0]) and packed[0][3]["tag"] == b"3"
        assert np.may_share_memory(packed[1].storage, packed[2].storage)
        assert len(kernel.signatures) == 2 and "deap" not in sys.modules
    """
    run_python("-c", code, cwd=tmp_path, check=True)
