"""C += A·Bᵀ, a row of C at a time."""

import numpy as np
from numba import njit

from layoutevo.applications._products import cuda_product, product


@njit
def kernel(A: np.ndarray, B: np.ndarray, C: np.ndarray) -> None:
    for i in range(C.shape[0]):
        for k in range(A.shape[1]):
            for j in range(C.shape[1]):
                C[i, j] += A[i, k] * B[j, k]


CUDA = cuda_product("B(j, k)", "+=")

APP = product("C += A·Bᵀ, a row of C at a time", kernel, CUDA, transposed=True, accumulates=True)
