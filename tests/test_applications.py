import numpy as np
import pytest
from scipy import linalg, ndimage

import layoutevo as le
from layoutevo.applications import NAMES, builtin, canonical_name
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
