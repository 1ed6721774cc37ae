"""The words and numbers of a result, the same in the terminal, on the page and in a notebook."""

import math
from collections import Counter
from collections.abc import Hashable
from statistics import median
from typing import NamedTuple

from layoutevo.backends.registry import backend_named
from layoutevo.candidate import EVOLVED, Candidate
from layoutevo.layout import format_shape
from layoutevo.measure.comparison import Comparison
from layoutevo.measure.statistics import LEAST_GAIN
from layoutevo.program import Buffer
from layoutevo.report.causes import UNEXPLAINED
from layoutevo.report.devices import words_for
from layoutevo.report.numbers import duration
from layoutevo.report.reasons import reasons
from layoutevo.report.remarks import failure_of, notes, status_of, untried
from layoutevo.report.verdict import validation_sentence
from layoutevo.result.conflicts import conflict_evidence
from layoutevo.result.record import Record
from layoutevo.result.script import ScriptRuns

_EVOLVED_ROWS, _MOST_BASELINES = 4, 30  # a run has far fewer baselines; a file may claim any number


class Row(NamedTuple):
    """A row of the table. `ties` counts the plans that are folded into it."""

    candidate: Candidate
    label: str
    ties: int = 0


def title(record: Record) -> str:
    return f"{with_its_size(record.name, record.arrays)}, on {record.machine.name}"


def with_its_size(name: str, arrays: dict[str, Buffer]) -> str:
    """A program's name, with the shape and the elements of its largest array."""
    if not (largest := max(arrays.values(), key=lambda array: array.nbytes, default=None)):
        return name
    return f"{name}, {format_shape(largest.shape)} {'records' if largest.fields else largest.dtype}"


def rows(record: Record) -> list[Row]:
    """The best of each baseline, the winner, and the best few other evolved plans, which get numbers.

    An evolved plan that ties with a row above it, or with the winner, is folded into that row.
    """
    given, *others = record.candidates
    winner = record.challenger
    others.sort(
        key=lambda row: (row is not winner, row.time if row.seconds else math.inf, -(row.fitness or 0))
    )
    best = {row.label: row for row in reversed(others)}
    labels = dict.fromkeys(row.label for row in record.candidates[1:] if row.label != EVOLVED)
    shown, evolved = [best[label] for label in [*labels][:_MOST_BASELINES]], list[Candidate]()
    folded: Counter[Hashable] = Counter()
    for row in [row for row in others if row.label == EVOLVED]:
        if row is not winner and (tied := next((one for one in (winner, *evolved) if _ties(one, row)), None)):
            folded[tied.key] += 1
        elif len(evolved) < _EVOLVED_ROWS:
            evolved.append(row)
    return [
        *(Row(row, row.label, folded[row.key]) for row in (given, *shown)),
        *(Row(row, f"{EVOLVED} {number}", folded[row.key]) for number, row in enumerate(evolved, 1)),
    ]


def _ties(one: Candidate, other: Candidate) -> bool:
    """Within 3%, or within each other's intervals. A plan that was not timed is judged by its fitness."""
    if one.obstacle or other.obstacle or one.eligible != other.eligible:
        return False
    if one.speedup and other.speedup:
        a, b = one.speedup, other.speedup
        return (a.low <= b.value <= a.high and b.low <= a.value <= b.high) or _is_close(a.value, b.value)
    return not (one.seconds or other.seconds) and _is_close(one.fitness or 1, other.fitness or 1)


def _is_close(a: float, b: float) -> bool:
    return max(a, b) <= LEAST_GAIN * min(a, b)


def why(record: Record) -> list[str]:
    """What follows the verdict first: its causes, each change's share of a gain, and a bred plan's age."""
    causes = reasons(record)
    lines, is_simulated_well = (
        [one.sentence for one in causes],
        all(one.kind != UNEXPLAINED for one in causes),
    )
    is_known = record.shares and (record.shares.timed or is_simulated_well)
    if record.shares and is_known and len(record.shares.parts) > 1 and record.recommended.is_change:
        parts = ", ".join(f"{name} {share:.0%}" for name, share in record.shares.parts.items())
        lines.append(f"Shares of the gain, by {'timing' if record.shares.timed else 'simulation'}: {parts}.")
    if (winner := record.recommended).is_change and winner.label == EVOLVED and winner.generation is not None:
        lines.append(f"The search bred this plan in generation {winner.generation}.")
    return lines


def is_chosen(record: Record, row: Candidate) -> bool:
    return row.key == record.recommended.key


def layout_lines(record: Record, row: Candidate) -> list[str]:
    """A line for each distinct layout of a row, after the names of the arrays that have it."""
    names: dict[str, list[str]] = {}
    for name, layout in (row.plan or {name: record.arrays[name].layout for name in record.tuned}).items():
        has_gaps = not row.plan and not record.arrays[name].dense
        names.setdefault(layout.words + ", with gaps" * has_gaps, []).append(name)
    lines = [f"{', '.join(arrays)}: {words}" for words, arrays in names.items()]
    return lines + [one.words for one in row.rewrites]


def headers(record: Record) -> list[str]:
    """Of the columns that follow the layout."""
    return ["memory", "fitness", *["time", "speed-up (95%)"] * (record.verdict != "simulated")]


