"""Which patch a run offers and how it reaches the user, on a scripted clock."""

import json
import subprocess
from dataclasses import replace

import numpy as np
import pytest
from numba import njit
from typer.testing import CliRunner

import layoutevo as le
from layoutevo.backends.interface import Handover, Trial, Unusable
from layoutevo.backends.numba_cpu.runner import NumbaRunner
from layoutevo.backends.registry import open_runner
from layoutevo.cli.app import app
from layoutevo.handover.edit import Edit, NoEdit
from layoutevo.measure.bench import Bench
from layoutevo.pipeline import stages
from layoutevo.pipeline.sources import program_of
from layoutevo.program.obstacle import Obstacle, ObstacleKind
from layoutevo.report.steps import next_steps
from layoutevo.result.folder import save_result
from layoutevo.result.remark import Remark, Topic
from tests.scripted_clock import likes_tiles, simulate, steady_pace
from tests.support import import_file, made_up_result
from tests.test_verdicts import QUICK, arrays, kinds, mix

KERNELS = """# -*- coding: latin-1 -*-
import numpy as np
from numba import njit


@njit
def columns(A):
    for j in range(A.shape[1]):  # café
        for i in range(1, A.shape[0]):
            A[i, j] += A[i - 1, j]


def inputs():
    return (np.random.default_rng(0).random((40, 48)),)
"""


class MadeUp(Handover):
    """It takes so many `seconds`, or raises them."""

    def __init__(self, file, name, seconds, by_name=None):
        self.edit, self.usage = Edit({file: f"{name}\n".encode()}), (f"{name}(P)",)
        self.seconds, self.by_name = seconds, by_name

    def trial(self, step):
        raise AssertionError("the clock is scripted")

    def packing_each_call(self):
        return self.by_name


def clock(overhead=0.0, on_plain_arrays=1.0):
    """Tiles take 0.25 s and F order 0.5 s, beside 1 s as given. A call of `wrap` adds its `overhead`."""

    def sample(bench, step, plan):
        if bench.handover and isinstance(bench.handover.seconds, Exception):
            raise bench.handover.seconds
        if bench.handover:
            return bench.handover.seconds
        packs = getattr(bench._prepare, "keywords", {}).get("packs")
        seconds = {"tiled": 0.25, "F": 0.5}.get(kinds(step, plan)["P"], 1)
        return on_plain_arrays if packs else seconds + overhead * bool(plan and packs is not None)

    return sample


def run_until_the_proof(sample):
    """The result, and what its proof started from."""
    reached, measure = [], stages._measure
    with pytest.MonkeyPatch.context() as patched:
        patched.setattr(Bench, "_sample", sample)
        patched.setattr(Bench, "packing_seconds", lambda bench, plan: (1.0, 0.0))
        simulate(patched.setattr)
        patched.setattr(NumbaRunner, "handovers", lambda *_: ())
        patched.setattr(stages, "_measure", lambda *state: reached.extend(state) or measure(*state))
        return le.evolve(mix, arrays(64, 64), arrays="P", **QUICK), reached


@pytest.fixture(scope="module")
def proved():
    return run_until_the_proof(clock())[1]


@pytest.fixture
def hand_over(proved, monkeypatch, tmp_path):
    """`forms` has the edits for each kind of plan."""
    (file := tmp_path / "kernels.py").write_text("old\n")

    def finish(forms, packing=1.0, on_plain_arrays=1.0):
        def handovers(runner, plan):
            kind = kinds(runner.program.steps[0], plan)["P"]
            if kind not in forms:
                raise NoEdit("P is reshaped", "kernels.py:7")
            for name, seconds, *by_name in forms[kind]:
                yield MadeUp(file, name, seconds, *(MadeUp(file, *one) for one in by_name))

        monkeypatch.setattr(NumbaRunner, "handovers", handovers)
        monkeypatch.setattr(Bench, "_sample", clock(on_plain_arrays=on_plain_arrays))
        monkeypatch.setattr(Bench, "packing_seconds", lambda bench, plan: (packing, 0.0))
        steady_pace(monkeypatch.setattr)
        monkeypatch.setattr(stages, "_select", lambda run, race, *_: ([], run.budget.for_race(race)))
        return le.Result.of(replace(stages._measure(*proved), finished=True))

    return finish


