"""Reproduce the three results of Swatman et al. (ICPE 2024): correlation, evolution and measured speed-up.

DATA is a copy of their archive (doi:10.5281/zenodo.10567243). Finished steps are kept in --out, so
the same command carries on after an interruption. --quick runs each step small, and needs no DATA.
"""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import pandas as pd
import typer

import layoutevo as le
from experiments.harness import OUT, application, command, model_digest, remembered, spearman, table
from layoutevo.applications import PAPER, canonical_name
from layoutevo.backends.registry import open_runner
from layoutevo.digests import digest
from layoutevo.files import write_atomically
from layoutevo.machine import find_machine
from layoutevo.measure.bench import Bench
from layoutevo.pipeline.access_patterns import Habits
from layoutevo.pipeline.scoring import plans_for
from layoutevo.pipeline.space import build_space
from layoutevo.result.settings import Settings
from layoutevo.search.operators import random_chromosome
from layoutevo.search.randomness import Randomness
from layoutevo.simulate.simulators import MODELS, simulators_for
from layoutevo.simulate.workers import Workers

CPUS = {"haswell": "Intel_Xeon_E5-2660_v3", "zen3": "AMD_EPYC_7413"}
SEARCH_SHAPES = dict(zip(PAPER, ("2048",) * 4 + ("32768", "4096", "4096", "1024x512x512")))
STEPS = ("exact", "correlation", "evolution", "sampling", "confirmation", "speedup")
_RANKING_ROWS = 40


def _shape(chromosome: str) -> str:
    return "x".join(map(str, le.Layout.parse(chromosome).shape))


def _fitness(
    name: str, shape: str, machine: str, models: list[str], layouts: list[str], fidelity: int
) -> dict[str, Any]:
    """Sampled fitness under each model, from one trace."""
    target, spec = open_runner(application(name, shape), False, 600), find_machine(machine)
    trace, found = simulators_for(target, spec, models[0], 600)[0].trace, {}
    plans = [target.program.changes(plan) for plan in plans_for(target.program, layouts)]
    for model in models:
        start = time.monotonic()
        with Workers([MODELS[model](trace, target.program.buffers, spec)]) as workers:
            estimates = [one[0] for _, one in sorted(workers.estimates(plans, fidelity))]
        each = (time.monotonic() - start) / len(plans)
        found[model] = {
            "fitness": [1 / e.cost for e in estimates],
            "error": [e.error for e in estimates],
            "each": each,
        }
    return found


def _exactly(name: str, shape: str, machine: str, layouts: list[str]) -> list[float]:
    return [
        one.fitness
        for one in le.score(name, layouts=layouts, shape=shape, machine=machine, model="paper", exact=True)
    ]


