"""Patches for CUDA C, applied with `patch` and compared with the kernel as it was."""

import os
import random
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest

import layoutevo as le
from experiments.gpu_kernels import in_c
from experiments.gpu_patches import by_its_usage, patch_of, patched
from experiments.harness import application
from layoutevo.applications import NAMES, builtin
from layoutevo.backends.registry import open_runner
from layoutevo.cuda.library import Build, ptx_of
from layoutevo.handover.edit import NoEdit
from layoutevo.measure.check import identical
from layoutevo.packed.gpu.plain import as_cupy, downloaded
from layoutevo.pipeline.binding import from_calls
from layoutevo.program import Launch
from tests.cuda_on_the_host import any_cupy, assert_trial_is_right  # noqa: F401
from tests.differential.gpu_kernels import BLOCK, gpu_case
from tests.support import import_file, run_python

pytest.importorskip("tree_sitter_cuda")
pytestmark = [pytest.mark.usefixtures("any_cupy"), pytest.mark.slow]

SEEDS = int(os.environ.get("LAYOUTEVO_GPU_SEEDS", "8"))
TILES = "1,1,0,0/C"
BODY = np.dtype([("mass", "f8"), ("x", "f4"), ("v", "f4", 3)], align=True)
FILE = '''import cupy as cp

# The author's comment.
SOURCE = r"""
struct Body {{ double mass; float x, v[3]; }};
{helpers}
extern "C" __global__ void kernel(const float* A, float* B, Body* P, int m, int n) {{
    int j = blockIdx.x * blockDim.x + threadIdx.x, i = blockIdx.y * blockDim.y + threadIdx.y;
    if (i >= m || j >= n) return;  // A[0] is here, über alles
    {body}
}}"""
kernel = cp.RawKernel(SOURCE, "kernel")
'''


def on_the_host(array):
    return array if isinstance(array, np.ndarray) else downloaded(array)


def copies(values):
    return {name: as_cupy(one.copy(order="K")) if np.ndim(one) else one for name, one in values.items()}


def arguments(m, n, order="C"):
    rng = np.random.default_rng(0)
    A, P = rng.integers(9, size=(m, n)).astype("f4", order=order), np.zeros((m, n), BODY)
    for name in BODY.names:
        P[name] = rng.integers(9, size=P[name].shape)
    return {"A": A, "B": np.zeros((m, n), "f4"), "P": P, "m": np.int32(m), "n": np.int32(n)}


def runner_for(kernel, values, grid=(3, 5)):
    return open_runner(from_calls([le.Call(kernel, (grid, BLOCK, tuple(values.values())))]), True, 60)


def handovers(tmp_path, text, layouts, values=None):
    (tmp_path / "user.py").write_bytes(text.encode())
    kernel = import_file(tmp_path / "user.py").kernel
    runner = runner_for(kernel, values or arguments(20, 24))
    buffers = runner.analysis.program.buffers
    plan = {name: le.Layout.parse(layout, buffers[name].shape) for name, layout in layouts.items()}
    return kernel, [*runner.handovers(plan)]


def assert_same_answers(kernel, handover, values, folder, grid=(3, 5)):
    """Of the second entry on packed arrays, and of the kernel under its own name on plain ones."""
    folder.mkdir(exist_ok=True)
    expected, plain, scope = copies(values), copies(values), patched(handover, folder)
    kernel(grid, BLOCK, tuple(expected.values()))
    scope["kernel"](grid, BLOCK, tuple(plain.values()))
    scope |= copies(values)
    for work in by_its_usage(handover.usage, scope, [Launch("kernel", grid, BLOCK)]):
        work()
    for name in [name for name in values if np.ndim(values[name])]:
        assert identical(on_the_host(expected[name]), on_the_host(plain[name])), name
        assert identical(on_the_host(expected[name]), on_the_host(scope[name])), name


