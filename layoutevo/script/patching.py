"""The smallest edits to the user's files that give a plan's layouts."""

import ast
import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, count
from pathlib import Path
from typing import Any

from layoutevo.capturing.launches import is_cuda_kernel
from layoutevo.export.contents import exported_arrays
from layoutevo.export.python import python_module
from layoutevo.handover.source import PythonSource, Span
from layoutevo.handover.strides import Strides, edited_allocation, rearranged
from layoutevo.layout import Layout
from layoutevo.packed.clones import Twins
from layoutevo.program import Program
from layoutevo.result.record import Record
from layoutevo.script.launch import is_own
from layoutevo.script.locations import Homes
from layoutevo.script.observer import kernel_key
from layoutevo.script.order import last_name, use_of_order
from layoutevo.script.runs import Script, Version

_FILLS = {"empty": 2, "zeros": 2, "ones": 2, "full": 3}  # with the arguments that come before `order`
_TAKES_ORDER = _FILLS | {f"{name}_like": n for name, n in _FILLS.items()} | {"array": 2, "copy": 1}
_METHODS_WITH_ORDER = {"copy": 0, "astype": 1, "device_array": 2}
_ARRAY = "\0"


class Unpatchable(Exception):
    """The message is a clause that says why."""


class Patcher:
    """Edits for the recommended row of a record. `kernels` are all that the script called, hot or not."""

    def __init__(
        self, record: Record, program: Program, homes: Homes, script: Script, kernels: list[Any]
    ) -> None:
        self._record, self._program, self._homes, self._script = record, program, homes, script
        self._plan, self._kernels = record.recommended.plan, kernels
        self._files: dict[Path, PythonSource] = {}
        self._imports: dict[Path, set[str]] = {}
        # Buffers that share a birthplace share a layout, so the one that is named like its variable will do.
        pairs = [(span, name) for name, spans in reversed([*homes.births.items()]) for span in sorted(spans)]
        self._births = dict(pairs) | {span: name for span, name in pairs if name in self._variables(span)}
        self._changed = {span: self._plan[name] for span, name in self._births.items() if name in self._plan}

    def in_numpy(self) -> Version:
        """For a strided plan. Raises `Unpatchable`."""
        for span, layout in self._changed.items():
            self._refuse_uses_of_order(span)
            if not self._inherits(span, layout):
                self._rearrange(span, layout)
        self._keep_the_others()
        for name, layout in self._plan.items():
            if (buffer := self._record.arrays[name]).site and not buffer.shared:
                self._edit_allocation(name, buffer.site, layout)
        if any(self._record.arrays[name].shared for name in self._plan):
            self._edit_shared_arrays()
        return self._version({})

    def with_export(self) -> Version:
        """Raises `Unpatchable`."""
        ids = {array.name: array.id for array in exported_arrays(self._record)}
        calls = {span for kernel in self._needing_care() for span in self._callers_of(kernel)}
        module = self._free_module_name({*self._changed, *calls})
        for span in self._changed:
            self._convert(span, f"{module}.pack_{ids[self._births[span]]}({_ARRAY})")
        for span in calls:
            if not isinstance(call := (file := self._file(span.file)).node_at(span), ast.Call):
                raise Unpatchable(f"the call at {file.path.name}:{span.start[0]} cannot be edited")
            file.surround(call.func, f"{module}.prepared(", ")")
        for span in (*self._changed, *calls):
            self._imports.setdefault(Path(span.file).resolve(), set()).add(f"import {module}")
        export = {self._script.folder / f"{module}.py": python_module(self._record).encode()}
        return replace(self._version(export), module=module)

    def _file(self, name: str) -> PythonSource:
        path = Path(name).resolve()
        if path not in self._files:
            self._files[path] = PythonSource(path)
        return self._files[path]

    def _version(self, new: dict[Path, bytes]) -> Version:
        for path, lines in self._imports.items():
            for line in sorted(lines):
                self._files[path].add_import(line)
        return Version({path: file.edited() for path, file in self._files.items() if file.is_edited} | new)

    def _module(self, file: PythonSource, module: str, short: str) -> str:
        """What the file calls NumPy or CuPy. It is imported if need be."""
        for statement in file.tree.body:
            for alias in statement.names if isinstance(statement, ast.Import) else ():
                if alias.name == module:
                    return alias.asname or alias.name
        name = module if short in file.words else short
        self._imports.setdefault(file.path, set()).add(f"import {module}" + f" as {short}" * (name == short))
        return name

    def _convert(self, span: Span, code: str) -> None:
        """`code` has `_ARRAY` where the array goes."""
        file = self._file(span.file)
        node = file.node_at(span)
        if isinstance(getattr(node, "ctx", None), ast.Store):  # one of several that a statement assigns
            target = file.text_of(node)
            return file.add_after(file.statement_of(node), f"{target} = {code.replace(_ARRAY, target)}")
        if code.count(_ARRAY) > 1:
            code = f"(lambda a: {code.replace(_ARRAY, 'a')})({_ARRAY})"
        if f"{_ARRAY}." in code and not isinstance(node, ast.Call | ast.Subscript | ast.Attribute):
            code = code.replace(_ARRAY, f"({_ARRAY})")
        return file.surround(node, *code.split(_ARRAY))

    def _rearrange(self, span: Span, layout: Layout) -> None:
        file, strides = self._file(span.file), Strides.of(layout)
        node = file.node_at(span)
        if strides.is_c_or_f and _takes_order(node):
            file.add_argument(node, f'order="{"F" if strides.to_storage else "C"}"')
        elif (library := self._homes.libraries[self._births[span]]) == "numpy":
            self._convert(span, rearranged(_ARRAY, layout, self._module(file, "numpy", "np")))
        elif library == "cupy":
            self._convert(span, rearranged(_ARRAY, layout, self._module(file, "cupy", "cp")))
        elif strides.is_c_or_f and last_name(getattr(node, "func", None)) == "to_device" and node.args:
            code = rearranged(_ARRAY, layout, self._module(file, "numpy", "np"))
            file.surround(node.args[0], *code.split(_ARRAY))
        elif strides.is_c_or_f and isinstance(function := getattr(node, "func", None), ast.Attribute):
            cp = self._module(file, "cupy", "cp")
            code = rearranged(f"{cp}.asarray({_ARRAY})", layout, cp)
            self._convert(span, f"{file.text_of(function.value)}.as_cuda_array({code})")
        else:
            raise Unpatchable("numba's device arrays have only C and F order")

    def _edit_shared_arrays(self) -> None:
        edit = self._record.shared_edit
        if not edit or not edit.lines or not all(is_own(one.file, self._script.folder) for one in edit.lines):
            raise Unpatchable("the kernel's shared arrays cannot be edited")
        for line in edit.lines:
            self._file(line.file).replace_line(line.number, line.new)

    def _inherits(self, span: Span, layout: Layout) -> bool:
        """Whether it is made like an array that is in this order already, as by `zeros_like`."""
        match self._file(span.file).node_at(span):
            case ast.Call(func=ast.Attribute(attr=function), args=[model, *_], keywords=keywords):
                is_like = function.endswith("_like") and "order" not in [one.arg for one in keywords]
                like = [
                    new
                    for other, new in self._changed.items()
                    if other != span and ast.unparse(model) in self._targets(other)
                ]
                return (
                    is_like
                    and not any(layout.pad)
                    and bool(like)
                    and all(new.key == layout.key for new in like)
                )
        return False

    def _keep_the_others(self) -> None:
        """An array that is computed from a reordered one would take its order too."""
        reordered = {
            name
            for span, new in self._changed.items()
            if Strides.of(new).to_storage
            for name in self._variables(span)
        }
        for span, name in self._births.items():
            buffer, node = self._record.arrays[name], self._file(span.file).node_at(span)
            if (
                span not in self._changed
                and len(buffer.shape) > 1
                and buffer.dense
                and reordered & _arrays_read(node)
            ):
                self._rearrange(span, buffer.layout)

    def _targets(self, span: Span) -> set[str]:
        """What the statement that makes an array assigns to."""
        file = self._file(span.file)
        statement = file.statement_of(file.node_at(span))
        return {
            ast.unparse(node)
            for node in ast.walk(statement)
            if isinstance(getattr(node, "ctx", None), ast.Store)
        }

    def _variables(self, span: Span) -> set[str]:
        return {target.rpartition(".")[2] for target in self._targets(span)}

    def _refuse_uses_of_order(self, span: Span) -> None:
        name = self._births[span]
        places = [place for step in self._program.steps for place, one in step.arrays.items() if one == name]
        names = self._variables(span) | {re.findall(r"\w+", place)[-1] for place in places}
        if clause := use_of_order(names, [*map(self._file, self._homes.modules)]):
            raise Unpatchable(clause)

    def _edit_allocation(self, name: str, site: str, layout: Layout) -> None:
        path, _, line = site.rpartition(":")
        if is_own(path, self._script.folder):
            file = self._file(path)
            for node in ast.walk(file.tree):
                is_there = isinstance(node, ast.Assign) and node.lineno <= int(line) <= (node.end_lineno or 0)
                if is_there and (edit := edited_allocation(ast.unparse(node), layout)):
                    return file.replace(node, edit)
        raise Unpatchable(f"the statement that allocates {name} cannot be edited")

    def _needing_care(self) -> Iterator[Any]:
        """The kernels that allocate an array of the plan, or that would refuse a packed one."""
        for step, call in zip(self._program.steps, self._record.calls):
            if any(self._record.arrays[name].site for name in self._plan.keys() & call.arrays.values()):
                if kernel_key(step.kernel) not in self._homes.callers:
                    raise Unpatchable(f"{step.kernel_name} is called from inside a library")
                yield step.kernel
        yield from (
            kernel for kernel in self._kernels if is_cuda_kernel(kernel) or Twins(kernel).have_signatures
        )

    def _callers_of(self, kernel: Any) -> tuple[Span, ...]:
        return self._homes.callers.get(kernel_key(kernel), ())

    def _free_module_name(self, spans: set[Span]) -> str:
        taken = {path.stem for path in self._script.folder.iterdir()}
        taken = taken.union(*(self._file(span.file).words for span in spans))
        names = chain(["layouts", "tuned_layouts"], (f"tuned_layouts_{n}" for n in count(2)))
        return next(name for name in names if name not in taken)


def _takes_order(node: Any) -> bool:
    if (
        not (isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute))
        or node.lineno != node.end_lineno
    ):
        return False
    is_numpy = ast.unparse(node.func.value) in ("np", "numpy", "cp", "cupy")
    most = (_TAKES_ORDER if is_numpy else _METHODS_WITH_ORDER).get(node.func.attr, -1)
    is_open = any(isinstance(one, ast.Starred | ast.GeneratorExp) for one in node.args)
    return len(node.args) <= most and not is_open and not {None, "order"} & {one.arg for one in node.keywords}


def _arrays_read(node: Any) -> set[str]:
    """The names in an expression, but for those of which it takes only the extents or the type."""
    if isinstance(node, ast.Attribute) and node.attr in ("shape", "dtype", "size", "ndim"):
        return set()
    return {last_name(node)}.union(*map(_arrays_read, ast.iter_child_nodes(node)))
