"""Local alignment of two DNA sequences (Smith and Waterman), swept as a wavefront.

`H[i, j]` is the best score of an alignment that ends after `i` letters of `a` and `j` of `b`. It depends on
its neighbours above and to the left, so the cells of an anti-diagonal are independent of each other.
The shape is that of `H`.
"""

import numpy as np
from numba import njit

from layoutevo.layout import Shape
from layoutevo.program import Builtin, Launch
from layoutevo.program.builtin import Arrays

MATCH, MISMATCH, GAP = 2, -1, -2
SQUARE = 128  # the side of the part of the table that one block of CUDA threads fills


@njit
def kernel(H: np.ndarray, a: np.ndarray, b: np.ndarray) -> None:
    m, n = H.shape
    real = H.dtype.type
    for d in range(2, m + n - 1):
        for i in range(max(1, d - n + 1), min(d, m)):
            j = d - i
            paired = H[i - 1, j - 1] + real(MATCH if a[i - 1] == b[j - 1] else MISMATCH)
            H[i, j] = max(real(0), paired, H[i - 1, j] + real(GAP), H[i, j - 1] + real(GAP))


def fill(rng: np.random.Generator, H: np.ndarray, a: np.ndarray, b: np.ndarray) -> None:
    letters = np.frombuffer(b"ACGT", np.uint8)
    a[:], b[:] = rng.choice(letters, len(a)), rng.choice(letters, len(b))


def reference(H: np.ndarray, a: np.ndarray, b: np.ndarray) -> Arrays:
    """Row by row. Gaps along a row are a running maximum, once their cost is taken out."""
    table, gaps = np.zeros(H.shape), GAP * np.arange(len(b))
    for i, letter in enumerate(a):
        from_above = np.maximum(table[i, :-1] + np.where(b == letter, MATCH, MISMATCH), table[i, 1:] + GAP)
        table[i + 1, 1:] = np.maximum.accumulate(np.maximum(from_above, 0) - gaps) + gaps
    return {"H": table}


def launches(shape: Shape) -> list[Launch]:
    """One for each band: an anti-diagonal of squares, of which the highest is in the row `first`."""
    rows, columns = (-(-(extent - 1) // SQUARE) for extent in shape)
    found = []
    for band in range(rows + columns - 1):
        first, last = max(0, band - columns + 1), min(band, rows - 1)
        values = {"band": band, "first": first, "m": shape[0], "n": shape[1]}
        typed = {name: np.int32(value) for name, value in values.items()}
        found.append(Launch("sweep", (last - first + 1,), (SQUARE,), typed))
    return found


CUDA = f"""
const int MATCH = {MATCH}, MISMATCH = {MISMATCH}, GAP = {GAP}, SQUARE = {SQUARE};

extern "C" __global__ void sweep(real* H, const unsigned char* a, const unsigned char* b,
                                 int band, int first, int m, int n) {{
    int row = first + blockIdx.x, i = 1 + row * SQUARE + threadIdx.x, left = 1 + (band - row) * SQUARE;
    for (int d = 0; d < 2 * SQUARE - 1; d++) {{
        int across = d - int(threadIdx.x), j = left + across;
        if (across >= 0 && across < SQUARE && i < m && j < n) {{
            real paired = H(i - 1, j - 1) + (a(i - 1) == b(j - 1) ? MATCH : MISMATCH);
            H(i, j) = fmax(fmax(real(0), paired), fmax(H(i - 1, j), H(i, j - 1)) + GAP);
        }}
        __syncthreads();
    }}
}}
"""

APP = Builtin(
    "Local alignment of two DNA sequences, swept by anti-diagonals",
    kernel,
    shape=(3000, 3000),
    gpu_shape=(12000, 12000),
    arrays=lambda shape: {"H": shape, "a": (shape[0] - 1,), "b": (shape[1] - 1,)},
    dtypes=lambda real: dict.fromkeys("ab", np.dtype(np.uint8)),
    fill=fill,
    launches=launches,
    reference=reference,
    cuda=CUDA,
)
