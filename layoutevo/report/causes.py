"""What holds a kernel back, in words, from the counts on its lines."""

import re
from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

from layoutevo.diagnosis import Renumbering
from layoutevo.program.cuda import SOURCE_NAME
from layoutevo.report.devices import words_for
from layoutevo.report.loops import has_loops_of_its_own, is_only_repeated, loops_around, only_copies
from layoutevo.report.numpy_lines import hot_lines, is_of_numpy
from layoutevo.result.profile import Profile
from layoutevo.simulate.explanation import MISSES, PAGES, WELL_USED, LineCounts, Walk

CONFLICTS, COLUMN_WALK, DIAGONAL_WALK, SKIPPING, SCATTERED = (
    "conflicts",
    "column walk",
    "diagonal walk",
    "skipped elements",
    "scattered accesses",
)
UNUSED_FIELDS, PAGE_MISSES, VECTORS, REUSE = "unused fields", "pages", "vectors", "reuse"
UNCOALESCED, BANK_CONFLICTS, BLOCK = "uncoalesced requests", "bank conflicts", "block shape"
UNEVEN, NUMBERING = "uneven steps", "numbering"
NOTHING, UNEXPLAINED = "nothing", "unexplained"
OF_LAYOUTS = {CONFLICTS, COLUMN_WALK, DIAGONAL_WALK, SKIPPING, SCATTERED, UNEVEN, UNUSED_FIELDS, PAGE_MISSES}
OF_LAYOUTS |= {UNCOALESCED, BANK_CONFLICTS}
"""The faults that a layout might cure."""

_CELL_FILE = re.compile(r"\d{6,}\.py")  # Jupyter names a cell's file by a hash of its text
_MOSTLY = 0.5
_WASTEFUL = 1.5  # times the sectors or passes that would do
_RARE_MISSES = 0.02  # of a line's accesses
_CROWDING_STRIDE = 512  # bytes; a multiple of it reaches at most an eighth of L1's sets
_SAME_LOOP = 0.25  # of a line's accesses; a line with fewer is taken to lie outside its loop
_MOST_ROWS = 200  # that are looked up in the source, which is slow; no loop has more
_MATTERS = 0.15  # of the simulated cost
_TRANSPOSES = (
    " It is a transposing copy, so another axis order for either array only moves that work elsewhere. "
    "Copy in square blocks of about 32 elements, or do without the copy."
)


class Cause(NamedTuple):
    """`line` is a `file:number`, or empty for a cause that has none."""

    kind: str
    line: str
    sentence: str


def line_in_words(line: str) -> str:
    file, _, number = line.rpartition(":")
    file = "its cell" if _CELL_FILE.fullmatch(file) else file
    return f"Line {number}" + f" of {file}" * (file != SOURCE_NAME) if number else "The kernel"


def findings(profile: Profile) -> list[Cause]:
    """What costs the most in the counts, or that they show no fault, if they are whole."""
    if not profile.lines:
        return []
    if is_of_numpy(profile):
        return [
            Cause(kind, line, f"{line_in_words(line)} {clause}.") for kind, line, clause in hot_lines(profile)
        ]
    busiest = max(profile.lines, key=profile.weight)
    return faults_among(profile, profile.lines) or [_nothing_wrong(profile, busiest)] * profile.is_whole


def faults_among(profile: Profile, rows: Sequence[LineCounts]) -> list[Cause]:
    rows, costs = sorted(rows, key=profile.weight, reverse=True), profile.explanation.costs
    heavy = [row for row in rows if profile.weight(row) >= _MATTERS * profile.weight(rows[0])]
    found = [
        _numbering_cause(one, row)
        for one in profile.explanation.renumberings
        for row in heavy
        if (row.line, row.array) == (one.line, one.array)
    ][:1] or [*islice(filter(None, (fault_of(profile, row) for row in heavy)), 1)]
    if rows and words_for(profile.machine).has_conflicts and costs[PAGES] > _MATTERS * sum(costs.values()):
        worst = max(profile.lines, key=lambda row: row.page_misses)
        if worst in rows and all(one.kind != NUMBERING for one in found):
            found.insert(costs[PAGES] < costs[MISSES], page_cause(worst))
    return found


def _numbering_cause(found: Renumbering, row: LineCounts) -> Cause:
    return Cause(
        NUMBERING,
        row.line,
        f"{line_in_words(row.line)} reaches {row.label} through {found.indices}, a mesh or a graph whose "
        "neighbours have distant numbers. Replayed as renumbered by reverse Cuthill-McKee, those accesses "
        f"have {found.saved:.0%} fewer {found.level} misses. Take the order from scipy.sparse.csgraph."
        "reverse_cuthill_mckee, store each array of the nodes as a[order], replace each number i by "
        "np.argsort(order)[i], and sort any edges or elements by their lowest node. Results then come in "
        "the new order, and sums may round differently.",
    )


