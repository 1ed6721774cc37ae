"""A colour field that fades."""

import numpy as np
from skimage.color import hsv2rgb

rng = np.random.default_rng(0)
image = rng.random((600, 800, 3))
for step in range(1, 9):
    rgb = hsv2rgb(image * (step / 8))
    print(rgb.max(), rgb[5, 7].tolist())
