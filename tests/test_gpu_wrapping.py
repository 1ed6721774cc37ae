"""On a real GPU, a wrapped launch does what the plain one does, whatever goes on around it."""

import gc
import warnings
from dataclasses import replace

import numpy as np
import pytest

import layoutevo as le
from layoutevo.backends.gpu.numba_cuda.argument_types import numba_cuda
from layoutevo.backends.registry import open_runner
from layoutevo.packed.gpu import plain
from layoutevo.pipeline.binding import from_calls
from tests.support import import_file, made_up_result
from tests.test_gpu_results import BODY, RECORDS, result_for

N, TILES = 1024, "0,1,0,1/F"
PARAMETERS = ("A", "B", "first", "n")
IN_C = """extern "C" __global__ void k(const float* A, float* B, int first, int n) {
    int i = first + blockIdx.x * blockDim.x + threadIdx.x;
    for (int j = 0; j < n; j++) STATEMENT; }"""
IN_NUMBA = """from numba import cuda
@cuda.jit
def k(A, B, first, n):
    i = first + cuda.grid(1)
    for j in range(n):
        STATEMENT
"""
STATEMENTS = {
    "copy": ("B[i * n + j] = A[i * n + j]", "B[i, j] = A[i, j]"),
    "add": ("atomicAdd(&B[i * n + j], A[i * n + j])", "cuda.atomic.add(B, (i, j), A[i, j])"),
}


def numba_result(parameters=PARAMETERS, arrays="AB"):
    plan = {name: le.Layout.parse(TILES, (N, N)) for name in arrays}
    return replace(made_up_result(plan, "k", parameters=parameters), backend="numba_cuda")


