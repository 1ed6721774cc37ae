"""Exports are compiled and run, and every offset and packed byte is compared with the definition."""

import platform
import random
import subprocess
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from llvmlite import binding

import layoutevo as le
from layoutevo.export.text import identifiers
from layoutevo.layout.expression import EXTENT, INDEX, leaves
from layoutevo.layout.source import EXTENT_NAMES, INDEX_NAMES, PYTHON
from layoutevo.program import Buffer
from tests.support import (
    all_addresses,
    all_offsets,
    import_file,
    layouts,
    made_up_result,
    mdspan_flags,
    random_layout,
    random_merger,
    random_record,
)

STRICT = ["-Wall", "-Wextra", "-Werror", "-pedantic", "-O1"]
SHAPES = [(70,), (33, 50), (64, 64), (300, 9), (9, 10, 11), (6, 7, 5, 3), (1, 5), (2, 3, 4, 2, 3, 2)]
PLAN = {f"A{n}": random_layout(random.Random(n), SHAPES[n % 8], twisted=n >= 12) for n in range(24)}
PLAN["cells"] = le.Layout.parse("cell/2,1,0,2,1,0/C", (9, 10, 11, 3))
C_NAMES = {"float32": "float", "float64": "double", "uint8": "unsigned char", "int16": "short"}
HAS_BMI2 = binding.get_host_cpu_features().get("bmi2", False)
NEEDS_BMI2 = pytest.mark.skipif(not HAS_BMI2, reason="this CPU has no BMI2")
TARGETS = [
    ("c", []),
    ("cpp", []),
    ("cuda", ["-fsanitize=undefined", "-fno-sanitize-recover", "-O0"]),
    ("cuda", ["-DLAYOUTEVO_INDEX=int"]),
    pytest.param("c", ["-mbmi2", "-DLAYOUTEVO_DEPOSIT=1"], marks=NEEDS_BMI2),
    pytest.param("cpp", ["-mbmi2", "-DLAYOUTEVO_DEPOSIT=1", "-O0"], marks=NEEDS_BMI2),
]


def values_of(layout):
    return np.arange(1, np.prod(layout.shape) + 1, dtype=np.int64).reshape(layout.shape)


