"""On a real GPU, kernels are tuned as people write them. These skip without one."""

import json
import subprocess
from dataclasses import replace
from importlib import import_module

import numpy as np
import pytest

import layoutevo as le
from layoutevo.backends.gpu.numba_cuda.argument_types import numba_cuda
from layoutevo.backends.registry import open_runner
from layoutevo.pipeline.binding import from_calls
from layoutevo.trace.words import SITE_SHIFT
from tests.support import import_file, made_up_result, run_python
from tests.test_gpu_results import result_for

SMOOTH = """import numpy as np
from numba import cuda

np.row_stack = np.vstack  # numba-cuda needs it, and NumPy 2.5 has none


@cuda.jit
def smooth(u, out):
    x, y = cuda.grid(2)
    if 0 < x < u.shape[0] - 1 and 0 < y < u.shape[1] - 1:
        out[x, y] = (u[x - 1, y] + u[x + 1, y] + u[x, y - 1] + u[x, y + 1]) * np.float32(0.25)


def inputs():
    u = np.random.default_rng(0).random((4000, 4000), np.float32)
    return (125, 500), (32, 8), (u, np.zeros_like(u))
"""
LOOP = """

grid, block, (start, _) = inputs()
u = MAKE
out = BLANK
for step in range(STEPS):
    smooth[grid, block](u, out)
    u, out = out, u
print(u[2000, 2000])
"""
TRANSPOSE = """from numba import cuda, float32


@cuda.jit
def transpose(A, B):
    tile = cuda.shared.array((32, 32), float32)
    tx, ty, left, top = cuda.threadIdx.x, cuda.threadIdx.y, cuda.blockIdx.x * 32, cuda.blockIdx.y * 32
    for k in range(0, 32, 8):
        tile[ty + k, tx] = A[top + ty + k, left + tx]
    cuda.syncthreads()
    for k in range(0, 32, 8):
        B[left + ty + k, top + tx] = tile[tx, ty + k]
"""
DYNAMIC = """
extern "C" __global__ void flip(const float* A, float* B, int n) {
    extern __shared__ float room[];
    int j = blockIdx.x * blockDim.x + threadIdx.x, i = blockIdx.y;
    room[threadIdx.x] = A[j * n + i];
    B[i * n + j] = room[threadIdx.x];
}"""


def module_of(source, folder, name="written"):
    (folder / f"{name}.py").write_text(source)
    return import_file(folder / f"{name}.py")


def cases(kind):
    return import_module(f"experiments.gpu_kernels.in_{kind}").CASES


def smoothed(u):
    out = np.zeros_like(u)
    out[1:-1, 1:-1] = (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]) * np.float32(0.25)
    return out


def cli(folder, *arguments):
    done = run_python("-m", "layoutevo", *arguments, "--json", cwd=folder)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_a_numba_kernel_is_tuned_wrapped_and_exported(cp, tmp_path):
    cuda, module = numba_cuda(), module_of(SMOOTH, tmp_path)
    grid, block, (u, blank) = module.inputs()
    out = cuda.to_device(blank)
    result = le.evolve(module.smooth[grid, block], (cp.asarray(u), out), budget=30)
    assert result.verdict == "switch" and not out.copy_to_host().any()
    result.wrap(module.smooth[grid, block])(cuda.to_device(u), out)
    np.testing.assert_array_equal(out.copy_to_host(), smoothed(u))
    tiled = replace(
        result.recommended,
        plan={"u": le.Layout.parse("0,1,0,1/F", u.shape), "out": le.Layout.parse("F+8", u.shape)},
    )
    result = replace(result, candidates=(*result.candidates, tiled), chosen=len(result.candidates))
    export, small, stream = (
        module_of(le.source_code(result, "python"), tmp_path, "layouts"),
        u[:90, :70].copy(),
        cuda.stream(),
    )
    for tuned in (result, export):
        fast, on_host = tuned.wrap(module.smooth), np.zeros_like(small)
        fast[(3, 9), block](small, on_host)
        packed = tuned.pack(cuda.to_device(small), cp.zeros_like(small))
        cuda.synchronize()
        fast[(3, 9), block, stream](*packed)
        for found in (on_host, packed[1].copy_to_host()):
            np.testing.assert_array_equal(found, smoothed(small))
        with pytest.raises(Exception, match="ype"):
            module.smooth[(3, 9), block](*packed)