@pytest.mark.parametrize("seed", range(SEEDS))
def test_a_random_kernel_gives_its_answer_when_edited(any_cupy, seed, tmp_path):  # noqa: F811
    """Only arrays that share a pointer are left as they are. The patch also serves other extents."""
    case = gpu_case("c", seed)
    name = repr(case.c_name)
    text = f'import cupy as cp\n\nSOURCE = """{case.source}"""\n'
    text += f"kernel = cp.RawModule(code=SOURCE, name_expressions=[{name}]).get_function({name})\n"
    (tmp_path / "user.py").write_text(text)
    kernel, values = import_file(tmp_path / "user.py").kernel, case.arrays | dict(zip("mn", case.scalars))
    runner = runner_for(kernel, values, case.grid)
    shared = {one: buffer for one, buffer in runner.analysis.program.buffers.items() if one == "tile"}
    plan = {
        one: layout for one, layout in case.plan.items() if "? A : A2" not in case.source or "A" not in one
    }
    plan |= {one: le.Layout.parse(case.rng.choice(["C+1", "xor=1,0,0,3/C"]), (8, 16)) for one in shared}
    for handover in runner.handovers(plan):
        assert_same_answers(kernel, handover, values, tmp_path / "patched", case.grid)
        assert_trial_is_right(any_cupy, runner, handover)
    other = gpu_case("c", seed + 1000)
    values = {one: array if one == "P" else array.astype(case.dtype) for one, array in other.arrays.items()}
    assert_same_answers(
        kernel, handover, values | dict(zip("mn", other.scalars)), tmp_path / "patched", other.grid
    )


@pytest.mark.parametrize("name", [name for name in NAMES if f"{name}/h100" in le.catalogue()])
def test_a_builtin_has_a_short_patch_for_its_plan(name, tmp_path):
    result, app = le.load(Path(le.__path__[0], "chromosomes", f"{name}.h100.json")), builtin(name)
    if result.verdict != "switch":
        return
    rng = random.Random(name)
    shape = [extent if extent < 10 else rng.randint(33, 40) for extent in app.gpu_shape]
    shape = "x".join(map(str, shape[:1] if app.square else shape))
    runner = open_runner(application(name, shape, "gpu"), True, 60)
    (step,), best = runner.program.steps, result.recommended
    for handover in runner.rewritten(best.rewrites).handovers(best.plan):
        assert patch_of(handover).count(b"\n+") <= 120 and b"\n-" not in patch_of(handover)
    scope = patched(handover, tmp_path) | copies(step.values())
    if best.plan:
        for work in by_its_usage(handover.usage, scope, step.kernel.launches):
            work()
        for place, expected in app.reference(*step.values().values()).items():
            for field in expected.dtype.names or [...]:
                assert np.allclose(on_the_host(scope[place])[field], expected[field], rtol=2e-3, atol=2e-3)
    is_used = any(one.with_block(best.block).block != one.block for one in step.kernel.launches)
    assert is_used == (best.block in [value for key, value in scope.items() if key.endswith("_BLOCK")])


@pytest.mark.parametrize(
    ("helpers", "body"),
    [
        ("", "for (int k = -j; k < 2 * n; k++) if (i * n + k < m * n && i) B[i * n + j] += A[i * n + k];"),
        ("", "for (unsigned k = 0; k < m; k++) B[j + n * i] += A[(size_t)k * n + j];"),
        ("", "A += i * n, B += i * n; B[j] = *A++; B[j] += A[j - 1];"),
        (
            "",
            "const float* p; p = &A[j]; while (p - A < i * n) p += n; auto q = p; *(B + (p - A)) = __ldg(q);",
        ),
        ("#define U(r, c) A[(r) * n + (c)]\n#define TWICE(r) (2 * U(r, j))", "B[i * n + j] = TWICE(i);"),
        ("#define AT(p, r) p[(r) * n + j]", "B[i * n + j] = AT(A, m - 1 - i);"),
        (
            "__device__ float last(const float* __restrict__ row, int n) { return row[n - 1]; }\n"
            "__device__ float ends(const float row[], int n) { return row[0] + last(row, n); }",
            "B[i * n + j] = ends(A + i * n, n);",
        ),
        (
            "__device__ float& at(float* to, int k) { return to[k]; }",
            "at(B, i * n + j) = A[A[j] > 4 ? j : 0];",
        ),
        ("", "Body& p = P[i * n + j]; const Body& q = p; p.x = q.mass + p.v[1];"),
        ("", "Body* p = P + i * n; Body b = p[j]; b.v[2] = (*p).mass; if (j) P[i * n + j] = b;"),
    ],
)
def test_pointers_are_followed(helpers, body, tmp_path):
    layouts = {"A": TILES, "B": "F+3", "P": f"{TILES}@x|mass"}
    kernel, found = handovers(tmp_path, FILE.format(helpers=helpers, body=body), layouts)
    assert len(found) == 2 + body.startswith("for")
    for handover in found[:-1]:
        assert "# The author's comment." in handover.edit.files[tmp_path / "user.py"].decode()
        assert_same_answers(kernel, handover, arguments(37, 13), tmp_path / "patched")


