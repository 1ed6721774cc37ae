"""The calls that run none of the user's source: those of libraries, and the methods of built-in types."""

import ast
from dataclasses import replace
from typing import Any

from layoutevo.script.flow import known
from layoutevo.script.flow.facts import ANY_KEY, KEYS, Facts, held
from layoutevo.script.flow.indexing import elementwise, holds_only_numbers, new_array
from layoutevo.script.flow.numpy_calls import NumpyCall, drawn_at_random, loaded, read_in_order
from layoutevo.script.flow.operations import DATACLASS, Operations
from layoutevo.script.flow.values import (
    NONE,
    NUMBER,
    TEXT,
    UNKNOWN,
    Argument,
    Array,
    Call,
    Class,
    Code,
    Constant,
    Container,
    Descriptor,
    Kind,
    Library,
    LibraryKernel,
    Method,
    Values,
    arrays_among,
    constant_of,
    is_scalar,
)

_FIGURE, _GENERATOR, _WITH_SIGNATURE = "matplotlib.<figure>", "random.<generator>", "numba.<signature>"
_DRAWN = "<drawn>"
_LONGEST_NAME = 6  # in dots, so that a loop which takes an attribute in each turn comes to an end
_CONVERTERS = {Library(name) for name in ("builtins.int", "builtins.float", "builtins.str", "pathlib.Path")}
_NUMBA_GRID = ("threadIdx", "blockIdx", "blockDim", "gridDim")


