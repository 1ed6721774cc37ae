"""On a real GPU, random kernels of both kinds give the same answer in any layout.

Run these under `compute-sanitizer` too. LAYOUTEVO_GPU_SEEDS sets how many there are of each kind.
"""

import os
from dataclasses import replace

import numpy as np
import pytest

import layoutevo as le
from layoutevo.backends.gpu.numba_cuda.argument_types import numba_cuda
from layoutevo.backends.registry import open_runner
from layoutevo.measure.check import identical
from layoutevo.packed.gpu.plain import as_cupy, downloaded
from layoutevo.pipeline.binding import from_calls
from tests.differential.gpu_kernels import BLOCK, gpu_case
from tests.support import import_file, made_up_result

SEEDS = int(os.environ.get("LAYOUTEVO_GPU_SEEDS", "57"))


@pytest.fixture(autouse=True)
def without_a_memory_pool(cp):
    """The sanitizer cannot see an overrun that stays inside one of the pool's blocks."""
    with cp.cuda.using_allocator(None):
        yield


@pytest.mark.parametrize("seed", range(SEEDS))
@pytest.mark.parametrize("kind", ["c", "numba"])
def test_a_random_kernel_gives_its_answer_in_random_layouts(cp, kind, seed, tmp_path):
    case = gpu_case(kind, seed)
    if kind == "c":
        kernel = cp.RawModule(code=case.source, name_expressions=[case.c_name]).get_function(case.c_name)
        upload, download = as_cupy, downloaded
    else:
        (tmp_path / "random_kernel.py").write_text(case.source)
        upload, download = numba_cuda().to_device, lambda array: array.copy_to_host()
        kernel = import_file(tmp_path / "random_kernel.py").kernel

    def run(function, prepared=lambda *args: args):
        args = prepared(*map(upload, case.arrays.values()), *case.scalars)
        function(case.grid, BLOCK, args) if kind == "c" else function[case.grid, BLOCK](*args)
        return [np.array(one.get() if hasattr(one, "layout") else download(one)) for one in args[:-2]]

    expected = run(kernel)
    program = from_calls([le.Call(kernel, (case.grid, BLOCK, (*case.arrays.values(), *case.scalars)))])
    runner = open_runner(program, True, 60)
    program, (step,) = runner.analysis.program, runner.analysis.program.steps
    assert not runner.analysis.fixed
    plan = case.plan | {name: case.shared(one.shape) for name, one in program.buffers.items() if one.shared}
    result = replace(
        made_up_result(plan), arrays=program.buffers, calls=(step.signature,), backend=program.backend
    )
    for found in (run(result.wrap(kernel)), run(result.wrap(kernel), result.pack)):
        assert [name for name, *pair in zip(case.arrays, expected, found) if not identical(*pair)] == []
    (trace,) = runner.traces(None, 60)
    assert trace.samples and bool(trace.shared) == ("shared" in case.source)
