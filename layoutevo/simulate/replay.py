"""The compiled loops that feed pycachesim.

They share their helpers and so share a file: numba's disk cache notices changes to this file only.
"""

import numpy as np
from numba import njit, uint64

from layoutevo.compiling import cached_jit
from layoutevo.machine.spec import MAX_LEVELS
from layoutevo.simulate.pycachesim import cache_load, cache_store, misses
from layoutevo.trace.words import ARRAY_SHIFT, ARRAYS, COORDINATE_BITS, SITE_SHIFT, SITES, STORE

SKIPPED_LOADS, SKIPPED_STORES = range(2)
# Columns of the default model's counts. From MISSES on, each level has one for each kind of miss.
STORE_LINES, ALIASES, NEAR_TLB_WAITS, TLB_MISSES, NEW_PAGES, MISSES = range(6)
HIDDEN, LEADING = range(2)  # a leading miss follows a jump, and the core waits for it
KINDS = 2
COLUMNS = MISSES + KINDS * MAX_LEVELS
# Columns of the GPU's counts. A request waits for L1, for L2 or for memory, in that order of columns.
REQUESTS, LANES, WORDS, WORK, PASSES, LINES, SECTORS, L2_LINES, L2_SECTORS = range(9)
STORED_LINES, STORED_SECTORS, MEMORY_PAGES, MEMORY_SECTORS, L1_WAITS, L2_WAITS, MEMORY_WAITS = range(9, 16)
REWRITTEN_PAGES = 16  # those of the pages that are opened by a store to a part of a sector
GPU_COLUMNS = 17
# Columns of the table of a GPU's sites.
SITE_WORK, SITE_WAITS, SITE_IS_ATOMIC = range(3)
# A row that says how an array's words are rewritten: the kinds of change, the shift and mask of the twisted
# coordinate and of the other one, what the other is multiplied by, and where a skew wraps.
KIND, REWRITE = 0, 7
SKEWED, SWIZZLED, NUMBERED = 1, 2, 4
# An array's row of an outline begins so. Then comes what each bit of a word adds to the element's number and
# to the address, and what a `Placement` says of the array.
ELEMENT_WEIGHTS, BYTE_WEIGHTS = REWRITE, REWRITE + COORDINATE_BITS
START, SIZE, STRETCH, PAGE, STORAGE, OUTLINE = (BYTE_WEIGHTS + COORDINATE_BITS + n for n in range(6))
_TABLE_BITS, _TABLES = 11, 4  # for each array
TABLE = _TABLES << _TABLE_BITS
_ERA_SHIFT, ERAS = 52, 2048  # the bits above every physical address

_BURST = 32  # requests that a warp makes before the others have their turn
_RECENT_STORES = 4096
SMALL_PAGE_BITS, LINE_BYTES = 12, 64
STORAGE_BITS = 44  # an address has the number of its storage above these
SWEEP = 1 << 10  # indices in a table of `Sweeps`
PAGE_SLOTS, STORE_SLOTS = 1024, 1024
_OPEN_PAGES, _PAGE_LINE_BITS = 32, 6  # that a prefetcher follows at once, each of 64 lines
_TLB_SPACING = (1 << 32) + 5  # pages between storages, which so start in different sets
_STORE_QUEUE = 32  # accesses for which a store may be mistaken for one to the same place in another page
# What is kept for the whole core, each site, each page that missed lately, and each place in a page.
CORE_FIELDS, SITE_FIELDS, PAGE_FIELDS, STORE_FIELDS = 4 + MAX_LEVELS, 3, 2, 2
_STORED_LINE, _TLB_WAIT, _MISS_WAIT, _OPENED, _SEEN = range(5)
_LAST_PAGE, _LAST_LINE, _LAST_STEP = range(SITE_FIELDS)
_PAGE, _WHEN_MISSED = range(PAGE_FIELDS)
_ADDRESS, _UNTIL = range(STORE_FIELDS)
# Without `_nrt=False`, each call of a helper would count references to its arrays, atomically.
_hot = cached_jit(nogil=True, _nrt=False)


