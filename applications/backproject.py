"""Back-projection onto one line of every slice of a volume, as in tomography with parallel beams.

`places[v, x]` is where pixel `x` falls on the detector in view `v`. Every slice reads the same places, so the
slice belongs innermost, in the loops and in memory. The shape is the views, the slices and the width.
"""

import numpy as np
from numba import njit

from layoutevo.layout import Shape
from layoutevo.program import Builtin, Launch
from layoutevo.program.builtin import Arrays, randomise


@njit
def kernel(views: np.ndarray, places: np.ndarray, image: np.ndarray) -> None:
    count, slices, width = views.shape
    for z in range(slices):
        for v in range(count):
            for x in range(width):
                low = int(places[v, x])
                part = places[v, x] - places.dtype.type(low)
                image[z, x] += views[v, z, low] + part * (views[v, z, low + 1] - views[v, z, low])


def fill(rng: np.random.Generator, views: np.ndarray, places: np.ndarray, image: np.ndarray) -> None:
    """The views cover half a turn. The line is a little shorter than the detector."""
    randomise(rng, views)
    count, width = places.shape
    middle = (width - 1) / 2
    pixels = np.linspace(-0.98, 0.98, width) * middle
    places[:] = middle + np.outer(np.cos(np.linspace(0, np.pi, count)), pixels)


def reference(views: np.ndarray, places: np.ndarray, image: np.ndarray) -> Arrays:
    detector = np.arange(views.shape[2])
    seen = [[np.interp(at, detector, row) for row in view] for view, at in zip(views, places)]
    return {"image": image + np.sum(seen, axis=0)}


def launches(shape: Shape) -> list[Launch]:
    count, slices, width = shape
    return [Launch.covering("backproject", (slices, width), count=count, slices=slices, width=width)]


CUDA = """
extern "C" __global__ void backproject(const real* views, const real* places, real* image,
                                       int count, int slices, int width) {
    int x = blockIdx.x * blockDim.x + threadIdx.x, z = blockIdx.y * blockDim.y + threadIdx.y;
    if (x >= width || z >= slices) return;
    real total = image(z, x);
    for (int v = 0; v < count; v++) {
        int low = places(v, x);
        real part = places(v, x) - low;
        total += views(v, z, low) + part * (views(v, z, low + 1) - views(v, z, low));
    }
    image(z, x) = total;
}
"""

APP = Builtin(
    "Back-projection of many views onto one line of every slice",
    kernel,
    shape=(300, 120, 600),
    gpu_shape=(300, 600, 1000),
    arrays=lambda shape: {"views": shape, "places": (shape[0], shape[2]), "image": shape[1:]},
    fill=fill,
    launches=launches,
    reference=reference,
    cuda=CUDA,
    value_independent=False,
)
