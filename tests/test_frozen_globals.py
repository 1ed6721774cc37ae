"""A laid-out kernel gives what the original gives, whatever happens to the values that numba froze."""

import warnings
from types import ModuleType

import numpy as np
import pytest
from numba import njit, objmode

import layoutevo as le
from layoutevo.backends.interface import Terms
from layoutevo.backends.numba_cpu.preparing import changed_globals
from layoutevo.backends.registry import open_runner
from layoutevo.pipeline.sources import program_of
from layoutevo.program.fingerprint import fingerprint
from tests.support import run_python
from tests.test_wrap import LAYOUTS, SHAPE, grid, result_for

HEAD = """
import numpy as np
from numba import float64, njit, prange, objmode
from numba.experimental import jitclass
from numba.extending import overload, overload_method, register_jitable
from numba import types
VALUE, TABLE, PAIR, WAVE = 2.0, np.array([1.0, 3.0]), (1, np.ones(2)), np.sin
"""
HELPER = "@{}\ndef helper(A): return A[0, 0] + TABLE[1]"
OVERLOAD = """
def helper(A): pass
@overload(helper)
def typed(A):
    value = config.RATE
    return lambda A: A[0, 0] + value
"""
CLOSURE = """
def make():
    value = 1.0
    def change():
        nonlocal value
        value = 4.0
    return njit(lambda A: A[0, 0] + value), change
helper, change = make()
"""
CASES = {  # what is defined, what the kernel adds, and what changes
    "number": ("", "VALUE", "VALUE = 5.0"),
    "in place": ("", "TABLE[1]", "TABLE[1] = 7"),
    "in a tuple": ("", "PAIR[1][0]", "PAIR[1][0] = 7"),
    "module": ("", "config.RATE", "config.RATE = 0.75"),
    "ufunc": ("", "WAVE(A[1, 1])", "WAVE = np.cos"),
    "deleted": ("", "VALUE", "del VALUE"),
    "helper": (HELPER.format("njit"), "helper(A)", "TABLE[1] = 7"),
    "other helper": (HELPER.format("njit"), "helper(A)", "helper = njit(lambda A: 0.0)"),
    "inlined": (HELPER.format("njit(inline='always')"), "helper(A)", "TABLE[1] = 7"),
    "jitable": (HELPER.format("register_jitable"), "helper(A)", "TABLE[1] = 7"),
    "overload": (OVERLOAD, "helper(A)", "config.RATE = 0.75"),
    "closure": (CLOSURE, "helper(A)", "change()"),
}


def program(case, options=""):
    defined, term, change = CASES[case]
    scope = {"__name__": "program", "config": ModuleType("config")}
    scope["config"].RATE = 0.5
    kernel = f"@njit({options})\ndef kernel(A):\n    for i in prange(2, len(A)):\n        A[i, 2] += {term}"
    exec(f"{HEAD}\n{defined}\n{kernel}\n    return A", scope)
    return scope["kernel"], lambda: exec(change, scope), scope


def wrapped(kernel):
    return result_for(kernel, ["A"], LAYOUTS[0]).wrap(kernel)


@pytest.mark.parametrize("case", CASES)
def test_a_change_before_wrap_was_called_is_seen(case):
    kernel, change, _ = program(case)
    expected, before = kernel(grid()), fingerprint(kernel)
    change()
    with pytest.warns(UserWarning, match="kernel runs untuned"):
        assert (wrapped(kernel)(grid()) == expected).all()
    assert fingerprint(kernel) != before


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "options"),
    [("in place", "parallel=True"), ("helper", "'f8[:, :](f8[:, :])'"), ("overload", ""), ("closure", "")],
)
def test_a_kernel_that_was_compiled_with_the_same_values_gets_its_layouts_and_keeps_them(case, options):
    kernel, change, _ = program(case, options)
    expected, fast = kernel(grid()), wrapped(kernel)
    with warnings.catch_warnings(action="error"):
        assert (fast(grid()) == expected).all()
        change()
        assert (fast(grid()) == expected).all()
    assert "packed" in str(fast._clones.root.signatures)


def test_the_first_wrapped_call_freezes_what_the_first_plain_call_would():
    (kernel, change, _), (plain, change_plain, _) = program("number"), program("number")
    fast = wrapped(kernel)
    assert (fast(grid()) == plain(grid())).all()
    change(), change_plain()
    assert (kernel(grid()) == plain(grid())).all()
    with pytest.warns(UserWarning, match="untuned"):  # a new type takes the new value
        assert (fast(grid().astype("f4")) == plain(grid().astype("f4"))).all()


