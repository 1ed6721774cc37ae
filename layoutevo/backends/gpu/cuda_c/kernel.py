"""A kernel in CUDA C that takes arrays of any layout and any extents."""

import re
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from layoutevo.backends.gpu.cuda_c.program import program_of
from layoutevo.backends.gpu.cuda_c.state import stub_module
from layoutevo.backends.gpu.cuda_c.wrapping import CudaWrapper
from layoutevo.backends.gpu.wrapping import Tuned
from layoutevo.errors import InputError

_FOR_THE_HOST = re.compile(r"<<<|\bmain\s*\(|^\s*#\s*include\b", re.MULTILINE)


class CudaKernel:
    """CUDA C, which may reach its arrays as `A(i, j)`. Make it and call it as you would a `RawKernel`.

    It takes CuPy arrays and packed ones alike, of any extents, and checks the arguments.
    """

    max_dynamic_shared_size_bytes: int | None = None
    preferred_shared_memory_carveout: int | None = None

    def __init__(
        self,
        code: str,
        name: str,
        options: Sequence[str] = (),
        backend: str = "nvrtc",
        translate_cucomplex: bool = False,
        *,
        enable_cooperative_groups: bool = False,
    ) -> None:
        self.code, self.name, self.options, self.backend = code, name, tuple(options), backend
        self.translate_cucomplex, self.enable_cooperative_groups = (
            translate_cucomplex,
            enable_cooperative_groups,
        )
        self._wrapper = CudaWrapper(self, Tuned({}))

    def __call__(
        self,
        grid: Sequence[int],
        block: Sequence[int],
        args: Sequence[Any],
        shared_mem: int = 0,
        stream: Any = None,
    ) -> None:
        self._wrapper(grid, block, args, shared_mem, stream)

    def get_global(self, name: str) -> Any:
        """A pointer to a `__constant__` or `__device__` variable, as from `RawModule.get_global`."""
        return stub_module(program_of(self)).get_global(name)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_wrapper"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._wrapper = CudaWrapper(self, Tuned({}))


def kernel_in_file(path: Path, name: str) -> CudaKernel:
    """NVRTC is quicker, but has none of the system's headers and compiles no code for the host."""
    try:
        source = path.read_text(encoding="utf-8-sig", errors="replace")
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    if not _FOR_THE_HOST.search(source):
        return CudaKernel(source, name)
    if not shutil.which("nvcc"):
        raise InputError(f"{path} has headers or code for the host, which need nvcc. Put that on your PATH.")
    return CudaKernel(source, name, (f"-I{path.parent}",), "nvcc")
