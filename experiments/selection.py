"""The whole loop against its seeds alone and against hill climbing from them, on measured time.

    PYTHONPATH=FOLDER python -m experiments.selection [--only NAME ...]

Hill climbing changes one gene of the leader at a time: one array's layout, or one rewrite without the layouts
that follow it. Its seeds hold no rewrite together with layouts. Each method is a default run, and their
recommendations are then timed in turns.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import geometric_mean
from typing import Any
from unittest.mock import patch

import numpy as np
import typer

import layoutevo as le
from experiments.harness import OUT, application, in_turns, remembered, table
from experiments.outside.kernels import KERNELS
from layoutevo.backends.registry import open_runner
from layoutevo.candidate import EVOLVED, Candidate
from layoutevo.measure.bench import Bench
from layoutevo.pipeline.selection import Selection
from layoutevo.pipeline.sources import program_of
from layoutevo.program.rewrite import combined
from layoutevo.search.genes import Genes
from layoutevo.search.genetic import Evolution

NAMES = ("crout", "transpose", "adi", "rotate", "dtw", "algotom-vertical", "xrspatial-convolve")
_ROUNDS = 7


def _single_changes(genes: Genes, parent: Candidate) -> Iterator[Candidate]:
    for one in genes.alleles:
        yield Candidate(EVOLVED, parent.plan, rewrites=combined([*parent.rewrites, one.rewrite]))
        yield from (replace(parent, plan=parent.plan | {name: to}) for name, to in one.follows.items())


def _rewrites_alone(genes: Genes) -> Sequence[Candidate]:
    return [Candidate(EVOLVED, {}, rewrites=(one.rewrite,)) for one in genes.alleles]


_NO_POPULATION = (Evolution, "is_fertile", False)
METHODS: dict[str, list[tuple[Any, str, Any]]] = {
    "seeds alone": [_NO_POPULATION, (Selection, "_breed_from_the_fastest", lambda selection: None)],
    "hill climbing": [
        _NO_POPULATION,
        (Evolution, "breed", lambda *_: []),
        (Genes, "guesses", _rewrites_alone),
        (Genes, "mutants", _single_changes),
        (Genes, "crossed", lambda genes, rng, mother, father: mother),
    ],
    "whole loop": [],
}


def _gains(name: str) -> list[float]:
    call = KERNELS[name](np.random.default_rng(0)) if name in KERNELS else None
    winners = {"given": Candidate("", {})}
    for method, changes in METHODS.items():
        with ExitStack() as stack:
            for change in changes:
                stack.enter_context(patch.object(*change))
            result = (
                le.evolve(call.kernel, call.args, progress=False) if call else le.evolve(name, progress=False)
            )
        winners[method] = result.recommended
    program = program_of(call.kernel, call.args, None) if call else application(name)
    bench = Bench(open_runner(program, True, 600))

    def timing(one: Candidate) -> float:
        return bench.sample(one.plan, one.rewrites)[0]

    given, *others = in_turns({key: partial(timing, one) for key, one in winners.items()}, _ROUNDS).values()
    return [given / one for one in others]


def main(only: list[str] | None = None, out: Path = OUT / "selection") -> None:
    gains = {name: remembered(out / f"{name}.json", partial(_gains, name)) for name in only or NAMES}
    means = [*map(geometric_mean, zip(*gains.values()))]
    print(
        table(
            ["kernel", *METHODS], [*((name, *row) for name, row in gains.items()), ("geometric mean", *means)]
        )
    )


if __name__ == "__main__":
    typer.run(main)