def test_a_helper_that_was_compiled_before_the_change_counts():
    kernel, change, scope = program("helper")
    scope["helper"](grid())
    change()
    with pytest.warns(UserWarning, match="a value that helper uses"):
        assert (wrapped(kernel)(grid()) == kernel(grid())).all()


def test_packed_arguments_run_the_original_too():
    kernel, change, _ = program("module")
    result, expected = result_for(kernel, ["A"], LAYOUTS[0]), kernel(grid())
    (packed,), (other,) = result.pack(grid()), result.pack(grid())
    change()
    fast = result.wrap(kernel)
    with pytest.warns(UserWarning, match="untuned"):
        assert fast(packed) is packed and (packed == expected).all()
    fast(other[::-1])
    assert (other[::-1] == kernel(grid()[::-1])).all()
    with pytest.warns(UserWarning, match="keep their layouts"):
        assert (kernel(*result.pack_for(kernel, grid())) == expected).all()


def test_tuning_says_at_once_that_wrap_will_run_the_original():
    kernel, change, _ = program("number")
    kernel(grid()), change()
    with pytest.warns(UserWarning, match="wrap will run it as it is"):
        open_runner(program_of(kernel, (grid(),), None), True, Terms(60))


SETTINGS = {"offset": 2.0}


def test_an_object_mode_block_reads_the_globals_of_the_moment(monkeypatch):
    @njit
    def kernel(A):
        with objmode(now="f8"):
            now = SETTINGS["offset"]
        return A[0, 0] + now

    fast = wrapped(kernel)
    assert "object mode" in changed_globals(kernel)
    with pytest.warns(UserWarning, match="object mode"):
        assert fast(grid()) == grid()[0, 0] + 2
    monkeypatch.setitem(globals(), "SETTINGS", {"offset": 5.0})
    assert fast(grid()) == kernel(grid())


def test_prepare_refuses_a_kernel_whose_values_have_changed():
    kernel, change, _ = program("in place", "'f8[:, :](f8[:, :])'")
    change()
    with pytest.raises(le.InputError, match="a value that kernel uses"):
        le.prepare(kernel, le.Layout.parse("F", SHAPE).pack(grid()))


@pytest.mark.slow
def test_functions_and_jitclasses_that_are_passed_in():
    _, change, scope = program("helper")
    source = "@jitclass([('n', float64)])\nclass Rule:\n    def __init__(self): self.n = 0\n"
    exec(source + "    def of(self, A): return A[0, 0] * TABLE[1]", scope)
    cases = [(njit(lambda A, f: f(A)), scope["helper"]), (njit(lambda A, rule: rule.of(A)), scope["Rule"]())]
    expected = [kernel(grid(), code) for kernel, code in cases]
    with warnings.catch_warnings(action="error"):
        assert [wrapped(kernel)(grid(), code) for kernel, code in cases] == expected
    change()
    with pytest.warns(UserWarning, match="untuned"):
        assert [wrapped(kernel)(grid(), code) for kernel, code in cases] == expected


def test_a_large_global_that_is_also_an_argument_is_not_packed():
    large = np.zeros((400, 400))

    @njit
    def kernel(A):
        A[1, 1] = 5
        return large[1, 1]

    assert wrapped(kernel)(large) == 5


def test_an_empty_closure_cell():
    @njit
    def kernel(A):
        return A[1, 1]

    def outer(A):
        return kernel(A) + later

    before, later = fingerprint(njit(outer)), 1
    assert fingerprint(njit(outer)) != before


CACHED = """
import sys, warnings, numpy as np, numba, config
from tests.test_wrap import LAYOUTS, grid, result_for
config.RATE = float(sys.argv[1])
@numba.njit(cache=True)
def kernel(A):
    for j in range(A.shape[1]):
        A[1:, j] = config.RATE * A[:-1, j] + np.sqrt(A[0, j])
    return A
with warnings.catch_warnings(record=True) as seen:
    ours = result_for(kernel, ["A"], LAYOUTS[0]).wrap(kernel)(grid())
print((ours == kernel(grid())).all(), len(kernel.stats.cache_hits), len(seen))
"""


@pytest.mark.slow
def test_code_from_the_disk_cache(tmp_path, request):
    (tmp_path / "config.py").touch(), (tmp_path / "cached.py").write_text(CACHED)
    env = {"PYTHONPATH": str(request.config.rootpath), "NUMBA_CACHE_DIR": str(tmp_path / "cache")}
    runs = [run_python(tmp_path / "cached.py", rate, env=env) for rate in (0.5, 0.5, 0.75)]
    assert [run.stdout.strip() or run.stderr for run in runs] == ["True 0 0", "True 1 0", "True 1 1"]
