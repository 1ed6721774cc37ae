"""Every CUDA source compiles with NVRTC, which needs no GPU, and the compiler finds each plain pointer."""

import random

import numpy as np
import pytest

import layoutevo as le
from layoutevo.applications import NAMES, builtin
from layoutevo.backends.gpu.accessors import addressing
from layoutevo.backends.gpu.calibrate import PROBES
from layoutevo.backends.gpu.cuda_c.source import accessed, with_accessors, with_checked_indices, with_stubs
from layoutevo.backends.gpu.cuda_c.uses import find_uses
from layoutevo.backends.registry import open_runner
from layoutevo.cuda import library
from layoutevo.cuda.library import CompileError
from layoutevo.layout.expression import INDEX, NUMBER, evaluate
from layoutevo.packed.gpu.copying import copy_source
from layoutevo.packed.gpu.packed import DevicePacked
from layoutevo.packed.gpu.records import DeviceRecords
from layoutevo.packed.view import sliced_view
from layoutevo.pipeline.sources import from_calls
from layoutevo.program import Call, CudaProgram, Launch
from tests.no_gpu import compilers_without_a_gpu  # noqa: F401
from tests.support import (
    ROOT,
    SMALL_SHAPES,
    all_addresses,
    all_offsets,
    made_up_result,
    mdspan_flags,
    random_layout,
    random_record,
)


def ptx_of(source, *options):
    return library.ptx_of(source, library.Build(options))[0]


def errors_of(source):
    try:
        ptx_of(source)
    except CompileError as error:
        return error.log
    return ""


def program_of(source):
    return CudaProgram(source, (Launch("k", (1,), (1,)),))


def uses_of(program, values):
    return find_uses(program, values, accessed(program, values))


def source_for(program, values, constant=True):
    names = accessed(program, values)
    accessors = {name: addressing(values[name], constant=constant).accessor for name in names}
    return with_accessors(program, values, accessors, names)


def outline(layout, dtype="float32"):
    """A packed array with no values."""
    geometry, strides = layout.scheme.bind(layout.shape), (0,) * len(layout.shape)
    if np.dtype(dtype).names:
        return DeviceRecords(geometry, None, dtype, strides)
    return DevicePacked.whole(geometry, np.zeros(1, dtype), strides)


@pytest.mark.parametrize("name", NAMES)
def test_application_compiles_packed_and_recording_with_every_array_in_reach(name):
    app, rng = builtin(name), random.Random(name)
    inputs, program = app.inputs(SMALL_SHAPES[name]), app.program(SMALL_SHAPES[name])
    packed = {
        key: outline(random_layout(rng, a.shape, twisted=True, fields=a.dtype.names or ()), a.dtype)
        for key, a in inputs.items()
    }
    found = uses_of(program, inputs)
    assert found.objects == tuple(inputs) and found.written == app.reference(*inputs.values()).keys()
    assert errors_of(source_for(program, packed, constant=False)) == ""
    assert ".entry" in ptx_of(source_for(program, packed), "-std=c++11")
    assert errors_of(with_checked_indices(program, inputs, inputs)) == ""
    doubles = app.inputs(SMALL_SHAPES[name], "float64")
    assert errors_of(source_for(app.program(SMALL_SHAPES[name], "float64"), doubles)) == ""


@pytest.mark.parametrize(
    ("itemsize", "rank", "wide"), [(1, 1, True), (2, 3, False), (4, 2, False), (8, 2, True), (16, 6, False)]
)
def test_packing_compiles(itemsize, rank, wide):
    assert errors_of(copy_source(itemsize, rank, wide)) == ""


