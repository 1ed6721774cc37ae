"""What keeps a laid-out CUDA kernel's answer the same, as far as its source and its PTX show it."""

import re
import shutil

import numpy as np
import pytest

import layoutevo as le
from layoutevo.backends.gpu.accessors import as_dense, move_of
from layoutevo.backends.gpu.cuda_c.compiler import Compiler
from layoutevo.backends.gpu.ptx.mapping import moved
from layoutevo.cuda.library import Build, demangled, ptx_of
from layoutevo.program import CudaProgram, Launch
from tests.no_gpu import Outline, compilers_without_a_gpu  # noqa: F401

STRAY = "a pointer that is no argument could lead into it"
RECURSIVE = "__device__ float f(float** t, int n) { %s return n ? f(t, n - 1) * f(t, n / 2) : t[0][0]; }"
FRAGMENT = '"{%0,%0,%0,%0,%0,%0,%0,%0}"'


def code_of(source, values, name="k", **build):
    return Compiler(CudaProgram(source, (Launch(name, (1,), (1,)),), Build(**build)), values)


def in_f_order(values, names="A"):
    return values | {name: values[name].packed(le.Layout.parse("F", values[name].shape)) for name in names}


def guarded(statement, before="", element="[n]"):
    """Why A, which is read, and B, which is written, must stay; and whether it may write to other data."""
    source = f"""{before}
    __global__ void k(float* A, float* B, float* C, float** t, unsigned long long image, int n) {{
        __shared__ float room[64]; unsigned near = __cvta_generic_to_shared(room); float x = 0;
        {statement}
        B{element} = A{element} + x + room[n]; }}"""
    values = {name: Outline([64]) for name in "ABC"} | {"t": Outline([2], "u8"), "image": np.uint64(0)}
    code = code_of(source, values | {"n": np.int32(8)})
    reasons = {name: why.reason for name in "AB" if (why := code.obstacle(name, values[name]))}
    return reasons, any(stray.writes for stray in code.assemblies[0].reach.strays)


def matrix_load(pointer):
    return (
        'asm("{.reg .f32 r<8>; wmma.load.c.sync.aligned.row.m16n16k16.f32 {%0,r1,r2,r3,r4,r5,r6,r7}, [%1];}"'
        f' : "=f"(x) : "l"({pointer}));'
    )


def matrix_store(pointer):
    return (
        f'asm("wmma.store.d.sync.aligned.row.m16n16k16.f32 [%1], " {FRAGMENT} ";" :: "f"(x), "l"({pointer}));'
    )


def copy_ahead(pointer):
    return f'asm("cp.async.ca.shared.global [%0], [%1], 4; cp.async.wait_all;" :: "r"(near), "l"({pointer}));'


@pytest.mark.parametrize(
    ("statement", "before", "writes"),
    [
        ("x = f(t, n);", RECURSIVE % "", False),
        ("x = f(t, n);", RECURSIVE % "t[1][n] = 1;", True),
        ("g(t[0]);", "__device__ __noinline__ void g(float* p) { *p = 1; }", True),
        (matrix_load("t[0]"), "", False),
        (matrix_store("t[0]"), "", True),
        (copy_ahead("t[0]"), "", False),
        ("x = surf2Dread<float>(image, 0, n);", "", False),
        ("surf2Dwrite(1.0f, image, 0, n);", "", True),
        ("x = tex1Dfetch<float>(image, n);", "", False),
    ],
)
def test_a_pointer_from_memory_is_found_wherever_it_is_used(statement, before, writes):
    assert guarded(statement, before) == (dict.fromkeys("AB" if writes else "B", STRAY), writes)


def test_accessors_do_not_hide_a_pointer_from_memory():
    assert guarded("x = t[0][n];", element="(n)") == ({"B": STRAY}, False)


@pytest.mark.parametrize(
    ("statement", "before"),
    [
        (matrix_load("C") + matrix_store("C") + copy_ahead("C + n"), ""),
        ("g(C, n); g(&x, 0);", "__device__ __noinline__ void g(float* p, int n) { p[n] += 1; }"),
        ("x = sin((double)n) + powf(n, 0.3f);", ""),
    ],
)
def test_what_reaches_only_known_memory_hinders_no_other_array(statement, before):
    assert guarded(statement, before) == ({}, False)


def test_an_instruction_that_is_not_understood_keeps_every_array():
    reasons, writes = guarded('asm volatile("discard.global.L2 [%0], 128;" :: "l"(t[0]));')
    assert reasons == dict.fromkeys("AB", "the effect of the instruction discard.global.L2 is not known")
    assert writes