@njit(inline="always")
def _address(tables: np.ndarray, array: int, word: int) -> int:
    at = array << 13  # four tables of 2048 entries for each array
    low = tables[uint64(at + (word & 2047))] + tables[uint64(at + 2048 + (word >> 11 & 2047))]
    high = tables[uint64(at + 4096 + (word >> 22 & 2047))] + tables[uint64(at + 6144 + (word >> 33 & 2047))]
    return low + high


@_hot
def _fill(tables: np.ndarray, weights: np.ndarray, start: int) -> None:
    """Entry n of a table is the sum of the weights that the bits of n pick. Unused bits weigh -1."""
    for part in range(_TABLES):
        table = tables[part << _TABLE_BITS :]
        table[0] = 0 if part else start
        for bit in range(_TABLE_BITS):
            weight, upper = weights[part * _TABLE_BITS + bit], table[1 << bit :]
            for n in range(1 << bit if weight >= 0 else 0):
                upper[n] = table[n] + weight


@_hot
def fill_tables(rows: np.ndarray, tables: np.ndarray, elements: np.ndarray) -> None:
    """From an outline, the tables of addresses and of elements' numbers."""
    for array in range(len(rows)):
        at = array * TABLE
        _fill(tables[at:], rows[array, BYTE_WEIGHTS:START], rows[array, START])
        _fill(elements[at:], rows[array, ELEMENT_WEIGHTS:BYTE_WEIGHTS], 0)


@njit(inline="always")
def _rewrite_of(rewrites: np.ndarray, array: int) -> tuple[int, ...]:
    """An array's row as a tuple, which stays in registers."""
    n = uint64(array)
    twisted, other = (rewrites[n, 1], rewrites[n, 2]), (rewrites[n, 3], rewrites[n, 4])
    return (rewrites[n, KIND], *twisted, *other, rewrites[n, 5], rewrites[n, 6])


@njit(inline="always")
def _rewritten(word: int, rewrite: tuple[int, ...], elements: np.ndarray) -> int:
    """The word with its coordinates twisted and, if need be, replaced by its element's number."""
    kind, own_shift, own_mask, by_shift, by_mask, factor, extent = rewrite
    flips = (word >> by_shift & by_mask) * factor
    if kind & SKEWED:
        own = word >> own_shift & own_mask
        skewed = own + flips
        skewed = skewed + extent if skewed < 0 else skewed - extent if skewed >= extent else skewed
        flips = own ^ (skewed if uint64(skewed) < uint64(extent) else skewed % extent)  # it seldom divides
    word ^= flips << own_shift
    if kind & NUMBERED:
        element = _address(elements, word >> ARRAY_SHIFT & ARRAYS - 1, word)
        word = word >> COORDINATE_BITS << COORDINATE_BITS | element
    return word


@_hot
def rewrite_in_place(words: np.ndarray, rewrites: np.ndarray, elements: np.ndarray) -> None:
    """A negative word is an idle lane of a GPU."""
    for n, word in enumerate(words):
        if word >= 0:
            words[n] = _rewritten(word, _rewrite_of(rewrites, word >> ARRAY_SHIFT & ARRAYS - 1), elements)


@njit(inline="always")
def _physical(address: int, bits: int) -> int:
    """Move a stretch of 2**bits bytes to its frame. Both steps are one-to-one, so frames never collide."""
    if bits == 0:
        return address
    frame = (address >> bits) * 0x9E3779B97F4A7C1 & (1 << 52 - bits) - 1
    return (frame ^ frame >> 19) << bits | address & (1 << bits) - 1


@njit(inline="always")
def _missed(cache: int, address: int) -> int:
    before = misses(cache)
    cache_load(cache, address, 1)
    return misses(cache) - before


@njit(inline="always")
def _jumps(sites: np.ndarray, site: int, line: int) -> bool:
    """Whether a site goes where no prefetcher expects it: neither to a neighbour, nor by its last step.

    A constant stride that is no whole number of lines varies by one.
    """
    step, last_step = line - sites[site, _LAST_LINE], sites[site, _LAST_STEP]
    sites[site, _LAST_LINE], sites[site, _LAST_STEP] = line, step if step else last_step
    return abs(step) > 1 and abs(step - last_step) > 1


