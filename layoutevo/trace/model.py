"""What is kept of a run. Nothing here grows with the run's length."""

import io
import zipfile
import zlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from layoutevo.errors import InputError
from layoutevo.files import write_atomically

GPU_TRACE_VERSION = 1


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

    runs: np.ndarray
    warm: int
    accesses: int


@dataclass(frozen=True)
class CpuTrace:
    """`arrays` names the arrays by their number in the words. `whole` is the run, if it is short."""

    arrays: tuple[str, ...]
    accesses: int
    windows: tuple[Window, ...]
    histories: tuple[History, ...] = ()
    whole: np.ndarray | None = None
    vectorised: bool = False


@dataclass(frozen=True)
class Blocks:
    """The first requests of the warps of consecutive blocks in one launch.

    `words[block, warp, request, lane]` is -1 where a lane is idle. The launches that this sample
    stands for make `scale` times as many requests, and have `grid` blocks each.
    """

    words: np.ndarray
    scale: float
    grid: int


@dataclass(frozen=True)
class GpuTrace:
    arrays: tuple[str, ...]
    samples: tuple[Blocks, ...]


def save_gpu_traces(path: Path, traces: list[GpuTrace], identity: str) -> None:
    """Write traces as a NumPy archive. `identity` says which kernels and shapes they belong to."""
    entries = {"version": np.array(GPU_TRACE_VERSION), "identity": np.array(identity)}
    for n, trace in enumerate(traces):
        entries[f"arrays{n}"] = np.array(trace.arrays)
        entries[f"launches{n}"] = np.array([(sample.scale, sample.grid) for sample in trace.samples])
        # Differences between neighbouring lanes compress far better than the words do.
        entries |= {f"words{n}_{m}": np.diff(s.words, prepend=0) for m, s in enumerate(trace.samples)}
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for name, array in entries.items():
            with archive.open(f"{name}.npy", "w") as file:
                np.save(file, array)
    write_atomically(path, buffer.getvalue())


def load_gpu_traces(path: Path, identity: str) -> list[GpuTrace]:
    try:
        with np.load(path, allow_pickle=False) as archive:
            version, saved = int(archive["version"]), str(archive["identity"])
            traces = [
                GpuTrace(
                    tuple(archive[f"arrays{n}"].tolist()),
                    tuple(
                        Blocks(np.cumsum(archive[f"words{n}_{m}"], axis=3), float(scale), int(grid))
                        for m, (scale, grid) in enumerate(archive[f"launches{n}"])
                    ),
                )
                for n in range(sum(name.startswith("arrays") for name in archive.files))
            ]
    except (OSError, ValueError, KeyError, EOFError, TypeError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"Cannot read {path}: {error}. Pass the folder of a run made on a GPU.") from error
    if version != GPU_TRACE_VERSION:
        raise InputError(f"{path} has trace format {version}. Upgrade layoutevo to read it.")
    if saved != identity:
        raise InputError(f"{path} was recorded for {saved}, not for {identity}. Pass the same options.")
    return traces
