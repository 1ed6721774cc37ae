"""The export for numba, which holds the library's own run-time code."""

import ast
import random
from collections import defaultdict
from pathlib import Path

import numba
import numpy as np
import pytest

import layoutevo as le
from layoutevo.export.python import runtime_modules
from tests.support import all_offsets, import_file, made_up_result, random_layout, run_python

SHAPES = [(70,), (33, 50), (64, 64), (9, 10, 11), (6, 7, 5, 3), (1, 5)]
PLAN = {f"A{n}": random_layout(random.Random(n), shape) for n, shape in enumerate(SHAPES)}
PLAN["cells"] = le.Layout.parse("cell/2,1,0,2,1,0/C", (9, 10, 11, 3))


@pytest.mark.parametrize(
    "top", ["layoutevo.backends.numba_cpu.wrapping", "layoutevo.backends.gpu.numba_cuda.wrapping"]
)
def test_the_run_time_modules_can_share_one_file(top):
    meanings = defaultdict(set)
    for module, text in runtime_modules(top).items():
        assert "import layoutevo" not in text and "from layoutevo" not in text and "__future__" not in text
        for statement in ast.parse(text).body:
            if isinstance(statement, ast.Import | ast.ImportFrom):
                for alias in statement.names:
                    meanings[alias.asname or alias.name].add((getattr(statement, "module", ""), alias.name))
            elif isinstance(statement, ast.FunctionDef | ast.ClassDef):
                meanings[statement.name].add(module)
            elif isinstance(statement, ast.Assign | ast.AnnAssign):
                for target in getattr(statement, "targets", None) or [statement.target]:
                    for name in (
                        n.id
                        for n in ast.walk(target)
                        if isinstance(getattr(n, "ctx", 0), ast.Store) and hasattr(n, "id")
                    ):
                        meanings[name].add(module)
    assert not {name: found for name, found in meanings.items() if len(found) > 1}
    ours = ("pack_", "unpack_", "index_", "offset_", "size_", "SIZE_", "SHAPE_", "SCHEME_")
    assert not [name for name in meanings if name.startswith(ours) or name in ("pack", "wrap", "CALLS")]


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
    """Runs a script beside two exports, with nothing installed but NumPy and numba."""
    for name, text in (("first", "1,0,1,0/C"), ("second", "0,0,1/F+8")):
        plan = dict.fromkeys(("A", "add:twice"), le.Layout.parse(text, (30, 30)))
        result = made_up_result(plan, "add", parameters=("scale", "A", "B"))
        (tmp_path / f"{name}.py").write_text(le.source_code(result, "python"))
    (tmp_path / "kernels.py").write_text(KERNEL)
    (tmp_path / "site").mkdir()
    for path in Path(numba.__file__).parents[1].iterdir():
        if path.name.startswith(("numpy", "numba", "llvmlite")):
            (tmp_path / "site" / path.name).symlink_to(path)

    def run(script):
        done = run_python(
            "-S", "-W", "error", "-c", script, cwd=tmp_path, env={"PYTHONPATH": str(tmp_path / "site")}
        )
        assert done.returncode == 0, done.stderr

    return run


def test_two_exports_run_together_at_six_shapes_with_one_compilation(alone):
    alone("""
import importlib.util, numpy as np, first, second
from numba.core import event
from kernels import add
assert importlib.util.find_spec("layoutevo") is None
fast = first.wrap(add)
for n, shape in enumerate([(30, 30), (31, 30), (2, 3), (200, 3), (3, 200), (65, 129)]):
    values = np.arange(np.prod(shape), dtype=float).reshape(shape)
    other, expected, plain = values.T.copy(), values + 2 * values[::-1], values.copy()
    with event.install_recorder("numba:compile") as compilations:
        scale, A = first.pack(2, values)
        add(scale, A, second.pack_A(other))
        twice = fast(2, plain, other)
        assert (np.asarray(A) == expected).all() and (plain == expected).all()
    assert type(twice) is np.ndarray and (twice == 2 * values).all()
    assert bool(compilations.buffer) == (n == 0), shape
""")


def test_an_export_leaves_the_librarys_allocations_alone(tmp_path):
    @numba.njit
    def kernel(n):
        return np.ones((n, n))

    result = made_up_result({"kernel:ones": le.Layout.parse("1,0/C", (8, 8))}, parameters=("n",))
    (tmp_path / "beside.py").write_text(le.source_code(result, "python"))
    for fast in (import_file(tmp_path / "beside.py").wrap(kernel), result.wrap(kernel)):
        assert fast(5).sum() == 25 and "packed" in str(fast._twins.root.nopython_signatures[0].return_type)


def test_a_cached_kernel_is_reused_and_outlives_the_export(alone, tmp_path):
    start = "import numpy as np; from kernels import add; A = np.ones((9, 9))\n"
    packed = start + "import first; assert add(1, first.pack_A(A), A)[3, 3] == 2\n"
    alone(packed + "assert not add.stats.cache_hits")
    alone(packed + "assert add.stats.cache_hits")
    (tmp_path / "first.py").unlink()
    alone(start + "assert add(1, A, A)[0, 0] == 2")
