"""A numba.cuda kernel as PTX, compiled without touching the user's dispatcher."""

import linecache
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from layoutevo.backends.gpu.numba_cuda.argument_types import (
    DATA_PARAMETER,
    numba_cuda,
    numba_part,
    parameter_count,
    types_by_place,
)
from layoutevo.backends.gpu.ptx.assembly import Assembly, Parameter, SharedArray, shared_array
from layoutevo.errors import KernelError

_DEVICE_FUNCTION = re.compile(r"^(define linkonce_odr .*\))(?: noinline)?", re.MULTILINE)
_SHARED_IN_IR = re.compile(
    r'addrspacecast \[(\d+) x .* @"?(_cudapy_smem_\d+)"? to .*?(?:!dbg !(\d+))?$', re.MULTILINE
)
_EXTENT_IN_IR = re.compile(r"insertvalue \[(\d+) x i64\] \S+, i64 (\d+), \d+")
_DECLARATION = re.compile(r"(\w+)\s*(?::[^=]*)?=[^=]*\barray\b")
_LONGEST_STATEMENT = 4  # lines
_SHOWN_LINES = 8


def parameters_of(dispatcher: Any) -> tuple[str, ...]:
    code = dispatcher.py_func.__code__
    return code.co_varnames[: code.co_argcount]


def compile_failure(dispatcher: Any, error: Exception) -> KernelError:
    said = "\n".join([line for line in str(error).splitlines() if line.strip()][:_SHOWN_LINES])
    return KernelError(f"The kernel {dispatcher.__name__} does not compile for these arguments:\n{said}")


def assembly_of(dispatcher: Any, kinds: Sequence[Any], architecture: str) -> Assembly:
    """With every device function inlined, so that pointers can be followed into them."""
    cuda, options, capability = numba_cuda(), dispatcher.targetoptions, divmod(int(architecture), 10)
    settings = {name: options.get(name) for name in ("fastmath", "launch_bounds")}
    try:
        with numba_part("core.compiler_lock").global_compiler_lock:
            library, _ = numba_part("compiler")._compile_pyfunc_with_fixup(
                dispatcher.py_func,
                tuple(kinds),
                debug=False,
                opt=True,
                lineinfo=True,
                device=False,
                abi="numba",
                cc=capability,
                **settings,
            )
    except (numba_part("core.errors").NumbaError, TypeError, NotImplementedError) as error:
        raise compile_failure(dispatcher, error) from None
    library._llvm_strs = [_DEVICE_FUNCTION.sub(_inlined, text) for text in library.llvm_strs]
    text, numbas = library.get_asm_str(cc=capability), Path(cuda.__file__).parent
    shared = {name: array for ir in library.llvm_strs for name, array in _shared_arrays(ir, text)}
    parameters = dict(_parameters(types_by_place(parameters_of(dispatcher), kinds)))
    places = {f"{dispatcher.__name__}:{name}": array for name, array in shared.items()}
    return Assembly(
        text,
        library._entry_name,
        parameters,
        places,
        lambda file: file * (not Path(file).is_relative_to(numbas)),
    )


def _inlined(head: re.Match[str]) -> str:
    return head[1] + " alwaysinline" * (not head.string.startswith(" alwaysinline", head.end()))


def _parameters(kinds: Mapping[str, Any]) -> Iterator[tuple[str, Parameter]]:
    position = 0
    for place, kind in kinds.items():
        count = parameter_count(place, kind)
        if isinstance(kind, numba_part("types").Array):
            strides = range(position + count - kind.ndim, position + count)
            dtype = numba_part("np.numpy_support").as_dtype(kind.dtype)
            yield place, Parameter(dtype, position + DATA_PARAMETER, tuple(strides))
        elif isinstance(kind, numba_part("types").Record):
            yield place, Parameter(kind.dtype, position)
        position += count


def _shared_arrays(ir: str, text: str) -> Iterator[tuple[str, SharedArray]]:
    """PTX has only their sizes. In the LLVM IR before it, each one's shape is the next tuple to be built."""
    for found in _SHARED_IN_IR.finditer(ir):
        extents = _EXTENT_IN_IR.findall(ir, found.end())
        shape = tuple(int(extent) for _, extent in extents[: int(extents[0][0])]) if extents else ()
        size = re.search(rf" {found[2]}\[(\d+)\];", text)
        file, line = _place_in(ir, found[3])
        statements = (linecache.getline(file, line - back) for back in range(_LONGEST_STATEMENT))
        named = next(
            ((one[1], n) for n, text in enumerate(statements) if (one := _DECLARATION.search(text))), None
        )
        if size and math.prod(shape) == int(found[1]) > 0:
            name, back = named or (found[2].removeprefix("_cudapy_"), 0)
            yield name, shared_array(found[2], shape, int(size[1]) // int(found[1]), f"{file}:{line - back}")


def _place_in(ir: str, number: str | None) -> tuple[str, int]:
    line = re.search(rf"^!{number} = !DILocation\(.*\bline: (\d+)", ir, re.MULTILINE)
    file = re.search(r'!DIFile\(directory: "(.*)", filename: "(.*)"', ir)
    return (str(Path(file[1], file[2])), int(line[1])) if file and line else ("", 0)
