import pytest

import layoutevo as le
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
        ("line: 64", "line: 48", "power of two"),
        ("latency: 200", "latency: .nan", "must be a number"),
        ("  L3:", "  L1:", "given twice"),
        ("first: L1", "first: !!python/object/apply:os.getcwd []", "not valid YAML"),
    ],
)
def test_bad_machines_are_refused_before_pycachesim_sees_them(old, new, message):
    with pytest.raises(le.InputError, match=message):
        parse_machine(ALEX.replace(old, new), "bad")


def test_the_host_is_read_from_sysfs_or_explained(tmp_path, monkeypatch):
    monkeypatch.setattr(host, "CACHES", tmp_path)
    with pytest.raises(le.InputError, match=r"--machine mine\.yaml"):
        find_machine("host")
    for n, (level, kind, size) in enumerate(
        [(1, "Data", "48K"), (1, "Instruction", "32K"), (2, "Unified", "1536K")]
    ):
        (tmp_path / f"index{n}").mkdir()
        for name, value in {
            "level": level,
            "type": kind,
            "size": size,
            "ways_of_associativity": 12,
            "coherency_line_size": 64,
        }.items():
            (tmp_path / f"index{n}" / name).write_text(f"{value}\n")
    assert [(cache.name, cache.sets) for cache in find_machine("host").caches] == [("L1", 64), ("L2", 2048)]
