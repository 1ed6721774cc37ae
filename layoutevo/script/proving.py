"""Timing patched versions of a script against the original, and checking that they do the same."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from layoutevo.errors import LayoutevoError
from layoutevo.handover.edit import Edit
from layoutevo.measure import statistics
from layoutevo.measure.comparison import Comparison
from layoutevo.measure.statistics import LEAST_GAIN, LEAST_PAIRS
from layoutevo.pipeline.journal import Progress
from layoutevo.program.obstacle import Obstacle, ObstacleKind
from layoutevo.result.patch import Patch
from layoutevo.result.record import Record
from layoutevo.script.agreement import Disagreement, compare_calls, compare_outputs
from layoutevo.script.runs import Launcher, Outcome

_RUNS_OF_A_PROOF = 2 * LEAST_PAIRS + 1  # with the slowed run that may be needed
LEAST_RUNS = 3 + _RUNS_OF_A_PROOF
"""To capture, to observe, to check one version, and to prove it."""

_SLOW_PAIR = 3.0  # seconds; of such a script, a clear gain gets fewer than the usual pairs
_HOPELESS = 1.1  # a version gets no more of its first pairs once it cannot gain this much
_LONGER = 10  # versions are ranked as for a run with so many times the repeated part
_TOO_FEW_RUNS = Obstacle("the script may not run often enough", kind=ObstacleKind.RUNS)
_OUTRUN = Obstacle("another patch was as fast or faster in its first run", kind=ObstacleKind.OTHER)
_UNSTEADY = Obstacle("the script's results differ from run to run", kind=ObstacleKind.UNSTEADY)


@dataclass(eq=False)
class Trial:
    """A version of the script, which has the recommended layouts of its `record`."""

    record: Record
    version: Edit

    @property
    def hope(self) -> float:
        """What its plan gained in the search."""
        speedup = self.record.recommended.speedup
        return speedup.value if speedup else 1


class Proof(NamedTuple):
    """Of the whole run and, where that could be timed, of its repeated part."""

    whole: Comparison
    repeated: Comparison | None = None

    @property
    def gains(self) -> bool:
        return Patch(0, proof=self.whole, repeated=self.repeated).gains_in_a_script


class Prover:
    """Makes up to `most` runs in all. The `reference` is an observed run of the original.

    If a patch's `sums_round` otherwise, so may the numbers that it prints and writes.
    """

    def __init__(
        self,
        launcher: Launcher,
        reference: Outcome,
        may_round: bool,
        most: int,
        progress: Progress,
        sums_round: bool = False,
    ) -> None:
        self._launcher, self._reference, self._may_round = launcher, reference, may_round
        self._most, self._progress, self._sums_round = most, progress, sums_round
        self._originals, self._is_original_last, self._has_slowed = [reference], True, False

    def prove(self, trials: Sequence[Trial]) -> dict[Trial, Proof | Obstacle]:
        """The trials come simplest first, and a later one must be 3% faster to be preferred."""
        found: dict[Trial, Proof | Obstacle] = dict.fromkeys(trials, _TOO_FEW_RUNS)
        checks: dict[Trial, tuple[str, Outcome]] = {}
        for trial in trials:
            if self._left > _RUNS_OF_A_PROOF:
                try:
                    checks[trial] = self._check(trial)
                except Disagreement as error:
                    found[trial] = _rejection(error)
        if trials and not checks and not self._is_steady():
            return dict.fromkeys(trials, _UNSTEADY)
        waiting = self._fastest_first({trial: outcome for trial, (_, outcome) in checks.items()})
        while waiting and self._left >= _RUNS_OF_A_PROOF - self._has_slowed:
            trial = waiting.pop(0)
            try:
                found[trial] = proof = self._in_pairs(trial, *checks[trial])
            except Disagreement as error:
                found[trial] = _rejection(error)
                continue
            found |= dict.fromkeys(waiting, _OUTRUN)
            # A checking run compiles, and fills all fresh memory. So it can rank a better version too low.
            waiting = [one for one in waiting if one.hope > trial.hope * _HOPELESS]
            if proof.gains:
                repeated = checks[trial][1].repeated
                waiting = [one for one in waiting if 0 < checks[one][1].repeated * _HOPELESS < repeated]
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

    def _check(self, trial: Trial) -> tuple[str, Outcome]:
        """This run also fills the version's caches, as the reference did for the original."""
        self._say("Checking the patch")
        outcome = self._run_well(trial, observed=True)
        return compare_calls(self._reference, outcome, self._may_round), outcome

    def _is_steady(self) -> bool:
        try:
            return bool(compare_calls(self._reference, self._run(None, observed=True), self._may_round))
        except Disagreement:
            return False

    def _fastest_first(self, checked: dict[Trial, Outcome]) -> list[Trial]:
        """By the runs that checked them. One that gains at the length that was given goes before the rest."""
        longer = (_LONGER - 1) * all(one.repeated for one in checked.values())
        ranks = {
            trial: (
                run.seconds * LEAST_GAIN > self._reference.seconds,
                (run.seconds + longer * run.repeated) * LEAST_GAIN**n,
            )
            for n, (trial, run) in enumerate(checked.items())
        }
        return sorted(checked, key=ranks.__getitem__)

    def _in_pairs(self, trial: Trial, check: str, checked: Outcome) -> Proof:
        """A patched run is judged once the original has also run after it.

        A date or an hour that it shows is then either shown by an original too, or seen to vary.
        """
        pairs = [(self._reference, checked)]
        while True:
            self._say("Timing the whole program")
            patched = self._run_well(trial)
            pairs.append((self._run(None), patched))
            self._compare_outputs(patched)
            whole = [(old.seconds, new.seconds) for old, new in pairs]
            part = [(old.repeated, new.repeated) for old, new in pairs]
            proof = Proof(_compared(whole, check), _compared(part, check) if all(map(all, part)) else None)
            if _is_settled(proof) or self._left < 2 + (not self._has_slowed):
                return proof

    def _compare_outputs(self, patched: Outcome) -> None:
        """A rounded timing can be the same in every run of the original, until one is slowed down."""
        try:
            compare_outputs(self._originals, patched, self._sums_round)
        except Disagreement:
            if self._has_slowed:
                raise
            self._say("Finding which of its numbers are timings")
            self._has_slowed = True
            self._run(None, slowed=True)
            compare_outputs(self._originals, patched, self._sums_round)


