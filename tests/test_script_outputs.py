"""Comparing what the runs of a script print and leave behind."""

import gzip
import hashlib
import io
import pickle
import random
import sqlite3
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from layoutevo.program.obstacle import ObstacleKind
from layoutevo.result.patch import Patch
from layoutevo.script import clock
from layoutevo.script.agreement import Disagreement, compare_calls, compare_outputs
from layoutevo.script.changes import Change
from layoutevo.script.observer import Summary
from layoutevo.script.proving import LEAST_RUNS, Prover, Trial
from layoutevo.script.runs import Outcome


def agrees(*outcomes):
    """The last is the patched run."""
    try:
        compare_outputs(outcomes[:-1], outcomes[-1])
    except Disagreement:
        return False
    return True


@pytest.fixture
def leaving(tmp_path):
    def outcome(**files):
        changes = {}
        for name, data in files.items():
            (kept := tmp_path / hashlib.sha256(data).hexdigest()).write_bytes(data)
            changes[Path(name)] = Change("-rw-", kept)
        return Outcome(files=changes)

    return outcome


@pytest.mark.parametrize("where", ["output", "log", "file"])
@pytest.mark.parametrize(
    ("first", "second", "patched", "is_same"),
    [
        ("flow 3.2 m/s", "flow 3.2 m/s", "flow 97.1 m/s", False),
        ("Time: 3.2", "Time: 3.2", "Time: 1.9", False),
        ("sum 1.0000001", "sum 1.0000001", "sum 1.0000002", False),
        ("done in 3.2s, sum 7", "done in 3.3s, sum 7", "done in 11.9s, sum 7", True),
        ("done in 3.2s, sum 7", "done in 3.3s, sum 7", "done in 1.9s, sum -7", False),
        ("t=1e-05 x=1e-05", "t=0.002 x=1e-05", "t=3e-06 x=1e+05", False),
        ("Sun 23:59:59\nmass 5", "Mon 00:00:09\nmass 5", "Mon 00:00:04\nmass 5", True),
        ("Sun 23:59:59\nmass 5", "Mon 00:00:09\nmass 5", "Mon 00:00:04\nmass nan", False),
        ("took 1m 3s: 7", "took 58s: 7", "took 20s: 7", True),
        ("took 1m 3s: 7", "took 58s: 7", "took 20s: 8", False),
        ("main.py:7 mass 5", "main.py:7 mass 5", "main.py:8 mass 5", True),
        ("a", "a", "a\nwarning", False),
        ("a\nb", "a\nb", "a", False),
        ("a\nb", "a\nb", "b\na", False),
        ("job 1\njob 2\njob 3", "job 2\njob 1\njob 3", "job 3\njob 2\njob 1", True),
        ("job 1\njob 2", "job 2\njob 1", "job 1\njob 4", False),
        ("at 5\nat 9\nmass 5", "at 2\nat 4\nat 8\nmass 5", "at 7\nmass 5", True),
        ("at 5\nat 9\nmass 5", "at 2\nat 4\nat 8\nmass 5", "at 7\nmass 6", False),
        ("at 5\nat 9\nmass 5", "at 2\nat 4\nat 8\nmass 5", "at 7\nmass 5\nfailed", False),
    ],
)
def test_only_what_varies_anyway_may_differ(leaving, where, first, second, patched, is_same):
    def outcome(text):
        return leaving(out=text.encode()) if where == "file" else Outcome(**{where: (*text.split("\n"),)})

    assert agrees(*map(outcome, (first, second, patched))) == is_same


def saved(save, *args, **kwargs):
    save(file := io.BytesIO(), *args, **kwargs)
    return file.getvalue()


def database(field, now):
    with sqlite3.connect(":memory:") as rows:
        rows.execute("create table log(at, x)")
        rows.executemany("insert into log values (?, ?)", [(str(now), x) for x in field.flat])
    return rows.serialize()


def with_a_time(field, now):
    records = np.zeros_like(field, [("at", "f8"), ("x", "f8")])
    records["at"], records["x"] = now, field
    return records


@pytest.mark.parametrize(
    "write",
    [
        lambda field, now: saved(np.save, field),
        lambda field, now: saved(np.save, np.array([now])) + saved(np.save, field),
        lambda field, now: saved(np.save, with_a_time(field, now)),
        lambda field, now: saved(np.save, {"field": field, "at": now}),
        lambda field, now: saved(np.savez_compressed, field=field, at=now),
        lambda field, now: pickle.dumps({"state": SimpleNamespace(field=field), "at": now}, 4),
        lambda field, now: pickle.dumps([field, now], 2),
        lambda field, now: gzip.compress(pickle.dumps(field, 5), mtime=now),
        lambda field, now: b"\0" + bytes([now]) + field.tobytes(),
        lambda field, now: saved(np.savetxt, field, header=f"at {now}"),
        database,
    ],
)
def test_a_file_counts_by_its_values_beside_a_time_that_varies(leaving, write):
    field = np.random.default_rng(0).random((5, 4))
    originals = [leaving(out=write(field, now)) for now in (1, 100)]
    assert agrees(*originals, leaving(out=write(np.asfortranarray(field), 50)))
    for place in random.Random(0).sample([*np.ndindex(field.shape)], 4):
        changed = np.asfortranarray(field)
        changed[place] = np.nextafter(changed[place], 2)
        assert not agrees(*originals, leaving(out=write(changed, 50)))


