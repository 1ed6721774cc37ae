"""The check of frozen globals, for numba.cuda's kernels and device functions."""

import re
from typing import Any

from layoutevo.backends.frozen import FrozenGlobals, without_names

_COUNTED_NAME = re.compile(r"(?:_ZN|_cudapy)[\w$]+")
"""numba puts a running number into these."""


class CudaFrozenGlobals(FrozenGlobals):
    def compiled_anew(self, dispatcher: Any, compiled: Any) -> Any:
        fresh = type(dispatcher)(dispatcher.py_func, targetoptions=dispatcher.targetoptions)
        if _is_a_kernel(compiled):
            return fresh.compile(compiled.signature.args)
        returned = None if dispatcher._can_compile else compiled.signature.return_type
        return fresh.compile_device(compiled.signature.args, returned)

    def code_of(self, compiled: Any) -> str:
        """The disk cache keeps a kernel's PTX, and no device function."""
        if not _is_a_kernel(compiled):
            # A device function gets this linkage once a kernel has used it.
            return without_names("\n".join(compiled.library.llvm_strs).replace("linkonce_odr ", ""))
        numbers: dict[str, str] = {}
        ptx = re.sub(r"//.*", "", compiled.library.get_asm_str())
        return _COUNTED_NAME.sub(lambda name: numbers.setdefault(name[0], f"_{len(numbers)}"), ptx)


def _is_a_kernel(compiled: Any) -> bool:
    return hasattr(compiled, "entry_name")
