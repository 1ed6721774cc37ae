"""A recursive filter along each row of a flat buffer, with a thread for each row."""

import cupy as cp
import numpy as np

SOURCE = r"""
extern "C" __global__ void smooth(const float* signal, float* phase, int rows, int columns) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i >= rows) return;
    float level = 0;
    for (int j = 0; j < columns; j++) {
        level = 0.5f * level + signal[i * columns + j];
        phase[i * columns + j] = level - floorf(level);
    }
}"""
smooth = cp.RawKernel(SOURCE, "smooth")

rows, columns = 100_000, 300
signal = cp.random.default_rng(0).random(rows * columns, dtype=np.float32)
phase = cp.zeros(rows * columns, np.float32)
for _ in range(600):
    smooth(((rows + 255) // 256,), (256,), (signal, phase, np.int32(rows), np.int32(columns)))
    signal, phase = phase, signal
print(float(signal.sum()), float(signal[12345]))
