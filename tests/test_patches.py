"""How a script's patch is written. The oracle is the unpatched script, also on branches never taken."""

import ast
import contextlib
import difflib
import re
import sys
from types import SimpleNamespace

import numpy as np
import pytest

from layoutevo.handover.edit import NoEdit
from layoutevo.handover.source import PythonSource
from layoutevo.layout import Layout
from layoutevo.program import Buffer, known
from layoutevo.script import births
from layoutevo.script.editing import Editor
from layoutevo.script.flow.analysis import analyse
from layoutevo.script.flow.files import Files
from layoutevo.script.locations import homes_of
from layoutevo.script.patching import with_strides
from layoutevo.script.runs import Outcome, Script
from tests.generated_scripts import FAULTS, outcome
from tests.scripted import KERNELS, patched, run
from tests.support import ROOT

FIELD = "u = np.random.default_rng(0).random((9, 11)) ** 9\n"
LOOP = "for step in range(3):\n    trickle(u)\n"
SHOWN = "print(u.tolist())\n"
OTHERWISE = "if 'other' in sys.argv:\n    "


def added(body, layout="F", **modules):
    """The code that the patch adds, once it has changed nothing with or without the argument `other`."""
    files = {"main.py": KERNELS + body} | {f"{name}.py": text for name, text in modules.items()}
    edited = patched(files, layout)
    for words in ([], ["other"]):
        assert run(edited, *words) == run(files, *words)
    changes = difflib.ndiff(*("".join(one.values()).splitlines() for one in (files, edited)))
    lines = [line[1:].strip() for line in changes if line[0] == "+" and line[1:].strip()]
    assert sum(line.startswith("# ") and "faster" in line for line in lines) == 1
    return [line for line in lines if not line.startswith("#")]


@pytest.mark.parametrize(
    ("code", "edit"),
    [
        ("u = np.ones((9, 11))", 'u = np.ones((9, 11), order="F")'),
        ("u = np.arange(99.0).reshape(9, 11)", "u = np.asfortranarray(np.arange(99.0).reshape(9, 11))"),
        ("w = np.ones((9, 11))\nu = w[1:-1, 1:-1]", 'w = np.ones((9, 11), order="F")'),
        ("u = np.load('in.npy')", "u = np.asarray(np.load('in.npy'), order=\"F\")"),
        ("def make():\n    return np.eye(9)\nw = make()\nu = make()", "u = np.asfortranarray(make())"),
        ("def make():\n    a = np.eye(9)\n    return a\nu = make()", "a = np.asfortranarray(np.eye(9))"),
        ("u, w = (np.ones((9, n)) for n in (8, 9))", 'u, w = (np.ones((9, n), order="F") for n in (8, 9))'),
        (
            "from dataclasses import dataclass, field\n@dataclass\nclass S:\n"
            "    u: int = field(default_factory=lambda: np.eye(9))\nu = S().u",
            "u: int = field(default_factory=lambda: np.asfortranarray(np.eye(9)))",
        ),
    ],
)
def test_an_array_gets_its_order_where_it_is_made(code, edit):
    assert added(f"{code}\n{LOOP}{SHOWN}") == [edit]


@pytest.mark.parametrize(
    ("layout", "edit"),
    [
        ("axes=2,0,1", "u = np.ones((6, 9, 11)).transpose((1, 2, 0))"),
        ("C+16", "u = np.ones((9, 11, 6 + 16))[:, :, :-16]"),
    ],
)
def test_an_allocation_takes_any_strides_and_a_short_sum_needs_no_copy(layout, edit):
    noise = "u *= np.random.default_rng(0).random(u.shape) ** 9\n"
    assert added(f"u = np.ones((9, 11, 6))\n{noise}{LOOP}print(u.sum(2).tolist())\n", layout) == [edit]


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_numpy_adds_a_short_axis_in_one_order_and_a_longer_one_not(dtype):
    def rounds_alike(length, axis):
        values = np.random.default_rng(length).standard_normal((length, 70, 130)).astype(dtype) ** 9
        values[:, 0] = -0.0
        outermost = np.moveaxis(values, 0, axis)
        orders = outermost, outermost.copy("C"), outermost.copy("F"), np.pad(outermost, (0, 3))[:-3, :-3, :-3]
        return len({(one.sum(axis).tobytes(), one.mean(axis).tobytes()) for one in orders}) == 1

    limit = known.PAIRWISE_FROM
    assert all(rounds_alike(length, axis) for length in range(1, limit) for axis in range(3))
    assert not rounds_alike(limit, 2)


