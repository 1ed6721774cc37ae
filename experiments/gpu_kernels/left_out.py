"""Kernels that had no part in designing the GPU's fitness, each in CUDA C and in numba.cuda."""

import math
from typing import Any

from numba import float32

from experiments.gpu_kernels.case import Problem, in_both_kinds
from layoutevo.backends.gpu.numba_cuda.argument_types import numba_cuda

cuda = numba_cuda()
Array = Any
IN_C = """
extern "C" __global__ void gram(const float* A, float* B, int n) {
    int j = X, i = Y;
    if (i >= n || j >= n) return;
    float total = 0;
    for (int k = 0; k < 200; k++) total += A[i * 200 + k] * A[j * 200 + k];
    B[i * n + j] = total;
}
extern "C" __global__ void pooling(const float* A, float* B, int n) {
    int j = X, i = Y;
    if (i >= n || j >= n) return;
    for (int c = 0; c < 24; c++) {
        const float* corner = A + (c * 2 * n + 2 * i) * 2 * n + 2 * j;
        B[(c * n + i) * n + j] = fmaxf(fmaxf(corner[0], corner[1]), fmaxf(corner[2 * n], corner[2 * n + 1]));
    }
}
extern "C" __global__ void shortest_paths(const float* A, float* B, int n) {
    int j = X, i = Y, k = n / 2;
    if (i < n && j < n) B[i * n + j] = fminf(A[i * n + j], A[i * n + k] + A[k * n + j]);
}
extern "C" __global__ void grey(const float* A, float* B, int n) {
    int j = X, i = Y, at = i * n + j;
    if (i < n && j < n) B[at] = 0.3f * A[3 * at] + 0.6f * A[3 * at + 1] + 0.1f * A[3 * at + 2];
}
extern "C" __global__ void distances(const float* A, float* B, int n) {
    int i = X;
    if (i < n) for (int c = 0; c < 5; c++) {
        float total = 0;
        for (int k = 0; k < 34; k++) { float d = A[i * 34 + k] - A[c * 34 + k]; total += d * d; }
        B[i * 5 + c] = total;
    }
}
extern "C" __global__ void banded_product(const float* A, float* B, int n) {
    int i = X;
    if (i >= n) return;
    float total = 0;
    for (int k = 1; k < 28; k++) total += A[i * 28 + k] * A[(i + 37 * k * k) % n * 28];
    B[i] = total;
}
extern "C" __global__ void softmax(const float* A, float* B, int n) {
    int i = X;
    if (i >= n) return;
    float total = 0;
    for (int k = 0; k < 100; k++) total += expf(A[i * 100 + k]);
    for (int k = 0; k < 100; k++) B[i * 100 + k] = expf(A[i * 100 + k]) / total;
}
extern "C" __global__ void column_solve(const float* A, float* B, int n) {
    int j = X, i = Y, at = (i * n + j) * 60;
    if (i >= n || j >= n) return;
    B[at] = A[at];
    for (int k = 1; k < 60; k++) B[at + k] = A[at + k] - 0.25f * B[at + k - 1];
    for (int k = 58; k >= 0; k--) B[at + k] -= 0.25f * B[at + k + 1];
}"""


@cuda.jit
def gram(A: Array, B: Array, n: int) -> None:
    i, j = cuda.grid(2)
    if i < n and j < n:
        total = float32(0)
        for k in range(A.shape[1]):
            total += A[i, k] * A[j, k]
        B[i, j] = total


@cuda.jit
def pooling(A: Array, B: Array, n: int) -> None:
    i, j = cuda.grid(2)
    if i < n and j < n:
        for c in range(A.shape[0]):
            upper = max(A[c, 2 * i, 2 * j], A[c, 2 * i, 2 * j + 1])
            B[c, i, j] = max(upper, A[c, 2 * i + 1, 2 * j], A[c, 2 * i + 1, 2 * j + 1])


@cuda.jit
def shortest_paths(A: Array, B: Array, n: int) -> None:
    i, j = cuda.grid(2)
    if i < n and j < n:
        B[i, j] = min(A[i, j], A[i, n // 2] + A[n // 2, j])


@cuda.jit
def grey(A: Array, B: Array, n: int) -> None:
    i, j = cuda.grid(2)
    if i < n and j < n:
        B[i, j] = float32(0.3) * A[i, j, 0] + float32(0.6) * A[i, j, 1] + float32(0.1) * A[i, j, 2]


@cuda.jit
def distances(A: Array, B: Array, n: int) -> None:
    i = cuda.grid(1)
    if i < n:
        for c in range(B.shape[1]):
            total = float32(0)
            for k in range(A.shape[1]):
                difference = A[i, k] - A[c, k]
                total += difference * difference
            B[i, c] = total


@cuda.jit
def banded_product(A: Array, B: Array, n: int) -> None:
    i, total = cuda.grid(1), float32(0)
    if i < n:
        for k in range(1, A.shape[1]):
            total += A[i, k] * A[(i + 37 * k * k) % n, 0]
        B[i] = total


@cuda.jit
def softmax(A: Array, B: Array, n: int) -> None:
    i, total = cuda.grid(1), float32(0)
    if i < n:
        for k in range(A.shape[1]):
            total += math.exp(A[i, k])
        for k in range(A.shape[1]):
            B[i, k] = math.exp(A[i, k]) / total


@cuda.jit
def column_solve(A: Array, B: Array, n: int) -> None:
    i, j = cuda.grid(2)
    if i < n and j < n:
        B[i, j, 0] = A[i, j, 0]
        for k in range(1, A.shape[2]):
            B[i, j, k] = A[i, j, k] - float32(0.25) * B[i, j, k - 1]
        for k in range(A.shape[2] - 2, -1, -1):
            B[i, j, k] -= float32(0.25) * B[i, j, k + 1]


def _problem(name: str, length: int) -> Problem:
    """All but `gram` read about `length` squared elements."""
    area, third, ninth, tenth = length**2, length // 3, length // 9, length // 10
    return {
        "gram": Problem(third, (third, third), (third, 200), (third, third)),
        "pooling": Problem(tenth, (tenth, tenth), (24, 2 * tenth, 2 * tenth), (24, tenth, tenth)),
        "shortest_paths": Problem(length, (length, length), (length, length), (length, length)),
        "grey": Problem(2 * third, (2 * third,) * 2, (2 * third, 2 * third, 3), (2 * third,) * 2),
        "distances": Problem(area // 34, (area // 34,), (area // 34, 34), (area // 34, 5)),
        "banded_product": Problem(area // 28, (area // 28,), (area // 28, 28), (area // 28,)),
        "softmax": Problem(area // 100, (area // 100,), (area // 100, 100), (area // 100, 100)),
        "column_solve": Problem(ninth, (ninth, ninth), (ninth, ninth, 60), (ninth, ninth, 60)),
    }[name]


CASES = in_both_kinds(
    (gram, pooling, shortest_paths, grey, distances, banded_product, softmax, column_solve), IN_C, _problem
)
