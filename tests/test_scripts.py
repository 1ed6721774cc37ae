"""`layoutevo evolve SCRIPT.py`, on small programs and a scripted clock. Every patch is applied and run."""

import itertools
import json
import os
import shutil
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

import layoutevo as le
from layoutevo.capturing import watching
from layoutevo.capturing.calls import Series
from layoutevo.cli.app import app
from layoutevo.handover.edit import Edit
from layoutevo.report.steps import next_steps
from layoutevo.script import stages
from layoutevo.script.first_run import FirstRun
from layoutevo.script.runs import Launcher, Script
from layoutevo.script.sandbox import Sandbox
from tests import scripted_clock
from tests.scripted_clock import QUICK, in_f_order
from tests.support import ROOT, doc_blocks, run_python

pytestmark = pytest.mark.slow

PROGRAMS = ROOT / "experiments/programs_to_patch"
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


def padded(layouts):
    return all(layout.strides and layout.strides[-1] == 1 and any(layout.pad) for layout in layouts)


@pytest.fixture
def evolve(tmp_path, monkeypatch):
    """The command, in this process and so with no sandbox."""
    folder = tmp_path / "my program"
    folder.mkdir()
    monkeypatch.chdir(folder)
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])
    monkeypatch.setattr(sys, "path", [*sys.path])

    def run(*words, gain=in_f_order, whole=1.5, repeated=None, share=0, status=0, script="main.py"):
        scripted_clock.install(monkeypatch.setattr, gain, whole, repeated)
        monkeypatch.setattr(stages, "LEAST_HOT_SHARE", share)
        before = {path: path.read_bytes() for path in folder.rglob("*.py")}
        out = ["--out", str(tmp_path / "out"), "--json", "--in-place"]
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
    return added_code(Path(result["patch"]).read_text())


def added_code(patch):
    added = [line[1:].strip() for line in patch.splitlines() if line[:1] == "+" != line[1:2]]
    return [line for line in added if not line.startswith("#")]


def test_buffers_that_swap_share_a_layout_and_the_whole_program_is_proved(evolve, tmp_path):
    write(SWAPPING)
    result = evolve("--", 6, gain=padded)
    assert result["layouts"] == {"u": "F", "v": "F"}  # the padded version is no faster, and less simple
    assert result["stderr"].startswith("main.py will run up to 24 times") and result["script"]["runs"] <= 24
    assert {row[:2] for row in map(tuple, result["script"]["profile"])} >= {("rows", "3"), ("columns", "3")}
    assert applied(result, 6) == [
        "u = np.asfortranarray(np.random.default_rng(0).random((n, n), np.float32))"
    ]
    saved = le.load(tmp_path / "out")
    assert saved.patch == Path(result["patch"]).read_text()
    assert "the whole program is 1.50×" in saved.sentence and "asfortranarray" in le.html_report(saved)
    assert sum("np.pad(" in one.text for one in saved.patches) == 1
    resumed = CliRunner().invoke(app, ["evolve", "--resume", str(tmp_path / "out/kernels")])
    assert resumed.exit_code == 2 and "cannot be resumed" in resumed.stderr


def test_the_manuals_first_script_gets_the_patch_that_it_shows(evolve):
    write(doc_blocks("docs/start.md", "py")[0].replace("3000", "60"))
    shown = added_code(doc_blocks("docs/start.md", "diff")[0])
    assert applied(evolve("--keep-loops")) == [line.replace("3000", "60") for line in shown]


def test_several_modules_with_a_timing_in_their_output(evolve, monkeypatch):
    shutil.copytree(PROGRAMS / "waves", ".", dirs_exist_ok=True, ignore=shutil.ignore_patterns("__pycache__"))
    assert applied(evolve("--", 60, 5), 60, 5) == [
        "bump = np.asfortranarray(np.exp(-40 * (x * x + y * y)))",
        'return State(bump, bump.copy(order="F"), np.full((n, n), 0.2, order="F"))',
    ]


