"""Flat buffers, `__restrict__`, the threads' axes and structs of pointers: what needs no GPU."""

import itertools

import numpy as np
import pytest

import layoutevo as le
from layoutevo.backends.gpu.cuda_c import structs
from layoutevo.backends.gpu.cuda_c.compiler import Compiler
from layoutevo.backends.gpu.cuda_c.rewrites import sees_only_global_indices
from layoutevo.backends.gpu.flat import with_axes
from layoutevo.backends.gpu.numba_cuda import reading
from layoutevo.backends.gpu.numba_cuda.argument_types import numba_cuda
from layoutevo.backends.gpu.numba_cuda.launching import SwappedKernel
from layoutevo.backends.gpu.variants import Variant
from layoutevo.backends.registry import backend_for
from layoutevo.cuda.grids import regrouped
from layoutevo.handover.edit import NoEdit
from layoutevo.handover.functions import Function, Sources
from layoutevo.pipeline.binding import from_calls
from layoutevo.program import CudaProgram, Launch
from layoutevo.program.cuda import Member
from tests.no_gpu import Outline, compilers_without_a_gpu  # noqa: F401
from tests.support import import_file

HEAD = 'extern "C" __global__ void k(float* A, float* B, float* C, int m, int n) {\n'
INDICES = "int i = blockIdx.x * blockDim.x + threadIdx.x, j = threadIdx.y + blockDim.y * blockIdx.y;\n"


def program(body, before=""):
    return CudaProgram(f"{before}{HEAD}{INDICES}{body}\n}}", (Launch("k", (1,), (1,)),))


def code_of(body):
    values = {name: Outline((8, 8)) for name in "ABC"} | {"m": np.int32(8), "n": np.int32(8)}
    return Compiler(program(body), values)


def axes_of(kernel, args, stated=None):
    call = le.Call(kernel, ((1,), (1,), args))
    bound = from_calls([call])

    (step,) = with_axes(bound, stated or {}, backend_for(kernel).subscripts).steps
    return step.axes.extents if step.axes else {}


@pytest.mark.parametrize(
    ("before", "body", "extents"),
    [
        ("", "A[i * n + j] = 0;", ("n",)),
        ("", "A[j * m + i] = 0;", ("m",)),
        ("", "int at = i * n + j; A[at - n] = A[at + 1];", ("n",)),
        ("", "float* row = A + (size_t)i * n; row[j] = 0;", ("n",)),
        ("", "for (int z = 0; z < 4; z++) A[(z * m + i) * n + j] = 0;", ("m", "n")),
        ("", "A[(2 * i + 1) * n + 2 * j] = A[i * n + j];", ("n",)),
        ("#define Q 9\n", "for (int q = 0; q < Q; q++) A[(i * n + j) * Q + q] = 0;", ("n", "9")),
        ("#define AT(r, c) ((r) * (n + 2) + (c))\n", "A[AT(i + 1, j)] = 0;", ("n + 2",)),
        ("#define T 8\n", "int top = blockIdx.y * T; A[(top + threadIdx.y) * n + i] = 0;", ("n",)),
        ("", "A[3 * i] = A[3 * i + 1];", ("3",)),
        ("", "A[i] = 0;", None),
        ("", "A[i * 7 + j] = 0;", None),
    ],
)
def test_subscripts_give_a_flat_buffer_its_axes(before, body, extents):
    args = (*(np.zeros(4 * 9 * 16 * 30 * 32, "f4") for _ in "ABC"), np.int32(16), np.int32(30))
    assert axes_of(le.CudaKernel(program(body, before).source, "k"), args).get("A") == extents


def test_of_two_equal_arguments_the_one_in_the_subscript_gives_the_extent():
    args = (*(np.zeros(64 * 64, "f4") for _ in "ABC"), np.int32(64), np.int32(64))
    kernel = le.CudaKernel(program("A[i * m + j] = B[i * n + j] + C[i];").source, "k")
    assert axes_of(kernel, args) == {"A": ("m",), "B": ("n",)}
    assert axes_of(kernel, args, {"C": ("-1", "n", "2")})["C"] == ("n", "2")
    with pytest.raises(le.InputError, match="do not divide"):
        axes_of(kernel, args, {"C": ("-1", "7")})


def test_a_numba_kernel_shows_its_axes_and_what_its_threads_see(tmp_path):
    text = "from numba import cuda\nQ = 3\n\n@cuda.jit\ndef k(A, n):\n    i, j = cuda.grid(2)\n"
    (tmp_path / "flat.py").write_text(f"{text}    at = i * n + j\n    A[at * Q + 1] = 0\n")
    (tmp_path / "local.py").write_text(f"{text}    A[cuda.threadIdx.x] = 0\n")
    flat, local = (import_file(tmp_path / f"{name}.py").k for name in ("flat", "local"))
    assert axes_of(flat, (np.zeros(3000), 50)) == {"A": ("n", "3")}
    assert reading.sees_only_global_indices(flat) and not reading.sees_only_global_indices(local)


