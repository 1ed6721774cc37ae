"""How well fitness ranks measured speed among plans that differ in their rewrites and in their layouts.

    PYTHONPATH=FOLDER python -m experiments.genes [--only NAME ...] [--points notebooks/gene-points.json]

None of the kernels had a part in fitting the simulation's weights. The estimate for new loops was shaped on
other plans of the first group. The fitness is the one before any timing.
"""

import json
import random
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import typer

import layoutevo as le
from experiments.harness import OUT, remembered, spearman, table
from experiments.outside.draws import KERNELS
from experiments.samples import random_plans, steady
from layoutevo.backends.interface import Unusable
from layoutevo.candidate import GUESS, Candidate
from layoutevo.pipeline.selection import Selection

GROUPS = {
    "shaped the estimate": (
        *("biquad", "backproject", "algotom-vertical", "algotom-correlation", "sigpy-blocks", "tslearn-dtw"),
        *("xrspatial-convolve", "xrspatial-mean", "quantecon-gth", "quantecon-simulate"),
    ),
    # The other outside kernels that get a gain.
    "left out of every fit": (
        *("abacus-tidal", "pylops-spread", "pysheds-flowdir", "pysheds-accumulation", "sigpy-gridding"),
        *("pyts-recurrence", "pyts-markov", "pyts-rocket"),
    ),
}
_PLANS, _ROUNDS, _SEED = 16, 4, 1


class _Drawn(Exception):
    """Ends a run once its plans are timed."""


def _drawn(selection: Selection) -> list[Candidate]:
    """The arrays as given, the guesses, and each of those with random layouts for none or for some arrays."""
    program, rng = selection.race.bench.program, random.Random(_SEED)
    guesses = [Candidate(GUESS, {}), *selection.genes.guesses()]
    plans = random_plans(selection.evolution.space, program, _PLANS, _SEED)
    others = [replace(one, plan={}) for one in guesses]
    for plan in plans:
        one = rng.choice(guesses)
        names = rng.sample(sorted(plan), rng.randint(min(len(plan), 1), len(plan)))
        others.append(replace(one, plan=one.plan | {name: plan[name] for name in names}))
    pool = [replace(one, plan=program.changes(one.plan)) for one in guesses + others]
    given, *rest = {one.key: one for one in pool if selection.evolution.space.allows(one.plan)}.values()
    return [given, *rng.sample(rest, min(len(rest), _PLANS - 1))]


def _time_the_drawn(selection: Selection, *_: Any) -> None:
    bench, usable = selection.race.bench, []
    for one in map(selection.scored, _drawn(selection)):
        try:
            bench.sample(one.plan, one.rewrites)
        except Unusable:
            continue
        usable.append(one)
    rng, seconds, turns = np.random.default_rng(0), *np.zeros((2, len(usable), _ROUNDS))
    for number in range(_ROUNDS):
        for turn, n in enumerate(rng.permutation(len(usable)), number * len(usable)):
            seconds[n, number], turns[n, number] = bench.sample(usable[n].plan, usable[n].rewrites)[0], turn
    halves = map(steady, np.array_split(seconds, 2, 1), np.array_split(turns, 2, 1))
    raise _Drawn(
        {
            "fitness": [one.fitness for one in usable],
            "seconds": steady(seconds, turns).tolist(),
            "kinds": [" and ".join(_kinds(one)) or "as given" for one in usable],
            "with themselves": spearman(*halves),
        }
    )


def _kinds(one: Candidate) -> list[str]:
    return ["layout"] * bool(one.plan) + [*dict.fromkeys(str(rewrite.kind) for rewrite in one.rewrites)]


def _points(name: str) -> dict[str, Any]:
    call = KERNELS[name](np.random.default_rng(0)) if name in KERNELS else None
    try:
        with patch.object(Selection, "run", _time_the_drawn):
            le.evolve(*((call.kernel, call.args) if call else (name,)), budget=3000, progress=False)
    except _Drawn as drawn:
        return drawn.args[0]
    raise RuntimeError(f"{name} has no plans to choose from")


def main(only: list[str] | None = None, out: Path = OUT / "genes", points: Path | None = None) -> None:
    found, rows = {}, list[tuple[Any, ...]]()
    for group, names in GROUPS.items():
        figures = []
        for name in (one for one in names if not only or one in only):
            one = found[name] = remembered(out / f"{name}.json", partial(_points, name))
            figures.append((-spearman(one["fitness"], one["seconds"]), one["with themselves"]))
            rows.append((name, len(one["fitness"]), *figures[-1]))
        rows += [(f"mean, {group}", "", *np.mean(figures, axis=0).tolist())] if figures else []
    print(table(["kernel", "plans", "fitness with speed", "timings with themselves"], rows))
    if points:
        points.write_text(json.dumps(found) + "\n")


if __name__ == "__main__":
    typer.run(main)
