"""On a GPU: kernels that take their extents at run time, against kernels with constant ones.

python -m experiments.gpu_extents
"""

from typing import Annotated

import typer

from experiments.harness import application, in_turns, table
from layoutevo import load
from layoutevo.backends.gpu.runner import GpuRunner
from layoutevo.backends.gpu.trial import GpuTrial
from layoutevo.backends.registry import open_runner
from layoutevo.layout import Plan
from layoutevo.result.loading import catalogue

_LIMIT = 60  # seconds for one call
_ROUNDS = 5


def _seconds(runner: GpuRunner, plan: Plan) -> dict[str, float]:
    step = runner.program.steps[0]
    arguments = runner.arguments(step, plan)
    kinds = {"constant": True, "run time": False}
    code = runner.code(step)
    trials = {
        key: GpuTrial(code.laid_out(arguments, {}, kinds[key]), code.launches, arguments, _LIMIT)
        for key in kinds
    }
    return in_turns({key: trial.call for key, trial in trials.items()}, _ROUNDS)


def main(names: Annotated[list[str] | None, typer.Argument()] = None) -> None:
    """For the built-ins that switch on an H100, at the catalogue's sizes and in its layouts."""
    rows = []
    for name in names or [entry.removesuffix("/h100") for entry in catalogue() if entry.endswith("/h100")]:
        result = load(f"{name}/h100")
        if plan := result.recommended.plan:
            runner = open_runner(application(name, None, "gpu"), True, _LIMIT)
            assert isinstance(runner, GpuRunner)
            given, tuned = _seconds(runner, {}), _seconds(runner, plan)
            costs = [times["run time"] / times["constant"] for times in (given, tuned)]
            rows.append((name, *costs, *(given[key] / tuned[key] for key in given)))
    costs_header = ["run time / constant, as given", "run time / constant, tuned"]
    print(table(["application", *costs_header, "gain, constant", "gain, run time"], rows))


if __name__ == "__main__":
    typer.run(main)
