"""Kernels as people write them get a patch that changes no answer, or an obstacle with its line."""

import subprocess
import sys
from collections import namedtuple
from itertools import count
from textwrap import dedent, indent
from threading import Thread

import numpy as np
import pytest
from numba import TypingError, njit, typed

import layoutevo as le
from layoutevo.handover.diff import unified_diff
from layoutevo.handover.edit import NoEdit
from layoutevo.handover.forms import KernelPatch, forms_for
from layoutevo.handover.kernels import KernelCall
from layoutevo.handover.loading import loaded
from layoutevo.program import Buffer
from tests.differential.comparing import EQUAL, REFUSED
from tests.differential.edits import run_edited_case
from tests.support import import_file

HEAD = "import numpy as np\nfrom numba import njit, prange\n\n\n"
TILES, SHAPE = "1,1,0,0/C", (9, 13)
_numbers = count()


def grid(seed=0, shape=SHAPE):
    return np.random.default_rng(seed).random(shape)


class Patched:
    """A file before and after `patch` has applied an edit to it. `form` counts from the simplest."""

    def __init__(self, folder, source, values, layouts, form=0, packs_itself=False, buffers=()):
        self.path = folder / f"edited_{next(_numbers)}.py"
        self.path.write_bytes(
            source if isinstance(source, bytes) else (HEAD + dedent(source).lstrip("\n")).encode()
        )
        self.old = import_file(self.path)
        buffers = {place: Buffer.of(values[place]) for place in layouts if place in values} | dict(buffers)
        plan = {place: le.Layout.parse(text, buffers[place].shape) for place, text in layouts.items()}
        arrays = [name for name, value in values.items() if isinstance(value, np.ndarray)]
        call = KernelCall(self.old.kernel, {place: place for place in plan}, arrays)
        self.patch = KernelPatch([*forms_for(plan)][form], [call], [values], plan, buffers, packs_itself)
        self.diff = unified_diff(self.patch.edit.files, folder)
        subprocess.run(["patch", "--binary", "-sp1"], input=self.diff, cwd=folder, check=True)
        self.text = self.path.read_bytes().decode("latin-1")

    @property
    def new(self):
        self.path = self.path.rename(self.path.with_stem(f"edited_{next(_numbers)}"))
        return import_file(self.path)

    def run(self, scope, values):
        usage, scope = self.patch.usages[0], scope | values
        exec(
            "\n".join([*usage.packing, f"returned = {usage.name}({usage.arguments})", *usage.unpacking]),
            scope,
        )
        return values[usage.returns] if usage.returns else scope["returned"]

    def assert_same(self, make):
        old, new = make(), make()
        expected, found = self.old.kernel(**old), self.run(vars(self.new), new)
        np.testing.assert_equal((found, new), (expected, old), err_msg=self.text)
        return expected, found


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, 1, 2, 3, 4, 6, 7])
def test_generated_kernels_give_the_same_bits_when_patched(seed):
    outcome, source = run_edited_case(seed)
    assert outcome.status == EQUAL and "kernel_packed" in source, f"{outcome.detail}\n{source}"


@pytest.mark.slow
def test_the_generated_kernels_catch_a_wrong_proof_of_signs(monkeypatch):
    monkeypatch.setattr("layoutevo.handover.signs._Sum.is_nonnegative", True)
    monkeypatch.setenv("NUMBA_BOUNDSCHECK", "1")
    assert any(run_edited_case(seed)[0].status not in (EQUAL, REFUSED) for seed in range(0, 12, 3))


ROWS = '''
@njit
def total(row, first):
    s = 0.0
    for j in range(first, len(row)):
        s += row[j - 1]  # starts at the end
    return s


@njit
def kernel(A, out):
    """Sums of rows."""
    for i, row in enumerate(A):
        # The row before counts twice.
        out[i] = total(row, 0) + 2 * total(A[i - 1], 1)
        row[0] = A[i, 1:].sum()
'''


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "form"), [(TILES, 0), ("skew=1-0/F", 1), ("F+3", 1), ("xor=1,0,1,2/C", 0)]
)
def test_rows_go_through_helpers_and_comments_stay(tmp_path, layout, form):
    patched = Patched(tmp_path, ROWS, {"A": grid(), "out": np.zeros(9)}, {"A": layout}, form)
    patched.assert_same(lambda: {"A": grid(1, (18, 5)), "out": np.zeros(18)})
    assert patched.text.count("# The row before counts twice.") == 2
    assert not [
        line for line in patched.diff.splitlines() if line.startswith(b"-") and not line.startswith(b"---")
    ]


