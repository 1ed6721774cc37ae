"""Packed arrays of records in Python. The oracle is NumPy itself, on the plain array that was packed."""

import copy
import pickle
import warnings
from dataclasses import replace

import numpy as np
import pytest
from numba import njit
from numpy.lib import recfunctions

from layoutevo.layout.groups import Group, fields_of, group_starts, seats_of
from layoutevo.layout.scheme import Padding, Scheme
from layoutevo.packed.array import PackedRecord
from layoutevo.packed.base import PackedArray
from layoutevo.packed.packing import packed_copy, packed_together
from tests.test_packed_in_python import (
    DTYPES,
    lines_of,
    order_of,
    random_groups,
    random_scheme,
    random_values,
    random_views,
)

ODD_FIELDS = ["S5", "U2", "M8[s]", ">f8", "f2", [("u", "u1"), ("v", "f4"), ("w", "S3")], "V70"]
FIELDS = Scheme((), (0,), (Padding(),), groups=(Group(("x",)), Group(("y", "pos"), 2)))


def random_dtype(rng):
    inner = [(3,), (2, 2), (1,), (19,)][rng.integers(4)]
    fields = [("x", "f4"), ("y", rng.choice(DTYPES)), ("k", "i2"), ("pos", rng.choice(["f4", "f8"]), inner)]
    fields.append(("odd", ODD_FIELDS[rng.integers(len(ODD_FIELDS))]))
    dtype = np.dtype([fields[n] for n in rng.permutation(len(fields))], align=rng.random() < 0.4)
    return dtype if rng.random() < 0.7 else dtype[[*map(str, rng.permutation(dtype.names))]]


def fill_randomly(rng, array):
    for name in array.dtype.names:
        field = array[name]
        if field.dtype.names:
            fill_randomly(rng, field)
        elif field.dtype.kind == "V":
            field[...] = np.frombuffer(rng.bytes(field.nbytes), field.dtype).reshape(field.shape)
        else:
            field[...] = random_values(rng, field.shape, field.dtype if field.dtype.kind in "biufc" else "i8")
    return array


def random_records(rng, shape, dtype):
    steps = rng.choice([1, 1, 1, 1, 2, -1], len(shape))
    whole = np.zeros(np.multiply(shape, abs(steps)), dtype, rng.choice(["C", "C", "F"]))
    return fill_randomly(rng, whole)[tuple(slice(None, None, step) for step in steps)]


def field_bytes(array):
    """Those of the fields, since NumPy itself does not always keep what lies between them."""
    array = np.array(array)
    return [field_bytes(array[name]) for name in array.dtype.names] if array.dtype.names else array.tobytes()


def assert_same(ours, theirs, note=""):
    if isinstance(theirs, tuple | list):
        assert len(ours) == len(theirs), note
        for pair in zip(ours, theirs):
            assert_same(*pair, note)
    elif isinstance(theirs, np.ndarray | np.void):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), note
        assert field_bytes(ours) == field_bytes(theirs), note
        assert hasattr(ours, "x") == hasattr(theirs, "x"), note
        if isinstance(theirs, np.ndarray):
            assert (ours.plain_order if isinstance(ours, PackedArray) else order_of(ours)) == order_of(
                theirs
            ), note
    else:
        assert (type(ours), repr(ours)) == (type(theirs), repr(theirs)), note


