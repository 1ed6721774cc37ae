"""Each built-in's patch on the CPU, applied with `patch` and timed in a plain script against the original.

    python -m experiments.patches [NAME...]

The script imports the two files and runs the lines that the result prints. The patches stay in
`experiments/out/patches`, to be read.
"""

import json
import shutil
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import layoutevo as le
from experiments.harness import OUT, command, remembered, table
from layoutevo.applications import NAMES
from layoutevo.result.patch import Patch

_FOLDER = OUT / "patches"
_SCRIPT = """
import json, runpy, sys, time
import numpy as np

old, new = (runpy.run_path(path) for path in sys.argv[1:3])
app = old["APP"]


def prepared(module, lines):
    scope = module | app.inputs(app.shape, "float32")
    call = next(n for n, line in enumerate(lines) if line.startswith("kernel"))
    exec("\\n".join(lines[:call]), scope)
    return scope, compile(lines[call], "call", "exec"), "\\n".join(lines[call + 1 :])


def seconds(module, lines):
    scope, call, unpacking = prepared(module, lines)
    start = time.perf_counter()
    exec(call, scope)
    end = time.perf_counter()
    exec(unpacking, scope)
    return end - start, [scope[name] for name in names]


def fields(array):
    return [array[name] for name in array.dtype.names or ()] or [array]


names = [*app.arrays(app.shape)]
sides = (old, [f"kernel({', '.join(names)})"]), (new, sys.argv[3:])
(_, before), (_, after) = (seconds(*side) for side in sides)
pairs = [pair for a, b in zip(before, after) for pair in zip(fields(a), fields(b))]
same = all(a.tobytes() == b.tobytes() for a, b in pairs)
close = all(np.allclose(a, b, 1e-4, 1e-6) for a, b in pairs)
del before, after, pairs
ratios, start = [], time.monotonic()
while len(ratios) < 3 or (len(ratios) < 15 and time.monotonic() < start + 4):
    ratios.append(seconds(*sides[0])[0] / seconds(*sides[1])[0])
bits = "same" if same else "close" if close else "WRONG"
print(json.dumps({"gain": float(np.median(ratios)), "bits": bits}))
"""


def repeated(name: str, patch: Patch, usage: tuple[str, ...]) -> dict[str, Any]:
    original = Path(patch.folder, f"{name.replace('-', '_')}.py")
    with tempfile.TemporaryDirectory() as folder:
        copy = shutil.copy(original, folder)
        subprocess.run(["patch", "-sp1"], input=patch.content, cwd=folder, check=True)
        line = [sys.executable, "-c", _SCRIPT, str(original), copy, *usage]
        return json.loads(subprocess.run(line, stdout=subprocess.PIPE, check=True).stdout)


def row(name: str) -> list[Any]:
    run = remembered(_FOLDER / f"{name}.json", partial(command, "evolve", name, "--out", _FOLDER / name))
    result = le.load(_FOLDER / name)
    cells = [name, round(run["seconds"]), result.speedup if result.verdict == "switch" else result.verdict]
    patch = next((one for one in result.patches if one.is_offered and one.proof), None)
    if not (patch and patch.proof):
        return [*cells, "; ".join(str(one.obstacle or one.speedup) for one in result.patches), *[""] * 5]
    claimed = (patch.with_packing or patch.proof).speedup.value
    again = remembered(_FOLDER / f"{name}.repeated.json", partial(repeated, name, patch, patch.usage))
    by_name = [claimed if patch.with_packing else "", again["gain"], again["gain"] / claimed]
    return [*cells, patch.proof.speedup.value, *by_name, again["bits"], len(patch.text.splitlines())]


def main(names: list[str]) -> None:
    rows = [row(name) for name in names or NAMES]
    header = [
        "application",
        "seconds",
        "wrap",
        "patch",
        "by its own name",
        "repeated",
        "of the claim",
        "bits",
    ]
    print(table([*header, "lines"], rows))
    print(f"The median wait is {median(one[1] for one in rows)} s.")


if __name__ == "__main__":
    main(sys.argv[1:])