def test_beside_a_skew_only_subscripts_that_cannot_be_negative_become_unsigned(tmp_path):
    source = """
    @njit
    def kernel(A, v):
        for i in range(1, A.shape[0]):
            A[i, 0] = v[i - 1] + 2 * v[i - 2]
    """
    patched = Patched(tmp_path, source, {"A": grid(), "v": grid()[0]}, {"A": "skew=1+0/F"})
    assert "v[np.uintp(i - 1)] + 2 * v[i - 2]" in patched.text
    patched.assert_same(lambda: {"A": grid(), "v": grid(1)[0]})


@pytest.mark.slow
@pytest.mark.parametrize(("layout", "form"), [("F", 1), ("C+3", 1), (TILES, 0)])
@pytest.mark.parametrize(
    "line", ["out[:] = A[s, t]", "out[:] = A[s][t]", "out[:] = len(A[s])", "out[:] = A[s].shape[0]"]
)
def test_a_slice_in_place_of_an_integer_is_refused(tmp_path, layout, form, line):
    def make(s=1, t=-2):
        return {"A": grid(0, (9, 9)), "s": s, "t": t, "out": np.zeros((9, 9))}

    patched = Patched(
        tmp_path, f"@njit\ndef kernel(A, s, t, out):\n    {line}\n", make(), {"A": layout}, form
    )
    patched.assert_same(make)
    slices = make(slice(None, None, -1), slice(None))
    patched.old.kernel(**slices)
    with pytest.raises(TypingError):
        patched.run(vars(patched.new), slices)


def test_a_test_for_negative_indices_stands_only_where_it_is_needed(tmp_path):
    source = """
    @njit
    def kernel(A, k):
        for j in range(1, A.shape[1]):
            A[0, j] = A[0, j - 1] + A[k, j - 2]
    """
    patched = Patched(tmp_path, source, {"A": grid(), "k": 0}, {"A": "C+4"}, form=1)
    assert "A[0, j] = A[0, j - 1] + A[k, from_start(j - 2, A_shape[1])]" in patched.text


@pytest.mark.parametrize(
    "line",
    [
        "out[0] = A.sum()",
        "out[0] = (2 * A[1:]).mean()",
        "A.ravel()[0] = 1",
        "out[0] = A.strides[0]",
        "kept = [A]",
        "out[0] = np.dot(A, A.T)[0, 0]",
        "A[1:, 3] = A[:-1, 3]",
        "B = A if out[0] else A[::-1]; out[0] = B.sum()",
        "return A[1:]",
        "return A * 2",
        "np.add(A, 1, A)",
        "out[0] = (lambda: A[0, 0])()",
    ],
)
@pytest.mark.parametrize("layout", ["F", TILES])
def test_a_use_that_is_not_known_to_be_safe_is_named_with_its_line(tmp_path, line, layout):
    source = f"@njit\ndef kernel(A, out):\n    A[0, 0] = 1\n    if out[1]:\n        {line}\n"
    with pytest.raises(NoEdit) as caught:
        Patched(tmp_path, source, {"A": grid(), "out": np.zeros(2)}, {"A": layout})
    assert caught.value.line.endswith(".py:9")


@pytest.mark.parametrize(
    "lines", ["A.T[1, 2] = 4", "A[1:][0, 0] += 1", "A.T.fill(0)", "B = A.T; A[0, 0] = 1; return B[0, 0]"]
)
def test_a_copy_of_tiles_never_stands_in_for_a_view_that_is_written(tmp_path, lines):
    with pytest.raises(NoEdit, match="kept as a view"):
        Patched(tmp_path, f"@njit\ndef kernel(A):\n    {lines}\n", {"A": grid()}, {"A": TILES})