def fault_of(profile: Profile, row: LineCounts, cured_by_order: bool = False) -> Cause | None:
    """What is wrong with a line's accesses to an array. Conflicts come first, unless `cured_by_order`."""
    found = _on_a_gpu(profile, row) if profile.machine.gpu else _on_a_cpu(profile, row, cured_by_order)
    if not found:
        return None
    sentence = f"{line_in_words(row.line)} {found[1]}."
    return Cause(found[0], row.line, sentence + _TRANSPOSES * transposes(profile, row))


def transposes(profile: Profile, row: LineCounts) -> bool:
    """Whether a CPU's line only copies, and walks across this array while it walks along any other."""
    moving = [axis for axis, step in enumerate(_worst_walk(row).step or ()) if step]
    is_across = len(moving) == 1 and moving[0] not in profile.arrays[row.array].order[-1:]
    is_across &= abs(_worst_walk(row).outer_stride or 0) == profile.arrays[row.array].itemsize
    others = [one for one in profile.lines if one.line == row.line and one.array != row.array]
    is_along = all(abs(_worst_walk(one).stride or 0) == profile.arrays[one.array].itemsize for one in others)
    is_own = bool(others) or not profile.lines[1:]  # the new array of `B.T.copy()` has no row
    return (
        not profile.machine.gpu
        and is_across
        and is_along
        and is_own
        and only_copies(profile.source, row.line)
    )


def page_cause(row: LineCounts) -> Cause:
    return Cause(
        PAGE_MISSES,
        row.line,
        f"{line_in_words(row.line)} visits more pages of {row.label} than the TLB holds: "
        f"{row.page_misses / row.accesses:.0%} of its accesses wait for a page to be looked up.",
    )


def swap_advice(profile: Profile, cause: Cause) -> str:
    """A sentence, if exchanging two loops, or a block's x and y, would give a whole loop unit strides."""
    own = [row for row in profile.lines if row.line == cause.line and row.passes is None][:_MOST_ROWS]
    if not own or cause.kind == NOTHING:
        return ""
    rows = [row for row in _in_the_loop_of(profile, max(own, key=lambda row: row.accesses)) if not row.passes]
    strides = [(walk, profile.arrays[row.array].itemsize) for row in rows for walk in row.walks]
    would_be_unit = all(
        walk.outer_stride is not None and abs(walk.outer_stride) <= size for walk, size in strides
    )
    if not would_be_unit or not any(abs(walk.stride or 0) > size for walk, size in strides):
        return ""
    if advice := words_for(profile.machine).swap:
        return advice
    loops = loops_around(profile.source, cause.line)
    if len(loops) < 2 or any(
        has_loops_of_its_own(profile.source, row.line, row.label, len(profile.arrays[row.array].shape))
        for row in own
    ):
        return ""
    if is_only_repeated(profile.source, cause.line) and any(walk.outer_stride for walk, _ in strides):
        return ""  # the steps that the trace shows come from elsewhere
    return (
        f"Swapping the loops on lines {loops[1]} and {loops[0]} would give the inner loop a unit stride, "
        "with no change of layout. That was not tried: check that no iteration needs one that would then "
        "come later. Sums may round differently."
    )


def _in_the_loop_of(profile: Profile, row: LineCounts) -> list[LineCounts]:
    """The rows that run about as often, unless the source puts them in another loop.

    A helper with no loop of its own may be called from any.
    """

    def innermost(one: LineCounts) -> tuple[str, int] | None:
        loops = loops_around(profile.source, one.line)
        return (one.line.rpartition(":")[0], loops[0]) if loops else None

    busy = [one for one in profile.lines if one.accesses >= _SAME_LOOP * row.accesses][:_MOST_ROWS]
    loop = innermost(row)
    return [one for one in busy if innermost(one) in (None, loop)] if loop else busy


