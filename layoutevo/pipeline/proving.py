"""Proving the leader of the race, together with the ways in which its user can have the gain."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace

from layoutevo.backends.interface import Unusable
from layoutevo.candidate import LEAST_GAIN, LEAST_TILED_GAIN, Candidate
from layoutevo.errors import LayoutevoError
from layoutevo.measure import statistics
from layoutevo.measure.comparison import Comparison
from layoutevo.measure.confirmation import Way, confirm, with_packing_costs
from layoutevo.measure.race import QUIET, Race
from layoutevo.measure.repeating import settle
from layoutevo.pipeline.budget import RaceBudget
from layoutevo.pipeline.handing_over import Attempt, best_attempt, packing_by_itself
from layoutevo.program.obstacle import ObstacleKind

_MOST_ATTEMPTS = 3
_LIKELY_GAIN = 1.15  # a leader this far ahead will be proved, so its edits join its first proof
_WORTH_SETTLING = 0.005  # the expected gain of another timing, after a proof that failed in noise
Edits = Callable[[Candidate], list[Attempt]]
"""Tries the edits for a plan."""


@dataclass(frozen=True)
class Finding:
    """The `proof` is through `wrap`, on packed arrays, and the one `with_packing` on plain arrays."""

    winner: Candidate
    proof: Comparison
    attempts: tuple[Attempt, ...] = ()
    with_packing: Comparison | None = None

    @property
    def is_gain(self) -> bool:
        """The arrays as given are a strided plan too, so tiles must beat them by their margin."""
        return self.proof.shows_gain and (
            self.winner.is_small_edit or self.proof.speedup.value >= LEAST_TILED_GAIN
        )


def decide(race: Race, budget: RaceBudget, edits: Edits | None) -> Finding | None:
    """If the leader's gain fades, the plans that it had beaten get a turn."""
    tried: set[Hashable] = set()
    found, leader = None, race.leader()
    while leader and len(tried) < _MOST_ATTEMPTS:
        try:
            is_likely = race.gain(leader) > _LIKELY_GAIN
            found = _proved(race, budget, leader, edits if is_likely else None)
            if found.is_gain and edits and not is_likely:
                found = _proved(race, budget, leader, edits, found.proof)
        except Unusable as error:
            if error.obstacle.kind != ObstacleKind.WRONG_OUTPUT:
                raise LayoutevoError(
                    f"The winner could not be timed again: {error}. Resume the run once that is cured."
                ) from None
            race.drop(leader, error.obstacle)
            leader = race.leader(tried)
            continue
        tried.add(leader.key)
        leader = None if found.is_gain else _next_hope(race, budget, found.proof, tried)
    return found


def _proved(
    race: Race, budget: RaceBudget, leader: Candidate, edits: Edits | None, proof: Comparison | None = None
) -> Finding:
    """`proof` is the leader's, if it has one already."""
    wrapped: Way = race.bench.as_called, leader
    if not proof and edits:  # it raises before any edit is compiled, if the plan changes the answer
        race.time_apart(*wrapped)
    attempts, costs = (
        edits(leader) if edits else [],
        race.bench.packing_seconds(leader.plan) if edits else None,
    )
    offered = best_attempt(attempts, race)
    # Packing on each call is worth a look only where the gain of one call repays it well.
    may_pay = bool(costs) and race.pace(leader) + 2 * sum(costs or ()) < race.pace(race.given) / _LIKELY_GAIN
    by_name = packing_by_itself(offered, race, budget) if offered and may_pay else None
    ways = {"wrap": wrapped} if not proof else {}
    ways |= {name: one.way for name, one in (("edit", offered), ("by name", by_name)) if one}
    if may_pay and race.bench.runner.has_wrapper:
        ways["plain arrays"] = race.bench.packing_each_call(), leader
    found = dict(
        zip(ways, confirm(race, [*ways.values()], budget.end, budget.whole.thorough) if ways else ())
    )
    proof = proof or found["wrap"]
    if proof.shows_gain or not proof.pack_seconds:
        proof = with_packing_costs(proof, *(costs or race.bench.packing_seconds(leader.plan)))
    if offered:
        proved = replace(offered, proof=found["edit"], is_offered=found["edit"].shows_gain)
        if by_name and found["by name"].shows_gain:
            proved = replace(proved, handover=by_name.handover, with_packing=found["by name"])
        attempts[attempts.index(offered)] = proved
    return Finding(leader, proof, tuple(attempts), found.get("plain arrays"))


def _next_hope(race: Race, budget: RaceBudget, failed: Comparison, tried: set[Hashable]) -> Candidate | None:
    noise = max(race.noise, statistics.noise([failed.given, failed.changed]))
    if noise > 2 * QUIET:  # which the proof may have been the first to show
        settle(race, lambda one: one.promise > _WORTH_SETTLING and budget.has_room(one.seconds), noise)
    following, to_beat = (
        race.leader(tried),
        (1 + min(noise, 2 * QUIET)) * max(failed.speedup.value, LEAST_GAIN),
    )
    return following if following and budget.has_room(0) and race.gain(following) > to_beat else None
