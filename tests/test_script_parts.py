"""The parts of a script's run that need no process: birthplaces, edits, and the comparing of outputs."""

import ast

import numpy as np
import pytest

from layoutevo.handover.source import PythonSource
from layoutevo.script.births import Births, Span
from layoutevo.script.order import use_of_order

OPENING = "import numpy as np\nfrom dataclasses import dataclass, field\n"
HELPER = "def make():\n    return np.ones((4, 4))\n"


def source_file(tmp_path, text):
    (tmp_path / "main.py").write_text(text)
    return PythonSource(tmp_path / "main.py")


@pytest.mark.parametrize(
    ("code", "birthplace"),
    [
        ("u = np.zeros((4, 4))", "np.zeros((4, 4))"),
        ("u = np.zeros((4, 4))\nu = u.astype('f4')", "u.astype('f4')"),
        ("u = np.arange(16.0).reshape(4, 4)", "np.arange(16.0).reshape(4, 4)"),
        ("u = np.ones((6, 6))\nwhole, u = u, u[1:-1, 1:-1]", "np.ones((6, 6))"),
        ("u, w = np.meshgrid([1, 2], [3, 4])", "u"),
        ("u = dict(a=dict(b=np.ones((3, 2)).T)['b'])['a']", "np.ones((3, 2)).T"),
        (HELPER + "u = make()", "np.ones((4, 4))"),
        (HELPER + "w = make()\nu = make() ", "make()"),
        (
            "@dataclass\nclass S:\n    u: int = field(default_factory=lambda: np.eye(3))\nu = S().u",
            "np.eye(3)",
        ),
        ("@(lambda _: lambda f: f)('--stencil')\ndef main():\n    return np.eye(3)\nu = main()", "np.eye(3)"),
        ("flat = np.ones(16)\nu = flat.reshape(4, 4)", "the kernel gets it reshaped, transposed or in part"),
        ("u = np.frombuffer(bytearray(128)).reshape(4, 4)", "it shares memory with another array or a file"),
        ("w, u = (np.ones(s) for s in (3, (2, 2)))", "u"),
        ("u = [np.ones(s) for s in (3, (2, 2))].pop()", "[np.ones(s) for s in (3, (2, 2))].pop()"),
    ],
)
def test_an_arrays_birthplace(tmp_path, code, birthplace):
    file, births, scope = source_file(tmp_path, OPENING + code), Births(()), {"__name__": __name__}
    exec(compile(births.instrumented(file.path.read_bytes(), "main.py"), "main.py", "exec"), scope)
    assert type(scope["u"]) is np.ndarray
    found = births.chain_of(scope["u"])
    found = found if isinstance(found, str) else births.birthplace(found)
    assert (file.text_of(file.node_at(found)) if isinstance(found, Span) else found) == birthplace


def test_an_import_follows_the_settings_that_numpy_reads(tmp_path):
    file = source_file(
        tmp_path, "import os\nos.environ['X'] = '1'\nimport numpy as np  # é\nif 1: a = f('é', g(1,))\n"
    )
    outer, inner = (node for node in ast.walk(file.tree) if isinstance(node, ast.Call))
    file.surround(outer, "pack(", ")"), file.add_argument(inner, "k=2"), file.add_import("import layouts")
    file.add_after(file.statement_of(outer), "b = a")
    assert file.edited().decode().splitlines()[2:] == [
        "import numpy as np  # é",
        "import layouts",
        "if 1: a = pack(f('é', g(1, k=2))); b = a",
    ]


@pytest.mark.parametrize(
    ("code", "depends"),
    [
        ("def clip(field):\n    field.reshape(-1)[0] = 1\nclip(u)", True),
        ("def run():\n    return u\nlast = run()\nnp.ravel(last[1:])", True),
        ("self.a, w = u, 1\nself.a.view('u4')", True),
        ("w = u.sum(axis=0)\nw.reshape(2, -1)", False),
    ],
)
def test_a_use_of_order_is_found_under_other_names(tmp_path, code, depends):
    assert bool(use_of_order({"u"}, [source_file(tmp_path, code)])) == depends
