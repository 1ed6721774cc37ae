"""What a run found, as plain data. Its fields are the keys of the result file."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

from layoutevo.backends.interface import ChangedLine
from layoutevo.candidate import OUT_OF_TIME, Candidate, Speedup
from layoutevo.errors import InputError, brief
from layoutevo.layout import Plan, format_shape
from layoutevo.machine import Machine
from layoutevo.measure.proof import Proof
from layoutevo.measure.statistics import LEAST_GAIN, LEAST_TILED_GAIN
from layoutevo.program import Buffer, Origin, Signature
from layoutevo.result.profile import Profile
from layoutevo.result.script import ScriptFinding
from layoutevo.result.settings import Settings
from layoutevo.simulate.explanation import Explanation

Verdict = Literal["switch", "keep", "undecided", "simulated"]


@dataclass(frozen=True)
class Generation:
    generation: int
    fidelity: int
    evaluations: int
    best: float
    mean: float
    worst: float
    seconds: float


@dataclass(frozen=True)
class PlainTrial:
    """A row's strided plan in plain arrays, as its NumPy code gives them: the gain, or why there is none."""

    row: int
    speedup: Speedup | None
    remark: str = ""

    @property
    def gains(self) -> bool:
        """Few timings can leave the interval wide, so this asks only for the figure itself."""
        return bool(self.speedup and self.speedup.value > LEAST_GAIN)


@dataclass(frozen=True)
class SharedEdit:
    """Changed `lines` of a GPU kernel for its arrays in shared memory: their gain, or why there are none."""

    lines: tuple[ChangedLine, ...]
    speedup: Speedup | None
    remark: str = ""


@dataclass(frozen=True)
class GainShares:
    """What each of a plan's changes adds to the others, as `parts` of 1: simulated, unless `timed`."""

    parts: dict[str, float]
    timed: bool


