"""`validate`: time a result's layouts again."""

import time
from collections.abc import Mapping, Sequence
from typing import Any

from layoutevo.errors import InputError
from layoutevo.files import PathLike
from layoutevo.pipeline.budget import VALIDATE_SECONDS, Budget
from layoutevo.pipeline.journal import Progress
from layoutevo.pipeline.origins import names_files, naming_words, refuse_unnamed_code
from layoutevo.pipeline.sources import Shapes, load_program, parse_shapes, program_of
from layoutevo.pipeline.validation import Validation, time_recommended
from layoutevo.program import Device
from layoutevo.report.progress import showing
from layoutevo.result.loading import read_record
from layoutevo.result.record import Record


def validate(
    result: Record | PathLike,
    kernel: Any = None,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    shape: Shapes | None = None,
    device: Device | None = None,
    budget: float = VALIDATE_SECONDS,
    progress: bool | Progress | None = None,
) -> Validation:
    """Check and time a result's layouts on this machine, carried to the sizes that the arrays have now.

    `kernel` is as for `evolve`, and may be left out for a built-in application. A Python file that
    the result names is never run unless you pass it, as `"FILE.py:KERNEL"`.
    """
    allowed = Budget.for_validate(budget, time.monotonic())
    record = result if isinstance(result, Record) else read_record(result)
    if kernel is not None:
        program = program_of(kernel, args, kwargs, shape, None, device)
    elif record.origin is None:
        raise InputError(
            "This result was made from Python, so it does not say where its kernel is. "
            "Call layoutevo.validate(result, kernel, args)."
        )
    elif names_files(record.origin):
        source = "RESULT" if isinstance(result, Record) else str(result)
        command = ["validate", source, *naming_words(record.origin, ["--app"])]
        alternative = f"call layoutevo.validate(result, {record.origin.apps[0]!r}), or "
        raise refuse_unnamed_code("The result", command, alternative)
    else:
        program = load_program(record.origin.at(parse_shapes(shape)), device or record.machine.device)
    with showing(progress) as report:
        return time_recommended(record, program, allowed, report)
