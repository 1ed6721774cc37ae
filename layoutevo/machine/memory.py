"""How much memory this process can still allocate."""

import re
import resource
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import psutil

from layoutevo.machine.facts import read_fact, read_number

PROCESS = Path("/proc/self")


class _CgroupFiles(NamedTuple):
    limits: tuple[str, ...]
    usage: str
    page_cache: tuple[str, ...]  # keys of memory.stat; they leave out tmpfs, which cannot be dropped


_CGROUP_FILES = {
    "cgroup": _CgroupFiles(
        ("memory.limit_in_bytes",), "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")
    ),
    # Above memory.high a process is throttled, which would spoil its timings.
    "cgroup2": _CgroupFiles(
        ("memory.max", "memory.high"), "memory.current", ("active_file", "inactive_file")
    ),
}


def free_bytes() -> int:
    """The least that is left of the machine's memory, of each cgroup's limit and of each `ulimit`."""
    return max(0, min([psutil.virtual_memory().available, *_left_by_cgroups(), *_left_by_ulimits()]))


def _left_by_ulimits() -> Iterator[int]:
    used = psutil.Process().memory_info()
    for kind, taken in ((resource.RLIMIT_AS, used.vms), (resource.RLIMIT_DATA, getattr(used, "data", 0))):
        limit = resource.getrlimit(kind)[0]
        if limit != resource.RLIM_INFINITY:
            yield limit - taken


def _left_by_cgroups() -> Iterator[int]:
    for folder, files in _cgroups():
        limits = [int(text) for name in files.limits if (text := read_fact(folder / name)).isdigit()]
        if limits:
            stat = dict(line.split() for line in read_fact(folder / "memory.stat").splitlines())
            reclaimable = sum(int(stat.get(key, 0)) for key in files.page_cache)
            used = read_number(folder / files.usage) - reclaimable
            yield min(limits) - max(used, 0)


def _cgroups() -> Iterator[tuple[Path, _CgroupFiles]]:
    """This process's memory cgroup and all above it: Slurm, for one, sets the limit on an ancestor."""
    own = {}
    for line in read_fact(PROCESS / "cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            own["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    for line in read_fact(PROCESS / "mountinfo").splitlines():
        mount, _, file_system = line.partition(" - ")
        kind, *_, options = file_system.split()
        if kind not in own or (kind == "cgroup" and "memory" not in options.split(",")):
            continue
        # A container mounts only its own branch, so the mount's root is not always "/".
        root, mount_point = map(_unescaped, mount.split()[3:5])
        if own[kind].is_relative_to(root):
            below = own[kind].relative_to(root)
            for branch in (below, *below.parents):
                yield Path(mount_point, branch), _CGROUP_FILES[kind]


def _unescaped(path: str) -> str:
    """mountinfo writes spaces and backslashes as octal escapes."""
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), path)
