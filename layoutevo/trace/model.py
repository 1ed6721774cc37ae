"""What is kept of a run. Nothing here grows with the run's length."""

import io
import json
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from layoutevo.errors import InputError
from layoutevo.files import write_atomically
from layoutevo.trace.gpu_sites import Site

GPU_TRACE_VERSION = 3
_DAMAGE = (OSError, ValueError, KeyError, EOFError, TypeError, zipfile.BadZipFile, zlib.error)


@dataclass(frozen=True)
class Window:
    """Consecutive accesses: `warm` only fills the caches, and `measured` follows it."""

    warm: np.ndarray
    measured: np.ndarray


@dataclass(frozen=True)
class History:
    """A stretch long enough to fill the last cache, as rows of (first word, step, count, times it ran).

    The rows from `warm` on are measured. They stand for `accesses` accesses of the run.
    """

    rows: np.ndarray
    warm: int
    accesses: int


@dataclass(frozen=True)
class Compiled:
    """What the compiler made of a kernel on the arrays as given.

    It is `vectorised` if any loop is, and `reorders` if it may add in any order. `arithmetic` is the
    kernel's own, in additions for each access.
    """

    vectorised: bool = False
    reorders: bool = False
    arithmetic: float = 0.0


@dataclass(frozen=True)
class CpuTrace:
    """`arrays` names the arrays by their number in the words. `whole` is the run, if it is short.

    The `windows` are spread evenly over the run, and `spares` lie in the phases that those might miss.
    `probes` has a few words from each of very many moments.
    """

    arrays: tuple[str, ...]
    accesses: int
    windows: tuple[Window, ...]
    spares: tuple[Window, ...]
    probes: np.ndarray
    histories: tuple[History, ...] = ()
    whole: np.ndarray | None = None
    compiled: Compiled = Compiled()
    lines: tuple[str, ...] = ()  # the `file:line` of each site


@dataclass(frozen=True)
class Blocks:
    """Consecutive requests of the warps of consecutive blocks in one launch.

    `words[block, warp, request, lane]` is -1 where a lane is idle. Each warp's first `warm` only fill the
    caches. The others stand for `scale` times as many, in so many `launches` of `grid` blocks each.
    """

    words: np.ndarray
    scale: float
    grid: int
    warm: int = 0
    launches: int = 1

    @property
    def counted(self) -> np.ndarray:
        return self.words[:, :, self.warm :]

    @cached_property
    def requests(self) -> float:
        """Those that it stands for."""
        return self.scale * int((self.counted >= 0).any(axis=3).sum())


@dataclass(frozen=True)
class GpuTrace:
    """`samples` have the requests to global memory. The traces of the first release have no `sites`."""

    arrays: tuple[str, ...]
    samples: tuple[Blocks, ...]
    shared: tuple[Blocks, ...] = ()
    sites: tuple[Site, ...] = ()


@dataclass(frozen=True)
class GpuRecording:
    """What a search needs of a GPU, as a NumPy archive.

    `identity` says which kernels and shapes the traces belong to, and `builds` how those were compiled.
    `plain` says why some buffers must stay as they are. `shared` describes each call's buffers in shared
    memory, by place. `axes` has those of the flat buffers. An archive may lack these four.
    """

    traces: list[GpuTrace]
    identity: str
    builds: str
    plain: dict[str, str]
    shared: list[dict[str, Any]]
    axes: Mapping[str, Sequence[str]] = field(default_factory=dict)

    def save(self, path: Path) -> None:
        facts = {"identity": self.identity, "builds": self.builds, "plain": json.dumps(self.plain)}
        facts |= {"shared": json.dumps(self.shared), "axes": json.dumps(self.axes)}
        entries = {name: np.array(value) for name, value in (facts | {"version": GPU_TRACE_VERSION}).items()}
        for n, trace in enumerate(self.traces):
            entries[f"arrays{n}"] = np.array(trace.arrays)
            entries[f"sites{n}"] = np.array(json.dumps(trace.sites))
            for kind, samples in (("", trace.samples), ("shared_", trace.shared)):
                entries[f"{kind}launches{n}"] = np.array(
                    [(one.scale, one.grid, one.warm, one.launches) for one in samples]
                )
                # Differences between neighbouring lanes compress far better than the words do.
                entries |= {f"{kind}words{n}_{m}": np.diff(s.words, prepend=0) for m, s in enumerate(samples)}
        buffer = io.BytesIO()
        with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
            for name, array in entries.items():
                with archive.open(f"{name}.npy", "w") as file:
                    np.save(file, array)
        write_atomically(path, buffer.getvalue())

    @classmethod
    def load(cls, path: Path, identity: str, builds: str, code_since: int = 1) -> "GpuRecording":
        """Refuses one that was made for another `identity` or other `builds`.

        An identity ends in a digest of the code, after "; ". Versions before `code_since` had another digest.
        """
        try:
            with np.load(path, allow_pickle=False) as archive:
                version = int(archive["version"])
                count = sum(name.startswith("arrays") for name in archive.files)
                saved = cls(
                    [_trace_in(archive, n) for n in range(count)],
                    str(archive["identity"]),
                    str(archive.get("builds", builds)),
                    dict(json.loads(str(archive.get("plain", "{}")))),
                    list(json.loads(str(archive.get("shared", "[]")))),
                )
        except _DAMAGE as error:
            raise InputError(
                f"Cannot read {path}: {error}. Pass the folder of a run made on a GPU."
            ) from error
        if not 1 <= version <= GPU_TRACE_VERSION:
            raise InputError(f"{path} has trace format {version}. Upgrade layoutevo to read it.")
        has_same_arrays = saved.identity.rpartition("; ")[0] == identity.rpartition("; ")[0]
        if saved.identity != identity and not (has_same_arrays and version < code_since):
            raise InputError(
                f"{path} was recorded for {saved.identity}, not for {identity}. Pass the same options."
            )
        if saved.builds != builds:
            raise InputError(f"{path} was recorded with other compiler options. Use those, or record anew.")
        return saved


def saved_axes(path: Path) -> dict[str, tuple[str, ...]]:
    """`GpuRecording.load` says what is wrong with an archive that cannot be read."""
    with suppress(*_DAMAGE, AttributeError), np.load(path, allow_pickle=False) as archive:
        return {name: (*map(str, one),) for name, one in json.loads(str(archive.get("axes", "{}"))).items()}
    return {}


def _trace_in(archive: Mapping[str, np.ndarray], n: int) -> GpuTrace:
    def samples(kind: str) -> tuple[Blocks, ...]:
        return tuple(
            Blocks(np.cumsum(archive[f"{kind}words{n}_{m}"], axis=3), float(scale), *map(int, others))
            for m, (scale, *others) in enumerate(archive.get(f"{kind}launches{n}", ()))
        )

    sites = tuple(Site(*one) for one in json.loads(str(archive.get(f"sites{n}", "[]"))))
    return GpuTrace(tuple(archive[f"arrays{n}"].tolist()), samples(""), samples("shared_"), sites)
