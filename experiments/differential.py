"""Run a range of seeds of the differential test, and print each failure as a small script.

    python -m experiments.differential 0 2000

One seed in six is a numba kernel, and the others are lines of NumPy. Cases run in a child process, so a
crash or a hang is one more finding. The exit status is 1 if anything failed.
"""

import argparse
import faulthandler
import multiprocessing
import os
import sys
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import replace

from tests.differential.cases import Case, Packing, draw_case
from tests.differential.comparing import CRASHED, SKIPPED, Outcome, run_case, script
from tests.differential.operations import NUMPY

# Far longer than any compilation, even on a busy machine.
HANG_SECONDS = 300


def run_watched(case: Case, packing: Packing) -> tuple[Outcome, float]:
    """The outcome and its processor time."""
    faulthandler.dump_traceback_later(HANG_SECONDS, exit=True)
    start = time.process_time()
    outcome = run_case(case, packing)
    faulthandler.cancel_dump_traceback_later()
    return outcome, time.process_time() - start


class Child:
    """A process that runs case after case, to reuse what numba compiled. If one kills it, another starts."""

    def __init__(self) -> None:
        self.cpu_seconds = 0.0
        self.start()

    def start(self) -> None:
        self.pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))

    def run(self, case: Case, packing: Packing) -> Outcome:
        try:
            outcome, seconds = self.pool.submit(run_watched, case, packing).result()
        except BrokenProcessPool:
            self.start()
            return Outcome(CRASHED, "the process died or hung")
        self.cpu_seconds += seconds
        return outcome


def isolated(child: Child, case: Case, packing: Packing, outcome: Outcome) -> tuple[Case, Outcome]:
    """One statement that fails alone, or else the fewest that fail together."""
    if len(case.statements) == 1:
        return case, outcome
    for statement in case.statements:
        alone = replace(case, statements=(statement,))
        if (found := child.run(alone, packing)).failed:
            return alone, found
    for statement in case.statements:
        fewer = replace(case, statements=tuple(other for other in case.statements if other is not statement))
        if len(fewer.statements) > 1 and (found := child.run(fewer, packing)).failed:
            case, outcome = fewer, found
    return case, outcome


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("start", type=int, help="the first seed")
    parser.add_argument("stop", type=int, help="the seed after the last")
    parser.add_argument("--only", choices=["kernels", "numpy"], help="leave out the other seeds")
    parser.add_argument("--opt", choices="0123", help="NUMBA_OPT: lower levels compile faster")
    parser.add_argument("--plain", action="store_true", help="pack nothing, to check the generator")
    parser.add_argument("--show-skipped", action="store_true", help="print what plain arrays reject too")
    parser.add_argument(
        "--isolate", type=int, default=40, help="shrink this many failures; print later ones whole"
    )
    return parser.parse_args()


def main() -> int:
    options = parse_options()
    if options.opt:
        os.environ["NUMBA_OPT"] = options.opt
    child, failures = Child(), 0
    cases: Counter[str] = Counter()
    statements: Counter[str] = Counter()
    runs: Counter[tuple[str, str, str]] = Counter()
    for case in map(draw_case, range(options.start, options.stop)):
        if options.only and (options.only == "numpy") != (case.form == NUMPY):
            continue
        cases[case.form] += 1
        statements[case.form] += len(case.statements)
        reported = set()
        for packing in [Packing("plain", {})] if options.plain else case.packings:
            outcome = child.run(case, packing)
            runs[case.form, packing.kind, outcome.status] += 1
            failures += outcome.failed
            if outcome.failed and outcome not in reported:
                smaller, found = (
                    isolated(child, case, packing, outcome)
                    if failures <= options.isolate
                    else (case, outcome)
                )
                print(script(smaller, packing, found), flush=True)
            elif outcome.status == SKIPPED and options.show_skipped and outcome not in reported:
                print(script(case, packing, outcome), flush=True)
            reported.add(outcome)
    child.pool.shutdown()

    for form in sorted(cases):
        print(f"{form}: {cases[form]} cases, {statements[form]} statements")
        for kind in sorted({kind for one, kind, _ in runs if one == form}):
            counts = [f"{n} {key[2]}" for key, n in sorted(runs.items()) if key[:2] == (form, kind)]
            print(f"  {kind}: {', '.join(counts)}")
    print(f"{cases.total()} cases, {runs.total()} runs, {failures} failed, {child.cpu_seconds:.0f} s of CPU")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