@pytest.mark.slow
def test_fields_come_apart_in_a_parallel_kernel(tmp_path):
    """numba drops a store that goes through a namedtuple in a `prange`."""
    source = """
    @njit(parallel=True)
    def kernel(P):
        for i in prange(len(P)):
            p = P[i]
            p.x += p.v * P["m"][i]
    """

    def make():
        P = np.zeros(50, [("x", "f4"), ("name", "S5"), ("v", "f4"), ("m", "f8")])
        P["v"], P["m"], P["name"] = np.arange(50), 2, b"dust"
        return {"P": P}

    patched = Patched(tmp_path, source, make(), {"P": "C@x,v|m"})
    patched.assert_same(make)
    assert "P_x[p] += P_v[p] * P_m[i]" in patched.text and 'records["name"]' not in patched.text


@pytest.mark.slow
@pytest.mark.parametrize(("layout", "form"), [("F", 0), ("F+2", 1), (TILES, 0)])
def test_an_allocation_is_edited_in_place_and_returned_in_its_old_order(tmp_path, layout, form):
    source = """
    @njit
    def kernel(m, n):
        table = np.ones((m + 1, n), np.float32)
        for j in range(n):
            for i in range(m):
                table[i, j] = table[i - 1, j] + j
        return table
    """
    site = {"kernel:table": Buffer((9, 13), "float32", (0, 1), site="here:1")}
    patched = Patched(tmp_path, source, {"m": 8, "n": 13}, {"kernel:table": layout}, form, buffers=site)
    expected, found = patched.assert_same(lambda: {"m": 5, "n": 7})
    assert found.strides == expected.strides and "kernel_packed" not in patched.text


@pytest.mark.slow
def test_explicit_signatures_still_fix_the_scalars(tmp_path):
    source = """
    @njit("f4(f8[:, ::1], f4)")
    def kernel(A, scale):
        A[1, 2] = scale
        return A[1, 2] / 3
    """
    values = {"A": grid(), "scale": 0.1}
    with pytest.raises(NoEdit, match="signature of kernel fixes the order of A"):
        Patched(tmp_path, source, values, {"A": "F"})
    for packs_itself in (False, True):
        patched = Patched(tmp_path, source, values, {"A": TILES}, packs_itself=packs_itself)
        patched.assert_same(lambda: {"A": grid(), "scale": 0.1})


@pytest.mark.slow
def test_a_file_keeps_its_encoding_its_line_ends_and_its_tabs(tmp_path):
    source = "# coding: latin-1\r\nfrom numba import jit\r\n"
    source += "def slow(A):\r\n\tA[1, -2] += 1  # café\r\nkernel = jit(slow)"
    patched = Patched(tmp_path, source.encode("latin-1"), {"A": grid()}, {"A": TILES}, packs_itself=True)
    patched.assert_same(lambda: {"A": grid()})
    assert patched.text.count("café") == 2 and "\n" not in patched.text.replace("\r\n", "")
    assert patched.text.startswith("# coding: latin-1\r\n") and "\n " not in patched.text


@pytest.mark.slow
@pytest.mark.parametrize(("opening", "call"), [("import {0}", "{0}.bump"), ("from {0} import bump", "bump")])
def test_a_helper_in_another_file_is_edited_there(tmp_path, monkeypatch, opening, call):
    name = f"helpers_{next(_numbers)}"
    (tmp_path / f"{name}.py").write_text(f"{HEAD}@njit\ndef bump(B, j):\n    B[-1, j] += 1\n")
    monkeypatch.syspath_prepend(tmp_path)
    source = f"{opening}\n@njit\ndef kernel(A):\n    {call}(A, -3)\n".format(name)
    patched = Patched(tmp_path, source, {"A": grid()}, {"A": TILES})
    expected, unsaved = {"A": grid()}, {"A": grid()}
    patched.old.kernel(**expected)
    patched.run(loaded(patched.patch.editor)[patched.patch.editor.entries[0].function.source], unsaved)
    np.testing.assert_equal(unsaved, expected)
    del sys.modules[name]
    patched.assert_same(lambda: {"A": grid()})


