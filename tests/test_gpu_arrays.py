"""Packed arrays on a real GPU give what CuPy gives for the plain array. These skip without one."""

import copy
import pickle
import random

import numpy as np
import pytest

import layoutevo as le
from layoutevo.packed.gpu.packing import merged_on_device, packed_on_device
from layoutevo.packed.gpu.plain import uploaded
from tests.support import all_addresses, all_offsets, random_layout, random_merger, random_record

SHAPE = (12, 12)
LAYOUTS = ["1,0,1,0/F+3", "F+5", "skew=1+0/1,0/F"]
# Each must work. `A` is packed or plain, `P` is always plain, and `r` is a result.
SUPPORTED = """
r = A[3, -2]; A[1, 2] = 7
r = A[2:9:3, ::-1]; A[2, :] = 0
r = A[1:, None, 3]; r[...] = 5
r = A.T[2:5].T; r += 1
r = A[3, 4]; r += 1
r = A[5:5]; A[5:5] = 1
A[1:] = A[:-1].copy()
A[:, 0] = P[0]; A[3] = A[:, 1].copy()
A[...] = P.astype("int32")
A[1:] += 2; A *= P; A -= A.T.copy()
r = A > 0.5; A[A > 0.5] = -1
r = A[P > 0.5]
r = A[cp.array([3, 1, 3]), 2:5]; A[[0, 4], [1, 2]] = 9
r = A[::2][cp.array([1, 2])]
r = (A + P) * (2 - A) / (P + A + 1) ** 2, -A, abs(A), A // 0.1, A % 0.3, divmod(A, 0.3)
r = A == A, A != P, P == A, A <= 0.5
r = A @ P, P @ A, A @ A.T, A.dot(P[0])
r = np.sqrt(A), cp.sqrt(A), np.maximum(A, P), cp.maximum(P, A)
r = np.add(A.T, P, out=A); np.multiply(A[1], 2, out=A[2])
cp.add(A, P, out=A); cp.negative(P[0], A[:, 3])
P += A
r = A.sum(), A.max(axis=0), A[2:].mean(axis=1), np.sum(A, axis=1), cp.sum(A), A.argmin(), A.std()
A.clip(0.2, 0.7, A); P.sum(axis=0); A.T.cumsum(axis=0)
np.sum(P, axis=0, out=A[0])
r = A.copy(); r[0] = 1
r = copy.copy(A), copy.deepcopy(A), pickle.loads(pickle.dumps(A)), A[1:].copy(), np.copy(A); A.fill(3)
A[::2].fill(2)
r = np.zeros_like(A), np.ones_like(A, dtype="int8"), np.full_like(A, 4), cp.zeros_like(A), np.zeros_like(A[1])
r = A.astype("float64"), A.flatten(), A.tolist(), A[1:2, 1:2].item(), float(A[1, 1]), len(A), A.shape
r = [row.sum() for row in A]
r = A.flat[13], A.flat[3:40:5]; A.flat[17] = 4; A.flat[::13] = 0
r = A.ravel(); r[5:30] = 1; A[0, 0] = 8
r = A.reshape(4, 36)[1:, ::5]; r *= 3
r = A.diagonal(); A[2, 2] = 6
r = A.mT, A.transpose(1, 0), np.transpose(A); A[0, 1] = 2
r = np.flip(A, 0), A.swapaxes(0, 1), np.split(A, 2), A[:1].squeeze(); A[0, 1] = 2
r = np.where(A > 0.5, A, P), np.concatenate([A, P]), np.allclose(A, A), np.linalg.norm(A)
np.copyto(A, P); np.fill_diagonal(A, 2); A.put(cp.array([1]), 3)
r = np.shares_memory(A[:3], A[2:]), np.shares_memory(A[:3], A[3:]), np.shares_memory(A, P)
r = A.get(), A[::-1].get(), A.T.get(), str(A), A.real, A.imag; A.set(P.get())
r = cp.ElementwiseKernel("T x", "T y", "y = x + 1", "more")(P, A)
""".strip().splitlines()
# These may be refused, and then change nothing.
OTHERS = """
cp.asarray(A)[0] = 1
cp.ascontiguousarray(A)[0] = 1
cp.add(P, 1, out=A)
np.add(P, 1, out=A)
P[...] = A
P[0] = A[1]
P[:1, :1] = A[:1, :1]
cp.copyto(A, P)
cp.copyto(P, A)
cp.fill_diagonal(A, 1)
cp.put(A, cp.array([1]), 3)
cp.putmask(A, P > 0.5, 3)
cp.place(A, P > 0.5, cp.ones(1, "float32"))
cp.add.at(A, (cp.array([1, 1]), cp.array([2, 2])), 1)
np.add.at(A, (cp.array([1, 1]), cp.array([2, 2])), 1)
cp.nan_to_num(A, copy=False)[0] = 1
cp.broadcast_to(A, (2, 12, 12))[0, 0, 0] = 1
cp.reshape(A, (144,))[7] = 1
cp.moveaxis(A, 0, 1)[0] = 1
cp.flip(A)[0] = 1
cp.matmul(P, P, out=A)
P.sum(axis=0, out=A[0])
r = cp.matmul(A, P)
r = cp.dot(P, A)
r = cp.concatenate([P, A])
r = cp.where(P > 0.5, A, P)
r = cp.linalg.norm(A)
r = cp.sort(A)
A.sort()
A.view("int32")[0] = 1
cp.random.seed(0); cp.random.shuffle(A)
cp.ElementwiseKernel("T x", "raw T y", "y[i] = x", "flat")(P, A)
cp.RawKernel('extern "C" __global__ void k(float* A) { A[13] = 0; }', "k")((1,), (1,), (A,))
r = cp.asnumpy(A.T)
r = cp.from_dlpack(A)
r = A.data.ptr > 0
""".strip().splitlines()


