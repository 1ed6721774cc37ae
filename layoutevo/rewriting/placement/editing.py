"""Writing a choice of memory into the source: a call at each site, and the functions that those need."""

import ast
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import Environment, FileSystemLoader, StrictUndefined

from layoutevo.handover.functions import free_name
from layoutevo.handover.source import PythonSource
from layoutevo.rewriting.placement.allocator import ALWAYS_FRESH, HUGE_PAGE, LARGE
from layoutevo.rewriting.placement.sites import Site

HUGE, SPARE = "on_huge_pages", "in_spare_memory"
"""The two functions of a patch that give a new array its memory."""

_MIB = 20
_IMPORTS = {
    "np": ("numpy", "", "np"),
    **{name: ("numba", name) for name in ("literal_unroll", "njit", "types", "vectorize")},
    **{name: ("numba.extending", name) for name in ("intrinsic", "overload")},
    "ir": ("llvmlite", "ir"),
    "mmap": ("mmap",),
}
_TEMPLATES = Environment(
    loader=FileSystemLoader(Path(__file__).parent), undefined=StrictUndefined, trim_blocks=True
)


class FileEditor:
    """Sites are given to `place`, inner ones first, and then `finish` adds what they call."""

    def __init__(self, source: PythonSource) -> None:
        self._source, self._sites = source, list[Site]()
        self._names: dict[str, str] = {}
        self._helpers: dict[str, tuple[str, str]] = {}
        self._formulas: list[tuple[str, str, str, str]] = []

    def _name(self, wanted: str) -> str:
        """That of an added function or constant."""
        if wanted not in self._names:
            self._names[wanted] = free_name(wanted, {*self._source.words, *self._names.values()})
        return self._names[wanted]

    def place(self, site: Site, placer: str) -> None:
        self._sites.append(site)
        text, node = self._source.edited_text_of, site.node
        if site.operands:
            return self._source.replace(node, self._call_of_formula(site, placer))
        if site.is_unwritten:
            return self._source.replace(node, f"{self._name(placer)}({text(node)})")
        is_method = site.function.value_of(node.func) is None
        callee = "copy_like" if site.function.value_of(node.func) is np.copy else site.callee
        self._helpers[helper := f"{callee}_{placer}"] = callee, placer
        if not is_method:
            return self._source.replace(node.func, self._name(helper))
        arguments = ", ".join(map(text, [node.func.value, *node.args]))
        return self._source.replace(node, f"{self._name(helper)}({arguments})")

    def _call_of_formula(self, site: Site, placer: str) -> str:
        source, draft, arguments = self._source, self._source.draft(), dict[str, str]()
        taken = {one.id for one in ast.walk(site.node) if isinstance(one, ast.Name)}
        for operand in site.operands:
            first = next((one.id for one in ast.walk(operand) if isinstance(one, ast.Name)), "operand")
            name = first if isinstance(operand, ast.Name) else free_name(first, {*taken, *arguments})
            arguments[name] = source.edited_text_of(operand)
            draft.replace(operand, name)
        match source.parents[site.node]:
            case ast.Assign(targets=[ast.Name(id=variable)]):
                wanted = f"compute_{variable}"
            case _:
                wanted = f"{site.function.name.lstrip('_')}_formula"
        name = self._name(free_name(wanted, self._names))
        expression = draft.edited_text_of(site.node)
        expression = f"({expression})" if "\n" in expression else expression
        self._formulas.append((name, ", ".join(arguments), expression, self._name(placer)))
        return f"{name}({', '.join(arguments.values())})"

    def finish(self, aligns: bool, blocks: int, largest: int) -> None:
        """At most `blocks` blocks of `largest` bytes are kept for reuse."""
        source, callees = self._source, {callee for callee, _ in self._helpers.values()}
        copying = callees & {"astype", "copy", "copy_like"}
        values: dict[str, Any] = {
            **{"large": LARGE >> _MIB, "fresh": ALWAYS_FRESH >> _MIB, "page": HUGE_PAGE >> _MIB},
            **{"aligns": aligns, "blocks": blocks * (SPARE in self._placers()), "largest": largest >> _MIB},
            **{"helpers": self._helpers, "fills": callees - copying, "copies": copying},
            "formulas": self._formulas,
            "may_raise": any(map(_may_raise, self._sites)),
        }
        # Until they are known to be needed, the imported names are marked.
        text = _TEMPLATES.get_template("support.j2").render(values | {one: f"${one}" for one in _IMPORTS})
        text = _renamed(text, {one: self._name(one) for one in _defined_in(text.replace("$", ""))})
        imports = {one: source.name_for(*_IMPORTS[one]) for one in _IMPORTS if f"${one}" in text}
        text = re.sub(r"\$(\w+)", lambda found: imports[found[1]][0], text).rstrip()
        for name, parameters, expression, placer in self._formulas:
            text += f"\n\n\n@{self._name('elementwise')}({placer})\n"
            text += f"def {name}({parameters}):\n    return {expression}"
        first = min((source.outermost(one.node) for one in self._sites), key=lambda one: one.lineno)
        source.add_definition_before(first, text)
        for statement in _joined([statement for _, statement in imports.values() if statement]):
            source.add_import(statement)

    def _placers(self) -> set[str]:
        return {*self._names, *(placer for _, placer in self._helpers.values())}


def _may_raise(site: Site) -> bool:
    """Between numbers, a division by zero raises. Between arrays it does not."""
    steps = [one for one in ast.walk(site.node) if isinstance(one, ast.BinOp) and site.operands]
    divisors = [one.right for one in steps if isinstance(one.op, ast.Div | ast.FloorDiv | ast.Mod | ast.Pow)]
    return not all(isinstance(one, ast.Constant) and one.value for one in divisors)


def _joined(imports: list[str]) -> list[str]:
    """With one line for all that comes from one module."""
    lines: dict[str, str] = {}
    for statement in sorted(imports, key=lambda one: (one.startswith("from"), one)):
        origin, _, name = statement.rpartition("import ")
        lines[origin or name] = f"{lines[origin]}, {name}" if origin in lines else statement
    return [*lines.values()]


def _defined_in(text: str) -> list[str]:
    body: list[Any] = ast.parse(text).body
    names = (one.name if isinstance(one, ast.FunctionDef) else ast.unparse(one.targets[0]) for one in body)
    return re.findall(r"\w+", " ".join(names))


def _renamed(text: str, names: Mapping[str, str]) -> str:
    return re.sub(r"(?<![\w$.])\w+", lambda found: names.get(found[0], found[0]), text)
