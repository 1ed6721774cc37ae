"""What a launch costs from Python, with and without a wrapper: python -m experiments.gpu_launches"""

import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

import layoutevo as le
from layoutevo.cuda.library import cupy
from tests.support import made_up_result

SOURCE = """extern "C" __global__ void scale(const float* A, float* B, int m, int n) {
    int i = blockIdx.x, j = blockIdx.y * blockDim.x + threadIdx.x;
    if (i < m && j < n) B[i * n + j] = 2 * A[i * n + j];
}"""
_LAUNCHES, _ROUNDS = 200, 7


def microseconds(launch: Callable[[], Any]) -> float:
    rounds = []
    for _ in range(_ROUNDS):
        start = time.perf_counter()
        for _ in range(_LAUNCHES):
            launch()
        cupy().cuda.Device().synchronize()
        rounds.append(time.perf_counter() - start)
    return 1e6 * min(rounds) / _LAUNCHES


def main() -> None:
    cp = cupy()
    kernel = cp.RawKernel(SOURCE, "scale")
    for n in (128, 4096):
        args = cp.ones((n, n), "f4"), cp.zeros((n, n), "f4"), np.int32(n), np.int32(n)
        plan = dict.fromkeys("AB", le.Layout.parse("C+32", (n, n)))
        switch = replace(made_up_result(plan, "scale", parameters=("A", "B", "m", "n")), backend="cuda_c")
        keep = replace(switch, chosen=0)
        calls = {
            "the kernel itself": (kernel, args),
            "after keep, packed": (keep.wrap(kernel), keep.pack(*args)),
            "padded rows, packed": (switch.wrap(kernel), switch.pack(*args)),
            "padded rows, plain arrays": (switch.wrap(kernel), args),
        }
        for label, (function, given) in calls.items():
            print(f"{n}², {label}: {microseconds(partial(function, (n, n // 128), (128,), given)):.1f} µs")


if __name__ == "__main__":
    main()
