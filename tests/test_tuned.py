"""`le.tuned`: when it tunes, what it remembers, and that it gives the original's answers."""

import enum
import json
import threading
import types

import numpy as np
import pytest
from numba import njit, stencil
from numba.extending import overload, register_jitable
from typer.testing import CliRunner

import layoutevo as le
from layoutevo.api import single_call as paying
from layoutevo.autotune import store
from layoutevo.autotune.calls import Tuned, counts_of
from layoutevo.backends.numba_cpu.wrapping import Wrapped
from layoutevo.cli.app import app
from layoutevo.measure.bench import Bench
from layoutevo.program.fingerprint import fingerprint
from tests.scripted_clock import simulate
from tests.support import run_python

SCRIPT = """
import sys, time, numpy as np, layoutevo as le
from dataclasses import replace
from numba import njit
from layoutevo.autotune.calls import Tuned

@njit
def total(A):
    return A[1, 2] + A.shape[0]

def tune(kernel, values, blank):
    print("tuning"), time.sleep(2)
    return replace(blank, layouts={"A": ("0,1/C", (40, 40))}, pays=True)

fast = Tuned(total, 15.0, tune) if sys.argv[1:] else le.tuned(total)
assert fast(np.arange(1600.0).reshape(40, 40)) == 82 and "Packed" in type(total.signatures[0][0]).__name__
assert not {"deap", "cachesim"} & set(sys.modules)
"""


@njit
def sweep(A, steps=1):
    for _ in range(steps):
        for j in range(A.shape[1]):
            for i in range(1, A.shape[0]):
                A[i, j] += A[i - 1, j]
    return A[-1, -1]


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture
def packed(monkeypatch):
    """The calls that were packed."""
    calls, really = [], Wrapped._run_on_copies
    monkeypatch.setattr(Wrapped, "_run_on_copies", lambda *call: calls.append(1) or really(*call))
    return calls


def scripted(tunings, **answer):
    def tune(kernel, values, blank):
        tunings.append(blank.arguments)
        found = {"layouts": {"A": ("0,1/C", (40, 40))}, "pays": True, "counts": counts_of(values.values())}
        return store.Answer(**vars(blank) | found | answer)

    return Tuned(sweep, 15.0, tune)


def check(fast, n=40, *args, dtype=float):
    A, expected = np.ones((n, n), dtype), np.ones((n, n), dtype)
    assert fast(A, *args) == sweep(expected, *args) and (expected == A).all()


@pytest.mark.parametrize(("wrapped", "pays"), [(0.8, True), (1.3, False)])
@pytest.mark.slow
def test_the_first_call_tunes_and_packing_counts(monkeypatch, packed, wrapped, pays):
    monkeypatch.setattr(Bench, "_sample", lambda bench, step, plan: 0.5 if str(plan.get("A")) == "F" else 1)
    monkeypatch.setattr(Bench, "packing_seconds", lambda bench, plan: (1.0, 1.0))
    simulate(monkeypatch.setattr, plans_in_a_span=10)
    monkeypatch.setattr(paying, "_timings", lambda sides, *_: [[1.0] * 3, *[[wrapped] * 3] * len(sides[1:])])
    check(le.tuned(budget=600)(sweep))
    (answer,) = json.loads(CliRunner().invoke(app, ["tuned", "--json"]).stdout)
    assert answer["layouts"] == {"A": ["F", [40, 40]]} and answer["speedup"] == pytest.approx(1 / wrapped)
    assert len(packed) == pays and "sweep" in CliRunner().invoke(app, ["tuned"]).stdout
    assert CliRunner().invoke(app, ["tuned", "--clear"]).exit_code == 0 and not store.answers()


def test_the_trial_of_packing_leaves_the_callers_arrays_alone():
    A = np.ones((9, 9))
    given, wrapped = paying._timings(
        [sweep, Wrapped(sweep, {"A": le.Layout.parse("F", (9, 9)).scheme})], {"A": A}, 0
    )
    assert len(given) == len(wrapped) >= 3 and (A == 1).all()


def test_it_tunes_once_for_each_type_and_size_class(packed):
    fast = scripted(tunings := [])
    for n, dtype in [(40, float), (41, float), (40, float), (100, float), (128, float), (40, np.float32)]:
        check(fast, n, dtype=dtype)
    check(scripted(tunings), 39)
    assert len(tunings) == 4 and len(packed) == 7


