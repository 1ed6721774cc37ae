"""Scripts that use CuPy: what the analysis makes of their kernels, and their patches on a GPU."""

import ast
import json
import os
import subprocess

import pytest

from layoutevo.handover.edit import NoEdit
from layoutevo.layout import Layout
from layoutevo.script import births
from layoutevo.script.flow.analysis import analyse
from layoutevo.script.flow.files import Files
from layoutevo.script.flow.fixed import is_fixed
from layoutevo.script.starts import script_from
from tests.support import ROOT, run_python

PROGRAMS = sorted((ROOT / "experiments" / "cupy_programs").glob("*.py"))
START = """import cupy as cp
import numpy as np
from cupyx import jit

@jit.rawkernel()
def double(A):
    i, j = jit.grid(2)
    A[i, j] *= 2 + jit.threadIdx.x

@jit.rawkernel()
def peek(A):
    A[0, 0] = A.strides[0]

A = cp.asarray(np.ones((8, 8)))
"""
RAW = "cp.ElementwiseKernel('raw T x', 'T y', {!r})(A, A[0])"


@pytest.mark.parametrize(
    ("use", "is_blind"),
    [
        ("double((1, 1), (8, 8), (A,))", True),
        ("double[(1, 1), (8, 8)](A)", True),
        ("peek((1,), (1,), (A,))", False),
        ("cp.ElementwiseKernel('T x', 'T y', 'y = x * i && x & 1')(A[:, 1], A[:, 0])", True),
        (RAW.format("y = x[_ind.size() - i] + x.size()"), True),
        (RAW.format("y = (&x[0])[i]"), False),
        (RAW.format("y = x.strides()[0]"), False),
        ("cp.ElementwiseKernel('T x', 'T y', 'y = _ind.get()[0]')(A)", False),
        ("cp.ElementwiseKernel('T x', 'T y', 'y = *((const T*)&x + 1)')(A)", False),
        (RAW.format("y = ((const double2&)x[i]).y"), False),
        ("cp.RawKernel('', 'k')((1,), (1,), (A,))", False),
        ("print(A.data.ptr)", False),
    ],
)
def test_an_array_gets_other_strides_only_if_no_kernel_can_tell(tmp_path, use, is_blind):
    (tmp_path / "main.py").write_text(f"{START}{use}\n")
    facts = analyse(Files(script_from([str(tmp_path / "main.py")], tmp_path), []))
    (birth,) = [
        one for one in facts.values if isinstance(one, ast.Call) and ast.unparse(one).startswith("cp.asarray")
    ]
    try:
        births.checked(facts, {birth: Layout.parse("F", (8, 8))})
    except NoEdit:
        assert not is_blind
    else:
        assert is_blind


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("N, T = 4, 'float'\nS = f'{T} a[{N}];'.replace('a', 'b')\ncp.RawKernel(S, 'k', ('-O3',))", True),
        ("m = cp.RawModule(code=open('k.cu').read(), name_expressions=['k'])\nm.get_function('k')", True),
        ("cp.RawKernel('', 'k' if sys.argv[1:] else 'l')", False),
        ("S = sys.argv[1]\nT = 'a'.replace('a', S)\ncp.RawKernel(T, 'k')", False),
        ("N = 1\nif sys.argv:\n    N = 2\ncp.RawKernel(f'{N}', 'k')", False),
        ("flags = []\nflags.extend(sys.argv)\ncp.RawKernel('', 'k', (*flags,))", False),
        ("cp.RawKernel(f'{cp.random.rand()}', 'k')", False),
    ],
)
def test_a_kernel_is_the_tuned_one_only_if_every_run_makes_it_alike(text, expected):
    tree = ast.parse(f"import sys\nimport cupy as cp\n{text}")
    assert is_fixed(tree.body[-1].value, tree) == expected


@pytest.mark.parametrize(
    ("made", "is_whole"),
    [("cp.zeros(8).reshape(2, 4)", True), ("cp.ascontiguousarray(cp.zeros(8)[2:])", False)],
)
def test_a_contiguous_part_of_an_array_is_no_whole_one(tmp_path, made, is_whole):
    (tmp_path / "main.py").write_text(f"import cupy as cp\n{made}\n")
    facts = analyse(Files(script_from([str(tmp_path / "main.py")], tmp_path), []))
    (node,) = [one for one in facts.values if isinstance(one, ast.Call) and ast.unparse(one) == made]
    assert {one.is_whole for one in facts.values[node]} == {is_whole}


def evolved(folder, text):
    (folder / "main.py").write_text(text)
    done = run_python(
        "-m", "layoutevo", "evolve", "main.py", "--out", "run", "--runs", "10", "--json", cwd=folder
    )
    assert done.returncode == 0, done.stderr
    print(done.stderr)
    return json.loads(done.stdout), sorted((folder / "run" / "tried").glob("*.patch"))


@pytest.mark.parametrize("program", PROGRAMS, ids=lambda path: path.stem)
def test_each_kind_of_script_gets_a_patch_that_keeps_its_output(cp, tmp_path, program):
    """A busy GPU may not be able to prove a gain, so this takes the versions that were tried."""
    found, tried = evolved(tmp_path, program.read_text())
    if not tried and "PYTEST_XDIST_WORKER" in os.environ:
        pytest.skip("other tests' work on the GPU has hidden the gain; run this file alone")
    assert tried and found["script"]["check"] == "bit for bit"
    for patch in tried:
        print(patch.read_text())
        subprocess.run(["patch", "-s", "-o", "patched.py", "main.py", patch], cwd=tmp_path, check=True)
        # The proof took no branch with sizes like these.
        for name in ("main.py", "patched.py"):
            text = (tmp_path / name).read_text().replace("100_000, 300", "999, 77").replace("6000", "131")
            (tmp_path / f"small_{name}").write_text(text.replace("12345", "5").replace("100, 200", "10, 20"))
        before, after = (run_python(f"small_{name}", cwd=tmp_path) for name in ("main.py", "patched.py"))
        assert before.stdout == after.stdout != "", after.stderr


def test_a_view_with_ghost_cells_is_never_packed_by_a_script(cp, tmp_path):
    text = (PROGRAMS[0].parent / "raw_kernel.py").read_text().replace("range(600)", "range(50)")
    text = text.replace(
        "phase = cp.zeros(rows * columns, np.float32)", "phase = cp.zeros(rows * columns + 8, 'f4')[4:-4]"
    )
    _, tried = evolved(tmp_path, text.replace("    signal, phase = phase, signal\n", ""))
    assert not any("pack_phase" in one.read_text() or "phase.view(" in one.read_text() for one in tried)
