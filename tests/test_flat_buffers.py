"""Flat buffers get their axes, and no guess changes an answer."""

import copy
import inspect
import pickle
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from numba import njit
from typer.testing import CliRunner

import layoutevo as le
from layoutevo.cli.app import app
from layoutevo.export.python import python_module
from layoutevo.measure.bench import Bench
from layoutevo.program.axes import number
from layoutevo.rewriting import applying
from layoutevo.rewriting.flat.finding import find_axes
from layoutevo.rewriting.flat.splitting import Prover
from layoutevo.rewriting.flat.writing import Writer
from tests import flat_kernels
from tests.flat_kernels import CASES, noise
from tests.flat_programs import compared
from tests.scripted_clock import in_f_order, simulate
from tests.support import import_file, made_up_result

QUICK = {"generations": 0, "budget": 3000, "progress": False}


def found(kernel, args, **stated):
    values = dict(zip(inspect.signature(kernel.py_func).parameters, args))
    roots = {name: one.ndim == 1 for name, one in values.items() if isinstance(one, np.ndarray)}
    return *find_axes(kernel, [values], roots, stated), values


def outputs_of(kernel, args):
    args = copy.deepcopy(args)
    return kernel(*args), args


@pytest.mark.parametrize(
    ("case", "extents", "subscript"),
    [
        ("rotate", {"pixels": ("len(image)",)}, "pixels[image.shape[1] - 1 - c, r]"),
        ("volume", {"volume": ("ny", "nx")}, "volume[z, y, x] += volume[z - 1, y, x]"),
        ("components", {"p": ("COMPONENTS",)}, "p[i, 1]"),
        ("pitch", {"A": ("pitch",)}, "already.\n            A[y, x] += A[y - 1, x]"),
        ("across", {"A": ("nx",), "B": ("nx",)}, "A[i + (j + 1) // nx, (j + 1) % nx]"),
        ("running", {"A": ("nx",), "out": ("ny",)}, "out[j, i] = A[i, j] + i"),
        ("helpers", {"u": ("nx",), "v": ("nx",)}, "old[i, j - 1] if j > 0"),
        ("halo", {"A": ("nx + 2",), "out": ("nx + 2",)}, "A[i, j + 1] + A[i - 1, j - 1]"),
        ("reshape", {"x": ("dims[1]",), "y": ("y.shape[1]",)}, "y[i, j] += x[i, j]"),
        ("ravel", {"A": ("n",)}, "cells[i, j] += A[i - 1, j]"),
    ],
)
def test_the_subscripts_give_the_axes_and_tie_them_to_arguments(case, extents, subscript):
    kernel, arguments = CASES[case]
    axes, obstacles, _ = found(kernel, arguments(24, 40))
    writer = Writer()
    writer.kernel(kernel, axes)
    assert (axes.extents, obstacles) == (extents, {})
    assert subscript in "".join(writer.copies)


@pytest.mark.slow
def test_generated_kernels_keep_their_answers_at_other_sizes_pitches_and_overlaps(tmp_path):
    assert sum(compared(seed, tmp_path) for seed in range(60)) > 200


def test_a_fault_in_the_proof_would_show(tmp_path, monkeypatch):
    monkeypatch.setattr(Prover, "needs", lambda prover, *goals: frozenset())
    with pytest.raises(AssertionError, match="flat_"):
        for seed in range(60):
            compared(seed, tmp_path)


@pytest.mark.parametrize(
    "use",
    [
        "A[:n] = 0",
        "x = A.sum()",
        "A += 1",
        "pair = (A, A)",
        "x = [A[k] for k in range(n)]",
        "if n: A = np.zeros(4)",
        "A[np.random.randint(3)] = 0",
        "return A, n",
        "A = A.reshape(int(A[0]), -1)",
    ],
)
def test_any_other_use_keeps_a_buffer_flat_and_names_its_line(use, tmp_path):
    head = "import numpy as np\nfrom numba import njit\n@njit\ndef kernel(A, n):\n"
    (tmp_path / "uses.py").write_text(f"{head}    for i in range(n): A[i * n] = 1\n    {use}\n")
    axes, obstacles, _ = found(import_file(tmp_path / "uses.py").kernel, (noise(64), 8))
    assert not axes.extents and obstacles["A"].line.endswith("uses.py:6")


