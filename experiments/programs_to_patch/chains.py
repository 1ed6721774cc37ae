"""A library call whose hot array is made inside the library. It needs `experiments/outside`'s packages."""

import numpy as np
from quantecon import MarkovChain

rng = np.random.default_rng(0)
weights = rng.random((1500, 1500))
chain = MarkovChain(weights / weights.sum(axis=1, keepdims=True))
for seed in range(12):
    print(chain.simulate_indices(20_000, num_reps=100, random_state=seed).mean())
