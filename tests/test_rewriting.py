"""Rewrites as genes: loading an edited kernel, and the way of a rewrite from the search to the patch."""

import ast
import importlib.util

import numpy as np
import pytest

from layoutevo.handover.edit import NoEdit
from layoutevo.handover.functions import Function
from layoutevo.program.fingerprint import Reach
from layoutevo.program.rewrite import Rewrite, RewriteKind
from layoutevo.rewriting import applying
from layoutevo.rewriting.interface import Rewriter, Survey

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
