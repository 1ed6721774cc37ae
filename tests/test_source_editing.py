"""The parts of an edit that need no compiler, each against an oracle of its own."""

import ast
import random
import subprocess

import numpy as np
import pytest

from layoutevo.handover.diff import unified_diff
from layoutevo.handover.signs import proved_indices
from layoutevo.handover.storage import Storage
from tests.support import all_offsets, random_layout


def random_index(rng, names, depth=2):
    if not depth or rng.random() < 0.3:
        return rng.choice([*names, str(rng.randint(-1, 3))])
    a, b = (random_index(rng, names, depth - 1) for _ in range(2))
    forms = [
        "({} + {})",
        "({} - {})",
        "({} * {})",
        "max({}, {})",
        "min({}, {})",
        "({} % ({} or 1))",
        "({} & {})",
    ]
    return rng.choice([*forms, "({} // 2)", "({} % 3)", "int({})", "(-{})"]).format(a, b)


def random_block(rng, names, depth):
    lines = []
    for _ in range(rng.randint(1, 3)):
        name, (a, b) = rng.choice("ijk"), (random_index(rng, names, rng.randint(0, 2)) for _ in range(2))
        head = rng.choice(
            [
                f"for {name} in range({a}):",
                f"for {name} in range({a}, {b}, {rng.choice([1, 2, -1])}):",
                f"if {name} {rng.choice(['>', '>=', '<'])} {a}:",
                f"if {a} < {name} <= {b}:",
            ]
        )
        if depth and rng.random() < 0.5:
            lines += [head, *(f"    {line}" for line in random_block(rng, names, depth - 1))]
        else:
            lines += [
                rng.choice([f"{name} = ({a}) % 7 - 1", f"{name} = min({a}, 4)", f"{name} -= 1", "pass"])
            ]
        lines.append(f"A[{rng.choice([a, name, f'{name} - 1'])}]")
    return lines


@pytest.mark.slow
def test_a_subscript_that_is_proved_not_negative_never_is():
    rng, checked = random.Random(0), []
    for _ in range(1500):
        body = "\n    ".join(["i = j = k = n", *random_block(rng, "ijkn", 2)])
        tree = ast.parse(f"def f(n):\n    {body}")
        proved = proved_indices(tree.body[0], ast.unparse).nonnegative
        for node in ast.walk(tree):
            if isinstance(node, ast.Subscript) and node.slice not in proved:
                node.value.id = "unproved"
        recorder = type("Recorder", (), {"__getitem__": lambda _, index: checked.append(index)})()
        scope = {"A": recorder, "unproved": type("Ignorer", (), {"__getitem__": lambda *_: None})()}
        exec(compile(tree, "generated", "exec"), scope)
        for n in (-2, 0, 3):
            scope["f"](n)
        assert min(checked, default=0) >= 0, body
    assert len(checked) > 1000


def test_storage_has_a_place_of_its_own_for_each_element_at_any_extents():
    rng = random.Random(0)
    for _ in range(300):
        tuned = [rng.randint(1, 20) for _ in range(rng.randint(1, 3))]
        layout = random_layout(rng, tuned, twisted=rng.random() < 0.4)
        storage, names, sizes = Storage.of(layout), "ijk"[: len(tuned)], "lmn"[: len(tuned)]
        for shape in (tuned, [rng.randint(1, 20) for _ in tuned]):
            scope = dict(zip(names, np.indices(shape))) | dict(zip(sizes, shape))
            if twisted := storage.twisted(names, sizes):
                exec(" = ".join(twisted), scope)
            subscripts, extents = (
                [eval(one, scope) for one in code]
                for code in (storage.subscripts(names), storage.extents(sizes))
            )
            places = np.ravel_multi_index(subscripts, extents)
            assert len(np.unique(places)) == places.size, layout
            if shape is tuned and not any(layout.simplified().as_strides().pad) and len(layout.tile) <= 12:
                np.testing.assert_array_equal(places, all_offsets(layout), err_msg=repr(layout))


def test_patch_turns_any_file_into_its_edited_form(tmp_path):
    rng, files = random.Random(0), {}
    for n in range(200):
        old = rng.choices([b"\n", b"\n", b"a\n", b"b\r\n", b"\xe9\n"], k=rng.randint(1, 14))
        new = [*old]
        for at in rng.choices(range(len(old)), k=2):
            new[at : at + rng.choice([0, 0, 1])] = old[: rng.randint(1, 5)]
        path = tmp_path / f"file {n}.py"
        path.write_bytes(b"".join(old) + rng.choice([b"", b"end"]))
        files[path] = b"".join(new) + rng.choice([b"", b"end"])
    subprocess.run(
        ["patch", "--binary", "-sp1", "-F0"], input=unified_diff(files, tmp_path), cwd=tmp_path, check=True
    )
    assert {path: path.read_bytes() for path in files} == files


def test_a_copy_of_a_function_shows_as_one_whole_function(tmp_path):
    first, copy, last = (
        b"@njit\ndef %s():\n    work()\n    return 1\n" % name for name in (b"f", b"f_packed", b"g")
    )
    (path := tmp_path / "k.py").write_bytes(first + b"\n\n" + last + b"more()\n" * 9)
    diff = unified_diff({path: b"\n\n".join([first, copy, last]) + b"more()\n" * 9}, tmp_path)
    assert (
        b"".join(line[1:] for line in diff.splitlines(True)[2:] if line[:1] == b"+").strip() == copy.strip()
    )