@pytest.mark.parametrize(
    ("use", "restored"),
    [
        ("np.save('out.npy', u)", "np.save('out.npy', np.ascontiguousarray(u))"),
        ("print(u[1:, ::2].sum(0).tolist())", "print(np.ascontiguousarray(u)[1:, ::2].sum(0).tolist())"),
        (
            "print(f'{np.mean(u * u)!r} {u.max()}')",
            "print(f'{np.mean(np.ascontiguousarray(u * u))!r} {u.max()}')",
        ),
        ("print(pickle.dumps({'u': u}))", "print(pickle.dumps({'u': np.ascontiguousarray(u)}))"),
    ],
)
def test_a_use_that_only_reads_gets_the_order_that_it_had(use, restored):
    assert added(f"{FIELD}{LOOP}{OTHERWISE}{use}\n")[1:] == [restored]


@pytest.mark.parametrize(
    "drawing",
    [
        "plt.imshow(u.T, origin='lower'); plt.colorbar(); plt.savefig('u.png')",
        "figure, (left, right) = plt.subplots(1, 2); left.imshow(u[::2]).set_data(u); right.plot(u[0])",
    ],
)
def test_drawing_costs_no_patch(drawing):
    files = {"main.py": f"{KERNELS}{FIELD}{LOOP}{OTHERWISE}import matplotlib.pyplot as plt; {drawing}\n"}
    assert "u = np.asfortranarray(" in patched(files)["main.py"]


@pytest.mark.parametrize(
    "code",
    [
        FIELD + OTHERWISE + "u.ravel()[::3] = 5",
        FIELD + OTHERWISE + "for field in (u,):\n        field.reshape(-1)[::3] = 5",
        FIELD + OTHERWISE + "np.random.default_rng(1).random(out=u)",
        FIELD + OTHERWISE + "print((u @ u.T).tolist())",
        FIELD + OTHERWISE + "print(f'{u.sum()=}')",
        FIELD + OTHERWISE + "import scipy.linalg; scipy.linalg.qr(u, overwrite_a=True)",
        FIELD + OTHERWISE + "print(pickle.dumps([u, (lambda: u)()]))",
        "flat = np.arange(99.0)\nu = flat.reshape(9, 11)",
        "grids = np.meshgrid(np.arange(9.0), np.arange(9.0))\nw, u = grids",
    ],
)
def test_any_other_use_or_an_alias_gets_a_conversion_around_the_loop(code):
    assert added(f"{code}\n{LOOP}{SHOWN}") == [
        "u_packed = np.asfortranarray(u)",
        "trickle(u_packed)",
        "u[...] = u_packed",
    ]


@pytest.mark.parametrize(
    "code",
    [
        "with open('in.pkl', 'rb') as file:\n    u = pickle.load(file)",
        "u = np.load('in.npy', mmap_mode='r+' if 'other' in sys.argv else None)",
        "u = np.load('in.npz')['u']",
    ],
)
def test_what_may_be_no_plain_array_is_tested_when_the_script_runs(code):
    assert added(f"{code}\n{LOOP}{SHOWN}")[:3] == [
        "u_packed = u",
        f"if type(u) is np.ndarray{' and u.flags.forc and u.flags.writeable' * ('pickle' in code)}:",
        "u_packed = np.asfortranarray(u)",
    ]


