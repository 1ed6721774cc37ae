"""CuPy and its compilers, or a message that says what is missing."""

import ctypes
import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import cache, lru_cache
from itertools import accumulate
from typing import Any

from layoutevo.cuda.linking import machine_code
from layoutevo.errors import InputError, KernelError

_EXTRAS = "layoutevo[cuda12] or layoutevo[cuda13], whichever matches your driver"
_SHOWN_ERRORS = 8
_NOT_FOR_PTX = ("-G", "--device-debug", "-dlto", "--dlink-time-opt")
"""With these, the compiler gives no PTX, or keeps every value in memory."""
_ADDRESS_IN_PTX = re.compile(r"^.* le_kernel(\d+) = ([\w$]+);$", re.MULTILINE)
_AS_CUPY_COMPILES = ("-ftz=true",)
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
    """A `RawModule`. With nvcc, it knows its `kernels` only by the names that `ptx_of` gives."""
    cp, names = cupy(), kernels
    if build.backend == "nvcc":
        source, names = _with_addresses(source, kernels), ()
    module = cp.RawModule(code=source, name_expressions=names or None, **asdict(build))
    try:
        module.compile()
    except cp.cuda.compiler.CompileException as error:
        raise CompileError(str(error)) from None
    return module


def _with_addresses(source: str, kernels: Sequence[str]) -> str:
    """nvcc takes no names of kernels. A variable with one's address instantiates it, and shows its symbol."""
    lines = [f"__device__ void* le_kernel{n} = (void*){name};" for n, name in enumerate(kernels)]
    return "\n".join([source, *lines, ""])


def demangled(symbol: str) -> str:
    """`filters::blur<float>` for the symbol of that function. A name that is not mangled stays."""
    if not symbol.startswith("_Z"):
        return symbol
    demangle = ctypes.CDLL("libstdc++.so.6")["__cxa_demangle"]  # CuPy is built on this library
    demangle.restype = ctypes.c_char_p
    text = (demangle(symbol.encode(), None, None, None) or symbol.encode()).decode()
    text = text.removeprefix("void ").replace("(anonymous namespace)::", "")
    depths = accumulate((letter == "<") - (letter == ">") for letter in text)
    ends = (at for at, depth in enumerate(depths) if text[at] == "(" and not depth)
    return text[: next(ends, len(text))]


def allocation_around(address: int) -> tuple[int, int] | None:
    """The start and the bytes of what the driver allocated, if it knows the address."""
    from cuda.bindings import driver

    error, start, size = driver.cuMemGetAddressRange(address)
    return None if int(error) else (int(start), size)


def is_capturing() -> bool:
    """Whether the current stream records a CUDA graph, in place of running what it is given."""
    stream = cupy().cuda.get_current_stream()
    return bool(stream.ptr) and stream.is_capturing()


def refuse_capture() -> None:
    if is_capturing():
        raise RuntimeError(
            "This work on a packed array needs temporary memory, which would be gone when the CUDA graph is "
            "replayed. Do it before or after the capture. Launches on packed arrays can be captured."
        )


def architecture() -> str:
    """That of the current device, such as `90`."""
    return cupy().cuda.compiler._get_arch()


def loaded_module(
    texts: Sequence[str], kernels: Sequence[str], options: Sequence[str] = (), libraries: Sequence[str] = ()
) -> Any:
    """Some kernels of some PTX modules, on the current device."""
    wanted = [f"-kernels-used={name}" for name in kernels]
    return module_of(machine_code(texts, architecture(), [*options, *wanted], libraries))


def module_of(cubin: bytes) -> Any:
    """It stays loaded, as CuPy's own modules do, since a CUDA graph may go on launching its kernels."""
    return _module_on(cupy().cuda.runtime.getDevice(), cubin)


@cache
def _module_on(device: int, cubin: bytes) -> Any:
    module = cupy().cuda.function.Module()
    module.load(cubin)
    return module


@lru_cache(maxsize=64)
def ptx_of(source: str, build: Build, kernels: tuple[str, ...] = ()) -> tuple[str, tuple[str, ...]]:
    """The assembly text for the current device, with line numbers, and what it calls the `kernels`."""
    cp = cupy()
    kept = [option for option in build.options if option not in _NOT_FOR_PTX]
    options = cp._core.core.assemble_cupy_compiler_options((*kept, *_AS_CUPY_COMPILES, "-lineinfo"))
    if build.translate_cucomplex:
        source = _CUPY_HEADERS + source.replace("<cuComplex.h>", "<cupy/cuComplex_bridge.h>")
    if build.backend == "nvcc":
        source = _with_addresses(source, kernels)
        try:
            text = cp.cuda.compiler.compile_using_nvcc(source, options, architecture(), code_type="ptx")
        except cp.cuda.compiler.CompileException as error:
            raise CompileError(str(error)) from None
        symbols = dict(_ADDRESS_IN_PTX.findall(text.decode()))
        return _ADDRESS_IN_PTX.sub("", text.decode()), tuple(symbols[str(n)] for n in range(len(kernels)))
    nvrtc = cp.cuda.nvrtc
    program = nvrtc.createProgram(source, "layoutevo.cu", (), ())
    try:
        for kernel in kernels:
            nvrtc.addNameExpression(program, kernel)
        nvrtc.compileProgram(program, (*options, "-default-device", f"-arch=compute_{architecture()}"))
        return nvrtc.getPTX(program).decode(), tuple(nvrtc.getLoweredName(program, one) for one in kernels)
    except nvrtc.NVRTCError:
        raise CompileError(nvrtc.getProgramLog(program)) from None
    finally:
        nvrtc.destroyProgram(program)