Pair = namedtuple("Pair", "old new")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "places"),
    [(tuple, ("arrays[0]", "arrays[1]")), (Pair._make, ("arrays.new",)), (typed.List, ("arrays[*]",))],
)
def test_arrays_in_containers_take_other_strides(tmp_path, kind, places):
    source = (
        "@njit\ndef kernel(arrays):\n    old, new = arrays[0], arrays[1]\n    new[1, :] = old[2, :] + 1\n"
    )
    buffers = dict.fromkeys(places, Buffer.of(grid()))
    old, new = ({"arrays": kind([grid(0), grid(1)])} for _ in range(2))
    patched = Patched(tmp_path, source, new, dict.fromkeys(places, "F"), buffers=buffers)
    patched.old.kernel(**old)
    patched.run(vars(patched.new), new)
    np.testing.assert_equal([*new["arrays"]], [*old["arrays"]])


@pytest.fixture(scope="module")
def packing_by_itself(tmp_path_factory):
    source = """
    @njit(nogil=True)
    def kernel(A, B, counts, first, last, rounds):
        for _ in range(rounds):
            for j in range(first, last):
                counts[j] += 1
                for i in range(len(A)):
                    A[i, j] = 1 / B[i - 1, j]
        return A
    """
    values = {"A": grid(), "B": grid(), "counts": np.zeros(13), "first": 0, "last": 13, "rounds": 1}
    patched = Patched(
        tmp_path_factory.mktemp("itself"), source, values, {"A": TILES, "B": "F"}, packs_itself=True
    )
    return patched.old.kernel, patched.new


def with_a_zero(folder):
    B = grid(1)
    B[4, 6] = 0
    return grid(), B


def one_file_twice(folder):
    A = np.memmap(folder / str(next(_numbers)), float, "w+", shape=SHAPE)
    A[...] = grid()
    return A, np.memmap(A.filename, float, "r+", shape=SHAPE)


@pytest.mark.slow
@pytest.mark.parametrize(
    "make",
    [
        lambda folder: (grid(), grid(1)),
        lambda folder: (grid(),) * 2,
        lambda folder: (whole := grid(0, (10, 13)), whole[1:], whole[:-1])[1:],
        lambda folder: (grid(0, (0, 13)), grid(1, (0, 13))),
        with_a_zero,
        one_file_twice,
    ],
)
def test_a_kernel_that_packs_for_itself_does_what_it_did(packing_by_itself, tmp_path, make):
    def outcome(kernel):
        (A, B), counts = make(tmp_path), np.zeros(13)
        try:
            return np.shares_memory(kernel(A, B, counts, 0, 13, 2), A), A, B, counts
        except ZeroDivisionError:
            return "raised", A, B, counts

    old, new = packing_by_itself
    np.testing.assert_equal(outcome(new.kernel), outcome(old))
    assert new.kernel_packed.signatures


@pytest.mark.slow
def test_threads_and_other_kernels_may_still_call_it(packing_by_itself):
    kernel = packing_by_itself[1].kernel
    A, B, counts = np.full(SHAPE, np.nan), np.full(SHAPE, 2.0), np.zeros(13)
    caller = njit(nogil=True)(lambda A, B, counts, first, last: kernel(A, B, counts, first, last, 100_000))
    caller(A, B, counts, 0, 0)
    threads = [Thread(target=caller, args=(A, B, counts, *band)) for band in ((0, 6), (6, 13))]
    for step in (Thread.start, Thread.join):
        for thread in threads:
            step(thread)
    assert (A == 0.5).all() and (counts == 100_000).all()


def test_a_kernel_with_random_numbers_is_not_made_to_run_twice(tmp_path):
    source = "@njit\ndef kernel(A):\n    A[0, 0] = 1 / np.random.randint(2)\n"
    with pytest.raises(NoEdit, match="run again"):
        Patched(tmp_path, source, {"A": grid()}, {"A": "F"}, packs_itself=True)


