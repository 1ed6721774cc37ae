"""What limits each hot line, in words, from what was measured beside what was counted."""

from collections.abc import Iterator

from layoutevo.diagnosis import Advice, Change, Compiling, Diagnosis, Hindrance, Hotspot, Limit
from layoutevo.report.causes import Cause, faults_among, findings, line_in_words
from layoutevo.report.loops import loops_around
from layoutevo.report.numbers import count_in_words, duration
from layoutevo.result.profile import Profile

BANDWIDTH, OBJECTS, COMPILING = "bandwidth", "objects", "compiling"
_HOT, _MOST_HOTSPOTS = 0.15, 3  # a loop's share of the time, and how many are described
_DECISIVE = 1.3  # a gain from an option that proves the compiled code, and not memory, to be the limit
_MOST_REASONS = 2
_REASONS = {
    Hindrance.ZERO_DIVISOR: "it tests each divisor for zero, so that it can raise ZeroDivisionError",
    Hindrance.CALL: "it calls a function in each turn",
    Hindrance.FLAT_INDEX: "it divides to find each element of .flat, since numba does not know the strides. "
    "Pass contiguous arrays, and write [::1] for the last [:] in any signature",
    Hindrance.INNER_LOOP: "its time goes into the work around short inner loops. Put a longer loop innermost",
    Hindrance.SHORT: "it ends after too few turns. Put a longer loop innermost",
    Hindrance.OVERLAP: "its vector form is passed over, as when the arrays that it writes and reads may "
    "overlap. Write to another array, or take a view of each row before the loop",
    Hindrance.EARLY_EXIT: "it can end early, by a break, a raise or a check of bounds",
    Hindrance.SUM_ORDER: "it must add in the order that is written",
    Hindrance.CARRIED: "each turn needs a result of the turn before",
    Hindrance.UNKNOWN_STRIDES: "numba does not know the strides of an array. Pass a contiguous one, and "
    "write [::1] for [:] in any signature",
    Hindrance.NEGATIVE_INDEX: "it tests an index for being negative. Make the index unsigned, or loop from "
    "0 over a slice",
    Hindrance.BRANCHES: "its turns take different branches",
}
_OBJECTS = "The list {0} limits it: each object lies apart, and is reached by a call and a pointer."
_IN_NUMBA = (
    "That goes into numba's own code for what the line calls, which has no vector instructions. NumPy's, "
    "outside the kernel, may be faster."
)
_RISKS = {
    Change.ERROR_MODEL: "A division by zero then gives inf or NaN, and raises nothing.",
    Change.FASTMATH: "Sums are then added in another order, and round differently.",
    Change.RECORDS: "Fields keep their names, but methods must become functions, and nothing is shared.",
}


def main_causes(profile: Profile) -> list[Cause]:
    """What costs the most, first. Where nothing was measured, only the counts can speak."""
    diagnosis, compiling = profile.explanation.diagnosis, profile.explanation.compiling
    found = [*_measured(profile, diagnosis)] if diagnosis and diagnosis.hotspots else findings(profile)
    if compiling:
        found.insert(
            0 if compiling.seconds > compiling.in_kernels else len(found), compiling_cause(compiling)
        )
    return found


def _measured(profile: Profile, diagnosis: Diagnosis) -> Iterator[Cause]:
    """A fault in the accesses of a hot loop is stated even where something else limits it for now."""
    said: set[str] = set()
    for hotspot in diagnosis.hotspots[:_MOST_HOTSPOTS]:
        is_overhead = not hotspot.lines[0] or hotspot.loop.hindrances == (Hindrance.INNER_LOOP,)
        if said and (said >= {*hotspot.lines} or diagnosis.share(*hotspot.lines) < _HOT * (1 + is_overhead)):
            continue
        said.update(hotspot.lines)
        faults = faults_among(profile, [row for row in profile.lines if row.line in hotspot.lines])
        limit, opening = hotspot.limit(diagnosis.pace), _opening(profile, diagnosis, hotspot)
        advice = [one for one in diagnosis.advice if hotspot.lines[0] in one.affects]
        if limit == Limit.MEMORY and any(one.speedup and one.speedup.low > _DECISIVE for one in advice):
            limit = Limit.SCALAR
        if lists := [one.text for one in advice if one.change == Change.RECORDS and one.gains]:
            yield Cause(OBJECTS, hotspot.lines[0], f"{opening} {_OBJECTS.format(lists[0])}")
        elif limit == Limit.MEMORY and faults:
            yield faults[0]._replace(sentence=f"{opening} Memory limits it. {faults[0].sentence}")
        else:
            kind = BANDWIDTH if limit == Limit.MEMORY else limit.value
            is_a_call = hotspot.loop.is_numbas and not loops_around(profile.source, hotspot.lines[0])
            if is_a_call and limit in (Limit.SCALAR, Limit.BRANCHES):
                yield Cause(Limit.CALL.value, hotspot.lines[0], f"{opening} {_IN_NUMBA}")
            else:
                yield Cause(
                    kind, hotspot.lines[0], f"{opening} {_LIMITS[limit](profile, diagnosis, hotspot)}"
                )
        yield from faults[limit == Limit.MEMORY :] if hotspot.traffic else ()


