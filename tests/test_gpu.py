"""On a real GPU. These skip without one, unless LAYOUTEVO_GPU=1."""

import json
import random
import subprocess

import numpy as np
import pytest

import layoutevo as le
from layoutevo.applications import NAMES, builtin
from layoutevo.backends.registry import open_runner
from layoutevo.pipeline.sources import load_program
from layoutevo.program import Origin
from tests.support import (
    SMALL_SHAPES,
    all_offsets,
    assert_matches_reference,
    doc_blocks,
    import_file,
    made_up_result,
    random_layout,
    random_merger,
    run_example,
    run_exports,
    run_python,
)

FLIP = """
__device__ float at(const float* A, int i, int j) { return A(i, j); }
extern "C" __global__ void flip(const float* A, float* B, float* sums, int n) {
    int j = blockIdx.x * blockDim.x + threadIdx.x, i = blockIdx.y * blockDim.y + threadIdx.y;
    if (i >= n || j >= n) return;
    B(i, j) = at(A, j, i);
    if (i == j) atomicAdd(&sums(i % 4, 0), 1.0f);
}
"""


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(("dtype", "power_of_two"), [("float32", False), ("float64", True)])
def test_application_matches_its_reference_in_many_layouts(cp, name, dtype, power_of_two):
    shape = builtin(name).fitted((32,)) if power_of_two else SMALL_SHAPES[name]
    application = load_program(Origin((name,), shape=shape, dtype=dtype), "gpu")
    runner, step, rng = open_runner(application, True, 60), application.steps[0], random.Random(name)
    shapes = {key: array.shape for key, array in application.buffers.items()}
    plans = [
        {},
        *({key: le.Layout.parse(text, s) for key, s in shapes.items()} for text in ("F+3", "morton")),
    ]
    fields = {key: [field.name for field in array.fields] for key, array in application.buffers.items()}
    plans += [{key: random_layout(rng, s, twisted=True, fields=fields[key]) for key, s in shapes.items()}]
    first = next(iter(shapes.values()))
    if len(alike := [key for key, s in shapes.items() if s == first]) > 1:
        plans.append(random_merger(rng, first, alike))
    for plan in plans:
        trial = runner.prepare(step, plan)
        trial.call()
        assert_matches_reference(
            builtin(name), step.values(), {k: cp.asnumpy(v) for k, v in trial.outputs().items()}
        )
    assert runner.traces(lambda buffers: (0, 0), 60)[0].samples


def test_more_than_2_to_the_32_elements_round_trip(cp):
    shape = (66000, 66001)
    if cp.cuda.Device().mem_info[0] < 24 << 30:
        pytest.skip("needs 24 GiB of GPU memory")
    values = (cp.arange(shape[0]) % 251).astype(np.uint8)[:, None] + (cp.arange(shape[1]) % 241 * 7).astype(
        np.uint8
    )
    layout = le.Layout.parse("1,1,0,0,1,0/F", shape)
    packed = layout.pack(values)
    assert values.size > 2**32 and layout.offset(-1, -1) > 2**32
    assert int(packed.storage[layout.offset(-1, -1)]) == int(values[-1, -1])
    assert bool((packed.unpack() == values).all())
    out = cp.zeros(1, np.uint8)
    peek = le.CudaKernel(
        "__global__ void peek(unsigned char* A, unsigned char* out) { out[0] = A(65990, 65995); }", "peek"
    )
    peek((1,), (1,), (packed, out))
    assert int(out[0]) == int(values[65990, 65995])


def test_a_built_in_whose_one_call_repays_its_packing_gets_a_verdict(cp):
    assert le.evolve("mmt-ijk", device="gpu", shape="2048", budget=40).verdict == "switch"


