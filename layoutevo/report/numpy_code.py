"""A strided plan as lines of NumPy code, for a reader."""

import keyword
import re

from layoutevo.backends.interface import Backend
from layoutevo.backends.registry import backend_named
from layoutevo.handover.strides import edited_allocation, rearranged
from layoutevo.layout import Layout, Plan
from layoutevo.program import Place
from layoutevo.result.record import Record

_PATH = re.compile(r"[^\W\d]\w*(\.[^\W\d]\w*|\[[0-9]+\])*")


def numpy_lines(record: Record, plan: Plan) -> list[str]:
    """A line of Python for each array. Names from the result that are no Python are replaced."""
    places = {name: place for call in reversed(record.calls) for place, name in call.arrays.items()}
    backend, lines = backend_named(record.backend), []
    for name, layout in plan.items():
        if site := record.arrays[name].site:
            lines.append(_allocation_line(name, record.allocations.get(name, ""), layout, site))
        else:
            lines.append(_argument_line(places.get(name, name), layout, backend))
    return lines


def _allocation_line(name: str, statement: str, layout: Layout, site: str) -> str:
    where = printable(site)
    if edit := edited_allocation(statement, layout):
        return f"{edit}  # in place of the statement at {where}"
    array = variable(Place.of(name).variable, "array")
    fresh = edited_allocation(f"laid_out = np.empty_like({array})", layout)
    return f"{fresh}; laid_out[...] = {array}; {array} = laid_out  # after the statement at {where}"


def _argument_line(place: str, layout: Layout, backend: Backend) -> str:
    module, path = backend.array_module, place.removesuffix("[*]")
    if not _PATH.fullmatch(path) or keyword.iskeyword(path):
        path = "array"
    code = rearranged(backend.array_text(path), layout, module)
    if place.endswith("[*]"):
        code = f"[{rearranged('one', layout, module)} for one in {path}]"
    if path.isidentifier():
        return f"{path} = {code}"
    return f"{'_'.join(re.findall(r'[^][.]+', path))} = {code}  # to pass as {path}"


def variable(name: str, fallback: str) -> str:
    return name if name.isidentifier() and not keyword.iskeyword(name) else fallback


def printable(text: str) -> str:
    """A line of the user's, with nothing that a terminal would act on."""
    return text if text.isprintable() else "".join(one if one.isprintable() else "?" for one in text)
