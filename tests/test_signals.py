"""What the command line says and saves when a signal or a crash ends it."""

import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

import layoutevo as le
from tests.support import PATIENT_COMMAND, run_python

# The real entry point, around a command that is quick to start.
PROGRAM = """
import ctypes, sys, time
from layoutevo.cli import console, entry, stage

def command(prog_name):
    stage.announce("Searching")
    {}

entry.app, entry._GRACE_SECONDS = command, 600
sys.argv[1:] = ["evolve"]
entry.main()
"""
SAVES_SLOWLY = """
    try:
        print("ready", flush=True)
        time.sleep(100)
    except KeyboardInterrupt:
        time.sleep(2.5 * entry._REPEAT_SECONDS)
        print("saved")
        sys.exit(1)
"""
IN_THE_SIMULATOR = """
    from types import SimpleNamespace
    from layoutevo.simulate.workers import Workers
    simulator = SimpleNamespace(estimates=lambda plans, size: ctypes.string_at(*plans, size))
    [*Workers([simulator]).estimates([8], 8)]
"""
IN_THE_COMPILER = """
    from llvmlite.binding import ffi
    from layoutevo.backends.numba_cpu.running import KernelThread
    KernelThread().run("k", lambda: ffi.lib.LLVMPY_DisposeString(ctypes.c_void_p(8)), 100)
"""
IN_A_THREAD_OF_THE_KERNEL = """
    import numba, numpy as np
    from layoutevo.backends.numba_cpu.running import KernelThread
    @numba.njit(parallel=True, nogil=True)
    def kernel(A):
        for n in numba.prange(2):
            A[n << 50] = 1
    KernelThread().run("k", lambda: kernel(np.ones(1)), 100, parallel=True)
"""


def start(*line, **options):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    # The tests may themselves run under nohup.
    options.setdefault("preexec_fn", lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL))
    return subprocess.Popen([sys.executable, *line], **pipes, text=True, start_new_session=True, **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "target"),
    [("SIGTERM", "parent"), ("SIGTERM", "child"), ("SIGTERM", "group"), ("SIGHUP", "group")],
)
def test_a_request_to_stop_leaves_time_to_save(name, target):
    with start("-c", PROGRAM.format(SAVES_SLOWLY)) as process:
        process.stdout.readline()
        (child,) = psutil.Process(process.pid).children()
        os.kill(
            {"parent": process.pid, "child": child.pid, "group": -process.pid}[target], signal.Signals[name]
        )
        assert process.communicate(timeout=60) == ("saved\n", f"Stopped by {name} while searching.\n")
    assert process.returncode == 1


def test_nohup_is_respected():
    body = "import os; os.killpg(0, 1); time.sleep(0.3); sys.exit(0)"
    with start("-c", "import signal; signal.signal(1, signal.SIG_IGN)" + PROGRAM.format(body)) as process:
        assert process.communicate(timeout=60) == ("", "") and process.returncode == 0


@pytest.mark.slow
def test_sigterm_saves_the_best_so_far(tmp_path):
    line = "evolve mm-ijk --shape 96 --machine zen3 --generations 10000 --out run"
    with start(*PATIENT_COMMAND, *line.split(), cwd=tmp_path) as process:
        scores = tmp_path / "run/scores.jsonl"
        while process.poll() is None and not (scores.exists() and scores.read_text().count("\n") > 20):
            time.sleep(0.05)
        os.killpg(process.pid, signal.SIGTERM)
        said = process.communicate(timeout=60)[1]
    assert process.returncode == 1 and "--resume run" in said and "Stopped by SIGTERM" in said
    saved = le.load(tmp_path / "run")
    assert saved.fitness and not saved.finished


@pytest.mark.slow
@pytest.mark.parametrize(
    ("body", "status", "message"),
    [
        (IN_THE_SIMULATOR, 1, "The cache simulator crashed (SIGSEGV) while searching"),
        (IN_THE_COMPILER, 1, "The compiler crashed"),
        (IN_A_THREAD_OF_THE_KERNEL, 2, "The kernel crashed (SIG"),
        ("import os; os.abort()", 1, "The code at <string>:7 crashed (SIGABRT)"),
        ("import signal; signal.raise_signal(signal.SIGUSR1)", 1, "Stopped by SIGUSR1"),
        ("import signal; signal.raise_signal(signal.SIGKILL)", 1, "lack of memory"),
    ],
    ids=["simulator", "compiler", "parallel kernel", "other code", "other signal", "killed"],
)
def test_a_crash_is_blamed_on_what_was_running(tmp_path, body, status, message):
    done = run_python("-c", PROGRAM.format(body), cwd=tmp_path)
    assert done.returncode == status and message in done.stderr
    assert ("kernel" in done.stderr) == (status == 2)


def test_output_survives_an_ascii_locale():
    done = run_python("-m", "layoutevo", "show", "1,0,1,0", env={"PYTHONIOENCODING": "ascii"})
    assert done.returncode == 0 and r"4\xd74" in done.stdout
