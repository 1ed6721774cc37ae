"""The export for numba: a short file that applies its layouts through the library."""

import random

import numba
import numpy as np
import pytest

import layoutevo as le
from tests.support import all_offsets, import_file, made_up_result, random_layout, run_python

SHAPES = [(70,), (33, 50), (64, 64), (9, 10, 11), (6, 7, 5, 3), (1, 5)]
PLAN = {f"A{n}": random_layout(random.Random(n), shape) for n, shape in enumerate(SHAPES)}
PLAN["cells"] = le.Layout.parse("cell/2,1,0,2,1,0/C", (9, 10, 11, 3))


@pytest.mark.slow
def test_offsets_and_packing_at_the_tuned_shape_and_at_another(tmp_path):
    (tmp_path / "exported.py").write_text(le.source_code(made_up_result(PLAN), "python"))
    module = vars(import_file(tmp_path / "exported.py"))
    for name, layout in PLAN.items():
        assert [module[f"index_{name}"](*at) for at in np.ndindex(layout.shape)] == [
            *all_offsets(layout).flat
        ]
        assert (module[f"SIZE_{name}"], module[f"SHAPE_{name}"]) == (layout.size, layout.shape)
        other = layout.carried([extent * 2 // 3 + 4 for extent in layout.shape])
        offsets = [module[f"offset_{name}"](*at, *other.shape) for at in np.ndindex(other.shape)]
        values = np.arange(np.prod(other.shape)).reshape(other.shape)
        packed = module[f"pack_{name}"](values)
        assert offsets == [*all_offsets(other).flat] and (packed.storage[offsets] == values.ravel()).all()
        assert len(packed.storage) == module[f"size_{name}"](*other.shape)
        np.testing.assert_array_equal(module[f"unpack_{name}"](packed), values)
    with pytest.raises(ValueError, match="2 axes"):
        module["pack_A1"](np.zeros(3))


KERNEL = """
import numpy as np, numba
@numba.njit(cache=True)
def add(scale, A, B):
    twice = np.zeros(A.shape)
    for i in range(len(A)):
        twice[i, :] = 2 * A[i]
        for j in range(A.shape[1]):
            A[i, j] += scale * B[j][-1 - i]
    return twice
"""


@pytest.fixture
def alone(tmp_path):
    """Runs a script beside two exports."""
    for name, text in (("first", "1,0,1,0/C"), ("second", "0,0,1/F+8")):
        plan = dict.fromkeys(("A", "add:twice"), le.Layout.parse(text, (30, 30)))
        result = made_up_result(plan, "add", parameters=("scale", "A", "B"))
        (tmp_path / f"{name}.py").write_text(le.source_code(result, "python"))
    (tmp_path / "kernels.py").write_text(KERNEL)

    def run(script):
        done = run_python("-W", "error", "-c", script, cwd=tmp_path)
        assert done.returncode == 0, done.stderr

    return run


@pytest.mark.slow
def test_two_exports_run_together_at_six_shapes_with_one_compilation(alone):
    alone("""
import sys, numpy as np, first, second
from numba.core import event
from kernels import add
fast = first.wrap(add)
for n, shape in enumerate([(30, 30), (31, 30), (2, 3), (200, 3), (3, 200), (65, 129)]):
    values = np.arange(np.prod(shape), dtype=float).reshape(shape)
    other, expected, plain = values.T.copy(), values + 2 * values[::-1], values.copy()
    with event.install_recorder("numba:compile") as compilations:
        scale, A = first.pack(2, values)
        add(scale, A, second.pack_A(other))
        twice = fast(2, plain, other)
        assert (np.array(A) == expected).all() and (plain == expected).all()
    assert type(twice) is np.ndarray and (twice == 2 * values).all()
    assert bool(compilations.buffer) == (n == 0), shape
assert not {"deap", "cachesim"} & sys.modules.keys()
""")


def test_an_export_is_short_and_has_the_functions_of_the_manual(tmp_path):
    @numba.njit("float64(float64[:, ::1], int64)")
    def kernel(A, n):
        ones = np.ones((n, n))
        return A[1, 2] + ones[0, 1]

    plan = dict.fromkeys(("A", "kernel:ones"), le.Layout.parse("1,0/C", (8, 8)))
    text = le.source_code(made_up_result(plan, parameters=("A", "n")), "python")
    assert len(text.splitlines()) < 120 and "numba.core" not in text
    (tmp_path / "short.py").write_text(text)
    short, A = import_file(tmp_path / "short.py"), np.arange(12.0).reshape(3, 4)
    assert short.wrap(kernel)(A, 5) == short.prepared(kernel)(*short.pack(A, 5)) == 7
    assert kernel(*short.pack_for(kernel, A, 5)) == 7 and short.prepared(kernel) is short.prepared(kernel)
    with pytest.raises(ValueError, match="are for kernel, not for <lambda>"):
        short.wrap(numba.njit(lambda A: A))


@pytest.mark.slow
def test_a_cached_kernel_is_reused_and_outlives_the_export(alone, tmp_path):
    start = "import numpy as np; from kernels import add; A = np.ones((9, 9))\n"
    packed = start + "import first; assert add(1, first.pack_A(A), A)[3, 3] == 2\n"
    alone(packed + "assert not add.stats.cache_hits")
    alone(packed + "assert add.stats.cache_hits")
    (tmp_path / "first.py").unlink()
    alone(start + "assert add(1, A, A)[0, 0] == 2")