def test_probes_and_export_compile():
    assert errors_of(PROBES) == ""
    header = le.source_code(made_up_result({"A": le.Layout.parse("1,0,1,0/F+16", (50, 70))}), "cuda")
    assert errors_of(header + "__global__ void k(float* A) { atomicAdd(&kernel_A_at(A, 1, 2), 1.0f); }") == ""


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({}, ""),
        ({"n": 4}, "argument n of k is a Python int"),
        ({"n": np.float32(4)}, "argument n of k is a scalar float32"),
        ({"A": np.zeros((4, 4))}, "argument A of k is an array of float64"),
        ({"n": np.zeros(4, np.int32)}, "argument n of k is an array of int32"),
    ],
)
def test_argument_types_are_checked_through_typedefs(change, message):
    source = (
        "typedef float T; __global__ void k(T* __restrict__ A, /* rows, */ const unsigned n) { A(0, n) = 1; }"
    )
    values = {"A": np.zeros((4, 4), np.float32), "n": np.int32(4)} | change
    errors = errors_of(source_for(program_of(source), values))
    assert message in errors and bool(errors) == bool(message)


def test_offsets_are_64_bit_only_where_needed():
    for shape, kind in (((9, 9), "int"), ((60000, 60000), "unsigned"), ((70000, 70000), "long long")):
        assert addressing(outline(le.Layout.parse("F", shape)), constant=False).accessor.integer == kind


@pytest.mark.parametrize("seed", range(40))
def test_accessors_find_the_elements_of_views_at_any_extents(seed):
    rng = random.Random(seed)
    tuned = random_layout(rng, [rng.randint(1, 40) for _ in range(rng.randint(1, 3))], twisted=True)
    key = (slice(None, None, rng.choice([1, -1, 3])), None, ...) if seed % 2 else ()
    accessors = set()
    for _ in range(4):
        layout = tuned.carried([rng.randint(2, 40) for _ in tuned.shape])
        whole, expected = outline(layout), all_offsets(layout)[key]
        array = whole.viewed(sliced_view(whole.window, key))
        for constant in (True, False):
            accessor, numbers = addressing(array, constant=constant)
            given = {INDEX: np.indices(array.shape), NUMBER: [*map(int, numbers)]}
            np.testing.assert_array_equal(evaluate([accessor.offsets[0]], given)[0], expected)
        accessors.add(accessor)
    assert len(accessors) == 1


@pytest.mark.parametrize("seed", range(30))
def test_accessors_find_each_field_of_records_at_any_extents(seed):
    rng = random.Random(seed)
    dtype, shape = random_record(rng), [rng.randint(1, 20) for _ in range(rng.randint(1, 2))]
    tuned = random_layout(rng, shape, twisted=True, fields=dtype.names)
    layout = tuned.carried([rng.randint(1, 30) for _ in shape])
    array = outline(layout, dtype)
    expected, _ = all_addresses(layout, dtype, array.geometry.count)
    for constant in (True, False):
        accessor, numbers = addressing(array, constant=constant)
        given = {INDEX: np.indices(array.shape), NUMBER: [*map(int, numbers)]}
        for name, found in zip(dtype.names, evaluate(accessor.offsets, given), strict=True):
            np.testing.assert_array_equal(found, expected[name])


@pytest.mark.parametrize(
    ("statement", "members", "is_object"),
    [
        ("P(1).x = P(P(0).n) . v[1]; atomicAdd(&P(2).n, 1);", "float x, v[2]; int n;", True),
        ("S s = P(0); P(1).x = s.x;", "float x, v[2]; int n;", False),
        ("auto s = P(0); s.x = 1;", "float x, v[2]; int n;", False),
        ("P(0) = P(1);", "float x, v[2]; int n;", False),
        ("P(0).y = 1;", "float y, v[2]; int n;", False),
        ("(&P(0).x)[1] = 1;", "float x, v[2]; int n;", False),
        ("P(0).v[2] = 1;", "float x, v[2]; int n;", False),
        ("P(0).x = 1;", "float v[2], x; int n;", False),
        ("P(0).x = 1;", "float x, v[2];", False),
    ],
)
def test_records_are_objects_only_if_used_field_by_field(statement, members, is_object):
    program = program_of(f"struct S {{ {members} }};\n__global__ void k(S* P) {{ {statement} }}")
    found = uses_of(program, {"P": np.zeros(4, [("x", "f4"), ("v", "f4", 2), ("n", "i4")])})
    assert found.objects == ("P",) * is_object


