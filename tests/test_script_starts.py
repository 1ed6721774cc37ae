"""Notebooks, `-m`, console scripts and pytest: each gets its patch, and no file of the user's changes."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from layoutevo.errors import InputError
from layoutevo.handover.edit import NoEdit
from layoutevo.script.notebooks import Notebook
from layoutevo.script.starts import is_script, script_from
from tests.scripted_clock import QUICK
from tests.support import ROOT, run_python

KERNEL = """import numpy as np
from numba import njit

@njit
def trickle(u):
    for j in range(u.shape[1]):
        for i in range(1, u.shape[0]):
            u[i, j] += 0.5 * u[i - 1, j]
"""
MAIN = """import os, sys
import numpy as np
from .kernels import trickle

def main():
    u = np.ones((int(sys.argv[1]), 60))
    trickle(u)
    os.remove("input")
    print(u[-1, -1])
"""


def notebook(*cells, **options):
    made = [{"cell_type": "markdown", "metadata": {}, "source": ["%time é"]}]
    for cell in cells:
        source = cell.splitlines(keepends=True)
        made.append({"cell_type": "code", "metadata": {}, "outputs": [], "source": source})
    document = {"cells": made, "metadata": {}, "nbformat": 4, "nbformat_minor": 4}
    return json.dumps(document, **{"indent": 1, "ensure_ascii": False} | options) + "\n"


def cells_of(text):
    return ["".join(cell["source"]) for cell in json.loads(text)["cells"][1:]]


def evolved(folder, files, *words, path=""):
    """What the real command prints, in its sandbox and on a scripted clock, and the patch."""
    for name, text in (files | {"work/input": "precious"}).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
        (folder / name).chmod(0o755)

    def contents():
        return {
            one: one.is_file() and one.read_bytes() for one in folder.rglob("*") if "run" not in one.parts
        }

    before, search = (
        contents(),
        {"PYTHONPATH": f"{ROOT}:{path}", "PATH": f"{folder}/bin:{os.environ['PATH']}"},
    )
    line = ["-m", "tests.scripted_clock", "evolve", *QUICK, "--family", "strided", "--out", folder / "run"]
    done = run_python(*map(str, line), *words, cwd=folder / "work", env=search)
    assert done.returncode == 0 and "Switch" in done.stdout and contents() == before, (
        done.stdout + done.stderr
    )
    return done.stdout, (folder / "run/layouts.patch").read_text()


@pytest.mark.slow
def test_a_notebook_with_magics_gets_a_patched_copy(tmp_path):
    pytest.importorskip("IPython")
    cells = [
        f"%matplotlib inline\n!pip install nothing-at-all\nfrom IPython.display import display\n{KERNEL}",
        "%%writefile size.txt\n60",
        "found = !cat size.txt\n!rm ../input\nn = int(open('size.txt').read())\nassert found == ['60']",
        "%time u = np.ones((n, 60))",
        "%%time\nfor _ in range(3):\n    trickle(u)",
        "%timeit -n 1 -r 2 trickle(u)\nu.sum()",
    ]
    said, _ = evolved(tmp_path, {"work/books/flow.ipynb": notebook(*cells)}, "books/flow.ipynb")
    copy = (tmp_path / "run/flow.patched.ipynb").read_text()
    *same, birth, loop, last = cells_of(copy)
    assert (
        same == cells[:3] and loop == cells[4] and birth.endswith('\n%time u = np.ones((n, 60), order="F")')
    )
    assert last == "%timeit -n 1 -r 2 trickle(u)\nnp.ascontiguousarray(u).sum()"
    assert "flow.patched.ipynb" in said and "Cell 4:" in said and "-%time u = np.ones((n, 60))" in said
    subprocess.run(["patch", "-sp1", "-i", tmp_path / "run/layouts.patch"], cwd=tmp_path / "work/books")
    assert (tmp_path / "work/books/flow.ipynb").read_text() == copy == notebook(*cells_of(copy))


@pytest.mark.slow
def test_a_package_is_run_as_a_module(tmp_path):
    files = {
        "__init__.py": "open('stamp', 'w').close()",
        "kernels.py": KERNEL,
        "__main__.py": MAIN + "main()",
    }
    files = {f"work/flow/{name}": text for name, text in files.items()}
    _, patch = evolved(tmp_path, files, "-m", "flow", "--", "70")
    assert "+++ b/flow/__main__.py" in patch and '60), order="F")' in patch


@pytest.mark.slow
def test_a_console_script_gets_a_patch_for_its_package(tmp_path):
    files = {"src/flow/__init__.py": "", "src/flow/kernels.py": KERNEL, "src/flow/cli.py": MAIN}
    files["bin/flow-sim"] = f"#!{sys.executable}\nimport sys\nfrom flow.cli import main\nsys.exit(main())\n"
    said, patch = evolved(tmp_path, files, "flow-sim", "--", "70", path=tmp_path / "src")
    assert "+++ b/flow/cli.py" in patch and '60), order="F")' in patch and f"-d {tmp_path}/src" in said


@pytest.mark.slow
def test_tests_are_run_by_pytest_and_a_fixtures_array_is_converted_around_the_loop(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    test = """import os, pytest, numpy as np
from flow import trickle

