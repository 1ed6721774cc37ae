"""Both kinds of GPU kernel are analysed, laid out, instrumented and assembled, with no GPU."""

import math
import re
from contextlib import nullcontext

import numpy as np
import pytest

import layoutevo as le
from experiments.gpu_kernels import in_c
from experiments.gpu_kernels.case import PARTICLE
from layoutevo.backends.frozen import ChangedGlobals
from layoutevo.backends.gpu.accessors import as_dense, move_of
from layoutevo.backends.gpu.cuda_c.compiler import Compiler
from layoutevo.backends.gpu.cuda_c.subscripts import extent_scalars, subscript_edits
from layoutevo.backends.gpu.numba_cuda.argument_types import numba_cuda, numba_part, type_of
from layoutevo.backends.gpu.numba_cuda.code import NumbaCudaCode, NumbaLaunch
from layoutevo.backends.gpu.numba_cuda.wrapping import NumbaWrapper
from layoutevo.backends.gpu.ptx.mapping import moved
from layoutevo.backends.gpu.record import Recorder
from layoutevo.backends.gpu.wrapping import Tuned
from layoutevo.backends.registry import backend_for
from layoutevo.cuda.grids import grid_and_block
from layoutevo.program import Call, CudaProgram, Launch, Step
from tests.differential import gpu_kernels
from tests.differential.gpu_kernels import PARAMETERS, gpu_case
from tests.no_gpu import Outline, compilers_without_a_gpu  # noqa: F401
from tests.support import import_file

BODY = np.dtype([("x", "f4"), ("v", "f4", 2), ("n", "i4")])


def c_code(source, values, name="k"):
    return Compiler(CudaProgram(source, (Launch(name, (1,), (1,)),)), values)


def numba_code(source, values, folder):
    (path := folder / "kernels_in_numba.py").write_text(source)
    launch = NumbaLaunch(import_file(path).kernel, Launch("kernel", (1,), (1,)), (None,) * len(values))
    return NumbaCudaCode(launch, values)


def code_for(kind, case, folder):
    values = {name: Outline(one.shape, one.dtype) for name, one in case.arrays.items()}
    values |= zip(PARAMETERS[-2:], case.scalars)
    if kind == "c":
        return c_code(case.source, values, case.c_name), values
    return numba_code(case.source, values, folder), values


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "seed"),
    [("c", n) for n in range(len(gpu_kernels.C_READS))]
    + [("numba", n) for n in range(len(gpu_kernels.NUMBA_READS))],
)
def test_random_kernels_have_every_array_in_reach_and_assemble(kind, seed, tmp_path):
    case = gpu_case(kind, seed)
    code, values = code_for(kind, case, tmp_path)
    places = [*case.arrays, *code.shared]
    assert not {place: str(why) for place in places if (why := code.obstacle(place, values.get(place)))}
    assert len(code.shared) == case.source.count("shared")
    assert {name for name in case.arrays if code.is_written(name)} == {"B"} | {*"P" * ("P[j]" in case.source)}
    packed = {name: values[name].packed(layout) for name, layout in case.plan.items()}
    shared = {place: case.shared(array.shape).scheme for place, array in code.shared.items()}
    module = code.laid_out(values | packed, shared, True).module
    assert module.cubin or module.text
    step = Step("kernel", None, PARAMETERS, dict, dict, arrays=dict(zip(places, places)))
    assert Recorder(step, code, lambda: values, 1)._sites


def obstacles_in(statement, before=""):
    """The statement is on line 3."""
    source = f"""{before}
    struct S {{ float x, v[2]; int n; }}; __global__ void k(float* A, float* B, S* P, float** table, int n) {{
    {statement}
    B[n] = A[n] + P[n].x; }}"""
    values = {
        "A": Outline((8, 8)),
        "B": Outline((8, 8)),
        "P": Outline([8], BODY),
        "table": Outline([2], "u8"),
    }
    code = c_code(source, values | {"n": np.int32(8)})
    return {name: str(why) for name in ("A", "B", "P") if (why := code.obstacle(name, values[name]))}