def test_users_kernel_is_tuned_and_used(cp):
    n, kernel = 4096, le.CudaKernel(FLIP, "flip")
    A = cp.asarray(np.random.default_rng(0).random((n, n), np.float32))
    args, grid, block = (
        (A, cp.zeros_like(A), cp.zeros((4, 4), np.float32), np.int32(n)),
        (n // 32, n // 8),
        (32, 8),
    )
    result = le.evolve(kernel, (grid, block, args), budget=15)
    assert result.verdict == "switch" and not args[1].any()
    before, after = (
        sum(row.sectors_per_request for row in side.coalescing) for side in (result.before, result.after)
    )
    assert after < before or not result.recommended.plan  # another block may do as well
    packed = result.pack(*args)
    kernel(grid, block, packed)
    np.testing.assert_array_equal(packed[1].get(), A.get().T)
    assert packed[2].get().sum() == n and not args[1].any()
    result.wrap(kernel)(grid, block, args)
    assert bool((args[1] == A.T).all()) and args[2].sum() == (2 * n if packed[2] is args[2] else n)


def test_bad_arguments_and_indices_are_named(cp):
    kernel, A = le.CudaKernel(FLIP, "flip"), cp.zeros((64, 64), np.float32)
    with pytest.raises(le.InputError, match="takes 4 arguments, not 2"):
        kernel((2, 8), (32, 8), (A, A))
    with pytest.raises(le.InputError, match="argument n of flip is a Python int"):
        kernel((2, 8), (32, 8), (A, A, A, 64))
    with pytest.raises(le.KernelError, match=r"indexes [AB] out of range: index 64"):
        le.evolve(kernel, ((3, 9), (32, 8), (A, A.copy(), A.copy(), np.int32(65))), budget=5)
    with pytest.raises(le.InputError, match="GiB of GPU memory"):
        le.evolve("jacobi2d", shape=200000, device="gpu")


def test_command_line_on_a_file_then_again_from_its_trace(cp, tmp_path):
    (tmp_path / "k.py").write_text(
        f"import numpy as np\nflip = {FLIP!r}\ndef inputs():\n    A = np.ones((2048, 2048), np.float32)\n"
        "    return (64, 256), (32, 8), (A, A * 0, np.zeros((4, 4), np.float32), np.int32(2048))\n"
    )

    def run(*arguments, env=None):
        done = run_python("-m", "layoutevo", *arguments, "--json", cwd=tmp_path, env=env)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    assert (
        run("evolve", "k.py:flip", "--device", "gpu", "--budget", "8", "--out", "run")["verdict"] == "switch"
    )
    assert (
        run("validate", "run", "--app", "k.py:flip", "--device", "gpu", "--budget", "2")["verdict"]
        == "switch"
    )
    again = run(
        "evolve",
        "k.py:flip",
        "--machine",
        "h100",
        "--trace",
        "run",
        "--generations",
        "2",
        env={"CUDA_VISIBLE_DEVICES": ""},
    )
    assert again["verdict"] == "simulated" and again["evaluations"] > 10


def test_exports_run_in_both_cupy_forms_in_nvcc_and_in_numba(cp, tmp_path, monkeypatch):
    layout = le.Layout.parse("1,0,1,1,0/F+8", (50, 70))
    result, values = made_up_result({"A": layout}), cp.arange(3500, dtype=np.float32).reshape(50, 70)
    header, storage, out = (
        le.source_code(result, "cuda"),
        cp.zeros(layout.size, np.float32),
        cp.zeros_like(values),
    )
    cp.ElementwiseKernel(
        "T value", "raw T packed", "packed[kernel_A_from_plain(i)] = value", preamble=header
    )(values, storage)
    assert bool((storage[cp.asarray(all_offsets(layout))] == values).all())
    read = (
        'extern "C" __global__ void get(const float* A, float* out) { out[blockIdx.x * 70 + '
        "threadIdx.x] = kernel_A_at(A, blockIdx.x, threadIdx.x); }"
    )
    cp.RawKernel(header + read, "get")((50,), (70,), (storage, out))
    assert bool((out == values).all())
    (tmp_path / "main.cu").write_text(
        f"{header}{read}\nint main() {{ return kernel_A_index(49, 69) != {layout.offset(49, 69)}; }}"
    )
    subprocess.run("nvcc main.cu && ./a.out", shell=True, cwd=tmp_path, check=True)

    monkeypatch.setattr(np, "row_stack", np.vstack, raising=False)  # numba-cuda needs it; NumPy 2.5 has none
    from numba import cuda

    (tmp_path / "for_cuda.py").write_text(le.source_code(result, "python"))
    index = import_file(tmp_path / "for_cuda.py").index_A

    @cuda.jit
    def negate(packed, plain):
        plain[cuda.blockIdx.x, cuda.threadIdx.x] = -packed[index(cuda.blockIdx.x, cuda.threadIdx.x)]

    negate[50, 70](storage, out)
    cuda.synchronize()
    assert bool((out == -values).all())


def test_exports_serve_any_extents_inside_kernels_from_nvcc(cp, tmp_path):
    tuned = le.Layout.parse("1,0,1,1,0/F+8", (50, 70))
    shapes = [(50, 70), (1, 1), (33, 200), (257, 9)]
    for language, argument, element in [
        ("cuda", "kernel_A_geometry g, int* A", "kernel_A_at_any(A, g, blockIdx.x, threadIdx.x)"),
        ("cpp", "View A", "A(blockIdx.x, threadIdx.x)"),
    ]:
        given = "g, storage" if language == "cuda" else "View(storage, m, n)"
        view = "using View = cuda::std::mdspan<int, cuda::std::dextents<int, 2>, kernel_A_layout>;"
        (tmp_path / "main.cu").write_text(f"""
            #include <cstdio>
            #include <vector>
            #include <cuda/std/mdspan>
            {le.source_code(made_up_result({"A": tuned}), language)}
            {view * (language == "cpp")}
            __global__ void number({argument}) {{ {element} = 1 + blockIdx.x * blockDim.x + threadIdx.x; }}
            int main() {{
                for (int m, n; scanf("%d %d", &m, &n) == 2;) {{
                    kernel_A_geometry g = kernel_A_bind(m, n);
                    std::vector<int> values(g.size);
                    int* storage;
                    cudaMalloc(&storage, 4 * g.size), cudaMemset(storage, 0, 4 * g.size);
                    number<<<m, n>>>({given});
                    if (cudaMemcpy(values.data(), storage, 4 * g.size, cudaMemcpyDeviceToHost)) return 1;
                    for (int value : values) printf("%d ", value);
                    puts("");
                }}
            }}""")
        line = "nvcc -arch=native -Werror all-warnings main.cu && ./a.out"
        extents = " ".join(f"{m} {n}" for m, n in shapes)
        output = subprocess.check_output(line, shell=True, cwd=tmp_path, input=extents, text=True)
        for shape, row in zip(shapes, output.splitlines(), strict=True):
            found = np.array(row.split(), int)[all_offsets(tuned.carried(shape))]
            np.testing.assert_array_equal(found.ravel(), 1 + np.arange(found.size))


def test_the_manuals_gpu_examples(cp, tmp_path):
    run_example("\n".join(doc_blocks("docs/gpus.md", "python")), tmp_path)
    run_exports(tmp_path)
    (example,) = (block for block in doc_blocks("docs/export.md", "python") if "import cupy" in block)
    run_example(example, tmp_path)
