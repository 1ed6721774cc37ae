"""`layoutevo evolve SCRIPT.py`, on small programs and a scripted clock. Every patch is applied and run."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from typer.testing import CliRunner

import layoutevo as le
from layoutevo.cli.app import app
from layoutevo.measure.bench import Bench
from layoutevo.pipeline import exploring
from layoutevo.script.runs import Launcher
from tests.support import ROOT, doc_blocks, run_python

PROGRAMS = ROOT / "experiments/programs_to_patch"
QUICK = ["--generations", "0", "--budget", "3000"]
OPENING = """
import sys
import numpy as np
from numba import njit

@njit
def columns(u, v):
    for j in range(1, u.shape[1]):
        for i in range(1, u.shape[0]):
            v[i, j] = 0.5 * u[i, j] + 0.25 * (u[i, j - 1] + v[i - 1, j])
"""
SWAPPING = f"""{OPENING}
@njit
def rows(u, v):
    for i in range(1, u.shape[0]):
        for j in range(1, u.shape[1]):
            v[i, j] = 0.5 * u[i, j] + 0.25 * (u[i - 1, j] + v[i, j - 1])

def simulate(n, steps):
    u = np.random.default_rng(0).random((n, n), np.float32)
    v = np.zeros_like(u)
    for step in range(steps):
        u[0, :] = 1
        (columns if step % 2 else rows)(u, v)
        u, v = v, u
    return u

print(simulate(64, int(sys.argv[1]))[::9, 7])
"""


def in_f_order(layouts):
    return all(layout.strides and layout.strides[0] == 1 and not any(layout.pad) for layout in layouts)


def padded(layouts):
    return all(layout.strides and layout.strides[-1] == 1 and any(layout.pad) for layout in layouts)


@pytest.fixture
def evolve(tmp_path, monkeypatch):
    """Layouts that `gain` halve a kernel's time, and any patch gains `whole`. Each version is really run."""
    folder, really, known = tmp_path / "my program", Launcher.run, {}
    folder.mkdir()
    monkeypatch.chdir(folder)
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.setattr(exploring, "_MOST_WITHOUT_GAIN", 0)
    monkeypatch.setattr(Bench, "packing_seconds", lambda bench, plan: (1.0, 1.0))

    def run(*words, gain=in_f_order, whole=1.5, status=0, script="main.py"):
        def sample(bench, step, plan, block):
            layouts = step.layouts(plan)
            wanted = [place for place, name in step.arrays.items() if step.buffers[name].nbytes > 4096]
            return 0.5 if layouts and gain(layouts.values()) and len(layouts) == len(wanted) else 1.0

        def launch(launcher, version=None, observed=False):
            if observed or (key := (id(launcher), id(version))) not in known:
                known[key := (id(launcher), id(version), *[True] * observed)] = really(
                    launcher, version, observed=observed
                )
            else:
                launcher.runs += 1
            return replace(known[key], seconds=1 if version else whole)

        monkeypatch.setattr(Bench, "_sample", sample)
        monkeypatch.setattr(Launcher, "run", launch)
        before = {path: path.read_bytes() for path in folder.rglob("*.py")}
        out = ["--out", str(tmp_path / "out"), "--json"]
        done = CliRunner().invoke(
            app, ["evolve", script, *QUICK, *out, *map(str, words)], catch_exceptions=False
        )
        assert done.exit_code == status, done.output
        assert before == {path: path.read_bytes() for path in folder.rglob("*.py*")}
        return done.stderr if status else json.loads(done.stdout) | {"stderr": done.stderr}

    return run


def write(text, name="main.py"):
    with open(name, "w", newline="") as file:
        file.write(text)


def applied(result, *args, script="main.py"):
    """The edited lines, once the patched program has printed the same without layoutevo."""
    original = run_python(script, *args)
    assert result["verdict"] == "switch" and result["speedup"] == pytest.approx(1.5), result["notes"]
    subprocess.run(["patch", "-s", "-p1", "-i", result["patch"]], check=True)
    patched = run_python("-X", "importtime", script, *args)
    assert patched.returncode == 0 and " layoutevo" not in patched.stderr, patched.stderr[-2000:]
    steady = [
        [line for line in done.stdout.splitlines() if "elapsed" not in line] for done in (original, patched)
    ]
    assert steady[0] == steady[1] != []
    return [
        line[1:].strip() for line in result["script"]["edits"].splitlines() if line[:1] == "+" != line[1:2]
    ]


