"""The calls that run none of the user's source: those of libraries, and the methods of built-in types."""

import ast
import re
from dataclasses import replace
from typing import Any

from layoutevo.program import known
from layoutevo.script.flow import cupy_kernels, looped
from layoutevo.script.flow.facts import ANY_KEY, KEYS, Facts, held
from layoutevo.script.flow.functions import call_function, function_named
from layoutevo.script.flow.indexing import elementwise, holds_only_numbers
from layoutevo.script.flow.numpy_calls import OBJECT_TYPES, NumpyCall, drawn_at_random, loaded, read_in_order
from layoutevo.script.flow.operations import DATACLASS, Operations
from layoutevo.script.flow.values import (
    NONE,
    NUMBER,
    TEXT,
    UNKNOWN,
    UNPICKLED,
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
    Options,
    Values,
    are_arrays,
    arrays_among,
    constant_of,
    is_collection,
    is_of,
    is_scalar,
)

_FIGURE, _GENERATOR = "matplotlib.<figure>", "random.<generator>"
_DRAWN = "<drawn>"
_LONGEST_NAME = 6  # in dots, so that a loop which takes an attribute in each turn comes to an end
_CONVERTERS = {Library(name) for name in ("builtins.int", "builtins.float", "builtins.str", "pathlib.Path")}
_ORDERED = re.compile(r"::|\b[CF]\b")  # in a signature, such as `f8[:, ::1]`
_FIELD_WITH_ATTRIBUTE = re.compile(r"\{[^{}:]*\.")  # in a template, such as `{0.strides}`
_NUMBA_GRID = ("threadIdx", "blockIdx", "blockDim", "gridDim")


