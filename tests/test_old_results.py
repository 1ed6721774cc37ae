"""Files and run folders of earlier formats. The releases that made them also made `said-of-v2.json`."""

import json
import shutil

import pytest

import layoutevo as le
from layoutevo.report.steps import next_steps
from layoutevo.report.summary import summary_of
from tests.support import ROOT

FIXTURES = ROOT / "tests/fixtures"
SAID = json.loads((FIXTURES / "said-of-v2.json").read_text())
OLD_RUN = {"shape": 48, "machine": "zen3", "generations": 2}


def document_of(name):
    path = FIXTURES / name
    return json.loads((path / "result.json" if path.is_dir() else path).read_text())


def leaves_of(value):
    if isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from leaves_of(inner)
    else:
        yield value


@pytest.mark.parametrize("name", SAID)
def test_a_result_says_what_its_own_release_said(name):
    result = le.load(FIXTURES / name)
    assert SAID[name] == {
        "verdict": result.verdict,
        "sentence": result.sentence,
        "speedup": result.speedup,
        "untried": [*result.untried],
        "notes": [*result.notes],
        "layouts": {array: str(layout) for array, layout in result.layouts.items()},
        "causes": [cause.sentence for cause in result.causes],
    }


@pytest.mark.parametrize("name", [*SAID, "result-v1.json", "run-v1-finished", "run-v1-unfinished"])
def test_no_value_is_lost_on_the_way_to_version_3(name, tmp_path):
    result = le.load(FIXTURES / name)
    result.save(tmp_path / "again.json")
    assert le.load(tmp_path / "again.json") == result
    old, new = document_of(name), json.loads((tmp_path / "again.json").read_text())
    assert new["version"] == 3 > old.pop("version")
    kept = {*leaves_of(new)}
    words = " ".join([result.sentence, result.patch or "", result._repr_html_()])
    lost = {one for one in leaves_of(old) if one not in kept and str(one) not in words}
    assert lost <= {"/home/user/k.py"}  # which became a folder, and a name in the patch
    for key in ("candidates", "ranking", "front"):
        assert [row["layouts"] for row in new[key]] == [row["layouts"] for row in old[key]]
    if old["proof"]:
        assert result.challenger == result.candidates[old["chosen"] or old["proof"]["challenger"]]
        assert new["proof"]["kernels"] == old["proof"]["kernels"]
        (call,) = old["proof"]["kernels"]
        assert new["proof"]["given"] == [call["weight"] * seconds for seconds in call["given"]]
        assert [size["speedup"] for size in new["proof"]["sizes"]] == [old["proof"]["speedup"]]


def test_trials_of_plain_arrays_and_of_shared_memory_become_patches():
    strided, old = le.load(FIXTURES / "run-v2-finished"), document_of("run-v2-finished")["plain"][0]
    sentence, code = next_steps(strided)[0]
    assert f"{old['speedup']['value']:.2f}×" in sentence and code == ["A = np.asfortranarray(A)"]
    assert strided.patch is None and summary_of(strided, FIXTURES)["numpy"]["speedup"] == old["speedup"]
    shared = le.load(FIXTURES / "gpu-v2.json")
    assert shared.patch.splitlines()[2:] == [
        "@@ -7 +7 @@",
        "-    tile = cuda.shared.array((32, 32), f4)",
        "+    tile = cuda.shared.array((32, 33), f4)",
    ]
    assert "1.50×" in next_steps(shared)[0].sentence


def test_old_sentences_get_the_remedy_of_their_kind():
    assert "do not overlap" in next_steps(le.load(FIXTURES / "undecided-v2.json"))[0].sentence


def test_a_scripts_patch_is_the_one_in_its_folder(tmp_path):
    folder = shutil.copytree(FIXTURES / "script-v2", tmp_path / "run")
    assert le.load(folder).patch == (folder / "layouts.patch").read_text()
    document = document_of("script-v2")
    document["script"]["edits"] += "+import layouts\n"
    (folder / "result.json").write_text(json.dumps(document))
    (folder / "layouts.patch").write_bytes(whole := b"+import layouts\r\n+++ b/layouts.py\n+# caf\xe9\n")
    assert le.load(folder).patch.encode(errors="surrogateescape") == whole and not le.load(folder).notes
    (folder / "layouts.patch").unlink()
    assert "lacks the module layouts.py" in le.load(folder).notes[0]


@pytest.mark.parametrize(
    ("name", "options"),
    [("run-v1-finished", {}), ("run-v2-finished", {"measure": True, "family": "strided"})],
)
def test_a_finished_run_folder_gives_its_result(name, options, tmp_path):
    folder = shutil.copytree(FIXTURES / name, tmp_path / "run")
    assert le.evolve("transpose", **OLD_RUN, **options, out=folder, resume=True) == le.load(FIXTURES / name)
    assert json.loads((folder / "result.json").read_text()) == document_of(name)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["run-v1-unfinished", "run-v2-unfinished"])
def test_an_unfinished_run_folder_is_carried_on(name, tmp_path):
    folder = shutil.copytree(FIXTURES / name, tmp_path / "run")
    assert not le.load(folder).finished
    with pytest.raises(le.InputError, match="seed changed from 0 to 1"):
        le.evolve("transpose", **OLD_RUN, seed=1, out=folder, resume=True)
    resumed = le.evolve("transpose", **OLD_RUN, out=folder, resume=True)
    unbroken = le.evolve("transpose", **OLD_RUN)
    assert resumed.finished and resumed.candidates == unbroken.candidates
    assert resumed.ranking == unbroken.ranking
    assert json.loads((folder / "run.json").read_text())["format"] == 3