def shapes_for(name):
    """Six: the tuned one, the least, and random ones."""
    rng, tuned = random.Random(name), PLAN[name].shape
    others = [tuple(rng.randint(1, extent + extent // 2 + 1) for extent in tuned) for _ in range(4)]
    return [tuned, (1,) * len(tuned), *others]


def expected_output(layout, size):
    """Every offset, the packed storage, and the values unpacked again."""
    offsets, values, storage = all_offsets(layout), values_of(layout), np.zeros(size, np.int64)
    storage[offsets] = values
    return [offsets.ravel(), storage, values.ravel()]


def round_trip(name, language):
    """A block that tries the functions for the tuned shape, and then the others at shapes from its input."""
    rank, prefix = len(PLAN[name].shape), f"kernel_{name}"
    indices, extents = ", ".join("ijklmn"[:rank]), ", ".join(f"e[{axis}]" for axis in range(rank))
    loops = "".join(f"for (int {i} = 0; {i} < e[{axis}]; {i}++) " for axis, i in enumerate("ijklmn"[:rank]))
    view, offset = "", f"{prefix}_index_any(g, {indices})"
    if language == "cpp":
        kind = f"cuda::std::mdspan<int64_t, cuda::std::dextents<int, {rank}>, {prefix}_layout>"
        view = f"{kind} v(packed, {extents});"
        offset = f"&v({indices}) - packed"
    tuned_offset = f"{prefix}_index({indices})"
    if language == "cuda":
        tuned_offset = (
            f"{prefix}_from_plain(at) == {tuned_offset} ? &{prefix}_at(packed, {indices}) - packed : -1"
        )
        element = f"&{prefix}_at_any(packed, g, {indices}) - packed"
        offset = f"{prefix}_from_plain_any(g, at) == {offset} ? {element} : -1"
    return f"""
    for (int turn = 0; turn <= 6; turn++) {{
        int e[{rank}], count = 1, at = 0;
        for (int axis = 0; axis < {rank}; axis++) count *= e[axis] = next();
        {prefix}_geometry g = {prefix}_bind({extents});
        int64_t size = turn ? g.size : {prefix}_SIZE, *packed = fresh(size), *back = fresh(count); {view}
        put(size);
        {loops}put(turn ? (int64_t)({offset}) : (int64_t)({tuned_offset})), at++;
        if (turn) {prefix}_pack_any(g, packed, plain), {prefix}_unpack_any(g, back, packed);
        else if ({prefix}_pack(packed, plain, 1 + {extents}) != -1) return 1;
        else if ({prefix}_pack(packed, plain, {extents})) return 1;
        else {prefix}_unpack(back, packed);
        fwrite(packed, 8, size, stdout); fwrite(back, 8, count, stdout);
    }}"""


def program(language):
    return f"""
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
{"#include <cuda/std/mdspan>" * (language == "cpp")}
#include "layouts.h"
static int64_t plain[1 << 16];
static int next(void) {{ int n; return scanf("%d", &n) == 1 ? n : 0; }}
static void put(int64_t value) {{ fwrite(&value, 8, 1, stdout); }}
static int64_t *fresh(size_t count) {{ return (int64_t *)memset(malloc(8 * count), 7, 8 * count); }}
int main(void) {{
    for (int n = 0; n < 1 << 16; n++) plain[n] = n + 1;
    {"".join(round_trip(name, language) for name in PLAN)}
    return 0;
}}
"""


def compile_and_run(folder, result, language, main, flags=(), text=""):
    (folder / "layouts.h").write_text(le.source_code(result, language))
    (folder / "main.txt").write_text(main)
    compiler = (
        ["cc", "-std=c99", "-xc"] if language == "c" else ["c++", "-std=c++17", *mdspan_flags(), "-xc++"]
    )
    built = subprocess.run(
        [*compiler, *STRICT, *flags, "main.txt"], cwd=folder, capture_output=True, text=True
    )
    assert built.returncode == 0, built.stderr
    return subprocess.run(folder / "a.out", input=text.encode(), capture_output=True, check=True).stdout


@pytest.mark.slow
@pytest.mark.parametrize(("language", "flags"), TARGETS)
def test_one_binary_serves_six_shapes_of_each_layout(tmp_path, language, flags):
    turns = [(name, shape) for name in PLAN for shape in (PLAN[name].shape, *shapes_for(name))]
    text = " ".join(str(extent) for _, shape in turns for extent in shape)
    result = made_up_result(PLAN, dtype="int64")
    output = compile_and_run(tmp_path, result, language, program(language), flags, text)
    rest = np.frombuffer(output, np.int64)
    for name, shape in turns:
        layout, size = PLAN[name].carried(shape), rest[0]
        expected = np.concatenate([[size], *expected_output(layout, size)])
        np.testing.assert_array_equal(rest[: expected.size], expected, f"{name} at {shape}")
        assert size <= layout.size
        rest = rest[expected.size :]
    assert not rest.size


def packed_bytes(layout, members, values):
    """The storage by the definition, given each member's values."""
    addresses, size = all_addresses(layout, members, layout.scheme.bind(layout.shape).count)
    storage = np.zeros(size, np.uint8)
    for name, first in addresses.items():
        data = np.ascontiguousarray(values[name]).view(np.uint8).reshape(first.size, -1)
        storage[first.reshape(-1, 1) + np.arange(data.shape[1])] = data
    return addresses, storage.tobytes()


@pytest.mark.slow
@pytest.mark.parametrize("language", ["c", "cpp", "cuda"])
def test_records_and_merged_arrays_at_any_extents(tmp_path, language):
    """Plain arrays hold the bytes 0, 1, 2..., modulo 251."""
    plan, buffers, blocks, expected = {}, {}, [], b""
    for n in range(12):
        rng, shape = random.Random(n), SHAPES[n % 5]
        if n % 3:
            dtypes = {f"P{n}": random_record(rng)}
            members = dtypes[f"P{n}"]
            own = {f"P{n}": random_layout(rng, shape, twisted=True, fields=members.names)}
        else:
            members = dtypes = {
                f"M{n}{kind}": np.dtype(kind) for kind in rng.sample(["f4", "f8", "u1", "i2"], 3)
            }
            own = random_merger(rng, shape, [*dtypes], twisted=True)
        plan |= own
        buffers |= {name: Buffer.of(np.zeros(shape, dtype)) for name, dtype in dtypes.items()}
        for extents in (shape, [rng.randint(1, 2 * extent) for extent in shape]):
            layout = next(iter(own.values())).carried(extents)
            plain = {
                name: (np.arange(np.prod(extents) * dtype.itemsize) % 251).astype("u1").view(dtype)
                for name, dtype in dtypes.items()
            }
            addresses, storage = packed_bytes(layout, members, plain[f"P{n}"] if n % 3 else plain)
            bound, last = (", ".join(str(extent - less) for extent in extents) for less in (0, 1))
            lines = ["memset(packed, 0, sizeof packed);"]
            for name, dtype in dtypes.items():
                prefix, cast = f"kernel_{name}", "" if dtype.names else f"({C_NAMES[dtype.name]} *)"
                size = len(storage) // (1 if dtype.names else dtype.itemsize)
                lines += [
                    f"{{ {prefix}_geometry g = {prefix}_bind({bound}); assert(g.size == {size});",
                    f"{prefix}_pack_any(g, {cast}packed, {cast}plain); memcpy(back, plain, sizeof back);",
                    "back[0] ^= 1;",
                    f"{prefix}_unpack_any(g, {cast}back, {cast}packed);",
                    "assert(!memcmp(back, plain, sizeof back));",
                ]
                for field in dtype.names or ():
                    forms = [f"_at_any(packed, g, {last})", *[f"_at(packed, {last})"] * (extents is shape)]
                    byte = f"(char *)packed + {addresses[field].flat[-1]}"
                    lines += [f"assert((char *)&{prefix}_{field}{form} == {byte});" for form in forms]
                lines += [f"assert({prefix}_SIZE == {size});" * (extents is shape), "}"]
            blocks += [*lines, f"fwrite(packed, 1, {len(storage)}, stdout);"]
            expected += storage
    main = f"""#include <assert.h>
#include <stdio.h>
#include "layouts.h"
static unsigned long long plain[1 << 18], back[1 << 18], packed[1 << 21];
int main(void) {{
    for (size_t n = 0; n < sizeof plain; n++) ((unsigned char *)plain)[n] = n % 251;
    {" ".join(blocks)}
    return 0;
}}"""
    result = replace(made_up_result(plan), arrays=buffers)
    assert compile_and_run(tmp_path, result, language, main, ["-O0", "-Wno-pedantic"]) == expected


@settings(max_examples=60)
@given(layouts(twisted=True), st.randoms())
def test_python_text_gives_the_defined_offsets(tuned, rng):
    rank = len(tuned.shape)
    layout = tuned.carried([rng.randint(1, 2 * extent) for extent in tuned.shape])
    indices, names = leaves(INDEX, rank), {INDEX: INDEX_NAMES, EXTENT: EXTENT_NAMES}
    for geometry in (layout.geometry, tuned.scheme.bind(leaves(EXTENT, rank))):
        body = "\n    ".join(PYTHON.body(geometry.offset(indices), names))
        scope = dict(zip(INDEX_NAMES, np.indices(layout.shape))) | dict(zip(EXTENT_NAMES, layout.shape))
        exec(f"def offset():\n    {body}", scope)
        np.testing.assert_array_equal(scope["offset"](), all_offsets(layout))


def test_the_mdspan_policy_describes_itself(tmp_path):
    main = """#include <cassert>
#include <cuda/std/mdspan>
#include "layouts.h"
using Any = cuda::std::dextents<int, 2>;
int main() {
    kernel_A_layout::mapping<Any> tuned, other(Any(5, 3)), empty(Any(0, 3));
    kernel_A_layout::mapping<cuda::std::extents<int, 5, 3>> fixed;
    assert(tuned.extents().extent(1) == 8 && tuned(7, 7) == 63 && tuned.is_exhaustive() && tuned != other);
    assert(other == decltype(other)(fixed) && fixed(4, 1) == other(4, 1) && !other.is_strided());
    assert(other.required_span_size() == other(4, 2) + 1 && empty.required_span_size() == 0);
    kernel_B_layout::mapping<Any> padded(Any(100, 90));
    assert(padded.stride(0) == 1 && padded.stride(1) == 104);
    assert(padded.is_strided() && !padded.is_exhaustive());
}"""
    plan = {"A": le.Layout.parse("morton", (8, 8)), "B": le.Layout.parse("F+4", (100, 90))}
    compile_and_run(tmp_path, made_up_result(plan), "cpp", main)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="only x86 has bit deposit")
def test_bit_deposit_is_used_only_where_it_is_fast_or_asked_for():
    header = le.source_code(made_up_result({"A": le.Layout.parse("morton", (64, 64))}), "c")
    header = header.replace("#include <immintrin.h>", "")  # it has that name too

    def deposits(flags):
        line = ["cc", "-E", "-xc", *flags.split(), "-"]
        return "_pdep_u64" in subprocess.check_output(line, input=header, text=True)

    fast = [f"-march={name}" for name in ("haswell", "skylake", "alderlake", "znver3", "x86-64-v4")]
    slow = [f"-march={name}" for name in ("x86-64", "x86-64-v3", "bdver4", "znver1", "znver2")]
    assert all(map(deposits, [*fast, "-march=x86-64-v3 -DLAYOUTEVO_DEPOSIT=1"]))
    assert not any(map(deposits, [*slow, "-mbmi2", "-march=haswell -DLAYOUTEVO_DEPOSIT=0"]))


@pytest.mark.parametrize("language", ["python", "c", "cpp", "cuda"])
def test_awkward_names_give_valid_code(tmp_path, language):
    names = [
        "int",
        "class",
        "größe",
        "große",
        "温度",
        "密度",
        "a */ b /* c",
        "a.b",
        "a[*]",
        'x"""\n#error\\',
        "??/",
        "1",
    ]
    result = made_up_result(
        dict.fromkeys(names, le.Layout.parse("morton", (4, 4))), name='for */ """\n// é\\'
    )
    assert len(set(identifiers(names).values())) == len(names)
    if language != "python":
        compile_and_run(tmp_path, result, language, '#include "layouts.h"\nint main(void) { return 0; }\n')
        return
    (tmp_path / "awkward.py").write_text(le.source_code(result, "python"))
    assert import_file(tmp_path / "awkward.py").index_class(3, 1) == 11
