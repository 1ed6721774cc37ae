import mmap
import os
import re
import warnings
from dataclasses import replace
from pathlib import Path

import pytest

import layoutevo as le
from layoutevo.backends.numba_cpu.calibrate import on_small_pages
from layoutevo.machine import find_machine, host
from layoutevo.machine.yaml_file import format_machine, parse_machine

ALEX = """
caches:
  L1: {sets: 64, ways: 8, line: 64, replacement: LRU, write_back: true,
       store_to: L2, load_from: L2, latency: 4}
  L3: {sets: 32768, ways: 16, line: 64, replacement: LRU, latency: 46}
  L2: {sets: 1024, ways: 8, line: 64, replacement: LRU,
       store_to: L3, load_from: L3, victim_to: L3, latency: 12}
memory: {first: L1, last: L3, latency: 200}
"""


def test_an_alex_file_saved_by_windows_is_the_preset(tmp_path):
    path = tmp_path / "mé machine" / "zen3.yaml"
    path.parent.mkdir()
    path.write_bytes(ALEX.replace("\n", "\r\n").encode("utf-8-sig"))
    with pytest.warns(UserWarning, match="victim_to is ignored") as caught:
        assert find_machine(path) == find_machine("ZEN3")
    assert len(caught) == 1


@pytest.mark.parametrize("name", ["haswell", "zen3", "h100"])
def test_presets_round_trip(name):
    assert parse_machine(format_machine(find_machine(name)), "other") == find_machine(name)


def test_sizes_with_units():
    text = (
        "caches:\n  L1: {Size: 32K, ways: 8, line: 64, latency: 4}\n  L2: {size: 1 MiB, ways: "
        "16, line: 64 B, latency: 9}\nmemory: {latency: 99}"
    )
    assert [cache.sets for cache in parse_machine(text, "m").caches] == [64, 1024]


@pytest.mark.filterwarnings("ignore:.*victim_to")
@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("ways: 16", "ways: 0", "ways of L3 is 0"),
        ("sets: 64", "sets: -1", "sets of L1 is -1"),
        ("sets: 32768", "sets: 99999999999", "at most"),
        ("latency: 46", "latency: 46, load_from: L1", "cycle"),
        ("latency: 46", "latency: 46, store_to: L1", "cycle"),
        ("load_from: L2", "load_from: L9", "must equal load_from"),
        ("latency: 46", "latency: 46, colour: red", "unknown key 'colour'"),
        ("replacement: LRU", "replacement: MRU", "LRU or FIFO"),
        ("sets: 64, ways: 8", "size: 32K, ways: '8'", "without quotes, but has '8'"),
        ("line: 64", "line: 48", "power of two"),
        ("latency: 200", "latency: .nan", "must be a number"),
        ("  L3:", "  L1:", "given twice"),
        ("first: L1", "first: !!python/object/apply:os.getcwd []", "not valid YAML"),
    ],
)
def test_bad_machines_are_refused_before_pycachesim_sees_them(old, new, message):
    with pytest.raises(le.InputError, match=message):
        parse_machine(ALEX.replace(old, new), "bad")


def test_every_key_of_alex_is_accepted():
    unused = ALEX.replace("victim_to: L3", "victims_to: null, write_combining: false")
    with warnings.catch_warnings(action="error"):
        assert parse_machine(unused, "zen3") == find_machine("zen3")
    for key, value in (("victims_to", "L3"), ("write_combining", "true")):
        with pytest.warns(UserWarning, match=f"{key} is ignored"):
            assert parse_machine(ALEX.replace("victim_to: L3", f"{key}: {value}"), "zen3") == find_machine(
                "zen3"
            )


L1 = {"level": 1, "type": "Data", "size": "48K", "ways_of_associativity": 12, "coherency_line_size": 64}


@pytest.fixture
def linux(tmp_path, monkeypatch):
    """Writes files of a made-up /sys and /proc."""

    def write(folder, **files):
        (tmp_path / folder).mkdir(parents=True, exist_ok=True)
        for name, value in files.items():
            if value is not None:
                (tmp_path / folder / name).write_text(f"{value}\n")

    for name, path in (("CPUS", "."), ("CPU_INFO", "cpuinfo"), ("HUGE_PAGES", "huge")):
        monkeypatch.setattr(host, name, tmp_path / path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0}, raising=False)
    return write


def geometry():
    return [(cache.name, cache.sets, cache.ways) for cache in find_machine("host").caches]


