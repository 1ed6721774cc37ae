"""pycachesim, reached from compiled code.

Its extension module exports `Cache__load` and `Cache__store`, which need no GIL so long as each
thread has caches of its own. Neither says whether it missed, so compiled code reads the miss counter
where it lies in the object. All of this is undocumented: the version is pinned, and the tests compare
with the Python API.
"""

import os
import threading
from collections.abc import Sequence
from typing import Any

import cachesim
import numpy as np
from cachesim import backend
from llvmlite import binding, ir
from numba import types
from numba.extending import intrinsic

from layoutevo.errors import InputError
from layoutevo.machine import Cache, memory

binding.load_library_permanently(backend.__file__)
cache_load = types.ExternalFunction("Cache__load", types.int32(types.int64, types.int64, types.int64))
cache_store = types.ExternalFunction(
    "Cache__store", types.void(types.int64, types.int64, types.int64, types.int32)
)
# The object ends with the (count, bytes) of MISS, those of EVICT, and one padded int.
_MISS_COUNT = backend.Cache.__basicsize__ - 40
_BYTES_PER_LINE = 16  # of its table for a cache
_LARGE_TABLE_BYTES = 16 << 20  # asking for the free memory takes as long as filling a smaller one
_allocating = threading.Lock()
os.register_at_fork(after_in_child=_allocating._at_fork_reinit)  # type: ignore[attr-defined]


@intrinsic
def misses(context: Any, cache: Any) -> Any:
    """The MISS_count of the cache at an address."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        word = ir.IntType(64)
        return builder.load(builder.inttoptr(builder.add(args[0], word(_MISS_COUNT)), word.as_pointer()))

    return types.int64(types.int64), generate


def _require_room_for(cache: Cache) -> None:
    """pycachesim crashes if it is refused memory. As much again is left for other threads."""
    needed = cache.sets * cache.ways * _BYTES_PER_LINE
    if needed >= _LARGE_TABLE_BYTES and 2 * needed > (free := memory.free_bytes()):
        raise InputError(
            f"Simulating the {cache.size >> 20} MiB of {cache.name} needs {2 * needed >> 20} MiB of memory, "
            f"and {free >> 20} MiB are left. Allow more memory, or describe a smaller cache."
        )


class Hierarchy:
    """A chain of pycachesim caches, nearest first. Only one thread may use it at a time."""

    def __init__(self, caches: Sequence[Cache]) -> None:
        self.levels: list[Any] = []
        for cache in reversed(caches):
            below = self.levels[0] if self.levels else None
            with _allocating:
                _require_room_for(cache)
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
