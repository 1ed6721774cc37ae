"""C = A·B, a dot product for each element."""

import numpy as np
from numba import njit

from layoutevo.applications._products import cuda_product, product


@njit
def kernel(A: np.ndarray, B: np.ndarray, C: np.ndarray) -> None:
    for i in range(C.shape[0]):
        for j in range(C.shape[1]):
            total = C.dtype.type(0)
            for k in range(A.shape[1]):
                total += A[i, k] * B[k, j]
            C[i, j] = total


CUDA = cuda_product("B(k, j)", "=")

APP = product("C = A·B, a dot product for each element", kernel, CUDA, transposed=False, accumulates=False)
