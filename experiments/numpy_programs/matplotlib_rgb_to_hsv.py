"""The hues of a photograph, at several exposures."""

import numpy as np
from matplotlib.colors import rgb_to_hsv

rng = np.random.default_rng(0)
image = rng.random((600, 800, 3))
for exposure in range(1, 9):
    hsv = rgb_to_hsv(image * (exposure / 8))
    print(hsv[..., 1].max(), hsv[5, 7].tolist())
