"""No run of a script changes the user's files, and each starts from the same ones."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from tests.support import ROOT

pytestmark = pytest.mark.slow

AS_ANOTHER_USER = ["unshare", "--map-user=1000", "--map-group=1000"]  # with no privileges

# The real entry point and sandbox, around the script's runs alone. It prints what the later runs did.
RUNS = """
import json, sys
from pathlib import Path
from layoutevo.cli import console, entry
from layoutevo.cli.script import protect_files, script_named

@console.command
def command(prog_name):
    protect_files(["main.py"], "--in-place" in options, Path("runs/new"))
    from layoutevo.handover.edit import Edit
    from layoutevo.script.first_run import FirstRun, captured_run
    from layoutevo.script.runs import Launcher
    script, sandbox = script_named(["main.py"])
    results = sandbox.outside(Path("runs/new"))
    results.mkdir(parents=True)
    captured_run(script, sandbox, None, None)
    launcher = Launcher(script, FirstRun(), sandbox)
    files = [path for path in script.folder.glob("*.py") if b"OLD" in path.read_bytes()]
    edit = Edit({path: path.read_bytes().replace(b"OLD", b"NEW") for path in files})
    runs = []
    for n, version in enumerate((edit, None)):
        (results / f"result-{n}").touch()
        run = launcher.run(version)
        left = {str(k): v.content.read_text("latin1") if v.content else v.state for k, v in run.files.items()}
        runs.append({"output": run.output, "failure": run.failure, "files": left})
    print(json.dumps(runs))
    sys.exit(0)

entry._GRACE_SECONDS = 600
entry.app, options, sys.argv[1:] = command, sys.argv[1:], ["evolve"]
entry.main()
"""
DESTROYS = """
import mmap, multiprocessing, os, pathlib, shutil, sqlite3, subprocess, tempfile
print(os.getuid(), sorted(os.listdir()), open("state").read(), open({shared!r}).read())
with open("state", "r+b") as file, mmap.mmap(file.fileno(), 0) as memory:
    memory[:3] = b"end"
os.remove("input")
os.rename("results", "results.old")
subprocess.run("echo more >> ../elsewhere/log; echo more >> ~/history", shell=True, check=True)
with sqlite3.connect("rows.db") as database:
    database.execute("create table t(x)")
pathlib.Path("/var/tmp/{unique}").write_text("moved")
os.replace("/var/tmp/{unique}", "renamed")
open({shared!r}, "w").close()
open("theirs/file", "a").write("!")
open("linked", "a").write("!")
with multiprocessing.get_context("fork").Lock(), open(os.devnull, "w"):
    subprocess.run("echo lost >&9", shell=True, close_fds=False, stderr=subprocess.DEVNULL)
"""


@pytest.fixture
def home(tmp_path, monkeypatch):
    """The script's folder is `work, 1:2` in it, and is the current one."""
    for name in ("home/work, 1:2", "home/elsewhere", "scratch"):
        (tmp_path / name).mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "home/work, 1:2")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("TMPDIR", str(tmp_path / "scratch"))
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    return tmp_path / "home"


def files_in(folder):
    paths = (path for path in folder.rglob("*") if "runs" not in path.relative_to(folder).parts)
    return {path: path.is_file() and path.read_bytes() for path in paths}


def run(*line, status=0):
    done = subprocess.run([*map(str, line)], capture_output=True, text=True, timeout=300)
    assert done.returncode == status and "Traceback" not in done.stderr, done.stderr
    assert not [*Path(os.environ["TMPDIR"]).iterdir()]
    return done


def after_mounting(commands):
    """The start of a command line that runs as another user, among mounts that only it sees."""
    return ["unshare", "-rm", "sh", "-c", f'{commands} && exec "$@"', "sh", *AS_ANOTHER_USER]


