"""A numba kernel with its layouts, which is called like the kernel."""

import inspect
import warnings
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, suppress
from functools import cached_property, partial, update_wrapper
from typing import Any

import numpy as np
from numba import types
from numba.core.errors import NumbaError
from numba.core.registry import CPUDispatcher

from layoutevo.backends.frozen import ChangedGlobals, ChangedSource, FrozenGlobals
from layoutevo.backends.numba_cpu.concurrency import call_in_place, in_turn, may_wait, runs_beside_threads
from layoutevo.backends.numba_cpu.packer import PACKER, Unpacker
from layoutevo.backends.wrapping import Schemes, Values
from layoutevo.errors import InputError
from layoutevo.handover.edit import NoEdit
from layoutevo.packed.allocation import Site
from layoutevo.packed.array import Packed
from layoutevo.packed.clones import Clone, Clones, as_passed, full_arguments, inner_types
from layoutevo.packed.containers import (
    holds_packed,
    is_container,
    is_instance,
    leaves_of,
    parts,
    unpacked_type,
    with_leaves,
)
from layoutevo.packed.stand_ins import call_on_stand_ins
from layoutevo.program import Place
from layoutevo.program.fingerprint import Reach, declared_signatures
from layoutevo.program.rewrite import Rewrites
from layoutevo.rewriting.applying import rewritten


def clones_with_sites(kernel: Any, schemes: Schemes, **options: Any) -> Clones:
    sites = {place: Site(scheme) for place, scheme in schemes.items() if scheme and Place.of(place).is_site}
    return Clones(kernel, (lambda place, line: sites.get(place)) if sites else None, **options)


def guarded_clones(kernel: Any, schemes: Schemes, rewrites: Rewrites = ()) -> Clones:
    """Compiling them raises `ChangedGlobals`, unless they see the values that the kernel froze."""
    try:
        (written,) = rewritten([kernel], rewrites).kernels
    except NoEdit as error:
        raise ChangedSource(str(error)) from None
    clones, frozen = clones_with_sites(written, schemes), FrozenGlobals(kernel)
    if not isinstance(kernel, Clone):  # one that tuning made has no original to agree with
        frozen.note_values()  # the clones have just taken theirs
        clones.root.around_compiling = partial(as_frozen, frozen)
    return clones


def lasting_clones(kernel: Any, rewrites: Rewrites) -> Clones:
    """Guarded clones that the kernel keeps, since they own the machine code that is added to it."""
    kept = vars(kernel).setdefault("_packed_clones", {})
    if rewrites not in kept:
        kept[rewrites] = guarded_clones(kernel, {}, rewrites)
    return kept[rewrites]


def as_frozen(frozen: FrozenGlobals, kinds: tuple[Any, ...]) -> AbstractContextManager[None]:
    """`frozen.unchanged`, for types that may be packed."""
    plain = tuple(map(_as_the_original_takes, kinds))
    passed = {code: None for kind in (*plain, *kinds) for code in _code_in(kind)}
    return frozen.unchanged(plain, [*passed])