@pytest.mark.parametrize(
    ("statement", "contended", "repeats"),
    [
        ("A[n] = B[n];", "", True),
        ("A[n] = sqrtf(A[n]) / B[(int)B[0]];", "", True),
        ("((short*)A)[n] = 1;", "A", True),
        ("atomicAdd(A + n, B[n]);", "A", True),
        ("while (!*(volatile float*)B); A[n] = 1;", "AB", True),
        ("B[(int)atomicAdd(A, 1)] = 1;", "A", False),
        ("while (A[n] > 1) A[n] *= B[n];", "", False),
        ("__shared__ int s[9]; s[n] = A[0]++; __syncthreads(); B[s[3]] = 1;", "", False),
    ],
)
def test_how_a_kernel_stores_is_read_off_its_assembly(statement, contended, repeats):
    values = {"A": Outline([8]), "B": Outline([8]), "n": np.int32(1)}
    code = code_of(f"__global__ void k(float* A, float* B, int n) {{ {statement} }}", values)
    assert ("".join(filter(code.is_contended, "AB")), code.is_repeatable) == (contended, repeats)


def test_a_wrappers_kernel_uses_the_users_own_variables():
    source = """__device__ int count[4]; __constant__ float scale;
    __device__ __noinline__ void add(int* p) { *p += count[2]; }
    __global__ void k(float* A, int n) { add(count + n); A[atomicAdd(count + 1, 1)] = scale; }"""
    values = {"A": Outline((8, 8)), "n": np.int32(1)}
    code = Compiler(CudaProgram(source, (Launch("k", (1,), (1,)),)), values, shares_variables=True)
    compiled = code.laid_out(values, {}, True).compiled
    assert [variable.name for variable, _, _ in compiled._places] == ["scale"]
    assert b"scale" in compiled.module.cubin and b"\0count\0" not in compiled.module.cubin


@pytest.mark.parametrize(
    ("rows", "back", "is_wide"), [(32768, 1, True), (32767, 1, False), (32767, 16384, True)]
)
def test_a_pointer_that_may_lie_2_gib_into_an_array_keeps_64_bits(rows, back, is_wide):
    source = f"__global__ void k(float* A, long long n) {{ (A + n)[-{back}] = 1; }}"
    values = {"A": Outline((rows, 16384)), "n": np.int64(0)}
    move = move_of(in_f_order(values)["A"], as_dense(values["A"]))
    assert ("cvt.u32.u64" not in moved(code_of(source, values).assemblies[0], {"A": move}, {})) == is_wide


@pytest.mark.parametrize("index", ["i * n + j", "at", "(i - 1) * (size_t)n + j", "at + n", "AT(i + 1, j)"])
def test_an_extent_is_a_constant_in_subscripts_alone(index):
    source = f"""#define AT(a, b) ((a) * n + (b))
    __global__ void k(float* A, int n) {{
        int i = blockIdx.x, j = threadIdx.x, at = i * n + j;
        A[{index}] += 0.3f * (1.0f / n); }}"""
    values = {"A": Outline((70, 1500)), "n": np.int32(1500)}
    text = code_of(source, values).laid_out(in_f_order(values), {}, True).module.text
    (extent,) = re.findall(r"ld\.param\.\w32\s+(%\w+), \[\w+_param_1\]", text)
    assert [line.split()[0] for line in text.splitlines() if re.search(rf", {extent}\b", line)] == [
        "cvt.rn.f32.s32"
    ]


@pytest.mark.parametrize("element", ["[i * n + j]", "(i, j)"])
@pytest.mark.parametrize("in_options", [False, True])
def test_no_macro_of_the_users_reaches_our_text(element, in_options):
    names = [
        "N",
        "T",
        "I",
        "F",
        "Map",
        "Rank",
        "Size",
        "at",
        "data",
        "index",
        "size",
        "split",
        "type",
        "value",
        "c0",
    ]
    source = "".join(f"#define {name} 7\n" for name in names * (not in_options))
    source += (
        f"__global__ void k(float* A, int n) {{ int i = blockIdx.x, j = threadIdx.x; A{element} = N + Map; }}"
    )
    values = {"A": Outline((70, 50)), "n": np.int32(50)}
    code = code_of(source, values, options=("-DN=7", "--define-macro=Map=7", "-DRank") * in_options)
    assert "0f41600000" in code.laid_out(in_f_order(values), {}, False).module.text.replace(
        "1096810496", "0f41600000"
    )


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs the CUDA Toolkit")
def test_nvcc_tells_the_symbol_of_a_kernel_and_the_symbol_tells_its_name():
    source = "namespace n { template <class T, int K> __global__ void k(T* A, void (*)(int)) { *A = K; } }"
    text, (symbol,) = ptx_of(source, Build(backend="nvcc"), ("n::k<float, 1 + 2>",))
    assert f".entry {symbol}(" in text and demangled(symbol) == "n::k<float, 3>"
    assert [*map(demangled, ("_Z4scanPKfPfiii", "scan"))] == ["scan", "scan"]
