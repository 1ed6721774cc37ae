"""numba freezes a kernel's globals as it compiles. A layout is compiled later, and could see other values.

Only the compiled code knows what was frozen: an array can change in place, and code from the disk cache
comes from another process. So a function that has code already is compiled again, and the two are compared.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

from numba.core.compiler_lock import global_compiler_lock

from layoutevo.digests import digest
from layoutevo.program.fingerprint import Reach, declared_signatures

REMEDY = "Define the kernel again, or pass that value to it."
_TEMPLATE_CACHES = ("_impl_cache", "_compiled_overloads", "_overload_cache")
_TEXT_OR_NAME = re.compile(r'c"[^"]*"|([@%!](?:"[^"]*"|[-\w$.]+))')
_LABEL = re.compile(r'^("[^"]*"|[-\w$.]+):.*', re.MULTILINE)
_DECLARED = re.compile(r'^declare [^@]*(@(?:"[^"]*"|[-\w$.]+))', re.MULTILINE)
_WITHOUT_EFFECT = re.compile(
    r"""
    ^(?:\ *;|!|source_filename|attributes|@"\.const\.missing\ Environment).*\n  # comments, hints, a message
    | \ \#\d+(?=[^"\n]*$)  # a reference to such attributes
    | ^define\ [^@]*@"?_ZN7cpython(?s:.*?)^}  # the way in from Python
    """,
    re.MULTILINE | re.VERBOSE,
)
_FINDINGS: "WeakKeyDictionary[Any, tuple[str, bool]]" = WeakKeyDictionary()
"""By the library of some compiled code: a state of its function's globals, and whether it holds those."""


class ChangedGlobals(Exception):
    """Code that is compiled now could give another answer than the code that the kernel has."""

    remedy = REMEDY

    def __init__(self, function: Any, how: str = "may have changed since numba compiled it") -> None:
        super().__init__(f"a value that {function.__name__} uses {how}")


class ChangedSource(ChangedGlobals):
    """The kernel's source no longer allows a rewrite that was tuned."""

    remedy = "Tune it again."

    def __init__(self, reason: str) -> None:
        Exception.__init__(self, reason)


def refuse_object_mode(kernel: Any, reach: Reach) -> None:
    """Such a block is not frozen, and a clone has only a copy of the globals."""
    if reach.calls_python and not reach.is_closed:
        raise ChangedGlobals(kernel, "may be read anew in object mode")


class FrozenGlobals:
    """Guards each compilation of a kernel for its layouts. Once compiled, those hold their values too.

    `compiled_anew` and `code_of` are for the CPU. A back end for another device replaces them.
    """

    def __init__(self, kernel: Any) -> None:
        self.kernel = kernel
        self._states: dict[Any, str] = {}
        self._overloads: list[Any] = []  # compiled code needs those that were made for it

    def note_values(self) -> None:
        """From now on, and not only from the first compilation, any other values count as a change."""
        self._states[self.kernel] = _state(Reach(self.kernel))

    @contextmanager
    def unchanged(self, kinds: tuple[Any, ...], passed: Sequence[Any] = ()) -> Iterator[None]:
        """Raises `ChangedGlobals`, unless what is compiled in this block sees what the original froze.

        `kinds` are the types of the plain arguments. The original is compiled for them if it has not been, as
        the plain call would have done. `passed` are the functions, and the types of jitclasses, among them.
        """
        with global_compiler_lock:
            reaches = {root: Reach(root) for root in (self.kernel, *passed)}
            for root, reach in reaches.items():
                refuse_object_mode(self.kernel, reach)
                if self._states.setdefault(root, _state(reach)) != _state(reach):
                    raise ChangedGlobals(self.kernel)
            templates = [template for reach in reaches.values() for template in reach.templates]
            if passed or not reaches[self.kernel].is_closed:
                dispatchers = [*{one: None for reach in reaches.values() for one in reach.dispatchers}]
                self._check(kinds, dispatchers, templates)
            with self._with_new_overloads(templates):
                yield

    def _check(self, kinds: tuple[Any, ...], dispatchers: list[Any], templates: list[Any]) -> None:
        """Each function is compared with its callees as they are, so together they cover all the code."""
        older = {id(compiled) for one in dispatchers for compiled in one.overloads.values()}
        own = self.original(kinds)
        for dispatcher in dispatchers:
            reach = Reach(dispatcher)
            is_only_called_by_us = dispatcher is self.kernel and not reach.calls_itself
            declared = declared_signatures(dispatcher)  # `prepare` may have added others
            its_own = [
                one for one in dispatcher.overloads.values() if not declared or one.signature in declared
            ]
            for compiled in [own] if is_only_called_by_us else its_own:
                is_new = id(compiled) not in older and not templates and not dispatcher.stats.cache_hits
                state, is_current = _FINDINGS.get(compiled.library, ("", False))
                if state != _state(reach):
                    with self._with_new_overloads(templates):
                        is_current = reach.is_closed or is_new or self._compiles_alike(dispatcher, compiled)
                    _FINDINGS[compiled.library] = _state(reach), is_current
                if not is_current:
                    raise ChangedGlobals(dispatcher)

    def _compiles_alike(self, dispatcher: Any, compiled: Any) -> bool:
        try:
            return self.code_of(self.compiled_anew(dispatcher, compiled)) == self.code_of(compiled)
        except Exception:  # a global is gone, or has another type
            return False

    @contextmanager
    def _with_new_overloads(self, templates: list[Any]) -> Iterator[None]:
        """An overload keeps the code that it made for each type, with the values of that time."""
        kept = [
            (one, name, vars(one)[name])
            for one in templates
            for name in _TEMPLATE_CACHES
            if name in vars(one)
        ]
        for template, name, _ in kept:
            setattr(template, name, {})
        try:
            yield
        finally:
            for template, name, cache in kept:
                self._overloads.append(getattr(template, name))
                setattr(template, name, cache)

    def original(self, kinds: tuple[Any, ...]) -> Any:
        """The entry of the kernel's `overloads` that a call with these types runs."""
        kernel = self.kernel
        if kernel._can_compile:
            kernel.compile(kinds)
        elif chosen := kernel.typingctx.resolve_overload(kernel, declared_signatures(kernel), kinds, {}):
            kinds = chosen.args
        else:
            raise TypeError(f"No signature of {kernel.__name__} takes {', '.join(map(str, kinds))}.")
        return kernel.overloads[kinds]

    def compiled_anew(self, dispatcher: Any, compiled: Any) -> Any:
        """Like an entry of a dispatcher's `overloads`, which it does not join."""
        returned = None if dispatcher._can_compile else compiled.signature.return_type
        with dispatcher._compiling_counter:  # so that a call of itself is taken for recursion
            return dispatcher._compiler._compile_core(compiled.signature.args, returned)

    def code_of(self, compiled: Any) -> str:
        """This module is the one that the disk cache keeps too."""
        return without_names(str(compiled.library._get_module_for_linking()))


def without_names(llvm: str) -> str:
    """LLVM's text with numbers for the names that it defines, which differ between compilations."""
    names = {name: name for name in _DECLARED.findall(llvm)}

    def numbered(found: re.Match[str]) -> str:
        return names.setdefault(found[1], f"%{len(names)}") if found[1] else found[0]

    return _TEXT_OR_NAME.sub(numbered, _LABEL.sub(r"%\1:", _WITHOUT_EFFECT.sub("", llvm)))


def _state(reach: Reach) -> str:
    return digest([reach.parts, *(array.ctypes.data for array in reach.live_arrays)])
