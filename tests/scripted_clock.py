"""`layoutevo evolve SCRIPT.py` with made-up times. As a program, it is the command, and F order gains."""

from dataclasses import replace

from layoutevo.cli import entry
from layoutevo.measure.bench import Bench
from layoutevo.pipeline import exploring
from layoutevo.script.runs import Launcher

QUICK = ["--generations", "0", "--budget", "3000"]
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

    set_attribute(exploring, "_MOST_WITHOUT_GAIN", 0)
    set_attribute(Bench, "packing_seconds", lambda bench, plan: (1.0, 1.0))
    set_attribute(Bench, "_sample", sample)
    set_attribute(Launcher, "run", run)


if __name__ == "__main__":
    install(setattr)
    entry.main()
