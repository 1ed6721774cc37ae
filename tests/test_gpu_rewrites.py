"""Flat buffers, `__restrict__`, swapped threads, blocks and structs on a GPU, against the unedited kernel."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest

import layoutevo as le
from experiments.gpu_patches import by_its_usage, patched
from layoutevo.backends.gpu.numba_cuda.argument_types import numba_cuda
from layoutevo.backends.gpu.variants import restricted_pointers, swapped_threads
from layoutevo.backends.registry import open_runner
from layoutevo.candidate import Candidate
from layoutevo.pipeline.binding import from_calls
from layoutevo.program import Launch
from layoutevo.program.rewrite import combined, in_blocks_of
from tests.support import import_file, run_python

SOURCE = r"""
extern "C" __global__ void smear(float* A, float* B, float* x, int rows, int columns, int pitch) {
    int i = blockIdx.x * blockDim.x + threadIdx.x, j = blockIdx.y * blockDim.y + threadIdx.y;
    if (i >= rows || j >= columns) return;
    for (int k = 0; k < 3; k++) B[i * pitch + j] += A[i * pitch + j] * x[k];
}"""
IN_C = f'import cupy as cp\n\nSOURCE = """{SOURCE}"""\nsmear = cp.RawKernel(SOURCE, "smear")\n'
IN_NUMBA = """from numba import cuda


@cuda.jit
def smear(A, B, x, rows, columns, pitch):
    i, j = cuda.grid(2)
    if i < rows and j < columns:
        for k in range(3):
            B[i * pitch + j] += A[i * pitch + j] * x[k]