def test_the_host_is_read_from_sysfs_or_explained(linux):
    with pytest.raises(le.InputError, match=r"--machine mine\.yaml"):
        find_machine("host")
    linux("cpu0/cache/index0", **L1)
    linux("cpu0/cache/index1", **L1 | {"type": "Instruction", "size": "32K"})
    linux("cpu0/cache/index2", **L1 | {"level": 2, "type": "Unified", "size": "1536K"})
    linux("cpu0/cache/index3", level=3, type="Unified")
    with pytest.warns(UserWarning, match="no size for the L3"):
        assert geometry() == [("L1", 64, 12), ("L2", 2048, 12)]


@pytest.mark.parametrize(
    ("change", "sets", "ways"),
    [
        ({"size": None, "number_of_sets": 32}, 32, 12),
        ({"ways_of_associativity": 0}, 96, 8),
        ({"ways_of_associativity": 0, "number_of_sets": 1}, 1, 768),
        ({"ways_of_associativity": 0, "number_of_sets": 1, "size": "1024K"}, 16, 1024),
        ({"ways_of_associativity": None, "number_of_sets": 128}, 128, 6),
        ({"ways_of_associativity": None, "coherency_line_size": None}, 96, 8),
    ],
)
def test_figures_that_sysfs_lacks(linux, change, sets, ways):
    linux("cpu0/cache/index0", **L1 | change)
    assert geometry() == [("L1", sets, ways)]


@pytest.mark.parametrize(("allowed", "sets"), [({0, 1, 2}, 128), ({0, 2}, 64), ({2}, 32)])
def test_the_fastest_core_that_the_process_may_use_counts(linux, monkeypatch, allowed, sets):
    for n, (size, capacity) in enumerate([("48K", 700), ("96K", 1024), ("24K", 400)]):
        linux(f"cpu{n}/cache/index0", **L1 | {"size": size})
        linux(f"cpu{n}", cpu_capacity=capacity)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: allowed)
    assert geometry() == [("L1", sets, 12)]


@pytest.mark.parametrize(
    ("facts", "mode", "base", "page"),
    [
        ("flags : fpu", "[always] madvise never", 4096, 2 << 20),
        ("flags : fpu", "always madvise [never]", 4096, 4096),
        ("flags : fpu hypervisor", "always [madvise] never", 4096, 4096),
        ("Features : fp asimd", "[always] madvise never", 65536, 65536),
    ],
)
def test_huge_pages_count_only_on_known_bare_metal(linux, monkeypatch, facts, mode, base, page):
    linux("cpu0/cache/index0", **L1)
    linux(".", cpuinfo=facts)
    linux("huge", enabled=mode)
    monkeypatch.setattr(mmap, "PAGESIZE", base)
    assert find_machine("host").page == page


@pytest.mark.skipif(not host.HUGE_PAGES.exists(), reason="no transparent huge pages")
def test_the_probe_of_small_pages_opts_out_of_huge_ones():
    probe = on_small_pages(2048)
    maps = Path("/proc/self/smaps").read_text()
    regions = re.findall(r"^([0-9a-f]+)-([0-9a-f]+) .*?^VmFlags:(.*?)$", maps, re.MULTILINE | re.DOTALL)
    (flags,) = [flags for start, end, flags in regions if int(start, 16) <= probe.ctypes.data < int(end, 16)]
    assert "nh" in flags.split()


def test_a_calibration_is_stored_or_said_not_to_be(tmp_path, monkeypatch):
    detected = find_machine("zen3")
    calibrated = replace(detected, memory_latency=123.0, calibrated=True)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    host.store_calibration(detected, calibrated)
    assert host.with_calibration(detected) == calibrated
    monkeypatch.setenv("XDG_CACHE_HOME", str(host.calibration_path(detected) / "below a file"))
    with pytest.warns(UserWarning, match="not stored.*XDG_CACHE_HOME"):
        host.store_calibration(detected, calibrated)
    assert host.with_calibration(detected) == detected


def test_a_user_with_no_home_folder_gets_typical_costs(monkeypatch):
    def unknown(_):
        raise KeyError

    monkeypatch.delenv("XDG_CACHE_HOME")
    monkeypatch.delenv("HOME", raising=False)
    monkeypatch.setattr("pwd.getpwuid", unknown)
    detected = find_machine("zen3")
    assert host.with_calibration(detected) == detected
    with pytest.warns(UserWarning, match="not stored"):
        host.store_calibration(detected, detected)
