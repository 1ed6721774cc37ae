"""Class probabilities for each sample, as the temperature rises."""

import numpy as np
from sklearn.utils.extmath import softmax

rng = np.random.default_rng(0)
logits = rng.standard_normal((300_000, 4))
for temperature in range(1, 31):
    chances = softmax(logits / temperature)
    print(chances.max(), chances[5].tolist())