@pytest.mark.slow
def test_records_get_a_second_entry_and_a_conversion_around_the_loop(evolve):
    shutil.copy(PROGRAMS / "dust.py", "main.py")
    result = evolve("--", 500, 3, gain=lambda layouts: all(len(one.groups) > 2 for one in layouts))
    edits = applied(result, 500, 3)
    assert "drift_packed(*grains_packed, np.float32(0.01))" in edits and len(edits) < 48


def test_unseeded_random_numbers_and_a_stop(evolve):
    write(SWAPPING.replace("default_rng(0)", "default_rng()"))
    result = evolve("--family", "strided", "--stop-after-calls", 7, "--", 10**9)
    assert (result["verdict"], result["script"]["calls"], result["check"]) == ("switch", 7, "bit for bit")


@pytest.mark.parametrize(("whole", "verdict"), [(0.5, "keep"), (1.5, "switch")])
def test_the_best_axis_order_is_tried_although_no_kernel_gains(evolve, tmp_path, whole, verdict):
    shutil.copy(PROGRAMS / "fade.py", "main.py")
    result = evolve("--family", "strided", "--", 50, 3, gain=lambda layouts: False, whole=whole)
    assert result["verdict"] == verdict and (tmp_path / "out/layouts.patch").exists() == (whole > 1)


def test_kernels_that_gain_in_a_program_that_does_not_get_no_patch(evolve):
    write(SWAPPING)
    result = evolve("--family", "strided", "--", 2, whole=1.01)
    assert (result["verdict"], result["patch"], result["speedup"]) == ("keep", None, 1)
    assert "kernels are 2.00×" in le.load(result["folder"]).sentence and set(result["layouts"].values()) == {
        "C"
    }
    assert "+++ b/main.py" in Path(result["folder"], "tried/1.patch").read_text()
    assert next_steps(le.load(result["folder"]))[0].sentence.startswith("The kernels alone can be 2.00×")


def test_a_gain_that_only_the_repeated_part_shows_is_offered_for_longer_runs(evolve):
    write(SWAPPING)
    result = evolve("--family", "strided", "--", 2, whole=0.5, repeated=5)
    assert (result["verdict"], result["speedup"]) == ("switch", pytest.approx(0.5)) and result["patch"]
    assert result["script"]["repeated"]["value"] == pytest.approx(5)
    saved = le.load(result["folder"])
    assert "repeated part is 5.00×" in saved.sentence and "take over about 1.2 s" in saved.sentence


def test_a_script_that_spends_its_time_elsewhere_is_run_once_and_not_tuned(evolve, monkeypatch):
    """Each reading of the clock takes a second, and the script's own work takes a hundred."""
    monkeypatch.setattr(watching, "perf_counter", itertools.count().__next__)
    monkeypatch.setattr(scripted_clock, "_CAPTURED_CALL", 1)
    work = "    [sys.modules['layoutevo.capturing.watching'].perf_counter() for _ in range(100)]\n"
    write(OPENING + "for _ in range(9):\n    columns(np.ones((60, 60)), np.ones((60, 60)))\n" + work)
    monkeypatch.setattr(watching._CompilerClock, "on_start", lambda *_: None)
    monkeypatch.setattr(watching._CompilerClock, "on_end", lambda *_: None)
    result = evolve(share=1 / 8)
    assert (result["verdict"], result["script"]["runs"], result["evaluations"]) == ("keep", 1, 0)
    saved = le.load(result["folder"])
    assert "take only 1.0% of the time" in saved.sentence and "--thorough" in le.html_report(saved)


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
    assert "kernels/layouts.patch" in notes and "2.00×" in notes


