"""What a run found, as plain data. Its fields are the keys of the result file."""

import re
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

from layoutevo.candidate import Candidate, Speedup
from layoutevo.errors import InputError, brief
from layoutevo.layout import Plan
from layoutevo.machine import Machine
from layoutevo.measure.comparison import Comparison
from layoutevo.measure.statistics import LEAST_GAIN
from layoutevo.program import Buffer, Origin, Signature
from layoutevo.program.model import axes_by_buffer
from layoutevo.program.obstacle import ObstacleKind
from layoutevo.program.rewrite import Rewrites
from layoutevo.result.patch import Patch
from layoutevo.result.profile import Profile, completed
from layoutevo.result.remark import Remark
from layoutevo.result.script import ScriptRuns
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
class GainShares:
    """What each of a plan's changes adds to the others, as `parts` of 1: simulated, unless `timed`."""

    parts: dict[str, float]
    timed: bool


@dataclass(frozen=True, repr=False)
class Record:
    """`chosen` is the recommended row of `candidates`, and row 0 is the arrays as given.

    `proof` is of the row `proved`, called through `wrap` on packed arrays. `with_packing` is the same on
    plain arrays, where that could gain. `patches` has every edit that was tried. With a `script`, those and
    the verdict are the whole program's, while the candidates and the proof are still those of its kernels.
    `omissions` has the hot arrays and baselines that were never tried, and `remarks` has other limits.
    `allocations` has the statement that allocates each buffer that a kernel makes, if its source was found.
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
    proof: Comparison | None = None
    proved: int = 0
    with_packing: Comparison | None = None
    ties: tuple[tuple[str, ...], ...] = ()
    allocations: dict[str, str] = field(default_factory=dict)
    log: tuple[Generation, ...] = ()
    ranking: tuple[Candidate, ...] = ()
    front: tuple[Candidate, ...] = ()
    before: Explanation | None = None
    after: Explanation | None = None
    omissions: tuple[Remark, ...] = ()
    remarks: tuple[Remark, ...] = ()
    command: str = ""
    patches: tuple[Patch, ...] = ()
    script: ScriptRuns | None = None
    source: dict[str, str] = field(default_factory=dict)
    shares: GainShares | None = None

    def __post_init__(self) -> None:
        rows = [self.chosen, self.proved, *(patch.row for patch in self.patches)]
        if not all(0 <= row < len(self.candidates) for row in rows) or not self.calls:
            raise InputError("it points to a candidate or a call that it does not hold")
        if self.verdict == "switch" and not self.interval:
            raise InputError("its verdict is switch, but it holds no timings")
        named = {*self.tuned, *(name for call in self.calls for name in call.arrays.values())}
        named |= {row.array for side in (self.before, self.after) if side for row in side.lines}
        if unknown := named.union(*self.ties, self.allocations) - self.arrays.keys():
            raise InputError(f"it names the array {brief(min(unknown))}, but does not describe it")
        lines = {
            *self.source,
            *(row.line for side in (self.before, self.after) if side for row in side.lines),
        }
        if odd := [line for line in lines if line and not re.fullmatch(r".*:[0-9]{1,9}", line, re.DOTALL)]:
            raise InputError(f"{brief(min(odd))} is no file with the number of a line")
        if not all(
            self.candidates[row].is_strided for row in {p.row for p in self.patches if p.only_strides}
        ):
            raise InputError("it has a trial of plain arrays for a layout that they cannot have")

    @property
    def recommended(self) -> Candidate:
        return self.candidates[self.chosen]

    @property
    def ran_out_of_time(self) -> bool:
        """Whether a larger budget would let more be tried."""
        kinds = [one.obstacle.kind for one in self.omissions if one.obstacle]
        return not self.finished or ObstacleKind.BUDGET in kinds

    @property
    def challenger(self) -> Candidate:
        """The recommended row or, if that is the arrays as given, the best other one that was proved."""
        return self.candidates[self.chosen or self.proved]

    def profile(self, explanation: Explanation | None) -> Profile | None:
        """`before` or `after`, with the source."""
        layouts = self.challenger.layouts if explanation is not self.before else {}
        if explanation is None:
            return None
        return Profile(
            self.name, self.machine, self.arrays, completed(explanation, self.machine), self.source, layouts
        )

    @property
    def axes(self) -> dict[str, tuple[str, ...]]:
        """The extents that each flat buffer was given, by the arguments of its first call."""
        return axes_by_buffer(self.calls)

    @property
    def block(self) -> tuple[int, ...] | None:
        """The recommended block shape of a GPU kernel, unless that is the given one."""
        return self.recommended.block or None

    @property
    def rewrites(self) -> Rewrites:
        """The recommended changes of the kernel's code, without which its layouts may lose."""
        return self.recommended.rewrites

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
        found = next(iter(self.offered), None) if self.script else self.proof
        return found.speedup if found and self.verdict == "switch" else None

    @property
    def offered(self) -> list[Patch]:
        return [
            patch
            for patch in self.patches
            if patch.is_offered
            and patch.proof
            and (patch.text or patch.only_strides)
            and patch.of_script == bool(self.script)
        ]

    @property
    def script_patch(self) -> Patch | None:
        """The one that is offered or, failing that, the fastest that was timed."""
        timed = [(p.is_offered, p.proof.speedup.value, p) for p in self.patches if p.of_script and p.proof]
        return max(timed, key=lambda one: one[:2])[-1] if timed else None

    @property
    def offered_edit(self) -> Patch | None:
        """The patch that `layouts.patch` holds."""
        return next((patch for patch in self.offered if patch.text), None)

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
        if any(call.axes for call in self.calls):  # the kernel as it is cannot take other strides
            return False
        is_only_strides = bool(row.plan) and row.is_strided and row.keeps_the_code
        return is_only_strides and not any(self.arrays[name].shared for name in row.plan)

    @property
    def for_numpy(self) -> list[Candidate]:
        """The plans to give as NumPy code. numba takes only C and F order for contiguous, so one is such."""
        best = self.best_strided
        if not best or best.is_contiguous:
            return [best] if best else []
        return [best, *[row for row in self.gaining_strided if row.is_contiguous][:1]]

    @property
    def shared_edit(self) -> Patch | None:
        """The patch for a plan that lays out a GPU's shared memory: the one offered, or the first tried."""
        shared = {name for name, buffer in self.arrays.items() if buffer.shared}
        patches = [patch for patch in self.patches if shared & self.candidates[patch.row].plan.keys()]
        return max(patches, key=lambda patch: patch.is_offered, default=None)
