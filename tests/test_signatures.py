"""The contiguous signature that is added beside one of any strides. The unpatched file is the oracle."""

import itertools

import numpy as np
import pytest
from numba import njit

from layoutevo.packed.clones import Clones
from layoutevo.program.rewrite import RewriteKind
from layoutevo.rewriting import applying
from tests.test_rewriting import module_at

HEAD = "import numba as nb\nimport numpy as np\nfrom numba import f4, f8, njit, types, void\n\n"
BODY = "def scale(A, w):\n    for i in range(len(A)):\n        A[i, 0] *= w[i]\n"
SIGNATURE = "void(f8[:, :], f8[:])"


def survey(kernel, *args):
    values = dict(zip(kernel.py_func.__code__.co_varnames, args))
    return applying.survey(kernel, values, Clones(kernel), [RewriteKind.SIGNATURE])


def patched(tmp_path, text, *args, name="scale"):
    """The module before and after, the new text, and the rewritten kernel that tuning would time."""
    old = module_at(tmp_path / "old.py", HEAD + text)
    (allele,) = survey(getattr(old, name), *args).alleles
    done = applying.rewritten([getattr(old, name)], (allele.rewrite,))
    assert not done.obstacle
    new_text = done.files[tmp_path / "old.py"].decode()
    new = module_at(tmp_path / "new.py", new_text)
    assert getattr(new, name).nopython_signatures == [*done.kernels[0].declared]
    return old, new, new_text


def layouts_of(kernel):
    return ["".join(getattr(kind, "layout", "-") for kind in one) for one in kernel.signatures]


@pytest.mark.parametrize(
    ("text", "added"),
    [
        (f'@njit("{SIGNATURE}")\n{BODY}', '"void(f8[:, ::1], f8[::1])"'),
        (f"@nb.jit({SIGNATURE}, nopython=True)\n{BODY}", "void(f8[:, ::1], f8[::1])"),
        (f"@njit([(f8[:, :], f8[:])])\n{BODY}", "(f8[:, ::1], f8[::1])"),
        (f"{BODY}\nscale = njit('{SIGNATURE}')(scale)\n", "'void(f8[:, ::1], f8[::1])'"),
        (
            f"REAL = f8\nS = [void(REAL[:, :], REAL[:])]\n@njit(S)\n{BODY}",
            "[*S, void(REAL[:, ::1], REAL[::1])]",
        ),
        (f"M = f8[:, :]\n@njit(void(M, f8[:]))\n{BODY}", 'void(M.copy(layout="C"), f8[::1])'),
        (f"@njit([void(t[:, :], t[:]) for t in (f8,)])\n{BODY}", '"void(float64[:, ::1], float64[::1])"'),
    ],
)
def test_the_signature_is_added_as_its_author_would_write_it(tmp_path, text, added):
    _, new, new_text = patched(tmp_path, text, np.ones((3, 3)), np.ones(3))
    assert added in new_text and layouts_of(new.scale) == ["AA", "CC"]


def test_only_contiguous_arguments_change(tmp_path):
    args = np.ones((3, 3), order="F"), np.ones(6)[::2]
    assert layouts_of(patched(tmp_path, f'@njit("{SIGNATURE}")\n{BODY}', *args)[1].scale) == ["AA", "FA"]


@pytest.mark.slow
def test_helpers_follow_their_caller_and_every_call_keeps_its_answer(tmp_path):
    text = """
@njit("f8(f8[:], f8[:])")
def dot(row, column):
    return (row * column).sum()

@njit("f8[:, :](f8[:, :], f8[:, :])")
def product(A, B):
    out = np.empty_like(A)
    A[1:] += B[:-1]
    for i, j in np.ndindex(A.shape):
        out[i, j] = dot(A[i], B[:, j])
    return out + A.sum()
"""
    old, new, _ = patched(tmp_path, text, np.ones((4, 4)), np.ones((4, 4)), name="product")
    assert (layouts_of(new.dot), layouts_of(new.product)) == (["AA", "CA"], ["AA", "CC"])
    views = [lambda x, n: x[: n * n].reshape(n, n), lambda x, n: x[3 : 3 + n * n].reshape(n, n)]
    views += [lambda x, n: x[: n * n].reshape(n, n).T, lambda x, n: x[: 2 * n * n : 2].reshape(n, n)]
    for n, first, second in itertools.product((1, 5, 37), views, views):
        results = []
        for module in (old, new):
            memory = np.random.default_rng(n).random(3 * n * n + 3)
            out = module.product(first(memory, n), second(memory, n))
            results.append((out, out.strides, memory))
        np.testing.assert_equal(*results)


