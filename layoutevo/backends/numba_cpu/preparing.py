"""Making the user's own kernel safe, and able, to take packed arrays."""

import inspect
from typing import Any

from layoutevo.backends.frozen import REMEDY, ChangedGlobals, FrozenGlobals, refuse_object_mode
from layoutevo.backends.numba_cpu.wrapping import guarded_clones
from layoutevo.errors import InputError
from layoutevo.packed.clones import full_arguments, is_or_holds_packed
from layoutevo.program.fingerprint import Reach, declared_signatures


def prepare(kernel: Any, *args: Any, **kwargs: Any) -> None:
    """Make `kernel(*args, **kwargs)` work on packed arrays although it has explicit signatures.

    `Result.pack` does this by itself after `evolve`. Call it for a result that was loaded from a file.
    """
    if not any(map(declared_signatures, Reach(kernel).dispatchers)):
        return
    values = full_arguments(kernel, inspect.signature(kernel.py_func).bind(*args, **kwargs).arguments)
    if "_packed_clones" not in vars(kernel):  # they own the machine code of the helpers
        kernel._packed_clones = guarded_clones(kernel, {})
    kinds = [*map(kernel._packed_clones.root.typeof_argument, values)]
    if not any(map(is_or_holds_packed, kinds)):
        return
    try:
        compiled = kernel._packed_clones.compile(values)
    except ChangedGlobals as change:
        raise InputError(f"{kernel.__name__} cannot take packed arrays: {change}. {REMEDY}") from None
    kernel.declared = declared_signatures(kernel)  # so that ours are not taken for the user's
    # An array may convert to several signatures. With one that it matches exactly, numba can choose.
    declared = compiled.signature.args
    exact = tuple(kind if is_or_holds_packed(kind) else own for kind, own in zip(kinds, declared))
    for added in {declared, exact} - kernel.overloads.keys():
        kernel.add_overload(compiled._replace(signature=compiled.signature.replace(args=added)))


def changed_globals(kernel: Any) -> str:
    """Why code that is compiled now could differ from the code that the kernel has. Empty if it cannot."""
    frozen = FrozenGlobals(kernel)
    try:
        refuse_object_mode(kernel, Reach(kernel))
        for kinds in [kinds for kinds in kernel.overloads if not any(map(is_or_holds_packed, kinds))]:
            with frozen.unchanged(kinds):
                pass
    except ChangedGlobals as change:
        return f"{change}. {REMEDY}"
    return ""
