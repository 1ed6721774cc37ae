"""The words and numbers of a result, the same in the terminal, on the page and in a notebook."""

import math
from collections import Counter
from collections.abc import Hashable
from dataclasses import replace
from itertools import count
from statistics import median

from layoutevo.candidate import EVOLVED, Candidate
from layoutevo.layout import format_shape
from layoutevo.measure.proof import Proof
from layoutevo.measure.statistics import LEAST_GAIN, clears
from layoutevo.report.causes import UNEXPLAINED
from layoutevo.report.numpy_code import numpy_lines
from layoutevo.report.reasons import reasons
from layoutevo.result.conflicts import conflict_evidence
from layoutevo.result.record import Record
from layoutevo.result.script import ScriptFinding

_EVOLVED_ROWS = 4


def duration(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:.3g} s"
    return f"{seconds * 1e3:.3g} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.3g} µs"


def title(record: Record) -> str:
    largest = max(record.arrays.values(), key=lambda array: array.nbytes, default=None)
    elements = largest and ("records" if largest.fields else largest.dtype)
    size = f", {format_shape(largest.shape)} {elements}" if largest else ""
    return f"{record.name}{size}, on {record.machine.name}"


def rows(record: Record) -> list[Candidate]:
    """The best of each baseline, the winner, and the best few other evolved plans, which get numbers.

    An evolved plan that ties with a row above it, or with the winner, is folded into that row.
    """
    given, *others = record.candidates
    winner = record.challenger
    others.sort(
        key=lambda row: (row is not winner, row.time if row.seconds else math.inf, -(row.fitness or 0))
    )
    labels = dict.fromkeys(row.label for row in record.candidates[1:] if row.label != EVOLVED)
    shown = [next(row for row in others if row.label == label) for label in labels]
    folded: Counter[Hashable] = Counter()
    for row in [row for row in others if row.label == EVOLVED]:
        rivals = [one for one in (winner, *shown) if one is winner or one.label == EVOLVED]
        if row is not winner and (tied := next((one for one in rivals if _ties(one, row)), None)):
            folded[tied.key] += 1
        elif sum(one.label == EVOLVED for one in shown) < _EVOLVED_ROWS:
            shown.append(row)
    numbers = count(1)
    return [given] + [
        replace(
            row,
            label=f"{EVOLVED} {next(numbers)}" if row.label == EVOLVED else row.label,
            remark=row.remark
            or f"{folded[row.key]} more tie{'s' * (folded[row.key] == 1)}" * (row.key in folded),
        )
        for row in shown
    ]


def _ties(one: Candidate, other: Candidate) -> bool:
    """Within 3%, or within each other's intervals. A plan that was not timed is judged by its fitness."""
    if one.remark or other.remark or one.eligible != other.eligible:
        return False
    if one.speedup and other.speedup:
        a, b = one.speedup, other.speedup
        return (a.low <= b.value <= a.high and b.low <= a.value <= b.high) or _is_close(a.value, b.value)
    return not (one.seconds or other.seconds) and _is_close(one.fitness or 1, other.fitness or 1)


def _is_close(a: float, b: float) -> bool:
    return max(a, b) <= LEAST_GAIN * min(a, b)


def why(record: Record) -> list[str]:
    """What follows the verdict first: its causes, and each change's share of a gain."""
    causes = reasons(record)
    lines, is_simulated_well = (
        [one.sentence for one in causes],
        all(one.kind != UNEXPLAINED for one in causes),
    )
    is_known = record.shares and (record.shares.timed or is_simulated_well)
    if record.shares and is_known and len(record.shares.parts) > 1 and record.recommended.is_change:
        parts = ", ".join(f"{name} {share:.0%}" for name, share in record.shares.parts.items())
        lines.append(f"Shares of the gain, by {'timing' if record.shares.timed else 'simulation'}: {parts}.")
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
    return lines + [f"block {format_shape(row.block)}"] * bool(row.block)


