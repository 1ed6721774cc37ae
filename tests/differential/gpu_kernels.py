"""Random GPU kernels of both kinds, on small whole numbers, so that every order of work gives one answer.

Thread (i, j) reads `A` and `A2` of m×n, `V` of m×n×3 and the records `P`, and writes `B` and `P`.
"""

import random
from dataclasses import dataclass

import numpy as np

from tests.support import random_layout, random_merger

RECORD = np.dtype([("mass", "f8"), ("x", "f4"), ("v", "f4", 3), ("tag", "i2"), ("age", "i4")], align=True)
BLOCK = (16, 8)
PARAMETERS = ("A", "A2", "V", "P", "B", "m", "n")
C_OPENING = """#define AT(r, c) ((r) * n + (c))
#define SIDE 16
struct Body { double mass; float x, v[3]; short tag; int age; };
template <class T> __device__ T pick(const T* from, int k) { return from[k]; }
template <class T> __device__ T ends(const T* row, int count) { return *row + row[count - 1]; }
__device__ float weight(Body body) { return body.mass + body.v[2]; }
template <class T>
__global__ void kernel(const T* A, const T* __restrict__ A2, const T* V, Body* P, T* B, int m, int n) {
    int j = blockIdx.x * blockDim.x + threadIdx.x, i = blockIdx.y * blockDim.y + threadIdx.y;
    int tx = threadIdx.x, ty = threadIdx.y, r = min(i, m - 1), c = min(j, n - 1);
    const int at = r * n + c;
    T total = 0;
"""
C_READS = (
    "total += A[r * n + c];",
    "total += A[AT(m - 1 - r, c)] - A2[AT(r, n - 1 - c)];",
    "total += A[at > 0 ? at - 1 : at] + (r ? A[at - n] : 0);",
    "if (at + 3 < m * n) total += A2[at + 3];",
    "total += A[(at * 7) % (m * n)];",
    "for (int k = 0; k < n; k++) total += A[r * n + k];",
    "for (size_t k = c; k < (size_t)m * n; k += n) total += A2[k];",
    "{ const T* row = A + r * n; total += row[c] + *row; }",
    "for (const T *p = A2 + r * n, *end = p + n; p < end; p++) total += *p;",
    "for (const T* p = &A[at]; p >= A + r * n; p--) total += *p;",
    "total += __ldg(&A2[at]) + pick(A, at);",
    "total += ends(&A[r * n], n);",
    "total += ((r + c) % 2 ? A : A2)[at];",
    "total += V[(r * n + c) * 3 + 1] + V[r * n * 3 + (n - 1 - c) * 3 + c % 3];",
    "{ const T* cell = V + 3 * at; for (int k = 0; k < 3; k++) total += cell[k]; }",
    "total += P[c].v[1] + (P + r % n)->tag;",
    "total += weight(P[c]);",
    "{ __shared__ T tile[8][SIDE]; tile[ty][tx] = A[at]; __syncthreads(); total += tile[tx % 8][ty * 2]; }",
    "{ __shared__ T line[128]; line[ty * 16 + tx] = A2[at]; __syncthreads(); "
    "for (T* p = line + 127 - ty; p >= line; p -= 32) total += *p; }",
)
C_WRITES = (
    "B[i * n + j] = total;",
    "B[at] += total;",
    "*(B + (m - 1 - i) * n + j) = total;",
    "atomicAdd(&B[(i / 2) * n + j / 3], total);",
    "{ T& cell = B[at]; cell = cell * 2 + total; }",
    "B[at] = total; if (i == 0) P[j].x += total, P[j].age++;",
    "B[at] = 1; atomicAdd(&P[j].age, (int)total);",
)
NUMBA_OPENING = """from numba import cuda
import numba

@cuda.jit(device=True)
def ends(row):
    return row[0] + row[-1]

@cuda.jit(device=True)
def weight(body):
    return body.mass + body.v[2]

@cuda.jit
def kernel(A, A2, V, P, B, m, n):
    j, i = cuda.grid(2)
    tx, ty, r, c = cuda.threadIdx.x, cuda.threadIdx.y, min(i, m - 1), min(j, n - 1)
    total = 0.0
"""
NUMBA_READS = (
    "total += A[r, c]",
    "total += A[-1 - r, c] - A2[r, -1] + A[r - 1, c - 1]",
    "total += A[r][c] + A.T[c, r] + len(A) + A2.shape[1] + A.size",
    "for k in range(A.shape[1]):\n        total += A[r, k]",
    "for value in A2[:, c]:\n        total += value",
    "total += A[::-1, ::2][r, c // 2]",
    "total += ends(A[r]) + ends(A2[:, c]) + ends(V[r, c])",
    "total += (A if (r + c) % 2 else A2)[r, c]",
    "total += A.flat[r * n + c]",
    "total += A2[r, c] + A2.strides[0]",
    "total += V[r, c, 1] + V[r, -1 - c, c % 3] + V[r, c].sum()",
    "total += P[c].v[1] + P[r % n]['tag']",
    "total += weight(P[c])",
    "tile = cuda.shared.array((8, 16), numba.TYPE)\n    tile[ty, tx] = A[r, c]\n    cuda.syncthreads()\n"
    "    total += tile[tx % 8, ty * 2] + tile[-1][ty]",
    "line = cuda.shared.array(128, numba.TYPE)\n    line[ty * 16 + tx] = A2[r, c]\n    cuda.syncthreads()\n"
    "    total += line[tx * 8]",
)
NUMBA_WRITES = (
    "B[i, j] = total",
    "B[i][j] += total",
    "B[-1 - i, j] = total",
    "cuda.atomic.add(B, (i // 2, j // 3), total)",
    "B[i, j : j + 1] = total",
    "B[i, j] = total\n        if i == 0:\n            P[j].x += total\n            P[j].age += 1",
)


