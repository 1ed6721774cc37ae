"""Rewrites as genes: loading an edited kernel, and the way of a rewrite from the search to the patch."""

import ast
import importlib.util
import subprocess
import sys
from dataclasses import replace
from itertools import permutations

import numpy as np
import pytest
from typer.testing import CliRunner

import layoutevo as le
from layoutevo.cli.app import app
from layoutevo.export.python import python_module
from layoutevo.handover.edit import Edit, NoEdit
from layoutevo.handover.functions import Function
from layoutevo.handover.merging import merged
from layoutevo.measure.bench import Bench
from layoutevo.program.fingerprint import Reach
from layoutevo.program.rewrite import Rewrite, RewriteKind
from layoutevo.rewriting import applying
from layoutevo.rewriting.interface import Allele, Rewriter, Survey
from tests.scripted_clock import QUICK, install, simulate

MODULE = """
import numpy as np
from numba import njit

RUNS = []
RUNS.append(1)


@njit(cache=True)
def helper(x):
    return x + 100


def make(scale):
    @njit
    def nested(A):
        return scale * helper(A[0, 0]) + 100

    return nested


def plain(A):
    return np.sum(A) + 100


declared = njit("f8(f8[:, :])")(plain)
"""
MARK = Rewrite(RewriteKind.LOOPS, "all", "marked")


class Marker(Rewriter):
    """Turns each 100 into a call that gives 1000, so that the new code shows in the answer."""

    def survey(self, kernel, values, typed):
        return Survey()

    def edit(self, kernels, rewrites, sources):
        for n, dispatcher in enumerate(one for kernel in kernels for one in Reach(kernel).dispatchers):
            function = Function(dispatcher, sources)
            source, margin = function.source, function.source.indentation_of(function.node)
            for node in ast.walk(function.node):
                if isinstance(node, ast.Constant) and node.value == 100:
                    source.replace(node, f"mark{n}()")
            lines = ["@njit(cache=True)", f"def mark{n}():", "    return math.floor(1000.5)"]
            function.add_beside("\n".join(margin + line for line in lines), comes_first=True)
            source.add_import("import math")


