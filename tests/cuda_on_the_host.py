"""A stand-in for CuPy whose arrays are NumPy's, and whose `RawKernel` runs on this processor through g++."""

import ctypes
import math
import shutil
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest

from layoutevo.backends.gpu import runner
from layoutevo.backends.gpu.numba_cuda.argument_types import numba_cuda
from layoutevo.cuda import library
from layoutevo.measure.check import identical
from tests import no_gpu

# Each thread of a block is a coroutine, which runs until its next barrier.
_BEFORE = """
#include <ucontext.h>
#define __global__
#define __device__
#define __constant__
#define __noinline__
#define __forceinline__ inline
#define __shared__ static
#include <math.h>
struct Three { unsigned x, y, z; } threadIdx, blockIdx, blockDim, gridDim;
Three dim3(unsigned x, unsigned y, unsigned z) { return {x, y, z}; }
ucontext_t host_main, host_threads[1024];
int host_current;
void __syncthreads() { swapcontext(&host_threads[host_current], &host_main); }
template <class T> T min(T a, T b) { return a < b ? a : b; }
template <class T> T max(T a, T b) { return a < b ? b : a; }
template <class T> T rsqrt(T a) { return 1 / sqrt(a); }
template <class T> T __ldg(const T* at) { return *at; }
template <class T, class U> T atomicAdd(T* at, U more) { return (*at += more) - more; }
"""
_AFTER = """
void** host_args;
bool host_done[1024];
char host_stacks[1024][1 << 14];
template <class... P, unsigned long... n>
void host_call(void (*f)(P...), Numbers<n...>) { f(*(P*)host_args[n]...); }
template <class... P>
void host_call(void (*f)(P...)) { host_call(f, Numbers<__integer_pack(sizeof...(P))...>()); }
void host_thread() { host_call(KERNEL), host_done[host_current] = true; }
extern "C" void launch(Three* sizes, void** args) {
    gridDim = sizes[0], blockDim = sizes[1], host_args = args;
    unsigned count = blockDim.x * blockDim.y * blockDim.z;
    for (unsigned b = 0; b < gridDim.x * gridDim.y * gridDim.z; b++) {
        blockIdx = {b % gridDim.x, b / gridDim.x % gridDim.y, b / gridDim.x / gridDim.y};
        for (unsigned t = 0; t < count; t++) {
            getcontext(&host_threads[t]), host_done[t] = false;
            host_threads[t].uc_stack = {host_stacks[t], 0, sizeof host_stacks[t]};
            host_threads[t].uc_link = &host_main;
            makecontext(&host_threads[t], host_thread, 0);
        }
        for (bool goes_on = true; goes_on && !(goes_on = false);)
            for (unsigned t = 0; t < count; t++) {
                if (host_done[t]) continue;
                threadIdx = {t % blockDim.x, t / blockDim.x % blockDim.y, t / blockDim.x / blockDim.y};
                goes_on = true, host_current = t, swapcontext(&host_main, &host_threads[t]);
            }
    }
}
"""


@cache
def _library(code, name, options):
    text = (
        f"{_BEFORE}{code}\ntemplate <unsigned long...> struct Numbers {{}};{_AFTER.replace('KERNEL', name)}"
    )
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernel.so")
        defines = [one for one in options if one.startswith("-D")]
        command = ["g++", "-xc++", "-", "-w", "-shared", "-fPIC", "-Wl,-Bsymbolic", "-o", path, *defines]
        subprocess.run(command, input=text.encode(), check=True)
        return ctypes.CDLL(str(path))


class RawKernel:
    file_path = max_dynamic_shared_size_bytes = preferred_shared_memory_carveout = None

    def __init__(self, code, name, options=()):
        self.code, self.name, self.options = code, name, tuple(options)
        self.kernel = SimpleNamespace(module=no_gpu.Module())

    def compile(self):
        pass

    def __call__(self, grid, block, args, shared_mem=0):
        sizes = np.array([(*grid, 1, 1)[:3], (*block, 1, 1)[:3]], np.uint32)
        values = [np.array(one.ctypes.data if isinstance(one, np.ndarray) else one) for one in args]
        addresses = np.array([one.ctypes.data for one in values])
        _library(self.code, self.name, self.options).launch(sizes.ctypes, addresses.ctypes)


