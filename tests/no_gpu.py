"""A stand-in for CuPy that compiles and links for an H100, and runs nothing."""

import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from layoutevo.cuda import library
from layoutevo.layout.strides import dense_strides
from layoutevo.packed.gpu.packed import DevicePacked
from layoutevo.packed.gpu.records import DeviceRecords
from layoutevo.packed.storage import record_bytes

nvrtc = pytest.importorskip("cuda.bindings.nvrtc", reason="NVRTC has wheels for Linux only")


class NVRTCError(Exception):
    pass


def _compile(program, options):
    (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
    if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
        raise NVRTCError


def _nvcc(source, options, architecture, code_type):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "k.cu").write_text(source)
        subprocess.run(
            ["nvcc", f"-arch=sm_{architecture}", f"--{code_type}", *options, "k.cu"], cwd=folder, check=True
        )
        return Path(folder, f"k.{code_type}").read_bytes()


def _text(size, get):
    def fetch(program):
        # NVRTC writes into this. One byte of `bytes` would be an object that the whole interpreter shares.
        text = bytearray(size(program)[1])
        get(program, text)
        return bytes(text[:-1])

    return fetch


class Module:
    """`cubin` is empty for one that CuPy itself would have compiled."""

    cubin = b""

    def load(self, cubin):
        self.cubin = cubin

    def get_global_var(self, name):
        return 1

    def get_function(self, name):
        assert not self.cubin or name.encode() in self.cubin
        return SimpleNamespace(kernel=name)


class RawModule(Module):
    def __init__(self, code, name_expressions, **build):
        self.text = library.ptx_of(code, library.Build(**build), name_expressions or ())[0]
        self.module = self

    def compile(self):
        pass


class Outline:
    """An array on the device, with no values."""

    data = SimpleNamespace(ptr=1 << 40)

    def __init__(self, shape, dtype="float32", order=None):
        self.shape, self.dtype, self.ndim = tuple(shape), np.dtype(dtype), len(shape)
        self.itemsize, self.size = self.dtype.itemsize, int(np.prod(shape))
        self.strides = dense_strides(self.shape, self.itemsize, order or range(self.ndim))
        self.nbytes, self.__cuda_array_interface__ = self.size * self.itemsize, {}

    def packed(self, layout):
        geometry = layout.scheme.bind(self.shape)
        if self.dtype.names:
            return DeviceRecords(
                geometry, Outline([record_bytes(geometry, self.dtype)], "u1"), self.dtype, self.strides
            )
        return DevicePacked.whole(geometry, Outline([geometry.size], self.dtype), self.strides)


CUPY = SimpleNamespace(
    arange=lambda count: None,
    RawModule=RawModule,
    RawKernel=type("RawKernel", (), {}),
    ndarray=Outline,
    _core=SimpleNamespace(core=SimpleNamespace(assemble_cupy_compiler_options=tuple)),
    cuda=SimpleNamespace(
        get_current_stream=lambda: SimpleNamespace(ptr=0),
        runtime=SimpleNamespace(getDeviceCount=lambda: 1, getDevice=lambda: 0),
        compiler=SimpleNamespace(
            _get_arch=lambda: "90", CompileException=NVRTCError, compile_using_nvcc=_nvcc
        ),
        function=SimpleNamespace(Module=Module),
        nvrtc=SimpleNamespace(
            NVRTCError=NVRTCError,
            createProgram=lambda text, name, *_: nvrtc.nvrtcCreateProgram(
                text.encode(), name.encode(), 0, [], []
            )[1],
            addNameExpression=lambda program, name: nvrtc.nvrtcAddNameExpression(program, name.encode()),
            compileProgram=_compile,
            getPTX=_text(nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX),
            getProgramLog=lambda one: _text(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog)(
                one
            ).decode(),
            getLoweredName=lambda program, name: nvrtc.nvrtcGetLoweredName(program, name.encode())[
                1
            ].decode(),
            destroyProgram=nvrtc.nvrtcDestroyProgram,
        ),
    ),
)


@pytest.fixture(autouse=True)
def compilers_without_a_gpu(monkeypatch):
    """Import this into a test file."""
    from layoutevo.backends.gpu.numba_cuda.argument_types import numba_cuda

    def forget():
        for cached in (library.cupy, library.ptx_of, library.compile_module):
            cached.cache_clear()

    device = SimpleNamespace(compute_capability=(9, 0))
    monkeypatch.setattr(numba_cuda().dispatcher, "get_current_device", lambda: device)
    monkeypatch.setitem(sys.modules, "cupy", CUPY)
    forget()
    yield
    forget()
