"""What each line of a CPU kernel does to the caches."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from layoutevo.machine import Cache, Machine
from layoutevo.program import Buffer
from layoutevo.simulate.cpu.models import near_caches, tlbs_of
from layoutevo.simulate.explanation import LineCounts
from layoutevo.simulate.lines import Rows
from layoutevo.simulate.placement import Placement
from layoutevo.simulate.pycachesim import Hierarchy
from layoutevo.simulate.replay import SMALL_PAGE_BITS, levels_missed
from layoutevo.trace.model import CpuTrace, Window
from layoutevo.trace.words import ARRAYS, PLACES, places_of

_LONGEST_EXACT = 1 << 21  # accesses; a longer run is sampled
_ROOMY_WAYS = 64  # enough that no miss is a conflict
_WORDS_FOR_USE = 1 << 16  # of a window; many times what fills L1
_RARE_WORDS, _MOST_WINDOWS = 1 << 17, 24  # for the accesses that only the whole run has


class Repeats(NamedTuple):
    """How many `calls` are made, and the bytes of the arrays that only `others` use."""

    calls: float
    others: int

    def warm_share(self, cache: Cache, own: float) -> float:
        """Of the calls, those that find a cache as the one before left it, with `own` bytes of arrays."""
        return max(1 - 1 / self.calls, 0) * (not self.others or own + self.others <= cache.size)


ONCE = Repeats(1, 0)


class CpuLines:
    """A short run is replayed whole. Of another, `windows` are, and more where those lack an access."""

    def __init__(
        self, trace: CpuTrace, windows: Sequence[Window], buffers: Mapping[str, Buffer], machine: Machine
    ) -> None:
        self._machine = machine
        self.is_exact = trace.whole is not None and trace.accesses <= _LONGEST_EXACT
        self._windows = (
            [Window(trace.whole[:0], trace.whole)]
            if trace.whole is not None and self.is_exact
            else _with_every_place(windows, trace)
        )
        counts = np.bincount(
            places_of(trace.probes if trace.whole is None else trace.whole), minlength=PLACES
        )
        for window in self._windows if trace.whole is None else ():  # a place may be too rare for the probes
            counts = np.maximum(counts, np.bincount(places_of(window.measured), minlength=PLACES) > 0)
        self._accesses = counts * (trace.accesses / np.sum(counts))
        stretches = [window.measured for window in self._windows]
        self._rows = Rows(trace.arrays, trace.lines, buffers, np.flatnonzero(counts), stretches)

    def counts(
        self, placement: Placement, last_level: Callable[[Placement], np.ndarray], repeats: Repeats
    ) -> list[LineCounts]:
        """`last_level` gives each array's misses in a cache that windows cannot warm up."""
        rows, caches = self._rows, self._machine.caches if self.is_exact else near_caches(self._machine)
        line_bits = np.full_like(placement.stretches, caches[0].line.bit_length() - 1)
        scattered, sums = placement._replace(stretches=line_bits), np.zeros((2 * len(caches) + 4, PLACES))
        for window in self._windows:
            sums += self._window_counts(window, placement, scattered, caches)
        if self.is_exact and repeats.calls > 1:
            whole = self._windows[0].measured
            again = self._window_counts(Window(whole, whole), placement, scattered, caches)
            warm = [repeats.warm_share(cache, placement.footprints.sum()) for cache in caches]
            sums += np.array([0, warm[0], 0, 0, *warm, *warm])[:, None] * (again - sums)
        sampled, page_misses, fetched, used, *levels = sums
        scale = self._accesses / np.maximum(sampled, 1)
        real, ideal = ([rows.totals(one * scale) for one in part] for part in np.split(np.array(levels), 2))
        if len(caches) < len(self._machine.caches):
            real.append(self._shared_out(last_level(placement), real[-1]))
            ideal.append(self._shared_out(last_level(scattered), real[-2]))
        accesses, pages = rows.totals(self._accesses), rows.totals(page_misses * scale)
        fetched, used = rows.totals(fetched), rows.totals(used)
        names = [cache.name for cache in self._machine.caches]
        return [
            LineCounts(
                *key,
                accesses=round(accesses[n]),
                misses={name: round(level[n]) for name, level in zip(names, real)},
                used=round(min(used[n] / fetched[n], 1), 4) if fetched[n] else None,
                walks=rows.walks(n, placement, levels[0]),
                conflicts={name: round(max(a[n] - b[n], 0)) for name, a, b in zip(names, real, ideal)},
                page_misses=round(pages[n]),
            )
            for n, key in enumerate(rows)
        ]

    def _shared_out(self, by_array: np.ndarray, arriving: np.ndarray) -> np.ndarray:
        """Among each array's rows, as they miss the level before."""
        arrays = self._rows.arrays
        totals = np.bincount(arrays, arriving, len(by_array))
        return arriving * np.minimum(by_array / np.maximum(totals, 1), 1)[arrays]

    def _window_counts(
        self, window: Window, placement: Placement, scattered: Placement, caches: Sequence[Cache]
    ) -> np.ndarray:
        """By place: accesses, page misses, bytes fetched and used, each level's misses, and those at best."""
        words, warm = np.concatenate([window.warm, window.measured]), len(window.warm)
        places, addresses = places_of(words), placement.addresses(words)
        arrays = places % ARRAYS

        def missed(where: np.ndarray, stretches: np.ndarray, levels: Sequence[Cache]) -> np.ndarray:
            hierarchy = Hierarchy(levels)
            return levels_missed(
                where, stretches, hierarchy.addresses, levels[0].line.bit_length() - 1, levels[0].sets
            )

        def count(flags: np.ndarray) -> np.ndarray:
            return np.bincount(places[warm:][flags[warm:]], minlength=PLACES)

        real = missed(addresses, placement.stretches[arrays], caches)
        ideal = missed(addresses, scattered.stretches[arrays], [*map(_roomy, caches)])
        tlbs, pages = tlbs_of(self._machine), addresses >> placement.pages[arrays] << SMALL_PAGE_BITS
        walks = missed(pages, np.full(len(words), SMALL_PAGE_BITS), tlbs) == len(tlbs)
        part = np.s_[:] if self.is_exact and not warm else np.s_[warm : warm + _WORDS_FOR_USE]
        use = _use(
            places[part], addresses[part], real[part] > 0, placement.sizes, caches[0].line, self.is_exact
        )
        levels = [count(depth > level) for depth in (real, ideal) for level in range(len(caches))]
        return np.array([count(np.ones(len(words), bool)), count(walks), *use, *levels])