def test_a_pickle_is_read_without_running_its_code(leaving, tmp_path):
    def makes_a_folder(name):
        return b"\x80\x02cos\nmkdir\nV" + bytes(tmp_path / name) + b"\n\x85R."

    assert not agrees(leaving(out=makes_a_folder("a")), leaving(out=makes_a_folder("b")))
    assert not (tmp_path / "a").exists()


def test_files_are_matched_by_name_or_by_the_part_of_it_that_stays(leaving):
    first, second = (leaving(**{f"u-{now}.txt": b"1", f"v-{now}.txt": b"2", "w": b"3"}) for now in (10, 30))
    assert agrees(first, second, leaving(**{"v-20.txt": b"2", "u-20.txt": b"1", "w": b"3"}))
    for files in (
        {"u-20.txt": b"1", "v-20.txt": b"9", "w": b"3"},
        {"u-20.txt": b"1", "w": b"3"},
        {"u-20.txt": b"1", "v-20.txt": b"2", "x": b"3"},
        {"u-20.txt": b"1", "v-20.txt": b"2", "w": b"3", "x": b"3"},
    ):
        assert not agrees(first, second, leaving(**files))
    assert not agrees(leaving(w=b""), Outcome(files={Path("w"): Change("deleted")}))


def calls(digest, **counts):
    return Outcome((Summary("call 1 of step", "u", digest, "float64", "1.0 1.0"),), counts)


def test_calls_are_compared_unless_a_second_entry_took_their_place():
    original = calls("(4, 4) 17", step=2)
    for patched in (calls("(4, 4) 18", step=2), calls("(4, 4) 17", step=1)):
        with pytest.raises(Disagreement):
            compare_calls(original, patched, False)
    assert compare_calls(original, calls("(4, 4) 18", step=2), True) == "to within rounding"
    assert compare_calls(original, calls("(4, 4) 18", step=1, step_packed=1), False) == "bit for bit"


class MadeUpRuns:
    """A version is its seconds and its result. Each run prints those, and the original takes 3 s."""

    is_in_place, runs = False, 2

    def run(self, edit=None, observed=False, slowed=False):
        self.runs += 1
        seconds, result = edit or (9 if slowed else 3, 7)
        return Outcome(output=(f"took {seconds} s", f"flow {result} m/s"), seconds=seconds)


def trial(version, hope=2):
    return Trial(SimpleNamespace(recommended=SimpleNamespace(speedup=SimpleNamespace(value=hope))), version)


def proved(*versions, most=24):
    launcher, reference = MadeUpRuns(), MadeUpRuns().run()
    found = Prover(launcher, reference, False, most, lambda *_: None).prove([trial(v) for v in versions])
    assert launcher.runs <= most
    return [getattr(one, "whole", one) for one in found.values()], launcher.runs


@pytest.mark.parametrize("most", range(LEAST_RUNS, 25))
def test_a_rounded_timing_does_not_cost_the_patch_and_a_wrong_result_does(most):
    assert proved((1, 7), most=most)[0][0].speedup.value == pytest.approx(3)
    assert proved((1, 8), most=most)[0][0].kind == ObstacleKind.WRONG_OUTPUT


def test_the_fastest_version_that_agrees_is_proved_and_a_slower_one_is_dropped_early():
    (slow, right, wrong), _ = proved((2.5, 7), (2, 7), (1, 8))
    assert right.shows_gain and "flow 8 m/s" in wrong.reason and slow.kind == ObstacleKind.OTHER
    (loss,), _ = proved((4, 7))
    assert len(loss.given) == 1 and loss.speedup.value == pytest.approx(0.75)


@pytest.mark.parametrize(("hope", "is_proved"), [(4, True), (1, False)])
def test_after_a_loss_a_version_whose_kernels_gained_more_gets_its_turn(hope, is_proved):
    class SlowWhenObserved(MadeUpRuns):
        def run(self, edit=None, observed=False, slowed=False):
            return super().run((5, 7) if observed and edit == (1, 7) else edit, observed, slowed)

    launcher, trials = SlowWhenObserved(), [trial((4, 7), 1), trial((1, 7), hope)]
    found = Prover(launcher, launcher.run(), False, 24, lambda *_: None).prove(trials)
    assert getattr(found[trials[1]], "gains", False) == is_proved


