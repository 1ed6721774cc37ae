"""Plain NumPy code: what is seen of it, which arrays may change, and its patches. NumPy is the oracle."""

import itertools
import json
import subprocess
import sys
from operator import mul, truediv
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from typer.testing import CliRunner

import layoutevo as le
from layoutevo.backends.numpy.blindness.summary import Summary, summary_of
from layoutevo.backends.numpy.blindness.values import Reordered
from layoutevo.backends.numpy.tape import Tape
from layoutevo.backends.numpy.watching import watch_numpy
from layoutevo.cli.app import app
from layoutevo.handover.edit import NoEdit
from layoutevo.measure.bench import Bench
from layoutevo.program import known
from layoutevo.simulate.numpy import Operand, _pass
from tests import scripted_clock
from tests.generated_scripts import outcome
from tests.scripted import lines_patched, run
from tests.support import run_python

PLANES = "axes=2,0,1"
QUICK = {"generations": 0, "budget": 3000}


def picture(shape=(40, 50, 3)):
    return np.random.default_rng(0).random(shape) ** 9


def chroma(frame):
    return frame.max(axis=2) - frame.min(axis=2)


def totals(frame):
    return (frame * frame).sum(axis=0).sum(axis=0)


def in_planes(layouts):
    return all(str(one) == PLANES for one in layouts)


@pytest.fixture
def planes_gain(monkeypatch):
    """Outputs are still checked, but the times are made up."""
    really = Bench._sample

    def sample(bench, step, plan):
        really(bench, step, plan)
        return 0.5 if plan and in_planes(plan.values()) else 1.0

    scripted_clock.simulate(
        monkeypatch.setattr, lambda plan: 0.5 if plan and in_planes(plan.values()) else 1, 10
    )
    monkeypatch.setattr(Bench, "_sample", sample)


@pytest.mark.parametrize("seed", range(20))
def test_the_model_walks_the_axes_in_the_order_that_numpy_gives_a_result(seed):
    rng, shape = np.random.default_rng(seed), np.array([3, 4, 5, 6])
    operands = []
    for order in (rng.permutation(4), rng.permutation(4) if seed % 2 else None):
        order = (
            operands and order is None and np.argsort(operands[0].strides)[::-1] if order is None else order
        )
        operands.append(np.ones(shape[order]).transpose(np.argsort(order)))
    operands[1] = operands[1][:, :1] if seed % 3 else operands[1]
    walk = _pass(tuple(Operand(one.shape, one.strides, 8) for one in operands), True, ())
    assert walk.order == tuple(np.argsort((operands[0] + operands[1]).strides)[::-1])


def test_any_view_of_an_array_is_found_again_in_another_layout():
    tape, whole, rng = Tape(), picture((12, 13, 5)), np.random.default_rng(0)
    tape.add_source(whole)
    other = np.asfortranarray(whole)
    for _ in range(100):
        index = tuple(
            [slice(1, None), slice(None, None, -2), 2, slice(2, 4)][n] for n in rng.integers(4, size=3)
        )
        view = np.atleast_1d(whole[(*index, ...)]).T[..., None]
        part = tape.part_of(view)
        again = np.lib.stride_tricks.as_strided(
            other[tuple(slice(n, None) for n in part.start)], part.shape, part.strides(other.strides)
        )
        assert np.array_equal(again, view)
    assert not tape.part_of(whole.reshape(-1)) and not tape.part_of(whole.copy())


def test_watching_changes_nothing_and_does_nothing_twice():
    def work(a, rng):
        np.add(a, 1, a)
        np.multiply(a, 2, out=a)
        a[a > 3] += rng.random()
        np.nan_to_num(a, copy=False)
        a[1:] = a[:-1] * next(counter)
        a.sort(axis=0)
        return a

    counter, tape = itertools.count(2), Tape()
    with watch_numpy(tape, lambda file: file == __file__):
        watched = work(picture(), np.random.default_rng(0))
    counter = itertools.count(2)
    assert np.array_equal(watched, work(picture(), np.random.default_rng(0))) and len(tape.entries) >= 2


def test_a_temporary_is_told_from_a_like_argument_and_a_new_axis_loses_no_operation():
    def scaled(first, second):
        return first * second[..., 0, np.newaxis]

    def work(a, b):
        return scaled(a / 2, b)

    with watch_numpy(tape := Tape(), lambda file: file == __file__):
        work(picture(), picture() + 1)
    halving, product = [one.operation for one in tape.entries if one.function in (truediv, mul)]
    assert product.operands[0].slot == halving.result