def names_tried(result):
    return [patch.text.splitlines()[-1][1:] for patch in result.patches if patch.text]


def test_forms_are_tried_until_one_reaches_the_plans_gain(hand_over, tmp_path):
    result = hand_over({"tiled": [("slow", 0.8), ("good", 0.255), ("never", 0.1)]})
    save_result(result, tmp_path / "run")
    assert names_tried(result) == ["slow", "good"] and result.patch.endswith("-old\n+good\n")
    assert (tmp_path / "run/layouts.patch").read_text() == result.patch == le.load(tmp_path / "run").patch
    assert sorted(path.name for path in (tmp_path / "run/tried").iterdir()) == ["1.patch", "2.patch"]
    apply, use, *_ = next_steps(result, str(tmp_path / "run"))
    assert "3.92×" in apply.sentence and "+good" in apply.code and use.code == ["good(P)"]
    assert "+good" in result._repr_html_()


def test_the_simplest_of_the_fastest_is_offered(hand_over):
    result = hand_over({"tiled": [("slow", 0.6), ("simple", 0.4), ("clever", 0.395)]})
    assert names_tried(result)[:3] == ["slow", "simple", "clever"] and result.patch.endswith("+simple\n")


@pytest.mark.parametrize(
    "tiled",
    [
        None,
        [("loses", 1.2)],
        [("wrong", Unusable("P came out different", ObstacleKind.WRONG_OUTPUT))],
        [("broken", NoEdit("it does not compile"))],
        [("faulty", RecursionError())],
    ],
)
def test_the_best_strided_plan_stands_in_for_a_winner_with_no_sound_edit(hand_over, tiled):
    result = hand_over({"F": [("strides", 0.5)]} | ({"tiled": tiled} if tiled else {}))
    assert result.speedup == pytest.approx(4) and result.patch.endswith("+strides\n")
    apply, _, wrap, *_ = next_steps(result)
    assert "2.00×" in apply.sentence and "4.00×" not in apply.sentence
    assert "gains 2.00× more" in wrap.sentence and (bool(tiled) or "kernels.py:7" in wrap.sentence)


def test_with_no_edit_the_line_is_named_and_packing_once_comes_first(hand_over):
    result = hand_over({})
    sentence, code = next_steps(result)[0]
    assert result.patch is None and "P is reshaped (kernels.py:7)" in sentence
    assert "result.pack(" in code[2] and code[3].startswith("fast(") and len(code) == 4
    with pytest.raises(le.InputError, match="no patch"):
        le.source_code(result, "patch")


@pytest.mark.parametrize(("seconds", "is_shown"), [(0.5, True), (1.1, False)])
def test_a_call_on_plain_arrays_is_advised_only_where_it_was_seen_to_gain(hand_over, seconds, is_shown):
    result = hand_over(
        {"tiled": [("packed", 0.25, ("by_name", seconds))]}, packing=0.1, on_plain_arrays=seconds
    )
    assert result.with_packing.speedup.value == pytest.approx(1 / seconds)
    apply, _, wrap, *_ = next_steps(result)
    assert ("On plain arrays" in wrap.code[-1]) == is_shown == result.patch.endswith("+by_name\n")
    assert "4.00×" in apply.sentence and ("2.00×" in apply.sentence) == is_shown


@pytest.mark.slow
def test_a_gain_that_the_call_from_python_eats_up_is_no_gain():
    result, _ = run_until_the_proof(clock(overhead=1.0))
    assert result.verdict == "keep" and result.proof.speedup.value < 1


