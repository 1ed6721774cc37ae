"""Run a case on plain and on packed arrays, and say how the two differ."""

import tempfile
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import count, product
from pathlib import Path
from typing import Any

import numpy as np
from numba import NumbaWarning, njit, typed

import layoutevo as le
from layoutevo.packed.base import NoPlainMemory
from layoutevo.program import Buffer, Signature
from tests.differential.cases import EXPORTED_EXTENT, PARAMETERS, Case, Inputs, Packing, exported_layouts
from tests.differential.operations import PARALLEL, SERIAL
from tests.differential.record_operations import RECARRAY, RECORDS
from tests.support import import_file, made_up_result

EQUAL, REFUSED, SKIPPED = "equal", "refused", "skipped"
RAISED, WRONG, ROUNDED, CRASHED = "raised", "wrong", "rounded differently", "crashed"
# For a float32 sum of some thousands of terms, in any order.
ROUNDING = 1e-3

Seen = dict[str, np.ndarray]
Kernel = Callable[..., Any]
_module_numbers = count()
_folder = tempfile.TemporaryDirectory()


@dataclass(frozen=True)
class Outcome:
    status: str
    detail: str = ""

    @property
    def failed(self) -> bool:
        return self.status not in (EQUAL, REFUSED, SKIPPED)


def imported(source: str) -> Any:
    path = Path(_folder.name, f"differential_{next(_module_numbers)}.py")
    path.write_text(source)
    return import_file(path)


@cache
def exported_packers() -> dict[tuple[int, str], Callable[..., Any]]:
    """The functions of one Python export, by rank and layout. Those for merged layouts pack A, B and C."""
    plan: dict[str, le.Layout] = {}
    records, calls, names = {}, [], {}
    for rank, what in product((1, 2, 3, 4), ("scalars", "records", "merged")):
        shape = (EXPORTED_EXTENT,) * rank
        for text in exported_layouts(rank, what):
            name = names[rank, text] = f"{what}{len(plan)}"
            places = {place: name + place for place in "ABC"} if what == "merged" else {"A": name}
            calls.append(Signature(name, tuple(places), places))
            plan |= dict.fromkeys(
                places.values(), le.Layout.parse(text.replace("A,B,C", ",".join(places.values())), shape)
            )
            if what == "records":
                records[name] = Buffer.of(np.zeros(shape, RECORDS[RECARRAY]))
    result = made_up_result(plan)
    export = imported(
        le.source_code(replace(result, arrays=result.arrays | records, calls=tuple(calls)), "python")
    )
    return {
        key: partial(export.pack_for, kernel_named(name))
        if "merged" in name
        else getattr(export, f"pack_{name}")
        for key, name in names.items()
    }


def kernel_named(name: str) -> Kernel:
    """An export finds its call by the kernel's name."""

    def kernel(A: Any, B: Any, C: Any) -> None:
        pass

    kernel.__name__ = name
    return njit(kernel)


def result_for(arrays: dict[str, Any], packing: Packing) -> le.Result:
    plan = {name: le.Layout.parse(text, arrays[name].shape) for name, text in packing.layouts.items()}
    result = made_up_result(plan, parameters=PARAMETERS)
    return replace(result, arrays={name: Buffer.of(arrays[name]) for name in plan})


def prepared(kernel: Kernel, inputs: Inputs, packing: Packing) -> tuple[Kernel, dict[str, Any]]:
    """What to call, and its arguments."""
    arrays: dict[str, Any] = inputs.make()
    rank, first = len(inputs.shape), packing.layouts.get("A")
    if packing.kind == "wrapped":
        return result_for(arrays, packing).wrap(kernel), arrays
    if packing.kind == "merged":
        return kernel, dict(zip(PARAMETERS, result_for(arrays, packing).pack(*arrays.values())))
    if packing.kind == "exported" and first in exported_layouts(rank, "merged"):
        return kernel, arrays | dict(zip("ABC", exported_packers()[rank, first](*map(arrays.get, "ABC"))))
    for name, text in packing.layouts.items():
        if packing.kind == "exported":
            arrays[name] = exported_packers()[rank, text](arrays[name])
        else:
            arrays[name] = le.Layout.parse(text, inputs.shape).pack(arrays[name])
    return kernel, arrays | {"B": arrays["A"]} if inputs.aliased else arrays


def snapshot(name: str, value: Any) -> Seen:
    """Copies of all the arrays and numbers in a value. Records go field by field, without their gaps."""
    if not isinstance(value, tuple | list | typed.List):
        copied = np.array(value).copy()  # that of a single record still shares its memory
        if not (fields := copied.dtype.names):
            return {name: copied}
        return {f"fields of {name}": np.array(fields)} | {
            f"{name}.{field}": copied[field] for field in fields
        }
    seen = {f"len({name})": np.array(len(value))}
    for n, item in enumerate(value):
        seen |= snapshot(f"{name}[{n}]", item)
    return seen


def contents(arrays: dict[str, Any]) -> Seen:
    return {key: copied for name, array in arrays.items() for key, copied in snapshot(name, array).items()}