def test_extents_from_a_file_run_no_code():
    names = {"A": np.ones(4), "n": 3, "print": print, "small": np.uint8(3), "items": [1]}
    texts = ["print(n)", "A.fill(0)", "n.real", "A[0]", "n ** n", "n // 0", "(", "small", "len(items)"]
    assert [number(text, names) for text in texts] == [None] * len(texts)


def result_for(case, text):
    """As if tuning had chosen this layout for each buffer with axes."""
    kernel, arguments = CASES[case]
    axes, _, values = found(kernel, arguments(24, 40))
    shapes = axes.shapes(axes.constants | values)
    plan = {name: le.Layout.parse(text, shape) for name, shape in shapes.items()}
    result = made_up_result(plan, kernel.__name__, "float64", tuple(values))
    return replace(result, calls=(replace(result.calls[0], axes=axes),))


@pytest.mark.slow
@pytest.mark.parametrize("case", [case for case in CASES if case not in ("rotate", "pitch", "halo")])
def test_wrap_gives_the_answers_at_other_sizes(case):
    (kernel, arguments), result = CASES[case], result_for(case, "F")
    tuned = result.wrap(kernel)
    for args in arguments(7, 5), arguments(3, 1):
        expected, packed = outputs_of(kernel, args), result.pack(*args)
        assert any(hasattr(one, "unpack") for one in packed)
        np.testing.assert_equal(outputs_of(tuned, args), expected)
        np.testing.assert_equal((np.array(tuned(*packed)), [*map(np.array, packed)]), expected)


@pytest.mark.slow
def test_wrap_gives_the_answers_where_the_axes_do_not_hold():
    kernel, result = flat_kernels.pitched, result_for("pitch", "1,1,0,0/C")
    tuned = pickle.loads(pickle.dumps(result.wrap(kernel)))
    # Another pitch; a longer buffer; a last row cut short; rows that overlap; no pitch at all
    for size, *others in (60, 4, 5, 12), (67, 4, 5, 12), (52, 4, 5, 12), (60, 9, 5, 6), (60, 4, 5, 0):
        args = noise(size), *others
        expected, packed = outputs_of(kernel, args), result.pack(noise(size), 4, 5, 4)[0]
        np.testing.assert_equal(outputs_of(tuned, args), expected)
        tuned(packed, *others)
        np.testing.assert_equal(np.array(packed), expected[1][0])
    ours, theirs = noise(120), noise(120)
    tuned(ours[::2], 4, 5, 12), kernel(theirs[::2], 4, 5, 12)
    np.testing.assert_equal(ours, theirs)


@pytest.mark.slow
def test_overlapping_buffers_see_each_others_writes():
    kernel = flat_kernels.across_rows
    tuned = result_for("across", "F").wrap(kernel)
    for shift in 0, 1, 6:
        ours, theirs = noise(50), noise(50)
        out = ours[shift : shift + 30]
        assert tuned(ours[:30], out, 6, 5) is out
        kernel(theirs[:30], theirs[shift : shift + 30], 6, 5)
        np.testing.assert_equal(ours, theirs)


@pytest.mark.slow
def test_a_kernel_whose_source_has_lost_its_axes_runs_untuned():
    @njit
    def pitched(A, width, height, pitch):
        A[1:] += A[0]

    args = noise(60), 4, 5, 12
    with pytest.warns(UserWarning, match="runs untuned.*needs it flat"):
        tuned = outputs_of(result_for("pitch", "F").wrap(pitched), args)
    np.testing.assert_equal(tuned, outputs_of(pitched, args))


def script_the_clock(patched, packing=1.0):
    really = Bench._sample

    def sample(bench, step, plan):
        really(bench, step, plan)
        return 0.25 if plan and in_f_order(plan.values()) else 1.0

    simulate(patched.setattr, plans_in_a_span=10)
    patched.setattr(applying, "REWRITERS", {})
    patched.setattr(Bench, "_sample", sample)
    patched.setattr(Bench, "packing_seconds", lambda bench, plan: (packing, packing))


def patched_module(result, folder):
    (folder / "flat_kernels.py").write_text(Path(flat_kernels.__file__).read_text())
    subprocess.run(["patch", "-p1"], input=result.patch, text=True, cwd=folder, check=True)
    return import_file(folder / "flat_kernels.py")