@njit(inline="always")
def _opens_a_page(line: int, core: np.ndarray, recent: np.ndarray) -> bool:
    """Whether a missing line lies in none of the pages that a prefetcher is following."""
    page = line >> _PAGE_LINE_BITS
    slot = uint64(page * 0x9E3779B97F4A7C1 >> 48 & PAGE_SLOTS - 1)
    is_new = recent[slot, _PAGE] != page or core[_OPENED] - recent[slot, _WHEN_MISSED] >= _OPEN_PAGES
    core[_OPENED] += is_new
    recent[slot, _PAGE], recent[slot, _WHEN_MISSED] = page, core[_OPENED]
    return is_new


@njit(inline="always")
def _waits(core: np.ndarray, which: int, now: int, in_flight: int) -> bool:
    """Whether a delay stalls the core. Those of the next accesses in flight then overlap with it."""
    if now < core[which]:
        return False
    core[which] = now + in_flight
    return True


@_hot
def replay_plainly(
    words: np.ndarray,
    tables: np.ndarray,
    sizes: np.ndarray,
    first: int,
    line_bits: int,
    holds_stores: bool,
    newest: np.ndarray,
    skipped: np.ndarray,
) -> None:
    """Replay loads and stores as they are.

    `newest` holds twice the line that was last loaded into each group of sets, plus 1 once it is
    dirty. Touching that line again would change nothing but a counter, so it is only counted.
    """
    groups = len(newest) - 1
    loads = stores = 0
    for word in words:
        array = word >> ARRAY_SHIFT & ARRAYS - 1
        address, size = _address(tables, array, word), sizes[uint64(array)]
        line, last = address >> line_bits, address + size - 1 >> line_bits
        group = uint64(line & groups)
        known = newest[group] if line == last else -1
        if not word & STORE:
            if known >> 1 == line:
                loads += 1
                continue
            cache_load(first, address, size)
            newest[group] = 2 * line
            newest[uint64(last & groups)] = 2 * last
        elif known == 2 * line + 1:
            stores += 1
        else:
            before = misses(first)
            cache_store(first, address, size, 0)
            if holds_stores and line == last and (known >> 1 == line or misses(first) != before):
                newest[group] = 2 * line + 1
            elif not holds_stores or line != last:
                newest[group] = newest[uint64(last & groups)] = -1
    skipped[SKIPPED_LOADS] += loads
    skipped[SKIPPED_STORES] += stores


@_hot
def replay_with_causes(
    words: np.ndarray,
    tables: np.ndarray,
    stretches: np.ndarray,
    caches: np.ndarray,
    tlbs: np.ndarray,
    pages: np.ndarray,
    line_bits: int,
    prefetching: int,
    in_flight: int,
    start: int,
    era: int,
    newest: np.ndarray,
    core: np.ndarray,
    sites: np.ndarray,
    recent: np.ndarray,
    stores: np.ndarray,
    counts: np.ndarray,
) -> None:
    """Replay through the caches and both TLBs, and count what delays each array's accesses.

    A store needs its line just as a load does, so it is replayed as one. `start` accesses came before
    these, and `newest` is as above. The level `prefetching` decides a miss's kind for those beyond it too.
    Each `era` has addresses of its own, so that used caches serve as cold ones.
    """
    groups, first = len(newest) - 1, caches[0]
    for now, word in enumerate(words, start):
        array = uint64(word >> ARRAY_SHIFT & ARRAYS - 1)
        address = _address(tables, word >> ARRAY_SHIFT & ARRAYS - 1, word)
        line, place = address >> line_bits, uint64(address >> 2 & STORE_SLOTS - 1)
        if word & STORE:
            counts[array, STORE_LINES] += core[_STORED_LINE] != line
            core[_STORED_LINE] = line
            stores[place, _ADDRESS], stores[place, _UNTIL] = address, now + _STORE_QUEUE
        elif now < stores[place, _UNTIL] and (stores[place, _ADDRESS] ^ address) >> SMALL_PAGE_BITS:
            counts[array, ALIASES] += 1
        physical = _physical(address, stretches[array])
        group = uint64(physical >> line_bits & groups)
        if newest[group] == 2 * line:
            continue
        newest[group] = 2 * line
        page, site = address >> pages[array], uint64(word >> SITE_SHIFT & SITES - 1)
        jumps = _jumps(sites, site, line)
        if sites[site, _LAST_PAGE] != page:
            sites[site, _LAST_PAGE], before = page, misses(tlbs[1])
            entry = (page & 0xFFFFFFFF) + (address >> STORAGE_BITS) * _TLB_SPACING
            if _missed(tlbs[0], entry << SMALL_PAGE_BITS | era << _ERA_SHIFT):
                counts[array, NEAR_TLB_WAITS] += _waits(core, _TLB_WAIT, now, in_flight)
                counts[array, TLB_MISSES] += misses(tlbs[1]) - before
        cache_load(first, physical | era << _ERA_SHIFT, 1)
        kind = HIDDEN
        for level in range(len(caches)):
            if misses(caches[level]) == core[_SEEN + level]:
                break
            core[_SEEN + level] += 1
            if level == prefetching:
                counts[array, NEW_PAGES] += _opens_a_page(line, core, recent)
                kind = LEADING if jumps and _waits(core, _MISS_WAIT, now, in_flight) else HIDDEN
            counts[array, MISSES + KINDS * level + kind] += 1