def test_buffers_that_swap_share_a_layout_and_the_whole_program_is_proved(evolve, tmp_path):
    write(SWAPPING)
    result = evolve("--", 6, gain=padded)
    assert result["layouts"] == {"u": "C+16", "v": "C+16"}
    assert result["stderr"].startswith("main.py will run up to 24 times") and result["script"]["runs"] <= 24
    assert {row[:2] for row in map(tuple, result["script"]["profile"])} >= {("rows", "3"), ("columns", "3")}
    assert len(edits := applied(result, 6)) == 2 and all("np.pad(" in line for line in edits)
    saved = le.load(tmp_path / "out")
    assert "the whole program is 1.50×" in saved.sentence and "np.pad(" in le.html_report(saved)


def test_the_readmes_script_gets_the_readmes_patch(evolve):
    write(doc_blocks("README.md", "py")[0].replace("3000", "60"))
    shown = [
        line[1:].strip()
        for line in doc_blocks("README.md", "diff")[0].splitlines()
        if line[:1] == "+" != line[1:2]
    ]
    assert applied(evolve()) == [line.replace("3000", "60") for line in shown]


def test_a_class_that_holds_the_state_gets_an_export(evolve):
    shutil.copy(PROGRAMS / "heat.py", "main.py")
    result = evolve("--", 64, 3, gain=lambda layouts: all(one.tile for one in layouts))
    assert len(le.load(result["folder"]).calls) == 2  # one for each direction
    assert applied(result, 64, 3) == [
        "import layouts",
        "self.heat = layouts.pack_old(np.zeros((n, n)))",
        "self.spare = layouts.pack_old(self.heat.copy())",
    ]


def test_several_modules_with_a_timing_in_their_output(evolve, monkeypatch):
    shutil.copytree(PROGRAMS / "waves", ".", dirs_exist_ok=True, ignore=shutil.ignore_patterns("__pycache__"))
    assert applied(evolve("--", 60, 5), 60, 5) == [
        "bump = np.asfortranarray(np.exp(-40 * (x * x + y * y)))",
        'return State(bump, bump.copy(order="F"), np.full((n, n), 0.2, order="F"))',
    ]


def test_records_with_unseeded_random_numbers_and_a_stop(evolve):
    shutil.copy(PROGRAMS / "dust.py", "main.py")
    result = evolve(
        "--stop-after-calls",
        7,
        "--",
        500,
        10**9,
        gain=lambda layouts: all(len(one.groups) > 2 for one in layouts),
    )
    assert result["script"]["calls"] == 7 and result["check"] == "bit for bit"
    assert applied(result, 500, 3)[1] == "grains = layouts.pack_grains(np.zeros(count, GRAIN))"


def test_a_script_with_nothing_to_gain_runs_twice_and_gets_no_patch(evolve, tmp_path):
    shutil.copy(PROGRAMS / "fade.py", "main.py")
    result = evolve("--", 50, 3, gain=lambda layouts: False)
    assert (result["verdict"], result["patch"], result["script"]["runs"]) == ("keep", None, 2)
    assert not (tmp_path / "out/layouts.patch").exists()


def test_kernels_that_gain_in_a_program_that_does_not_get_no_patch(evolve):
    write(SWAPPING)
    result = evolve("--family", "strided", "--", 2, whole=1.01)
    assert (result["verdict"], result["patch"], result["speedup"]) == ("keep", None, 1)
    assert "kernels are 2.00×" in le.load(result["folder"]).sentence and set(result["layouts"].values()) == {
        "C"
    }