@pytest.mark.slow
def test_evolve_hands_over_a_patch_a_saved_result_and_an_export(tmp_path, monkeypatch):
    script_the_clock(monkeypatch)
    kernel, arguments = CASES["reshape"]
    result = le.evolve(kernel, arguments(24, 40), **QUICK)
    assert (result.verdict, result.axes) == ("switch", {"x": ("-1", "dims[1]")})
    assert {row.line for row in result.before.lines} == {
        f"flat_kernels.py:{kernel.py_func.__code__.co_firstlineno + 5}"
    }
    args = arguments(9, 7)
    expected = outputs_of(kernel, args)
    variables = vars(patched_module(result, tmp_path)) | dict(zip(("x", "y", "dims"), copy.deepcopy(args)))
    exec("\n".join(result.offered_edit.usage), variables)
    np.testing.assert_equal(variables["y"], expected[1][1])
    result.save(tmp_path / "result.json")
    (tmp_path / "layouts.py").write_text(python_module(result))
    for tuned in le.load(tmp_path / "result.json"), import_file(tmp_path / "layouts.py"):
        np.testing.assert_equal(outputs_of(tuned.wrap(kernel), args), expected)


@pytest.mark.slow
def test_a_patched_kernel_packs_for_itself_only_where_the_axes_hold(tmp_path, monkeypatch):
    script_the_clock(monkeypatch, packing=0.001)
    kernel, arguments = CASES["pitch"]
    result = le.evolve(kernel, arguments(24, 40), **QUICK)
    assert result.offered_edit.with_packing
    edited = patched_module(result, tmp_path).pitched
    for size, *others in (60, 4, 5, 12), (67, 4, 5, 12), (60, 9, 5, 6), (60, 4, 5, 0):
        np.testing.assert_equal(*(outputs_of(one, (noise(size), *others)) for one in (edited, kernel)))


@njit
def gathering(A, order, n):
    total = 0.0
    for k in order:
        total += A[k]
    return total


@njit
def slicing(A, n):
    for j in range(n):
        A[j::n] += j


DOWN_THE_COLUMNS = np.arange(200 * 200).reshape(200, 200).T.ravel()


@pytest.mark.slow
def test_the_trace_gives_the_axes_that_the_subscripts_hide():
    result = le.evolve(gathering, (noise(200 * 200), DOWN_THE_COLUMNS, 200), machine="zen3", **QUICK)
    assert result.axes == {"A": ("-1", "n")}


@pytest.mark.slow
def test_a_buffer_with_long_strides_and_no_axes_leaves_the_verdict_undecided():
    result = le.evolve(slicing, (noise(200 * 200), 200), **QUICK)
    assert result.verdict == "undecided"
    assert "A is flat and is walked 200 elements at a time" in result.sentence
    assert "`A[j::n]` needs it flat" in result.sentence


def test_stated_axes_are_tied_to_arguments_or_refused():
    args = noise(200 * 200), DOWN_THE_COLUMNS, 200
    assert found(gathering, args, A=("200", "200"))[0].extents == {"A": ("n",)}
    assert found(gathering, args, A=("-1", "n // 2", "4"))[0].extents == {"A": ("n // 2", "4")}
    for axes in {"A": (7, 7)}, {"A": "n, m"}, {"A": 200}, {"B": (2, 2)}, {"A": (1, 0)}, "A":
        with pytest.raises(le.InputError, match=r"axes|flat buffer"):
            le.explain(gathering, args, axes=axes)


@pytest.mark.slow
def test_explain_counts_for_stated_axes_on_the_lines_as_written(tmp_path):
    source = "import numpy as np\nfrom numba import njit\n" + inspect.getsource(gathering.py_func)
    inputs = "def inputs():\n    return np.ones(4096), np.arange(4096).reshape(64, 64).T.ravel(), 64\n"
    (tmp_path / "walk.py").write_text(source + inputs)
    words = [f"{tmp_path}/walk.py:gathering", "--axes", "A=n,n", "--machine", "zen3", "--in-place", "--json"]
    done = CliRunner().invoke(app, ["explain", *words, "--layout", "A: F"])
    assert done.exit_code == 0, done.output
    assert (
        '"walk.py:7"' in done.output and '"stride": 8' in done.output and '"stride": 512' not in done.output
    )
