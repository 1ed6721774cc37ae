"""From a probe's readings to the time of each line, and the loops in which it goes."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from dataclasses import replace
from functools import cache

from layoutevo.backends.numba_cpu.probing.loops import CompiledLoop, innermost_loops
from layoutevo.backends.numba_cpu.probing.probe import Probe, Readings, Spot
from layoutevo.diagnosis import Hotspot, Loop

_LEAST_SHARE = 0.05  # of a call's time
_ALLOCATORS = ("NRT_MemInfo_alloc", "NRT_MemInfo_new", "NRT_Allocate")
_NAMED = 0.2  # of the time in library calls, for a callee to be named
_COUNTERS = ("NRT_incref", "NRT_decref")  # the second also frees


def hotspots_of(
    probe: Probe,
    readings: Readings,
    seconds: float,
    calls: float,
    carried: Collection[tuple[str, str]],
    unknown_strides: Collection[str],
) -> tuple[dict[str, float], list[Hotspot]]:
    """For so many `calls` of so many `seconds` each. `unknown_strides` has lines, and `carried` pairs."""
    if not any(site.line for site in probe.sites):  # `debug=True` brings tables of its own
        return {}, []
    loops_in, own = cache(innermost_loops), {block.function.name for block in probe.blocks}

    def loop_at(spot: Spot) -> CompiledLoop | None:
        """Code of numba's that has no loop of its own belongs to that of its caller."""
        loops = (loops_in(site.block.function).get(site.block) for site in reversed(spot))
        return next(filter(None, loops), None)

    def described(loop: CompiledLoop | None, lines: list[str]) -> Hotspot:
        times = {
            spot: share * seconds * calls for spot, share in readings.shares.items() if spot[0].line in lines
        }
        by_callee = _totals(
            (site.callee, time) for (_, site), time in times.items() if site.callee not in own
        )
        by_callee.pop("", None)
        counting = sum(by_callee.pop(name, 0) for name in _COUNTERS)
        allocating = sum(by_callee.pop(name) for name in [*by_callee] if name.startswith("NRT_"))
        allocations = calls * _allocations(probe, lines)
        facts = loop.facts(carried, any(line in unknown_strides for line in lines)) if loop else Loop()
        return Hotspot(
            tuple(lines),
            sum(times.values()),
            replace(
                facts, **{name: getattr(facts, name) * calls for name in ("chain", "guessing", "issuing")}
            ),
            allocations,
            allocating + counting * bool(allocations),
            counting * (not allocations),
            sum(by_callee.values()),
            tuple(name for name, time in by_callee.most_common() if time > _NAMED * by_callee.total()),
            calls * sum(readings.faults.get(spot, 0) for spot in times),
        )

    shares = _totals((outer.line, share) for (outer, _), share in readings.shares.items())
    together: dict[CompiledLoop | str, list[str]] = defaultdict(list)
    for line, _ in shares.most_common():
        spots = [(loop_at(at), share) for at, share in readings.shares.items() if at[0].line == line]
        # Of the loops of an expression such as `(a * b).sum()`, a scalar one has more to gain.
        loops = _totals((loop, share / (1 + bool(loop and loop.is_widened))) for loop, share in spots)
        together[(line and loops.most_common(1)[0][0]) or line].append(line)
    hotspots = [
        described(None if isinstance(loop, str) else loop, lines)
        for loop, lines in together.items()
        if sum(shares[line] for line in lines) >= _LEAST_SHARE
    ]
    return {line: share * seconds * calls for line, share in shares.items()}, hotspots


def _totals(pairs: Iterable[tuple[object, float]]) -> Counter:
    totals: Counter = Counter()
    for key, amount in pairs:
        totals[key] += amount  # type: ignore[assignment]
    return totals


def _allocations(probe: Probe, lines: Collection[str]) -> float:
    """In one call of the kernel. A function of numba's is taken to allocate as often for each caller."""

    @cache
    def in_each_call(name: str) -> float:
        if name.startswith(_ALLOCATORS):
            return 1
        inner = [one for one in probe.sites if one.block.function.name == name and not one.line]
        inner = [one for one in inner if one.callee not in ("", name) and one.block.count]
        starts = next(iter(inner[0].block.function.blocks.values())).count if inner else 1
        return sum(one.block.count * in_each_call(one.callee) for one in inner) / starts

    calls = [one for one in probe.sites if one.callee and one.line and one.line in lines]
    return sum(one.block.count * in_each_call(one.callee) for one in calls)