# A and B are packed, P is plain, M is a mask, I has indices along the first axis, and E and F pick elements.
READS = """
A["x"]; A["y"].sum(); A["pos"].sum(-1); A["pos"][..., 0] * B["x"]; A.x; A.pos; A.odd; A.nothing; A["nothing"]
A["odd"]; A["odd"][E]; A["odd"][M]; A["odd"]["v"]; A["odd"]["w"][E]; A["odd"] == B["odd"]; A["odd"].copy()
A[["y", "x"]]; A[["k", "odd"]]["k"]; A[["x", "pos"]][E]; A[["x", "x"]]; A[["x", "k"]]["y"]; A[["k"]].copy()
A[E]; A[E]["x"]; A[E].x; A[E].pos; A[E][0]; A[E][-1]; A[E][9]; A[E]["odd"]; A[E][["x", "k"]]; A[E]["pos"][0]
A[E].item(); str(A[E]); repr(A[E]); A[E].copy(); np.array(A[E]); A[E].dtype
A[E] == A[E]; A[E] != B[E]; A[E] == P[E]; P[E] == A[E]; A == A[E]; A[E] in A; copy.copy(A[E])
pickle.loads(pickle.dumps(A[E])); A[(*E, ...)]; A[(*E, ...)]["x"]; A[(*E, ...)][()]; A.item(-1); A.flat[-1]
A == B; A != A; A == P; P == A; A == 1; A < B; A + 1; -A; A.sum(); A.max(); np.array_equal(A, A)
A[M]; A[I]; A[I]["x"]; A[..., [0]]; A[A["x"] > 0]; A[[]]; A[len(A)]; A[I + len(A)]; A.take(I, 0); A.flat[::2]
list(A); [p["k"] for p in A]; list(A.flat); A.tolist(); str(A); repr(A); len(A); A.nbytes; A.itemsize
A.copy(); A.copy("F"); copy.deepcopy(A); np.copy(A)["k"]; np.array(A, order="C")
pickle.loads(pickle.dumps(A))
np.zeros_like(A); np.zeros_like(A, "f4"); np.full_like(A, P[E]); np.empty_like(A).shape; np.zeros_like(A["x"])
np.zeros_like(A["x"], A.dtype); A.astype(A.dtype); A[["x", "k"]].astype("f8,f8"); A.flatten("K")
np.sort(A, order=["k", "x"]); A.argsort(order=["x", "k"]); np.concatenate([A, P, B]); np.where(M, A, B)
np.roll(A, 1); np.unique(A[["k"]]); recfunctions.repack_fields(A[["x", "k"]].copy())
np.shares_memory(A, A["k"]); np.shares_memory(A["x"], A["k"]); np.shares_memory(A[:1], A[1:])
np.shares_memory(A, B); np.shares_memory(A[["x", "y"]], A[["y", "k"]]); np.shares_memory(P, A)
"""
VIEWS = """
A.T; A[::-1, None]; A.ravel(); A.reshape(-1); A.reshape(-1, 1)[1:]; A.diagonal(); np.flip(A); A.view()
A.view(np.recarray); np.broadcast_to(A, (2, *A.shape)); A[["k", "x"]]; A.squeeze(); A[(*E, ...)]
"""
WRITES = """
A["x"] = 1; A["x"] += B["x"] * 2; A["k"] = A["x"]; A["pos"] = 2; A["pos"][..., 0] -= A["x"]
A["odd"] = B["odd"]
A["x"][M] = 0; A[M]["x"] = 0; A[1:]["k"] = A[:-1]["k"]; A["odd"]["v"] += 1; A["odd"][E] = P["odd"][F]
A[E]["x"] = 5; A[E]["k"] += 1; A[E]["pos"] = 3; A[E]["pos"][0] = 4; A[E][0] = B[F][0]; A[E]["odd"]["u"] = 9
A[E]["odd"] = B[F]["odd"]; A[E]["nothing"] = 1; A[E]["k"] = "x"; A[E]["pos"] += B[F]["pos"]
A[E] = B[F]; A[E] = A[F]; A[E] = P[F]; A[E] = P[F].item(); A[E] = (1, 2); A[E], A[F] = A[F], A[E]
A[...] = B; A[...] = P; A[:] = B[E]; A[...] = P[E].item(); A[...] = P.tolist(); A[1:] = A[:-1]
A[...] = A[::-1]
A[M] = B[M]; A[M] = P[E]; A[I] = A[E]; A[I] = P[E].item(); A[(*E, ...)] = P[F]; A.flat[::2] = P.flat[:2]
A[["x", "k"]] = (1, 2); A[["x", "k"]] = B[["k", "x"]]; A[["x", "k"]] = A[["k", "x"]]; A[["x", "k"]] = 7
A[["x", "k"]][E] = 3; A[["x", "k"]][M] = (4, 5); A[["x", "k"]][E] = A[["k", "x"]][E]
A.fill(P[E]); A.fill(B[E]); A.sort(order=["k", "x"]); A.sort(0, order=["x", "k"]); np.copyto(A, B)
np.copyto(A, P, where=M); np.putmask(A, M, B); A.put([0], P[E]); P[E] = A[F].copy(); P[M] = A[M]
A.reshape(-1)[-1]["k"] = 8; A.reshape(-1)["pos"][1:] += 1; A.reshape(-1)[::2] = P[E]; A += B
"""
ATTRIBUTE_WRITES = "A.x = 2; A.k += 1; A.pos[..., -1] = A.x; A[E].x = 3; A[E].pos += 1; A[1:].y = 0"


