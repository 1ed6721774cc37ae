"""A case, and how a seed makes one."""

import re
from dataclasses import dataclass, replace
from functools import cache
from random import Random
from textwrap import indent

import numpy as np

import layoutevo as le
from tests.differential.blanks import blanks, field_blanks
from tests.differential.operations import HELPERS, NUMPY, PARALLEL, PRELUDE, REFUSABLE, SERIAL, SUPPORTED
from tests.differential.record_operations import FIELD_NAMES, RECARRAY, RECORD_OPERATIONS, RECORDS
from tests.support import random_groups, random_twist

PARAMETERS = ("A", "B", "C", "M", "I", "V")
DTYPES = ("float64", "float64", "float32", "float32", "int64", "int32", "uint8", "complex128")
ORDERS = ("C", "C", "C", "F", "gappy")
EXTENTS = (1, 2, 3, 3, 4, 5, 5, 6, 7, 7, 8, 9, 11, 13, 17)
# A kernel takes seconds to compile and NumPy takes milliseconds, so one seed in this many is a kernel.
SEEDS_PER_KERNEL = 6
# Kernels go round these cycles, whose lengths share no factor, so that a few of them meet every choice.
KERNEL_FORMS = (SERIAL, SERIAL, PARALLEL)
KERNEL_KINDS = ("twisted", "tiled", "merged", "strided", "exported", "wrapped", "tiled")
CASES_PER_RECORDS = 4
NUMPY_KINDS = ("strided", "tiled", "twisted", "merged", "exported")
# Every fifth kernel, and every fifth of the other seeds, holds an operation that may be refused.
CASES_PER_REFUSABLE = 5
# Statements share a kernel's fixed cost of compilation. Parallel ones cost about twice as much.
STATEMENTS = {SERIAL: 4, PARALLEL: 2, NUMPY: 4}
# Just past a power of two, tiles waste the most, so they are kept when carried to a case's own extents.
EXPORTED_EXTENT = 9
EXPORTED_PER_RANK = {"scalars": 16, "merged": 4, "records": 6}


