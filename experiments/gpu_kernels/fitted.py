"""More kernels to fit the GPU's fitness to, each in CUDA C and in numba.cuda."""

from typing import Any

from numba import float32

from experiments.gpu_kernels.case import Problem, in_both_kinds
from layoutevo.backends.gpu.numba_cuda.argument_types import numba_cuda

cuda = numba_cuda()
Array = Any
IN_C = """
extern "C" __global__ void convolution(const float* A, float* B, int n) {
    int j = X, i = Y;
    if (i < 2 || j < 2 || i >= n - 2 || j >= n - 2) return;
    float total = 0;
    for (int p = -2; p <= 2; p++) for (int q = -2; q <= 2; q++)
        total += A[(i + p) * n + j + q] * (p + q + 0.5f);
    B[i * n + j] = total;
}
extern "C" __global__ void diffusion(const float* A, float* B, int n) {
    int k = X, j = Y;
    if (j < 1 || k < 1 || j >= n - 1 || k >= n - 1) return;
    for (int i = 1; i < n - 1; i++) {
        int at = (i * n + j) * n + k;
        B[at] = A[at - 1] + A[at + 1] + A[at - n] + A[at + n] + A[at - n * n] + A[at + n * n] - 6 * A[at];
    }
}
extern "C" __global__ void flip(const float* A, float* B, int n) {
    int j = X, i = Y;
    if (i < n && j < n) B[j * n + i] = A[i * n + j];
}
extern "C" __global__ void histogram(const float* A, float* B, int n) {
    int i = X;
    if (i < n * n) atomicAdd(&B[int(A[i * 2] * (n - 1)) * n + int(A[i * 2 + 1] * (n - 1))], 1.0f);
}
extern "C" __global__ void lookup(const float* A, float* B, int n) {
    int i = X;
    if (i < n) for (int k = 0; k < 32; k++) B[i * 32 + k] = A[i * 7919LL % n * 32 + k];
}
extern "C" __global__ void running_sum(const float* A, float* B, int n) {
    int i = X;
    float total = 0;
    if (i < n) for (int j = 0; j < n; j++) B[i * n + j] = total += A[i * n + j];
}"""


@cuda.jit
def convolution(A: Array, B: Array, n: int) -> None:
    i, j = cuda.grid(2)
    if 2 <= i < n - 2 and 2 <= j < n - 2:
        total = float32(0)
        for p in range(-2, 3):
            for q in range(-2, 3):
                total += A[i + p, j + q] * float32(p + q + 0.5)
        B[i, j] = total


@cuda.jit
def diffusion(A: Array, B: Array, n: int) -> None:
    i, j = cuda.grid(2)
    if 0 < i < n - 1 and 0 < j < n - 1:
        for k in range(1, n - 1):
            around = A[i - 1, j, k] + A[i + 1, j, k] + A[i, j - 1, k] + A[i, j + 1, k]
            B[i, j, k] = around + A[i, j, k - 1] + A[i, j, k + 1] - float32(6) * A[i, j, k]


@cuda.jit
def flip(A: Array, B: Array, n: int) -> None:
    i, j = cuda.grid(2)
    if i < n and j < n:
        B[j, i] = A[i, j]


@cuda.jit
def histogram(A: Array, B: Array, n: int) -> None:
    i = cuda.grid(1)
    if i < n * n:
        cuda.atomic.add(B, (int(A[i, 0] * float32(n - 1)), int(A[i, 1] * float32(n - 1))), 1)


@cuda.jit
def lookup(A: Array, B: Array, n: int) -> None:
    i = cuda.grid(1)
    if i < n:
        for k in range(32):
            B[i, k] = A[i * 7919 % n, k]


@cuda.jit
def running_sum(A: Array, B: Array, n: int) -> None:
    i, total = cuda.grid(1), float32(0)
    if i < n:
        for j in range(n):
            total += A[i, j]
            B[i, j] = total


def _problem(name: str, length: int) -> Problem:
    n = {"diffusion": length // 20, "histogram": length // 2, "lookup": length**2 // 32}.get(name, length)
    shape = {"diffusion": (n, n, n), "lookup": (n, 32)}.get(name, (n, n))
    threads = {"histogram": (n * n,), "lookup": (n,), "running_sum": (n,)}.get(name, (n, n))
    return Problem(n, threads, (n * n, 2) if name == "histogram" else shape, shape)


CASES = in_both_kinds((convolution, diffusion, flip, histogram, lookup, running_sum), IN_C, _problem)