def test_a_row_length_that_is_not_the_arrays_is_right_or_refused(tmp_path):
    body = "for (int k = 0; k < m; k++) B[i * n + j] += A[k * n + j];"
    kernel, (flat, by_rows, _) = handovers(tmp_path, FILE.format(helpers="", body=body), {"A": TILES})
    values = arguments(20, 24) | {"n": np.int32(17)}
    assert_same_answers(kernel, flat, values, tmp_path / "patched")
    with pytest.raises(AssertionError, match=r"^$"):
        assert_same_answers(kernel, by_rows, values, tmp_path / "patched")


def test_an_array_in_f_order_is_counted_in_that_order(tmp_path):
    text = FILE.format(helpers="", body="for (int k = 0; k < n; k++) B[i * n + j] += k * A[k * m + i];")
    kernel, found = handovers(tmp_path, text, {"A": TILES}, arguments(20, 24, "F"))
    for handover in found:
        assert_same_answers(kernel, handover, arguments(11, 40, "F"), tmp_path / "patched")
    with pytest.raises(AssertionError, match=r"^$"):
        assert_same_answers(kernel, found[0], arguments(11, 40), tmp_path / "patched")


def test_two_kernels_of_one_module_share_their_packed_arrays(tmp_path):
    """They also take turns with the arrays, and an array too large for `int` offsets compiles."""
    text = FILE.format(helpers="", body="B[i * n + j] = A[(m - 1 - i) * n + j] + 1;")
    second = 'extern "C" __global__ void twice(float* to) { to[threadIdx.x + 16 * threadIdx.y] *= 2; }'
    text = text.replace('}"""', f'}}\n{second}"""') + 'twice = cp.RawKernel(SOURCE, "twice")\n'
    (tmp_path / "user.py").write_text(text)
    user, values = import_file(tmp_path / "user.py"), arguments(20, 24)
    A, B, *rest = values.values()
    calls = [le.Call(user.kernel, ((2, 3), BLOCK, (*pair, *rest))) for pair in ((A, B), (B, A))]
    runner = open_runner(from_calls([*calls, le.Call(user.twice, ((1,), BLOCK, (A,)))]), True, 60)
    with pytest.raises(NoEdit, match="two layouts"):
        [*runner.handovers({"A": le.Layout.parse(TILES, A.shape)})]
    handover, _ = runner.handovers(dict.fromkeys("AB", le.Layout.parse(TILES, A.shape)))
    (tmp_path / "patched").mkdir()
    new, (A, B, *rest) = patched(handover, tmp_path / "patched"), copies(values).values()
    packed = [*map(new["pack_tiled"], (A, B))]
    for kernel, twice, arrays in (
        (user.kernel, user.twice, (A, B)),
        (new["kernel_packed"], new["twice_packed"], packed),
    ):
        kernel((2, 3), BLOCK, (*arrays, *rest)), twice((1,), BLOCK, (arrays[1],))
        kernel((2, 3), BLOCK, (*arrays[::-1], *rest))
    new["unpack_tiled"](packed[0], B)
    assert (A == B).all() and A.any()
    large = new["compiled_for_packed"]("twice", True, A_SHAPE=(1 << 17, 1 << 16), B_SHAPE=(1, 1))
    assert "#define INDEX long long" in large.code and ptx_of(large.code, Build())


def test_empty_arrays_are_packed(tmp_path):
    text = FILE.format(helpers="", body="B[i * n + j] = A[i * n + j] + P[j].x;")
    kernel, (handover, *_) = handovers(tmp_path, text, {"A": "skew=1+0/C", "B": TILES, "P": "C@x"})
    assert_same_answers(kernel, handover, arguments(0, 5), tmp_path / "patched")


