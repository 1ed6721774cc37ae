"""The options that several commands have."""

from typing import Annotated

from typer import Argument, Option

Source = Annotated[str, Argument(metavar="RESULT", help="A run folder, a result file, or a catalogue name.")]
Shapes = Annotated[
    list[str] | None, Option("--shape", help="A built-in's shape: 2048x2048, or 2048. Repeat it for several.")
]
Dtype = Annotated[
    str | None, Option("--dtype", help="A built-in's element type: float32 (default) or float64.")
]
Machine = Annotated[str | None, Option("--machine", help="host (default), haswell, zen3, h100 or FILE.yaml.")]
Device = Annotated[str | None, Option("--device", help="cpu or gpu.")]
Model = Annotated[str | None, Option("--model", help="The fitness model: default or paper.")]
Inputs = Annotated[
    list[str] | None,
    Option(
        "--inputs",
        help="The function in FILE.py that returns the arguments, if not inputs(). Repeat it for several.",
    ),
]
Trace = Annotated[
    str | None, Option("--trace", help="Take the GPU trace from this run folder, so that no GPU is needed.")
]
Axes = Annotated[
    list[str] | None, Option("--axes", help="The axes of a flat buffer, slowest first: A=ny,nx. Repeat it.")
]
Json = Annotated[bool, Option("--json", help="Print one JSON document.")]
Force = Annotated[bool, Option("--force", help="Replace the file if it exists.")]
SharedMem = Annotated[
    int | None, Option(help="Bytes of dynamic shared memory for a GPU kernel, unless inputs() gives them.")
]
Module = Annotated[
    str | None, Option("-m", metavar="MODULE", help="Run this module or package, as `python -m` does.")
]
StopAfterCalls = Annotated[int | None, Option(help="End a script after so many numba calls.")]
InPlace = Annotated[
    bool, Option("--in-place", help="Let your code write its real files, in each of its runs.")
]


def axes_of(options: list[str] | None) -> dict[str, str]:
    """The text for each buffer."""
    return {name.strip(): text for name, _, text in (one.partition("=") for one in options or ())}
