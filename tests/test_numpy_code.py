"""The NumPy code that a report prints is run, and must give the layout's strides and the same values."""

import random
from dataclasses import replace

import numpy as np
import pytest
from numba import njit

import layoutevo as le
from layoutevo.handover.strides import edited_allocation, rearranged
from layoutevo.pipeline.allocations import allocating_statements
from layoutevo.program import Signature
from layoutevo.report.numpy_code import numpy_lines
from tests.support import all_offsets, made_up_result, random_layout


def strided_layouts(count):
    rng, found = random.Random(0), []
    while len(found) < count:
        layout = random_layout(rng, [rng.randint(1, 6) for _ in range(rng.randint(2, 4))])
        found += [layout] * (layout.strides is not None)
    return found


def assert_laid_out(array, layout):
    """The padding of a plane is rounded up to whole rows, so only that of rows must be exact."""
    simple = layout.simplified().as_strides()
    if any(simple.pad[axis] for axis in simple.order[1:-1]):
        for axis in (axis for axis, extent in enumerate(array.shape) if extent > 1):
            assert layout.strides[axis] <= array.strides[axis] // array.itemsize <= 4 * layout.strides[axis]
        return
    offsets = sum(index * stride for index, stride in zip(np.indices(array.shape), array.strides))
    np.testing.assert_array_equal(offsets, all_offsets(layout) * array.itemsize, err_msg=repr(layout))


def test_an_arguments_expression_gives_the_layout():
    for layout in strided_layouts(400):
        A = np.asfortranarray(np.random.default_rng(0).random(layout.shape))
        new = eval(rearranged("A", layout), {"np": np, "A": A})
        np.testing.assert_array_equal(new, A)
        assert_laid_out(new, layout)


@pytest.mark.parametrize(
    "call",
    [
        "np.ones(shape, np.int16)",
        "np.full(shape[:1] + shape[1:], 1, dtype=np.int16)",
        "np.ones_like(like)",
        "np.full_like(like * 2, 1)",
    ],
)
def test_an_edited_allocation_gives_the_layout(call):
    for layout in strided_layouts(150):
        scope = {"np": np, "shape": layout.shape, "like": np.zeros(layout.shape, np.int16)}
        exec(edited_allocation(f"t = {call}", layout), scope)
        assert scope["t"].dtype == np.int16 and (scope["t"] == 1).all()
        assert_laid_out(scope["t"], layout)


@pytest.mark.parametrize("text", ["F", "axes=1,0,2+16", "C+0,5,3"])
def test_numba_compiles_an_edited_allocation(text):
    layout, scope = le.Layout.parse(text, (4, 5, 6)), {"np": np}
    edit = edited_allocation("t = np.ones((n, n + 1, 6), np.float32)", layout)
    exec(f"def make(n):\n    {edit}\n    return t", scope)
    made = njit(scope["make"])(4)
    assert made.dtype == np.float32 and (made == 1).all()
    assert_laid_out(made, layout)


def test_lines_name_the_place_or_the_site(tmp_path):
    (tmp_path / "k.py").write_text(
        "def k(n):\n    table = np.zeros(\n        (n, 2 * n))\n    t = A.copy()\n"
    )
    plan = dict.fromkeys(["p", "frames", "table", "t", "odd"], le.Layout.parse("F", (4, 8)))
    result = made_up_result(plan)
    arrays = result.arrays | {
        name: replace(result.arrays[name], site=f"{tmp_path}/k.py:{line}")
        for name, line in (("table", 2), ("t", 4))
    }
    places = {
        "bodies.position": "p",
        "frames[*]": "frames",
        "k:table": "table",
        "k:t": "t",
        "import os": "odd",
    }
    result = replace(
        result, arrays=arrays, allocations=allocating_statements(arrays), calls=(Signature("k", (), places),)
    )
    assert numpy_lines(result, plan) == [
        "bodies_position = np.asfortranarray(bodies.position)  # to pass as bodies.position",
        "frames = [np.asfortranarray(one) for one in frames]",
        f"table = np.zeros((2 * n, n)).T  # in place of the statement at {tmp_path}/k.py:2",
        "laid_out = np.empty((t.shape[1], t.shape[0]), dtype=t.dtype).T; laid_out[...] = t; t = laid_out"
        f"  # after the statement at {tmp_path}/k.py:4",
        "array = np.asfortranarray(array)",
    ]
