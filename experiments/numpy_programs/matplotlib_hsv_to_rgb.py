"""A colour field that fades."""

import numpy as np
from matplotlib.colors import hsv_to_rgb

rng = np.random.default_rng(0)
image = rng.random((600, 800, 3))
for step in range(1, 13):
    rgb = hsv_to_rgb(image * (step / 12))
    print(rgb.max(), rgb[5, 7].tolist())