class Libraries(Operations):
    """The nodes in `reflection` can reach any variable, and those in `unpickling` can make any object."""

    def __init__(self, facts: Facts) -> None:
        super().__init__(facts)
        self.reflection: set[Any] = set()
        self.unpickling: set[Any] = set()

    def named(self, node: Any, name: str) -> Values:
        """What a library has under a dotted name."""
        facts = self.facts
        is_of_one_object = name == "builtins.vars" and getattr(facts.files.parents.get(node), "args", ())
        if name in known.REFLECTING and not is_of_one_object:
            self.reflection.add(node)
        if name.startswith(known.SHARING) and isinstance(getattr(node, "ctx", None), ast.Load):
            facts.shared.add(UNKNOWN)
        if name in known.CONSTANTS or (name.startswith("numba.cuda.") and name.split(".")[-2] in _NUMBA_GRID):
            return {NUMBER}
        if name == "numpy.newaxis":
            return {NONE}
        if name == "sys.argv":
            return {facts.container(None, Kind.LIST, {TEXT}, name)}
        return {Library(name)} if name.count(".") < _LONGEST_NAME else {UNKNOWN}

    def of_library(self, node: Any, library: Library, name: str) -> Values:
        if library.package != "matplotlib":
            return self.named(node, f"{library.name}.{name}")
        part = {Library(f"{_FIGURE}.{name}")}
        return part | self._drawn() if name.startswith("_") else part

    def _drawn(self) -> Values:
        return {replace(one, shape=None, birthplace=None) for one in self.facts.load(None, None, _DRAWN)}

    def call_builtin(self, call: Call, function: Library | Method) -> Values | None:
        if isinstance(function, Library):
            return self._call_library(call, function)
        receiver, name = function.receiver, str(function.function)
        if isinstance(receiver, Array):
            if name == "sort" or (name == "get" and receiver.library != "cupy"):
                return None
            # A copy that restores the order must suit all that the expression may be.
            node = call.node.func.value
            values = self.facts.values[node]
            whole = (
                Argument(node, values)
                if len(arrays_among(values)) == len(values)
                else Argument(None, {receiver})
            )
            return NumpyCall(self.facts, call.on(whole), name, receiver.library, is_method=True).result()
        if isinstance(receiver, Container) and receiver.kind is not Kind.DATA:
            return self._container_method(call, receiver, name)
        values = self.facts.within(call.values)
        if isinstance(receiver, Container):
            if not all(is_scalar(one) or one in _CONVERTERS or _is_collection(one) for one in values):
                return None
            self.facts.store(None, receiver, ANY_KEY, {*filter(_is_collection, call.values)})
            return self.facts.load(call.node, receiver, ANY_KEY)
        if name in ("format", "join"):
            return self.described(call, TEXT)
        is_plain = all(is_scalar(one) or _is_collection(one) for one in values)
        return {TEXT, NUMBER, self.facts.container(call.node, Kind.DATA, set())} if is_plain else None

    def described(self, call: Call, result: Any) -> Values:
        if any(one is UNKNOWN or getattr(one, "of_class", None) for one in self.facts.within(call.values)):
            self.facts.unknown_code.add(call.node)
        return {result}

    def _call_library(self, call: Call, function: Library) -> Values | None:
        facts, name, package = self.facts, function.name, function.package
        if name in facts.files.kernels and not call.spreads:
            return self._call_kernel(call, function, facts.files.kernels[name])
        if name in known.GIVING_NUMBERS or package in ("math", "cmath"):
            return self.described(call, NUMBER)
        if name in known.GIVING_TEXT:
            if any(isinstance(one, Code | Method) for one in call.values) or Library(
                "builtins.object"
            ) in facts.within(call.values):
                return None
            return self.described(call, TEXT)
        if name in known.GIVING_DATA:
            is_plain = all(is_scalar(one) or getattr(one, "kind", None) is Kind.DATA for one in call.values)
            return {facts.container(call.node, Kind.DATA, set())} if is_plain else None
        if name in known.SAVING:
            if not all(
                isinstance(one, Array | Container) or is_scalar(one) or one is UNKNOWN
                for one in facts.within(call.values)
            ):
                return None
            for argument in call.arguments:
                read_in_order(
                    facts,
                    [argument],
                    call.node,
                    f"what `{ast.unparse(call.node.func)}` gives depends on the order",
                )
            return self.described(call, TEXT)
        if name in known.UNPICKLING:
            self.unpickling.add(call.node)
            return None
        if package == "matplotlib":
            return self._plot(call, name.rpartition(".")[2])
        if package in ("numpy", "cupy"):
            return self._call_numpy(call, name.partition(".")[2], package)
        if package == "numba" and name not in known.COUNTING:
            return self._call_numba(call, name)
        return self._iterating(call, name) or self._defining(call, name)

    def _call_kernel(self, call: Call, function: Library, kernel: LibraryKernel) -> Values:
        bound = self.facts.bindings[call.node, function] = (
            dict(zip(kernel.parameters, call.positional)) | call.keywords
        )
        ranks = dict(kernel.ranks)
        for parameter, (_, values) in bound.items():
            blind = {
                one for one in arrays_among(values) if parameter in ranks and one.rank == ranks[parameter]
            }
            self.facts.write(call.node, blind if parameter in kernel.written else set())
            if others := {one for one in values - blind if not is_scalar(one)}:
                self.escape(call.node, others)
        return {UNKNOWN}

    def _plot(self, call: Call, name: str) -> Values:
        is_drawing = name in known.DRAWING
        arrays = {*arrays_among(call.values)} if is_drawing else set()
        self.facts.store(None, None, _DRAWN, arrays)
        self.facts.grow(self.facts.escaped, held(arrays))
        self.escape(call.node, call.values - arrays)
        return {Library(_FIGURE)} | (self._drawn() if name.startswith(known.HANDING_OUT) else set())

    def _call_numpy(self, call: Call, name: str, library: str) -> Values | None:
        facts = self.facts
        if f"numpy.{name}" in known.RANDOM_GENERATORS:
            return (
                {Library(f"{library}.{_GENERATOR}")} if not arrays_among(facts.within(call.values)) else None
            )
        if name.startswith("random."):
            return drawn_at_random(facts, call, name.rpartition(".")[2], library)
        if name == "load":
            found = loaded(facts, call)
            return None if "allow_pickle" in call.keywords or len(call.positional) > 2 else found
        if name in known.SCALAR_TYPES and len(call.arguments) == 1 and holds_only_numbers(facts, call.values):
            return (
                None
                if any(one.rank != 0 for one in arrays_among(call.values))
                and not facts.is_compiled(call.node)
                else elementwise(facts, call.node, [call.values])
            )
        if call.positional and UNKNOWN in (first := call.positional[0].values) and arrays_among(first):
            # That the argument may be something unknown says nothing about the arrays that it may also be.
            arrays, unknown = (
                replace(call, positional=[Argument(None, one), *call.positional[1:]])
                for one in (first - {UNKNOWN}, {UNKNOWN})
            )
            found = NumpyCall(facts, arrays, name, library).result()
            return found and found | self.escape(call.node, unknown.values)
        return NumpyCall(facts, call, name, library).result()

    def _call_numba(self, call: Call, name: str) -> Values | None:
        facts, first, short = self.facts, call.given(0) or set(), name.removeprefix("numba.cuda.")
        if name in known.COMPILING or name == _WITH_SIGNATURE:
            if first and all(isinstance(one, Code) for one in first) and "locals" not in call.keywords:
                facts.grow(facts.compiled, (one.node for one in first))
                return {Code(one.node, name == _WITH_SIGNATURE) for one in first}
            if any(isinstance(one, Code) or (one is UNKNOWN and name == _WITH_SIGNATURE) for one in first):
                return None
            declared = (
                call.values
                if call.spreads or "locals" in call.keywords
                else first | (call.given(None, "signature_or_function") or set())
            )
            texts = [one for one in facts.within(declared) if not _is_collection(one)]
            takes_any = all(
                isinstance(one, Constant)
                and "::" not in str(one.value)
                and "'C'" not in str(one.value)
                and "'F'" not in str(one.value)
                for one in texts
            )
            return {Library(name if takes_any else _WITH_SIGNATURE)}
        if short in ("grid", "gridsize"):
            return {NUMBER} if constant_of(first) == 1 else {facts.container(call.node, Kind.TUPLE, {NUMBER})}
        if short.startswith("atomic.") and first and len(arrays_among(first)) == len(first):
            facts.write(call.node, first)
            return {NUMBER}
        if short == "to_device" and len(call.arguments) == 1 and len(arrays_among(first)) == len(first):
            read_in_order(facts, call.positional, call.node, "numba copies only C and F order to a GPU")
            copies = [
                new_array(
                    call.node, one.shape, [one], elements=one.elements, library="numba", is_reordered=False
                )
                for one in first
            ]
            return set().union(*copies)
        if short in ("device_array", "device_array_like", "shared.array", "local.array"):
            return NumpyCall(
                facts, call, "empty_like" if short.endswith("like") else "empty", "numba"
            ).result()
        if short.removeprefix("numba.") in known.SCALAR_TYPES and all(map(is_scalar, call.values)):
            return {NUMBER}
        return None

    def _iterating(self, call: Call, name: str) -> Values | None:
        facts, node, first = self.facts, call.node, call.given(0) or set()
        if name in known.COUNTING:
            return {facts.container(node, Kind.TUPLE, {NUMBER})}
        if call.spreads or any(
            isinstance(one, Code | Method | Class) or one is UNKNOWN
            for key in call.keywords.values()
            for one in key.values
            if name != "builtins.dict"
        ):
            return None
        lazy = any(
            isinstance(one, Array) or getattr(one, "kind", None) is not Kind.TUPLE
            for one in call.values
            if not is_scalar(one)
        )
        kind, short = Kind.GENERATOR if lazy else Kind.LIST, name.removeprefix("builtins.")
        if name in known.COLLECTING and len(call.positional) <= 1:
            is_lazy = short in ("reversed", "iter") or name.startswith(("tqdm", "itertools"))
            return {facts.container(node, kind if is_lazy else Kind.LIST, self.items(node, first))}
        if short in ("enumerate", "zip"):
            parts = (
                [self.items(node, one.values) for one in call.positional]
                if short == "zip"
                else [{NUMBER}, self.items(node, first)]
            )
            return {facts.container(node, kind, {facts.tuple_of(node, parts, "item")})}
        if short == "map":
            arguments = [Argument(None, self.items(node, one.values)) for one in call.positional[1:]]
            return {facts.container(node, Kind.GENERATOR, self.call(Call(node, arguments, {}), first))}
        if short == "next":
            return self.items(node, first) | held(call.given(1) or set())
        if short in ("any", "all"):
            self.items(node, first)
            return {NUMBER}
        if short in ("min", "max"):
            return (
                held(call.values)
                if len(call.positional) > 1
                else self.items(node, first) | held(call.given(None, "default") or set())
            )
        if short == "sum":
            return self.operate(
                node, ast.Add(), [self.items(node, first), call.given(1, "start") or {NUMBER}]
            ) | {NUMBER}
        if short in ("abs", "round", "pow"):
            return self.operate(node, ast.Pow(), [one.values for one in call.arguments])
        return None

    def _defining(self, call: Call, name: str) -> Values | None:
        facts, node, first = self.facts, call.node, call.given(0) or set()
        if call.spreads:
            return None
        if name in ("builtins.dict", "types.SimpleNamespace"):
            made = facts.container(node, Kind.DICT if name == "builtins.dict" else Kind.OBJECT, set())
            return self._container_method(call, made, "update") and {made}
        if name == "builtins.getattr" and isinstance(key := constant_of(call.given(1)), str):
            return self.attribute(node, first, key) | held(call.given(2) or set())
        if name in ("builtins.property", "builtins.staticmethod", "builtins.classmethod"):
            is_plain = len(call.arguments) == 1 and all(isinstance(one, Code) for one in first)
            return {Descriptor(name.removeprefix("builtins."), one) for one in first} if is_plain else None
        if (
            name == "dataclasses.dataclass"
            and "kw_only" not in call.keywords
            and all(isinstance(one, Class) for one in first)
        ):
            for one in first:
                facts.store(None, one.node, DATACLASS, {NUMBER})
            return first or {Library(name)}
        if name == "dataclasses.field" and call.keywords.keys() <= {"default", "default_factory", "repr"}:
            made_by = self.call(Call(node, [], {}), call.given(None, "default_factory") or set())
            return held(made_by | (call.given(None, "default") or set()))
        if name == "collections.namedtuple" and not call.keywords and isinstance(node, ast.Call):
            try:
                fields = ast.literal_eval(node.args[1])
            except (ValueError, IndexError):
                return None
            return {
                Class(node, tuple(fields.replace(",", " ").split() if isinstance(fields, str) else fields))
            }
        return None

    def _container_method(self, call: Call, container: Container, name: str) -> Values | None:
        facts, node, first = self.facts, call.node, call.given(0) or set()
        key = (
            constant_of(first)
            if container.kind is Kind.DICT and isinstance(constant_of(first), str)
            else ANY_KEY
        )
        if call.spreads:
            return None
        if name in ("append", "appendleft", "add", "insert", "extend") and call.positional:
            last = call.positional[-1].values
            facts.store(node, container, ANY_KEY, self.items(node, last) if name == "extend" else last)
            return {NONE}
        if name == "update" and all(getattr(one, "kind", None) is Kind.DICT for one in first):
            for other in first:
                for slot, values in [*facts.slots[other].items()]:
                    facts.store(node, container, slot, values)
            for keyword, argument in call.keywords.items():
                self.put(node, container, {Constant(keyword)}, argument.values)
            return {NONE}
        if name in ("get", "pop", "popleft", "setdefault"):
            default = held(call.given(1) or ({NONE} if name in ("get", "setdefault") else set()))
            if name != "get":
                facts.store(node, container, key, default if name == "setdefault" else set())
            return facts.load(node, container, key) | default
        if name in ("clear", "reverse", "index", "count"):
            facts.store(node, container, ANY_KEY, set())
            return {NUMBER}
        if name == "copy":  # what is put in either counts for both
            return {container}
        keys, values = facts.load(node, container, KEYS), facts.load(node, container, ANY_KEY)
        views = {"keys": keys, "values": values, "items": {facts.tuple_of(node, [keys, values], "item")}}
        return {facts.container(node, Kind.LIST, views[name])} if name in views else None


def _is_collection(value: Any) -> bool:
    return isinstance(value, Container) and value.kind is not Kind.OBJECT