def on_host(value):
    if isinstance(value, tuple | list):
        return [on_host(item) for item in value]
    return (value.get(), value.dtype) if hasattr(value, "get") else value


def outcome(cp, line, text, may_raise=False, dtype="float32"):
    values = np.random.default_rng(0).random((2, *SHAPE))
    A, P = cp.asarray(values * (1 + 2j if dtype == "complex64" else 1), dtype)
    names = {"A": le.Layout.parse(text, SHAPE).pack(A) if text else A, "P": P, "r": None}
    names |= {"cp": cp, "np": np, "copy": copy, "pickle": pickle}
    try:
        exec(line, names)
    except Exception:
        if not may_raise:
            raise
        np.testing.assert_equal(on_host([names["A"], P]), outcome(cp, "", None)[:2])
        return None
    return on_host([names[name] for name in "APr"])


@pytest.mark.parametrize("line", SUPPORTED)
def test_operation_gives_cupys_answer(cp, line):
    for text in LAYOUTS:
        np.testing.assert_equal(outcome(cp, line, text), outcome(cp, line, None), text)


@pytest.mark.parametrize("line", OTHERS)
def test_operation_gives_cupys_answer_or_is_refused(cp, line):
    for text in LAYOUTS:
        if (found := outcome(cp, line, text, may_raise=True)) is not None:
            np.testing.assert_equal(found, outcome(cp, line, None), text)


def test_parts_of_complex_numbers_are_views(cp):
    line = "r = A.real, A[1:].imag.T, A.conj(); A.imag[2] = 5; A.real = 1; r[1][3] *= 2"
    np.testing.assert_equal(*(outcome(cp, line, text, dtype="complex64") for text in (LAYOUTS[0], None)))


def test_an_overlapping_assignment_reads_first(cp):
    values = np.arange(300 * 300.0).reshape(300, 300)
    packed = le.Layout.parse(LAYOUTS[0], values.shape).pack(cp.asarray(values))
    for array in (packed, values):
        array[1:] = array[:-1]
        array += array.T
    np.testing.assert_array_equal(packed.get(), values)