@pytest.mark.parametrize(
    ("statement", "before", "names", "reason"),
    [
        ("((float4*)A)[n] = make_float4(1, 2, 3, 4);", "", "A", "cast to a wider type of 16 bytes on line 3"),
        ("*(double*)&A[n] = n;", "", "A", "cast to a wider type of 8 bytes on line 3"),
        ("table[0] = A + n;", "", "A", "a pointer into it is stored on line 3"),
        ("kept = A;", "__device__ float* kept;", "A", "a pointer into it is stored on line 3"),
        ("B[0] = (size_t)A % 16;", "", "A", "used as a number on line 3"),
        ("B[0] = B - A;", "", "AB", "used as a number on line 3"),
        ("if (A == B) return;", "", "AB", "used as a number on line 3"),
        (
            "B[0] = f(A, n);",
            "__device__ float f(float* p, int n) { return n ? f(p + 1, n - 1) * f(p, n / 2) : *p; }",
            "A",
            "not inlined",
        ),
        ("P[0].v[n % 2] = 1;", "", "P", "not to one field that the compiler knows on line 3"),
        ("((float*)P)[n] = 1;", "", "P", "not to one field that the compiler knows on line 3"),
        ("B[0] = table[0][n];", "", "B", "a pointer that is no argument could lead into it on line 3"),
        ("table[0][n] = 1;", "", "ABP", "a pointer that is no argument could lead into it on line 3"),
    ],
)
def test_what_cannot_be_mapped_is_found_with_its_line(statement, before, names, reason):
    found = obstacles_in(statement, before)
    assert found.keys() == {*names} and all(reason in why for why in found.values()), found


@pytest.mark.parametrize(
    "statement",
    [
        "((int*)A)[n] = 1; ((char*)B)[n] = 1;",
        "if (A) A[1] = 1; float* p = n ? B + 1 : nullptr; if (p) *p = 1;",
        "P[0] = P[n]; S s = P[1]; s.v[1]++; P[2] = s;",
        "float* end = A + n; B[0] = end - A;",
        'printf("%f", A[1]); B[0] = sin((double)A[2]);',
    ],
)
def test_what_can_be_mapped_has_no_obstacle(statement):
    assert obstacles_in(statement) == {}


@pytest.mark.parametrize(
    ("shape", "code", "guesses"),
    [
        ((50, 70), "A[i * n + j]", ["i"]),
        ((50, 70), "A[j + n * (size_t)(i - 1)]", ["i - 1"]),
        ((50, 70), "const int at = i * n + j; A[at + n]", ["i + 1"]),
        ((50, 70), "int at = i * n + j; at += 1; A[at]", []),
        ((50, 70), "A[AT(i + 1, j)]", ["i + 1"]),
        ((50, 70), "A[i * WIDTH + j++]", []),
        ((50, 70), "A[i * n + other[j]]", []),
        ((9, 70, 70), "A[(j * n + i) * WIDTH + 3]", ["j", "i"]),
    ],
)
def test_the_indices_behind_a_subscript_are_guessed(shape, code, guesses):
    source = "#define WIDTH 70\n#define AT(a, b) ((a) * n + (b))\n"
    source += f"__global__ void k(float* A, int n) {{ {code}; }}"
    program = CudaProgram(source, (Launch("k", (1,), (1,)),))
    (_, (*_, closing)), _ = subscript_edits(program, "A", shape, extent_scalars({"n": np.int32(70)}, [shape]))
    names = {"i": 1000, "j": 7}
    assert [eval(text, names) for text in closing[:-1].split(",")[1:]] == [
        eval(text, names) for text in guesses
    ]


def test_a_flat_product_walks_its_packed_array_with_a_constant_step():
    body = "for (int k = 0; k < columns; k++) total += A[i * columns + k] * B[j * columns + k]; C[i] = total;"
    values = {name: Outline((1500, 1500)) for name in "ABC"} | {
        "rows": np.int32(1500),
        "columns": np.int32(1500),
    }
    code = c_code(in_c.PRODUCT.replace("BODY", body), values, "gram<float>")
    packed = values["B"].packed(le.Layout.parse("F", (1500, 1500)))
    text = code.laid_out(values | {"B": packed}, {}, True).module.text
    assert all(f"+{6000 * step}]" in text for step in (1, 2, 3))