def test_the_block_is_searched_where_the_grid_is_a_function_of_it(cp, tmp_path):
    module = module_of(SMOOTH, tmp_path)
    _, block, (u, blank) = module.inputs()

    def grid(block):
        return -(-u.shape[0] // block[0]), -(-u.shape[1] // block[1])

    result = le.evolve(module.smooth, (grid, block, (u, blank)), budget=30)
    alone = min((row for row in result.candidates if row.label == "block shape"), key=lambda row: row.time)
    assert alone.block[0] < 32 and not alone.plan and result.verdict == "switch"
    result.wrap(module.smooth)[grid, block](u, blank)
    np.testing.assert_array_equal(blank, smoothed(u))


def test_a_block_that_would_leave_the_arrays_is_never_launched(cp):
    source = 'extern "C" __global__ void k(float* A) { A[blockIdx.x * blockDim.x + threadIdx.x] = 1; }'
    call = le.Call(
        cp.RawKernel(source, "k"), (lambda block: -(-384 // block[0]), (128,), (cp.zeros(384, "f4"),))
    )
    runner = open_runner(from_calls([call]), True, 60)
    (launch,) = runner.program.steps[0].kernel.launches
    assert [n for n in (32, 64, 256, 512) if launch.with_block((n,)).block == (n,)] == [32, 64]
    assert all(one.rewrite.value in ("32", "64") for one in runner.quickest_blocks({}))


@pytest.mark.parametrize(("width", "is_searched"), [("256", False), ("blockDim.x", True)])
def test_a_block_that_skips_work_is_not_hidden_by_an_output_that_is_right_already(cp, width, is_searched):
    source = f"""extern "C" __global__ void k(const float* A, float* B) {{
        int i = blockIdx.x * {width} + threadIdx.x; if (i < 1 << 23) B[i] = A[i]; }}"""
    block, A = (32,) if is_searched else (256,), cp.ones(1 << 23, "f4")
    call = le.Call(cp.RawKernel(source, "k"), (lambda block: len(A) // block[0], block, (A, A.copy())))
    assert bool([*open_runner(from_calls([call]), True, 60).quickest_blocks({})]) == is_searched


def test_ghost_cells_structs_and_null_pointers_reach_a_wrapped_kernel(cp):
    source = """struct S { float scale; int up; };
    extern "C" __global__ void k(const float* A, float* B, S s, const float* bias) {
        int i = blockIdx.x, j = threadIdx.x;
        B[i * 50 + j] = s.scale * A[(i - s.up) * 50 + j] + (bias ? bias[j] : 0); }"""
    kernel, whole, B = (
        cp.RawKernel(source, "k"),
        cp.arange(41 * 50, dtype="f4").reshape(41, 50),
        cp.zeros((40, 50), "f4"),
    )
    struct = np.array([(2, 1)], [("scale", "f4"), ("up", "i4")])
    fast = result_for(kernel, "0,1,0/F", ("A", "B", "s", "bias")).wrap(kernel)
    fast((40,), (50,), (whole[1:], B, struct, None))
    assert bool((2 * whole[:40] == B).all())


def test_a_macro_does_not_give_one_array_the_indices_of_another(cp):
    source = """#define AT(A, i, j, width) A[(i) * (width) + (j)]
    extern "C" __global__ void k(const float* A, const float* B, float* C, int n, int w) {
        int i = blockIdx.x, j = threadIdx.x;
        C[i * n + j] = A[i * n + j] + B[i * w + j] + AT(A, i, j, n) + AT(B, i, j + n, w); }"""
    kernel, (A, B) = (
        cp.RawKernel(source, "k"),
        (cp.arange(40 * n, dtype="f4").reshape(40, n) for n in (50, 100)),
    )
    C = cp.zeros_like(A)
    fast = result_for(kernel, "0,1,0/F", ("A", "B", "C", "n", "w")).wrap(kernel)
    fast((40,), (50,), (A, B, C, np.int32(50), np.int32(100)))
    assert bool((2 * A + B[:, :50] + B[:, 50:] == C).all())


def test_a_test_of_an_address_does_not_excuse_writes_through_a_table(cp):
    source = """extern "C" __global__ void k(const float* A, float** table) {
        table[0][threadIdx.x] += (size_t)A & 15 ? 1 : A[threadIdx.x]; }"""
    mine = cp.zeros(64, "f4")
    with pytest.raises(le.KernelError, match="writes through a pointer"):
        le.evolve(
            cp.RawKernel(source, "k"),
            ((1,), (64,), (cp.ones((64, 64), "f4"), cp.array([mine.data.ptr], "u8"))),
        )
    assert not mine.any()


@pytest.mark.parametrize("kind", ["c", "numba"])
def test_bank_conflicts_are_cured_with_an_edit(cp, kind, tmp_path):
    case = cases(kind)["shared_transpose"](4096)
    if kind == "numba":  # the experiment's tile has its shape from a closure, which has no edit
        case = replace(case, kernel=module_of(TRANSPOSE, tmp_path).transpose)
    result = le.evolve(case.kernel, (case.grid, case.block, case.args), budget=30, arrays=["tile"])
    assert result.recommended.plan.keys() == {"tile"}
    assert result.patch, result.patches
    assert any(mark in result.patch for mark in ("TILE + 1", "33)", " ^ "))
    case.launcher(result.wrap(case.kernel), case.args)()
    assert bool((case.args[1] == case.args[0].T).all())


def test_a_late_access_is_in_the_trace_with_its_line(cp):
    case = cases("c")["matrix_product"](2048)
    (trace,) = open_runner(
        from_calls([le.Call(case.kernel, (case.grid, case.block, case.args))]), True, 60
    ).traces(None, 60)
    requests = [(s.scale, s.words[:, :, s.warm :].max(axis=3)) for s in trace.samples]
    assert sum(scale * (words >= 0).sum() for scale, words in requests) == pytest.approx(512 * 16 * 1025)
    stores = sum(scale * ((words >= 0) & (words >> 44 & 1 == 1)).sum() for scale, words in requests)
    assert stores == pytest.approx(512 * 16)
    assert {trace.sites[n].line for _, words in requests for n in words[words >= 0] >> SITE_SHIFT} == {
        "kernel:6"
    }


def test_indices_out_of_range_and_writes_to_other_memory_are_refused(cp, tmp_path):
    module = module_of(SMOOTH.replace("y < u.shape[1] - 1", "y < u.shape[1]"), tmp_path)
    u = cp.zeros((64, 60), np.float32)
    with pytest.raises(le.KernelError, match="indexes u out of range: index 60 on axis 1"):
        le.evolve(module.smooth[(2, 8), (32, 8)], (u, u.copy()))
    module = module_of(SMOOTH.replace("out[x, y] =", "kept[x, y] ="), tmp_path, "keeping")
    module.kept = cp.ones((64, 60), np.float32)
    with pytest.raises(le.KernelError, match="writes through a pointer that is no argument"):
        le.evolve(module.smooth[(2, 8), (32, 8)], (u, u.copy()))
    assert bool(module.kept.all())


def test_signatures_tuples_views_and_scalars_reach_a_numba_kernel(cp):
    cuda = numba_cuda()

    @cuda.jit("void(float32[:, ::1], float32[:, :], float32)")
    def declared(A, B, scale):
        i, j = cuda.grid(2)
        B[i, j] = A[i, j] * scale

    @cuda.jit
    def mixed(pair, scale, shift, is_on):
        i, j = cuda.grid(2)
        pair[1][i, j] = pair[0][i, j] * scale.imag + shift[1] * is_on

    A, wide = cp.arange(32 * 48, dtype="f4").reshape(32, 48), cp.zeros((32, 96), "f4")
    for kernel, args in (
        (declared, (A, wide[:, ::-2], 3)),
        (mixed, ((A, wide[:, ::-2]), 3j, (1, 0.0), True)),
    ):
        wide[...] = 0
        runner = open_runner(from_calls([le.Call(kernel[(2, 3), (16, 16)], args)]), True, 60)
        program = runner.analysis.program
        assert runner.traces(None, 60)[0].samples and not runner.analysis.fixed
        plan = {name: le.Layout.parse("0,1,0/F", (32, 48)) for name in program.buffers}
        result = replace(made_up_result(plan), calls=(program.steps[0].signature,), backend="numba_cuda")
        result.wrap(kernel)[(2, 3), (16, 16)](*args)
        assert bool((wide[:, ::-2] == 3 * A).all()) and not wide[:, ::2].any()


def test_the_command_line_takes_numba_kernels_and_shared_memory(cp, tmp_path):
    (tmp_path / "k.py").write_text(
        f"{SMOOTH}\nimport cupy\nflip = cupy.RawKernel({DYNAMIC!r}, 'flip')\ndef square():\n"
        "    return (16, 2048), (128,), (np.ones((2048, 2048), 'f4'), np.zeros((2048, 2048), 'f4'), 2048)\n"
    )
    assert cli(tmp_path, "evolve", "k.py:smooth", "--out", "run")["verdict"] == "switch"
    assert cli(tmp_path, "validate", "run", "--app", "k.py:smooth", "--budget", "2")["verdict"] == "switch"
    assert cli(tmp_path, "evolve", "k.py:flip", "--inputs", "square", "--shared-mem", "512")["evaluations"]


@pytest.mark.parametrize(
    ("make", "blank"),
    [
        ("cuda.to_device(start)", "cuda.to_device(np.zeros_like(start))"),
        ("cupy.asarray(start)", "cupy.zeros(start.shape, 'f4')"),
    ],
)
def test_a_script_gets_a_patch_that_keeps_its_output(cp, tmp_path, make, blank):
    (tmp_path / "main.py").write_text(
        "import cupy\n" + SMOOTH + LOOP.replace("MAKE", make).replace("BLANK", blank).replace("STEPS", "4000")
    )
    before, found = (
        run_python("main.py", cwd=tmp_path).stdout,
        cli(tmp_path, "evolve", "main.py", "--runs", "10", "--out", "run"),
    )
    assert found["script"]["patched"] and found["script"]["check"] is not None, found["notes"]
    print(*(path.read_text() for path in (tmp_path / "run" / "tried").iterdir()), found["notes"])
    if found["patch"]:  # which a busy GPU may not be able to prove
        subprocess.run(["patch", "-p1", "-i", "run/layouts.patch"], cwd=tmp_path, check=True)
        assert run_python("main.py", cwd=tmp_path).stdout == before != ""