@pytest.mark.parametrize(
    "loop",
    [
        "u, time = state['u'], state[key]\nfor _ in range(3):\n    trickle(u)\n    time += 0.5",
        "for _ in range(3):\n    trickle(state['u'])\n    state['dt'] += 0.5",
    ],
)
def test_a_counter_in_a_checkpoint_costs_no_copy_in_each_step(loop):
    """In the file, `v` is the same array as `u`."""
    opening = "key = 'v' if 'other' in sys.argv else 'dt'\nstate = pickle.load(open('state.pkl', 'rb'))\n"
    lines = added(f"{opening}{loop}\nprint(state['v'].tolist(), state['dt'])\n")
    assert "np.isscalar(" in lines[1] and sum("[...]" in line for line in lines) == 1


def test_a_loop_keeps_its_swaps_its_exits_and_its_other_statements():
    body = '''\
def run(u, v):
\tfor step in range(5):
\t\tu[0] = step
\t\tblend(u, v)
\t\tu, v = v, u
\t\tif step == 1:
\t\t\tprint("""flat
  text""", flat.tolist())
\t\tif step == 2:
\t\t\tspoil()
\t\tif step == 3:
\t\t\treturn
def spoil():
\tflat[::5] = 3
\tif 'other' in sys.argv:
\t\traise KeyError
flat = np.arange(99.0)
first = flat.reshape(9, 11)
try:
\trun(first, first if 'other' in sys.argv else flat.copy().reshape(9, 11)[:])
finally:
\tprint(flat.tolist())
'''
    lines = added(body)
    assert {"u_packed[0] = step", "u_packed, v_packed = v_packed, u_packed", "u_packed[...] = u"} <= {*lines}
    assert "if not np.may_share_memory(u, v):" in lines and lines.count("finally:") == 2


RELAX = "def relax(a):\n    trickle(a)\n    return np.ones(11)\n"
BASE = "w = np.arange(99.0).reshape(9, 11)\n"
SKIPPED = "for step in range(3 * (not sys.argv[1:])):\n    trickle({})\n"
TRAPS = {
    "conjugate of real numbers": f"{BASE}u = w.conj()\n{LOOP}{OTHERWISE}print(w.tolist())",
    "no differences": f"{BASE}u = np.diff(w, 1 - len(sys.argv[1:]))\n{LOOP}print(w.tolist())",
    "written while saved": f"{FIELD}{RELAX}{LOOP}{OTHERWISE}np.savez('out.npz', u=u, error=relax(u))",
    "written while multiplied": f"{FIELD}{RELAX}{LOOP}{OTHERWISE}print((u @ relax(u)).tolist())",
    "product of arrays": f"import math\n{FIELD}{LOOP}{OTHERWISE}print(math.prod([u, u]).strides)",
    "array of exponents": "u = np.random.default_rng(0).random((9000, 4))\ntrickle(u)\n"
    f"{OTHERWISE}np.save('out.npy', u ** np.array([0.5, 2, -1, 3]).reshape(1, 4))",
    "repeated elements": f"{BASE}u, _ = np.broadcast_arrays(w[: 1 if sys.argv[1:] else 9], w)\n{LOOP}{SHOWN}",
    "read-only": f"{FIELD}{OTHERWISE}u.flags.writeable = False\n{SKIPPED.format('u')}",
    "alias in a class": "class G:\n    u = np.eye(9)\n    v = np.eye(9)\nG.u.ravel(), G.v.ravel()\n"
    f"{OTHERWISE}G.v = G.u\nblend(G.u, G.v)\nprint(G.v.tolist())",
    "alias under any key": "d = {}\nd['u'] = np.eye(9)\nd['v'] = np.eye(9)\nd['u'].ravel(), d['v'].ravel()\n"
    "for key in sys.argv[1:]:\n    d[key.replace('other', 'v')] = d['u']\n"
    "blend(d['u'], d['v'])\nprint(d['v'].tolist())",
    "popped key": f"{FIELD}u.ravel()\nd = dict(u=u)\n{OTHERWISE}d.pop('u')\n" + SKIPPED.format("d['u']"),
    "early return": "class A:\n    def __init__(self):\n        if sys.argv[1:]:\n            return\n"
    f"        self.u = np.eye(9)\n        self.u.ravel()\na = A()\n{SKIPPED.format('a.u')}",
    "used while it is made": "class A:\n    def __init__(self):\n        if sys.argv[1:]:\n"
    "            self.go(0)\n        self.u = np.eye(9)\n        self.u.ravel()\n"
    "    def go(self, n):\n        for _ in range(n):\n            trickle(self.u)\nA().go(3)",
    "printed in a tuple": f"{FIELD}u.ravel()\nclass A:\n    def __repr__(self):\n        return str(u)\n"
    f"a = A()\n{LOOP}    {OTHERWISE}    print('%s %s' % (a, 1))",
    "read by a factory": f"from dataclasses import dataclass, field\n{FIELD}u.ravel()\n@dataclass\nclass A:\n"
    f"    w: int = field(default_factory=lambda: u.copy())\n{LOOP}    {OTHERWISE}    print(A().w)",
    "given another shape": f"{FIELD}{LOOP}    {OTHERWISE}    u.shape = u.shape[::-1]\n{SHOWN}",
    "object with no attributes": f"class A:\n    pass\na = A()\n{FIELD}u.ravel()\n{LOOP}{SHOWN}",
    "np as a count": f"def mean(a, np):\n    return a.sum() / np\n{FIELD}{LOOP}{OTHERWISE}print(mean(u, 3))",
    "array of dicts": f"{FIELD}box = np.array([dict(), dict()])\nbox[0]['u'] = u\n{LOOP}"
    f"{OTHERWISE}print(box[0]['u'].strides)",
    "attribute in a template": FIELD + LOOP + OTHERWISE + "print('{0.strides}'.format(u))",
    "property under hasattr": "class A:\n    @property\n    def p(self):\n        print(u.strides)\n"
    f"{FIELD}{LOOP}{OTHERWISE}hasattr(A(), 'p')",
    "encoder": "import json\nclass E(json.JSONEncoder):\n    def default(_, a):\n        return a.strides\n"
    f"{FIELD}{LOOP}{OTHERWISE}print(json.dumps(u, cls=E))",
}