class Pair:
    """The same random records and views, packed and plain."""

    def __init__(self, seed):
        rng = np.random.default_rng(seed)
        rank, dtype = rng.choice([1, 1, 1, 2, 2, 3, 6]), random_dtype(rng)
        extents = {1: [1, 7, 64, 300], 2: [1, 3, 8, 13], 3: [2, 3, 5], 6: [1, 2, 2]}[rank]
        shape, self.kind = tuple(rng.choice(extents, rank).tolist()), rng.choice([np.ndarray, np.recarray])
        self.plain = [random_records(rng, shape, dtype).view(self.kind) for _ in range(2)]
        schemes = [
            replace(random_scheme(rng, rank), groups=random_groups(rng, dtype.names)) for _ in range(2)
        ]
        self.packed = [packed_copy(scheme, array) for scheme, array in zip(schemes, self.plain)]
        views = random_views(rng, *self.packed, *self.plain)
        views = views if views[0].size and views[0].ndim else [*self.packed, *self.plain]
        shape = views[0].shape
        shared = {"np": np, "copy": copy, "pickle": pickle, "recfunctions": recfunctions}
        shared |= {name: tuple(int(rng.integers(-n, n)) for n in shape) for name in "EF"}
        shared |= {"M": rng.random(shape) < 0.4, "I": rng.integers(-shape[0], shape[0], 3)}
        plain = random_records(rng, shape, dtype).view(self.kind)
        self.ours = shared | {"A": views[0], "B": views[1], "P": plain.copy("K")}
        self.theirs = shared | {"A": views[2], "B": views[3], "P": plain.copy("K")}
        self.note = f"seed {seed}: {schemes[0]}, {dtype}, {shape}, {self.kind}"

    def run(self, line, execute=eval):
        note, results, errors = f"{line} ({self.note})", [], []
        for names in (self.ours, self.theirs):
            with warnings.catch_warnings(action="ignore"):
                try:
                    results.append(execute(line, names))
                except (ValueError, TypeError, LookupError, AttributeError) as error:
                    errors.append(error)
        assert len(errors) != 1, f"{note}: {errors}"
        assert_same(results[:1], results[1:], note)
        for packed, plain in zip([*self.packed, self.ours["P"]], [*self.plain, self.theirs["P"]]):
            assert field_bytes(packed) == field_bytes(plain), note
        return results


def check_random_lines(seed, share):
    pair, rng = Pair(seed), np.random.default_rng(seed)
    for line in lines_of(READS):
        if rng.random() < share:
            pair.run(line)
    for line in lines_of(VIEWS):
        if rng.random() < share and (views := pair.run(line)):
            pair.ours["V"], pair.theirs["V"] = views
            pair.run("A.fill(P[E]) or np.copyto(A, P) or (V, V['x'], V['x'].sum())")
            pair.run("V['k'].fill(3)")
            pair.run("V.fill(V.flat[0])")
    for line in lines_of(WRITES) + lines_of(ATTRIBUTE_WRITES) * (pair.kind is np.recarray):
        if rng.random() < share:
            Pair(seed).run(line, exec)


@pytest.mark.slow
@pytest.mark.parametrize("group", range(2))
def test_lines_of_numpy_give_what_they_give_on_plain_records(group):
    for seed in range(20):
        check_random_lines(100 * group + seed, 0.3)


@pytest.mark.parametrize("shape", [(5000,), (70, 90), (1100, 3), (9, 10, 11)])
def test_each_field_is_packed_in_its_seat(shape):
    """At sizes that take several boxes."""
    rng = np.random.default_rng(shape)
    for _ in range(8):
        plain = random_records(rng, shape, random_dtype(rng))
        scheme = replace(random_scheme(rng, len(shape)), groups=random_groups(rng, plain.dtype.names))
        packed, geometry = packed_copy(scheme, plain), scheme.bind(shape)
        seats = seats_of(scheme.groups, fields_of(plain.dtype))
        starts = group_starts([*seats.values()], geometry.count)
        expected, places = np.zeros(starts[-1], np.uint8), geometry.offset(np.indices(shape))
        for name, (member, group, start, lane) in seats.items():
            firsts = starts[group] + start + lane.place(places) * member.dtype.itemsize
            values = plain.getfield((np.uint8, member.nbytes), plain.dtype.fields[name][1])
            expected[firsts[..., None] + np.arange(member.nbytes)] = values
        assert np.array_equal(packed.storage, expected) and packed.storage.ctypes.data % 4096 == 0, scheme
        assert field_bytes(packed) == field_bytes(plain), scheme


def particles(count=9):
    dtype = [("x", "f4"), ("y", "f8"), ("pos", "f4", 3), ("flag", "?")]
    return fill_randomly(np.random.default_rng(0), np.zeros(count, dtype))


def test_unpacking_leaves_the_bytes_between_the_fields():
    plain = particles()
    expected, chosen = plain.copy(), plain[["x", "pos"]]
    packed = packed_copy(FIELDS, chosen)
    packed["x"] = expected["x"] = 5
    packed.unpack_into(chosen)
    assert plain.tobytes() == expected.tobytes()


