"""The lightness of a photograph, at several exposures."""

import numpy as np
from skimage.color import rgb2lab

rng = np.random.default_rng(0)
image = rng.random((600, 800, 3))
for exposure in range(1, 11):
    lab = rgb2lab(image * (exposure / 10))
    print(lab[..., 0].max(), lab[5, 7].tolist())
