"""Groups of fields, merged arrays and skews, beside the obvious fixes by hand.

    python -m experiments.forms builtins [NAME ...] [--device gpu]
    python -m experiments.forms program [--device gpu]

Each recommendation is timed again, in turns with the arrays as given and the fix. Results are saved, and a
second run with the same options reads them.
"""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

import layoutevo as le
from experiments import forms_program
from experiments.forms_by_hand import FIXES, fixed_builtin
from experiments.harness import OUT, in_turns, remembered, seconds, table
from layoutevo.applications import builtin
from layoutevo.backends.registry import backend_on, open_runner
from layoutevo.layout import Plan, Shape, format_shape, parse_shape
from layoutevo.pipeline.binding import from_builtins, from_calls
from layoutevo.program import Builtin, Origin, Program

app = typer.Typer()
Timer = Callable[[], float]
ROUNDS = 11
PARTICLES = {"cpu": 2_000_000, "gpu": 8_000_000}  # 192 and 768 MB, which is far more than the caches hold
CHECKED_SHAPES = {"nbody": (300,), "push": (13, 11, 17), "align": (150, 141)}


def _cpu_timer(calls: Sequence[le.Call]) -> Timer:
    return partial(seconds, lambda: [call.kernel(*call.args) for call in calls])


def _gpu_timer(program: Program, plan: Plan) -> Timer:
    """By CUDA events. Every side is compiled with its extents as constants."""
    runner = open_runner(program, True, 60)
    trials = [runner.prepare(step, plan) for step in program.steps]
    return lambda: sum(trial.call() for trial in trials)


def _as_program(name: str, application: Builtin, shape: Shape, device: Any) -> Program:
    return from_builtins([(name, application, shape, 1.0)], backend_on(device), Origin((name,), shape=shape))


def check_fix(name: str, device: Any) -> None:
    """A fix must give the answer of the built-in's reference."""
    shape = CHECKED_SHAPES[name]
    inputs = builtin(name).inputs(shape)
    expected = FIXES[name].convert(*(inputs | builtin(name).reference(*inputs.values())).values())
    program = _as_program(name, fixed_builtin(name, shape), shape, device)
    trial = open_runner(program, True, 60).prepare(program.steps[0], {})
    trial.call()
    for key, wanted in expected.items():
        found = trial.arguments[key]
        found = found.get() if device == "gpu" else found
        np.testing.assert_allclose(found, wanted, rtol=0, atol=2e-4 * abs(wanted).max(), err_msg=key)


def _summary(result: le.Result, timers: dict[str, Timer]) -> dict[str, Any]:
    plan = result.recommended.plan
    return {
        "machine": result.machine.name,
        "verdict": result.verdict,
        "claimed": result.speedup,
        "search_seconds": result.seconds,
        "layouts": {name: str(layout) for name, layout in plan.items()},
        "overhead": max((layout.overhead for layout in plan.values()), default=1.0),
        "seconds": in_turns(timers, ROUNDS),
    }


def _measure_builtin(name: str, device: Any, shape: Shape, budget: float, seed: int) -> dict[str, Any]:
    check_fix(name, device)
    result = le.evolve(name, shape=shape, device=device, budget=budget, seed=seed, progress=False)
    given, fixed = builtin(name), fixed_builtin(name, shape)
    if device == "gpu":
        timers = {
            "given": _gpu_timer(_as_program(name, given, shape, device), {}),
            "evolved": _gpu_timer(_as_program(name, given, shape, device), result.recommended.plan),
            "by hand": _gpu_timer(_as_program(name, fixed, shape, device), {}),
        }
    else:
        calls = {
            "given": le.Call(given.kernel, [*given.inputs(shape).values()]),
            "evolved": le.Call(result.wrap(given.kernel), result.pack(*given.inputs(shape).values())),
            "by hand": le.Call(fixed.kernel, [*fixed.inputs(shape).values()]),
        }
        timers = {side: _cpu_timer([call]) for side, call in calls.items()}
    return _summary(result, timers)


def _measure_program(device: Any, count: int, budget: float, seed: int) -> dict[str, Any]:
    P, N = forms_program.inputs(count)
    on_records, by_field = (forms_program.calls(device, P, N, split) for split in (False, True))
    result = le.evolve(on_records, budget=budget, seed=seed, progress=False)
    if device == "gpu":
        timers = {
            "all records": _gpu_timer(from_calls(on_records), {}),
            "all fields": _gpu_timer(from_calls(by_field), {}),
            "evolved": _gpu_timer(from_calls(on_records), result.recommended.plan),
        }
    else:
        packed = forms_program.calls(device, *result.pack_for(forms_program.weigh, P, N))
        timers = {
            "all records": _cpu_timer(on_records),
            "all fields": _cpu_timer(by_field),
            "evolved": _cpu_timer([le.Call(result.wrap(call.kernel), call.args) for call in packed]),
        }
    return _summary(result, timers)


def _layouts(row: dict[str, Any]) -> str:
    """Arrays with one layout are listed together. A bar would end the table's cell."""
    texts = row["layouts"]
    owners = {text: ", ".join(name for name in texts if texts[name] == text) for text in texts.values()}
    return "; ".join(f"{names}: `{text}`" for text, names in owners.items()).replace("|", r"\|") or "as given"


def _checked(device: str) -> str:
    if device not in PARTICLES:
        raise typer.BadParameter("The device is cpu or gpu.")
    return device


Device = Annotated[str, typer.Option(callback=_checked)]


@app.command()
def builtins(
    names: Annotated[list[str] | None, typer.Argument()] = None,
    device: Device = "cpu",
    shape: str | None = None,
    budget: float = 30,
    seed: int = 0,
    out: Path = OUT / "forms",
) -> None:
    """The gain of the recommendation and of the fix by hand, for nbody, push and align."""
    rows = []
    for name in names or FIXES:
        given = builtin(name)
        extents = given.fitted(parse_shape(shape or (given.shape if device == "cpu" else given.gpu_shape)))
        path = out / f"{name}-{device}-{'x'.join(map(str, extents))}-{budget:g}s-{seed}.json"
        row = remembered(path, partial(_measure_builtin, name, device, extents, budget, seed))
        before, evolved, by_hand = (row["seconds"][side] for side in ("given", "evolved", "by hand"))
        gains = (row["claimed"], before / evolved, FIXES[name].words, before / by_hand, by_hand / evolved)
        rows.append((name, format_shape(extents), 1e3 * before, _layouts(row), row["overhead"], *gains))
    heads = ["claimed", "repeated", "fix by hand", "its gain", "ours / the fix's"]
    print(table(["application", "shape", "ms as given", "layouts", "memory", *heads], rows))


@app.command()
def program(
    device: Device = "cpu",
    particles: int | None = None,
    budget: float = 60,
    seed: int = 0,
    out: Path = OUT / "forms",
) -> None:
    """The evolved grouping beside all records and all fields, for four kernels on one wide record."""
    count = particles or PARTICLES[device]
    path = out / f"program-{device}-{count}-{budget:g}s-{seed}.json"
    row = remembered(path, partial(_measure_program, device, count, budget, seed))
    times = row["seconds"]
    rows = [(side, 1e3 * time, time / times["evolved"]) for side, time in times.items()]
    print(table(["storage", "ms for a step", "time / the evolved"], rows))
    print(f"\n{row['verdict']}, claimed {row['claimed']:.2f}×: {_layouts(row)}")


if __name__ == "__main__":
    app()