@dataclass(frozen=True)
class GpuCase:
    """`arrays` are on the host. Every shared array is to get the layout that `shared` makes of its shape."""

    source: str
    dtype: str
    arrays: dict
    plan: dict
    rng: random.Random

    @property
    def scalars(self):
        return tuple(map(np.int32, self.arrays["A"].shape))

    @property
    def grid(self):
        m, n = self.arrays["A"].shape
        return -(-n // BLOCK[0]), -(-m // BLOCK[1])

    @property
    def c_name(self):
        return f"kernel<{'float' if self.dtype == 'float32' else 'double'}>"

    def shared(self, shape):
        return random_layout(self.rng, shape, twisted=self.rng.random() < 0.5)


def gpu_case(kind, seed):
    """Seeds in a row go through every statement."""
    rng, values = random.Random(seed), np.random.default_rng(seed)
    m, n = rng.choice([(rng.randint(2, 70), rng.randint(2, 70)), (32, 64)])
    dtype, (reads, writes) = (
        rng.choice(["float32", "float64"]),
        {
            "c": (C_READS, C_WRITES),
            "numba": (NUMBA_READS, NUMBA_WRITES),
        }[kind],
    )
    chosen = dict.fromkeys([reads[seed % len(reads)], *rng.sample(reads, rng.randint(0, 2))])
    body, write = "".join(f"    {line}\n" for line in chosen), writes[seed % len(writes)]
    if kind == "c":
        source = f"{C_OPENING}{body}    if (i >= m || j >= n) return;\n    {write}\n}}"
    else:
        source = f"{NUMBA_OPENING}{body}    if i < m and j < n:\n        {write}\n".replace("TYPE", dtype)
    shapes = {"A": (m, n), "A2": (m, n), "V": (m, n, 3), "P": (n,), "B": (m, n)}
    arrays = {name: values.integers(9, size=shape).astype(dtype) for name, shape in shapes.items()}
    arrays["P"] = np.zeros(n, RECORD)
    for field in RECORD.names:
        arrays["P"][field] = values.integers(9, size=arrays["P"][field].shape)
    plan = {
        name: random_layout(rng, shape, rng.random() < 0.3, RECORD.names * (name == "P"))
        for name, shape in shapes.items()
        if rng.random() < 0.9
    }
    if rng.random() < 0.2:
        plan |= random_merger(rng, (m, n), ["A", "A2"])
    return GpuCase(source, dtype, arrays, plan, rng)
