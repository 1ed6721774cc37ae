"""The commands, called in this process."""

import importlib.util
import json
import shlex
from pathlib import Path

import pytest
from typer.testing import CliRunner

import layoutevo as le
from layoutevo.backends.numba_cpu import calibrate
from layoutevo.cli.app import app
from layoutevo.measure.bench import Bench
from tests.scripted_clock import likes_tiles, simulate
from tests.support import run_python

KERNELS = """
import numpy as np
from numba import njit

@njit
def columns(A, scale):
    for j in range(A.shape[1]):
        for i in range(A.shape[0]):
            A[i, j] *= scale

@njit
def rows(A):
    for i in range(A.shape[0]):
        for j in range(A.shape[1]):
            A[i, j] += 1

def inputs():
    print("making inputs")
    return {"A": np.ones((128, 128)), "scale": 2.0}

def wide():
    return np.ones((128, 128)), 3
"""
QUICK = ["--shape", "64", "--machine", "zen3", "--generations", "2"]


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("mes noyaux é.py").write_text(KERNELS)


def invoke(*arguments, status=0):
    done = CliRunner().invoke(app, [*map(str, arguments)], catch_exceptions=False)
    assert done.exit_code == status, done.output
    return done


def document(*arguments):
    return json.loads(invoke(*arguments, "--json").stdout)


@pytest.mark.slow
def test_evolve_on_this_machine_then_everything_that_takes_its_result(monkeypatch):
    run_really = Bench._sample

    def tiles_gain(bench, step, plan):
        run_really(bench, step, plan)
        return 0.5 if plan and plan["A"].strides is None else 1.0

    monkeypatch.setattr(Bench, "_sample", tiles_gain)
    simulate(monkeypatch.setattr, likes_tiles, 3)
    text = invoke("evolve", "transpose", "--shape", 64, "--generations", 1, "--budget", 3000).stdout
    (folder,) = Path("runs").iterdir()
    result = le.load(folder)
    assert result.verdict == "switch" and set(result.proof.kernels[0].winner) == {0.5}
    assert {"as given", "padded", "Morton"} <= {row.label for row in result.candidates}
    assert "Switch: the new layout is 2.00×" in text and f"{folder.name}/layouts.patch" in text
    assert text.index("result.wrap(transpose)") < text.index("result.pack(A)")
    assert {"result.json", "log.csv", "ranking.csv", "scores.jsonl", "timings.jsonl"} <= {
        path.name for path in folder.iterdir()
    }
    again = document("validate", folder, "--shape", "100x100", "--shape", 70, "--budget", "1")
    assert (again["verdict"], again["speedup"]) == ("switch", pytest.approx(2))
    assert [size["shape"] for size in again["sizes"]] == [[100, 100], [70, 70]]
    ranked = (folder / "ranking.csv").read_text().splitlines()[1:]
    scores = document("score", "transpose", folder / "ranking.csv")
    assert len(scores) == len(ranked) and scores[0]["fitness"] == pytest.approx(result.ranking[0].fitness)
    invoke("report", folder)
    assert "result.wrap(transpose)" in Path("report.html").read_text()
    invoke("export", folder, "--to", "c", "--out", "l.h")
    Path("l.h").write_text("mine")
    assert "--force" in invoke("export", folder, "--to", "c", "--out", "l.h", status=2).stderr
    assert Path("l.h").read_text() == "mine"
    invoke("export", folder, "--to", "c", "--out", "l.h", "--force")
    assert "transpose_A_index" in Path("l.h").read_text()


@pytest.mark.slow
def test_one_seed_gives_one_result_for_any_number_of_workers():
    one, three, other = (
        document("evolve", "MM_ijk", *QUICK, *more)
        for more in (["--workers", 1], ["--workers", 3], ["--seed", 1])
    )
    rankings = [(Path(run.pop("folder")) / "ranking.csv").read_text() for run in (one, three, other)]
    assert one == three and rankings[0] == rankings[1] != rankings[2]
    assert (
        one["verdict"] == "simulated" and one["speedup"] is None and one["layouts"].keys() == {"A", "B", "C"}
    )