def in_a_comprehension(frame):
    return [(frame * gain).max(axis=2) for gain in range(1, 6)]


def test_a_comprehension_counts_with_all_its_turns():
    frame = picture()
    profile = le.explain(in_a_comprehension, (frame,))
    assert profile.causes[0].kind == "short inner loops"
    assert sum(row.accesses for row in profile.lines) == 5 * 2 * frame.size


def over_three_lines(first, second):
    return np.minimum(
        first.max(axis=2),
        second.max(axis=2),
    )


def test_a_statement_over_several_lines_has_one_cause():
    profile = le.explain(over_three_lines, (picture(), picture() + 1))
    assert len({row.line for row in profile.lines}) > 1 and len(profile.causes) == 1


# fmt: off
def after_a_semicolon(frame):
    double = frame * 2; return double.max(axis=2)  # noqa: E702


def after_a_test(frame):
    if frame.ndim > 2: return (frame * 2).max(axis=2)  # noqa: E701


def after_a_loop_head(frame):
    for _ in range(3): top = (frame * 2).max(axis=2)  # noqa: E701
    return top


def after_its_def(frame): return (frame * 2).max(axis=2)
# fmt: on


def in_a_case(frame):
    match frame.ndim:
        case 3:
            return (frame * 2).max(axis=2)


@pytest.mark.parametrize(
    "function", [after_a_semicolon, after_a_test, after_a_loop_head, after_its_def, in_a_case]
)
def test_every_statement_is_followed_wherever_it_stands(function):
    assert le.explain(function, (picture(),)).causes[0].kind == "short inner loops"
    planes = np.ascontiguousarray(picture().transpose(2, 0, 1)).transpose(1, 2, 0)
    assert le.explain(function, (planes,)).causes[0].kind == "contiguous operands"


def test_a_cross_product_steps_from_vector_to_vector():
    def normals(frame):
        return np.cross(frame, frame[::-1], axis=-1)

    before, after = (le.explain(normals, (picture(),), layout=one) for one in (None, PLANES))
    assert before.causes[0].kind == "strided operands" != after.causes[0].kind


def test_a_scalar_type_is_known_under_each_of_its_aliases():
    assert [*map(known.numpy_name, (np.single, np.float32, np.intc))] == ["float32", "float32", "int32"]


def test_explain_names_the_short_inner_loop_and_not_once_it_is_cured():
    def scaled(frame):
        return frame - np.array([0.4, 0.5, 0.6])

    before, after = (le.explain(scaled, (picture(),), layout=one) for one in (None, PLANES))
    assert [(row.array, row.inner_loop) for row in before.lines] == [("frame", 3)]
    assert [row.inner_loop for row in after.lines] == [2000]
    assert before.causes[0].kind == "short inner loops" != after.causes[0].kind


@pytest.mark.slow
def test_a_plain_function_gets_plain_arrays_with_other_strides(planes_gain, tmp_path):
    frame = picture()
    result = le.evolve(chroma, (frame,), out=tmp_path / "run", **QUICK)
    assert (result.verdict, str(result.layouts["frame"])) == ("switch", PLANES)
    assert np.array_equal(frame, picture()) and frame.flags.c_contiguous
    (packed,) = le.load(tmp_path / "run").pack(larger := picture((7, 9, 3)))
    assert type(packed) is np.ndarray and packed[..., 0].flags.c_contiguous
    assert np.array_equal(result.wrap(chroma)(packed), chroma(larger))
    assert result.wrap(chroma)(larger).strides == chroma(larger).strides
    assert (
        result.pack(longer := picture((7, 9, 30)))[0] is longer
    )  # a sum along that axis would round otherwise


@pytest.mark.slow
def test_a_sum_keeps_its_order_unless_rounding_is_allowed(planes_gain):
    kept = le.evolve(totals, (picture(),), **QUICK)
    planes = np.ascontiguousarray(picture().transpose(2, 0, 1)).transpose(1, 2, 0)
    difference = abs(totals(planes) - totals(picture())).max() / totals(picture()).max()
    assert kept.verdict == "undecided" and not kept.recommended.plan and difference
    assert all(words in " ".join(kept.notes) for words in ("2.00×", f"{difference:.1e}", "--allow-rounding"))
    allowed = le.evolve(totals, (picture(),), allow_rounding=True, **QUICK)
    assert allowed.verdict == "switch" and f"{difference:.1e}" in " ".join(allowed.notes)


KEPT = []


def through_a_view(a):
    flat = a.ravel()
    flat[0] = 1


def kept_for_later(a):
    KEPT.append(a * 2)


def in_a_list(a):
    found = []
    other = found
    other.append(a.T)
    return found[0].tobytes("A")


