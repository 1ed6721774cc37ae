"""Timing patched versions of a script against the original, and checking that they do the same."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from layoutevo.errors import LayoutevoError
from layoutevo.handover.edit import Edit
from layoutevo.measure.comparison import Comparison, compare
from layoutevo.measure.statistics import LEAST_GAIN, LEAST_PAIRS, paired
from layoutevo.pipeline.journal import Progress
from layoutevo.program.obstacle import Obstacle, ObstacleKind
from layoutevo.result.record import Record
from layoutevo.script.agreement import Disagreement, compare_calls, compare_outputs
from layoutevo.script.runs import Launcher, Outcome

_RUNS_OF_A_PROOF = 2 * LEAST_PAIRS + 1  # with the slowed run that may be needed
LEAST_RUNS = 3 + _RUNS_OF_A_PROOF
"""To capture, to observe, to check one version, and to prove it."""

_HOPELESS = 1.1  # a version that takes so many times as long in both of its first pairs gets no third
_TOO_FEW_RUNS = Obstacle("the script may not run often enough", kind=ObstacleKind.RUNS)
_OUTRUN = Obstacle("another patch was as fast or faster in its first run", kind=ObstacleKind.OTHER)
_UNSTEADY = Obstacle("the script's results differ from run to run", kind=ObstacleKind.UNSTEADY)


@dataclass(eq=False)
class Trial:
    """A version of the script, which has the recommended layouts of its `record`."""

    record: Record
    version: Edit


class _Hopeless(Exception):
    pass


class Prover:
    """Makes up to `most` runs in all. The `reference` is an observed run of the original."""

    def __init__(
        self, launcher: Launcher, reference: Outcome, may_round: bool, most: int, progress: Progress
    ) -> None:
        self._launcher, self._reference, self._may_round = launcher, reference, may_round
        self._most, self._progress = most, progress
        self._originals, self._is_original_last, self._has_slowed = [reference], True, False

    def prove(self, trials: Sequence[Trial]) -> dict[Trial, Comparison | Obstacle]:
        """The trials come simplest first, and a later one must be 3% faster to be preferred."""
        found: dict[Trial, Comparison | Obstacle] = dict.fromkeys(trials, _TOO_FEW_RUNS)
        checks: dict[Trial, str] = {}
        for trial in trials:
            to_rank = len(checks) + 1 if checks else 0
            if self._left - 1 - to_rank >= _RUNS_OF_A_PROOF:
                try:
                    checks[trial] = self._check(trial)
                except Disagreement as error:
                    found[trial] = _rejection(error)
        if trials and not checks and not self._is_steady():
            return dict.fromkeys(trials, _UNSTEADY)
        waiting = self._fastest_first([*checks])
        while waiting and self._left >= _RUNS_OF_A_PROOF - self._has_slowed:
            trial = waiting.pop(0)
            try:
                found[trial] = self._in_pairs(trial, checks[trial])
            except Disagreement as error:
                found[trial] = _rejection(error)
                continue
            found |= dict.fromkeys(waiting, _OUTRUN)
            break
        if self._launcher.is_in_place and not self._is_original_last:
            self._run(None)  # so that the files that are left are the original's
        return found

    @property
    def _left(self) -> int:
        return self._most - self._launcher.runs

    def _say(self, doing: str) -> None:
        self._progress(doing, self._launcher.runs / self._most)

    def _run(self, trial: Trial | None, observed: bool = False, slowed: bool = False) -> Outcome:
        outcome = self._launcher.run(trial.version if trial else None, observed=observed, slowed=slowed)
        self._is_original_last = not trial
        if not trial and outcome.failure and not slowed:
            raise LayoutevoError(
                f"The script, unchanged, {outcome.failure} in run {self._launcher.runs}. "
                "It must be able to run again and again."
            )
        if not trial and not outcome.failure:
            self._originals.append(outcome)
        return outcome

    def _run_well(self, trial: Trial, observed: bool = False) -> Outcome:
        if (outcome := self._run(trial, observed)).failure:
            raise Disagreement(f"it {outcome.failure}")
        return outcome

    def _check(self, trial: Trial) -> str:
        """This run also fills the version's caches, as the reference did for the original."""
        self._say("Checking the patch")
        return compare_calls(self._reference, self._run_well(trial, observed=True), self._may_round)

    def _is_steady(self) -> bool:
        try:
            return bool(compare_calls(self._reference, self._run(None, observed=True), self._may_round))
        except Disagreement:
            return False

    def _fastest_first(self, trials: list[Trial]) -> list[Trial]:
        if len(trials) < 2:
            return trials
        self._say("Timing the versions")
        seconds = {
            trial: (self._run(trial).seconds or math.inf) * LEAST_GAIN**n for n, trial in enumerate(trials)
        }
        return sorted(trials, key=seconds.__getitem__)

    def _in_pairs(self, trial: Trial, check: str) -> Comparison:
        """A patched run is judged once the original has also run after it.

        A date or an hour that it shows is then either shown by an original too, or seen to vary.
        """
        before: list[float] = []
        after: list[float] = []
        unjudged: list[Outcome] = []

        def patched() -> float:
            self._say("Timing the whole program")
            unjudged.append(self._run_well(trial))
            after.append(unjudged[-1].seconds)
            if len(after) == 2 and all(new > _HOPELESS * old for old, new in zip(before, after)):
                raise _Hopeless
            return after[-1]

        def original() -> float:
            before.append(self._run(None).seconds)
            while unjudged:
                self._compare_outputs(unjudged.pop())
            return before[-1]

        pairs, spare = divmod(self._left - (not self._has_slowed), 2)
        if pairs % 2 == 0 and not spare:  # an even number ends with a patched run, which needs one more
            pairs -= 1
        try:
            comparison = compare(original, patched, check=check, most_pairs=pairs)
        except _Hopeless:
            return Comparison(paired(before, after), tuple(before), tuple(after), check)
        if unjudged:
            original()
        return comparison

    def _compare_outputs(self, patched: Outcome) -> None:
        """A rounded timing can be the same in every run of the original, until one is slowed down."""
        try:
            compare_outputs(self._originals, patched)
        except Disagreement:
            if self._has_slowed:
                raise
            self._say("Finding which of its numbers are timings")
            self._has_slowed = True
            self._run(None, slowed=True)
            compare_outputs(self._originals, patched)


def _rejection(error: Disagreement) -> Obstacle:
    return Obstacle(str(error), kind=ObstacleKind.WRONG_OUTPUT)
