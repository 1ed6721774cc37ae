"""What a GPU can change besides the layouts of arguments: its shared arrays, and the block's shape."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import islice

from layoutevo.candidate import BLOCK_SHAPE, LEAST_GAIN, SHARED_MEMORY, Candidate
from layoutevo.layout import Plan
from layoutevo.measure.race import Race
from layoutevo.measure.repeating import settle
from layoutevo.pipeline.budget import RaceBudget

_MOST_BLOCKS_TIMED = 3  # for one plan; a block that changes the answer makes way for the next
_RIVALS = 4  # the fastest layouts, which also get the block that suits the leader
_WORTH_SETTLING = 0.005  # the expected gain of another timing


def try_launch_settings(race: Race, budget: RaceBudget, cures: Sequence[Plan]) -> None:
    """Time `cures` for bank conflicts and other blocks, alone and with the fastest layouts."""

    def timed(candidate: Candidate) -> Candidate:
        entered = race.enter(candidate)
        has_room = not race.contenders or budget.has_room(race.wall_seconds(entered))
        return race.try_out(entered) if has_room and not (entered.seconds or entered.obstacle) else entered

    layouts = [one for one in (race.leader(), race.best_strided, *race.contenders[:_RIVALS]) if one]
    cured = [one for one in (timed(Candidate(SHARED_MEMORY, plan)) for plan in cures) if one.seconds]
    # Conflicts may be hidden behind a poor layout, so a cure that only ties will do.
    if cured and race.gain(cure := min(cured, key=race.merit)) * LEAST_GAIN > 1:
        layouts = [timed(replace(one, plan=one.plan | cure.plan)) for one in layouts[:2]]
    for one in {one.key: one for one in (Candidate(BLOCK_SHAPE, {}), *layouts[:2])}.values():
        blocks = islice(race.bench.runner.quickest_blocks(one.plan), _MOST_BLOCKS_TIMED)
        any(timed(replace(one, block=block)).seconds for block in blocks)
    for one in layouts if (block := race.fastest.block) else ():
        timed(replace(one, block=block))
    settle(race, lambda one: one.promise > _WORTH_SETTLING and budget.has_room(one.seconds))
