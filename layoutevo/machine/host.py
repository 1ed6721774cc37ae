"""The machine that this process runs on, and its stored calibration."""

import hashlib
import platform
import re
from pathlib import Path

from platformdirs import user_cache_path

from layoutevo.errors import InputError
from layoutevo.files import write_atomically
from layoutevo.machine.spec import Cache, Machine
from layoutevo.machine.yaml_file import format_machine, parse_size, read_machine

CACHES = Path("/sys/devices/system/cpu/cpu0/cache")
_HUGE_PAGES = Path("/sys/kernel/mm/transparent_hugepage/enabled")
_TYPICAL_LATENCY = {1: 4.0, 2: 13.0, 3: 46.0, 4: 100.0}
_TYPICAL_MEMORY_LATENCY = 300.0


def detect_cpu() -> Machine:
    """This CPU's caches as Linux reports them, with typical latencies."""
    try:
        found = [_level(folder) for folder in CACHES.glob("index*") if _read(folder, "type") != "Instruction"]
        facts = Path("/proc/cpuinfo").read_text()
        model = re.search(r"^model name\s*:\s*(.+)", facts, re.MULTILINE)
        # A guest's huge pages may be small ones on its host. Only calibration can tell.
        huge = _HUGE_PAGES.exists() and "[never]" not in _HUGE_PAGES.read_text() and "hypervisor" not in facts
        return Machine(
            name=model[1] if model else platform.machine(),
            caches=tuple(sorted(found, key=lambda cache: cache.name)),
            memory_latency=_TYPICAL_MEMORY_LATENCY,
            page=2 << 20 if huge else 4096,
        )
    except (OSError, ValueError, KeyError, ZeroDivisionError):
        raise InputError(
            "This machine's caches cannot be detected. Run `layoutevo machine zen3 --yaml > mine.yaml`, "
            "edit it, and pass `--machine mine.yaml` (with --measure, to time layouts here)."
        ) from None


def _read(folder: Path, name: str) -> str:
    return (folder / name).read_text().strip()


def _level(folder: Path) -> Cache:
    level, ways, line = (
        int(_read(folder, n)) for n in ("level", "ways_of_associativity", "coherency_line_size")
    )
    return Cache(
        f"L{level}", parse_size(_read(folder, "size")) // (ways * line), ways, line, _TYPICAL_LATENCY[level]
    )


def calibration_path(detected: Machine) -> Path:
    """One file for each kind of machine, since a cluster's nodes share a home folder."""
    digest = hashlib.sha256(repr(detected).encode()).hexdigest()[:12]
    return user_cache_path("layoutevo") / f"{detected.device}-{digest}.yaml"


def with_calibration(detected: Machine) -> Machine:
    path = calibration_path(detected)
    return read_machine(path) if path.exists() else detected


def store_calibration(detected: Machine, calibrated: Machine) -> None:
    write_atomically(calibration_path(detected), format_machine(calibrated))
