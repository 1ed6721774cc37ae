"""Compiling a user's kernel for other array types, without touching it or its disk cache."""

import builtins
import inspect
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from types import CellType, FunctionType, ModuleType
from typing import Any

from numba import types
from numba.core import errors
from numba.core.dispatcher import OmittedArg
from numba.core.registry import CPUDispatcher
from numba.core.sigutils import normalize_signature
from numba.core.typing.templates import make_concrete_template

from layoutevo.packed.allocation import SITES_ATTRIBUTE, SiteFinder
from layoutevo.packed.jit.packed_type import PackedType, packed_in, plain_type
from layoutevo.program.fingerprint import declared_signatures, global_names
from layoutevo.program.guards import is_guard, shared_guard


class Clone(CPUDispatcher):
    """A copy of a dispatcher. Explicit signatures, `declared`, still fix all but the layouts of arrays."""

    original: Any
    declared: Sequence[Any] = ()
    around_compiling: Callable[[tuple[Any, ...]], AbstractContextManager[Any]] = nullcontext
    """Is given the types of the arguments before each new compilation."""
    _widened: dict[tuple[Any, ...], Any]

    def compile(self, sig: Any) -> Any:
        kinds = tuple(normalize_signature(sig)[0])
        with nullcontext() if self.is_compiling or kinds in self.overloads else self.around_compiling(kinds):
            return super().compile(sig)

    def specialise(self, kinds: tuple[Any, ...]) -> Any:
        """Compile for these argument types; return numba's compile result."""
        if not self.declared:
            self.compile(kinds)
            return self.overloads[kinds]
        if kinds not in self._widened:
            self._widened[kinds] = self._compile_declared(kinds)
        return self._widened[kinds]

    def _compile_for_args(self, *args: Any) -> Any:
        if not self.declared:
            return super()._compile_for_args(*args)
        return self.specialise(tuple(map(self.typeof_argument, args))).entry_point

    def typeof_argument(self, value: Any) -> Any:
        return types.Omitted(value.value) if isinstance(value, OmittedArg) else self.typeof_pyval(value)

    def get_function_type(self) -> Any:
        """What lets functions of one signature share a variable, a tuple or a list."""
        return types.FunctionType(self.declared[0]) if len(self.declared) == 1 else None

    def get_call_template(self, args: Any, kws: Any) -> Any:
        if not self.declared or self.is_compiling:
            return super().get_call_template(args, kws)
        parameters, kinds = self._compiler.fold_argument_types(args, kws)
        name, signature = self.py_func.__name__, self.specialise(tuple(kinds)).signature
        return make_concrete_template(f"CallTemplate({name})", name, [signature]), parameters, kinds, {}

    def _compile_declared(self, kinds: tuple[Any, ...]) -> Any:
        given = self.typingctx.resolve_overload(self.py_func, self.declared, [*map(plain_type, kinds)], {})
        if given is None:
            raise errors.TypingError(f"no signature of {self.py_func.__name__} takes {kinds}")
        chosen = tuple(map(as_declared, kinds, given.args))
        if not _holds_array(given.return_type):
            self.compile(given.return_type(*chosen))
            return self.overloads[chosen]
        # What it returns may be packed, which only compiling can tell.
        self.compile(chosen)
        returned = self.overloads[chosen].signature.return_type
        if (wanted := as_declared(returned, given.return_type)) != returned:
            del self.overloads[chosen]
            self.add_overload(self._compiler.compile(chosen, wanted))
        return self.overloads[chosen]


def as_declared(kind: Any, declared: Any) -> Any:
    """The declared type, but packed where `kind` is."""
    if not packed_in(kind):
        return kind if is_or_holds_packed(kind) else declared
    declared = declared.type if isinstance(declared, types.Optional) else declared
    if isinstance(kind, PackedType) and isinstance(declared, types.Array):
        return kind.changed(plain=declared)
    if isinstance(kind, types.BaseTuple) and isinstance(declared, types.BaseTuple):
        parts = [*map(as_declared, kind, declared)]
        return types.BaseTuple.from_types(parts, getattr(kind, "instance_class", None))
    return kind


def inner_types(kind: Any) -> list[Any]:
    if isinstance(kind, types.BaseTuple):
        return [*kind]
    if isinstance(kind, types.ClassInstanceType):
        return [*kind.struct.values()]
    return [getattr(kind, name) for name in ("type", "value_type", "dtype") if hasattr(kind, name)][:1]


