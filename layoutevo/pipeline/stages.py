"""One run from start to end. `_stages` is the whole story, and each stage is a function below it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import partial
from typing import Any, NamedTuple

from layoutevo.backends.interface import Runner, Unusable
from layoutevo.backends.registry import backend_named
from layoutevo.candidate import AS_GIVEN, Candidate
from layoutevo.compiling import few_collections
from layoutevo.errors import KernelError, OutOfTime
from layoutevo.layout import Plan
from layoutevo.machine import Machine
from layoutevo.measure.bench import Bench
from layoutevo.measure.race import Race
from layoutevo.pipeline import verdict
from layoutevo.pipeline.access_patterns import Habits, habits_of
from layoutevo.pipeline.allocations import allocating_statements
from layoutevo.pipeline.budget import TABLE_SECONDS, Budget, RaceBudget, affordable_fidelity
from layoutevo.pipeline.diagnosing import AFTER_KEEP, Allowance
from layoutevo.pipeline.explaining import explanations
from layoutevo.pipeline.flat import long_strides, with_traced_axes, without_axes
from layoutevo.pipeline.handing_over import attempts_for, patch_of
from layoutevo.pipeline.journal import Journal
from layoutevo.pipeline.line_up import baselines_for, overhead
from layoutevo.pipeline.provenance import trace_digest, versions
from layoutevo.pipeline.proving import decide
from layoutevo.pipeline.reach import reach
from layoutevo.pipeline.scorer import Scorer, buffer_shares, call_shares
from layoutevo.pipeline.selection import Selection
from layoutevo.pipeline.settings import check_names
from layoutevo.pipeline.shares import gain_shares, parts_of
from layoutevo.pipeline.space import build_space, tie_of, wanted_buffers
from layoutevo.pipeline.surveying import alleles_of, surveys_of
from layoutevo.program import Program
from layoutevo.program.obstacle import OUT_OF_TIME
from layoutevo.program.rewrite import Rewrites
from layoutevo.result.record import Record, Verdict
from layoutevo.result.remark import Remark, Topic
from layoutevo.result.settings import Settings
from layoutevo.rewriting.interface import Survey
from layoutevo.search.genes import Genes
from layoutevo.search.genetic import Evolution, Score
from layoutevo.search.loop_orders import LoopOrders
from layoutevo.search.space import Chromosome, Space
from layoutevo.search.strategy import search, seed
from layoutevo.simulate.estimate import FIDELITIES, Simulator
from layoutevo.simulate.gpu.banks import bank_cures
from layoutevo.simulate.simulators import simulators_for
from layoutevo.simulate.workers import Workers

_ACCESS_SECONDS = 1e-9
_RANKED_IN_RESULT = 20
_TABLE_SHARE = 0.15  # of the time so far, for scoring the rows of a simulated result more closely


@dataclass(frozen=True)
class Run:
    """What every stage may use. `executor` and `threads` say where to simulate."""

    runner: Runner
    machine: Machine
    settings: Settings
    timed: bool
    budget: Budget
    journal: Journal
    executor: Any = None
    threads: int | None = None
    edits: bool = True


class Known(NamedTuple):
    """What a run has to show so far."""

    record: Record
    scorer: Scorer | None = None
    race: Race | None = None


def complete(run: Run) -> Record:
    """Go through the stages, and save the result. After Ctrl-C, save the best so far."""
    known, folder = Known(blank_record(run.runner.program, run.machine, run.settings)), run.journal.folder
    try:
        with few_collections():
            run, simulators = _traced(run)
            for known in _stages(run, simulators):  # noqa: B007
                pass
    except KeyboardInterrupt:
        # A resumed run must not replace a saved best until it has caught up with it.
        if folder and (not folder.has_result or (known.scorer and known.scorer.caught_up)):
            folder.save(*_closed(run, known))
        raise
    except OutOfTime:
        omission = Remark(Topic.NO_TRACE, (known.record.name,), OUT_OF_TIME)
        record = replace(known.record, verdict="undecided", omissions=(omission,))
        record, ranking = _closed(run, Known(record))  # unfinished, so that it can be resumed
        folder = None if folder and folder.has_result else folder  # an earlier attempt got further
    else:
        record, ranking = _closed(run, known._replace(record=replace(known.record, finished=True)))
    if folder:
        folder.save(record, ranking)
    return record


def _traced(run: Run) -> tuple[Run, list[Any]]:
    """The trace may show the axes of a flat buffer, which is then traced again with them."""
    program, simulators = _analyse(run), _trace(run)
    if runner := with_traced_axes(run.runner, long_strides(program, [one.trace for one in simulators])):
        _analyse(run := replace(run, runner=runner))
        simulators = _trace(run)
    return run, simulators


def _stages(run: Run, simulators: list[Any]) -> Iterator[Known]:
    """Yields each time that it knows more."""
    program = run.runner.program
    habits = habits_of(program, [simulator.trace for simulator in simulators])
    cures = bank_cures(simulators, run.runner.analysis, run.settings.arrays)
    space = _space(run, habits, cures)
    surveys = surveys_of(run.runner, run.settings) if run.timed else []
    has_settings = run.timed and (run.runner.has_other_blocks or any(one.alleles for one in surveys))
    race = _start_race(run) if run.timed and (space.slots or has_settings) else None
    if race:  # a sample of the accesses can miss a write
        space = _space(run, replace(habits, written=habits.written | race.bench.written), cures)
    shares = buffer_shares(program, simulators)
    record = _describe(run, space, shares, surveys)
    strides = long_strides(program, [simulator.trace for simulator in simulators])
    named = {name: n for name, n in strides.items() if name in (run.settings.arrays or strides)}
    record = replace(record, omissions=(*record.omissions, *without_axes(run.runner, named)))
    if not (space.slots or has_settings):
        outcome = _without_a_gain(record) if run.timed else "simulated"
        (counted,), source = explanations(run.runner, simulators, [{}], _allowance(run, simulators, None))
        yield Known(replace(record, verdict=outcome, before=counted, after=counted, source=source))
        return
    with Workers(simulators, run.executor, run.threads) as workers:
        scorer = _start_scorer(run, simulators, workers)
        yield Known(record, scorer, race)
        evolution = Evolution(space, scorer, run.settings.seed)
        if race:
            heat = [
                1 if one.untraced or one.cures else sum(shares.get(name, 0) for name in one.names)
                for one in space.slots
            ]
            genes = Genes(space, alleles_of(run.runner, surveys, race.weights * race.calls(race.given)[0]))
            orders = LoopOrders(evolution, genes, partial(_scorer_of_new_loops, run, workers))
            record = _measure(run, record, race, orders, scorer, heat)
        else:
            record = _rank(run, record, evolution, scorer)
        yield Known(_explain(run, record, evolution, simulators), scorer)


def _analyse(run: Run) -> Program:
    run.journal.stage("Compiling")
    analysis = run.runner.analysis
    check_names(run.settings, analysis.program)
    _space(run, Habits())  # refuses settings that cannot work, before any time goes into a trace
    return analysis.program


def _space(run: Run, habits: Habits, cures: Sequence[Plan] = ()) -> Space:
    return build_space(run.runner.analysis, run.machine, run.settings, habits, cures)


def _trace(run: Run) -> list[Any]:
    run.journal.stage("Tracing")
    folder, patience = run.journal.folder, run.budget.trace_patience()
    return simulators_for(
        run.runner, run.machine, run.settings.model, patience, folder.path if folder else None
    )


def _describe(run: Run, space: Space, shares: dict[str, float], surveys: Sequence[Survey]) -> Record:
    """An array with one axis that could be merged is not `tuned` until it is, so that `pack` passes it on."""
    program = run.runner.program
    wanted = {name for one in wanted_buffers(program, run.settings) for name in tie_of(program, one)}
    limits = reach(run.runner.analysis, space, run.settings, shares)
    obstacles = dict.fromkeys(obstacle for one in surveys for obstacle in one.obstacles)
    return replace(
        blank_record(program, run.machine, run.settings),
        tuned=tuple(name for name in program.buffers if name in space.names and name in wanted),
        allocations=allocating_statements(program.buffers),
        omissions=limits.omissions,
        remarks=(*limits.remarks, *(Remark(Topic.AS_WRITTEN, (), one) for one in obstacles)),
    )


def _start_race(run: Run) -> Race:
    """Time the arrays as given, which tells how the rest of the budget can be spent."""
    run.journal.stage("Timing")
    race, program = Race(Bench(run.runner, checks_losers=False), run.journal.timing), run.runner.program
    timing, call = race.wall_seconds(race.given), race.given.time / min(step.weight for step in program.steps)
    run.budget.require_room(program.name, min(call, timing))
    run.runner.allow_calls_of(run.budget.call_patience(timing))
    return race


def _start_scorer(run: Run, simulators: Sequence[Any], workers: Workers) -> Scorer:
    run.journal.stage("Searching")
    program, folder = run.runner.program, run.journal.folder
    shares = call_shares(program, simulators)
    if folder:
        digest = trace_digest(simulator.trace for simulator in simulators)
        saved = folder.saved_scores(digest, program.buffers)
        scorer = Scorer(program, shares, workers, saved, lambda score: folder.add_score(digest, score))
    else:
        scorer = Scorer(program, shares, workers)
    scorer([{}], 0)  # the first call may compile, which is not the search's time
    return scorer


def _scorer_of_new_loops(run: Run, workers: Workers, loops: Rewrites) -> Score | None:
    """Their trace is short-lived, so it is scored on this machine, and its scores are not saved."""
    try:
        runner = run.runner.rewritten(loops)
        simulators = simulators_for(runner, run.machine, run.settings.model, run.budget.trace_patience())
    except (KernelError, OutOfTime, Unusable):
        return None  # the loops stay in the race, with the layouts that follow them
    own = workers.enter_context(Workers(simulators, threads=run.threads))
    return Scorer(runner.program, call_shares(runner.program, simulators), own)


def _search(run: Run, evolution: Evolution, guesses: list[Chromosome], scorer: Scorer) -> list[Candidate]:
    """By simulation alone."""
    budget = run.budget.for_search(run.timed, is_planned=run.settings.generations is not None)
    logged = partial(_log, run, evolution, scorer)
    return search(
        evolution, guesses, run.settings.generations, lambda: budget.elapsed / budget.seconds, logged
    )


def _seed(run: Run, evolution: Evolution, scorer: Scorer) -> tuple[list[Chromosome], list[Candidate]]:
    """The guesses and the baselines."""
    guesses = seed(evolution)
    _log(run, evolution, scorer)
    return guesses, baselines_for(run.runner.program, run.runner.backend, evolution.space, guesses[0])


def _log(run: Run, evolution: Evolution, scorer: Scorer) -> None:
    run.journal.generation(evolution.logbook[-1], scorer.evaluations)


def _rank(run: Run, record: Record, evolution: Evolution, scorer: Scorer) -> Record:
    """With nothing timed, the best fitness is recommended."""
    space, (guesses, baselines) = evolution.space, _seed(run, evolution, scorer)
    rows = verdict.simulated_rows(
        run.runner.program, space, baselines + _search(run, evolution, guesses, scorer)
    )
    fidelity = _fidelity(run, scorer, len(rows), min(run.budget.left, _TABLE_SHARE * run.budget.elapsed))
    rows = _scored(rows, scorer, max(fidelity, evolution.fidelity), LoopOrders(evolution, Genes(space, ())))
    chosen = min((n for n, row in enumerate(rows) if row.eligible), key=lambda n: rows[n].cost)
    shares = gain_shares(
        replace(rows[chosen], plan=run.runner.program.changes(rows[chosen].plan)), space, scorer, None
    )
    return replace(record, candidates=tuple(rows), chosen=chosen, shares=shares)


def _select(
    run: Run, race: Race, orders: LoopOrders, scorer: Scorer, heat: Sequence[float]
) -> tuple[list[Candidate], RaceBudget]:
    """Breed and time plans. Planned generations all come first, so that no timing can sway them."""
    budget, is_planned = run.budget.for_race(race), run.settings.generations is not None
    evolution = orders.written
    guesses, baselines = _seed(run, evolution, scorer) if evolution.space.slots else ([], [])
    if is_planned and guesses:
        _search(run, evolution, guesses, scorer)
        budget = run.budget.for_race(race)
    selection = Selection(race, orders, heat, None if is_planned else partial(_log, run, evolution, scorer))
    selection.run(baselines, budget)
    return baselines, budget


def _measure(
    run: Run,
    record: Record,
    race: Race,
    orders: LoopOrders,
    scorer: Scorer,
    heat: Sequence[float],
) -> Record:
    """Find the fastest plan on the hardware, and prove it and its edits on fresh timings."""
    space = orders.written.space
    baselines, budget = _select(run, race, orders, scorer, heat)
    found = decide(race, budget, partial(attempts_for, race, budget) if run.edits else lambda winner: [])
    shares = gain_shares(found.winner, space, scorer, budget) if found and found.is_gain else None
    wanted = (
        [found.winner, *parts_of(found.winner).values(), *(one.candidate for one in found.attempts)]
        if found
        else []
    )
    rows = [replace(row, speedup=race.speedup(row)) for row in verdict.timed_rows(race, baselines, wanted)]
    seconds = min(run.budget.left, run.budget.enough(TABLE_SECONDS))
    rows = _scored(rows, scorer, _fidelity(run, scorer, len(rows), seconds), orders)
    record = replace(record, candidates=tuple(rows), omissions=(*record.omissions, *verdict.untried(race)))
    if not found:
        return replace(record, verdict=_without_a_gain(record))
    proved = [row.key for row in rows].index(found.winner.key)
    rows[proved] = replace(rows[proved], speedup=found.proof.speedup)
    record = replace(record, candidates=tuple(rows), proved=proved, proof=found.proof)
    if not found.is_gain:
        return replace(record, verdict=_without_a_gain(record))
    patches = tuple(patch_of(one, record) for one in found.attempts)
    return replace(
        record,
        verdict="switch",
        chosen=proved,
        shares=shares,
        patches=patches,
        with_packing=found.with_packing,
    )


def _without_a_gain(record: Record) -> Verdict:
    return "undecided" if record.omissions else "keep"


def _explain(run: Run, record: Record, evolution: Evolution, simulators: Sequence[Simulator]) -> Record:
    """Add the counts before and after, the Pareto front, and a remark if the search was cut short."""
    run.journal.stage("Explaining")
    planned, best = run.settings.generations, run.runner.program.changes(record.challenger.plan)
    best = {} if record.challenger.has_new_loops else best  # the trace is of the loops as written
    allowance = None if record.verdict == "switch" else _allowance(run, simulators, record.candidates[0])
    (before, *changed), source = explanations(run.runner, simulators, [{}, best] if best else [{}], allowance)
    remarks = record.remarks
    if planned is not None and not run.journal.searched_as_planned:
        done = len(run.journal.generations) - 1
        remarks += (Remark(Topic.SHORT_SEARCH, (str(done), str(planned))),)
    front = tuple(evolution.front()) if len(simulators) > 1 and evolution.space.slots else ()
    return replace(
        record, before=before, after=[*changed, before][0], source=source, front=front, remarks=remarks
    )


def _allowance(run: Run, simulators: Sequence[Simulator], given: Candidate | None) -> Allowance | None:
    """For finding what limits a kernel that does not gain. If untimed, it is judged by its accesses."""
    weights = [step.weight for step in run.runner.program.steps]
    calls = (
        given.time / min(weights)
        if given and given.seconds
        else sum(one.accesses for one in simulators) * _ACCESS_SECONDS
    )
    return AFTER_KEEP._replace(all=run.budget.for_a_cause(AFTER_KEEP.all), calls=calls) if run.timed else None


def _fidelity(run: Run, scorer: Scorer, count: int, seconds: float) -> int:
    """A search of so many generations must not depend on the clock."""
    if run.journal.searched_as_planned:
        return FIDELITIES - 1
    return affordable_fidelity(scorer.seconds_each, count, seconds)


def _scored(rows: Sequence[Candidate], scorer: Scorer, fidelity: int, orders: LoopOrders) -> list[Candidate]:
    plans, factors = zip(*map(orders.stand_in, rows))
    return [*map(verdict.with_score, rows, scorer(plans, fidelity), factors)]


def blank_record(program: Program, machine: Machine, settings: Settings) -> Record:
    return Record(
        name=program.name,
        verdict="simulated",
        machine=machine,
        settings=settings,
        arrays=program.buffers,
        tuned=(),
        calls=tuple(step.signature for step in program.steps),
        candidates=(Candidate(AS_GIVEN, {}),),
        chosen=0,
        evaluations=0,
        seconds=0.0,
        created="",
        versions=versions(backend_named(program.backend)),
        backend=program.backend,
        finished=False,
        origin=program.origin,
        ties=program.ties,
    )


def _closed(run: Run, known: Known) -> tuple[Record, list[Candidate]]:
    """The record with the search's figures and the time, and every score. An unfinished one gets the best."""
    record, scorer, race = known

    def sized(rows: Sequence[Candidate]) -> tuple[Candidate, ...]:
        return tuple(
            replace(row, parts={}, overhead=overhead(row.plan, record.arrays, (*{*record.tuned, *row.plan},)))
            for row in rows
        )

    ranking = scorer.ranking() if scorer else []
    if not record.finished and ranking:
        space = _space(run, Habits())
        best = [row for row in ranking if space.allows(row.plan)][:1]
        if race and race.contenders:
            best = [replace(race.fastest, speedup=race.speedup(race.fastest))] * race.fastest.is_change
        rows = (record.candidates[0], *best)
        record = replace(record, candidates=rows, chosen=len(rows) - 1)
    closed = replace(
        record,
        tuned=tuple(name for name in record.arrays if name in {*record.tuned, *record.recommended.plan}),
        candidates=sized(record.candidates),
        ranking=sized(ranking[:_RANKED_IN_RESULT]),
        front=sized(record.front),
        evaluations=scorer.evaluations if scorer else 0,
        log=run.journal.log,
        seconds=round(run.budget.elapsed, 2),
        created=datetime.now(UTC).isoformat(timespec="seconds"),
    )
    return closed, ranking
