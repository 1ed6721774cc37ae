"""What the four matrix products share. A shape is M×N, or M×K×N to set the inner extent."""

from typing import Any

import numpy as np

from layoutevo.layout import Shape
from layoutevo.program import Builtin, Launch
from layoutevo.program.builtin import Arrays, randomise

# Loop order is a matter for CPUs. On a GPU each of the four has a thread for each element of C.
_CUDA = """
extern "C" __global__ void product(const real* A, const real* B, real* C, int m, int inner, int n) {{
    int j = blockIdx.x * blockDim.x + threadIdx.x, i = blockIdx.y * blockDim.y + threadIdx.y;
    if (i >= m || j >= n) return;
    real total = 0;
    for (int k = 0; k < inner; k++) total += A(i, k) * {b};
    C(i, j) {assign} total;
}}
"""


def cuda_product(element_of_b: str, assignment: str) -> str:
    return _CUDA.format(b=element_of_b, assign=assignment)


def product(summary: str, kernel: Any, cuda: str, *, transposed: bool, accumulates: bool) -> Builtin:
    def arrays(shape: Shape) -> dict[str, Shape]:
        m, inner, n = shape[0], shape[1], shape[-1]
        return {"A": (m, inner), "B": (n, inner) if transposed else (inner, n), "C": (m, n)}

    def reference(A: np.ndarray, B: np.ndarray, C: np.ndarray) -> Arrays:
        return {"C": A @ (B.T if transposed else B) + (C if accumulates else 0)}

    return Builtin(
        summary,
        kernel,
        shape=(1024, 1024),
        arrays=arrays,
        fill=randomise,
        reference=reference,
        cuda=cuda,
        launches=lambda s: [Launch.covering("product", (s[0], s[-1]), m=s[0], inner=s[1], n=s[-1])],
        gpu_shape=(4096, 4096),
        ranks=(2, 3),
    )
