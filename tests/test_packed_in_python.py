"""Packed arrays in Python. The oracle is NumPy itself, on the plain array that was packed."""

import contextlib
import copy
import functools
import io
import pickle
import warnings
from dataclasses import replace

import numpy as np
import pytest

import layoutevo as le
from layoutevo.layout.groups import Group
from layoutevo.layout.scheme import Padding, Scheme
from layoutevo.layout.twists import Skew, Swizzle
from layoutevo.packed.base import PackedArray
from layoutevo.packed.packing import packed_copy, packed_together

TILED = Scheme((1, 1, 0, 0), (0, 1), (Padding(), Padding()))
PADDED = Scheme((), (0, 1), (Padding(), Padding(3)))
COLUMNS = Scheme((), (1, 0), (Padding(), Padding()))
SKEWED = replace(COLUMNS, twist=Skew(1, 0, 1))
each_kind = pytest.mark.parametrize(
    "scheme", [TILED, PADDED, COLUMNS, SKEWED], ids=["tiled", "padded", "columns", "skewed"]
)
DTYPES = ["f4", "f4", "f8", "f8", "i4", "i8", "u1", "i2", "?", "c8", "c16"]


def random_scheme(rng, rank):
    cell = rank > 1 and rng.random() < 0.15
    axes = rank - cell
    tile = rng.integers(axes, size=rng.integers(1, 7)).tolist() if rng.random() < 0.6 else []
    padding = [Padding(int(rng.choice([0, 0, 0, 1, 5]))) for _ in range(axes)]
    twist = None
    if axes > 1 and rng.random() < 0.3:
        pair, bits = rng.permutation(axes)[:2].tolist(), rng.integers((0, 1), 3).tolist()
        twist = Skew(*pair, int(rng.choice([1, -1]))) if rng.random() < 0.6 else Swizzle(*pair, *bits)
    order = tuple(rng.permutation(axes).tolist())
    return Scheme(tuple(tile), order, tuple(padding), bool(cell), twist=twist)


def random_groups(rng, names):
    """Some names may be left out."""
    owners = rng.integers(rng.integers(1, len(names) + 2), size=len(names))
    together = [tuple(name for name, n in zip(names, owners) if n == owner) for owner in set(owners) - {1}]
    return tuple(Group(group, int(rng.choice([0, 0, 1, 3]))) for group in together)


def random_values(rng, shape, dtype):
    values = rng.standard_normal(shape) * 10.0 ** rng.integers(0, 3, shape)
    if np.dtype(dtype).kind == "c":
        values = values + 1j * rng.standard_normal(shape)
    if np.dtype(dtype).kind in "ub":
        values = np.abs(values) // 2
    return values.astype(dtype)


def random_plain(rng, shape, dtype):
    """In C order, in F order, or with its axes permuted, spaced and reversed."""
    kind = rng.random()
    if kind < 0.7:
        return random_values(rng, shape, dtype).copy("C" if kind < 0.5 else "F")
    axes, steps = rng.permutation(len(shape)), rng.choice([1, 1, 1, 2, -1], len(shape))
    whole = random_values(rng, [shape[axis] * abs(step) for axis, step in zip(axes, steps)], dtype)
    return whole[tuple(slice(None, None, step) for step in steps)].transpose(np.argsort(axes))


def random_key(rng, shape):
    def part(extent):
        if extent and rng.random() < 0.2:
            return int(rng.integers(-extent, extent))
        ends = [rng.choice([None, None, int(rng.integers(-extent - 1, extent + 2))]) for _ in range(2)]
        return slice(*ends, rng.choice([None, None, None, 2, -1, -3]))

    key = [part(extent) for extent in shape]
    if key and rng.random() < 0.3:
        key[rng.integers(len(key))] = ...
    if rng.random() < 0.2 or all(type(part) is int for part in key):
        key.insert(rng.integers(len(key) + 1), None)
    return tuple(key)


