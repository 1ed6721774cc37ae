from itertools import product

import numpy as np
import pytest
from scipy import linalg, ndimage

import layoutevo as le
from layoutevo.applications import NAMES, builtin, canonical_name, dtw, lbm
from layoutevo.applications._grids import interpolate
from tests.support import SMALL_SHAPES, assert_matches_reference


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
    assert_matches_reference(app, inputs, {key: np.asarray(value) for key, value in packed.items()})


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