@pytest.mark.slow
def test_no_caller_meets_a_tie_or_gets_other_scalars(tmp_path):
    text = """
READ = types.Array(f8, 1, "A", readonly=True)

@njit([f8(READ, f8), f8(READ, nb.i8), f8(f4[:], f8)])
def scale(A, by):
    return A[0] * (by + 1 - by)
"""
    old, new, _ = patched(tmp_path, text, np.ones(3), 1.0)
    frozen = np.ones(3)
    frozen.flags.writeable = False
    for array in (np.ones(3), np.ones(6)[::2], frozen, np.ones(3, "f4")):
        for by in (2.0**60, 2**60, np.float32(2)):
            assert new.scale(array, by) == old.scale(array, by)


@pytest.mark.parametrize(
    ("text", "order", "line"),
    [
        ('@njit("void(f8[:, :])")\ndef f(A):\n    n = 0\n    A.ravel()[n] = 1\n', "C", 8),
        ('@njit("f8(f8[:, :])")\ndef f(A):\n    return A.T.sum()\n', "C", 7),
        ('@njit("f8(f8[:, :])")\ndef f(A):\n    return A.sum()\n', "F", 5),
        ('flat = np.ravel\n@njit("void(f8[:, :])")\ndef f(A):\n    flat(A)[0] = 1\n', "C", 8),
        (
            "@njit\ndef g(A):\n    return A.sum()\n"
            '@njit("f8(f8[:, :])", fastmath=True)\ndef f(A):\n    return g(A)\n',
            "C",
            5,
        ),
        ('@njit(["void(f8[:, :], f8)", "void(f8[:, ::1], i4)"])\ndef f(A, x=1.0):\n    pass\n', "C", 5),
    ],
)
def test_what_could_change_an_answer_is_refused_with_its_line(tmp_path, text, order, line):
    kernel = module_at(tmp_path / "old.py", HEAD + text).f
    found = survey(kernel, *(np.ones((2, 2), order=order), 1.0)[: kernel.py_func.__code__.co_argcount])
    assert not found.alleles and [one.line for one in found.obstacles] == [f"{tmp_path / 'old.py'}:{line}"]


@pytest.mark.parametrize(
    "text",
    [
        f"def make(signature):\n    return njit(signature)(plain)\n{BODY.replace('scale', 'plain')}"
        f'scale = make("{SIGNATURE}")\n',
        f'@njit("{SIGNATURE}")\n{BODY}'
        f'@njit("{SIGNATURE}")\ndef other(A, w):\n    pass\nSTEPS = scale, other\n',
        f'REAL = "f8"\n@njit(f"void(f8[:, :], {{REAL}}[:])")\n{BODY}',
    ],
)
def test_only_wrap_gets_a_signature_that_no_edit_could_keep_true(tmp_path, text):
    kernel = module_at(tmp_path / "old.py", HEAD + text).scale
    (allele,) = survey(kernel, np.ones((2, 2)), np.ones(2)).alleles
    done = applying.rewritten([kernel], (allele.rewrite,))
    assert done.obstacle and [one.args[0].layout for one in done.kernels[0].declared] == ["A", "C"]
    assert layouts_of(kernel) == ["AA"]


def test_a_kernel_that_hides_nothing_has_no_allele():
    assert not survey(njit("f8(f8[::1])")(lambda A: A[0]), np.ones(2)).alleles
    assert not survey(njit("f8(f8[:])")(lambda A: A[0]), np.ones(4)[::2]).alleles
