"""A kernel's optimised code, with stores added that tell where it is, and a thread that watches those.

They are added after LLVM has optimised the code, so the loops are those that the user runs.
"""

import copy
import threading
import uuid
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import llvmlite.binding as llvm
import numpy as np
from numba import types
from numba.core.compiler_lock import global_compiler_lock

from layoutevo.backends.numba_cpu.concurrency import OWN_THREADS
from layoutevo.backends.numba_cpu.probing.llvm_text import Block, functions_in
from layoutevo.compiling import cached_jit

_SLOW = ("load", "store", "fdiv", "sdiv", "udiv", "srem", "urem", "frem")  # where a core can come to wait
_PAUSE = 150  # microseconds between samples
_MOST_SAMPLES = 1 << 20
_SITE_BITS = 32
_USAGE_WORDS, _MINOR_FAULTS = 18, 8  # in Linux's `struct rusage`
_usleep = types.ExternalFunction("usleep", types.intc(types.uintc))
_getrusage = types.ExternalFunction("getrusage", types.intc(types.intc, types.uintp))


class Site(NamedTuple):
    """A stretch of a block that belongs to one `line`, if any, or one call of the `callee`."""

    block: Block
    line: str
    callee: str = ""


Spot = tuple[Site, Site]
"""The last site in the user's own code, and the current one, which may be in a function of numba's."""


class Readings(NamedTuple):
    """The share of the time at each spot, and its page faults in one call."""

    shares: dict[Spot, float]
    faults: dict[Spot, float]


class Probe:
    """`entry` is called like the `entry_point` of the compile result."""

    def __init__(self, compiled: Any) -> None:
        rows = compiled.library.get_llvm_str().split("\n")
        functions = [one for one in functions_in(rows) if not one.name.startswith("NRT_")]
        self.blocks = [block for function in functions for block in function.blocks.values()]
        self.sites: list[Site] = []
        self._where, self._counts = np.zeros(2, np.int64), np.zeros(len(self.blocks), np.int64)
        for n, block in enumerate(self.blocks):
            self._mark(rows, n, block, block.function.name == compiled.fndesc.llvm_cpython_wrapper_name)
        self.entry = _loaded("\n".join(rows), compiled)

    def _mark(self, rows: list[str], number: int, block: Block, is_wrapper: bool) -> None:
        def store(line: str, callee: str = "") -> str:
            """Code without lines writes only the lower half, and so leaves its caller in the upper."""
            self.sites.append(Site(block, line, callee))
            site = len(self.sites)
            kind, value = ("i64", site << _SITE_BITS | site) if line or is_wrapper else ("i32", site)
            return f"  store volatile {kind} {value}, {_pointer(kind, self._where.ctypes.data)}\n"

        body = [one for one in block.instructions if one.opcode != "phi"]
        lines = [one.line for one in sorted(body, key=lambda one: one.opcode not in _SLOW) if one.line]
        line, counter = lines[0] if lines else "", _pointer("i64", self._counts[number:].ctypes.data)
        added = (
            f"  %probe.{number} = load volatile i64, {counter}\n"
            f"  %probe.{number}.next = add i64 %probe.{number}, 1\n"
            f"  store volatile i64 %probe.{number}.next, {counter}\n{store(line)}"
        )
        for one in body:
            if one.callee:
                line = one.line or line
                rows[one.row] = f"{added}{store(line, one.callee)}{rows[one.row]}"
                added = store(line)
                continue
            if one.opcode in _SLOW and one.line not in ("", line):
                added += store(line := one.line)
            rows[one.row], added = added + rows[one.row], ""

    def call(self, *args: Any) -> Any:
        try:
            return self.entry(*args)
        finally:
            self._where[0] = 0

    def read(self, run: Callable[[], int]) -> Readings:
        """`run` makes some calls through `call`, and gives their number. The blocks then have counts."""
        samples, taken = np.empty((_MOST_SAMPLES, 2), np.int64), []
        usage = np.zeros(_USAGE_WORDS, np.int64)
        _watch(self._where, usage, samples[:0])  # loads the code
        self._where[1], self._counts[:] = 0, 0
        watcher = threading.Thread(
            target=lambda: taken.append(_watch(self._where, usage, samples)),
            name=f"{OWN_THREADS}-probe",
            daemon=True,
        )
        watcher.start()
        try:
            calls = run()
        finally:
            self._where[1] = 1
            watcher.join()
        for block, count in zip(self.blocks, self._counts.tolist()):
            block.count = count / calls
        hits, faults = Counter[Spot](), Counter[Spot]()
        where, so_far = samples[: taken[0]].T
        for both, more in zip(where[1:].tolist(), np.diff(so_far).tolist()):
            outer, inner = divmod(both, 1 << _SITE_BITS)
            if outer:
                hits[spot := (self.sites[outer - 1], self.sites[inner - 1])] += 1
                faults[spot] += more
        total = hits.total()
        return Readings({at: n / total for at, n in hits.items()}, {at: faults[at] / calls for at in hits})


def _pointer(kind: str, address: int) -> str:
    return f"{kind}* inttoptr (i64 {address} to {kind}*)"


@global_compiler_lock
def _loaded(text: str, compiled: Any) -> Any:
    """Under new names, since the original stays loaded."""
    library, suffix = compiled.library.codegen.create_library("probed"), f".{uuid.uuid4().hex}"
    library._final_module = module = llvm.parse_assembly(text)
    for function in module.functions:
        if not function.is_declaration:
            function.name += suffix
    library._finalize_final_module()
    description = copy.copy(compiled.fndesc)
    description.mangled_name += suffix
    return compiled.target_context.get_executable(library, description, compiled.environment)


@cached_jit(nogil=True)
def _watch(where: np.ndarray, usage: np.ndarray, samples: np.ndarray) -> int:
    """Compiled, because a thread that waited for the GIL would always wake at the start of a call."""
    for n in range(len(samples)):
        _usleep(_PAUSE)
        if where[1]:
            return n
        samples[n, 0] = where[0]
        _getrusage(0, usage.ctypes.data)
        samples[n, 1] = usage[_MINOR_FAULTS]
    return len(samples)
