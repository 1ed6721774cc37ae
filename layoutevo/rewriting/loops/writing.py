"""The edit: a function that runs a loop in lanes, and a call of it ahead of the loop as written."""

import ast
from functools import cached_property
from textwrap import wrap

from layoutevo.handover.functions import Function, free_name
from layoutevo.handover.source import PythonSource
from layoutevo.program import guards
from layoutevo.rewriting.loops.body import spelled
from layoutevo.rewriting.loops.lanes import Lanes, Way
from layoutevo.rewriting.loops.preparing import written_arrays
from layoutevo.rewriting.loops.printing import INDENT, Printer, indented
from layoutevo.rewriting.loops.syntax import found, names_in

_WIDTH = 100  # of a line, where it can be chosen
_BUILTINS = ("bool", "enumerate", "max", "min", "range")
_GUARDS = {"has_types": guards.HAS_TYPES, "span_of": guards.SPAN_OF, "are_apart": guards.ARE_APART}
_IMPORTED = {"njit": "numba", "prange": "numba", "get_num_threads": "numba", "types": "numba"}
_IMPORTED |= {"overload": "numba.extending"}


class Support:
    """What the lanes of one file share: its imports, and the functions that test their arguments."""

    def __init__(self, source: PythonSource) -> None:
        self._source, self._imports = source, list[str]()
        self.taken = {*source.words}
        self.guards = {guard: self.fresh(guard) for guard in _GUARDS}

    def fresh(self, wanted: str) -> str:
        self.taken.add(new := free_name(wanted, self.taken))
        return new

    def imported(self, member: str) -> str:
        name, statement = self._source.name_for(_IMPORTED[member], member)
        self.need(statement)
        return name

    def need(self, statement: str) -> None:
        self._imports += [statement] * bool(statement)

    def write(self, first: Function) -> None:
        """Ahead of the `first` function that has lanes."""
        names = self.guards | {one: self.imported(one) for one in ("njit", "overload", "types")}
        names["np"], statement = self._source.name_for("numpy", short="np")
        self.need(statement)
        text = "\n\n\n".join(one.format(**names) for one in _GUARDS.values())
        self._source.add_definition_before(self._source.outermost(first.node), _in_the_style_of(first, text))

    def add_imports(self) -> None:
        for statement in sorted(self._imports):
            self._source.add_import(statement)


def _unit(function: Function) -> str:
    source, node = function.source, function.node
    return source.indentation_of(node.body[0]).removeprefix(source.indentation_of(node)) or INDENT


