"""The gain from huge pages and reuse, through `wrap` and through the patch, beside a fix by hand.

python -m experiments.placement [NAME ...]
"""

import importlib.util
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import layoutevo as le
from experiments.harness import in_turns, table
from experiments.placement import kernels

SHAPE = 3600, 3600  # 49 MiB of float32
ROUNDS = 11
HEADER = "kernel", "call, ms", "seconds", "placement", "claimed", "wrap", "patch", "by hand"


def loaded(path: Path) -> Any:
    spec: Any = importlib.util.spec_from_file_location(path.stem, path)
    module = sys.modules[path.stem] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def seconds(function: Callable[..., Any], a: np.ndarray, b: np.ndarray, work: np.ndarray) -> float:
    work[:] = b
    start = time.perf_counter()
    function(a, work)
    return time.perf_counter() - start


def measure(name: str, folder: Path) -> list[Any]:
    a, b, work, spare = (np.random.default_rng(seed).random(SHAPE, np.float32) for seed in range(4))
    path = Path(shutil.copy(kernels.__file__, folder))
    kernel, start = getattr(loaded(path), name), time.perf_counter()
    result = le.evolve(kernel, (a, b), progress=False)
    row = [round(time.perf_counter() - start), "".join(one.value for one in result.rewrites), result.speedup]
    calls = {"plain": kernel, "wrap": result.wrap(kernel), "by hand": kernels.by_hand(spare)[name]}
    outputs = [(calls[one](a, copy := b.copy()), copy) for one in ("plain", "wrap")]
    if result.patch:
        subprocess.run(["patch", "-s", path], input=result.patch, text=True, check=True)
        calls["patch"] = getattr(loaded(path), name)
        outputs.append((calls["patch"](a, copy := b.copy()), copy))
    np.testing.assert_equal(outputs[1:], outputs[:-1])
    times = in_turns({label: partial(seconds, one, a, b, work) for label, one in calls.items()}, ROUNDS)
    gains = [times["plain"] / times[one] if one in times else "none" for one in HEADER[-3:]]
    return [name, round(1000 * times["plain"]), *row, *gains]


def main() -> None:
    print(table(HEADER, []))
    for name in sys.argv[1:] or kernels.by_hand(np.empty(0)):
        with tempfile.TemporaryDirectory() as folder:
            print(table(HEADER, [measure(name, Path(folder))]).splitlines()[-1], flush=True)


if __name__ == "__main__":
    main()
