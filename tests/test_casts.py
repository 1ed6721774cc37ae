"""Casts of arrays in column order, against numba's own `astype`."""

import numpy as np
import pytest
from numba import njit

from layoutevo.program.rewrite import RewriteKind
from layoutevo.rewriting.applying import rewritten, survey
from tests.test_rewriting import module_at

SOURCE = """
import numpy as np
from numba import njit


@njit
def halves(image):
    return (image / 2).astype(np.float32).astype(
        np.int16
    )
"""
VALUES = np.random.default_rng(0).normal(0, 99, (130, 70))


def rewrites_for(kernel, array):
    found = survey(kernel, {"image": array}, None, [RewriteKind.CAST])
    return tuple(one.rewrite for one in found.alleles)


@pytest.mark.slow
@pytest.mark.parametrize("has_source", [True, False])
def test_a_cast_keeps_its_values_and_the_order_of_its_result(has_source, tmp_path):
    kernel = njit(lambda image: image.astype(np.float32))
    kernel = module_at(tmp_path / "casting.py", SOURCE).halves if has_source else kernel
    done = rewritten([kernel], rewrites_for(kernel, np.asfortranarray(VALUES)))
    assert bool(done.files) == has_source
    for array in np.asfortranarray(VALUES), VALUES, np.asfortranarray(VALUES)[::2]:
        ours, theirs = done.kernels[0](array), kernel(array)
        assert (ours.tobytes(), ours.strides) == (theirs.tobytes(), theirs.strides)
    assert "cast" in str(next(iter(done.kernels[0].overloads.values())).type_annotation.typemap.values())


def test_arrays_in_row_order_get_no_such_rewrite():
    assert not rewrites_for(njit(lambda image: image.astype(np.float32)), VALUES)