def _in_the_style_of(function: Function, text: str, margin: str = "") -> str:
    lines = [
        (line.lstrip(" "), (len(line) - len(line.lstrip(" "))) // len(INDENT)) for line in text.split("\n")
    ]
    return "\n".join((margin + _unit(function) * depth) * bool(line) + line for line, depth in lines)


def _listed(opening: str, parts: list[str], closing: str, joint: str = ", ") -> list[str]:
    """On one line if it fits, or else with the parts on lines between."""
    if len(line := opening + joint.join(parts) + closing) + len(INDENT) <= _WIDTH:
        return [line]
    glued = joint.join(one.replace(" ", "\0") for one in parts)
    lines = wrap(glued, _WIDTH - 2 * len(INDENT), break_long_words=False, break_on_hyphens=False)
    return [opening, *indented([one.replace("\0", " ") for one in lines]), closing]


class Writer:
    """A `width` of 0 puts all turns into one block, if they need no storage. Raises `NoEdit`."""

    def __init__(self, lanes: Lanes, width: int, support: Support) -> None:
        self._lanes, self._width, self._support, self._printer = (
            lanes,
            width,
            support,
            Printer(lanes, bool(width)),
        )
        self._body, self._words, self._nest = lanes.body, lanes.body.words, lanes.body.nest
        function = self._nest.function
        own = {*function.assigned, *function.parameters}
        if hidden := (own & {*_BUILTINS, self._body.np}) | (
            function.scope.keys() & {*_BUILTINS, *guards.BUILTINS}
        ):
            raise self._body.refusal(f"the name {min(hidden)} has another meaning here", self._body.loop)
        if not width and self._printer.has_state:
            raise self._body.refusal("the lanes need a width", self._body.loop)
        if lanes.way == Way.IN_TILES and width.bit_count() != 1:
            raise self._body.refusal("a tile's width is a power of two", self._body.loop)
        is_in_order = lanes.way == Way.IN_ORDER
        self._change = "its slices written out" if is_in_order else "this loop innermost"
        self._name = support.fresh(
            function.name.strip("_") + ("_written_out" if is_in_order else "_in_lanes")
        )
        self._passed = {name: one.text for name, one in self._body.inputs.items() if not one.is_global}
        self._shared = sorted(lanes.variables.shared)

    def write(self) -> None:
        function = self._nest.function
        self._support.need(self._body.numpy_import)
        definitions = self._on_threads() if self._nest.is_parallel else [self._serial()]
        for lines in definitions:
            text = _in_the_style_of(function, "\n".join(lines), function.source.indentation_of(function.node))
            function.source.add_definition_before(function.node, text)
        self._call()

    @cached_property
    def _summary(self) -> str:
        loop, function = ast.unparse(self._nest.loop.target), self._nest.function.name
        return f'"""The loop over {loop} of {function}, with {self._change}. Change both together."""'

    def _returned(self, is_done: bool, resume: str = "None") -> str:
        """With a turn that may fail, it gives the counter from which the loops as written must go on."""
        parts = [str(is_done), *[resume] * self._lanes.may_fail, *self._shared]
        return f"return {', '.join(parts)}"

    def _entry(self, options: str) -> list[str]:
        body, words, names = self._body, self._words, self._support.guards
        used = {one.value.id for one in found([*self._lanes.lockstep.block, body.loop.iter], ast.Subscript)}
        written = sorted(written_arrays(body))
        arrays = [
            *written,
            *sorted(k for k in used - body.local - {*written} if hasattr(body.arrays[k], "layout")),
        ]
        spans = ", ".join(f"{names['span_of']}({one})" for one in arrays) + "," * (len(arrays) == 1)
        tests = [f"not {names['are_apart']}(({spans}), written={len(written)})"] * bool(written)
        tests += dict.fromkeys(
            f"({ast.unparse(one)})" if isinstance(one, ast.BoolOp | ast.IfExp) else ast.unparse(one)
            for one in self._lanes.entry_tests
        )
        start, stop = map(self._printer.text, body.loop.iter.elts[:2])
        refusal = self._returned(False, words["start"])
        condition = _listed("if (", tests, "):", " or ") if tests else []
        lines = [self._summary, f"if {words['fits']} is None:", INDENT + self._returned(False, "-(2**63)")]
        lines += [f"{words['start']}, {words['stop']} = {start}, {stop}"]
        lines += [f"if {' or '.join(tests)}:"] if len(condition) == 1 else condition
        head = _listed(f"def {self._name}(", [words["fits"], *self._passed], "):")
        return [
            f"@{self._support.imported('njit')}({options})",
            *head,
            *indented(lines + [INDENT + refusal] * bool(tests)),
        ]

    def _blocks(self) -> list[str]:
        """The turns from `start` to `stop`."""
        printer, may_fail = self._printer, self._lanes.may_fail
        start, stop, width, first, count, failed = (
            self._words[one] for one in ("start", "stop", "width", "first", "count", "failed")
        )
        turns = printer.lines(self._lanes.lockstep.block)
        if not self._width:
            return [f"if {start} < {stop}:", *indented(turns)]
        stopping = [f"if {failed}:", f"{INDENT}break"]
        turns += stopping * (may_fail and turns[-2:] != stopping) + printer.last_lane()
        lines = [
            f"{width} = {self._width}",
            *printer.allocations(),
            *[f"{failed}, {first}, {count} = False, 0, 0"] * may_fail,
        ]
        lines += [
            f"for {first} in range({start}, {stop}, {width}):",
            *indented([f"{count} = min({width}, {stop} - {first})", *turns]),
        ]
        if may_fail:
            comment = "# Undo this block, so that the loops as written raise just as they did."
            lines += [
                f"if {failed}:",
                *indented([comment, *printer.restoring(), self._returned(False, first)]),
            ]
        return lines

    def _serial(self) -> list[str]:
        blocks = self._blocks()
        return [
            *self._entry('error_model="numpy"'),
            *indented([*blocks, self._returned(True, self._words["stop"])]),
        ]

    def _on_threads(self) -> list[list[str]]:
        start, stop, threads, thread, share, first = (
            self._words[one] for one in ("start", "stop", "threads", "thread", "share", "first")
        )
        imported, part = self._support.imported, self._support.fresh(f"{self._name}_part")
        whole, begin = f"{stop} - {start}", f"{start} + {thread} * {share}"
        bounds = {start: first, stop: f"min({first} + {share}, {stop})"}
        if extents := [*dict.fromkeys(map(ast.unparse, self._lanes.shared_out))]:
            whole, begin = f"max({', '.join(extents)})" if extents[1:] else extents[0], f"{thread} * {share}"
            since, until = self._words["since"], self._words["until"]
            bounds = {start: start, stop: stop, since: first, until: f"{first} + {share}"}
        head = _listed(f"def {part}(", [*bounds, *self._passed], "):")
        own = [f'@{imported("njit")}(error_model="numpy")', *head, *indented(self._blocks())]
        call = _listed(f"{part}(", [*bounds.values(), *self._passed], ")")
        lines = [
            f"{threads} = {imported('get_num_threads')}()",
            f"{share} = ({whole} + {threads} - 1) // {threads}",
            f"for {thread} in {imported('prange')}({threads}):",
            *indented([f"{first} = {begin}", *call]),
            self._returned(True),
        ]
        return [own, [*self._entry('parallel=True, error_model="numpy"'), *indented(lines)]]

    def _call(self) -> None:
        body, loop, function = self._body, self._nest.loop, self._nest.function
        source, unit, fits = function.source, _unit(function), self._words["fits"]
        # A prange's counter is unsigned or not, depending on the stage of numba's work.
        counter = (
            "" if self._nest.is_parallel else ast.unparse(getattr(self._nest.threaded, "target", ast.Pass()))
        )
        tested = {name: one for name, one in body.inputs.items() if one.text != counter}
        kinds = [
            spelled(one.kind) + (one.kind.layout if name in body.ordered else "")
            for name, one in tested.items()
        ]
        passed = [f"{body.np}.intp({text})" if text == counter else text for text in self._passed.values()]
        done, resume = body.fresh("done"), body.fresh("resume")
        lines = [
            f"# The same work with {self._change}, which is faster. Other arguments take the loop below."
        ]
        arguments = [f'"{", ".join(kinds)}"', *(one.text for one in tested.values())]
        lines += _listed(f"{fits} = {self._support.guards['has_types']}(", arguments, ")")
        if results := [*[resume] * self._lanes.may_fail, *self._shared]:
            lines += [
                *_listed(f"{', '.join([done, *results])} = {self._name}(", [fits, *passed], ")"),
                f"if not {done}:",
            ]
        else:
            lines += _listed(f"if not {self._name}(", [fits, *passed], "):")
        margin = source.indentation_of(loop)
        if any("\n" in source.text_of(one) for one in found(loop, ast.Constant | ast.JoinedStr)):
            raise body.refusal("the loop holds a string of several lines", body.loop)
        source.insert(source.lines_of(loop)[0], _in_the_style_of(function, "\n".join(lines), margin) + "\n")
        for line in range(loop.lineno, (loop.end_lineno or 0) + 1):
            start, end = source.line_range(line, line)
            if line == loop.body[0].lineno and self._lanes.may_fail:
                source.insert(start, self._skipping(resume, unit))
            if source.text[start:end].strip():
                source.insert(start, unit)

    def _skipping(self, resume: str, unit: str) -> str:
        """The lines that pass over the turns that the lanes have done."""
        loop, lane, source = self._nest.loop, self._body.lane, self._nest.function.source
        if lane not in names_in(loop.target):
            source.surround(
                loop.target,
                f"{lane}, " + "(" * (is_bare := isinstance(loop.target, ast.Tuple)),
                ")" * is_bare,
            )
            source.surround(loop.iter, "enumerate(", ")")
        margin = unit + source.indentation_of(loop.body[0])
        return f"{margin}if {lane} < {resume}:\n{margin}{unit}continue\n"