@pytest.mark.parametrize(
    ("body", "is_free"),
    [
        ("A[i] = 0;", True),
        ("for (int t = i; t < n; t += gridDim.x * blockDim.x) A[t] = 0;", True),
        ("A[(size_t)blockIdx.x * blockDim.x + threadIdx.x + 1] = 0;", True),
        ("A[2 * blockIdx.x * blockDim.x + threadIdx.x] = 0;", False),
        ("A[blockIdx.x * blockDim.x + threadIdx.x * 2] = 0;", False),
        ("A[blockIdx.x * blockDim.y + threadIdx.x] = 0;", False),
        ("A[n - blockIdx.x * blockDim.x + threadIdx.x] = 0;", False),
        ("A[(char)blockIdx.x * blockDim.x + threadIdx.x] = 0;", False),
        ("A[i] = blockDim.x;", False),
        ('asm("mov.u32 %0, %%tid.x;" : "=r"(j)); A[j] = 0;', False),
    ],
)
def test_a_fixed_grid_is_regrouped_only_if_threads_see_nothing_but_their_number(body, is_free):
    assert sees_only_global_indices(program(body)) == is_free


def test_regrouping_keeps_the_very_same_threads():
    for grid, block, wanted in itertools.product(
        [(3, 70000 // 8), (4, 2)], [(32, 8), (6, 4)], [(8, 1), (16, 32)]
    ):
        new_grid, new_block = regrouped(grid, block, wanted)
        assert (np.multiply(new_grid[:2], new_block) == np.multiply(grid, block)).all() and new_grid[
            1
        ] < 1 << 16
    assert regrouped(4, 256, (32,)) == ((32, 1, 1), (32,))


@pytest.mark.parametrize(
    ("body", "may_restrict"),
    [
        ("for (int k = 0; k < n; k++) C[i] += A[i * n + k] * B[k];", True),
        ("for (int k = 1; k < n; k++) C[k] = C[k - 1] * 0.5f + A[k], B[k] = A[k] + 1;", True),
        ("B[i] = A[i] * A[i]; C[j] = 1; A[i] = B[i] + 1;", False),  # the product would be fused
        ("for (int k = 0; k < n; k++) C[k] += A[0] * B[0];", False),  # it would leave the loop
        ("for (int k = 0; k < n; k++) C[i] -= A[i * n + k] * B[k];", True),
        ("for (int k = 0; k < n; k++) C[i] += A[k] * B[k];\n C[i] = 2.1f * C[i] + 3.1f * B[i];", True),
        # The other of two products would be fused, or one that is shared would no longer be.
        ("for (int k = 0; k < n; k++) C[i * n + k] = A[i] * B[i] + A[k] * B[k];", False),
        ("C[i] = A[i] * B[i]; C[j] = A[i] * B[i] + A[i + 1] * B[i + 1];", False),
        ("C[i] = A[i] * B[i]; C[j] = A[i] * B[i] - A[i + 1];", False),
        ("for (int k = 0; k < n; k++) { C[i] += A[k]; __threadfence(); }", False),
        ("for (int k = 0; k < n; k++) C[i] += A[k + (B - A)];", False),
    ],
)
def test_restrict_is_offered_where_it_keeps_every_bit(body, may_restrict):
    code = code_of(body)
    assert code.may_restrict == may_restrict
    if may_restrict:
        assert "ld.global.nc" in code.as_variant(Variant(restricts=True)).assemblies[0].text


def test_an_array_that_threads_pass_values_through_is_not_restricted():
    code = code_of("C[i] = A[i]; __syncthreads(); B[i] = C[i ^ 1] + A[i];")
    assert code.as_variant(Variant(restricts=True)).program.source.count("__restrict__") == 1


@pytest.mark.parametrize(
    ("body", "may_swap"),
    [
        ("A[i * n + j] = threadIdx.y;", True),
        ("A[i * n + j] = __shfl_down_sync(~0u, B[j], 1);", False),
        ("__shared__ float s[32]; s[i] = B[j]; A[j] = s[j];", False),
        ('asm("mov.u32 %0, %%laneid;" : "=r"(j)); A[j] = 0;', False),
    ],
)
def test_threads_are_swapped_only_if_none_can_tell(body, may_swap):
    code = code_of(body)
    assert code.allowed(Variant(swaps=True)).swaps == may_swap
    if may_swap:
        assert code.as_variant(Variant(swaps=True)).assemblies[0].written == {"A"}


def test_a_patch_swaps_no_threads_whose_indices_a_device_function_reads(tmp_path):
    numba_cuda()
    (tmp_path / "user.py").write_text(
        "from numba import cuda\n@cuda.jit(device=True)\ndef where():\n    return cuda.grid(2)\n"
        "@cuda.jit\ndef k(A):\n    i, j = where()\n    A[i, j] = 1\n"
    )
    with pytest.raises(NoEdit, match="a device function"):
        SwappedKernel(Function(import_file(tmp_path / "user.py").k, Sources()), "exchanged")


def test_the_pointers_in_a_struct_are_followed():
    source = """struct Fields { int n; const float* u; float* v; };
    extern "C" __global__ void k(const Fields f) { f.v[threadIdx.x * f.n] = f.u[threadIdx.x]; }"""
    record = np.zeros((), np.dtype([("n", "i4"), ("u", "u8"), ("v", "u8")], align=True))[()]
    given = CudaProgram(source, (Launch("k", (1,), (1,)),))
    opened = structs.with_members(given, (Member("f", "u", 8), Member("f", "v", 16)))
    code = Compiler(opened, {"f": record, "f_u": Outline((8, 8)), "f_v": Outline((8, 8))})
    assert (
        not code.obstacles and not code.assemblies[0].reach.strays and code.assemblies[0].written == {"f_v"}
    )
    assert Compiler(given, {"f": record}).assemblies[0].reach.strays
