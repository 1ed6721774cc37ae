"""Why a run ended as it did, from the counts before and after, and from its timings."""

from collections import Counter
from collections.abc import Callable, Iterator

from layoutevo.candidate import Candidate, plan_key
from layoutevo.measure.statistics import LEAST_GAIN
from layoutevo.program.rewrite import kinds_of
from layoutevo.report import causes
from layoutevo.report.causes import Cause, fault_of, line_in_words, page_cause
from layoutevo.report.limits import COMPILING, compiling_cause, main_causes
from layoutevo.report.numpy_lines import is_of_numpy
from layoutevo.report.rewrites import rewrite_causes
from layoutevo.result.profile import Profile
from layoutevo.result.record import Record
from layoutevo.result.remark import Topic
from layoutevo.simulate.explanation import MISSES, PAGES, SCALAR_LOOPS, LineCounts

_ACCOUNTS = 0.5  # gains multiply, so a simulation accounts for half of one if it reaches its root
_SECOND_CAUSE = 0.25  # of the first one's saving
_GPU_SAVING = 0.15  # of a line's traffic; less names no cause
_SAME_LOAD = 0.5


def reasons(record: Record) -> list[Cause]:
    """The main one first. A script's compiling comes last, since no verdict is about that."""
    compiling = record.before and record.before.compiling
    of_kernels = [cause for cause in _of_the_kernels(record) if cause.kind != COMPILING]
    return of_kernels + ([compiling_cause(compiling)] if compiling else [])


def _of_the_kernels(record: Record) -> list[Cause]:
    """A result of the first release has no counts by line, and so none."""
    before, after = record.profile(record.before), record.profile(record.after)
    if not (before and after and (before.lines or before.explanation.diagnosis)):
        return [*rewrite_causes(record, record.recommended)]
    if is_of_numpy(before):
        return main_causes(before)[:2]
    if record.verdict in ("keep", "undecided") and not (
        record.script and record.proof and record.proof.shows_gain
    ):
        return _without_a_gain(record, before)
    row = record.challenger
    found = [*rewrite_causes(record, row)]
    if row.plan and not row.has_new_loops and _are_comparable(before, after):
        alone = _without_rewrites(record, row)
        measured = alone.speedup.value if alone and alone.speedup else None
        explained, simulated = (
            _gpu_gain(record, before, after) if record.machine.gpu else _cpu_gain(before, after, measured)
        )
        largest = next(iter(record.shares.parts), "") if record.shares else ""
        found = [*found, *explained] if largest in kinds_of(row.rewrites) else [*explained, *found]
        found += _shortfall(simulated, measured, bool(explained))
    renumber = [one for one in main_causes(before) if one.kind == causes.NUMBERING]
    return found + renumber if found else main_causes(before)


def _are_comparable(before: Profile, after: Profile) -> bool:
    """A run counts the same rows on both sides, but a file may lack some."""
    old, new = ([(row.line, row.array, row.member) for row in side.lines] for side in (before, after))
    return old == new and all(sum(side.explanation.costs.values()) > 0 for side in (before, after))


def _without_a_gain(record: Record, before: Profile) -> list[Cause]:
    """That no layout cured a fault does not show that the fault is harmless."""
    if not (found := [cause for cause in main_causes(before) if cause.kind != COMPILING]):
        return []
    first, *others = found
    if first.kind == causes.NOTHING:
        # Otherwise the counts may lack the accesses that matter.
        is_whole = record.verdict == "keep" and not any(one.topic == Topic.UNTRACED for one in record.remarks)
        return [first._replace(sentence=f"There is little for a layout to gain. {first.sentence}")] * is_whole
    if first.kind not in causes.OF_LAYOUTS:
        return found
    if record.verdict == "undecided":
        why = "A layout might cure that, but not everything could be tried."
    elif not record.tuned:
        why = "None of its arrays is of a kind that a layout can change."
    else:
        why = "No layout that was timed gained enough by curing that."
    return [first._replace(sentence=f"{first.sentence} {why}"), *others]


def _most_saved(
    before: Profile, after: Profile, amount: Callable[[Profile, LineCounts], float]
) -> tuple[LineCounts, LineCounts, float]:
    """The row that loses the most of some amount, before and after, and how much."""
    pairs = [
        (old, new, amount(before, old) - amount(after, new)) for old, new in zip(before.lines, after.lines)
    ]
    return max(pairs, key=lambda pair: pair[-1])


def _cpu_gain(before: Profile, after: Profile, measured: float | None) -> tuple[list[Cause], float]:
    """The causes, and the gain that the simulation accounts for.

    Vectors count if the compiler made them, and if fewer misses do not explain the whole `measured` gain.
    """
    old, new = before.explanation, after.explanation
    saved = Counter({part: old.costs[part] - new.costs[part] for part in (MISSES, PAGES, SCALAR_LOOPS)})
    whole, remaining = sum(old.costs.values()), sum(new.costs.values())
    by_misses = (saved[MISSES] + saved[PAGES]) / whole
    needs_no_vectors = measured is not None and measured > LEAST_GAIN and by_misses >= 1 - 1 / measured
    if (new.vector_loops == 0 or needs_no_vectors) and saved[SCALAR_LOOPS] > 0:
        remaining += saved.pop(SCALAR_LOOPS)
    most = max(saved.values())
    parts = [part for part, amount in saved.most_common(2) if amount > max(_SECOND_CAUSE * most, 0)]
    parts = parts if whole > remaining else []
    if (
        SCALAR_LOOPS not in parts
        and not needs_no_vectors
        and (new.vector_loops or 0) > (old.vector_loops or 0)
    ):
        parts.append(SCALAR_LOOPS)
    explain = {MISSES: _miss_cause, PAGES: _page_cause, SCALAR_LOOPS: _vector_cause}
    found = [cause for part in parts if (cause := explain[part](before, after))]
    return found, whole / remaining


