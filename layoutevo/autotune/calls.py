"""Choosing, for each call of a tuned kernel, between the original and its layouts."""

import os
import threading
import warnings
from collections.abc import Callable, Hashable, Mapping
from functools import cached_property, partial, update_wrapper
from time import perf_counter
from typing import Any

import numba
import numpy as np
from numba.core.compiler_lock import global_compiler_lock
from numba.core.errors import NumbaError

from layoutevo.autotune import keys, store
from layoutevo.autotune.store import Answer
from layoutevo.backends.numba_cpu.concurrency import call_in_place
from layoutevo.backends.numba_cpu.flat_calls import wrapped
from layoutevo.errors import InputError, LayoutevoError
from layoutevo.packed.containers import arrays_in, holds_packed, is_container
from layoutevo.program.callables import arguments_of
from layoutevo.program.fingerprint import fingerprint

VARIABLE = "LAYOUTEVO_TUNING"
_OFF, _REMEMBERED, _ON = ("off", "0", "false", "no"), "remembered", ("", "on", "1", "true", "yes")
_MOST_KNOWN = 4096  # exact shapes, or classes of integers; a program that has more works them out again
_SCALARS = frozenset((int, float, bool, complex, str, type(None), *np.sctypeDict.values())) - {np.void}

Caller = Callable[[tuple[Any, ...], dict[str, Any]], Any]
Tune = Callable[[Any, Mapping[str, Any], Answer], Answer]
"""Takes a kernel, its arguments by parameter and a blank answer, and fills the answer in."""

_tuning = threading.RLock()
os.register_at_fork(after_in_child=_tuning._at_fork_reinit)  # type: ignore[attr-defined]
# Tuning compiles all the time. A child that is forked meanwhile must not find the compiler locked for ever.
os.register_at_fork(
    before=global_compiler_lock.acquire,
    after_in_parent=global_compiler_lock.release,
    after_in_child=global_compiler_lock.release,
)


def counts_of(values: Any) -> tuple[int, ...]:
    """The class of a call's integers. One that counts steps decides whether packing pays."""
    return tuple([int(n).bit_length() for n in values if type(n) is int or isinstance(n, np.integer)])


class Tuned:
    """A kernel that tunes itself for each kind of call that it meets."""

    def __init__(self, kernel: Any, budget: float, tune: Tune) -> None:
        self._kernel, self._budget, self._tune = kernel, budget, tune
        self._by_form: dict[Hashable, Caller] = {}
        self._by_key: dict[str, Caller] = {}
        self._original: Caller = partial(call_in_place, kernel)
        update_wrapper(self, kernel.py_func)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        values = (*args, *kwargs.values()) if kwargs else args
        form = (*kwargs, *map(_form_of, values))
        if tuple not in map(type, form):  # with no array, the integers say how large the work is
            form += (counts_of(values),)
        if (caller := self._by_form.get(form)) is None:
            if len(self._by_form) > _MOST_KNOWN:
                self._by_form.clear()
            caller = self._by_form[form] = self._caller(args, kwargs)
        return caller(args, kwargs)

    @property
    def _numba_type_(self) -> Any:
        """Another kernel that calls this one calls the original."""
        return numba.typeof(self._kernel)

    @property
    def _dispatcher(self) -> Any:
        """The same for that kernel's fingerprint."""
        return self._kernel

    def __getattr__(self, name: str) -> Any:
        return getattr(self._kernel, name)

    def __reduce__(self) -> Any:
        return Tuned, (self._kernel, self._budget, self._tune)

    @cached_property
    def _code(self) -> str:
        return fingerprint(self._kernel)

    def _caller(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Caller:
        if (mode := _mode()) in _OFF:
            return self._original
        try:
            values = arguments_of(self._kernel, args, kwargs)
            arguments = keys.arguments_text(values)
        except (TypeError, ValueError, NumbaError):  # the kernel will say what is wrong
            return self._original
        if holds_packed((*values.values(),)):
            return self._original
        name = f"{self._kernel.__module__}.{self._kernel.__qualname__}"
        blank = Answer(name, arguments, keys.machine_text(), self._budget)
        key = keys.key_of(self._code, arguments, blank.machine)
        if key not in self._by_key and ((answer := self._recalled(key)) or mode == _REMEMBERED):
            self._adopt(key, answer or blank)
        if key not in self._by_key:
            with _tuning, store.alone():
                if key not in self._by_key:  # another thread may have been first, or another process
                    self._adopt(key, self._recalled(key) or self._found(key, values, blank))
        return self._by_key[key]

    def _adopt(self, key: str, answer: Answer) -> None:
        self._by_key[key] = (
            _Choice(self._kernel, answer) if answer.layouts or answer.rewrites else self._original
        )

    def _recalled(self, key: str) -> Answer | None:
        """A search that its budget cut short is made again for a larger one."""
        answer = store.recall(key)
        return answer if answer and (answer.is_settled or answer.budget >= self._budget) else None

    def _found(self, key: str, values: Mapping[str, Any], blank: Answer) -> Answer:
        try:
            answer = self._tune(self._kernel, values, blank)
        except (LayoutevoError, MemoryError) as error:
            warnings.warn(f"{blank.kernel} runs untuned. {error}", stacklevel=1)
            return blank
        if not store.remember(key, answer):
            warnings.warn(
                f"The layouts of {blank.kernel} are not remembered, because your cache folder cannot be "
                "written. Set XDG_CACHE_HOME to a folder that can be.",
                stacklevel=1,
            )
        return answer


class _Choice:
    """Layouts that gain in the kernel, for those calls that are long enough to repay the packing."""

    def __init__(self, kernel: Any, answer: Answer) -> None:
        self._kernel, self._least_seconds = kernel, answer.least_seconds
        schemes = {place: layout.scheme for place, layout in answer.plan.items()}
        self._wrapped = wrapped(kernel, schemes, answer.rewrites, answer.axes)
        self._pays = {answer.counts: answer.pays}

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        counts = counts_of((*args, *kwargs.values()) if kwargs else args)
        if (pays := self._pays.get(counts)) is not None:
            return self._wrapped(*args, **kwargs) if pays else call_in_place(self._kernel, args, kwargs)
        compiled, start = len(self._kernel.overloads), perf_counter()
        returned = call_in_place(self._kernel, args, kwargs)
        if len(self._kernel.overloads) == compiled and len(self._pays) < _MOST_KNOWN:
            self._pays[counts] = perf_counter() - start > self._least_seconds
        return returned


def _form_of(value: Any) -> Any:
    """Quick to work out, and equal only for values of one type and size. A tuple if it has an array."""
    kind = type(value)
    if kind is np.ndarray:
        return value.shape, value.strides, value.dtype, value.flags.writeable
    if kind in _SCALARS:
        return kind
    if isinstance(value, tuple):
        return kind, *map(_form_of, value)
    if is_container(value) or isinstance(value, np.ndarray):
        shapes = {(place, array.shape, array.dtype) for place, array in arrays_in(value)}
        return kind, getattr(value, "_numba_type_", None), frozenset(shapes)
    return value if hasattr(value, "py_func") else kind


def _mode() -> str:
    mode = os.environ.get(VARIABLE, "").strip().lower()
    if mode not in (*_OFF, _REMEMBERED, *_ON):
        raise InputError(f"{VARIABLE} is {mode!r}. Set it to on, off or {_REMEMBERED}.")
    return mode
