"""One run from start to end: trace, search, time, and put the result together."""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any

from layoutevo.api.choices import build_space
from layoutevo.api.clock import Clock
from layoutevo.api.contest import Contest, line_up
from layoutevo.api.explaining import explain
from layoutevo.api.scorer import Scorer, texts
from layoutevo.backends.interface import Runner
from layoutevo.errors import KernelError
from layoutevo.fitness.estimate import FIDELITIES
from layoutevo.fitness.simulators import simulators_for
from layoutevo.fitness.workers import Workers
from layoutevo.layout import Plan
from layoutevo.machine import Machine
from layoutevo.program import parse_plan
from layoutevo.result import parts
from layoutevo.result.folder import RunFolder
from layoutevo.result.model import Result
from layoutevo.run.provenance import trace_digest, versions
from layoutevo.search.genetic import Evolution
from layoutevo.search.strategy import Shortlist, search
from layoutevo.timing import statistics
from layoutevo.timing.bench import Bench, plan_key
from layoutevo.timing.race import Entry, Race

Progress = Callable[[str, float], None]
"""Hears what the run is doing, and how far it has come, from 0 to 1."""

_RANKED_IN_RESULT, _MOST_GENERATIONS_IN_RESULT = 20, 2000
_EVOLVED_ROWS = 12
_EFFORT_OF_NEXT_FIDELITY = 8