def test_a_raw_kernel_refuses_a_packed_array(cp):
    packed = le.Layout.parse("F", SHAPE).pack(cp.zeros(SHAPE, np.float32))
    with pytest.raises(TypeError):
        cp.RawKernel('extern "C" __global__ void k(float* A) { A[1] = 1; }', "k")((1,), (1,), (packed,))
    assert not hasattr(packed, "__cuda_array_interface__") and not packed.storage.any()


@pytest.mark.parametrize("dtype", ["uint8", "int16", "float32", "float64", "complex128"])
def test_packing_matches_the_definition_at_any_extents(cp, dtype):
    rng = random.Random(dtype)
    for shape in [(1,), (5000,), (70, 133), (9, 17, 33), (3, 4, 5, 2, 3, 4)]:
        tuned = random_layout(rng, shape, twisted=True)
        for layout in (tuned, tuned.carried([rng.randint(1, 2 * extent) for extent in shape])):
            values = (np.arange(np.prod(layout.shape)) % 251).astype(dtype).reshape(layout.shape)
            packed = packed_on_device(tuned.scheme, cp.asarray(values[::-1].copy(order="F"), order="F")[::-1])
            np.testing.assert_array_equal(packed.storage.get()[all_offsets(layout)], values)
            np.testing.assert_array_equal(packed.unpack().get(), values)
            np.testing.assert_array_equal(np.array(layout.pack(packed)), values)
            assert layout.pack(packed).layout == layout


def assert_stored(storage, layout, members, values):
    addresses, _ = all_addresses(layout, members, layout.scheme.bind(layout.shape).count)
    for name, first in addresses.items():
        data = np.ascontiguousarray(values[name]).view(np.uint8).reshape(first.size, -1)
        np.testing.assert_array_equal(storage[first.reshape(-1, 1) + np.arange(data.shape[1])], data, name)


@pytest.mark.parametrize("seed", range(8))
def test_records_are_packed_field_by_field(cp, seed):
    rng = random.Random(seed)
    dtype, shape = random_record(rng), [(301,), (19, 37)][seed % 2]
    layout, values = random_layout(rng, shape, twisted=True, fields=dtype.names), np.zeros(shape, dtype, "F")
    for name in dtype.names:
        values[name] = np.random.default_rng(seed).integers(100, size=values[name].shape)
    packed = layout.pack(uploaded(values))
    assert_stored(packed.storage.get(), layout, dtype, values)
    earlier, name = packed.copy(), dtype.names[-1]
    np.testing.assert_array_equal(packed.get(), values)
    changed = values.copy()
    packed[name][3:9] = changed[name][3:9] = 1
    np.testing.assert_array_equal(packed.get(), changed)
    np.testing.assert_array_equal(earlier.get(), values)


@pytest.mark.parametrize("seed", range(4))
def test_merged_arrays_share_storage_and_nothing_else(cp, seed):
    shape, dtypes = [(301,), (19, 37)][seed % 2], {"a": "f8", "b": "i2", "c": "f4"}
    layout = random_merger(random.Random(seed), shape, [*dtypes], twisted=True)["a"]
    values = {
        name: np.random.default_rng(seed).integers(99, size=shape).astype(t) for name, t in dtypes.items()
    }
    a, b, c = merged_on_device(layout.scheme, [cp.asarray(one) for one in values.values()])
    size = all_addresses(layout, dtypes, layout.scheme.bind(shape).count)[1]
    assert_stored(cp.ndarray(size, np.uint8, a.storage.data).get(), layout, dtypes, values)
    earlier = b.copy()
    b += 1
    c[2:5] = a[3:6]
    values["c"][2:5] = values["a"][3:6]
    np.testing.assert_equal([one.get() for one in (a, earlier, c)], [*values.values()])
    np.testing.assert_array_equal(b.get(), values["b"] + 1)
