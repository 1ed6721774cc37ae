"""One outside kernel: tune it, repeat the gain in a plain loop, and try every mix of C and F order."""

import inspect
import time
from collections.abc import Callable, Sequence
from itertools import product
from typing import Any

import numpy as np
from numba.core.errors import NumbaError

import layoutevo as le
from experiments.harness import in_turns
from experiments.outside.kernels import Outside

# Enough to rank the orders. The best is then timed afresh, so that luck in this round cannot count.
SCREENING_ROUNDS = 3
FINAL_ROUNDS = 11
# Sums that run in another order, under fastmath or over an F-order array, differ by about this much.
ROUNDING = 1e-4


class Trial:
    """A function and its arguments. Each call starts from the same values, as some kernels use them up."""

    def __init__(self, function: Callable[..., Any], args: Sequence[Any], originals: Sequence[Any]) -> None:
        self.function, self.args, self.originals = function, args, originals
        self.returned: Any = None

    def seconds(self) -> float:
        for argument, original in zip(self.args, self.originals):
            if isinstance(original, np.ndarray):
                argument[...] = original
        self.returned = None
        start = time.perf_counter()
        self.returned = self.function(*self.args)
        return time.perf_counter() - start

    def outputs(self) -> list[np.ndarray]:
        """What one call returns, and what it leaves in its arrays."""
        self.seconds()
        returned = self.returned if isinstance(self.returned, tuple) else (self.returned,)
        arrays = [one for one, original in zip(self.args, self.originals) if isinstance(original, np.ndarray)]
        return [np.array(value) for value in (*returned, *arrays) if value is not None]


def copies(args: Sequence[Any], in_f_order: Sequence[int] | None = None) -> list[Any]:
    """In the orders as given, or else with just these positions in F order."""
    orders: list[Any] = ["K" if in_f_order is None else "CF"[n in in_f_order] for n in range(len(args))]
    return [
        value.copy(order) if isinstance(value, np.ndarray) else value for value, order in zip(args, orders)
    ]


def agreement(expected: list[np.ndarray], found: list[np.ndarray]) -> str:
    if [(a.shape, a.dtype) for a in expected] != [(a.shape, a.dtype) for a in found]:
        return "different"
    unequal = [(a, b) for a, b in zip(expected, found) if a.tobytes() != b.tobytes()]
    if not unequal:
        return "identical"
    close = all(
        a.dtype.kind in "fc" and np.allclose(b, a, ROUNDING, ROUNDING * np.nanmedian(abs(a)), equal_nan=True)
        for a, b in unequal
    )
    return "to rounding" if close else "different"


def f_ordered(args: Sequence[Any]) -> tuple[int, ...]:
    return tuple(n for n, value in enumerate(args) if isinstance(value, np.ndarray) and np.isfortran(value))


def best_orders(call: Outside, plain: Trial, expected: list[np.ndarray]) -> tuple[int, ...]:
    """The positions of the arguments that are in F order in the fastest mix that keeps the answer."""
    grids = [n for n, value in enumerate(call.args) if isinstance(value, np.ndarray) and value.ndim > 1]
    gains: dict[tuple[int, ...], float] = {f_ordered(call.args): 1.0}
    for choice in product((False, True), repeat=len(grids)):
        in_f_order = tuple(n for n, chosen in zip(grids, choice) if chosen)
        if in_f_order in gains:
            continue
        trial = Trial(call.kernel, copies(call.args, in_f_order), call.args)
        try:
            if agreement(expected, trial.outputs()) == "different":
                continue
        except (TypeError, NumbaError):  # A signature or an operation that needs C order.
            continue
        times = in_turns({"plain": plain.seconds, "mix": trial.seconds}, SCREENING_ROUNDS)
        gains[in_f_order] = times["plain"] / times["mix"]
    return max(gains, key=gains.__getitem__)


def measure(call: Outside, budget: float) -> dict[str, Any]:
    # Tuning comes first, so that its time includes the first compilation, as a user's would.
    start = time.perf_counter()
    result = le.evolve(call.kernel, call.args, budget=budget, progress=False)
    seconds_to_verdict = time.perf_counter() - start

    plain = Trial(call.kernel, copies(call.args), call.args)
    tuned = Trial(result.wrap(call.kernel), result.pack(*copies(call.args)), call.args)
    expected = plain.outputs()
    answer = agreement(expected, tuned.outputs())
    in_f_order = best_orders(call, plain, expected)
    ordered = Trial(call.kernel, copies(call.args, in_f_order), call.args)
    times = in_turns(
        {"plain": plain.seconds, "tuned": tuned.seconds, "ordered": ordered.seconds}, FINAL_ROUNDS
    )

    is_reordered = in_f_order != f_ordered(call.args)
    parameters = list(inspect.signature(call.kernel.py_func).parameters)
    reached = {name.rpartition(".")[2] for name in result.tuned}
    return {
        "call_seconds": times["plain"],
        "tuned": list(result.tuned),
        "hot": list(call.hot),
        "missed": [name for name in call.hot if name not in reached],
        "notes": [*result.untried, *result.notes],
        "verdict": result.verdict,
        "sentence": result.sentence,
        "layouts": {name: str(layout) for name, layout in result.layouts.items()},
        "seconds": seconds_to_verdict,
        "claimed": result.speedup or 1.0,
        "repeated": times["plain"] / times["tuned"],
        "answer": answer,
        "f_order": [parameters[n] for n in in_f_order],
        "brute_force": max(times["plain"] / times["ordered"], 1.0) if is_reordered else 1.0,
    }