def headers(record: Record) -> list[str]:
    """Of the columns that follow the layout."""
    return ["memory", "fitness", *["time", "speed-up (95%)"] * (record.verdict != "simulated")]


def cells(record: Record, row: Candidate) -> list[str]:
    remark = row.remark or ("" if row.eligible else "not eligible")
    return [
        f"{row.overhead:.2f}×",
        f"{row.fitness:.4g} ±{row.fitness_error or 0:.0%}" if row.fitness else "",
        duration(row.time) if row.seconds else "",
        "; ".join(filter(None, [str(row.speedup or ""), remark])),
    ][: len(headers(record))]


def proof_lines(proof: Proof) -> list[str]:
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


def details(record: Record) -> list[str]:
    """What follows the verdict."""
    return [
        *(
            _script_lines(record.script)
            if record.script
            else proof_lines(record.proof)
            if record.proof
            else ()
        ),
        *_conflict_lines(record),
        *_coalescing_lines(record),
        *(sentence for sentence, code in numpy_advice(record) if not code),
        *_shared_lines(record),
        *(() if record.verdict == "undecided" else record.untried),
        *record.notes,
    ]


def numpy_advice(record: Record) -> list[tuple[str, list[str]]]:
    """Sentences on the best plans that NumPy itself can express, with lines of Python for those that hold."""
    if record.script:
        return [("The patch makes these edits:", record.script.edits.splitlines())] * bool(
            record.script.edits
        )
    library = "CuPy" if record.machine.gpu else "NumPy"
    if not record.for_numpy:
        none = f"No layout that {library} can express was proved faster than the arrays as given."
        return [(none, [])] if record.verdict == "switch" and not record.shared_edit else []
    subjects = (f"The best layout that {library} can express", "The best in plain C or F order")
    return [_advice(record, row, subject) for row, subject in zip(record.for_numpy, subjects)]


def _advice(record: Record, row: Candidate, subject: str) -> tuple[str, list[str]]:
    trial, code = record.plain_trial(row), numpy_lines(record, row.plan)
    code += [f"block = {row.block}  # with the grid that goes with it"] * bool(row.block)
    if not trial:
        gain = f" is {row.speedup} as fast when packed" if row.speedup else ", in simulation"
        return f"{subject}{gain}. This code was not run:", code
    if trial.speedup and trial.gains:
        # An allocation cannot be edited for a trial, so it is packed there.
        allocates = any(record.arrays[name].site for name in row.plan) and not row.is_contiguous
        caveat = ", though an edited allocation may gain less than the packed one" * allocates
        caveat += " (too few or too noisy timings to prove that)" * (not clears(trial.speedup))
        return f"{subject} is {trial.speedup} as fast in plain arrays{caveat}:", code
    reason = f"it runs at {trial.speedup}, which is no gain" if trial.speedup else f"it was {trial.remark}"
    return f"{subject} is {row.speedup} as fast when packed. No code is given: in plain arrays {reason}.", []


def _script_lines(script: ScriptFinding) -> list[str]:
    lines = [f"The script ran {script.runs} times. The table is for its kernels alone."]
    if script.original:
        before, after = (duration(median(seconds)) for seconds in (script.original, script.patched))
        lines.append(f"A run took {before} as it is and {after} patched, in {len(script.original)} pairs.")
    if script.check:
        lines.append(f"The kernels' results agreed {script.check}, and so did what it printed and wrote.")
    if script.check and script.calls is not None:
        lines.append(
            "What the script does after that call was never run with the patch. Check that part yourself."
        )
    return lines


def _shared_lines(record: Record) -> list[str]:
    edit = record.shared_edit
    return [f"No edit for shared memory is given: it was {edit.remark}."] if edit and edit.remark else []


def _conflict_lines(record: Record) -> list[str]:
    if record.machine.gpu or not (evidence := conflict_evidence(record)):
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
