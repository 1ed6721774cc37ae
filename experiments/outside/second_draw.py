"""Twelve more kernels, from seven other packages: a check on what was learnt from the first eighteen.

They were chosen by reading their source, before any was tuned, and with no regard to whether one might gain.

- The package is well used, accepts the installed numba, and gives three kernels at most.
- The kernel can be imported as a dispatcher, and has explicit nested loops over arrays of two or more axes.
- It is the hot part of a documented feature. Where that has several kernels, the default options decide.
- The arguments have the types and memory orders that its caller passes, at a size that takes 10 to 150 ms.

The rule leaves a choice among packages and features, which went to the best known and to a spread of fields.
"""

import numpy as np
import scipy.sparse
from scipy.spatial import KDTree
from scipy.spatial.distance import cdist

from experiments.outside.kernels import Outside, Rng, by_name, terrain


def walks(rng: Rng, *shape: int) -> np.ndarray:
    """Random walks along the last axis."""
    return rng.normal(size=shape).cumsum(axis=-1)


def chroma_distances(rng: Rng, frames: int, other_frames: int) -> np.ndarray:
    """Between the frames of two recordings, each with twelve slowly changing features."""
    return cdist(terrain(rng, frames, 12), terrain(rng, other_frames, 12))


def librosa_dtw(rng: Rng) -> Outside:
    """`sequence.dtw`: steps that are read from a table, and `zip` in the innermost loop."""
    from librosa.sequence import __dtw_calc_accu_cost

    costs = chroma_distances(rng, 1800, 2000)
    totals = np.full(np.add(costs.shape, 1), np.inf)
    totals[1, 1] = costs[0, 0]
    steps = np.zeros(totals.shape, np.int32)
    steps[0, :], steps[:, 0] = 1, 2
    moves = np.array([[1, 1], [0, 1], [1, 0]], np.uint32)
    args = (costs, totals, steps, moves, np.ones(3), np.zeros(3), moves[:, 0].max(), moves[:, 1].max())
    return Outside(__dtw_calc_accu_cost, args, ("C", "D", "steps"))


def librosa_viterbi(rng: Rng) -> Outside:
    """`sequence.viterbi`: a transposed argument, an array expression for each step, and `argmax` of rows."""
    from librosa.sequence import _viterbi

    states, frames = 170, 1300
    likelihoods = rng.dirichlet(np.ones(states), frames).T.copy()
    transitions = 0.9 * np.eye(states) + 0.1 * rng.dirichlet(np.ones(states), states)
    args = (np.log(likelihoods).T, np.log(transitions), np.full(states, -np.log(states)))
    return Outside(_viterbi, args, ("log_prob", "log_trans", "value", "ptr"))


def librosa_rqa(rng: Rng) -> Outside:
    """`sequence.rqa`: tables allocated inside, and small scratch arrays for each cell."""
    from librosa.sequence import __rqa_dp

    distances = chroma_distances(rng, 600, 640)
    is_near = distances < np.quantile(distances, 0.08, axis=0)
    affinities = is_near * np.exp(-distances / np.median(distances[is_near]))
    return Outside(__rqa_dp, (affinities, 1, 1, True), ("sim", "score", "backtrack"))


def pyts_recurrence(rng: Rng) -> Outside:
    """`RecurrencePlot`: explicit signatures, and an image for each series, allocated inside."""
    from pyts.image._recurrence import _recurrence_plot_dim1

    series, samples = 200, 300
    return Outside(_recurrence_plot_dim1, (walks(rng, series, samples), series, samples), ("X", "X_dist"))


