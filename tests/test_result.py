import os

import numpy as np
import pytest

import layoutevo as le
from layoutevo.applications import NAMES
from tests.support import ROOT, run_python

FIXTURE = ROOT / "tests/fixtures/result-v1.json"


def test_a_version_1_file_opens_whole(tmp_path):
    result = le.load(FIXTURE)
    assert (result.name, result.verdict, str(result.layouts["L"])) == ("crout", "switch", "0,0,0,0,0/C")
    result.save(tmp_path / "again.json")
    assert le.load(tmp_path / "again.json") == result


def test_a_file_saved_by_windows_opens(tmp_path):
    (tmp_path / "r.json").write_bytes(FIXTURE.read_text().replace("\n", "\r\n").encode("utf-8-sig"))
    assert le.load(tmp_path / "r.json") == le.load(FIXTURE)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text.replace('"version": 1', '"version": 3'), "version 3, newer"),
        (lambda text: text[:900], "damaged or not JSON"),
        (lambda text: text.replace('"0,0,0,0,0/C"', '"7/C"'), "damaged"),
        (lambda text: "[]", "not a layoutevo result"),
    ],
)
def test_other_files_are_explained(tmp_path, change, message):
    (tmp_path / "r.json").write_text(change(FIXTURE.read_text()))
    with pytest.raises(le.InputError, match=message):
        le.load(tmp_path / "r.json")


def test_a_full_disk_leaves_the_old_file(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    (tmp_path / "r.json").write_text("old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(le.LayoutevoError, match="No space left"):
        le.load(FIXTURE).save(tmp_path / "r.json")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_pack_changes_only_the_chosen_arrays_and_checks_them():
    result, arrays = le.load(FIXTURE), [np.zeros((1024, 1024), np.float32) for _ in range(3)]
    assert [new is old for new, old in zip(result.pack(*arrays[:2], U=arrays[2]), arrays)] == [
        True,
        False,
        True,
    ]
    with pytest.raises(le.InputError, match=r"crout\(A, L, U\)"):
        result.pack(arrays[0])
    with pytest.raises(le.InputError, match="not 8×8"):
        result.pack(*np.zeros((3, 8, 8)))


@pytest.mark.parametrize("machine", ["haswell", "zen3", "epyc", "h100"])
def test_the_catalogue_has_every_application(machine):
    for name in NAMES:
        result = le.load(f"{name}/{machine}")
        assert result.command.startswith(f"layoutevo evolve {name} ") and result.layouts and result.finished
        assert (result.verdict == "simulated") == (machine in ("haswell", "zen3"))


def test_loading_and_packing_import_no_search_simulator_or_gpu_library():
    script = """
import sys, numpy as np, layoutevo as le
result = le.load("crout/h100")
np.asarray(result.pack(*np.zeros((3, 1024, 1024), np.float32))[1])
assert not {"deap", "cachesim", "cupy", "matplotlib"} & set(sys.modules)
"""
    done = run_python("-c", script)
    assert done.returncode == 0, done.stderr