def _compared(pairs: list[tuple[float, float]], check: str) -> Comparison:
    """The first pair was observed, and had cold caches. It is no part of the claim."""
    (old, new), (given, changed) = pairs[0], zip(*pairs[1:])
    if len(given) < LEAST_PAIRS:
        return Comparison(statistics.foreseen(given, changed, old / new), given, changed, check)
    return Comparison(statistics.paired(given, changed), given, changed, check)


def _is_settled(proof: Proof) -> bool:
    """Whether the whole run or its repeated part clearly gains, or neither is likely to."""
    measures, pairs = [*filter(None, proof)], len(proof.whole.given)
    seconds = sum(proof.whole.given) + sum(proof.whole.changed)
    if pairs < LEAST_PAIRS:
        is_clear = any(statistics.is_clear_twice_over(one.speedup) for one in measures)
        is_hopeless = all(one.speedup.high < _HOPELESS for one in measures)
        return is_hopeless or (is_clear and seconds > _SLOW_PAIR * pairs)
    settled = [one for one in measures if statistics.is_enough(one.given, one.changed, seconds, False)]
    return (
        len(settled) == len(measures)
        or any(one.speedup.low > _HOPELESS for one in settled)
        or (proof.whole in settled and proof.whole.shows_gain)
    )


def _rejection(error: Disagreement) -> Obstacle:
    return Obstacle(str(error), kind=ObstacleKind.WRONG_OUTPUT)