@pytest.mark.slow
def test_a_kernel_that_packs_for_itself_takes_arguments_that_were_not_tuned(tmp_path):
    source = """
    @njit(cache=True)
    def kernel(A, out=None):
        A[0, 1] += 1
        if out is not None:
            out[0, 1] *= 3
    """
    patched = Patched(tmp_path, source, {"A": grid()}, {"A": "F"}, form=1, packs_itself=True)
    module = patched.new
    for make in (lambda: [grid()], lambda: [grid(0, (3, 4, 5))], lambda: [grid()] * 2):
        old, new = make(), make()
        patched.old.kernel(*old), module.kernel(*new)
        np.testing.assert_equal(new, old)
    assert module.kernel_packed.signatures
    with pytest.raises(Exception, match="transpose"):
        module.pack_A(grid(0, (3, 4, 5)))


@pytest.mark.slow
def test_an_update_of_a_row_wraps_and_rounds_as_it_did(tmp_path):
    source = "@njit\ndef kernel(A, v):\n    A[1] += v * v\n    A[2, :3] = 1, 2, 3\n"

    def make():
        return {"A": np.ones(SHAPE, np.int32), "v": np.full(13, 200, np.uint8)}

    Patched(tmp_path, source, make(), {"A": TILES}).assert_same(make)


@pytest.mark.slow
def test_odd_formatting_and_everyday_uses_are_edited(tmp_path):
    source = """
    from numba import *
    \f
    @njit
    def \\
      µ(B, j): B[-1, j] += 1; return B.shape[-1]

    @njit
    def kernel(A):
        out = np.zeros_like(A)
        B: np.ndarray = A
        m, n = B.shape
        for i in range(m - 1):
            row = A[i +
                    1]
            out[i, 0] = row[uint64(2)] + µ((B), i)
        line = out[1]
        line[:] = A[2]
        return out
    """
    patched = Patched(tmp_path, source.replace("\f", "\f#"), {"A": grid()}, {"A": TILES})
    expected, found = patched.assert_same(lambda: {"A": grid(1, (5, 6))})
    assert found.strides == expected.strides and "import njit as" not in patched.text


def test_shapes_are_written_as_an_author_would(tmp_path):
    source = "@njit\ndef kernel(A):\n    m, n = A.shape\n    return A[0, 1] / float(A.size) + A.shape[-1]\n"
    text = Patched(tmp_path, source, {"A": grid()}, {"A": "F"}, form=1).text
    assert "m, n = A.shape[1], A.shape[0]\n" in text
    assert "A[1, 0] / float(A.shape[1] * A.shape[0]) + A.shape[0]\n" in text


STEPS = "@njit\ndef add(A):\n    A[0, 0] += 2\n@njit\ndef times(A):\n    A[0, 0] *= 2\n"
CALLER = "@njit\ndef kernel(A):\n    step(A)\n"


@pytest.mark.parametrize(
    "source",
    [
        f"step = add if np.pi > 3 else times\n{CALLER}",
        f"if np.pi > 3:\n    step = njit(add.py_func)\n{CALLER}",
        f"def step(A): pass\nif np.pi > 3:\n    @njit\n    def step(A):\n        A[0, 0] = 1\n{CALLER}",
        f"def make(step):\n{indent(CALLER, '    ')}    return kernel\nkernel = make(add)\n",
    ],
)
def test_a_helper_that_is_chosen_when_the_program_runs_is_not_fixed_by_an_edit(tmp_path, source):
    with pytest.raises(NoEdit, match="step may stand for another function"):
        Patched(tmp_path, STEPS + source, {"A": grid()}, {"A": TILES})


@pytest.mark.slow
def test_each_closure_carries_its_own_second_entry(tmp_path):
    source = """
    def bump(A, by):
        A[1, 2] += by
    fast_bump = njit(bump)

    def make(by, releases=True):
        @njit(nogil=releases)
        def kernel(A):
            fast_bump(A, by)
        return kernel

    kernel = make(1)
    """
    patched = Patched(tmp_path, source, {"A": grid()}, {"A": TILES})
    module, A = patched.new, np.zeros(SHAPE)
    exec("\n".join(patched.patch.usages[0].lines), vars(module) | {"A": A, "kernel": module.make(5)})
    assert A[1, 2] == A.sum() == 5
    (unsaved,) = loaded(patched.patch.editor).values()
    patched.run(unsaved, {"A": A})
    assert A[1, 2] == 6 and unsaved["kernel_packed"].targetoptions["nogil"]


