"""A running mean along each row of a flat buffer, with a thread for each row."""

import cupy as cp
import numpy as np

SOURCE = r"""
extern "C" __global__ void smooth(const float* signal, float* mean, int rows, int columns) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i >= rows) return;
    float level = 0;
    for (int j = 0; j < columns; j++) {
        level = 0.75f * level + 0.25f * signal[i * columns + j];
        mean[i * columns + j] = level;
    }
}"""
smooth = cp.RawKernel(SOURCE, "smooth")

rows, columns = 100_000, 300
signal = cp.random.default_rng(0).random(rows * columns, dtype=np.float32)
mean = cp.zeros(rows * columns, np.float32)
for _ in range(600):
    smooth(((rows + 255) // 256,), (256,), (signal, mean, np.int32(rows), np.int32(columns)))
    signal, mean = mean, signal
print(float(signal.sum()), float(signal[12345]))