def from_a_scalar(a):
    total = np.float64(0)
    total += a
    return total.sum()


def by_an_inner_function(a):
    def inner():
        return b.strides

    b = a + 1
    return inner()


def on_a_rare_branch(a, rare=False):
    rare = rare or a.max() > 2
    return a.mean() if rare else 0


def by_a_crossing_row(a):
    a[5, :] = a[:, 2]


def by_interleaving(a):
    np.exp(a[..., 0], out=a[..., 1])


@pytest.mark.parametrize(
    "function",
    [
        *(through_a_view, kept_for_later, in_a_list, from_a_scalar, by_an_inner_function, on_a_rare_branch),
        *(by_a_crossing_row, by_interleaving),
    ],
)
def test_a_function_that_could_see_the_order_is_not_blind(function):
    assert summary_of(function, [Reordered()], {}).obstacles


def test_a_branch_that_constants_rule_out_does_not_count():
    def either(a, mode="max"):
        if mode == "max":
            return np.maximum(a.copy().sum(), (a * 2).reshape(-1) + 1)
        return a.sum()

    assert not summary_of(either, [Reordered()], {}).obstacles


OPENING = "import numpy as np\nu = np.random.default_rng(0).random((9, 11, 3)) ** 9\nv = u.max(axis=2)\n"


def added(edited, files):
    return [
        line for line in edited["main.py"].splitlines() if line not in files["main.py"] and "#" not in line
    ]


def test_only_a_long_sum_gets_a_copy_and_only_without_rounding():
    files = {"main.py": OPENING + "print(np.linalg.norm(u - 0.5, axis=-1).tolist())\nprint(u.sum())\n"}
    edited = lines_patched(files, PLANES)
    assert added(edited, files)[1:] == ["print(np.ascontiguousarray(u).sum())"] and run(edited) == run(files)
    assert len(added(lines_patched(files, PLANES, may_round=True), files)) == 1


@pytest.mark.parametrize(
    ("line", "is_patched"),
    [
        ("u[5, :9, 0] = u[:, 2, 0]", False),
        ("row, column = u[5, :9, 0], u[:, 2, 0]; row[:] = column", False),
        ("np.exp(u[..., 0], out=u[..., 1])", False),
        ("w = u + 1j; w[..., 0] *= w[..., 1]", False),
        ("u = np.fmax(np.round(u - 0.5), 0.0)", False),
        ("u[0, :, 0] = u[1, :, 2]; u[0], u[1] = u[1], u[0]; u[:, 0, 1] = u[::-1, 1, 1]", True),
        ("u[..., 0] *= u[..., 1]; np.exp(u, out=u); u[5, :9, 0] = u[:, 2, 0] * 2", True),
    ],
)
def test_an_output_among_its_inputs_counts_as_blind_only_where_numpy_treats_all_orders_alike(
    line, is_patched
):
    files = {"main.py": f"{OPENING}{line}\nprint(u.tolist())\n"}
    if is_patched:
        assert run(lines_patched(files, "F")) == run(files)
    else:
        with pytest.raises(NoEdit, match=r"main\.py:4"):
            lines_patched(files, "F")


@pytest.mark.parametrize("source", ["np.load(name)", "np.load('in.npz')['u']"])
def test_an_array_from_a_file_is_converted_if_it_has_the_axes(source):
    main = f"import sys, numpy as np\nname = sys.argv[-1].replace('main.py', 'in.npy')\nu = {source}\n"
    files = {"main.py": main + "if name == 'in.npy':\n    print((u * 2).max(axis=0).tolist())\n"}
    edited = lines_patched(files, "C+8")
    assert "== 2:" in edited["main.py"] and all(run(edited, *w) == run(files, *w) for w in ([], ["in.npz"]))


@pytest.mark.parametrize(
    ("shape", "axis", "is_patched"),
    [("3", "-1", True), ("n", "-1", False), ("3", "n - 1", False), ("n, 4", "2", False)],
)
def test_a_librarys_short_sum_counts_only_if_it_is_short_on_every_branch(shape, axis, is_patched):
    main = f"""import os, sys, numpy as np
sys.path.insert(0, os.path.abspath("site-packages"))
import shelf
n = 4 - len(sys.argv)
u = np.random.default_rng(0).random((9, 11, {shape}))
print(shelf.lengths(u * 2, {axis}).max())
"""
    files = {
        "main.py": main,
        "site-packages/shelf.py": "def lengths(a, axis):\n    return (a * a)[..., 1:].sum(axis)\n",
    }
    if is_patched:
        assert run(lines_patched(files, "F")) == run(files)
    else:
        with pytest.raises(NoEdit, match=r"rounds by the order of memory \(shelf.py:2\)"):
            lines_patched(files, "F")