class Libraries(Operations):
    """The nodes in `reflection` can reach any variable, and those in `unpickling` can make any object."""

    def __init__(self, facts: Facts) -> None:
        super().__init__(facts)
        self.reflection: set[Any] = set()
        self.unpickling: set[Any] = set()

    def named(self, node: Any, name: str) -> Values:
        """What a library has under a dotted name."""
        facts, name = self.facts, cupy_kernels.as_numba_would_say(name)
        has_argument = bool(getattr(facts.files.parents.get(node), "args", None))
        is_of_one_object = name in ("builtins.vars", "builtins.dir") and has_argument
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
        if library.package != "matplotlib" or known.COLOUR_FUNCTIONS in (
            library.name,
            f"{library.name}.{name}",
        ):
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
            whole = Argument(node, values) if are_arrays(values) else Argument(None, {receiver})
            return NumpyCall(self.facts, call.on(whole), name, receiver.library, is_method=True).result()
        if isinstance(receiver, Container) and receiver.kind is not Kind.DATA:
            return self._container_method(call, receiver, name)
        values = self.facts.within(call.values)
        if isinstance(receiver, Container):
            if not all(is_scalar(one) or one in _CONVERTERS or is_collection(one) for one in values):
                return None
            self.facts.store(None, receiver, ANY_KEY, {*filter(is_collection, call.values)})
            return self.facts.load(call.node, receiver, ANY_KEY)
        if name == "format" and not all(map(is_scalar, values)):
            template = constant_of(
                self.facts.values[getattr(getattr(call.node, "func", None), "value", None)]
            )
            if template is None or _FIELD_WITH_ATTRIBUTE.search(str(template)):
                return None
        if name in ("format", "join"):
            return self.described(call, TEXT)
        is_plain = all(is_scalar(one) or is_collection(one) for one in values)
        return {TEXT, NUMBER, self.facts.container(call.node, Kind.DATA, set())} if is_plain else None

    def described(self, call: Call, result: Any) -> Values:
        if any(one is UNKNOWN or getattr(one, "of_class", None) for one in self.facts.within(call.values)):
            self.facts.unknown_code.add(call.node)
        return {result}

    def _call_library(self, call: Call, function: Library) -> Values | None:
        facts, name, package = self.facts, function.name, function.package
        if name.startswith(known.SHARING):  # it may have been imported by its own name
            facts.shared.add(UNKNOWN)
        if name in ("math.prod", "math.sumprod") and arrays_among(facts.within(call.values)):
            return None
        if name in facts.files.kernels and not call.spreads:
            return self._call_kernel(call, function, facts.files.kernels[name])
        if name in known.GIVING_NUMBERS or package in ("math", "cmath"):
            return self.described(call, NUMBER)
        if name in known.GIVING_TEXT:
            runs_code = any(isinstance(one, Code | Method) for one in call.values)
            runs_code |= package == "json" and (
                call.spreads or bool({"cls", "default"} & call.keywords.keys())
            )
            holds_objects = name == "numpy.dtype" and OBJECT_TYPES & facts.within(call.values)
            return None if runs_code or holds_objects else self.described(call, TEXT)
        if name in known.GIVING_DATA:
            is_plain = all(is_scalar(one) or is_of(one, Kind.DATA) for one in call.values)
            return {facts.container(call.node, Kind.DATA, set())} if is_plain else None
        if name in known.SAVING:
            return self._save(call)
        if name in known.UNPICKLING:
            return self._unpickle(call)
        if facts.files.tape and (found := self._call_function(call, name)):
            return found
        if package == "matplotlib":
            return self._plot(call, name.rpartition(".")[2])
        if package == "cupy" and (found := cupy_kernels.call_of(facts, call, function)):
            return found
        if package in ("numpy", "cupy"):
            return self._call_numpy(call, name.partition(".")[2], package)
        if name in known.COMPILING:
            return self._compile(call, function)
        if name in looped.DECORATORS:
            return looped.decorated(facts, call, function)
        if package == "numba" and name not in known.COUNTING:
            return self._call_numba(call, name)
        return self._iterating(call, name) or self._defining(call, name)

    def _call_function(self, call: Call, name: str) -> Values | None:
        """Images come from many libraries, and are then turned into arrays."""
        facts = self.facts
        is_converted = name in ("numpy.array", "numpy.asarray") and call.given(0) == {UNKNOWN}
        if (
            is_converted or name.endswith(".imread") or name.startswith("skimage.data.")
        ) and not facts.is_reordered(call.values):
            is_fresh = name != "numpy.asarray" and not call.spreads and "copy" not in call.keywords
            self.escape(call.node, call.values)
            facts.grow(facts.escaped, [Array(call.node)] * (not is_fresh))
            return {Array(call.node, is_temporary=is_fresh, is_certain=is_converted)}
        function = function_named(name) if name.rpartition(".")[2] not in known.DRAWING else None
        if found := function and call_function(facts, call, function):
            self.escape(call.node, {one for one in call.values if not facts.is_reordered({one})})
        return found or None

    def _unpickle(self, call: Call) -> Values | None:
        """What the script indexes by a text is a dict, unless a class of its own can be indexed."""
        files = self.facts.files
        self.unpickling.add(call.node)
        match files.parents[call.node]:
            case ast.Assign(targets=[ast.Name(id=variable)]) if all(map(is_scalar, call.values)):
                nodes = [
                    one for one in ast.walk(files.function_of(call.node)) if isinstance(one, ast.Subscript)
                ]
                keys = [one.slice for one in nodes if getattr(one.value, "id", "") == variable]
                is_indexed = keys and all(isinstance(getattr(one, "value", None), str) for one in keys)
                if is_indexed and not any("__getitem__" in one.words for one in files.sources.values()):
                    made = self.facts.container(call.node, Kind.DICT, {UNKNOWN}, UNPICKLED)
                    self.facts.store(None, made, KEYS, {UNKNOWN})
                    return {made}
        return None

    def _save(self, call: Call) -> Values | None:
        contents = self.facts.within(call.values) - {UNKNOWN}
        if not all(isinstance(one, Array | Container) or is_scalar(one) for one in contents):
            return None
        reason = f"what `{ast.unparse(getattr(call.node, 'func', call.node))}` gives depends on the order"
        for argument in call.arguments:
            read_in_order(self.facts, [argument], call.node, reason)
        return self.described(call, TEXT)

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
        facts, first = self.facts, call.given(0) or set()
        if f"numpy.{name}" in known.RANDOM_GENERATORS:
            return None if facts.is_reordered(call.values) else {Library(f"{library}.{_GENERATOR}")}
        if name.startswith("random."):
            return drawn_at_random(facts, call, name.rpartition(".")[2], library)
        if name == "load":
            found = loaded(facts, call)
            return None if "allow_pickle" in call.keywords or len(call.positional) > 2 else found
        if name in known.SCALAR_TYPES and len(call.arguments) == 1 and holds_only_numbers(facts, first):
            gives_its_array = any(one.rank != 0 for one in arrays_among(first)) and not facts.is_compiled(
                call.node
            )
            return (
                None if gives_its_array else elementwise(facts, call.node, [call.values], keeps_floats=False)
            )
        if UNKNOWN in first and arrays_among(first):
            # That the argument may be something unknown says nothing about the arrays that it may also be.
            rest = replace(call, positional=call.positional[1:])
            of_arrays = NumpyCall(facts, rest.on(Argument(None, first - {UNKNOWN})), name, library).result()
            return of_arrays and of_arrays | self.escape(call.node, rest.values)
        return NumpyCall(facts, call, name, library).result()

    def _compile(self, call: Call, decorator: Library) -> Values | None:
        """numba's decorator gets a function, or its options, or both."""
        given = call.given(0, "signature_or_function") or set()
        functions = {one for one in given if isinstance(one, Code)}
        signatures = [one for one in self.facts.within(given - functions) if not is_collection(one)]
        takes_any_order = all(
            isinstance(one, Constant) and not _ORDERED.search(str(one.value)) for one in signatures
        )
        options = Options(
            decorator.options.has_signature or not takes_any_order or "locals" in call.keywords,
            decorator.options.has_fastmath or call.spreads or "fastmath" in call.keywords,
            takes_a_launch=decorator.name == cupy_kernels.JIT,
        )
        if signatures and (functions or decorator.options != Options(takes_a_launch=options.takes_a_launch)):
            return None
        self.facts.grow(self.facts.compiled, (one.node for one in functions))
        return {Code(one.node, options) for one in functions} or {replace(decorator, options=options)}

    def _call_numba(self, call: Call, name: str) -> Values | None:
        facts, first, short = self.facts, call.given(0) or set(), name.removeprefix("numba.cuda.")
        if short in ("grid", "gridsize"):
            return {NUMBER} if constant_of(first) == 1 else {facts.container(call.node, Kind.TUPLE, {NUMBER})}
        if short.startswith("atomic.") and first and are_arrays(first):
            facts.write(call.node, first)
            return {NUMBER}
        if short == "to_device" and len(call.arguments) == 1 and first and are_arrays(first):
            read_in_order(facts, call.positional, call.node, "numba copies only C and F order to a GPU")
            copies = NumpyCall(facts, call, "array", "numba").result() or set()
            return {replace(one, is_reordered=False) for one in arrays_among(copies)} or None
        if short in ("device_array", "device_array_like", "shared.array", "local.array"):
            like = "empty_like" if short.endswith("like") else "empty"
            return NumpyCall(facts, call, like, "numba").result()
        if short.removeprefix("numba.") in known.SCALAR_TYPES and all(map(is_scalar, call.values)):
            return {NUMBER}
        return None

    def _iterating(self, call: Call, name: str) -> Values | None:
        facts, node, first = self.facts, call.node, call.given(0) or set()
        if name in known.COUNTING:
            return {facts.container(node, Kind.TUPLE, {NUMBER})}
        options = self.facts.within(set().union(*(one.values for one in call.keywords.values())))
        if call.spreads or not all(is_scalar(one) or isinstance(one, Array | Container) for one in options):
            return None
        # What is taken lazily from an array or a list shows later changes of that.
        is_fixed = all(is_scalar(one) or is_of(one, Kind.TUPLE) for one in call.values)
        kind, short = Kind.LIST if is_fixed else Kind.GENERATOR, name.removeprefix("builtins.")
        if name in known.COLLECTING and len(call.positional) <= 1:
            is_lazy = short in ("reversed", "iter") or name.startswith(("tqdm", "itertools"))
            return {facts.container(node, kind if is_lazy else Kind.LIST, self.items(node, first))}
        if short in ("enumerate", "zip"):
            parts = [self.items(node, one.values) for one in call.positional]
            item = facts.tuple_of(node, parts if short == "zip" else [{NUMBER}, *parts[:1]], "item")
            return {facts.container(node, kind, {item})}
        if short == "map":
            arguments = [Argument(None, self.items(node, one.values)) for one in call.positional[1:]]
            return {facts.container(node, Kind.GENERATOR, self.call(Call(node, arguments, {}), first))}
        if short == "next":
            return self.items(node, first) | held(call.given(1) or set())
        if short in ("any", "all"):
            self.items(node, first)
            return {NUMBER}
        if short in ("min", "max") and len(call.positional) > 1:
            return held(call.values)
        if short in ("min", "max"):
            return self.items(node, first) | held(call.given(None, "default") or set())
        if short == "sum":
            terms = [self.items(node, first), call.given(1, "start") or {NUMBER}]
            return self.operate(node, ast.Add(), terms) | {NUMBER}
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
        if name == "builtins.hasattr" and isinstance(key := constant_of(call.given(1)), str):
            self.attribute(
                node, {one for one in first if not isinstance(one, Array)}, key
            )  # may be a property
            return {NUMBER}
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
        if name == "update" and all(is_of(one, Kind.DICT) for one in first):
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