class RawModule(no_gpu.Module):
    def __init__(self, code, name_expressions=(), options=(), **build):
        self.code, self.options, self.module = code, options, self

    def compile(self):
        pass

    def get_global(self, name):
        raise NotImplementedError

    def get_function(self, name):
        return RawKernel(self.code, name, self.options)


def _module():
    cupy = ModuleType("cupy")
    vars(cupy).update({name: getattr(np, name) for name in np.__all__ if name.islower() and name in vars(np)})
    vars(cupy).update(cuda=SimpleNamespace(**vars(no_gpu.CUPY.cuda)), _core=no_gpu.CUPY._core)
    cupy.RawKernel, cupy.RawModule = RawKernel, RawModule
    cupy.cuda.runtime = SimpleNamespace(**vars(cupy.cuda.runtime), deviceSynchronize=lambda: None)
    cupy.cuda.Device = lambda: SimpleNamespace(mem_info=(1 << 40,))
    cupy.get_default_memory_pool = lambda: SimpleNamespace(free_bytes=lambda: 0)
    return cupy


@pytest.fixture(params=["host", "gpu"])
def any_cupy(request, monkeypatch):
    """Import this into a test file. Its tests then run here, and again on a GPU if there is one."""
    if request.param == "gpu":
        yield request.getfixturevalue("cp")
        return
    if not shutil.which("g++"):
        pytest.skip("g++ is needed to run CUDA C without a GPU")
    caches = library.cupy, library.ptx_of, library.compile_module
    monkeypatch.setitem(sys.modules, "cupy", _module())
    monkeypatch.setattr(runner, "is_whole_allocation", lambda array: True)
    monkeypatch.setattr(numba_cuda().dispatcher._Kernel, "bind", lambda kernel: None)
    monkeypatch.setattr(numba_cuda().codegen.CUDACodeLibrary, "_ensure_cc", lambda library, cc: (9, 0))
    device = SimpleNamespace(compute_capability=(9, 0))
    monkeypatch.setattr(numba_cuda().dispatcher, "get_current_device", lambda: device)
    for cached in caches:
        cached.cache_clear()
    yield sys.modules["cupy"]
    for cached in caches:
        cached.cache_clear()


def assert_trial_is_right(cupy, opened, handover):
    """Only a GPU can time a trial."""
    if cupy.ndarray is not np.ndarray:
        (step,) = opened.analysis.program.steps
        given, edited = opened.prepare(step, {}), handover.trial(step)
        given.call(), edited.call()
        assert all(identical(array, edited.outputs()[name]) for name, array in given.outputs().items())
        assert edited.back_to_back(["B", "P"]) > 0


class _Kernel:
    """A `cuda.jit` function as Python runs it. Each thread of a block runs alone, until its next barrier."""

    def __init__(self, cuda, function):
        self._cuda, self.py_func = cuda, function

    def __call__(self, *args):
        return self.py_func(*args)

    def __getitem__(self, launch):
        grid, block = launch
        return lambda *args: [self._block(at, block, args) for at in np.ndindex(grid)]

    def _block(self, at, block, args):
        cuda, turn, barrier = self._cuda, threading.Lock(), threading.Barrier(math.prod(block), timeout=30)
        arrays = {}

        def run(thread):
            def take_turn():
                turn.acquire()
                cuda.threadIdx = SimpleNamespace(**dict(zip("xyz", thread)))
                cuda.grid = lambda rank: tuple(np.multiply(at, block) + thread)
                cuda.syncthreads = lambda: (turn.release(), barrier.wait(), take_turn())

            take_turn()
            try:
                self(
                    *(
                        one.view(np.recarray) if np.ndim(one) and np.asarray(one).dtype.names else one
                        for one in args
                    )
                )
            except Exception:
                barrier.abort()
                raise
            finally:
                turn.release() if turn.locked() else None

        cuda.shared.array = lambda shape, dtype: arrays.setdefault(
            sys._getframe(1).f_lineno, np.zeros(shape, str(dtype))
        )
        with ThreadPoolExecutor(barrier.parties) as threads:
            [*threads.map(run, np.ndindex(block))]


def numba_cuda_in_python():
    """What the tests' kernels use of `numba.cuda`."""

    def jit(function=None, **options):
        return _Kernel(cuda, function) if callable(function) else jit

    def add(array, index, value):
        array[index] += value

    cuda = SimpleNamespace(
        jit=jit, as_cuda_array=np.asarray, shared=SimpleNamespace(), atomic=SimpleNamespace(add=add)
    )
    return cuda