class ModelledRuns:
    """A version is the seconds of its start and of its repeated part. Every run is a little off."""

    is_in_place, runs = False, 1

    def __init__(self, original, noise=0.01, seed=0):
        self.original, self.noise, self.random, self.seconds = original, noise, random.Random(seed), 0

    def run(self, edit=None, **_):
        start, part = (one * self.random.lognormvariate(0, self.noise) for one in edit or self.original)
        self.runs, self.seconds = self.runs + 1, self.seconds + start + part
        return Outcome(seconds=start + part, repeated=part)

    def patches(self, *versions):
        found = Prover(self, self.run(), False, 24, lambda *_: None).prove([trial(v) for v in versions])
        return [isinstance(one, tuple) and Patch(0, proof=one[0], repeated=one[1]) for one in found.values()]


def test_a_slow_script_with_a_clear_gain_waits_for_four_runs():
    (patch,) = (launcher := ModelledRuns((1, 59))).patches((1, 29))
    assert patch.gains_in_a_script and not patch.pays_from and patch.speedup.low < 2 < patch.speedup.high
    assert launcher.runs == 5 and 60 + launcher.seconds < 4.1 * 60


@pytest.mark.parametrize("noise", [0.02, 0.1])
def test_noise_is_seldom_taken_for_a_gain(noise):
    found = [ModelledRuns((1, 9), noise, seed).patches((1, 9))[0] for seed in range(200)]
    assert sum(one.gains_in_a_script for one in found) <= 4


def test_a_patch_that_the_start_drowns_is_offered_with_the_length_from_which_it_pays():
    (patch,) = ModelledRuns((2, 0.25), noise=0).patches((3, 0.05))
    assert (
        patch.gains_in_a_script
        and patch.speedup.value < 1
        and patch.repeated.speedup.value == pytest.approx(5)
    )
    assert patch.pays_from / (3 + (patch.pays_from - 2) / 5) == pytest.approx(1.03)


def test_a_patch_that_loses_in_longer_runs_is_not_offered():
    assert not ModelledRuns((9, 1)).patches((1, 2))[0].gains_in_a_script


def test_versions_are_ranked_for_longer_runs_unless_that_loses_this_one():
    assert [*map(bool, ModelledRuns((2, 4)).patches((2, 2), (3.5, 1)))] == [False, True]
    assert [*map(bool, ModelledRuns((2, 4)).patches((2, 2), (6, 1)))] == [True, False]


@pytest.mark.parametrize(("start", "offered"), [(0.8, 1), (2, 0)])
def test_a_small_gain_does_not_hide_a_large_one_that_compiled_in_its_first_run(start, offered):
    class ColdAtFirst(ModelledRuns):
        def run(self, edit=None, observed=False, **_):
            return super().run((3, edit[1]) if observed and edit[0] == start else edit)

    launcher = ColdAtFirst((0.75, 0.5), noise=0)
    trials = [trial((0.75, 0.4), 1.2), trial((start, 0.06), 8)]
    found = Prover(launcher, launcher.run(), False, 24, lambda *_: None).prove(trials)
    merits = [Patch(0, proof=one.whole, repeated=one.repeated).merit_in_a_script for one in found.values()]
    assert merits.index(max(merits)) == offered


def test_the_repeated_part_leaves_out_the_start_and_compiling(monkeypatch):
    monkeypatch.setattr(clock, "perf_counter", lambda: now)
    now = 0
    timed, whole = clock.Clock([2, 4]), clock.Clock([])
    for now, event in enumerate([0, 1, 2, True, True, False, False, 3, 4, 5]):  # noqa: B007
        for one in (timed, whole):
            if type(event) is bool:
                one.notify(SimpleNamespace(is_start=event))
            else:
                one.calling(event)
    assert (timed.repeated(), whole.repeated(), clock.Clock([2, 4]).repeated()) == (3, 6, 0)


@pytest.mark.parametrize("most", range(LEAST_RUNS, 25))
def test_an_unclear_gain_takes_no_more_runs_than_allowed_and_ends_with_the_original(most):
    class Noisy(MadeUpRuns):
        def run(self, edit=None, **how):
            self.last, outcome = edit, super().run(edit, **how)
            return replace(outcome, seconds=3 * (1 + self.runs % 3) / (1.2 if edit else 1))

    launcher = Noisy()
    found = Prover(launcher, MadeUpRuns().run(), False, most, lambda *_: None).prove([Trial(None, (1, 7))])
    assert most - 2 <= launcher.runs <= most and launcher.last is None
    assert all(len(one.whole.given) >= 3 for one in found.values())