def random_views(rng, *arrays):
    """The same view of each array."""
    for _ in range(rng.choice([0, 0, 1, 1, 2])):
        key, axes = random_key(rng, arrays[0].shape), rng.permutation(arrays[0].ndim)
        turned = rng.random() < 0.3
        arrays = [array.transpose(axes) if turned else array[key] for array in arrays]
    return arrays


def assert_same(ours, theirs, note=""):
    """Equal bits, dtypes and shapes, and the same order in memory."""
    if isinstance(theirs, tuple | list):
        assert len(ours) == len(theirs), note
        for pair in zip(ours, theirs):
            assert_same(*pair, note)
    elif isinstance(theirs, np.ndarray):
        assert isinstance(ours, np.ndarray | PackedArray), note
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), note
        assert np.array(ours).tobytes() == theirs.tobytes(), note
        assert ours.flatten("K").tobytes() == theirs.flatten("K").tobytes(), note
        if isinstance(ours, PackedArray):
            assert ours.plain_order == order_of(theirs), note
    else:
        assert (type(ours), repr(ours)) == (type(theirs), repr(theirs)), note


def order_of(array):
    return "C" if array.flags.c_contiguous else "F" if array.flags.f_contiguous else "A"


# A and B are packed, P is plain, M is a plain mask, and I and J are indices along the first and last axes.
READS = """
A + B; A - P; P * A; A / B; A // 3; 2 % A; A ** 2; A ** 0.5; 2 ** A; -A; abs(A); ~A; A & B; A << 1
divmod(A, 3)
A == B; A != 1; A < P; 1 >= A; A == None; A == "x"; A * B; A + [1]; A + P[0]; A[0] * B; A * np.float32(3)
A + A
np.exp(A); np.sin(A); np.arctan2(A, B); np.maximum(A, 0); np.modf(A); np.add(A, B, dtype="c16")
np.hypot(A, P)
np.add.reduce(A); np.add.accumulate(A, -1); np.multiply.outer(A[0], B[0]); np.add.reduceat(A, I[I >= 0])
A.sum(); A.sum(0); A.sum(axis=-1); A.sum(1); A.sum(dtype="f8"); A.sum(0, keepdims=True); A.sum(where=B > 0)
A.mean(); A.mean(0); A.mean(-1); A.max(); A.min(); A.max(0); A.min(-1); A.any(); A.all(); A.any(0); A.all(-1)
A.argmax(); A.argmin(); A.argmax(0); A.argmin(-1); A.std(); A.var(0); A.prod(); A.cumsum(); A.trace()
np.sum(A); np.mean(A, 0); np.max(A, axis=-1); np.median(A); np.linalg.norm(A); np.nansum(A); np.ptp(A)
A @ A.T; A.T @ B; A @ P.T; P @ A.T; A.dot(B.T); np.dot(A, A.T); np.einsum("...i,...i", A, B); np.vdot(A, B)
A.copy(); A.copy("F"); A.copy("K"); A.copy("A"); copy.copy(A); copy.deepcopy(A); np.copy(A)
np.array(A, order="C"); np.array(A); np.array(A, "c16"); A[1:, J]; A[I, ::-2]; A[np.tile(I, 9)]
pickle.loads(pickle.dumps(A)); np.zeros_like(A); np.ones_like(A, "i2"); np.full_like(A, 2.5, order="F")
np.zeros_like(A, shape=(2, 3)); np.full_like(A, B); np.empty_like(A).shape; np.zeros_like(A, "U1")
A.astype("f8"); A.astype("c16", "F"); A.astype(A.dtype, copy=False) is A; A.astype("i1", casting="safe")
A.tolist(); A.tobytes(); A.tobytes("A"); A.flatten("K"); A.flatten("A"); A.item(-1); A.round(1); A.conj()
str(A); repr(A); f"{A}"; len(A); bool(A); 1 in A; list(A); list(A.flat); list(reversed(A)); A.nbytes
np.shape(A)
A.flat[-1]; A.flat[1::3]; A.flat[I]; A.flat[M.ravel()]; A.flat[A.size]; A.flat == 1; np.array(A.flat)
A[M]; A[B > 0]; A[I]; A[..., J]; A[I, ..., J[0]]; A[I[:, None], ..., J]; A[I, None, ::-1]; A[M.any(-1)]
P[A > 0]
A.ravel()[-1]; A.ravel()[I]; A.reshape(-1, 1)[I]; A[(len(A),) * A.ndim]; A.item(*[0] * A.ndim); A[1:].item()
A[True]; A[[]]; A[len(A)]; A[I + len(A)]; A[1.0]; A[..., ...]; A[::0]; A[(0,) * A.ndim]
A[(-1,) * (A.ndim + 1)]
A[(np.int8(-1),) * A.ndim]; A[(np.array(0),) * A.ndim]; A[np.array(0)]; A[()]; A[[0, -1]]; A.take(J, -1)
np.concatenate([A, P, B]); np.stack((A, B), -1); np.where(A > 0, A, B); np.sort(A, None)
A.argsort(kind="stable")
np.roll(A, 1, 0); np.pad(A, 1); np.diff(A); np.unique(A); A.nonzero(); np.array_equal(A, B); np.fft.fft(A)
np.clip(A, B, 5); np.apply_along_axis(sum, 0, A); np.meshgrid(A[0], B[0]); np.result_type(A, 1.0); saved(A)
np.shares_memory(A, A[::-1]); np.shares_memory(A[:1], A[1:]); np.shares_memory(A, B); np.shares_memory(P, A)
"""
VIEWS = """
A.T; A.mT; A.swapaxes(0, -1); A[::-1, None]; A[(0,) * A.ndim + (...,)]; A.squeeze(); A.diagonal(); A.real
A.imag
A.ravel(); A.ravel("K"); A.ravel("F"); A.reshape(-1); A.reshape(-1, 2); A.reshape(A.shape[::-1], order="A")
np.ravel(A)[1::2]; np.reshape(A, (1, *A.shape)); A.reshape(2, -1).T[::-1]; A.ravel().reshape(A.shape)
np.flip(A); np.rot90(A); np.moveaxis(A, 0, -1); np.expand_dims(A, 1); np.atleast_3d(A)
np.array_split(A, 2)[1]
np.broadcast_to(A, (2, *A.shape)); np.lib.stride_tricks.sliding_window_view(A, 2, 0); np.diag(A); np.real(A)
A.view(); A.view("u1"); np.einsum("i...->...i", A); np.broadcast_arrays(A, B)[0]
A.conj(); np.transpose(A); np.unstack(A)[0]; [*A][0]
"""
WRITES = """
A[...] = B; A[...] = P; A[:] = 3; A[...] = 2.7; A[0] = B[-1]; A[:] = P[0]; A[...] = P[None]
A[...] = P.tolist()
A[1:] = A[:-1]; A[:-1] = A[1:]; A[...] = A[::-1]; A[...] = A.T; A[:] = A[0]; A[::2] = A[: (len(A) + 1) // 2]
A[-1, :2] = A[-2:, 1]; A[..., 1:] = B[..., :-1]; A[...] = P.astype("f8"); A[...] = np.ones(A.size + 2)
A[0] = "x"
A[(0,) * A.ndim] = 7; A[(-1,) * A.ndim] = B[(0,) * A.ndim]; A[len(A)] = 1; A[(0,) * A.ndim + (...,)] = 1
A[M] = 1; A[B > 0] = P[B > 0]; A[I] = 2; A[I] = B[: len(I)]; A[..., J] = A[..., :1]; A[I] += 1; A[M] *= 2
A.flat[-1] = 5; A.flat[::2] = [1, 0, 3]; A.flat[I] = 4; A.flat = B; A.flat[M.ravel()] = 1; A.flat[:] = []
A += B; A -= P; A *= 2; A /= B; A **= 2; A |= B; A %= 3; A += A; A *= B; A += 0.5; A += P[0]
A @= P[:1].T @ P[:1]
A[1:] += A[:-1]; A += A[::-1]; A += A[0]; A[1:] *= B[:-1]; P += A
np.add(A, P, out=B); np.exp(P, out=A); np.sin(A, A); np.add(A, 1, out=B, where=M)
np.add(P, 1, out=P, where=A > 0)
np.modf(P, out=(A, B)); np.add.at(A, I, 1); np.add.at(A, (..., J), B[..., :1])
np.negative.at(A, M); np.add.at(A, (0,) * A.ndim, 1); np.sum(B, 0, out=A[0]); np.cumsum(B, 0, out=A)
B.clip(0, 1, out=A)
A[np.tile(I, 2)] = P[I[[0, 1, 2, 2, 0, 1]]]; A[:, J] = B[:, J[::-1]]; A.reshape(-1)[I] = 6; A.ravel()[1:] += 1
A.fill(2); A.sort(); A.sort(0); A.partition(0); A.put([0], 1); A.real = 1; A.imag = 2; A.byteswap(True)
np.copyto(A, B); np.copyto(A, 1, where=M); np.copyto(P, A); np.putmask(A, M, B); np.place(A, M, [1, 2])
np.cumsum(B, 0, None, A); np.median(A, overwrite_input=True); np.add.at(A, I, P[0])
np.fill_diagonal(A, 9); np.put(A, [-1], 3); np.nan_to_num(A, copy=False)
np.concatenate([B[1:], P[:1]], out=A)
"""