def test_a_call_of_fewer_steps_is_packed_only_if_it_is_long_enough(packed):
    for least, count in ((1e9, 1), (0.0, 3)):
        store.forget(), packed.clear()
        fast = scripted([], least_seconds=least)
        for steps in (500, 2, 2, 3):
            check(fast, 40, steps)
        assert len(packed) == count


def test_threads_tune_once_and_lose_no_write():
    fast, A = scripted(tunings := []), np.zeros((40, 40))
    A[0] = 1
    threads = [threading.Thread(target=fast, args=(A,)) for _ in range(6)]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    assert len(tunings) == 1 and (A[1] == 6).all()


@pytest.mark.slow
def test_two_processes_tune_once_and_a_later_one_loads_no_search(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    done = []
    threads = [
        threading.Thread(target=lambda: done.append(run_python(tmp_path / "script.py", 1))) for _ in "ab"
    ]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    done.append(run_python(tmp_path / "script.py"))
    assert [one.stderr for one in done] == [""] * 3 and "".join(one.stdout for one in done) == "tuning\n"


@pytest.mark.parametrize("damage", [lambda t: t[:40], lambda t: "[]", lambda t: t.replace("0,1/C", "7/Q")])
def test_a_damaged_answer_is_tuned_again(damage):
    check(scripted(tunings := []))
    (path,) = store.folder().glob("*.json")
    path.write_text(damage(path.read_text()))
    check(scripted(tunings)), check(scripted(tunings))
    assert len(tunings) == 2


def test_a_cache_that_cannot_be_written_costs_only_a_warning(tmp_path):
    (tmp_path / "cache").write_text("a file in the folder's place")
    fast = scripted(tunings := [])
    with pytest.warns(UserWarning, match="not remembered"):
        check(fast), check(fast, 41)
    assert len(tunings) == 1


def test_the_environment_turns_tuning_off(monkeypatch, packed):
    for mode, tuned, count in [("remembered", 0, 0), ("on", 1, 1), ("off", 0, 1), ("remembered", 0, 2)]:
        monkeypatch.setenv("LAYOUTEVO_TUNING", mode)
        check(scripted(tunings := []))
        assert (len(tunings), len(packed)) == (tuned, count)


def test_another_kernel_may_call_it_and_only_kernels_are_taken():
    fast = le.tuned(sweep)
    assert njit(lambda A: fast(A))(np.ones((3, 3))) == 3 and not store.answers()
    with pytest.raises(le.InputError, match="above @njit"):
        le.tuned(len)


def kernel_of(helper="1", jitable="1", constant=1, table=0.0, options="", comment=""):
    config, scope = types.ModuleType("config"), {"njit": njit, "register_jitable": register_jitable}
    config.N, scope["config"], scope["TABLE"] = constant, config, np.array([table])
    source = f"""{comment}
@register_jitable
def inner(): return {jitable}
@njit
def helper(n): return helper(n - 1) if n else {helper} + inner() + config.N + TABLE[0]
@njit({options})
def kernel(A): return helper(2)
"""
    exec(source, scope)
    return scope["kernel"]


def test_any_change_that_a_kernel_reaches_changes_its_digest():
    changes = [
        {"helper": "2"},
        {"jitable": "1.0"},
        {"constant": 2},
        {"table": 1.0},
        {"options": "fastmath=True"},
    ]
    digests = [
        fingerprint(kernel_of(**change)) for change in [{}, *changes, {"options": "error_model='numpy'"}]
    ]
    assert len(set(digests)) == len(digests) and fingerprint(kernel_of(comment="# moved\n")) == digests[0]


@pytest.mark.parametrize(
    "source",
    [
        "def part(): pass\noverload(part)(lambda: lambda: {})",
        "part = stencil(lambda a: a[{}])",
        "part = enum.Enum('part', dict(a={}))",
        "part = types.ModuleType('wave')\npart.__file__, part.a = '/home/wave.py', {}",
    ],
)
def test_overloads_stencils_enums_and_modules_count_in_the_digest(source):
    def digest(value, unrelated=0):
        scope = {"overload": overload, "stencil": stencil, "enum": enum, "types": types, "T": unrelated}
        exec(f"{source.format(value)}\nkernel = lambda A: (part, part.a, A.T)", scope)
        return fingerprint(njit(scope["kernel"]))

    assert digest(1) == digest(1, unrelated=5) != digest(2)
