"""Oracles and builders that several test files use."""

import importlib.util
import math
import os
import random
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from importlib import metadata
from pathlib import Path

import numpy as np
import pytest
from hypothesis import strategies as st

import layoutevo as le
from layoutevo.candidate import AS_GIVEN, EVOLVED, Candidate
from layoutevo.layout import index_bits
from layoutevo.layout.groups import Group
from layoutevo.layout.twists import Skew, Swizzle
from layoutevo.machine import find_machine
from layoutevo.program import Buffer, Signature
from layoutevo.result.settings import Settings

ROOT = Path(__file__).parent.parent
# Code to run first where the real clock is used. A small budget then shortens the search, but however slow
# the machine is, no call, trace or compilation is given up, and a stopped run has time to save.
PATIENCE = """
from unittest.mock import patch
patch.multiple("layoutevo.pipeline.budget", _LEAST_PATIENCE=600, _LEAST_BEFORE_GIVING_UP=600).start()
patch("layoutevo.cli.entry._GRACE_SECONDS", 600).start()
"""
PATIENT_COMMAND = "-c", PATIENCE + "from layoutevo.cli import entry\nentry.main()"
SMALL_SHAPES = {
    "mm-ijk": (19, 23, 17),
    "mmt-ijk": (19, 23, 17),
    "mm-ikj": (19, 23),
    "mmt-ikj": (19, 23),
    "jacobi2d": (37, 45),
    "crout": (37, 37),
    "cholesky": (37, 37),
    "himeno": (13, 11, 17),
    "transpose": (45, 45),
    "adi": (37, 45),
    "rotate": (37, 45),
    "raymarch": (21, 19, 25),
    "lorentz": (21, 19, 25, 3),
    "deposit": (13, 11, 17),
    "lbm": (19, 23, 9),
    "dtw": (5, 19, 23),
    "nbody": (75,),
    "push": (13, 11, 17),
    "align": (150, 141),
    "biquad": (37, 45),
    "backproject": (7, 37, 21),
}


def random_layout(rng, shape, twisted=False, fields=()):
    """With `twisted`, it has a skew or a swizzle if it has two axes. With `fields`, it groups those names."""
    cell = len(shape) > 1 and rng.random() < 0.2
    axes = range(len(shape) - cell)
    bits = [axis for axis in axes for _ in range(index_bits(shape[axis]))]
    tile = rng.sample(bits, rng.choice([0, len(bits), rng.randint(0, len(bits)), rng.randint(0, len(bits))]))
    pad = tuple(rng.choice([0, 0, 1, 16]) for _ in axes)
    order = tuple(rng.sample(axes, len(axes)))
    twist = random_twist(rng, shape[: len(axes)]) if twisted and len(axes) > 1 else None
    return le.Layout(tuple(shape), tuple(tile), order, pad, cell, twist, random_groups(rng, fields))


def random_twist(rng, shape):
    axis, by = rng.sample(range(len(shape)), 2)
    if not (bits := index_bits(shape[axis])) or rng.random() < 0.5:
        return Skew(axis, by, rng.choice([1, -1]))
    shift = rng.randrange(bits)
    return Swizzle(axis, by, shift, rng.randint(1, bits - shift))


def random_groups(rng, names):
    """Some of the names, or all, in groups of any size."""
    if not names:
        return ()
    named = rng.sample(list(names), rng.choice([len(names), rng.randint(1, len(names))]))
    cuts = sorted(rng.sample(range(1, len(named)), rng.randrange(len(named))))
    return tuple(
        Group(tuple(named[start:end]), rng.choice([0, 0, 1, 3]))
        for start, end in zip([0, *cuts], [*cuts, len(named)])
    )


def random_merger(rng, shape, names, twisted=False):
    """A plan in which these arrays, all of one shape, share storage."""
    group = Group(tuple(names), rng.choice([0, 0, 1, 3]))
    return dict.fromkeys(names, replace(random_layout(rng, shape, twisted), groups=(group,)))


def random_record(rng):
    """A structured dtype of mixed types, some of them subarrays."""
    kinds = ["f4", "f4", "f8", "i4", "i8", "i2", "u1", "?", "c16", "3f4", "(2,2)f8", "3u1"]
    fields = [(name, rng.choice(kinds)) for name in "abcdefg"[: rng.randint(1, 7)]]
    return np.dtype(fields, align=rng.random() < 0.5)


@st.composite
def layouts(draw, twisted=False):
    rank = draw(st.integers(1, 6))
    shape = draw(st.lists(st.integers(1, round(3000 ** (1 / rank))), min_size=rank, max_size=rank))
    return random_layout(random.Random(draw(st.integers(0, 2**32))), shape, twisted)


