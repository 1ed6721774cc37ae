"""`layoutevo evolve SCRIPT.py` with made-up times. As a program, it is the command, and F order gains."""

from dataclasses import replace

from layoutevo.cli import entry
from layoutevo.measure.bench import Bench
from layoutevo.measure.race import Race
from layoutevo.pipeline import stages
from layoutevo.pipeline.budget import RaceBudget
from layoutevo.pipeline.diagnosing import Allowance
from layoutevo.script.runs import Launcher
from layoutevo.simulate.estimate import Estimate
from layoutevo.simulate.workers import Workers

QUICK = ["--generations", "0", "--budget", "3000"]
NO_TIME = Allowance(0, 0)  # for timing the lines after `keep`, which would read the real clock
_really_run = Launcher.run


def in_f_order(layouts):
    return all(layout.strides and layout.strides[0] == 1 and not any(layout.pad) for layout in layouts)


def install(set_attribute, gain=in_f_order, whole=1.5):
    """Layouts that `gain` halve a kernel's time, and any patch gains `whole`. Runs are made only once."""
    known = {}

    def sample(bench, step, plan, block):
        layouts = step.layouts(plan)
        wanted = [place for place, name in step.arrays.items() if step.buffers[name].nbytes > 4096]
        return 0.5 if layouts and gain(layouts.values()) and len(layouts) == len(wanted) else 1.0

    def run(launcher, edit=None, observed=False, slowed=False):
        if observed or (id(edit), False, slowed) not in known:
            known[id(edit), observed, slowed] = _really_run(launcher, edit, observed=observed, slowed=slowed)
        else:
            launcher.runs += 1
        return replace(known[id(edit), observed, slowed], seconds=1 if edit else whole)

    simulate(set_attribute, plans_in_a_span=10)
    set_attribute(Bench, "packing_seconds", lambda bench, plan: (1.0, 1.0))
    set_attribute(Bench, "_sample", sample)
    set_attribute(Launcher, "run", run)


def simulate(set_attribute, cost=lambda plan: 1.0, plans_in_a_span=40):
    """By default the simulation sees no difference. Patience goes by timings, not by the clock."""

    def estimates(workers, plans, fidelity):
        return ((n, [Estimate(cost(plan), 0.0)] * len(workers._payload)) for n, plan in enumerate(plans))

    set_attribute(Workers, "estimates", estimates)
    set_attribute(stages, "AFTER_KEEP", NO_TIME)
    spans = property(lambda budget: sum(len(one.seconds) for one in budget.race.candidates) / plans_in_a_span)
    set_attribute(RaceBudget, "spans", spans)
    set_attribute(Race, "new_plan_seconds", lambda race, plan=None, pace=0: 0.02)
    set_attribute(Race, "wall_seconds", lambda race, *candidates: 0.01 * len(candidates))


def likes_tiles(plan):
    return 0.5 if any(layout.tile for layout in plan.values()) else 1.0


def likes_padded_rows(plan):
    return 0.8 if any(str(layout) == "C+8" for layout in plan.values()) else 1.0


if __name__ == "__main__":
    install(setattr)
    entry.main()
