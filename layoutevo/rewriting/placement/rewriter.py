"""The gene for a kernel's fresh memory: what is offered for a call, and how it is applied."""

import mmap
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

from numba.core.compiler import Compiler
from numba.core.errors import NumbaError

from layoutevo.handover.edit import NoEdit
from layoutevo.handover.functions import Function, Sources, is_jitted
from layoutevo.machine.host import huge_page
from layoutevo.packed.clones import Clones
from layoutevo.program.obstacle import Obstacle, ObstacleKind
from layoutevo.program.rewrite import Rewrite, RewriteKind, Rewrites
from layoutevo.rewriting.interface import Allele, Prepare, Rewriter, Survey
from layoutevo.rewriting.placement.allocator import ALWAYS_FRESH, HUGE_PAGE, LARGE, allocate, huge_pipeline
from layoutevo.rewriting.placement.blocks import kept_blocks, peak_bytes
from layoutevo.rewriting.placement.editing import HUGE, SPARE, FileEditor
from layoutevo.rewriting.placement.sites import Site, sites_in
from layoutevo.rewriting.placement.tracing import (
    Allocation,
    Origin,
    large_allocations,
    page_faults,
    seconds_per_fault,
)
from layoutevo.rewriting.placement.writes import is_written_first

_LEAST_SHARE = 0.03  # of a call's time; faults that cost less are not worth a trace
_MOST_SHARE = 0.9  # the price of a fault is an estimate, and the kernel's own work remains
_LEFT_ON_HUGE_PAGES = 0.1  # of the faults' time: the system still clears the memory
_MOST_MARGIN = 2 * HUGE_PAGE / ALWAYS_FRESH  # of an aligned array
_ROOM_TO_GROW = 2  # arrays up to this many times the tuned size are still reused
_MIB = 1 << 20
_NO_SOURCE = "an array is allocated where no edit can choose its memory"
_READ_FIRST = "its memory is not reused, since `np.empty` may be read before all of it is written"


class Placement(StrEnum):
    """Each includes those before it."""

    HUGE = "huge pages"
    ALIGNED = "aligned huge pages"
    REUSED = "reuse"


_WORDS = {
    Placement.HUGE: "large new arrays ask for huge pages",
    Placement.ALIGNED: "large new arrays ask for huge pages, and are aligned to them",
    Placement.REUSED: "large temporary arrays share {:.0f} MiB that are kept between calls, on huge pages",
}


@dataclass(frozen=True)
class _Traced:
    """An origin of large arrays, with its `sites` in the source if it has any."""

    origin: Origin
    sizes: tuple[int, ...]
    escapes: bool
    sites: tuple[Site, ...]

    @property
    def line(self) -> str:
        return f"{self.origin.file}:{self.origin.line}"

    @property
    def is_reusable(self) -> bool:
        return bool(self.sites) and not self.escapes and all(map(_hides_old_values, self.sites))


class PlacementRewriter(Rewriter):
    """A kernel has one gene. A rewrite's facts are its sites, each after its placer, and the limits of reuse.

    With no facts it is for every allocation, also those within numba's own functions. No edit does that.
    """

    def survey(self, kernel: Any, values: Mapping[str, Any], typed: Any) -> Survey:
        return Survey()

    def watch(self, kernel: Any, typed: Any, prepare: Prepare) -> Survey:
        allocates = any(allocate.symbol in one.library.get_llvm_str() for one in typed.compiled())
        share = _share_of_faults(typed, prepare) if allocates and _has_the_usual_compiler(typed) else 0
        if share < _LEAST_SHARE:
            return Survey()
        try:
            allocations = large_allocations(kernel, prepare)
        except NumbaError:  # such as a kernel that compiles only for several threads
            return Survey()
        traced = _by_origin(allocations, [*_sites_of([kernel], Sources())])
        unread = [one for one in traced if one.sites and not (one.is_reusable or one.escapes)]
        obstacles = (Obstacle(_READ_FIRST, one.line, kind=ObstacleKind.SOURCE) for one in unread)
        return Survey(tuple(_alleles(kernel, allocations, traced, share)), tuple(obstacles))

    def edit(self, kernels: Sequence[Any], rewrites: Rewrites, sources: Sources) -> None:
        rewrites = tuple(one for one in rewrites if one.site in map(_site_of, kernels))
        facts = [fact.partition(" ")[::2] for one in rewrites for fact in one.facts]
        sites, editors = [*_sites_of(kernels, sources)], dict[Any, FileEditor]()
        for one in rewrites:
            if not one.facts:
                raise NoEdit(_NO_SOURCE, one.line)
        if {name for kind, name in facts if kind in (HUGE, SPARE)} - {site.name for site in sites}:
            raise NoEdit("the source no longer has an allocation that was tuned", rewrites[0].line)
        for site in sites:
            if placers := {kind for kind, name in facts if name == site.name}:
                editor = editors.setdefault(site.function.source, FileEditor(site.function.source))
                editor.place(site, SPARE if placers == {SPARE} and _hides_old_values(site) else HUGE)
        limits = [[*map(int, numbers.split())] for kind, numbers in facts if kind == "keep"] or [[0, 0]]
        for editor in editors.values():
            aligns = any(one.value != Placement.HUGE for one in rewrites)
            editor.finish(aligns, sum(blocks for blocks, _ in limits), max(size for _, size in limits))

    def build(self, kernel: Any, rewrites: Rewrites) -> Any:
        own = [one for one in rewrites if one.site == _site_of(kernel)]
        if own and not _has_the_usual_compiler(Clones(kernel)):
            return None
        return Clones(kernel, None, huge_pipeline(own[0].value != Placement.HUGE)).root if own else kernel


