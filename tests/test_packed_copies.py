"""Packing and unpacking. The oracle is the definition of an offset, applied to every index by NumPy."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

import layoutevo as le
from layoutevo.layout.groups import Group, Lane
from layoutevo.packed import copying
from layoutevo.packed.packing import packed_copy, packed_together
from tests.support import all_offsets, run_python
from tests.test_packed_in_python import DTYPES, random_groups, random_plain, random_scheme, random_views
from tests.test_records_in_python import random_dtype, random_records


@pytest.mark.parametrize("shape", [(40_000,), (20_000, 3), (300, 700), (130, 70, 9), (9, 20, 21, 22)])
def test_each_element_is_packed_at_its_offset(shape):
    """At sizes that take several boxes."""
    rng = np.random.default_rng(shape)
    for _ in range(12):
        scheme, plain = random_scheme(rng, len(shape)), random_plain(rng, shape, rng.choice(DTYPES))
        scheme = scheme.in_lane(Lane(3, int(rng.choice([0, 3])))) if rng.random() < 0.3 else scheme
        packed = packed_copy(scheme, plain)
        expected = np.zeros(packed.geometry.size, plain.dtype)
        places = packed.geometry.offset(np.indices(shape, sparse=True))
        expected[places] = plain
        assert packed.storage.tobytes() == expected.tobytes(), scheme

        view, view_places = random_views(rng, packed, places)
        target = random_plain(rng, view.shape, plain.dtype)
        view.unpack_into(target)
        assert np.array_equal(target, expected[view_places]), scheme
        view[...] = expected[view_places] = random_plain(rng, view.shape, plain.dtype)
        assert packed.storage.tobytes() == expected.tobytes(), scheme

        if plain.flags.c_contiguous:
            run = slice(*sorted(rng.integers(plain.size, size=2)))
            packed.reshape(-1)[run] = expected[places.reshape(-1)[run]] = 1
            assert packed.storage.tobytes() == expected.tobytes(), scheme


@pytest.mark.parametrize("text", ["F+16", "0,0,0,0,0,0,1/F", "skew=1+0/F", "skew=0-1/C", "xor=1,0,2,3/F"])
def test_threads_share_a_large_copy(monkeypatch, text):
    monkeypatch.setattr(copying, "_BYTES_FOR_A_THREAD", 1000)
    monkeypatch.setattr(copying, "numba", SimpleNamespace(config=SimpleNamespace(NUMBA_NUM_THREADS=3)))
    plain = np.random.default_rng(0).random((523, 645), "f4")
    layout = le.Layout.parse(text, plain.shape)
    packed = layout.pack(plain)
    assert (packed.storage[all_offsets(layout)] == plain).all() and (packed.unpack() == plain).all()


@pytest.mark.slow
def test_a_large_array_is_unpacked_while_python_exits():
    script = """
import atexit, numpy as np, layoutevo as le
packed = le.Layout.parse("0,1/C", (2048, 2048)).pack(np.ones((2048, 2048), "f4"))
atexit.register(lambda: print(packed.unpack().sum()))
"""
    assert float(run_python("-c", script, env={"NUMBA_NUM_THREADS": "2"}).stdout) == 2048**2


def scalars_of(array):
    """Views of the numbers of an array or of its fields, with the halves of complex ones apart."""
    arrays = [array[name] for name in array.dtype.names] if array.dtype.names else [array]
    numbers = [one for one in arrays if one.dtype.kind in "iufc" and one.dtype.isnative and one.dtype != "f2"]
    return [part for one in numbers for part in ((one.real, one.imag) if one.dtype.kind == "c" else (one,))]


@pytest.mark.parametrize("seed", range(30))
def test_unpacking_changes_keeps_what_others_wrote_meanwhile(seed):
    rng = np.random.default_rng(seed)
    shape = [(5000,), (70, 90), (9, 10, 11)][rng.integers(3)]
    scheme = random_scheme(rng, len(shape))
    if seed % 3:
        plain = random_plain(rng, shape, rng.choice(["u1", "i2", "f4", "f8", "c8", "c16"]))
        merged = replace(scheme, groups=(Group(("a", "b"), int(rng.choice([0, 2]))),))
        packed = packed_copy(scheme, plain) if seed % 3 == 1 else packed_together(merged, [plain, plain])[1]
    else:
        plain = random_records(rng, shape, random_dtype(rng))
        packed = packed_copy(replace(scheme, groups=random_groups(rng, plain.dtype.names)), plain)
    for array in (*scalars_of(packed), *scalars_of(plain)):
        array[...] = np.nan if array.dtype.kind == "f" else 0
    before, expected = packed.snapshot(), plain.copy()
    for ours, theirs, wanted in zip(*map(scalars_of, (packed, plain, expected))):
        writer = rng.integers(3, size=ours.shape)
        ours[writer == 1] = wanted[writer == 1] = 1
        theirs[writer == 2] = wanted[writer == 2] = 2
    packed.unpack_changes(plain, before)
    for found, wanted in zip(scalars_of(plain), scalars_of(expected)):
        assert found.tobytes() == wanted.tobytes()


def test_a_zero_that_changes_its_sign_is_a_change():
    plain = np.zeros((4, 4))
    packed = le.Layout.parse("1,0/C", plain.shape).pack(plain)
    before = packed.snapshot()
    packed[1, 2] = -0.0
    packed.unpack_changes(plain, before)
    assert np.argwhere(np.signbit(plain)).tolist() == [[1, 2]]
    with pytest.raises(ValueError, match="whole packed array"):
        packed.T.unpack_changes(plain, before)