def _opening(profile: Profile, diagnosis: Diagnosis, hotspot: Hotspot) -> str:
    subject, share = line_in_words(hotspot.lines[0]), diagnosis.share(*hotspot.lines)
    if not hotspot.lines[0]:
        subject = "The way into the kernel"
    elif share - diagnosis.share(hotspot.lines[0]) > 0.05:
        subject = f"The loop around l{subject[1:]}"
    level, used = hotspot.bandwidth(diagnosis.pace)
    names = [*(cache.name for cache in profile.machine.caches), "memory"]
    amount = "about 100%" if used > 1 else f"{used:.0%}" if used > 0.01 else "under 1%"
    source = names[names.index(level) + 1] if level in names[:-1] else ""
    rate = f", at {amount} of the bandwidth that one core has from {source}" * bool(source)
    return f"{subject} takes {share:.0%} of the time{rate}."


def _memory(profile: Profile, diagnosis: Diagnosis, hotspot: Hotspot) -> str:
    if hotspot.stalls * diagnosis.pace.cycle > hotspot.bandwidth(diagnosis.pace)[1] * hotspot.seconds:
        return "Memory limits it: it uses the lines that it fetches, but no prefetcher can foresee them."
    return (
        "That bandwidth limits it, and it uses what it fetches. Only less traffic would help: fewer passes "
        "over the arrays, blocks that stay in a cache, or a narrower dtype."
    )


def _scalar(profile: Profile, diagnosis: Diagnosis, hotspot: Hotspot) -> str:
    """Branches are named last, since LLVM can often turn those into masks."""
    rows = [row for row in profile.lines if row.line in hotspot.lines]
    strided = [
        f"it does not step from one element of {row.label} to the next"
        for row in rows
        if any(
            abs(one.stride or 0) > profile.arrays[row.array].itemsize or one.stride is None
            for one in row.walks
        )
    ][: {Hindrance.SHORT, Hindrance.INNER_LOOP}.isdisjoint(hotspot.loop.hindrances)]
    kinds = [kind for kind in hotspot.loop.hindrances if not (strided and kind == Hindrance.OVERLAP)]
    reasons = [_REASONS[kind] for kind in kinds]
    at = len(reasons) - (Hindrance.BRANCHES in kinds)
    reasons[at:at] = strided
    if not hotspot.loop.turns and diagnosis.is_parallel:
        return "That time is in no loop, and most likely goes into starting threads and waiting for them."
    if not hotspot.loop.turns:
        return "Scalar code limits it: it is in no loop that could have vector instructions."
    lack = "fills its vectors one element at a time" if hotspot.loop.gathers else "has no vector instructions"
    reasons = reasons or ["their indices are computed in each turn"] * hotspot.loop.gathers
    why = f"because {'. Also, '.join(reasons[:_MOST_REASONS])}" if reasons else "for no reason that was found"
    return f"Scalar code limits it. The loop {lack}, {why}."


def _chain(profile: Profile, diagnosis: Diagnosis, hotspot: Hotspot) -> str:
    is_sum = Hindrance.SUM_ORDER in hotspot.loop.hindrances
    what = (
        "the sum must be added in the order that is written"
        if is_sum
        else "each turn needs the last one's result"
    )
    return (
        f"A chain of dependent operations limits it: {what}. Working on several independent "
        f"{'sums' if is_sum else 'chains'} in the inner loop would overlap the waits."
    )


def _branches(profile: Profile, diagnosis: Diagnosis, hotspot: Hotspot) -> str:
    return (
        "Mispredicted branches most likely limit it: its turns take different ways, and its instructions "
        "account for little of that time. Turn the branch into arithmetic, or sort the data."
    )