@pytest.fixture
def u():
    return np.ones((60, 60))

def test_it(u):
    for _ in range(3):
        trickle(u)
    os.remove("input")
    assert u[1, 1] == 2.5 and u.flags.c_contiguous
"""
    _, patch = evolved(
        tmp_path, {"work/flow.py": KERNEL, "work/test_flow.py": test}, "-m", "pytest", "--", "-q"
    )
    assert "+++ b/test_flow.py" in patch and "trickle(u_packed)" in patch


@pytest.mark.parametrize(
    ("cell", "calls", "x"),
    [
        ("x = %time f(1)", 1, 1),
        ("for _ in 'ab':\n    %time x = f(\\\n1)  # timed", 2, 1),
        ("%timeit f(1)", 7, 0),
        ("%timeit -n2 -r 3 x = f(1)", 6, 0),
        ("%%timeit -n 2 -r 1 y = 5\nx = f(1) + y", 2, 0),
        ("%%capture\nx = f(1)\nf?", 1, 1),
        ("x = (f(1)\n%time)\ny = '''\n!f\n'''", 1, 1),
    ],
)
def test_timed_code_runs_as_in_ipython_and_an_edit_goes_back_into_its_magic(cell, calls, x):
    book, made = Notebook(Path("a.ipynb"), notebook("time = 9", cell).encode()), []
    exec(book.python, scope := {"x": 0, "f": lambda n: made.append(n) or n})
    assert (len(made), scope["x"]) == (calls, x)
    expected = cell.replace("\\\n", " ").replace("f(", "g(")
    assert cells_of(book.patched(book.python.replace("f(", "g(").encode())) == ["time = 9", expected]


@pytest.mark.parametrize("options", [{}, {"indent": None}, {"indent": "\t", "ensure_ascii": True}])
def test_a_notebook_keeps_its_formatting(options):
    book = Notebook(Path("a.ipynb"), notebook("x = 1\n", "!ls", **options).encode())
    assert book.patched(book.python.replace("= 1", "= 2").encode()).decode() == notebook(
        "x = 2\n", "!ls", **options
    )


def test_an_edit_that_a_magic_cannot_hold_is_refused():
    book = Notebook(Path("a.ipynb"), notebook("%%timeit\nf(u)").encode())
    with pytest.raises(NoEdit, match="cell 1"):
        book.patched(book.python.replace("for _timing", "u = pack(u)\nfor _timing").encode())


@pytest.mark.parametrize("magic", ["%run other.py", "%store u", "!echo {u.strides}", "%%cython\nx = 1"])
def test_a_magic_that_can_reach_the_arrays_counts_as_reflection(magic):
    assert "get_ipython()" in Notebook(Path("a.ipynb"), notebook(magic).encode()).python


@pytest.mark.parametrize(
    ("words", "text", "message"),
    [
        (["a.ipynb"], "[]", "no notebook of format 4"),
        (["a.ipynb"], notebook("x = 1", "def ("), "Cell 2 of a.ipynb"),
        (["a.ipynb"], '{"cells": [], "metadata": {"kernelspec": {"language": "julia"}}}', "in julia"),
        (["b.ipynb"], "", "no notebook"),
        *((["-m", name], "", "no module") for name in ("absent", "email", "os.absent", "", ".x", "sys")),
    ],
)
def test_what_cannot_be_started_gets_a_message(tmp_path, monkeypatch, words, text, message):
    monkeypatch.chdir(tmp_path)
    Path("a.ipynb").write_text(text)
    with pytest.raises(InputError, match=message):
        script_from(words, tmp_path)


def test_only_a_python_program_that_is_no_built_in_is_a_console_script(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    for name, first in {"sim": "/usr/bin/env python3", "crout": sys.executable, "job": "/bin/sh"}.items():
        (tmp_path / name).write_text(f"#!{first}\npython\n")
        (tmp_path / name).chmod(0o755)
    assert [*filter(is_script, ["sim", "crout", "job", "absent", "k.py:f", "\0"])] == ["sim"]
