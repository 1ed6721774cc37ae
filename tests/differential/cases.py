"""A case, and how a seed makes one."""

import re
from dataclasses import dataclass
from functools import cache
from random import Random
from textwrap import indent

import numpy as np

from tests.differential.blanks import blanks
from tests.differential.operations import HELPERS, NUMPY, PARALLEL, PRELUDE, REFUSABLE, SERIAL, SUPPORTED

PARAMETERS = ("A", "B", "C", "M", "I", "V")
DTYPES = ("float64", "float64", "float32", "float32", "int64", "int32", "uint8", "complex128")
ORDERS = ("C", "C", "C", "F", "gappy")
EXTENTS = (1, 2, 3, 3, 4, 5, 5, 6, 7, 7, 8, 9, 11, 13, 17)
# A kernel takes seconds to compile and NumPy takes milliseconds, so one seed in this many is a kernel.
SEEDS_PER_KERNEL = 20
KERNEL_FORMS = (SERIAL, SERIAL, PARALLEL)
# Every fifth kernel, and every fifth of the other seeds, holds an operation that may be refused.
CASES_PER_REFUSABLE = 5
# Statements share a kernel's fixed cost of compilation. Parallel ones cost about twice as much.
STATEMENTS = {SERIAL: 4, PARALLEL: 2, NUMPY: 4}
# Just past a power of two, tiles waste the most, so they are kept when carried to a case's own extents.
EXPORTED_EXTENT = 9
EXPORTED_PER_RANK = 16


@dataclass(frozen=True)
class Inputs:
    """The plain arguments. `orders` is for A, B, C and M. With `aliased`, B is A itself."""

    shape: tuple[int, ...]
    dtype: str
    orders: tuple[str, ...]
    aliased: bool
    seed: int

    def make(self) -> dict[str, np.ndarray]:
        rng = np.random.default_rng(self.seed)

        def values(shape: tuple[int, ...]) -> np.ndarray:
            real, imaginary = rng.uniform(1, 10, (2, *shape))
            return (real + 1j * imaginary if "complex" in self.dtype else real).astype(self.dtype)

        grids = [values(self.shape), values(self.shape), values(self.shape), rng.random(self.shape) < 0.5]
        arrays = dict(zip(PARAMETERS, map(in_order, grids, self.orders)))
        arrays |= {"I": rng.integers(-self.shape[0], self.shape[0], 4), "V": values(self.shape[-1:])}
        return arrays | {"B": arrays["A"]} if self.aliased else arrays


def in_order(values: np.ndarray, order: str) -> np.ndarray:
    if order != "gappy":
        return np.asfortranarray(values) if order == "F" else values
    spread = np.zeros([2 * extent for extent in values.shape], values.dtype)
    view = spread[(slice(None, None, 2),) * values.ndim]
    view[...] = values
    return view


@dataclass(frozen=True)
class Packing:
    """The layout of each array that is packed.

    `kind` is "strided" or "tiled" for `Layout.pack`, "exported" for the Python export, "wrapped" for
    `result.wrap`, or "plain" for none, which checks the generator itself.
    """

    kind: str
    layouts: dict[str, str]


@dataclass(frozen=True)
class Statement:
    """`result` is the variable that it leaves, if any. If `rounds`, threads may add that up in any order."""

    text: str
    result: str | None
    rounds: bool


@dataclass(frozen=True)
class Case:
    seed: int
    form: str
    refusable: bool
    inputs: Inputs
    statements: tuple[Statement, ...]
    packings: tuple[Packing, ...]

    @property
    def results(self) -> list[Statement]:
        return [statement for statement in self.statements if statement.result]

    @property
    def source(self) -> str:
        """A module that defines `kernel`."""
        # numba fuses parallel loops only if it sees that their bounds are equal, so the extents have names.
        extents = [f"n{axis} = A.shape[{axis}]" for axis in range(len(self.inputs.shape))]
        body = "\n".join([*extents, *(statement.text for statement in self.statements)])
        body += f"\nreturn ({''.join(f'{statement.result}, ' for statement in self.results).rstrip()})"
        jit = "" if self.form == NUMPY else "@njit\n"
        helpers = [jit + text for name, text in HELPERS.items() if re.search(rf"\b{name}\(", body)]
        decorator = "@njit(parallel=True)\n" if self.form == PARALLEL else jit
        kernel = f"{decorator}def kernel({', '.join(PARAMETERS)}):\n{indent(body, '    ')}\n"
        return "\n\n".join([PRELUDE, *helpers, kernel])


