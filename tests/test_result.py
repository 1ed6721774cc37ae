import os

import numpy as np
import pytest

import layoutevo as le
from layoutevo.applications import NAMES, builtin
from tests.support import ROOT, run_python

FIXTURE = ROOT / "tests/fixtures/result-v1.json"


def test_a_call_is_found_by_its_kernels_name():
    result = le.load(FIXTURE)
    assert result._position(le.CudaKernel("__global__ void crout(float* A) {}", "crout")) == 0
    assert le.load("mm-ijk/zen3")._position(builtin("mm-ijk").kernel) == 0
    with pytest.raises(le.InputError, match=r"no call 'transpose'\. It has: crout"):
        result.pack_for("transpose")
    with pytest.raises(le.InputError, match="wrap takes the kernel itself"):
        result.wrap("crout")


def test_a_file_saved_by_windows_opens(tmp_path):
    (tmp_path / "r.json").write_bytes(FIXTURE.read_text().replace("\n", "\r\n").encode("utf-8-sig"))
    assert le.load(tmp_path / "r.json") == le.load(FIXTURE)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text.replace('"version": 1', '"version": 4'), "version 4, newer"),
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


def test_pack_copies_every_tuned_array_and_checks_the_arguments():
    result, arrays = le.load("crout/epyc"), [np.ones((64, 64), np.float32) for _ in range(3)]
    for new, old in zip(result.pack(*arrays[:2], U=arrays[2]), arrays):
        new[0, 0] = 5
        assert np.array(new).sum() == old.sum() + 4
    with pytest.raises(le.InputError, match=r"crout\(A, L, U\)"):
        result.pack(arrays[0])
    small = np.arange(3 * 8 * 50, dtype=np.float32).reshape(3, 8, 50)
    np.testing.assert_array_equal(np.array(result.pack(*small)[1]), small[1])


@pytest.mark.parametrize("machine", ["haswell", "zen3", "epyc", "h100"])
def test_the_catalogue_has_every_application(machine):
    entries = [entry for entry in le.catalogue() if entry.split("/")[1] == machine]
    assert not any('"/' in path.read_text() for path in ROOT.glob(f"chromosomes/*.{machine}.json"))
    assert {entry.split("/")[0] for entry in entries} == set(NAMES)
    for entry in entries:
        result, name = le.load(entry), entry.split("/")[0]
        assert (
            result.command.split()[:3] == ["layoutevo", "evolve", name] and result.layouts and result.finished
        )
        assert not any(array.site.startswith("/") for array in result.arrays.values())
        assert (result.verdict == "simulated") == (machine in ("haswell", "zen3"))


def test_loading_and_packing_import_no_search_simulator_or_gpu_library():
    script = """
import sys, numpy as np, layoutevo as le
result = le.load("crout/h100")
np.array(result.pack(*np.zeros((3, 1024, 1024), np.float32))[1])
assert not {"deap", "cachesim", "cupy", "matplotlib"} & set(sys.modules)
"""
    done = run_python("-c", script)
    assert done.returncode == 0, done.stderr
