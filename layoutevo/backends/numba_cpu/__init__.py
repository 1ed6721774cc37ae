"""numba kernels on the CPU."""