def pyts_markov(rng: Rng) -> Outside:
    """`MarkovTransitionField`: means over windows of values that are gathered from a small table."""
    from pyts.image._mtf import _aggregated_markov_transition_field_fused

    series, samples, bins, side = 150, 512, 8, 64
    binned = walks(rng, series, samples).argsort().argsort() * bins // samples
    starts = np.arange(0, samples, samples // side)
    transitions = rng.dirichlet(np.ones(bins), (series, bins))
    args = (binned, transitions, series, side, starts, starts + samples // side)
    return Outside(_aggregated_markov_transition_field_fused, args, ("X_binned", "X_mtm", "X_amtf"))


def pyts_rocket(rng: Rng) -> Outside:
    """`ROCKET`: a helper that gets rows, allocates, and convolves with a dilation."""
    from pyts.transformation._rocket import ROCKET, apply_all_kernels

    series = walks(rng, 50, 150)
    fitted = ROCKET(n_kernels=1000, random_state=0).fit(series)
    args = (series, fitted.weights_, fitted.length_, fitted.bias_, fitted.dilation_, fitted.padding_)
    return Outside(apply_all_kernels, args, ("X", "weights", "X_new"))


def sparse_csr(rng: Rng) -> Outside:
    """`GCXS @ ndarray`: a closure with typed locals, `ascontiguousarray`, and rows that are gathered."""
    from sparse.numba_backend._common import _dot_csr_ndarray_type

    n, columns = 50_000, 64
    matrix, dense = (
        scipy.sparse.random_array((n, n), density=20 / n, rng=rng).tocsr(),
        rng.random((n, columns)),
    )
    args = ((n, columns), matrix.data, matrix.indices, matrix.indptr, dense)
    return Outside(_dot_csr_ndarray_type(matrix.dtype, dense.dtype), args, ("b", "out"))


def sparse_coo(rng: Rng) -> Outside:
    """`COO @ ndarray`: `while` loops over sorted coordinates, and a transposed argument."""
    from sparse.numba_backend._common import _dot_coo_ndarray_type

    n, columns = 20_000, 32
    matrix, dense = scipy.sparse.random_array((n, n), density=20 / n, rng=rng), rng.random((n, columns))
    matrix.sum_duplicates()  # which sorts them
    args = (np.array(matrix.coords, np.intp), matrix.data, dense.T, (n, columns))
    return Outside(_dot_coo_ndarray_type(matrix.dtype, dense.dtype), args, ("coords1", "array2", "out"))


def stumpy_profile(rng: Rng) -> Outside:
    """`stump`: a helper that walks diagonals, with tables for each thread. Parallel, with fastmath."""
    from stumpy.core import preprocess_diagonal
    from stumpy.stump import _stump

    n, window = 5000, 100
    series, *statistics = preprocess_diagonal(walks(rng, n), window)
    for_both_sides = [one for one in statistics for _ in range(2)]
    diagonals = np.arange(window // 4 + 1, n - window + 1)
    args = (series, series, window, *for_both_sides, diagonals, True, 1)
    return Outside(_stump, args, ("ρ", "ρL", "ρR", "I", "IL", "IR"))


def umap_bandwidths(rng: Rng) -> Outside:
    """`smooth_knn_dist`: a bisection for each row, with an early exit, masks and typed locals. Parallel."""
    from umap.umap_ import _smooth_knn_dist_bisection

    points, neighbours = rng.normal(size=(50_000, 4)), 15
    distances = KDTree(points).query(points, neighbours)[0].astype(np.float32)
    return Outside(_smooth_knn_dist_bisection, (distances, float(neighbours), 64, 1.0, 1.0), ("distances",))


def verde_jacobian(rng: Rng) -> Outside:
    """`Spline.jacobian`: a helper with a branch and a logarithm. Parallel, and returns its argument."""
    from verde.spline import jacobian_numba

    n = 3000
    east, north = 10_000 * rng.random((2, n))
    return Outside(jacobian_numba, (east, north, east.copy(), north.copy(), 0, np.zeros((n, n))), ("jac",))


def harmonica_prisms(rng: Rng) -> Outside:
    """`prism_gravity`: a tuple of arrays, and a compiled function as an argument. Parallel."""
    from harmonica._forward.prism_gravity import FIELDS, jit_prism_gravity_parallel

    side, width, stations = 32, 100.0, 300
    west, south = width * np.indices((side, side)).reshape(2, -1)
    tops = 100 + 500 * terrain(rng, side, side).ravel()
    prisms = np.column_stack([west, west + width, south, south + width, np.zeros_like(tops), tops])
    places = (*(side * width * rng.random(stations) for _ in range(2)), np.full(stations, 1000.0))
    args = (places, prisms, np.full(len(prisms), 2670.0), FIELDS["g_z"], np.zeros(stations), None)
    return Outside(jit_prism_gravity_parallel, args, ("prisms",))


KERNELS = by_name(
    librosa_dtw,
    librosa_viterbi,
    librosa_rqa,
    pyts_recurrence,
    pyts_markov,
    pyts_rocket,
    sparse_csr,
    sparse_coo,
    stumpy_profile,
    umap_bandwidths,
    verde_jacobian,
    harmonica_prisms,
)