class Wrapped:
    """It takes plain arrays or packed ones. The classes of a call's arguments decide which route it takes."""

    def __init__(self, kernel: Any, schemes: Schemes, rewrites: Rewrites = ()) -> None:
        self._kernel, self._signature, self._rewrites = kernel, inspect.signature(kernel.py_func), rewrites
        self._schemes = {place: scheme for place, scheme in schemes.items() if scheme}
        self._has_sites = any(Place.of(place).is_site for place in self._schemes)
        self._routes: dict[Hashable, Callable[..., Any]] = {}
        self._has_changed_globals = False
        update_wrapper(self, kernel.py_func)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        classes: tuple[Any, ...] = tuple(map(type, args))
        if kwargs:
            classes += (*kwargs, *map(type, kwargs.values()))
        if (route := self._routes.get(classes)) is None:
            route = self._routes[classes] = self._route(args, kwargs)
        try:
            return route(*args, **kwargs)
        except ChangedGlobals:  # nothing has run
            return self._call(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._kernel, self._schemes, self._rewrites)

    def _route(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[..., Any]:
        if any(isinstance(value, tuple) for value in (*args, *kwargs.values())):
            return self._call_with_tuples
        return self._shortest_route(args, kwargs)

    def _call_with_tuples(self, *args: Any, **kwargs: Any) -> Any:
        classes = _classes_in((args, *kwargs.values())), *kwargs
        if (route := self._routes.get(classes)) is None:
            route = self._routes[classes] = self._shortest_route(args, kwargs)
        return route(*args, **kwargs)

    def _shortest_route(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[..., Any]:
        """A dispatcher itself, wherever arguments of these classes can need no conversion."""
        if inspect.isgeneratorfunction(self._kernel.py_func):  # it would run after the writing back
            return self._kernel
        values = dict(zip(self._signature.parameters, args)) | kwargs
        if self._has_sites or any(map(self._may_convert, values, values.values())):
            return self._call
        if self._rewrites:
            return self._call_rewritten
        return self._laid_out if holds_packed((*values.values(),)) else self._kernel

    def _call_rewritten(self, *args: Any, **kwargs: Any) -> Any:
        if not self._has_changed_globals:
            with suppress(NumbaError):  # nothing has run
                return self._laid_out(*args, **kwargs)
        return self._call(*args, **kwargs)

    def _may_convert(self, place: str, value: Any) -> bool:
        if isinstance(value, tuple):
            return any(self._may_convert(place + ending, part) for ending, part in parts(value))
        is_plain = isinstance(value, np.ndarray) and place in self._schemes
        return is_plain or is_container(value) or isinstance(value, CPUDispatcher)

    @cached_property
    def _reach(self) -> Reach:
        return Reach(self._kernel)

    @cached_property
    def _may_wait(self) -> bool:
        return may_wait(self._reach)

    @cached_property
    def _clones(self) -> Clones:
        if self._rewrites and not self._has_sites:  # `pack` may have compiled them already
            return lasting_clones(self._kernel, self._rewrites)
        return guarded_clones(self._kernel, self._schemes, self._rewrites)

    @cached_property
    def _laid_out(self) -> Any:
        """The kernel's own dispatcher will do if nothing about it can change, and with it its disk cache."""
        is_plain = self._reach.is_closed and not declared_signatures(self._kernel)
        will_do = (is_plain or isinstance(self._kernel, Clone)) and not (self._has_sites or self._rewrites)
        return self._kernel if will_do else self._clones.root

    def _call(self, *args: Any, **kwargs: Any) -> Any:
        leaves = [*leaves_of(dict(zip(self._signature.parameters, args)) | kwargs)]
        schemes = self._schemes_for(leaves)
        has_packed = any(isinstance(leaf, Packed) for _, leaf in leaves)
        try:
            if schemes:
                return self._run_on_copies(schemes, self._signature.bind(*args, **kwargs).arguments)
            if has_packed or ((self._has_sites or self._rewrites) and not self._has_changed_globals):
                return Unpacker().plain(self._run(args, kwargs))
        except _NotCompiled:
            pass  # other types of argument can reach code that a packed array does not allow
        except ChangedGlobals as change:
            if not self._has_changed_globals:
                self._has_changed_globals = True
                warnings.warn(
                    f"{self._kernel.__name__} runs untuned: {change}. {change.remedy}", stacklevel=3
                )
        if has_packed:
            return run_on_stand_ins(self._kernel, self._signature.bind(*args, **kwargs).arguments)
        return call_in_place(self._kernel, args, kwargs)

    def _schemes_for(self, leaves: list[tuple[str, Any]]) -> Schemes:
        """Those of the arrays that are to be packed. A copy would hide what others write during the call."""
        arrays = [
            (place, leaf)
            for place, leaf in leaves
            if place in self._schemes
            and PACKER.is_plain(leaf)
            and PACKER.needs_packing(leaf, self._schemes[place])
        ]
        if not arrays or self._has_changed_globals:
            return {}
        if runs_beside_threads(self._kernel, self._reach) and self._may_wait:
            return {}
        mapped = [(place, array) for place, array in arrays if any(span.file for span in PACKER.spans(array))]
        shared = {place for place, array in mapped if array.flags.writeable or self._may_wait}
        return {place: self._schemes[place] for place, _ in arrays if place not in shared}

    def _run_on_copies(self, schemes: Schemes, values: Values) -> Any:
        with in_turn(values, schemes):
            with PACKER.for_one_call(schemes, values, used=self._reach.live_arrays) as copies:
                unpacker = Unpacker(copies)
                try:
                    returned = self._run(*as_passed(self._kernel, copies.arguments))
                finally:
                    unpacker.refill_containers()
            return unpacker.plain(returned)

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A function or a jitclass that is passed in has globals of its own, so it needs the clones."""
        takes_code = any(map(_has_code, (*args, *kwargs.values())))
        try:
            return (self._clones if takes_code else self._laid_out)(*args, **kwargs)
        except NumbaError as error:
            _forget_frames(error)
            try:
                self._clones.compile(
                    full_arguments(self._kernel, self._signature.bind(*args, **kwargs).arguments)
                )
            except NumbaError as again:
                _forget_frames(again)
                raise _NotCompiled from None
            raise


class _NotCompiled(Exception):
    """numba cannot compile the kernel for its layouts. Nothing has run."""


def run_on_stand_ins(kernel: Any, values: Values) -> Any:
    """Runs the original on plain copies of packed arguments. Views of one array stay views of one copy."""
    packed = {id(leaf): leaf for _, leaf in leaves_of(values) if isinstance(leaf, Packed)}

    def run(*stand_ins: np.ndarray) -> Any:
        plain, containers = dict(zip(packed, stand_ins)), list[Any]()
        arguments = with_leaves(values, lambda place, leaf: plain.get(id(leaf), leaf), containers)
        if not all(isinstance(container, tuple) for container, _ in containers):
            raise InputError(
                f"{kernel.__name__} has to run on plain arrays, and has packed ones in a list, a dict or a "
                "jitclass. Pass the plain arrays."
            )
        args, kwargs = as_passed(kernel, arguments)
        return kernel(*args, **kwargs)

    return call_on_stand_ins(run, [*packed.values()], {})


def _classes_in(values: tuple[Any, ...]) -> tuple[Any, ...]:
    return type(values), *[_classes_in(one) if isinstance(one, tuple) else type(one) for one in values]


def _has_code(value: Any) -> bool:
    is_code = isinstance(value, CPUDispatcher) or is_instance(value)
    return is_code or any(_has_code(part) for _, part in parts(value))


def _as_the_original_takes(kind: Any) -> Any:
    return types.Dispatcher(kind.dispatcher.original) if _is_clone(kind) else unpacked_type(kind)


def _is_clone(kind: Any) -> bool:
    return isinstance(kind, types.Dispatcher) and isinstance(kind.dispatcher, Clone)


def _code_in(kind: Any) -> Iterator[Any]:
    """The user's functions, and the types of jitclasses, that an argument of this type brings along."""
    if isinstance(kind, types.Dispatcher):
        yield from () if _is_clone(kind) else (kind.dispatcher,)
    elif isinstance(kind, types.ClassInstanceType):
        yield kind
    yield from (one for inner in inner_types(kind) for one in _code_in(inner))


def _forget_frames(error: BaseException | None) -> None:
    """numba keeps the error of a failed compilation, whose traceback would keep each call's copies alive."""
    while error is not None:
        error = error.with_traceback(None).__context__