@_hot
def screen(
    outlines: np.ndarray,
    in_flight: np.ndarray,
    sample: tuple[np.ndarray, np.ndarray, np.ndarray],
    machine: tuple[np.ndarray, np.ndarray, int, int],
    scratch: tuple[np.ndarray, ...],
    state: tuple[np.ndarray, ...],
    found: np.ndarray,
) -> None:
    """Add each plan's events per access to `found`.

    The sample's `bounds` cut its words into a warm-up and a measured part for each window.
    """
    (words, bounds, weights), (caches, tlbs, line_bits, prefetching) = sample, machine
    tables, elements, copy, stretches, pages = scratch
    newest, core, sites, recent, stores, counts = state
    memory = (tables, stretches, caches, tlbs, pages, line_bits, prefetching)
    for plan in range(len(outlines)):
        rows, is_rewritten = outlines[plan], False
        fill_tables(rows, tables, elements)
        for array in range(len(rows)):
            stretches[array], pages[array] = rows[array, STRETCH], rows[array, PAGE]
            is_rewritten |= rows[array, KIND] != 0
        for n in range(len(bounds) - 1):
            part, window = words[bounds[n] : bounds[n + 1]], n // 2
            if n % 2 == 0:
                newest[:], core[:], sites[:], recent[:, _PAGE], stores[:] = -1, 0, -1, -1, 0
                for level in range(len(caches)):
                    core[_SEEN + level] = misses(caches[level])
            if is_rewritten:
                for at in range(len(part)):
                    copy[at] = part[at]
                part = copy[: len(part)]
                rewrite_in_place(part, rows, elements)
            counts[:] = 0
            replay_with_causes(
                part, *memory, in_flight[plan], bounds[n], plan * len(weights) + window, *state
            )
            for array in range(len(rows) * (n % 2)):
                for column in range(COLUMNS):
                    found[plan, array, column] += counts[array, column] * weights[window] / len(part)


@njit(inline="always")
def _visit(address: int, previous: int, sample: tuple[int, int, int, int, int, int]) -> int:
    """Load the chosen line that an address touches, unless that was the last. Returns the last one's mark."""
    cache, line_bits, sample_bits, start, reach, stretch = sample
    period = (1 << line_bits + sample_bits) - 1
    if address & period >= reach or address | period == previous:
        return previous
    line = _physical((address & ~period) + start, stretch)
    cache_load(cache, line >> line_bits + sample_bits << line_bits, 1)
    return address | period