@pytest.mark.parametrize("layout", ["F", "C+16"])
@pytest.mark.parametrize("trap", TRAPS)
def test_a_branch_that_the_proof_skips_keeps_its_meaning(trap, layout):
    assert added(TRAPS[trap] + "\n", layout)


@pytest.mark.parametrize("use", ["row[0]", "np.isclose(a, a)[0, 0]"])
def test_what_numba_compiles_by_the_order_gets_the_order_that_it_had(use):
    """numba copies a contiguous global when it compiles, and refers to any other."""
    kernel = f"row = u[0]\n@njit\ndef peek(a):\n    return {use}\n"
    assert "trickle(u_packed)" in added(f"{FIELD}{kernel}{LOOP}{OTHERWISE}peek(u)\n")


def test_a_variable_that_may_have_no_value_is_converted_only_where_it_is_used():
    body = (
        f"if 'other' not in sys.argv:\n    {FIELD}    u.ravel()\n"
        "for step in range(3 * (not sys.argv[1:])):\n    trickle(u)\n"
    )
    assert (
        "    u_packed = np.asfortranarray(u)\n    trickle(" in patched({"main.py": KERNELS + body})["main.py"]
    )


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (FIELD + LOOP + OTHERWISE + "print(eval('u').strides)", "eval"),
        (FIELD + LOOP + OTHERWISE + "print(dir())", "dir"),
        (
            "from numpy.lib.stride_tricks import as_strided\nu = as_strided(np.eye(9))\n" + LOOP,
            "trickle(u)",
        ),
        (FIELD + LOOP + OTHERWISE + "print(globals()['u'].strides)", "globals"),
        (
            FIELD
            + "def run():\n    trickle(u)\nrun()\n"
            + OTHERWISE
            + "import threading; threading.Thread(target=u.fill)",
            "u.fill",
        ),
        (
            "@njit\ndef table():\n    t = np.ones((9, 9))\n    return t\nt = table()\n"
            "blend(t[:] + 0, (t := t))\n" + OTHERWISE + "t.ravel()[::3] = 0",
            "ravel",
        ),
        (
            "@njit\ndef first(a):\n    if a[0, 0] > 9:\n        return a.sum()\nfirst(np.ones((9, 9)))",
            "a.sum()",
        ),
    ],
)
def test_where_nothing_is_safe_there_is_no_patch_and_the_line_is_given(body, cause):
    with pytest.raises(NoEdit) as refusal:
        patched({"main.py": KERNELS + body})
    assert cause in (KERNELS + body).splitlines()[int(refusal.value.line.removeprefix("main.py:")) - 1]