def all_offsets(layout):
    """Offsets from the definition, bit by bit, with none of the library's arithmetic."""
    index, spans, twist = list(np.indices(layout.shape)), list(layout.shape), layout.twist
    if isinstance(twist, Skew):
        index[twist.axis] = np.mod(index[twist.axis] + twist.sign * index[twist.by], spans[twist.axis])
    elif twist:
        for bit in range(twist.width):
            value, flips = 2 ** (twist.shift + bit), index[twist.by] // 2**bit % 2
            index[twist.axis] = index[twist.axis] + flips * np.where(
                index[twist.axis] // value % 2, -value, value
            )
        spans[twist.axis] = math.ceil(spans[twist.axis] / (2 * value)) * 2 * value
    unit = layout.shape[-1] if layout.cell else 1
    offsets = index.pop() if layout.cell else np.zeros(layout.shape, int)
    for axis in layout.tile:
        offsets = offsets + (index[axis] & 1) * unit
        index[axis], unit = index[axis] >> 1, unit * 2
    for axis in reversed(layout.order):
        offsets = offsets + index[axis] * unit
        unit = unit * math.ceil(spans[axis] / 2 ** layout.tile.count(axis)) + layout.pad[axis]
    return offsets


def all_addresses(layout, members, count=None):
    """The first byte of every element of each member, by name, and the bytes of the whole storage.

    `members` is a structured dtype, or the dtypes of merged arrays by name in the order of the arguments.
    Storage has `count` places for elements, by default the layout's size. It is filled here from its start,
    one element after another, with none of the library's arithmetic.
    """
    kinds = {name: np.dtype(members[name]) for name in getattr(members, "names", members)}
    count, offsets = count or layout.size, all_offsets(layout)

    def alignment(name):
        scalar = kinds[name].base
        is_number = scalar.kind in "biufc" and scalar.isnative and scalar.char not in "egG"
        return scalar.itemsize if is_number else 1

    rest = [name for name in kinds if not any(name in group.names for group in layout.groups)]
    addresses, cursor = {}, 0
    for names, block in [*layout.groups, (rest, 0)]:
        if not (together := sorted((n for n in kinds if n in names), key=alignment, reverse=True)):
            continue
        if addresses:
            cursor = (math.ceil(cursor / 64) + 9) * 64
        run = 2**block if len(together) > 1 else 1
        gap = -sum(kinds[name].itemsize for name in together) % alignment(together[0])
        places = {name: [] for name in together}
        for _ in range(0, count, run):
            for name in together:
                for _ in range(run):
                    places[name].append(cursor)
                    cursor += kinds[name].itemsize
            cursor += gap * run
        addresses |= {name: np.array(places[name])[offsets] for name in together}
    return {name: addresses[name] for name in kinds}, cursor


def made_up_result(plan, name="kernel", dtype="float32", parameters=None):
    """A simulated result that recommends this plan."""
    rows = (Candidate(AS_GIVEN, {}), Candidate(EVOLVED, dict(plan)))
    return le.Result(
        name=name,
        verdict="simulated",
        machine=find_machine("zen3"),
        settings=Settings(),
        arrays={k: Buffer(v.shape, dtype, tuple(range(len(v.shape)))) for k, v in plan.items()},
        tuned=tuple(plan),
        calls=(Signature(name, parameters or tuple(plan), {k: k for k in plan}),),
        candidates=rows,
        chosen=1,
        evaluations=0,
        seconds=0.0,
        created="",
        versions={},
    )


def import_file(path):
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = sys.modules[path.stem] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def run_python(*arguments, cwd=None, env=None, **options):
    line = [sys.executable, *map(str, arguments)]
    return subprocess.run(
        line, cwd=cwd, env=os.environ | (env or {}), capture_output=True, text=True, timeout=300, **options
    )


def assert_matches_reference(app, inputs, outputs):
    expected = app.reference(*inputs.values())
    for name, before in inputs.items():
        for field in before.dtype.names or [...]:
            wanted = expected.get(name, before)[field]
            tolerance = {"float32": 2e-4, "float64": 1e-10}.get(before[field].dtype.name, 0)
            np.testing.assert_allclose(
                outputs[name][field], wanted, rtol=0, atol=tolerance * abs(wanted).max(), err_msg=name
            )


def mdspan_flags():
    """Compiler flags for NVIDIA's mdspan, a real implementation that comes as a wheel."""
    if not shutil.which("c++") or sys.platform != "linux":
        pytest.skip("needs a C++ compiler, on Linux")
    files = metadata.distribution("nvidia-cuda-cccl").files
    header = next(file for file in files if file.as_posix().endswith("cuda/std/mdspan"))
    return ["-isystem", str(header.locate().parents[2])]


def doc_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE)


def run_example(code, folder):
    """Run an example as a script with no `__main__` guard, on a smaller budget."""
    (folder / "example.py").write_text(PATIENCE + re.sub(r"budget=\d+", "budget=4", code))
    done = run_python("example.py", cwd=folder)
    assert done.returncode == 0, done.stderr


def run_exports(folder):
    for line in doc_blocks("docs/export.md", "sh")[0].splitlines():
        assert run_python("-m", *line.split(), cwd=folder).returncode == 0