def is_or_holds_packed(kind: Any) -> bool:
    return bool(packed_in(kind)) or any(map(is_or_holds_packed, inner_types(kind)))


def _holds_array(kind: Any) -> bool:
    return isinstance(kind, types.Array) or any(map(_holds_array, inner_types(kind)))


class Clones:
    """A kernel and every jitted helper that it reaches, copied with some options changed.

    `sites` gives the layouts of the arrays that they allocate.
    """

    def __init__(
        self, kernel: Any, sites: SiteFinder | None = None, pipeline: Any = None, **options: Any
    ) -> None:
        self._sites, self._pipeline, self._options = sites, pipeline, options
        self._clones: dict[Any, Clone] = {}
        self.root = self._clone(kernel)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.root(
            *map(self._argument, args), **{name: self._argument(v) for name, v in kwargs.items()}
        )

    def compile(self, args: Sequence[Any]) -> Any:
        """The compile result for a full argument list. Its `entry_point` is callable."""
        kinds = [self.root.typeof_argument(self._argument(value)) for value in args]
        while True:
            try:
                return self.root.specialise(tuple(kinds))
            except errors.ForceLiteralArg as request:
                if any(isinstance(kinds[n], types.Literal) for n in request.requested_args):
                    raise
                for n in request.requested_args:
                    kinds[n] = types.literal(args[n].value if isinstance(args[n], OmittedArg) else args[n])

    @property
    def functions(self) -> list[Any]:
        """The user's own dispatchers."""
        return [*self._clones]

    def compiled(self) -> Iterator[Any]:
        for clone in self._clones.values():
            yield from clone.overloads.values()

    def uses(self, option: str) -> bool:
        return any(function.targetoptions.get(option) for function in self._clones)

    def _argument(self, value: Any) -> Any:
        if not isinstance(value, CPUDispatcher):
            return value
        return self._guard(value) if is_guard(value) else self._clone(value)

    def _guard(self, dispatcher: Any) -> Any:
        return shared_guard(dispatcher)

    def _model_for(self, dispatcher: Any) -> Any:
        """The dispatcher whose function, options and signatures the clone takes."""
        return dispatcher

    def _clone(self, dispatcher: Any) -> Clone:
        if dispatcher in self._clones:
            return self._clones[dispatcher]
        model = self._model_for(dispatcher)
        old = model.py_func
        scope = {"__builtins__": builtins, **old.__globals__}
        cells = tuple(CellType() for _ in old.__closure__ or ())
        new = FunctionType(old.__code__, scope, old.__name__, old.__defaults__, cells)
        new.__kwdefaults__, new.__qualname__ = old.__kwdefaults__, old.__qualname__
        setattr(new, SITES_ATTRIBUTE, self._sites)
        options = model.targetoptions | self._options
        clone = Clone(
            new,
            model.locals,
            options,
            pipeline_class=self._pipeline or dispatcher._compiler.pipeline_class,
        )
        clone.original, clone.declared = dispatcher, declared_signatures(model)
        clone._widened, self._clones[dispatcher] = {}, clone
        names = set(global_names(old.__code__))
        scope.update({name: self._reached(scope[name], names) for name in sorted(names & scope.keys())})
        for cell, original in zip(cells, old.__closure__ or ()):
            with suppress(ValueError):  # an empty cell
                cell.cell_contents = self._reached(original.cell_contents, names)
        return clone

    def _reached(self, value: Any, names: set[str], within: tuple[Any, ...] = ()) -> Any:
        """A global as the clone sees it. `package.module.helper(...)` needs copies of the modules."""
        if not isinstance(value, ModuleType) or value in within:
            return self._argument(value)
        members = vars(value)
        used = {
            name: self._reached(members[name], names, (*within, value)) for name in sorted(names & {*members})
        }
        if all(member is members[name] for name, member in used.items()):
            return value
        module = ModuleType(value.__name__)
        vars(module).update(members | used)
        return module


def full_arguments(kernel: Any, given: Mapping[str, Any]) -> list[Any]:
    """One value for each parameter, with defaults marked as numba's dispatcher marks them."""
    parameters = inspect.signature(kernel.py_func).parameters
    return [given[name] if name in given else OmittedArg(p.default) for name, p in parameters.items()]


def as_passed(kernel: Any, given: Mapping[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Arguments by parameter, as the `args` and `kwargs` of a call."""
    bound = inspect.BoundArguments(inspect.signature(kernel.py_func), OrderedDict(given))
    return bound.args, bound.kwargs