"""
NAMES = ("A", "B", "x", "rows", "columns", "pitch")
BLOCK = (16, 8)


def kernel_of(text, folder):
    numba_cuda()
    (folder / "user.py").write_text(text)
    return import_file(folder / "user.py").smear


def launch_of(cp, rows, columns, pitch, overlaps=False):
    A, B = (cp.random.default_rng(n).random(rows * pitch, np.float32) for n in range(2))
    args = B if overlaps else A, B, cp.arange(1, 4, dtype="f4"), *map(np.int32, (rows, columns, pitch))
    return (-(-rows // BLOCK[0]), -(-columns // BLOCK[1])), BLOCK, args


def launched(kernel, grid, block, args):
    kernel[grid, block](*args) if hasattr(kernel, "forall") else kernel(grid, block, args)
    return args[1]


OTHER_LAUNCHES = [(64, 96, 96), (50, 33, 40), (50, 33, 40, True), (1 << 21, 2, 2)]


@pytest.mark.parametrize("text", [IN_C, IN_NUMBA], ids=["c", "numba"])
def test_every_gene_keeps_the_answer_at_other_sizes_pitches_and_overlaps(cp, tmp_path, text):
    kernel = kernel_of(text, tmp_path)
    result = le.evolve(kernel, launch_of(cp, 2048, 2048, 2048), budget=30)
    assert result.verdict == "switch" and result.axes["B"] == ("-1", "pitch")
    genes = swapped_threads("smear", ""), restricted_pointers("smear", ""), in_blocks_of((4, 32))
    tiles = {name: le.Layout.parse("1,1,0,0/F", (2048, 2048)) for name in "AB"}
    rows = [Candidate("", plan, rewrites=combined(genes)) for plan in ({}, tiles)]
    for row in (result.recommended, *rows):
        tuned = replace(result, candidates=(*result.candidates, row), chosen=len(result.candidates))
        fast = tuned.wrap(kernel)
        for sizes in OTHER_LAUNCHES:
            expected = launched(kernel, *launch_of(cp, *sizes))
            assert (launched(fast, *launch_of(cp, *sizes)) == expected).all()
            grid, block, args = launch_of(cp, *sizes)
            packed = launched(fast, grid, block, tuned.pack(*args))
            assert packed.shape == expected.shape and (packed.get() == expected.get()).all()


@pytest.mark.parametrize(
    ("text", "layout"), [(IN_C, ""), (IN_C, "1,1,0,0/C"), (IN_NUMBA, "")], ids=["c", "c in tiles", "numba"]
)
def test_a_patch_with_every_gene_keeps_the_answer(cp, tmp_path, text, layout):
    kernel = kernel_of(text, tmp_path)
    genes = combined([swapped_threads("smear", ""), restricted_pointers("smear", ""), in_blocks_of((4, 8))])
    runner = open_runner(from_calls([le.Call(kernel, launch_of(cp, 64, 96, 96))]), True, 60, axes={})
    plan = {"B": le.Layout.parse(layout, runner.analysis.program.buffers["B"].shape)} if layout else {}
    handover = next(iter(runner.rewritten(genes).handovers(plan)))
    (tmp_path / "patched").mkdir()
    scope = patched(handover, tmp_path / "patched")
    for sizes in [one for one in OTHER_LAUNCHES if not (layout and one[3:])]:
        grid, block, args = launch_of(cp, *sizes)
        own = scope | dict(zip(NAMES, args))
        for work in by_its_usage(handover.usage, own, [Launch("smear", grid, block)]):
            work()
        assert (args[1] == launched(kernel, *launch_of(cp, *sizes))).all()
    assert handover.trial(runner.program.steps[0]).call() > 0


def test_restrict_and_a_smaller_block_are_found_together(cp, tmp_path):
    source = """extern "C" __global__ void smear(float* A, float* x, float* y, int n) {
        int i = blockIdx.x * blockDim.x + threadIdx.x;
        if (i < n) for (int j = 0; j < n; j++) y[i] += A[j * n + i] * x[j]; }"""
    kernel = kernel_of(IN_C.replace(SOURCE, source), tmp_path)
    args = cp.ones((4096, 4096), "f4"), cp.ones(4096, "f4"), cp.zeros(4096, "f4"), np.int32(4096)
    result = le.evolve(kernel, ((4,), (1024,), args), budget=30)
    assert {one.kind for one in result.rewrites} == {"restrict", "block"} and "RESTRICT" in result.patch
    assert "__restrict__" in result.sentence and not args[2].any()


def test_the_trace_gives_the_axes_that_subscripts_hide(cp, tmp_path):
    source = """__device__ float sum(const float* p, int n) { float s = 0; while (n--) s += *p++; return s; }
    extern "C" __global__ void k(const float* A, float* B, int n) {
        int i = blockIdx.x * blockDim.x + threadIdx.x; B[i] = sum(&*A + i * n, n); }"""
    kernel = cp.RawKernel(source.replace("&*A + i * n", "i * n + A"), "k")
    call = (256,), (256,), (cp.ones(65536 * 200, "f4"), cp.zeros(65536, "f4"), np.int32(200))
    assert le.evolve(kernel, call, budget=30, out=tmp_path).axes == {"A": ("-1", "n")}
    again = open_runner(from_calls([le.Call(kernel, call)]), False, 60, tmp_path, axes={})
    assert again.analysis.program.buffers["A"].shape == (65536, 200)


def test_a_struct_of_pointers_is_tuned_and_its_arrays_are_left_alone(cp):
    source = """struct Fields { const float* u; float* v; int n; };
    extern "C" __global__ void k(Fields f, int n) {
        int i = blockIdx.x * blockDim.x + threadIdx.x; float s = 0;
        if (i < f.n) for (int j = 0; j < n; j++) f.v[i * n + j] = s += f.u[i * n + j]; }"""
    kernel, kind = cp.RawKernel(source, "k"), np.dtype([("u", "u8"), ("v", "u8"), ("n", "i4")], align=True)

    def arguments(u, v):
        return np.array((u.data.ptr, v.data.ptr, 65536), kind), np.int32(len(u) // 65536)

    u, v = cp.ones(65536 * 256, "f4"), cp.zeros(65536 * 256, "f4")
    result = le.evolve(kernel, ((256,), (256,), arguments(u, v)), budget=30)
    assert result.verdict == "switch" and "f_v" in result.recommended.plan and not v.any()
    u, v, fast = cp.ones(65536 * 5, "f4"), cp.zeros(65536 * 5, "f4"), result.wrap(kernel)
    packed = result.pack(*arguments(u, v))
    for args in (packed, arguments(u, v)):
        fast((256,), (256,), args)
    for found in (v, packed[0]["v"]):
        assert (found.get().reshape(-1, 5) == np.arange(1, 6)).all()


def test_a_kernel_in_a_whole_cuda_file_is_tuned(cp, tmp_path):
    if not shutil.which("nvcc"):
        pytest.skip("code for the host needs nvcc")
    main = 'int main() { smear<<<1, 1>>>(0, 0, 0, 0, 0, 0); printf("done"); }'
    (tmp_path / "whole.cu").write_text("#include <stdio.h>" + SOURCE.replace('extern "C"', "") + main)
    (tmp_path / "whole.py").write_text(
        "import numpy as np\n\ndef inputs():\n"
        "    arrays = [np.ones(n, 'f4') for n in (1 << 22, 1 << 22, 3)]\n"
        "    return (128, 256), (16, 8), (*arrays, *[np.int32(2048)] * 3)\n"
    )
    done = run_python("-m", "layoutevo", "evolve", "whole.cu:smear", "--json", "--budget", "90", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["verdict"] == "switch"