@pytest.mark.slow
def test_a_kernels_patch_applies_with_the_printed_command_and_changes_no_answer(monkeypatch, tmp_path):
    really = Bench._sample

    def sample(bench, step, plan):
        if bench.handover or not plan:
            really(bench, step, plan)
        return 0.5 if kinds(step, plan)["A"] == "tiled" else 1

    monkeypatch.setattr(Bench, "_sample", sample)
    monkeypatch.setattr(Bench, "packing_seconds", lambda bench, plan: (1.0, 1.0))
    simulate(monkeypatch.setattr, likes_tiles, 3)
    monkeypatch.chdir(tmp_path)
    (file := tmp_path / "my code/old_kernels.py").parent.mkdir()
    file.write_bytes(KERNELS.replace("\n", "\r\n").encode("latin-1"))

    def command(*words):
        done = CliRunner().invoke(app, words, catch_exceptions=False)
        assert done.exit_code == 0, done.output
        return done.stdout

    options = ["--generations", "0", "--budget", "3000", "--out", "run", "--in-place", "--json"]
    saved = tmp_path / json.loads(command("evolve", f"{file}:columns", *options))["patch"]
    command("export", "run", "--to", "patch", "--out", "again.patch")
    result = le.load("run")
    assert saved.read_bytes() == (tmp_path / "again.patch").read_bytes()
    assert (
        saved.read_bytes() == result.patch.encode(errors="surrogateescape")
        and b"caf\xe9\r" in saved.read_bytes()
    )
    assert result._repr_html_().encode()
    (printed,) = [line for line in command("show", "run").splitlines() if line.startswith("    patch -p1")]
    subprocess.run(printed, shell=True, check=True, capture_output=True)
    patched = import_file(file)
    (A,) = patched.inputs()
    expected = A.cumsum(axis=0)
    exec("\n".join(result.offered_edit.usage), vars(patched) | {"A": A})
    np.testing.assert_array_equal(A, expected)


@pytest.mark.slow
def test_the_proof_calls_wrap_and_compiles_nothing_into_the_users_kernel(monkeypatch):
    kernel, wrapped = njit(mix.py_func), []
    runner = open_runner(program_of(kernel, arrays(), None), True, 60)
    wrap, plan = runner.backend.wrap, {"P": le.Layout.parse("morton", (40, 48))}

    def watched(*how):
        fast = wrap(*how)
        return lambda P, *others: wrapped.append(type(P) is np.ndarray) or fast(P, *others)

    monkeypatch.setattr(runner.backend, "wrap", watched)
    bench = Bench(runner)
    bench.sample({})
    bench.as_called.sample({})
    assert not wrapped
    bench.as_called.sample(plan)
    assert wrapped and not any(wrapped)
    bench.packing_each_call().sample(plan)
    assert wrapped[-1] and not kernel.overloads


def test_calls_in_a_row_all_start_from_the_same_values():
    class Appending(Trial):
        def __init__(self):
            self.arguments, self.seen = {"count": np.zeros(1, int), "P": np.zeros((3, 4), "i1,f8")[::-1]}, []

        def call(self):
            self.seen.append(int(self.arguments["count"][0]))
            self.arguments["count"] += 1
            return 1e-6

    trial = Appending()
    assert trial.back_to_back({"count"}) == 1e-6 and len(trial.seen) > 1 and not any(trial.seen)


def test_a_remedy_goes_by_the_obstacles_kind_and_not_by_its_words():
    def remedy(kind, reason):
        omission = Remark(Topic.NO_PATCH, (), Obstacle(reason, kind=kind))
        return next_steps(replace(made_up_result({}), verdict="undecided", omissions=(omission,)))[0].sentence

    assert "repeatable" in remedy(ObstacleKind.UNSTEADY, "it shares memory with B, and the budget ran out")
    assert len({remedy(kind, "results differ from run to run") for kind in ObstacleKind}) == len(ObstacleKind)
