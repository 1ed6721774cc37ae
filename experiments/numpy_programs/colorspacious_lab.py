"""Tristimulus values as CIELab."""

import numpy as np
from colorspacious.basics import XYZ100_to_CIELab

rng = np.random.default_rng(0)
image = rng.random((600, 800, 3))
for exposure in range(1, 17):
    lab = XYZ100_to_CIELab(image * (6 * exposure), "D65")
    print(lab[..., 0].max(), lab[5, 7].tolist())
