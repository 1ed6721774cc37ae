"""Run a range of seeds of the differential test of edited kernels, and print each failure with its source.

    python -m experiments.edits 0 300

The exit status is 1 if anything failed.
"""

import sys
from collections import Counter

from tests.differential.comparing import REFUSED
from tests.differential.edits import run_edited_case


def main(first: int, last: int) -> int:
    statuses: Counter[str] = Counter()
    failed = False
    for seed in range(first, last):
        outcome, source = run_edited_case(seed)
        statuses[outcome.status] += 1
        failed |= outcome.failed
        if outcome.failed or (outcome.status == REFUSED and outcome.detail):
            print(f"# Seed {seed}: {outcome.status}\n# {outcome.detail}\n{source}", flush=True)
    print(dict(statuses))
    return int(failed)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