@pytest.mark.parametrize("user", [[], AS_ANOTHER_USER], ids=["as given", "unprivileged"])
def test_every_run_starts_from_the_same_files_and_changes_none(home, user):
    unique = f"layoutevo-test-{os.getpid()}"
    shared = Path("/dev/shm") / unique
    for folder in ("results", "theirs"):
        os.mkdir(folder)
    for name in ("state", "input", "results/a", "theirs/file", "../elsewhere/log", "../history", shared):
        Path(name).write_text("day 60")
    os.link("../history", "linked")
    if not os.getuid():
        os.chown("theirs", 0, 4321), os.chown("theirs/file", 0, 4321)
    Path("main.py").write_text(DESTROYS.format(shared=str(shared), unique=unique))
    before, listing = files_in(home), sorted(os.listdir())
    try:
        done = run(*user, "sh", "-c", 'exec "$@" 9>>input', "sh", sys.executable, "-c", RUNS)
        assert shared.read_text() == "day 60" and files_in(home) == before
    finally:
        shared.unlink()
    first, second = json.loads(done.stdout)
    seen = f"{1000 if user else os.getuid()} {listing} day 60 day 60"
    assert first == second and first["output"] == [seen] and seen in done.stderr
    left = {os.path.relpath(name): content for name, content in first["files"].items()}
    assert left["state"] == "end 60" and left["input"] == left["results"] == "deleted"
    assert left["renamed"] == "moved" and left["../elsewhere/log"] == "day 60more\n"
    assert left["theirs/file"] == "day 60!" and "rows.db" in left and "results.old" in left
    assert sorted(os.listdir("runs/new")) == ["result-0", "result-1"]


@pytest.mark.skipif(os.getuid(), reason="only root can make a folder of another group")
def test_folders_of_another_group_take_writes_where_the_script_names_them_or_links_to_them(home):
    for name in ("named", "linked"):
        (home / name / "mine").mkdir(parents=True)
        os.chown(home / name, 0, 4321)
    os.symlink(home / "linked/mine", "results")
    Path("main.py").write_text(f"open('{home}/named/mine/a', 'w').close(), open('results/b', 'w').close()")
    for one in json.loads(run(*AS_ANOTHER_USER, sys.executable, "-c", RUNS).stdout):
        assert one["files"] == {f"{home}/named/mine/a": "", f"{home}/linked/mine/b": ""}
    assert not [*home.glob("*/mine/*")]


def test_a_mount_below_the_scripts_folder_is_covered_and_a_large_file_beside_it_is_read_only(home):
    os.mkdir("data")
    Path("small").write_text("1")
    with open("large", "wb") as file:
        file.truncate(1 << 30)
    Path("main.py").write_text(
        "import os\nprint(os.listdir('data'), open('small').read(), os.stat('large').st_blocks)\n"
        "open('data/new', 'w').write('a'), open('small', 'a').write('2')\n"
        "print(os.access('large', os.W_OK))\n"
    )
    done = run(*after_mounting("mount -t tmpfs data data && touch data/old"), sys.executable, "-c", RUNS)
    for one in json.loads(done.stdout):
        assert one["output"] == ["['old'] 1 0", "False"]
        assert one["files"] == {os.path.abspath("data/new"): "a", os.path.abspath("small"): "12"}
    assert Path("small").read_text() == "1"


@pytest.mark.parametrize("options", [[], ["--in-place"]])
def test_spawned_workers_run_the_patch_and_no_cache_is_stale(home, options):
    Path("helper.py").write_text("WORD = 'OLD'\n")
    Path("main.py").write_text(
        "import multiprocessing, helper\n"
        "def words(_): return 'OLD', helper.WORD\n"
        "if __name__ == '__main__':\n"
        "    with multiprocessing.get_context('spawn').Pool(1) as pool:\n"
        "        print(*words(0), *pool.map(words, [0])[0])\n"
    )
    run(sys.executable, "-m", "compileall", "--invalidation-mode", "unchecked-hash", "helper.py")
    before = files_in(home)
    runs = json.loads(run(sys.executable, "-c", RUNS, *options).stdout)
    assert [one["output"] for one in runs] == [["NEW NEW NEW NEW"], ["OLD OLD OLD OLD"]]
    assert files_in(home) == before


def test_bytecode_is_no_output_wherever_python_keeps_it(home, monkeypatch):
    monkeypatch.setenv("PYTHONPYCACHEPREFIX", str(home / "elsewhere"))
    Path("helper.py").write_text("WORD = 'OLD'\n")
    Path("main.py").write_text("import helper, wave\nopen('word', 'w').write(helper.WORD)\n")
    runs = json.loads(run(sys.executable, "-c", RUNS).stdout)
    assert [[*one["files"].values()] for one in runs] == [["NEW"], ["OLD"]]


def test_a_script_that_opens_its_standard_streams_empties_no_log(home):
    Path("../log").write_text("yesterday\n")
    Path("main.py").write_text(
        "print('first', flush=True)\nfor name in ('stderr', 'stdout'):\n"
        "    print(name, file=open(f'/dev/{name}', 'w'), flush=True)\n"
    )
    subprocess.run(["sh", "-c", 'exec "$@" >>../log 2>&1', "sh", sys.executable, "-c", RUNS], check=True)
    *lines, runs = Path("../log").read_text().splitlines()
    assert lines == ["yesterday", "first", "stderr", "stdout"]
    assert json.loads(runs)[0]["output"] == ["first", "stdout"]