def test_an_alias_is_never_parted_from_its_array(evolve):
    write(OPENING + "flat = np.ones(3600)\nu = flat.reshape(60, 60)\nv = np.zeros((60, 60))\ncolumns(u, v)\n")
    result = evolve("--family", "strided")
    assert "u_packed = np.asfortranarray(u)" in added_code(Path(result["patch"]).read_text())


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


@pytest.mark.parametrize("name", ["tried", "patchable"])
def test_a_folder_of_the_users_in_the_run_folder_is_never_written(evolve, tmp_path, name):
    (theirs := tmp_path / "out" / name / "1.patch").parent.mkdir(parents=True)
    theirs.write_text("mine")
    write("print('ran')")
    assert f"already holds {name}" in " ".join(evolve(status=2).split()) and theirs.read_text() == "mine"


def test_a_stop_gets_past_a_handler(evolve):
    ending = """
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
    assert result["script"]["calls"] == 3
    assert "cut short" in result["stderr"] and Path(f"results{os.getpid()}/summary.txt").exists()


STEP = "v = np.zeros((60, 60))\ncolumns(u, v)\n"
STORIES = {
    "checkpoint": "u = np.load('in.npy')\n" + STEP + "np.save('in.npy', v)",
    "consumed input": "u = np.load('in.npy')\n"
    + STEP
    + "print(v.max(), file=open('report', 'w'))\nos.remove('in.npy')",
    "finished work": "if os.path.exists('out.npy'):\n    sys.exit()\nu = np.ones((60, 60))\n"
    + STEP
    + "np.save('out.npy', v)",
}


@pytest.mark.parametrize("story", STORIES)
def test_a_script_that_changes_its_files_gets_its_patch_and_keeps_them(tmp_path, story):
    (tmp_path / "link.py").symlink_to("main.py")
    (tmp_path / "main.py").write_text(f"import os{OPENING}{STORIES[story]}\n")
    np.save(tmp_path / "in.npy", np.random.default_rng(0).random((60, 60)))
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    words = [
        "evolve",
        "link.py" if story == "checkpoint" else "main.py",
        *QUICK,
        "--family",
        "strided",
        "--json",
    ]
    done = run_python("-m", "tests.scripted_clock", *words, cwd=tmp_path, env={"PYTHONPATH": str(ROOT)})
    assert done.returncode == 0 and "Your files stay as they are" in done.stderr, done.stderr
    assert before == {path: path.read_bytes() for path in tmp_path.iterdir() if path.name != "runs"}
    assert "+++ b/main.py" in (tmp_path / json.loads(done.stdout)["patch"]).read_text()


def test_a_stop_counts_the_calls_of_a_second_entry_and_not_those_that_pack(tmp_path):
    main, loop = tmp_path / "main.py", "for n in range(9):\n    print(n)\n    {}\n"
    functions = "from numba import njit\n" + "@njit\ndef {}(): pass\n"
    main.write_text(functions.format("step") + loop.format("step()"))
    patched = (
        functions.format("step_packed") + functions.format("pack_u") + loop.format("pack_u(), step_packed()")
    )
    with closing(Sandbox()) as sandbox:
        launcher = Launcher(Script(main), FirstRun(count=3, was_stopped=True), sandbox)
        assert launcher.run(Edit({main: patched.encode()})).output == ("0", "1", "2", "3")


def test_a_timed_run_times_its_calls_from_the_second_to_the_last(tmp_path):
    """The script puts its own clock in the place of the real one."""
    (main := tmp_path / "main.py").write_text(
        "import numba, layoutevo.script.clock\nnow, layoutevo.script.clock.perf_counter = 0, lambda: now\n"
        "step = numba.njit(lambda: 0)\nfor now in (1, 20, 300, 4000):\n    step()\nnow = 50000"
    )
    with closing(Sandbox()) as sandbox:
        captured = FirstRun([Series(None, {}, second=(2, 0.0), last=(4, 1.0))])
        assert Launcher(Script(main), captured, sandbox).run().repeated == 4000 - 20
