"""numba.cuda kernels. Each function makes a case from a length, with arrays of about its square."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import permutations, product
from typing import Any

import numpy as np
from numba import float32

from experiments.gpu_kernels.case import Case, Launcher, blank, covering, noise, particles
from layoutevo.backends.gpu.numba_cuda.argument_types import numba_cuda
from layoutevo.cuda.library import cupy
from layoutevo.packed.gpu.plain import downloaded

cuda = numba_cuda()
Array = Any
TILE = 32
CX, CY = (0, 1, 0, -1, 0, 1, -1, -1, 1), (0, 0, 1, 0, -1, 1, 1, -1, -1)
WEIGHTS = tuple(map(np.float32, (4 / 9, *[1 / 9] * 4, *[1 / 36] * 4)))


@cuda.jit
def relax(u: Array, out: Array) -> None:
    x, y = cuda.grid(2)
    if 0 < x < u.shape[0] - 1 and 0 < y < u.shape[1] - 1:
        out[x, y] = float32(0.25) * (u[x - 1, y] + u[x + 1, y] + u[x, y - 1] + u[x, y + 1])


@cuda.jit
def matmul(A: Array, B: Array, C: Array) -> None:
    row, col = cuda.grid(2)
    if row < C.shape[0] and col < C.shape[1]:
        total = float32(0)
        for k in range(A.shape[1]):
            total += A[row, k] * B[k, col]
        C[row, col] = total


@cuda.jit
def row_sums(A: Array, sums: Array) -> None:
    i = cuda.grid(1)
    if i < A.shape[0]:
        total = float32(0)
        for value in A[i]:
            total += value
        sums[i] = total


@cuda.jit(device=True)
def bilinear(image: Array, y: float, x: float) -> float:
    p, q = int(y), int(x)
    v, u = y - float32(p), x - float32(q)
    top = image[p, q] + u * (image[p, q + 1] - image[p, q])
    bottom = image[p + 1, q] + u * (image[p + 1, q + 1] - image[p + 1, q])
    return top + v * (bottom - top)


@cuda.jit(device=True)
def bilinear_in_tiles(tiles: Array, y: float, x: float) -> float:
    p, q = int(y), int(x)
    v, u, r, s = y - float32(p), x - float32(q), p + 1, q + 1
    a, b = tiles[p >> 3, q >> 2, p & 7, q & 3], tiles[p >> 3, s >> 2, p & 7, s & 3]
    c, d = tiles[r >> 3, q >> 2, r & 7, q & 3], tiles[r >> 3, s >> 2, r & 7, s & 3]
    top, bottom = a + u * (b - a), c + u * (d - c)
    return top + v * (bottom - top)


def turning(sample: Any) -> Any:
    @cuda.jit
    def turn(image: Array, out: Array, cos: float, sin: float) -> None:
        j, i = cuda.grid(2)
        rows, columns = out.shape
        if i < rows and j < columns:
            down, across = float32(i - rows // 2), float32(j - columns // 2)
            y, x = (
                float32(rows // 2) + cos * down - sin * across,
                float32(columns // 2) + sin * down + cos * across,
            )
            if 0 <= y < float32(rows - 1) and 0 <= x < float32(columns - 1):
                out[i, j] = sample(image, y, x)

    return turn


@cuda.jit
def drift(P: Array, dt: float) -> None:
    i = cuda.grid(1)
    if i < P.size:
        p = P[i]
        p.x += dt * p.vx
        p.y += dt * p.vy


@cuda.jit
def drift_apart(x: Array, y: Array, vx: Array, vy: Array, dt: float) -> None:
    i = cuda.grid(1)
    if i < x.size:
        x[i] += dt * vx[i]
        y[i] += dt * vy[i]


@cuda.jit
def stream_and_collide(f: Array, out: Array, omega: float) -> None:
    x, y = cuda.grid(2)
    nx, ny = f.shape[0], f.shape[1]
    if 0 < x < nx - 1 and 0 < y < ny - 1:
        arrived, density = cuda.local.array(9, float32), float32(0)
        for q in range(9):
            arrived[q] = f[x - CX[q], y - CY[q], q]
            density += arrived[q]
        for q in range(9):
            out[x, y, q] = arrived[q] + omega * (WEIGHTS[q] * density - arrived[q])


def transposing(columns: int) -> Any:
    shape = (TILE, columns)

    @cuda.jit
    def transpose(A: Array, B: Array) -> None:
        tile = cuda.shared.array(shape, float32)
        tx, ty, left, top = cuda.threadIdx.x, cuda.threadIdx.y, cuda.blockIdx.x * TILE, cuda.blockIdx.y * TILE
        for k in range(0, TILE, 8):
            tile[ty + k, tx] = A[top + ty + k, left + tx]
        cuda.syncthreads()
        for k in range(0, TILE, 8):
            B[left + ty + k, top + tx] = tile[tx, ty + k]

    return transpose


def _in_every_order(
    kernel: Any, grid: Any, block: Any, args: tuple[Any, ...]
) -> Iterator[tuple[str, Launcher]]:
    """Arrays of three axes all take the same order."""
    ranks = [getattr(one, "ndim", 0) for one in args]
    orders: Any = product(*(permutations(range(rank)) for rank in ranks))
    for chosen in (one for one in orders if len({order for order in one if len(order) > 2}) < 2):
        ordered = [
            cupy().ascontiguousarray(one.transpose(order)).transpose(np.argsort(order)) if order else one
            for one, order in zip(args, chosen)
        ]
        yield (
            " ".join("".join(map(str, order)) for order in chosen if order[1:]),
            partial(kernel[grid, block], *ordered),
        )


def _case(
    kernel: Any, extents: tuple[int, ...], block: tuple[int, ...], *args: Any, more: Any = lambda *_: []
) -> Case:
    grid = covering(extents, block)
    return Case(
        kernel, grid, block, args, lambda: [*_in_every_order(kernel, grid, block, args), *more(grid, block)]
    )


def stencil(n: int) -> Case:
    return _case(relax, (n, n), (16, 16), noise(n, n), blank(n, n))


def matrix_product(n: int) -> Case:
    n //= 4
    return _case(matmul, (n, n), (16, 16), noise(n, n), noise(n, n), blank(n, n))


def reduction(n: int) -> Case:
    return _case(row_sums, (32 * n,), (256,), noise(32 * n, n // 32), blank(32 * n))


def resampling(n: int) -> Case:
    image, out, angle = noise(n, n), blank(n, n), (np.float32(0.5), np.float32(0.866))

    def in_tiles(grid: Any, block: Any) -> list[tuple[str, Launcher]]:
        tiles = image.reshape(n // 8, 8, n // 4, 4).transpose(0, 2, 1, 3).copy()
        return [("8×4 tiles", partial(turning(bilinear_in_tiles)[grid, block], tiles, out, *angle))]

    return _case(turning(bilinear), (n, n), (32, 8), image, out, *angle, more=in_tiles)


def particle_step(n: int) -> Case:
    count, dt = n * n // 8, np.float32(0.01)
    grid, P = covering((count,), (256,)), cuda.to_device(downloaded(particles(count)))

    def apart() -> list[tuple[str, Launcher]]:
        return [("fields apart", partial(drift_apart[grid, 256], *(noise(count) for _ in range(4)), dt))]

    return Case(drift, grid, (256,), (P, dt), apart)


def lattice(n: int) -> Case:
    n //= 3
    return _case(stream_and_collide, (n, n), (16, 16), noise(n, n, 9), blank(n, n, 9), np.float32(1.2))


def shared_transpose(n: int) -> Case:
    n -= n % TILE
    grid, block, args = (n // TILE, n // TILE), (TILE, 8), (noise(n, n), blank(n, n))
    padded = partial(transposing(TILE + 1)[grid, block], *args)
    return Case(transposing(TILE), grid, block, args, lambda: [("padded tile", padded)])


CASES: dict[str, Callable[[int], Case]] = {
    one.__name__: one
    for one in (stencil, matrix_product, reduction, resampling, particle_step, lattice, shared_transpose)
}
