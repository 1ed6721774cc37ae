"""Which loads of a trace read what the turn before has stored."""

from collections import Counter

from layoutevo.trace.model import CpuTrace
from layoutevo.trace.phases import evenly
from layoutevo.trace.words import SITE_SHIFT, STORE

_WINDOWS, _WORDS = 8, 1 << 12
_USUALLY = 0.7  # of a site's loads


def carried_lines(trace: CpuTrace) -> set[tuple[str, str]]:
    """The line of each site that usually reads what was stored since its last visit, and the store's."""
    found = set()
    for window in (*evenly(trace.windows, _WINDOWS), *trace.spares):
        words = window.measured[:_WORDS].tolist()
        stores: dict[int, tuple[int, int]] = {}  # by element: when, and from which site
        visits: dict[int, int] = {}
        loads, waits = Counter[int](), Counter[tuple[int, int]]()
        for now, word in enumerate(words):
            site, element = word >> SITE_SHIFT, word & (1 << SITE_SHIFT) - 1 & ~STORE
            if word & STORE:
                stores[element] = now, site
                continue
            when, storing = stores.get(element, (-1, 0))
            waits[site, storing] += when > visits.get(site, now)
            loads[site] += 1
            visits[site] = now
        found |= {pair for pair, count in waits.items() if count > _USUALLY * loads[pair[0]]}
    return {(trace.lines[a], trace.lines[b]) for a, b in found if max(a, b) < len(trace.lines)}