def after_call(arrays: dict[str, Any], returned: Any) -> Seen:
    return contents(arrays) | snapshot("returned", returned)


def after_zeroing(arrays: dict[str, Any], returned: Any) -> Seen:
    """A returned view must follow a later write to its base, and a returned copy must not."""
    for name in "ABC":
        arrays[name][...] = 0
    return snapshot("after zeroing the arguments, returned", returned)


def plain_answer(kernel: Kernel, inputs: Inputs) -> tuple[Seen, Seen]:
    arrays = inputs.make()
    returned = kernel(*arrays.values())
    return after_call(arrays, returned), after_zeroing(arrays, returned)


def bits(values: np.ndarray) -> bytes:
    """The sign and payload of a NaN depend on the order of operands, which a compiler may choose."""
    if values.dtype.kind in "fc":
        values = np.where(np.isnan(values), np.nan, values)
    return values.tobytes()


def difference(expected: Seen, found: Seen, rounding: tuple[int, ...] = ()) -> Outcome:
    """`rounding` holds the positions of the returned values that need only be close."""
    outcome = Outcome(EQUAL)
    for name, wanted in expected.items():
        if name not in found:
            return Outcome(WRONG, f"{name} is missing")
        got = found[name]
        if (got.shape, got.dtype) != (wanted.shape, wanted.dtype):
            return Outcome(
                WRONG, f"{name} is {got.dtype}{got.shape}, and should be {wanted.dtype}{wanted.shape}"
            )
        if bits(got) == bits(wanted):
            continue
        detail = f"{name} has {got[got != wanted][:4]} where it should have {wanted[got != wanted][:4]}"
        if got.dtype.kind not in "fc" or not np.allclose(got, wanted, ROUNDING, 0, equal_nan=True):
            return Outcome(WRONG, detail)
        if not any(name.endswith(f"returned[{n}]") for n in rounding):
            outcome = Outcome(ROUNDED, detail)
    return outcome


def described(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error)[:900]}"


def compare(
    kernel: Kernel, inputs: Inputs, packing: Packing, refusable: bool = False, rounding: tuple[int, ...] = ()
) -> Outcome:
    try:
        call, arrays = prepared(kernel, inputs, packing)
    except Exception as error:
        return Outcome(RAISED, f"while packing, {described(error)}")
    with warnings.catch_warnings():
        # Overflow, means of nothing and numba's advice on speed are all expected here.
        warnings.simplefilter("ignore", RuntimeWarning)
        warnings.simplefilter("ignore", NumbaWarning)
        try:
            expected, expected_later = plain_answer(kernel, inputs)
        except Exception as error:
            return Outcome(SKIPPED, described(error))
        try:
            returned = call(*arrays.values())
        except NoPlainMemory as error:  # in Python, where the statements before it have run
            return Outcome(REFUSED, described(error))
        except Exception as error:
            if not refusable:
                return Outcome(RAISED, described(error))
            if difference(contents(inputs.make()), contents(arrays)).failed:
                return Outcome(WRONG, f"refused after writing, with {described(error)}")
            return Outcome(REFUSED, described(error))
        try:
            outcome = difference(expected, after_call(arrays, returned), rounding)
            if outcome.failed or packing.kind == "wrapped":  # `wrap` returns plain arrays, and not views.
                return outcome
            return difference(expected_later, after_zeroing(arrays, returned), rounding)
        except Exception as error:
            return Outcome(RAISED, f"after the call, {described(error)}")


def rounding_of(case: Case) -> tuple[int, ...]:
    return tuple(n for n, statement in enumerate(case.results) if statement.rounds)


def run_case(case: Case, packing: Packing) -> Outcome:
    kernel = imported(case.source).kernel
    outcome = compare(kernel, case.inputs, packing, case.refusable, rounding_of(case))
    if case.form == PARALLEL and outcome.status in (WRONG, RAISED):
        # numba fuses some dependent loops over plain arrays too. Such a kernel is no oracle.
        serial = imported(replace(case, form=SERIAL).source).kernel
        answers = [plain_answer(one, case.inputs)[0] for one in (serial, kernel)]
        if difference(answers[0], answers[1]).status == WRONG:
            return Outcome(SKIPPED, "on plain arrays, the parallel kernel differs from the serial one")
    return outcome


def script(case: Case, packing: Packing, outcome: Outcome) -> str:
    """A program that repeats a failure, when run from the top folder."""
    remark = "\n".join(f"# {line}" for line in outcome.detail.splitlines() if line.strip())
    return (
        f"# Seed {case.seed}, {case.form}, {packing.kind}: {outcome.status}\n{remark}\n"
        "from tests.differential.cases import Inputs, Packing\n"
        "from tests.differential.comparing import compare\n"
        f"{case.source}\n\ninputs = {case.inputs}\npacking = {packing}\n"
        f"print(compare(kernel, inputs, packing, refusable={case.refusable}, rounding={rounding_of(case)}))\n"
    )
