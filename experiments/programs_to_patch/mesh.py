"""A library call on the script's own mesh. It needs `experiments/outside`'s packages."""

import numpy as np
from abacusnbody.analysis.tsc import tsc_parallel

rng = np.random.default_rng(0)
positions = rng.random((1_000_000, 3), np.float32) * 1000
density = np.zeros((256, 256, 256), np.float32)
for _ in range(30):
    tsc_parallel(positions, density, 1000.0, nthread=1, wrap=False)
print(density.max(), density[5, 6, :4])
