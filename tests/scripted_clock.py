"""`layoutevo evolve SCRIPT.py` with made-up times. As a program, it is the command, and F order gains."""

import importlib
import time
from dataclasses import replace
from functools import partial
from itertools import count
from types import SimpleNamespace

from layoutevo.capturing import watching
from layoutevo.cli import entry
from layoutevo.measure.bench import Bench
from layoutevo.measure.race import Race
from layoutevo.pipeline import stages
from layoutevo.pipeline.budget import RaceBudget
from layoutevo.pipeline.diagnosing import Allowance
from layoutevo.script import stages as script_stages
from layoutevo.script.runs import Launcher
from layoutevo.simulate.estimate import Estimate
from layoutevo.simulate.workers import Workers

QUICK = ["--generations", "0", "--budget", "3000"]
NO_TIME = Allowance(0, 0)  # for timing the lines after `keep`, which would read the real clock
_really_run, _really_compile, _really_count = Launcher.run, Race.compile, watching._count
_TICK, _CAPTURED_CALL = 1e-3, 1e-5  # seconds
# The modules that decide by the time, or hand a time to those that do. Those that wait keep the real clock.
_CLOCK_READERS = """
api.evolve api.single_call api.validate cli.evolve cli.layouts script.stages measure.comparison measure.race
pipeline.budget pipeline.scorer pipeline.selection pipeline.shares backends.interface
backends.numba_cpu.deadline backends.numba_cpu.handover backends.numba_cpu.runner
"""


def in_f_order(layouts):
    return all(layout.strides and layout.strides[0] == 1 and not any(layout.pad) for layout in layouts)


def install(set_attribute, gain=in_f_order, whole=1.5, repeated=None):
    """Layouts that `gain` halve a kernel's time, and any patch gains `whole`. Runs are made only once."""
    known = {}

    def sample(bench, step, plan):
        layouts = step.layouts(plan)
        wanted = [place for place, name in step.arrays.items() if step.buffers[name].nbytes > 4096]
        return 0.5 if layouts and gain(layouts.values()) and len(layouts) == len(wanted) else 1.0

    def run(launcher, edit=None, observed=False, slowed=False):
        if observed or (id(edit), False, slowed) not in known:
            known[id(edit), observed, slowed] = _really_run(launcher, edit, observed=observed, slowed=slowed)
        else:
            launcher.runs += 1
        timed = {"seconds": 1 if edit else whole, "repeated": 0.1 if edit else 0.1 * (repeated or whole)}
        return replace(known[id(edit), observed, slowed], **timed)

    simulate(set_attribute, plans_in_a_span=10)
    # A pause during one brief call would make all other kernels look cold.
    set_attribute(watching, "_count", lambda *tallies: _really_count(*tallies[:-1], _CAPTURED_CALL))
    set_attribute(Bench, "packing_seconds", lambda bench, plan: (1.0, 1.0))
    set_attribute(Bench, "_sample", sample)
    set_attribute(Launcher, "run", run)
    set_attribute(script_stages, "LEAST_HOT_SHARE", 0)


def simulate(set_attribute, cost=lambda plan: 1.0, plans_in_a_span=40):
    """By default the simulation sees no difference."""

    def estimates(workers, plans, fidelity):
        return ((n, [Estimate(cost(plan), 0.0)] * len(workers._payload)) for n, plan in enumerate(plans))

    set_attribute(Workers, "estimates", estimates)
    set_attribute(stages, "AFTER_KEEP", NO_TIME)
    steady_pace(set_attribute, plans_in_a_span)


def counted_clock(set_attribute):
    """Time passes only when it is read, by one tick, so a run is the same on any machine and at any load."""
    read = partial(next, count(time.monotonic(), _TICK))
    for name in _CLOCK_READERS.split():
        module = importlib.import_module(f"layoutevo.{name}")
        set_attribute(module, "time", SimpleNamespace(monotonic=read, perf_counter=read))


def steady_pace(set_attribute, plans_in_a_span=40):
    """Patience goes by the number of timings, and one generation is bred beside each compilation."""

    def compile(race, candidate, meanwhile):
        if meanwhile and not race._is_compiled(candidate):
            meanwhile()
            _really_compile(race, candidate, partial(time.sleep, 0.01))

    counted_clock(set_attribute)
    set_attribute(Race, "compile", compile)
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
