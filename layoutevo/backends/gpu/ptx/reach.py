"""What a kernel, and the functions that it calls, may do to memory that is none of its arrays.

All of it goes by lists of the instructions that are understood. Any other could do anything.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from layoutevo.backends.gpu.ptx.pointers import NO_ARRAY, Pointers
from layoutevo.backends.gpu.ptx.text import ATOMIC, READING, WRITING, Function, Instruction, names_in

_ON_REGISTERS = """
    abs add addc alloca and applypriority bfe bfi bfind bmsk bra brev brkpt brx clz cnot copysign cos
    createpolicy cvt cvta div dp2a dp4a ex2 exit fence fma fns griddepcontrol isspacep lg2 lop3 mad mad24 madc
    max membar min mov mul mul24 nanosleep neg not or pmevent popc prefetch prefetchu prmt rcp rem ret rsqrt
    sad selp set setp shf shl shr sin slct sqrt stackrestore stacksave sub subc szext tanh testp trap xor
    vabsdiff vabsdiff2 vabsdiff4 vadd vadd2 vadd4 vavrg2 vavrg4 vmad vmax vmax2 vmax4 vmin vmin2 vmin4
    vset vset2 vset4 vshl vshr vsub vsub2 vsub4
"""
_AMONG_THREADS = """
    activemask bar barrier elect getctarank ldmatrix mapa match mbarrier mma movmatrix redux setmaxnreg shfl
    stmatrix vote wgmma
"""
"""These reach registers and shared memory alone."""
_READING_IMAGES, _WRITING_IMAGES = ("tex", "tld4", "txq", "suld", "suq"), ("sust", "sured")
ONE_THREAD_ALONE = frozenset(
    [*_ON_REGISTERS.split(), *READING, *WRITING, *ATOMIC, *_READING_IMAGES, *_WRITING_IMAGES, "call"]
)
"""The instructions that do the same in a block of any shape."""
_UNDERSTOOD = ONE_THREAD_ALONE | {*_AMONG_THREADS.split(), "cp", "wmma"}
FOR_COOPERATION = "cudaCG"
_HARMLESS_EXTERNALS = ("vprintf", "malloc", "free", "__assertfail")
_POINTER_BYTES = 8


class Stray(NamedTuple):
    """An access through a pointer that comes from memory or is a constant, or to a texture or a surface."""

    instruction: Instruction
    writes: bool


class Reach:
    """`instructions` are all that can run. `unknown` are those not understood, and calls that lead out of
    sight. `externals` has the names of the functions without a body among those.
    """

    def __init__(self, kernel: Function, pointers: Pointers, functions: Sequence[Function]) -> None:
        self._callable = {one.name: one for one in functions if not one.is_kernel}
        self._visited: set[tuple[str, tuple[str, ...]]] = set()
        self.instructions: list[Instruction] = []
        self.strays: list[Stray] = []
        self.unknown: list[Instruction] = []
        self.externals: list[str] = []
        self._visit(kernel, pointers)

    def _visit(self, function: Function, pointers: Pointers) -> None:
        self.instructions += function.instructions
        is_followed: dict[str, bool] = {}  # for each argument of the next call: is it a pointer that we know?
        for one in function.instructions:
            if one.kind not in _UNDERSTOOD or "tensor" in one.words:
                self.unknown.append(one)
                self.strays += [Stray(one, True)] * one.has_brackets
            elif one.kind == "call":
                self._call(one, pointers, is_followed)
            elif one.kind in WRITING and one.space == "param" and one.address:
                is_pointer = one.width == _POINTER_BYTES and one.lanes == 1 and not one.address[1]
                is_followed[one.address[0]] = is_pointer and NO_ARRAY not in pointers.origins(one.operands[1])
            elif one.kind in _READING_IMAGES + _WRITING_IMAGES:
                self.strays.append(Stray(one, one.kind in _WRITING_IMAGES))
            else:
                self.strays += [
                    Stray(one, writes)
                    for base, writes in _far_accesses(one)
                    if NO_ARRAY in pointers.origins(base)
                ]

    def _call(self, call: Instruction, pointers: Pointers, is_followed: dict[str, bool]) -> None:
        target, *rest = call.operands[call.operands[0].startswith("(") :]
        arguments = names_in(rest[0]) if rest and rest[0].startswith("(") else []
        callees = [self._callable[target]] if target in self._callable else []
        if pointers.is_register(target):
            self.unknown.append(call)
            callees = [one for one in self._callable.values() if len(one.parameters) == len(arguments)]
        elif not callees and target not in _HARMLESS_EXTERNALS and not target.startswith(FOR_COOPERATION):
            self.unknown.append(call)
            self.externals.append(target)
        for callee in callees:
            known = tuple(own for own, given in zip(callee.parameters, arguments) if is_followed.get(given))
            if (callee.name, known) not in self._visited:
                self._visited.add((callee.name, known))
                self._visit(callee, Pointers(callee, dict(zip(known, known))))


def _bases(one: Instruction) -> list[str]:
    """The register or symbol of each operand in square brackets, or a number where it has neither."""
    return [[*names_in(operand), "0"][0] for operand in one.operands if operand.startswith("[")]


def _far_accesses(one: Instruction) -> Iterator[tuple[str, bool]]:
    """The base of each address that may lie in global memory, and whether it is written to."""
    if one.kind == "cp":  # which names the memory of its target, and then that of its source
        spaces = [word for word in one.words if word.startswith(("shared", "global"))]
        sides = zip(_bases(one), spaces, (True, False))
        yield from ((base, writes) for base, space, writes in sides if space == "global")
    elif one.kind in (*READING, *WRITING, *ATOMIC, "wmma") and one.space in ("", "global"):
        yield from ((base, one.kind not in READING and "load" not in one.words) for base in _bases(one))