def test_a_kernel_that_checks_its_bounds_gets_no_padding(tmp_path):
    source = "@njit(boundscheck=True)\ndef kernel(A, j):\n    A[0, j] = 1\n"
    with pytest.raises(NoEdit, match="checks bounds"):
        Patched(tmp_path, source, {"A": grid(), "j": 0}, {"A": TILES})


def test_two_kernels_share_a_helper_that_allocates(tmp_path):
    helper = "@njit\ndef corner(n):\n    table = np.ones((n, n))\n    return table[0, 1]\n"
    callers = "".join(f"@njit\ndef {name}(n):\n    return corner(n)\n" for name in ("first", "second"))
    (path := tmp_path / "shared_helper.py").write_text(HEAD + helper + callers)
    module, buffers = import_file(path), {"table": Buffer((9, 9), "float64", (0, 1), site="here:1")}
    calls = [KernelCall(one, {"corner:table": "table"}) for one in (module.first, module.second)]
    plan = {"table": le.Layout.parse(TILES, (9, 9))}
    patch = KernelPatch(next(forms_for(plan)), calls, [{"n": 9}] * 2, plan, buffers)
    assert b"return table[table_at(0, 1)]" in patch.edit.files[path]


@pytest.mark.slow
@pytest.mark.parametrize("tuned", [1.0, np.ones(13)], ids=["number", "array"])
def test_a_kernel_that_packs_for_itself_takes_a_number_or_an_array(tmp_path, tuned):
    source = "@njit\ndef kernel(A, w):\n    A[0, 1] = 5\n    A[1, 1] = np.sum(w)\n"
    patched = Patched(tmp_path, source, {"A": grid(), "w": tuned}, {"A": "F"}, packs_itself=True)
    kernel = patched.new.kernel
    for make in (lambda A: (A, 2.0), lambda A: (A, A[0])):
        old, new = make(grid()), make(grid())
        patched.old.kernel(*old), kernel(*new)
        np.testing.assert_equal(new, old)


@pytest.mark.slow
def test_a_copy_with_a_signature_stands_after_the_helpers_that_it_calls(tmp_path):
    source = """
    def slow(A):
        return twice(A[0, 1])

    @njit
    def twice(x):
        return 2 * x

    kernel = njit("f8(f8[:, ::1])")(slow)
    """
    Patched(tmp_path, source, {"A": grid()}, {"A": TILES}).assert_same(lambda: {"A": grid()})


def test_a_copy_of_a_row_is_not_taken_before_a_helper_writes_to_it(tmp_path):
    source = "@njit\ndef mark(A):\n    A[1, 1] = 7\n    return 1\n"
    source += "@njit\ndef kernel(A):\n    return A[1] + mark(A)\n"
    with pytest.raises(NoEdit, match="may write to it"):
        Patched(tmp_path, source, {"A": grid()}, {"A": TILES})


@pytest.mark.slow
def test_an_allocation_never_loses_an_axis(tmp_path):
    source = "@njit\ndef kernel(A):\n    T = np.zeros_like(A)\n    T[0, 1] = 4\n    return T\n"
    site = {"kernel:T": Buffer(SHAPE, "float64", (0, 1), site="here:1")}
    reordered, padded = (
        Patched(tmp_path, source, {"A": grid()}, {"kernel:T": layout}, buffers=site)
        for layout in ("F", "F+2")
    )
    reordered.assert_same(lambda: {"A": grid(0, (3, 4, 5))})
    padded.assert_same(lambda: {"A": grid()})
    with pytest.raises(TypingError):
        padded.new.kernel(grid(0, (3, 4, 5)))


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["F", TILES])
def test_two_arrays_may_take_turns_by_a_condition(tmp_path, layout):
    source = """
    @njit
    def kernel(A, B):
        for step in range(3):
            old, new = (A, B) if step % 2 else (B, A)
            other = B if step else A
            new[1, -2] = old[1, -2] + other[0, 0]
    """

    def make():
        return {"A": grid(), "B": grid(1)}

    Patched(tmp_path, source, make(), dict.fromkeys("AB", layout)).assert_same(make)
