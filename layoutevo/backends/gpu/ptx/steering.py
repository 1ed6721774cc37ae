"""Whether what a kernel loads from some arrays decides where it goes, in memory or in its code."""

from collections.abc import Collection

from layoutevo.backends.gpu.ptx.text import WRITING, Function, Instruction

_JUMPS = ("bra", "brx", "call", "ret", "exit", "trap")


def steers(kernel: Function, loads: Collection[Instruction], in_arrays: Collection[Instruction]) -> bool:
    """`in_arrays` are all accesses to the arguments. Any other memory may pass a value on."""
    derived: set[str] = set()  # the registers whose values depend on the loads
    is_stored, known = False, None
    while known != (known := (len(derived), is_stored)):
        for one in kernel.instructions:
            depends = not derived.isdisjoint([*one.values, one.guard.lstrip("@!")])
            is_elsewhere = one.has_brackets and one not in in_arrays
            if one.address and one.address[0] in derived:
                return True
            if depends and (one.kind in _JUMPS or one.space == "param" or (is_elsewhere and not one.address)):
                return True
            is_stored |= depends and is_elsewhere
            if depends or one in loads or (is_stored and is_elsewhere and one.space != "param"):
                derived.update(one.targets if one.kind not in WRITING else ())
    return False
