"""Compiling a user's kernel for other array types, without touching it or its disk cache."""

import builtins
import inspect
from collections.abc import Iterator, Sequence
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

from numba import typeof, types
from numba.core import errors
from numba.core.dispatcher import OmittedArg
from numba.core.registry import CPUDispatcher

from layoutevo.arrays.mapped import MappedType


class _Twin(CPUDispatcher):
    """A copy of a dispatcher. Explicit signatures still fix its scalars, but not its array layouts."""

    declared: Sequence[Any] = ()

    def specialise(self, kinds: Sequence[Any]) -> Any:
        """Compile for these argument types; return numba's compile result."""
        kinds, returned = tuple(kinds), None
        if self.declared:
            kinds, returned = self._widened(kinds)
        self._can_compile = True
        try:
            self.compile(kinds if returned is None else returned(*kinds))
        finally:
            self._can_compile = not self.declared
        return self.overloads[kinds]

    def get_call_template(self, args: Any, kws: Any) -> Any:
        if self.declared and not self.is_compiling:
            self.specialise(self._compiler.fold_argument_types(args, kws)[1])
        return super().get_call_template(args, kws)

    def _widened(self, kinds: tuple[Any, ...]) -> tuple[tuple[Any, ...], Any]:
        loose = {types.none(*map(_any_layout, given.args)): given for given in self.declared}
        match = self.typingctx.resolve_overload(self.py_func, [*loose], [*map(_any_layout, kinds)], {})
        if match is None:
            raise errors.TypingError(f"no signature of {self.py_func.__name__} takes {kinds}")
        given = loose[match]
        chosen = tuple(
            declared if self.typingctx.can_convert(kind, declared) else kind
            for kind, declared in zip(kinds, given.args)
        )
        return chosen, None if isinstance(given.return_type, types.Array) else given.return_type


def _any_layout(kind: Any) -> Any:
    return types.Array(kind.dtype, kind.ndim, "A") if isinstance(kind, MappedType | types.Array) else kind


class Twins:
    """A kernel and every jitted helper that it reaches, copied with some options changed."""

    def __init__(self, kernel: Any, **options: Any) -> None:
        self._options = options
        self._twins: dict[Any, _Twin] = {}
        self._root = self._twin(kernel)

    def compile(self, args: Sequence[Any]) -> Any:
        """The compile result for a full argument list. Its `entry_point` is callable."""
        twins = [self._twin(value) if isinstance(value, CPUDispatcher) else value for value in args]
        return self._root.specialise([typeof(value) for value in twins])

    @property
    def functions(self) -> list[Any]:
        """The user's own dispatchers."""
        return [*self._twins]

    def compiled(self) -> Iterator[Any]:
        for twin in self._twins.values():
            yield from twin.overloads.values()

    def uses(self, option: str) -> bool:
        return any(function.targetoptions.get(option) for function in self._twins)

    def _twin(self, dispatcher: Any) -> _Twin:
        if dispatcher in self._twins:
            return self._twins[dispatcher]
        old = dispatcher.py_func
        scope = {"__builtins__": builtins, **old.__globals__}
        cells = tuple(CellType() for _ in old.__closure__ or ())
        new = FunctionType(old.__code__, scope, old.__name__, old.__defaults__, cells)
        new.__kwdefaults__, new.__qualname__ = old.__kwdefaults__, old.__qualname__
        twin = _Twin(new, locals=dispatcher.locals, targetoptions=dispatcher.targetoptions | self._options)
        if not dispatcher._can_compile:
            signatures = dispatcher.nopython_signatures
            twin.declared = [s for s in signatures if not any(isinstance(a, MappedType) for a in s.args)]
        self._twins[dispatcher] = twin
        names = set(_names(old.__code__))
        scope.update({name: self._reached(scope[name], names) for name in sorted(names & scope.keys())})
        for cell, original in zip(cells, old.__closure__ or ()):
            cell.cell_contents = self._reached(original.cell_contents, names)
        return twin

    def _reached(self, value: Any, names: set[str]) -> Any:
        """A global as the twin sees it. `module.helper(...)` needs a copy of the module."""
        if isinstance(value, CPUDispatcher):
            return self._twin(value)
        if isinstance(value, ModuleType):
            members = vars(value)
            helpers = [name for name in sorted(names) if isinstance(members.get(name), CPUDispatcher)]
            if helpers:
                module = ModuleType(value.__name__)
                vars(module).update(members | {name: self._twin(members[name]) for name in helpers})
                return module
        return value


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def full_arguments(kernel: Any, given: dict[str, Any]) -> list[Any]:
    """One value for each parameter, with defaults marked as numba's dispatcher marks them."""
    parameters = inspect.signature(kernel.py_func).parameters
    return [given[name] if name in given else OmittedArg(p.default) for name, p in parameters.items()]


def prepare(kernel: Any, *args: Any, **kwargs: Any) -> None:
    """Make `kernel(*args, **kwargs)` work on packed arrays although it has explicit signatures.

    `Result.pack` does this by itself after `evolve`. Call it for a result that was loaded from a file.
    """
    twins = Twins(kernel)
    if all(function._can_compile for function in twins.functions):
        return
    values = full_arguments(kernel, inspect.signature(kernel.py_func).bind(*args, **kwargs).arguments)
    laid_out = [(n, typeof(value)) for n, value in enumerate(values) if hasattr(value, "shape")]
    if any(all(known[n] == kind for n, kind in laid_out) for known in kernel.signatures):
        return
    compiled = twins.compile(values)
    if compiled.signature.args not in kernel.overloads:
        kernel.add_overload(compiled)
        # The twins own the machine code of the helpers.
        vars(kernel).setdefault("_layoutevo_twins", []).append(twins)
