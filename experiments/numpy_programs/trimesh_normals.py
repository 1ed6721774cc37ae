"""The normals of a mesh that grows."""

import numpy as np
from trimesh import triangles

rng = np.random.default_rng(0)
corners = rng.random((200_000, 3, 3))
for step in range(1, 31):
    normals, valid = triangles.normals(corners * step)
    print(normals[5].tolist(), valid.all())
