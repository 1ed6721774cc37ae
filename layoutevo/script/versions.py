"""The patched versions of a script that are worth a trial."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from layoutevo.candidate import Candidate
from layoutevo.measure.statistics import LEAST_GAIN
from layoutevo.program import Program
from layoutevo.result.record import Record
from layoutevo.script.locations import Homes
from layoutevo.script.patching import Patcher, Unpatchable
from layoutevo.script.proving import Trial
from layoutevo.script.runs import Script

_MOST_VERSIONS = 3


def trials_of(
    record: Record, program: Program, homes: Homes, script: Script, kernels: list[Any]
) -> tuple[list[Trial], list[str]]:
    """Simplest first, and why others could not be written.

    An export has to be imported and makes NumPy's own work slower, so a plan that is slower in the kernels
    can be faster in the program. An export also stands by in case plain arrays change the output.
    """
    trials: list[Trial] = []
    remarks: list[str] = []
    for row, in_numpy in _ways(record) if record.verdict == "switch" else ():
        if len(trials) == _MOST_VERSIONS or not row.plan or row.plan.keys() & homes.obstacles.keys():
            continue
        version = replace(record, chosen=record.candidates.index(row))
        layouts = ", ".join(f"{name} in {text}" for name, text in row.layouts.items())
        words = f"The patch for {layouts}, {'in plain NumPy' if in_numpy else 'with an export'},"
        patcher = Patcher(version, program, homes, script, kernels)
        try:
            trials.append(Trial(version, patcher.in_numpy() if in_numpy else patcher.with_export(), words))
        except Unpatchable as error:
            remarks.append(f"{words} was not written: {error}.")
    return trials, remarks


def _ways(record: Record) -> Iterator[tuple[Candidate, bool]]:
    """Each row with whether it goes into plain NumPy. Padding must gain over plain C or F order."""
    best = 1.0
    for row in reversed(record.for_numpy):
        trial = record.plain_trial(row)
        if trial and trial.speedup and trial.speedup.value > LEAST_GAIN * best:
            best = trial.speedup.value
            yield row, True
    changed = record.recommended.plan
    if record.shared_edit and all(one.strides or record.arrays[name].shared for name, one in changed.items()):
        yield record.recommended, True
    yield record.recommended, False
    if record.best_strided and record.best_strided != record.recommended:
        yield record.best_strided, False
