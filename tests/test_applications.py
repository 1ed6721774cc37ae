import re
import shutil
import subprocess
from itertools import product

import numpy as np
import pytest
from scipy import linalg, ndimage

import layoutevo as le
from experiments import forms_program
from experiments.forms import check_fix
from experiments.forms_by_hand import FIXES
from layoutevo.applications import NAMES, align, builtin, canonical_name, dtw, lbm, nbody, push
from layoutevo.applications._grids import interpolate
from tests.support import SMALL_SHAPES, assert_matches_reference


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_kernel_matches_its_reference_plain_and_interleaved(name):
    app = builtin(name)
    inputs = app.inputs(SMALL_SHAPES[name], "float64")
    plain = {key: value.copy() for key, value in inputs.items()}
    app.kernel(*plain.values())
    assert_matches_reference(app, inputs, plain)
    inputs = app.inputs(SMALL_SHAPES[name], "float32")
    packed = {key: le.Layout.parse("morton", value.shape).pack(value) for key, value in inputs.items()}
    app.kernel(*packed.values())
    assert_matches_reference(app, inputs, {key: np.array(value) for key, value in packed.items()})


def test_references_agree_with_scipy():
    A, L, U = builtin("crout").inputs((20, 20), "float64").values()
    _, lower, upper = linalg.lu(A)
    np.testing.assert_allclose(builtin("crout").reference(A, L, U)["L"], lower * np.diag(upper), atol=1e-12)
    points = np.random.default_rng(0).random((50, 2)) * 19
    np.testing.assert_allclose(interpolate(A, points), ndimage.map_coordinates(A, points.T, order=1))
    image, out = builtin("rotate").inputs((30, 30), "float64").values()
    rotated = ndimage.rotate(image, -60, reshape=False, order=1)
    np.testing.assert_allclose(builtin("rotate").reference(image, out)["B"], rotated, atol=1e-9)


def test_names_ignore_case_and_separators():
    assert [canonical_name(n) for n in ("MMijk", "MMT_ikj", "Jacobi2D")] == ["mm-ijk", "mmt-ikj", "jacobi2d"]


def test_lbm_conserves_mass_and_momentum_and_carries_a_population_along_its_velocity():
    F, G = lbm.APP.inputs((7, 5), "float64").values()
    lbm.kernel(F, G)
    moments = np.array([[1] * 9, lbm.CX, lbm.CY])
    np.testing.assert_allclose(moments @ G.sum(axis=(0, 1)), moments @ F.sum(axis=(0, 1)), atol=1e-12)
    F[...] = lbm.WEIGHTS
    F[0, 0] *= 2  # Still in equilibrium, so the collision changes nothing.
    lbm.kernel(F, G)
    expected = np.ones_like(G)
    expected[lbm.CX, lbm.CY, range(9)] = 2
    np.testing.assert_allclose(G / lbm.WEIGHTS, expected)


def test_dtw_finds_the_cheapest_of_all_paths():
    templates, signal, ends = dtw.APP.inputs((3, 6, 5), "float64").values()
    dtw.kernel(templates, signal, ends)
    cheapest = np.full_like(ends, np.inf)
    for moves in product(range(6), *[range(3)] * 4):
        path = np.cumsum(moves)
        if path[-1] < 6:
            costs = abs(templates[:, path] - signal).sum(axis=1)
            cheapest[:, path[-1]] = np.minimum(cheapest[:, path[-1]], costs)
    np.testing.assert_allclose(ends, cheapest)


def test_nbody_conserves_momentum():
    (P,) = nbody.APP.inputs((40,), "float64").values()
    before = P.copy()
    nbody.kernel(P)
    for velocity in ("vx", "vy", "vz"):
        assert (P[velocity] != before[velocity]).all()
        assert P[velocity] @ P["mass"] == pytest.approx(before[velocity] @ P["mass"], abs=1e-14)


@pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")
@pytest.mark.parametrize(("dtype", "real"), [("float32", "float"), ("float64", "double")])
def test_the_struct_of_nbody_matches_its_dtype(dtype, real):
    record = nbody.body(np.dtype(dtype))
    claims = [f"sizeof(Body) == {record.itemsize}"] + [
        f"offsetof(Body, {name}) == {offset} && sizeof(Body::{name}) == {kind.itemsize}"
        for name, (kind, offset) in record.fields.items()
    ]
    struct = re.search(r"struct Body \{.*?\};", nbody.CUDA, re.DOTALL)[0]
    source = f"#include <cstddef>\ntypedef {real} real;{struct}static_assert({' && '.join(claims)});"
    subprocess.run(["c++", "-std=c++17", "-fsyntax-only", "-xc++", "-"], input=source, text=True, check=True)


def test_push_turns_a_particle_in_a_magnetic_field_by_the_angle_of_boris():
    arrays = push.APP.inputs((4, 4, 4), "float64")
    for name in push.FIELDS:
        arrays[name][:] = 0.25 * (name == "Bz")
    before = arrays["V"] @ [1, 1j, 0]
    push.kernel(*arrays.values())
    np.testing.assert_allclose(arrays["V"] @ [1, 1j, 0], before * np.exp(-2j * np.arctan(0.25)))


def test_align_scores_a_common_run_with_one_gap():
    a, b = (np.frombuffer(text, np.uint8).copy() for text in (b"NNACGTACGTNN", b"ACGTXACGT"))
    H = np.zeros((len(a) + 1, len(b) + 1))
    align.kernel(H, a, b)
    assert H.max() == H[10, 9] == 8 * align.MATCH + align.GAP


def test_the_bands_of_align_cover_each_square_once_and_after_its_neighbours():
    bands = [
        [(row, launch.values["band"] - row) for row in launch.values["first"] + np.arange(*launch.grid)]
        for launch in align.launches((2 * align.SQUARE + 2, 2 * align.SQUARE + 1))
    ]
    assert bands == [[(0, 0)], [(0, 1), (1, 0)], [(1, 1), (2, 0)], [(2, 1)]]


@pytest.mark.parametrize("name", FIXES)
def test_the_fixes_by_hand_give_the_same_answers(name):
    check_fix(name, "cpu")


@pytest.mark.slow
def test_the_fluid_gives_one_answer_on_records_and_on_fields():
    P, N = forms_program.inputs(50)
    on_records, by_field = (forms_program.calls("cpu", P, N, split) for split in (False, True))
    for call in [*on_records, *by_field]:
        call.kernel(*call.args)
    assert (forms_program.inputs(50)[0] != P).all()
    for name, column in by_field[0].args[0]._asdict().items():
        np.testing.assert_array_equal(P[name], column)
