"""Run a kernel as written and as patched. The patch is applied to a file, and used as its comment says."""

import subprocess
import warnings
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from random import Random
from typing import Any

import numpy as np
from numba import NumbaWarning, TypingError

import layoutevo as le
from layoutevo.handover.diff import unified_diff
from layoutevo.handover.edit import NoEdit
from layoutevo.handover.forms import Form, KernelPatch, forms_for
from layoutevo.handover.kernels import KernelCall
from layoutevo.layout import Plan, Shape
from layoutevo.program import Buffer
from tests.differential.blanks import blanks, field_blanks
from tests.differential.cases import (
    PARAMETERS,
    Case,
    Inputs,
    Statement,
    draw_inputs,
    layout_text,
    merged_text,
)
from tests.differential.comparing import (
    EQUAL,
    RAISED,
    REFUSED,
    SKIPPED,
    WRONG,
    Outcome,
    after_call,
    described,
    difference,
    imported,
)
from tests.differential.operations import GRIDS, PARALLEL, REFUSABLE, SERIAL, SUPPORTED, each
from tests.differential.record_operations import FIELD_NAMES, RECORD_OPERATIONS, RECORDS

STATEMENTS, MOST_DRAWN = 5, 40
# These hold at any extents, empty arrays included. `s` is negative, but not so that the edit can tell.
AT_ANY_EXTENTS = each(
    "{nest} {X}[{ijk}] = {Y}[{mirror}] {op} {X}[{ijk}]",
    "s = -len(V[:1])\nif {X}.size: {X}[{corner}] = {Y}[{corner}] {op} {c}",
    "s = -len(V[:1])\n{nest} {X}[{behind}] {op}= {Y}[{ijk}]",
    "{nest}\n{inside}{t} = {X}[{rows}]\n{inside}{t}[{last} - 1] = {Y}[{ijk}] {op} {t}[-1]",
    "for {t}, {u} in zip({X}, {Y}):\n    {t}[::2] = {u}[::2]",
    "for i in range(len({X})): {X}[i - 1] {op}= {Y}[-1 - i]",
    "{X}[1:, ..., ::-1] = {Y}[:-1] {op} {c}",
    "{t}, {u} = {X}, {X}\n{nest} {t}[{ijk}] += {u}[{mirror}]",
    ranks=GRIDS,
    kinds="fic",
)


def more_blanks(rank: int) -> dict[str, str]:
    names = "ijkl"[:rank]
    return {
        "corner": ", ".join("s" * rank),
        "behind": ", ".join(f"{name} + s" for name in names),
        "rows": ", ".join(f"{name} - 1" for name in names[:-1]),
        "last": names[-1],
        "inside": "    " * rank,
    }


def draw_plan(rng: Random, inputs: Inputs) -> Plan:
    fields, shape = FIELD_NAMES if inputs.dtype in RECORDS else (), inputs.shape
    kind = rng.choice(["strided", "strided", "tiled", "twisted", *["merged"] * (not fields)])
    if kind == "merged":
        texts = dict.fromkeys("ABC", merged_text(rng, shape, "ABC"))
    elif rng.random() < 0.5:
        texts = dict.fromkeys("ABC", layout_text(rng, shape, kind, fields))
    else:
        texts = {name: layout_text(rng, shape, kind, fields) for name in rng.sample("ABC", 2)}
    return {name: le.Layout.parse(text, shape) for name, text in texts.items()}


def patch_for(case: Case, plan: Plan, form: Form, packs_itself: bool = False) -> tuple[Any, KernelPatch]:
    kernel, values = imported(case.source).kernel, case.inputs.make()
    buffers = {name: Buffer.of(values[name]) for name in plan}
    call = KernelCall(kernel, {name: name for name in plan}, PARAMETERS)
    return kernel, KernelPatch(form, [call], [values], plan, buffers, packs_itself)


