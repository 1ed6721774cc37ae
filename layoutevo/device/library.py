"""CuPy and its compilers, or a message that says what is missing."""

from dataclasses import asdict, dataclass
from functools import cache, lru_cache
from typing import Any

from layoutevo.errors import InputError, KernelError

_EXTRAS = "layoutevo[cuda12] or layoutevo[cuda13], whichever matches your driver"
_SHOWN_ERRORS = 8
_NOT_FOR_PTX = ("-G", "--device-debug", "-dlto", "--dlink-time-opt")
"""With these, the compiler gives no PTX, or keeps every value in memory."""
_CUPY_HEADERS = "".join(f"#include <cupy/{name}.cuh>\n" for name in ("complex", "carray", "atomics"))
"""What CuPy puts before a source whose complex numbers it translates."""


class CompileError(KernelError):
    """`log` is all that the compiler said."""

    def __init__(self, log: str) -> None:
        errors = [line.strip() for line in log.splitlines() if "error" in line][:_SHOWN_ERRORS]
        super().__init__("The CUDA kernel does not compile for these arguments:\n" + "\n".join(errors))
        self.log = log


@dataclass(frozen=True)
class Build:
    """How a source is compiled, in the words of `cupy.RawModule`."""

    options: tuple[str, ...] = ()
    backend: str = "nvrtc"
    translate_cucomplex: bool = False
    enable_cooperative_groups: bool = False


@cache
def cupy() -> Any:
    try:
        import cupy
    except ImportError:
        raise InputError(f"A GPU run needs CuPy. Install {_EXTRAS}, or use --device cpu.") from None
    try:
        cupy.cuda.runtime.getDeviceCount()
    except RuntimeError as error:
        raise InputError(
            f"CuPy finds no usable GPU ({error}). Check the driver with nvidia-smi, or use --device cpu."
        ) from None
    try:
        cupy.arange(1)
    except (RuntimeError, OSError, cupy.cuda.compiler.CompileException) as error:
        raise InputError(
            f"CuPy finds the GPU, but cannot compile for it ({str(error).strip().splitlines()[0]}). "
            f"NVRTC and the CUDA headers come with {_EXTRAS}."
        ) from None
    return cupy


@lru_cache(maxsize=512)
def compile_module(source: str, kernels: tuple[str, ...], build: Build = Build()) -> Any:
    """A `RawModule`. Only with NVRTC can it find `kernels` that are not `extern "C"`."""
    cp = cupy()
    names = kernels if build.backend == "nvrtc" else None
    module = cp.RawModule(code=source, name_expressions=names or None, **asdict(build))
    try:
        module.compile()
    except cp.cuda.compiler.CompileException as error:
        raise CompileError(str(error)) from None
    return module


def ptx_of(source: str, build: Build) -> str:
    """The assembly text for the current device, with line numbers."""
    cp = cupy()
    architecture = cp.cuda.compiler._get_arch()
    options = cp._core.core.assemble_cupy_compiler_options(
        (*(option for option in build.options if option not in _NOT_FOR_PTX), "-lineinfo")
    )
    if build.translate_cucomplex:
        source = _CUPY_HEADERS + source.replace("<cuComplex.h>", "<cupy/cuComplex_bridge.h>")
    if build.backend == "nvcc":
        try:
            return cp.cuda.compiler.compile_using_nvcc(
                source, options, architecture, code_type="ptx"
            ).decode()
        except cp.cuda.compiler.CompileException as error:
            raise CompileError(str(error)) from None
    nvrtc = cp.cuda.nvrtc
    program = nvrtc.createProgram(source, "layoutevo.cu", (), ())
    try:
        nvrtc.compileProgram(program, (*options, "-default-device", f"-arch=compute_{architecture}"))
        return nvrtc.getPTX(program).decode()
    except nvrtc.NVRTCError:
        raise CompileError(nvrtc.getProgramLog(program)) from None
    finally:
        nvrtc.destroyProgram(program)