@pytest.mark.parametrize(
    ("options", "is_blind"),
    [("'f8(f8[:, ::1])'", False), ("fastmath=True", False), ("'f8(f8[:, :])'", True), ("cache=True", True)],
)
def test_a_kernel_on_another_branch_gets_the_order_that_its_options_need(options, is_blind):
    corner = f"@njit({options})\ndef corner(a):\n    return a[0, 0]\n"
    assert ("trickle(u_packed)" in added(f"{corner}{FIELD}{LOOP}{OTHERWISE}corner(u)\n")) != is_blind


def test_a_fastmath_kernel_that_the_proof_runs_is_left_to_it():
    assert (
        "asfortranarray"
        in patched({"main.py": KERNELS.replace("@njit", "@njit(fastmath=True)") + FIELD + LOOP})["main.py"]
    )


@pytest.mark.parametrize(
    ("making", "edit"),
    [
        ("cuda.to_device(np.ones((9, 11)))", "cuda.to_device(np.asfortranarray(np.ones((9, 11))))"),
        ("cuda.device_array((9, 11))", 'cuda.device_array((9, 11), order="F")'),
        ("cp.asarray(np.ones((9, 11))) * 2", "cp.asfortranarray(cp.asarray(np.ones((9, 11))) * 2)"),
    ],
)
def test_an_array_on_a_gpu_gets_its_order_where_it_is_made(tmp_path, making, edit):
    (tmp_path / "main.py").write_text(
        "import cupy as cp\nimport numpy as np\nfrom numba import cuda\n@cuda.jit\ndef double(a):\n"
        "    i, j = cuda.grid(2)\n    a[i, j] *= 2 + cuda.threadIdx.x\n"
        f"u = {making}\ndouble[1, (9, 11)](u)\nprint(u.copy_to_host().sum(), cp.asnumpy(u)[0, 0])\n"
    )
    facts = analyse(Files(Script(tmp_path / "main.py")))
    ((array,),) = (arguments["a"].values for arguments in facts.bindings.values())
    editor, layouts = Editor(facts.files), {array.birthplace: Layout.parse("F", (9, 11))}
    births.edit_births(editor, births.checked(facts, layouts), layouts)
    (text,) = map(bytes.decode, editor.finished().files.values())
    assert f"u = {edit}\n" in text and "np.ascontiguousarray(u.copy_to_host()).sum()" in text


@pytest.mark.parametrize("use", ["print(t.max())", "t.ravel()[::3] = 0"])
def test_an_array_that_a_kernel_allocates_is_edited_there_unless_its_order_shows(tmp_path, use):
    main = tmp_path / "main.py"
    main.write_text(
        f"{KERNELS}@njit\ndef table(n):\n    t = np.ones((n, n + 1))\n    return t\nt = table(9)\n{use}\n"
    )
    buffers = {"t": Buffer((9, 10), "float64", (0, 1), site=f"{main}:{len(KERNELS.splitlines()) + 3}")}
    homes = homes_of(SimpleNamespace(steps=[]), Outcome(), Script(main), SimpleNamespace(arrays=buffers))
    with pytest.raises(NoEdit, match="ravel") if "ravel" in use else contextlib.nullcontext():
        edit = with_strides(homes, {"t": Layout.parse("F", (9, 10))}, buffers)
        assert b"    t = np.ones((n + 1, n)).T\n" in edit.files[main]


