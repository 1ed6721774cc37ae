"""Patches for numba.cuda, applied with `patch` and compared with the kernel as it was."""

import os
from textwrap import indent
from unittest.mock import patch

import numba
import numpy as np
import pytest

import layoutevo as le
from experiments.gpu_patches import patch_of, patched
from layoutevo.backends.gpu.numba_cuda.argument_types import numba_cuda, type_of
from layoutevo.backends.registry import open_runner
from layoutevo.handover.edit import NoEdit
from layoutevo.measure.check import identical
from layoutevo.pipeline.binding import from_calls
from tests.cuda_on_the_host import any_cupy, assert_trial_is_right, numba_cuda_in_python  # noqa: F401
from tests.differential.gpu_kernels import BLOCK, gpu_case
from tests.support import import_file

pytestmark = [pytest.mark.usefixtures("any_cupy"), pytest.mark.slow]

SEEDS = int(os.environ.get("LAYOUTEVO_GPU_SEEDS", "4"))
GRID = (2, 3)
FILE = """from numba import cuda, float32

SIDE = 16


@cuda.jit{options}
def kernel(A, B):
    j, i = cuda.grid(2)
    x, y = cuda.threadIdx.x, cuda.threadIdx.y
    {body}
"""


def runner_for(tmp_path, text, values, grid=GRID):
    (tmp_path / "user.py").write_text(text)
    kernel = import_file(tmp_path / "user.py").kernel
    return open_runner(from_calls([le.Call(kernel, (grid, BLOCK, tuple(values.values())))]), True, 60)


def matrices(m=24, n=32):
    return {"A": np.arange(m * n, dtype="f4").reshape(m, n), "B": np.zeros((m, n), "f4")}


def handovers(tmp_path, body, layouts, options=""):
    runner = runner_for(tmp_path, FILE.format(options=options, body=body), matrices())
    buffers = runner.analysis.program.buffers
    return [*runner.handovers({n: le.Layout.parse(text, buffers[n].shape) for n, text in layouts.items()})]


def results(scope, lines, values, grid, is_on_gpu):
    upload = numba_cuda().to_device if is_on_gpu else np.copy
    arrays = {name: upload(one) for name, one in values.items() if np.ndim(one)}
    exec("\n".join(lines), scope | values | arrays | {"grid": grid, "block": BLOCK})
    return [one.copy_to_host() if is_on_gpu else one for one in arrays.values()]


def assert_same_answers(cupy, handover, values, tmp_path, grid=GRID):
    """Without a GPU, Python runs the kernels, and numba only compiles the second entry."""
    is_on_gpu, folder = cupy.ndarray is not np.ndarray, tmp_path / "patched"
    folder.mkdir(exist_ok=True)
    if not is_on_gpu:
        compile_for_a_gpu(patched(handover, folder), handover.usage, values)
    with patch.object(numba, "cuda", numba_cuda() if is_on_gpu else numba_cuda_in_python()):
        old, new = vars(import_file(tmp_path / "user.py")), patched(handover, folder)
    plain = [f"kernel[grid, block]({', '.join(values)})"]
    expected = results(old, plain, values, grid, is_on_gpu)
    for lines in (plain, handover.usage):
        assert all(map(identical, expected, results(new, lines, values, grid, is_on_gpu)))


def compile_for_a_gpu(scope, usage, values):
    (call,) = [line for line in usage if "[grid" in line]
    variables = scope | {name: np.copy(one) if np.ndim(one) else one for name, one in values.items()}
    with patch.object(numba_cuda(), "as_cuda_array", np.asarray):
        exec("\n".join(usage[: usage.index(call)]), variables)
    kinds = tuple(map(type_of, eval(f"[{call.partition('](')[2][:-1]}]", variables)))
    numba_cuda().compile_ptx(scope[call.partition("[")[0]].py_func, kinds, cc=(9, 0))


@pytest.mark.parametrize("seed", range(SEEDS))
def test_a_random_kernel_gives_its_answer_when_edited(any_cupy, seed, tmp_path):  # noqa: F811
    """An array that has an obstacle is left as it is. The patch also serves other extents."""
    case, other = gpu_case("numba", seed), gpu_case("numba", seed + 1000)
    values = case.arrays | dict(zip("mn", case.scalars))
    runner = runner_for(tmp_path, case.source, values, case.grid)
    plan = {}
    shared = {name: one.shape for name, one in runner.analysis.program.buffers.items() if one.shared}
    cures = {
        name: le.Layout.parse(case.rng.choice(["C+1", "xor=1,0,0,2/C"]), shared[name]) for name in shared
    }
    for name, layout in (case.plan | cures).items():
        try:
            found, plan = [*runner.handovers(plan | {name: layout})], plan | {name: layout}
        except NoEdit as error:
            assert error.line.startswith(str(tmp_path))
    for handover in found:
        assert_same_answers(any_cupy, handover, values, tmp_path, case.grid)
        assert_trial_is_right(any_cupy, runner, handover)
    values = {one: array if one == "P" else array.astype(case.dtype) for one, array in other.arrays.items()}
    assert_same_answers(any_cupy, handover, values | dict(zip("mn", other.scalars)), tmp_path, other.grid)