def cells(record: Record, shown: Row) -> list[str]:
    row = shown.candidate
    remark = status_of(row) or f"{shown.ties} more tie{'s' * (shown.ties == 1)}" * bool(shown.ties)
    error = " (estimated)" if row.rewrites else f" ±{row.fitness_error or 0:.0%}"
    return [
        f"{row.overhead:.2f}×",
        f"{row.fitness:.4g}{error}" if row.fitness else "",
        duration(_time_of(record, row)) if row.seconds else "",
        "; ".join(filter(None, [str(row.speedup or ""), remark])),
    ][: len(headers(record))]


def _time_of(record: Record, row: Candidate) -> float:
    """As its speed-up has it, which is corrected for drift."""
    given = record.candidates[0]
    return given.time / row.speedup.value if row.speedup and given.seconds else row.time


def proof_lines(proof: Comparison) -> list[str]:
    lines = [f"Outputs were compared with the original's {proof.check}."]
    if proof.break_even:
        calls = "1 call" if proof.break_even == 1 else f"{proof.break_even:,} calls"
        lines.append(
            f"Packing takes {duration(proof.pack_seconds)} and unpacking "
            f"{duration(proof.unpack_seconds)}: it pays after {calls}."
        )
    if len(proof.sizes) > 1:
        lines += [f"At {format_shape(s.shape)}: {s.speedup}{', a loss' * s.is_loss}" for s in proof.sizes]
    if len(proof.kernels) > len(proof.sizes):
        lines += [f"{kernel.name} (weight {kernel.weight:g}): {kernel.speedup}" for kernel in proof.kernels]
    return lines


def validation_lines(layouts: dict[str, str] | None, proof: Comparison) -> list[str]:
    """There are no `layouts` if the result changes nothing."""
    given, changed = (duration(median(seconds)) for seconds in (proof.given, proof.changed))
    if layouts is None:
        return [f"Keep your layout: the result changes no array. One call takes {given}."]
    return [
        "; ".join(f"{name}: {text}" for name, text in layouts.items()),
        f"{changed} against {given} as given: {proof.speedup}. {validation_sentence(proof)}",
        *proof_lines(proof),
    ]


def details(record: Record) -> list[str]:
    """What follows the verdict."""
    return [
        *(_script_lines(record, record.script) if record.script else _kernel_lines(record)),
        *_conflict_lines(record),
        *_coalescing_lines(record),
        *(() if record.verdict == "undecided" else untried(record)),
        *notes(record),
    ]


def _kernel_lines(record: Record) -> list[str]:
    """Why the recommended plan has no patch is said with the advice."""
    failed = [
        failure_of(record, patch)
        for patch in ([] if record.offered else record.patches)
        if patch.row != record.chosen and not (patch.proof and patch.proof.shows_gain)
    ]
    lines = proof_lines(record.proof) if record.proof else []
    if record.with_packing and not record.with_packing.shows_gain:
        lines.append(f"With packing on each call it runs at {record.with_packing.speedup}, which is no gain.")
    return [*lines, *dict.fromkeys(failed)]


def _script_lines(record: Record, script: ScriptRuns) -> list[str]:
    if script.hot_share is not None:
        return []
    subject = "work on whole arrays" if backend_named(record.backend).only_strides else "kernels"
    lines = [f"The script ran {script.runs} times. The table is for its {subject} alone."]
    patch = record.script_patch
    if patch and (proof := patch.proof) and proof.given and proof.changed:
        before, after = (duration(median(seconds)) for seconds in (proof.given, proof.changed))
        pairs = f"{len(proof.given)} pairs" if len(proof.given) > 1 else "one pair"
        lines.append(f"A run took {before} as it is and {after} patched, in {pairs}.")
    if patch and patch.proof and patch.is_offered:
        lines.append(
            f"The kernels' results agreed {patch.proof.check}, and so did what it printed and wrote."
        )
        if script.calls is not None:
            lines.append("What the script does after that call was never run with the patch.")
    return lines


def _conflict_lines(record: Record) -> list[str]:
    if not words_for(record.machine).has_conflicts or not (evidence := conflict_evidence(record)):
        return []
    facts = []
    if evidence.padding_gain is not None:
        facts.append(f"padding alone gives {evidence.padding_gain:.2f}×")
    if evidence.conflict_share is not None:
        facts.append(f"{evidence.conflict_share:.0%} of the simulated misses that it removes are conflicts")
    if not evidence.is_cure:
        return []
    return [
        f"The gain is {'mostly' if evidence.by_timing else 'partly'} a cure for cache conflicts at this size "
        f"({'; '.join(facts)}), so it may not carry. Validate it at your other sizes."
    ]


def _coalescing_lines(record: Record) -> list[str]:
    """For a result without counts by line."""
    if not record.before or not record.after or record.before.lines:
        return []
    return [
        f"{old.array}: {old.sectors_per_request:.1f} → {new.sectors_per_request:.1f} sectors a request, "
        f"{old.active_lanes:.0%} → {new.active_lanes:.0%} of lanes active"
        for old, new in zip(record.before.coalescing, record.after.coalescing)
    ]
