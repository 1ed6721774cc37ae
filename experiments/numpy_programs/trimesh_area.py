"""The largest face of a mesh that grows."""

import numpy as np
from trimesh import triangles

rng = np.random.default_rng(0)
corners = rng.random((200_000, 3, 3))
for step in range(1, 41):
    areas = triangles.area(corners * step)
    print(areas.max(), areas[5])
