"""Class probabilities for each pixel, as the temperature rises."""

import numpy as np
from scipy.special import softmax

rng = np.random.default_rng(0)
logits = rng.standard_normal((500, 600, 5))
for temperature in range(1, 25):
    chances = softmax(logits / temperature, axis=-1)
    print(chances.max(), chances[5, 7].tolist())
