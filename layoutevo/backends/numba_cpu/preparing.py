"""Making the user's own kernel safe, and able, to take packed arrays."""

import inspect
from typing import Any

from layoutevo.backends.frozen import REMEDY, ChangedGlobals, FrozenGlobals, refuse_object_mode
from layoutevo.backends.numba_cpu.wrapping import lasting_clones
from layoutevo.errors import InputError
from layoutevo.packed.clones import full_arguments, is_or_holds_packed
from layoutevo.program.callables import Looped
from layoutevo.program.fingerprint import Reach, declared_signatures
from layoutevo.program.rewrite import RewriteKind, Rewrites, kinds_of


def prepare(kernel: Any, *args: Any, **kwargs: Any) -> None:
    """Make `kernel(*args, **kwargs)` work on packed arrays although it has explicit signatures.

    `Result.pack` does this by itself after `evolve`. Call it for a result that was loaded from a file.
    """
    prepare_rewritten(kernel, (), args, kwargs)


def prepare_rewritten(kernel: Any, rewrites: Rewrites, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Layouts that follow new loops lose with the old ones, so packed arrays get those loops in any call."""
    rewrites = rewrites if RewriteKind.LOOPS in kinds_of(rewrites) else ()
    if isinstance(kernel, Looped):
        return
    if not rewrites and not any(map(declared_signatures, Reach(kernel).dispatchers)):
        return
    values = full_arguments(kernel, inspect.signature(kernel.py_func).bind(*args, **kwargs).arguments)
    try:
        clones = lasting_clones(kernel, rewrites)
        kinds = [*map(clones.root.typeof_argument, values)]
        if not any(map(is_or_holds_packed, kinds)):
            return
        compiled = clones.compile(values)
    except ChangedGlobals as change:
        raise InputError(f"{kernel.__name__} cannot take packed arrays: {change}. {change.remedy}") from None
    kernel.declared = declared_signatures(kernel)  # so that ours are not taken for the user's
    # An array may convert to several signatures. With one that it matches exactly, numba can choose.
    declared = compiled.signature.args
    exact = tuple(kind if is_or_holds_packed(kind) else own for kind, own in zip(kinds, declared))
    for added in {declared, exact} - kernel.overloads.keys():
        kernel.add_overload(compiled._replace(signature=compiled.signature.replace(args=added)))


def changed_globals(kernel: Any) -> str:
    """Why code that is compiled now could differ from the code that the kernel has. Empty if it cannot."""
    if isinstance(kernel, Looped):  # it is never compiled again
        return ""
    frozen = FrozenGlobals(kernel)
    try:
        refuse_object_mode(kernel, Reach(kernel))
        for kinds in [kinds for kinds in kernel.overloads if not any(map(is_or_holds_packed, kinds))]:
            with frozen.unchanged(kinds):
                pass
    except ChangedGlobals as change:
        return f"{change}. {REMEDY}"
    return ""