@dataclass(frozen=True)
class Inputs:
    """The plain arguments. `orders` is for A, B, C and M. With `aliased`, B is A itself.

    `dtype` is NumPy's name, or a key of `RECORDS`.
    """

    shape: tuple[int, ...]
    dtype: str
    orders: tuple[str, ...]
    aliased: bool
    seed: int

    def make(self) -> dict[str, np.ndarray]:
        rng = np.random.default_rng(self.seed)

        def values(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
            if dtype.names:
                records = np.zeros(shape, dtype)
                for name in dtype.names:
                    records[name] = values(records[name].shape, dtype[name].base)
                return records
            real, imaginary = rng.uniform(1, 10, (2, *shape))
            return (real + 1j * imaginary if dtype.kind == "c" else real).astype(dtype)

        dtype = np.dtype(RECORDS.get(self.dtype, self.dtype))
        grids = [*(values(self.shape, dtype) for _ in "ABC"), rng.random(self.shape) < 0.5]
        arrays = dict(zip(PARAMETERS, map(in_order, grids, self.orders)))
        if self.dtype == RECARRAY:
            arrays |= {name: arrays[name].view(np.recarray) for name in "ABC"}
        arrays["I"] = rng.integers(-self.shape[0], self.shape[0], 4)
        arrays["V"] = values(self.shape[-1:], np.dtype(float) if dtype.names else dtype)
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

    `kind` is "strided", "tiled" or "twisted" for `Layout.pack`, "merged" for `result.pack`, "exported" for
    the Python export, "wrapped" for `result.wrap`, or "plain" for none, which checks the generator itself.
    An export or `wrap` gets layouts of every kind. Records have groups of fields in all of them.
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


def layout_text(rng: Random, shape: tuple[int, ...], kind: str, fields: tuple[str, ...] = ()) -> str:
    tiled = kind == "tiled" or (kind != "strided" and rng.random() < 0.6)
    twisted = kind == "twisted" or (kind not in ("strided", "tiled") and rng.random() < 0.3)
    cell = tiled and len(shape) > 2 and rng.random() < 0.2
    axes = range(len(shape) - cell)
    text = f"axes={','.join(map(str, rng.sample(axes, len(axes))))}{rng.choice(['', '', '+1', '+16'])}"
    if tiled and (bits := [axis for axis in axes for _ in range((shape[axis] - 1).bit_length())]):
        tile = rng.sample(bits, rng.randint(min(2, len(bits)), min(6, len(bits))))
        text = f"{','.join(map(str, tile))}/{text}"
    twist = random_twist(rng, shape[: len(axes)]) if twisted and len(axes) > 1 else None
    groups = random_groups(rng, fields if rng.random() < 0.9 else ())
    return str(replace(le.Layout.parse("cell/" * cell + text, shape), twist=twist, groups=groups))


def merged_text(rng: Random, shape: tuple[int, ...], names: str) -> str:
    order = layout_text(rng, shape, rng.choice(["strided", "merged"]))
    return f"{order}@{','.join(names)}{rng.choice(['', '', '*2', '*8'])}"


@cache
def exported_layouts(rank: int, what: str) -> list[str]:
    """Each export compiles its own copying, so all cases share one, which holds these layouts."""
    rng, shape = Random(f"{rank} {what}"), (EXPORTED_EXTENT,) * rank
    fields = FIELD_NAMES if what == "records" else ()
    return [
        merged_text(rng, shape, "ABC") if what == "merged" else layout_text(rng, shape, "exported", fields)
        for _ in range(EXPORTED_PER_RANK[what])
    ]


def draw_merger(rng: Random, kind: str, shape: tuple[int, ...], one_layout: bool) -> Packing:
    """Two or three arrays share storage, now and then with the mask, whose elements are narrower."""
    if kind == "exported":
        return Packing(kind, dict.fromkeys("ABC", rng.choice(exported_layouts(len(shape), "merged"))))
    names = rng.choice(["ABC", "ABC", "ABCM", *["AB", "BC", "ACM"] * (not one_layout)])
    return Packing(kind, dict.fromkeys(names, merged_text(rng, shape, names)))


def draw_packing(rng: Random, kind: str, form: str, inputs: Inputs, one_layout: bool) -> Packing:
    """One layout for all three arrays, or one each, and now and then an array left plain or a packed mask."""
    fields = FIELD_NAMES if inputs.dtype in RECORDS else ()
    if fields and kind == "merged":
        kind = "strided"  # Records are never merged, and groups in a plain order are their commonest form.
    if kind == "merged" or (kind in ("exported", "wrapped") and not fields and rng.random() < 0.3):
        return draw_merger(rng, kind, inputs.shape, one_layout)

    def text() -> str:
        if kind == "exported":
            return rng.choice(exported_layouts(len(inputs.shape), "records" if fields else "scalars"))
        return layout_text(rng, inputs.shape, kind, fields)

    is_shared = one_layout or rng.random() < 0.5
    layouts = dict.fromkeys("ABC", text()) if is_shared else {name: text() for name in "ABC"}
    # In Python, a plain array refuses a packed record.
    if not one_layout and not (fields and form == NUMPY) and rng.random() < 0.2:
        del layouts["C"]
    if kind in ("strided", "tiled", "twisted") and rng.random() < 0.3:
        layouts["M"] = layout_text(rng, inputs.shape, kind)
    if inputs.aliased:
        layouts["B"] = layouts["A"]
    return Packing(kind, layouts)


def draw_inputs(rng: Random, form: str, seed: int, of_records: bool) -> Inputs:
    ranks = [1, 1, 1, 2, 2, 3] if of_records else [1, 2, 2, 2, 2, 3, 3, 4]
    shape = tuple(rng.choices(EXTENTS, k=rng.choice(ranks)))
    orders = (rng.choice(ORDERS),) * 4 if rng.random() < 0.75 else tuple(rng.choices(ORDERS, k=4))
    aliased = form != PARALLEL and rng.random() < 0.1
    return Inputs(shape, rng.choice([*RECORDS] if of_records else DTYPES), orders, aliased, seed)


def draw_case(seed: int) -> Case:
    rng = Random(seed)
    kernel_number, remainder = divmod(seed, SEEDS_PER_KERNEL)
    form = NUMPY if remainder else KERNEL_FORMS[kernel_number % len(KERNEL_FORMS)]
    refusable = (remainder or kernel_number) % CASES_PER_REFUSABLE == CASES_PER_REFUSABLE - 1
    if refusable and form == PARALLEL:
        form = SERIAL
    of_records = not refusable and kernel_number % CASES_PER_RECORDS == CASES_PER_RECORDS - 1
    inputs = draw_inputs(rng, form, seed, of_records)
    suitable = [
        operation
        for operation in (RECORD_OPERATIONS if of_records else REFUSABLE if refusable else SUPPORTED)
        if form in operation.forms
        and len(inputs.shape) in operation.ranks
        and (of_records or np.dtype(inputs.dtype).kind in operation.kinds)
        and (len(set(inputs.orders)) == 1 or not operation.alike)
    ]
    statements = []
    if refusable and form == SERIAL:
        # A kernel must be refused before it starts, so this write must never be seen after a refusal.
        statements.append(Statement(f"A[{', '.join('0' * len(inputs.shape))}] = 0", None, False))
    # A refusal hides whatever else the case holds, so such an operation stands alone.
    operations = rng.sample(suitable, 1 if refusable else STATEMENTS[form])
    for number, operation in enumerate(operations):
        filled = blanks(rng, inputs.shape, number) | field_blanks(
            rng, form != NUMPY or inputs.dtype == RECARRAY
        )
        result = str(filled["r"]) if "{r}" in operation.text else None
        statements.append(
            Statement(operation.text.format(**filled), result, operation.reduces and form == PARALLEL)
        )
    kinds = NUMPY_KINDS if form == NUMPY else [KERNEL_KINDS[kernel_number % len(KERNEL_KINDS)]]
    one_layout = any(operation.one_layout for operation in operations)
    packings = tuple(draw_packing(rng, kind, form, inputs, one_layout) for kind in kinds)
    return Case(seed, form, refusable, inputs, tuple(statements), packings)
