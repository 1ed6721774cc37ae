"""Using a result on a real GPU never changes a kernel's answer. These skip without one."""

import pickle
from dataclasses import replace

import numpy as np
import pytest

import layoutevo as le
from layoutevo.backends.gpu.cuda_c.compiler import Compiler
from layoutevo.backends.registry import open_runner
from layoutevo.cuda import library
from layoutevo.machine import find_machine
from layoutevo.packed.gpu.plain import downloaded, uploaded
from layoutevo.pipeline.binding import from_calls
from tests.support import made_up_result

ADD = """
extern "C" __global__ void add(const float* A, float* B, int m, int n) {
    int j = blockIdx.x * blockDim.x + threadIdx.x, i = blockIdx.y * blockDim.y + threadIdx.y;
    if (i < m && j < n) B(i, j) += A(i, j) + i;
}
"""
TUNED = (40, 50)
TEXTS = ["1,0,1,0,0/F+8", "F+4", "skew=1-0/F@A,B*4", None]
"""Tiles, strides, merged and skewed arrays, and the arrays as given."""


def result_for(kernel, text, parameters=("A", "B", "m", "n"), arrays="AB"):
    plan = {name: le.Layout.parse(text or "F", TUNED) for name in arrays}
    result = made_up_result(plan, kernel.name, parameters=parameters)
    return replace(result, machine=find_machine("h100"), backend="cuda_c", chosen=1 if text else 0)


