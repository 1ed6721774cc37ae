"""Match a signal against templates by dynamic time warping, in a table that the kernel allocates.

As in speech recognition, the table has a row for each frame of the template and a column for each frame of
the signal. It fills as the signal arrives. At each frame a path stays in its row, or advances by one or two.
`ends[w, i]` is the cost of the best path that starts anywhere in template `w` and ends at its frame `i`.
The shape is the number of templates, their length, and the length of the signal.
"""

import numpy as np
from numba import njit

from layoutevo.layout import Shape
from layoutevo.program import Builtin, Launch
from layoutevo.program.builtin import Arrays, randomise


@njit
def kernel(templates: np.ndarray, signal: np.ndarray, ends: np.ndarray) -> None:
    count, m = templates.shape
    n = len(signal)
    table = np.empty((m + 2, n), signal.dtype)
    table[:2, :] = np.inf  # No path comes from before the template's start.
    for w in range(count):
        table[2:, 0] = np.abs(templates[w] - signal[0])
        for j in range(1, n):
            for i in range(m):
                best = min(table[i + 2, j - 1], table[i + 1, j - 1], table[i, j - 1])
                table[i + 2, j] = best + abs(templates[w, i] - signal[j])
        ends[w] = table[2:, -1]


def reference(templates: np.ndarray, signal: np.ndarray, ends: np.ndarray) -> Arrays:
    column = np.zeros(templates.shape)
    for value in signal:
        framed = np.pad(column, ((0, 0), (2, 0)), constant_values=np.inf)
        column = np.min([framed[:, 2:], framed[:, 1:-1], framed[:, :-2]], axis=0) + abs(templates - value)
    return {"ends": column}


def launches(shape: Shape) -> list[Launch]:
    count, m, n = shape
    return [Launch.covering("align", (count,), count=count, m=m, n=n)]


# A thread takes one template and has no room for a table. It keeps only the latest column, in `ends`.
CUDA = """
extern "C" __global__ void align(const real* templates, const real* signal, real* ends,
                                 int count, int m, int n) {
    int w = blockIdx.x * blockDim.x + threadIdx.x;
    if (w >= count) return;
    for (int i = 0; i < m; i++) ends(w, i) = fabs(templates(w, i) - signal(0));
    for (int j = 1; j < n; j++) {
        real value = signal(j), one_back = ends(w, 0), two_back = one_back;
        for (int i = 0; i < m; i++) {
            real here = ends(w, i);
            ends(w, i) = fmin(here, fmin(one_back, two_back)) + fabs(templates(w, i) - value);
            two_back = one_back, one_back = here;
        }
    }
}
"""

APP = Builtin(
    "Dynamic time warping of a signal against templates, in a table that the kernel allocates",
    kernel,
    shape=(3, 2000, 3000),
    gpu_shape=(131072, 64, 32),
    arrays=lambda shape: {"templates": shape[:2], "signal": shape[2:], "ends": shape[:2]},
    fill=lambda rng, templates, signal, ends: randomise(rng, templates, signal),
    launches=launches,
    reference=reference,
    cuda=CUDA,
    value_independent=False,  # what it allocates is traced with data
)