def test_a_module_that_only_another_branch_imports_is_followed():
    late = "def spoil(a):\n    a.ravel()[::3] = 0\n"
    assert "trickle(u_packed)" in added(
        f"{FIELD}{LOOP}{OTHERWISE}import late; late.spoil(u)\n{SHOWN}", late=late
    )


@pytest.mark.parametrize("line", ["a[0, 0] += 1", "a.ravel()[0] += 1"])
def test_a_librarys_kernel_is_read_but_never_edited(tmp_path, monkeypatch, line):
    (tmp_path / "installed.py").write_text(f"from numba import njit\n\n@njit\ndef bump(a):\n    {line}\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "installed", None), sys.modules.pop("installed")
    body = f"from installed import bump\n{FIELD}bump(u)\n{SHOWN}"
    with pytest.raises(NoEdit):
        added(body, "1,1,0/C")
    with pytest.raises(NoEdit, match="bump") if "ravel" in line else contextlib.nullcontext():
        assert added(body) == ["u = np.asfortranarray(np.random.default_rng(0).random((9, 11)) ** 9)"]


def test_records_are_packed_into_the_fields_that_the_kernel_uses():
    dust = (ROOT / "experiments/programs_to_patch/dust.py").read_text().replace("2_000_000, 400", "5, 3")
    dust = re.sub(r"\]\.(\w+)", r']["\1"]', dust).replace("default_rng()", "default_rng(0)")
    files = {"main.py": dust + "print(grains.tolist())\n"}
    edited = patched(files, "C@x|y|vx|vy|id|history")
    assert "drift_packed(*grains_packed, " in edited["main.py"] and run(edited) == run(files)
    assert edited["main.py"].count("\n") < dust.count("\n") + 48


@pytest.mark.parametrize("statement", ["import kernels", "from kernels import blend"])
def test_tiles_are_packed_around_the_loop_by_functions_beside_the_kernel(statement):
    call = "kernels.blend" if statement == "import kernels" else "blend"
    main = (
        f"import numpy as np\n{statement}\n{FIELD}v = u.copy()\nfor _ in range(3):\n"
        f"    {call}(u, v)\n    u, v = v, u\n"
    )
    files = {"main.py": main + SHOWN, "kernels.py": KERNELS}
    edited = patched(files, "1,1,0/C")
    assert f"    {call}_packed(u_packed, u.shape, v_packed, v.shape)\n" in edited["main.py"]
    assert run(edited) == run(files) and "layoutevo" not in "".join(edited.values())


def test_an_import_follows_the_settings_that_numpy_reads(tmp_path):
    text = "import os\nos.environ['X'] = '1'\nimport numpy as np  # é\nif 1: a = f('é', g(1,))\n"
    file = PythonSource(tmp_path / "main.py", text.encode())
    outer, inner = (node for node in ast.walk(file.tree) if isinstance(node, ast.Call))
    file.surround(outer, "pack(", ")"), file.add_argument(inner, "k=2"), file.add_import("import cupy")
    file.add_after(file.statement_of(outer), "b = a")
    assert file.edited().decode().splitlines()[2:] == [
        "import numpy as np  # é",
        "import cupy",
        "if 1: a = pack(f('é', g(1, k=2))); b = a",
    ]


@pytest.mark.slow
def test_generated_scripts_get_no_patch_or_one_that_changes_nothing():
    assert len({outcome(seed) for seed in range(25)}) == 3


@pytest.mark.parametrize("fault", FAULTS)
def test_generated_scripts_show_a_fault_in_the_analysis(fault):
    plant, seed = FAULTS[fault]
    assert outcome(seed) != "no patch"
    with plant, pytest.raises(AssertionError, match="differs"):
        outcome(seed)