@_hot
def replay_sampled_sets(
    rows: np.ndarray,
    tables: np.ndarray,
    sizes: np.ndarray,
    stretches: np.ndarray,
    rewrites: np.ndarray,
    elements: np.ndarray,
    sweep_of: np.ndarray,
    shifts: np.ndarray,
    offsets: np.ndarray,
    following: np.ndarray,
    cache: int,
    line_bits: int,
    sample_bits: int,
    chosen: int,
    counts: np.ndarray,
) -> None:
    """Replay one line in every 2**sample_bits, into a cache with that many times fewer sets.

    A run with a sweep, as `Sweeps` describes them, visits only the elements near such a line. That
    does not hold for rewritten words, or for elements larger than a line.
    """
    period, previous, start = (1 << line_bits + sample_bits) - 1, -1, chosen << line_bits
    for row in range(len(rows)):
        word, step, left, sweep = rows[row, 0], rows[row, 1], rows[row, 2], sweep_of[row]
        array = word >> ARRAY_SHIFT & ARRAYS - 1
        # Moved so, an element that touches a chosen line at all lies at the start of a period.
        shift = sizes[array] - 1 - start
        reach, before = (1 << line_bits) + sizes[array] - 1, misses(cache)
        sample = (cache, line_bits, sample_bits, start, reach, stretches[array])
        if rewrites[array, KIND]:
            rewrite = _rewrite_of(rewrites, array)
            for _ in range(left):
                address = _address(tables, array, _rewritten(word, rewrite, elements))
                previous = _visit(address + shift, previous, sample)
                word += step
        elif sweep < 0 or sizes[array] > 1 << line_bits:
            for _ in range(left):
                previous = _visit(_address(tables, array, word) + shift, previous, sample)
                word += step
        else:
            while left:
                at = (word if step > 0 else ~word) >> shifts[sweep] & SWEEP - 1
                base, end = _address(tables, array, word) + shift - offsets[sweep, at], min(at + left, SWEEP)
                word, left, group = word + step * (end - at), left - (end - at), (base & period) >> line_bits
                at = following[sweep, group, at]
                while at < end:
                    previous = _visit(base + offsets[uint64(sweep), uint64(at)], previous, sample)
                    at = following[uint64(sweep), uint64(group), uint64(at + 1)]
        counts[array] += (misses(cache) - before) * rows[row, 3]


@cached_jit(nogil=True)
def levels_missed(
    addresses: np.ndarray, stretches: np.ndarray, caches: np.ndarray, line_bits: int, sets: int
) -> np.ndarray:
    """Load each address in turn into new caches. Each has its own `stretches`, as in a placement.

    The newest line of each of the first cache's `sets` is known to hit.
    """
    levels, seen = np.zeros(len(addresses), np.int8), np.zeros(len(caches), np.int64)
    newest = np.full(sets, -1)
    for n, address in enumerate(addresses):
        physical = _physical(address, stretches[n])
        line = physical >> line_bits
        if newest[uint64(line) % uint64(sets)] == line:
            continue
        newest[uint64(line) % uint64(sets)] = line
        cache_load(caches[0], physical, 1)
        for level in range(len(caches)):
            if misses(caches[level]) == seen[level]:
                break
            seen[level] += 1
            levels[n] += 1
    return levels


@cached_jit(nogil=True)
def addresses_of(words: np.ndarray, tables: np.ndarray) -> np.ndarray:
    addresses = np.empty_like(words)
    for n, word in enumerate(words):
        addresses[n] = _address(tables, word >> ARRAY_SHIFT & ARRAYS - 1, word)
    return addresses


@njit(inline="always")
def _coalesce(
    request: np.ndarray, tables: np.ndarray, lines: np.ndarray, wanted: np.ndarray, banks: np.ndarray
) -> tuple[int, int, int]:
    """Find a request's lines and the words wanted of each. Returns their number, the lanes and one's word."""
    found, active, last = 0, 0, 0
    banks[:] = 0
    for word in request:
        if word >= 0:
            address = _address(tables, word >> ARRAY_SHIFT & ARRAYS - 1, word)
            line, bank, slot = address >> 7, address >> 2 & 31, found - 1
            while slot >= 0 and lines[slot] != line:
                slot -= 1
            if slot < 0:
                slot, found = found, found + 1
                lines[slot], wanted[slot] = line, 0
            banks[bank] += ~wanted[slot] >> bank & 1
            wanted[slot] |= 1 << bank
            active, last = active + 1, word
    return found, active, last


