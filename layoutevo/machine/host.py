"""The machine that this process runs on, and its stored calibration."""

import hashlib
import mmap
import os
import platform
import re
import warnings
from pathlib import Path

from platformdirs import user_cache_path

from layoutevo.errors import InputError, LayoutevoError
from layoutevo.files import write_atomically
from layoutevo.machine.facts import read_fact, read_number
from layoutevo.machine.spec import MAX_WAYS, Cache, Machine
from layoutevo.machine.yaml_file import format_machine, parse_size, read_machine

CPUS = Path("/sys/devices/system/cpu")
CPU_INFO = Path("/proc/cpuinfo")
HUGE_PAGES = Path("/sys/kernel/mm/transparent_hugepage")
_TYPICAL_LINE, _TYPICAL_WAYS, _TYPICAL_HUGE_PAGE = 64, 8, 2 << 20
_TYPICAL_LATENCY = {1: 4.0, 2: 13.0, 3: 46.0, 4: 100.0}
_TYPICAL_MEMORY_LATENCY = 300.0


def detect_cpu() -> Machine:
    """The caches of a core that this process may run on, as Linux reports them, with typical latencies."""
    try:
        facts = read_fact(CPU_INFO)
        model = re.search(r"^model name\s*:\s*(.+)", facts, re.MULTILINE)
        return Machine(
            name=model[1] if model else platform.machine(),
            caches=_caches(_fastest_core()),
            memory_latency=_TYPICAL_MEMORY_LATENCY,
            page=huge_page() if _is_bare_metal(facts) else mmap.PAGESIZE,
        )
    except (ValueError, KeyError):
        raise InputError(
            "This machine's caches cannot be detected. Run `layoutevo machine zen3 --yaml > mine.yaml`, "
            "edit it, and pass `--machine mine.yaml` (with --measure, to time layouts here)."
        ) from None


def huge_page() -> int:
    """The size of the pages that a large NumPy array is offered."""
    mode = read_fact(HUGE_PAGES / "enabled")
    if not mode or "[never]" in mode:
        return mmap.PAGESIZE
    return read_number(HUGE_PAGES / "hpage_pmd_size") or _TYPICAL_HUGE_PAGE


def _is_bare_metal(facts: str) -> bool:
    """A guest's huge pages may be small ones on its host. Only x86 says whether it is a guest."""
    flags = re.search(r"^flags\s*:(.*)", facts, re.MULTILINE)
    return flags is not None and "hypervisor" not in flags[1].split()


def _fastest_core() -> Path:
    """Where cores differ, the scheduler gives a busy thread the fastest that it is allowed."""
    allowed = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else [0]
    return max(
        (CPUS / f"cpu{n}" for n in allowed),
        key=lambda core: (read_number(core / "cpu_capacity"), read_number(core / "cpufreq/cpuinfo_max_freq")),
    )


def _caches(core: Path) -> tuple[Cache, ...]:
    folders = [folder for folder in core.glob("cache/index*") if read_fact(folder / "type") != "Instruction"]
    caches: list[Cache] = []
    for folder in sorted(folders, key=lambda folder: read_number(folder / "level")):
        if cache := _cache(folder):
            caches.append(cache)
        elif not caches:
            raise ValueError("nothing is known of the first cache")
        else:
            warnings.warn(
                f"Linux gives no size for the L{read_number(folder / 'level')} cache, so it is left out. "
                "To add it, edit what `layoutevo machine --yaml` prints, and pass that file with --measure.",
                stacklevel=1,
            )
    return tuple(caches)


def _cache(folder: Path) -> Cache | None:
    """Firmware may leave out any of the figures. Nothing can stand in for a size."""
    level, sets = read_number(folder / "level"), read_number(folder / "number_of_sets")
    ways = read_number(folder / "ways_of_associativity")
    line = read_number(folder / "coherency_line_size") or _TYPICAL_LINE
    lines = parse_size(read_fact(folder / "size") or 0) // line or sets * ways
    if not lines:
        return None
    if not ways:  # Linux shows 0 for ways that it does not know. A fully associative cache has one set.
        ways = lines // sets if sets else _TYPICAL_WAYS
    ways = min(ways, lines, MAX_WAYS) or 1
    return Cache(f"L{level}", lines // ways, ways, line, _TYPICAL_LATENCY[level])


def calibration_path(detected: Machine) -> Path:
    """One file for each kind of machine, since a cluster's nodes share a home folder."""
    digest = hashlib.sha256(repr(detected).encode()).hexdigest()[:12]
    return user_cache_path("layoutevo") / f"{detected.device}-{digest}.yaml"


def with_calibration(detected: Machine) -> Machine:
    try:
        path = calibration_path(detected)
    except RuntimeError:  # a user with no home folder, as in many containers
        return detected
    return read_machine(path) if os.path.isfile(path) else detected


def store_calibration(detected: Machine, calibrated: Machine) -> None:
    """A measurement that cannot be stored is still worth showing, so this only warns."""
    try:
        write_atomically(calibration_path(detected), format_machine(calibrated))
    except (LayoutevoError, RuntimeError):
        warnings.warn(
            "The calibration is not stored, because your cache folder cannot be written. Set XDG_CACHE_HOME "
            "to a folder that can be, or save it with --yaml, and pass --machine FILE --measure.",
            stacklevel=1,
        )