class Tuning:
    """Its attributes fill as the run goes, so that `result` has the best so far at any moment."""

    def __init__(
        self,
        target: Runner,
        machine: Machine,
        settings: parts.Settings,
        clock: Clock,
        folder: RunFolder | None,
        progress: Progress,
    ) -> None:
        self._target, self._application, self._machine = target, target.program, machine
        self._settings, self._clock, self._folder, self._progress = settings, clock, folder, progress
        self._tuned: tuple[str, ...] = ()
        self._notes: list[str] = []
        self._log: list[parts.Generation] = []
        self._scorer: Scorer | None = None
        self._simulators: Sequence[Any] = ()
        self._allows: Callable[[Plan], bool] = lambda plan: True
        self._before: parts.Explanation | None = None
        self._after: parts.Explanation | None = None

    def run(self, timed: bool, executor: Any, threads: int | None) -> Result:
        try:
            with ExitStack() as stack:
                result = self._run(
                    timed, lambda: stack.enter_context(Workers(self._simulators, executor, threads))
                )
        except KeyboardInterrupt:
            # A resumed run must not replace a saved best until it has caught up with it.
            if not (self._folder and self._folder.has_result) or (self._scorer and self._scorer.caught_up):
                self._save(self._interrupted())
            raise
        self._save(result)
        return result

    def _run(self, timed: bool, start_workers: Callable[[], Workers]) -> Result:
        settings, clock = self._settings, self._clock
        self._report("Compiling")
        self._application = self._target.analysis.program
        space, self._notes = build_space(self._target.analysis, self._machine, settings)
        self._tuned = tuple(
            name for name in self._application.buffers if any(name in s.names for s in space.slots)
        )
        self._allows = space.allows
        self._report("Tracing")
        self._simulators = simulators_for(
            self._target,
            self._machine,
            settings.model,
            clock.patience(0.5 if timed else 0.8),
            self._folder.path if self._folder else None,
        )
        if not space.slots:
            return self._result(
                "keep" if timed else "simulated", [parts.Candidate(parts.AS_GIVEN, {}, 1.0)], 0
            )
        race = self._start_race() if timed else None
        scorer = self._scorer = self._start_scorer(start_workers())
        evolution = Evolution(space, scorer, settings.seed)
        seconds = clock.search_seconds(race.given.wall if race else None)
        shortlist = self._search(evolution, scorer, seconds)
        plans = line_up(space, shortlist, self._target.backend)
        front = [space.plan(one.chromosome) for one in evolution.front()] if len(self._simulators) > 1 else []
        if race:
            fidelity = self._final_fidelity(scorer, len(plans), 0.3 * seconds)
            scorer.scores([{}, *(plan for _, plan in plans)], fidelity)
            end = clock.race_end(race.given.wall)
            Contest(race, evolution, end).run(plans, [space.given, *shortlist.orders, *shortlist.finalists])
            result = self._measured(race, scorer, fidelity, end)
        else:
            result = self._simulated(
                [(parts.AS_GIVEN, space.plan(space.given) if space.shared else {}), *plans],
                scorer,
                max(self._final_fidelity(scorer, len(plans), clock.left), evolution.fidelity),
            )
        return replace(result, front=tuple(scorer.scores(front, evolution.fidelity)))

    def _report(self, stage: str) -> None:
        generations = self._settings.generations
        done = len(self._log) / (generations + 2) if generations is not None else 0
        self._progress(stage, min(max(self._clock.elapsed / self._clock.budget, done), 1))

    def _start_race(self) -> Race:
        def timed(entry: Entry, seconds: Sequence[float]) -> None:
            self._report("Timing")
            if self._folder:
                self._folder.add_timing(texts(entry.plan), seconds)

        self._report("Timing")
        race = Race(Bench(self._target), timed)
        if not race.given.seconds:
            raise KernelError(f"The kernel {self._application.name} was {race.given.remark}.")
        call = sum(race.given.seconds) / min(step.weight for step in self._application.steps)
        self._clock.require_room(self._application.name, min(call, race.given.wall))
        # A bad layout may be far slower than the arrays as given, and is no reason to give up.
        self._target.limit = max(self._target.limit, 100 * race.given.wall)
        return race

    def _start_scorer(self, workers: Workers) -> Scorer:
        folder, digest = self._folder, trace_digest(simulator.trace for simulator in self._simulators)
        accesses = [simulator.accesses for simulator in self._simulators]
        saved = folder.saved_scores(digest) if folder else []
        return Scorer(
            self._application,
            accesses,
            workers,
            saved,
            lambda s: folder.add_score(digest, s) if folder else None,
        )

    def _search(self, evolution: Evolution, scorer: Scorer, seconds: float) -> Shortlist:
        def logged() -> None:
            entry = evolution.logbook[-1]
            self._log.append(
                parts.Generation(
                    len(self._log),
                    evaluations=scorer.evaluations,
                    seconds=round(self._clock.elapsed, 2),
                    **entry,
                )
            )
            self._report("Searching")

        self._report("Searching")
        scorer.scores([{}], 0)  # the first call may compile, which is not the search's time
        start, generations = time.monotonic(), self._settings.generations
        shortlist = search(evolution, generations, lambda: (time.monotonic() - start) / seconds, logged)
        if generations is not None and len(self._log) <= generations:
            self._notes.append(
                f"The budget ended the search after {len(self._log) - 1} of {generations} generations."
            )
        return shortlist

    def _final_fidelity(self, scorer: Scorer, count: int, seconds: float) -> int:
        """The highest that there is time for. All rows of the table get the same one."""
        each = scorer.seconds_each(1) or _EFFORT_OF_NEXT_FIDELITY * (scorer.seconds_each(0) or 0)
        if self._settings.generations is not None and len(self._log) > self._settings.generations:
            return FIDELITIES - 1
        if count * each * _EFFORT_OF_NEXT_FIDELITY < seconds:
            return 2
        return 1 if count * each < max(seconds, 1) else 0

    def _row(self, label: str, plan: Plan, score: parts.Ranked | None) -> parts.Candidate:
        arrays = self._application.buffers
        stored = sum(
            arrays[name].nbytes * (plan[name].overhead if name in plan else 1) for name in self._tuned
        )
        overhead = stored / sum(arrays[name].nbytes for name in self._tuned) if self._tuned else 1.0
        row = parts.Candidate(label, texts(plan), overhead)
        return replace(row, fitness=score.fitness, fitness_error=score.error) if score else row

    def _simulated(self, plans: list[tuple[str, Plan]], scorer: Scorer, fidelity: int) -> Result:
        distinct: dict[Any, tuple[str, Plan]] = {}
        paper = self._settings.family == "paper"
        for label, plan in plans:
            changes = self._application.changes(plan)
            distinct.setdefault(plan_key(changes), (label, plan if paper else changes))
        rows = [*distinct.values()]
        scores = scorer.scores([plan for _, plan in rows], fidelity)
        allowed = [
            n
            for n, (label, plan) in enumerate(rows)
            if self._allows(plan) and not (paper and label == parts.PADDED)
        ]
        chosen = max(allowed, key=lambda n: scores[n].fitness)
        candidates = [self._row(label, plan, score) for (label, plan), score in zip(rows, scores)]
        self._explain(rows[chosen][1])
        return self._result("simulated", candidates, chosen)

    def _measured(self, race: Race, scorer: Scorer, fidelity: int, end: float) -> Result:
        challenger = race.challenger()
        evolved = [e for e in race.contenders if e.label == parts.EVOLVED][:_EVOLVED_ROWS]
        entries = [
            e
            for e in race.entries
            if e.label != parts.EVOLVED or e in evolved or e is challenger or e.remark.startswith("rejected")
        ]
        self._report("Explaining")
        # Rows that measured generations added were only screened; one fidelity must serve the whole table.
        scores = scorer.scores(
            [entry.plan for entry in entries],
            min(fidelity, self._final_fidelity(scorer, len(evolved), 0.1 * (end - time.monotonic()))),
        )
        self._explain(challenger.plan if challenger else {})
        proof = race.confirm(challenger, entries.index(challenger), end) if challenger else None
        candidates = [
            replace(
                self._row(entry.label, entry.plan, score),
                seconds=tuple(entry.seconds),
                speedup=proof.speedup if proof and entry is challenger else race.speedup(entry),
                remark=entry.remark or ("" if entry.eligible else "not eligible"),
            )
            for entry, score in zip(entries, scores)
        ]
        switch = proof is not None and statistics.clears(proof.speedup)
        chosen = proof.challenger if proof and switch else 0
        return self._result("switch" if switch else "keep", candidates, chosen, proof)

    def _explain(self, plan: Plan) -> None:
        self._before = self._after = explain(self._application, self._simulators, {})
        if self._application.changes(plan):
            self._after = explain(self._application, self._simulators, plan)

    def _interrupted(self) -> Result:
        rows = [self._row(parts.AS_GIVEN, {}, None)]
        for score in self._scorer.ranking() if self._scorer else ():
            if self._allows(plan := parse_plan(score.layouts, self._application.buffers)):
                rows.append(self._row(parts.EVOLVED, plan, score))
                break
        return replace(self._result("simulated", rows, len(rows) - 1), finished=False)

    def _result(
        self,
        verdict: parts.Verdict,
        candidates: list[parts.Candidate],
        chosen: int,
        proof: parts.Proof | None = None,
    ) -> Result:
        application = self._application
        return Result(
            name=application.name,
            verdict=verdict,
            machine=self._machine,
            settings=self._settings,
            arrays=application.buffers,
            tuned=self._tuned,
            calls=tuple(step.signature for step in application.steps),
            candidates=tuple(candidates),
            chosen=chosen,
            evaluations=self._scorer.evaluations if self._scorer else 0,
            seconds=round(self._clock.elapsed, 2),
            created=datetime.now(UTC).isoformat(timespec="seconds"),
            versions=versions(self._target.backend),
            origin=application.origin,
            proof=proof,
            log=tuple(self._log[:: math.ceil(len(self._log) / _MOST_GENERATIONS_IN_RESULT) or 1]),
            ranking=tuple(self._scorer.ranking()[:_RANKED_IN_RESULT]) if self._scorer else (),
            before=self._before,
            after=self._after,
            notes=tuple(self._notes),
        )

    def _save(self, result: Result) -> None:
        if self._folder:
            self._folder.save(result, self._scorer.ranking() if self._scorer else [])
