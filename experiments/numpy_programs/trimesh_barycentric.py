"""Points in the coordinates of their triangles."""

import numpy as np
from trimesh import triangles

rng = np.random.default_rng(0)
corners = rng.random((200_000, 3, 3))
points = rng.random((200_000, 3))
for step in range(1, 31):
    weights = triangles.points_to_barycentric(corners, points / step)
    print(weights.max(), weights[5].tolist())