@pytest.mark.slow
def test_the_papers_family_gives_one_chromosome_that_scores_the_same():
    found = document("evolve", "himeno", "--shape", "16", *QUICK[2:], "--family", "paper", "--model", "paper")
    chromosome = found["layouts"]["P"]
    assert found["layouts"]["A"] == f"cell/{chromosome}" and sorted(chromosome.split(",")) == [
        *"000011112222"
    ]
    (scored,) = document(
        "score", "himeno", chromosome, "--shape", "16", "--machine", "zen3", "--model", "paper", "--exact"
    )
    assert scored["fitness"] == pytest.approx(found["fitness"], rel=1e-12)


def test_a_run_is_never_overwritten_and_changes_stop_a_resume():
    options = ["mes noyaux é.py:columns", *QUICK[2:]]
    first = document("evolve", *options, "--out", "a run")
    resume = ["evolve", options[0], "--resume", "a run"]
    assert "never overwritten" in invoke("evolve", *options, "--out", "a run", status=2).stderr
    assert document(*resume) == first
    assert "the machine changed" in invoke(*resume, "--machine", "haswell", status=2).stderr
    for old, new, message in (
        ("*= scale", "+= scale", "the kernel changed (columns)"),
        ("128, 128", "64, 1280", "A changed from 128×128"),
    ):
        Path("mes noyaux é.py").write_text(KERNELS.replace(old, new) + "#" * len(message))
        assert message in invoke(*resume, status=2).stderr


@pytest.mark.slow
def test_a_saved_run_executes_no_code_that_the_command_does_not_name():
    Path("k.py").write_text(KERNELS + "open('ran', 'w').close()")
    text = invoke("evolve", "k.py:columns", "--inputs", "wide", *QUICK[2:], "--out", "run").stdout
    assert "validate run --app k.py:columns --inputs wide" in text
    Path("run/ranking.csv").write_text("layout\nF\n")
    for arguments in (
        "validate run",
        "validate run/ranking.csv",
        "evolve --resume run",
        "validate run --inputs wide",
    ):
        Path("ran").unlink()
        message = invoke(*arguments.split(), status=2).stderr
        assert not Path("ran").exists()
        invoke(*shlex.split(message.partition("run: layoutevo")[2]), "--budget", 0.1)
        assert Path("ran").exists()
    Path("ran").unlink()
    assert "--inputs wide" in invoke("evolve", "k.py:columns", "--resume", "run", status=2).stderr
    for result in ("run", le.load("run")):
        with pytest.raises(le.InputError, match=r"k\.py:columns"):
            le.validate(result)
    assert not Path("ran").exists()


def test_a_resumed_run_opens_no_machine_file():
    Path("m.yaml").write_text(invoke("machine", "zen3", "--yaml").stdout)
    first = document("evolve", "transpose", *QUICK, "--machine", "m.yaml", "--out", "run")
    Path("m.yaml").unlink()
    Path("run/result.json").unlink()
    assert document("evolve", "--resume", "run") == first


def test_a_mistyped_pattern_is_an_error_that_names_its_row():
    Path("l.csv").write_text("pattern,layout\nMMijk,C\nMMijl,F\n")
    for command in (["score", "mm-ijk", "l.csv"], ["validate", "l.csv"]):
        assert "Row 3 of l.csv has the unknown pattern 'MMijl'" in invoke(*command, status=2).stderr


@pytest.mark.slow
def test_several_kernels_and_several_inputs():
    file = "mes noyaux é.py"
    found = document("evolve", f"{file}:columns", f"{file}:rows", "--weight", 3, "--weight", 1, *QUICK[2:])
    result = le.load(found["folder"])
    assert [(call.name, call.weight) for call in result.calls] == [("columns", 3), ("rows", 1)] and len(
        result.front
    ) > 1
    both = document("evolve", f"{file}:columns", "--inputs", "inputs", "--inputs", "wide", *QUICK[2:])
    assert len(le.load(both["folder"]).calls) == 2 and both["layouts"].keys() == {"A"}