@dataclass
class Reproduction:
    """With no `data`, problems are small, and our own timings stand in for the published ones."""

    data: Path | None
    out: Path
    budget: float

    @property
    def problems(self) -> list[tuple[str, str]]:
        return [(name, machine) for name in PAPER for machine in CPUS] if self.data else [("mm-ijk", "zen3")]

    def shape(self, name: str) -> str:
        return SEARCH_SHAPES[name] if self.data else "128"

    def published(self, pattern: str, name: str) -> pd.DataFrame:
        assert self.data
        for path in self.data.rglob(pattern):
            rows = pd.read_csv(path).rename(columns={"individual": "layout"})
            names = (
                rows["pattern"] if "pattern" in rows else pd.Series(path.name.partition("-")[0], rows.index)
            )
            if len(chosen := rows[names.map(canonical_name) == name]):
                return chosen
        raise typer.BadParameter(f"{self.data} has no file {pattern} for {name}.")

    def validation(self, name: str, machine: str) -> pd.DataFrame:
        if self.data:
            return self.published(f"bench_fitness_output_{CPUS[machine]}.csv", name)
        return pd.DataFrame(self.kept("validation", name, machine, partial(self._own_timings, name, machine)))

    def _own_timings(self, name: str, machine: str) -> dict[str, Any]:
        target = open_runner(application(name, self.shape(name)), True, 60)
        space = build_space(target.analysis, find_machine(machine), Settings(family="paper"), Habits())
        plans = [space.plan(random_chromosome(Randomness(seed), space)) for seed in range(6)]
        bench = Bench(target)
        seconds = [bench.sample(plan)[0] for plan in [{}, *plans]][1:]
        return {"layout": [str(next(iter(p.values()))) for p in plans], "runtime": [s * 1e9 for s in seconds]}

    def ranking(self, name: str, machine: str) -> pd.DataFrame:
        """The winner, and rows from the whole of the published ranking."""
        rows = self.published(f"*-{CPUS[machine]}-ranking.csv", name)
        return rows.iloc[np.linspace(0, len(rows) - 1, _RANKING_ROWS).astype(int)]

    def kept(self, step: str, name: str, machine: str, compute: Any, layouts: Sequence[str] = ()) -> Any:
        """Figures for `layouts` are kept apart, since a new search may have another winner."""
        which = f"-{digest(layouts)[:8]}" if layouts else ""
        return remembered(self.out / f"{step}-{name}-{machine}{which}.json", compute)

    def exact(self) -> str:
        rows = []
        for name, machine in self.problems if self.data else ():
            given = self.validation(name, machine).head(20 if name == "himeno" else 3)
            layouts = [*given.layout]
            ours = self.kept(
                "exact", name, machine, partial(_exactly, name, _shape(layouts[0]), machine, layouts)
            )
            rows.append(
                (
                    name,
                    machine,
                    len(ours),
                    f"{abs(ours / given.fitness - 1).max():.1e}",
                    spearman(ours, given.fitness),
                )
            )
        return table(["application", "machine", "rows", "largest relative difference", "Spearman"], rows)

    def correlation(self) -> str:
        rows: list[Any] = []
        for name, machine in self.problems:
            given = self.validation(name, machine)
            layouts, seconds = [*given.layout], given.runtime / 1e9
            ours = self.kept(
                f"correlation-{model_digest()}",
                name,
                machine,
                partial(_fitness, name, _shape(layouts[0]), machine, ["paper", "default"], layouts, 1),
            )
            fitness = [
                given.get("fitness", ours["paper"]["fitness"]),
                ours["paper"]["fitness"],
                ours["default"]["fitness"],
            ]
            rows.append((name, machine, *(spearman(one, -seconds) for one in fitness)))
            le.plots.correlation(fitness[2], [*seconds], f"{name}, {machine}").savefig(
                self.out / f"correlation-{name}-{machine}.png"
            )
        machines = dict.fromkeys(row[1] for row in rows)
        means = [
            ("mean", m, *np.mean([row[2:] for row in rows if row[1] == m], axis=0).tolist()) for m in machines
        ]
        return table(
            ["application", "machine", "published fitness", "--model paper", "default model"], [*rows, *means]
        )

    def search(self, name: str, machine: str) -> dict[str, Any]:
        def run() -> dict[str, Any]:
            folder = self.out / f"run-{name}-{machine}-{time.time_ns()}"
            options = ["--family", "paper", "--model", "paper", "--budget", self.budget, "--out", folder]
            return command("evolve", name, "--shape", self.shape(name), "--machine", machine, *options)

        found = self.kept("search", name, machine, run)
        return found | {"winner": [*found["output"]["layouts"].values()][-1]}

    def rescored(self, step: str, name: str, machine: str, layouts: list[str]) -> dict[str, Any]:
        """At the highest sampled fidelity."""
        compute = partial(_fitness, name, self.shape(name), machine, ["paper"], layouts, 2)
        return self.kept(step, name, machine, compute, layouts)["paper"]

    def evolution(self) -> str:
        rows = []
        for name, machine in self.problems:
            found = self.search(name, machine)
            rival = self.ranking(name, machine).layout.iloc[0] if self.data else "C"
            ours, theirs = self.rescored("winners", name, machine, [found["winner"], rival])["fitness"]
            rows.append(
                (
                    name,
                    machine,
                    round(found["seconds"]),
                    found["gib"],
                    found["output"]["evaluations"],
                    f"{ours / theirs:.3f}",
                )
            )
            figure = le.plots.generations(le.load(found["output"]["folder"]))
            figure.axes[0].set_title(f"{name}, {machine}", fontsize=10)
            figure.savefig(self.out / f"evolution-{name}-{machine}.png")
        return table(
            ["application", "machine", "seconds", "GiB", "layouts scored", "fitness / published winner's"],
            rows,
        )

    def sampling(self) -> str:
        rows = []
        for name, machine in self.problems if self.data else ():
            published = self.ranking(name, machine)
            ours, given = (
                self.rescored("ranking", name, machine, [*published.layout]),
                published.fitness.to_numpy(),
            )
            errors = abs(ours["fitness"] / given - 1)
            shares = (np.median(errors), np.percentile(errors, 95), np.mean(errors <= ours["error"]))
            rows.append(
                (
                    name,
                    machine,
                    *(f"{share:.1%}" for share in shares),
                    f"{spearman(ours['fitness'], given):.3f}",
                    ours["each"],
                )
            )
        return table(
            [
                "application",
                "machine",
                "median error",
                "95th percentile",
                "within the stated error",
                "Spearman",
                "seconds a layout",
            ],
            rows,
        )

    def confirmation(self) -> str:
        """Exact replay of our winners where that takes minutes, not hours. Their fitness is exact already."""
        rows = []
        for name, machine in (("mm-ijk", "haswell"), ("jacobi2d", "zen3")) if self.data else ():
            winner, theirs = self.search(name, machine)["winner"], self.ranking(name, machine).fitness.iloc[0]
            compute = partial(_exactly, name, self.shape(name), machine, [winner])
            (ours,) = self.kept("confirmed", name, machine, compute, [winner])
            rows.append(
                (name, machine, f"`{winner}`", f"{ours:.5f}", f"{theirs:.5f}", f"{ours / theirs:.3f}")
            )
        return table(
            ["application", "machine", "our winner", "exact fitness", "published winner's", "ratio"], rows
        )

    def speedup(self) -> str:
        """Winners for Zen 3 on this machine, at the sizes that they were evolved for."""
        rows = []
        for name in ("mm-ijk", "mmt-ikj", "cholesky", "crout") if self.data else ("mm-ijk",):
            layouts = ["C", "C+16", self.search(name, "zen3")["winner"]]
            layouts += [self.ranking(name, "zen3").layout.iloc[0]] if self.data else ["morton"]
            given, *others = self.kept("speedup", name, "host", partial(self._timed, name, layouts), layouts)
            rows.append((name, given, *(given / seconds for seconds in others)))
        frame = pd.DataFrame(
            rows,
            columns=[
                "application",
                "C order (s)",
                "padded rows",
                "our winner",
                "published winner" if self.data else "Morton",
            ],
        )
        axes = (
            frame.set_index("application")
            .iloc[:, 1:]
            .plot.bar(ylabel="speed-up over C order (×)", rot=0, colormap="cividis")
        )
        axes.axhline(1, color="black", linestyle=":", linewidth=1)
        axes.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=3, frameon=False)
        axes.figure.savefig(self.out / "speedup.png")
        return table([*frame.columns], rows)

    def _timed(self, name: str, layouts: list[str]) -> list[float]:
        target = open_runner(application(name, self.shape(name)), True, 3600)
        bench = Bench(target)
        return [bench.sample(target.program.changes(plan))[0] for plan in plans_for(target.program, layouts)]


def main(
    data: Annotated[Path | None, typer.Argument()] = None,
    quick: bool = False,
    step: Annotated[list[str] | None, typer.Option(help=", ".join(STEPS))] = None,
    out: Path = OUT / "paper",
    budget: float = 60,
) -> None:
    if not (data or quick) or set(step or ()) - set(STEPS):
        raise typer.BadParameter(f"Give DATA or --quick, and steps among: {', '.join(STEPS)}.")
    work = Reproduction(None, out / "quick", 4) if quick else Reproduction(data, out, budget)
    for name in step or (("correlation", "evolution", "speedup") if quick else STEPS):
        text = getattr(work, name)()
        write_atomically(work.out / f"{name}.md", text + "\n")
        print(f"## {name}\n\n{text}\n", flush=True)


if __name__ == "__main__":
    typer.run(main)