def test_copies_keep_the_layout_and_those_of_fields_are_plain():
    packed = packed_copy(FIELDS, particles())
    for other in (packed.copy(), pickle.loads(pickle.dumps(packed)), np.zeros_like(packed)):
        assert other._numba_type_ == packed._numba_type_ and other.storage.ctypes.data % 4096 == 0
        other["y"] = 77
        assert not (packed["y"] == 77).any()
    assert {type(packed[key].copy()) for key in ("x", "y", ["x", "y"], slice(1, None))} == {np.ndarray}


def test_a_record_sees_later_writes():
    packed = packed_copy(FIELDS, particles())
    record, position = packed[2], packed[2].item()[2]
    packed[2] = (1, 2, 3, True)
    assert type(record) is PackedRecord and (record["y"], position.tolist()) == (2, [3, 3, 3])


@pytest.mark.parametrize("fields", ["f4,f8", "f4,", "?,", "3f4,", "S40,", "U40,U40", "M8[s],", "c8,", "i2,"])
def test_numpy_is_not_left_to_spread_a_record_over_each_field(fields):
    plain = fill_randomly(np.random.default_rng(0), np.zeros(9, fields))
    packed, before = packed_copy(FIELDS, plain), plain.copy()
    with pytest.raises((TypeError, ValueError)):
        plain[0] = packed[1]
    assert np.array_equal(plain, before)


def test_read_only_records_refuse_every_write():
    plain = particles().view(np.recarray)
    plain.flags.writeable = False
    names = {"A": packed_copy(FIELDS, plain), "P": plain}
    writes = "A.x = 1; A[0].y = 1; A[0] = P[1]; A[:] = P[1]; A[[1]] = P[0]; A.pos[0] += 1; A[['x', 'y']] = 1"
    for line in lines_of(f"{writes}; A.sort(order='x'); A.reshape(3, 3)[0] = P[1]; A.reshape(3, 3).x = 1"):
        with pytest.raises(ValueError, match="read-only"):
            exec(line, names)
    assert np.array_equal(names["A"], plain)


def test_a_field_can_be_named_by_its_title():
    plain = np.ones(5, [(("Mass", "x"), "f4"), (("Name", "y"), "S2")])
    packed = packed_copy(FIELDS, plain)
    assert_same([packed["Mass"], packed["Name"], packed[1]["Mass"]], [plain["x"], plain["y"], plain[1]["x"]])


def test_fields_named_like_our_own_attributes_come_first():
    plain = np.ones(6, [("x", "f4"), ("xp", "f4"), ("window", "i2"), ("layout", "i2")]).view(np.recarray)
    packed = packed_copy(FIELDS, plain)
    for array in (packed, plain):
        array.xp += array[1].layout + array[2].xp
        array.window, array.layout, array[3].layout, array.reshape(2, 3).window = 4, 5, 6, (7, 8, 9)
    assert_same([packed.unpack(), packed.copy(), packed[1:].copy()], [plain, plain, plain[1:]])
    assert_same([packed.window, packed.layout], [plain.window, plain.layout])


def test_empty_records():
    plain = particles(0)
    for line in lines_of("A; A['pos']; A.copy(); A[[]]; A == A; A[['x', 'y']]; list(A); A.reshape(0, 2)"):
        assert_same(eval(line, {"A": packed_copy(FIELDS, plain)}), eval(line, {"A": plain}), line)


@pytest.mark.parametrize(
    "dtype",
    [
        [("x", "f4"), ("y", object)],
        [("x", "f4"), ("y", "f4", 0)],
        {"names": ["x", "y"], "formats": ["f4", "i4"], "offsets": [0, 2]},
    ],
)
def test_records_that_cannot_be_packed_are_refused(dtype):
    with pytest.raises(TypeError, match="objects, are empty or overlap"):
        packed_copy(FIELDS, np.zeros(3, dtype))


def test_what_cannot_be_exact_raises():
    packed = packed_copy(FIELDS, particles())
    with pytest.raises(TypeError, match="cannot be viewed as uint8"):
        packed_copy(FIELDS, particles()[["x", "pos"]]).view("u1")
    with pytest.raises(TypeError, match="Pass one of those"):
        njit(lambda records: records[0].y)(packed[["y", "pos"]])
    with pytest.raises(TypeError, match="cannot be merged"):
        packed_together(FIELDS, [particles(), np.zeros(9)])
    with pytest.raises(AttributeError):
        packed.x = 1