def _allocation(profile: Profile, diagnosis: Diagnosis, hotspot: Hotspot) -> str:
    return (
        f"Allocation limits it: it makes {count_in_words(hotspot.allocations)} arrays or lists, and getting "
        f"and freeing their memory takes {hotspot.allocating / hotspot.seconds:.0%} of its time. Write the "
        "expression as a loop over numbers, or make the arrays once, before the loop."
    )


def _references(profile: Profile, diagnosis: Diagnosis, hotspot: Hotspot) -> str:
    return (
        f"Counting references to views or objects takes {hotspot.referring / hotspot.seconds:.0%} of its "
        "time. Index one array directly, in place of taking an item, a row or a slice in each turn."
    )


def _faults(profile: Profile, diagnosis: Diagnosis, hotspot: Hotspot) -> str:
    return (
        f"Page faults limit it: it is the first to touch {count_in_words(hotspot.faults)} pages of fresh "
        f"memory, at {duration(diagnosis.pace.fault)} each. Make the large arrays once with NumPy, which "
        "asks for huge pages, pass them in, and use them again."
    )


def _call(profile: Profile, diagnosis: Diagnosis, hotspot: Hotspot) -> str:
    names = [one.removeprefix("llvm.").partition(".")[0] for one in hotspot.callees]
    names = ["BLAS or LAPACK" if one.startswith(("numba_xx", "numba_ez")) else one for one in names]
    above_all = f", above all of {' and '.join(dict.fromkeys(names))}," * bool(names)
    scalar = " and keep its loop scalar" * (Hindrance.CALL in hotspot.loop.hindrances)
    share = hotspot.calling / hotspot.seconds
    return f"Library calls{above_all} take {share:.0%} of that time{scalar}. Make fewer."


def _vectors(profile: Profile, diagnosis: Diagnosis, hotspot: Hotspot) -> str:
    unseen = " or the memory that the counts leave out" * (not profile.is_whole or not hotspot.traffic)
    return f"It has vector instructions, so its own arithmetic, loads and stores{unseen} set the pace."


def _arguments(profile: Profile, diagnosis: Diagnosis, hotspot: Hotspot) -> str:
    return "That is converting its arguments and its result. Do more in each call, and pass no Python list."


_LIMITS = {
    Limit.MEMORY: _memory,
    Limit.SCALAR: _scalar,
    Limit.CHAIN: _chain,
    Limit.BRANCHES: _branches,
    Limit.ALLOCATION: _allocation,
    Limit.REFERENCES: _references,
    Limit.PAGE_FAULTS: _faults,
    Limit.CALL: _call,
    Limit.ARITHMETIC: _vectors,
    Limit.ARGUMENTS: _arguments,
}


def compiling_cause(compiling: Compiling) -> Cause:
    share = compiling.seconds / compiling.whole
    sentence = f"Compiling takes {duration(compiling.seconds)}, which is {share:.0%} of the program's time."
    return Cause(COMPILING, "", sentence)


def advice_in_words(profile: Profile) -> list[str]:
    """Each change that no patch may make, with its gain, its risk and its line."""
    diagnosis, compiling = profile.explanation.diagnosis, profile.explanation.compiling
    sentences = [*map(_advised, diagnosis.advice if diagnosis else ())]
    if compiling and compiling.kernels:
        places = ", ".join(f"{one.text} (l{line_in_words(one.line)[1:]})" for one in compiling.kernels)
        sentences.append(
            f"Add cache=True to the decorator of {places}. Loading a copy of the compiled code shows that "
            f"each later run would save about {duration(compiling.saved)}. numba does not notice when a "
            "global, or a helper in another file, changes: delete __pycache__ then."
        )
    return sentences


def _advised(advice: Advice) -> str:
    place = f"l{line_in_words(advice.line)[1:]}"
    if advice.change == Change.RECORDS:
        change = f"an array of records in place of the list {advice.text}, for the kernel on {place}"
    else:
        change = f"{advice.text} in the decorator on {place}"
    if not advice.speedup:
        return f"Try {change}. That was not timed. {_RISKS[advice.change]}"
    if not advice.gains:
        return f"A copy with {change} ran at {advice.speedup} the speed, so that alone is no cure."
    results = {None: "", True: ", with the same results on these inputs", False: ", with results that differ"}
    gain = f"a copy was {advice.speedup} as fast{results[advice.is_exact]}"
    return f"Use {change}: {gain}. {_RISKS[advice.change]}"