def module_at(path, text):
    path.write_text(text)
    spec = importlib.util.spec_from_file_location(path.stem, path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


@pytest.fixture
def module(tmp_path, monkeypatch):
    monkeypatch.setitem(applying.REWRITERS, RewriteKind.LOOPS, Marker())
    return module_at(tmp_path / "kernels.py", MODULE)


def test_an_edited_kernel_keeps_its_closure_and_reaches_edited_helpers(module, tmp_path):
    done = applying.rewritten([module.make(3)], (MARK,))
    assert done.kernels[0](np.ones((2, 2))) == 3 * 1001 + 1000
    assert module.RUNS == [1] and not [*tmp_path.rglob("*.nbi")]
    assert "mark0()" in Function(done.kernels[0], done.sources()).text
    assert (tmp_path / "kernels.py").read_text() == MODULE


def test_an_edited_kernel_keeps_its_signatures(module):
    (kernel,) = applying.rewritten([module.declared], (MARK,)).kernels
    assert kernel(np.ones((2, 2))) == 1004
    with pytest.raises(Exception, match="no signature"):
        kernel(np.ones(2))


def test_a_file_that_changed_since_its_import_is_not_trusted(module, tmp_path):
    (tmp_path / "kernels.py").write_text(MODULE.replace("np.sum(A) +", "np.sum(A) -"))
    with pytest.raises(NoEdit, match="has changed"):
        applying.rewritten([module.declared], (MARK,))


BANK = """
import numpy as np
from numba import njit


@njit
def running(x, y):
    for s in range(x.shape[0]):
        for i in range(1, x.shape[1]):
            y[s, i] = x[s, i] + y[s, i - 1]  # the recurrence
"""
SWAP = Rewrite(
    RewriteKind.LOOPS, "running:0", "swap", words="the loop over s runs innermost", line="bank.py:8"
)


class Swapper(Rewriter):
    def survey(self, kernel, values, typed):
        return Survey((Allele(SWAP, 3, {name: le.Layout.parse("F", values[name].shape) for name in "xy"}),))

    def edit(self, kernels, rewrites, sources):
        function = Function(kernels[0], sources)
        outer = function.node.body[0]
        for one, other in permutations((outer, outer.body[0])):
            function.source.replace(one.target, other.target.id)
            function.source.replace(one.iter, function.source.text_of(other.iter))


def only_together(bench, step, plan):
    in_f_order = {name: str(one) for name, one in plan.items()} == {"x": "F", "y": "F"}
    return {(True, True): 0.25, (True, False): 1.5, (False, True): 2.0}.get(
        (bool(bench.rewrites), in_f_order), 1.0
    )


@pytest.fixture(scope="module")
def bank(tmp_path_factory):
    """A kernel, its arguments, and a result in which the swap and F order gain only together."""
    module = module_at(tmp_path_factory.mktemp("bank") / "bank.py", BANK)
    args, really = (np.random.default_rng(0).random((48, 40)), np.ones((48, 40))), Bench._sample
    with pytest.MonkeyPatch.context() as patched:
        patched.setattr(applying, "REWRITERS", {RewriteKind.LOOPS: Swapper()})
        simulate(patched.setattr)
        patched.setattr(Bench, "_sample", lambda *call: really(*call) * 0 + only_together(*call))
        yield module, args, le.evolve(module.running, args, generations=0, budget=3000, progress=False)


def outputs_of(kernel, args):
    args = [one.copy() for one in args]
    kernel(*args)
    return args


@pytest.mark.slow
def test_a_rewrite_and_its_layouts_win_together_and_each_part_is_reported(bank):
    _, _, result = bank
    assert (result.verdict, result.rewrites, result.speedup) == ("switch", (SWAP,), pytest.approx(4))
    assert "the layout gives 0.50× and the loop order gives 0.67×" in result.causes[0].sentence
    assert set(result.shares.parts) == {"layout", "loops"}


@pytest.mark.slow
def test_a_saved_result_and_its_export_apply_the_rewrite(bank, tmp_path, monkeypatch):
    module, args, result = bank
    result.save(tmp_path / "result.json")
    exported = module_at(tmp_path / "layouts.py", python_module(result))
    edits = []
    monkeypatch.setattr(Swapper, "edit", lambda *call, edit=Swapper.edit: edits.append(edit(*call)))
    for tuned in le.load(tmp_path / "result.json"), exported:
        module = module_at(tmp_path / "bank.py", BANK)
        np.testing.assert_equal(
            outputs_of(tuned.wrap(module.running), args), outputs_of(module.running, args)
        )
    assert len(edits) == 2


@pytest.mark.slow
def test_the_patch_has_the_new_loops_and_leaves_plain_callers_their_own(bank, tmp_path):
    module, args, result = bank
    (tmp_path / "bank.py").write_text(BANK)
    subprocess.run(["patch", "-p1"], input=result.patch, text=True, cwd=tmp_path, check=True)
    text = (tmp_path / "bank.py").read_text()
    assert BANK[BANK.index("    for s") :] in text
    assert text.index("for i in", start := text.index("def running_packed")) < text.index("for s in", start)
    variables = vars(module_at(tmp_path / "bank.py", text)) | dict(zip("xy", map(np.copy, args)))
    exec("\n".join(result.offered_edit.usage), variables)
    np.testing.assert_equal(variables["y"], outputs_of(module.running, args)[1])


@pytest.mark.slow
def test_the_kernel_itself_runs_the_new_loops_on_what_pack_gave(bank):
    module, args, result = bank
    packed = result.pack(*args)
    module.running(*packed)
    np.testing.assert_equal(packed[1].unpack(), outputs_of(module.running, args)[1])
    (ours,) = module.running._packed_clones[(SWAP,)].root.overloads.values()
    assert module.running.overloads[ours.signature.args].entry_point is ours.entry_point


@pytest.mark.slow
def test_the_layouts_get_a_patch_where_their_rewrite_can_have_none(tmp_path, monkeypatch):
    class Unwritable(Swapper):
        def survey(self, kernel, values, typed):
            (allele,) = super().survey(kernel, values, typed).alleles
            return Survey(tuple(replace(allele, rewrite=replace(SWAP, value=one)) for one in "abc"))

        def edit(self, kernels, rewrites, sources):
            raise NoEdit("it has no text")

        def build(self, kernel, rewrites):
            return kernel

    def sample(bench, step, plan, really=Bench._sample):
        return really(bench, step, plan) * 0 + 0.5 ** (bool(plan) * (1 + len(bench.rewrites)))

    monkeypatch.setattr(applying, "REWRITERS", {RewriteKind.LOOPS: Unwritable()})
    simulate(monkeypatch.setattr)
    monkeypatch.setattr(Bench, "_sample", sample)
    args = np.ones((48, 40)), np.ones((48, 40))
    kernel = module_at(tmp_path / "bank.py", BANK).running
    result = le.evolve(kernel, args, generations=0, budget=3000, progress=False)
    assert result.speedup == pytest.approx(4) and result.offered_edit.speedup.value == pytest.approx(2)


@pytest.mark.slow
def test_keep_loops_searches_no_loop_order(bank):
    module, args, _ = bank
    result = le.evolve(module.running, args, generations=0, budget=3000, keep_loops=True, progress=False)
    assert result.verdict == "keep" and not any(row.rewrites for row in result.candidates)


@pytest.mark.slow
def test_a_scripts_patch_has_the_new_loops_and_packs_around_its_own(tmp_path, monkeypatch):
    calls = "x, y = np.arange(1920.0).reshape(48, 40), np.ones((48, 40))\nfor _ in range(30):\n"
    script = tmp_path / "main.py"
    script.write_text(f"{BANK}\n\n{calls}    running(x, y)\nprint(y.sum())\n")
    monkeypatch.setattr(applying, "REWRITERS", {RewriteKind.LOOPS: Swapper()})
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])
    monkeypatch.setattr(sys, "path", [*sys.path])
    install(monkeypatch.setattr)
    monkeypatch.setattr(Bench, "_sample", only_together)
    done = CliRunner().invoke(
        app, ["evolve", str(script), "--out", str(tmp_path / "run"), "--in-place", *QUICK]
    )
    assert done.exit_code == 0, done.output
    result = le.load(tmp_path / "run")
    assert result.rewrites == (SWAP,) and "+    running_packed(x_packed, y_packed" in result.patch
    assert "-    for s in" not in result.patch


def test_two_edits_merge_unless_they_change_one_line(tmp_path):
    (path := tmp_path / "a.py").write_bytes(b"a\nb\nc\nd\n")
    first, second = Edit({path: b"new\na\nB\nc\nd\n"}), Edit({path: b"new\na\nb\nc\nD\n"})
    assert merged(first, second).files == {path: b"new\na\nB\nc\nD\n"}
    with pytest.raises(NoEdit):
        merged(first, Edit({path: b"a\nbee\nc\nd\n"}))
