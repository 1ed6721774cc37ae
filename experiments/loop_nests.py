"""Run a range of seeds of the differential test of changed loops, and print each failure.

    python -m experiments.loop_nests 0 3000

With `--plant`, the proof overlooks every dependence, and failures are expected. The exit status is 1 if
anything failed.
"""

import argparse
import faulthandler
import multiprocessing
import os
import sys
import tempfile
import traceback
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from unittest import mock

from experiments.harness import table
from layoutevo.rewriting.loops.proof import Proof
from tests.differential.loop_changes import EQUAL, REFUSED, WRONG, Outcome, check_nest
from tests.differential.nests import draw_nest

CRASHED = "crashed"
HANG_SECONDS = 120
SEEDS_OF_A_POOL = 200  # numba frees no compiled code


def checked(seed: int, is_planted: bool) -> Outcome:
    fault = mock.patch.object(Proof, "is_overtaken", return_value=False) if is_planted else nullcontext()
    with fault, tempfile.TemporaryDirectory() as folder:
        faulthandler.dump_traceback_later(HANG_SECONDS, exit=True)
        try:
            return check_nest(seed, Path(folder).resolve())
        except Exception:
            return Outcome(CRASHED, details=draw_nest(seed).text + traceback.format_exc())


def outcomes(seeds: range, jobs: int, is_planted: bool) -> Iterator[Outcome]:
    for first in range(0, len(seeds), SEEDS_OF_A_POOL):
        print(f"from seed {seeds[first]}", file=sys.stderr, flush=True)
        with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn")) as pool:
            yield from pool.map(partial(checked, is_planted=is_planted), seeds[first:][:SEEDS_OF_A_POOL])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("start", type=int, help="the first seed")
    parser.add_argument("stop", type=int, help="the seed after the last")
    parser.add_argument("--opt", choices="0123", help="NUMBA_OPT: lower levels compile faster")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--plant", action="store_true", help="plant a fault in the proof")
    options = parser.parse_args()
    if options.opt:
        os.environ["NUMBA_OPT"] = options.opt
    seeds, counts = range(options.start, options.stop), Counter[tuple[str, str]]()
    for seed, outcome in zip(seeds, outcomes(seeds, options.jobs, options.plant)):
        groups = ["all", *(draw_nest(seed).hazards or ["no hazard"]), outcome.way]
        groups += ["raised on some input"] * bool(outcome.raised)
        counts.update((group, outcome.status) for group in groups if group)
        if outcome.details:
            print(f"# Seed {seed}, {outcome.status}: {outcome.details}", flush=True)
    statuses = (EQUAL, REFUSED, WRONG, CRASHED)
    groups = sorted({group for group, _ in counts})
    print(table(["nests", *statuses], ([one, *(counts[one, end] for end in statuses)] for one in groups)))
    return 1 if counts["all", WRONG] or counts["all", CRASHED] else 0


if __name__ == "__main__":
    sys.exit(main())
