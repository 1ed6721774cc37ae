"""A result as `evolve --json` prints it."""

import re
from pathlib import Path
from typing import Any

from layoutevo.records import encode
from layoutevo.report import remarks
from layoutevo.report.numpy_code import numpy_lines
from layoutevo.report.reasons import reasons
from layoutevo.result.conflicts import conflict_evidence
from layoutevo.result.patch import PATCH_FILE, Patch
from layoutevo.result.record import Record


def summary_of(record: Record, folder: Path) -> dict[str, Any]:
    switch = record.proof if record.verdict == "switch" else None
    conflicts, edit, untried = conflict_evidence(record), record.offered_edit, remarks.untried(record)
    checked = edit.proof if edit and record.script else record.proof
    return {
        "layouts": {name: str(layout) for name, layout in record.layouts.items()},
        "block": record.block,
        "rewrites": encode(record.rewrites),
        "shared_edit": record.shared_edit and _shared_edit(record.shared_edit),
        "fitness": record.fitness,
        "fitness_error": record.recommended.fitness_error,
        "evaluations": record.evaluations,
        "verdict": record.verdict,
        "causes": [cause._asdict() for cause in reasons(record)],
        "shares": record.shares and record.shares.parts,
        "speedup": record.speedup,
        "interval": record.interval and [record.interval.low, record.interval.high],
        "break_even": switch and switch.break_even,
        "kernels": {k.name: encode(k.speedup) for k in switch.kernels} if switch else {},
        "sizes": encode(record.proof.sizes) if record.proof else [],
        "cures_conflicts": conflicts and conflicts.is_cure,
        "numpy": _numpy(record),
        "check": checked and checked.check,
        "patch": edit and str(folder / PATCH_FILE),
        "patch_speedup": edit and encode(edit.speedup),
        "script": _script(record),
        "untried": untried,
        "notes": [*untried, *remarks.notes(record)],
        "folder": str(folder),
    }


def _numpy(record: Record) -> dict[str, Any] | None:
    """Strides that were seen to gain with the kernel as it is, or that a simulation favours."""
    found: list[Any] = [(row, None) for row in record.for_numpy] if record.verdict == "simulated" else []
    found += [
        (record.candidates[patch.row], patch.speedup)
        for patch in sorted(record.patches, key=lambda one: not one.is_offered)
        if patch.only_strides and patch.proof and patch.proof.shows_gain
    ]
    return next(
        ({"code": numpy_lines(record, row.plan), "speedup": encode(gain)} for row, gain in found), None
    )


def _shared_edit(patch: Patch) -> dict[str, Any]:
    lines = [line for line in patch.text.splitlines() if re.match(r"[-+](?![-+]{2} )", line)]
    return {"lines": lines, "speedup": encode(patch.speedup), "remark": str(patch.obstacle or "")}


def _script(record: Record) -> dict[str, Any] | None:
    if not record.script:
        return None
    patch = record.script_patch
    proof = patch and patch.proof
    return encode(record.script) | {
        "original": proof.given if proof else [],
        "patched": proof.changed if proof else [],
        "speedup": proof and encode(proof.speedup),
        "repeated": patch and patch.repeated and encode(patch.repeated.speedup),
        "pays_from": patch and patch.pays_from,
        "check": proof.check if proof else "",
        "edits": patch.text if patch and patch.is_offered else "",
    }