def layout_text(rng: Random, shape: tuple[int, ...], tiled: bool) -> str:
    cell = tiled and len(shape) > 2 and rng.random() < 0.2
    axes = range(len(shape) - cell)
    grid = f"axes={','.join(map(str, rng.sample(axes, len(axes))))}{rng.choice(['', '', '+1', '+16'])}"
    bits = [axis for axis in axes for _ in range((shape[axis] - 1).bit_length())]
    if not tiled or not bits:
        return f"cell/{grid}" if cell else grid
    tile = rng.sample(bits, rng.randint(min(2, len(bits)), min(6, len(bits))))
    return f"{'cell/' * cell}{','.join(map(str, tile))}/{grid}"


@cache
def exported_layouts(rank: int) -> list[str]:
    """Each export compiles its own copying, so all cases share one, which holds these layouts."""
    rng = Random(rank)
    return [layout_text(rng, (EXPORTED_EXTENT,) * rank, rng.random() < 0.7) for _ in range(EXPORTED_PER_RANK)]


def draw_packing(rng: Random, kind: str, inputs: Inputs) -> Packing:
    """One layout for all three arrays, or one each, and now and then an array left plain or a packed mask."""

    def text() -> str:
        if kind == "exported":
            return rng.choice(exported_layouts(len(inputs.shape)))
        return layout_text(rng, inputs.shape, kind == "tiled" or (kind != "strided" and rng.random() < 0.7))

    layouts = dict.fromkeys("ABC", text()) if rng.random() < 0.5 else {name: text() for name in "ABC"}
    if rng.random() < 0.2:
        del layouts["C"]
    if kind in ("strided", "tiled") and rng.random() < 0.3:
        layouts["M"] = text()
    if inputs.aliased:
        layouts["B"] = layouts["A"]
    return Packing(kind, layouts)


def draw_inputs(rng: Random, form: str, seed: int) -> Inputs:
    shape = tuple(rng.choices(EXTENTS, k=rng.choice([1, 2, 2, 2, 2, 3, 3, 4])))
    orders = (rng.choice(ORDERS),) * 4 if rng.random() < 0.75 else tuple(rng.choices(ORDERS, k=4))
    aliased = form != PARALLEL and rng.random() < 0.1
    return Inputs(shape, rng.choice(DTYPES), orders, aliased, seed)


def draw_case(seed: int) -> Case:
    rng = Random(seed)
    kernel_number, remainder = divmod(seed, SEEDS_PER_KERNEL)
    form = NUMPY if remainder else KERNEL_FORMS[kernel_number % len(KERNEL_FORMS)]
    refusable = (remainder or kernel_number) % CASES_PER_REFUSABLE == CASES_PER_REFUSABLE - 1
    if refusable and form == PARALLEL:
        form = SERIAL
    inputs = draw_inputs(rng, form, seed)
    suitable = [
        operation
        for operation in (REFUSABLE if refusable else SUPPORTED)
        if form in operation.forms
        and len(inputs.shape) in operation.ranks
        and np.dtype(inputs.dtype).kind in operation.kinds
        and (len(set(inputs.orders)) == 1 or not operation.alike)
    ]
    statements = []
    if refusable and form == SERIAL:
        # A kernel must be refused before it starts, so this write must never be seen after a refusal.
        statements.append(Statement(f"A[{', '.join('0' * len(inputs.shape))}] = 0", None, False))
    # A refusal hides whatever else the case holds, so such an operation stands alone.
    for number, operation in enumerate(rng.sample(suitable, 1 if refusable else STATEMENTS[form])):
        filled = blanks(rng, inputs.shape, number)
        result = str(filled["r"]) if "{r}" in operation.text else None
        statements.append(
            Statement(operation.text.format(**filled), result, operation.reduces and form == PARALLEL)
        )
    if form == NUMPY:
        kinds = ["strided", "tiled", "exported"]
    else:
        kinds = [
            rng.choice(["strided", "strided", "tiled", "tiled", "tiled", "exported", "exported", "wrapped"])
        ]
    packings = tuple(draw_packing(rng, kind, inputs) for kind in kinds)
    return Case(seed, form, refusable, inputs, tuple(statements), packings)
