"""Interruptions, misbehaving kernels, several kernels, and clusters."""

import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from itertools import pairwise
from multiprocessing import get_context

import numpy as np
import pytest

import layoutevo as le
from experiments.programs import column_sweep, killed_and_resumed, loopback_cluster, row_sweep
from layoutevo.pipeline.budget import Budget
from layoutevo.result.folder import RunFolder, fresh_folder, read_header
from tests.support import PATIENT_COMMAND, run_python

UNRULY = """
import numpy as np
from numba import njit

@njit
def endless(A):
    while A[0, 0] >= 0:
        A[1, 1] += 1

@njit
def crashing(A):
    A[0, 0] = np.lib.stride_tricks.as_strided(np.ones(1), (2,), (1 << 50,))[1]

def inputs():
    return (np.ones((64, 64)),)
"""
SEARCH = {"shape": 96, "machine": "zen3", "generations": 4}


@pytest.mark.slow
def test_killed_runs_resume_to_the_unbroken_result(tmp_path):
    assert killed_and_resumed(tmp_path, 2) == [True, True]


@pytest.mark.slow
def test_ctrl_c_saves_the_best_so_far_and_the_run_resumes(tmp_path):
    calls = []

    def interrupt(stage, done):
        calls.append(stage)
        if calls.count("Searching") == 3:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        le.evolve("mm-ijk", **SEARCH, out=tmp_path, progress=interrupt)
    partial = le.load(tmp_path)
    assert not partial.finished and partial.fitness and partial.speedup is None
    calls[:] = ["Searching"] * 3
    with pytest.raises(KeyboardInterrupt):  # at once, before anything is scored again
        le.evolve("mm-ijk", **SEARCH, out=tmp_path, resume=True, progress=interrupt)
    assert le.load(tmp_path) == partial
    with (tmp_path / "scores.jsonl").open("a") as file:
        file.write('["cut sho')
    resumed, unbroken = (
        le.evolve("mm-ijk", **SEARCH, out=tmp_path, resume=True),
        le.evolve("mm-ijk", **SEARCH),
    )
    assert (resumed.candidates, resumed.evaluations) == (unbroken.candidates, unbroken.evaluations)
    lines = (tmp_path / "scores.jsonl").read_text().splitlines()
    assert len(lines) == len(set(lines))


@pytest.mark.slow
def test_ctrl_c_stops_a_kernel_that_never_returns(tmp_path):
    (tmp_path / "k.py").write_text(UNRULY)
    line = [sys.executable, *PATIENT_COMMAND, "evolve", "k.py:endless", "--out", "run", "--budget", "900"]
    with subprocess.Popen(line, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as process:
        assert any("Tracing" in text for text in process.stderr)
        time.sleep(1)
        process.send_signal(signal.SIGINT)
        assert "k.py:endless --resume run" in process.communicate(timeout=60)[1]
    assert process.returncode == 1 and not le.load(tmp_path / "run").finished


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kernel", "options", "message"),
    [
        ("endless", "--budget 2 --machine zen3", "never ends"),  # only a timed run gives compiling up
        ("crashing", "--budget 900", "crashed (SIGSEGV) while tracing"),
    ],
)
def test_an_unruly_kernel_is_named_for_what_it_did(tmp_path, kernel, options, message):
    (tmp_path / "k.py").write_text(UNRULY)
    done = run_python("-m", "layoutevo", "evolve", f"k.py:{kernel}", *options.split(), cwd=tmp_path)
    assert done.returncode == 2 and message in done.stderr and "Traceback" not in done.stderr


def test_a_slow_kernel_is_told_what_budget_it_needs():
    with pytest.raises(le.KernelError, match=r"one call takes 20.0 s. Pass --budget 320"):
        Budget(0, 60).require_room("k", 20)


def test_runs_never_share_a_folder(tmp_path):
    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(lambda _: fresh_folder(tmp_path, "k"), range(30)))) == 30
    le.evolve("transpose", **SEARCH, out=tmp_path / "run")
    held = RunFolder(tmp_path / "run", read_header(tmp_path / "run"), resume=True)
    with pytest.raises(le.InputError, match="Another run is using"):
        le.evolve("transpose", **SEARCH, out=tmp_path / "run")
    held.close()


@pytest.mark.slow
def test_opposed_kernels_give_a_front_with_both_ends_and_a_compromise():
    A = np.ones((1024, 1024), np.float32)
    result = le.evolve([le.Call(row_sweep, (A,)), le.Call(column_sweep, (A,))], machine="zen3", generations=6)
    front = sorted(result.front, key=lambda row: row.costs)
    ends = [row.plan.get("A", result.arrays["A"].layout) for row in (front[0], front[-1])]
    assert ends[0].offset(0, 64) < ends[0].offset(64, 0) and ends[1].offset(64, 0) < ends[1].offset(0, 64)
    assert all(a.costs[1] > b.costs[1] for a, b in pairwise(front))
    assert min(front, key=lambda row: max(row.costs)) in front[1:-1]
    np.testing.assert_array_equal(np.array(result.pack_for(column_sweep, A)[0]), A)
    assert le.plots.front(result).axes[0].get_xlabel().startswith("row_sweep")


@pytest.mark.slow
def test_each_kernels_own_gain_is_reported(equal_timings):
    A = np.ones((128, 128), np.float32)
    result = le.evolve([(row_sweep, (A,), 2), (column_sweep, (A,))], generations=0)
    assert [(kernel.name, kernel.weight) for kernel in result.proof.kernels] == [
        ("row_sweep", 2),
        ("column_sweep", 1),
    ]


@pytest.mark.slow
def test_a_dask_cluster_gives_the_local_result_also_when_a_worker_dies():
    local, stages = le.evolve("mm-ijk", **SEARCH), []
    with loopback_cluster(2) as client:
        pids = client.run(os.getpid)

        def kill_one(stage, done):
            stages.append(stage)
            if stages.count("Searching") == 3:
                os.kill(min(pids.values()), signal.SIGKILL)

        for progress in (None, kill_one):
            remote = le.evolve("mm-ijk", **SEARCH, executor=client, progress=progress)
            assert (remote.candidates, remote.ranking) == (local.candidates, local.ranking)
        assert client.run(os.getpid) != pids


@pytest.mark.slow
def test_a_process_pool_gives_the_local_result():
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        assert (
            le.evolve("transpose", **SEARCH, executor=pool).ranking
            == le.evolve("transpose", **SEARCH).ranking
        )