@dataclass(frozen=True, repr=False)
class Record:
    """`chosen` is the recommended row of `candidates`, and row 0 is the arrays as given.

    `untried` says which hot arrays and baselines were never tried, and why. `allocations` has the
    statement that allocates each buffer that a kernel makes, where its source was found.
    `plain` has a trial for each plan `for_numpy`, if the run was timed. With a `script`, the verdict and the
    speed-up are the whole program's, while the candidates and the proof are still those of its kernels.
    `before` and `after` explain the arrays as given and the `challenger`, on the lines in `source`.
    """

    name: str
    verdict: Verdict
    machine: Machine
    settings: Settings
    arrays: dict[str, Buffer]
    tuned: tuple[str, ...]
    calls: tuple[Signature, ...]
    candidates: tuple[Candidate, ...]
    chosen: int
    evaluations: int
    seconds: float
    created: str
    versions: dict[str, str]
    backend: str = "numba_cpu"
    finished: bool = True
    origin: Origin | None = None
    proof: Proof | None = None
    ties: tuple[tuple[str, ...], ...] = ()
    allocations: dict[str, str] = field(default_factory=dict)
    log: tuple[Generation, ...] = ()
    ranking: tuple[Candidate, ...] = ()
    front: tuple[Candidate, ...] = ()
    before: Explanation | None = None
    after: Explanation | None = None
    untried: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    command: str = ""
    plain: tuple[PlainTrial, ...] = ()
    script: ScriptFinding | None = None
    shared_edit: SharedEdit | None = None
    source: dict[str, str] = field(default_factory=dict)
    shares: GainShares | None = None

    def __post_init__(self) -> None:
        rows = [self.chosen, self.proof.challenger] if self.proof else [self.chosen]
        rows += [trial.row for trial in self.plain]
        if not all(0 <= row < len(self.candidates) for row in rows) or not self.calls:
            raise InputError("it points to a candidate or a call that it does not hold")
        if self.verdict == "switch" and not self.interval:
            raise InputError("its verdict is switch, but it holds no timings")
        named = {*self.tuned, *(name for call in self.calls for name in call.arrays.values())}
        named |= {row.array for side in (self.before, self.after) if side for row in side.lines}
        if unknown := named.union(*self.ties, self.allocations) - self.arrays.keys():
            raise InputError(f"it names the array {brief(min(unknown))}, but does not describe it")

    def plan(self, row: Candidate) -> Plan:
        """The layouts of the arrays that a row changes."""
        return row.plan

    @property
    def recommended(self) -> Candidate:
        return self.candidates[self.chosen]

    @property
    def ran_out_of_time(self) -> bool:
        """Whether a larger budget would let more be tried."""
        return not self.finished or any(OUT_OF_TIME in sentence for sentence in self.untried)

    @property
    def challenger(self) -> Candidate:
        """The recommended row or, if that is the arrays as given, the best other one that was proved."""
        return self.candidates[self.chosen or (self.proof.challenger if self.proof else 0)]

    def profile(self, explanation: Explanation | None) -> Profile | None:
        """`before` or `after`, with the source."""
        layouts = self.challenger.layouts if explanation is not self.before else {}
        if explanation is None:
            return None
        return Profile(self.name, self.machine, self.arrays, explanation, self.source, layouts)

    @property
    def block(self) -> tuple[int, ...] | None:
        """The recommended block shape of a GPU kernel, unless that is the given one."""
        return self.recommended.block or None

    @cached_property
    def layouts(self) -> Plan:
        """The recommended layout of each tuned array."""
        return {name: self.arrays[name].layout for name in self.tuned} | self.recommended.plan

    @property
    def fitness(self) -> float | None:
        return self.recommended.fitness

    @property
    def speedup(self) -> float | None:
        """The measured gain of the recommendation: 1.0 without a switch, and None if nothing was timed."""
        if self.verdict == "simulated":
            return None
        return self.interval.value if self.interval else 1.0

    @property
    def interval(self) -> Speedup | None:
        """The gain of a switch, with its 95% interval."""
        found = self.script or self.proof
        return found.speedup if found and self.verdict == "switch" else None

    @property
    def gaining_strided(self) -> list[Candidate]:
        """The strided plans that beat the arrays as given, the surest gain first."""
        rows = [
            (row.speedup.low, row)
            for row in self.candidates
            if row.speedup and row.eligible and self._is_for_numpy(row)
        ]
        return [row for gain, row in sorted(rows, key=lambda pair: -pair[0]) if gain > LEAST_GAIN]

    @property
    def best_strided(self) -> Candidate | None:
        """The best plan that NumPy itself can express, unless that is the arrays as given."""
        if self._is_for_numpy(self.recommended):
            return self.recommended
        return next(iter(self.gaining_strided), None) if self.recommended.plan else None

    def _is_for_numpy(self, row: Candidate) -> bool:
        return bool(row.plan) and row.is_strided and not any(self.arrays[name].shared for name in row.plan)

    @property
    def for_numpy(self) -> list[Candidate]:
        """The plans to give as NumPy code. numba takes only C and F order for contiguous, so one is such."""
        best = self.best_strided
        if not best or self.machine.gpu or best.is_contiguous:
            return [best] if best else []
        return [best, *[row for row in self.gaining_strided if row.is_contiguous][:1]]

    def plain_trial(self, row: Candidate) -> PlainTrial | None:
        return next((trial for trial in self.plain if self.candidates[trial.row] == row), None)

    @property
    def sentence(self) -> str:
        """The verdict in words."""
        if not self.finished and self.verdict != "undecided":
            return "Interrupted: these are the best layouts so far. None is proven faster."
        if self.verdict == "simulated":
            return f"Simulated for {self.machine.name}: nothing was timed, so no layout is proven faster."
        if self.verdict == "undecided":
            return " ".join(["Undecided: no gain was proved, but not everything was tried.", *self.untried])
        if self.script and self.interval:
            return f"Switch: with the patch, {self.script.extent} is {self.interval} as fast."
        if self.script and self.script.reason:
            return f"Keep your layout: {self.script.reason}."
        if not self.proof:
            return "Keep your layout: there was no other to compare it with."
        speedup, sizes = self.proof.speedup, " and ".join(format_shape(s.shape) for s in self.proof.sizes)
        if self.verdict == "switch":
            row = self.recommended
            subject = "layout" if not row.block else "layout with its block" if row.plan else "block shape"
            return f"Switch: the new {subject} is {speedup} as fast, confirmed on fresh timings at {sizes}."
        if losses := [f"{s.speedup} at {format_shape(s.shape)}" for s in self.proof.losses]:
            reason = f"and at {' and '.join(losses)}" if len(self.proof.sizes) > 1 else "which is a loss"
        elif self.proof.shows_gain:
            reason = (
                f"which is less than the {LEAST_TILED_GAIN - 1:.0%} that tiles, groups and twists must gain"
            )
        else:
            reason = f"which does not clear the noise and {LEAST_GAIN - 1:.0%}"
        return f"Keep your layout: the best other one ran at {speedup} its speed, {reason}."