@pytest.mark.slow
def test_score_and_validate_read_alex_files():
    Path("l.csv").write_text(
        'pattern,layout\nMMijk,"1,1,1,1,0,0,0,0"\nCrout,"0,1,0,1"\nMMijk,"0,1,0,1,0,1,0,1"\n'
    )
    scores = document("score", "mm-ijk", "l.csv", "--machine", "zen3")
    assert scores == document(
        "score", "mm-ijk", "1,1,1,1,0,0,0,0", "0,1,0,1,0,1,0,1", "--shape", 16, "--machine", "zen3"
    )
    assert [row["application"] for row in document("validate", "l.csv", "--budget", 0.1)] == [
        "mm-ijk",
        "crout",
        "mm-ijk",
    ]


@pytest.mark.slow
def test_listings_and_show():
    assert len(document("apps")) == 21 and "crout/h100" in invoke("catalogue").stdout
    assert "32,768 KiB" in invoke("machine", "zen3").stdout and invoke("--version").stdout.strip().endswith(
        le.__version__
    )
    text = invoke("show", "1,1,0,0/C", "--shape", "100").stdout
    assert "4×4 tiles, in row order, 1.00× memory" in text and "a4  a5  a6  a7  b4" in text
    invoke("show", "morton", "--out", "m.png")
    assert Path("m.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_calibration_is_stored_and_used(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(calibrate, "_STEPS", 1 << 15)  # the figures need not be precise
    assert not document("machine")["calibrated"]
    assert document("machine", "--calibrate") == document("machine") and document("machine")["calibrated"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("evolve nonesuch", "Unknown application 'nonesuch'"),
        ("evolve crout --shape 12xx", "not a shape"),
        ("evolve crout --shape 64x32", "equal extents"),
        ("evolve crout --shape 200000", "GiB of main memory"),
        ("evolve crout --shape 9999999", "limit of 2^36"),
        ("evolve crout --dtype int8", "float32 or float64"),
        ("evolve crout --budget -1", "budget"),
        ("evolve crout --budget nan", "budget"),
        ("evolve crout --model best", "default or paper"),
        ("evolve crout --arrays Q", "The arrays are: A, L, U"),
        ("evolve crout --machine z80", "Unknown machine"),
        ("evolve crout --machine h100 --device cpu", "is a GPU"),
        ("evolve crout --machine zen3 --out bad.yaml/run", "Cannot write"),
        ("evolve missing.py:k", "no Python file"),
        ("evolve --resume nowhere", "no run to resume"),
        ("score crout 1,0,1,0", "does not fit the shape 1024×1024"),
        ("score crout C --machine bad.yaml", "ways of L1 is 0"),
        ("validate nowhere", "not a file, a run folder or a catalogue name"),
        ("export crout/h100 --to rust --out x", "python, c, cpp, cuda"),
        ("show 1,x", "not a layout"),
    ],
)
def test_bad_input_gets_one_message_and_status_2(arguments, message):
    Path("bad.yaml").write_text(
        "caches: {L1: {sets: 4, ways: 0, line: 64, latency: 1}}\nmemory: {latency: 9}"
    )
    done = invoke(*arguments.split(), status=2)
    assert message in done.stderr and done.stderr.count("Error") == 1 and not done.stdout
    assert not [*Path().glob("runs/*")]


@pytest.mark.skipif(bool(importlib.util.find_spec("cupy")), reason="CuPy is installed")
def test_a_gpu_run_without_cupy_says_what_to_install():
    assert "layoutevo[cuda12]" in invoke("evolve", "crout", "--device", "gpu", status=2).stderr


def test_help_has_examples_and_imports_nothing_heavy():
    for command in app.registered_commands:
        assert (
            f"Example: layoutevo {command.callback.__name__}"
            in invoke(command.callback.__name__, "--help").stdout
        )
    done = run_python("-X", "importtime", "-m", "layoutevo", "--help")
    assert "Example" in done.stdout and "numpy" not in done.stderr
