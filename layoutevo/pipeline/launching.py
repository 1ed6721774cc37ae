"""What a GPU can change besides the layouts of arguments: its shared arrays, and the block's shape."""

from collections.abc import Sequence
from itertools import islice

from layoutevo.candidate import BLOCK_SHAPE, EVOLVED, SHARED_MEMORY, Candidate, plan_key
from layoutevo.layout import Plan
from layoutevo.measure.race import TIE
from layoutevo.pipeline.timekeeper import Timekeeper

_MOST_BLOCKS_TIMED = 3  # for one plan; a block that changes the answer makes way for the next
_RIVALS = 4  # the fastest layouts, which also get the block that suits the leader


def with_launch_settings(
    keeper: Timekeeper, leader: Candidate | None, cures: Sequence[Plan]
) -> Candidate | None:
    """The leader, once `cures` for bank conflicts and other blocks were tried alone and with the layouts."""
    race = keeper.race
    if not (cures or race.bench.runner.blocks):
        return leader
    layouts = [one.plan for one in (leader, race.best_strided, *race.contenders[:_RIVALS]) if one]
    before = {one.key for one in race.candidates} - {one.key for one in (leader, race.best_strided) if one}
    if cure := _best_cure(keeper, cures):
        layouts = [plan | cure for plan in layouts[:2]]
        for plan in layouts:
            keeper.time_essential(race.enter(EVOLVED, plan))
    if race.bench.runner.blocks:
        _try_blocks(keeper, layouts)
    race.rounds(keeper.budget.settings_deadline())
    return race.leader([one for one in race.contenders if one.key not in before])


def _best_cure(keeper: Timekeeper, cures: Sequence[Plan]) -> Plan:
    """Nothing, unless one gains. Conflicts may also be hidden behind a poor layout, so a tie will do."""
    race, entered = keeper.race, [keeper.race.enter(SHARED_MEMORY, plan) for plan in cures]
    for candidate in entered:
        keeper.time_essential(candidate)
    best = race.leader([one for one in race.contenders if one.label == SHARED_MEMORY])
    return best.plan if best and race.gain(best) * TIE > 1 else {}


def _try_blocks(keeper: Timekeeper, layouts: Sequence[Plan]) -> None:
    """The arrays as given, the leader and the best strided plan each get the block that suits them."""
    race = keeper.race
    for plan in {plan_key(one): one for one in ({}, *layouts[:2])}.values():
        for block in islice(race.bench.runner.quickest_blocks(plan), _MOST_BLOCKS_TIMED):
            candidate = race.enter(EVOLVED if plan else BLOCK_SHAPE, plan, block=block)
            keeper.time_essential(candidate)
            if race[candidate].seconds:
                break
    for plan in layouts if (block := race.fastest.block) else ():
        keeper.time_essential(race.enter(EVOLVED, plan, block=block))
