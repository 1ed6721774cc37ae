"""CUDA C kernels with flat indices. Each also has a form with accessors, for the fixes by hand."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from typing import Any

import numpy as np

import layoutevo as le
from experiments.gpu_kernels.case import NAMES, Case, Launcher, blank, covering, noise, particles
from layoutevo.cuda.library import cupy

STENCIL = """
extern "C" __global__ void relax(const float* u, float* out, int rows, int columns) {
    int i = blockIdx.x * blockDim.x + threadIdx.x, j = blockIdx.y * blockDim.y + threadIdx.y;
    if (i < 1 || j < 1 || i >= rows - 1 || j >= columns - 1) return;
    BODY
}"""
PRODUCT = """
template <typename T> __global__ void gram(const T* A, const T* B, T* C, int rows, int columns) {
    int j = blockIdx.x * blockDim.x + threadIdx.x, i = blockIdx.y * blockDim.y + threadIdx.y;
    if (i >= rows || j >= rows) return;
    T total = 0;
    BODY
}"""
REDUCTION = """
extern "C" __global__ void row_sums(const float* __restrict__ A, float* sums, int rows, int columns) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i >= rows) return;
    float total = 0;
    BODY
    sums[i] = total;
}"""
RESAMPLING = """
__device__ float pixel(const float* image, int p, int q, int columns) { return BODY; }
extern "C" __global__ void turn(const float* image, float* out, int rows, int columns) {
    int j = blockIdx.x * blockDim.x + threadIdx.x, i = blockIdx.y * blockDim.y + threadIdx.y;
    float down = i - rows / 2, across = j - columns / 2;
    float y = rows / 2 + 0.5f * down - 0.866f * across, x = columns / 2 + 0.866f * down + 0.5f * across;
    if (i >= rows || j >= columns || y < 0 || x < 0 || y >= rows - 1 || x >= columns - 1) return;
    int p = y, q = x;
    float a = pixel(image, p, q, columns), b = pixel(image, p, q + 1, columns);
    float c = pixel(image, p + 1, q, columns), d = pixel(image, p + 1, q + 1, columns);
    float top = a + (x - q) * (b - a), bottom = c + (x - q) * (d - c);
    out[i * columns + j] = top + (y - p) * (bottom - top);
}"""
PARTICLES = f"""
struct Particle {{ float {", ".join(NAMES)}; }};
extern "C" __global__ void drift(Particle* P, float dt, int count) {{
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i >= count) return;
    BODY
}}"""
LATTICE = """
#define Q 9
extern "C" __global__ void stream_and_collide(const float* f, float* out, int rows, int columns) {
    const int cx[Q] = {0, 1, 0, -1, 0, 1, -1, -1, 1}, cy[Q] = {0, 0, 1, 0, -1, 1, 1, -1, -1};
    int x = blockIdx.x * blockDim.x + threadIdx.x, y = blockIdx.y * blockDim.y + threadIdx.y;
    if (x < 1 || y < 1 || x >= columns - 1 || y >= rows - 1) return;
    float arrived[Q], density = 0;
#pragma unroll
    for (int q = 0; q < Q; q++) {
        int from_y = y - cy[q], from_x = x - cx[q];
        density += arrived[q] = BODY;
    }
#pragma unroll
    for (int q = 0; q < Q; q++)
        STORE = arrived[q] + 1.2f * (density * (q ? q < 5 ? 1 / 9.f : 1 / 36.f : 4 / 9.f) - arrived[q]);
}"""
TRANSPOSE = """
#define TILE 32
extern "C" __global__ void transpose(const float* A, float* B, int n) {
    __shared__ float tile[TILE][TILE];
    int left = blockIdx.x * TILE, top = blockIdx.y * TILE, tx = threadIdx.x, ty = threadIdx.y;
    for (int k = 0; k < TILE; k += 8) tile[ty + k][tx] = A[(top + ty + k) * n + left + tx];
    __syncthreads();
    for (int k = 0; k < TILE; k += 8) B[(left + ty + k) * n + top + tx] = tile[tx][ty + k];
}"""
_MATRICES = {
    "C": "(i, j) @[(i) * columns + (j)]",
    "F": "(i, j) @[(j) * rows + (i)]",
    "8×4 tiles": "(i, j) @[(((i) >> 3) * (columns >> 2) + ((j) >> 2)) * 32 + ((i) & 7) * 4 + ((j) & 3)]",
    "4×8 tiles": "(i, j) @[(((i) >> 2) * (columns >> 3) + ((j) >> 3)) * 32 + ((i) & 3) * 8 + ((j) & 7)]",
}
_PLANES = {
    "planes": "(y, x, q) @[((q) * rows + (y)) * columns + (x)]",
    "rows of each": "(y, x, q) @[((y) * Q + (q)) * columns + (x)]",
}


def _kernel(source: str, name: str) -> Any:
    return cupy().RawModule(code=source, name_expressions=[name]).get_function(name)


def _case(
    name: str,
    sources: tuple[str, str],
    extents: tuple[int, ...],
    block: tuple[int, ...],
    args: tuple[Any, ...],
    macros: dict[str, dict[str, str]],
) -> Case:
    """`macros` has the definitions to try for each accessor. Storage of the same size serves for timing."""
    grid, (flat, accessed) = covering(extents, block), sources

    def by_hand() -> Iterator[tuple[str, Launcher]]:
        for chosen in product(*(options.items() for options in macros.values())):
            lines = [f"#define {a}{text.replace('@', a)}\n" for a, (_, text) in zip(macros, chosen)]
            kernel = _kernel("".join(lines) + accessed, name)
            yield ", ".join(label for label, _ in chosen), partial(kernel, grid, block, args)

    return Case(_kernel(flat, name), grid, block, args, by_hand, le.CudaKernel(accessed, name))


def _both(source: str, flat: str, accessed: str) -> tuple[str, str]:
    return source.replace("BODY", flat), source.replace("BODY", accessed)


def _orders(*names: str) -> dict[str, dict[str, str]]:
    return {name: {order: _MATRICES[order] for order in "CF"} for name in names}


def stencil(n: int) -> Case:
    sources = _both(
        STENCIL,
        "int at = i * columns + j; "
        "out[at] = (u[at - columns] + u[at + columns] + u[at - 1] + u[at + 1]) / 4;",
        "out(i, j) = (u(i - 1, j) + u(i + 1, j) + u(i, j - 1) + u(i, j + 1)) / 4;",
    )
    args = noise(n, n), blank(n, n), np.int32(n), np.int32(n)
    return _case("relax", sources, (n, n), (16, 16), args, _orders("u", "out"))


def matrix_product(n: int) -> Case:
    n, loop = n // 4, "for (int k = 0; k < columns; k++) total += "
    sources = _both(
        PRODUCT,
        f"{loop}A[i * columns + k] * B[j * columns + k]; C[i * rows + j] = total;",
        f"{loop}A(i, k) * B(j, k); C[i * rows + j] = total;",
    )
    args = noise(n, n), noise(n, n), blank(n, n), np.int32(n), np.int32(n)
    return _case("gram<float>", sources, (n, n), (32, 8), args, _orders("A", "B"))


def reduction(n: int) -> Case:
    rows, columns, loop = 32 * n, n // 32, "for (int j = 0; j < columns; j++) total += "
    sources = _both(
        REDUCTION, f"const float* row = A + (size_t)i * columns; {loop}row[j];", f"{loop}A(i, j);"
    )
    args = noise(rows, columns), blank(rows), np.int32(rows), np.int32(columns)
    return _case("row_sums", sources, (rows,), (256,), args, _orders("A"))


def resampling(n: int) -> Case:
    sources = _both(RESAMPLING, "__ldg(&image[p * columns + q])", "__ldg(&image(p, q))")
    args, square = (
        (noise(n, n), blank(n, n), np.int32(n), np.int32(n)),
        {"F": "(i, j) @[(j) * columns + (i)]"},
    )
    return _case("turn", sources, (n, n), (32, 8), args, {"image": _MATRICES | square})


def particle_step(n: int) -> Case:
    count = n * n // 8
    flat, accessed = _both(
        PARTICLES,
        "Particle* p = P + i; p->x += dt * p->vx, p->y += dt * p->vy;",
        "P(i).x += dt * P(i).vx, P(i).y += dt * P(i).vy;",
    )
    fields = "float *x = &P->x, *y = x + count, *vx = y + count, *vy = vx + count;"
    apart = PARTICLES.replace("BODY", f"{fields} x[i] += dt * vx[i], y[i] += dt * vy[i];")
    grid, args = covering((count,), (256,)), (particles(count), np.float32(0.01), np.int32(count))
    by_hand: Any = [("fields apart", partial(_kernel(apart, "drift"), grid, (256,), args))]
    return Case(_kernel(flat, "drift"), grid, (256,), args, lambda: by_hand, le.CudaKernel(accessed, "drift"))


def lattice(n: int) -> Case:
    n //= 3
    flat, accessed = _both(LATTICE, "f[(from_y * columns + from_x) * Q + q]", "f(from_y, from_x, q)")
    sources = (
        flat.replace("STORE", "out[(y * columns + x) * Q + q]"),
        accessed.replace("STORE", "out(y, x, q)"),
    )
    args = noise(n, n, 9), blank(n, n, 9), np.int32(n), np.int32(n)
    return _case("stream_and_collide", sources, (n, n), (32, 8), args, {"f": _PLANES, "out": _PLANES})


def shared_transpose(n: int) -> Case:
    n -= n % 32
    grid, block, args = (n // 32, n // 32), (32, 8), (noise(n, n), blank(n, n), np.int32(n))
    padded = _kernel(TRANSPOSE.replace("[TILE][TILE]", "[TILE][TILE + 1]"), "transpose")
    by_hand: Any = [("padded tile", partial(padded, grid, block, args))]
    return Case(_kernel(TRANSPOSE, "transpose"), grid, block, args, lambda: by_hand)


CASES: dict[str, Callable[[int], Case]] = {
    one.__name__: one
    for one in (stencil, matrix_product, reduction, resampling, particle_step, lattice, shared_transpose)
}
