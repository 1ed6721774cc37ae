"""Timing patched versions of a script against the original, and checking that they do the same."""

from collections.abc import Sequence
from dataclasses import dataclass

from layoutevo.candidate import Speedup
from layoutevo.errors import LayoutevoError
from layoutevo.measure import statistics
from layoutevo.measure.statistics import LEAST_GAIN, LEAST_PAIRS
from layoutevo.pipeline.journal import Progress
from layoutevo.result.record import Record
from layoutevo.script.agreement import Disagreement, compare_calls, compare_outputs
from layoutevo.script.runs import Launcher, Outcome, Version

LEAST_RUNS = 3 + 2 * LEAST_PAIRS + 1
"""To capture, to locate, to check one version, for the pairs, and one in case the check fails."""


@dataclass
class Trial:
    """A version of the script, which has the recommended layouts of its `record`. `words` name it."""

    record: Record
    version: Version
    words: str
    closeness: str = ""


@dataclass(frozen=True)
class Finding:
    """`trial` is the fastest version that agreed with the original, with its pairs of timings.

    `remarks` say what became of the others. The script `is_steady` if it gives the same results each time.
    """

    trial: Trial | None
    original: tuple[float, ...] = ()
    patched: tuple[float, ...] = ()
    remarks: tuple[str, ...] = ()
    is_steady: bool = True

    @property
    def speedup(self) -> Speedup | None:
        return statistics.paired(self.original, self.patched) if self.trial else None


class Prover:
    """Makes up to `most` runs in all. The last is always the original's, so its files are what is left."""

    def __init__(
        self, launcher: Launcher, reference: Outcome, may_round: bool, most: int, progress: Progress
    ) -> None:
        self._launcher, self._reference, self._may_round = launcher, reference, may_round
        self._most, self._progress = most, progress
        self._originals, self._remarks, self._is_original_last = [reference], list[str](), True

    def prove(self, trials: Sequence[Trial]) -> Finding:
        """The trials come simplest first, and a later one must be 3% faster to be preferred."""
        sound: list[Trial] = []
        for trial in trials:
            if self._left - 1 - (len(sound) + 1 if sound else 0) < 2 * LEAST_PAIRS + 1:
                self._remarks.append(f"{trial.words} was not tried: raise --runs.")
            elif self._agrees(trial):
                sound.append(trial)
        if trials and not sound and not self._is_steady():
            return Finding(None, is_steady=False)
        if len(sound) > 1:
            self._say("Timing the versions")
            seconds = [self._run(trial).seconds or float("inf") for trial in sound]
            sound = [
                trial
                for _, trial in sorted(
                    enumerate(sound), key=lambda pair: seconds[pair[0]] * LEAST_GAIN ** pair[0]
                )
            ]
        for trial in sound:
            if self._left >= 2 * LEAST_PAIRS and (finding := self._in_pairs(trial)):
                return finding
        if not self._is_original_last:
            self._run(None)
        return Finding(None, remarks=tuple(self._remarks))

    @property
    def _left(self) -> int:
        return self._most - self._launcher.runs

    def _say(self, doing: str) -> None:
        self._progress(doing, self._launcher.runs / self._most)

    def _run(self, trial: Trial | None, observed: bool = False) -> Outcome:
        outcome = self._launcher.run(trial.version if trial else None, observed=observed)
        self._is_original_last = not trial
        if not trial and outcome.failure:
            raise LayoutevoError(
                f"The script, unchanged, {outcome.failure} in run {self._launcher.runs}. "
                "It must be able to run again and again."
            )
        if not trial:
            self._originals.append(outcome)
        return outcome

    def _agrees(self, trial: Trial) -> bool:
        """This run also fills numba's disk cache, as the original's first runs did."""
        self._say("Checking the patch")
        try:
            if (outcome := self._run(trial, observed=True)).failure:
                raise Disagreement(f"it {outcome.failure}")
            trial.closeness = compare_calls(self._reference, outcome, self._may_round)
        except Disagreement as error:
            self._remarks.append(f"{trial.words} was rejected: {error}.")
        return bool(trial.closeness)

    def _is_steady(self) -> bool:
        try:
            return bool(compare_calls(self._reference, self._run(None, observed=True), self._may_round))
        except Disagreement:
            return False

    def _in_pairs(self, trial: Trial) -> Finding | None:
        before: list[float] = []
        after: list[float] = []
        try:
            while self._left >= 2:
                self._say("Timing the whole program")
                patched, original = self._run(trial), self._run(None)
                if patched.failure:
                    raise Disagreement(f"it {patched.failure}")
                compare_outputs(self._originals, patched, trial.closeness)
                before.append(original.seconds)
                after.append(patched.seconds)
                if len(after) >= LEAST_PAIRS and statistics.is_enough(
                    before, after, sum(before + after), False
                ):
                    break
        except Disagreement as error:
            self._remarks.append(f"{trial.words} was rejected: {error}.")
            return None
        return Finding(trial, tuple(before), tuple(after), tuple(self._remarks))