def test_other_kinds_of_numba_kernel_are_refused_clearly(tmp_path):
    successor = type("MLIRDispatcher", (), {"__module__": "numba_cuda_mlir.descriptor"})()
    with pytest.raises(le.InputError, match=r"numba-cuda-mlir is not supported\. Install numba-cuda"):
        le.evolve(successor, (1, 1, ()))
    (tmp_path / "few.py").write_text(gpu_kernels.NUMBA_OPENING)
    module = import_file(tmp_path / "few.py")
    for kernel, args, message in [
        (module.ends, (1, 1, ()), "ends is a device function"),
        (module.kernel, (np.zeros(3),) * 7, r"Write kernel\[grid, block\]"),
        (module.kernel, (1, 1, (1, 2)), "takes 7 arguments, not 2"),
        (module.kernel, (lambda x, y: 1, 1, (1,) * 7), "takes the block as one tuple"),
    ]:
        with pytest.raises(le.InputError, match=message):
            backend_for(kernel).bind(Call(kernel, args))


def test_the_fields_of_a_group_are_reached_from_one_address():
    """Otherwise a store to one field holds up the loads of the others."""
    body = "Particle* p = P + i; p->x += dt * p->vx, p->y += dt * p->vy;"
    values = {"P": Outline([9000], PARTICLE), "dt": np.float32(1), "count": np.int32(9000)}
    code = c_code(in_c.PARTICLES.replace("BODY", body), values, "drift")
    move = move_of(values["P"].packed(le.Layout.parse("C@x,y,vx,vy*32", (9000,))), as_dense(values["P"]))
    constants = re.findall(
        r"ld\.global\S* \S+, \[%le\d+\+(\d+)\]", moved(code.assemblies[0], {"P": move}, {})
    )
    assert sorted(map(int, constants)) == [0, 128, 256, 384]


@pytest.mark.parametrize(
    ("rounding", "threads", "block"),
    [
        (math.ceil, 4096, 256),
        (math.ceil, 1000, 256),  # the given block has spare threads too
        (math.ceil, 32 * 1001, 32),  # it has none, so the kernel may lack a test of its index
        (math.floor, 32 * 1001, 32),
        (math.floor, 64, 32),
    ],
)
def test_the_tuned_block_is_used_only_where_it_covers_the_same_work(rounding, threads, block):
    found = grid_and_block(lambda block: rounding(threads / block[0]), 32, (256,))
    assert found == ((rounding(threads / block),), (block,))


def test_strides_that_an_overload_reads_are_the_plain_arrays(tmp_path):
    source = """
from numba import cuda
from numba.cuda.extending import overload

def pitch(A): ...

@overload(pitch, target="cuda")
def _(A):
    return lambda A: A.strides[0]

@cuda.jit
def kernel(A):
    A[0, 0] = pitch(A)
"""
    assert not numba_code(source, {"A": Outline((8, 8))}, tmp_path).takes_any_strides


def test_a_closure_cell_with_no_value_is_no_obstacle():
    def make():
        @numba_cuda().jit
        def kernel(A):
            if False:
                A[0, 0] = later
            A[0, 0] = 1

        return kernel
        later = 1

    kernel = make()
    assert kernel.py_func.__code__.co_freevars == ("later",)
    step = Step("kernel", NumbaLaunch(kernel, Launch("kernel", (1,), (1,)), (None,)), ("A",), dict, dict)
    assert backend_for(kernel).digests(step)[0]
    assert NumbaCudaCode(step.kernel, {"A": Outline((8, 8))}).is_written("A")


SCALED = """
from numba import cuda

SCALE, INNER = 2, 5

@cuda.jit
def inner():
    return INNER

@cuda.jit
def kernel(A):
    A[cuda.grid(2)] *= SCALE + inner()
"""


@pytest.mark.slow
@pytest.mark.parametrize("change", ["", "SCALE = 3", "INNER = 0"])
def test_no_layout_is_compiled_with_other_globals_than_the_kernel_froze(change, tmp_path, monkeypatch):
    monkeypatch.setattr(numba_part("dispatcher")._Kernel, "bind", lambda kernel: None)  # it needs a driver
    monkeypatch.setattr(numba_part("codegen").CUDACodeLibrary, "_ensure_cc", lambda library, given: (9, 0))
    (path := tmp_path / "scaled.py").write_text(SCALED)
    module, array = import_file(path), Outline((8, 8))
    module.kernel.compile((type_of(array),))
    exec(change, vars(module))
    wrapper, packed = NumbaWrapper(module.kernel, Tuned({})), array.packed(le.Layout.parse("0,1/C", (8, 8)))
    with pytest.raises(ChangedGlobals) if change else nullcontext():
        assert wrapper.new_launcher(wrapper.new_code([packed]), {"A": packed})