def test_an_array_inside_a_library_is_named_for_its_maintainers(evolve, tmp_path, monkeypatch):
    (tmp_path / "site").mkdir()
    solve = (
        "def solve(n):\n    u, v = np.ones((n, n)), np.zeros((n, n))\n    columns(u, v)\n    return v[3, 4]\n"
    )
    (tmp_path / "site/solver.py").write_text(OPENING + solve)
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path / 'site'}:{ROOT}")
    sys.path.append(str(tmp_path / "site"))
    write("import solver\nprint(solver.solve(50))\n")
    result = evolve()
    notes = " ".join(result["notes"])
    assert (result["verdict"], result["patch"]) == ("keep", None)
    assert "u (50×50, in columns at" in notes and "solver.py:" in notes and "inside a library" in notes
    assert "u in F, v in F" in notes and "2.00×" in notes


def test_plain_arrays_that_change_a_printed_sum_give_way_to_an_export(evolve):
    """NumPy adds in the order of memory. The file is as Windows saves it, with no line end at its end."""
    body = "u, v = (np.random.default_rng(n).random((90, 70), 'f4') ** 9 for n in (1, 2))  # é\n"
    body += "columns(u, v)\nprint(v.sum(axis=0).tolist())"
    write("\ufeff" + (OPENING + body).replace("\n", "\r\n"))
    result = evolve("--family", "strided")
    assert "in plain NumPy, was rejected: it printed" in " ".join(result["notes"])
    assert applied(result)[0] == "import layouts"


def test_an_alias_is_never_parted_from_its_array(evolve):
    write(OPENING + "flat = np.ones(3600)\nu = flat.reshape(60, 60)\nv = np.zeros((60, 60))\ncolumns(u, v)\n")
    result = evolve("--family", "strided")
    assert result["patch"] is None and "u (60×60, in columns" in " ".join(result["notes"])


def test_a_script_that_is_not_repeatable_gets_no_patch(evolve):
    write(OPENING + "import os\ncolumns(np.full((60, 60), os.getpid() * 1.0), np.zeros((60, 60)))\n")
    result = evolve("--family", "strided")
    assert (result["verdict"], result["patch"]) == ("undecided", None)
    assert "differ from run to run" in " ".join(result["untried"])


@pytest.mark.parametrize(
    ("text", "words", "message"),
    [
        ("x = 1\nx / 0\n", [], "raised ZeroDivisionError on line 2 of main.py"),
        ("def (\n", [], "raised SyntaxError"),
        ("import sys\nsys.exit(3)\n", [], "ended with status 3"),
        ("try:\n    input()\nexcept Exception:\n    pass\n", [], "reads its standard input on line 2"),
        ("import sys\nsys.stdin.buffer.read()\n", [], "reads its standard input"),
        ("import os\nprint(1)\nos._exit(0)\n", [], "No numba function was called"),
        ("", ["--shape", 5], "--shape does not apply to a script"),
        ("", ["--runs", 3], "Raise --runs"),
        ("", ["--stop-after-seconds", -1], "not a positive number"),
        ("", ["--machine", "zen3"], "proved on this machine"),
    ],
)
def test_a_script_that_cannot_be_tuned_gets_a_message_and_leaves_no_folder(
    evolve, tmp_path, text, words, message
):
    write(text)
    assert message in evolve(*words, status=2) and not (tmp_path / "out").exists()


def test_a_stop_gets_past_a_handler_and_withholds_a_patch_that_later_code_would_refuse(evolve):
    ending = """
@njit("f8(f8[:, ::1])")
def corner(u):
    return u[0, 0]

import atexit, os
os.mkdir(f"results{os.getpid()}"), os.chdir(f"results{os.getpid()}")
atexit.register(lambda: open("summary.txt", "w").close())
u, v = np.ones((60, 60)), np.ones((60, 60))
while True:
    try:
        columns(u, v)
    except:
        pass
"""
    write(OPENING + ending)
    result = evolve("--family", "strided", "--stop-after-calls", 3)
    assert result["patch"] is None and "corner has explicit signatures" in " ".join(result["untried"])
    assert "cut short" in result["stderr"] and Path(f"results{os.getpid()}/summary.txt").exists()
