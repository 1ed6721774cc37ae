"""The lightness of a photograph, at several exposures."""

import numpy as np
from colour import RGB_to_HSL

rng = np.random.default_rng(0)
image = rng.random((600, 800, 3))
for exposure in range(1, 9):
    hsl = RGB_to_HSL(image * (exposure / 8))
    print(hsl[..., 2].max(), hsl[5, 7].tolist())
