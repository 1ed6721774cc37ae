"""What the experiments share: results that survive an interruption, tables, and timing in turns."""

import json
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from layoutevo import simulate
from layoutevo.digests import digest
from layoutevo.files import write_atomically
from layoutevo.layout import parse_shape
from layoutevo.pipeline.sources import load_program
from layoutevo.program import Origin, Program
from layoutevo.program.model import Device

OUT = Path("experiments/out")


def remembered(path: Path, compute: Callable[[], Any]) -> Any:
    """The JSON value saved at `path`, computed first if it is not there. This is how experiments resume."""
    if not path.exists():
        write_atomically(path, json.dumps(compute()))
        print(f"wrote {path}", file=sys.stderr, flush=True)
    return json.loads(path.read_text())


def model_digest() -> str:
    """For the names of simulated figures, so that those of an earlier model are not resumed."""
    return digest(path.read_text() for path in sorted(Path(simulate.__path__[0]).rglob("*.py")))[:8]


def table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    """A Markdown table."""
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(
        "| " + " | ".join(f"{c:.2f}" if isinstance(c, float) else str(c) for c in line) + " |"
        for line in lines
    )


def application(name: str, shape: str | None = None, device: Device = "cpu") -> Program:
    return load_program(Origin((name,), shape=parse_shape(shape) if shape else None), device)


def spearman(a: Sequence[float] | np.ndarray, b: Sequence[float] | np.ndarray) -> float:
    from scipy.stats import spearmanr

    return float(spearmanr(a, b).statistic)


def seconds(work: Callable[[], Any]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def in_turns(timers: Mapping[str, Callable[[], float]], rounds: int = 9) -> dict[str, float]:
    """The median of each timer over interleaved rounds, after one round of warm-up."""
    times = [[timer() for timer in timers.values()] for _ in range(rounds + 1)]
    return dict(zip(timers, np.median(times[1:], axis=0).tolist()))


def command(*arguments: Any) -> dict[str, Any]:
    """Run the command line as a user would. Gives its JSON, its wall time and its peak memory in GiB."""
    start, peak = time.monotonic(), 0
    line = [sys.executable, "-m", "layoutevo", *map(str, arguments), "--json"]
    process = subprocess.Popen(line, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    while True:
        try:
            output, errors = process.communicate(timeout=0.2)
            break
        except subprocess.TimeoutExpired:
            peak = max(peak, _resident(process.pid))
    if process.returncode:
        raise RuntimeError(f"{' '.join(line)} failed:\n{errors}")
    return {"output": json.loads(output), "seconds": time.monotonic() - start, "gib": peak / 2**30}


def _resident(pid: int) -> int:
    try:
        parent = psutil.Process(pid)
        return sum(process.memory_info().rss for process in [parent, *parent.children()])
    except psutil.Error:
        return 0