def add_call(A, B):
    m, n = A.shape
    return (-(-n // 32), -(-m // 8)), (32, 8), (A, B, np.int32(m), np.int32(n))


def random_pair(cp, shape):
    A, B = cp.asarray(np.random.default_rng(0).integers(100, size=(2, *shape)), np.float32)
    return A.copy(), B.copy(), (B + A + cp.arange(shape[0])[:, None]).get()


@pytest.mark.parametrize("text", TEXTS)
@pytest.mark.parametrize("kind", ["CudaKernel", "RawKernel"])
def test_wrap_writes_back_at_any_extents_with_two_compilations(cp, kind, text):
    kernel = (le.CudaKernel if kind == "CudaKernel" else cp.RawKernel)(ADD, "add")
    fast = result_for(kernel, text).wrap(kernel)
    for shape in [TUNED, (41, 50), (3, 1000), (129, 7), (2, 2), (300, 301), (64, 64), TUNED]:
        A, B, expected = random_pair(cp, shape)
        fast(*add_call(A, B))
        np.testing.assert_array_equal(B.get(), expected)
    (compiler,) = fast.codes.values()
    assert len(compiler.modules) == 2


@pytest.mark.parametrize("text", TEXTS)
def test_pack_copies_under_every_verdict_and_packed_arrays_pass_through(cp, text):
    kernel = le.CudaKernel(ADD, "add")
    result = result_for(kernel, text)
    for shape in (TUNED, (77, 31)):
        A, B, expected = random_pair(cp, shape)
        before, (grid, block, args) = B.get(), add_call(A, B)
        packed = result.pack(*args)
        assert all(new is old for new, old in zip(result.pack_for(kernel, *packed), packed))
        kernel(grid, block, packed)
        np.testing.assert_array_equal(packed[1].get(), expected)
        result.wrap(kernel)(grid, block, packed)
        np.testing.assert_array_equal(packed[1].unpack().get(), 2 * expected - before)
        np.testing.assert_array_equal(B.get(), before)
    with pytest.raises(le.InputError, match="its layout is for 2"):
        result_for(kernel, TEXTS[0]).pack(A[0], B, *args[2:])


def test_calls_at_several_sizes_share_their_packed_arrays(cp):
    add, again = le.CudaKernel(ADD, "add"), le.CudaKernel(ADD.replace("void add", "void again"), "again")
    (A, B, expected), small = random_pair(cp, (512, 512)), random_pair(cp, (100, 300))[:2]
    before, (grid, block, args) = B.get(), add_call(A, B)
    calls = [le.Call(kernel, add_call(*pair)) for pair in ((A, B), small) for kernel in (add, again)]
    result = le.evolve(calls, budget=6)
    packed = result.pack_for(add, *args)
    add(grid, block, packed)
    again(grid, block, result.pack_for(again, *packed))
    np.testing.assert_array_equal(packed[1].get(), 2 * expected - before)
    np.testing.assert_array_equal(B.get(), before)


@pytest.mark.parametrize(("shape", "constant"), [(TUNED, True), ((70, 33), False)])
def test_validate_has_constant_extents_only_where_wrap_has(cp, monkeypatch, shape, constant):
    kernel, seen, laid_out = le.CudaKernel(ADD, "add"), set(), Compiler.laid_out

    def noting(compiler, values, shared, is_constant):
        seen.update([is_constant] * hasattr(values["A"], "geometry"))
        return laid_out(compiler, values, shared, is_constant)

    monkeypatch.setattr(Compiler, "laid_out", noting)
    le.validate(result_for(kernel, TEXTS[0]), kernel, add_call(*random_pair(cp, shape)[:2]), budget=1)
    assert seen == {constant}


def test_a_loaded_result_packs_for_its_kernel(cp, tmp_path):
    kernel, (A, B, expected) = le.CudaKernel(ADD, "add"), random_pair(cp, TUNED)
    result_for(kernel, TEXTS[0]).save(tmp_path / "result.json")
    grid, block, args = add_call(A, B)
    packed = le.load(tmp_path / "result.json").pack_for(kernel, *args)
    pickle.loads(pickle.dumps(kernel))(grid, block, packed)
    np.testing.assert_array_equal(packed[1].get(), expected)


@pytest.mark.parametrize("text", TEXTS)
@pytest.mark.parametrize("shift", [0, 1])
def test_arrays_that_share_memory_are_not_split(cp, text, shift):
    source = f"__global__ void chain(float* A, float* B) {{ A({shift}, 0) = 1; B(0, 0) += 2; }}"
    kernel = le.CudaKernel(source, "chain")
    result = result_for(kernel, text, "AB")
    for run in (lambda *call: kernel(*call[:2], result.pack(*call[2])), result.wrap(kernel)):
        X = cp.zeros((41, 50), np.float32)
        run((1,), (1,), (X[:40], X[shift : 40 + shift]))
        assert X[shift, 0] == 3 and X.sum() == 3


@pytest.mark.parametrize("text", TEXTS[:3])
def test_kernels_take_views_of_packed_arrays_and_write_back_into_views(cp, text):
    kernel, layout = le.CudaKernel(ADD, "add"), le.Layout.parse(text, TUNED)
    for view in (lambda X: X[3:30:2, ::-1], lambda X: X.T[5:], lambda X: X[7, None], lambda X: X[::-3, 9:]):
        A, B, _ = random_pair(cp, TUNED)
        packed, expected = layout.pack(B), B.get()
        view(expected)[...] += view(A.get()) + np.arange(len(view(A)))[:, None]
        kernel(*add_call(view(layout.pack(A)), view(packed)))
        result_for(kernel, text).wrap(kernel)(*add_call(view(A), view(B)))
        np.testing.assert_array_equal(packed.get(), expected)
        np.testing.assert_array_equal(B.get(), expected)


@pytest.mark.parametrize("use", ["float* row = B; row[n * i + j]", "(&B(i, 0))[j]"])
@pytest.mark.parametrize("text", TEXTS)
def test_an_array_may_be_a_pointer_as_well_as_have_an_accessor(cp, use, text):
    kernel = le.CudaKernel(
        ADD.replace("B(i, j) += A(i, j) + i;", f"{{ {use} += A(i, j) + i; B(i, j) *= 1; }}"), "add"
    )
    A, B, expected = random_pair(cp, TUNED)
    grid, block, args = add_call(A, B)
    kernel(grid, block, packed := result_for(kernel, text).pack(*args))
    np.testing.assert_array_equal(packed[1].get(), expected)


def test_an_array_that_is_cast_to_vectors_is_left_alone_or_refused(cp):
    wide = "{ if (j % 2 == 0) { float2 b = ((float2*)B)[(i * n + j) / 2]; "
    wide += "b.x += A(i, j) + i, b.y += A(i, j + 1) + i; "
    kernel = le.CudaKernel(
        ADD.replace("B(i, j) += A(i, j) + i;", wide + "((float2*)B)[(i * n + j) / 2] = b; } }"), "add"
    )
    A, B, expected = random_pair(cp, TUNED)
    grid, block, args = add_call(A, B)
    result = le.evolve(kernel, (grid, block, args), budget=3)
    assert result.tuned == ("A",) and "wider type of 8 bytes on line 4" in result.untried[0]
    for text in TEXTS[:3]:
        with pytest.raises(le.InputError, match=r"B is packed, but .* wider type of 8 bytes on line 4"):
            kernel(grid, block, result_for(kernel, text).pack(*args))
    result_for(kernel, TEXTS[0]).wrap(kernel)(grid, block, args)
    np.testing.assert_array_equal(B.get(), expected)


RECORDS = """
struct Body { double mass; float x, v[3]; int cold[10]; };
extern "C" __global__ void drift(Body* P, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) P(i).x += P(i).v[1];
}
"""
BODY = np.dtype([("mass", "f8"), ("x", "f4"), ("v", "f4", 3), ("cold", "i4", 10)])


def test_records_are_tuned_and_run_at_any_extents(cp):
    def call(n):
        values = np.zeros(n, BODY)
        values["x"], values["v"], values["cold"] = np.arange(n), (1, 2, 3), 7
        return values, ((-(-n // 256),), (256,), (uploaded(values), np.int32(n)))

    kernel = le.CudaKernel(RECORDS, "drift")
    tuned = le.evolve(kernel, call(1 << 20)[1], budget=10)
    assert tuned.tuned == ("P",) and any("@" in str(row.plan.get("P")) for row in tuned.candidates)
    apart = replace(tuned.candidates[0], plan={"P": le.Layout.parse("C@x,v*32|mass", 1 << 20)})
    for result in (
        tuned,
        replace(tuned, candidates=(*tuned.candidates, apart), chosen=len(tuned.candidates)),
    ):
        for n in (1 << 20, 1001):
            values, (grid, block, args) = call(n)
            packed = result.pack(*args)
            kernel(grid, block, packed)
            result.wrap(kernel)(grid, block, args)
            values["x"] += 2
            np.testing.assert_array_equal(downloaded(args[0]), values)
            np.testing.assert_array_equal(packed[0].get(), values)


STATEFUL = """
__constant__ int shift[2];
namespace counts { __device__ int calls; }
extern "C" __global__ void look(const float* A, float* B) {
    static int earlier = 0;
    B(0, 0) = A(shift[0], shift[1]), B(0, 1) = counts::calls++, B(0, 2) = earlier++;
}
"""


def test_a_kernels_variables_are_the_same_in_every_layout_and_tuning_leaves_them(cp):
    kernel, (A, B, _) = le.CudaKernel(STATEFUL, "look"), random_pair(cp, TUNED)
    cp.ndarray(2, np.int32, kernel.get_global("shift"))[...] = cp.array([7, 9])
    le.evolve(kernel, ((1,), (1,), (A, B)), budget=3)
    for n, run in enumerate([kernel, *(result_for(kernel, text, "AB").wrap(kernel) for text in TEXTS)]):
        run((1,), (1,), (A, B))
        assert B[0, :3].tolist() == [float(A[7, 9]), n, n]


SETTINGS = """
#include <cooperative_groups.h>
#include <cuComplex.h>
__constant__ float scale;
extern "C" __global__ void k(float* A) {
    extern __shared__ float room[];
    room[20000] = cuCrealf(make_cuFloatComplex(scale, 0)) * FACTOR;
    cooperative_groups::this_grid().sync();
    ELEMENT = room[20000];
}
"""


@pytest.mark.parametrize("backend", ["nvrtc", "nvcc"])
def test_a_recompiled_kernel_keeps_its_data_and_settings(cp, backend):
    settings = {"options": ("-DFACTOR=2",), "backend": backend, "translate_cucomplex": True}
    settings["enable_cooperative_groups"] = True
    module = cp.RawModule(code=SETTINGS.replace("ELEMENT", "A[51]"), **settings)
    ours = le.CudaKernel(SETTINGS.replace("ELEMENT", "A(1, 1)"), "k", **settings)
    for kernel, owner in ((module.get_function("k"), module), (ours, ours)):
        kernel.max_dynamic_shared_size_bytes = 90000
        cp.ndarray((), np.float32, owner.get_global("scale")).fill(3)
        A = cp.zeros(TUNED, np.float32)
        program = from_calls([le.Call(kernel, ((2,), (1,), (A,)), {"shared_mem": 90000})])
        trial = open_runner(program, True, 60).prepare(program.steps[0], {})
        trial.call()
        assert trial.outputs()["A"][1, 1] == 6 and not A.any()
        result_for(kernel, TEXTS[0], "A", "A").wrap(kernel)((2,), (1,), (A,), shared_mem=90000)
        assert A[1, 1] == 6 and A.sum() == 6


def test_variables_that_cannot_be_carried_are_refused(cp):
    source = (
        '__device__ float x; __device__ float* p = &x; extern "C" __global__ void k(float* A) { *A = *p; }'
    )
    with pytest.raises(le.InputError, match="variable p of k holds addresses"):
        le.evolve(cp.RawKernel(source, "k"), ((1,), (1,), (cp.zeros(TUNED, np.float32),)), budget=3)


def test_a_missing_compiler_is_named(cp, monkeypatch):
    def fail(*args):
        raise RuntimeError("Failure finding libnvrtc.so")

    monkeypatch.setattr(cp, "arange", fail)
    with pytest.raises(le.InputError, match=r"libnvrtc.*NVRTC and the CUDA headers come with layoutevo\["):
        library.cupy.__wrapped__()