@pytest.mark.parametrize("layout", ["1,1,0,0/C", "F+3", "skew=1+0/C"])
def test_an_atomic_finds_its_element(any_cupy, layout, tmp_path):  # noqa: F811
    body = "cuda.atomic.add(B, (-1 - i % 5, j // 3), A[i % 7, -1])"
    for handover in handovers(tmp_path, body, {"A": layout, "B": layout}):
        assert_same_answers(any_cupy, handover, matrices(9, 13), tmp_path)


def test_the_second_entry_keeps_the_options_and_gets_its_own_signature(any_cupy, tmp_path):  # noqa: F811
    options = '("void(float32[:, ::1], float32[:, ::1])", fastmath=True, max_registers=40)'
    (handover,) = handovers(tmp_path, "B[i, j] = A[i, j]", {"A": "1,1,0,0/C"}, options)
    assert b"fastmath=True" in patch_of(handover).partition(b"def kernel_packed")[0].rpartition(b"+@")[2]
    assert_same_answers(any_cupy, handover, matrices(), tmp_path)


def test_a_kernel_without_a_decorator_is_loaded_with_its_options(tmp_path):
    text = FILE.format(options="", body="B[i, j] = A[i, j]").replace("@cuda.jit\ndef kernel", "def plain")
    runner = runner_for(tmp_path, f"{text}\n\nkernel = cuda.jit(fastmath=True)(plain)\n", matrices())
    (handover,) = runner.handovers({"A": le.Layout.parse("1,1,0,0/C", (24, 32))})
    (scope,) = handover._scopes.values()
    assert scope["kernel_packed"].targetoptions["fastmath"] and scope["kernel"].targetoptions["fastmath"]


@pytest.mark.parametrize(
    ("declared", "index", "layout", "changed"),
    [
        ("(8, 16)", "y, x", "C+1", "array((8, 17), float32)"),
        ("(8, SIDE)", "y, x", "C+1", "kernel_tile_shape = (8, SIDE + 1)"),
        ("(8, 16)", "y, x - 16", "C+1", "float32)[:, :16]"),
        ("(8, SIDE)", "y, x", "xor=1,0,0,3/C", "tile[y, x ^ (y & 7)]"),
        ("(12, 16)", "y - 3, x", "xor=1,0,0,3/C", "x ^ (((y - 3) % 12) & 7)]"),
        ("128", "y * 16 + x", "C+1", "array(132, float32)"),
        ("128", "y * 16 - x", "xor=1,0,0,2/C", "% 128) // 32 & 3)]"),
    ],
)
def test_a_shared_array_is_edited_in_place(any_cupy, declared, index, layout, changed, tmp_path):  # noqa: F811
    body = f"""tile = cuda.shared.array({declared}, float32)
    tile[{index}] = A[i, j]
    cuda.syncthreads()
    x = (x + 1) % 16
    y = (y + 3) % 8
    cuda.atomic.add(tile, ({index}), 1)
    B[i, j] = tile[{index}]"""
    handover, *_ = handovers(tmp_path, body, {"tile": layout})
    assert changed in patch_of(handover).decode() and b"packed" not in patch_of(handover)
    assert_same_answers(any_cupy, handover, matrices(), tmp_path)


@pytest.mark.parametrize("layouts", [{"tile": "C+1"}, {"tile": "C+1", "A": "1,1,0,0/C"}])
def test_a_shared_array_may_take_its_shape_from_a_closure(any_cupy, layouts, tmp_path):  # noqa: F811
    body = "tile = cuda.shared.array(shape, float32)\n    tile[y, x] = A[i, j]\n    B[i, j] = tile[y, x]"
    opening, _, kernel = FILE.format(options="", body=body).partition("@")
    kernel = indent(f"@{kernel}\nreturn kernel\n", "    ")
    text = f"{opening}def made(shape):\n{kernel}\n\nkernel = made((8, 16))\n"
    runner = runner_for(tmp_path, text, matrices())
    buffers = runner.analysis.program.buffers
    (handover,) = runner.handovers({n: le.Layout.parse(one, buffers[n].shape) for n, one in layouts.items()})
    assert b"+    kernel_tile_shape = (shape[0], shape[1] + 1)" in patch_of(handover)
    assert [scope["kernel_tile_shape"] for scope in handover._scopes.values()] == [(8, 17)]
    if "A" not in layouts:
        assert_same_answers(any_cupy, handover, matrices(), tmp_path)


@pytest.mark.parametrize(
    ("body", "layouts", "reason"),
    [
        ("B[i, j] = A[i].sum()", {"A": "1,1,0,0/C"}, "cannot make a copy"),
        ("B[i, j] = A.flat[j]", {"A": "F"}, "order of its array"),
        (
            "tile = cuda.shared.array((8, 16), float32); B[i, j] = tile[y][x]",
            {"tile": "xor=1,0,0,3/C"},
            "one element",
        ),
    ],
)
def test_other_uses_are_refused_with_their_line(body, layouts, reason, tmp_path):
    with pytest.raises(NoEdit, match=reason) as refusal:
        handovers(tmp_path, body, layouts)
    assert refusal.value.line == f"{tmp_path / 'user.py'}:10"