@pytest.mark.parametrize(
    ("helpers", "body", "reason"),
    [
        ("", "B[0] = ((const float2*)A)[j].y;", "is cast"),
        ("", "B[0] = reinterpret_cast<const float2&>(A[j]).y;", "address of an element"),
        ("", "const float& a = A[j]; B[0] = (&a)[1];", "address of an element"),
        ("", "B[0] = (j ? A : B)[i];", "other memory"),
        ("", "const float* p = A; if (j) p = B; B[0] = *p;", "other memory"),
        ("", "const float* rows[] = {A, A + n}; B[0] = rows[i & 1][j];", "other than to reach"),
        ("", "B[0] = (size_t)A % 16;", "is cast"),
        ("", "{ const float* A = B; B[0] = A[1]; }", "other than to reach"),
        ("", "const volatile float* p = A + j; B[0] = *p;", "volatile"),
        ("", "memcpy(B, A + j, 8);", "passed to memcpy"),
        ("", "const float* v = P[j].v; B[0] = v[4];", "used as a whole"),
        ("", "auto b = P[j]; b.x = 1; B[0] = b.x;", "other than by its fields"),
        (
            "__device__ float first(const float* p) { return *p; }",
            "B[0] = first(A) + first(B);",
            "other memory",
        ),
    ],
)
def test_other_uses_are_refused_with_their_line(helpers, body, reason, tmp_path):
    with pytest.raises(NoEdit, match=reason) as refusal:
        handovers(tmp_path, FILE.format(helpers=helpers, body=body), {"A": TILES, "P": "C@x"})
    assert refusal.value.line == f"{tmp_path / 'user.py'}:10"


@pytest.mark.parametrize(
    ("helpers", "body", "reason"),
    [
        ("#define NEXT(x) (&(x))[1]", "B[0] = NEXT(A[j]);", "address of an element"),
        ("__device__ float next(const float& a) { return (&a)[1]; }", "B[0] = next(A[j]);", "address of an"),
        ("__device__ const float* row(const float* p) { return p + 1; }", "B[0] = *row(A);", "is returned"),
        ("#define GLUE(a, b) a##b", "B[0] = GLUE(A,)[j];", "puts names together"),
        ("__device__ int launches;", "B[0] = A[j] + launches;", "share this variable"),
    ],
)
def test_what_hides_a_use_is_refused_with_its_line(helpers, body, reason, tmp_path):
    with pytest.raises(NoEdit, match=reason) as refusal:
        handovers(tmp_path, FILE.format(helpers=helpers, body=body), {"A": TILES})
    assert refusal.value.line == f"{tmp_path / 'user.py'}:6"


@pytest.mark.parametrize(
    ("old", "new"),
    [("const float* A", "const float2* A"), ("float x, v[3];", "float v[3], x;")],
)
def test_a_pointer_of_another_type_is_refused(old, new, tmp_path):
    text = FILE.format(helpers="", body="B[0] = P[j].x + sizeof(A[j]);").replace(old, new)
    with pytest.raises(NoEdit, match="size or the members"):
        handovers(tmp_path, text, {"A": TILES, "P": "C@x"})


@pytest.mark.parametrize("form", ["f-string", "format", "file", "crlf"])
def test_the_source_is_edited_where_it_is_written(form, tmp_path):
    text = FILE.format(helpers="", body="if (j) { B[i * n + j] = 2 * A[i * n + j - 1]; }")
    source = text.split('"""')[1]
    escaped = source.replace("{", "{{").replace("}", "}}").replace("2 *", "{factor} *")
    (tmp_path / "kernel.cu").write_text(source)
    written = {
        "f-string": f'f"""{escaped}"""',
        "format": f'"""{escaped}""".format(factor=factor)',
        "file": '(Path(__file__).parent / "kernel.cu").read_text()',
    }.get(form, f'"""{source}"""')
    text = "from pathlib import Path\nfactor = 2\n" + text.replace(f'r"""{source}"""', written)
    kernel, (handover, *_) = handovers(
        tmp_path, text.replace("\n", "\r\n" if form == "crlf" else "\n"), {"A": TILES}
    )
    assert_same_answers(kernel, handover, arguments(9, 31), tmp_path / "patched")
    assert (tmp_path / "kernel.cu" in handover.edit.files) == (form == "file")
    assert form != "f-string" or b"{factor} * A[A_AT(i * n + j - 1)]" in patch_of(handover)


