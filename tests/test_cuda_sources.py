"""Every CUDA source compiles with NVRTC, which needs no GPU."""

import random

import numpy as np
import pytest

import layoutevo as le
from layoutevo.applications import NAMES, builtin
from layoutevo.backends.cuda_c.packing import DevicePacked, copy_source
from layoutevo.backends.cuda_c.source import read_source, with_layouts, with_recording
from layoutevo.program import CudaProgram, Launch
from tests.support import SMALL_SHAPES, made_up_result, random_layout

nvrtc = pytest.importorskip("cuda.bindings.nvrtc", reason="NVRTC has wheels for Linux only")


def errors_of(source):
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"test.cu", 0, [], [])
    (status,) = nvrtc.nvrtcCompileProgram(program, 1, [b"--gpu-architecture=compute_90"])
    # NVRTC writes into this. One byte of `bytes` would be an object that the whole interpreter shares.
    log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
    nvrtc.nvrtcGetProgramLog(program, log)
    return "" if status == nvrtc.nvrtcResult.NVRTC_SUCCESS else log.decode()


@pytest.mark.parametrize("name", NAMES)
def test_application_compiles_plain_mapped_and_recording(name):
    app, rng = builtin(name), random.Random(name)
    inputs, program = app.inputs(SMALL_SHAPES[name]), app.program(SMALL_SHAPES[name])
    packed = {key: DevicePacked(random_layout(rng, value.shape), value) for key, value in inputs.items()}
    assert not any(map(program.accessor_problem, inputs))
    assert errors_of(with_layouts(program, packed)) == ""
    assert errors_of(with_recording(program, inputs, [*inputs])) == ""
    doubles = app.inputs(SMALL_SHAPES[name], "float64")
    assert errors_of(with_layouts(app.program(SMALL_SHAPES[name], "float64"), doubles)) == ""


@pytest.mark.parametrize(
    ("itemsize", "rank", "wide"), [(1, 1, True), (2, 3, False), (4, 2, False), (8, 2, True), (16, 6, False)]
)
def test_packing_compiles(itemsize, rank, wide):
    assert errors_of(copy_source(itemsize, rank, wide)) == ""


def test_probes_and_export_compile():
    assert errors_of(read_source("probe")) == ""
    header = le.source_code(made_up_result({"A": le.Layout.parse("1,0,1,0/F+16", (50, 70))}), "cuda")
    assert errors_of(header + "__global__ void k(float* A) { atomicAdd(&kernel_A_at(A, 1, 2), 1.0f); }") == ""


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({}, ""),
        ({"n": 4}, "argument n of k is a Python int"),
        ({"n": np.float32(4)}, "argument n of k is a scalar float32"),
        ({"A": np.zeros((4, 4))}, "argument A of k is an array of float64"),
        ({"n": np.zeros(4, np.int32)}, "argument n of k is an array of int32"),
    ],
)
def test_argument_types_are_checked_through_typedefs(change, message):
    source = (
        "typedef float T; __global__ void k(T* __restrict__ A, /* rows, */ const unsigned n) { A(0, n) = 1; }"
    )
    values = {"A": np.zeros((4, 4), np.float32), "n": np.int32(4)} | change
    errors = errors_of(with_layouts(CudaProgram(source, (Launch("k", (1,), (1,)),)), values))
    assert message in errors and bool(errors) == bool(message)


def test_recording_tells_loads_from_stores():
    source = (
        "__global__ void k(float* A) { A(0, 0) = A(0, 1); A((1), 0) += 1; atomicAdd(&A(1, 1), "
        "A(2, 2) == 1); }"
    )
    text = with_recording(
        CudaProgram(source, (Launch("k", (1,), (1,)),)), {"A": np.zeros((4, 4), np.float32)}, ["A"]
    )
    assert all(f"le_at_A({site}, {uses}, " in text for site, uses in enumerate([2, 1, 3, 2, 1]))


def test_offsets_are_64_bit_only_where_needed():
    program = CudaProgram("__global__ void k(char* A) { A(0, 0) = 1; }", (Launch("k", (1,), (1,)),))
    for shape, kind in (((9, 9), "int"), ((60000, 60000), "unsigned"), ((70000, 70000), "long long")):
        array = DevicePacked(le.Layout.parse("F", shape), np.zeros(1, np.int8))
        assert f"{kind} le_offset_A({kind} i" in with_layouts(program, {"A": array})
