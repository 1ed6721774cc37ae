"""Heat in a plate. The threads of a warp run down the columns."""

import cupy as cp
import numpy as np

SOURCE = r"""
template <class T> __global__ void relax(const T* u, T* v, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x, j = blockIdx.y * blockDim.y + threadIdx.y;
    if (i < 1 || j < 1 || i >= n - 1 || j >= n - 1) return;
    v[i * n + j] = (u[(i - 1) * n + j] + u[(i + 1) * n + j] + u[i * n + j - 1] + u[i * n + j + 1]) / 4;
}"""
module = cp.RawModule(code=SOURCE, name_expressions=["relax<float>"])
relax = module.get_function("relax<float>")

n = 6000
u = cp.random.default_rng(0).random((n, n), dtype=np.float32)
v = u.copy()
for _ in range(600):
    relax(((n + 31) // 32, (n + 7) // 8), (32, 8), (u, v, np.int32(n)))
    u, v = v, u
print(float(u.sum()), float(u[100, 200]))
