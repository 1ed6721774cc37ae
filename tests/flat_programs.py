"""Generated kernels over flat buffers. Python runs each beside its shaped copy, and checks every index."""

import random

import numpy as np

from layoutevo.rewriting.flat.finding import find_axes
from layoutevo.rewriting.flat.loading import shaped_copies
from tests.support import import_file

HEAD = """from numba import njit


@njit
def at(row, column, pitch):
    start = row * pitch
    return start + column


@njit
def get(X, row, column, pitch):
    return X[row * pitch + column]


@njit
def kernel(A, B, picks, ny, nx, pitch):
"""
RANGES = [
    "{n}",
    "{n}",
    "1, {n}",
    "1, {n} - 1",
    "{n} - 1, -1, -1",
    "0, {n}, 2",
    "-1, {n}",
    "{n} + 1",
    "{n}, 0, -2",
]
COORDINATES = [
    *["{v}"] * 5,
    *["{v} + 1", "{v} - 1", "{n} - 1 - {v}", "{n} - {v}", "({v} + 1) % {n}", "{v} % -{n}", "{v} // 2", "0"],
    *[
        "min({v} + 1, {n} - 1)",
        "max({v} - 1, 0)",
        "min({v} - 1, {n})",
        "max({v}, {n} - 2)",
        "picks[{v}]",
        "-{v}",
    ],
]
TESTS = ["j > 0", "j < nx - 1", "j >= 1 and j + 1 < nx", "j < 1 or j > nx - 2", "not 0 < j <= nx", "j == 0"]


def source_of(rng):
    stride = rng.choice(["nx", "pitch", "pitch", "(nx + 2)", "3"])

    def coordinate(variable, extent):
        return f"({rng.choice(COORDINATES).format(v=variable, n=extent)})"

    def element(name, is_read=True):
        row, column = coordinate("i", "ny"), coordinate("j", "nx")
        forms = [f"{row} * {stride} + {column}", f"({row} * nx + {column}) * 2 + {rng.randrange(-1, 3)}"]
        forms = [
            *forms[:1] * 6,
            *forms,
            f"at({row}, {column}, {stride})",
            "k",
            "k + 1",
            f"k - {stride}",
            "m",
            "-1",
        ]
        is_helped = is_read and rng.random() < 0.15
        return f"get({name}, {row}, {column}, {stride})" if is_helped else f"{name}[{rng.choice(forms)}]"

    def statement():
        store = f"{element('B', False)} = 3 * {element('A')} + {element('B')} + i"
        test = rng.choice(TESTS)
        return rng.choice(
            [
                *[[store]] * 4,
                [f"if {test}:", f"    {store}"],
                [f"if {test}:", "    k += 1", "else:", f"    {store}"],
                [f"if {test}:", f"    {rng.choice(['continue', 'break'])}"],
                [f"k = {coordinate('i', 'ny')} * {stride} + {coordinate('j', 'nx')}"],
                [rng.choice(["m += 1", f"m += {stride}", "j += 1", "A, B = B, A", "nx -= i == 1"])],
            ]
        )

    loops = [f"for {v} in range({rng.choice(RANGES).format(n=n)}):" for v, n in (("i", "ny"), ("j", "nx"))]
    rng.shuffle(loops)
    body = [line for _ in range(rng.randrange(1, 4)) for line in statement()]
    body.append(f"B[i * {stride} + j] += A[i * {stride} + j]")
    lines = ["k = m = 0", loops[0], f"    {loops[1]}", *(f"        {line}" for line in body), "return len(A)"]
    return HEAD + "".join(f"    {line}\n" for line in lines)


def arguments(rng, ny, nx, pitch, spare=0, overlap=None):
    size = 6 * nx * (nx + 2) * pitch + spare
    memory = np.arange(2.0 * size) % 101
    A, B = memory[:size], memory[size:] if overlap is None else memory[overlap : overlap + size]
    picks = np.array([rng.randrange(-3, 9) for _ in range(12)])
    return {"A": A, "B": B, "picks": picks, "ny": ny, "nx": nx, "pitch": pitch}


def outcome(kernel, values, shapes):
    """Helpers run in Python too."""
    function = kernel.py_func
    scope = {name: getattr(one, "py_func", one) for name, one in function.__globals__.items()}
    views = {name: values[name].reshape(shape) for name, shape in shapes.items()}
    try:
        returned = type(function)(function.__code__, scope)(**values | views)
    except (IndexError, ZeroDivisionError) as error:
        returned = type(error)
    return returned, values["A"].tolist(), values["B"].tolist()


def compared(seed, folder):
    """How many calls were compared, at other sizes, pitches and overlaps than the axes were found for."""
    rng, path = random.Random(seed), folder / f"flat_{seed}.py"
    path.write_text(source_of(rng))
    kernel = import_file(path).kernel
    axes, _ = find_axes(kernel, [arguments(rng, 6, 5, 8)], {"A": True, "B": True}, {})
    if not axes.extents:
        return 0
    copy, count = shaped_copies({kernel: axes})[kernel], 0
    for turn in range(12):
        sizes = (
            [rng.randrange(1, 7) for _ in range(3)],
            rng.choice([0, 0, 0, 1, 12]),
            rng.choice([None, None, 0, 1, 7]),
        )
        given, shaped = (arguments(random.Random(turn), *sizes[0], *sizes[1:]) for _ in range(2))
        if shapes := axes.shapes(shaped):
            assert outcome(copy, shaped, shapes) == outcome(kernel, given, {}), f"{path}, at {sizes}"
            count += 1
    return count