def _site_of(kernel: Any) -> str:
    return kernel.py_func.__qualname__


def _has_the_usual_compiler(clones: Any) -> bool:
    return all(one._compiler.pipeline_class is Compiler for one in clones.functions)


def _share_of_faults(typed: Any, prepare: Prepare) -> float:
    """Of a call's time. A first call also faults in memory that the next one finds ready."""
    for _ in range(2):
        faults, seconds, in_the_system = page_faults(prepare(typed))
        if faults < LARGE // mmap.PAGESIZE:
            return 0
    # The system's own clock is coarse, but it also sees pages that a hypervisor had to fetch.
    return min(max(faults * seconds_per_fault(), in_the_system) / seconds, _MOST_SHARE)


def _sites_of(kernels: Sequence[Any], sources: Sources) -> Iterator[Site]:
    """Each once, although several dispatchers may share a `def`."""
    functions: dict[Any, Function] = {}
    for dispatcher in (one for kernel in kernels for one in Clones(kernel).functions if is_jitted(one)):
        with suppress(NoEdit):  # such as a lambda
            function = Function(dispatcher, sources)
            functions.setdefault(function.node, function)
    return (site for function in functions.values() for site in sites_in(function))


def _by_origin(allocations: Sequence[Allocation], sites: Sequence[Site]) -> list[_Traced]:
    """Those that allocate the most come first."""
    traced = []
    for origin in dict.fromkeys(one.origin for one in allocations):
        own = [one for one in allocations if one.origin == origin]
        places = tuple(site for site in sites if _is_at(site, origin))
        traced.append(
            _Traced(origin, tuple(one.size for one in own), any(one.escapes for one in own), places)
        )
    return sorted(traced, key=lambda one: -sum(one.sizes))


def _is_at(site: Site, origin: Origin) -> bool:
    return (
        site.function.dispatcher.py_func.__code__.co_filename == origin.file
        and site.node.lineno <= origin.line <= site.node.end_lineno
        and site.callee == origin.callee
        and origin.variables <= {getattr(one, "id", "") for one in site.operands}
    )


def _hides_old_values(site: Site) -> bool:
    return not site.is_unwritten or is_written_first(site)


def _alleles(
    kernel: Any, allocations: Sequence[Allocation], traced: Sequence[_Traced], share: float
) -> Iterator[Allele]:
    """Each is offered only where it promises more than the one before it.

    Reuse is not compared with what follows it, since the cap on memory may yet rule it out.
    """
    edited, best = [one for one in traced if one.sites], 0.0
    total = sum(one.size for one in allocations)
    choices = [*((placement, edited) for placement in Placement), (Placement.ALIGNED, traced)]
    for placement, chosen in choices:
        saved = share * sum(_saved_bytes(one, placement) for one in chosen) / max(total, 1)
        if saved <= best:
            continue
        reused = {one.origin for one in chosen if placement == Placement.REUSED and one.is_reusable}
        best, unedited = best if reused else saved, [one for one in chosen if not one.sites]
        blocks = kept_blocks(allocations, reused)
        facts = () if unedited else _facts(chosen, reused, blocks)
        words, line = _WORDS[placement].format(sum(blocks) / _MIB), (unedited or chosen)[0].line
        rewrite = Rewrite(RewriteKind.PLACEMENT, _site_of(kernel), placement.value, facts, words, line)
        growth = peak_bytes(allocations, reused) / peak_bytes(allocations, ())
        margin = 1 + _MOST_MARGIN * (placement != Placement.HUGE)
        yield Allele(rewrite, 1 / (1 - saved), overhead=max(growth, margin))


def _saved_bytes(traced: _Traced, placement: Placement) -> float:
    """Those whose page faults go away. Unless it is aligned, an array has small pages at its ends."""
    sizes = traced.sizes
    if placement == Placement.REUSED and traced.is_reusable:
        return sum(sizes)
    small = [HUGE_PAGE * (placement == Placement.HUGE or size < ALWAYS_FRESH) for size in sizes]
    return (sum(sizes) - sum(small)) * (1 - _LEFT_ON_HUGE_PAGES) * (huge_page() > mmap.PAGESIZE)


def _facts(traced: Sequence[_Traced], reused: Collection[Origin], blocks: Sequence[int]) -> tuple[str, ...]:
    facts = {f"{SPARE if one.origin in reused else HUGE} {site.name}" for one in traced for site in one.sites}
    if blocks:
        facts.add(f"keep {len(blocks)} {_ROOM_TO_GROW * max(blocks)}")
    return tuple(sorted(facts))
