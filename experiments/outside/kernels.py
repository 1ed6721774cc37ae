"""Eighteen kernels, imported unchanged from nine packages, with inputs like those that their callers make.

They were chosen for their variety of style, before any was tuned. Each function imports its own package,
so that a run needs only the packages of the kernels that it names.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import ndimage

Rng = np.random.Generator


@dataclass(frozen=True)
class Outside:
    """A call. `hot` names the arrays of two or more axes that its innermost loops read or write."""

    kernel: Any
    args: tuple[Any, ...]
    hot: tuple[str, ...]


def by_name(*makers: Callable[[Rng], Outside]) -> dict[str, Callable[[Rng], Outside]]:
    return {make.__name__.replace("_", "-"): make for make in makers}


def terrain(rng: Rng, *shape: int) -> np.ndarray:
    """A smooth random field from 0 to 1."""
    field = ndimage.gaussian_filter(rng.random(shape), 6)
    return (field - field.min()) / np.ptp(field)


def complex_noise(rng: Rng, *shape: int) -> np.ndarray:
    return (rng.normal(size=shape) + 1j * rng.normal(size=shape)).astype(np.complex64)


def abacus_tsc(rng: Rng) -> Outside:
    """Deposit particles on a mesh: scattered writes, fastmath and a helper."""
    from abacusnbody.analysis.tsc import _tsc_scatter

    box = 1000.0
    positions = (rng.random((400_000, 3)) * box).astype(np.float32)
    return Outside(_tsc_scatter, (positions, np.zeros((256,) * 3, np.float32), box), ("positions", "density"))


def abacus_tidal(rng: Rng) -> Outside:
    """The tidal tensor of a density field: a complex result of four axes, allocated inside."""
    from abacusnbody.analysis.shear import get_tidal

    n = 160
    wavenumbers = (2 * np.pi * np.fft.fftfreq(n)).astype(np.float32)
    return Outside(
        get_tidal, (complex_noise(rng, n, n, n // 2 + 1), wavenumbers, n, None), ("dfour", "tfour")
    )


def algotom_vertical(rng: Rng) -> Outside:
    """Back-project a vertical slice of a tomogram: parallel, with the result allocated inside."""
    from algotom.rec.vertrec import vertical_back_projection_cpu

    views, height, width = 360, 128, 512
    angles = np.linspace(0, np.pi, views, dtype=np.float32)
    x = np.arange(width, dtype=np.float32) - (width - 1) / 2
    args = (rng.random((views, height, width), np.float32), angles, x, np.full_like(x, 40), (width - 1) / 2)
    return Outside(vertical_back_projection_cpu, args, ("projections", "recon"))


def algotom_correlation(rng: Rng) -> Outside:
    """Slide a window over a speckle image: slices, array expressions and reductions."""
    from algotom.util.correlation import _generate_correlation_map_2d_input_cpu

    image = rng.random((160, 160), np.float32)
    args = (image, image[80:111, 90:121].copy())
    return Outside(_generate_correlation_map_2d_input_cpu, args, ("ref_mat",))


def fteikpy_2d(rng: Rng) -> Outside:
    """Travel times by fast sweeping: explicit signatures, helpers and a table allocated inside."""
    from fteikpy._fteik._fteik2d import fteik2d

    slowness = 1 / (1500 + 3000 * terrain(rng, 256, 640))
    return Outside(fteik2d, (slowness, 10.0, 10.0, 25.0, 3205.0, 2, False), ("slow", "tt"))


def fteikpy_3d(rng: Rng) -> Outside:
    """The same in three dimensions."""
    from fteikpy._fteik._fteik3d import fteik3d

    slowness = 1 / (1500 + 3000 * terrain(rng, 32, 48, 48))
    return Outside(fteik3d, (slowness, 10.0, 10.0, 10.0, 25.0, 245.0, 245.0, 2, False), ("slow", "tt"))


def pylops_spread(rng: Rng) -> Outside:
    """A linear Radon transform from a table: rows, `enumerate`, `reshape` and `ravel`."""
    from pylops.basicoperators._spread_numba import _matvec_numba_table

    slopes, samples, traces = 101, 1024, 128
    delays = np.linspace(-1, 1, slopes)[:, None, None] * np.arange(traces)
    times = (delays + np.arange(samples)[:, None]).astype(np.float32)
    times[(times < 0) | (times >= samples - 1)] = np.nan
    table = np.floor(times)
    model, data = rng.normal(size=slopes * samples), np.zeros((traces, samples))
    args = (model, data, (slopes, samples), True, table, times - table)
    return Outside(_matvec_numba_table, args, ("y", "table", "dtable"))


def pylops_radon(rng: Rng) -> Outside:
    """A Radon transform in the frequency domain: complex arrays and fastmath."""
    from pylops.signalprocessing._fourierradon2d_numba import _radon_inner_2d

    slopes, frequencies, traces = 101, 513, 96
    model, data = complex_noise(rng, slopes, frequencies), np.zeros((traces, frequencies), np.complex64)
    axes = np.linspace(0, 125, frequencies), np.linspace(-1e-3, 1e-3, slopes), np.arange(traces) * 12.5
    return Outside(_radon_inner_2d, (model, data, *axes, 0, frequencies, slopes, traces), ("X", "Y"))


def pysheds_flowdir(rng: Rng) -> Outside:
    """The direction of steepest descent: parallel, with an explicit signature and a mask."""
    from pysheds._sgrid import _d8_flowdir_numba

    heights = 500 * terrain(rng, 1500, 1500)
    compass = (64, 128, 1, 2, 4, 8, 16, 32)
    args = (heights, 30.0, 30.0, compass, np.zeros(heights.shape, bool), 0, -1, -2)
    return Outside(_d8_flowdir_numba, args, ("dem", "nodata_cells", "fdir"))


def pysheds_accumulation(rng: Rng) -> Outside:
    """Follow water downhill through `.flat`. Each cell holds the flat index of its lowest neighbour."""
    from pysheds._sgrid import _d8_accumulation_iter_numba

    m, n = 2000, 2000
    framed = np.pad(terrain(rng, m, n), 1, constant_values=np.inf)
    lowest = np.argmin([framed[i : i + m, j : j + n] for i in range(3) for j in range(3)], axis=0)
    downhill = np.arange(m * n).reshape(m, n) + (lowest // 3 - 1) * n + lowest % 3 - 1
    inflows = np.bincount(downhill.ravel(), minlength=m * n).astype(np.uint8)
    args = (np.ones((m, n)), downhill, inflows, np.flatnonzero(inflows == 0))
    return Outside(_d8_accumulation_iter_numba, args, ("acc", "fdir"))


def sigpy_gridding(rng: Rng) -> Outside:
    """Grid radial MRI samples from eight coils: a closure over a helper, which returns its argument."""
    from sigpy.interp import _gridding

    coils, n, spokes = 8, 512, 144
    golden_angle = np.pi * (5**0.5 - 1) / 2
    points = np.outer(np.exp(1j * golden_angle * np.arange(spokes)), np.arange(n) - n / 2).ravel()
    coord = (np.column_stack([points.imag, points.real]) + n / 2).astype(np.float32)
    width, beta = np.full(2, 4, np.float32), np.full(2, 7, np.float32)
    args = (np.zeros((coils, n, n), np.complex64), complex_noise(rng, coils, len(coord)), coord, width, beta)
    return Outside(_gridding["kaiser_bessel"][1], args, ("output", "input"))


def sigpy_blocks(rng: Rng) -> Outside:
    """Cut images into overlapping patches: an output of five axes."""
    from sigpy.block import _array_to_blocks2

    coils, n, side, step = 8, 512, 8, 2
    count = (n - side) // step + 1
    patches = np.zeros((coils, count, count, side, side), np.float32)
    args = (patches, rng.random((coils, n, n), np.float32), coils, side, side, step, step, count, count)
    return Outside(_array_to_blocks2, args, ("output", "input"))


def tslearn_soft_dtw(rng: Rng) -> Outside:
    """Soft dynamic time warping: boundary slices, a helper and fastmath."""
    from tslearn.metrics.soft_dtw_fast import _njit_soft_dtw

    n = 1500
    first, second = rng.normal(size=(2, n)).cumsum(axis=1) / n**0.5
    return Outside(
        _njit_soft_dtw, ((first[:, None] - second) ** 2, np.zeros((n + 2, n + 2)), 1.0), ("D", "R")
    )


def tslearn_dtw(rng: Rng) -> Outside:
    """Dynamic time warping: rows, a mask, and a table that is allocated inside and returned as a view."""
    from tslearn.metrics._dtw import _njit_accumulated_matrix

    n = 3000
    first, second = rng.normal(size=(2, n, 3)).cumsum(axis=1)
    args = (first, second, np.ones((n, n), bool))
    return Outside(_njit_accumulated_matrix, args, ("s1", "s2", "mask", "cum_sum"))


def xrspatial_convolve(rng: Rng) -> Outside:
    """Convolve a raster: an argument rebound by `astype`, and a result filled through a slice."""
    from xrspatial.convolution import _convolve_2d_numpy

    return Outside(
        _convolve_2d_numpy, (terrain(rng, 1500, 1500), np.full((5, 5), 1 / 25)), ("data", "kernel", "out")
    )


def xrspatial_mean(rng: Rng) -> Outside:
    """A focal mean: `zeros_like`, and `nanmean` of a small slice for each cell."""
    from xrspatial.focal import _mean_numpy

    return Outside(_mean_numpy, (terrain(rng, 1500, 1500), (np.nan,)), ("data", "out"))


def quantecon_gth(rng: Rng) -> Outside:
    """The stationary distribution of a Markov chain, by elimination: sums of slices."""
    from quantecon.markov.gth_solve import _gth_solve_jit

    n = 640
    return Outside(_gth_solve_jit, (rng.dirichlet(np.ones(n), n), np.zeros(n)), ("A",))


def quantecon_simulate(rng: Rng) -> Outside:
    """Simulate a linear state-space model: `asarray`, a column slice and a history allocated inside."""
    from quantecon._lss import simulate_linear_model

    n, steps = 40, 40_000
    transition = rng.normal(size=(n, n)) / (2 * n**0.5)
    args = (transition, np.zeros(n), rng.normal(size=(n, steps - 1)), steps)
    return Outside(simulate_linear_model, args, ("A", "v", "x"))


KERNELS = by_name(
    abacus_tsc,
    abacus_tidal,
    algotom_vertical,
    algotom_correlation,
    fteikpy_2d,
    fteikpy_3d,
    pylops_spread,
    pylops_radon,
    pysheds_flowdir,
    pysheds_accumulation,
    sigpy_gridding,
    sigpy_blocks,
    tslearn_soft_dtw,
    tslearn_dtw,
    xrspatial_convolve,
    xrspatial_mean,
    quantecon_gth,
    quantecon_simulate,
)
