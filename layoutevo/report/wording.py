"""The words and numbers of a result, the same in the terminal, on the page and in a notebook."""

import statistics
from dataclasses import dataclass

from layoutevo.layout import Plan, format_shape
from layoutevo.layout.words import describe
from layoutevo.result.model import Result
from layoutevo.result.parts import EVOLVED, Candidate, Proof

_EVOLVED_ROWS = 4


@dataclass(frozen=True)
class Row:
    candidate: Candidate
    label: str
    layouts: list[str]
    chosen: bool

    @property
    def cells(self) -> list[str]:
        """Memory, fitness, time and speed-up."""
        row = self.candidate
        return [
            f"{row.overhead:.2f}×",
            f"{row.fitness:.4g} ±{row.fitness_error or 0:.0%}" if row.fitness else "",
            duration(statistics.median(row.seconds)) if row.seconds else "",
            "; ".join(filter(None, [str(row.speedup or ""), row.remark])),
        ]


def duration(seconds: float) -> str:
    return (
        f"{seconds:.3g} s"
        if seconds >= 1
        else f"{seconds * 1e3:.3g} ms"
        if seconds >= 1e-3
        else f"{seconds * 1e6:.3g} µs"
    )


def title(result: Result) -> str:
    largest = max(result.arrays.values(), key=lambda array: array.nbytes, default=None)
    size = f", {format_shape(largest.shape)} {largest.dtype}" if largest else ""
    return f"{result.name}{size}, on {result.machine.name}"


def plan_words(plan: Plan) -> list[str]:
    """A line for each distinct layout, after the names of the arrays that have it."""
    names: dict[str, list[str]] = {}
    for name, layout in plan.items():
        names.setdefault(describe(layout.simplified()), []).append(name)
    return [f"{', '.join(arrays)}: {words}" for words, arrays in names.items()]


def rows(result: Result) -> list[Row]:
    """The baselines, the winner, and the best few of the other evolved plans."""
    winner = result.proof.challenger if result.proof else result.chosen

    def rank(n: int) -> tuple[bool, float]:
        row = result.candidates[n]
        return n != winner, statistics.median(row.seconds) if row.seconds else 1e9 - (row.fitness or 0)

    order = sorted(range(1, len(result.candidates)), key=rank)
    shown = [0]
    for label in dict.fromkeys([*(row.label for row in result.candidates if row.label != EVOLVED), EVOLVED]):
        shown += [n for n in order if result.candidates[n].label == label][
            : _EVOLVED_ROWS if label == EVOLVED else 1
        ]
    table, evolved = [], 0
    for n in shown:
        row = result.candidates[n]
        evolved += row.label == EVOLVED
        plan = result.plan(row) or {name: result.arrays[name].layout for name in result.tuned}
        label = f"{row.label} {evolved}" if row.label == EVOLVED else row.label
        table.append(Row(row, label, plan_words(plan), n == result.chosen))
    return table


def proof_lines(proof: Proof) -> list[str]:
    lines = [f"Outputs were compared with the original's {proof.check}."]
    if proof.break_even is not None:
        calls = "1 call" if proof.break_even == 1 else f"{proof.break_even:,} calls"
        lines.append(
            f"Packing takes {duration(proof.pack_seconds)} and unpacking "
            f"{duration(proof.unpack_seconds)}: it pays after {calls}."
        )
    if len(proof.kernels) > 1:
        lines += [f"{kernel.name} (weight {kernel.weight:g}): {kernel.speedup}" for kernel in proof.kernels]
    return lines


def coalescing_lines(result: Result) -> list[str]:
    if not result.before or not result.after:
        return []
    return [
        f"{old.array}: {old.sectors_per_request:.1f} → {new.sectors_per_request:.1f} sectors a request, "
        f"{old.active_lanes:.0%} → {new.active_lanes:.0%} of lanes active"
        for old, new in zip(result.before.coalescing, result.after.coalescing)
    ]


def details(result: Result) -> list[str]:
    """What follows the verdict."""
    return [*(proof_lines(result.proof) if result.proof else ()), *coalescing_lines(result), *result.notes]
