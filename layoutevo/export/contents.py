"""What every export holds, and the templates that it goes through."""

from dataclasses import dataclass
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from layoutevo.export.text import identifiers, quoted
from layoutevo.layout import Layout
from layoutevo.layout.source import EXTENT_NAMES, INDEX_NAMES
from layoutevo.program.rewrite import RewriteKind, without_kind
from layoutevo.result.record import Record
from layoutevo.version import VERSION

TEMPLATES = Environment(
    loader=FileSystemLoader(Path(__file__).parent),
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
)


@dataclass(frozen=True)
class ExportedArray:
    """`id` is its name as an identifier. `changed` says whether its layout differs from the one given."""

    id: str
    name: str
    layout: Layout
    dtype: str
    changed: bool

    @property
    def indices(self) -> tuple[str, ...]:
        return INDEX_NAMES[: len(self.layout.shape)]

    @property
    def extents(self) -> tuple[str, ...]:
        return EXTENT_NAMES[: len(self.layout.shape)]

    @property
    def summary(self) -> str:
        shape = "x".join(map(str, self.layout.shape))
        words = self.layout.describe().replace("×", "x")
        return f"{quoted(self.name)}, {shape} {self.dtype}, layout {self.layout}: {words}"


def exported_arrays(result: Record) -> list[ExportedArray]:
    changed, ids = result.candidates[result.chosen].layouts, identifiers(result.layouts)
    return [
        ExportedArray(ids[name], name, layout, result.arrays[name].dtype, name in changed)
        for name, layout in result.layouts.items()
    ]


def header_lines(result: Record) -> list[str]:
    """The opening comment: what was tuned, and what was gained."""
    gain = "none measured: this is a simulated result"
    if speedup := result.interval:
        gain = f"{speedup.value:.2f}x measured (95% interval {speedup.low:.2f} to {speedup.high:.2f})"
    elif result.verdict != "simulated" and not result.recommended.is_change:
        gain = "none: these are the layouts as given"
    return [
        f"Array layouts, exported by layoutevo {VERSION}.",
        "They serve any extents, and were tuned for the kernel, shapes, dtypes and machine below.",
        f"Kernel:  {quoted(result.name)}",
        f"Machine: {quoted(result.machine.name)}",
        f"Gain:    {gain}",
        *(f"Array:   {array.summary}" for array in exported_arrays(result)),
        *[f"Block:   {result.block}, which the gain needs"] * bool(result.block),
        *(
            f"Code:    {quoted(one.words)}, which the gain needs"
            for one in without_kind(result.rewrites, RewriteKind.BLOCK)
        ),
    ]
