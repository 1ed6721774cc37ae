"""Orientations as matrices."""

import numpy as np
from pytransform3d.batch_rotations import matrices_from_quaternions

rng = np.random.default_rng(0)
quaternions = rng.random((300_000, 4))
for step in range(1, 21):
    matrices = matrices_from_quaternions(quaternions + step)
    print(matrices[5].tolist())