def test_a_source_that_is_changed_after_it_is_written_is_refused(tmp_path):
    text = FILE.format(helpers="", body="T a = A[j]; B[i * n + j] = a;").replace(
        '}"""', '}""".replace("T", "float")'
    )
    with pytest.raises(NoEdit, match="put together"):
        handovers(tmp_path, text, {"A": TILES})


@pytest.mark.parametrize(
    ("declared", "index", "layout", "changed"),
    [
        ("[SIDE][SIDE]", "[y][x]", "C+1", "tile[SIDE][SIDE + 1];  // padded"),
        ("[SIDE][SIDE]", "[y + 1][x]", "xor=1,0,0,4/C", "tile[y + 1][x ^ ((y + 1) & 15)]"),
        ("[SIDE][SIDE]", "[0][y * SIDE + x]", "C+1", "[(y * SIDE + x) / SIDE][(y * SIDE + x) % SIDE]"),
        ("[256]", "[y * 16 + x]", "C+1", "tile[256 + 256 / 32];"),
        ("[256]", "[y * 16 + x]", "xor=1,0,0,3/C", "[(y * 16 + x) ^ ((y * 16 + x) / 32 & 7)]"),
    ],
)
def test_a_shared_array_is_edited_in_place(declared, index, layout, changed, tmp_path):
    body = f"""__shared__ float tile{declared};
    int x = threadIdx.x, y = threadIdx.y;
    tile{index} = A[i * n + j];
    __syncthreads();
    x = 15 - x, y = 7 - y;
    B[i * n + j] = tile{index};"""
    text = FILE.format(helpers="#define SIDE 16", body=body)
    kernel, (handover, *_) = handovers(tmp_path, text, {"tile": layout}, arguments(40, 48))
    assert changed in patch_of(handover).decode() and b"packed" not in patch_of(handover)
    assert_same_answers(kernel, handover, arguments(40, 48), tmp_path / "patched")
    with pytest.raises(NoEdit, match="address of an element"):
        handovers(tmp_path, text.replace(f"= tile{index}", f"= (&tile{index})[0]"), {"tile": layout})


@pytest.mark.parametrize("case", ["c", "numba", "shared"])
def test_evolve_writes_a_patch_that_gains(cp, case, tmp_path):
    kernel = {
        "c": 'kernel = cp.RawKernel(r"""\n'
        'extern "C" __global__ void kernel(const float* A, float* B, int n) {\n'
        "    int i = blockIdx.x * blockDim.x + threadIdx.x, j = blockIdx.y * blockDim.y + threadIdx.y;\n"
        '    B[i * n + j] = 2 * A[i * n + j];\n}""", "kernel")',
        "numba": "@cuda.jit\ndef kernel(A, B, n):\n    i, j = cuda.grid(2)\n    B[i, j] = 2 * A[i, j]",
        "shared": f'kernel = cp.RawKernel(r"""{in_c.TRANSPOSE}""", "transpose")',
    }[case]
    (tmp_path / "user.py").write_text(
        f"import cupy as cp\nimport numpy as np\nfrom numba import cuda\n\n{kernel}\n\n\ndef inputs():\n"
        "    A = cp.random.rand(8192, 8192, dtype=cp.float32)\n"
        f"    grid = 256, {256 if case == 'shared' else 1024}\n"
        "    return grid, (32, 8), (A, cp.zeros_like(A), np.int32(8192))\n"
    )
    done = run_python("-m", "layoutevo", "evolve", "user.py:kernel", "--out", "run", cwd=tmp_path)
    assert (tmp_path / "run" / "layouts.patch").exists(), done.stdout + done.stderr
    print(done.stdout)
    text = (tmp_path / "run" / "layouts.patch").read_text()
    assert (
        re.search("tile" if case == "shared" else "kernel_(packed|fast)|KERNEL_BLOCK", text)
        and "import layoutevo" not in text
    )
    subprocess.run(["patch", "-p1", "-i", "run/layouts.patch"], cwd=tmp_path, check=True)