class Tuned:
    """A kernel with a thread for each row, in either language, and tiles for both its arrays."""

    def __init__(self, cp, kind, folder, statement="copy"):
        self.kind, self.cuda = kind, numba_cuda()
        if kind == "c":
            kernel = cp.RawKernel(IN_C.replace("STATEMENT", STATEMENTS[statement][0]), "k")
            self.result = result_for(kernel, TILES, PARAMETERS)
        else:
            (folder / "rows.py").write_text(IN_NUMBA.replace("STATEMENT", STATEMENTS[statement][1]))
            kernel, self.result = import_file(folder / "rows.py").k, numba_result()
        self.fast = self.result.wrap(kernel)

    def launch(self, A, B, first=0, rows=N, stream=None):
        args = A, B, np.int32(first), np.int32(N)
        if self.kind == "c":
            self.fast((rows // 32,), (32,), args, stream=stream)
        else:
            self.fast[rows // 32, 32, self.cuda.external_stream(stream.ptr) if stream else 0](*args)


@pytest.fixture(params=["c", "numba"])
def kind(request):
    return request.param


def counting(cp, rows=N):
    return cp.arange(1, rows * N + 1, dtype="f4").reshape(rows, N), cp.zeros((rows, N), "f4")


def side_by_side(cp, work):
    """`work(number, stream)` on two streams, which are held up so that they start together."""
    wait = 'extern "C" __global__ void wait() { for (long long t = clock64(); clock64() - t < 1e8;); }'
    streams = [cp.cuda.Stream(non_blocking=True) for _ in range(2)]
    cp.cuda.Device().synchronize()
    for stream in streams:
        cp.RawKernel(wait, "wait")((1,), (1,), (), stream=stream)
    for number, stream in enumerate(streams):
        work(number, stream)
    cp.cuda.Device().synchronize()


def test_two_streams_each_keep_their_half(cp, kind, tmp_path):
    tuned, (A, B) = Tuned(cp, kind, tmp_path), counting(cp)
    for _ in range(3):
        B.fill(0)
        side_by_side(cp, lambda half, stream: tuned.launch(A, B, half * N // 2, N // 2, stream))
        assert bool((A == B).all())


def test_two_streams_add_to_the_same_elements(cp, kind, tmp_path):
    tuned, (A, B) = Tuned(cp, kind, tmp_path, "add"), counting(cp)
    for _ in range(3):
        side_by_side(cp, lambda _, stream: tuned.launch(A, B, stream=stream))
    assert bool((6 * A == B).all())


def test_two_streams_count_in_one_variable(cp):
    source = "__device__ int count;" + IN_C.replace("STATEMENT", "B[i * n + j] = A[atomicAdd(&count, 1) % n]")
    module = cp.RawModule(code=source)
    kernel, args = module.get_function("k"), (*counting(cp), np.int32(0), np.int32(N))
    fast = result_for(kernel, TILES, PARAMETERS).wrap(kernel)
    for _ in range(3):
        side_by_side(cp, lambda _, stream: fast((4,), (32,), args, stream=stream))
    assert cp.ndarray((), "i4", module.get_global("count")) == 6 * 128 * N


@pytest.mark.parametrize("dtype", ["u1", "f4", "c16", BODY, np.dtype([("flag", "u1"), ("x", "f8")])])
def test_only_the_scalars_that_changed_are_stored(cp, dtype):
    rng, shape = np.random.default_rng(0), (37, 21)
    start, others = (
        rng.integers(65, 256, (*shape[::-1], np.dtype(dtype).itemsize), "u1").view(dtype)[..., 0].T
        for _ in "ab"
    )
    packed, target = le.Layout.parse(TILES, shape).pack(plain.uploaded(start)), plain.uploaded(others)
    before = packed.snapshot()
    for array in (packed, others):
        (array["x"] if start.dtype.names else array.real)[3:9, 5] = 2
    packed.unpack_changes(target, before)
    found = plain.downloaded(target)
    assert found.tobytes() == others.tobytes()


def test_two_streams_each_write_their_own_elements_of_a_packed_array(cp):
    packed = le.Layout.parse(TILES, (N, N)).pack(counting(cp)[1])
    flat = packed.ravel()

    def add_one(row, stream):
        with stream:
            flat[row * N : row * N + 5] += 1

    for count in (1, 2, 3):
        side_by_side(cp, add_one)
        assert packed[:2, 0].tolist() == [count, count]


@pytest.mark.parametrize("is_packed", [False, True])
def test_a_graph_replays_a_wrapped_launch_and_touches_nothing_else(cp, kind, is_packed, tmp_path):
    tuned, (A, B), stream = Tuned(cp, kind, tmp_path), counting(cp), cp.cuda.Stream(non_blocking=True)
    arrays = tuned.result.pack(A, B, 0, N)[:2] if is_packed else (A, B)
    cp.cuda.Device().synchronize()
    with stream:
        tuned.launch(*arrays, stream=stream)
        stream.synchronize(), stream.begin_capture()
        tuned.launch(*arrays, stream=stream)
        graph = stream.end_capture()
        del tuned
        gc.collect(), arrays[1].fill(0)
        others = [cp.full((N, N), 7, "f4") for _ in range(6)]
        graph.launch(stream), stream.synchronize()
        assert all((one == 7).all() for one in others) and (arrays[1] == A).all()


def test_work_on_a_packed_array_is_not_captured(cp):
    packed, stream = le.Layout.parse(TILES, (N, N)).pack(counting(cp)[0]), cp.cuda.Stream(non_blocking=True)
    with stream:
        stream.begin_capture()
        with pytest.raises(RuntimeError, match="before or after the capture"):
            packed += 1
        stream.end_capture()


VIEWS = {
    "slice": lambda cp, whole: whole[:N],
    "DLPack": lambda cp, whole: cp.from_dlpack(whole[:N]),
    "pointer": lambda cp, whole: cp.ndarray((N, N), "f4", whole.data),
    "interface": lambda cp, whole: cp.asarray(numba_cuda().as_cuda_array(whole[:N])),
}


@pytest.mark.parametrize("view", VIEWS)
def test_a_kernel_reaches_past_a_view(cp, kind, view, tmp_path):
    tuned, (A, B) = Tuned(cp, kind, tmp_path), counting(cp, N + 32)
    views = [VIEWS[view](cp, whole) for whole in (A, B)]
    tuned.launch(*views, rows=N + 32)
    assert bool((A == B).all())
    if kind == "c":
        with pytest.warns(UserWarning, match="is not packed: it is a view"):
            assert tuned.result.pack(*views, np.int32(0), np.int32(N))[1] is views[1]


def test_tuning_refuses_a_view_that_the_kernel_may_write_past(cp):
    views = [cp.from_dlpack(whole[:N]) for whole in counting(cp, N + 32)]
    for statement, message in [
        ("B[i * n + j] = A[i * n + j]", "out of range"),
        ("B[i * n + j] = (size_t)B % 7", r"pass B\.copy\(\)"),
    ]:
        kernel = cp.RawKernel(IN_C.replace("STATEMENT", statement), "k")
        call = (N // 32,), (32,), (*views, np.int32(32), np.int32(N))
        with pytest.raises((le.InputError, le.KernelError), match=message):
            le.validate(result_for(kernel, TILES, PARAMETERS), kernel, call, budget=2)


def test_arrays_of_their_own_are_known_as_such(cp):
    on_device = numba_cuda().device_array((301, 7), "f4")
    owners = on_device, cp.zeros((301, 7), "f4", order="F"), cp.arange(21).reshape(3, 7).T
    assert all(plain.is_whole_allocation(plain.as_cupy(one)) for one in owners)
    assert not any(plain.is_whole_allocation(plain.as_cupy(one[:-1])) for one in owners)


def test_one_past_the_end_of_2_gib(cp):
    if cp.cuda.Device().mem_info[0] < 8 << 30:
        pytest.skip("needs 8 GiB of GPU memory")
    source = 'extern "C" __global__ void k(const float* A, float* B, long long n) { *B = (A + n)[-1]; }'
    kernel, A, B = cp.RawKernel(source, "k"), cp.zeros((32768, 16384), "f4"), cp.zeros(1, "f4")
    A[-1, -1] = 5
    result = result_for(kernel, TILES, ("A", "B", "n"), "A")
    result.wrap(kernel)((1,), (1,), result.pack(A, B, np.int64(A.size)))
    assert B[0] == 5


@pytest.mark.parametrize(
    ("statement", "before"),
    [
        ("B[i * n + j] = A[i * n + j] + 0.3f * (1.0f / n)", ""),
        (
            "B[i * n + j] = part(A[i * n + j]) + j",
            "__device__ __noinline__ float part(float x) { return 0.3f * x; }",
        ),
    ],
)
def test_arithmetic_rounds_as_it_did_at_every_size(cp, statement, before):
    kernel = cp.RawKernel(before + IN_C.replace("STATEMENT", statement), "k")
    fast = result_for(kernel, "F", PARAMETERS).wrap(kernel)
    for n in (50, 70, 77, 130):
        A = cp.asarray(np.random.default_rng(n).random((64, n), "f4") / 100)
        outputs = cp.zeros_like(A), cp.zeros_like(A)
        for run, B in zip((kernel, fast), outputs):
            run((2,), (32,), (A, B, np.int32(0), np.int32(n)))
        assert outputs[0].get().tobytes() == outputs[1].get().tobytes()


@pytest.mark.parametrize(
    "read",
    [
        "x = last(table, n);",
        'asm volatile("cp.async.ca.shared.global [%0], [%1], 4; cp.async.wait_all;" '
        ':: "r"((int)__cvta_generic_to_shared(&x)), "l"(*table + 1) : "memory");',
    ],
)
def test_a_pointer_from_memory_sees_what_the_kernel_wrote(cp, read):
    source = f"""
    __device__ float last(float** t, int n) {{ return n ? last(t, n - 1) * last(t, n / 2) : t[0][1]; }}
    extern "C" __global__ void k(float* A, float* out, float** table, int n) {{
        __shared__ float x; A[1] = 3; __syncthreads(); {read} __syncthreads(); *out = x; }}"""
    kernel, A, out = cp.RawKernel(source, "k"), cp.zeros((40, 50), "f4"), cp.zeros(1, "f4")
    fast = result_for(kernel, TILES, ("A", "out", "table", "n"), "A").wrap(kernel)
    fast((1,), (1,), (A, out, cp.array([A.data.ptr], "u8"), np.int32(0)))
    assert out[0] == 3


@pytest.mark.parametrize("backend", ["nvrtc", "nvcc"])
def test_macros_and_mangled_names(cp, backend):
    source = IN_C.replace("STATEMENT", "B[i * n + j] = N * A[i * n + j]").replace("float", "T")
    source = "#define N 2\n#define T float\nnamespace rows {" + source.removeprefix('extern "C"') + "}"
    kernel = cp.RawModule(code=source, backend=backend).get_function("_ZN4rows1kEPKfPfii")
    (A, B), result = counting(cp), result_for(kernel, TILES, PARAMETERS)
    result = replace(result, calls=(replace(result.calls[0], name="k"),))
    result.wrap(kernel)((N // 32,), (32,), (A, B, np.int32(0), np.int32(N)))
    assert bool((2 * A == B).all())


def test_under_keep_the_kernel_itself_takes_what_pack_gives(cp):
    kernel = cp.RawKernel(RECORDS.replace("P(i)", "P[i]"), "drift")
    values = np.zeros(100, BODY)
    values["v"] = 2
    result = made_up_result({"P": le.Layout.parse("C", 100)}, "drift", parameters=("P", "n"))
    result = replace(result, backend="cuda_c", chosen=0)
    args = result.pack(plain.uploaded(values), np.int32(100))
    kernel((4,), (32,), args), result.wrap(kernel)((4,), (32,), args)
    values["x"] = 4
    for found in (args[0].get(), args[0].copy().get(), args[0].unpack().get(), args[0].copy_to_host()):
        np.testing.assert_array_equal(found, values)
    assert (args[0]["x"] == 4).all() and args[0].layout.shape == (100,)


FROZEN = """import sys
import numpy as np
from numba import cuda

SCALE, TABLE, settings = 2, np.ones(4), type(sys)("settings")
settings.shift, INNER = 1, 5

@cuda.jit
def inner():
    return INNER

@cuda.jit(OPTIONS)
def k(A, B):
    i, j = cuda.grid(2)
    B[i, j] = A[i, j] * SCALE + TABLE[j % 4] + settings.shift + inner()
"""


@pytest.mark.parametrize("options", ["", "cache=True", "'void(f4[:, ::1], f4[:, ::1])'"])
@pytest.mark.parametrize("change", ["", "SCALE = 3", "TABLE[1] = 7", "settings.shift = 4", "INNER = 0"])
def test_a_wrapped_kernel_has_the_globals_that_the_original_froze(cp, change, options, tmp_path):
    numba_cuda()
    (path := tmp_path / "frozen.py").write_text(FROZEN.replace("OPTIONS", options))
    module, (A, expected), result = import_file(path), counting(cp), numba_result("AB")
    module.k[(64, 64), (16, 16)](A, expected)
    exec(change, vars(module))
    for args in ((A, cp.zeros_like(A)), result.pack(A, cp.zeros_like(A))):
        with warnings.catch_warnings(record=True) as said:
            warnings.simplefilter("always")
            result.wrap(module.k)[(64, 64), (16, 16)](*args)
        assert (args[1] == expected).all()
        assert any("runs untuned" in str(one.message) for one in said) == bool(change)


@pytest.mark.parametrize("dtype", ["f4", np.dtype([("x", "f4"), ("y", "f8")], align=True)])
def test_the_proof_launches_numbas_own_kernel_and_the_wrapper_on_the_same_values(cp, dtype, tmp_path):
    statement = "B[i, j] = A[i, j]" if dtype == "f4" else "B[i, j].y = A[i, j].x"
    (path := tmp_path / "rows.py").write_text(IN_NUMBA.replace("STATEMENT", statement))
    arrays = [np.full((N, N), value, dtype) for value in (1, 0)]
    runner = open_runner(from_calls([le.Call(import_file(path).k[N // 4, 4], (*arrays, 0, N))]), True, 60)
    (step,), outputs = runner.analysis.program.steps, []
    for plan, packs in (
        ({}, False),
        *(({"B": le.Layout.parse(TILES, (N, N))}, one) for one in (False, True)),
    ):
        trial = runner.as_called(step, plan, packs)
        trial.call()
        found = trial.outputs()["B"]
        outputs.append(found.get() if dtype == "f4" else found["y"])
    assert all((one == 1).all() for one in outputs) and (arrays[1] == np.zeros((), dtype)).all()
