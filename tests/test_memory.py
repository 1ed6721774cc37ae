"""Free memory under the limits that containers, batch systems and shells set."""

from types import SimpleNamespace

import psutil
import pytest

from layoutevo.machine import memory
from tests.support import run_python

MACHINE = 10_000


@pytest.fixture
def free_under(tmp_path, monkeypatch):
    def free(cgroup, mounts, files):
        mount_point = str(tmp_path / "c groups").replace(" ", r"\040")
        lines = [f"1 2 0:3 {root} {mount_point} rw shared:4 - {kind}" for root, kind in mounts]
        contents = {f"c groups/{name}": text for name, text in files.items()}
        for name, text in (contents | {"cgroup": cgroup, "mountinfo": "\n".join(lines)}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        return memory.free_bytes()

    monkeypatch.setattr(memory, "PROCESS", tmp_path)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=MACHINE))
    return free


@pytest.mark.parametrize(
    ("files", "free"),
    [
        ({}, MACHINE),
        ({"job/step/memory.max": 99_000}, MACHINE),
        ({"job/step/memory.max": 1000}, 900),
        ({"job/step/memory.max": 1000, "job/step/memory.high": 500}, 400),
        ({"job/step/memory.max": 1000, "job/memory.max": 2000}, 2000 - 1900 + 300 + 200),
        ({"job/step/memory.max": 50}, 0),
    ],
)
def test_cgroup_v2(free_under, files, free):
    usual = {
        "job/memory.current": 1900,
        "job/memory.stat": "anon 1000\nfile 900\nshmem 400\nactive_file 300\ninactive_file 200",
        "job/step/memory.max": "max",
        "job/step/memory.current": 100,
    }
    assert free_under("0::/job/step", [("/", "cgroup2 none rw")], usual | files) == free


def test_cgroup_v1_in_a_container_that_mounts_only_its_branch(free_under):
    files = {
        "memory.limit_in_bytes": 3000,
        "memory.usage_in_bytes": 2900,
        "memory.stat": "inactive_file 1\ntotal_active_file 500\ntotal_inactive_file 1000",
        "task/memory.limit_in_bytes": 9223372036854771712,
    }
    mounts = [("/", "cgroup cgroup rw,cpu"), ("/docker/a", "cgroup cgroup rw,memory"), ("/", "tmpfs  rw")]
    assert free_under("5:cpu:/\n4:memory:/docker/a/task\n0::/", mounts, files) == 1600


@pytest.mark.parametrize(("limit", "used"), [("RLIMIT_AS", "vms"), ("RLIMIT_DATA", "data")])
def test_what_a_ulimit_leaves_can_be_allocated_and_no_more(limit, used):
    script = f"""
import resource, psutil
from layoutevo.machine.memory import free_bytes
resource.setrlimit(resource.{limit}, (psutil.Process().memory_info().{used} + (64 << 20), -1))
free = free_bytes()
bytes(free - (4 << 20))
print("fits")
bytes(free + (4 << 20))
"""
    done = run_python("-c", script)
    assert done.stdout == "fits\n" and "MemoryError" in done.stderr