@njit(inline="always")
def _has_partial_sector(words: int) -> bool:
    """`words` has a bit for each of a line's 32 words, so a byte for each sector."""
    return words != (words & 0x01010101) * 255


@njit(inline="always")
def _is_merged(stores: np.ndarray, sector: int, moment: int) -> bool:
    """Whether another warp of the block has just stored to this sector, so that both go to L2 as one."""
    slot = uint64(sector * 0x9E3779B97F4A7C1 >> 40 & _RECENT_STORES - 1)
    is_merged = stores[slot, 0] == sector and stores[slot, 1] == moment
    stores[slot, 0], stores[slot, 1] = sector, moment
    return is_merged


@cached_jit(nogil=True)
def replay_warps(
    words: np.ndarray,
    warm: int,
    tables: np.ndarray,
    sites: np.ndarray,
    own: np.ndarray,
    shared: np.ndarray,
    resident: int,
    rows: np.ndarray,
    counts: np.ndarray,
) -> None:
    """Replay `words[block, warp, request, lane]`. The warps of `resident` blocks take turns, a burst each.

    A GPU cache tags lines but fetches sectors, so each is a pair of caches: its lines, then its sectors.
    `own` has each multiprocessor's pair, which stores go past. `shared` is L2's pair, then
    the pages that are open in memory. `rows` gives the row of `counts` for an access's site and array.
    """
    blocks, warps, depth, lanes = words.shape
    lines, wanted, banks = np.empty(lanes, np.int64), np.empty(lanes, np.int64), np.empty(32, np.int64)
    stores, waited = np.full((_RECENT_STORES, 2), -1, np.int64), np.zeros((blocks, warps), np.int64)
    uncounted = np.zeros(GPU_COLUMNS, np.int64)
    for wave in range(0, blocks, resident):
        for burst, place, warp, step in np.ndindex(
            -(-depth // _BURST), min(resident, blocks - wave), warps, _BURST
        ):
            block, request = wave + place, burst * _BURST + step
            if request >= depth:
                continue
            found, active, word = _coalesce(words[block, warp, request], tables, lines, wanted, banks)
            if not active:
                continue
            count = counts[rows[word >> ARRAY_SHIFT]] if request >= warm else uncounted
            site, l1, is_store = sites[word >> SITE_SHIFT], own[block % len(own)], word & STORE != 0
            count[REQUESTS] += 1
            count[LANES] += active
            count[WORK] += site[SITE_WORK]
            count[PASSES] += banks.max()
            count[WORDS] += banks.sum()
            count[LINES] += found
            level = 0
            for slot in range(found):
                start, asked, fetched, evicted = _physical(lines[slot] << 7, 7), 0, 0, 0
                absent = 0 if is_store else _missed(l1[0], start)
                for part in range(4):
                    if wanted[slot] >> 8 * part & 255:
                        count[SECTORS] += 1
                        sector = start + 32 * part
                        if is_store:
                            goes_on = site[SITE_IS_ATOMIC] or not _is_merged(
                                stores, sector, block * depth + request
                            )
                        else:
                            goes_on = _missed(l1[1], sector) or absent
                        if goes_on:
                            evicted = evicted if asked else _missed(shared[0], start)
                            asked += 1
                            fetched += _missed(shared[1], sector) | evicted
                if not asked:
                    continue
                count[STORED_SECTORS if is_store else L2_SECTORS] += asked
                count[STORED_LINES if is_store else L2_LINES] += 1
                level = max(level, 2 if fetched else 1)
                if fetched:
                    count[MEMORY_SECTORS] += fetched
                    opened = _missed(shared[2], _physical(lines[slot] << 7, 12))
                    count[MEMORY_PAGES] += opened
                    if is_store and not site[SITE_IS_ATOMIC] and _has_partial_sector(wanted[slot]):
                        count[REWRITTEN_PAGES] += opened
            if not is_store:
                # Loads that are issued together wait once, for the farthest of them.
                if site[SITE_WAITS]:
                    count[L1_WAITS] += 1
                    waited[block, warp] = 0
                for farther in range(waited[block, warp] + 1, level + 1):
                    count[L1_WAITS + farther] += 1
                waited[block, warp] = max(waited[block, warp], level)
