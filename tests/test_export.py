"""Exports are compiled and run, and every offset and packed byte is compared with the library's."""

import random
import subprocess

import numpy as np
import pytest
from llvmlite import binding

import layoutevo as le
from layoutevo.export.text import identifiers
from tests.support import all_offsets, import_file, made_up_result, mdspan_flags, random_layout

STRICT = ["-Wall", "-Wextra", "-Werror", "-pedantic", "-O1"]
SHAPES = [(70,), (33, 50), (64, 64), (300, 9), (9, 10, 11), (6, 7, 5, 3), (1, 5), (2, 3, 4, 2, 3, 2)]
PLAN = {f"A{n}": random_layout(random.Random(n), SHAPES[n % 8]) for n in range(24)}
PLAN["cells"] = le.Layout.parse("cell/2,1,0,2,1,0/C", (9, 10, 11, 3))
HAS_BMI2 = binding.get_host_cpu_features().get("bmi2", False)
TARGETS = [
    [],
    pytest.param(["-mbmi2"], marks=pytest.mark.skipif(not HAS_BMI2, reason="this CPU has no BMI2")),
]


def values_of(layout):
    return np.arange(1, np.prod(layout.shape) + 1, dtype=np.int64).reshape(layout.shape)


def storage_of(packed, layout):
    return (
        packed.storage
        if hasattr(packed, "storage")
        else np.lib.stride_tricks.as_strided(packed, (layout.size,), (8,))
    )


def expected_output():
    """For each array: every offset, the packed storage, and the values unpacked again."""
    parts = [
        (all_offsets(one), storage_of(one.pack(values_of(one)), one), values_of(one)) for one in PLAN.values()
    ]
    return np.concatenate([array.ravel() for part in parts for array in part])


def program(language):
    blocks = []
    for name, layout in PLAN.items():
        indices, extents, count = (
            ", ".join("ijklmn"[: len(layout.shape)]),
            ", ".join(map(str, layout.shape)),
            np.prod(layout.shape),
        )
        loops = "".join(f"for (size_t {i} = 0; {i} < {n}; {i}++) " for i, n in zip("ijklmn", layout.shape))
        view, offset = "", f"kernel_{name}_index({indices})"
        if language == "cpp":
            view = (
                f"cuda::std::mdspan<int64_t, cuda::std::dextents<size_t, {len(layout.shape)}>, "
                f"kernel_{name}_layout> view(packed, {extents});"
            )
            offset = f"&view({indices}) - packed"
        blocks.append(f"""{{
            static int64_t plain[{count}], back[{count}], packed[kernel_{name}_SIZE]; {view}
            for (int n = 0; n < {count}; n++) plain[n] = n + 1;
            memset(packed, 7, sizeof packed);
            {loops}{{ int64_t at = (int64_t)({offset}); fwrite(&at, 8, 1, stdout); }}
            if (kernel_{name}_pack(packed, plain, 1 + {extents}) != -1) return 1;
            if (kernel_{name}_pack(packed, plain, {extents})) return 1;
            kernel_{name}_unpack(back, packed);
            fwrite(packed, sizeof packed, 1, stdout); fwrite(back, sizeof back, 1, stdout);
        }}""")
    includes = (
        "#include <stdint.h>\n#include <stdio.h>\n#include <string.h>\n"
        + "#include <cuda/std/mdspan>\n" * (language == "cpp")
    )
    return f'{includes}#include "layouts.h"\nint main(void) {{ {"".join(blocks)} return 0; }}\n'


def compile_and_run(folder, result, language, main, flags=()):
    (folder / "layouts.h").write_text(le.source_code(result, language))
    (folder / "main.txt").write_text(main)
    compiler = (
        ["cc", "-std=c99", "-xc"] if language == "c" else ["c++", "-std=c++17", *mdspan_flags(), "-xc++"]
    )
    built = subprocess.run(
        [*compiler, *STRICT, *flags, "main.txt"], cwd=folder, capture_output=True, text=True
    )
    assert built.returncode == 0, built.stderr
    return subprocess.run(folder / "a.out", capture_output=True, check=True).stdout


@pytest.mark.parametrize("flags", TARGETS)
@pytest.mark.parametrize("language", ["c", "cpp", "cuda"])
def test_compiled_exports(tmp_path, language, flags):
    output = compile_and_run(
        tmp_path, made_up_result(PLAN, dtype="int64"), language, program(language), flags
    )
    np.testing.assert_array_equal(np.frombuffer(output, np.int64), expected_output())


@pytest.mark.parametrize("language", ["python", "c", "cpp", "cuda"])
def test_awkward_names_give_valid_code(tmp_path, language):
    names = ["int", "class", "größe", "große", "温度", "密度", "a */ b /* c", 'x"""\n#error\\', "??/", "1"]
    result = made_up_result(
        dict.fromkeys(names, le.Layout.parse("morton", (4, 4))), name='for */ """\n// é\\'
    )
    assert len(set(identifiers(names).values())) == len(names)
    if language != "python":
        compile_and_run(tmp_path, result, language, '#include "layouts.h"\nint main(void) { return 0; }\n')
        return
    (tmp_path / "awkward.py").write_text(le.source_code(result, "python"))
    assert import_file(tmp_path / "awkward.py").index_class(3, 1) == 11