def _on_a_cpu(profile: Profile, row: LineCounts, cured_by_order: bool) -> tuple[str, str] | None:
    buffer, walk, first = profile.arrays[row.array], _worst_walk(row), profile.machine.caches[0]
    if row.used is None or row.misses[first.name] < _RARE_MISSES * row.accesses:
        return None
    level, conflicts = profile.conflicts(row)
    stride, used = abs(walk.stride or 0), f"uses {row.used:.0%} of each cache line that it fetches"
    if buffer.fields and row.used < WELL_USED and stride <= buffer.itemsize:
        return UNUSED_FIELDS, f"{_fields_in_words(profile, row)}, and so {used}"
    crowding = f"{conflicts:.0%} of its {level} misses are conflicts"
    if stride and stride % _CROWDING_STRIDE == 0:
        size = "a power of two" if stride.bit_count() == 1 else f"a multiple of {stride & -stride:,}"
        crowding = f"That step is {size}, so its lines crowd a few cache sets: {crowding}"
    if stride >= first.line:
        kind, way = _direction(profile, row, walk)
        clause = f"{way}, {stride:,} bytes at a step, and {used}"
        if conflicts < _MOSTLY:
            return (kind, clause) if row.used < WELL_USED else None
        return kind if cured_by_order else CONFLICTS, f"{clause}. {crowding}"
    if conflicts >= _MOSTLY:
        return (
            CONFLICTS,
            f"finds the lines of {row.label} pushed out by others in the same cache sets: {crowding}",
        )
    if row.used >= WELL_USED:
        return None
    if stride > buffer.itemsize:
        return SKIPPING, f"{_skipping(profile, row, stride)}, and {used}"
    if abs(walk.outer_stride or 0) >= first.line:
        return (
            COLUMN_WALK,
            f"takes short runs of {row.label}, {abs(walk.outer_stride or 0):,} bytes apart, and {used}",
        )
    kind, way = _without_a_direction(row, walk)
    return kind, f"{way}, and {used}"


def _without_a_direction(row: LineCounts, walk: Walk) -> tuple[str, str]:
    if walk.is_regular:
        return UNEVEN, f"walks through {row.label} in a regular pattern of unequal steps"
    return SCATTERED, f"jumps about in {row.label}"


def _on_a_gpu(profile: Profile, row: LineCounts) -> tuple[str, str] | None:
    taken, fewest, buffer = row.sectors or row.passes or 0, row.fewest or 1, profile.arrays[row.array]
    if taken < _WASTEFUL * fewest:
        return None
    if row.passes:
        clause = f"has bank conflicts in {row.label}: a request takes {taken:.3g} passes over shared memory"
        return BANK_CONFLICTS, f"{clause}, where {fewest:.3g} would do"
    waste, stride = (
        f"a request takes {taken:.3g} sectors, where {fewest:.3g} would do",
        _worst_walk(row).stride,
    )
    if buffer.fields and abs(stride or 0) <= buffer.itemsize:
        return UNUSED_FIELDS, f"{_fields_in_words(profile, row)}, so {waste}"
    apart = f"lie {abs(stride):,} bytes apart" if stride else "are scattered"
    return UNCOALESCED, f"is not coalesced: neighbouring threads {apart} in {row.label}, so {waste}"


def _worst_walk(row: LineCounts) -> Walk:
    return row.walks[0] if row.walks else Walk(None, None)


def _skipping(profile: Profile, row: LineCounts, stride: int) -> str:
    buffer = profile.arrays[row.array]
    if stride == buffer.spacing and row.array not in profile.layouts:
        return f"steps over the gaps of the view {row.label}"
    return f"takes one element of {row.label} in every {stride // buffer.itemsize}"


def _direction(profile: Profile, row: LineCounts, walk: Walk) -> tuple[str, str]:
    axes = [axis for axis, moved in enumerate(walk.step or ()) if moved]
    if not axes:
        return _without_a_direction(row, walk)
    if axes == [*profile.arrays[row.array].order[-1:]] and row.array not in profile.layouts:
        return SKIPPING, _skipping(profile, row, abs(walk.stride or 0))
    if len(axes) > 1:
        return DIAGONAL_WALK, f"walks along diagonals of {row.label}"
    if len(walk.step or ()) == 2:
        return COLUMN_WALK, f"walks {'along the rows' if axes[0] else 'down the columns'} of {row.label}"
    return COLUMN_WALK, f"walks along axis {axes[0]} of {row.label}"


def _fields_in_words(profile: Profile, row: LineCounts) -> str:
    """Those that the same loop uses."""
    nearby = [one for one in _in_the_loop_of(profile, row) if one.array == row.array]
    used, fields = {one.member for one in nearby}, profile.arrays[row.array].fields
    return f"is in a loop that needs {len(used)} of the {len(fields)} fields of {row.label}"


def _nothing_wrong(profile: Profile, row: LineCounts) -> Cause:
    subject = f"{line_in_words(row.line)} moves the most data, and"
    if row.sectors or row.passes:
        unit = "passes" if row.passes else "sectors"
        taken, fewest = row.sectors or row.passes, row.fewest or 0
        facts = f"its requests to {row.label} take {taken:.3g} {unit} each, where {fewest:.3g} is the least"
    elif row.used is not None and row.used >= WELL_USED:
        facts = f"it already uses {row.used:.0%} of each cache line of {row.label} that it fetches"
    else:
        missed = row.misses[profile.machine.caches[0].name] / max(row.accesses, 1)
        facts = f"only {missed:.1%} of its accesses to {row.label} miss the first cache"
    unknown = (
        " The counts cannot tell whether the compiled code limits it. Run explain on that machine, with no "
        "other layout, to measure that."
    )
    return Cause(NOTHING, row.line, f"{subject} {facts}." + unknown * (not profile.machine.gpu))