def test_a_linked_script_keeps_its_own_path_and_the_real_ones_modules(home):
    (home / "elsewhere/helper.py").touch()
    (home / "elsewhere/real.py").write_text("import helper\nprint(__file__, 'OLD')\n")
    os.symlink("../elsewhere/real.py", "main.py")
    done, link = run(sys.executable, "-c", RUNS), os.path.abspath("main.py")
    assert [one["output"] for one in json.loads(done.stdout)] == [[f"{link} NEW"], [f"{link} OLD"]]
    assert f"{link} OLD" in done.stderr


@pytest.mark.parametrize(
    ("number", "in_first_run"), [(signal.SIGKILL, True), (signal.SIGKILL, False), (signal.SIGINT, False)]
)
def test_no_process_and_no_scratch_outlives_the_command(home, number, in_first_run):
    mark = f"{os.getpid()}.{number}{in_first_run:d}"
    Path("main.py").write_text(
        "import subprocess, sys, time\nopen('out', 'w').write('half')\n"
        f"if ('layoutevo.cli' in sys.modules) == {in_first_run}:\n"
        f"    subprocess.run('setsid sleep {mark} &', shell=True)\n    time.sleep(200)\n"
    )

    def daemons():
        return [one for one in psutil.process_iter(["cmdline"]) if one.info["cmdline"] == ["sleep", mark]]

    with subprocess.Popen([sys.executable, "-c", RUNS], stderr=subprocess.PIPE) as process:
        while not daemons() and process.poll() is None:
            time.sleep(0.1)
        process.send_signal(number)
        process.communicate(timeout=60)
    assert process.returncode == (1 if number == signal.SIGINT else -number) and not daemons()
    assert not os.path.exists("out") and not [*Path(os.environ["TMPDIR"]).iterdir()]


def test_scratch_that_was_abandoned_is_removed_by_the_next_run(home):
    (old := Path(os.environ["TMPDIR"]) / "layoutevo-scratch-old").mkdir()
    (old / "in-use").write_text("locked")
    assert (
        "no Python file" in run(sys.executable, "-m", "layoutevo", "explain", "missing.py", status=2).stderr
    )


@pytest.mark.parametrize("command", ["evolve", "explain"])
def test_a_system_with_no_sandbox_is_told_before_the_first_run(home, command):
    Path("main.py").write_text("open('ran', 'w').close()")
    forbidding = after_mounting("echo 1 > /proc/sys/user/max_user_namespaces")
    line = [*forbidding, sys.executable, "-m", "layoutevo", command, "main.py"]
    said = run(*line, status=2).stderr
    assert "was not run" in said and "--in-place" in said and os.listdir() == ["main.py"]
    assert "No numba function" in run(*line, "--in-place", status=2).stderr and os.path.exists("ran")


@pytest.mark.parametrize("size", ["8k", "8m"])
def test_a_full_temporary_folder_gets_a_message(home, size):
    Path("main.py").write_text("open('out', 'wb').write(bytes(1 << 24))")
    small = after_mounting(f"mount -t tmpfs -o size={size} small $TMPDIR")
    said = run(*small, sys.executable, "-m", "layoutevo", "evolve", "main.py", status=2).stderr
    assert "no room left" in said and "TMPDIR" in said and os.listdir() == ["main.py"]


def test_the_import_of_a_kernels_file_changes_no_file_and_the_run_is_saved(home):
    Path("input").touch()
    Path("kernels.py").write_text(
        "import os, numba, numpy as np\nos.remove('input')\n"
        "@numba.njit(cache=True)\ndef clear(a):\n    a[1, 1] = 0\n"
        "def inputs():\n    return (np.ones((64, 64)),)\n"
    )
    before = files_in(home)
    words = "evolve kernels.py:clear --machine zen3 --generations 0 --json"
    result = json.loads(run(sys.executable, "-m", "layoutevo", *words.split()).stdout)
    assert files_in(home) == before and Path(result["folder"], "result.json").exists()


def test_explain_changes_no_file(home):
    Path("main.py").write_text(
        "import numba, numpy as np, os, shutil\n@numba.njit(cache=True)\ndef clear(a):\n    a[1, 1] = 0\n"
        "clear(np.ones((64, 64)))\nshutil.rmtree('../elsewhere')\n"
    )
    before = files_in(home)
    assert "clear" in run(sys.executable, "-m", "layoutevo", "explain", "main.py").stdout
    assert files_in(home) == before
