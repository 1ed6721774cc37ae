"""Orientations that turn step by step."""

import numpy as np
from pytransform3d.batch_rotations import batch_concatenate_quaternions

rng = np.random.default_rng(0)
state = rng.random((300_000, 4))
turn = rng.random((300_000, 4))
for step in range(1, 31):
    turned = batch_concatenate_quaternions(state / step, turn)
    print(turned[5].tolist())
