"""pycachesim, reached from compiled code.

Its extension module exports `Cache__load` and `Cache__store`, which need no GIL so long as each
thread has caches of its own. Neither says whether it missed, so compiled code reads the miss counter
where it lies in the object. All of this is undocumented: the version is pinned, and the tests compare
with the Python API.
"""

from collections.abc import Sequence
from typing import Any

import cachesim
import numpy as np
from cachesim import backend
from llvmlite import binding, ir
from numba import types
from numba.extending import intrinsic

from layoutevo.machine import Cache

binding.load_library_permanently(backend.__file__)
cache_load = types.ExternalFunction("Cache__load", types.int32(types.int64, types.int64, types.int64))
cache_store = types.ExternalFunction(
    "Cache__store", types.void(types.int64, types.int64, types.int64, types.int32)
)
# The object ends with the (count, bytes) of MISS, those of EVICT, and one padded int.
_MISS_COUNT = backend.Cache.__basicsize__ - 40


@intrinsic
def misses(context: Any, cache: Any) -> Any:
    """The MISS_count of the cache at an address."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        word = ir.IntType(64)
        return builder.load(builder.inttoptr(builder.add(args[0], word(_MISS_COUNT)), word.as_pointer()))

    return types.int64(types.int64), generate


class Hierarchy:
    """A chain of pycachesim caches, nearest first. Only one thread may use it at a time."""

    def __init__(self, caches: Sequence[Cache]) -> None:
        self.levels: list[Any] = []
        for cache in reversed(caches):
            below = self.levels[0] if self.levels else None
            level = cachesim.Cache(
                cache.name,
                cache.sets,
                cache.ways,
                cache.line,
                cache.replacement,
                write_back=cache.write_back,
                write_allocate=cache.write_allocate,
                load_from=below,
                store_to=below,
            )
            self.levels.insert(0, level)
        self.addresses = np.array([id(level.backend) for level in self.levels], np.int64)

    def counter(self, name: str) -> np.ndarray:
        """`LOAD`, `STORE`, `HIT`, `MISS` or `EVICT`, for each level."""
        return np.array([getattr(level.backend, f"{name}_count") for level in self.levels], np.int64)

    def write_back(self) -> None:
        for level in self.levels:
            level.backend.force_write_back()