@pytest.mark.slow
def test_generated_scripts_without_kernels_get_no_patch_or_one_that_changes_nothing():
    assert len({outcome(seed, has_kernels=False) for seed in range(30)}) == 2


@pytest.mark.parametrize(
    ("fault", "seed"),
    [
        (mock.patch.object(known, "adds_in_turn", lambda *_: True), 62),
        (mock.patch.object(Summary, "obstacle", lambda *_: None), 70),
    ],
)
def test_generated_scripts_without_kernels_show_a_fault_in_the_analysis(fault, seed):
    outcome(seed, has_kernels=False)
    with fault, pytest.raises(AssertionError, match="differs"):
        outcome(seed, has_kernels=False)


@pytest.fixture
def command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.setattr("layoutevo.backends.numpy.replay._COLD_SHARE", 0)

    def invoke(text, *words):
        Path("main.py").write_text(text)
        done = CliRunner().invoke(
            app, [words[0], "main.py", "--json", "--in-place", *words[1:]], catch_exceptions=False
        )
        assert done.exit_code == 0, done.output
        return json.loads(done.stdout)

    return invoke


FRAMES = """import numpy as np
frame = np.random.default_rng(0).random((40, 50, 3)) ** 9
for exposure in range(3):
    chroma = frame.max(axis=2) - frame.min(axis=2) * exposure
"""
MIXED = """import numpy as np
from numba import njit

@njit
def relax(f):
    for i in range(f.shape[0]):
        f[i, 0, 0] = f[i, 1, 2] + i

f = np.ones((40, 50, 6))
for _ in range(3):
    relax(f)
    for q in range(6):
        f[:, :, q] = np.roll(f[:, :, q], 1, axis=q % 2)
    density = f.sum(2)
print(density[:, 1].tolist())
"""


def evolved(command, monkeypatch, text, *words):
    scripted_clock.install(monkeypatch.setattr, in_planes)
    scripted_clock.simulate(
        monkeypatch.setattr, lambda plan: 0.5 if plan and in_planes(plan.values()) else 1, 10
    )
    return command(text, "evolve", *scripted_clock.QUICK, "--out", "run", *words)


def printed_when_patched(result):
    original = run_python("main.py").stdout
    subprocess.run(["patch", "-s", "-p1", "-i", result["patch"]], check=True)
    return original, run_python("main.py").stdout


@pytest.mark.slow
def test_a_script_without_numba_gets_a_patch_that_keeps_its_sums(command, monkeypatch):
    result = evolved(
        command, monkeypatch, FRAMES + "print(chroma.tolist(), frame.sum(axis=(0, 1)).tolist())\n"
    )
    assert (result["verdict"], result["layouts"]) == ("switch", {"frame": PLANES})
    original, patched = printed_when_patched(result)
    assert original == patched != "" and "ascontiguousarray(frame).sum" in Path("main.py").read_text()


@pytest.mark.slow
def test_rounding_is_written_and_proved_only_if_it_is_allowed(command, monkeypatch):
    text = FRAMES + "total = frame.sum(axis=(0, 1))\nprint(total.tolist())\nnp.save('total.npy', total)\n"
    result = evolved(command, monkeypatch, text, "--allow-rounding")
    original, patched = printed_when_patched(result)
    assert original != patched and np.allclose(json.loads(original), json.loads(patched), rtol=1e-13)
    assert "may now round otherwise" in " ".join(result["notes"])


@pytest.mark.slow
def test_a_kernel_and_numpy_lines_are_timed_together(command, monkeypatch):
    monkeypatch.setattr("layoutevo.script.numpy_lines._LEAST_ELEMENTS", 0)
    monkeypatch.setattr("layoutevo.script.numpy_lines._LEAST_SHARE", 0)
    result = evolved(command, monkeypatch, MIXED, "--family", "strided", "--keep-loops")
    original, patched = printed_when_patched(result)
    assert original == patched and "np.ones((6, 40, 50)).transpose((1, 2, 0))" in Path("main.py").read_text()
    assert "a kernel uses it too" in " ".join(le.load("run/numpy").notes)


def test_explain_shows_a_scripts_numpy_lines_with_their_counts(command):
    lines = command(FRAMES, "explain")["lines"]
    assert [(row["line"], row["inner_loop"]) for row in lines] == [("main.py:4", 3)]
    assert lines[0]["accesses"] == 3 * (2 * 6000 + 3 * 2000)