def test_plain_copies_of_unaligned_fields_are_aligned():
    dtype, layout = (
        np.dtype([("flag", "u1"), ("x", "f8"), ("m", "f4", (2, 2))]),
        le.Layout.parse("C@x", (9, 5)),
    )
    records = DeviceRecords(layout.scheme.bind((9, 5)), np.zeros(4096, "u1"), dtype, (25, 225))
    assert records["x"][3:]._stand_in_strides() == (8, 48)
    assert records["m"]._stand_in_strides() == (16, 144, 8, 4)


def uses_in(statement, before=""):
    """The statement is on line 3."""
    source = f"""{before}
    extern "C" __global__ void k(float* __restrict__ A, float* B, int n) {{ B(0, 0) = A(1, 1);
    {statement}
    }}"""
    arrays = {name: np.zeros((4, 4), np.float32) for name in "AB"}
    return uses_of(program_of(source), arrays | {"n": np.int32(4)})


@pytest.mark.parametrize(
    ("statement", "before"),
    [
        ("A[n] = 1;", ""),
        ("*A = 1;", ""),
        ("*(n + A) = 1;", ""),
        ("n[A] = 1;", ""),
        ("(A)[n] = 1;", ""),
        ("A++; A(0, 0) = 1;", ""),
        ("float* other = A; other[n] = 1;", ""),
        ("auto other = A; other[n] = 1;", ""),
        ("((int*)A)[n] = 1;", ""),
        ("reinterpret_cast<float4*>(A)->y = 1;", ""),
        ("(*&A)[n] = 1;", ""),
        ("atomicAdd(A, 1.0f);", ""),
        ("clear(A, n);", "__device__ void clear(float* X, int n) { X[n] = 0; }"),
        ("clear(A, n);", "template <class P> __device__ void clear(P X, int n) { X[n] = 0; }"),
        ("AT(A, n) = 1;", "#define AT(X, k) X[k]"),
        ("(&A(1, 0))[1] = 1;", ""),
        ("(&A(1, 1))[-1] = 1;", ""),
        ("float* row = &A(1, 0); row[n] = 1;", ""),
        ("float& first = A(1, 0); for (int k = 0; k < n; k++) (&first)[k] = k;", ""),
        ("float* row = n ? &A(1, 0) : &A(2, 0); row[n] = 1;", ""),
        ("*(float4*)&A(1, 0) = make_float4(1, 2, 3, 4);", ""),
        ("*(double*)&A(1, 0) = n;", ""),
        ("memset(&A(1, 0), 0, n);", ""),
        ("B(1, 1) = &A(1, 0) - &A(0, 0);", ""),
        ("kept = &A(1, 0);", "__device__ float* kept;"),
        ("clear(&A(1, 0), n);", "__device__ __noinline__ void clear(float* X, int n) { X[n] = 0; }"),
    ],
)
def test_each_use_as_a_plain_pointer_is_found(statement, before):
    found = uses_in(statement, before)
    assert found.objects == ("B",)


@pytest.mark.parametrize(
    ("statement", "before", "writes"),
    [
        ("B(1, 1) = __ldg(&A(0, n)) + fmaxf(A(n, 0), 0); // A[0]", "", False),
        (
            "B(1, 1) = at(A, n);",
            "__device__ float at(const float* __restrict__ A, int n) { return A(n, 0); }",
            False,
        ),
        ("B(1, 1) = at(A);", "template <class T> __device__ T at(const T *A) { return A(1, 0); }", False),
        ("set(n, A);", "__device__ __noinline__ void set(int n, float A[]) { A(n, 0) = 1; }", True),
        ("atomicAdd(&A(n, 0), 1.0f);", "", True),
        ("", 'extern "C" __global__ void k(float* A, float* B, int n);', False),
        ("atomicCAS((int*)&A(n, 0), 0, 1);", "", True),
        ("float& x = n ? A(0, 1) : A(1, 0); x += 1;", "", True),
        (
            "swap(A(0, n), A(n, 0));",
            "__device__ void swap(float& a, float& b) { float c = a; a = b; b = c; }",
            True,
        ),
    ],
)
def test_uses_of_single_elements_keep_an_array_in_reach(statement, before, writes):
    found = uses_in(statement, before)
    assert found.objects == ("A", "B") and found.written == ({"A", "B"} if writes else {"B"})