def _miss_cause(before: Profile, after: Profile) -> Cause | None:
    old, new, _ = _most_saved(before, after, Profile.weight)
    if not before.weight(old):
        return None
    size, strides = before.arrays[old.array].itemsize, [walk.stride for walk in new.walks]
    is_along = bool(strides) and all(stride is not None and abs(stride) <= size for stride in strides)
    cause = fault_of(before, old, is_along) or Cause(
        causes.REUSE, old.line, f"{line_in_words(old.line)} fetches the lines of {old.label} again and again."
    )
    levels = max(old.misses, key=lambda name: before.weighted({name: old.misses[name] - new.misses[name]}))
    effect = f"its {levels} misses fall by {1 - new.misses[levels] / max(old.misses[levels], 1):.0%}"
    if new.used and old.used and new.used > old.used / _SAME_LOAD:
        effect = f"it uses {new.used:.0%}, and {effect}"
    return cause._replace(sentence=f"{cause.sentence} In the new layout {effect}.")


def _page_cause(before: Profile, after: Profile) -> Cause | None:
    old, new, saved = _most_saved(before, after, lambda _, row: row.page_misses)
    if saved <= 0:
        return None
    cause = page_cause(old)
    return cause._replace(
        sentence=f"{cause.sentence} In the new layout {new.page_misses / new.accesses:.0%} do."
    )


def _vector_cause(before: Profile, after: Profile) -> Cause | None:
    def off_stride(profile: Profile, row: LineCounts) -> float:
        """The accesses of a row that does not step from one scalar to the next."""
        buffer = profile.arrays[row.array]
        size = next((one.member.nbytes for one in buffer.fields if one.name == row.member), buffer.itemsize)
        is_hidden = profile is before and not buffer.is_typed_contiguous
        return row.accesses * (is_hidden or any(w.stride is None or abs(w.stride) > size for w in row.walks))

    old, _, saved = _most_saved(before, after, off_stride)
    if saved <= 0:
        return None
    evidence = "The compiled kernel shows" if after.explanation.vector_loops else "The simulation expects"
    return Cause(
        causes.VECTORS,
        old.line,
        f"{line_in_words(old.line)} reaches {old.name} with a stride that rules out vector loads. In the new "
        f"layout it steps from one element to the next. {evidence} vector instructions there.",
    )


def _gpu_gain(record: Record, before: Profile, after: Profile) -> tuple[list[Cause], float]:
    found = []
    for is_shared in (True, False):
        old, new, saved = _most_saved(
            before,
            after,
            lambda one, row, wanted=is_shared: one.weight(row) * (bool(row.passes) == wanted),  # type: ignore[misc]
        )
        least = _GPU_SAVING * max(before.weight(old), _SECOND_CAUSE * max(map(before.weight, before.lines)))
        found += [_gpu_cause(before, old, new)] if saved > least else []
    given, ours = record.candidates[0].fitness, record.challenger.fitness
    return found, ours / given if ours and given else 1.0


def _gpu_cause(before: Profile, old: LineCounts, new: LineCounts) -> Cause:
    was, now = (row.sectors or row.passes or 0 for row in (old, new))
    if (cause := fault_of(before, old)) and now < (1 - _SECOND_CAUSE) * was:
        return cause._replace(sentence=f"{cause.sentence} In the new layout it takes {now:.3g}.")
    subject = line_in_words(old.line)
    if old.cache_lines and new.cache_lines and new.cache_lines < (1 - _SECOND_CAUSE) * old.cache_lines:
        return Cause(
            causes.UNCOALESCED,
            old.line,
            f"{subject} is not coalesced: a request reaches into {old.cache_lines:.3g} cache lines of "
            f"{old.label}, which L1 serves one by one. In the new layout it needs {new.cache_lines:.3g}.",
        )
    falls = {level: 1 - new.misses[level] / max(count, 1) for level, count in old.misses.items()}
    pages = 1 - new.page_misses / old.page_misses if old.page_misses else 0
    level, fall = max(falls.items(), key=lambda item: item[1], default=("", 0))
    effect = f", and its {level} misses fall by {fall:.0%}" * (fall > 0)
    if pages > max(fall, _SECOND_CAUSE):
        return Cause(
            causes.PAGE_MISSES,
            old.line,
            f"{subject} fetches neighbouring elements of {old.label} from different pages of memory. The new "
            f"layout keeps them together, so it opens {pages:.0%} fewer pages{effect}.",
        )
    return Cause(
        causes.REUSE,
        old.line,
        f"{subject} fetches sectors of {old.label} of which it needs only a part. The new layout puts what "
        f"a thread needs next into the same sectors{effect}.",
    )


def _without_rewrites(record: Record, row: Candidate) -> Candidate | None:
    return next((one for one in record.candidates if one.key == plan_key(row.plan)), None)


def _shortfall(simulated: float, measured: float | None, has_causes: bool) -> Iterator[Cause]:
    if measured and measured > LEAST_GAIN and (simulated < measured**_ACCOUNTS or not has_causes):
        if simulated < measured**_ACCOUNTS:
            part = f"only {simulated:.2f}×" if simulated > 1 else "none"
            sentence = f"The simulation accounts for {part} of the measured {measured:.2f}×."
        else:
            sentence = f"No single line accounts for the measured {measured:.2f}×."
        yield Cause(
            causes.UNEXPLAINED,
            "",
            f"{sentence} The timings prove the gain, but not all of its cause is known.",
        )