def _with_every_place(windows: Sequence[Window], trace: CpuTrace) -> list[Window]:
    """A window is added for each phase of the run that the others miss."""
    chosen, seen = [*windows], np.zeros(PLACES, bool)
    for window in chosen:
        seen[places_of(window.measured)] = True
    for window in (*trace.windows, *trace.spares):
        if not seen[places := places_of(window.measured)].all():
            chosen.append(window)
            seen[places] = True
    if trace.whole is not None:
        places = places_of(trace.whole)
        while len(chosen) < _MOST_WINDOWS and not seen[places[at := int(seen[places].argmin())]]:
            chosen.append(
                Window(trace.whole[max(at - _RARE_WORDS, 0) : at], trace.whole[at : at + _RARE_WORDS])
            )
            seen[places_of(chosen[-1].measured)] = True
    return chosen


def _roomy(cache: Cache) -> Cache:
    lines = cache.sets * cache.ways
    return replace(cache, sets=max(lines // _ROOMY_WAYS, 1), ways=min(lines, _ROOMY_WAYS))


def _use(
    places: np.ndarray,
    addresses: np.ndarray,
    missed: np.ndarray,
    sizes: np.ndarray,
    line: int,
    is_whole: bool,
) -> tuple[np.ndarray, np.ndarray]:
    """By place, the bytes that its misses fetch, and those of them that any access uses before the next miss.

    Lines that arrive late in a part of a run may not have had their use yet, and are left out.
    """
    order = np.argsort(addresses // line, kind="stable")
    lines, starts = (
        addresses[order] // line,
        missed[order] | (np.diff(addresses[order] // line, prepend=-1) != 0),
    )
    stays, firsts = np.cumsum(starts) - 1, order[starts]
    _, distinct = np.unique(stays * line + addresses[order] - lines * line, return_index=True)
    used = np.minimum(np.bincount(stays[distinct], sizes[places[order][distinct] % ARRAYS]), line)
    counts = missed[firsts] & (is_whole | (firsts < len(places) // 2))
    fetchers = places[firsts][counts]
    return np.bincount(fetchers, minlength=PLACES) * line, np.bincount(fetchers, used[counts], PLACES)