def test_an_array_that_goes_by_anothers_name_stays_a_pointer():
    found = uses_in("B(1, 1) = at(A) + at(B);", "__device__ float at(const float* A) { return A(1, 0); }")
    assert found.objects == ()


def test_other_reasons_to_stay_a_pointer_and_real_errors():
    assert uses_in("", "#define A(i, j) A[(j) * n + (i)]").objects == ("B",)
    program = program_of("__global__ void k(float4* A) { A(1, 0).y = 1; }")
    assert not uses_of(program, {"A": np.zeros((4, 4), np.float32)}).objects
    with pytest.raises(le.KernelError, match=r'kernel\(3\): error: identifier "missing"'):
        uses_in("missing = 1;")


def test_variables_are_read_off_the_assembly():
    before = (
        "__constant__ float2 c[3][2]; __device__ short count = -1; __device__ short* where = &count;"
        "__device__ double unused; static __device__ float scale = 1.5f;"
    )
    found = uses_in('A(0, 0) = c[n][1].x + sinf(n) + scale++ + *where; printf("%d", count++);', before)
    assert sorted(found.variables) == [
        ("c", 48, True, False),
        ("count", 2, False, False),
        ("scale", 4, False, False),
        ("where", 8, False, True),
    ]
    assert errors_of(with_stubs(program_of("__global__ void k(float* A) { A(1, 2) = A(0, 0); }"))) == ""


@pytest.mark.slow
def test_the_mdspan_policy_does_its_work_inside_a_kernel():
    header = le.source_code(made_up_result({"A": le.Layout.parse("1,0,1,0/F+16", (50, 70))}), "cpp")
    kernel = """
    #include <cuda/std/mdspan>
    __global__ void k(float* storage, int m, int n) {
        cuda::std::mdspan<float, cuda::std::dextents<int, 2>, kernel_A_layout> A(storage, m, n);
        A(threadIdx.y, threadIdx.x) = 1;
    }"""
    assert "st.global" in ptx_of(header + kernel, "-I" + mdspan_flags()[1], "-DLAYOUTEVO_DEPOSIT=1")


def runner_for(source, *, options=(), trace=None):
    arrays = [np.zeros((64, 64), np.float32) for _ in "AB"]
    call = Call(le.CudaKernel(source, "flip", options), ((2, 8), (32, 8), (*arrays, np.int32(64))))
    return open_runner(from_calls([call]), False, 60, trace)


def test_compiler_options_count_for_resuming_and_for_saved_traces(tmp_path):
    """The fixture was written by release 0.1.0, which knew nothing of options."""
    released = ROOT / "tests/fixtures/gpu-trace-v1.npz"
    source = "__global__ void flip(const float* A, float* B, int n) { B(0, 1) = A(1, 0); }"
    plain, fast = (runner_for(source, options=options, trace=released) for options in ([], ["-DFAST"]))
    assert plain.digests() == {"flip": "122fc9c8f5da8015"} and fast.digests() != plain.digests()
    assert fast.digests() != runner_for(source, options=["-DSLOW"], trace=released).digests()
    (trace,) = fast.traces(None, 1, tmp_path)
    assert trace.arrays == ("A", "B") and trace.samples[0].words.sum() == 32 * 31 // 2
    runner_for(source, options=["-DFAST"], trace=tmp_path)
    with pytest.raises(le.InputError, match="other compiler options"):
        runner_for(source, trace=tmp_path)