def draw_edited_case(seed: int) -> tuple[Case, Plan, Form, list[Shape]]:
    """Statements are drawn until five have an edit. One seed in three keeps to those for any extents."""
    rng = Random(seed)
    at_any_extents, of_records = seed % 3 == 0, seed % 6 == 1
    form = PARALLEL if seed % 12 in (7, 11) else SERIAL
    while True:
        inputs = replace(draw_inputs(rng, form, seed, of_records), aliased=False)
        known = (
            AT_ANY_EXTENTS if at_any_extents else RECORD_OPERATIONS if of_records else SUPPORTED + REFUSABLE
        )
        suitable = [
            one
            for one in known
            if form in one.forms and len(inputs.shape) in one.ranks and not (one.reduces and form == PARALLEL)
            if of_records or np.dtype(inputs.dtype).kind in one.kinds
            if len(set(inputs.orders)) == 1 or not one.alike
        ]
        if suitable:
            break
    plan, case = draw_plan(rng, inputs), Case(seed, form, False, inputs, (), ())
    edit_form = rng.choice([*forms_for(plan)])
    for number in range(MOST_DRAWN):
        operation = rng.choice(suitable)
        filled = blanks(rng, inputs.shape, number) | field_blanks(rng, True) | more_blanks(len(inputs.shape))
        text = operation.text.format(**filled)
        # An edit hands out no view, so a result is copied.
        statement = Statement(text, str(filled["r"]) if "{r}" in operation.text else None, False)
        for drawn in (statement, replace(statement, text=f"{text}.copy()"))[: 1 + text.startswith("r")]:
            longer = replace(case, statements=(*case.statements, drawn))
            try:
                patch_for(longer, plan, edit_form)
            except (NoEdit, SyntaxError):
                continue
            case = longer
            break
        if len(case.statements) == STATEMENTS:
            break
    others = [[rng.choice([0, 1, 2, 5, 9, 18]) for _ in inputs.shape] for _ in range(6 * at_any_extents)]
    shapes = [inputs.shape, *map(tuple, others), *[(0, *inputs.shape[1:])] * at_any_extents]
    return case, plan, edit_form, shapes


def arrays_of(inputs: Inputs, shape: Shape) -> dict[str, Any]:
    """The inputs at other extents, which may be zero."""
    arrays = replace(inputs, shape=tuple(max(extent, 1) for extent in shape)).make()
    if 0 not in shape:
        return arrays
    return arrays | {name: arrays[name][tuple(map(slice, shape))] for name in "ABCM"}


def applied(patch: KernelPatch) -> str:
    ((path, _),) = patch.edit.files.items()
    command = ["patch", "--silent", "-p1", "-o", "-"]
    text = unified_diff(patch.edit.files, path.parent)
    return subprocess.run(
        command, input=text, cwd=path.parent, capture_output=True, check=True
    ).stdout.decode()


def run_edited_case(seed: int) -> tuple[Outcome, str]:
    """The outcome, and the patched source."""
    case, plan, form, shapes = draw_edited_case(seed)
    if not case.statements:
        return Outcome(REFUSED), ""
    kernel, patch = patch_for(case, plan, form)
    if seed % 4 == 2:
        with suppress(NoEdit):
            kernel, patch = patch_for(case, plan, form, packs_itself=True)
    source, usage = applied(patch), patch.usages[0]
    module = imported(source)
    assert "layoutevo" not in source and "numba.core" not in source and Path(module.__file__).is_file()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)
        warnings.simplefilter("ignore", NumbaWarning)
        for shape in shapes:
            plain, arrays = arrays_of(case.inputs, shape), arrays_of(case.inputs, shape)
            try:
                expected = after_call(plain, kernel(*plain.values()))
            except Exception as error:
                return Outcome(SKIPPED, described(error)), source
            scope = vars(module) | arrays
            try:
                exec(
                    "\n".join(
                        [*usage.packing, f"returned = {usage.name}({usage.arguments})", *usage.unpacking]
                    ),
                    scope,
                )
            except TypingError as error:  # a run compiles each edit, and drops such a one
                return Outcome(REFUSED, described(error)), source
            except Exception as error:
                return Outcome(RAISED, f"{shape}: {described(error)}"), source
            outcome = difference(expected, after_call(arrays, scope["returned"]))
            if outcome.status != EQUAL:
                return Outcome(WRONG, f"{shape}: {outcome.detail}"), source
    return Outcome(EQUAL), source