@functools.cache
def lines_of(text):
    return [line.strip() for row in text.splitlines() for line in row.split(";") if line.strip()]


def saved(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


def outcome(line, names):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            return exec(line, names) if line in lines_of(WRITES) else eval(line, names), None
        except (ValueError, TypeError, IndexError, OverflowError, ZeroDivisionError) as error:
            return None, error


def separate_arrays(rng, schemes, shape, dtype):
    plain = [random_plain(rng, shape, dtype) for _ in schemes]
    return [packed_copy(scheme, array) for scheme, array in zip(schemes, plain)], plain


def merged_arrays(rng, schemes, shape, dtype):
    """With a third array between them, which no line may touch."""
    plain = [random_plain(rng, shape, one) for one in (dtype, dtype, rng.choice(DTYPES))]
    group = Group(("a", "b", "c"), int(rng.choice([0, 0, 1, 3])))
    return packed_together(replace(schemes[0], groups=(group,)), plain), plain


def fields_of_records(rng, schemes, shape, dtype):
    """The last axes may be those of subarrays."""
    rank = len(shape) if rng.random() < 0.6 else rng.integers(1, len(shape) + 1)
    fields = [("c", rng.choice(DTYPES)), ("a", dtype, shape[rank:]), ("b", dtype, shape[rank:])]
    plain = np.zeros(shape[:rank], np.dtype(fields, align=rng.random() < 0.5), rng.choice(["C", "F"]))
    for name in "abc":
        plain[name] = random_values(rng, plain[name].shape, plain[name].dtype)
    scheme = replace(random_scheme(rng, rank), groups=random_groups(rng, "abc"))
    packed = packed_copy(scheme, plain)
    return [packed[name] for name in "abc"], [plain[name] for name in "abc"]


class Pair:
    """The same random arrays and views, packed and plain."""

    def __init__(self, seed):
        rng = np.random.default_rng(seed)
        rank, dtype = rng.choice([1, 2, 2, 2, 3, 3, 4]), rng.choice(DTYPES)
        extents = {1: [1, 7, 64, 700], 2: [1, 3, 8, 16, 16, 37], 3: [1, 2, 4, 8, 11], 4: [2, 4, 5]}[rank]
        shape = tuple(rng.choice(extents, rank).tolist())
        shape = (shape[0],) * rank if rng.random() < 0.3 else shape
        schemes = [random_scheme(rng, rank)] * 2
        schemes[1] = random_scheme(rng, rank) if rng.random() < 0.3 else schemes[0]
        make = rng.choice([separate_arrays, separate_arrays, merged_arrays, fields_of_records])
        self.packed, self.plain = make(rng, schemes, shape, dtype)
        views = random_views(rng, *self.packed[:2], *self.plain[:2])
        shape, plain = views[0].shape, random_plain(rng, views[0].shape, dtype)
        first, last = (rng.integers(-n, max(n, 1), 3) for n in (shape[0], shape[-1]))
        shared = {"np": np, "copy": copy, "pickle": pickle, "saved": saved, "I": first, "J": last}
        shared["M"] = rng.random(shape) < 0.4
        self.ours = shared | {"A": views[0], "B": views[1], "P": plain.copy("K")}
        self.theirs = shared | {"A": views[2], "B": views[3], "P": plain.copy("K")}
        self.note = f"seed {seed}: {make.__name__}, {schemes[0]}, {dtype}, {shape}"

    def run(self, line):
        """Both sides' results, once it is checked that they and all the arrays agree."""
        note, before = f"{line} ({self.note})", self.ours["A"]
        (ours, our_error), (theirs, their_error) = outcome(line, self.ours), outcome(line, self.theirs)
        assert (our_error is None) == (their_error is None), f"{note}: {our_error!r}, {their_error!r}"
        if line not in lines_of(WRITES):  # where the key and the value are both wrong, either may be blamed
            assert isinstance(our_error, IndexError) == isinstance(their_error, IndexError), note
        assert_same(ours, theirs, note)
        assert self.ours["A"] is before, note
        for packed, plain in zip([*self.packed, self.ours["P"]], [*self.plain, self.theirs["P"]]):
            assert np.array(packed).tobytes() == plain.tobytes(), note
        return ours, theirs


def check_random_lines(seed, share):
    pair, rng = Pair(seed), np.random.default_rng(seed)
    for line in lines_of(READS):
        if rng.random() < share:
            pair.run(line)
    for line in lines_of(VIEWS):
        if rng.random() < share and isinstance((views := pair.run(line))[1], np.ndarray):
            # It sees later writes to its base, and its own reach the base, just where NumPy's do.
            pair.ours["V"], pair.theirs["V"] = views
            pair.run("A.fill(1) or np.copyto(A, P) or (V, V.sum())")
            pair.run("V.fill(3)")
    for line in lines_of(WRITES):
        if rng.random() < share:
            Pair(seed).run(line)


@pytest.mark.slow
@pytest.mark.parametrize("group", range(3))
def test_lines_of_numpy_give_what_they_give_on_plain_arrays(group):
    for seed in range(25):
        check_random_lines(100 * group + seed, 0.3)


@pytest.mark.parametrize("block", [0, 2])
@each_kind
def test_merged_arrays_take_turns_in_one_storage(scheme, block):
    rng = np.random.default_rng(block)
    plain = [random_plain(rng, (37, 41), dtype) for dtype in ("i2", "f8", "i2")]
    plain[2].flags.writeable = False
    merged = replace(scheme, groups=(Group(("z", "y", "x"), block),))
    packed = packed_together(merged, plain)
    # The widest comes first, and 12 bytes are rounded up to a multiple of its size.
    places = scheme.bind((37, 41)).offset(np.indices((37, 41)))
    turns = np.dtype([("b", "f8", 1 << block), ("a", "i2", 1 << block), ("c", "i2", 1 << block)])
    for array, values, name in zip(packed, plain, "abc"):
        start = array.storage.ctypes.data - packed[1].storage.ctypes.data
        assert start == turns.fields[name][1]
        blocks, within = divmod(places, 1 << block)
        assert np.array_equal(array.storage[(blocks * 16 << block) // values.itemsize + within], values)
        assert array.flags.writeable == values.flags.writeable
        for copied in (array.copy(), pickle.loads(pickle.dumps(array))):
            assert copied.geometry == array.geometry and np.array_equal(copied, values)
            assert np.count_nonzero(copied.storage) == np.count_nonzero(values)
    assert packed[1].storage.ctypes.data % 4096 == 0

    plain[0] = plain[0][:5]
    unequal = packed_together(merged, plain)
    assert [one.geometry.scheme for one in unequal] == [one.geometry.scheme for one in packed]
    assert all(map(np.array_equal, unequal, plain))


@pytest.mark.parametrize("text", ["f4,f4", "u1,f4", "u1,f4,u1,u2", "f4,c8"])
@pytest.mark.parametrize("groups", [(), (Group(("f1",)),), (Group(("f0", "f1"), 3),)])
def test_large_fields_keep_numpys_rounding(text, groups):
    """NumPy sums a field that is not aligned in pieces."""
    plain = np.zeros((31, 9003), text)
    plain["f1"] = random_values(np.random.default_rng(0), plain.shape, plain.dtype[1])
    packed = packed_copy(replace(PADDED, groups=groups), plain)
    for line in lines_of(
        "A.sum(); A[1:].mean(); A.reshape(-1).sum(); A.sum(1);"
        "A.reshape(-1)[7:].sum(); A @ A.T; A[0] @ A[1]; np.exp(A)"
    ):
        with np.errstate(over="ignore"):
            assert_same(*(eval(line, {"np": np, "A": one["f1"]}) for one in (packed, plain)), line)


@each_kind
@pytest.mark.parametrize("order", "CF")
def test_large_arrays_keep_numpys_rounding(scheme, order):
    plain = random_values(np.random.default_rng(0), (701, 903), "f4").copy(order)
    for line in lines_of(
        "A.sum(); A.mean(); A.sum(0); A.mean(1); A[1:-1, 1:].sum(); A.argmax(); np.exp(A / 99)"
    ):
        assert_same(
            eval(line, {"np": np, "A": packed_copy(scheme, plain)}), eval(line, {"np": np, "A": plain}), line
        )


@pytest.mark.parametrize("tile", [(), (2, 1)])
def test_complex_products_in_place_keep_numpys_rounding(tile):
    """NumPy takes another loop, with other rounding, where it cannot rule out an overlap."""
    plain = random_values(np.random.default_rng(0), (4, 8, 16), "c8")[::2, :, ::2].swapaxes(1, 2)
    packed = packed_copy(Scheme(tile, (2, 1, 0), (Padding(),) * 3), plain)
    packed **= 2
    plain **= 2
    assert_same(packed, plain)


@each_kind
def test_zeros_and_nans_keep_their_signs(scheme):
    rng = np.random.default_rng(0)
    for values in ([0.0, -0.0], [-0.0], [0.0, 1.0], [np.nan, -np.nan, 1.0]) * 4:
        plain = rng.choice(values, (16, 24))
        for name in ("max", "min", "argmax", "sum"):
            assert (
                getattr(packed_copy(scheme, plain), name)().tobytes() == getattr(plain, name)().tobytes()
            ), name


@pytest.mark.parametrize("text", ["1,0/C", "C+3", "F", "skew=1+0/F"])
def test_a_program_that_swaps_two_buffers_keeps_its_layout(text):
    u = le.Layout.parse(text, (7, 10)).pack(np.arange(70.0).reshape(7, 10))
    u._kernel_cache = object()
    copies = u.copy(), copy.copy(u), copy.deepcopy(u), np.copy(u), pickle.loads(pickle.dumps(u))
    for v in (*copies, np.zeros_like(u), np.empty_like(u), np.ones_like(u), np.full_like(u, 2)):
        assert (type(v), v.geometry, v.layout, v.plain_order) == (type(u), u.geometry, u.layout, "C")
        assert v.storage.ctypes.data % 4096 == 0 and not hasattr(v, "_kernel_cache")
        v[1, 1] = -1
        assert u[1, 1] == 11
    assert {type(result) for result in (u + 1, u > 1, u.astype("f4"), u[1:].copy(), u[[0]], u.sum(0))} == {
        np.ndarray
    }


@each_kind
def test_a_read_only_array_refuses_every_write(scheme):
    plain = np.arange(64.0).reshape(8, 8)
    plain.flags.writeable = False
    names = {
        "np": np,
        "A": packed_copy(scheme, plain),
        "B": packed_copy(scheme, -plain),
        "P": -plain,
        "M": plain > 9,
    }
    names |= {"I": np.array([1, 2]), "J": np.array([3])}
    for line in (*lines_of(WRITES), "A.ravel()[0] = 5", "A.T[1:][0] = 5", "np.flip(A)[0] = 5"):
        with warnings.catch_warnings(action="ignore"), contextlib.suppress(ValueError, TypeError, IndexError):
            exec(line, names)
        assert np.array_equal(names["A"], plain), line
    with pytest.raises(ValueError, match="read-only"):
        names["A"][0] = 1


@each_kind
def test_the_flags_cannot_be_set(scheme):
    with pytest.raises(AttributeError):
        packed_copy(scheme, np.ones((8, 8))).flags.writeable = False


@pytest.mark.parametrize("line", ["A", "A.T", "A[1]", "A[:, 1]", "A[1:]", "A.ravel()"])
def test_a_tiled_array_has_the_plain_arrays_contiguity(line):
    ours, theirs = (
        eval(line, {"A": array}).flags for array in (packed_copy(TILED, np.ones((4, 5))), np.ones((4, 5)))
    )
    assert (ours.c_contiguous, ours["F_CONTIGUOUS"]) == (theirs.c_contiguous, theirs.f_contiguous)


@each_kind
def test_the_shape_cannot_be_set(scheme):
    with pytest.raises(AttributeError):
        packed_copy(scheme, np.ones((8, 8))).shape = (4, 16)


@each_kind
def test_an_array_can_be_viewed_as_another_dtype(scheme):
    plain = np.arange(48.0).reshape(6, 8)
    packed = packed_copy(scheme, plain)
    for dtype in ("i8", "u2", "c16"):
        packed.view(dtype)[1, 3] = plain.view(dtype)[1, 3] = 77
        assert_same(packed.view(dtype), plain.view(dtype))
    assert_same(packed, plain)


@each_kind
@pytest.mark.parametrize("shape", [(0, 5), (5, 0), (0, 0)])
def test_empty_arrays(scheme, shape):
    plain = np.ones(shape)
    for line in lines_of(
        "A; A.T[1:]; A + 1; A.sum(0); A.copy(); A.ravel(); A[A > 0]; A.fill(1); list(A); A[[]]"
    ):
        assert_same(eval(line, {"A": packed_copy(scheme, plain)}), eval(line, {"A": plain}), line)


@each_kind
def test_odd_arrays_are_packed_by_value(scheme):
    records = np.zeros((6, 7), [("flag", "u1"), ("x", "f8")])
    records["x"] = np.arange(7)
    assert_same(packed_copy(scheme, records["x"]), records["x"])
    assert_same(packed_copy(scheme, packed_copy(TILED, records["x"]).T), records["x"].T)
    overlapping = np.lib.stride_tricks.as_strided(np.arange(9.0), (5, 5), (8, 8))
    for plain in (overlapping, np.broadcast_to(np.arange(5), (4, 5))):
        packed = packed_copy(scheme, plain)
        assert packed.tolist() == plain.tolist() and not packed.flags.writeable


@pytest.mark.parametrize(
    ("array", "error", "words"),
    [
        (np.ones((2, 2), ">f8"), TypeError, "native"),
        (np.ones((2, 2), "f2"), TypeError, "float16"),
        (np.ones((2, 2), object), TypeError, "object"),
        (np.ma.ones((2, 2)), TypeError, "MaskedArray"),
        (np.ones(4), ValueError, "2 axes"),
    ],
)
def test_what_cannot_be_packed_is_refused(array, error, words):
    with pytest.raises(error, match=words):
        packed_copy(TILED, array)


@each_kind
def test_operands_with_operators_of_their_own_keep_them(scheme):
    plain = np.arange(16.0).reshape(4, 4)
    masked, packed = np.ma.masked_greater(plain, 9), packed_copy(scheme, plain)
    assert (packed + masked).tolist() == (plain + masked).tolist()
    with warnings.catch_warnings(action="ignore"):
        assert (packed * np.matrix(plain)).tolist() == (plain @ plain).tolist()
